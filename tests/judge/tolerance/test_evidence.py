"""What old's noise may excuse, what the reference can show to be mended, and what proves nothing."""

import math
import re

import numpy as np
import pytest
import torch
from sides import judged, normal
from snapshots import pair

import numdiff
from numdiff import Rule


@pytest.mark.parametrize("referenced", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_wild_run_of_old_excuses_nothing(dtype, referenced):
    x = normal(20, 64)
    spiked = x.clone()
    spiked[3, 3] += 5
    nudged = x.clone()
    nudged[9, 9] += 1

    def against(run, new, **options):
        reference = x if referenced else None
        return judged(x.to(dtype), new.to(dtype), reference, noise=[run.to(dtype)], **options)

    for found in (against(2 * x, x / 2), against(2 * x, 2 * x, rule=Rule(rtol=0.01))):
        assert (found.verdict, found.gap) == ("uncovered", "inconclusive")
        assert "varies from run to run" in found.reason
    assert against(spiked, nudged).verdict in ("uncovered", "values")
    found = against(2 * x, 100 * x)
    assert found.verdict == "values" and "far beyond rounding" in found.notes[-1]
    assert against(2 * x, x * (1 + 0.2 * torch.finfo(dtype).eps * normal(20, 64, seed=1))).verdict == "close"
    assert against(2 * x, x / 2, rule=Rule(rtol=0.6)).verdict == "close"  # As the advice says.


@pytest.mark.parametrize("broken", [math.inf, math.nan])
@pytest.mark.parametrize("where", [slice(3, 5), slice(None)])
def test_values_that_became_finite_are_improved_only_if_they_are_right(broken, where):
    x = normal(20, 64)
    old, wrong = x.float(), x.float()
    old[where] = broken
    wrong[3] *= 2
    found = judged(old, x.float(), x)
    assert (found.verdict, found.proves_nothing) == ("improved", False)
    assert judged(old, wrong, x).verdict == judged(old, x.float()).verdict == "nonfinite"
    assert judged(x.float(), old, x).verdict == judged(x.float(), old, old.double()).verdict == "nonfinite"
    assert judged(old, x.float(), x, rule=Rule(exact=True)).verdict == "nonfinite"


def test_integers_that_now_equal_the_reference_are_improved():
    true = torch.arange(10) + 2**60
    assert judged(true.flip(0), true, true).verdict == "improved"
    assert judged(true.flip(0), true + 1, true).verdict == judged(true, true + 1, true).verdict == "values"
    assert judged(true.flip(0), true, true, rule=Rule(exact=True)).verdict == "values"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_a_zero_that_changed_sign_gets_a_note(dtype):
    old, new = (torch.tensor([zero, zero, 0, 1]).to(dtype) for zero in (0.0, -0.0))
    found = judged(old, new)
    assert (found.verdict, found.notes) == ("close", ("2 zeros changed sign",))


def test_a_tensor_with_no_finite_value_proves_nothing():
    old = torch.tensor([math.inf, math.nan, -math.inf])
    other_nan = old.clone()
    other_nan.view(torch.int32)[1] |= 1
    for new in (old, other_nan):
        found = judged(old, new)
        assert (found.proves_nothing, found.notes) == (True, ("proves nothing: it has no finite value",))
    old[2] = 1
    assert not judged(old, old).proves_nothing


def test_too_much_noise_and_one_wrong_element_fail_apart_and_together():
    x = normal(128, 128)
    x[0, 0], x[64, 64] = 25, 1
    noisy = x + 0.9 * 2**-7 * normal(128, 128, seed=1)
    both, alone = noisy.clone(), x.clone()
    both[64, 64], alone[64, 64] = 1.25, 1.3
    assert [judged(x.bfloat16(), new.bfloat16(), x).verdict for new in (noisy, both, alone)] == ["values"] * 3


@pytest.mark.parametrize("trust", [False, True])
def test_a_comparison_of_only_infinities_does_not_pass(tmp_path, trust):
    results = {"output": np.full(300, -np.inf, np.float32)}
    assert numdiff.compare(*pair(tmp_path, results, results), trust_digests=trust).status == 2


def test_empty_digests_are_not_trusted(tmp_path):
    sides = pair(tmp_path, *({"output": np.full(300, value, np.float32)} for value in (1, 2)))
    for side in sides:
        manifest = side / "manifest.json"
        text, count = re.subn("xxh3-128:[0-9a-f]+", "", manifest.read_text())
        assert count
        manifest.write_text(text)
    assert numdiff.compare(*sides, trust_digests=True).status == 1
