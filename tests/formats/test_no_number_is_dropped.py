"""Over random files of every format, a gross change to any stored number never passes, and rounding always does.

For a longer run: NUMDIFF_FUZZ=ROUNDS[:SEED] pytest tests/formats/test_no_number_is_dropped.py
"""

import argparse
import base64
import collections
import decimal
import functools
import gzip
import io
import json
import os
import pickle
import random
import shutil
import zipfile

import numpy as np
import pytest
import torch
from safetensors.numpy import save as safetensors_bytes
from tensor_files import Reduces

import numdiff

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
ROUNDS, _, SEED = os.environ.get("NUMDIFF_FUZZ", "2").partition(":")
Pair = collections.namedtuple("Pair", "first second")


class Subclass(torch.Tensor):
    pass


class Numbers:
    """Draws a file's structure and numbers from a seed. Each draw of numbers is a slot, which can be made wrong."""

    def __init__(self, seed, wrong=(), rounded=False):
        self.rng, self.wrong, self.rounded, self.slots = random.Random(seed), wrong, rounded, 0

    def _is_wrong(self):
        self.slots += 1
        return self.slots - 1 in self.wrong

    def array(self, dtype="f4", exact=False):
        """With ``exact``, it is stored where numdiff cannot measure it, so it is never rounded."""
        values = np.array([self.rng.uniform(1, 9) for _ in range(6)]).astype(dtype)
        place, factor = self.rng.randrange(6), self.rng.choice([-1, 3, 12])
        if self.rounded and not exact and values.dtype.kind == "f":
            values[::2] = np.nextafter(values[::2], values[::2] * 2)
        if self._is_wrong():
            values[place] *= factor
        return values.reshape(2, 3)

    def tensor(self, dtype="f4"):
        return torch.from_numpy(self.array(dtype))

    def real(self, exact=False):
        value = self.rng.uniform(1, 9) * (3 if self._is_wrong() else 1)
        return float(np.nextafter(value, 99)) if self.rounded and not exact else value

    def whole(self):
        return self.rng.randrange(1, 9) + 50 * self._is_wrong()

    def flags(self):
        return np.arange(6).reshape(2, 3) == self.rng.randrange(3) + 3 * self._is_wrong()

    def raw(self):
        return self.array(exact=True).tobytes()


def tagged(holder, **attributes):
    vars(holder).update(attributes)
    return holder


def records(n):
    array = np.zeros((2, 3), [("a", "i2"), ("inner", [("b", ">f8")]), ("when", "m8[s]")], n.rng.choice("CF"))
    array["a"], array["inner"]["b"], array["when"] = n.array("i2"), n.array("f8"), n.array("i8")
    return array


def module(n):
    layer = torch.nn.LayerNorm(3, eps=n.real())
    layer.weight = tagged(torch.nn.Parameter(n.tensor()), scale=n.tensor(), owner=layer)
    return layer


