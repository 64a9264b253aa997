"""A fill, such as a mask of -1e9, sets no scale for the values beside it."""

import numpy as np
import pytest
import torch
from sides import array, judged, normal

import numdiff
from numdiff import Rule
from numdiff.judge.tolerance import fills
from numdiff.judge.tolerance.assessment import ArrayPair
from numdiff.judge.tolerance.dtype_limit import dtype_limit
from numdiff.judge.tolerance.fills import summary_without_fills
from numdiff.judge.tolerance.values import assess
from numdiff.measure.magnitudes import histogram
from numdiff.snapshot.summary import summarise

ROW, COLUMN = torch.arange(24)[:, None], torch.arange(64)[None]
MASKS = {
    "one element": (ROW == 5) & (COLUMN == 9),
    "padding": (ROW >= 0) & (COLUMN >= 60),
    "half": (ROW + COLUMN) % 2 == 0,
    "causal": COLUMN > ROW,
    "nearly all": (ROW != 5) | (COLUMN > 3),
}
FILLS = {
    torch.float32: (-1e9, 1e4, -1e36, torch.finfo(torch.float32).min),
    torch.bfloat16: (-1e9, 999),
    torch.float16: (-1e4, 100),
}


def verified(true, result):
    """What ``verify`` makes of a result that has only the true values to be held to."""
    limit = dtype_limit(array(result).dtype, summarise(array(true)), 0.0, None)
    pair = ArrayPair(array(true), array(result), rule=limit.element_rule(Rule()))
    return limit.apply(assess([pair])[0], pair)


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("dtype", FILLS, ids=str)
def test_a_fault_beside_a_fill_fails_and_rounding_passes(dtype, mask):
    x = normal(24, 64)
    harmless, wrong = x * (1 + 0.2 * torch.finfo(dtype).eps * normal(24, 64, seed=1)), x.clone()
    wrong[5] *= 1.15
    for number, fill in enumerate(FILLS[dtype]):
        true, ok, bad = (
            each + fill * mask.double() if number % 2 else each.masked_fill(mask, fill)
            for each in (x, harmless, wrong)
        )
        for reference in (true, None):
            assert not judged(true.to(dtype), ok.to(dtype), reference).problems
            found = judged(true.to(dtype), bad.to(dtype), reference)
            assert (found.verdict, found.region[0]) == ("values", (5, 6))
        assert verified(true, ok.to(dtype)).verdict == "close"
        assert verified(true, bad.to(dtype)).verdict == "values"


@pytest.mark.parametrize("where", [slice(12345, 12346), slice(0, None, 2), slice(3, None)])
def test_fills_are_found_in_a_tensor_that_is_only_sampled(where):
    old = normal(40_000).float()
    old[where] = -1e9
    new = old.clone()
    new[12343 if where.start != 3 else 1] += 0.01
    assert judged(old, new).exceeding == 1


def test_each_of_several_fills_is_held_to_its_own_size():
    old = normal(24, 64).float()
    old[:, 40:50], old[:, 50:] = 1e4, -1e30
    for column, change in ((3, 0.01), (45, 100), (60, 1e28)):
        new = old.clone()
        new[2, column] += change
        found = judged(old, new)
        assert (found.verdict, found.worst.index, found.exceeding) == ("values", (2, column), 1)


@pytest.mark.parametrize(
    ("dtype", "fill", "size"),
    [(torch.float32, -1, 1e-4), (torch.float8_e4m3fnuz, -240, 1), (torch.complex64, 1e9, 1)],
    ids=str,
)
def test_small_fills_and_other_types(dtype, fill, size):
    old = (size * normal(24, 64)).masked_fill(MASKS["half"], fill)
    new = old.clone()
    new[2, 3] += (2 if dtype.itemsize == 1 else 0.02) * size
    assert judged(old.to(dtype), new.to(dtype)).exceeding == 1


def test_the_zeros_of_an_additive_mask_must_stay_small():
    mask = (-1e9 * MASKS["causal"]).float()
    assert judged(mask, mask + 0.5).verdict == "values"
    assert judged(mask, mask + 1e-7).verdict == "close"


def test_the_lowest_value_of_each_dtype_is_the_same_mask():
    x = normal(24, 64)
    true, half, wrong = (
        each.masked_fill(MASKS["causal"], torch.finfo(each.dtype).min)
        for each in (x, x.half(), 1.1 * x.half())
    )
    assert (verified(true, half).verdict, verified(true, wrong).verdict) == ("close", "values")


def test_small_scores_with_a_modest_fill_added_do_not_pass():
    true, wrong = (sign * 1e-5 * normal(24, 64) - 100 * MASKS["causal"] for sign in (1, -1))
    assert judged(true.float(), wrong.float()).gap == verified(true, wrong.float()).gap == "inconclusive"
    assert judged(true.float(), wrong.float(), true).verdict == "values"


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_a_huge_imaginary_part_does_not_hide_the_real_part(dtype):
    old = torch.complex(normal(24, 64), torch.full((24, 64), 1e15).double()).to(dtype)
    assert judged(old, old + torch.finfo(dtype).eps * normal(24, 64, seed=1).to(dtype)).verdict == "close"
    new = old.clone()
    new[2, 3] += 0.01
    found = judged(old, new)
    assert (found.exceeding, found.worst.index, found.worst.new) == (1, (2, 3), new[2, 3].item())


