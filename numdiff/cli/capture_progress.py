"""What a capture shows while it runs: its plan, and a bar on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from numdiff.capture.driver.supervisor import CaptureObserver
from numdiff.capture.protocol import CapturePlan
from numdiff.cli.capture_output import opening_lines, print_lines
from numdiff.cli.output import is_terminal
from numdiff.snapshot.manifest import Case
from numdiff.snapshot.storage.urls import Url
from numdiff.text import printable


class _Bar(CaptureObserver):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._task = progress.add_task("importing the kernels", total=None)

    def began(self, path: Path | Url, plan: CapturePlan, done: int) -> None:
        self._progress.stop()
        print_lines(opening_lines(str(path), plan, done))
        self._progress.update(self._task, total=len(plan.jobs), completed=done, description="")
        self._progress.start()

    def stored(self, case: Case) -> None:
        self._progress.update(self._task, advance=1, description=printable(case.id))

    def noted(self, note: str) -> None:
        self._progress.stop()
        print_lines([f"note: {note}"])


@contextmanager
def shown_progress() -> Iterator[CaptureObserver]:
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    console = Console(stderr=True, quiet=not is_terminal(sys.stderr))
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as progress:
        yield _Bar(progress)
