"""Measuring how rounding grows through a model, and judging a plain recording by that."""

import io
import itertools
import logging
import queue
import random

import numpy as np
import pytest
import torch
from models import WrongBackward, recorded, unfolded
from torch import nn
from torch.nn.utils import prune

import numdiff
from numdiff.formats.opening import open_snapshot
from numdiff.judge.tolerance.model_noise import hold, score
from numdiff.recording.noise import measuring
from numdiff.recording.noise.tally import NoiseTally


def deep(device, *, reordered=False):
    """Return a model that amplifies rounding beyond the default limits."""
    torch.manual_seed(0)
    layers = [nn.Linear(64, 64) for _ in range(5)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=0.2)
    if reordered:
        first = layers[0]
        first.forward = lambda x: sum(
            (a @ b.T for a, b in zip(x.chunk(2, -1), first.weight.chunk(2, -1), strict=True)), first.bias
        )
    return nn.Sequential(*(each for layer in layers for each in (layer, nn.Tanh()))).to(
        device, torch.bfloat16
    )


def run(model):
    x, upstream = torch.randn(2, 32, 64, generator=torch.Generator().manual_seed(0)).to(model[0].weight)
    model(x).backward(upstream)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def old(device, tmp_path_factory):
    return recorded(deep(device), tmp_path_factory.mktemp("noise") / "old", run, noise=None)


def test_accumulated_rounding_passes_only_by_olds_noise(tmp_path, old, device):
    new = recorded(deep(device, reordered=True), tmp_path / "new", run)
    result = numdiff.compare(old, new)
    assert result.passed and "uncovered" not in result.counts, numdiff.render(result)
    assert any(each.assessment.noise_used for each in result.findings if each.assessment)
    assert "only a replay can see a fault that is no larger" in numdiff.render(result)
    swapped = numdiff.compare(new, old)
    assert swapped.status == 2 and "it was recorded with noise=False" in numdiff.render(swapped)


def one_element(y):
    return y + nn.functional.one_hot(torch.tensor(5), y.numel()).view(y.shape).to(y) * 2


@pytest.mark.parametrize(
    ("fault", "first"),
    [
        (lambda y: y * 1.05, "6/call=1/output"),
        (lambda y: y + 0.2 * y.flip(0), "6/call=1/output"),
        (one_element, "6/call=1/output"),
        (WrongBackward.apply, "6/call=1/grad."),
    ],
    ids=["a factor", "unrelated errors", "one element", "the backward pass"],
)
def test_a_fault_shows_through_accumulated_rounding(tmp_path, old, device, fault, first):
    model = deep(device, reordered=True)
    model[6].register_forward_hook(lambda module, args, output: fault(output))
    result = numdiff.compare(old, recorded(model, tmp_path, run))
    assert result.status == 1 and all(id.startswith(first) for id in unfolded(result)), numdiff.render(result)


def test_noise_that_could_hide_any_fault_is_inconclusive(tmp_path):
    def model(shift):
        made = nn.Sequential(nn.Identity(), nn.Identity())
        made[0].forward, made[1].forward = (lambda x: x / 3 + shift), (lambda x: (x * 1e6).sin())
        return made

    def run(model):
        model(torch.linspace(1, 9, 512))

    old, new = recorded(model(0), tmp_path / "a", run, noise=True), recorded(model(2e-7), tmp_path / "b", run)
    first = numdiff.compare(old, new).unsettled[0]
    assert first.id == "1/call=1/output" and "could hide any fault" in first.reason


@pytest.mark.parametrize("seed", range(5))
def test_a_larger_error_never_uses_less_of_its_limit(seed):
    old, one, other = np.random.default_rng(seed).standard_normal((3, 1000))
    noise = score([(old, old + 1e-3 * one)], 0.5).deviation
    used = [hold(score([(old, old + size * other)], 0.5), noise).used for size in np.geomspace(1e-3, 1e3, 13)]
    assert used == sorted(used) and used[0] < 1 < used[2]


