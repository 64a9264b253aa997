# mypy: ignore-errors
"""A run's accumulators become its record, on a GPU."""

import triton
import triton.language as tl

from numdiff.measure import records, totals
from numdiff.measure.triton_places import union
from numdiff.measure.triton_tiles import INF
from numdiff.measure.triton_ulps import largest_distance, outward

_F = records.FIELD
_BEYOND, _BASE_SQUARES, _NORMAL = map(tl.constexpr, (_F.beyond, _F.base_squares, _F.normal))
_SKIPPED, _NEW_SIDE, _OLD_SIDE = map(tl.constexpr, (_F.skipped, _F.new_side_squares, _F.old_side_squares))
_MAX_REL, _MAX_ABS, _MAX_ULP, _NONZERO = map(tl.constexpr, (_F.max_rel, _F.max_abs, _F.max_ulp, _F.nonzero))
_NEW_MAXIMA, _OLD_MAXIMA = map(tl.constexpr, (_F.new_side_max_abs, _F.old_side_max_abs))
_MAX_ABS_AT, _INNER_COLUMNS = tl.constexpr(_F.max_abs_at), tl.constexpr(_F.inner_columns)
_ROW_STARTS, _ROW_STOPS, _ROW_AXES = map(tl.constexpr, (_F.row_starts, records.ROW_STOPS, records.ROW_AXES))
_ROUGH = tl.constexpr(totals.ROUGH)


@triton.jit
def begin(record):
    """An empty box of rows. Until the end, the fields before it are spare memory."""
    for axis in range(_ROW_AXES):
        tl.store(record + _ROW_STARTS + axis, -INF)
        tl.store(record + _ROW_STOPS + axis, 0.0)


@triton.jit
def _store(fields, values):
    for index in tl.static_range(len(values)):
        tl.store(fields + index, values[index].to(tl.float64))


@triton.jit
def _total(sums):
    return tl.sum(sums).to(tl.float64)


@triton.jit
def _count(counts):
    return tl.sum(counts.to(tl.int32))


@triton.jit
def _store_side(fields, sums, zeroed, visible, step):
    _store(fields + 1, (_total(sums[1]) / step, _total(sums[2]) / step, _total(sums[3]) / step))
    _store(fields + 4, (_total(sums[4]) * _ROUGH, _total(sums[5]) * (_ROUGH * _ROUGH)))
    _store(fields + 6, (_count(sums[6]) - visible, zeroed, visible))


@triton.jit
def store_sums(record, state, squares, elements, step, K: tl.constexpr):
    """``squares`` are the segments' own. ``elements`` includes padding, which was counted as zeros."""
    gap, of_base, new_side, old_side = state[0]
    maxima, new_maxima, old_maxima, ulps, of_bits, small, tiny = state[1]
    tl.debug_barrier()
    for field in range(_ROW_STARTS):
        tl.store(record + field, 0.0)
    zeros, both_zero = _count(small[0]), _count(small[1])
    if K.floored or K.reference:
        normal, zeroed = elements - _count(small[2]), _count(small[3])
    else:  # Every base is normal but for old's zeros, which saves counting.
        normal, zeroed = elements - zeros, _count(small[3]) - both_zero
    old_squares = _total(of_base[0] if K.careful or K.reference or K.overlaps else squares)
    exponents = tl.sum(of_bits[1].to(tl.int64)) - normal.to(tl.int64) * (1023 if K.careful else 127)
    _store(record, (_total(gap[0]) * _ROUGH, outward(ulps, elements, K), old_squares))
    _store(record + 3, (_total(gap[1]), _total(gap[2]), _total(gap[3])))
    _store(record + _NONZERO, (elements - zeros, zeros - both_zero))
    _store(record + _BASE_SQUARES + 1, (_total(of_base[2]), _total(of_base[3])))
    _store(record + _NORMAL, (normal, _count(of_bits[0]), exponents, _count(tiny)))
    _store_side(record + _NEW_SIDE, new_side, zeroed, _count(small[4]), step)
    _store(record + _MAX_REL, (tl.max(maxima[0]) * _ROUGH, tl.max(maxima[1])))
    _store(record + _MAX_ULP, (largest_distance(state[2], K).to(tl.float64, bitcast=True),))
    if K.careful:
        _store(record + _SKIPPED, (_count(small[7]), _count(small[8]), _count(small[9]), _count(small[10])))
    if K.careful or K.explicit:  # Otherwise the worst element's key has it.
        _store(record + _NEW_MAXIMA + 1, (tl.max(new_maxima[1]) / step,))
    if K.careful or K.reference:  # Otherwise these repeat what new against old gave.
        _store(record + _NEW_SIDE, (_total(new_side[0]),))
        _store(record + _NEW_MAXIMA, (tl.max(new_maxima[0]),))
    if K.reference:
        _store(record + _BASE_SQUARES, (_total(of_base[1]),))
        _store(record + _OLD_SIDE, (_total(old_side[0]),))
        _store_side(record + _OLD_SIDE, old_side, _count(small[5]), _count(small[6]), step)
        _store(record + _OLD_MAXIMA, (tl.max(old_maxima[0]), tl.max(old_maxima[1]) / step))


@triton.jit
def store_places(record, places, bounds, K: tl.constexpr):
    largest, worst, outside, columns = places
    local, step = bounds[2], bounds[4]
    if K.careful or K.explicit:
        used = worst[0].to(local.dtype, bitcast=True).to(tl.float64)
    else:  # An odd guess at the key's last four bits, so that no error seems to be exactly at a limit.
        share = tl.where(worst[0] > 0, worst[0] | 7, 0).to(tl.float32, bitcast=True).to(tl.float64)
        used = share / local
        _store(record + _NEW_MAXIMA + 1, (share / step,))
    _store(record + _BEYOND, (_count(outside),))
    _store(record + _MAX_ABS, (largest[0], used, -tl.min(columns[0]), tl.max(columns[1]) + 1))
    _store(record + _MAX_ABS_AT, (largest[1], tl.where(used > 0, worst[1], 0)))
    _store(record + _INNER_COLUMNS, (union(columns[2]),))
