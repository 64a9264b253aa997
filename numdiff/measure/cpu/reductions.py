# mypy: ignore-errors
"""The loops of the CPU kernel that add a tile's elements to the running statistics.

The totals come in groups, each a tuple. An element that is 0 on every side adds to none of them.
"""

import math

import numpy as np

from numdiff.measure import tiles
from numdiff.measure.cpu.build import in_registers, kernel
from numdiff.measure.cpu.host import converts_float16
from numdiff.measure.cpu.simd import (
    after,
    as_word,
    bits,
    decoded,
    from_bits,
    fused,
    highest,
    how_many,
    is_wide,
    lane_count,
    lanes,
    larger,
    like,
    lowest,
    paired,
    prefetch,
    put,
    smaller,
    stored,
    total,
    unsigned,
    viewed,
    where,
)
from numdiff.measure.cpu.tile_scales import NEW, OF_SEGMENT, OLD, RESTS, own_scale, side_of, words
from numdiff.measure.cpu.windows import (
    BASE,
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    HEIGHT,
    ITEM,
    PITCH,
    RUN,
    SEGMENTS,
    SIDES,
    STORAGE,
    WIDTH,
)
from numdiff.measure.record_layout import FIELD, SETTING, TINY_CAREFUL, TINY_QUICK
from numdiff.measure.stats import ROUGH, VISIBLE, Z_CAP

_F, _S = FIELD, SETTING


@in_registers
def exponent(scale):
    """With its bias."""
    pattern = bits(scale)
    return like(pattern, pattern >> (52 if is_wide(scale) else 23))


@in_registers
def outward(value, model):
    """``value``, negated where ``model`` is negative. What then divides or weights an error needs no sign."""
    return from_bits(like(bits(value), bits(value) ^ bits(model) & bits(like(model, -0.0))))


@in_registers
def ulp_distance(old, new, aligner, shift):
    """In float32 the result is still to be shifted: both sides have one type, so no bit is lost."""
    first, second = bits(abs(old) * aligner), bits(abs(new) * aligner)
    if is_wide(old):
        first, second = (
            like(first, (first + (1 << shift >> 1)) >> shift),
            like(first, (second + (1 << shift >> 1)) >> shift),
        )
    opposite = like(first, bits(old) ^ bits(new)) < 0
    return unsigned(where(opposite, like(first, first + second), abs(like(first, first - second))))


@in_registers
def steps(error, scale, inverse_step):
    z = error / scale * inverse_step
    return smaller(larger(z, -Z_CAP), Z_CAP) if is_wide(error) else z  # Else unsound, if it mattered.


@in_registers
def is_visible(size, scale, smallest):
    return size >= larger(scale * VISIBLE, smallest)


@in_registers
def with_least(least, first, second):
    """The least of the bits of two magnitudes, where they are not both 0."""
    return where(first | second != 0, smaller(least, smaller(first, second)), least)


@in_registers
def with_errors(totals, a, b):
    new_squares, error_squares, product, max_abs = totals
    error = b - a
    return (
        new_squares + b * b,
        error_squares + error * error,
        product + a * b,
        larger(max_abs, bits(abs(error))),
    )


@in_registers
def with_patterns(totals, a, b, aligner, shift):
    """What can be read from the values' bits."""
    sum_ulps, max_ulp, least, max_old, nonzero, negative = totals
    ulps = ulp_distance(a, b, aligner, shift)
    signed = outward(like(a, ulps), outward(b - a, a))
    return (
        where(a != 0, sum_ulps + signed, sum_ulps),
        larger(max_ulp, ulps),
        with_least(least, bits(abs(a)), bits(abs(b))),
        larger(max_old, bits(abs(a))),
        nonzero + how_many(a != 0),
        negative + how_many(a < 0),
    )


@in_registers
def with_short_patterns(totals, a, b):
    """The same from 16-bit values as they are stored, of which a register holds twice as many."""
    sum_ulps, max_ulp, least, max_old, nonzero, negative = totals
    first, second = a & 0x7FFF, b & 0x7FFF
    beside, counted = where(a ^ b < 0, 0 - second, second), where(first != 0, like(a, 1), 0)
    return (
        sum_ulps + paired(beside, counted) - paired(first, counted),
        larger(max_ulp, unsigned(larger(first, beside) - smaller(first, beside))),
        with_least(least, first, second),
        larger(max_old, first),
        nonzero + how_many(first != 0),
        negative + how_many(unsigned(a) > 0x8000),
    )


@in_registers
def with_relative(totals, a, b):
    """Shares its division with a side against old."""
    (sum_rel, max_rel), relative = totals, abs((outward(b, a) - abs(a)) / abs(a))
    return where(a != 0, sum_rel + relative, sum_rel), where(a != 0, larger(max_rel, bits(relative)), max_rel)


@in_registers
def with_scales(totals, x, scale, weight, differs):
    weights, changed, exponents = totals
    return (
        fused(weight, weight, weights),
        where(differs, fused(weight, weight, changed), changed),
        where(x != 0, exponents + exponent(scale), exponents),
    )


