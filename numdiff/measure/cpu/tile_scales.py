# mypy: ignore-errors
"""Decoding a tile into buffers, row after row, and its scales. Rows are padded with zeros to whole registers.

``tile`` is its first row and column in the window, and how many of each it shares with earlier tiles.
"""

import math

import numpy as np

from numdiff.measure import tiles
from numdiff.measure.cpu.build import in_registers, kernel
from numdiff.measure.cpu.simd import (
    after,
    bits,
    from_bits,
    is_wide,
    lane_count,
    lanes,
    larger,
    like,
    load,
    lowest,
    put,
    root,
    smaller,
    total,
    touch,
    viewed,
    where,
)
from numdiff.measure.cpu.windows import (
    BASE,
    BFLOAT16,
    BUFFER,
    BUFFERS,
    COLUMNS,
    FIRST_ROW,
    FIRST_SIDE,
    FLOAT8,
    FLOAT16,
    FLOAT32,
    HEIGHT,
    ITEM,
    LENGTH,
    PER_SIDE,
    PITCH,
    ROWS,
    RUN,
    SEGMENTS,
    SIDES,
    STEP,
    STORAGE,
    TABLE,
    WIDTH,
)
from numdiff.measure.record_layout import FIELD

# Where each buffer starts. ``RESTS`` has what float32 drops of a float64 reference, and ``MARKS`` a 1 for each
# element that is beyond whatever its error. The scale of a segment's column is the product of the last two.
OLD, NEW, REFERENCE, RESTS, MARKS, SCALES, USED, BEYOND, _WORDS, OF_SEGMENT = range(
    0, BUFFERS * BUFFER, BUFFER
)
_OF_COLUMN = OF_SEGMENT + tiles.SEGMENTS
_ADDRESSES = _OF_COLUMN + tiles.SEGMENT
_MAPPED_TOGETHER = 1 << 16  # Linux maps at least so many cached bytes at a fault.
_F = FIELD


@in_registers
def words(scratch):
    """For each register of the tile, a bit for each element that is beyond."""
    return viewed(np.uint16, after(scratch, _WORDS))


@in_registers
def addresses(scratch, number):
    """One of two lists for ``list_segments``: this tile and the next take turns in them."""
    return after(viewed(np.int64, after(scratch, _ADDRESSES)), number * 3 * tiles.SEGMENTS)


@in_registers
def side_of(window, number):
    return after(window, FIRST_SIDE + number * window[PER_SIDE])


@in_registers
def _address(side, row, column):
    start = side[FIRST_ROW] + row * side[STEP] if side[STEP] else side[FIRST_ROW + row]
    return start + column * side[ITEM]


@kernel
def touch_pages(window):
    """A processor ignores a prefetch from a page that has not yet been read."""
    for number in range(window[SIDES]):
        side = side_of(window, number)
        for row in range(1 if side[STEP] else window[ROWS]):
            start = _address(side, row, like(row, 0))
            stop = start + (window[ROWS] - 1) * side[STEP] + window[COLUMNS] * side[ITEM]
            for address in range(start, stop, _MAPPED_TOGETHER):
                touch(address)


@kernel
def list_segments(window, tile, listed):
    """Each segment's address, for one side after another."""
    across = window[PITCH] // window[RUN]
    for number in range(window[SIDES]):
        side = side_of(window, number)
        for part in range(across):
            out, column = number * tiles.SEGMENTS + part, tile[1] + part * tiles.SEGMENT
            for row in range(window[HEIGHT]):
                listed[out + row * across] = _address(side, tile[0] + row, column)


@kernel
def decode(window, tile, number, scratch):
    """A float64 that is not 0 never becomes 0."""
    side, width = side_of(window, number), window[WIDTH]
    storage = side[STORAGE]
    for row in range(window[HEIGHT]):
        address = _address(side, tile[0] + row, tile[1])
        out = after(scratch, number * BUFFER + row * window[PITCH])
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
        elif is_wide(scratch[0]):
            for i in range(width):
                out[i] = load(np.float64, address, i)
        else:
            for i in range(width):
                wide = load(np.float64, address, i)
                narrow = np.float32(wide)
                out[i] = np.float32(2.0**-100) if (narrow == 0) & (wide != 0) else narrow
                out[RESTS - REFERENCE + i] = wide - narrow


