# mypy: ignore-errors
# ruff: noqa: RUF005, SIM108
"""The arithmetic of one element in each thread of a GPU. Accumulators are tuples, and those unused cost nothing.

Every instruction here counts, so whatever concerns only zeros and subnormal values is compiled only with
``SMALL``, which most strips can do without. A *share* is ``z * step``.
"""

import triton
import triton.language as tl

from numdiff.measure import records, totals
from numdiff.measure.triton_ptx import minus, opaque, over
from numdiff.measure.triton_tiles import INF, bits, real
from numdiff.measure.triton_ulps import distance, with_steps

_TIE = tl.constexpr(2.0**-21)  # Twice the error of a quotient in float32.
_VISIBLE, _ROUGH, _Z_CAP = map(tl.constexpr, (totals.VISIBLE, totals.ROUGH, totals.Z_CAP))
_TINY_QUICK, _TINY_CAREFUL = tl.constexpr(records.TINY_QUICK), tl.constexpr(records.TINY_CAREFUL)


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
    """The accumulators with one more element; its steps (see ``triton_ulps``); and what ``_judged`` says."""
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
