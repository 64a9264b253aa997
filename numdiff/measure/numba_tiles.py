# mypy: ignore-errors
"""Decoding a tile into flat buffers, segment after segment, and its scales."""

import math

import numpy as np

from numdiff.measure.numba_lanes import lane_count, lane_numbers, put
from numdiff.measure.numba_scalars import (
    after,
    from_bits,
    is_wide,
    kernel,
    like,
    load,
    plus,
    root,
    touch,
)
from numdiff.measure.records import FIELD
from numdiff.measure.windows import (
    BFLOAT16,
    FIRST_ROW,
    FIRST_SIDE,
    FLOAT8,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HEIGHT,
    LENGTH,
    ROWS,
    SIDES,
    STORAGE,
    TABLE,
    WIDTH,
)

_SKIPPED, _NONFINITE, _BOTH_NAN, _BAD_REFERENCE = (
    FIELD.skipped,
    FIELD.nonfinite,
    FIELD.both_nan,
    FIELD.bad_reference,
)


@kernel
def side_of(window, number):
    return after(window, FIRST_SIDE + number * (FIRST_ROW + window[ROWS]))


@kernel
def item_size(side):
    storage = side[STORAGE]
    return 4 if storage == FLOAT32 else 8 if storage == FLOAT64 else 1 if storage == FLOAT8 else 2


@kernel
def list_lines(window, tile, lines):
    """The address of each cache line of a tile, in the order of decoding. Returns their number."""
    count = like(tile[0], 0)
    for number in range(window[SIDES]):
        side = side_of(window, number)
        size = item_size(side)
        for row in range(window[HEIGHT]):
            start = side[FIRST_ROW + tile[0] + row] + tile[1] * size
            each, out = ((start & 63) + window[WIDTH] * size + 63) >> 6, after(lines, count)
            if tile[1] == 0:
                touch(start)
            for line in range(0, each, lane_count(lines)):
                put(out, line, lane_numbers(lines) * 64 + (start + 64 * line))
            count += each
    return count


@kernel
def decode(window, side, top, left, values, rests):
    """``rests`` gets what float32 drops of a float64: never 0 for a value that is not."""
    storage, width, size = side[STORAGE], window[WIDTH], item_size(side)
    for row in range(window[HEIGHT]):
        address, out = side[FIRST_ROW + top + row] + left * size, after(values, row * width)
        if storage == FLOAT32:
            for i in range(width):
                out[i] = load(np.float32, address, i)
        elif storage == BFLOAT16:
            for i in range(width):
                out[i] = from_bits(np.uint32(load(np.uint16, address, i) << 16))
        elif storage == FLOAT16:
            for i in range(width):
                half = load(np.uint16, address, i)
                value = from_bits(np.uint32((half & 0x7FFF) << 13))
                value = value * np.float32(2.0**112) if half & 0x7C00 != 0x7C00 else np.float32(math.inf)
                value = np.float32(math.nan) if half & 0x7FFF > 0x7C00 else value
                out[i] = -value if half & 0x8000 else value
        elif storage == FLOAT8:
            table = side[TABLE]
            for i in range(width):
                out[i] = load(np.float32, table, load(np.uint8, address, i))
        elif is_wide(values[0]):
            for i in range(width):
                out[i] = load(np.float64, address, i)
        else:
            rest = after(rests, row * width)
            for i in range(width):
                wide = load(np.float64, address, i)
                narrow = np.float32(wide)
                out[i] = np.float32(2.0**-100) if (narrow == 0) & (wide != 0) else narrow
                rest[i] = wide - narrow


@kernel
def mark_unequal(window, top, left, marks):
    """Where the stored bits of old and new differ, which decoding may hide."""
    old, new, width = side_of(window, 0), side_of(window, 1), window[WIDTH]
    size = item_size(old)
    for row in range(window[HEIGHT]):
        a, b = old[FIRST_ROW + top + row] + left * size, new[FIRST_ROW + top + row] + left * size
        out = after(marks, row * width)
        if size == 1:
            for i in range(width):
                out[i] = load(np.uint8, a, i) != load(np.uint8, b, i)
        elif size == 2:
            for i in range(width):
                out[i] = load(np.uint16, a, i) != load(np.uint16, b, i)
        elif size == 4:
            for i in range(width):
                out[i] = load(np.uint32, a, i) != load(np.uint32, b, i)
        else:
            for i in range(width):
                out[i] = load(np.uint64, a, i) != load(np.uint64, b, i)


@kernel
def zero_nonfinite(old, new, base, marks, start, fresh, stop, record):
    """Set what cannot be measured to 0, and mark what mismatches. Count from ``fresh`` on."""
    finite = 0
    for i in range(start, stop):
        finite += (abs(old[i]) < math.inf) & (abs(new[i]) < math.inf) & (abs(base[i]) < math.inf)
    for i in range(start, stop if finite < stop - start else start):
        a, b, counted = old[i], new[i], i >= fresh
        if not (abs(a) < math.inf and abs(b) < math.inf):
            both_nan = a != a and b != b
            old[i] = new[i] = base[i] = 0
            record[_SKIPPED] += counted
            record[_BOTH_NAN] += counted and both_nan
            if a != b and not both_nan:
                marks[i] = 1
                record[_NONFINITE] += counted
        elif not abs(base[i]) < math.inf:
            base[i] = 0
            record[_BAD_REFERENCE] += counted


@kernel
def _square(value, mask):
    return like(value, 0) if is_wide(value) and abs(value) >= mask else value * value


@kernel
def _typical(own, segments):
    """All in sums of squares, so that twice the median is 4 times."""
    total, least, filled = like(own[0], 0), own[0], 0
    for s in range(segments):
        total, least, filled = total + own[s], min(least, own[s]), filled + (own[s] > 0)
    typical = total / like(total, max(filled, 1))
    for s in range(segments if 4 * least < typical else 0):
        below = at_most = 0
        for other in range(segments):
            below, at_most = below + (own[other] < own[s]), at_most + (own[other] <= own[s])
        if below <= segments - 1 - filled // 2 < at_most:
            return min(typical, like(total, 4) * own[s])
    return typical


@kernel
def fill_scales(window, base, mask, scales, spare):
    """The scale at each element, as ``tiles`` defines it."""
    length, zero = window[LENGTH], like(base[0], 0)
    segments, column, own = window[HEIGHT] * window[WIDTH] // length, spare, after(spare, length)
    for s in range(segments):
        values, total = after(base, s * length), zero
        for i in range(length):
            total = plus(total, _square(values[i], mask))
        own[s] = total
    typical = _typical(own, segments)
    for i in range(length):
        column[i] = 0
    for s in range(segments):
        own[s] = max(own[s], typical)
        values, factor = after(base, s * length), like(zero, 1) / own[s] if typical > 0 else zero
        for i in range(length):
            column[i] += _square(values[i], mask) * factor
    for i in range(length):
        column[i] = root(max(column[i] * like(zero, 1 / segments), like(zero, 1 / length)))
    least = like(
        zero, 2.0**-1022 if is_wide(zero) else 2.0**-126
    )  # So that a tile of zeros can be divided by.
    for s in range(segments):
        out, factor = after(scales, s * length), root(own[s])
        for i in range(length):
            out[i] = max(factor * column[i], least)
