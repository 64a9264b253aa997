"""The engine for tensors in files or in host memory. How a job is cut depends on it alone, not on the threads."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import device_bytes
from numdiff.errors import DamagedError
from numdiff.measure import compiled, numpy_engine, records
from numdiff.measure.pieces import Piece
from numdiff.measure.threads import in_parallel
from numdiff.measure.totals import Job, Totals, merge
from numdiff.measure.windows import BUFFER, BUFFERS, described, windows

Kernels = Callable[[bool, int], compiled.Kernel | None]  # The careful or quick one, for so many elements.
_Part = records.Records | Totals  # Of one window: the record of a kernel, or else the definition's totals.

_own = threading.local()


def measure_large(
    jobs: Sequence[Job], kernels: Kernels, advance: Callable[[int, int], None]
) -> list[Totals | DamagedError]:
    """Each supported job's totals, or the error that kept its bytes from being read. Windows run in parallel."""

    def work(task: tuple[int, Piece]) -> tuple[int, int, _Part | DamagedError]:
        place, window = task
        try:
            return place, window.size, _measure_window([jobs[place]], window, kernels)[0]
        except DamagedError as error:
            return place, window.size, error

    for array in (array for job in jobs for array in (job.old, job.new, job.reference or job.old)):
        if device_bytes(array) is not None:
            array.raw(0, 1)  # Waits for the caller's stream, which other threads know nothing of.
    parts = defaultdict(list)
    tasks = ((place, window) for place, job in enumerate(jobs) for window in windows(job))
    for place, size, part in in_parallel(work, tasks):
        parts[place].append((size, part))
        advance(place, size)
    return [_joined(job, parts[place]) for place, job in enumerate(jobs)]


def measure_alike(jobs: Sequence[Job], kernels: Kernels) -> list[Totals]:
    """Small jobs that differ only in their data, ``floor`` and ``local``."""
    (window,) = windows(jobs[0])
    return [
        part if isinstance(part, Totals) else records.totals(job, part, window.size)
        for job, part in zip(jobs, _measure_window(jobs, window, kernels), strict=True)
    ]


def _measure_window(jobs: Sequence[Job], window: Piece, kernels: Kernels) -> list[_Part]:
    descriptions, _held = described(jobs, window)
    found, left = np.empty((len(jobs), records.FIELDS)), np.arange(len(jobs))
    for careful in (False, True) if all(map(records.suits_float32, jobs)) else (True,):
        if left.size and (kernel := kernels(careful, window.size * left.size)):
            settings = records.settings(jobs, careful=careful)
            found[left] = written = _run(kernel, descriptions[left], settings[left])
            left = left[records.unsound(written, jobs[0], careful=careful)]
    parts: list[_Part] = list(found)
    if left.size:
        defined = numpy_engine.measure_part([jobs[place] for place in left.tolist()], window)
        for place, totals in zip(left, defined, strict=True):
            parts[place] = totals
    return parts


def _run(
    kernel: compiled.Kernel, descriptions: NDArray[np.int64], settings: NDArray[np.float64]
) -> records.Records:
    found, scratch = np.zeros((len(settings), records.FIELDS)), _scratch()
    rows = (
        range(a.ctypes.data, a.ctypes.data + a.nbytes, a[0].nbytes) for a in (descriptions, settings, found)
    )
    for addresses in zip(*rows, strict=True):
        kernel(*addresses, scratch)
    return found


def _scratch() -> int:
    """The address of this thread's buffers, on a cache line."""
    if not hasattr(_own, "address"):
        _own.space = np.zeros(BUFFER * BUFFERS + 8)
        _own.address = -(-_own.space.ctypes.data // 64) * 64
    return _own.address


def _joined(job: Job, parts: list[tuple[int, _Part | DamagedError]]) -> Totals | DamagedError:
    for _, part in parts:
        if isinstance(part, DamagedError):
            return part
    found = [part for _, part in parts if isinstance(part, Totals)]
    if written := [(size, part) for size, part in parts if isinstance(part, np.ndarray)]:
        sizes, rows = zip(*written, strict=True)
        found.append(records.totals(job, records.combined(np.array(rows)), sum(sizes)))
    return reduce(merge, found)
