"""The rule for assumed noise: each fault beside a harmless twin, with a reference and without."""

import random

import pytest
import torch
import torch.nn.functional as F
from sides import judged, normal
from torch.nn.attention import SDPBackend, sdpa_kernel

from numdiff import Rule

HALVES = [torch.float16, torch.bfloat16]
USUAL = [torch.float32, *HALVES]
both_ways = pytest.mark.parametrize("referenced", [True, False])


def verdict(exact, new, referenced, dtype):
    return judged(exact.to(dtype), new.to(dtype), exact if referenced else None).verdict


def noisy(exact, dtype, roundings, seed=1):
    """``exact`` with a relative error of so many times correct rounding's."""
    return exact * (1 + roundings * 0.21 * torch.finfo(dtype).eps * normal(*exact.shape, seed=seed))


def truncated(exact, dtype):
    nearest = exact.to(dtype)
    bits = torch.int16 if dtype.itemsize == 2 else torch.int8
    return (nearest.view(bits) - (nearest.double().abs() > exact.abs()).to(bits)).view(dtype)


def with_gradients(function, inputs, dtype):
    inputs = [x.bfloat16().to(dtype).requires_grad_() for x in inputs]
    out = function(*inputs)
    return [out, *torch.autograd.grad(out, inputs, normal(*out.shape, seed=9).bfloat16().to(dtype))]


@both_ways
@pytest.mark.parametrize("dtype", [torch.float64, *USUAL], ids=str)
def test_another_order_of_summation_passes_and_a_dropped_term_fails(dtype, referenced):
    wide = torch.promote_types(dtype, torch.float32)
    x, w = normal(40, 520).to(dtype), normal(520, 50, seed=1).to(dtype)
    reference = x.double() @ w.double() if referenced else None
    x, w = x.to(wide), w.to(wide)
    old, split = (x @ w).to(dtype), sum(map(torch.mm, x.split(8, 1), w.split(8))).to(dtype)
    assert judged(old, split, reference).verdict in ("close", "identical")
    assert judged(old, (x[:, 1:] @ w[1:]).to(dtype), reference).verdict == "values"


@both_ways
@pytest.mark.parametrize("magnitude", [1e-300, 1e-30, 1, 1e30, 1e300])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_a_verdict_does_not_depend_on_the_magnitude(dtype, magnitude, referenced):
    x = normal(20, 60).view(dtype)
    for change, expected in ((3e-16, "close"), (6e-8, "values"), (1, "values")):
        new = x * (1 + change * normal(*x.shape, seed=1))
        assert verdict(x * magnitude, new * magnitude, referenced, dtype) == expected


