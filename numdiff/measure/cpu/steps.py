"""The CPU kernel's second step: each element's scale, and the statistics of one side against the base.

The loops leave the step out of z. They write ``|side - x| / scale`` to ``errors``, and divide their sums later.
"""

import math
from typing import Any

import numpy as np

from numdiff.measure.cpu.differences import dot, least_square
from numdiff.measure.cpu.records import NOISE
from numdiff.measure.cpu.scalars import (
    add,
    add_product,
    bits,
    clip,
    count,
    from_bits,
    jitable,
    larger,
    part,
    smaller,
    times_sign,
    value,
)
from numdiff.measure.stats import ROUGH, SHORTEST_TILE, VISIBLE, Z_CAP
from numdiff.measure.tiles import SEGMENT


@jitable
def find_scales(base: Any, rows: int, columns: int, job: Any, squares: Any, scales: Any, tile: Any) -> bool:
    """Write the scale of each of a block's segments, row by row. Return False if a segment's squares underflow."""
    real, length, height = base.dtype.type, job.segment, job.height
    segments, across = (columns + length - 1) // length, job.width // length
    for row in range(rows):
        for k in range(segments):
            segment = part(base, row * columns + min(k * length, columns - length), length)
            squares[row * segments + k] = total = dot(segment, segment)
            if total < least_square(base) and _has_nonzero(segment):
                return False
    # The last tile on each axis is moved back, and comes first, so that its neighbour overwrites the overlap.
    for top in range((rows - 1) // height * height, -1, -height):
        for left in range((segments - 1) // across * across, -1, -across):
            corner = min(top, rows - height) * segments + min(left, segments - across)
            for k in range(across):
                for row in range(height):
                    tile[k * height + row] = squares[corner + row * segments + k]
            typical = _typical(part(tile, 0, height * across))
            for k in range(across):
                for row in range(height):
                    scales[corner + row * segments + k] = typical
    floor = real(job.floor)
    for k in range(rows * segments):
        scales[k] = larger(math.sqrt(larger(squares[k], scales[k]) / real(length)), floor)
    return True


@jitable
def _has_nonzero(values: Any) -> Any:
    found = np.int32(0)
    for i in range(values.size):
        found = count(found, values[i] != 0)
    return found > 0


@jitable
def spread_scales(of_segments: Any, columns: int, scales: Any) -> None:
    """Give each element of a run, whose rows have so many columns, its segment's scale."""
    k = 0
    for start in range(0, scales.size, columns):
        for left in range(0, columns, SEGMENT):
            segment, scale = part(scales, start + left, min(columns - left, SEGMENT)), of_segments[k]
            for i in range(segment.size):
                segment[i] = scale
            k += 1


@jitable
def _typical(squares: Any) -> Any:
    """Return the lesser of the mean and four times the lower median of the sums of squares that are not 0."""
    real = squares.dtype.type
    total, filled, below = real(0), np.int32(0), np.int32(0)
    for k in range(squares.size):
        total, filled = add(total, squares[k]), count(filled, squares[k] > 0)
    least, place = total / real(4 * max(filled, 1)), squares.size - 1 - filled // 2
    for k in range(squares.size):
        below = count(below, squares[k] < least)
    if below > place:  # Only then is the median the lesser.
        for j in range(squares.size):
            candidate, within = squares[j], np.int32(0)
            for k in range(squares.size):
                within = count(within, squares[k] <= candidate)
            least = candidate if within > place and candidate < least else least
    return real(4) * least


@jitable
def weigh_by_tiles(base: Any, scales: Any, weights: Any) -> Any:
    """Raise the tiles' scales to the elements' own, fill in the weights, and return the sum of their squares."""
    total = base.dtype.type(0)
    for i in range(base.size):
        scale = larger(abs(base[i]), scales[i])
        weight = base[i] / scale
        scales[i], weights[i], total = scale, weight, add_product(total, weight, weight)
    return total


@jitable
def weigh_by_noise(base: Any, noise: Any, scales: Any, weights: Any) -> Any:
    """Take the scales from the stored noise, fill in the weights, and return the sum of their squares."""
    real = base.dtype.type
    total = real(0)
    for i in range(base.size):
        x = base[i]
        weight = real(x != 0)
        scales[i], weights[i], total = value(noise[i]), times_sign(weight, x), add(total, weight)
    return total


@jitable
def add_side(
    side: Any, base: Any, rest: Any, scales: Any, weights: Any, errors: Any, job: Any, totals: Any
) -> float:
    """Add the statistics that every request has to one side's totals, and return the largest of the ``errors``."""
    real = base.dtype.type
    cap, squares, abs_weighted, weighted = rounded_down(job.cap * job.step, base), real(0), real(0), real(0)
    max_abs, largest, capped = bits(real(0)), bits(real(0)), np.int32(0)
    for i in range(base.size):
        error = side[i] - base[i] - rest[i]
        squares, max_abs = add_product(squares, error, error), max(max_abs, bits(abs(error)))
        errors[i] = share = abs(error) / scales[i]
        largest, capped = max(largest, bits(share)), count(capped, share > cap)
        term = smaller(share, cap) * weights[i]
        abs_weighted, weighted = add(abs_weighted, abs(term)), add(weighted, times_sign(term, error))
    totals.rms += squares
    totals.max_abs = max(totals.max_abs, from_bits(max_abs))
    totals.capped += capped if job.storage[NOISE] and job.cap < Z_CAP else 0
    totals.abs_weighted += abs_weighted / job.step
    totals.weighted += weighted / job.step
    return np.float64(from_bits(largest))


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
        for start in range(left, errors.size, columns):
            segment, own = part(errors, start, length), real(0)
            for i in range(length):
                own = add(own, smaller(segment[i], cap))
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
    """Return a limit in an array's type, such that exactly the same values exceed it."""
    found = like.dtype.type(limit)
    return from_bits(type(bits(found))(bits(found) - (found > limit)))
