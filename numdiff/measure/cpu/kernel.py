"""The CPU kernel: the order in which plain loops go over a window. ``compiled`` compiles it with Numba.

A window is cut into blocks of whole tiles, and a block into runs of neighbouring elements. Each run of a block is read
and compared (``differences``). Then the block's scales are known, and each run is measured against its base (``steps``)
and held to the limits (``places``).

The type of the scratch space makes one source into two kernels. The *quick* one works in float32, and the *careful*
one in float64. Either gives up on a window whose squares overflow or underflow its type.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from numdiff.measure.cpu import differences, places, steps
from numdiff.measure.cpu.records import BFLOAT16, BUFFERS, FLOAT16, FLOAT32, NEW, NOISE, OLD, REFERENCE, RUN
from numdiff.measure.cpu.scalars import BFLOAT16_BITS, FLOAT16_BITS, inlined, jitable, pointer, value
from numdiff.measure.stats import Z_CAP
from numdiff.measure.tiles import SEGMENT

# The rows of the scratch space. The first five hold a value for each element of a block.
_OLD, _NEW, _BASE, _REST, _MISMATCHED, _SQUARES, _SEGMENTS, _SCALES, _WEIGHTS, _ERRORS, _COPY, _WIDE = range(
    BUFFERS
)


class _Block(NamedTuple):
    top: int  # In the window.
    left: int
    rows: int
    columns: int
    together: int  # The rows in a run.
    runs: int


class _Run(NamedTuple):
    """Whole rows of a block, or a part of one row."""

    row: int  # Of its first element, in the window.
    column: int
    start: int  # The same element's flat index in the tensor,
    offset: int  # its index in the block,
    segment: int  # and that of its segment.
    columns: int
    size: int


def measure_window(job: Any, addresses: Any, shape: Any, scratch: Any, results: Any, box: Any) -> bool:
    """Write a window's totals, which start at 0, and its box. Return whether they can be trusted.

    ``addresses`` has for each array that of the window's first element, or those of each of the window's rows.
    """
    totals = results[0]
    totals.measured, totals.max_abs, totals.worst = job.rows * job.columns, -1, -1
    for axis in range(shape.size):
        box[axis, 0], box[axis, 1] = shape[axis], 0
    marks, rest = _buffer(scratch, _MISMATCHED), _buffer(scratch, _REST)
    for i in range(job.capacity):
        marks[i] = rest[i] = 0
    least = differences.least_square(rest)
    for number in range(_block_count(job)):
        block, measured, nonfinite = _block(job, number), totals.measured, totals.nonfinite
        for k in range(block.runs):
            if not _read_run(job, _run(job, block, k), addresses, scratch, totals):
                return False
        if not job.storage[NOISE]:
            base = _buffer(scratch, _BASE if job.storage[REFERENCE] else _OLD)
            squares, scales = _buffer(scratch, _SQUARES), _buffer(scratch, _SEGMENTS)
            if not steps.find_scales(base, block.rows, block.columns, job, squares, scales):
                return False
        for k in range(block.runs):
            run = _run(job, block, k)
            in_place = totals.measured == measured and _reads_in_place(job, scratch)
            largest = _measure_run(job, block, run, in_place, addresses, scratch, totals)
            _hold_to_limits(
                job, run, addresses, scratch, largest, totals.nonfinite > nonfinite, shape, box, totals
            )
        if not totals.rms_base < 1 / least:
            return False
    for size in (totals.max_abs, totals.max_base, totals.new.max_abs, totals.old.max_abs):
        if 0 < size < math.sqrt(least):
            return False
    # Two NaN with other bits break ``bitwise``, and the buffers do not show that.
    return not (job.bitwise and totals.both_nan)


@inlined
def _read_run(job: Any, run: _Run, addresses: Any, scratch: Any, totals: Any) -> bool:
    """Read a run into the block's buffers, and add its differences to the totals. Return False if that is unsound."""
    old, new, size = _held(scratch, _OLD, run), _held(scratch, _NEW, run), run.size
    a, b = _address(job, run, addresses, OLD), _address(job, run, addresses, NEW)
    storage, own_type = job.storage[OLD], not job.widened
    if storage == BFLOAT16:
        sums = differences.read_sides(
            carray(a, size, BFLOAT16_BITS), carray(b, size, BFLOAT16_BITS), old, new, job.smallest
        )
    elif storage == FLOAT16:
        sums = differences.read_sides(
            carray(a, size, FLOAT16_BITS), carray(b, size, FLOAT16_BITS), old, new, job.smallest
        )
    elif storage == FLOAT32:
        sums = differences.read_sides(
            carray(a, size, np.float32), carray(b, size, np.float32), old, new, job.smallest
        )
    else:
        sums = differences.read_sides(
            carray(a, size, old.dtype), carray(b, size, old.dtype), old, new, job.smallest
        )
    finite = math.isfinite(sums.old_squares + sums.new_squares)
    if job.storage[REFERENCE] and not (finite and _reads_in_place(job, scratch)):
        base, rest, x = (
            _held(scratch, _BASE, run),
            _held(scratch, _REST, run),
            _address(job, run, addresses, REFERENCE),
        )
        if job.storage[REFERENCE] == FLOAT32:
            squares, largest, precise = differences.read_reference(carray(x, size, np.float32), base, rest)
        else:
            squares, largest, precise = differences.read_reference(carray(x, size, np.float64), base, rest)
        if not (finite and math.isfinite(squares)):
            squares, largest = differences.zero_unusable(base, rest, old, new, totals)
        if not precise:
            return False
        totals.rms_base += squares
        totals.max_base = max(totals.max_base, largest)
    if not finite:
        old_copy, new_copy = _held(scratch, _COPY, run), _held(scratch, _ERRORS, run)
        differences.copy_finite(old, new, old_copy, new_copy, _held(scratch, _MISMATCHED, run), totals)
        sums = differences.read_sides(old_copy, new_copy, old, new, job.smallest)
        own_type = own_type and storage != FLOAT16
    differences.add_ulps(sums, old, new, job, own_type, totals)
    if sums.max_abs >= old.dtype.type(totals.max_abs) and (sums.max_abs > 0 or totals.max_abs < 0):
        differences.note_largest_error(old, new, run.start, totals)
    return differences.add_sums(sums, old, new, job, totals)


