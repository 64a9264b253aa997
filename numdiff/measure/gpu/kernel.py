# mypy: ignore-errors
"""The GPU kernel. Each program measures some tiles, and writes their totals to a record of its own.

It reads a tile for its scale, and again from the cache for its statistics. The few tiles that may hold the largest
error, the worst element or one beyond its limit are read once more, to find those.
"""

import triton
import triton.language as tl

from numdiff.measure import stats
from numdiff.measure.gpu.arithmetic import bits, error_bound, real
from numdiff.measure.gpu.places import Leader, lead, may_lead, widen_box, widen_inner_axes, widen_reaches
from numdiff.measure.gpu.records import (
    field,
    join,
    no_totals,
    nth_record,
    store_real,
    store_totals,
    thread_max,
)
from numdiff.measure.gpu.strips import (
    SEGMENTS,
    Grid,
    Tensors,
    find_segments,
    load_strip,
    prefetch,
    tile_scale,
    zero_by_vector,
)
from numdiff.measure.gpu.terms import (
    Settings,
    Tile,
    join_base,
    join_differences,
    join_means,
    join_side,
    judge,
    load_base,
    ulp_distance,
)

_SETTINGS, _Z_CAP = tl.constexpr(len(Settings._fields)), tl.constexpr(stats.Z_CAP)


@triton.jit
def _prefetch_tile(tensors, segments, K):
    """Ask for each tensor's tile, except that of a base which ``tile_scale`` is about to read."""
    prefetch(tensors.new, segments, K)
    if K.reference:
        prefetch(tensors.old, segments, K)
    if K.noise:
        prefetch(tensors.reference, segments, K)
        prefetch(tensors.noise, segments, K)


@triton.jit
def _measure_tile(found, most_ulps, tile, K):
    """Join a tile's statistics. Also return, for each thread, a bound on its errors and its worst badness."""
    segments, settings = tile.segments, tile.settings
    old_sums, new_sums = zero_by_vector(K), zero_by_vector(K)
    worst = real(tl.zeros((K.threads,), tl.float32), K)
    largest = bits(worst)
    for first in tl.range(0, K.width, K.strip, loop_unroll_factor=K.unroll):
        strip = load_strip(tile.tensors, segments, first, K)
        base = load_base(strip, tile, first, K)
        found = join_base(join_differences(found, strip, K), base, strip.old, settings, K)
        if K.reference:
            found, sums = join_side(found, "old_", strip.old, base, settings, K)
            old_sums += sums
        found, sums = join_side(found, "new_", strip.new, base, settings, K)
        new_sums += sums
        most_ulps = tl.maximum(most_ulps, thread_max(ulp_distance(strip.old, strip.new, K)[0], K))
        largest = tl.maximum(largest, thread_max(error_bound(strip.old, strip.new, K), K))
        worst = tl.maximum(worst, thread_max(judge(strip, base, tile, first, K)[1], K))
    if K.reference:
        found = join_means(found, "old_max_tile", old_sums, segments, K)
    found = join_means(found, "new_max_tile", new_sums, segments, K)
    return found, most_ulps, largest.to(worst.dtype, bitcast=True), worst


@triton.jit
def _find_leaders(largest, worst, tile, shared, K):
    """Return the leaders by exact error and by badness, after a tile."""
    for first in range(0, K.width, K.strip):
        strip, start = load_strip(tile.tensors, tile.segments, first, K), tile.segments.start + first
        error = tl.abs(strip.new.to(tl.float64) - strip.old.to(tl.float64))
        largest = lead(largest, error, None, start, field(shared, "max_abs"), K)
        _beyond, badness, allowed = judge(strip, load_base(strip, tile, first, K), tile, first, K)
        worst = lead(worst, badness, allowed, start, field(shared, "worst"), K)
    return largest, worst