@pytest.mark.parametrize("share", [0.001, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.97])
def test_a_first_pass_rules_out_fills_only_where_there_are_none(share, monkeypatch):
    x, drawn = normal(64, 64), torch.rand(2, 64, 64, generator=torch.Generator().manual_seed(1))
    mask = drawn[0] < share
    for masked in (x - 50 * mask, x - 1e9 * mask * (1 + (drawn[1] < 0.03)), x - 1e4 * (mask & (COLUMN < 32))):
        assert judged(masked.float(), masked.float() * 1.01).fills_from
    monkeypatch.setattr(fills, "histogram_of", None)
    assert judged(x.half(), x.half() * 1.01).verdict == "values"


@pytest.mark.parametrize(("fill", "size"), [(999, 1e-4), (-100, 1e-5), (-1, 1e-4), (0.3, 1e-3)])
@pytest.mark.parametrize("dtype", FILLS, ids=str)
def test_small_values_beside_a_modest_fill_are_judged(dtype, fill, size):
    for mask in (MASKS["one element"], MASKS["half"]):
        true = (size * normal(24, 64)).masked_fill(mask, fill)
        old = true.to(dtype)
        wrong = old.clone()
        wrong[5] = torch.where(mask, old, -old)[5]
        harmless = torch.where(mask, true, true * (1 + 0.2 * torch.finfo(dtype).eps * normal(24, 64, seed=1)))
        assert judged(old, wrong, true).verdict == "values"
        for found in (judged(old, wrong), verified(true, wrong)):
            assert found.problems or found.gap == "inconclusive"
        for reference in (true, None):
            assert judged(old, harmless.to(dtype), reference).verdict in ("close", "identical")
        assert verified(true, old).verdict == "close"


def test_a_reference_or_an_atol_settles_what_may_be_residue():
    old, new, true = (
        (size * normal(64, 64, seed=seed)).fill_diagonal_(64) for seed, size in enumerate((1e-6, 1e-6, 1e-15))
    )
    old, new = old.float(), new.float()
    found = judged(old, new)
    assert found.gap == "inconclusive" and "atol" in found.advice and "reference" in found.advice
    assert judged(old, new, true).verdict == verified(true, new).verdict == "close"
    assert judged(old, new, rule=Rule(atol=1e-4)).verdict == "close"
    assert judged(old, new, old.double()).verdict == "values"


@pytest.mark.parametrize("dtype", FILLS, ids=str)
def test_results_that_look_like_fills_pass_on_rounding_alone(dtype):
    targets = torch.nn.functional.one_hot(torch.arange(16), 256)
    x = normal(16, 256).to(dtype)
    q = torch.linalg.qr(normal(64, 64))[0].to(dtype)
    peaked = x + 16 * targets
    cases = [
        (
            x.double().softmax(-1) - targets,
            x.softmax(-1) - targets,
            x.log_softmax(-1).exp() - targets,
        ),
        (peaked.double().softmax(-1), peaked.float().softmax(-1), peaked.log_softmax(-1).exp()),
        (q.double() @ q.double().T, q @ q.T, q.flip(1) @ q.flip(1).T),
    ]
    for true, old, new in cases:
        for found in (judged(old.to(dtype), new), judged(old.to(dtype), new, true), verified(true, new)):
            assert found.verdict in ("identical", "close", "improved")


def test_figures_for_the_whole_tensor_leave_the_fills_out():
    x = normal(24, 64)
    old, new = (each.masked_fill(MASKS["half"], -1e9).float() for each in (x, 1.1 * x))
    found = judged(old, new, old.double(), rule=Rule(min_sqnr=40))
    assert (found.verdict, found.sqnr_db) == ("values", pytest.approx(20))
    assert found.new_accuracy.rel_rms_error == pytest.approx(0.1)
    assert summary_without_fills(array(old), 1e9).rms == pytest.approx(
        x[~MASKS["half"]].std().item(), rel=0.01
    )


def test_fills_and_other_values_share_the_outliers_that_a_rule_allows():
    old = normal(24, 64).masked_fill(MASKS["half"], -1e9).float()
    new = old.clone()
    new[0, :2] = 7
    assert [judged(old, new, rule=Rule(outliers=count)).verdict for count in (1, 2)] == ["values", "close"]


def test_assert_close_fails_beside_a_mask():
    old, new = (normal(24, 64, seed=seed).masked_fill(MASKS["padding"], -1e9).float() for seed in (1, 2))
    with pytest.raises(AssertionError, match="judged apart"):
        numdiff.assert_close(new, old)


@pytest.mark.parametrize("dtype", [torch.float64, *FILLS, torch.float8_e5m2], ids=str)
def test_a_histogram_counts_each_finite_magnitude(dtype):
    found = histogram(array(torch.tensor([0, -0.0, 3, 3, -0.5, 256, np.inf, np.nan]).to(dtype)))
    assert (found.levels.tolist(), found.counts.tolist(), found.zeros) == ([0.5, 3, 256], [1, 2, 1], 2)


def test_equal_rows_are_no_fills():
    """A gradient from a broadcast gradient repeats a few values, and chance leaves gaps among them."""
    row = torch.tensor([0.002, 0.003, 0.004, 0.005, 0.041, 0.06, 0.09, 0.13] * 2, dtype=torch.float64)
    true = row.repeat(16, 1)
    found = judged(true, (true + 0.003).float(), rule=Rule(min_sqnr=20))
    assert found.verdict == "close" and found.fills_from is None
