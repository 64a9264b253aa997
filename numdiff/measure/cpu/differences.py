"""The CPU kernel's first step: reading a run of stored values, and taking the statistics of new against old."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import carray

from numdiff.measure.cpu.records import BFLOAT16, OLD
from numdiff.measure.cpu.scalars import (
    add,
    add_product,
    bits,
    count,
    from_bits,
    jitable,
    larger,
    size_bits,
    ulp_distance,
    value,
)

# A distance between float32 bit patterns of opposite sign can wrap around. For values below 2**50 it then exceeds this.
_WRAPPED = 150 << 23
# From here up, the rest of a float64 value is a normal float32 value, or too small to matter.
_LEAST_SPLIT = 2.0**-100


class Sums(NamedTuple):
    """What the first loop finds in a run."""

    old_squares: Any
    new_squares: Any
    error_squares: Any
    max_abs: Any
    sum_rel: Any
    max_rel: Any
    zeros: Any  # In old.
    exponents: Any  # The sum of the exponent fields of max(|old|, smallest).
    # Of the differences between the magnitudes' bits, which only the quick kernel takes.
    sum_ulps: Any
    most_outward: Any
    most_inward: Any


@jitable
def least_square(values: Any) -> float:
    """Return the least sum of squares beside which underflow is lost in rounding. Its inverse is the most allowed."""
    return 2.0**-100 if values.itemsize == 4 else 2.0**-940


@jitable
def read_sides(old_at: Any, new_at: Any, stored: Any, old: Any, new: Any, smallest: float) -> Sums:
    """Fill ``old`` and ``new`` from two pointers. Comparing the values in the same loop hides the wait for memory."""
    stored_old, stored_new = carray(old_at, old.size, stored), carray(new_at, old.size, stored)
    real = old.dtype.type
    zero, least, fraction = real(0), real(smallest), 23 if old.itemsize == 4 else 52
    old_squares = new_squares = error_squares = sum_rel = sum_ulps = zero
    max_rel = max_abs = bits(zero)
    zeros = exponents = outward = inward = np.int32(0)
    for i in range(old.size):
        a, b = real(value(stored_old[i])), real(value(stored_new[i]))
        old[i], new[i] = a, b
        error = abs(b - a)
        old_squares, new_squares = add_product(old_squares, a, a), add_product(new_squares, b, b)
        error_squares, max_abs = add_product(error_squares, error, error), max(max_abs, bits(error))
        relative = zero if a == 0 else error / abs(a)
        sum_rel, max_rel, zeros = add(sum_rel, relative), max(max_rel, bits(relative)), count(zeros, a == 0)
        exponents = np.int32(exponents + (bits(larger(abs(a), least)) >> fraction))
        if old.itemsize == 4:
            before, after = size_bits(stored_old[i]), size_bits(stored_new[i])
            ulps = np.int32((np.int32(-after) if np.int32(bits(a) ^ bits(b)) < 0 else after) - before)
            outward, inward = max(outward, ulps), min(inward, ulps)
            sum_ulps = add(sum_ulps, zero if a == 0 else real(ulps))
    return Sums(
        old_squares,
        new_squares,
        error_squares,
        from_bits(max_abs),
        sum_rel,
        from_bits(max_rel),
        zeros,
        exponents,
        sum_ulps,
        outward,
        inward,
    )


@jitable
def read_reference(stored: Any, base: Any, rest: Any) -> tuple[float, float, bool]:
    """Fill ``base`` with the reference, and ``rest`` with what its type cannot hold of that.

    Return the sum of squares, the largest magnitude, and whether the two parts keep every value's precision.
    """
    real = base.dtype.type
    squares, largest, small, lost = real(0), bits(real(0)), np.int32(0), np.int32(0)
    for i in range(base.size):
        base[i] = x = real(stored[i])
        if stored.itemsize > base.itemsize:
            rest[i] = stored[i] - x
    for i in range(base.size):
        x = abs(base[i])
        squares, largest, small = (
            add_product(squares, x, x),
            max(largest, bits(x)),
            count(small, x < real(_LEAST_SPLIT)),
        )
    if stored.itemsize > base.itemsize and (small or not math.isfinite(squares)):
        for i in range(base.size):
            size = abs(stored[i])
            lost = count(
                lost, (size > 0) & (size < _LEAST_SPLIT) | (size > 1 / _LEAST_SPLIT) & (size < math.inf)
            )
    return np.float64(squares), np.float64(from_bits(largest)), lost == 0


@jitable
def zero_unusable(base: Any, rest: Any, old: Any, new: Any, totals: Any) -> tuple[float, float]:
    """Set the reference to 0 wherever any of the three is not finite. Return its sum of squares and its maximum."""
    zero = base.dtype.type(0)
    squares, largest, bad = zero, bits(zero), np.int32(0)
    for i in range(base.size):
        x, left = base[i], rest[i]
        measured = math.isfinite(old[i]) & math.isfinite(new[i])
        usable = measured & math.isfinite(x)
        x, left, bad = x if usable else zero, left if usable else zero, count(bad, measured != usable)
        base[i], rest[i] = x, left
        squares, largest = add_product(squares, x, x), max(largest, bits(abs(x)))
    totals.bad_reference += bad
    return np.float64(squares), np.float64(from_bits(largest))


@jitable
def copy_finite(old: Any, new: Any, old_copy: Any, new_copy: Any, mismatched: Any, totals: Any) -> None:
    """Copy the sides with 0 for each element that cannot be measured, count those, and mark the mismatched ones."""
    zero = old.dtype.type(0)
    skipped = both_nan = nonfinite = np.int32(0)
    for i in range(old.size):
        a, b = old[i], new[i]
        skip = not (math.isfinite(a) & math.isfinite(b))
        old_copy[i], new_copy[i], skipped = zero if skip else a, zero if skip else b, count(skipped, skip)
    for i in range(old.size):
        a, b = old[i], new[i]
        nans = math.isnan(a) & math.isnan(b)
        differs = (a != b) & (not nans) & (not (math.isfinite(a) & math.isfinite(b)))
        mismatched[i], both_nan, nonfinite = differs, count(both_nan, nans), count(nonfinite, differs)
    totals.measured -= skipped
    totals.both_nan += both_nan
    totals.nonfinite += nonfinite


@jitable
def add_sums(sums: Sums, old: Any, new: Any, job: Any, totals: Any) -> bool:
    """Add a run's statistics to the totals, apart from ULPs and the largest error. Return False if they are unsound."""
    old_zeros, new_zeros, from_zero = sums.zeros, np.int32(0), np.int32(0)
    least = least_square(old)
    if old_zeros or sums.new_squares < least:
        for i in range(old.size):
            new_zeros, from_zero = (
                count(new_zeros, new[i] == 0),
                count(from_zero, (old[i] == 0) & (new[i] != 0)),
            )
    if (sums.old_squares < least and old_zeros < old.size) or (
        sums.new_squares < least and new_zeros < old.size
    ):
        return False
    totals.rms_old += sums.old_squares
    totals.rms_new += sums.new_squares
    totals.rms_error += sums.error_squares
    if sums.error_squares < min(sums.old_squares, sums.new_squares):  # The law of cosines then loses nothing.
        totals.cosine += (np.float64(sums.old_squares) + sums.new_squares - sums.error_squares) / 2
    else:
        product = old.dtype.type(0)
        for i in range(old.size):
            product = add_product(product, old[i], new[i])
        totals.cosine += product
    totals.sum_rel += sums.sum_rel
    totals.max_rel = max(totals.max_rel, np.float64(sums.max_rel))
    totals.nonzero += old.size - old_zeros
    totals.from_zero += from_zero
    fraction, bias = (23, 127) if old.itemsize == 4 else (52, 1023)
    of_zeros = old_zeros * (bits(old.dtype.type(job.smallest)) >> fraction)
    totals.old_exponents += sums.exponents - of_zeros - (old.size - old_zeros) * bias
    return sums.old_squares + sums.new_squares < 1 / least and math.isfinite(totals.sum_rel)


