"""Noticing that a program starts a Python process whose calls cannot be collected."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

UNREACHED = "Python processes that the program started without its PYTHONPATH, or with -I, -E or -S"

_LAUNCHERS = re.compile(r"python[\d.]*|pytest|torchrun|.*\.py")
_ISOLATING = re.compile(r"(-[bBdOPqsuv]+ )*-[bBdOPqsuv]*[IES]")


def report_unreached(subprocess: Any, startup: Path, report: Callable[[str], None]) -> None:
    """Make the ``subprocess`` module report each Python that it starts and that will not import from ``startup``."""
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_and_report(process: Any, *args: Any, **kwargs: Any) -> None:
        start(process, *args, **kwargs)
        with contextlib.suppress(Exception):  # The program must not see an error of ours.
            if is_unreached(process.args, kwargs.get("env"), startup):
                report(UNREACHED)

    subprocess.Popen.__init__ = start_and_report


def is_unreached(command: str | Sequence[Any], environment: Mapping[str, str] | None, startup: Path) -> bool:
    """Return whether ``Popen``'s arguments start a Python that will not have ``startup`` on its path."""
    program, *words = command.split() if isinstance(command, str) else map(os.fsdecode, command)
    if not _LAUNCHERS.fullmatch(name := os.path.basename(program)):
        return False
    path = (os.environ if environment is None else environment).get("PYTHONPATH", "")
    is_isolated = name.startswith("python") and _ISOLATING.match(" ".join(words))
    return bool(is_isolated) or str(startup) not in path.split(os.pathsep)
