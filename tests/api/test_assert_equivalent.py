"""``numdiff.assert_equivalent``, and through it the noise that is measured and the rule that judges by it."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import numdiff

HALF = torch.bfloat16


def normal(*shape, dtype=HALF, seed=0, grad=True):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return values.to(dtype).requires_grad_(grad)


def fused(function, change=lambda result: result):
    """The function computed in a wider type and rounded once."""

    def call(*args):
        wide = torch.complex128 if args[0].is_complex() else torch.float64
        return change(function(*(each.to(wide) for each in args))).to(args[0].dtype)

    return call


def chain(x, w, b):
    """ReLU and the maximum flip elements of x's gradient, and b's is zero in exact arithmetic."""
    return F.max_pool1d(F.batch_norm(F.linear(x, w / 8, b), None, None, training=True).relu(), 2)


def failure(*args, **kwargs):
    with pytest.raises(AssertionError) as caught:
        numdiff.assert_equivalent(*args, **kwargs)
    return str(caught.value)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, HALF])
def test_a_chain_with_kinks_and_cancellation_passes_and_a_wrong_factor_does_not(dtype):
    args = normal(32, 48, dtype=dtype), normal(24, 48, dtype=dtype, seed=1), normal(24, dtype=dtype, seed=2)
    numdiff.assert_equivalent(fused(lambda x, w, b: chain(x.flip(1), w.flip(1), b)), chain, *args)
    factor = 1 + 10 * torch.finfo(dtype).eps * (100 if dtype.itemsize > 2 else 1)
    said = failure(fused(chain, lambda result: result * factor), chain, *args)
    assert "times what rounding explains" in said and "; limit from measured noise)" in said


def test_a_fault_in_the_backward_pass_alone_is_named_by_its_argument():
    def candidate(x, weight, *, scale):
        return x * (weight.detach() + 1.1 * (weight - weight.detach())) * scale

    said = failure(
        candidate, lambda x, weight, scale: x * weight * scale, normal(8, 32), normal(32), scale=0.3
    )
    assert "candidate/grad.weight" in said and "/output" not in said and "grad.x" not in said


def test_the_arguments_and_the_generators_are_left_as_they_were():
    x = normal(4, 16, grad=False)
    before, states = x.clone(), (torch.get_rng_state(), random.getstate())
    numdiff.assert_equivalent(lambda x: x.mul_(0.3), lambda x: x.mul_(0.3), x)
    assert x.equal(before) and torch.get_rng_state().equal(states[0]) and random.getstate() == states[1]
    assert "changes its input x" in failure(lambda x: x.mul_(0.3), lambda x: x * 0.3, x)


def test_an_exception_reaches_the_caller_as_it_is():
    with pytest.raises(ZeroDivisionError):
        numdiff.assert_equivalent(lambda x: 1 / 0, torch.exp, normal(4))
    with pytest.raises(numdiff.NumdiffError, match="candidate must be a function"):
        numdiff.assert_equivalent(normal(4), torch.exp, normal(4))


def test_two_modules_share_their_weights_and_their_running_statistics_are_judged():
    def block(momentum):
        return nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32, momentum=momentum)).to(HALF)

    numdiff.assert_equivalent(block(0.1), block(0.1), normal(24, 16))
    assert "running_var" in failure(block(0.2), block(0.1), normal(24, 16))


def test_complex_results_have_noise():
    def by_matrix(x):
        turns = torch.arange(40, dtype=torch.float64).outer(torch.arange(40.0).double()) / 40
        return x @ (-2j * torch.pi * turns).exp().to(x.dtype)

    def by_fft(x):  # torch 2.6 cannot transform a broadcast gradient.
        return torch.fft.fft(x) * 1

    x = normal(6, 40, dtype=torch.complex64)
    numdiff.assert_equivalent(by_matrix, by_fft, x)
    assert "measured noise" in failure(lambda x: by_matrix(x) * (1 + 1e-3j), by_fft, x)


def test_a_float8_result_may_be_the_next_value_and_no_further():
    def quantise(x, factor=0.3):
        return (x * factor).to(torch.float8_e4m3fn)

    x = normal(16, 64, grad=False)
    numdiff.assert_equivalent(lambda x: quantise(x.float()), quantise, x)
    assert "measured noise" in failure(lambda x: quantise(x, 0.33), quantise, x)


@pytest.mark.parametrize("draw", [lambda x: F.dropout(x, 0.3), lambda x: x * torch.rand_like(x)])
def test_the_reference_and_the_noise_runs_draw_the_same_random_numbers(draw):
    x = normal(16, 64)
    numdiff.assert_equivalent(
        lambda x: draw(x).float().softmax(-1).to(HALF), lambda x: draw(x).softmax(-1), x
    )
    said = failure(lambda x: draw(x).softmax(-1) * 1.1, lambda x: draw(x).softmax(-1), x)
    assert "measured noise" in said


@pytest.mark.parametrize("fill", ["min", -1e4, float("-inf"), float("nan")])
def test_a_mask_hides_no_error_beside_it_and_may_not_be_forgotten(fill):
    def scores(x, factor=0.01, above=-20):
        hidden = torch.ones_like(x, dtype=torch.bool).triu(above)
        return (x * factor).masked_fill(hidden, torch.finfo(x.dtype).min if fill == "min" else fill)

    x = normal(32, 32, dtype=torch.float16, grad=False)
    numdiff.assert_equivalent(lambda x: scores(x.flip(0).flip(0) / 3, 0.03), scores, x)
    assert "measured noise" in failure(lambda x: scores(x, 0.0105), scores, x)
    assert "FAIL" in failure(lambda x: scores(x, above=-19), scores, x)


def test_a_result_that_overflows_its_dtype_is_still_judged():
    x = normal(16, 64, dtype=torch.float16, grad=False) * 6
    assert x.exp().isinf().any()
    numdiff.assert_equivalent(fused(torch.exp), torch.exp, x)
    assert "measured noise" in failure(lambda x: (x + 0.1).exp(), torch.exp, x)


def test_a_probability_stays_one_under_random_rounding():
    def loss(x):
        return F.binary_cross_entropy(x.sigmoid(), (x > 0).to(x.dtype), reduction="none")

    assert "measured noise" in failure(lambda x: loss(x) * 2, loss, normal(8, 32) * 8)


def test_a_recurrent_network_is_measured_through_its_own_operators():
    torch.manual_seed(0)
    network = nn.LSTM(8, 8)
    said = failure(
        lambda net, x: net(x)[0] * 1.01, lambda net, x: net(x)[0], network, normal(2, 4, 8).float()
    )
    assert "measured noise" in said


def test_code_over_the_budget_is_judged_by_assumed_noise_and_says_why(monkeypatch):
    monkeypatch.setattr("numdiff.capture.noise.measuring.MOST_OPERATORS", 1)
    said = failure(lambda x: x.exp().sin() * 1.2, lambda x: x.exp().sin(), normal(8, 32))
    assert "assumed noise" in said and "over the budget of 1 operators" in said


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_on_a_gpu(dtype):
    def block(x, w):
        return F.dropout(F.batch_norm(F.conv2d(x, w / 8), None, None, training=True).relu(), 0.2)

    args = [
        normal(*shape, dtype=dtype).detach().cuda().requires_grad_()
        for shape in ((8, 16, 12, 12), (32, 16, 3, 3))
    ]
    numdiff.assert_equivalent(lambda x, w: block(x.flip(1), w.flip(1)), block, *args)
    assert "measured noise" in failure(lambda x, w: block(x, w) * 1.05, block, *args)


@pytest.mark.parametrize(
    ("shape", "wrong"), [((32, 4097), (..., -1)), ((2048, 64), -1), ((256, 256), (-1, slice(-16, None)))]
)
def test_the_jumps_at_a_kink_excuse_no_wrong_row_or_column(shape, wrong):
    def plain(x, b):
        return F.layer_norm(x + b, shape[1:]).relu()

    def candidate(x, b):
        x, kept = x.clone(), torch.ones_like(x)
        kept[wrong] = 0
        x.register_hook(lambda gradient: gradient * kept)
        return plain(x, b)

    assert "candidate/grad.x" in failure(
        candidate, plain, normal(*shape), normal(shape[1], seed=1, grad=False)
    )


@pytest.mark.parametrize(("dtype", "fill"), [(torch.float16, -1e4), (HALF, -1e9), (torch.float32, -1e9)])
def test_rows_that_are_wholly_masked_pass_and_excuse_nothing_in_the_others(dtype, fill):
    def plain(x, mask):
        return (x + mask).softmax(-1)

    def candidate(x, mask):
        result = plain(x, mask)
        result[5, :16] = 0.5
        return result

    x, mask = normal(32, 64, dtype=dtype, grad=False), torch.zeros(32, 1, dtype=dtype)
    mask[-3:] = fill
    numdiff.assert_equivalent(plain, plain, x, mask)
    assert "FAIL values" in failure(candidate, plain, x, mask)


def test_integers_that_equal_the_plain_codes_pass_even_if_float64_gives_others():
    def quantise(x):
        return (x / (x.abs().amax(-1, keepdim=True) / 127)).round().to(torch.int8)

    numdiff.assert_equivalent(quantise, quantise, normal(16, 64, grad=False))


def test_a_function_may_close_over_tensors_whose_gradients_then_stay_and_are_said_to_be_untested():
    layer = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8))
    with pytest.warns(UserWarning, match="4 tensors outside the arguments were not tested"):
        said = failure(lambda x: layer(x) * 1.01, lambda x: layer(x), normal(24, 16, dtype=torch.float32))
    assert "measured noise" in said and all(each.grad is None for each in layer.parameters())


def test_a_pass_by_assumed_noise_says_why(monkeypatch):
    monkeypatch.setattr("numdiff.capture.noise.measuring.MOST_ELEMENTS_ON_A_CPU", 100)
    with pytest.warns(UserWarning, match="assumed, and not measured: a run is over the budget"):
        numdiff.assert_equivalent(torch.exp, torch.exp, normal(8, 32))


def test_a_float64_mask_beyond_the_range_of_stored_noise_hides_nothing():
    x = normal(16, 32, dtype=torch.float64, grad=False)
    mask = torch.zeros_like(x).masked_fill(x > 1, torch.finfo(x.dtype).min)
    said = failure(lambda x, mask: x * 0.31 + mask, lambda x, mask: x * 0.3 + mask, x, mask)
    assert "too large for their noise to be stored" in said