LEAVES = [
    lambda n: n.tensor(n.rng.choice(["f2", "f4", "f8", "i4"])).T,
    lambda n: n.array(n.rng.choice(["f4", ">f8", "i8", "m8[s]"])),
    lambda n: [n.real(), n.whole(), complex(n.real(), n.real()), np.float64(n.real()), n.raw()],
    lambda n: tagged(n.tensor(), scale=n.tensor(), bits=n.whole()),
    lambda n: tagged(torch.nn.Parameter(n.tensor()), scale=n.real()),
    lambda n: tagged(n.tensor().as_subclass(Subclass), state={"zero": n.whole()}),
    lambda n: tagged(n.tensor().to_sparse(), scale=n.real()),
    lambda n: tagged(collections.OrderedDict(w=n.tensor()), scale=n.real()),
    lambda n: torch._make_per_tensor_quantized_tensor(n.tensor("i1"), n.real(), n.whole()),
    lambda n: torch._make_per_channel_quantized_tensor(
        n.tensor("i1").flatten(), n.tensor("f8").flatten(), n.tensor("i8").flatten(), 0
    ),
    lambda n: n.tensor().to_sparse_bsr((1, 1)),
    lambda n: np.ma.array(n.array(), mask=n.flags(), fill_value=n.real(exact=True)),
    lambda n: np.ma.array(n.array("i4").astype("U9"), mask=n.flags()),
    records,
    lambda n: records(n).view(np.recarray),
    module,
    lambda n: {np.int64(n.whole()): "a", (n.whole(), "b"): None, frozenset([n.whole()]): 0},
    lambda n: [
        {n.whole(), "a"},
        range(n.whole()),
        decimal.Decimal(n.whole()),
        functools.partial(pow, n.real()),
    ],
    lambda n: argparse.Namespace(text=f"scale={n.whole()}", raw=n.raw(), keyed={n.whole(): None}),
]
CONTAINERS = [
    lambda a, b: {"a": a, "b": b},
    lambda a, b: [a, b],
    lambda a, b: Pair(a, b),
    lambda a, b: argparse.Namespace(a=a, b=b),
    lambda a, b: collections.deque([a, b]),
    lambda a, b: Reduces(divmod, a, b),
    lambda a, b: tagged(torch.ones(1), a=a, b=b),
]


def tree(n, depth=2):
    if depth == 0 or n.rng.random() < 0.2:
        return n.rng.choice(LEAVES)(n)
    return n.rng.choice(CONTAINERS)(tree(n, depth - 1), tree(n, depth - 1))


def written(write, *arguments, **named):
    file = io.BytesIO()
    write(file, *arguments, **named)
    return file.getvalue()


def saved(value, **options):
    return written(lambda file: torch.save(value, file, **options))


def with_member(data, name, content):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w") as new:
        for each in old.namelist():
            new.writestr(each, old.read(each))
        new.writestr(name, content)
    return file.getvalue()


def safetensors(n, name="w"):
    return safetensors_bytes({name: n.array()}, {"format": "pt", "scales": json.dumps([n.real(exact=True)])})


def narrow_safetensors(n):
    header = {
        "narrow": {"dtype": "F6_E2M3", "shape": [32], "data_offsets": [0, 24]},
        "plain": {"dtype": "F32", "shape": [6], "data_offsets": [24, 48]},
    }
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + n.raw() + n.array().tobytes()


def polygraphy(n):
    def array(values):
        return {"array": base64.b64encode(written(np.save, values)).decode(), "polygraphy_class": "ndarray"}

    def iteration():
        outputs = {
            "y": {"values": array(n.array())},
            "wrapped": {"values": {"array": array(n.array(exact=True))}},
            "listed": [n.whole()],
        }
        return {"outputs": outputs, "runtime": random.random(), "runner_name": "r"}

    return json.dumps({"lst": [["r", [iteration(), iteration()]]], "polygraphy_class": "RunResults"}).encode()


def inductor(n):
    """Uninitialised and scratch memory differ between any two runs, and are no stored numbers."""
    result = n.tensor()
    files = {
        "before_launch_triton_poi_fused_a_0_arg0_1": n.tensor(),
        "before_launch_triton_poi_fused_a_0_buf0": torch.rand(2, 3),
        "after_launch_triton_poi_fused_a_0_buf0": result,
        "after_launch_triton_poi_fused_a_0_workspace": torch.rand(2, 3),
        "before_launch_triton_poi_fused_b_1_buf0": result,
        "after_launch_triton_poi_fused_b_1_buf0": n.tensor(),
        "before_launch_triton_poi_fused_c_2_buf5": torch.from_numpy(n.array(exact=True)),  # It crashed.
    }
    return {f"tmp/jit_inductor/{name}.pt": saved(tensor) for name, tensor in files.items()}


def tritonbench(n):
    inputs = torch.from_numpy(n.array(exact=True)), n.whole(), argparse.Namespace(window=n.whole())
    files = {"input": inputs, "b-fwd-output": tree(n, 1), "b-bwd-grad": [n.tensor(), None]}
    return {f"x_8-{name}.pkl": pickle.dumps(value) for name, value in files.items()}


