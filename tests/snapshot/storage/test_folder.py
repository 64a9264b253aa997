import subprocess
import sys

import numpy as np
import pytest
from command import environment
from snapshots import case, normal, write


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, file names are always Unicode")
def test_names_outside_ascii_are_read_under_an_ascii_file_system_encoding(tmp_path):
    write(tmp_path / "snapshot", case({"schnell-ü": {"output": normal(4)}}, kernel="归一化"))
    (tmp_path / "files/é").mkdir(parents=True)
    np.save(tmp_path / "files/é/ß.npy", normal(4))
    script = """
import sys, numdiff
print(sys.getfilesystemencoding())
for folder in ("snapshot", "files"):
    print(*(ascii((each.id, each.verdict)) for each in numdiff.compare(folder, folder).findings))
"""
    env = environment(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True)
    expected = [ascii((id, "identical")) for id in ("归一化/n=1/schnell-ü/output", "é/ß")]
    assert result.stdout.decode().splitlines() == ["ascii", *expected], result.stderr
