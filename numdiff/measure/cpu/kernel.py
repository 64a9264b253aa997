# mypy: ignore-errors
"""The CPU kernel: one window, tile by tile, into one record. A tile's buffers stay in the cache."""

import math

from numba import types

from numdiff.measure.cpu.build import kernel, linked
from numdiff.measure.cpu.locate import (
    add_beyond,
    find_largest,
    find_largest_relative,
    grow_rows,
    hold,
    may_be_largest,
    may_be_worst,
)
from numdiff.measure.cpu.reductions import DECODED, add_gap, add_sides, add_small, direct_storage
from numdiff.measure.cpu.simd import is_wide, larger, like, smaller, where
from numdiff.measure.cpu.tile_scales import (
    BEYOND,
    MARKS,
    NEW,
    OLD,
    SCALES,
    USED,
    addresses,
    decode,
    list_segments,
    mark_unequal,
    take_scales,
    touch_pages,
    zero_nonfinite,
)
from numdiff.measure.cpu.windows import BASE, BUFFER, COLUMNS, HEIGHT, PITCH, ROWS, SIDES, WIDTH
from numdiff.measure.record_layout import FIELD, ROW_AXES, SETTING
from numdiff.measure.stats import VISIBLE

_F, _S = FIELD, SETTING


@kernel
def _clear(scratch, start, stop):
    """The same stretch of each buffer that a tile is decoded into."""
    for buffer in range(OLD, SCALES, BUFFER):
        for i in range(buffer + start, buffer + stop):
            scratch[i] = 0


@kernel
def _tile(window, top, left):
    """The one that covers the rows and columns from these on."""
    above = larger(top + window[HEIGHT] - window[ROWS], 0)
    before = larger(left + window[WIDTH] - window[COLUMNS], 0)
    return top - above, left - before, above, before


@kernel
def _shared(window, tile, row):
    """The end of those elements of a row that earlier tiles have measured."""
    return row * window[PITCH] + (window[WIDTH] if row < tile[2] else tile[3])


@kernel
def _stage(window, tile, first, settings, record, scratch):
    """Decode the sides from ``first`` on, and take the scales. What is not to be measured is then 0."""
    height, pitch, careful = window[HEIGHT], window[PITCH], is_wide(scratch[0])
    for number in range(first, window[SIDES]):
        decode(window, tile, number, scratch)
    for i in range(height * pitch if careful else 0):
        scratch[MARKS + i] = 0
    if settings[_S.bitwise]:
        mark_unequal(window, tile, scratch)
    for row in range(height if careful else 0):
        zero_nonfinite(window, row * pitch, _shared(window, tile, row), record, scratch)
    least_scale = take_scales(window, settings[_S.mask], first == window[SIDES], scratch)
    for row in range(height if tile[2] or tile[3] else 0):
        _clear(scratch, row * pitch, _shared(window, tile, row))
    return least_scale


@kernel
def _measure_tile(window, tile, here, ahead, settings, record, scratch):
    """Returns a bit for each of its rows that has an element beyond."""
    mismatched, kept, careful = record[_F.nonfinite], like(tile[0], NEW), is_wide(scratch[0])
    places_only = settings[_S.places_only] != 0 and not careful
    storage = direct_storage(window, tile, scratch)
    max_abs, least = like(scratch[0], -1), like(scratch[0], math.inf)
    if storage != DECODED:
        max_abs, least = add_gap(window, here, ahead, storage, places_only, settings, record, scratch)
    least_scale = _stage(window, tile, 0 if storage == DECODED else 2, settings, record, scratch)
    if storage == DECODED:
        max_abs, least = add_gap(window, here, ahead, storage, places_only, settings, record, scratch)
    if careful and settings[_S.forgive]:
        hold(window, tile, settings, record, scratch)
        kept = USED
        for i in range(window[HEIGHT] * window[PITCH]):
            scratch[kept + i] = where(scratch[BEYOND + i] != 0, scratch[window[BASE] + i], scratch[NEW + i])
    clear = least_scale >= larger(settings[_S.floor], settings[_S.smallest] / VISIBLE)
    max_rel, max_z, least_base = add_sides(window, ahead, kept, places_only, clear, settings, record, scratch)
    add_small(window, smaller(least, least_base), settings, record, scratch, kept)
    if may_be_largest(window, tile, max_abs, least, settings, record):
        find_largest(window, tile, record, scratch)
    if max_rel > like(max_rel, record[_F.max_rel]):
        find_largest_relative(window, record, scratch)
    each = settings[_S.explicit] != 0 or kept != NEW or record[_F.nonfinite] > mismatched
    if each or may_be_worst(window, tile, max_z, settings, record):
        hold(window, tile, settings, record, scratch)
    if each or max_z > like(max_z, settings[_S.local]):
        return add_beyond(window, tile, settings, record, scratch)
    return 0


@kernel
def _measure_window(window, settings, record, scratch):
    """``record`` starts as zeros."""
    height, width, columns = window[HEIGHT], window[WIDTH], window[COLUMNS]
    record[_F.max_abs], record[_F.worst] = 0 if settings[_S.places_only] else -1, -1
    record[_F.column_start] = -math.inf
    for axis in range(ROW_AXES):
        record[_F.row_starts + axis] = -math.inf
    _clear(scratch, like(width, 0), height * window[PITCH])
    touch_pages(window)
    here, ahead = addresses(scratch, like(width, 0)), addresses(scratch, like(width, 1))
    list_segments(window, _tile(window, like(width, 0), like(width, 0)), ahead)
    for top in range(0, window[ROWS], height):
        rows = 0
        for left in range(0, columns, width):
            last = left + width >= columns
            here, ahead = ahead, here
            list_segments(window, _tile(window, top + height * last, 0 if last else left + width), ahead)
            rows |= _measure_tile(window, _tile(window, top, left), here, ahead, settings, record, scratch)
        grow_rows(window, _tile(window, top, columns)[0], rows, settings, record)


def drafted(*, careful):
    """The name of ``_measure_window`` in one precision, and the LLVM module that defines it."""
    pointed = types.int64, types.float64, types.float64, types.float64 if careful else types.float32
    return linked(_measure_window, tuple(map(types.CPointer, pointed)))
