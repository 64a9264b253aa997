"""Recording an optimizer's steps. Each fault is planted inside the step, so its settings do not give it away."""

import copy

import pytest
import torch
from models import unfolded
from torch import nn

import numdiff

both = pytest.mark.parametrize("replay", [False, True])
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FIRST = "weight/optimizer_step={}/update"


def layer(dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    return nn.Linear(32, 32).to(device, dtype)


def backward(model, seed):
    x = torch.randn(16, 32, generator=torch.Generator().manual_seed(seed)).to(model.weight)
    model(x).float().square().mean().backward()


def train(model, optimizer, steps=3):
    for seed in range(steps):
        optimizer.zero_grad()
        backward(model, seed)
        optimizer.step()


def trained(path, make, dtype=torch.float32, device="cpu", loop=train, **options):
    optimizer = make((model := layer(dtype, device)).parameters())
    with numdiff.record(model, path, optimizer=optimizer, **{"noise": False} | options):
        loop(model, optimizer)
    return path


def adamw(change=None, at=(2,), **options):
    """Return a maker of an AdamW that secretly uses other settings in some of its steps."""

    class Faulty(torch.optim.AdamW):
        steps = 0

        def step(self):
            self.steps += 1
            settings = dict(group := self.param_groups[0])
            group.update(change if change and self.steps in at else {})
            super().step()
            group.update(settings)

    return lambda parameters: Faulty(parameters, **{"lr": 3e-4, "weight_decay": 0.1} | options)


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module", params=[torch.float32, torch.bfloat16], ids=str)
def against_plain(request, device, tmp_path_factory):
    dtype, folder = request.param, tmp_path_factory.mktemp("steps")
    old = trained(folder / "old", adamw(foreach=False), dtype, device, noise=True)

    def compare(make, replay):
        new = trained(folder / "new", make, dtype, device, inputs_from=old if replay else None, force=True)
        return numdiff.compare(old, new)

    return compare


@both
def test_fused_adamw_passes_against_plain(against_plain, replay):
    result = against_plain(adamw(fused=True), replay)
    assert result.passed, numdiff.render(result)
    assert sum(each.name == "update" and each.passed for each in result.findings) == 6
    assert sum("setting fused changed" in text for text in result.warnings) == 1
    assert "uncovered" not in result.counts


@both
@pytest.mark.parametrize(("beta", "passes"), [(torch.tensor(0.999).item(), True), (0.9989, False)])
def test_a_beta_may_be_rounded_to_float32_as_cuda_does_but_no_further(tmp_path, beta, passes, replay):
    old = trained(tmp_path / "old", adamw(), noise=not replay)
    new = trained(
        tmp_path / "new", adamw({"betas": (0.9, beta)}, (1, 2, 3)), inputs_from=old if replay else None
    )
    assert (result := numdiff.compare(old, new)).status == (0 if passes else 1), numdiff.render(result)


FAULTS = {
    "no update": {"lr": 0.0},
    "twice the rate": {"lr": 6e-4},
    "the other way": {"lr": -3e-4},
    "another first beta": {"betas": (0.8, 0.999)},
    "another second beta": {"betas": (0.9, 0.95)},
    "no bias correction": {"lr": 3e-4 * (1 - 0.9**2) / (1 - 0.999**2) ** 0.5},
}


@both
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_at_its_step(against_plain, fault, replay):
    result = against_plain(adamw(FAULTS[fault], fused=True), replay)
    assert result.status == 1 and unfolded(result), numdiff.render(result)
    assert all("/optimizer_step=2/" in id for id in unfolded(result)), numdiff.render(result)


def test_a_changed_setting_is_named_once_but_its_type_does_not_matter(against_plain):
    result = against_plain(adamw(betas=(0.9, 0.95)), False)
    assert unfolded(result) == ["weight/optimizer_step=1/inputs/setting.betas.1"]
    assert result.failures[0].reason == "the optimizer's setting betas.1 changed: 0.999 -> 0.95"
    assert against_plain(adamw(lr=torch.tensor(3e-4), fused=True), False).passed


def test_a_step_that_is_left_out_is_missing(tmp_path):
    old = trained(tmp_path / "old", adamw())
    new = trained(tmp_path / "new", adamw(), loop=lambda *both: (train(*both, 2), backward(both[0], 2)))
    assert "weight/optimizer_step=3" in [each.id for each in numdiff.compare(old, new).failures]
    with numdiff.record(model := layer(), tmp_path / "unwatched", noise=False):
        train(model, adamw()(model.parameters()))
    assert "optimizer=..." in numdiff.compare(old, tmp_path / "unwatched").warnings[0]


def test_without_noise_an_update_of_another_size_still_fails(tmp_path):
    old = trained(tmp_path / "old", adamw(foreach=False), torch.bfloat16)
    new = trained(tmp_path / "new", adamw({"lr": 6e-4}, fused=True), torch.bfloat16)
    assert numdiff.compare(old, new).first_divergence == FIRST.format(2)


def test_adam_may_step_either_way_on_a_gradient_within_its_noise_of_zero(tmp_path):
    def record(name, shift):
        model = nn.Sequential(nn.Linear(1, 8), nn.Identity())
        nn.init.ones_(model[0].weight), nn.init.ones_(model[0].bias)
        model[1].forward = lambda x: x * torch.tensor([1e-7 + shift, *range(1, 8)]) / 3
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-12)
        with numdiff.record(model, tmp_path / name, optimizer=optimizer):
            model(torch.ones(1, 1)).sum().backward()
            optimizer.step()
        return tmp_path / name

    result = numdiff.compare(record("old", 0), record("new", -2e-7))
    assert result.passed, numdiff.render(result)
    turned = next(each for each in result.findings if each.id == "0.bias/optimizer_step=1/update")
    assert turned.assessment.max_abs_error == pytest.approx(2e-3, rel=0.01)


