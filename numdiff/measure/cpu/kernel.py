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


class _Block(NamedTuple):
    """A rectangle of whole tiles. With noise it is a single run."""

    top: int  # In the window.
    left: int
    rows: int
    columns: int
    together: int  # The rows in a run.
    runs: int


class _Run(NamedTuple):
    """Whole rows of a block, or a part of one row."""

    start: int  # The flat index of its first element in the tensor,
    offset: int  # that element's index in the block,
    segment: int  # and the index of its segment there.
    columns: int
    size: int
    # Where its values are stored.
    old: Any
    new: Any
    reference: Any
    noise: Any


class _Buffers(NamedTuple):
    """A run's part of each row of the scratch space."""

    # These last as long as the block.
    old: Any
    new: Any
    base: Any  # The reference.
    rest: Any  # What ``base`` cannot hold of a wider reference, and else 0.
    mismatched: Any  # 1 for a mismatched NaN or infinity, until ``mark_beyond`` has read it.
    # Each run uses these anew.
    scales: Any
    weights: Any
    errors: Any


# The last rows of the scratch space: two with a value for each segment of a block, and one for a run in float64.
_SQUARES, _SEGMENT_SCALES, _SHARES = range(len(_Buffers._fields), BUFFERS)


def measure_window(job: Any, addresses: Any, shape: Any, scratch: Any, results: Any, box: Any) -> bool:
    """Write a window's totals, which start at 0, and its box. Return whether they can be trusted.

    ``addresses`` has for each array that of the window's first element, or those of each of the window's rows.
    """
    totals, whole = results[0], _buffers(scratch, 0, job.capacity)
    totals.measured, totals.max_abs, totals.worst = job.rows * job.columns, -1, -1
    for axis in range(shape.size):
        box[axis, 0], box[axis, 1] = shape[axis], 0
    for i in range(job.capacity):
        whole.mismatched[i] = whole.rest[i] = 0
    least, base = differences.least_square(whole.old), whole.base if job.storage[REFERENCE] else whole.old
    squares, scales = (
        _row(scratch, _SQUARES, 0, job.capacity),
        _row(scratch, _SEGMENT_SCALES, 0, job.capacity),
    )
    shares = carray(pointer(_row(scratch, _SHARES, 0, RUN).ctypes.data), RUN, np.float64)
    # Beside noise, a float32 reference is copied only where a side is not finite.
    in_place = job.storage[NOISE] != 0 and job.storage[REFERENCE] == FLOAT32 and scratch.itemsize == 4
    across = (job.columns - job.width) // job.block_columns + 1
    for number in range(((job.rows - job.height) // job.block_rows + 1) * across):
        block = _block(job, number // across, number % across)
        measured, nonfinite = totals.measured, totals.nonfinite
        for k in range(block.runs):
            run = _run(job, addresses, block, k)
            if not _read_run(job, run, _buffers(scratch, run.offset, run.size), in_place, totals):
                return False
        if not (
            job.storage[NOISE] or steps.find_scales(base, block.rows, block.columns, job, squares, scales)
        ):
            return False
        for k in range(block.runs):
            run = _run(job, addresses, block, k)
            held = _buffers(scratch, run.offset, run.size)
            if not job.storage[NOISE]:
                steps.spread_scales(scales, run.segment, block.rows, run.columns, held.scales)
            largest = _measure_run(job, run, held, in_place and totals.measured == measured, totals)
            _hold_to_limits(job, run, held, largest, totals.nonfinite > nonfinite, shares, shape, box, totals)
        if not totals.rms_base < 1 / least:
            return False
    for size in (totals.max_abs, totals.max_base, totals.new.max_abs, totals.old.max_abs):
        if 0 < size < math.sqrt(least):
            return False
    # Two NaN with other bits break ``bitwise``, and the buffers do not show that.
    return not (job.bitwise and totals.both_nan)


@inlined
def _read_run(job: Any, run: _Run, held: _Buffers, in_place: bool, totals: Any) -> bool:
    """Read a run into the block's buffers, and add its differences to the totals. Return False if that is unsound."""
    old, new, size, storage, own_type = held.old, held.new, run.size, job.storage[OLD], not job.widened
    if storage == BFLOAT16:
        sums = differences.read_sides(run.old, run.new, BFLOAT16_BITS, old, new, job.smallest)
    elif storage == FLOAT16:
        sums = differences.read_sides(run.old, run.new, FLOAT16_BITS, old, new, job.smallest)
    elif storage == FLOAT32:
        sums = differences.read_sides(run.old, run.new, np.dtype(np.float32), old, new, job.smallest)
    else:
        sums = differences.read_sides(run.old, run.new, old.dtype, old, new, job.smallest)
    finite = math.isfinite(sums.old_squares + sums.new_squares)
    if job.storage[REFERENCE] and not (in_place and finite):
        if job.storage[REFERENCE] == FLOAT32:
            found = differences.read_reference(carray(run.reference, size, np.float32), held.base, held.rest)
        else:
            found = differences.read_reference(carray(run.reference, size, np.float64), held.base, held.rest)
        squares, largest, precise = found
        if not precise:
            return False
        if not (finite and math.isfinite(squares)):
            squares, largest = differences.zero_unusable(held.base, held.rest, old, new, totals)
        totals.rms_base += squares
        totals.max_base = max(totals.max_base, largest)
    if not finite:  # Two buffers that are free until the next step take the finite values, to be read again.
        differences.copy_finite(old, new, held.scales, held.errors, held.mismatched, totals)
        copies = pointer(held.scales.ctypes.data), pointer(held.errors.ctypes.data)
        sums = differences.read_sides(copies[0], copies[1], old.dtype, old, new, job.smallest)
        own_type = own_type and storage != FLOAT16
    differences.add_ulps(sums, old, new, job, own_type, totals)
    if sums.max_abs >= old.dtype.type(totals.max_abs) and (sums.max_abs > 0 or totals.max_abs < 0):
        differences.note_largest_error(old, new, run.start, totals)
    return differences.add_sums(sums, old, new, job, totals)


@inlined
def _measure_run(job: Any, run: _Run, held: _Buffers, in_place: bool, totals: Any) -> float:
    """Measure each side of a run against the base. Leave new's errors in their buffer, and return the largest."""
    referenced, noisy = job.storage[REFERENCE] != 0, job.storage[NOISE] != 0
    base, scales, errors = held.base if referenced else held.old, held.scales, held.errors
    reference, noise = carray(run.reference, run.size, base.dtype), carray(run.noise, run.size, BFLOAT16_BITS)
    # The two commonest requests each have one loop that does the work of several.
    largest = math.inf if referenced else steps.add_unreferenced(held.new, base, scales, errors, job, totals)
    fused = in_place or largest <= job.cap * job.step
    if noisy and not fused:
        steps.weigh_by_noise(base, noise, scales, held.weights)
    elif not fused:
        totals.weight += steps.weigh_by_tiles(base, scales, held.weights)
    negative = 0
    for number in range(OLD if referenced else NEW, NEW + 1):
        side, own = (held.new, totals.new) if number == NEW else (held.old, totals.old)
        if in_place:
            largest = steps.add_noisy(side, reference, noise, errors, job, totals, own)
        if not fused:
            largest = steps.add_side(side, base, held.rest, scales, held.weights, errors, job, own)
        if not (fused or noisy):
            steps.add_drift(side, base, held.rest, scales, job, own)
        if not (totals.negative or noisy):
            negative = steps.count_signs(side, base, job, own)
        steps.add_segments(errors, run.columns, largest, job, own)
    totals.negative += negative
    return min(largest, Z_CAP * job.step)


@inlined
def _hold_to_limits(
    job: Any,
    run: _Run,
    held: _Buffers,
    largest: float,
    mismatches: bool,
    shares: Any,
    shape: Any,
    box: Any,
    totals: Any,
) -> None:
    """Count a run's elements that are beyond, and note its worst element if that is the worst so far."""
    old, errors, local = held.old, held.errors, job.local * job.step
    worst, at, limit, beyond = largest / local, -1, local, largest > local
    if job.explicit or mismatches:
        worst, at = places.mark_beyond(old, held.new, errors, held.mismatched, shares, job)
        limit, beyond = 0.0, worst > 1
    if beyond:
        places.add_beyond(errors, steps.rounded_down(limit, errors[0]), run.start, shape, box, totals)
    if worst > totals.worst or (worst == totals.worst and run.start < totals.worst_at):
        at = at if at >= 0 else places.first_at_least(errors, largest if worst else 0.0)
        if job.storage[NOISE]:
            scale = value(carray(run.noise, run.size, BFLOAT16_BITS)[at])
        else:
            scale = max(held.scales[at], 0 if job.storage[REFERENCE] else abs(old[at]))
        totals.worst, totals.worst_at = worst, run.start + at
        totals.worst_allowed = job.atol + job.rtol * abs(old[at]) if job.atol < math.inf else scale * local


@jitable
def _block(job: Any, down: int, across: int) -> _Block:
    """Return a window's block. What is left after the last whole tile belongs to the last block."""
    top, left = down * job.block_rows, across * job.block_columns
    rows = job.block_rows if top + job.block_rows + job.height <= job.rows else job.rows - top
    columns = job.block_columns if left + job.block_columns + job.width <= job.columns else job.columns - left
    together = max(RUN // columns, 1) if columns == job.pitch else 1
    runs = (rows + together - 1) // together * ((columns + RUN - 1) // RUN)
    return _Block(top, left, rows, columns, together, runs)


@jitable
def _run(job: Any, addresses: Any, block: _Block, number: int) -> _Run:
    """Return a block's run."""
    per_row = (block.columns + RUN - 1) // RUN
    row, column = number // per_row * block.together, number % per_row * RUN
    top, left, columns = block.top + row, block.left + column, min(block.columns - column, RUN)
    span, ahead = (top, left) if addresses.shape[1] > 1 else (0, top * job.pitch + left)
    return _Run(
        (job.top + top) * job.pitch + job.left + left,
        row * block.columns + column,
        column // SEGMENT * block.rows + row,
        columns,
        min(block.rows - row, block.together) * columns,
        pointer(addresses[OLD, span] + ahead * job.itemsize[OLD]),
        pointer(addresses[NEW, span] + ahead * job.itemsize[NEW]),
        pointer(addresses[REFERENCE, span] + ahead * job.itemsize[REFERENCE]),
        pointer(addresses[NOISE, span] + ahead * job.itemsize[NOISE]),
    )


@jitable
def _buffers(scratch: Any, offset: int, size: int) -> _Buffers:
    return _Buffers(
        _row(scratch, 0, offset, size),
        _row(scratch, 1, offset, size),
        _row(scratch, 2, offset, size),
        _row(scratch, 3, offset, size),
        _row(scratch, 4, offset, size),
        _row(scratch, 5, 0, size),
        _row(scratch, 6, 0, size),
        _row(scratch, 7, 0, size),
    )


@jitable
def _row(scratch: Any, row: int, start: int, size: int) -> Any:
    """Return a part of a row of the scratch space. Unlike a slice, it has no reference count to keep."""
    address = np.int64(scratch.ctypes.data) + (row * scratch.shape[1] + start) * scratch.itemsize
    return carray(pointer(address), size, scratch.dtype)