@both_ways
@pytest.mark.parametrize("dtype", [*HALVES, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_truncation_fails_as_a_bias(dtype, referenced):
    x = normal(30, 100)
    found = judged(x.to(dtype), truncated(x, dtype), x if referenced else None)
    assert found.verdict == "values"
    assert "towards zero" in found.reason
    assert found.bias_ulps == pytest.approx(-0.5, abs=0.05)
    assert verdict(x, noisy(x, dtype, 0.2), referenced, dtype) == "close"


@both_ways
@pytest.mark.parametrize("dtype", [*USUAL, torch.float8_e4m3fn, torch.complex64], ids=str)
def test_one_wrong_element_fails_and_is_located(dtype, referenced):
    x = normal(200, 514).view(torch.complex128) if dtype.is_complex else normal(200, 257)
    new = noisy(x, dtype, 0.2)
    assert verdict(x, new, referenced, dtype) == "close"
    new[199, 256] += 1
    found = judged(x.to(dtype), new.to(dtype), x if referenced else None)
    assert (found.verdict, found.exceeding, found.region) == ("values", 1, ((199, 200), (256, 257)))
    assert abs(found.worst.new - found.worst.old) > found.worst.allowed


@both_ways
@pytest.mark.parametrize("outliers", [slice(3, 4), slice(None, None, 2)])
@pytest.mark.parametrize("dtype", USUAL, ids=str)
def test_outlier_rows_do_not_hide_a_fault_in_the_others(dtype, outliers, referenced):
    x = normal(32, 64)
    x[outliers] *= 1000
    new = noisy(x, dtype, 1)
    assert verdict(x, new, referenced, dtype) == "close"
    new[5] *= 1.1
    assert verdict(x, new, referenced, dtype) == "values"


@both_ways
def test_an_outlier_column_may_have_errors_of_its_own_size(referenced):
    columns = torch.ones(1024)
    columns[700] = 200
    x = normal(64, 1024) * columns
    new = x + 0.15 * 2**-7 * normal(64, 1024, seed=1) * columns
    assert verdict(x, new, referenced, torch.bfloat16) == "close"


@both_ways
def test_a_mask_value_does_not_hide_a_fault_in_its_row(referenced):
    x = normal(16, 64)
    x[:, 40:] = torch.finfo(torch.float32).min
    new = x.clone()
    new[3, 3] += 0.01
    assert verdict(x, new, referenced, torch.float32) == "values"


@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_small_probabilities_that_became_zero_fail(dtype, referenced):
    p = (4 * normal(8, 1000)).softmax(-1)
    assert verdict(p, noisy(p, dtype, 1), referenced, dtype) == "close"
    assert verdict(p, p * (p > p.flatten().quantile(0.005)), referenced, dtype) == "values"


@both_ways
def test_zeros_that_noise_left_pass(referenced):
    x, y = normal(100, 200), normal(100, 200, seed=1)
    assert verdict((x - y).abs(), (x.bfloat16() - y.bfloat16()).abs(), referenced, torch.bfloat16) == "close"


@both_ways
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float32, 1e-9), (torch.bfloat16, 1e-30), (torch.float16, 1e-6)]
)
@pytest.mark.parametrize("shape", [(), (3,), (20, 50)])
def test_tiny_values_that_became_zero_fail(shape, dtype, size, referenced):
    x = size * normal(*shape)
    assert verdict(x, 0 * x, referenced, dtype) == "values"


@both_ways
@pytest.mark.parametrize("dtype", USUAL, ids=str)
def test_an_approximation_that_is_wrong_only_in_small_values_fails(dtype, referenced):
    x = 2 * normal(4000)
    assert verdict(F.gelu(x), F.gelu(x, approximate="tanh"), referenced, dtype) == "values"
    assert verdict(F.gelu(x), F.gelu(x.float()), referenced, dtype) == "close"


@both_ways
@pytest.mark.parametrize("dtype", USUAL, ids=str)
def test_a_scalar_may_move_to_its_neighbours_but_not_by_a_twentieth(dtype, referenced):
    x = torch.tensor(1.0, dtype=torch.float64)
    assert verdict(x, x + 2 * torch.finfo(dtype).eps, referenced, dtype) == "close"
    assert verdict(x, x * 1.05, referenced, dtype) == "values"


@both_ways
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("heads", "length", "size"), [(1, 61, 1), (6, 128, 1), (32, 8, 1)])
def test_flash_attention_passes_against_math_attention(heads, length, size, stored, causal, referenced):
    def attention(backend, dtype):
        inputs = [factor * normal(1, heads, length, 64, seed=i) for i, factor in enumerate((size, size, 1))]
        with sdpa_kernel(backend):
            return with_gradients(
                lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=causal), inputs, dtype
            )

    exact = attention(SDPBackend.MATH, torch.float64)
    olds, news = (attention(b, stored) for b in (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION))
    for old, new, reference in zip(olds, news, exact, strict=True):
        assert judged(old, new, reference if referenced else None).verdict == "close"


@both_ways
def test_a_gradient_that_cancels_in_peaked_rows_passes(referenced):
    exact, eager = (
        with_gradients(lambda x: x.softmax(-1), [3 * normal(2000, 64)], dtype)[1]
        for dtype in (torch.float64, torch.bfloat16)
    )
    found = judged(exact.bfloat16(), eager, exact if referenced else None)
    assert found.verdict == "close"
    assert found.limits["local"] > 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rows_of_all_sizes_do_not_hide_a_fault_in_a_small_one(dtype):
    x = normal(64, 64) * torch.logspace(-4, 4, 64)[:, None]
    alone = x.clone()
    alone[10] *= 1.1
    assert verdict(x, alone, True, dtype) == verdict(x, alone, False, dtype) == "values"
    new = noisy(x, dtype, 1.5)
    assert verdict(x, new, True, dtype) == "close"
    new[:32] *= 1.1
    assert verdict(x, new, True, dtype) == verdict(x, new, False, dtype) == "values"