@triton.jit
def _find_beyond(found, tile, box, lengths, K):
    """Count a tile's elements that are beyond their limit, and widen the box to hold them."""
    reaches = zero_by_vector(K), zero_by_vector(K)
    for first in range(0, K.width, K.strip):
        strip = load_strip(tile.tensors, tile.segments, first, K)
        beyond = judge(strip, load_base(strip, tile, first, K), tile, first, K)[0]
        found, reaches = join(found, "beyond", beyond, K), widen_reaches(reaches, beyond, first, K)
        widen_inner_axes(box, beyond, tile.segments.start + first, K)
    widen_box(box, reaches, tile.segments.start, lengths, K)
    return found


@triton.jit
def _limit(settings, K):
    """Return a badness that every element beyond its limit exceeds, however that was rounded."""
    return real(tl.minimum(1.0 if K.explicit else settings.local, _Z_CAP), K) * (1 - 2.0**-16)


@triton.jit
def _any(marked):
    return tl.max(marked.to(tl.int32)) > 0


@triton.jit(do_not_specialize=["rows", "columns", "height", "segment", "across", "per_band", "begin", "end"])
def measure_tiles(
    old, new, reference, noise, old_float8, new_float8, reference_float8, numbers, records,
    rows, columns: tl.int64, height, segment, across, per_band, begin, end, K: tl.constexpr,
):  # fmt: skip
    """Measure the tiles from ``begin`` to ``end``, which the programs take in turns.

    ``records`` starts as zeros, and has a last one that the programs share. ``numbers`` has the ``Settings``, and then
    the length of each axis that is longer than 1, from the last, and a 1.
    """
    tensors = Tensors(old, new, reference, noise, old_float8, new_float8, reference_float8)
    grid = Grid(rows, columns, height, segment, across, per_band)
    record, shared = nth_record(records, tl.program_id(0)), nth_record(records, tl.num_programs(0))
    loaded = ()
    for place in tl.static_range(_SETTINGS):
        loaded += (tl.load(numbers + place),)
    settings, found = Settings(*loaded), no_totals(K)
    zeros, zero = real(tl.zeros((SEGMENTS, K.strip), tl.float32), K), tl.zeros((), tl.float64)
    most_ulps = thread_max(ulp_distance(zeros, zeros, K)[0], K)
    largest, worst = Leader(zero, zero.to(tl.int64), zero), Leader(zero - 1, zero.to(tl.int64), zero)

    for number in range(begin + tl.program_id(0), end, tl.num_programs(0)):
        corner, segments, moved_back = find_segments(grid, number, K)
        _prefetch_tile(tensors, segments, K)
        around = 0.0
        if not K.noise:
            around, tiny = tile_scale(tensors, moved_back, K)
            around, found = tl.maximum(around, real(settings.floor, K)), join(found, "tiny", tiny, K)
        tile = Tile(tensors, segments, around, settings)
        told = (
            tl.load(field(shared, "max_abs"), volatile=True),
            tl.load(field(shared, "worst"), volatile=True),
        )
        found, most_ulps, errors, badnesses = _measure_tile(found, most_ulps, tile, K)

        leading = may_lead(largest, errors, told[0], corner) | may_lead(worst, badnesses, told[1], corner)
        failing = badnesses > _limit(settings, K)
        if _any(leading | failing):
            if _any(leading):
                largest, worst = _find_leaders(largest, worst, tile, shared, K)
            if _any(failing):
                found = _find_beyond(found, tile, field(record, "box"), numbers + _SETTINGS, K)

    store_totals(record, found)
    tl.store(field(record, "max_ulp"), tl.max(most_ulps).to(tl.uint64).to(tl.int64, bitcast=True))
    store_real(field(record, "max_abs"), largest.size)
    store_real(field(record, "worst"), tl.maximum(worst.size, 0.0))
    store_real(field(record, "worst_allowed"), worst.allowed)
    tl.store(field(record, "max_abs_at"), largest.at)
    tl.store(field(record, "worst_at"), worst.at)
