"""Every reported figure, against exact arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from sides import judged

from numdiff.rule import Rule

FLOATS = [
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
]
SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def root(fraction):
    shift = (fraction.numerator.bit_length() - fraction.denominator.bit_length()) // 2
    return math.ldexp(math.sqrt(fraction / Fraction(4) ** shift), shift)


def decibels(fraction):
    return 10 * (math.log10(fraction.numerator) - math.log10(fraction.denominator))


def from_places(places, dtype):
    """The values that are so many representable values from zero."""
    sign = 1 << (8 * dtype.itemsize - 1)
    return torch.tensor([-sign - p if p < 0 else p for p in places], dtype=SIGNED[dtype.itemsize]).view(dtype)


def random_places(dtype, where, seed):
    rng = np.random.default_rng(seed)
    top = int(
        torch.tensor(torch.finfo(dtype).max, dtype=torch.float64).to(dtype).view(SIGNED[dtype.itemsize])
    )
    span = min(top // 4, 1 << (8 * dtype.itemsize - 9 if dtype.itemsize > 1 else 5))
    low, high = {"tiny": (0, span), "middle": (top // 2, top // 2 + span), "huge": (top - span, top)}[where]
    old = rng.integers(low + 1, high, 40).tolist()
    moves = rng.integers(-(span // 8), span // 8 + 1, 40).tolist()
    new = [min(max(place + move, 1), top) for place, move in zip(old, moves, strict=True)]
    signs = rng.choice([-1, 1], 40).tolist()
    return ([sign * place for sign, place in zip(signs, side, strict=True)] for side in (old, new))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("where", ["tiny", "middle", "huge"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_figures_match_exact_arithmetic(dtype, where, seed):
    old_places, new_places = random_places(dtype, where, seed)
    old, new = from_places(old_places, dtype), from_places(new_places, dtype)
    found = judged(old, new)
    xs, ys = ([Fraction(value) for value in side.double().tolist()] for side in (old, new))
    errors = [abs(y - x) for x, y in zip(xs, ys, strict=True)]
    relative = [error / abs(x) for x, error in zip(xs, errors, strict=True)]
    moves = [abs(q) - abs(p) for p, q in zip(old_places, new_places, strict=True)]
    power, new_power, noise = (sum(value**2 for value in values) for values in (xs, ys, errors))
    dot = sum(x * y for x, y in zip(xs, ys, strict=True))
    assert found.max_abs_error == float(max(errors))
    assert found.max_abs.index == (errors.index(max(errors)),)
    assert found.max_ulp_error == max(map(abs, moves))
    expected = {
        "max_rel_error": float(max(relative)),
        "mean_rel_error": float(sum(relative) / 40),
        "rms_error": root(noise / 40),
        "sqnr_db": decibels(power / noise),
        "cosine_similarity": root(dot**2 / power / new_power),
        "bias_ulps": sum(moves) / 40,
    }
    assert {name: getattr(found, name) for name in expected} == pytest.approx(expected, rel=1e-11, abs=0)


@pytest.mark.parametrize("where", ["tiny", "middle", "huge"])
@pytest.mark.parametrize("dtype", FLOATS[:5], ids=str)
def test_the_smallest_passing_tolerances_pass_and_smaller_ones_fail(dtype, where):
    old, new = (from_places(places, dtype) for places in random_places(dtype, where, 7))
    found = judged(old, new)
    for name, least in (("rtol", found.rtol_to_pass), ("atol", found.atol_to_pass)):
        assert judged(old, new, rule=Rule(**{name: least})).verdict == "close"
        assert judged(old, new, rule=Rule(**{name: least * 0.9999})).verdict == "values"


def test_relative_error_leaves_out_zeros_and_then_no_rtol_passes():
    found = judged(torch.tensor([0.0, 2.0]), torch.tensor([5.0, 3.0]))
    assert (found.max_rel_error, found.mean_rel_error, found.max_abs_error) == (0.5, 0.5, 5.0)
    assert (found.rtol_to_pass, found.atol_to_pass) == (None, 5.0)


def test_errors_are_over_the_elements_finite_in_both():
    found = judged(torch.tensor([math.nan, 1, math.inf, 4]), torch.tensor([9, 1.5, math.inf, 4]))
    assert (found.max_abs_error, found.max_abs.index, found.nonfinite) == (0.5, (1,), 1)
    assert found.rms_error == pytest.approx(math.sqrt(0.25 / 2))
    assert found.atol_to_pass is None


def test_ulps_are_counted_through_zero_and_across_the_whole_of_float64():
    assert judged(torch.tensor([-1e-45]), torch.tensor([1e-45])).max_ulp_error == 2
    largest = torch.tensor([torch.finfo(torch.float64).max], dtype=torch.float64)
    found = judged(-largest, largest)
    assert (found.verdict, found.max_ulp_error, found.max_rel_error) == ("values", 2 * 0x7FEFFFFFFFFFFFFF, 2)


def test_ulps_of_differing_dtypes_are_the_coarser_ones():
    assert judged(torch.tensor([1.0]), torch.tensor([1 + 3 / 128]).bfloat16()).max_ulp_error == 3


def test_complex_errors_are_moduli():
    found = judged(torch.tensor([3 + 4j, 1j]), torch.tensor([6 + 8j, 1j]))
    assert (found.max_abs_error, found.max_rel_error, found.max_abs.new) == (5, 1, 6 + 8j)
    assert found.max_ulp_error == 1 << 23


@pytest.mark.parametrize(
    ("old", "new", "dtypes"),
    [
        (2**62, 2**62 + 1, (torch.int64, torch.int64)),
        (-(2**63), 2**63 - 1, (torch.int64, torch.int64)),
        (2**64 - 1, 2**64 - 2, (torch.uint64, torch.uint64)),
        (2**64 - 1, -(2**63), (torch.uint64, torch.int64)),
        (-128, 255, (torch.int8, torch.uint8)),
        (True, False, (torch.bool, torch.bool)),
    ],
)
def test_integers_are_exact(old, new, dtypes):
    sides = torch.tensor([1, old], dtype=dtypes[0]), torch.tensor([1, new], dtype=dtypes[1])
    found = judged(*sides)
    assert (found.verdict, found.exceeding, found.max_abs_error) == ("values", 1, abs(new - old))
    assert (found.worst.old, found.worst.new) == (old, new)
    assert judged(*sides, rule=Rule(atol=found.atol_to_pass)).verdict == "close"
    assert judged(*sides, rule=Rule(atol=math.nextafter(found.atol_to_pass, 0))).verdict == "values"


def test_accuracy_is_each_sides_error_against_the_reference():
    reference = torch.tensor([3.0, 4.0], dtype=torch.float64)
    found = judged(torch.tensor([3.0, 4.5]), torch.tensor([2.0, 4.0]), reference)
    assert (found.old_accuracy.rel_rms_error, found.old_accuracy.max_abs_error) == pytest.approx((0.1, 0.5))
    assert (found.new_accuracy.rel_rms_error, found.new_accuracy.max_abs_error) == pytest.approx((0.2, 1))
