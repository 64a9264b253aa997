# mypy: ignore-errors
"""The vectorised loops over one decoded tile. Each sums in the buffers' precision, and adds to the record.

They count as if no value were 0 or subnormal. ``add_small`` corrects that, and most tiles skip it.
"""

from numdiff.measure.numba_scalars import after, bits, from_bits, is_wide, kernel, like, plus, unsigned
from numdiff.measure.records import FIELD, SETTING, TINY_CAREFUL, TINY_QUICK
from numdiff.measure.totals import ROUGH, VISIBLE, Z_CAP

_F, _S = FIELD, SETTING
_ROUGH_FIELD = _F.new_side_rough - _F.new_side_squares


@kernel
def _add(fields, sums):
    for index, value in enumerate(sums):
        fields[index] += value


@kernel
def _exponent(scale):
    pattern = bits(scale)
    return like(pattern, pattern >> (52 if is_wide(scale) else 23))


@kernel
def tiny(model):
    return like(model, TINY_CAREFUL if is_wide(model) else TINY_QUICK)


@kernel
def ulp_distance(old, new, aligner, shift):
    """In float32 the result is still to be shifted: both sides have one type, so no bit is lost."""
    first, second = bits(abs(old * aligner)), bits(abs(new * aligner))
    if is_wide(old):
        first, second = (
            like(first, (first + (1 << shift >> 1)) >> shift),
            like(first, (second + (1 << shift >> 1)) >> shift),
        )
    opposite = like(first, bits(old) ^ bits(new)) < 0
    return unsigned(
        like(first, first + second) if opposite else like(first, abs(like(first, first - second)))
    )


@kernel
def steps(error, scale, inverse_step):
    z, cap = error / scale * inverse_step, like(error, Z_CAP)
    return min(max(z, -cap), cap) if is_wide(error) else z  # Else the record is unsound if that mattered.


@kernel
def _exact_max_rel(old, new, count):
    most = 0
    for i in range(count):
        a, b = like(0.0, old[i]), like(0.0, new[i])
        most = max(most, bits(abs((b - a) / a) if a != 0 else 0.0))
    return from_bits(most)


@kernel
def add_gap(old, new, count, settings, record):
    """New against old. Returns the largest error, rounded to the buffers' precision, and the least value."""
    zero = like(old[0], 0)
    aligner, shift = like(zero, settings[_S.aligner]), int(settings[_S.shift])
    sum_rel = sum_ulps = old_squares = new_squares = error_squares = product = zero
    max_abs = max_rel = bits(zero)
    max_ulp, least, sign = unsigned(max_abs), bits(abs(old[0])), bits(-zero)
    for i in range(count):
        a, b = old[i], new[i]
        error, ulps = b - a, ulp_distance(a, b, aligner, shift)
        relative, size = (abs(error) / abs(a), like(zero, ulps)) if a != zero else (zero, zero)
        sum_rel = plus(sum_rel, relative)
        sum_ulps = plus(sum_ulps, from_bits(like(sign, bits(size) | (bits(error) ^ bits(a)) & sign)))
        old_squares, new_squares = plus(old_squares, a * a), plus(new_squares, b * b)
        error_squares, product = plus(error_squares, error * error), plus(product, a * b)
        max_abs, max_rel, max_ulp = (
            max(max_abs, bits(abs(error))),
            max(max_rel, bits(relative)),
            max(max_ulp, ulps),
        )
        least = min(least, min(bits(abs(a)), bits(abs(b))))
    unshifted = 0 if is_wide(zero) else shift
    sum_ulps /= like(zero, 1 << unshifted)
    _add(record, (sum_rel, sum_ulps, old_squares, new_squares, error_squares, product, like(zero, count)))
    if from_bits(max_rel) > like(zero, record[_F.max_rel]):
        record[_F.max_rel] = max(record[_F.max_rel], _exact_max_rel(old, new, count))
    most = unsigned(bits(record[_F.max_ulp]))
    record[_F.max_ulp] = from_bits(max(most, like(most, max_ulp) >> like(most, unshifted)))
    return from_bits(max_abs), from_bits(least)


