"""The CPU kernel's second step: each element's scale, and the statistics of one side against the base.

The loops leave the step out of z. They write ``|side - x| / scale`` to ``errors``, and divide their sums later.
"""

from typing import Any, NamedTuple

import numpy as np

from numdiff.measure.cpu.differences import least_square
from numdiff.measure.cpu.scalars import (
    add,
    add_product,
    bits,
    clip,
    count,
    from_bits,
    inlined,
    jitable,
    larger,
    root,
    smaller,
    span,
    times_sign,
    value,
)
from numdiff.measure.stats import ROUGH, SHORTEST_TILE, VISIBLE, Z_CAP
from numdiff.measure.tiles import SEGMENT


@jitable
def find_scales(base: Any, rows: int, columns: int, job: Any, squares: Any, scales: Any) -> bool:
    """Write the scales of a block's segments, column by column. Return False if a segment's squares underflow."""
    real, length, height = base.dtype.type, job.segment, job.height
    least = least_square(base)
    segments, across = (columns + length - 1) // length, job.width // length
    for k in range(segments):
        left = min(k * length, columns - length)
        for row in range(rows):
            total, nonzero = real(0), np.int32(0)
            for i in span(row * columns + left, length):
                total = add_product(total, base[i], base[i])
            if total < least:
                for i in span(row * columns + left, length):
                    nonzero = count(nonzero, base[i] != 0)
                if nonzero:
                    return False
            squares[np.uint64(k * rows + row)] = total
    # The last tile on each axis is moved back, and comes first, so that its neighbour overwrites the overlap.
    for top in range((rows - 1) // height * height, -1, -height):
        for left in range((segments - 1) // across * across, -1, -across):
            corner = min(left, segments - across) * rows + min(top, rows - height)
            # A tile is one segment wide, or else has all the rows, so its segments are neighbours here.
            typical = _typical(squares, corner, height * across)
            for i in span(corner, height * across):
                scales[i] = typical
    floor = real(job.floor)
    for i in span(0, rows * segments):
        scales[i] = larger(root(larger(squares[i], scales[i]) / real(length)), floor)
    return True


@inlined
def _typical(squares: Any, start: int, size: int) -> Any:
    """Return the lesser of the mean and four times the lower median of some sums of squares, leaving out zeros."""
    real = squares.dtype.type
    total, filled, below = real(0), np.int32(0), np.int32(0)
    for i in span(start, size):
        total, filled = add(total, squares[i]), count(filled, squares[i] > 0)
    least, place = total / real(4 * filled if filled else 1), size - 1 - (filled >> 1)
    for i in span(start, size):
        below = count(below, squares[i] < least)
    if below > place:  # Only then is the median the lesser.
        for j in span(start, size):
            candidate, within = squares[j], np.int32(0)
            for i in span(start, size):
                within = count(within, squares[i] <= candidate)
            least = candidate if within > place and candidate < least else least
    return real(4) * least


@jitable
def spread_scales(of_segments: Any, first: int, rows: int, columns: int, scales: Any) -> None:
    """Give each element of a run its segment's scale. The run has so many columns, and its block so many rows."""
    for left in range(0, columns, SEGMENT):
        at, length = np.uint64(first + left // SEGMENT * rows), min(columns - left, SEGMENT)
        for row in range(scales.size // columns):
            scale = of_segments[at + np.uint64(row)]
            for i in span(row * columns + left, length):
                scales[i] = scale


@jitable
def weigh_by_tiles(base: Any, scales: Any, weights: Any) -> Any:
    """Raise the tiles' scales to the elements' own, fill in the weights' sizes, and return the sum of their squares."""
    total = base.dtype.type(0)
    for i in range(base.size):
        scale = larger(abs(base[i]), scales[i])
        weight = abs(base[i]) / scale
        scales[i], weights[i], total = scale, weight, add_product(total, weight, weight)
    return total


@jitable
def weigh_by_noise(base: Any, noise: Any, scales: Any, weights: Any) -> None:
    """Take the scales from the stored noise, and fill in the weights' sizes."""
    real = base.dtype.type
    for i in range(base.size):
        scales[i], weights[i] = value(noise[i]), real(1) if base[i] else real(0)


class _SideSums(NamedTuple):
    """The running statistics of one side that its loops share. The maxima are ``bits``."""

    squares: Any
    max_abs: Any
    largest: Any  # Of the errors at their scale.
    capped: Any
    max_capped: Any
    weighted: Any


@jitable
def _no_errors(zero: Any) -> _SideSums:
    return _SideSums(zero, bits(zero), bits(zero), np.int32(0), bits(zero), zero)


@jitable
def _with_error(side: _SideSums, error: Any, x: Any, share: Any, term: Any, cap: Any) -> _SideSums:
    """Add one element: its error, its base, the error's size at its scale, and that capped and weighted."""
    return _SideSums(
        add_product(side.squares, error, error),
        max(side.max_abs, bits(abs(error))),
        max(side.largest, bits(share)),
        count(side.capped, share > cap),
        max(side.max_capped, bits(abs(error) if share > cap else type(error)(0))),
        add(side.weighted, times_sign(term, error * x)),
    )


@jitable
def _add_to_totals(side: _SideSums, job: Any, totals: Any) -> float:
    """Add a run's statistics to one side's totals, and return its largest error at its scale."""
    totals.rms += side.squares
    totals.max_abs = max(totals.max_abs, np.float64(from_bits(side.max_abs)))
    totals.capped += side.capped if job.cap < Z_CAP else 0
    totals.max_capped = max(
        totals.max_capped, np.float64(from_bits(side.max_capped)) if job.cap < Z_CAP else 0.0
    )
    totals.weighted += side.weighted / job.step
    return np.float64(from_bits(side.largest))


@jitable
def add_side(
    side: Any, base: Any, rest: Any, scales: Any, weights: Any, errors: Any, job: Any, totals: Any
) -> float:
    """Add the statistics that every request has to one side's totals, and return the largest of the ``errors``."""
    zero = base.dtype.type(0)
    found, cap, abs_weighted = _no_errors(zero), rounded_down(job.cap * job.step, zero), zero
    for i in range(base.size):
        error = side[i] - base[i] - rest[i]
        x, weight, share = base[i], weights[i], abs(error) / scales[i]
        term = smaller(share, cap) * weight
        errors[i], found, abs_weighted = (
            share,
            _with_error(found, error, x, share, term, cap),
            add(abs_weighted, term),
        )
    totals.abs_weighted += abs_weighted / job.step
    return _add_to_totals(found, job, totals)


@jitable
def add_noisy(side: Any, reference: Any, noise: Any, errors: Any, job: Any, totals: Any, own: Any) -> float:
    """Do the work of ``read_reference``, ``weigh_by_noise`` and ``add_side`` in one loop, for a reference of the
    sides' type. That hides the wait for memory. It is called for both sides, so it adds half of the base's sums.
    """
    zero = side.dtype.type(0)
    squares, max_base, found, cap = zero, bits(zero), _no_errors(zero), rounded_down(job.cap * job.step, zero)
    for i in range(side.size):
        x = reference[i]
        squares, max_base = add_product(squares, x, x), max(max_base, bits(abs(x)))
        error = side[i] - x
        errors[i] = share = abs(error) / value(noise[i])
        found = _with_error(found, error, x, share, smaller(share, cap) if x else zero, cap)
    totals.rms_base += squares / 2
    totals.max_base = max(totals.max_base, np.float64(from_bits(max_base)))
    return _add_to_totals(found, job, own)


@jitable
def _drift(outward: Any, size: Any, scale: Any, smallest: Any) -> Any:
    """Return one element's term of the drift, from its error away from 0 and its base's magnitude."""
    real = type(size)
    return clip(outward / size, real(ROUGH)) if size >= larger(scale * real(VISIBLE), smallest) else real(0)


@jitable
def add_drift(side: Any, base: Any, rest: Any, scales: Any, job: Any, totals: Any) -> None:
    drift, smallest = base.dtype.type(0), base.dtype.type(job.smallest)
    for i in range(base.size):
        outward = times_sign(side[i] - base[i] - rest[i], base[i])
        drift = add(drift, _drift(outward, abs(base[i]), scales[i], smallest))
    totals.drift += drift


@jitable
def add_unreferenced(new: Any, old: Any, scales: Any, errors: Any, job: Any, totals: Any) -> float:
    """Do the work of ``weigh_by_tiles``, ``add_side`` and ``add_drift`` in one loop, which takes half as long.

    This is for a run without a reference. If an error is past the cap, only ``max_base`` is added to the totals.
    """
    real = old.dtype.type
    weights = abs_weighted = weighted = drift = real(0)
    smallest, max_base, largest = real(job.smallest), bits(real(0)), bits(real(0))
    for i in range(old.size):
        size, outward = abs(old[i]), times_sign(new[i] - old[i], old[i])
        scale = larger(size, scales[i])
        share, weight = outward / scale, size / scale
        errors[i] = abs(share)
        largest, max_base = max(largest, bits(abs(share))), max(max_base, bits(size))
        weights, drift = (
            add_product(weights, weight, weight),
            add(drift, _drift(outward, size, scale, smallest)),
        )
        abs_weighted, weighted = (
            add_product(abs_weighted, abs(share), weight),
            add_product(weighted, share, weight),
        )
    totals.max_base = max(totals.max_base, from_bits(max_base))
    if from_bits(largest) <= job.cap * job.step:
        totals.weight += weights
        totals.new.drift += drift
        totals.new.abs_weighted += abs_weighted / job.step
        totals.new.weighted += weighted / job.step
    return np.float64(from_bits(largest))


@jitable
def add_segments(errors: Any, columns: Any, largest: Any, job: Any, totals: Any) -> None:
    """Add a side's ``abs_z``, ``max_tile`` and ``max_z``, from the errors of a run whose rows have so many columns."""
    real = errors.dtype.type
    cap, total = real(job.cap * job.step), 0.0
    for left in range(0, columns, SEGMENT):
        length, most = min(columns - left, SEGMENT), real(0)
        for row in range(errors.size // columns):
            own = real(0)
            for i in span(row * columns + left, length):
                own = add(own, smaller(errors[i], cap))
            total, most = total + own, larger(most, own)
        if length >= SHORTEST_TILE:
            totals.max_tile = max(totals.max_tile, most / (length * job.step))
    totals.abs_z += total / job.step
    totals.max_z = max(totals.max_z, min(largest / job.step, Z_CAP))


@jitable
def count_signs(side: Any, base: Any, job: Any, totals: Any) -> int:
    """Add a side's ``zeroed``, and return the number of negative values in the base."""
    smallest, zeroed, negative = base.dtype.type(job.smallest), np.int32(0), np.int32(0)
    for i in range(base.size):
        zeroed, negative = count(zeroed, (base[i] >= smallest) & (side[i] <= 0)), count(negative, base[i] < 0)
    totals.zeroed += zeroed
    return int(negative)


@jitable
def rounded_down(limit: Any, like: Any) -> Any:
    """Return a limit in the type of another value, such that exactly the same values exceed it."""
    found = type(like)(limit)
    return from_bits(type(bits(found))(bits(found) - (found > limit)))
