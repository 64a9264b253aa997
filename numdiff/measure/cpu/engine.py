"""Running the CPU kernels over tensors in files or host memory. The result does not depend on the number of threads.

A tensor is mapped and measured a *window* at a time. A window that the quick kernel gives up on goes to the careful
one, and from there to the NumPy engine.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache, reduce
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import Bytes, device_bytes
from numdiff.dtypes import DTYPES, DType, decode
from numdiff.errors import DamagedError
from numdiff.measure import numpy_engine
from numdiff.measure.cpu import records
from numdiff.measure.stats import ErrorStats, Peaks, StatsRequest, merge_stats
from numdiff.measure.threads import in_parallel
from numdiff.measure.tiles import Piece, pieces, tiling
from numdiff.measure.totals import KINDS, to_stats

# Gives the careful kernel or the quick one, for so many elements, if it is to be had.
Kernels = Callable[[bool, int], Callable[..., bool] | None]

WINDOW_BYTES = 16 << 20  # Of all the arrays together.
_STORAGES = {
    "float16": records.FLOAT16,
    "bfloat16": records.BFLOAT16,
    "float32": records.FLOAT32,
    "float64": records.FLOAT64,
}
_SURELY_BELOW = 1 - 1e-4  # The engines differ by far less.
_per_thread = threading.local()


def is_supported(request: StatsRequest) -> bool:
    """Return whether a kernel can take the request: real floating types of whole bytes, with a sign and a zero."""
    dtypes = request.old.dtype, request.new.dtype, (request.reference or request.old).dtype
    return _are_plain(*dtypes) and (not request.bitwise or dtypes[0] is dtypes[1])


@lru_cache
def _are_plain(*dtypes: DType) -> bool:
    return all(dtype.kind == "float" and dtype.bits >= 8 and dtype.mantissa for dtype in dtypes)


def needs_care(request: StatsRequest) -> bool:
    """Return whether float32 cannot hold the request's values or its settings."""
    return request.old.dtype.bits > 32 or request.new.dtype.bits > 32 or request.floor > 2.0**60


def measure_large(
    requests: Sequence[StatsRequest], kernels: Kernels, advance: Callable[[int, int], None], peaks: Peaks
) -> list[ErrorStats | DamagedError]:
    """Return each request's statistics, or the error that kept its bytes from being read. Windows run in parallel."""

    def work(task: tuple[int, Piece]) -> tuple[int, int, ErrorStats | DamagedError]:
        place, window = task
        try:
            return place, window.size, _measure_window([requests[place]], window, kernels)[0]
        except DamagedError as error:
            return place, window.size, error

    for array in (array for request in requests for array in request.arrays):
        if device_bytes(array) is not None:
            array.raw(0, 1)  # Waits for the caller's stream, which other threads know nothing of.
    parts: dict[int, list[Any]] = defaultdict(list)
    tasks = ((place, window) for place, request in enumerate(requests) for window in _windows(request, peaks))
    for place, size, part in in_parallel(work, tasks):
        parts[place].append(part)
        advance(place, size)
    found = []
    for place, request in enumerate(requests):
        damage = [part for part in parts[place] if isinstance(part, DamagedError)]
        found.append(damage[0] if damage else reduce(merge_stats, parts[place]))
        if not (damage or request.places_only):
            peaks[_peaks_key(request)] = [
                math.inf if part.nonfinite else part.new.max_z for part in parts[place]
            ]
    return found


def measure_alike(requests: Sequence[StatsRequest], kernels: Kernels) -> list[ErrorStats]:
    """Measure small requests that differ only in their data, ``floor`` and ``local``, in one call."""
    tiles = tiling(requests[0].old.shape)
    return _measure_window(requests, Piece(tiles, range(tiles.rows), range(tiles.columns)), kernels)


def _windows(request: StatsRequest, peaks: Peaks) -> Iterable[Piece]:
    """Return the windows to measure. A pass for places alone needs those with the worst element or one beyond."""
    size = WINDOW_BYTES * 8 // sum(dtype.bits for dtype in _stored_types(request))
    windows = pieces(tiling(request.old.shape), size)
    known = peaks.get(_peaks_key(request)) if request.places_only and not _is_explicit(request) else None
    if not (known and request.local):
        return windows
    least = min(request.local, max(known)) * _SURELY_BELOW
    return compress(windows, [peak >= least for peak in known])


def _peaks_key(request: StatsRequest) -> Hashable:
    return *request.arrays, request.dtype, request.step, request.smallest, request.floor


def _measure_window(requests: Sequence[StatsRequest], window: Piece, kernels: Kernels) -> list[ErrorStats]:
    dtypes = _stored_types(requests[0])
    addresses, _held = _read(requests, window, dtypes)
    jobs, shape = _jobs(requests, window, dtypes), np.array(requests[0].old.shape, np.int64)
    found: dict[int, ErrorStats] = {}
    left = list(range(len(requests)))
    for careful in (True,) if any(map(needs_care, requests)) else (False, True):
        if left and (kernel := kernels(careful, window.size * len(left))):
            scratch, box = _scratch(int(jobs["capacity"][0]), careful), np.empty((shape.size, 2), np.int64)
            for place in left:
                totals = np.zeros(1, records.TOTALS)
                if kernel(jobs[place], addresses[place], shape, scratch, totals, box):
                    named = dict(zip(KINDS, totals.view(records.FLAT_TOTALS).item(), strict=True))
                    around = (
                        tuple((start, stop) for start, stop in box.tolist())
                        if named["beyond"] and box.size
                        else None
                    )
                    found[place] = to_stats(requests[place], named, around)
            left = [place for place in left if place not in found]
    if left:
        found |= zip(
            left, numpy_engine.measure_part([requests[place] for place in left], window), strict=True
        )
    return [found[place] for place in range(len(requests))]


