"""Faults in what runs between a model's calls: an optimizer, a choice of tokens, and writes into a cache."""

import json
import threading
from dataclasses import dataclass

import pytest
import torch
from models import compared, recorded, unfolded
from torch import nn

import numdiff

both = pytest.mark.parametrize("replay", [False, True])


class Gelu(nn.Module):
    def __init__(self, rounded):
        super().__init__()
        self._rounded = rounded

    def forward(self, x):
        return 0.5 * x * (1 + torch.erf(x * 2**-0.5)) if self._rounded else nn.functional.gelu(x)


def trained(dtype, *, rounded=False, norm=False, **options):
    torch.manual_seed(0)
    middle = [nn.BatchNorm1d(32)] if norm else []
    model = nn.Sequential(nn.Linear(32, 32), *middle, Gelu(rounded), nn.Linear(32, 32)).to(dtype)
    model._optimizer = torch.optim.AdamW(model.parameters(), **{"lr": 3e-4, **options})
    return model


def train(model, steps=3):
    for x in torch.randn(steps, 16, 32, generator=torch.Generator().manual_seed(1)):
        model(x.to(model[0].weight.dtype)).square().mean().backward()
        model._optimizer.step()
        model._optimizer.zero_grad()


@pytest.mark.parametrize(
    ("lr", "rounded", "replay"), [(0, False, False), (0, True, True), (6e-4, True, False)]
)
def test_an_update_of_another_size_fails_however_small_it_is_beside_the_weight(tmp_path, lr, rounded, replay):
    old, new = trained(torch.bfloat16), trained(torch.bfloat16, rounded=rounded, lr=lr)
    result = compared(tmp_path, old, new, lambda model: train(model, 2), replay=replay)
    assert "updated differently" in result.failures[0].reason, numdiff.render(result)


def test_another_optimizer_never_passes(tmp_path):
    old = recorded(trained(torch.float32, weight_decay=0.1), tmp_path / "old", train)
    changes = {1: {"weight_decay": 0}, 2: {"weight_decay": 0.1, "betas": (0.9, 0.95)}}
    for status, options in changes.items():
        new = recorded(trained(torch.float32, **options), tmp_path / str(status), train, inputs_from=old)
        result = numdiff.compare(old, new)
        assert result.status == status and all("optimizer" in each.advice for each in result.unsettled)


@pytest.mark.parametrize(("dtype", "norm"), [(torch.float32, True), (torch.bfloat16, False)])
def test_training_with_other_rounding_never_fails_and_its_replay_passes(tmp_path, dtype, norm):
    old = recorded(trained(dtype, norm=norm), tmp_path / "old", train)
    plain = numdiff.compare(old, recorded(trained(dtype, rounded=True, norm=norm), tmp_path / "plain", train))
    assert not plain.failures, numdiff.render(plain)
    new = recorded(trained(dtype, rounded=True, norm=norm), tmp_path / "replay", train, inputs_from=old)
    assert (result := numdiff.compare(old, new)).passed, numdiff.render(result)


class Generating(nn.Module):
    def __init__(self, dtype, rounded, pick):
        super().__init__()
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Embedding(50, 32), Gelu(rounded), nn.Linear(32, 50)).to(dtype)
        self._pick = pick

    def forward(self):
        tokens = torch.tensor([5, 17, 3])
        with torch.no_grad():
            for _ in range(3):
                tokens = torch.cat([tokens, self._pick(self.model(tokens)[-1])[None]])
        return tokens


def generated(folder, dtype, pick, *, replay, wrapped=False):
    for name, loop in (
        ("old", Generating(dtype, False, torch.argmax)),
        ("new", Generating(dtype, True, pick)),
    ):
        source = folder / "old" if replay and name == "new" else None
        with numdiff.record(loop if wrapped else loop.model, folder / name, inputs_from=source):
            loop()
    return numdiff.compare(folder / "old", folder / "new")


@both
def test_float32_rounding_does_not_excuse_a_wrong_token(tmp_path, replay):
    assert generated(tmp_path / "a", torch.float32, torch.argmax, replay=replay).passed
    result = generated(tmp_path / "b", torch.float32, torch.argmin, replay=replay)
    assert unfolded(result) == ["(model)/call=2/inputs/input.0"]


