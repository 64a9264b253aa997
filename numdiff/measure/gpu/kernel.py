# mypy: ignore-errors
"""The fused GPU kernel. Each program walks a run of tiles with its sums in registers, and writes one record."""

import triton
import triton.language as tl

from numdiff.measure import record_layout
from numdiff.measure.gpu.locate import no_places, widen_rows, with_strip
from numdiff.measure.gpu.reductions import begin, no_counts, no_extremes, no_sums, store_places, store_sums
from numdiff.measure.gpu.strips import add_carefully, add_quickly
from numdiff.measure.gpu.tile_scales import INF, locate, matrix, prefetch, real, segment_scales, spread

_S = record_layout.SETTING
_FIELDS = tl.constexpr(record_layout.FIELDS)
_STEP, _SMALLEST, _FLOOR, _LOCAL = map(tl.constexpr, (_S.step, _S.smallest, _S.floor, _S.local))
_RTOL, _ATOL, _ULPS, _MASK = map(tl.constexpr, (_S.rtol, _S.atol, _S.ulps, _S.mask))
_ALIGNER, _FORGIVE = map(tl.constexpr, (_S.aligner, _S.forgive))


@triton.jit
def _rules(settings, K: tl.constexpr):
    step, aligner = tl.load(settings + _STEP), real(tl.load(settings + _ALIGNER), K)
    smallest, floor = real(tl.load(settings + _SMALLEST), K), real(tl.load(settings + _FLOOR), K)
    local = real(tl.load(settings + _LOCAL) * step, K)
    forgiving = tl.where(tl.load(settings + _FORGIVE) != 0, local, INF)
    limits = tl.load(settings + _RTOL), tl.load(settings + _ATOL), tl.load(settings + _ULPS)
    return (smallest, floor, local, forgiving, step, aligner), limits, tl.load(settings + _MASK)


@triton.jit
def _look_ahead(sides, corner, following, first, grid, K: tl.constexpr):
    """Ask for new's next strip. Asking for old's next tile too pays only where memory has time to spare."""
    after = first + K.threads
    prefetch(sides[1], tl.where(after < K.words, corner, following), after % K.words, K.threads, grid, K)
    if K.halves and after == K.words:
        prefetch(sides[0], following, 0, K.words, grid, K)


@triton.jit(do_not_specialize=["rows", "height", "tiles", "run"])
def measure_runs(
    old_data, new_data, base_data, out, spans, old_table, new_table, base_table, settings,
    rows, columns, height, segment, tiles, run, K: tl.constexpr,
):  # fmt: skip
    """Writes a record to ``out`` for ``run`` tiles. The careful kernel finds its start and stop in ``spans``."""
    program = tl.program_id(0)
    if K.careful:
        start, stop = tl.load(spans + 2 * program), tl.load(spans + 2 * program + 1)
    else:
        start, stop = run * program, tl.minimum(run * program + run, tiles)
    sides = ((old_data, old_table), (new_data, new_table), (base_data, base_table))
    grid, rules = matrix(rows, columns, height, segment, K), _rules(settings, K)
    record, squares = out + program.to(tl.int64) * _FIELDS, real(tl.zeros((16,), tl.float32), K)
    state, places = (no_sums(K), no_counts(K), no_extremes(K)), no_places(grid, K)
    band_hits, following = tl.zeros((), tl.int32), locate(start, grid, K)
    begin(record)
    for number in range(start, stop):
        tile, following = following, locate(tl.minimum(number + 1, stop - 1), grid, K)
        sizes, own = segment_scales(sides, tile, grid, rules[2], rules[0][1], K)
        sizes, squares, walk = spread(sizes, record, K), squares + own, (sides, tile, grid, rules)
        for first in range(0, K.words, K.threads):
            _look_ahead(sides, tile[0], following[0], first, grid, K)
            words = first + tl.arange(0, K.threads)
            if K.careful:
                state, hits, keys, error = add_carefully(state, words, sizes, walk, K)
            else:
                state, hits, keys, error = add_quickly(state, words, sizes, walk, K)
            places, hit = with_strip(places, hits, keys, error, words, walk, settings, K)
            band_hits |= hit
        if (band_hits != 0) & ((number == stop - 1) | (tile[2] + grid[3] * K.across == grid[1])):
            widen_rows(record, band_hits, tile, settings, K)
            band_hits = tl.zeros((), tl.int32)
    store_sums(record, state, squares, (stop - start) * 16 * K.width, rules[0][4], K)
    store_places(record, places, rules[0], K)
