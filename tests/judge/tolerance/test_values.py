"""What ``assess`` does around the rules, and a user's own limits."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from sides import array, judged, normal

from numdiff.arrays import Array, MemorySource
from numdiff.dtypes import DTYPES
from numdiff.errors import DamagedError
from numdiff.judge.tolerance.assessment import ArrayPair
from numdiff.judge.tolerance.values import assess
from numdiff.rule import Rule

NAN, INF = math.nan, math.inf


@dataclass
class Damaged:
    readable: int = 0

    def read(self, start, stop):
        self.readable -= 1
        if self.readable < 0:
            raise DamagedError("x.safetensors is truncated")
        return np.zeros(stop - start, np.uint8)


def float4(*codes):
    data = np.array(codes[::2], np.uint8) | np.array(codes[1::2], np.uint8) << 4
    return Array(DTYPES["float4_e2m1fn_x2"], (len(codes),), MemorySource(data))


def test_equal_bytes_are_identical_and_the_reference_is_not_read():
    x = array(normal(300, 100))
    assert assess([ArrayPair(x, x, Array(x.dtype, x.shape, Damaged()))])[0].verdict == "identical"


def test_always_measure_gives_the_accuracy_of_identical_tensors():
    x = normal(50)
    found = judged(x.half(), x.half(), x, always_measure=True)
    assert found.verdict == "identical"
    assert found.new_accuracy.rel_rms_error == pytest.approx(((x.half() - x).norm() / x.norm()).item())


def test_a_difference_in_the_last_byte_of_a_long_tensor_is_found():
    old = torch.zeros(400_001, dtype=torch.uint8)
    new = old.clone()
    new[-1] = 1
    assert judged(old, new).region == ((400_000, 400_001),)


def test_empty_tensors_are_identical():
    empty = Array(DTYPES["float32"], (0, 3), Damaged())
    assert assess([ArrayPair(empty, empty)])[0].verdict == "identical"


def test_all_nan_on_both_sides_proves_nothing():
    nans = torch.full((70_000,), NAN)
    assert judged(nans, nans).verdict == judged(nans, -nans).verdict == "uncovered"
    nans[-1] = 1
    assert judged(nans, nans).verdict == "identical"


@pytest.mark.parametrize("rule", [None, Rule(atol=1e30), Rule(outliers=5), Rule(min_sqnr=1)])
@pytest.mark.parametrize(("old", "new"), [(1, NAN), (NAN, 1), (INF, -INF), (INF, NAN), (3e38, INF)])
def test_a_mismatched_nan_or_infinity_fails_under_any_rule(old, new, rule):
    found = judged(torch.tensor([1, old, NAN, INF]), torch.tensor([1, new, NAN, INF]), rule=rule)
    assert (found.verdict, found.problems, found.nonfinite) == ("nonfinite", ("nonfinite",), 1)
    assert (found.worst.index, found.region) == ((1,), ((1, 2),))


def test_wrong_values_are_reported_beside_a_nan():
    found = judged(torch.tensor([1.0, 2, 3]), torch.tensor([NAN, 2, 4]))
    assert (found.problems, found.exceeding) == (("nonfinite", "values"), 2)


@pytest.mark.parametrize("readable", [0, 1])
def test_a_damaged_tensor_does_not_hide_the_others_of_its_batch(readable):
    ones, twos = array(torch.ones(4)), array(torch.full((4,), 2.0))
    broken = Array(ones.dtype, (4,), Damaged(readable))
    found = assess([ArrayPair(ones, twos), ArrayPair(ones, broken), ArrayPair(ones, ones)])
    assert [each.verdict for each in found] == ["values", "corrupt", "identical"]
    assert "truncated" in found[1].reason


def test_progress_adds_up_to_the_bytes_of_both_sides():
    x, heard = normal(1500, 1500), []
    pairs = [ArrayPair(array(x), array(x)), ArrayPair(array(x.float()), array(x.half()), array(2 * x))]
    assess(pairs, progress=heard.append)
    assert sum(heard) == 1500**2 * (16 + 6)
    assert len(heard) > 4


@pytest.mark.parametrize(("rtol", "atol"), [(1e-3, None), (None, 1e-3), (1e-3, 5e-4), (0, 0), (1, 1)])
def test_rtol_and_atol_mean_what_they_do_in_torch(rtol, atol):
    old = normal(500)
    new = old + 1e-3 * normal(500, seed=1)
    wrong = int((~torch.isclose(new, old, rtol=rtol or 0, atol=atol or 0)).sum())
    found = judged(old, new, rule=Rule(rtol=rtol, atol=atol))
    assert (found.exceeding, found.verdict) == (wrong, "values" if wrong else "close")
    assert found.limits == {"rtol": rtol or 0, "atol": atol or 0}


def test_rtol_is_relative_to_old():
    one, two = torch.tensor(1.0), torch.tensor(2.0)
    assert judged(two, one, rule=Rule(rtol=0.5)).verdict == "close"
    found = judged(one, two, rule=Rule(rtol=0.5))
    assert (found.verdict, found.worst.allowed, found.limit_used) == ("values", 0.5, 2)


def test_exact_is_bitwise():
    old, new = torch.tensor([0.0, 1, NAN]), torch.tensor([-0.0, 1, -NAN])
    assert judged(old, new).verdict == "close"
    found = judged(old, new, rule=Rule(exact=True))
    assert (found.verdict, found.exceeding) == ("values", 2)
    assert judged(old, old.double(), rule=Rule(exact=True)).verdict == "close"


@pytest.mark.parametrize(
    ("passing", "failing", "words"),
    [
        ({"ulps": 16}, {"ulps": 15}, "1 element beyond ulps 15"),
        ({"min_sqnr": 24}, {"min_sqnr": 24.1}, "SQNR 24.1 dB"),
        ({"mean_rel_error": 1 / 32}, {"mean_rel_error": 0.03}, "mean relative error 0.0312"),
        ({"atol": 0, "outliers": 1}, {"atol": 0, "outliers": 1, "min_sqnr": 30}, "SQNR"),
        ({"ulps": 16, "atol": 1}, {"ulps": 16, "atol": 0.1}, "atol 0.1"),
    ],
)
def test_each_limit_holds(passing, failing, words):
    old, new = torch.ones(4).bfloat16(), torch.tensor([1, 1, 1.125, 1]).bfloat16()
    passed, failed = (judged(old, new, rule=Rule(**limits)) for limits in (passing, failing))
    assert (passed.verdict, failed.verdict) == ("close", "values")
    assert passed.limit_used <= 1 < failed.limit_used
    assert words in failed.reason


@pytest.mark.parametrize("rule", [Rule(mean_rel_error=1), Rule(min_sqnr=0), Rule(rtol=1), None])
def test_values_in_place_of_all_zeros_fail(rule):
    assert judged(torch.zeros(9), torch.full((9,), 1e-20), rule=rule).verdict == "values"


@pytest.mark.parametrize("limits", [{}, {"rtol": 1e-3}, {"exact": True}])
def test_outliers_are_a_bounded_number(limits):
    old = normal(30, 40).float()
    new = old.clone()
    new[3, 4:6] = 100
    found = judged(old, new, rule=Rule(outliers=2, **limits))
    assert (found.verdict, found.notes) == ("close", ("2 of the 2 outliers that the rule allows",))
    assert judged(old, new, rule=Rule(outliers=1, **limits)).verdict == "values"


def test_outliers_do_not_excuse_a_bias_in_the_rest():
    old = normal(30, 40).float()
    new = old * 1.00002
    new[3, 4] = 100
    assert "bias" in judged(old, new, rule=Rule(outliers=2)).reason


def test_unordered_sorts_each_row():
    old, rule = torch.tensor([[3, 1, 2], [4, 5, 6]]), Rule(unordered=True)
    assert judged(old, old.flip(1)).verdict == "values"
    assert judged(old, old.flip(1), rule=rule).verdict == "close"
    assert judged(old, old.flip(0), rule=rule).verdict == "values"
    assert assess([ArrayPair(float4(1, 2, 3, 12), float4(3, 12, 2, 1), rule=rule)])[0].max_abs_error == 0


def test_another_of_olds_runs_may_meet_a_users_limits():
    old, other, new = torch.tensor([1, 2]), torch.tensor([2, 1]), torch.tensor([2, 2])
    assert judged(old, other, noise=[other]).verdict == "close"
    assert judged(old, new, noise=[other]).verdict == "values"


def test_float4_may_move_to_a_neighbour_and_no_further():
    codes = [2, 3, 4, 5, 6, 7, 12, 13] * 8
    old = float4(*codes)
    near, far = (float4(*codes[:5], code, *codes[6:]) for code in (6, 2))
    assert [each.verdict for each in assess([ArrayPair(old, near), ArrayPair(old, far)])] == [
        "close",
        "values",
    ]


def test_a_bare_exponent_may_move_to_a_neighbour_and_no_further():
    old, near, far = (torch.tensor([4.0, value]).to(torch.float8_e8m0fnu) for value in (64, 32, 1))
    assert (judged(old, near).verdict, judged(old, far).verdict) == ("close", "values")