@pytest.mark.parametrize(
    ("shared", "counts", "largest"), [(1, (2, 4, 6), 1.0), (1, (1, 1, 1), 0.0), (4096, (2, 4, 6), None)]
)
def test_what_all_runs_share_is_no_noise(tmp_path, shared, counts, largest):
    path = recorded(nn.Identity(), tmp_path, lambda model: model(torch.ones(4096)))
    snapshot = open_snapshot(path)
    results, tally = snapshot.manifest.cases[0].backends[""], NoiseTally(snapshot.store, {})
    for count in counts:
        moved = torch.ones(4096)
        moved[:shared] = moved[1:count] = 2
        tally.add(results, "output", moved)
    noise = tally.noise(results, "output")
    assert (noise and noise.local) == largest


class Stateful(nn.Module):
    """It changes everything that a forward pass plausibly could."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()
        self.calls, self.history, self.cache = 0, [], {"sum": torch.zeros(4)}
        self.generator = torch.Generator().manual_seed(3)

    def forward(self, x, written):
        self.calls += 1
        self.drawn = torch.rand(4, generator=self.generator)
        x = x.add_(random.random() + np.random.rand())
        y = self.drop(self.norm(self.linear(x)))
        self.history.append(y.detach())
        self.cache["sum"] += y.detach().sum(0)
        written.append(y.detach())
        return y


def test_the_users_own_run_is_not_disturbed(tmp_path):
    def final(record):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        model, x, written, seen = Stateful(), torch.randn(8, 4), [], []
        model.linear.register_forward_hook(lambda module, args, output: seen.append(output.detach()))
        model.linear.weight.register_hook(seen.append)
        with numdiff.record(model, tmp_path) if record else torch.enable_grad():
            model(x, written).square().sum().backward()
            later = model(x.clone(), written)
        later.sum().backward()  # Its graph outlives the block.
        draws = torch.rand(1), torch.rand(1, generator=model.generator), random.random(), np.random.rand()
        gradients = [each.grad for each in model.parameters()]
        return model.state_dict(), gradients, model.calls, model.history, model.cache, x, written, seen, draws

    torch.testing.assert_close(final(True), final(False), rtol=0, atol=0)
    manifest = numdiff.compare(tmp_path, tmp_path).old.manifest
    assert "no_noise" not in manifest.request
    assert manifest.cases[0].backends[""].tensors["output"].model_noise.total.mean > 0


def test_a_block_that_cannot_be_measured_is_still_recorded_and_says_why(tmp_path, monkeypatch):
    def why(model, name, **options):
        path = recorded(model, tmp_path / name, lambda model: model(torch.ones(2, 4) / 3), **options)
        return numdiff.compare(path, path).old.manifest.request.get("no_noise")

    once, batches = nn.Identity(), [3.0]
    once.forward = lambda x: x * batches.pop()
    assert "raised an exception when it ran again (IndexError" in why(once, "once", noise=None)
    (hooked := nn.Tanh()).register_forward_hook(lambda module, args, output: output / 3)
    assert "hooks" in why(hooked, "hooked", noise=None)
    assert why(prune.identity(nn.Linear(4, 4), "weight"), "pruned", noise=None) is None
    for limit in ("MOST_ELEMENTS_ON_A_CPU", "MOST_RECORDED_ELEMENTS", "MOST_OPERATORS"):
        with monkeypatch.context() as patch:
            patch.setattr(measuring, limit, 0)
            assert "over the budget" in why(nn.Tanh(), limit, noise=None)
            assert why(hooked, f"{limit} lifted", noise=True) is None


class Doing(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.linear, self.effect = nn.Linear(4, 4), effect
        self.unused = iter([])  # No code names it, so it does not matter.

    def forward(self, x, *arguments):
        self.effect(*arguments)
        return self.linear(x)


def why_no_noise(model, path, *arguments, noise=None):
    recorded(model, path, lambda model: model(torch.ones(2, 4) / 3, *arguments), noise=noise)
    return open_snapshot(str(path)).manifest.request.get("no_noise")


CALLS = 0


def count_call():
    global CALLS
    CALLS += 1


def test_state_outside_the_model_is_put_back(tmp_path, capsys, caplog):
    class Statistics:
        calls = 0

    before, calls, other, generator = CALLS, 0, nn.Identity(), np.random.default_rng(0)
    listed, long, unique, array, tensor, given = [], [0] * 5000, set(), np.zeros(1), torch.zeros(1), []
    other.calls = 0

    def effect(callback):
        nonlocal calls
        count_call()
        calls += 1
        Statistics.calls += 1
        other.calls += 1
        array[0] += 1
        tensor.numpy()[0] += 1
        for add in (listed.append, long.append, unique.add, callback):
            add(generator.random())
        print("printed")
        logging.getLogger("user").warning("logged")

    assert why_no_noise(Doing(effect), tmp_path, given.append) is None
    assert [CALLS - before, calls, Statistics.calls, other.calls, array[0], tensor.item()] == [1] * 6
    assert [len(listed), len(long) - 5000, len(unique), len(given)] == [1] * 4
    assert generator.random() == np.random.default_rng(0).random(5)[-1]
    logging.getLogger("user").warning("later")
    assert capsys.readouterr().out == "printed\n" and caplog.messages == ["logged", "later"]


def test_a_model_with_a_lasting_effect_runs_again_only_on_request(tmp_path):
    counter, file, items, norm = itertools.count(), io.StringIO(), queue.Queue(), nn.BatchNorm1d(1)
    log = tmp_path / "log"
    assert "an iterator" in why_no_noise(Doing(next), tmp_path / "argument", (each for each in [1]))
    for name, effect in {
        "a count": lambda: next(counter),
        "a StringIO": lambda: file.write("x"),
        "a Queue": lambda: items.put(1),
        "write a file": lambda: log.write_text(log.read_text() + "x" if log.exists() else "x"),
        "a module outside it": lambda: norm(torch.ones(2, 1)),
    }.items():
        assert name in why_no_noise(Doing(effect), tmp_path / name)
    assert [next(counter), file.tell(), items.qsize(), len(log.read_text()), norm.num_batches_tracked] == [
        1
    ] * 5
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert "global module hook" in why_no_noise(nn.Tanh(), tmp_path / "hook")
    assert why_no_noise(Doing(lambda: next(counter)), tmp_path / "asked", noise=True) is None


def test_a_backward_pass_after_the_block_may_use_what_the_model_wrote_in_place(tmp_path):
    model, scale, x = nn.Identity(), torch.zeros(4), torch.ones(4, requires_grad=True)
    model.forward = lambda x: x * scale.add_(2)
    with numdiff.record(model, tmp_path):
        y = model(x)
    y.sum().backward()
    assert x.grad.tolist() == [2] * 4


def normed_twice(shift):
    """Return a model whose second running mean is 0 but for rounding, unless the first norm's mean is shifted."""
    model = nn.Sequential(nn.BatchNorm1d(8), nn.BatchNorm1d(8, momentum=1.0))
    first = model[0].forward
    model[0].forward = lambda x: first(x) + shift
    return model