def test_a_gradient_that_is_changed_before_the_step_is_blamed_there(tmp_path):
    def clipping(limit):
        def loop(model, optimizer):
            backward(model, 0)
            nn.utils.clip_grad_norm_(model.parameters(), limit)
            optimizer.step()

        return loop

    old, new = (trained(tmp_path / str(each), adamw(), loop=clipping(each)) for each in (0.01, 0.02))
    assert numdiff.compare(old, new).first_divergence == "weight/optimizer_step=1/inputs/gradient"


def with_schedule(model, optimizer):
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(2):
        train(model, optimizer, 1)
        schedule.step()


def with_closure(model, optimizer):
    for seed in range(2):
        optimizer.step(lambda seed=seed: (optimizer.zero_grad(), backward(model, seed))[1])


def with_overflow(model, optimizer):
    scaler = torch.amp.GradScaler(model.weight.device.type)
    for size in (1.0, float("inf"), 2.0):
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(2, 32).to(model.weight)).sum() * size).backward()
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("loop", [with_schedule, with_closure, with_overflow])
def test_the_users_own_training_is_not_disturbed(tmp_path, loop, device):
    def final(**options):
        optimizer = torch.optim.Adam((model := layer(device=device)).parameters(), fused=True)
        with numdiff.record(model, **options, optimizer=optimizer) if options else torch.enable_grad():
            loop(model, optimizer)
        return copy.deepcopy([model.state_dict(), model.weight.grad, optimizer.state_dict()["state"]])

    expected, old, new = final(), tmp_path / "old", tmp_path / "new"
    for options in ({"path": old}, {"path": new, "inputs_from": old}):
        torch.testing.assert_close(final(**options), expected, rtol=0, atol=0)
    result = numdiff.compare(old, new)
    assert [each.verdict for each in result.findings if each.name == "update"] == ["identical"] * 4


def test_a_replay_runs_the_step_on_olds_gradients(tmp_path):
    def on_other_data(model, optimizer):
        for seed in (7, 8, 9):
            optimizer.zero_grad()
            backward(model, seed)
            optimizer.step()

    old = trained(tmp_path / "old", adamw())
    result = numdiff.compare(old, trained(tmp_path / "new", adamw(), loop=on_other_data, inputs_from=old))
    assert list(result.counts) == ["identical"], numdiff.render(result)


