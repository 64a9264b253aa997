# mypy: ignore-errors
# ruff: noqa: RUF005
"""The arithmetic of a tile on a GPU. Accumulators are tuples with a value for each column.

The kernel is bound by instructions, not by memory, so whatever concerns only zeros and subnormal values is
left to ``small_counts``, which most tiles skip. ``inverse`` is 1 over the scale. A *share* is ``z * step``.
"""

import triton
import triton.language as tl

from numdiff.measure import records, totals
from numdiff.measure.triton_tiles import bits, inverse_root, load_fresh, real, some_segments

_VISIBLE, _ROUGH = tl.constexpr(totals.VISIBLE), tl.constexpr(totals.ROUGH)
_TINY_QUICK, _TINY_CAREFUL = tl.constexpr(records.TINY_QUICK), tl.constexpr(records.TINY_CAREFUL)


@triton.jit
def added(totals, terms):
    found = ()
    for index in tl.static_range(len(terms)):
        found = found + (totals[index] + tl.sum(terms[index].to(totals[index].dtype), 0),)
    return found


@triton.jit
def raised(maxima, values):
    found = ()
    for index in tl.static_range(len(values)):
        found = found + (tl.maximum(maxima[index], tl.max(values[index], 0)),)
    return found


@triton.jit
def tiny(x):
    return tl.full((), _TINY_CAREFUL if x.dtype == tl.float64 else _TINY_QUICK, x.dtype)


@triton.jit
def _reciprocal(x):
    """``1 / |x|``."""
    return 1.0 / tl.abs(x) if x.dtype == tl.float64 else inverse_root(x * x)


@triton.jit
def oriented(value, by):
    """``value``, negated where ``by`` is negative."""
    sign = bits(by) ^ bits(tl.abs(by)) if by.dtype == tl.float64 else bits(by) & -(1 << 31)
    return (bits(value) ^ sign).to(value.dtype, bitcast=True)


@triton.jit
def inverse_scale(x, around, inverse_floor):
    return tl.minimum(tl.minimum(_reciprocal(x), around), inverse_floor)


@triton.jit
def is_visible(x, inverse, smallest):
    return (tl.abs(x) * inverse >= _VISIBLE) & (tl.abs(x) >= smallest)


@triton.jit
def exponents(inverse):
    """1022 in float64, or 126 in float32, less ``floor(log2(scale))``."""
    return ((bits(inverse) - 1) >> (52 if inverse.dtype == tl.float64 else 23)).to(tl.int32)


@triton.jit
def ulp_distance(old, new, aligner, K: tl.constexpr):
    """In float32 the result is still to be shifted: both sides have one type, so no bit is lost."""
    first, second = bits(tl.abs(old) * aligner), bits(tl.abs(new) * aligner)
    if K.careful:
        first, second = (first + (1 << K.shift >> 1)) >> K.shift, (second + (1 << K.shift >> 1)) >> K.shift
    ulps = tl.where((bits(old) ^ bits(new)) < 0, first + second, tl.abs(first - second))
    return ulps.to(tl.uint64 if K.careful else tl.uint32, bitcast=True)


@triton.jit
def gap_terms(old, new, ulps):
    """From ``sum_rel`` to ``product``."""
    error = oriented(new - old, old)
    relative = tl.where(old != 0, tl.abs(error) * _reciprocal(old), 0.0)
    outward = tl.where(old != 0, oriented(ulps.to(old.dtype), error), 0.0)
    return relative, outward, old * old, new * new, error * error, old * new


@triton.jit
def side_terms(error, share, x, weight, visible):
    """From ``squares`` to ``rough``, which also counts values that became 0. ``error`` is oriented by ``x``."""
    most, shown = tl.full((), _ROUGH, x.dtype), tl.where(visible, error, 0.0)
    drift = tl.minimum(tl.maximum(shown * tl.minimum(_reciprocal(x), 1 / tiny(x)), -most), most)
    rough = tl.where(tl.abs(shown) > most * tl.abs(x), 1.0, 0.0)
    return error * error, tl.abs(share), tl.abs(share) * weight, share * weight, drift, drift * drift, rough


@triton.jit
def _two(first, second):
    """Two counts for the price of one."""
    return first.to(tl.int32) + (second.to(tl.int32) << 16)


@triton.jit
def small_counts(counts, sides, tile, grid, scales, bounds, K: tl.constexpr):
    """Adds the abnormal bases' ``exponents``, then the counts named below, in that order."""
    smallest, inverse_floor, forgiving = bounds
    none = tl.zeros((K.width,), tl.int32)
    sums = (none, none, none, none, none, none, none)
    for first in range(0, 16, K.together):
        place = some_segments(first, K)
        old, new, base, _broken, marks = load_fresh(sides, tile, place, grid, K)
        x, wiped = real(base, K), new == 0
        inverse = inverse_scale(x, tl.load(scales[0] + place) * scales[1], inverse_floor)
        normal, visible = tl.abs(x) >= smallest, is_visible(x, inverse, smallest)
        if K.careful:
            wiped = tl.where(tl.abs(new - x) * inverse > forgiving, x == 0, wiped)
        terms = (
            tl.where(normal, 0, exponents(inverse)),
            _two(old == 0, (old == 0) & (new != 0)),
            _two(~normal, (base != 0) & (tl.abs(x) < tiny(x))),
            _two(wiped & normal, wiped & visible),
            _two((old == 0) & normal, (old == 0) & visible) if K.reference else 0 * _two(normal, normal),
            _two(marks[0], marks[1]) if K.careful else 0 * _two(normal, normal),
            _two(marks[2], marks[3]) if K.careful else 0 * _two(normal, normal),
        )
        sums = added(sums, terms)
    found = (counts[0] + tl.sum(sums[0]),)
    for index in tl.static_range(1, 7):
        both = tl.sum(sums[index])
        found = found + (counts[2 * index - 1] + (both & 0xFFFF), counts[2 * index] + (both >> 16))
    return found
