"""The engine for tensors in files or in host memory. How a job is cut depends on it alone, not on the threads."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import groupby

import numpy as np

from numdiff.errors import DamagedError
from numdiff.measure import compiled, numpy_engine, records
from numdiff.measure.pieces import Piece
from numdiff.measure.threads import in_parallel
from numdiff.measure.totals import Job, Totals, merge
from numdiff.measure.windows import BUFFER, BUFFERS, described, windows

Kernels = Callable[[bool, int], compiled.Kernel | None]  # The careful or quick one, for so many elements.
_Part = records.Records | Totals | DamagedError

_own = threading.local()


def measure(
    jobs: Sequence[Job], kernels: Kernels, advance: Callable[[int, int], None]
) -> Iterator[Totals | DamagedError]:
    """Each supported job's totals, or the error that kept its bytes from being read."""

    def work(task: tuple[int, Piece]) -> tuple[int, int, _Part]:
        place, window = task
        try:
            return place, window.size, _measure_window(jobs[place], window, kernels)
        except DamagedError as error:
            return place, window.size, error

    tasks = ((place, window) for place, job in enumerate(jobs) for window in windows(job))
    for place, results in groupby(in_parallel(work, tasks), key=lambda result: result[0]):
        parts = []
        for _, size, part in results:
            parts.append((size, part))
            advance(place, size)
        yield _joined(jobs[place], parts)


def _measure_window(job: Job, window: Piece, kernels: Kernels) -> _Part:
    description, _held = described(job, window)
    for careful in (False, True) if records.suits_float32(job) else (True,):
        if (kernel := kernels(careful, window.size)) is None:
            break
        record, settings = np.zeros((1, records.FIELDS)), records.settings(job, careful=careful)
        kernel(description.ctypes.data, settings.ctypes.data, record.ctypes.data, _scratch())
        if not records.unsound(record, job.dtype, careful=careful)[0]:
            return record
    return numpy_engine.measure_part(job, window)


def _scratch() -> int:
    """The address of this thread's buffers, on a cache line."""
    if not hasattr(_own, "address"):
        _own.space = np.zeros(BUFFER * BUFFERS + 8)
        _own.address = -(-_own.space.ctypes.data // 64) * 64
    return _own.address


def _joined(job: Job, parts: list[tuple[int, _Part]]) -> Totals | DamagedError:
    for _, part in parts:
        if isinstance(part, DamagedError):
            return part
    found = [part for _, part in parts if isinstance(part, Totals)]
    if written := [(size, part) for size, part in parts if isinstance(part, np.ndarray)]:
        sizes, rows = zip(*written, strict=True)
        found.append(records.totals(job, np.concatenate(rows), sum(sizes)))
    return reduce(merge, found)
