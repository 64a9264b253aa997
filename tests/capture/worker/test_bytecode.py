"""A torch without bytecode is compiled into the capture's own folder, and its environment stays as it is."""

import subprocess
import sys

import pytest
from command import environment

SCRIPT = """
import os, sys
from numdiff.capture.source_log import source_log
from numdiff.capture.worker import bytecode

bytecode._PACKAGES, bytecode.core_count = ["torch"], lambda: 3
for child in bytecode.compile_in_background(os.path.abspath("cache")):
    os.waitpid(child, 0)
log = source_log()
import torch.nn
print(*log.digests())
"""


@pytest.mark.parametrize(("writes", "place"), [(False, "cache"), (True, "torch")])
def test_bytecode_goes_into_the_folder_only_if_python_would_not_store_it(tmp_path, writes, place):
    (tmp_path / "torch").mkdir()
    for name in ("__init__", "nn", "optim"):
        (tmp_path / "torch" / f"{name}.py").touch()
    env = environment(PYTHONDONTWRITEBYTECODE="" if writes else "1", PYTHONPYCACHEPREFIX="")
    said = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=env, text=True)
    compiled = [each for each in tmp_path.rglob("*.pyc") if "torch" in each.relative_to(tmp_path).parts]
    assert {each.relative_to(tmp_path).parts[0] for each in compiled} == {place}
    assert len(compiled) == (2 if writes else 3)
    assert "./torch/nn.py" in said.split(), "--resume knows the source, not its bytecode"
