# mypy: ignore-errors
# Triton compiles what follows a return unless that is in an else.
# ruff: noqa: RET505
"""What each element of a strip adds to each statistic on a GPU.

To add a statistic, declare it in ``stats``, and give its terms to ``join`` here under that name.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from numdiff.measure import stats
from numdiff.measure.gpu.arithmetic import INF, bits, clipped, minus, one_if, real, reciprocal
from numdiff.measure.gpu.records import join
from numdiff.measure.gpu.strips import by_vector, load_noise, load_stored

_VISIBLE, _ROUGH = tl.constexpr(stats.VISIBLE), tl.constexpr(stats.ROUGH)
_Z_CAP, _SHORTEST_TILE = tl.constexpr(stats.Z_CAP), tl.constexpr(stats.SHORTEST_TILE)


class Settings(NamedTuple):
    """A request's numbers, which reach the kernel as float64. A limit that the request lacks is infinite."""

    per_step: object
    smallest: object
    floor: object
    cap: object
    local: object
    rtol: object
    atol: object
    ulps: object  # In the units of ``ulp_distance``.
    bitwise: object


class Tile(NamedTuple):
    """All that is needed to measure a tile's strips."""

    tensors: object
    segments: object
    around: object  # Each segment's scale, and at least the floor. It is not used with measured noise.
    settings: object


class Base(NamedTuple):
    """What both sides of a strip are measured against."""

    stored: object  # The base's values, in float64 if they were stored so.
    scale: object
    per_scale: object
    weight: object
    visible: object


@triton.jit
def load_base(strip, tile, first, K):
    """Return the base of the strip from position ``first`` on."""
    x, around = real(strip.base, K), tile.around
    if K.noise:
        noise = load_noise(tile.tensors, tile.segments, first, K)
        sign = tl.where(strip.base > 0, 1.0, tl.where(strip.base < 0, -1.0, 0.0))
        return Base(strip.base, noise, reciprocal(noise, K), real(sign, K), x != 0)
    else:
        per_scale = tl.minimum(tl.abs(reciprocal(x, K)), reciprocal(around, K)[:, None])
        visible = tl.abs(x) >= tl.maximum(around * _VISIBLE, real(tile.settings.smallest, K))[:, None]
        return Base(strip.base, tl.maximum(tl.abs(x), around[:, None]), per_scale, x * per_scale, visible)


