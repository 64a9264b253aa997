"""Deciding which worker runs which job, and when workers start and end.

Workers are numbered from 0, and take turns among the devices. Each job has a limit: the most workers that may be alive
while it runs. Jobs run from the highest limit to the lowest, and a worker ends once its number reaches the next job's
limit. So the small cases run side by side first, and the largest run last with a device's whole memory.
"""

import itertools
import math
import threading
from collections import Counter, deque
from dataclasses import replace
from time import monotonic

from numdiff.capture.protocol import CaseJob

_LEAST_START_SECONDS = 1.0  # A new worker's first case also loads libraries, which its start does not show.
_POLL_SECONDS = 0.05


class Schedule:
    """The queue of a capture's jobs. Each worker's thread calls it with that worker's number."""

    def __init__(
        self,
        jobs: list[CaseJob],
        limits: dict[int, int],
        workers: int,
        devices: int,
        *,
        start_seconds: float | None = None,
    ) -> None:
        """``limits`` are by the job's index. Given ``start_seconds``, a worker starts only when that pays off."""
        self.workers, self._devices, self._start_seconds = workers, min(devices, workers), start_seconds
        ordered = _kernels_in_turn(jobs) if workers > 1 else jobs
        limited = [(min(max(limits.get(job.index, workers), self._devices), workers), job) for job in ordered]
        self._queue = deque(sorted(limited, key=lambda each: -each[0]))
        self._total, self._finished = len(jobs), 0
        self._alive = set(range(self._devices))
        self._starting: set[int] = set()  # Those of them that have yet to take a job.
        self._began = monotonic()
        self._changed = threading.Condition()
        self._closed = threading.Event()
        if not jobs:
            self.close()

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def wait_until_needed(self, number: int) -> bool:
        """Wait until this worker should start, and return False if it never should."""
        while not self.is_closed:
            with self._changed:
                if number >= self._devices and number >= self._next_limit():
                    return False
                if number < self._devices or self._pays_off(number):
                    self._alive.add(number)
                    self._starting.add(number)
                    return True
            self._closed.wait(_POLL_SECONDS)
        return False

    def _pays_off(self, number: int) -> bool:
        """Return whether the workers before this one would be busy for longer than it takes to start."""
        if self._start_seconds is None:
            return True
        seconds_per_job = (monotonic() - self._began) / (self._finished + 1)
        cost = max(self._start_seconds, _LEAST_START_SECONDS)
        return len(self._queue) > len(self._starting) and seconds_per_job * len(self._queue) / number > cost

    def wait_for_job(self, number: int) -> bool:
        """Wait until there is a job for this worker, and return False if there will be none."""
        with self._changed:
            while not self.is_closed:
                if self._may_take(number):
                    return True
                if number >= self._devices and number >= self._next_limit():
                    break
                self._changed.wait()
            return False

    def take(self, number: int) -> CaseJob | None:
        """Return this worker's next job, or None if there is none for it now."""
        with self._changed:
            if self.is_closed or not self._may_take(number):
                return None
            limit, job = self._queue.popleft()
            self._starting.discard(number)
            if self._next_limit() != limit:
                self._changed.notify_all()
        return replace(job, neighbours=math.ceil(limit / self._devices) - 1)

    def _next_limit(self) -> int:
        return self._queue[0][0] if self._queue else 0

    def _may_take(self, number: int) -> bool:
        return max(self._alive | {number}) < self._next_limit()

    def postpone(self, job: CaseJob) -> None:
        """Take back a job, to run it at the end with one worker on each device."""
        with self._changed:
            self._queue.append((self._devices, job))
            self._changed.notify_all()

    def finish(self) -> None:
        """Count a job as done. The last one closes the schedule."""
        with self._changed:
            self._finished += 1
            if self._finished == self._total:
                self.close()

    def leave(self, number: int) -> None:
        """Note that a worker's process has ended, and so holds no memory."""
        with self._changed:
            self._alive.discard(number)
            self._starting.discard(number)
            self._changed.notify_all()

    def close(self) -> bool:
        """Give out no more jobs. Return False if the schedule was closed already."""
        with self._changed:
            was_open = not self.is_closed
            self._closed.set()
            self._changed.notify_all()
            return was_open

    def wait_until_closed(self) -> None:
        self._closed.wait()


def _kernels_in_turn(jobs: list[CaseJob]) -> list[CaseJob]:
    """Spread each kernel's cases evenly over the queue, so that the slowest kernel's do not all come last."""
    totals = Counter(job.kernel for job in jobs)
    counters = {kernel: itertools.count() for kernel in totals}
    return sorted(jobs, key=lambda job: next(counters[job.kernel]) / totals[job.kernel])