@jitable
def add_ulps(sums: Sums, old: Any, new: Any, job: Any, own_type: bool, totals: Any) -> None:
    """Add a run's distances in ULPs. ``own_type`` says that the sums were taken from the bits of the job's dtype."""
    if own_type and old.itemsize == 4 and sums.most_outward < _WRAPPED:
        shift = 16 if job.storage[OLD] == BFLOAT16 else 0
        totals.sum_ulps += np.float64(sums.sum_ulps) / (1 << shift)
        totals.max_ulp = max(
            totals.max_ulp, np.uint64(max(np.int64(sums.most_outward), -np.int64(sums.most_inward)) >> shift)
        )
        return
    mantissa, min_exponent = job.mantissa, job.min_exponent
    total, largest = 0.0, np.uint64(0)
    for i in range(old.size):
        ulps, rose = ulp_distance(old[i], new[i], mantissa, min_exponent)
        signed = np.float64(ulps) if rose == (old[i] > 0) else -np.float64(ulps)
        total, largest = add(total, 0.0 if old[i] == 0 else signed), max(largest, ulps)
    totals.sum_ulps += total
    totals.max_ulp = max(totals.max_ulp, largest)


@jitable
def note_largest_error(old: Any, new: Any, start: Any, totals: Any) -> None:
    """Look for a new largest error in float64, since errors that tie in float32 may differ."""
    best, as_large = totals.max_abs, np.int64(0)
    least = best if start < totals.max_abs_at else from_bits(bits(best) + 1)  # The first wins a tie.
    for i in range(old.size):
        as_large += _exact_error(old[i], new[i]) >= least
    if as_large:
        largest = at = np.int64(0)
        for i in range(old.size):
            largest = max(largest, bits(_exact_error(old[i], new[i])))
        while bits(_exact_error(old[at], new[at])) < largest:
            at += 1
        totals.max_abs, totals.max_abs_at = from_bits(largest), start + at


@jitable
def _exact_error(old: Any, new: Any) -> Any:
    return abs(np.float64(new) - np.float64(old))