@kernel
def add_base(old, new, base, scales, weights, count, settings, record):
    """Turns the tile's scales into each element's, and fills ``weights``. Returns the least value."""
    zero, one = like(old[0], 0), like(old[0], 1)
    floor, squares, weight, changed, negative = like(zero, settings[_S.floor]), zero, zero, zero, zero
    max_base, exponents, least = bits(zero), bits(zero), bits(abs(base[0]))
    for i in range(count):
        x = base[i]
        own = max(abs(x), scales[i])
        share, scale = x / own, max(own, floor)
        squares, weight = plus(squares, x * x), plus(weight, share * share)
        changed = plus(changed, share * (share if new[i] != old[i] else zero))
        negative, exponents = (
            plus(negative, one if x < zero else zero),
            like(exponents, exponents + _exponent(scale)),
        )
        max_base, least = max(max_base, bits(abs(x))), min(least, bits(abs(x)))
        scales[i], weights[i] = scale, share
    unbiased = like(zero, exponents - count * _exponent(one))
    _add(after(record, _F.base_squares), (squares, weight, changed, like(zero, count), negative, unbiased))
    record[_F.max_base] = max(record[_F.max_base], from_bits(max_base))
    return from_bits(least)


@kernel
def add_side(side, base, rests, scales, weights, count, settings, sums, maxima):
    """One side against the base. Returns the largest ``|z|``, and how many exceed the local limit."""
    zero, one, most = like(side[0], 0), like(side[0], 1), like(side[0], ROUGH)
    smallest, inverse_step = like(zero, settings[_S.smallest]), like(zero, 1 / settings[_S.step])
    squares = abs_z = abs_weighted = weighted = drift = drift_squared = rough = beyond = zero
    local, max_abs, max_z = like(zero, settings[_S.local]), bits(zero), bits(zero)
    for i in range(count):
        x, scale, weight = base[i], scales[i], weights[i]
        error = side[i] - x - rests[i]
        z = steps(error, scale, inverse_step)
        change = error / x if abs(x) >= max(like(zero, VISIBLE) * scale, smallest) else zero
        clipped = min(max(change, -most), most)
        squares, abs_z = plus(squares, error * error), plus(abs_z, abs(z))
        abs_weighted, weighted = plus(abs_weighted, abs(z * weight)), plus(weighted, z * weight)
        drift, drift_squared = plus(drift, clipped), plus(drift_squared, clipped * clipped)
        rough, beyond = (
            plus(rough, one if clipped != change else zero),
            plus(beyond, one if abs(z) > local else zero),
        )
        max_abs, max_z = max(max_abs, bits(abs(error))), max(max_z, bits(abs(z)))
    _add(sums, (squares, abs_z, abs_weighted, weighted, drift, drift_squared, rough))
    maxima[0], maxima[1] = max(maxima[0], from_bits(max_abs)), max(maxima[1], from_bits(max_z))
    return from_bits(max_z), beyond


@kernel
def add_small(old, new, base, scales, count, settings, record):
    zero, one = like(old[0], 0), like(old[0], 1)
    smallest, zeros, from_zero, abnormal, tinies, exponents = (
        like(zero, settings[_S.smallest]),
        zero,
        zero,
        zero,
        zero,
        zero,
    )
    for i in range(count):
        size, is_zero = abs(base[i]), one if old[i] == zero else zero
        zeros, from_zero = plus(zeros, is_zero), plus(from_zero, is_zero if new[i] != zero else zero)
        small, exponent = one if size < smallest else zero, _exponent(scales[i])
        abnormal, exponents = plus(abnormal, small), plus(exponents, small * like(zero, exponent))
        tinies = plus(tinies, one if (size != zero) & (size < tiny(zero)) else zero)
    _add(after(record, _F.nonzero), (-zeros, from_zero))
    _add(
        after(record, _F.normal), (-abnormal, zero, abnormal * like(zero, _exponent(one)) - exponents, tinies)
    )


@kernel
def add_zeroed(side, base, scales, count, settings, sums):
    zero, one = like(side[0], 0), like(side[0], 1)
    smallest, zeroed, visible = like(zero, settings[_S.smallest]), zero, zero
    for i in range(count):
        lost = one if (side[i] == zero) & (abs(base[i]) >= smallest) else zero
        zeroed = plus(zeroed, lost)
        visible = plus(visible, lost if abs(base[i]) >= like(zero, VISIBLE) * scales[i] else zero)
    _add(after(sums, _ROUGH_FIELD), (-visible, zeroed, visible))
