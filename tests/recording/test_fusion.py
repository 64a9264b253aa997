"""Two implementations of one model: modules that are fused away, and arguments that are None on one side."""

import pytest
import torch
from models import WrongBackward, compared, recorded, unfolded
from torch import nn
from torch.nn import functional

import numdiff
from numdiff.judge.pairs import runs_behind

both = pytest.mark.parametrize("replay", [False, True])
TOKENS = torch.arange(24).view(2, 12) % 10


class Attention(nn.Module):
    def forward(self, x, mask=None):
        return functional.scaled_dot_product_attention(x, x, x, mask, is_causal=mask is None)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act = nn.Linear(16, 16), nn.SiLU()

    def forward(self, x):
        return self.act(self.up(x))


class Net(nn.Module):
    """Its last layer shares the embedding's weight."""

    def __init__(self, mask=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.attention, self.mlp = nn.Embedding(10, 16), Attention(), Mlp()
        self.head, self._mask = nn.Linear(16, 10, bias=False), mask
        self.head.weight = self.embed.weight

    def hidden(self, tokens):
        return self.mlp(self.attention(self.embed(tokens), mask=self._mask))

    def forward(self, tokens):
        logits = self.head(self.hidden(tokens))
        return {"loss": functional.cross_entropy(logits.mT, tokens.flip(1)), "logits": logits}


def run(model):
    model(TOKENS)["loss"].backward()


def with_fused_mlp(activation=functional.silu, weight=lambda weight: weight):
    mlp = (model := Net()).mlp
    mlp.forward = lambda x: activation(x @ weight(mlp.up.weight).T + mlp.up.bias)
    return model


def with_fused_loss(smoothing=0.0):
    def forward(tokens):
        logits = model.hidden(tokens) @ model.head.weight.T
        loss = functional.cross_entropy(logits.mT, tokens.flip(1), label_smoothing=smoothing)
        return {"loss": loss}

    (model := Net()).forward = forward
    return model


def with_mask(diagonal=0):
    return Net(torch.ones(12, 12, dtype=torch.bool).tril(diagonal))


def with_added_mask(diagonal=0):
    return Net(torch.full((12, 12), -torch.inf).triu(1 + diagonal))


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return recorded(Net(), tmp_path_factory.mktemp("fusion") / "old", run, noise=True)


def against(old, model, folder, *, replay=False, **options):
    new = recorded(model, folder, run, inputs_from=old if replay else None, noise=False, **options)
    return numdiff.compare(old, new)


@both
@pytest.mark.parametrize(
    ("make", "noted"),
    [
        (with_fused_mlp, {"mlp.up/call=1", "mlp.act/call=1"}),
        (with_fused_loss, {"head/call=1", "(model)/call=1/output.logits"}),
        (with_mask, {"attention/call=1/inputs/input.mask"}),
    ],
)
def test_it_is_a_note_when_the_module_around_it_agrees(tmp_path, old, make, noted, replay):
    result = against(old, make(), tmp_path, replay=replay)
    assert result.passed, numdiff.render(result)
    assert {each.id for each in result.findings if each.gap == "skipped"} == noted


@both
@pytest.mark.parametrize(
    ("make", "wrong"),
    [
        (lambda: with_fused_mlp(functional.gelu), "mlp/call=1/output"),
        (lambda: with_fused_mlp(weight=WrongBackward.apply), "mlp/call=1/grad.param.up.weight"),
        (lambda: with_fused_mlp(weight=torch.Tensor.detach), "mlp/call=1/grad.param.up.weight"),
        (lambda: with_fused_loss(0.1), "(model)/call=1/output.loss"),
        (lambda: with_mask(1), "attention/call=1/output"),
    ],
)
def test_a_fault_in_the_module_around_it_fails_there(tmp_path, old, make, wrong, replay):
    result = against(old, make(), tmp_path, replay=replay)
    assert wrong in unfolded(result), numdiff.render(result)
    module = wrong.partition("/")[0]
    assert result.first_divergence.startswith("head/" if module == "(model)" else module)


def test_a_fused_module_with_only_a_wrong_gradient_is_not_called_missing(tmp_path, old):
    result = against(old, with_fused_mlp(weight=WrongBackward.apply), tmp_path)
    assert result.first_divergence == "mlp/call=1/grad.param.up.weight"


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("weight", [lambda weight: weight, WrongBackward.apply])
def test_a_fused_module_may_have_another_name_and_dtype_too(tmp_path, old, weight, swapped):
    mlp = (model := Net().bfloat16()).mlp
    mlp.w1 = mlp._modules.pop("up")
    mlp.forward = lambda x: functional.silu(x @ weight(mlp.w1.weight).T + mlp.w1.bias)
    new = recorded(model, tmp_path, run, noise=swapped)
    sides, names = ((new, old), {"w1": "up"}) if swapped else ((old, new), {"up": "w1"})
    result = numdiff.compare(*sides, map=names, allow_dtype_change=True)
    wrong = f"mlp/call=1/grad.param.{next(iter(names))}.weight"
    found = [each.id for each in (*result.failures, *result.unsettled)]
    assert found == [wrong] * (weight == WrongBackward.apply), numdiff.render(result)


def test_a_mask_in_another_form_is_never_the_first_divergence(tmp_path):
    old = recorded(with_mask(), tmp_path / "old", run)
    assert against(old, with_added_mask(1), tmp_path / "new").first_divergence == "attention/call=1/output"


@both
@pytest.mark.parametrize("makers", [(with_mask, with_added_mask), (with_added_mask, with_mask)])
def test_a_mask_may_be_boolean_on_one_side_and_added_on_the_other(tmp_path, makers, replay):
    old = recorded(makers[0](), tmp_path / "old", run)
    result = against(old, makers[1](), tmp_path / "same", replay=replay)
    assert result.passed, numdiff.render(result)
    assert "attention/call=1/output" in unfolded(
        against(old, makers[1](1), tmp_path / "wider", replay=replay)
    )


def test_a_result_that_nothing_else_was_computed_from_may_not_be_dropped(tmp_path):
    def model(*heads):
        torch.manual_seed(0)
        made = nn.ModuleDict({"main": nn.Linear(4, 4), "extra": nn.Linear(4, 4)})
        made.forward = lambda x: {name: made[name](x) for name in heads}
        return made

    result = compared(tmp_path, model("main", "extra"), model("main"), lambda model: model(torch.ones(4)))
    assert "(model)/call=1/output.extra" in [each.id for each in result.failures]


@both
def test_a_fusion_that_is_harmless_in_another_layer_is_not_blamed(tmp_path, replay):
    def layers(*activations):
        torch.manual_seed(0)
        made = nn.Sequential(Mlp(), Mlp())
        for mlp, activation in zip(made, activations, strict=False):
            mlp.forward = lambda x, mlp=mlp, activation=activation: activation(mlp.up(x))
        return made

    def run(model):
        model(torch.ones(16)).sum().backward()

    result = compared(tmp_path, layers(), layers(functional.silu, functional.gelu), run, replay=replay)
    assert result.first_divergence == "1/call=1/output"


def test_the_weights_of_a_fused_module_are_still_compared(tmp_path, old):
    (model := with_fused_mlp()).mlp.up.bias.data[0] += 1e-6
    assert "mlp/call=1/inputs/param.up.bias" in unfolded(against(old, model, tmp_path))


@both
def test_old_may_be_the_fused_one(tmp_path, replay):
    result = compared(tmp_path, with_fused_mlp(), Net(), run, replay=replay)
    assert result.passed, numdiff.render(result)
    assert "mlp/call=1/grad.param.up.weight" in {each.id for each in result.findings if each.passed}


@both
@pytest.mark.parametrize("use", [torch.clone, WrongBackward.apply])
def test_the_shares_of_a_fused_module_that_ran_twice_are_added(tmp_path, use, replay):
    mlp = (twice := Net()).mlp
    mlp.forward = lambda x: mlp.up(mlp.up(x))
    up = (fused := Net()).mlp.up
    fused.mlp.forward = lambda x: functional.linear(up.forward(x), use(up.weight), up.bias)
    result = compared(tmp_path, twice, fused, run, replay=replay)
    if use is torch.clone:
        assert result.passed, numdiff.render(result)
    else:
        (wrong,) = (each for each in result.failures if each.id == "mlp/call=1/grad.param.up.weight")
        runs = runs_behind(result, wrong)  # Reports read the values again.
        assert all(wrong.name in side.run.tensors for side in (runs.old, runs.new))


def test_a_module_that_a_filter_left_out_is_not_taken_for_a_fused_one(tmp_path, old):
    assert against(old, Net(), tmp_path, depth=1).first_divergence == "mlp.up/call=1"


def test_fused_buffers_cannot_be_seen_and_are_inconclusive(tmp_path):
    def model():
        return nn.Sequential(nn.BatchNorm1d(4, affine=False))

    (new := model()).forward = lambda x: functional.batch_norm(x, None, None, training=True)
    result = compared(tmp_path, model(), new, lambda model: model(torch.arange(12.0).view(3, 4)))
    assert [each.id for each in result.unsettled] == ["0/call=1"], numdiff.render(result)