@inlined
def _measure_run(
    job: Any, block: _Block, run: _Run, in_place: bool, addresses: Any, scratch: Any, totals: Any
) -> float:
    """Measure each side of a run against the base. Leave new's errors in their buffer, and return the largest."""
    referenced, noisy = job.storage[REFERENCE] != 0, job.storage[NOISE] != 0
    old, new = _held(scratch, _OLD, run), _held(scratch, _NEW, run)
    base, rest = _held(scratch, _BASE if referenced else _OLD, run), _held(scratch, _REST, run)
    scales, weights, errors = (
        _held(scratch, _SCALES, run),
        _held(scratch, _WEIGHTS, run),
        _held(scratch, _ERRORS, run),
    )
    reference = carray(_address(job, run, addresses, REFERENCE), run.size, old.dtype)
    noise = carray(_address(job, run, addresses, NOISE), run.size, BFLOAT16_BITS)
    if not noisy:
        steps.spread_scales(_buffer(scratch, _SEGMENTS), run.segment, block.rows, run.columns, scales)
    largest = math.inf if referenced else steps.add_unreferenced(new, old, scales, errors, job, totals)
    measured = in_place or largest <= job.cap * job.step
    if noisy and not measured:
        steps.weigh_by_noise(base, noise, scales, weights)
    elif not measured:
        totals.weight += steps.weigh_by_tiles(base, scales, weights)
    negative = 0
    for last in range(not referenced, 2):
        side, own = (new, totals.new) if last else (old, totals.old)
        if in_place:
            largest = steps.add_noisy(side, reference, noise, errors, job, totals, own)
        if not measured:
            largest = steps.add_side(side, base, rest, scales, weights, errors, job, own)
        if not (measured or noisy):
            steps.add_drift(side, base, rest, scales, job, own)
        if not (totals.negative or noisy):
            negative = steps.count_signs(side, base, job, own)
        steps.add_segments(errors, run.columns, largest, job, own)
    totals.negative += negative
    return min(largest, Z_CAP * job.step)


