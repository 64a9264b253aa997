"""The rule for measured noise, on the noise of real code."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from numdiff import Rule
from numdiff.capture.noise.measuring import Wanted, measure_noise
from numdiff.capture.tensors import to_array
from numdiff.judge.tolerance.assessment import ArrayPair
from numdiff.judge.tolerance.values import assess

HALF = torch.bfloat16
X, W = (
    torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(HALF) for shape in ((64, 96), (96, 96))
)


def smooth(x, w):
    return F.silu(F.layer_norm(x @ w, [96]) * 3).softmax(-1) @ w


def kinked(x, w):
    return (x @ w / 8 > 0.1) * x


@cache
def measured(function):
    """The reference, its noise, eager's result and a fused one."""

    def run(around):
        with around():
            return {"": function(X, W)}

    true = function(X.double(), W.double())
    return true, measure_noise(run, {"": Wanted(true, HALF)})[""].noise, function(X, W), true.to(HALF)


def judged(function, old, new, **options):
    true, noise, *_ = measured(function)
    return assess([ArrayPair(to_array(old), to_array(new), to_array(true), noise=noise, **options)])[0]


def _error(kind, true, seed):
    generator = torch.Generator().manual_seed(seed)
    error, row = torch.zeros_like(true), seed % len(true)
    if kind == "element":
        error[row, seed % 96] = true.std()
    elif kind == "row":
        error[row] = true[row]
    elif kind == "column":
        error[:, row] = -true[:, row]
    else:
        error = true if kind == "factor" else true.abs() * torch.randn(true.shape, generator=generator)
    return error


KINDS = st.sampled_from(["element", "row", "column", "factor", "noise"])


@settings(max_examples=25)
@given(st.sampled_from([smooth, kinked]), st.booleans(), KINDS, st.integers(0, 1000))
def test_a_larger_error_never_turns_a_failure_into_a_pass(function, old_is_fused, kind, seed):
    true, _, eager, fused = measured(function)
    old, error = fused if old_is_fused else eager, _error(kind, true, seed)
    found = [judged(function, old, (true + error * 2.0**power).to(HALF)) for power in range(-11, 8, 2)]
    failed = [bool(each.problems) for each in found]
    assert failed == sorted(failed) and failed[-1] and not failed[0]
    assert all(each.limits == found[-1].limits for each in found if each.limits)


@settings(max_examples=25)
@given(st.sampled_from([smooth, kinked]), KINDS, KINDS, st.integers(0, 1000))
def test_a_second_fault_never_hides_the_first(function, first, second, seed):
    true, _, eager, _ = measured(function)
    one = true + 8 * _error(first, true, seed)
    both = torch.where(one == true, true + _error(second, true, seed + 1) / 32, one)
    assert judged(function, eager, one.to(HALF)).problems and judged(function, eager, both.to(HALF)).problems


def test_eager_after_a_fused_kernel_passes_with_a_warning_and_the_reverse_is_an_improvement():
    _, _, eager, fused = measured(smooth)
    found = judged(smooth, fused, eager)
    assert found.verdict == "close" and found.noise_used and "less accurate than old" in found.warnings[0]
    assert judged(smooth, eager, fused).verdict == "improved"


def test_a_fused_kernel_that_now_truncates_fails_or_is_reported():
    true, _, _, fused = measured(smooth)
    truncated = (true.float().view(torch.int32) & -(1 << 16)).view(torch.float32).to(HALF)
    found = judged(smooth, fused, truncated)
    assert "towards zero" in (found.reason or found.warnings[0])


def test_an_old_that_is_far_beyond_the_noise_widens_no_limit():
    _, _, eager, _ = measured(smooth)
    assert judged(smooth, eager * 2, eager).verdict == "improved"
    found = judged(smooth, eager * 2, eager * 2.5)
    assert found.verdict == "values" and not found.noise_used and "assumed noise" in found.notes[0]


@pytest.mark.parametrize(("allowed", "verdict"), [(1, "values"), (2, "close")])
def test_a_rule_may_allow_outliers(allowed, verdict):
    _, _, eager, _ = measured(smooth)
    new = eager.clone()
    new[3, 4] = new[50, 7] = 100
    assert judged(smooth, eager, new, rule=Rule(outliers=allowed)).verdict == verdict


def test_a_new_nan_fails_and_one_that_is_gone_is_an_improvement():
    _, _, eager, fused = measured(smooth)
    broken = eager.clone()
    broken[3, 4] = torch.nan
    assert judged(smooth, fused, broken).verdict == "nonfinite"
    assert judged(smooth, broken, fused).verdict == "improved"
