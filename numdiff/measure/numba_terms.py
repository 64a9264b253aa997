# mypy: ignore-errors
"""What one register of elements adds to the running totals, and how those go into the record.

The totals come in groups, each a tuple. An element that is 0 on every side adds to none of them.
"""

from numdiff.measure.numba_build import in_registers
from numdiff.measure.numba_lanes import fused, highest, how_many, larger, paired, smaller, total, where
from numdiff.measure.numba_scalars import bits, from_bits, is_wide, like, unsigned
from numdiff.measure.records import FIELD
from numdiff.measure.totals import ROUGH, VISIBLE, Z_CAP

_F = FIELD


@in_registers
def exponent(scale):
    """With its bias."""
    pattern = bits(scale)
    return like(pattern, pattern >> (52 if is_wide(scale) else 23))


@in_registers
def outward(value, model):
    """``value``, negated where ``model`` is negative. What then divides or weights an error needs no sign."""
    return from_bits(like(bits(value), bits(value) ^ bits(model) & bits(like(model, -0.0))))


@in_registers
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


@in_registers
def steps(error, scale, inverse_step):
    z = error / scale * inverse_step
    return smaller(larger(z, -Z_CAP), Z_CAP) if is_wide(error) else z  # Else unsound, if it mattered.


@in_registers
def is_visible(size, scale, smallest):
    return size >= larger(scale * VISIBLE, smallest)


@in_registers
def with_least(least, first, second):
    """The least of the bits of two magnitudes, where they are not both 0."""
    return where(first | second != 0, smaller(least, smaller(first, second)), least)


@in_registers
def with_errors(totals, a, b):
    new_squares, error_squares, product, max_abs = totals
    error = b - a
    return (
        new_squares + b * b,
        error_squares + error * error,
        product + a * b,
        larger(max_abs, bits(abs(error))),
    )


@in_registers
def with_patterns(totals, a, b, aligner, shift):
    """What can be read from the values' bits."""
    sum_ulps, max_ulp, least, max_old, nonzero, negative = totals
    ulps = ulp_distance(a, b, aligner, shift)
    signed = outward(like(a, ulps), outward(b - a, a))
    return (
        where(a != 0, sum_ulps + signed, sum_ulps),
        larger(max_ulp, ulps),
        with_least(least, bits(abs(a)), bits(abs(b))),
        larger(max_old, bits(abs(a))),
        nonzero + how_many(a != 0),
        negative + how_many(a < 0),
    )


@in_registers
def with_short_patterns(totals, a, b):
    """The same from 16-bit values as they are stored, of which a register holds twice as many."""
    sum_ulps, max_ulp, least, max_old, nonzero, negative = totals
    first, second = a & 0x7FFF, b & 0x7FFF
    beside, counted = where(a ^ b < 0, 0 - second, second), where(first != 0, like(a, 1), 0)
    return (
        sum_ulps + paired(beside, counted) - paired(first, counted),
        larger(max_ulp, unsigned(larger(first, beside) - smaller(first, beside))),
        with_least(least, first, second),
        larger(max_old, first),
        nonzero + how_many(first != 0),
        negative + how_many(unsigned(a) > 0x8000),
    )


@in_registers
def with_relative(totals, a, b):
    """Shares its division with a side against old."""
    (sum_rel, max_rel), relative = totals, abs((outward(b, a) - abs(a)) / abs(a))
    return where(a != 0, sum_rel + relative, sum_rel), where(a != 0, larger(max_rel, bits(relative)), max_rel)


@in_registers
def with_scales(totals, x, scale, weight, differs):
    weights, changed, exponents = totals
    return (
        fused(weight, weight, weights),
        where(differs, fused(weight, weight, changed), changed),
        where(x != 0, exponents + exponent(scale), exponents),
    )


@in_registers
def with_reference(totals, a, x):
    """What the loop over old and new takes where old is the base."""
    squares, least, max_base, nonzero, negative = totals
    return (
        squares + x * x,
        with_least(least, bits(abs(a)), bits(abs(x))),
        larger(max_base, bits(abs(x))),
        nonzero + how_many(x != 0),
        negative + how_many(x < 0),
    )


@in_registers
def with_side(totals, error, z, x, weight, visible):
    """``error`` is ``outward``."""
    squares, abs_z, abs_weighted, weighted, drift, drift_squared, rough, max_abs, max_z = totals
    change = error / abs(x)
    clipped = where(visible, smaller(larger(change, -ROUGH), ROUGH), 0)
    return (
        squares + error * error,
        abs_z + abs(z),
        abs_weighted + abs(z) * weight,
        weighted + z * weight,
        drift + clipped,
        drift_squared + clipped * clipped,
        rough + how_many(visible & (abs(change) > ROUGH)),
        larger(max_abs, bits(abs(error))),
        larger(max_z, bits(abs(z))),
    )


@in_registers
def record_base(record, max_base, nonzero, negative):
    record[_F.max_base] = larger(record[_F.max_base], max_base)
    record[_F.normal] += nonzero
    record[_F.negative] += negative
    record[_F.sum_exponents] -= nonzero * (1023 if is_wide(max_base) else 127)


@in_registers
def record_side(totals, unit, sums, maxima, against_old):
    """``unit`` is what each ``z`` is still to be multiplied by."""
    for index in range(1, 6):
        sums[index] += total(totals[:6][index]) * (unit if index < 4 else 1)
    sums[6] += totals[6]
    if not against_old:  # Else the loop over old and new has them, and this one need not.
        sums[0] += total(totals[0])
        maxima[0] = larger(maxima[0], from_bits(highest(totals[7])))
