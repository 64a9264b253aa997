"""The default rule: each fault beside a harmless twin, with a reference and without."""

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
@pytest.mark.parametrize(
    ("heads", "length", "size"), [(1, 61, 1), (12, 128, 1), (8, 128, 2), (32, 8, 1), (2, 100, 4)]
)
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
    assert "peak" in found.limits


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
    assert "old is itself" in found.notes[0]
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
        lambda x: x + 3e-4 * x.sin().roll(1),
        lambda x: x / (x > -2),
        lambda x: 0 * x,
    ],
    ids=["dropout", "tie", "epsilon", "approximation", "infinite", "zero"],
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
def test_one_element_may_be_further_off_only_among_noisy_ones(referenced):
    x = normal(64, 100)
    x[5, 5] = 2
    for roundings, expected in ((0, "values"), (2, "close")):
        new = noisy(x, torch.half, roundings)
        new[5, 5] = 2 + 3 * 2 * torch.finfo(torch.half).eps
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


@pytest.mark.parametrize("shape", [(40, 100), (21, 700), (5000,)])
def test_olds_noise_excuses_no_element_of_a_kernel_that_has_none(shape):
    x = normal(*shape)
    x.view(-1)[-1] = 2
    old, quiet, loud = noisy(x, torch.half, 3).half(), x.clone(), noisy(x, torch.half, 3, seed=2)
    quiet.view(-1)[-1] = loud.view(-1)[-1] = 2 * (1 + 3 * torch.finfo(torch.half).eps)
    assert judged(old, loud.half(), x).verdict == "close"
    found = judged(old, quiet.half(), x)
    assert (found.verdict, found.exceeding) == ("values", 1)
    assert found.worst.index == tuple(length - 1 for length in shape)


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


def test_a_row_with_a_few_more_roundings_keeps_the_plain_limit():
    x = normal(40, 256)
    x[7, 7] = 2
    alone, among_noise = x.clone(), x.clone()
    among_noise[7] = noisy(x, torch.half, 1.5)[7]
    alone[7, 7] = among_noise[7, 7] = 2 + 2**-9
    x[7, 7] -= 2**-10
    assert verdict(x, alone, True, torch.half) == "values"
    assert verdict(x, among_noise, True, torch.half) == "close"


def test_broadcast_values_are_too_few_to_show_that_a_kernel_has_no_noise():
    x = normal(64, 1)
    x[7] = 2 - 2**-10
    new = noisy(x, torch.half, 2)
    new[:16], new[7] = x[:16], 2 + 2**-9
    x, new = x.expand(64, 100), new.expand(64, 100)
    assert verdict(x, new, True, torch.half) == "close"
    assert verdict(x, new.index_fill(0, torch.tensor(7), 2.05), True, torch.half) == "values"


def test_an_element_that_old_cancels_in_too_is_excused():
    x = normal(40, 100)
    x[7, 7] = 2
    old, new = x.clone(), x.clone()
    old[7, 7], new[7, 7] = 2 - 2**-7, 2 + 2**-7
    assert judged(old.half(), new.half(), x).verdict == "close"


@both_ways
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_small_value_may_not_be_the_only_one_that_changed(dtype, referenced):
    x = normal(30, 100)
    x[4, 9] = torch.finfo(dtype).eps / 2
    new = x.clone()
    new[4, 9] *= 2
    found = judged(x.to(dtype), new.to(dtype), x if referenced else None)
    assert (found.verdict, found.max_abs.index) == ("values", (4, 9))
    assert "no large value changed" in found.reason
    assert verdict(x, noisy(new, dtype, 0.5), referenced, dtype) == "close"


@both_ways
def test_strays_count_as_outliers(referenced):
    x = normal(30, 100)
    x[4, :3] = 2**-8
    new = x.clone()
    new[4, :3] = torch.tensor([2**-7, 2**-7, 5])
    for wrong, count in ((new, 3), (torch.where(new == 5, x, new), 2)):
        enough, short = (
            judged(x.bfloat16(), wrong.bfloat16(), x if referenced else None, rule=Rule(outliers=outliers))
            for outliers in (count, count - 1)
        )
        assert (enough.verdict, short.verdict) == ("close", "values")
        assert f"{count} of the {count} outliers" in enough.notes[0]


