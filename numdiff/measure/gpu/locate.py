# mypy: ignore-errors
"""Where things are, on a GPU: the largest error, the worst element, and the box around those beyond.

Most strips change none of them, and one vote among the threads tells. A column's *hits* have a bit for each
segment with an element beyond. Its *key* is the most of its limit that an element uses, with that element's
segment in the last four bits, so that one maximum finds both.
"""

import triton
import triton.language as tl

from numdiff.measure import record_layout
from numdiff.measure.gpu.tile_scales import bits, fetch, fresh, offset, position, real, values

_F, _S = record_layout.FIELD, record_layout.SETTING
_ROW_STARTS, _ROW_STOPS = tl.constexpr(_F.row_starts), tl.constexpr(record_layout.ROW_STOPS)
_ROW_STRIDES, _ROW_LENGTHS = tl.constexpr(_S.row_strides), tl.constexpr(record_layout.ROW_LENGTHS)
_INNER, _AXES = tl.constexpr(_S.inner), tl.constexpr(_S.axes)
_HITS, _LEADS, _WORSE = map(tl.constexpr, (0xFFFF, 1 << 16, 1 << 17))


@triton.jit
def _either(a, b):
    return a | b


@triton.jit
def union(flags):
    return tl.reduce(flags, 0, _either)


@triton.jit
def no_places(grid, K: tl.constexpr):
    """The largest error and the largest key, each with its element; the count of those beyond; their columns."""
    nil, none = tl.zeros((), tl.int32), tl.zeros((K.threads,), tl.int32)
    columns = none + grid[1], none.to(grid[1].dtype), none
    return (nil.to(tl.float64), nil * grid[1]), (bits(real(nil, K)), nil * grid[1]), none, columns


@triton.jit
def _first_best(best, found, places, tile, grid, K: tl.constexpr):
    """The largest value so far and its first element, given each thread's and its place in the tile."""
    top = tl.max(found)
    at = tl.min(tl.where(found == top, places, 16 * K.width))
    here = tile[0] + offset(at // K.width, grid, K) + at % K.width
    better = (top > best[0]) | ((top == best[0]) & (here < best[1]))
    return tl.maximum(top, best[0]), tl.where(better, here, best[1])


@triton.jit
def _largest_error(best, words, sides, tile, grid, K: tl.constexpr):
    """The exact largest error so far, and its first place, from a second look at a strip."""
    words += (words + tile[1]) >> 31  # 0, or the compiler would keep the first look's addresses for this one.
    errors, places = tl.zeros(words.shape, tl.float64), position(words, 0, K)
    for place in tl.static_range(16):
        loaded = fetch(sides, tile, place, words, grid, False, K)
        for part in tl.static_range(K.parts):
            at = position(words, part, K)
            old, new, _base, _marks = fresh(values(loaded, sides, part, K), place, at, tile, grid, K)
            exact = tl.abs(new.to(tl.float64) - old.to(tl.float64))
            places = tl.where(exact > errors, place * K.width + at, places)
            errors = tl.where(exact > errors, exact, errors)
    return _first_best(best, errors, places, tile, grid, K)


@triton.jit
def _highest_bit(flags):
    return (bits(flags.to(tl.float32)) >> 23) - 127


@triton.jit
def _with_columns(columns, hits, column, grid, settings, K: tl.constexpr):
    """The first and the last column that was hit, and a bit for each modulo the setting ``inner``."""
    first, last, inner_columns = columns
    hit, parts, low, high = hits != 0, (hits != 0).to(tl.int32), column, column
    if K.across > 1:
        parts = hits
        for row in tl.static_range(1, 16 // K.across):
            parts |= hits >> row * K.across
        parts &= (1 << K.across) - 1
        low, high = column + _highest_bit(parts & -parts) * grid[3], column + _highest_bit(parts) * grid[3]
    if K.joined:
        inner = tl.load(settings + _INNER).to(tl.int32)
        for part in range(K.across):
            inner_columns |= (parts >> part & 1) << ((column + part * grid[3]) % inner).to(tl.int32)
    return (
        tl.where(hit, tl.minimum(first, low), first),
        tl.where(hit, tl.maximum(last, high), last),
        inner_columns,
    )


@triton.jit
def with_strip(places, hits, keys, error, words, walk, settings, K: tl.constexpr):
    """The places with what a strip gave, and the hits of all its columns together."""
    largest, worst, outside, columns = places
    sides, tile, grid, _rules = walk
    error = error.to(tl.float64)
    flags = tl.where((error > largest[0]) | ((error == largest[0]) & (tile[0] < largest[1])), _LEADS, 0)
    to_beat = tl.where(tile[0] < worst[1], worst[0] - 1, worst[0] | 15)
    for part in tl.static_range(len(hits)):
        flags |= hits[part] & _HITS | tl.where(keys[part] > to_beat, _WORSE, 0)
    found = union(flags)
    if found & _HITS:
        for part in tl.static_range(len(hits)):
            outside += hits[part] >> 16
            columns = _with_columns(
                columns, hits[part] & _HITS, tile[2] + position(words, part, K), grid, settings, K
            )
    if found & _WORSE:
        for part in tl.static_range(len(hits)):
            at = (15 - (keys[part] & 15).to(tl.int32)) * K.width + position(words, part, K)
            worst = _first_best(worst, keys[part] & -16, at, tile, grid, K)
    if found & _LEADS:
        largest = _largest_error(largest, words, sides, tile, grid, K)
    return (largest, worst, outside, columns), found & _HITS


@triton.jit
def widen_rows(record, hits, tile, settings, K: tl.constexpr):
    """Take the rows of a band's ``hits`` into the record's box. That is seldom, so it stays in memory."""
    place = tl.arange(0, 16)
    marked = (hits >> place) & 1 != 0
    for axis in range(tl.load(settings + _AXES).to(tl.int32)):
        stride = tl.load(settings + _ROW_STRIDES + axis).to(tl.int32)
        index = (tile[1] + place // K.across) // stride % tl.load(settings + _ROW_LENGTHS + axis).to(tl.int32)
        start, stop = tl.min(tl.where(marked, index, 0x7FFFFFFF)), tl.max(tl.where(marked, index + 1, 0))
        starts, stops = record + _ROW_STARTS + axis, record + _ROW_STOPS + axis
        tl.store(starts, tl.maximum(tl.load(starts), -start.to(tl.float64)))
        tl.store(stops, tl.maximum(tl.load(stops), stop.to(tl.float64)))
