# mypy: ignore-errors
"""Where things are in a decoded tile: the largest errors, the worst element, and those beyond their limits."""

import math

from numdiff.measure.cpu.build import kernel
from numdiff.measure.cpu.reductions import steps, ulp_distance
from numdiff.measure.cpu.simd import (
    as_word,
    bit_count,
    bits,
    from_bits,
    is_wide,
    lane_count,
    lanes,
    larger,
    like,
    put,
    smaller,
    unsigned,
    where,
)
from numdiff.measure.cpu.tile_scales import (
    BEYOND,
    MARKS,
    NEW,
    OF_SEGMENT,
    OLD,
    RESTS,
    SCALES,
    USED,
    own_scale,
    words,
)
from numdiff.measure.cpu.windows import BASE, HEIGHT, LEFT, PITCH, RUN, SEGMENTS, STRIDE, TOP, WIDTH
from numdiff.measure.record_layout import FIELD, ROW_LENGTHS, ROW_STOPS, SETTING

_F, _S = FIELD, SETTING


@kernel
def _place(window, tile, i):
    """The index in the tensor of element ``i`` of a tile."""
    row, column = divmod(i, window[PITCH])
    return (window[TOP] + tile[0] + row) * window[STRIDE] + window[LEFT] + tile[1] + column


@kernel
def _leads(value, place, most, most_at):
    return value > most or (value == most and place < most_at)


@kernel
def _allowed(rtol, atol, old):
    return atol + abs(rtol * old)  # Through abs, the product is rounded before the sum, as NumPy's is.


@kernel
def may_be_largest(window, tile, error, least, settings, record):
    """``error`` is the tile's largest. It is exact if it has few enough of the least value's spacings."""
    if is_wide(error) or error < least * (1 << int(settings[_S.shift])):
        return _leads(
            like(0.0, error),
            _place(window, tile, like(tile[0], 0)),
            record[_F.max_abs],
            record[_F.max_abs_at],
        )
    return error >= like(error, record[_F.max_abs])


@kernel
def find_largest(window, tile, record, scratch):
    """The exact largest error, and its first place."""
    count, top = window[HEIGHT] * window[PITCH], bits(0.0)
    for i in range(count):
        top = larger(top, bits(abs(like(0.0, scratch[NEW + i]) - scratch[OLD + i])))
    error, most, most_at = from_bits(top), record[_F.max_abs], record[_F.max_abs_at]
    for i in range(count if _leads(error, _place(window, tile, like(count, 0)), most, most_at) else 0):
        if abs(like(0.0, scratch[NEW + i]) - scratch[OLD + i]) == error:
            if _leads(error, _place(window, tile, i), most, most_at):
                record[_F.max_abs], record[_F.max_abs_at] = error, _place(window, tile, i)
            return


@kernel
def find_largest_relative(window, record, scratch):
    top = bits(record[_F.max_rel])
    for i in range(window[HEIGHT] * window[PITCH]):
        a, b = like(0.0, scratch[OLD + i]), like(0.0, scratch[NEW + i])
        top = larger(top, bits(where(a != 0, abs((b - a) / a), 0)))
    record[_F.max_rel] = from_bits(top)


@kernel
def _find_worst(window, tile, settings, record, scratch):
    count, top = window[HEIGHT] * window[PITCH], bits(like(scratch[0], 0))
    for i in range(count):
        top = larger(top, bits(scratch[USED + i]))
    worst, most, most_at = like(0.0, from_bits(top)), record[_F.worst], record[_F.worst_at]
    for i in range(count if _leads(worst, _place(window, tile, like(count, 0)), most, most_at) else 0):
        if scratch[USED + i] == worst:
            if _leads(worst, _place(window, tile, i), most, most_at):
                record[_F.worst], record[_F.worst_at] = worst, _place(window, tile, i)
                given = _allowed(settings[_S.rtol], settings[_S.atol], scratch[OLD + i])
                local = scratch[SCALES + i] * (settings[_S.local] * settings[_S.step])
                record[_F.worst_allowed] = given if settings[_S.atol] < math.inf else local
            return


@kernel
def may_be_worst(window, tile, z, settings, record):
    share = like(0.0, z * (like(z, 1) / like(z, settings[_S.local])))
    return _leads(share, _place(window, tile, like(tile[0], 0)), record[_F.worst], record[_F.worst_at])


@kernel
def _hold_to_local(window, settings, scratch):
    zero, run, base = like(lanes(scratch, 0), 0), window[RUN], window[BASE]
    local, floor, inverse_step = like(zero, settings[_S.local]), settings[_S.floor], 1 / settings[_S.step]
    for segment in range(window[SEGMENTS]):
        for column in range(0, run, lane_count(scratch)):
            i = segment * run + column
            x = lanes(scratch, base + i)
            scale = larger(own_scale(x, scratch[OF_SEGMENT + segment], column, scratch), floor)
            z = abs(steps(lanes(scratch, NEW + i) - x - lanes(scratch, RESTS + i), scale, inverse_step))
            put(scratch, SCALES + i, scale)
            put(scratch, USED + i, z * (1 / local))
            put(scratch, BEYOND + i, where(z > local, 1, zero))


