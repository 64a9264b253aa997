"""Where two recordings first diverge, with and without replay. Each fault is planted by construction."""

import copy

import pytest
import torch
from command import findings
from models import WrongBackward, build, compared, recorded, step, unfolded
from safetensors.torch import load_file
from torch import nn

import numdiff

both = pytest.mark.parametrize("replay", [False, True])


def after(module, change):
    module.register_forward_hook(lambda module, args, output: change(output))


def in_halves(layer):
    """The same linear layer, summed in another order."""

    def forward(x):
        parts = zip(x.chunk(2, -1), layer.weight.chunk(2, -1), strict=True)
        return sum(nn.functional.linear(*part) for part in parts) + layer.bias

    layer.forward = forward


def reordered(model):
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            in_halves(layer)
    return model


FAULTS = {
    "blocks.1.up/call=1/output": lambda model: after(model.blocks[1].up, lambda y: y * 1.01),
    "blocks.0.norm/call=1/inputs/setting.eps": lambda model: setattr(model.blocks[0].norm, "eps", 1e-2),
    "blocks.0.down/call=1/inputs/input.0": lambda model: setattr(model.blocks[0], "glue", lambda x: x * 0.51),
    "blocks.1.up/call=1/inputs/param.bias": lambda model: model.blocks[1].up.bias.data[3].add_(0.5),
    "blocks.1.norm/call=1/grad.input.0": lambda model: after(model.blocks[1].norm, WrongBackward.apply),
    "blocks.1.drop/call=1/inputs/upstream.output": lambda model: setattr(
        model.blocks[1], "glue", lambda x: WrongBackward.apply(x) * 0.5
    ),
    "blocks.0.up/call=1/grad.param.bias": lambda model: model.blocks[0].up.bias.requires_grad_(False),
}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return recorded(build(), tmp_path_factory.mktemp("divergence") / "old")


def against(old, model, folder, *, replay, run=step):
    return numdiff.compare(old, recorded(model, folder / "new", run, inputs_from=old if replay else None))


@both
@pytest.mark.parametrize("first", FAULTS)
def test_the_fault_is_named_first_and_nothing_else_is_blamed(tmp_path, old, first, replay):
    FAULTS[first](model := build())
    result = against(old, model, tmp_path, replay=replay)
    assert result.first_divergence == first, numdiff.render(result)
    blamed = {id.partition("/")[0] for id in unfolded(result)}
    # A replay also shows the backward pass of faulty code between two modules.
    assert blamed - ({"blocks.0.drop"} if replay and "input.0" in first else set()) == {
        first.partition("/")[0]
    }
    assert {each.follows for each in result.failures} <= {None, *unfolded(result)}


@both
def test_changed_settings_and_weights_are_reported_as_such(tmp_path, old, replay):
    model = build()
    model.blocks[0].norm.eps = 1e-6
    model.twice.weight.data[0, 0] += 1e-7
    said = {each.id: each.reason for each in against(old, model, tmp_path, replay=replay).failures}
    assert (
        said["blocks.0.norm/call=1/inputs/setting.eps"] == "the module's setting eps changed: 1e-05 -> 1e-06"
    )
    assert "weights changed" in said["twice/call=1/inputs/param.weight"]


def test_a_switch_that_changes_no_result_is_only_a_warning(tmp_path, old):
    model = build()
    model.blocks[0].act.inplace = False
    result = against(old, model, tmp_path, replay=False)
    assert result.passed and "inplace changed: True -> False" in numdiff.render(result)


def test_other_model_inputs_fail_as_inputs_unless_replayed(tmp_path, old):
    result = against(old, build(), tmp_path / "a", replay=False, run=lambda model: step(model, seed=5))
    assert unfolded(result) == ["(model)/call=1/inputs/input.0"]
    assert result.failures[0].verdict == "inputs"
    assert against(old, build(), tmp_path / "b", replay=True, run=lambda model: step(model, seed=5)).passed


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_never_fails_and_a_replay_of_it_passes(tmp_path, dtype, replay):
    new = build(dtype)
    in_halves(new.blocks[0].up) if dtype is torch.bfloat16 else reordered(new)
    result = compared(tmp_path, build(dtype), new, replay=replay)
    assert not result.failures and result.counts["close"], numdiff.render(result)
    assert result.passed or (dtype is torch.bfloat16 and not replay), numdiff.render(result)
    assert not replay or not any(each.cause == "accumulated_rounding" for each in result.findings)