@both_ways
def test_a_statistic_kept_in_half_precision_passes(referenced):
    x = normal(24, 500)
    scale = x.square().mean(-1, keepdim=True).rsqrt()
    assert verdict(x * scale, x * scale.bfloat16(), referenced, torch.bfloat16) == "close"


def test_a_less_accurate_kernel_gets_a_note_and_a_far_less_accurate_one_fails():
    x = normal(64, 100)
    found = [judged(x.half(), noisy(x, torch.half, times).half(), x) for times in (0.5, 2.4, 6)]
    assert [each.verdict for each in found] == ["close", "close", "values"]
    assert found[0].notes == ()
    assert "less accurate" in found[1].notes[0]


@pytest.mark.parametrize(("dtype", "roundings"), [(torch.bfloat16, 25), (torch.float32, 10_000)])
def test_the_reference_tells_different_from_worse(dtype, roundings):
    x = normal(64, 100)
    old, other, worse = (
        noisy(x, dtype, times * roundings, seed).to(dtype) for seed, times in ((1, 1), (2, 1), (3, 5))
    )
    assert judged(old, other).verdict == judged(old, worse, x).verdict == "values"
    found = judged(old, other, x)
    assert (found.verdict, found.reference_used) == ("close", True)
    assert "old has itself a relative error" in found.notes[0]
    assert judged(old, x.to(dtype), x).verdict == "improved"


def test_an_inaccurate_scalar_does_not_excuse_a_useless_one():
    old, other, useless = torch.tensor([1.1, 0.85, 0.5]).bfloat16()
    reference = torch.tensor(1.0)
    assert (judged(old, other, reference).verdict, judged(old, useless, reference).verdict) == (
        "close",
        "values",
    )


@pytest.mark.parametrize("fault", [lambda x: 0 * x, lambda x: x.roll(1), lambda x: truncated(x, torch.half)])
def test_a_mended_fault_is_an_improvement(fault):
    x = normal(30, 50)
    assert judged(fault(x).half(), x.half(), x).verdict == "improved"


@pytest.mark.parametrize(
    "other",
    [
        lambda x: 2 * x * (normal(40, 50, seed=5) > 0),
        lambda x: x.index_put((torch.tensor(3), torch.tensor(4)), torch.tensor(9.0).double()),
        lambda x: x * 1.001,
        lambda x: x / (x > -2),
        lambda x: 0 * x,
    ],
    ids=["dropout", "tie", "epsilon", "infinite", "zero"],
)
def test_a_reference_that_computes_something_else_excuses_nothing(other):
    x = normal(40, 50)
    assert judged(x.float(), noisy(x, torch.float32, 2).float(), other(x)).verdict == "close"
    found = judged(x.float(), x.half().float(), other(x))
    assert (found.verdict, found.reference_used) == ("values", False)
    assert "without the reference" in found.notes[0]


@both_ways
def test_olds_own_noise_is_harmless(referenced):
    x = normal(40, 50)
    reference = x if referenced else None
    other, new, worse = (
        noisy(x, torch.half, times, seed).half() for seed, times in ((1, 10), (2, 10), (3, 60))
    )
    assert judged(x.half(), new, reference).verdict == "values"
    assert judged(x.half(), new, reference, noise=[other]).verdict == "close"
    assert judged(x.half(), worse, reference, noise=[other]).verdict == "values"


@both_ways
def test_what_a_cancellation_left_is_judged_at_the_floor(referenced):
    old, new = (1e-8 * normal(20, 50, seed=seed).float() for seed in (1, 2))
    reference = 1e-17 * normal(20, 50) if referenced else None
    assert judged(old, new, reference).verdict == "values"
    assert judged(old, new, reference, floor=1.0).verdict == "close"
    assert judged(old, new + 1e-3, reference, floor=1.0).verdict == "values"


def test_differing_dtypes_are_judged_as_the_coarser():
    x = normal(30, 50)
    assert judged(x.float(), x.bfloat16()).verdict == judged(x.bfloat16(), x.float()).verdict == "close"
    assert judged(x.half(), x.bfloat16()).verdict == "close"
    assert judged(x.float(), (1.05 * x).bfloat16()).verdict == "values"


