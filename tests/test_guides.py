"""Each guide, as a reader would follow it: its files are saved, and its commands are run in order."""

import os
import re
import subprocess
import sys

import pytest
from command import ROOT, environment

pytestmark = pytest.mark.slow

PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])


def without_figures(text):
    return " ".join(re.sub(r"-?\d[\d.,e+-]*", "0", text).split())


@pytest.mark.parametrize("guide", ["upgrade", "test-a-kernel", "declare-a-kernel", "compare-a-model"])
def test_its_commands_exit_and_print_as_it_says(guide, tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (tmp_path / "old-env").symlink_to(sys.prefix)
    said = None
    for language, text in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (ROOT / f"docs/{guide}.md").read_text()):
        if language == "python":
            (folder / re.match(r"# (\S+)", text)[1]).write_text(text)
        elif language == "sh":
            for line in text.splitlines():
                done = subprocess.run(
                    line, shell=True, cwd=folder, env=environment(PATH=PATH), capture_output=True, text=True
                )
                said, status = done.stdout + done.stderr, re.search(r"# exits (\d)", line)
                assert done.returncode == (int(status[1]) if status else 0), f"{line}\n{said}"
        else:  # What the last command printed. The figures differ between machines, and "..." stands for a cut.
            for part in text.split("..."):
                for line in part.splitlines():
                    assert without_figures(line) in without_figures(said), said
    assert said is not None
