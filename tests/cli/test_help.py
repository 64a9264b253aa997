import os
import shlex
import subprocess
import sys

import pytest
from command import environment
from typer.main import get_command
from typer.testing import CliRunner

from numdiff.cli.app import COMMANDS, app


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_an_example_that_parses(name):
    text = CliRunner().invoke(app, [name, "--help"]).output
    lines = text.partition("Example")[2].partition("\n\n")[0].splitlines()
    examples = [
        shlex.split(line.partition(f"numdiff {name} ")[2]) for line in lines if f"numdiff {name} " in line
    ]
    assert examples
    for words in examples:
        get_command(app).commands[name].make_context(name, words)


@pytest.mark.parametrize("name", ["compare", "verify", "check", "release"])
def test_each_judging_command_has_every_report_flag(name):
    flags = {flag for each in get_command(app).commands[name].params for flag in each.opts}
    assert flags >= {"--json", "--markdown", "--junit", "--html", "--all", "--only", "--policy"}


def test_completion_works_in_bash(tmp_path):
    script = """
        eval "$(numdiff --show-completion)"
        complete -p numdiff
        ask() { COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _numdiff_completion numdiff; echo "${COMPREPLY[*]}"; }
        ask numdiff rel
        ask numdiff check --ba
        ask numdiff capture --mode f
        ask numdiff compare snap
    """
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "--norc", "-c", script],
        env=environment(PATH=path),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    registered, *answers = done.stdout.splitlines()
    assert "-o default" in registered, done.stderr  # With no answer, bash offers the names of files.
    assert answers == ["release", "--baseline", "fwd", ""]