@both
def test_a_token_that_rounding_may_have_flipped_is_settled_by_replaying_the_loop(tmp_path, replay):
    result = generated(tmp_path, torch.bfloat16, torch.argmin, replay=replay)
    assert result.status == 2 and "module that holds the model" in result.unsettled[0].advice
    for pick, status in ((torch.argmax, 0), (torch.argmin, 1)):
        settled = generated(tmp_path / str(status), torch.bfloat16, pick, replay=True, wrapped=True)
        assert settled.status == status, numdiff.render(settled)


class Plain:
    def __init__(self):
        self.lock, self.keys = threading.Lock(), torch.zeros(1, 8)


class Slotted:
    __slots__ = ("keys",)

    def __init__(self):
        self.keys = torch.zeros(1, 8)


@dataclass
class Fields:
    keys: torch.Tensor


def append(cache, key):
    cache.keys = torch.cat([cache.keys, key])


# How to make each kind of cache, write to it and read it.
CACHES = {
    "attribute": (Plain, append, lambda cache: cache.keys),
    "slot": (Slotted, append, lambda cache: cache.keys),
    "dataclass": (lambda: Fields(torch.zeros(1, 8)), append, lambda cache: cache.keys),
    "in place": (Plain, lambda cache, key: cache.keys.add_(key), lambda cache: cache.keys),
    "list": (list, list.append, torch.cat),
    "dict": (dict, lambda cache, key: cache.update(keys=key), lambda cache: cache["keys"]),
}


class Writer(nn.Linear):
    def forward(self, x, cache):
        key = super().forward(x)
        self._write(cache, key * self._factor)
        return key


class Reader(nn.Module):
    def __init__(self, kind, factor=1):
        super().__init__()
        torch.manual_seed(0)
        self.writer = Writer(8, 8)
        (self._make, self.writer._write, self._read), self.writer._factor = CACHES[kind], factor

    def forward(self, x, cache):
        return self.writer(x, cache) + self._read(cache).sum(0)


def decode(model):
    cache = model._make()
    with torch.no_grad():
        for x in torch.eye(8)[:2, None]:
            model(x, cache)
    return model._read(cache)


@pytest.mark.parametrize("kind", CACHES)
def test_a_replay_blames_a_wrong_write_on_the_module_that_made_it(tmp_path, kind):
    old, model = recorded(Reader(kind), tmp_path / "old", decode), Reader(kind)
    with numdiff.record(model, tmp_path / "same", inputs_from=old):
        assert torch.equal(decode(model), decode(Reader(kind)))
    assert list(numdiff.compare(old, tmp_path / "same").counts) == ["identical"]
    result = numdiff.compare(old, recorded(Reader(kind, 0.5), tmp_path / "new", decode, inputs_from=old))
    assert {(each.kernel, each.name[:14]) for each in result.failures} == {("writer", "mutated.held.1")}


@both
def test_a_write_that_is_left_out_fails(tmp_path, replay):
    new = Reader("attribute")
    new.writer._write = lambda cache, key: None
    result = compared(tmp_path, Reader("attribute"), new, decode, replay=replay)
    assert (result.failures[0].id, result.failures[0].verdict) == (
        "writer/call=1/mutated.held.1.keys",
        "mutation",
    )


def test_a_cache_that_the_model_keeps_is_left_alone_by_a_replay(tmp_path):
    def model():
        made = Reader("attribute")
        made._cache = Plain()
        made.forward = lambda x, cache: made.writer(x, made._cache)
        return made

    old, new = model(), model()
    assert compared(tmp_path, old, new, decode, replay=True).passed
    assert torch.equal(old._cache.keys, new._cache.keys)


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (0.5, 1)])
def test_a_recording_without_writes_is_compared_by_what_the_next_call_is_given(tmp_path, factor, status):
    old = recorded(Reader("attribute"), tmp_path / "old", decode)
    manifest = json.loads((old / "manifest.json").read_text())
    del manifest["request"]["argument_writes"]
    for case in manifest["cases"]:
        del case["backends"][""]["tensors"]["mutated.held.1.keys"]
    (old / "manifest.json").write_text(json.dumps(manifest))
    new = recorded(Reader("attribute", factor), tmp_path / "new", decode, inputs_from=old)
    assert numdiff.compare(old, new).status == status