@inlined
def _hold_to_limits(
    job: Any,
    run: _Run,
    addresses: Any,
    scratch: Any,
    largest: float,
    mismatches: bool,
    shape: Any,
    box: Any,
    totals: Any,
) -> None:
    old, errors, local = _held(scratch, _OLD, run), _held(scratch, _ERRORS, run), job.local * job.step
    worst, at, limit, beyond = largest / local, -1, local, largest > local
    if job.explicit or mismatches:
        shares = carray(pointer(_buffer(scratch, _WIDE).ctypes.data), run.size, np.float64)
        worst, at = places.mark_beyond(
            old, _held(scratch, _NEW, run), errors, _held(scratch, _MISMATCHED, run), shares, job
        )
        limit, beyond = 0.0, worst > 1
    if beyond:
        places.add_beyond(errors, steps.rounded_down(limit, errors[0]), run.start, shape, box, totals)
    if worst > totals.worst or (worst == totals.worst and run.start < totals.worst_at):
        at = at if at >= 0 else places.first_at_least(errors, largest if worst else 0.0)
        if job.storage[NOISE]:
            scale = value(carray(_address(job, run, addresses, NOISE), run.size, BFLOAT16_BITS)[at])
        else:
            scale = max(_held(scratch, _SCALES, run)[at], 0 if job.storage[REFERENCE] else abs(old[at]))
        totals.worst, totals.worst_at = worst, run.start + at
        totals.worst_allowed = job.atol + job.rtol * abs(old[at]) if job.atol < math.inf else scale * local


@jitable
def _reads_in_place(job: Any, scratch: Any) -> bool:
    """Return whether a block with finite sides needs no copy of its reference. A block with noise is a single run."""
    return bool(job.storage[NOISE] and job.storage[REFERENCE] == FLOAT32 and scratch.itemsize == 4)


@jitable
def _block_count(job: Any) -> int:
    return ((job.rows - job.height) // job.block_rows + 1) * (
        (job.columns - job.width) // job.block_columns + 1
    )


@jitable
def _block(job: Any, number: int) -> _Block:
    """Return a window's block. What is left after the last whole tile belongs to the last block."""
    down, across = divmod(number, (job.columns - job.width) // job.block_columns + 1)
    top, left = down * job.block_rows, across * job.block_columns
    rows = job.block_rows if top + job.block_rows + job.height <= job.rows else job.rows - top
    columns = job.block_columns if left + job.block_columns + job.width <= job.columns else job.columns - left
    together = max(RUN // columns, 1) if columns == job.pitch else 1
    return _Block(
        top, left, rows, columns, together, (rows + together - 1) // together * ((columns + RUN - 1) // RUN)
    )


@jitable
def _run(job: Any, block: _Block, number: int) -> _Run:
    down, across = divmod(number, (block.columns + RUN - 1) // RUN)
    row, column = down * block.together, across * RUN
    columns = min(block.columns - column, RUN)
    return _Run(
        block.top + row,
        block.left + column,
        (job.top + block.top + row) * job.pitch + job.left + block.left + column,
        row * block.columns + column,
        column // SEGMENT * block.rows + row,
        columns,
        min(block.rows - row, block.together) * columns,
    )


@jitable
def _address(job: Any, run: _Run, addresses: Any, array: int) -> Any:
    """Return where a run's values are stored in one of the arrays."""
    if addresses.shape[1] > 1:
        return pointer(addresses[array, run.row] + run.column * job.itemsize[array])
    return pointer(addresses[array, 0] + (run.row * job.pitch + run.column) * job.itemsize[array])


@jitable
def _buffer(scratch: Any, buffer: int) -> Any:
    return carray(
        pointer(np.int64(scratch.ctypes.data) + buffer * scratch.strides[0]), scratch.shape[1], scratch.dtype
    )


@jitable
def _held(scratch: Any, buffer: int, run: _Run) -> Any:
    """Return a run's part of a buffer."""
    start = buffer * scratch.shape[1] + (run.offset if buffer <= _MISMATCHED else 0)
    return carray(pointer(np.int64(scratch.ctypes.data) + start * scratch.itemsize), run.size, scratch.dtype)