@kernel
def mark_unequal(window, tile, scratch):
    """Where the stored bits of old and new differ, which decoding may hide."""
    old, new, width = side_of(window, like(tile[0], 0)), side_of(window, like(tile[0], 1)), window[WIDTH]
    size = old[ITEM]
    for row in range(window[HEIGHT]):
        a, b = _address(old, tile[0] + row, tile[1]), _address(new, tile[0] + row, tile[1])
        out = after(scratch, MARKS + row * window[PITCH])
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
def zero_nonfinite(window, start, fresh, record, scratch):
    """Set what cannot be measured in a row to 0, and mark what mismatches. Count from ``fresh`` on."""
    finite, base, stop = 0, window[BASE], start + window[PITCH]
    for i in range(start, stop):
        finite += abs(scratch[OLD + i]) + abs(scratch[NEW + i]) + abs(scratch[base + i]) < math.inf
    for i in range(start, stop if finite < stop - start else start):
        a, b, counted = scratch[OLD + i], scratch[NEW + i], i >= fresh
        if not (abs(a) < math.inf and abs(b) < math.inf):
            both_nan = a != a and b != b
            scratch[OLD + i] = scratch[NEW + i] = scratch[base + i] = 0
            record[_F.skipped] += counted
            record[_F.both_nan] += counted and both_nan
            if a != b and not both_nan:
                scratch[MARKS + i] = 1
                record[_F.nonfinite] += counted
        elif not abs(scratch[base + i]) < math.inf:
            scratch[base + i] = 0
            record[_F.bad_reference] += counted


@in_registers
def _unmasked(values, mask):
    return where(abs(values) < mask, values, 0) if is_wide(values) else values


@kernel
def _typical(own, segments):
    """All in sums of squares, so that twice the median is 4 times."""
    total, least, filled = like(own[0], 0), own[0], 0
    for s in range(segments):
        total, least, filled = total + own[s], smaller(least, own[s]), filled + (own[s] > 0)
    typical = total / like(total, larger(filled, 1))
    for s in range(segments if 4 * least < typical else 0):
        below = at_most = 0
        for other in range(segments):
            below, at_most = below + (own[other] < own[s]), at_most + (own[other] <= own[s])
        if below <= segments - 1 - filled // 2 < at_most:
            return smaller(typical, like(total, 4) * own[s])
    return typical


@kernel
def take_scales(window, mask, summed, scratch):
    """The factors of the scale that ``tiles`` defines. Returns a bound that none is below.

    If ``summed``, ``OF_SEGMENT`` has each segment's sum of squares.
    """
    zero, count = like(lanes(scratch, 0), 0), lane_count(scratch)
    base, own = after(scratch, window[BASE]), after(scratch, OF_SEGMENT)
    run, segments = window[RUN], window[SEGMENTS]
    for s in range(0 if summed else segments):
        squares = zero
        for i in range(s * run, (s + 1) * run, count):
            values = _unmasked(lanes(base, i), mask)
            squares += values * values
        own[s] = total(squares)
    typical, length = _typical(own, segments), like(zero, window[LENGTH])
    # A tile of zeros gets the least scale that can be divided by.
    least = 2.0**-1022 if is_wide(zero) else 2.0**-126
    for s in range(0, segments, count):
        squares = larger(lanes(own, s), typical)
        put(own, s, larger(root(squares) / root(length), least))
        put(scratch, SCALES + s, where(squares > 0, 1 / squares, 0))
    for i in range(0, run, count):
        squares = zero
        for s in range(segments):
            values = _unmasked(lanes(base, s * run + i), mask)
            squares += values * values * scratch[SCALES + s]
        put(scratch, _OF_COLUMN + i, root(larger(squares * (length / segments), 1)))
    return from_bits(lowest(bits(root(like(zero, typical)) / root(length))))


@in_registers
def own_scale(x, factor, column, scratch):
    """``own`` in ``totals``, for a register of the base."""
    around = lanes(scratch, _OF_COLUMN + column) * factor
    return from_bits(larger(bits(abs(x)), bits(around)))