def _is_explicit(request: StatsRequest) -> bool:
    return request.tolerance is not None or request.ulps is not None or request.bitwise


def _stored_types(request: StatsRequest) -> list[DType]:
    """Return the type in which the kernel reads each array. It has loops for the common combinations only."""
    old, new, *others = (array.dtype for array in request.arrays)
    if old is not new or old.bits == 8:
        old = DTYPES["float64" if max(old.bits, new.bits) == 64 else "float32"]
    if others and others[0].bits < 32:
        others[0] = DTYPES["float32"]
    return [old, old, *others]


def _read(
    requests: Sequence[StatsRequest], window: Piece, dtypes: list[DType]
) -> tuple[NDArray[np.int64], list[Bytes]]:
    """Return the addresses of a window as ``[requests, arrays, spans]``, and the bytes that they point into."""
    rows, columns, pitch = window.rows, window.columns, window.tiles.columns
    if len(columns) == pitch:
        spans = [(rows.start * pitch, rows.stop * pitch)]
    else:
        spans = [(row * pitch + columns.start, row * pitch + columns.stop) for row in rows]
    addresses, held = np.zeros((len(requests), 4, len(spans)), np.int64), []
    for number, arrays in enumerate(zip(*(request.arrays for request in requests), strict=True)):
        for place, span in enumerate(spans):
            parts = [array.raw(*span) for array in arrays]
            # Asking NumPy for an address takes longer than copying a small tensor.
            data = np.concatenate(parts) if len(parts) > 1 else np.ascontiguousarray(parts[0])
            if arrays[0].dtype is not dtypes[number]:
                with np.errstate(invalid="ignore"):  # A signalling NaN becomes a quiet one.
                    data = (
                        decode(data, arrays[0].dtype).astype(dtypes[number].name, copy=False).view(np.uint8)
                    )
            addresses[:, number, place] = data.ctypes.data + np.arange(0, data.size, data.size // len(parts))
            held.append(data)
    return addresses, held


def _jobs(requests: Sequence[StatsRequest], window: Piece, dtypes: list[DType]) -> NDArray[np.void]:
    request, tiles, columns = requests[0], window.tiles, len(window.columns)
    # Measured noise needs no tiles, so its blocks are single runs.
    height, width = (tiles.height, tiles.width) if request.noise is None else (1, 1)
    block_columns = max(records.BLOCK_COLUMNS // width, 1) * width if request.noise is None else records.RUN
    block_rows = max(records.RUN // (columns * height), 1) * height if columns == tiles.columns else height
    rtol, atol = request.tolerance or (0.0, math.inf)
    absent = [0] * (4 - len(dtypes))
    fields = {
        "top": window.rows.start,
        "left": window.columns.start,
        "rows": len(window.rows),
        "columns": columns,
        "pitch": tiles.columns,
        "height": height,
        "width": width,
        "segment": tiles.segment,
        "block_rows": block_rows,
        "block_columns": block_columns,
        "capacity": min(block_rows + len(window.rows) % height, len(window.rows))
        * min(block_columns + width - 1, columns),
        "mantissa": request.dtype.mantissa,
        "min_exponent": request.dtype.min_exponent,
        "step": request.step,
        "smallest": request.smallest,
        "floor": [max(each.floor, each.smallest) for each in requests],
        "cap": request.cap,
        "local": [math.inf if each.local is None else each.local for each in requests],
        "rtol": rtol,
        "atol": atol,
        "ulps": math.inf if request.ulps is None else request.ulps,
        "storage": [_STORAGES[dtype.name] for dtype in dtypes] + absent,
        "itemsize": [dtype.bits // 8 for dtype in dtypes] + absent,
        "widened": dtypes[0] is not request.dtype,
        "bitwise": request.bitwise,
        "explicit": _is_explicit(request),
    }
    jobs = np.empty(len(requests), records.JOB)
    for name in records.JOB.names or ():
        jobs[name] = fields[name]
    return jobs


def _scratch(capacity: int, careful: bool) -> NDArray[Any]:
    """Return this thread's buffers. Each starts on a cache line, and at another place in a page than the others."""
    dtype = np.dtype(np.float64 if careful else np.float32)
    pitch = -(-max(capacity * dtype.itemsize, records.RUN * 8) // 4096) * 4096 + 320
    if len(getattr(_per_thread, "space", ())) < records.BUFFERS * pitch + 64:
        _per_thread.space = np.empty(records.BUFFERS * pitch + 64, np.uint8)
    space: Bytes = _per_thread.space
    return (
        space[-space.ctypes.data % 64 :][: records.BUFFERS * pitch].view(dtype).reshape(records.BUFFERS, -1)
    )
