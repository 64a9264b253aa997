"""Running the CPU kernel over tensors in files or host memory. The result does not depend on the number of threads."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, partial, reduce
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import device_bytes
from numdiff.errors import DamagedError
from numdiff.measure import numpy_engine, record_layout
from numdiff.measure.cpu import kernel_cache
from numdiff.measure.cpu.windows import BUFFER, BUFFERS, address, described, described_alike, windows
from numdiff.measure.stats import ErrorStats, Peaks, StatsRequest, merge_stats
from numdiff.measure.threads import in_parallel
from numdiff.measure.tiles import Piece

Kernels = Callable[
    [bool, int], kernel_cache.CompiledKernel | None
]  # The careful or quick one, for so many elements.
_Part = (
    record_layout.Records | ErrorStats
)  # Of one window: the record of a kernel, or else the definition's totals.

_own = threading.local()


def measure_large(
    requests: Sequence[StatsRequest], kernels: Kernels, advance: Callable[[int, int], None], peaks: Peaks
) -> list[ErrorStats | DamagedError]:
    """Each supported job's totals, or the error that kept its bytes from being read. Windows run in parallel."""
    settings = cache(lambda place, careful: record_layout.settings([requests[place]], careful=careful))

    def work(task: tuple[int, Piece]) -> tuple[int, int, _Part | DamagedError]:
        place, window = task
        try:
            return (
                place,
                window.size,
                _measure_window(requests[place], window, kernels, partial(settings, place)),
            )
        except DamagedError as error:
            return place, window.size, error

    for array in (
        array
        for request in requests
        for array in (request.old, request.new, request.reference or request.old)
    ):
        if device_bytes(array) is not None:
            array.raw(0, 1)  # Waits for the caller's stream, which other threads know nothing of.
    parts = defaultdict(list)
    tasks = (
        (place, window)
        for place, request in enumerate(requests)
        for window in _needed_windows(peaks, request, windows(request))
    )
    for place, size, part in in_parallel(work, tasks):
        parts[place].append((size, part))
        advance(place, size)
    for place, request in enumerate(requests):
        _remember_peaks(peaks, request, [_peak(part) for _, part in parts[place]])
    return [_joined(request, parts[place]) for place, request in enumerate(requests)]


def measure_alike(requests: Sequence[StatsRequest], kernels: Kernels) -> list[ErrorStats]:
    """Small jobs that differ only in their data, ``floor`` and ``local``."""
    (window,) = windows(requests[0])
    descriptions, _held = described_alike(requests, window)
    found, left = np.empty((len(requests), record_layout.FIELDS)), np.arange(len(requests))
    for careful in _precisions(requests):
        if left.size and (kernel := kernels(careful, window.size * left.size)):
            settings = record_layout.settings(requests, careful=careful)
            found[left] = written = _run(kernel, descriptions[left], settings[left])
            left = left[record_layout.unsound(written, requests[0], careful=careful)]
    unsound = left.tolist()
    defined = numpy_engine.measure_part([requests[place] for place in unsound], window) if unsound else []
    by_place = dict(zip(unsound, defined, strict=True))
    return [
        by_place.get(place) or record_layout.to_stats(request, found[place], window.size)
        for place, request in enumerate(requests)
    ]


def _precisions(requests: Sequence[StatsRequest]) -> tuple[bool, ...]:
    """Whether each kernel to try is the careful one."""
    return (False, True) if all(map(record_layout.suits_float32, requests)) else (True,)


def _measure_window(
    request: StatsRequest, window: Piece, kernels: Kernels, settings: Callable[[bool], NDArray[np.float64]]
) -> _Part:
    description, _held = described(request, window)
    for careful in _precisions([request]):
        if kernel := kernels(careful, window.size):
            record, limits = np.zeros((1, record_layout.FIELDS)), settings(careful)
            kernel(description.buffer_info()[0], address(limits), address(record), _scratch())
            if not record_layout.unsound(record, request, careful=careful)[0]:
                return record[0]
    return numpy_engine.measure_part([request], window)[0]


def _run(
    kernel: kernel_cache.CompiledKernel, descriptions: NDArray[np.int64], settings: NDArray[np.float64]
) -> record_layout.Records:
    found, scratch = np.zeros((len(settings), record_layout.FIELDS)), _scratch()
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
        return (
            math.inf
            if part[record_layout.FIELD.nonfinite]
            else float(part[record_layout.FIELD.new_side_max_z])
        )
    return part.new.max_z if isinstance(part, ErrorStats) and not part.nonfinite else math.inf


def _joined(
    request: StatsRequest, parts: list[tuple[int, _Part | DamagedError]]
) -> ErrorStats | DamagedError:
    for _, part in parts:
        if isinstance(part, DamagedError):
            return part
    found = [part for _, part in parts if isinstance(part, ErrorStats)]
    if written := [(size, part) for size, part in parts if isinstance(part, np.ndarray)]:
        sizes, rows = zip(*written, strict=True)
        found.append(
            record_layout.to_stats(request, record_layout.combine_records(np.array(rows)), sum(sizes))
        )
    return reduce(merge_stats, found)


# What a pass over a large job learns of each window, so that a later pass for places can leave most of them out.


_SURELY_BELOW = 1 - 1e-4  # Far more than the engines differ by.


def _remember_peaks(peaks: Peaks, request: StatsRequest, found: Sequence[float]) -> None:
    if not request.places_only and not request.forgive:
        peaks[_peaks_key(request)] = found


def _needed_windows(peaks: Peaks, request: StatsRequest, windows: Iterable[Piece]) -> Iterable[Piece]:
    """Where only places are wanted, the windows that may hold the worst element or one beyond the limit."""
    only_local = request.tolerance is None and request.ulps is None and not request.bitwise
    if not (
        request.places_only and only_local and request.local and (known := peaks.get(_peaks_key(request)))
    ):
        return windows
    least = min(request.local, max(known)) * _SURELY_BELOW
    return compress(windows, [peak >= least for peak in known])


def _peaks_key(request: StatsRequest) -> Hashable:
    return (
        request.old,
        request.new,
        request.reference,
        request.dtype,
        request.step,
        request.smallest,
        request.floor,
    )
