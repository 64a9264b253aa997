# mypy: ignore-errors
"""The vectorised loops over one decoded tile. Each sums in the buffers' precision, and adds to the record."""

import math

from numdiff.measure.numba_scalars import after, bits, from_bits, is_wide, kernel, like, plus, unsigned
from numdiff.measure.records import FIELD, SETTING, TINY_CAREFUL, TINY_QUICK
from numdiff.measure.totals import ROUGH, VISIBLE, Z_CAP

_BASE_SQUARES, _MAX_REL, _MAX_BASE, _MAX_ULP = (
    FIELD.base_squares,
    FIELD.max_rel,
    FIELD.max_base,
    FIELD.max_ulp,
)
_STEP, _SMALLEST, _FLOOR, _LOCAL = SETTING.step, SETTING.smallest, SETTING.floor, SETTING.local
_RTOL, _ATOL, _ULPS, _ALIGNER, _SHIFT = (
    SETTING.rtol,
    SETTING.atol,
    SETTING.ulps,
    SETTING.aligner,
    SETTING.shift,
)


@kernel
def _add(fields, sums):
    for index, value in enumerate(sums):
        fields[index] += value


@kernel
def _ulps(old, new, aligner, shift):
    first, second = bits(abs(old) * aligner), bits(abs(new) * aligner)
    if is_wide(old):  # Only here can one side be finer than the job's dtype.
        first = like(first, (first + (1 << shift >> 1)) >> shift)
        second = like(first, (second + (1 << shift >> 1)) >> shift)
    apart = like(first, max(first, second) - min(first, second))
    return unsigned(like(first, first + second) if like(first, bits(old) ^ bits(new)) < 0 else apart)


@kernel
def add_gap(old, new, count, settings, record):
    """New against old. Returns the largest error, rounded to the buffers' precision."""
    zero = like(old[0], 0)
    aligner, shift = like(zero, settings[_ALIGNER]), int(settings[_SHIFT])
    sum_rel = sum_ulps = old_squares = new_squares = error_squares = product = nonzero = from_zero = zero
    max_abs = max_rel = bits(zero)
    max_ulp = unsigned(max_abs)
    for i in range(count):
        a, b = old[i], new[i]
        error, ulps = b - a, _ulps(a, b, aligner, shift)
        relative = abs(error / a) if a != zero else zero
        size = like(zero, ulps) if a != zero else zero
        sum_rel = plus(sum_rel, relative)
        sum_ulps = plus(sum_ulps, -size if like(max_abs, bits(error) ^ bits(a)) < 0 else size)
        old_squares, new_squares = plus(old_squares, a * a), plus(new_squares, b * b)
        error_squares, product = plus(error_squares, error * error), plus(product, a * b)
        nonzero, from_zero = plus(nonzero, a != zero), plus(from_zero, (a == zero) & (b != zero))
        max_abs, max_rel, max_ulp = (
            max(max_abs, bits(abs(error))),
            max(max_rel, bits(relative)),
            max(max_ulp, ulps),
        )
    unshifted = 0 if is_wide(zero) else shift
    sum_ulps /= like(zero, 1 << unshifted)
    _add(record, (sum_rel, sum_ulps, old_squares, new_squares, error_squares, product, nonzero, from_zero))
    record[_MAX_REL] = max(record[_MAX_REL], from_bits(max_rel))
    most = unsigned(bits(record[_MAX_ULP]))
    record[_MAX_ULP] = from_bits(max(most, like(most, max_ulp) >> like(most, unshifted)))
    return from_bits(max_abs)


@kernel
def add_base(old, new, base, scales, weights, count, settings, record):
    """Turns the tile's scales into each element's, and fills ``weights``."""
    zero = like(old[0], 0)
    smallest, floor = like(zero, settings[_SMALLEST]), like(zero, settings[_FLOOR])
    least = like(zero, TINY_CAREFUL if is_wide(zero) else TINY_QUICK)
    squares = weight = changed = normal = negative = tiny = zero
    max_base = exponents = bits(zero)
    for i in range(count):
        x = base[i]
        own = max(abs(x), scales[i])
        share, scale, is_normal = x / max(own, least), max(own, floor), abs(x) >= smallest
        squares, weight = plus(squares, x * x), plus(weight, share * share)
        changed = plus(changed, share * share if new[i] != old[i] else zero)
        normal, negative = plus(normal, is_normal), plus(negative, x < zero)
        tiny = plus(tiny, (x != zero) & (abs(x) < least))
        exponent = like(exponents, bits(scale) >> (52 if is_wide(zero) else 23))
        exponents = like(exponents, exponents + (exponent if is_normal else like(exponent, 0)))
        max_base = max(max_base, bits(abs(x)))
        scales[i], weights[i] = scale, share
    unbiased = like(zero, exponents - normal * (1023 if is_wide(zero) else 127))
    _add(after(record, _BASE_SQUARES), (squares, weight, changed, normal, negative, unbiased, tiny))
    record[_MAX_BASE] = max(record[_MAX_BASE], from_bits(max_base))