@in_registers
def with_reference(totals, a, x):
    """What the loop over old and new takes where old is the base."""
    squares, least, max_base, nonzero, negative = totals
    return (
        squares + x * x,
        with_least(least, bits(abs(a)), bits(abs(x))),
        larger(max_base, bits(abs(x))),
        nonzero + how_many(x != 0),
        negative + how_many(x < 0),
    )


@in_registers
def with_side(totals, error, z, x, weight, visible):
    """``error`` is ``outward``."""
    squares, abs_z, abs_weighted, weighted, drift, drift_squared, rough, max_abs, max_z = totals
    change = error / abs(x)
    clipped = where(visible, smaller(larger(change, -ROUGH), ROUGH), 0)
    return (
        squares + error * error,
        abs_z + abs(z),
        abs_weighted + abs(z) * weight,
        weighted + z * weight,
        drift + clipped,
        drift_squared + clipped * clipped,
        rough + how_many(visible & (abs(change) > ROUGH)),
        larger(max_abs, bits(abs(error))),
        larger(max_z, bits(abs(z))),
    )


@in_registers
def record_base(record, max_base, nonzero, negative):
    record[_F.max_base] = larger(record[_F.max_base], max_base)
    record[_F.normal] += nonzero
    record[_F.negative] += negative
    record[_F.sum_exponents] -= nonzero * (1023 if is_wide(max_base) else 127)


@in_registers
def record_side(totals, unit, sums, maxima, against_old):
    """``unit`` is what each ``z`` is still to be multiplied by."""
    for index in range(1, 6):
        sums[index] += total(totals[:6][index]) * (unit if index < 4 else 1)
    sums[6] += totals[6]
    if not against_old:  # Else the loop over old and new has them, and this one need not.
        sums[0] += total(totals[0])
        maxima[0] = larger(maxima[0], from_bits(highest(totals[7])))


# The first loop over a tile: the totals of new against old that need no scale.
#
# It decodes the usual types as it goes, which hides the wait for their bytes, and fetches old's next tile.

DECODED = -1  # In place of a storage: the tile is already in the buffers.
_NO_LEAST = 0x7FFF
_CONVERTS_FLOAT16 = converts_float16()


@in_registers
def _add_all(window, here, ahead, storage, places_only, settings, record, scratch):
    """Callers give ``storage`` and ``places_only`` as constants, so each gets a loop with only its own work."""
    zero, count, run = like(lanes(scratch, 0), 0), lane_count(scratch), window[RUN]
    none, short, nothing = bits(zero), like(lanes(viewed(np.int16, scratch), 0), 0), like(run, 0)
    size, is_short = side_of(window, nothing)[ITEM], storage != DECODED and storage != FLOAT32
    errors, old_squares = (zero, zero, zero, none), 0.0
    patterns = zero, unsigned(none), bits(zero + math.inf), none, nothing, nothing
    shorts = paired(short, short), unsigned(short), short + _NO_LEAST, short, nothing, nothing
    aligner, shift = 1.0 if storage == FLOAT32 else settings[_S.aligner], int(settings[_S.shift])
    for segment in range(window[SEGMENTS]):
        old, new, squares = here[segment], here[tiles.SEGMENTS + segment], zero
        next_old, start = ahead[segment], segment * run
        for first in range(0, run, count << is_short):
            prefetch(next_old + first * size)
            if is_short:
                shorts = with_short_patterns(shorts, stored(old + 2 * first), stored(new + 2 * first))
            for half in range(1 + is_short):
                column = first + half * count
                if storage == DECODED:
                    a, b = lanes(scratch, OLD + start + column), lanes(scratch, NEW + start + column)
                else:
                    a, b = _read(zero, storage, old, column), _read(zero, storage, new, column)
                    put(scratch, OLD + start + column, a)
                    put(scratch, NEW + start + column, b)
                errors, patterns = with_errors(errors, a, b), with_patterns(patterns, a, b, aligner, shift)
                squares += a * a
        old_squares += total(squares)
        if storage != DECODED:
            scratch[OF_SEGMENT + segment] = total(squares)
    record[_F.old_squares] += old_squares
    record[_F.new_squares] += total(errors[0])
    if places_only:  # The squares are for ``unsound``.
        return like(scratch[0], -1), like(scratch[0], math.inf)
    record[_F.error_squares] += total(errors[1])
    record[_F.product] += total(errors[2])
    found = _of_shorts(shorts, settings, scratch[0]) if is_short else _of_patterns(patterns, shift)
    sum_ulps, max_ulp, least, max_old, nonzero, negative = found
    record[_F.sum_ulps] += sum_ulps
    record[_F.max_ulp] = from_bits(larger(unsigned(bits(record[_F.max_ulp])), max_ulp))
    record[_F.nonzero] += nonzero
    if window[SIDES] == 2:
        record_base(record, max_old, nonzero, negative)
    return from_bits(highest(errors[3])), least


@in_registers
def _of_patterns(totals, shift):
    """The totals of ``with_patterns`` over all lanes."""
    sum_ulps, max_ulp, least, max_old, nonzero, negative = totals
    shift = 0 if is_wide(least) else shift
    ulps = total(sum_ulps) / (1 << shift), np.uint64(highest(max_ulp)) >> np.uint64(shift)
    return ulps[0], ulps[1], from_bits(lowest(least)), from_bits(highest(max_old)), nonzero, negative


