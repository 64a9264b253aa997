"""Over random recordings, a gross change to any stored number never gives exit status 0."""

import json
import random
import shutil
from dataclasses import asdict

import pytest
import torch
from models import recorded
from safetensors.torch import load_file, save_file
from torch import nn

import numdiff
from numdiff.capture.tensors import to_array
from numdiff.snapshot.integrity import digest
from numdiff.snapshot.summary import summarise

WIDTH = 8
LAYERS = [nn.Tanh, nn.ReLU, lambda: nn.LayerNorm(WIDTH), lambda: nn.BatchNorm1d(WIDTH)]


class State:
    last = None


class Model(nn.Module):
    def __init__(self, seed, rounded):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.rounding = nn.Embedding(10, WIDTH), nn.Identity()
        self.body = nn.Sequential(nn.Linear(WIDTH, WIDTH), LAYERS[seed % len(LAYERS)]())
        self.rounding.forward = (lambda x: x / 3 * 3) if rounded else (lambda x: x * 1)

    def forward(self, tokens, state):
        hidden = self.body(self.rounding(self.embed(tokens)))
        state.last = hidden.detach().mean(0)
        return hidden


def train(model):
    optimizer, state, tokens = torch.optim.SGD(model.parameters(), lr=0.01), State(), torch.arange(10)
    for _ in range(2):
        hidden = model(tokens, state)
        hidden.sin().sum().backward()
        optimizer.step()
        tokens = tokens.roll(1)


def change(folder, choose, *, by_hand):
    """Move one element of one tensor far away: in its file alone, or as if the model had computed it."""
    manifest = json.loads((folder / "manifest.json").read_text())
    places = [
        (f"{case['kernel']}/{case['key']}/{name}", entry)
        for case in manifest["cases"]
        for run in (case["inputs"], case["backends"][""], case.get("reference", {}) if by_hand else {})
        for name, entry in run.get("tensors", {}).items()
    ]
    place, entry = choose.choice(places)
    tensor = load_file(folder / entry["file"])[entry["key"]].clone()
    tensor.view(-1)[choose.randrange(tensor.numel())] += 10 * (tensor.abs().max() + 1)
    if not by_hand:
        array = to_array(tensor)
        entry.update(file=f"{choose.getrandbits(64)}.safetensors", digest=digest(array))
        entry["summary"] = asdict(summarise(array))
        (folder / "manifest.json").write_text(json.dumps(manifest))
    save_file({entry["key"]: tensor}, folder / entry["file"])
    return place


@pytest.mark.parametrize("seed", range(8))
def test_a_gross_change_never_passes(tmp_path, seed):
    choose, replay, rounded = random.Random(seed), seed >= 4, seed % 3 != 0
    dtype = torch.bfloat16 if seed % 2 and (replay or not rounded) else torch.float32
    old = recorded(Model(seed, False).to(dtype), tmp_path / "old", train)
    new = recorded(
        Model(seed, rounded).to(dtype), tmp_path / "new", train, inputs_from=old if replay else None
    )
    assert (result := numdiff.compare(old, new)).passed, numdiff.render(result)
    for count in (1, 1, 1, 1, 1, 1, 2, 5):
        sides, by_hand, side = [old, new], choose.random() < 0.5, choose.randrange(2)
        sides[side] = shutil.copytree(sides[side], tmp_path / "changed")
        by_hand = by_hand or (replay and side == 0)  # A replay ran on what old held at that time.
        places = [change(sides[side], choose, by_hand=by_hand) for _ in range(count)]
        assert numdiff.compare(*sides).status != 0, (places, side, by_hand)
        shutil.rmtree(sides[side])