@kernel
def _steps(error, scale, inverse_step):
    z, cap = error / scale * inverse_step, like(error, Z_CAP)
    return min(max(z, -cap), cap) if is_wide(error) else z  # Else the record is unsound if that mattered.


@kernel
def add_side(side, base, rests, scales, weights, count, settings, sums, maxima):
    """One side against the base. Returns the largest ``|z|``."""
    zero = like(side[0], 0)
    smallest, inverse_step, most = (
        like(zero, settings[_SMALLEST]),
        like(zero, 1 / settings[_STEP]),
        like(zero, ROUGH),
    )
    squares = abs_z = abs_weighted = weighted = drift = drift_squared = rough = zeroed = zeroed_visible = zero
    max_abs = max_z = bits(zero)
    for i in range(count):
        value, x, scale, weight = side[i], base[i], scales[i], weights[i]
        error = value - x - rests[i]
        z, normal = _steps(error, scale, inverse_step), abs(x) >= smallest
        visible = normal & (abs(x) >= like(zero, VISIBLE) * scale)
        change = error / x if visible else zero
        clipped = min(max(change, -most), most)
        squares, abs_z = plus(squares, error * error), plus(abs_z, abs(z))
        abs_weighted, weighted = plus(abs_weighted, abs(z * weight)), plus(weighted, z * weight)
        drift, drift_squared = plus(drift, clipped), plus(drift_squared, clipped * clipped)
        rough = plus(rough, (clipped != change) & (value != zero))
        zeroed = plus(zeroed, (value == zero) & normal)
        zeroed_visible = plus(zeroed_visible, (value == zero) & visible)
        max_abs, max_z = max(max_abs, bits(abs(error))), max(max_z, bits(abs(z)))
    _add(sums, (squares, abs_z, abs_weighted, weighted, drift, drift_squared, rough, zeroed, zeroed_visible))
    maxima[0], maxima[1] = max(maxima[0], from_bits(max_abs)), max(maxima[1], from_bits(max_z))
    return from_bits(max_z)


@kernel
def hold_to_local(new, base, rests, scales, count, settings, used, beyond):
    """Fills ``used`` with each element's share of the limit, and ``beyond`` with 1 or 0."""
    zero = like(new[0], 0)
    local, inverse_step = like(zero, settings[_LOCAL]), like(zero, 1 / settings[_STEP])
    for i in range(count):
        z = abs(_steps(new[i] - base[i] - rests[i], scales[i], inverse_step))
        used[i], beyond[i] = z * (like(zero, 1) / local), z > local


@kernel
def hold_to_explicit(old, new, count, settings, used, beyond):
    """Adds a user's limits, which are decided exactly as the definition decides them."""
    zero = like(old[0], 0)
    aligner, shift = like(zero, settings[_ALIGNER]), int(settings[_SHIFT])
    rtol, atol, most = settings[_RTOL], settings[_ATOL], settings[_ULPS]
    for i in range(count if atol < math.inf else 0):
        error, allowed = abs(like(atol, new[i]) - like(atol, old[i])), allowed_by(rtol, atol, old[i])
        used[i] = max(used[i], like(zero, error / allowed) if error > 0 else zero)
        beyond[i] = max(beyond[i], like(zero, error > allowed))
    whole = like(unsigned(shift), min(most, 2.0**64 - 2048))
    for i in range(count if most < math.inf else 0):
        ulps = like(whole, _ulps(old[i], new[i], aligner, shift)) >> like(
            whole, 0 if is_wide(zero) else shift
        )
        used[i] = max(used[i], like(zero, ulps / most) if ulps else zero)
        beyond[i] = max(beyond[i], like(zero, ulps > whole))


@kernel
def allowed_by(rtol, atol, old):
    return atol + abs(rtol * old)  # Through abs, the product is rounded before the sum, as NumPy's is.