FORMATS = {
    "zip": lambda n: {"a.pt": saved(tree(n))},
    "legacy": lambda n: {"a.pt": saved(tree(n), _use_new_zipfile_serialization=False)},
    "pickle": lambda n: {"a.pkl": pickle.dumps(tree(n), n.rng.randrange(2, 6))},
    "compressed": lambda n: {"a.pickle.gz": gzip.compress(pickle.dumps(tree(n)))},
    "several": lambda n: {
        "a.pt": saved(n.tensor()) + saved(tree(n, 0)) + n.raw(),
        "b.pkl": pickle.dumps(tree(n, 0)) + pickle.dumps(n.real()) + saved(n.tensor()),
        "c.npy": written(np.save, n.array()) + written(np.save, n.array()),
    },
    "archives": lambda n: {
        "a.pt": with_member(saved(n.tensor()), "archive/extra/scale", n.raw()),
        "b.npz": with_member(written(np.savez, w=n.array()), "scale.bin", n.raw()) + n.raw(),
    },
    "numpy": lambda n: {
        "a.npy": written(np.save, records(n)),
        "b.npz": written(np.savez_compressed, w=n.array("f8"), text=n.array("i4").astype("U9")),
        "c.npy": written(np.save, np.array({"tree": tree(n, 0)})),
    },
    "safetensors": lambda n: {"a.safetensors": safetensors(n), "b.safetensors": narrow_safetensors(n)},
    "shards": lambda n: {
        **{f"a-{i}-of-2.safetensors": safetensors(n, f"w{i}") for i in (1, 2)},
        **{f"b-{i}-of-2.bin": saved({f"w{i}": n.tensor(), "step": n.whole() + 100 * i}) for i in (1, 2)},
    },
    "unsupported": lambda n: {
        "a.onnx": n.raw(),
        "b.csv.gz": gzip.compress(n.raw(), mtime=random.randrange(9999)),
        "c.txt": written(np.savetxt, n.array(exact=True)),
        "d.json": json.dumps(n.array(exact=True).tolist()).encode(),
    },
    "polygraphy": lambda n: {"out.json": polygraphy(n)},
    "inductor": inductor,
    "tritonbench": tritonbench,
}


def check(folder, make, seed, *, tries):
    """Compare a folder with its rounded copy, with each of some slots wrong alone, and with several wrong."""

    def write(side, **changes):
        numbers = Numbers(seed, **changes)
        shutil.rmtree(folder / side, ignore_errors=True)
        for name, data in {**make(numbers), "passes.npy": written(np.save, np.arange(4.0))}.items():
            (folder / side / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / side / name).write_bytes(data)
        return numbers.slots

    def compared(**changes):
        write("new", **changes)
        return numdiff.compare(folder / "old", folder / "new")

    slots, rng = range(write("old")), random.Random(seed)
    harmless = compared(rounded=True)
    assert harmless.status == 0, (seed, [(each.id, each.reason) for each in harmless.findings if each.reason])
    alone = [[slot] for slot in rng.sample(slots, min(tries, len(slots)))]
    for wrong in [*alone, rng.sample(slots, min(rng.randint(2, 5), len(slots)))]:
        rounded = rng.random() < 0.5
        assert compared(wrong=wrong, rounded=rounded).status != 0, (seed, wrong, rounded)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_gross_change_never_passes_in_any_format(tmp_path, kind):
    for round in range(int(ROUNDS)):
        check(tmp_path, FORMATS[kind], f"{kind}{round}{SEED}", tries=4 if round else 12)


@pytest.mark.parametrize("leaf", range(len(LEAVES)))
def test_a_gross_change_never_passes_in_any_kind_of_object(tmp_path, leaf):
    def make(n):
        return {"a.pt": saved({"plain": LEAVES[leaf](n), "hidden": Pair(LEAVES[leaf](n), None)})}

    check(tmp_path, make, f"{leaf}{SEED}", tries=3 * int(ROUNDS))
