# mypy: ignore-errors
# ruff: noqa: RUF005
"""The fused GPU kernel. Each program walks a run of tiles with its sums in registers, and writes one record."""

import triton
import triton.language as tl

from numdiff.measure import records, totals
from numdiff.measure.triton_places import empty_box, grown, keyed, largest_error, store_box, worst_element
from numdiff.measure.triton_sums import (
    added,
    exponents,
    gap_terms,
    inverse_scale,
    is_visible,
    oriented,
    raised,
    side_terms,
    small_counts,
    tiny,
    ulp_distance,
)
from numdiff.measure.triton_tiles import (
    INF,
    bits,
    inverse_scales,
    load_fresh,
    load_whole,
    locate,
    offset,
    real,
    some_segments,
)

TIE = 2.0**-21  # Twice the error of the GPU's inverse square root, in float32.
_TIE = tl.constexpr(TIE)
_F, _S = records.FIELD, records.SETTING
_FIELDS, _Z_CAP = tl.constexpr(records.FIELDS), tl.constexpr(totals.Z_CAP)
_BEYOND, _BASE_SQUARES, _NORMAL = map(tl.constexpr, (_F.beyond, _F.base_squares, _F.normal))
_SKIPPED, _NEW_SIDE, _OLD_SIDE = map(tl.constexpr, (_F.skipped, _F.new_side_squares, _F.old_side_squares))
_MAX_REL, _MAX_ABS, _MAX_ULP = map(tl.constexpr, (_F.max_rel, _F.max_abs, _F.max_ulp))
_STEP, _SMALLEST, _FLOOR, _LOCAL = map(tl.constexpr, (_S.step, _S.smallest, _S.floor, _S.local))
_RTOL, _ATOL, _ULPS, _MASK = map(tl.constexpr, (_S.rtol, _S.atol, _S.ulps, _S.mask))
_ALIGNER, _FORGIVE = map(tl.constexpr, (_S.aligner, _S.forgive))


@triton.jit
def _store(fields, values):
    for index in tl.static_range(len(values)):
        tl.store(fields + index, values[index].to(tl.float64))


@triton.jit
def _total(sums):
    return tl.sum(sums.to(tl.float64))


@triton.jit
def _store_side(fields, sums, zeroed, zeroed_visible, step):
    _store(fields + 1, (_total(sums[1]) / step, _total(sums[2]) / step, _total(sums[3]) / step))
    _store(
        fields + 4,
        (_total(sums[4]), _total(sums[5]), _total(sums[6]) - zeroed_visible, zeroed, zeroed_visible),
    )


@triton.jit
def _share(error, inverse, cap):
    """``z * step``. The quick kernel leaves it unclipped, and its record is unsound if that mattered."""
    share = error * inverse
    return tl.minimum(tl.maximum(share, -cap), cap) if error.dtype == tl.float64 else share


@triton.jit
def _explicit(old, new, ulps, limits):
    """Which elements break a user's limits, decided in float64, and how much of them each uses."""
    rtol, atol, most = limits
    error = tl.abs(new.to(tl.float64) - old.to(tl.float64))
    allowed = atol + rtol * tl.abs(old.to(tl.float64))
    beyond = (error > allowed) | (ulps.to(tl.uint64) > tl.minimum(most, 2.0**64 - 2.0**40).to(tl.uint64))
    used = tl.where(error > 0, error.to(old.dtype) / allowed.to(old.dtype), 0.0)
    return beyond, tl.maximum(used, tl.where(ulps > 0, ulps.to(old.dtype) / most.to(old.dtype), 0.0))


@triton.jit
def _allowed_at(at, sides, grid, settings, K: tl.constexpr):
    """The error allowed at one element, from a second look at its tile."""
    _rows, columns, height, length = grid
    width, place, position = length * K.across, tl.arange(0, 16)[:, None], tl.arange(0, K.width)
    number = at // columns // height * ((columns + width - 1) // width) + at % columns // width
    tile = locate(number.to(tl.int32), grid, K)
    old, _new, base, _broken, _marks = load_whole(sides, tile, place, grid, K)
    segment, column = inverse_scales(real(base, K), tl.load(settings + _MASK), grid, K)
    here = (
        (tile[0] + offset(place, grid, K) + position == at)
        & (position < length)
        & (place < height * K.across)
    )
    around = tl.max(tl.max(tl.where(here, segment[:, None] * column, 0.0), 0))
    x = tl.max(tl.max(tl.where(here, tl.abs(real(base, K)), 0.0), 0))
    inverse = inverse_scale(x, around, real(1.0 / tl.load(settings + _FLOOR), K))
    local = tl.load(settings + _LOCAL) * tl.load(settings + _STEP) / inverse
    atol, size = tl.load(settings + _ATOL), tl.max(tl.max(tl.where(here, tl.abs(old), 0.0), 0))
    return tl.where(atol < INF, atol + tl.load(settings + _RTOL) * size, local)