@triton.jit
def ulp_distance(old, new, K):
    """Return the distance in ULPs times ``K.ulp``: exactly, and as a real that is positive where new is further out."""
    # With the smallest normal values aligned, the bits of a magnitude are its rank, followed by more fraction.
    first, second = bits(tl.abs(old) * K.aligner), bits(tl.abs(new) * K.aligner)
    crossed = bits(old) ^ bits(new)
    if K.ulp > 1 and not K.careful:  # A float32 holds such ranks exactly, which saves instructions.
        sign = (crossed & -(1 << 31) | 0x3F800000).to(tl.float32, bitcast=True)
        outward = sign * real(second, K) - real(first, K)
        return tl.abs(outward), outward
    else:
        first, second = (first + K.ulp // 2) & -K.ulp, (second + K.ulp // 2) & -K.ulp
        distance = tl.where(crossed < 0, first + second, tl.abs(first - second))
        distance = distance.to(tl.uint64 if K.careful else tl.uint32, bitcast=True)
        return distance, real(distance, K) * tl.where((crossed < 0) | (second < first), -1.0, 1.0)


@triton.jit
def _errors(side, base, settings, K):
    """Return a side's error, and the same in steps. A float64 base is not rounded before it is subtracted."""
    error = (
        minus(side, base.stored, K) if side.dtype == base.stored.dtype else side.to(tl.float64) - base.stored
    )
    return real(error, K), real(error * settings.per_step.to(error.dtype), K)


@triton.jit
def join_differences(found, strip, K):
    """Join the statistics of new against old, but for ``max_abs`` and ``max_ulp``."""
    old, new = strip.old, strip.new
    error, nonzero = minus(new, old, K), old != 0
    change = error * reciprocal(old, K)
    relative = tl.abs(tl.where(nonzero, change, 0.0))
    if K.careful:
        found = join(found, "measured", strip.skipped, K)  # The host subtracts these from the size.
        found = join(found, "nonfinite", strip.mismatched, K)
        found = join(found, "both_nan", strip.both_nan, K)
        found = join(found, "bad_reference", strip.bad_reference, K)
    found = join(found, "nonzero", nonzero, K)
    found = join(
        found, "from_zero", tl.abs(change) == INF, K
    )  # Any other overflow makes ``sum_rel`` unsound.
    found = join(found, "sum_rel", relative, K)
    found = join(found, "max_rel", relative, K)
    found = join(found, "sum_ulps", ulp_distance(old, new, K)[1] * one_if(nonzero, K), K)
    found = join(found, "rms_error", error * error, K)
    found = join(found, "rms_old", old * old, K)
    found = join(found, "rms_new", new * new, K)
    return join(found, "cosine", old * new, K)


@triton.jit
def join_base(found, base, old, settings, K):
    """Join the statistics that do not depend on new."""
    x = real(base.stored, K)
    found = join(found, "max_base", tl.abs(x), K)
    if K.reference:
        found = join(found, "rms_base", x * x, K)
    if not K.noise:
        found = join(found, "weight", base.weight * base.weight, K)
        # These are counted from the exponent of ``smallest``, so that zeros add nothing. The host adds the rest.
        smallest, fraction = real(settings.smallest, K), 52 if K.careful else 23
        exponents = (bits(tl.maximum(tl.abs(old), smallest)) >> fraction) - (bits(smallest) >> fraction)
        found = join(found, "old_exponents", exponents, K)
        found = join(found, "negative", tl.min(by_vector(base.stored, K), 2) < 0, K)
    return found


@triton.jit
def join_side(found, name: tl.constexpr, side, base, settings, K):
    """Join one side's statistics, but for ``max_tile``. For that, also return the sum of |z| in each vector."""
    x, cap = real(base.stored, K), real(settings.cap, K)
    error, steps = _errors(side, base, settings, K)
    z = steps * base.per_scale
    capped = clipped(z, cap, K)
    sums = tl.sum(by_vector(tl.abs(capped), K), 2)
    found = join(found, name + "max_z", tl.abs(z), K)
    found = join(found, name + "abs_z", sums, K)
    found = join(found, name + "weighted", capped * base.weight, K)
    if K.reference:  # Otherwise these are the same as against old.
        found = join(found, name + "max_abs", tl.abs(error), K)
        found = join(found, name + "rms", error * error, K)
    if K.noise:
        is_capped = tl.abs(steps) > base.scale * cap
        found = join(found, name + "capped", is_capped, K)
        found = join(found, name + "max_capped", tl.where(is_capped, tl.abs(error), 0.0), K)
    else:
        found = join(found, name + "abs_weighted", tl.abs(capped) * tl.abs(base.weight), K)
        change = tl.where(x != 0, error * reciprocal(x, K), 0.0)
        found = join(found, name + "drift", clipped(change, _ROUGH, K) * one_if(base.visible, K), K)
        is_positive = base.stored >= settings.smallest.to(base.stored.dtype)
        found = join(found, name + "zeroed", one_if(is_positive, K) * one_if(side <= 0, K), K)
    return found, sums


@triton.jit
def join_means(found, name: tl.constexpr, sums, segments, K):
    """Join the mean of each segment of a tile, given the sums in its vectors."""
    length = segments.length * K.vector
    means = tl.where(length >= _SHORTEST_TILE, tl.sum(sums, 1) * reciprocal(real(length, K), K), 0.0)
    return join(found, name, tl.broadcast_to(means[:, None], sums.shape), K)


@triton.jit
def judge(strip, base, tile, first, K):
    """Return which elements are beyond their limit, how bad each is, and what that is measured against.

    With a user's limits, those two are the share of them that it uses and the error that they allow. Otherwise they
    are its |z| and its scale.
    """
    settings = tile.settings
    if K.explicit:
        beyond, badness, allowed = _explicit_limits(strip, tile.tensors, tile.segments, first, settings, K)
    else:
        steps, allowed = _errors(strip.new, base, settings, K)[1], base.scale
        # A product is exact where a quotient is not, and 16-bit values are often exactly at the limit.
        beyond, badness = tl.abs(steps) > allowed * real(settings.local, K), tl.abs(steps * base.per_scale)
        if K.careful:
            badness = tl.minimum(badness, _Z_CAP)
    if K.careful:
        beyond, badness = beyond | strip.mismatched, tl.where(strip.mismatched, INF, badness)
    return beyond, badness, allowed


@triton.constexpr_function
def _word(pointer):
    return getattr(tl, f"uint{pointer.element_ty.primitive_bitwidth}")


@triton.jit
def _explicit_limits(strip, tensors, segments, first, settings, K):
    """Decide in float64, as the NumPy engine does."""
    old, new, ulps = (
        strip.old.to(tl.float64),
        strip.new.to(tl.float64),
        ulp_distance(strip.old, strip.new, K)[0],
    )
    error, allowed = tl.abs(new - old), settings.atol + settings.rtol * tl.abs(old)
    beyond = (error > allowed) | (
        ulps.to(tl.uint64) > tl.minimum(settings.ulps, 2.0**64 - 2.0**40).to(tl.uint64)
    )
    used = tl.where(error > 0, real(error, K) / real(allowed, K), 0.0)
    used = tl.maximum(used, tl.where(ulps > 0, real(ulps, K) * real(1.0 / settings.ulps, K), 0.0))
    if tensors.old.dtype == tensors.new.dtype and settings.bitwise != 0:
        word: tl.constexpr = _word(tensors.old.dtype)
        stored = load_stored(tensors.old, segments, first, 0, K).to(word, bitcast=True)
        differs = stored != load_stored(tensors.new, segments, first, 0, K).to(word, bitcast=True)
        beyond, used = beyond | differs, tl.where(differs, INF, used)
    return beyond, used, allowed