@pytest.mark.parametrize(("scale", "first", "status"), [(1.0, 0, 0), (1.0, 7, 0), (0.5, 0, 1), (0.5, 7, 2)])
def test_a_replay_does_not_overlook_a_hook_that_changes_the_step(tmp_path, scale, first, status):
    def hooked(parameters):
        weight, _ = parameters = list(parameters)
        (optimizer := adamw()(parameters)).register_step_post_hook(lambda *_: weight.data.mul_(scale))
        return optimizer

    def on_batch(seed):
        return lambda model, optimizer: (backward(model, seed), optimizer.step())

    old = trained(tmp_path / "old", adamw(), loop=on_batch(0))
    new = trained(tmp_path / "new", hooked, loop=on_batch(first), inputs_from=old)
    assert (result := numdiff.compare(old, new)).status == status, numdiff.render(result)


def test_a_replay_blames_no_step_for_a_fault_in_a_module(tmp_path):
    def faulty(model, optimizer):
        model.register_forward_hook(lambda module, args, output: output * 1.01)
        train(model, optimizer)

    old = trained(tmp_path / "old", adamw())
    result = numdiff.compare(old, trained(tmp_path / "new", adamw(), loop=faulty, inputs_from=old))
    assert {each.kernel for each in result.failures} == {"(model)"}


def test_what_is_no_optimizer_or_cannot_be_replayed_is_refused_before_the_block(tmp_path):
    with pytest.raises(numdiff.NumdiffError, match="or a list of them, not a str"):
        trained(tmp_path / "a", lambda parameters: "adam")
    with pytest.raises(numdiff.NumdiffError, match="LBFGS"):
        trained(tmp_path / "b", torch.optim.LBFGS, inputs_from=trained(tmp_path / "old", adamw()))
    assert [each.name for each in tmp_path.iterdir()] == ["old"]


@both
def test_an_update_that_only_new_makes_fails(tmp_path, replay):
    def once_more(model, optimizer):
        train(model, optimizer)
        optimizer.step()

    def with_frozen_bias(model, optimizer):
        model.bias.requires_grad_(False)
        train(model, optimizer)

    for loops, first in [
        ((train, once_more), "weight/optimizer_step=4"),
        ((with_frozen_bias, train), "bias/optimizer_step=1"),
    ]:
        old = trained(tmp_path / "old", adamw(), loop=loops[0], force=True)
        source = old if replay else None
        new = trained(tmp_path / "new", adamw(), loop=loops[1], inputs_from=source, force=True)
        result = numdiff.compare(old, new)
        assert result.first_divergence == first
        assert "new updates the weight in this step, and old does not" in numdiff.render(result)


def test_a_longer_run_and_steps_that_old_did_not_watch_are_only_added(tmp_path):
    new = trained(tmp_path / "new", adamw())
    shorter = trained(tmp_path / "shorter", adamw(), loop=lambda *both: train(*both, steps=2))
    optimizer = adamw()((model := layer()).parameters())
    with numdiff.record(model, tmp_path / "unwatched", noise=False):
        train(model, optimizer)
    for old in (shorter, tmp_path / "unwatched"):
        result = numdiff.compare(old, new)
        assert result.passed and result.counts["added"]


def test_the_report_says_how_far_updates_that_pass_are_apart(tmp_path):
    old = trained(tmp_path / "old", adamw(foreach=False), torch.bfloat16, noise=True)
    result = numdiff.compare(old, trained(tmp_path / "new", adamw(fused=True), torch.bfloat16))
    assert result.passed and "rounding explains that updates differ by up to" in numdiff.render(result)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_update_that_only_new_makes_fails_even_if_none_of_it_is_finite(tmp_path, value):
    def spoiled(model, optimizer):
        train(model, optimizer)
        for each in model.parameters():
            each.grad.fill_(value)
        optimizer.step()

    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.1)

    result = numdiff.compare(trained(tmp_path / "old", sgd), trained(tmp_path / "new", sgd, loop=spoiled))
    assert result.first_divergence == "weight/optimizer_step=4"