def test_small_values_that_old_has_wrong_too_are_no_strays():
    x = normal(30, 100)
    x[4, :50] = 2**-9
    x[9, 9] = 2**-5
    old = x.clone()
    old[4, :50] *= 1.5
    old[4, :50:2] /= 3
    near, stray = old.clone(), old.clone()
    near[9, 9] *= 1.05
    stray[9, 9] *= 1.2
    found = judged(old.bfloat16(), near.bfloat16(), x)
    assert "strays" in found.limits
    assert found.limit_used < 0.5
    assert ", 1 in all" in judged(old.bfloat16(), stray.bfloat16(), x).reason


def test_small_values_that_are_far_off_are_reported_as_such():
    x = normal(30, 100)
    x[:, :20] *= 1e-3
    found = judged(x.bfloat16(), x.index_fill(1, torch.arange(20), 0.3).bfloat16())
    assert found.reason.startswith("an element is")


def _normalised(x, mean):
    return (x - mean) / x.std(-1, keepdim=True)


@both_ways
@pytest.mark.parametrize("shape", [(64, 96), (40, 700), (3, 9, 5000)])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_mean_kept_in_half_precision_gets_a_note_and_hides_no_fault(dtype, shape, referenced):
    x = normal(*shape) + 5 + normal(*shape[:-1], 1, seed=1).clamp(-0.9, 2)
    mean = x.mean(-1, keepdim=True)
    exact, new = _normalised(x, mean), _normalised(x, mean.to(dtype))
    reference = exact if referenced else None
    found = judged(exact.to(dtype), new.to(dtype), reference)
    assert (found.verdict, found.exceeding) == ("close", 0)
    assert "each row is shifted" in found.notes[0]
    for fault in (slice(-1, None), slice(-shape[-1], None)):
        wrong = new.clone()
        wrong.view(-1)[fault] += 0.25
        assert judged(exact.to(dtype), wrong.to(dtype), reference).verdict == "values"


@both_ways
def test_offsets_that_rounding_does_not_explain_fail(referenced):
    g = normal(64, 4096)
    exact = g - g.mean(-1, keepdim=True)
    assert verdict(exact, g, referenced, torch.bfloat16) == "values"
    assert verdict(exact, exact + 2**-7, referenced, torch.bfloat16) == "values"
    assert verdict(exact, exact + 2**-7 * normal(64, 1, seed=1), referenced, torch.bfloat16) == "close"


@both_ways
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_norm_computed_step_by_step_passes_at_every_mean_up_to_six_deviations(dtype, referenced):
    for mean in range(7):
        x = (normal(256, 256) + mean).to(dtype)
        exact, eager = (_normalised(each, each.mean(-1, keepdim=True)) for each in (x.double(), x))
        assert verdict(exact, eager, referenced, dtype) == "close"
        assert verdict(exact, eager * (exact.abs() > 0.3), referenced, dtype) == "values"


@both_ways
def test_offsets_among_noise_pass_at_every_size_below_the_limit(referenced):
    x, offsets = normal(128, 256), 2**-7 * normal(128, 1, seed=3)
    for steps in range(2, 12):
        new = noisy(x, torch.bfloat16, 1.5) + steps / 10 * offsets
        assert verdict(x, new, referenced, torch.bfloat16) == "close"


@both_ways
def test_a_fault_among_offsets_is_located_and_may_be_an_outlier(referenced):
    x = normal(128, 256)
    reference = x if referenced else None
    scaled, spike = (x + 2**-7 * normal(128, 1, seed=3) for _ in range(2))
    scaled[70] *= 1 + 6 * 2**-7
    found = judged(x.bfloat16(), scaled.bfloat16(), reference)
    assert (found.verdict, found.region[0]) == ("values", (70, 71))
    assert found.reason.startswith("apart from the rows' offsets, an element is")
    spike[5, 5] += 0.5
    assert judged(x.bfloat16(), spike.bfloat16(), reference).region == ((5, 6), (5, 6))
    assert judged(x.bfloat16(), spike.bfloat16(), reference, rule=Rule(outliers=1)).verdict == "close"


@both_ways
def test_a_narrow_accumulator_is_no_row_offset_for_being_broadcast(referenced):
    x = normal(64, 64).bfloat16()
    exact = x.double() + x.double().sum(-1, keepdim=True)
    assert verdict(exact, x + sum(x.unbind(-1))[:, None], referenced, torch.bfloat16) == "values"
    assert verdict(exact, x + x.sum(-1, keepdim=True), referenced, torch.bfloat16) == "close"
