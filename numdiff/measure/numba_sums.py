# mypy: ignore-errors
"""The vectorised loops over one decoded tile. Each sums in the buffers' precision, and adds to the record.

They count as if no value were 0 or subnormal. ``add_small`` corrects that, and most tiles skip it.
Those on whole registers run on into padding that adds nothing, and fetch the next tile as they go.
"""

from numdiff.measure.numba_lanes import highest, how_many, lane_count, lanes, larger, put, total
from numdiff.measure.numba_scalars import after, bits, from_bits, kernel, like, plus, prefetch
from numdiff.measure.numba_terms import (
    exponent,
    no_totals,
    record_base,
    record_gap,
    record_side,
    steps,
    tiny,
    with_base,
    with_gap,
    with_side,
)
from numdiff.measure.records import FIELD, SETTING
from numdiff.measure.totals import VISIBLE

_F, _S = FIELD, SETTING
_ROUGH_FIELD = _F.new_side_rough - _F.new_side_squares


@kernel
def _fetch(ahead, i):
    """``ahead`` is a list of cache lines, how many are due for every 65,536 elements, and a third of a register."""
    lines, pace, third = ahead
    for k in range(3):
        prefetch(lines[(i + k * third) * pace >> 16])


@kernel
def _limits(settings):
    return 1 / settings[_S.step], settings[_S.smallest], settings[_S.local]


@kernel
def add_gap(old, new, count, ahead, settings, record):
    gap = no_totals(lanes(old, 0))[0]
    aligner, shift = settings[_S.aligner], int(settings[_S.shift])
    for i in range(0, count, lane_count(old)):
        _fetch(ahead, i)
        gap = with_gap(gap, lanes(old, i), lanes(new, i), aligner, shift)
    return record_gap(gap, old, new, count, settings, record)


@kernel
def add_base(old, new, base, scales, weights, count, ahead, settings, record):
    """Turns the tile's scales into each element's, and fills ``weights``."""
    totals, floor = no_totals(lanes(old, 0))[1], settings[_S.floor]
    for i in range(0, count, lane_count(old)):
        _fetch(ahead, i)
        differs = lanes(new, i) != lanes(old, i)
        totals, scale, weight = with_base(totals, lanes(base, i), lanes(scales, i), differs, floor)
        put(scales, i, scale)
        put(weights, i, weight)
    return record_base(totals, scales, count, -count % lane_count(old), record)


@kernel
def add_side(side, base, rests, scales, weights, count, ahead, settings, sums, maxima):
    totals, limits = no_totals(lanes(side, 0))[2], _limits(settings)
    for i in range(0, count, lane_count(side)):
        _fetch(ahead, i)
        x = lanes(base, i)
        error = lanes(side, i) - x - lanes(rests, i)
        totals = with_side(totals, error, x, lanes(scales, i), lanes(weights, i), limits)
    return record_side(totals, sums, maxima)


@kernel
def add_against_old(old, new, scales, count, ahead, settings, record):
    """The three above in one loop, where old is the base and they have many terms in common."""
    gap, base, side = no_totals(lanes(old, 0))
    aligner, floor, limits = settings[_S.aligner], settings[_S.floor], _limits(settings)
    for i in range(0, count, lane_count(old)):
        _fetch(ahead, i)
        a, b = lanes(old, i), lanes(new, i)
        gap = with_gap(gap, a, b, aligner, 0)
        base, scale, weight = with_base(base, a, lanes(scales, i), a != b, floor)
        side = with_side(side, b - a, a, scale, weight, limits)
        put(scales, i, scale)
    # Where the gap has the same total, taking that one drops the other from the loop.
    (_, _, old_squares, _, error_squares, _), (max_abs, _, _, least) = gap
    base = (old_squares,) + base[0][1:], (base[1][0], least)  # noqa: RUF005
    side = (error_squares,) + side[0][1:], (max_abs, side[1][1])  # noqa: RUF005
    record_base(base, scales, count, -count % lane_count(old), record)
    found = record_side(side, after(record, _F.new_side_squares), after(record, _F.new_side_max_abs))
    return record_gap(gap, old, new, count, settings, record), found


@kernel
def add_places(old, new, base, rests, scales, count, ahead, settings, record):
    """Stands in for all of those where only places are wanted, and takes only what ``unsound`` needs."""
    zero, floor, local = like(lanes(old, 0), 0), settings[_S.floor], settings[_S.local]
    squares, tinies, beyond = zero, 0, 0
    inverse_step, max_base, max_z = like(zero, 1 / settings[_S.step]), bits(zero), bits(zero)
    for i in range(0, count, lane_count(old)):
        _fetch(ahead, i)
        a, b, x = lanes(old, i), lanes(new, i), lanes(base, i)
        scale = larger(larger(abs(x), lanes(scales, i)), floor)
        size = abs(steps(b - x - lanes(rests, i), scale, inverse_step))
        squares += a * a + b * b + x * x
        tinies += how_many((x != 0) & (abs(x) < tiny(old[0])))
        beyond += how_many(size > local)
        max_base, max_z = larger(max_base, bits(abs(x))), larger(max_z, bits(size))
        put(scales, i, scale)
    largest = from_bits(highest(max_z))
    record[_F.base_squares] += total(squares)
    record[_F.tiny] += tinies
    record[_F.max_abs] = 0
    record[_F.max_base] = max(record[_F.max_base], from_bits(highest(max_base)))
    record[_F.new_side_max_z] = max(record[_F.new_side_max_z], largest)
    return largest, beyond


@kernel
def add_small(old, new, base, scales, count, settings, record):
    zero, one = like(old[0], 0), like(old[0], 1)
    smallest, zeros, from_zero, abnormal, tinies, exponents = (
        like(zero, settings[_S.smallest]),
        zero,
        zero,
        zero,
        zero,
        zero,
    )
    for i in range(count):
        size, is_zero = abs(base[i]), one if old[i] == zero else zero
        zeros, from_zero = plus(zeros, is_zero), plus(from_zero, is_zero if new[i] != zero else zero)
        small, power = one if size < smallest else zero, exponent(scales[i])
        abnormal, exponents = plus(abnormal, small), plus(exponents, small * like(zero, power))
        tinies = plus(tinies, one if (size != zero) & (size < tiny(zero)) else zero)
    record[_F.nonzero] -= zeros
    record[_F.from_zero] += from_zero
    record[_F.normal] -= abnormal
    record[_F.sum_exponents] += abnormal * like(zero, exponent(one)) - exponents
    record[_F.tiny] += tinies


@kernel
def add_zeroed(side, base, scales, count, settings, sums):
    zero, one = like(side[0], 0), like(side[0], 1)
    smallest, zeroed, visible = like(zero, settings[_S.smallest]), zero, zero
    for i in range(count):
        lost = one if (side[i] == zero) & (abs(base[i]) >= smallest) else zero
        zeroed = plus(zeroed, lost)
        visible = plus(visible, lost if abs(base[i]) >= like(zero, VISIBLE) * scales[i] else zero)
    for index, value in enumerate((-visible, zeroed, visible)):
        sums[_ROUGH_FIELD + index] += value