@triton.jit
def _survey(sides, tile, grid, mask, smallest, largest, spare, K: tl.constexpr):
    """The tile's scales; whether it may hold the largest error; and whether it has zeros or tiny values."""
    old, new, base, _broken, _marks = load_whole(sides, tile, tl.arange(0, 16)[:, None], grid, K)
    x, least = real(base, K), tl.minimum(tl.abs(old), tl.abs(new))
    least = tl.min(tl.minimum(least, tl.abs(x)) if K.reference else least, 0)
    leads, small = tl.max(tl.abs(new - old), 0) >= real(largest, K), least < tl.maximum(smallest, tiny(x))
    both = tl.sum(leads.to(tl.int32) + (small.to(tl.int32) << 16))
    segment, column = inverse_scales(x, mask, grid, K)
    tl.debug_barrier()
    tl.store(spare + tl.arange(0, 16), segment)
    tl.debug_barrier()
    return (spare, column), both & 0xFFFF != 0, (both >> 16 != 0) | (not K.even)


@triton.jit
def _add_segments(sums, key, hits, loaded, place, scales, bounds, limits, K: tl.constexpr):
    """Add some segments to the sums and maxima, to the worst element's ``key``, and to ``hits``."""
    gap, of_base, new_side, old_side, maxima, old_maxima = sums
    old, new, base, broken, _marks = loaded
    smallest, inverse_floor, forgiving = bounds
    local, cap, aligner = limits[3:]
    ulps, x, around = (
        ulp_distance(old, new, aligner, K),
        real(base, K),
        tl.load(scales[0] + place) * scales[1],
    )
    inverse, weight = inverse_scale(x, around, inverse_floor), tl.minimum(tl.abs(x) * around, 1.0)
    visible, changed, terms = (
        is_visible(x, inverse, smallest),
        tl.where(new != old, weight, 0.0),
        gap_terms(old, new, ulps),
    )
    gap, of_base = (
        added(gap, terms),
        added(of_base, (x * x, weight * weight, changed * weight, x < 0, exponents(inverse))),
    )
    if K.reference:
        error = oriented(real(old - base, K), x)
        share = _share(error, inverse, cap)
        old_side = added(old_side, side_terms(error, share, x, weight, visible))
        old_maxima = raised(old_maxima, (tl.abs(error), tl.abs(share)))
    error = oriented(real(new - base, K), x)
    share = _share(error, inverse, cap)
    beyond, used = (
        tl.abs(share) > local * (1 if K.careful else 1 + _TIE),
        tl.abs(share) / local if K.careful or K.explicit else tl.abs(share),
    )
    if K.careful:
        kept = tl.abs(share) <= forgiving
        error, share = tl.where(kept, error, 0.0), tl.where(kept, share, 0.0)
    if K.careful or K.bitwise:
        beyond, used = beyond | broken, tl.where(broken, INF, used)
    if K.explicit:
        over, of_limits = _explicit(old, new, ulps if K.careful else ulps >> K.shift, limits[:3])
        beyond, used = beyond | over, tl.maximum(used, of_limits)
    new_side = added(new_side, side_terms(error, share, x, weight, visible))
    maxima = raised(maxima, (terms[0], tl.abs(x), tl.abs(error), tl.abs(share), used, ulps))
    # One sum gives each column's count, from bit 16 up, and below that a bit for each segment.
    hits += tl.sum(tl.where(beyond, (1 << place) + 65536, 0), 0)
    return (gap, of_base, new_side, old_side, maxima, old_maxima), tl.maximum(key, keyed(used, place)), hits


@triton.jit
def _store_sums(record, sums, small, elements, step, K: tl.constexpr):
    """``elements`` includes padding, which ``small`` counts as zeros."""
    gap, of_base, new_side, old_side, maxima, old_maxima = sums
    unshifted: tl.constexpr = 0 if K.careful else K.shift
    _store(record, (_total(gap[0]), _total(gap[1]) / (1 << unshifted), _total(gap[2]), _total(gap[3])))
    _store(record + 4, (_total(gap[4]), _total(gap[5]), elements - small[1], small[2]))
    normal = elements - small[3]
    sum_exponents = (
        normal.to(tl.float64) * (1022 if K.careful else 126) - _total(of_base[4]) + small[0].to(tl.uint32)
    )
    _store(record + _BASE_SQUARES + 1, (_total(of_base[1]), _total(of_base[2])))
    _store(record + _NORMAL, (normal, _total(of_base[3]), sum_exponents, small[4]))
    _store(record + _SKIPPED, small[9:])
    _store_side(record + _NEW_SIDE, new_side, small[5], small[6], step)
    _store(record + _MAX_REL, (tl.max(maxima[0]), tl.max(maxima[1])))
    _store(record + _MAX_REL + 3, (tl.max(maxima[3]) / step,))
    _store(record + _MAX_ULP, ((tl.max(maxima[5]) >> unshifted).to(tl.uint64).to(tl.float64, bitcast=True),))
    if K.reference or K.careful:  # Otherwise these repeat what the gap gave.
        _store(record + _NEW_SIDE, (_total(new_side[0]),))
        _store(record + _MAX_REL + 2, (tl.max(maxima[2]),))
    if K.reference:
        _store(record + _BASE_SQUARES, (_total(of_base[0]),))
        _store(record + _OLD_SIDE, (_total(old_side[0]),))
        _store_side(record + _OLD_SIDE, old_side, small[7], small[8], step)
        _store(record + _MAX_REL + 4, (tl.max(old_maxima[0]), tl.max(old_maxima[1]) / step))


