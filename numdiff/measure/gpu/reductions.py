# mypy: ignore-errors
# ruff: noqa: RUF005, SIM108
"""The arithmetic of the GPU kernel: distances in ULPs, each element's sums, and storing them in a record.

An element's *steps* are its distance in the careful kernel. In the quick one they are ``ptx.inward``: both sides
have one type there, so the bits of their float32 values can be subtracted, and shifted at the end. With ``BIAS``
that fits in 32 bits wherever the ratio and the squares of the two values are finite.
"""

import triton
import triton.language as tl

from numdiff.measure import record_layout, stats
from numdiff.measure.gpu import ptx
from numdiff.measure.gpu.locate import union
from numdiff.measure.gpu.ptx import BIAS, minus, opaque, over
from numdiff.measure.gpu.tile_scales import INF, bits, real


@triton.jit
def with_steps(total, old, new, aligner, SMALL: tl.constexpr, K: tl.constexpr):
    """The signed ``total`` with one more element, and its steps."""
    if K.careful:
        first, second = bits(tl.abs(old) * aligner), bits(tl.abs(new) * aligner)
        first, second = (first + (1 << K.shift >> 1)) >> K.shift, (second + (1 << K.shift >> 1)) >> K.shift
        crossed = (bits(old) ^ bits(new)) < 0
        steps = tl.where(crossed, first + second, tl.abs(first - second)).to(tl.uint64, bitcast=True)
        total += steps.to(tl.float64) * tl.where(
            old == 0, 0.0, tl.where(crossed | (second < first), -1.0, 1.0)
        )
    else:
        first, second = bits(old * aligner if K.narrow else old), bits(new * aligner if K.narrow else new)
        if SMALL:  # A zero is given the sign that new does not have, so that the bias cannot run out.
            first = tl.where(old == 0, ~second & -(1 << 31), first)
        steps = ptx.inward(first, second, K)
        total = ptx.opaque(total + (tl.where(old == 0, BIAS, steps) if SMALL else steps).to(tl.int64), K)
    return total, steps


@triton.jit
def distance(steps, K: tl.constexpr):
    return steps if K.careful else (tl.maximum(steps, BIAS) - tl.minimum(steps, BIAS)) >> K.shift


@triton.jit
def no_extremes(K: tl.constexpr):
    """The most steps and the fewest."""
    none = tl.zeros((K.threads,), tl.uint64) if K.careful else tl.full((K.threads,), BIAS, tl.uint32)
    return none, none


@triton.jit
def largest_distance(extremes, K: tl.constexpr):
    return tl.max(tl.maximum(distance(extremes[0], K), distance(extremes[1], K))).to(tl.uint64)


@triton.jit
def outward(total, elements, K: tl.constexpr):
    """``sum_ulps`` from each thread's total."""
    return tl.sum(total) if K.careful else (elements.to(tl.int64) * BIAS - tl.sum(total)) >> K.shift


# The arithmetic of one element in each thread of a GPU. Accumulators are tuples, and those unused cost nothing.
#
# Every instruction here counts, so whatever concerns only zeros and subnormal values is compiled only with
# ``SMALL``, which most strips can do without. A *share* is ``z * step``.

_TIE = tl.constexpr(2.0**-21)  # Twice the error of a quotient in float32.
_VISIBLE, _ROUGH, _Z_CAP = map(tl.constexpr, (stats.VISIBLE, stats.ROUGH, stats.Z_CAP))
_TINY_QUICK, _TINY_CAREFUL = tl.constexpr(record_layout.TINY_QUICK), tl.constexpr(record_layout.TINY_CAREFUL)


@triton.jit
def added(totals, terms):
    found = ()
    for index in tl.static_range(len(terms)):
        found += (totals[index] + terms[index],)
    return found


@triton.jit
def _raised(maxima, first, second):
    return tl.maximum(maxima[0], tl.abs(first)), tl.maximum(maxima[1], tl.abs(second))


@triton.jit
def one_if(condition, K: tl.constexpr):
    """Counting in floats takes no more instructions, and holds none of a thread's seven predicates."""
    return real(opaque(tl.where(condition, 1.0, 0.0), K), K)