def test_a_long_sum_that_absorbs_twice_as_much_passes():
    x = normal(64, 500).exp()
    old, new = ((x * (1 + steps * 2**-16)).float() for steps in (0.32, 0.68))
    assert judged(old, new, x).verdict == "close"
    assert judged(new, old, x).problems == ()
    assert judged(old, (x * (1 + 2 * 2**-16)).float(), x).verdict == "values"


@both_ways
def test_float16_subnormals_that_were_flushed_fail(referenced):
    p = (4 * normal(8, 400)).softmax(-1)
    assert verdict(p, noisy(p, torch.half, 1), referenced, torch.half) == "close"
    assert verdict(p, p * (p >= torch.finfo(torch.half).tiny), referenced, torch.half) == "values"


@both_ways
@pytest.mark.parametrize("roundings", [0, 2])
def test_one_element_has_the_same_limit_in_a_quiet_kernel_and_in_a_noisy_one(roundings, referenced):
    x = normal(64, 100)
    x[5, 5] = 2
    new = noisy(x, torch.half, roundings)
    for steps, expected in ((4, "close"), (5, "values")):  # sqrt(2 * ln(4 * 6,400)) is 4.5.
        new[5, 5] = 2 + steps * 2 * torch.finfo(torch.half).eps
        assert verdict(x, new, referenced, torch.half) == expected


@both_ways
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_cross_entropy_from_stored_log_probabilities_passes(dtype, referenced):
    def loss(x):
        return F.cross_entropy(x, torch.arange(32), reduction="none")

    exact, eager = (with_gradients(loss, [normal(32, 2048)], each)[1] for each in (torch.float64, dtype))
    assert verdict(exact, eager, referenced, dtype) == "close"
    assert verdict(exact, eager * torch.where(exact.abs() < 0.01, 1.05, 1), referenced, dtype) == "values"


@both_ways
@pytest.mark.parametrize("rows", [1, 2, 8, 16])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_scaled_rows_fail_in_a_noisy_kernel(dtype, rows, referenced):
    x = normal(1500, 200)
    new = noisy(x, dtype, 2.2)
    assert verdict(x, new, referenced, dtype) == "close"
    new[128 : 128 + rows] *= 1 + 6 * torch.finfo(dtype).eps
    found = judged(x.to(dtype), new.to(dtype), x if referenced else None)
    assert (found.verdict, found.region[0]) == ("values", (128, 128 + rows))


@both_ways
def test_a_row_fails_although_each_of_its_elements_is_within_the_limit(referenced):
    x = normal(1500, 200)
    new = x.clone()
    new[70] *= 1 + 4.5 * 2**-10
    found = judged(x.half(), new.half(), x if referenced else None)
    assert (found.verdict, found.exceeding) == ("values", 0)
    assert found.reason.startswith("part of a row has")


def _scattered(rows, index, values):
    total = torch.zeros(rows, values.shape[1], dtype=values.dtype)
    for row, value in zip(index.tolist(), values, strict=True):
        total[row] += value
    return total


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_scatter_may_be_noisy_only_in_the_row_where_its_terms_meet(dtype, seed):
    index, values = torch.arange(400), normal(400, 256, seed=seed).to(dtype)
    index[::8] = 77
    old, new = _scattered(400, index, values), _scattered(400, index.flip(0), values.flip(0))
    exact = _scattered(400, index, values.double())
    assert judged(old, new, exact).problems == judged(new, old, exact).problems == ()
    new[77] -= values[0]
    assert judged(old, new, exact).verdict == "values"


def test_an_element_that_old_cancels_in_too_is_excused():
    x = normal(40, 100)
    x[7, 7] = 2
    old, new = x.clone(), x.clone()
    old[7, 7], new[7, 7] = 2 - 2**-7, 2 + 2**-7
    assert judged(old.half(), new.half(), x).verdict == "close"


@both_ways
@pytest.mark.parametrize("dtype", USUAL, ids=str)
def test_outliers_excuse_so_many_elements_and_nothing_else(dtype, referenced):
    x = normal(30, 100)
    wrong, scaled = x.clone(), 1.02 * x
    wrong[4, :3] = scaled[4, :3] = 1e4
    enough, short, biased = (
        judged(x.to(dtype), new.to(dtype), x if referenced else None, rule=Rule(outliers=outliers))
        for new, outliers in ((wrong, 3), (wrong, 2), (scaled, 3))
    )
    assert (enough.verdict, short.verdict, biased.verdict) == ("close", "values", "values")
    assert "3 of the 3 outliers" in enough.notes[0]


