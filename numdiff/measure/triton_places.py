# mypy: ignore-errors
"""Where things are, on a GPU: the largest error, the worst element, and the box around those beyond."""

import triton
import triton.language as tl

from numdiff.measure import records
from numdiff.measure.triton_tiles import bits, load_fresh, offset

AXES = tl.constexpr(records.ROW_AXES)
_COLUMN_START, _INNER_COLUMNS = (
    tl.constexpr(records.FIELD.column_start),
    tl.constexpr(records.FIELD.inner_columns),
)
_ROW_STARTS, _ROW_STOPS = tl.constexpr(records.FIELD.row_starts), tl.constexpr(records.ROW_STOPS)
_ROW_STRIDES, _ROW_LENGTHS = tl.constexpr(records.SETTING.row_strides), tl.constexpr(records.ROW_LENGTHS)
_INNER = tl.constexpr(records.SETTING.inner)


@triton.jit
def _either(a, b):
    return a | b


@triton.jit
def largest_error(best, sides, tile, grid, K: tl.constexpr):
    """The exact largest error so far, and its first place."""
    errors, places = tl.zeros((K.width,), tl.float64), tl.zeros((K.width,), tl.int32)
    for first in range(0, 16, K.together):
        for segment in tl.static_range(K.together):
            place = tl.full((1, 1), segment, tl.int32) + first
            old, new, _base, _broken, _marks = load_fresh(sides, tile, place, grid, K)
            exact = tl.max(tl.abs(new.to(tl.float64) - old.to(tl.float64)), 0)
            errors, places = tl.maximum(errors, exact), tl.where(exact > errors, first + segment, places)
    top = tl.max(errors)
    at = tl.min(tl.where(errors == top, places, 16) * K.width + tl.arange(0, K.width))
    here = tile[0] + offset(at // K.width, grid, K) + at % K.width
    return tl.maximum(top, best[0]), tl.where(
        (top > best[0]) | ((top == best[0]) & (here < best[1])), here, best[1]
    )


@triton.jit
def keyed(used, place):
    """The segment's number rides in the last four bits, so that one maximum finds both."""
    return tl.max((bits(used) & (2**63 - 16 if used.dtype == tl.float64 else 2**31 - 16)) | (15 - place), 0)


@triton.jit
def worst_element(best, key, corner, grid, K: tl.constexpr):
    """For each column, the largest key so far and its first place."""
    here = corner + offset(15 - (key & 15).to(tl.int32), grid, K) + tl.arange(0, key.shape[0])
    key = key & -16
    better = (key > best[0]) | ((key == best[0]) & (here < best[1]))
    return tl.maximum(key, best[0]), tl.where(better, here, best[1])


@triton.jit
def empty_box(columns, WIDTH: tl.constexpr):
    none, no_rows = tl.zeros((WIDTH,), tl.int32), tl.zeros((16 * AXES,), tl.int32)
    return none + columns, none.to(columns.dtype), none, no_rows + 0x7FFFFFFF, no_rows


@triton.jit
def grown(box, hits, tile, grid, settings, K: tl.constexpr):
    """The box with this tile's ``hits``: for each column, a bit for each segment with an element beyond."""
    first, last, inner_columns, starts, stops = box
    if tl.max(hits) != 0:
        inner = tl.load(settings + _INNER).to(tl.int32)
        for part in tl.static_range(K.across):
            hit = hits & (((1 << 16 // K.across * K.across) - 1) // ((1 << K.across) - 1) << part) != 0
            column = tile[2] + part * grid[3] + tl.arange(0, hits.shape[0])
            first = tl.where(hit, tl.minimum(first, column), first)
            last = tl.where(hit, tl.maximum(last, column), last)
            if inner > 1:
                inner_columns |= tl.where(hit, 1 << (column % inner).to(tl.int32), 0)
        place, axis = tl.arange(0, 16 * AXES) % 16, tl.arange(0, 16 * AXES) // 16
        stride = tl.load(settings + _ROW_STRIDES + axis).to(tl.int32)
        index = (tile[1] + place // K.across) // stride % tl.load(settings + _ROW_LENGTHS + axis).to(tl.int32)
        marked = (tl.reduce(hits, 0, _either) >> place) & 1 != 0
        starts = tl.where(marked, tl.minimum(starts, index), starts)
        stops = tl.where(marked, tl.maximum(stops, index + 1), stops)
    return first, last, inner_columns, starts, stops


@triton.jit
def store_box(record, box):
    first, last, inner_columns, starts, stops = box
    tl.store(record + _COLUMN_START, -tl.min(first).to(tl.float64))
    tl.store(record + _COLUMN_START + 1, tl.max(last).to(tl.float64) + 1)
    tl.store(record + _INNER_COLUMNS, tl.reduce(inner_columns, 0, _either).to(tl.float64))
    axis = tl.arange(0, AXES)
    tl.store(record + _ROW_STARTS + axis, -tl.min(tl.reshape(starts, (AXES, 16)), 1).to(tl.float64))
    tl.store(record + _ROW_STOPS + axis, tl.max(tl.reshape(stops, (AXES, 16)), 1).to(tl.float64))