@triton.jit
def nothing(K: tl.constexpr):
    """-0, the one value whose addition the compiler may leave out."""
    return real(tl.full((K.threads,), -(1 << 31), tl.int32).to(tl.float32, bitcast=True), K)


@triton.jit
def tiny(K: tl.constexpr):
    return tl.full((), _TINY_CAREFUL, tl.float64) if K.careful else tl.full((), _TINY_QUICK, tl.float32)


@triton.jit
def no_sums(K: tl.constexpr):
    """Of new against old, of the base, and of each side. A strip's are kept apart from the run's, for precision."""
    zero = nothing(K)
    side = (zero, zero, zero, zero, zero, zero, zero)
    return side[:4], side[:4], side, side


@triton.jit
def no_counts(K: tl.constexpr):
    """What a long run does not round: three pairs of maxima, ULPs, signs and exponents, small and tiny values."""
    none = tl.zeros((K.threads,), tl.int32)
    zero = real(none, K)
    two, four = (zero, zero), (zero, zero, zero, zero)
    return two, two, two, zero if K.careful else none.to(tl.int64), (none, none), four[1:] + four + four, zero


@triton.jit
def with_tiny(counts, condition, K: tl.constexpr):
    """Only whether there are any matters: they make a record unsound."""
    return counts[:6] + (counts[6] + one_if(condition, K),)


@triton.jit
def _share(error, scale, step, K: tl.constexpr):
    """The quick kernel leaves it unclipped, and its record is unsound if that mattered."""
    share = over(error, scale, K)
    return tl.minimum(tl.maximum(share, -step * _Z_CAP), step * _Z_CAP) if K.careful else share


@triton.jit
def _change(error, x, SMALL: tl.constexpr, K: tl.constexpr):
    """In units of ``ROUGH``, which is a factor that a multiplication takes for free."""
    change = over(error, x, K) * (1 / _ROUGH)
    return tl.where(x != 0, change, 0.0) if SMALL else change


@triton.jit
def _add_side(side, error, share, x, weight, visible, SMALL: tl.constexpr, K: tl.constexpr):
    """From ``squares`` to ``rough``, which also counts values that became 0. ``visible`` is 1 or 0."""
    change = _change(error, x, SMALL, K)
    if K.careful:
        drift = tl.minimum(tl.maximum(change, -visible), visible)
    else:
        drift = tl.clamp(change, -visible, visible)
    if K.careful or K.reference or not K.shift:
        rough = tl.abs(error) > tl.abs(x) * _ROUGH
    else:  # Short values have no quotient that is this near without being equal.
        rough = tl.abs(change) > 1 + _TIE
    sizes = error * error, tl.abs(share), tl.abs(share) * tl.abs(weight), share * weight
    return added(side, sizes + (drift, drift * drift, one_if(rough, K) * visible))


@triton.jit
def _add_bits(totals, x, scale, K: tl.constexpr):
    """The sums of the sign bit of ``x``, and of the exponent bits of ``scale``."""
    sign = opaque(bits(x), K).to(tl.uint64 if K.careful else tl.uint32) >> (63 if K.careful else 31)
    exponent = opaque(bits(scale), K) >> (52 if K.careful else 23)
    return opaque(totals[0] + sign.to(tl.int32), K), opaque(totals[1] + exponent.to(tl.int32), K)


@triton.jit
def _add_small(small, element, wiped, normal, visible, K: tl.constexpr):
    """Three counts of zeros and abnormal bases, four of values that became 0, and four of marks."""
    old, new, _base, marks = element
    zero, wiped, normal = one_if(old == 0, K), one_if(wiped, K), one_if(normal, K)
    terms = (
        zero,
        zero * one_if(new == 0, K),
        1 - normal,
        wiped * normal if K.floored or K.reference else wiped,
    )
    terms += (wiped * visible, zero * normal, zero * visible)
    for mark in tl.static_range(1, 5):
        terms += (one_if(marks & (1 << mark) != 0, K),)
    return added(small, terms)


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
def _judged(element, share, steps, local, limits, K: tl.constexpr):
    """Whether an element is beyond, and how much of its limits it uses; or just its share, if that will do."""
    old, new, _base, marks = element
    beyond, used = tl.abs(share) > local * (1 if K.careful else 1 + _TIE), share
    if K.careful or K.explicit:
        beyond, used = beyond | (marks & 1 != 0), tl.where(marks & 1 != 0, INF, tl.abs(share) / local)
    if K.explicit:
        outside, of_limits = _explicit(old, new, distance(steps, K), limits)
        beyond, used = beyond | outside, tl.maximum(used, of_limits)
    return beyond, used