def _normalised(x, mean):
    return (x - mean) / x.std(-1, keepdim=True)


@both_ways
def test_offsets_that_rounding_does_not_explain_fail(referenced):
    g = normal(64, 4096)
    exact = g - g.mean(-1, keepdim=True)
    assert verdict(exact, g, referenced, torch.bfloat16) == "values"
    assert verdict(exact, exact + 2**-7, referenced, torch.bfloat16) == "values"
    assert verdict(exact, exact + 2**-8 * normal(64, 1, seed=1), referenced, torch.bfloat16) == "close"


@both_ways
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_norm_computed_step_by_step_passes_at_every_mean_up_to_three_deviations(dtype, referenced):
    for mean in range(4):
        x = (normal(256, 256) + mean).to(dtype)
        exact, eager = (_normalised(each, each.mean(-1, keepdim=True)) for each in (x.double(), x))
        assert verdict(exact, eager, referenced, dtype) == "close"
        assert verdict(exact, eager * (exact.abs() > 0.3), referenced, dtype) == "values"


@both_ways
def test_a_narrow_accumulator_fails_when_its_sum_is_broadcast(referenced):
    x = normal(64, 64).bfloat16()
    exact = x.double() + x.double().sum(-1, keepdim=True)
    assert verdict(exact, x + sum(x.unbind(-1))[:, None], referenced, torch.bfloat16) == "values"
    assert verdict(exact, x + x.sum(-1, keepdim=True), referenced, torch.bfloat16) == "close"


BASES = {
    "normal": lambda x: x,
    "heavy tails": lambda x: x**3,
    "positive": lambda x: x.exp(),
    "probabilities": lambda x: (3 * x).softmax(-1),
    "sparse": lambda x: x.relu(),
    "rows of all sizes": lambda x: x * torch.logspace(-2, 2, len(x))[:, None],
    "an outlier": lambda x: x.index_put((torch.tensor(0), torch.tensor(0)), x.new_tensor(25)),
    "masked": lambda x: x.masked_fill(x > 1, -1e4),
    "small beside a modest fill": lambda x: 1e-4 * x - 100 * (x > 1),
}


def _random_error(x, dtype, choose):
    """An error of some kind, of about the size at which a limit is reached."""
    unit = torch.finfo(dtype).eps * (128 if dtype.itemsize == 4 else 1) * 2 ** choose.uniform(-2, 2)
    noise = normal(*x.shape, seed=choose.randrange(1000))
    row, column = (torch.arange(length) == choose.randrange(length) for length in x.shape)
    kinds = [
        0.5 * unit * noise * x,
        0.5 * unit * noise * x.abs().median(),
        0.3 * unit * x * choose.choice([-1, 1]),
        4 * unit * x * row[:, None],
        8 * unit * x * column,
        8 * unit * x.abs().mean() * (row[:, None] & column),
        -x * (x.abs() < x.abs().quantile(0.02)),
    ]
    return choose.choice(kinds)


@both_ways
@pytest.mark.parametrize("base", BASES)
def test_a_larger_error_or_a_second_fault_never_turns_a_failure_into_a_pass(base, referenced):
    """A second fault adds to the size of each error that it meets, since one that undoes it is a repair."""
    choose, outcomes = random.Random(base), []
    for seed in range(12):
        dtype = choose.choice(USUAL)
        x = BASES[base](normal(*choose.choice([(3, 20), (24, 64)]), seed=seed)).to(dtype).double()
        first, second = (_random_error(x, dtype, choose) for _ in range(2))
        both = first + torch.where(first == 0, second, second.abs() * first.sign())
        # New is kept in float64, so that no rounding takes back a part of an error.
        found = [
            judged(x.to(dtype), x + error, x if referenced else None)
            for error in (first, 1.5 * first, 4 * first, 1000 * first, both)
        ]
        passed = [each.verdict in ("close", "improved") for each in found]
        assert passed[:4] == sorted(passed[:4], reverse=True), seed
        assert passed[0] or not passed[4], seed
        assert len({str(each.limits) for each in found if each.fills_from is None}) <= 1, seed
        outcomes.append(passed[0])
    assert True in outcomes and False in outcomes