@triton.jit
def _no_sums(K: tl.constexpr):
    none = tl.zeros((K.width,), tl.int32)
    zero = real(none, K)
    side, no_ulps = (zero, zero, zero, zero, zero, zero, zero), none.to(tl.uint64 if K.careful else tl.uint32)
    return side[:6], (zero, zero, zero, zero, none), side, side, side[:5] + (no_ulps,), side[:2]


@triton.jit(do_not_specialize=["rows", "tiles", "run"])
def measure_runs(
    old_data, old_table, new_data, new_table, base_data, base_table, settings, out, spare, runs,
    rows, columns, height, segment, tiles, run, K: tl.constexpr,
):  # fmt: skip
    """Writes ``out[program]`` for ``run`` tiles. The careful kernel finds its run's number in ``runs``."""
    start = run * (tl.load(runs + tl.program_id(0)) if K.careful else tl.program_id(0))
    stop, spare = tl.minimum(start + run, tiles), spare + 32 * tl.program_id(0)
    sides = ((old_data, old_table), (new_data, new_table), (base_data, base_table))
    height, segment = (
        tl.cast(16 // K.across if K.even else height, tl.int32),
        tl.cast(K.width if K.even else segment, tl.int32),
    )
    grid = (rows, tl.cast(columns, tl.int64 if K.long else tl.int32), height, segment)
    step, mask = tl.load(settings + _STEP), tl.load(settings + _MASK)
    local, smallest = real(tl.load(settings + _LOCAL) * step, K), real(tl.load(settings + _SMALLEST), K)
    bounds = (
        smallest,
        real(1.0 / tl.load(settings + _FLOOR), K),
        tl.where(tl.load(settings + _FORGIVE) != 0, local, INF),
    )
    limits = tl.load(settings + _RTOL), tl.load(settings + _ATOL), tl.load(settings + _ULPS)
    limits += (local, step * _Z_CAP, real(tl.load(settings + _ALIGNER), K))

    none, nil = tl.zeros((K.width,), tl.int32), tl.zeros((), tl.int32)
    sums, small = _no_sums(K), (nil, nil, nil, nil, nil, nil, nil, nil, nil, nil, nil, nil, nil)
    largest, worst = (nil.to(tl.float64), nil * grid[1]), (bits(real(none, K)), none * grid[1])
    outside, box = none, empty_box(grid[1], K.width)
    for number in range(start, stop):
        tile = locate(number, grid, K)
        scales, leads, has_small = _survey(sides, tile, grid, mask, smallest, largest[0], spare, K)
        if leads:
            largest = largest_error(largest, sides, tile, grid, K)
        if has_small:
            small = small_counts(small, sides, tile, grid, scales, bounds, K)
        key, hits = bits(real(none, K)), none
        for first in range(0, 16, K.together):
            place = some_segments(first, K)
            loaded = load_fresh(sides, tile, place, grid, K)
            sums, key, hits = _add_segments(sums, key, hits, loaded, place, scales, bounds, limits, K)
        outside += hits >> 16
        worst, box = (
            worst_element(worst, key, tile[0], grid, K),
            grown(box, hits & 0xFFFF, tile, grid, settings, K),
        )

    record = out + tl.program_id(0).to(tl.int64) * _FIELDS
    tl.store(record + tl.arange(0, 128), 0.0, tl.arange(0, 128) < _FIELDS)
    tl.debug_barrier()
    _store_sums(record, sums, small, (stop - start) * 16 * K.width, step, K)
    _store(record + _BEYOND, (_total(outside),))
    _store(
        record + _MAX_ABS,
        (largest[0], tl.max(sums[4][4]) if K.careful or K.explicit else tl.max(sums[4][3]) / local),
    )
    at = tl.min(tl.where(worst[0] == tl.max(worst[0]), worst[1], rows * grid[1]))
    _store(record + _MAX_ULP + 1, (largest[1], at, _allowed_at(at, sides, grid, settings, K)))
    store_box(record, box)