@kernel
def _hold_to_explicit(count, settings, scratch):
    """Adds a user's limits, which are decided exactly as the definition decides them."""
    zero, one = like(scratch[0], 0), like(scratch[0], 1)
    aligner, shift = like(zero, settings[_S.aligner]), int(settings[_S.shift])
    rtol, atol, most = settings[_S.rtol], settings[_S.atol], settings[_S.ulps]
    for i in range(count if atol < math.inf else 0):
        error = abs(like(atol, scratch[NEW + i]) - scratch[OLD + i])
        allowed = _allowed(rtol, atol, scratch[OLD + i])
        scratch[USED + i] = larger(scratch[USED + i], error / allowed)  # Which ignores 0 / 0.
        scratch[BEYOND + i] = where(error > allowed, one, scratch[BEYOND + i])
    whole = like(unsigned(shift), smaller(most, 2.0**64 - 2048))
    for i in range(count if most < math.inf else 0):
        ulps = like(whole, ulp_distance(scratch[OLD + i], scratch[NEW + i], aligner, shift))
        ulps >>= like(whole, 0 if is_wide(zero) else shift)
        scratch[USED + i] = larger(scratch[USED + i], ulps / most)
        scratch[BEYOND + i] = where(ulps > whole, one, scratch[BEYOND + i])


@kernel
def hold(window, tile, settings, record, scratch):
    """Hold each element to the limits: its share of them goes to ``USED``, its verdict to ``BEYOND`` and ``words``."""
    count, each = window[HEIGHT] * window[PITCH], lane_count(scratch)
    _hold_to_local(window, settings, scratch)
    _hold_to_explicit(count, settings, scratch)
    for i in range(0, count if is_wide(scratch[0]) or settings[_S.bitwise] else 0, each):
        marked = lanes(scratch, MARKS + i) != 0
        put(scratch, USED + i, where(marked, math.inf, lanes(scratch, USED + i)))
        put(scratch, BEYOND + i, where(marked, 1, lanes(scratch, BEYOND + i)))
    for i in range(0, count, each):
        words(scratch)[i // each] = as_word(lanes(scratch, BEYOND + i) != 0)
    _find_worst(window, tile, settings, record, scratch)


@kernel
def _grow(record, start_field, stop_field, index):
    record[start_field] = larger(record[start_field], -index)
    record[stop_field] = larger(record[stop_field], index + 1)


@kernel
def _has_columns(left, width, settings, record):
    every = record[_F.inner_columns] == (1 << int(settings[_S.inner])) - 1
    return every and -record[_F.column_start] <= left and left + width <= record[_F.column_stop]


@kernel
def add_beyond(window, tile, settings, record, scratch):
    """Count the elements in ``words``, and grow the box around their columns. Returns a bit for each row hit."""
    beyond, each, left, rows = words(scratch), lane_count(scratch), window[LEFT] + tile[1], 0
    across, inner = window[PITCH] // each, int(settings[_S.inner])
    for row in range(window[HEIGHT]):
        count = 0
        for word in range(row * across, (row + 1) * across):
            count += bit_count(like(count, beyond[word]))
        record[_F.beyond] += count
        rows |= (count > 0) << row
    for word in range(0 if _has_columns(left, window[WIDTH], settings, record) else across):
        hit, first = 0, left + word * each
        for row in range(window[HEIGHT]):
            hit |= like(hit, beyond[row * across + word])
        for column in range(
            first, first if not hit or _has_columns(first, each, settings, record) else first + each
        ):
            if hit >> (column - first) & 1:
                _grow(record, like(first, _F.column_start), like(first, _F.column_stop), column)
                record[_F.inner_columns] = int(record[_F.inner_columns]) | 1 << column % inner
    return rows


@kernel
def grow_rows(window, top, rows, settings, record):
    """Grow the box around those rows from ``top`` on that have a bit in ``rows``."""
    for axis in range(int(settings[_S.axes]) if rows else 0):
        stride, length = int(settings[_S.row_strides + axis]), int(settings[ROW_LENGTHS + axis])
        index, within = divmod(window[TOP] + top, stride)
        index %= length
        for row in range(window[HEIGHT]):
            if rows >> row & 1:
                _grow(record, _F.row_starts + axis, ROW_STOPS + axis, index)
            within += 1
            if within == stride:
                index, within = index + 1 if index + 1 < length else 0, 0
