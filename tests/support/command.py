"""Run the real command, as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def command_line(*arguments):
    return [sys.executable, "-m", "numdiff", *map(str, arguments)]


def environment(**changes):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, "COLUMNS": "200", "NO_COLOR": "1", **changes}


def numdiff(*arguments, cwd=None, env=None, status=None, **options):
    """The finished process. No run may show a traceback, and it must exit with ``status`` if given."""
    result = subprocess.run(
        command_line(*arguments),
        cwd=cwd,
        env=environment(**(env or {})),
        capture_output=True,
        text=True,
        timeout=900,
        **options,
    )
    said = result.stdout + result.stderr
    assert "Traceback (most recent call last)" not in said, said
    assert status is None or result.returncode == status, said
    return result


def findings(*arguments, **options):
    """The findings of a judging command's JSON report, by id."""
    report = json.loads(numdiff(*arguments, "--json", "-", **options).stdout)
    return {finding["id"]: finding for finding in report["findings"]}