@triton.jit
def add_element(sums, counts, element, around, rules, SMALL: tl.constexpr, K: tl.constexpr):
    """The accumulators with one more element; its steps (see ``with_steps``); and what ``_judged`` says."""
    gap, of_base, new_side, old_side = sums
    maxima, new_maxima, old_maxima, ulps, of_bits, small, tinies = counts
    old, new, base, _marks = element
    smallest, floor, local, forgiving, step, aligner = rules[0]
    ulps, steps = with_steps(ulps, old, new, aligner, SMALL, K)
    error, x = minus(new, old, K), real(base, K)
    relative = _change(error, old, SMALL, K)
    gap, maxima = (
        added(gap, (tl.abs(relative), new * new, error * error, old * new)),
        _raised(maxima, relative, x),
    )

    own = tl.maximum(tl.abs(x), around)
    scale, weight = tl.maximum(own, floor) if K.floored else own, over(x, own, K)
    normal = tl.abs(x) >= smallest if K.floored else x != 0
    visible = tl.abs(x) >= scale * _VISIBLE if K.floored else tl.abs(weight) >= _VISIBLE
    visible = one_if(visible & normal if SMALL and K.floored else visible, K)
    of_bits = _add_bits(of_bits, x + 0.0 if SMALL else x, tl.where(normal, scale, 0.0) if SMALL else scale, K)
    # The last two are rounded alike, so they are equal if every element changed.
    weights = tl.fma(weight, weight, of_base[2]), tl.fma(one_if(new != old, K) * weight, weight, of_base[3])
    of_base = added(of_base, (old * old, x * x)) + weights

    if K.reference:
        error = real(old - base, K)
        share = _share(error, scale, step, K)
        old_side = _add_side(old_side, error, share, x, weight, visible, SMALL, K)
        old_maxima = _raised(old_maxima, error, share)
        error = real(new - base, K)
    wiped, share = new == 0, _share(error, scale, step, K)
    beyond, used = _judged(element, share, steps, local, rules[1], K)
    if K.careful:
        kept = tl.abs(share) <= forgiving
        error, share, wiped = tl.where(kept, error, 0.0), tl.where(kept, share, 0.0), wiped & kept
    new_side = _add_side(new_side, error, share, x, weight, visible, SMALL, K)
    if SMALL:
        small = _add_small(small, element, wiped, normal, visible, K)
    counts = maxima, _raised(new_maxima, error, share), old_maxima, ulps, of_bits, small, tinies
    return (gap, of_base, new_side, old_side), counts, steps, beyond, used


# A run's accumulators become its record, on a GPU.

_F = record_layout.FIELD
_BEYOND, _BASE_SQUARES, _NORMAL = map(tl.constexpr, (_F.beyond, _F.base_squares, _F.normal))
_SKIPPED, _NEW_SIDE, _OLD_SIDE = map(tl.constexpr, (_F.skipped, _F.new_side_squares, _F.old_side_squares))
_MAX_REL, _MAX_ABS, _MAX_ULP, _NONZERO = map(tl.constexpr, (_F.max_rel, _F.max_abs, _F.max_ulp, _F.nonzero))
_NEW_MAXIMA, _OLD_MAXIMA = map(tl.constexpr, (_F.new_side_max_abs, _F.old_side_max_abs))
_MAX_ABS_AT, _INNER_COLUMNS = tl.constexpr(_F.max_abs_at), tl.constexpr(_F.inner_columns)
_ROW_STARTS, _ROW_STOPS, _ROW_AXES = map(
    tl.constexpr, (_F.row_starts, record_layout.ROW_STOPS, record_layout.ROW_AXES)
)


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
