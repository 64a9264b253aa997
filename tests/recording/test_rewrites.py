"""Harmless ways to rewrite a module, and faults that look like them. Each is planted by construction."""

import pytest
import torch
from models import WrongBackward, compared, recorded, unfolded
from torch import nn
from torch.nn import functional

import numdiff

both = pytest.mark.parametrize("replay", [False, True])


class Code(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x, factor=None):
        return self.function(self, x) if factor is None else x * factor


def around(*functions, dtype=torch.float32, inner=lambda: nn.Linear(64, 64)):
    torch.manual_seed(0)
    middle = (Code(function, inner=inner()) for function in functions)
    return nn.Sequential(nn.Linear(64, 64), *middle, nn.Linear(64, 64)).to(dtype)


def run(model):
    x, upstream = torch.randn(2, 32, 64, generator=torch.Generator().manual_seed(0))
    y = model(x.to(next(model.parameters()).dtype))
    y.backward(upstream.to(y.dtype))


def tied(use):
    return around(lambda self, x: functional.linear(self.inner(x), use(self.inner.weight)))


@both
def test_a_fault_in_the_gradient_of_a_childs_weight_is_the_parents(tmp_path, replay):
    result = compared(tmp_path, tied(torch.clone), tied(WrongBackward.apply), run, replay=replay)
    assert unfolded(result) == ["1/call=1/grad.param.inner.weight"]


def test_a_tied_layer_that_is_never_called_has_only_its_own_share(tmp_path):
    model = tied(torch.clone)
    model[1].head = nn.Linear(64, 64, bias=False)
    model[1].head.weight = model[1].inner.weight
    result = compared(tmp_path, model, model, run, replay=True)
    assert list(result.counts) == ["identical"]
    assert "1/call=1/grad.param.head.weight" in {each.id for each in result.findings}


@both
@pytest.mark.parametrize("factor", [1, 1.1])
def test_an_argument_may_be_passed_by_keyword(tmp_path, replay, factor):
    old, new = around(lambda self, x: self.inner(x * 1)), around(lambda self, x: self.inner(input=x * factor))
    result = compared(tmp_path, old, new, run, replay=replay)
    assert result.first_divergence == (None if factor == 1 else "1.inner/call=1/inputs/input.0")


@both
def test_a_number_that_is_passed_between_modules_is_compared(tmp_path, replay):
    def model(factor):
        return around(lambda self, x: self.inner(x, factor), inner=lambda: Code(None))

    result = compared(tmp_path, model(1.0), model(2.0), run, replay=replay)
    assert unfolded(result) == ["1.inner/call=1/inputs/input.1"]


@both
@pytest.mark.parametrize(
    ("old", "new", "passes"),
    [
        (torch.clone, torch.Tensor.contiguous, True),
        (torch.Tensor.contiguous, torch.clone, True),
        (torch.Tensor.contiguous, WrongBackward.apply, False),
        (WrongBackward.apply, torch.Tensor.contiguous, False),
        (torch.Tensor.contiguous, torch.detach, False),
        (torch.clone, torch.detach, False),
    ],
)
def test_an_input_may_be_copied_or_handed_on(tmp_path, replay, old, new, passes):
    models = (around(lambda self, x, use=use: use(x)) for use in (old, new))
    assert compared(tmp_path, *models, run, replay=replay).passed is passes


def test_an_operation_in_place_that_changes_no_value_is_replayed(tmp_path):
    model = around(lambda self, x: self.inner(x.exp() + 1), inner=lambda: nn.ReLU(inplace=True))
    assert list(compared(tmp_path, model, model, run, replay=True).counts) == ["identical"]


def test_a_wrong_factor_shows_through_half_precision_rounding(tmp_path):
    def model(norm, factor):
        steps = lambda self, x: norm(x), lambda self, x: self.inner(x), lambda self, x: x * factor
        return around(*steps, dtype=torch.bfloat16)

    def norm(x):
        return x * x.square().mean(-1, keepdim=True).rsqrt()

    new = model(lambda x: norm(x.float()).bfloat16(), 1.05)
    result = compared(tmp_path, model(norm, 1), new, run, measured=True)
    assert result.first_divergence == "3/call=1/output"


@pytest.mark.parametrize(("step", "status"), [(1e-8, 0), (1e-3, 2)])
def test_a_weight_that_rounded_gradients_moved_is_no_fault(tmp_path, step, status):
    def train(model):
        run(model)
        model[2].bias.data[0] += model[1].function.step  # As Adam does with a gradient of noise.
        run(model)

    def exact(self, x):
        return x * 1

    def rounded(self, x):
        return x / 3 * 3

    exact.step, rounded.step = 0, step
    result = compared(tmp_path, around(exact), around(rounded), train)
    assert result.status == status, numdiff.render(result)


def test_two_replays_tell_that_a_module_became_more_accurate(tmp_path):
    was = around(lambda self, x: x + sum(4 * x.unbind(-1))[..., None], dtype=torch.bfloat16)
    now = around(lambda self, x: x + 4 * x.sum(-1, keepdim=True), dtype=torch.bfloat16)
    assert "compare the two replays" in numdiff.render(compared(tmp_path, was, now, run, replay=True))
    result = numdiff.compare(
        recorded(was, tmp_path / "again", run, inputs_from=tmp_path / "old"), tmp_path / "new"
    )
    assert result.passed and result.counts["improved"]


def test_a_compiled_model_is_one_call_and_its_reference_is_not_compiled(tmp_path):
    seen = []

    def backend(graph, inputs):
        seen.extend(each.dtype for each in inputs)
        return graph

    eager = around()
    compiled = torch.compile(eager, backend=backend)
    assert compared(tmp_path / "a", eager, compiled, run, replay=True, depth=0).passed
    assert set(seen) == {torch.float32}
    assert compared(tmp_path / "b", eager, compiled, run).passed  # Its modules count as fused away.