def test_what_rounding_could_hide_is_said_with_the_advice_to_replay(tmp_path):
    def deep():
        torch.manual_seed(0)
        layers = [nn.Linear(64, 64) for _ in range(12)]
        for layer in layers:
            nn.init.normal_(layer.weight, std=0.25)
        return nn.Sequential(*(each for layer in layers for each in (layer, nn.Tanh()))).bfloat16()

    def run(model):
        model(torch.linspace(-1, 1, 2048).view(32, 64).bfloat16())

    in_halves((new := deep())[0])
    drifted = compared(tmp_path / "a", deep(), new, run)
    assert drifted.status == 2 and all("inputs_from=" in each.advice for each in drifted.unsettled)
    replayed = compared(tmp_path / "b", deep(), new, run, replay=True)
    assert replayed.passed and "uncovered" not in replayed.counts
    after(new[20], lambda y: y + 0.03 * y.flip(0))
    assert compared(tmp_path / "c", deep(), new, run).status == 2
    assert unfolded(compared(tmp_path / "d", deep(), new, run, replay=True)) == ["20/call=1/output"]


class Off(nn.Module):
    """It moves each element by a share of itself, up or down in turn."""

    def __init__(self, share):
        super().__init__()
        self._share = share

    def forward(self, x):
        return x * (1 + self._share * torch.tensor([1, -1]).repeat(len(x) // 2))


def off_by(folder, *shares, forward=None):
    def model(shares):
        made = nn.Sequential(*map(Off, shares))
        if forward:
            made.forward = lambda x: forward(made, x)
        return made

    return compared(folder, model([0] * len(shares)), model(shares), lambda model: model(torch.ones(64)))


def test_errors_that_are_each_excused_do_not_add_up_to_a_gross_one(tmp_path):
    result = off_by(tmp_path, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1)
    assert result.unsettled[0].id == "1/call=1/output" and unfolded(result) == ["4/call=1/output"]


@pytest.mark.parametrize(("drift", "error", "status"), [(1e-6, 5e-4, 2), (1e-6, 2e-3, 1), (1e-5, 2e-3, 2)])
def test_without_noise_an_error_fails_beyond_the_root_of_the_drift(tmp_path, drift, error, status):
    result = off_by(tmp_path, drift, error, error)
    assert result.status == status
    pointers = [each for each in result.warnings if "grows most at 1/call=1/output" in each]
    assert len(pointers) == (status == 2)


def test_one_large_flip_among_drifted_gradients_is_no_failure(tmp_path):
    def model(share, shift):
        made = nn.Sequential(nn.Identity(), nn.ReLU(), Off(0), Off(0))
        made[0].forward = lambda x: x + shift
        for layer, factor in ((made[2], 10), (made[3], 1)):  # Only their gradients are off.
            layer.forward = lambda x, k=factor: x.detach() + Off(k * share)(x - x.detach())
        return made

    def run(model):
        x = torch.ones(64).index_fill(0, torch.tensor(7), 0).requires_grad_()
        model(x).backward(torch.ones(64))

    result = compared(tmp_path, model(0, 0), model(1e-5, 1e-9), run)
    assert "1/call=1/grad.input.0" in [each.id for each in result.unsettled] and not result.failures


@pytest.mark.parametrize(("factor", "spike"), [(1.05, 0), (1.05, 1), (1.05, 1e3), (1, 1e3)])
def test_a_large_element_is_no_flip_and_hides_no_other_error(tmp_path, factor, spike):
    def model(drift, factor, spike):
        def forward(x):
            x = x.clone()
            x.register_hook(lambda gradient: factor * gradient + spike * (torch.arange(64) == 5))
            return x.clone()

        made = nn.Sequential(Off(drift), Off(0), Off(drift))
        made[1].forward = forward
        return made

    def run(model):
        model(torch.ones(64, requires_grad=True)).backward(torch.ones(64))

    result = compared(tmp_path, model(0, 1, 0), model(1e-6, factor, spike), run)
    assert unfolded(result) == ["1/call=1/grad.input.0"]


def test_a_long_half_precision_sum_does_not_excuse_an_unrelated_gradient(tmp_path):
    def model(order):
        torch.manual_seed(0)
        layer = nn.Linear(1, 8).bfloat16()
        layer.forward = lambda x: (
            x * layer.weight.T + (layer.bias.detach() + order(layer.bias - layer.bias.detach()))
        )
        return layer

    def run(model):
        x = torch.randn(1 << 16, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
        model(x).backward(x)

    result = compared(tmp_path, model(torch.clone), model(lambda bias: bias.flip(0)), run)
    assert unfolded(result) == ["(model)/call=1/grad.param.bias"]


def test_an_inconclusive_error_excuses_nothing_in_code_that_did_not_receive_it(tmp_path):
    def branches(model, x):
        shared = model[0](x)
        return model[1](shared), model[2](shared)

    result = off_by(tmp_path, 1e-5, 2e-3, 1e-2, forward=branches)
    assert result.unsettled[0].id == "1/call=1/output" and unfolded(result) == ["2/call=1/output"]


@both
@pytest.mark.parametrize("factor", [1, 1.05])
def test_a_half_precision_sum_in_another_order_is_no_fault_but_a_wrong_factor_is(tmp_path, factor, replay):
    def norm(parts, factor):
        layer = nn.LayerNorm(256).bfloat16()

        def forward(x):
            bias = layer.bias * factor  # It is zero, so this changes its gradient alone.
            return torch.cat([torch.layer_norm(each, [256], layer.weight, bias) for each in x.chunk(parts)])

        layer.forward = forward
        return layer

    def run(model):
        x, upstream = torch.randn(2, 64, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
        model(x).backward(upstream)

    result = compared(tmp_path, norm(1, 1), norm(2, factor), run, replay=replay)
    assert unfolded(result) == ["(model)/call=1/grad.param.bias"] * (factor != 1), numdiff.render(result)


@both
def test_a_dump_in_the_backward_pass_has_its_place_there(tmp_path, replay):
    def model(factor):
        def watch(output):
            output.register_hook(lambda gradient: numdiff.dump("seen", gradient * factor))

        after((made := build()).blocks[1].drop, watch)
        return made

    ids = [each.id for each in compared(tmp_path, model(1), model(2), replay=replay).findings]
    assert [id for id in ids if id.startswith("seen")] == ["seen/dump=1/dump"]
    assert ids.index("head/call=1/grad.input.0") < ids.index("seen/dump=1/dump")
    assert ids.index("seen/dump=1/dump") < ids.index("blocks.1.up/call=1/grad.input.0")


def test_a_cast_to_float32_does_not_narrow_the_reference(tmp_path):
    model, x = nn.Identity(), torch.linspace(0, 1, 50)
    model.forward = lambda x: x.float().exp().softmax(-1, dtype=torch.float32)
    new = compared(tmp_path, model, model, lambda model: model(x), replay=True).new
    entry = new.manifest.cases[0].reference.tensors["output"]
    assert torch.equal(load_file(tmp_path / "new" / entry.file)[entry.key], x.double().exp().softmax(-1))


def test_a_large_fault_shows_through_rounding(tmp_path, old):
    model = reordered(build())
    after(model.twice, lambda y: y * 1.001)
    assert against(old, model, tmp_path, replay=False).first_divergence == "twice/call=1/output"


@pytest.mark.parametrize("first", ["twice/call=1/output", "blocks.1.down/call=1/inputs/input.0"])
def test_replay_finds_a_fault_that_accumulated_rounding_would_hide(tmp_path, first):
    new = build(torch.bfloat16)
    in_halves(new.blocks[0].up)
    if first.startswith("twice"):
        after(new.twice, lambda y: y * 1.016)
    else:
        new.blocks[1].glue = lambda x: x * 0.508
    result = compared(tmp_path, build(torch.bfloat16), new, replay=True)
    assert result.first_divergence == first, numdiff.render(result)


def test_two_replays_of_one_recording_compare_and_others_are_refused(tmp_path, old):
    one, other = (recorded(build(), tmp_path / name, inputs_from=old) for name in "ab")
    assert numdiff.compare(one, other).passed
    with pytest.raises(numdiff.NumdiffError, match="replay of another recording"):
        numdiff.compare(recorded(build(), tmp_path / "c", depth=0), one)
    with pytest.raises(numdiff.NumdiffError, match="itself a replay"):
        recorded(build(), tmp_path / "d", inputs_from=one)


def test_a_call_that_no_longer_happens_is_missing(tmp_path, old):
    model = build()
    model.blocks[0].forward = lambda x, mask: {"hidden": x, "mask": mask}
    result = against(old, model, tmp_path, replay=False)
    assert result.first_divergence == "blocks.0.norm/call=1"
    assert result.failures[0].verdict == "missing"


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for seed in (1, 2):
        optimizer.zero_grad()
        x = torch.randn(4, 3, 6, 6, generator=torch.Generator().manual_seed(seed))
        with torch.autocast("cpu", enabled=model.autocast):
            loss = (model(x).float().square() + model(-x).float()).mean()
        loss.backward()
        optimizer.step()


def convolutions(*, autocast=False):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(64, 5)
    )
    model.autocast = autocast
    return model


@both
def test_a_backward_pass_precedes_the_next_step(tmp_path, replay):
    new = convolutions()
    after(new[1], WrongBackward.apply)
    result = compared(tmp_path, convolutions(), new, train, replay=replay)
    assert result.first_divergence == "1/call=2/grad.input.0", numdiff.render(result)
    assert {id.partition("/")[0] for id in unfolded(result)} == {"1"}


@pytest.mark.parametrize("autocast", [False, True])
def test_replayed_training_passes_and_leaves_the_model_as_it_would_be(tmp_path, autocast):
    old, new = convolutions(autocast=autocast), convolutions(autocast=autocast)
    result = compared(tmp_path, old, new, train, replay=True)
    assert result.passed, numdiff.render(result)
    assert "1/call=3/mutated.buffer.running_mean" in {each.id for each in result.findings}
    assert all(torch.equal(each, new.state_dict()[name]) for name, each in old.state_dict().items())


class Adding(nn.Sequential):
    def forward(self, x):
        x += self[0](x.clone())
        self[1](x)
        return x


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Flatten(), nn.ReLU(True), nn.Linear(12, 2)],
        lambda: [Adding(nn.Linear(4, 4), nn.ReLU(True)), nn.Linear(4, 2)],
        lambda: [nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)],
        lambda: [nn.LazyBatchNorm1d(), nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2))],
    ],
    ids=["a view changed in place", "an input changed in place", "attention", "lazy and parametrized"],
)
def test_a_replay_of_the_same_code_is_identical(tmp_path, layers):
    def made():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), *layers())

    def run(model):
        torch.manual_seed(1)
        model(torch.randn(2, 3, 4)).exp().sum().backward()

    result = compared(tmp_path, made(), made(), run, replay=True)
    assert list(result.counts) == ["identical"], numdiff.render(result)


class Cache:
    def __init__(self):
        self.keys = []


class Remembering(nn.Linear):
    def forward(self, x, cache):
        cache.keys.append(super().forward(x))
        return sum(cache.keys)


def test_an_object_that_the_module_changes_is_replayed_as_it_was(tmp_path):
    def decode(model):
        cache, x = Cache(), torch.ones(2, 8)
        with torch.inference_mode():
            for _ in range(3):
                x = model(x, cache)
        assert len(cache.keys) == 3

    model = Remembering(8, 8)
    assert compared(tmp_path, model, copy.deepcopy(model), decode, replay=True).counts == {"identical": 6}


def test_the_command_narrows_to_an_input_between_modules(tmp_path, old):
    first = "blocks.0.down/call=1/inputs/input.0"
    FAULTS[first](model := build())
    found = findings("compare", old, recorded(model, tmp_path), "--only", first, status=1)
    assert list(found) == [first]
    assert "own forward code of blocks.0" in str(found[first])
