# mypy: ignore-errors
"""Joining the records of several programs on the GPU, as ``record_layout.combine_records`` does on the host."""

import triton
import triton.language as tl

from numdiff.measure import record_layout, stats
from numdiff.measure.gpu.locate import union
from numdiff.measure.gpu.tile_scales import (
    INF,
    column_scale,
    fetch,
    locate,
    matrix,
    offset,
    segment_scales,
    unmasked,
    values,
)

_F, _S = record_layout.FIELD, record_layout.SETTING
_FIELDS, _INNER_COLUMNS = tl.constexpr(record_layout.FIELDS), tl.constexpr(_F.inner_columns)
_MAX_REL, _MAX_ABS, _MAX_ULP, _WORST = map(tl.constexpr, (_F.max_rel, _F.max_abs, _F.max_ulp, _F.worst))
_MAX_ABS_AT, _WORST_AT, _ALLOWED = map(tl.constexpr, (_F.max_abs_at, _F.worst_at, _F.worst_allowed))
_STEP, _FLOOR, _LOCAL = map(tl.constexpr, (_S.step, _S.floor, _S.local))
_RTOL, _ATOL, _MASK = map(tl.constexpr, (_S.rtol, _S.atol, _S.mask))
_Z_CAP = tl.constexpr(stats.Z_CAP)
_BLOCK = tl.constexpr(4096)  # Records at a time.


@triton.jit
def _field(found, field, first, count, other):
    runs = first + tl.arange(0, _BLOCK)
    return tl.load(found + runs.to(tl.int64) * _FIELDS + field, runs < count, other)


@triton.jit
def _first_place(found, count, field, place, size):
    """The least ``place`` among the records that have the largest ``field``."""
    best, at = tl.full((), -1, tl.float64), tl.zeros((), tl.float64)
    for first in range(0, count, _BLOCK):
        sizes, places = _field(found, field, first, count, -1.0), _field(found, place, first, count, INF)
        top = tl.maximum(tl.max(sizes), best)
        best, at = (
            top,
            tl.minimum(tl.min(tl.where(sizes == top, places, INF)), tl.where(best == top, at, INF)),
        )
    return tl.where(at < size, at, 0.0)  # An unsound record may hold anything.


@triton.jit
def _joined(found, count, field):
    """A field's sum, maximum or union."""
    total, top, flags = tl.zeros((), tl.float64), tl.full((), -INF, tl.float64), tl.zeros((), tl.int32)
    ulps = tl.zeros((), tl.uint64)
    for first in range(0, count, _BLOCK):
        each = _field(found, field, first, count, 0.0)
        if field < _MAX_REL:
            total += tl.sum(each)
        elif field == _MAX_ULP:
            ulps = tl.maximum(ulps, tl.max(each.to(tl.uint64, bitcast=True)))
        elif field == _INNER_COLUMNS:
            flags |= union(each.to(tl.int32))
        else:
            top = tl.maximum(top, tl.max(tl.where(first + tl.arange(0, _BLOCK) < count, each, -INF)))
    other = tl.where(field == _MAX_ULP, ulps.to(tl.float64, bitcast=True), flags.to(tl.float64))
    return tl.where(field < _MAX_REL, total, tl.where(top > -INF, top, other))


@triton.jit
def _look_at(at, sides, grid, settings, K: tl.constexpr):
    """The error allowed at one element and its ``|z|``, from a second look at its tile."""
    _rows, columns, height, length = grid
    width, place, position = length * K.across, tl.arange(0, 16)[:, None], tl.arange(0, K.width)
    number = at // columns // height * ((columns + width - 1) // width) + at % columns // width
    tile = locate(number.to(tl.int32), grid, K)
    mask, floor = tl.load(settings + _MASK), tl.load(settings + _FLOOR)
    old, new, base, _marks = values(fetch(sides, tile, place, position[None, :], grid, False, K), sides, 0, K)
    sizes = segment_scales(sides, tile, grid, mask, floor, K)[0][:, None]
    shares = unmasked(base, mask, K) / sizes
    around = sizes * column_scale(tl.sum(shares * shares, 0), grid, K)[None, :]
    scale = tl.maximum(tl.maximum(tl.abs(base.to(tl.float64)), around), floor)
    local, atol = tl.load(settings + _LOCAL) * tl.load(settings + _STEP), tl.load(settings + _ATOL)
    allowed = tl.where(atol < INF, atol + tl.load(settings + _RTOL) * tl.abs(old), local * scale)
    here = (
        (tile[0] + offset(place, grid, K) + position == at)
        & (position < length)
        & (place < height * K.across)
    )
    z = tl.minimum(tl.abs(new - base) / scale / tl.load(settings + _STEP), _Z_CAP)
    return tl.max(tl.max(tl.where(here, allowed, 0.0), 0)), tl.max(tl.max(tl.where(here, z, 0.0), 0))


@triton.jit(do_not_specialize=["rows", "height", "count"])
def combine(
    old_data, new_data, base_data, found, out, old_table, new_table, base_table, settings,
    rows, columns, height, segment, count, K: tl.constexpr,
):  # fmt: skip
    """Each program writes one field of ``out``, the record that stands for ``count`` others. ``K`` is careful.

    Seven more follow: the bytes of old, new and the base at ``max_abs_at``, those at ``worst_at``, and ``|z|`` there.
    """
    field, grid = tl.program_id(0), matrix(rows, columns, height, segment, K)
    sides = ((old_data, old_table), (new_data, new_table), (base_data, base_table))
    if (field >= _MAX_ABS_AT) & (field <= _ALLOWED):
        key, place = tl.where(field == _MAX_ABS_AT, _MAX_ABS, _WORST), tl.minimum(field, _WORST_AT)
        value = _first_place(found, count, key, place, rows * grid[1])
        at = value.to(grid[1].dtype)
        if field == _ALLOWED:
            value, z = _look_at(at, sides, grid, settings, K)
            tl.store(out + _FIELDS + 6, z)
        else:
            for side in tl.static_range(3):
                data = sides[side][0]
                tl.store(
                    (out + _FIELDS + 3 * (field - _MAX_ABS_AT) + side).to(data.dtype), tl.load(data + at)
                )
    else:
        value = _joined(found, count, field)
    tl.store(out + field, value)
