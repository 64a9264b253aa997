# mypy: ignore-errors
"""What one register of elements adds to the running totals, and how those go into the record.

There are three groups of totals: new against old (the *gap*), the base alone, and one side against the base.
Each is a pair of tuples, its sums and its extremes.
"""

from numdiff.measure.numba_lanes import highest, how_many, larger, lowest, smaller, total, where
from numdiff.measure.numba_scalars import (
    after,
    bits,
    from_bits,
    in_registers,
    is_wide,
    kernel,
    like,
    unsigned,
)
from numdiff.measure.records import FIELD, SETTING, TINY_CAREFUL, TINY_QUICK
from numdiff.measure.totals import ROUGH, VISIBLE, Z_CAP

_F, _S = FIELD, SETTING


@kernel
def exponent(scale):
    pattern = bits(scale)
    return like(pattern, pattern >> (52 if is_wide(scale) else 23))


@kernel
def tiny(model):
    return like(model, TINY_CAREFUL if is_wide(model) else TINY_QUICK)


@kernel
def ulp_distance(old, new, aligner, shift):
    """In float32 the result is still to be shifted: both sides have one type, so no bit is lost."""
    first, second = bits(abs(old) * aligner), bits(abs(new) * aligner)
    if is_wide(old):
        first, second = (
            like(first, (first + (1 << shift >> 1)) >> shift),
            like(first, (second + (1 << shift >> 1)) >> shift),
        )
    opposite = like(first, bits(old) ^ bits(new)) < 0
    return unsigned(where(opposite, like(first, first + second), abs(like(first, first - second))))


@kernel
def steps(error, scale, inverse_step):
    z = error / scale * inverse_step
    return smaller(larger(z, -Z_CAP), Z_CAP) if is_wide(error) else z  # Else unsound, if it mattered.


@kernel
def no_totals(values):
    """The three groups before the first register, which is ``values``."""
    zero, least = like(values, 0), bits(abs(like(values, 1) / 0))
    none, count = bits(zero), how_many(zero != 0)
    gap = (zero, zero, zero, zero, zero, zero), (none, none, unsigned(none), least)
    base = (zero, zero, zero, count, none), (none, least)
    return gap, base, ((zero, zero, zero, zero, zero, zero, count, count), (none, none))


@in_registers
def with_gap(totals, a, b, aligner, shift):
    (sum_rel, sum_ulps, old_squares, new_squares, error_squares, product), extremes = totals
    max_abs, max_rel, max_ulp, least = extremes
    error, ulps = b - a, ulp_distance(a, b, aligner, shift)
    relative = where(a != 0, abs(error / a), 0)
    signed = from_bits(bits(like(a, ulps)) | (bits(error) ^ bits(a)) & bits(like(a, -0.0)))
    return (
        sum_rel + relative,
        sum_ulps + where(a != 0, signed, 0),
        old_squares + a * a,
        new_squares + b * b,
        error_squares + error * error,
        product + a * b,
    ), (
        larger(max_abs, bits(abs(error))),
        larger(max_rel, bits(relative)),
        larger(max_ulp, ulps),
        smaller(least, smaller(bits(abs(a)), bits(abs(b)))),
    )


@in_registers
def with_base(totals, x, around, differs, floor):
    """Also returns each element's scale and weight."""
    (squares, weight, changed, negative, exponents), (max_base, least) = totals
    own = larger(abs(x), around)
    share, scale = x / own, larger(own, floor)
    sums = (
        squares + x * x,
        weight + share * share,
        changed + share * where(differs, share, 0),
        negative + how_many(x < 0),
        exponents + exponent(scale),
    )
    return (sums, (larger(max_base, bits(abs(x))), smaller(least, bits(abs(x))))), scale, share


@in_registers
def with_side(totals, error, x, scale, weight, limits):
    (squares, abs_z, abs_weighted, weighted, drift, drift_squared, rough, beyond), (max_abs, max_z) = totals
    inverse_step, smallest, local = limits
    z = steps(error, scale, inverse_step)
    change = where(abs(x) >= larger(scale * VISIBLE, smallest), error / x, 0)
    clipped = smaller(larger(change, -ROUGH), ROUGH)
    return (
        squares + error * error,
        abs_z + abs(z),
        abs_weighted + abs(z * weight),
        weighted + z * weight,
        drift + clipped,
        drift_squared + clipped * clipped,
        rough + how_many(clipped != change),
        beyond + how_many(abs(z) > local),
    ), (larger(max_abs, bits(abs(error))), larger(max_z, bits(abs(z))))


@kernel
def _exact_max_rel(old, new, count):
    most = 0
    for i in range(count):
        a, b = like(0.0, old[i]), like(0.0, new[i])
        most = max(most, bits(abs((b - a) / a) if a != 0 else 0.0))
    return from_bits(most)


@kernel
def _add(fields, sums):
    for index, values in enumerate(sums):
        fields[index] += total(values)


@in_registers
def record_gap(totals, old, new, count, settings, record):
    """Returns the largest error, rounded to the buffers' precision, and the least value."""
    sums, (max_abs, max_rel, max_ulp, least) = totals
    unshifted = 0 if is_wide(old[0]) else int(settings[_S.shift])
    _add(record, (sums[0], sums[1] / (1 << unshifted), sums[2], sums[3], sums[4], sums[5]))
    record[_F.nonzero] += count
    most = unsigned(bits(record[_F.max_ulp]))
    record[_F.max_ulp] = from_bits(max(most, like(most, highest(max_ulp)) >> like(most, unshifted)))
    if from_bits(highest(max_rel)) > like(old[0], record[_F.max_rel]):
        record[_F.max_rel] = max(record[_F.max_rel], _exact_max_rel(old, new, count))
    return from_bits(highest(max_abs)), from_bits(lowest(least))


@in_registers
def record_base(totals, scales, count, padding, record):
    """Returns the least value."""
    (squares, weight, changed, negative, exponents), (max_base, least) = totals
    _add(after(record, _F.base_squares), (squares, weight, changed))
    record[_F.normal] += count
    record[_F.negative] += negative
    bias = count * exponent(like(scales[0], 1)) + padding * exponent(scales[count])
    record[_F.sum_exponents] += total(exponents) - bias
    record[_F.max_base] = max(record[_F.max_base], from_bits(highest(max_base)))
    return from_bits(lowest(least))


@in_registers
def record_side(totals, fields, maxima):
    """Returns the largest ``|z|``, and how many exceed the local limit."""
    sums, (max_abs, max_z) = totals
    _add(fields, sums[:6])
    fields[6] += sums[6]
    largest = from_bits(highest(max_z))
    maxima[0], maxima[1] = max(maxima[0], from_bits(highest(max_abs))), max(maxima[1], largest)
    return largest, sums[7]
