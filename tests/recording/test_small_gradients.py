"""Gradients that are tiny because they are noise, and those that are tiny and real. Each fault is planted."""

from functools import partial

import pytest
import torch
from models import compared, recorded, unfolded
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import numdiff


class Gate(nn.Module):
    def __init__(self, size, factor):
        super().__init__()
        self.gate, self._factor = nn.Parameter(torch.ones(size, dtype=torch.bfloat16)), factor

    def forward(self, x):
        gate = self.gate * 1
        gate.register_hook(lambda gradient: gradient * self._factor)
        return x + gate * x.sin() * 0.005


def backward(model):
    x, upstream = torch.randn(2, 32, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    model(x).backward(upstream)


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize(("size", "factor"), [(64, 0), (64, -1), (64, 1.025), (1, -1)])
def test_a_wrong_gradient_of_a_small_gate_fails(tmp_path, size, factor, replay):
    result = compared(tmp_path, Gate(size, 1), Gate(size, factor), backward, replay=replay)
    assert unfolded(result) == ["(model)/call=1/grad.param.gate"], numdiff.render(result)


class WeakBranch(nn.Module):
    def __init__(self, rounded, **options):
        super().__init__()
        torch.manual_seed(0)
        self.main, self.weak = (nn.Parameter(torch.randn(64, 64).bfloat16() * each) for each in (0.1, 0.02))
        self._optimizer = torch.optim.Adam([{"params": self.main}, {"params": self.weak, **options}], 1e-2)
        self._parts = 2 if rounded else 1

    def forward(self, x):
        parts = zip(x.chunk(self._parts, 1), self.main.chunk(self._parts), strict=True)
        return (sum(rows @ weight for rows, weight in parts) + 0.003 * (x @ self.weak)).square().mean()


def train(model, dtype=torch.bfloat16):
    x = torch.randn(32, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    for _ in range(3):
        model._optimizer.zero_grad()
        model(x).square().mean().backward()
        model._optimizer.step()


@pytest.mark.parametrize(("options", "status"), [({}, 0), ({"lr": 0}, 1), ({"maximize": True}, 2)])
def test_the_update_of_a_weight_with_a_small_gradient_is_judged(tmp_path, options, status):
    result = compared(tmp_path, WeakBranch(False), WeakBranch(True, **options), train, replay=True)
    assert result.status == status, numdiff.render(result)


@pytest.mark.parametrize("lr", [1e-3, 0])
def test_an_update_from_noise_may_differ_but_not_be_left_out(tmp_path, lr):
    def model(activation, lr):
        torch.manual_seed(0)
        made = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.SiLU())
        made[2].forward = activation
        made._optimizer = torch.optim.Adam([made[0].bias], lr)
        return made

    old, new = model(nn.functional.silu, 1e-3), model(lambda x: x * x.sigmoid(), lr)
    result = compared(tmp_path, old, new, lambda model: train(model, torch.float32), replay=True)
    assert result.passed is (lr > 0), numdiff.render(result)


def attention(backend):
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True)
    model._backend, model._optimizer = backend, torch.optim.AdamW(model.parameters(), 1e-3)
    return model


def attend(model, steps=1):
    x, upstream = torch.randn(2, 4, 12, 32, generator=torch.Generator().manual_seed(0))
    for _ in range(steps):
        model._optimizer.zero_grad()
        with sdpa_kernel(model._backend):
            model(x).backward(upstream)
        model._optimizer.step()


def test_the_advice_about_an_update_settles_it(tmp_path):
    old, new = attention(SDPBackend.FLASH_ATTENTION), attention(SDPBackend.MATH)
    result = compared(tmp_path, old, new, lambda model: attend(model, 2))
    weights = [each for each in result.unsettled if each.name.startswith("param.")]
    assert result.status == 2 and weights, numdiff.render(result)
    assert all("optimizer=..." in each.advice for each in weights)
    old, new = attention(SDPBackend.FLASH_ATTENTION), attention(SDPBackend.MATH)
    twice = partial(attend, steps=2)
    source = recorded(old, tmp_path / "a", twice, optimizer=old._optimizer, noise=True)
    settled = numdiff.compare(source, recorded(new, tmp_path / "b", twice, optimizer=new._optimizer))
    assert settled.passed, numdiff.render(settled)


def test_a_functional_relu_that_rounding_flips_is_inconclusive(tmp_path):
    def model(shift):
        made = nn.Sequential(nn.Tanh(), nn.Softsign())
        made[0].forward = lambda x: x + shift
        made.forward = lambda x: made[1](made[0](x)).relu()
        return made

    def run(model):
        x = torch.linspace(-1, 1, 4097).requires_grad_()  # The middle one is at the threshold.
        model(x).sum().backward()

    result = compared(tmp_path, model(0), model(1e-7), run)
    assert result.status == 2, numdiff.render(result)
    assert result.unsettled[0].id == "1/call=1/inputs/upstream.output"