@pytest.mark.parametrize(
    ("shift", "noise", "status"), [(3e-6, None, 0), (3e-6, False, 2), (1e-2, None, 1), (1e-2, False, 1)]
)
def test_a_running_mean_of_centred_values_is_judged_at_the_scale_of_those(tmp_path, shift, noise, status):
    def twice(model):
        for x in torch.randn(2, 4096, 8, generator=torch.Generator().manual_seed(0)):
            model(x)

    old = recorded(normed_twice(0), tmp_path / "old", twice, noise=noise)
    result = numdiff.compare(old, recorded(normed_twice(shift), tmp_path / "new", twice))
    assert result.status == status, numdiff.render(result)


def test_a_small_buffer_that_is_no_rounding_noise_fails_when_it_changes(tmp_path):
    def model(factor):
        made = nn.Sequential(nn.Tanh(), nn.Identity())
        made[0].forward = lambda x: x.tanh() * (1 + 2e-7 * (factor != 1))
        made[1].register_buffer("scale", torch.zeros(8))
        made[1].forward = lambda x: x + made[1].scale.copy_(1e-8 * factor * x.abs().amax(0))
        return made

    def once(model):
        model(torch.randn(64, 8, generator=torch.Generator().manual_seed(0)))

    old = recorded(model(1), tmp_path / "old", once, noise=None)
    result = numdiff.compare(old, recorded(model(2), tmp_path / "new", once))
    assert unfolded(result) == ["1/call=1/mutated.buffer.scale"]
