"""The engine for tensors in files or in host memory. How a job is cut depends on it alone, not on the threads."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import device_bytes
from numdiff.errors import DamagedError
from numdiff.measure import compiled, numpy_engine, records
from numdiff.measure.peaks import Peaks, needed, remember
from numdiff.measure.pieces import Piece
from numdiff.measure.threads import in_parallel
from numdiff.measure.totals import Job, Totals, merge
from numdiff.measure.windows import BUFFER, BUFFERS, address, described, described_alike, windows

Kernels = Callable[[bool, int], compiled.Kernel | None]  # The careful or quick one, for so many elements.
_Part = records.Records | Totals  # Of one window: the record of a kernel, or else the definition's totals.

_own = threading.local()


def measure_large(
    jobs: Sequence[Job], kernels: Kernels, advance: Callable[[int, int], None], peaks: Peaks
) -> list[Totals | DamagedError]:
    """Each supported job's totals, or the error that kept its bytes from being read. Windows run in parallel."""
    settings = cache(lambda place, careful: records.settings([jobs[place]], careful=careful))

    def work(task: tuple[int, Piece]) -> tuple[int, int, _Part | DamagedError]:
        place, window = task
        try:
            return place, window.size, _measure_window(jobs[place], window, kernels, partial(settings, place))
        except DamagedError as error:
            return place, window.size, error

    for array in (array for job in jobs for array in (job.old, job.new, job.reference or job.old)):
        if device_bytes(array) is not None:
            array.raw(0, 1)  # Waits for the caller's stream, which other threads know nothing of.
    parts = defaultdict(list)
    tasks = ((place, window) for place, job in enumerate(jobs) for window in needed(peaks, job, windows(job)))
    for place, size, part in in_parallel(work, tasks):
        parts[place].append((size, part))
        advance(place, size)
    for place, job in enumerate(jobs):
        remember(peaks, job, [_peak(part) for _, part in parts[place]])
    return [_joined(job, parts[place]) for place, job in enumerate(jobs)]


def measure_alike(jobs: Sequence[Job], kernels: Kernels) -> list[Totals]:
    """Small jobs that differ only in their data, ``floor`` and ``local``."""
    (window,) = windows(jobs[0])
    descriptions, _held = described_alike(jobs, window)
    found, left = np.empty((len(jobs), records.FIELDS)), np.arange(len(jobs))
    for careful in _precisions(jobs):
        if left.size and (kernel := kernels(careful, window.size * left.size)):
            settings = records.settings(jobs, careful=careful)
            found[left] = written = _run(kernel, descriptions[left], settings[left])
            left = left[records.unsound(written, jobs[0], careful=careful)]
    unsound = left.tolist()
    defined = numpy_engine.measure_part([jobs[place] for place in unsound], window) if unsound else []
    by_place = dict(zip(unsound, defined, strict=True))
    return [
        by_place.get(place) or records.totals(job, found[place], window.size)
        for place, job in enumerate(jobs)
    ]


def _precisions(jobs: Sequence[Job]) -> tuple[bool, ...]:
    """Whether each kernel to try is the careful one."""
    return (False, True) if all(map(records.suits_float32, jobs)) else (True,)


def _measure_window(
    job: Job, window: Piece, kernels: Kernels, settings: Callable[[bool], NDArray[np.float64]]
) -> _Part:
    description, _held = described(job, window)
    for careful in _precisions([job]):
        if kernel := kernels(careful, window.size):
            record, limits = np.zeros((1, records.FIELDS)), settings(careful)
            kernel(description.buffer_info()[0], address(limits), address(record), _scratch())
            if not records.unsound(record, job, careful=careful)[0]:
                return record[0]
    return numpy_engine.measure_part([job], window)[0]


def _run(
    kernel: compiled.Kernel, descriptions: NDArray[np.int64], settings: NDArray[np.float64]
) -> records.Records:
    found, scratch = np.zeros((len(settings), records.FIELDS)), _scratch()
    rows = (range(address(a), address(a) + a.nbytes, a[0].nbytes) for a in (descriptions, settings, found))
    for addresses in zip(*rows, strict=True):
        kernel(*addresses, scratch)
    return found


def _scratch() -> int:
    """The address of this thread's buffers, on a cache line."""
    if not hasattr(_own, "address"):
        _own.space = np.zeros(BUFFER * BUFFERS + 8)
        _own.address = -(-address(_own.space) // 64) * 64
    return _own.address


def _peak(part: _Part | DamagedError) -> float:
    if isinstance(part, np.ndarray):
        return math.inf if part[records.FIELD.nonfinite] else float(part[records.FIELD.new_side_max_z])
    return part.new.max_z if isinstance(part, Totals) and not part.nonfinite else math.inf


def _joined(job: Job, parts: list[tuple[int, _Part | DamagedError]]) -> Totals | DamagedError:
    for _, part in parts:
        if isinstance(part, DamagedError):
            return part
    found = [part for _, part in parts if isinstance(part, Totals)]
    if written := [(size, part) for size, part in parts if isinstance(part, np.ndarray)]:
        sizes, rows = zip(*written, strict=True)
        found.append(records.totals(job, records.combined(np.array(rows)), sum(sizes)))
    return reduce(merge, found)
