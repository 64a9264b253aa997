# mypy: ignore-errors
"""The second loop over a tile: the totals that need its scales. It sums in the buffers' precision."""

import math

from numdiff.measure import tiles
from numdiff.measure.numba_build import in_registers, kernel
from numdiff.measure.numba_lanes import as_word, highest, larger, lowest, total
from numdiff.measure.numba_memory import after, lane_count, lanes, prefetch
from numdiff.measure.numba_scalars import bits, from_bits, is_wide, like
from numdiff.measure.numba_terms import (
    is_visible,
    outward,
    record_base,
    record_side,
    steps,
    with_reference,
    with_relative,
    with_scales,
    with_side,
)
from numdiff.measure.numba_tiles import NEW, OF_SEGMENT, OLD, RESTS, own_scale, side_of, words
from numdiff.measure.records import FIELD, SETTING
from numdiff.measure.totals import VISIBLE
from numdiff.measure.windows import BASE, ITEM, RUN, SEGMENTS, SIDES

_F, _S = FIELD, SETTING
# Which totals a loop takes. With a reference, those of both sides would not fit in the registers together.
# ``CLEAR`` says that every scale is so far above the floor and the subnormals that neither matters.
AGAINST_OLD, OLD_SIDE, PLACES_ONLY, CLEAR = 1, 2, 4, 8


@in_registers
def _add_side(window, ahead, values, mode, settings, record, scratch):
    """Returns the largest relative error, the side's largest ``|z|``, and the base's least magnitude.

    Marks in ``words`` what exceeds the local limit. The side's values are in the buffer ``values``.
    Callers give ``mode`` as a constant, so each gets a loop without the work that it does not record.
    """
    zero, count, run = like(lanes(scratch, 0), 0), lane_count(scratch), window[RUN]
    none, nothing = bits(zero), like(run, 0)
    against_old, of_old = mode & AGAINST_OLD != 0, mode & OLD_SIDE != 0
    relative, scales = (zero, none), (zero, zero, none)
    reference = zero, bits(zero + math.inf), none, nothing, nothing
    side = zero, zero, zero, zero, zero, zero, nothing, none, none
    # The step is a power of 2, so without a cap it can as well divide the sums.
    each, unit = (1 / settings[_S.step], 1.0) if is_wide(zero) else (1.0, 1 / settings[_S.step])
    floor, local, smallest = settings[_S.floor], settings[_S.local] / unit, settings[_S.smallest]
    beyond, start, last = words(scratch), OLD if against_old else window[BASE], window[SIDES] - 1
    new_size, last_size = side_of(window, nothing + 1)[ITEM], side_of(window, last)[ITEM]
    for segment in range(window[SEGMENTS]):
        next_new, next_last = ahead[tiles.SEGMENTS + segment], ahead[last * tiles.SEGMENTS + segment]
        factor = scratch[OF_SEGMENT + segment]
        for column in range(0, run, count):
            if not of_old:
                prefetch(next_new + column * new_size)
            if not against_old:  # The two loops each fetch half of the reference.
                prefetch(next_last + (column + (0 if of_old else run)) * last_size // 2)
            if mode == PLACES_ONLY:
                prefetch(next_last + column * last_size // 2)
            i = segment * run + column
            a, b, x = lanes(scratch, OLD + i), lanes(scratch, NEW + i), lanes(scratch, start + i)
            own = own_scale(x, factor, column, scratch)
            scale, weight = own if mode & CLEAR else larger(own, floor), abs(x) / own
            visible = weight >= VISIBLE if mode & CLEAR else is_visible(abs(x), scale, smallest)
            relative, reference = with_relative(relative, a, b), with_reference(reference, a, x)
            scales = with_scales(scales, x, scale, weight, a != b)
            error = lanes(scratch, values + i) - x - lanes(scratch, RESTS + i)
            error = outward(b, a) - abs(a) if against_old else outward(error, x)
            z = steps(error, scale, each)
            side = with_side(side, error, z, x, weight, visible)
            if not of_old:
                beyond[0], beyond = as_word(abs(z) > local), after(beyond, 1)
    least, max_base = from_bits(lowest(reference[1])), from_bits(highest(reference[2]))
    max_rel, max_z = like(least, 0), like(least, from_bits(highest(side[8])) * unit)
    sums = after(record, _F.old_side_squares if of_old else _F.new_side_squares)
    maxima = after(record, _F.old_side_max_abs if of_old else _F.new_side_max_abs)
    maxima[1] = larger(maxima[1], max_z)
    if mode & PLACES_ONLY:  # The rest is only what ``unsound`` needs.
        record[_F.base_squares] += total(reference[0])
        record[_F.max_base] = larger(record[_F.max_base], max_base)
        return max_rel, max_z, least
    record_side(side, unit, sums, maxima, against_old)
    if of_old:
        record[_F.base_squares] += total(reference[0])
        record_base(record, max_base, reference[3], reference[4])
        return max_rel, max_z, least
    record[_F.sum_rel] += total(relative[0])
    record[_F.weight] += total(scales[0])
    record[_F.changed] += total(scales[1])
    record[_F.sum_exponents] += total(scales[2])
    return from_bits(highest(relative[1])), max_z, like(least, math.inf)


@in_registers
def _add_side_by_scale(window, ahead, values, mode, clear, settings, record, scratch):
    if clear and not is_wide(scratch[0]):
        return _add_side(window, ahead, values, mode | CLEAR, settings, record, scratch)
    return _add_side(window, ahead, values, mode, settings, record, scratch)


@kernel
def add_sides(window, ahead, kept, places_only, clear, settings, record, scratch):
    """Returns what ``_add_side`` does. New's values for its ``Deviation`` are in the buffer ``kept``."""
    against_old, none = window[SIDES] == 2 and kept == NEW, like(kept, 0)
    if places_only and not is_wide(scratch[0]):
        if against_old:
            return _add_side(window, ahead, kept, none + PLACES_ONLY + AGAINST_OLD, settings, record, scratch)
        return _add_side(window, ahead, kept, none + PLACES_ONLY, settings, record, scratch)
    if against_old:
        return _add_side_by_scale(window, ahead, kept, none + AGAINST_OLD, clear, settings, record, scratch)
    least = like(scratch[0], math.inf)
    if window[SIDES] == 3:
        least = _add_side_by_scale(
            window, ahead, none + OLD, none + OLD_SIDE, clear, settings, record, scratch
        )[2]
    max_rel, max_z, _ = _add_side_by_scale(window, ahead, kept, none, clear, settings, record, scratch)
    return max_rel, max_z, least
