"""What a capture shows while it runs: its plan, and on a terminal a bar, the time left and the running cases."""

import math
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from numdiff.capture.driver.executor import CaptureObserver
from numdiff.capture.protocol import CapturePlan, CaseJob
from numdiff.cli.capture_output import opening_lines, print_lines
from numdiff.cli.output import is_terminal
from numdiff.snapshot.ids import join_id
from numdiff.snapshot.storage.urls import Url
from numdiff.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

OnBegin = Callable[[Path | Url], None]  # It is given the snapshot's place.

_SHOWN_CASES = 8


class CaptureProgress(CaptureObserver):
    """Prints a capture's plan and notes, and keeps track of its cases for the display."""

    def __init__(self, clock: Callable[[], float] = time.monotonic, on_begin: OnBegin | None = None) -> None:
        self._on_begin = on_begin
        self._live: Live | None = None
        self._printing = threading.Lock()
        self._clock, self._began = clock, clock()
        self._lock = threading.RLock()
        self._total: int | None = None
        self._unstored: Counter[str] = Counter()  # By kernel, as is the next.
        self._durations: dict[str, list[float]] = defaultdict(list)
        self._running: dict[int, tuple[CaseJob, float]] = {}  # The longest-running first.
        self._printed: list[list[str]] = []  # Several workers may have the same note.

    def began(self, path: Path | Url, plan: CapturePlan, jobs: list[CaseJob]) -> None:
        if self._on_begin:
            self._on_begin(path)
        with self._lock:
            self._total, self._unstored = len(plan.jobs), Counter(job.kernel for job in jobs)
        self._print(opening_lines(str(path), plan, len(plan.jobs) - len(jobs)))

    def started(self, job: CaseJob) -> None:
        with self._lock:
            self._running.setdefault(job.index, (job, self._clock()))

    def postponed(self, job: CaseJob) -> None:
        with self._lock:
            del self._running[job.index]

    def stored(self, job: CaseJob) -> None:
        with self._lock:
            self._unstored[job.kernel] -= 1
            self._durations[job.kernel].append(self._clock() - self._running.pop(job.index)[1])

    def noted(self, note: str) -> None:
        self._print([f"note: {note}"])

    def _print(self, lines: list[str]) -> None:
        with self._printing:
            if lines not in self._printed:
                self._printed.append(lines)
                self.hide()
                print_lines(lines)
                self.show()

    def show(self) -> None:
        """Start the display, if standard error is a terminal."""
        if is_terminal(sys.stderr):
            from rich.console import Console
            from rich.live import Live

            # A new one each time, since one that is started again erases as many lines as it had.
            self._live = Live(
                get_renderable=self.display,
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()

    def hide(self) -> None:
        if self._live is not None:
            self._live.stop()

    def time_left(self) -> str:
        """Return the time left in words, from how long each kernel's cases have taken. It is empty while unknown.

        It is only a lower bound while a kernel has no finished case, or a case has taken twice as long as any before.
        """
        with self._lock:
            if not self._durations or not self._running:
                return ""
            means = {kernel: sum(each) / len(each) for kernel, each in self._durations.items()}
            ages = [(job.kernel, self._clock() - start) for job, start in self._running.values()]
            queued = self._unstored - Counter(kernel for kernel, _ in ages)
            known = all(kernel in means for kernel in queued) and all(
                age <= 2 * max(self._durations.get(kernel, [0])) for kernel, age in ages
            )
        rests = [max(means.get(kernel, 0) - age, 0) for kernel, age in ages]
        work = sum(rests) + sum(means.get(kernel, 0) * count for kernel, count in queued.items())
        seconds = max(work / len(rests), *rests)
        if not known:
            return f"at least {_clock_text(seconds)} left" if seconds >= 1 else ""
        return f"about {_clock_text(math.ceil(seconds))} left"

    def display(self) -> "RenderableType":
        """Return the bar, and below it the cases that have been running longest."""
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        with self._lock:
            now, running = self._clock(), list(self._running.values())
            done = (self._total or 0) - self._unstored.total()
        count = "importing the kernels" if self._total is None else f"{done:,}/{self._total:,}"
        bar = Table.grid(padding=(0, 1))
        words = filter(None, [count, _clock_text(now - self._began), self.time_left()])
        bar.add_row(ProgressBar(self._total, done, width=30), Text("  ".join(words)))
        lines = [
            f"  {_clock_text(now - start)}  {printable(join_id(job.kernel, job.key) if job.key else job.kernel)}"
            for job, start in running[:_SHOWN_CASES]
        ]
        if len(running) > _SHOWN_CASES:
            lines.append(f"  and {len(running) - _SHOWN_CASES:,} more")
        return Group(bar, *(Text(line, no_wrap=True, overflow="ellipsis") for line in lines))


def _clock_text(seconds: float) -> str:
    return str(timedelta(seconds=int(seconds)))


@contextmanager
def shown_progress(on_begin: OnBegin | None = None) -> Iterator[CaptureObserver]:
    progress = CaptureProgress(on_begin=on_begin)
    progress.show()
    try:
        yield progress
    finally:
        progress.hide()