@in_registers
def _of_shorts(totals, settings, model):
    """The same from ``with_short_patterns``. Shifted and aligned, a pattern is a float32's."""
    sum_ulps, max_ulp, least, max_old, nonzero, negative = totals
    shift, aligner = int(settings[_S.shift]), settings[_S.aligner]
    low = math.inf if lowest(least) == _NO_LEAST else from_bits(np.int32(lowest(least) << shift)) / aligner
    high = from_bits(np.int32(highest(max_old) << shift)) / aligner
    ulps = like(0.0, total(sum_ulps)), np.uint64(highest(max_ulp))
    return ulps[0], ulps[1], like(model, low), like(model, high), nonzero, negative


@in_registers
def _read(model, storage, address, index):
    if storage == FLOAT32:
        return decoded(model, "float32", address + 4 * index)
    if storage == FLOAT16:
        return decoded(model, "float16", address + 2 * index)
    return decoded(model, "bfloat16", address + 2 * index)


@in_registers
def _add_from(window, here, ahead, storage, places_only, settings, record, scratch):
    if storage == DECODED or is_wide(scratch[0]):
        return _add_all(window, here, ahead, like(storage, DECODED), places_only, settings, record, scratch)
    if storage == FLOAT32:
        return _add_all(window, here, ahead, like(storage, FLOAT32), places_only, settings, record, scratch)
    if storage == FLOAT16:
        return _add_all(window, here, ahead, like(storage, FLOAT16), places_only, settings, record, scratch)
    return _add_all(window, here, ahead, like(storage, BFLOAT16), places_only, settings, record, scratch)


@kernel
def add_gap(window, here, ahead, storage, places_only, settings, record, scratch):
    """Returns the largest error, rounded to the buffers' precision, and the least of ``with_least``."""
    if places_only and not is_wide(scratch[0]):
        return _add_from(window, here, ahead, storage, like(places_only, True), settings, record, scratch)
    return _add_from(window, here, ahead, storage, like(places_only, False), settings, record, scratch)


@kernel
def direct_storage(window, tile, scratch):
    """The storage from which ``add_gap`` can decode the tile itself, or else ``DECODED``."""
    storage, registers = side_of(window, like(tile[0], 0))[STORAGE], lane_count(scratch)
    if is_wide(scratch[0]) or tile[2] or tile[3] or window[WIDTH] != window[PITCH]:
        return DECODED
    short = storage == BFLOAT16 or (storage == FLOAT16 and _CONVERTS_FLOAT16)
    return storage if storage == FLOAT32 or (short and window[WIDTH] % (2 * registers) == 0) else DECODED


# The loops over a tile count as if no value were subnormal, or 0 on one side alone. This corrects them.


@in_registers
def _add_zeroed(side, normal, visible, record, rough):
    """``rough`` is the first of the three fields."""
    lost = how_many((side == 0) & visible)
    record[rough] -= lost
    record[rough + 1] += how_many((side == 0) & normal)
    record[rough + 2] += lost


@kernel
def add_small(window, least, settings, record, scratch, kept):
    """Most tiles have nothing to correct, as their ``least`` magnitude shows."""
    tiny, smallest = TINY_CAREFUL if is_wide(least) else TINY_QUICK, settings[_S.smallest]
    small, run = larger(smallest, tiny), window[RUN]
    for i in range(0, window[HEIGHT] * window[PITCH] if least < small else 0, lane_count(scratch)):
        a, b, x = lanes(scratch, OLD + i), lanes(scratch, NEW + i), lanes(scratch, window[BASE] + i)
        sizes = abs(a), abs(b), abs(x)
        if not as_word(
            (smaller(smaller(sizes[0], sizes[1]), sizes[2]) < small) & (sizes[0] + sizes[1] + sizes[2] > 0)
        ):
            continue
        record[_F.tiny] += how_many((x != 0) & (abs(x) < tiny))
        if settings[_S.places_only] and not is_wide(least):
            continue
        scale = larger(own_scale(x, scratch[OF_SEGMENT + i // run], i % run, scratch), settings[_S.floor])
        subnormal, visible = (x != 0) & (abs(x) < smallest), is_visible(abs(x), scale, smallest)
        record[_F.from_zero] += how_many((a == 0) & (b != 0))
        record[_F.normal] -= how_many(subnormal)
        record[_F.sum_exponents] -= total(where(subnormal, exponent(scale) - exponent(like(x, 1)), 0))
        _add_zeroed(lanes(scratch, kept + i), abs(x) >= smallest, visible, record, like(i, _F.new_side_rough))
        if window[SIDES] == 3:
            _add_zeroed(a, abs(x) >= smallest, visible, record, like(i, _F.old_side_rough))


# The second loop over a tile: the totals that need its scales. It sums in the buffers' precision.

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
    """Returns what ``_add_side`` does. New's values for its ``SideStats`` are in the buffer ``kept``."""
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
