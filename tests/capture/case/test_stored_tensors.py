"""What one capture stores, checked with plain safetensors against torch itself, and what a replay gives back."""

import os
import stat

import pytest
import torch
from captures import capture, digests, write_kernels
from command import findings, numdiff
from safetensors.torch import load_file

from numdiff.dtypes import DTYPES

KERNELS = """
import collections, dataclasses
from numdiff.dtypes import DTYPES

def softmax_inputs(rows, cols, dtype, rng):
    return {"x": rng.normal((rows, cols), dtype=dtype).requires_grad_()}

softmax = Kernel(
    "softmax",
    inputs=softmax_inputs,
    backends={"eager": lambda x: x.softmax(-1), "exp": lambda x: x.exp() / x.exp().sum(-1, keepdim=True)},
    sweep={"rows": [4], "cols": [7], "dtype": [torch.float32, torch.bfloat16]},
)

def unrepeatable(*shape):
    generator = torch.Generator().manual_seed(int.from_bytes(os.urandom(4), "little"))
    return torch.randn(*shape, generator=generator)

def any_bytes(dtype, shape):
    size = torch.empty(shape, dtype=dtype).numel() * dtype.itemsize
    raw = (torch.arange(size) * 37 % (2 if dtype == torch.bool else 256)).to(torch.uint8)
    return {"x": raw.view(dtype).view(shape) if size else torch.empty(shape, dtype=dtype)}

dtypes = Kernel(
    "dtypes",
    inputs=any_bytes,
    backends={"eager": lambda x: x},
    sweep={"dtype": [getattr(torch, name) for name in DTYPES if hasattr(torch, name)], "shape": [(2, 4), (), (0, 3)]},
)

def views():
    base, z = unrepeatable(6, 8), torch.complex(unrepeatable(3), unrepeatable(3))
    return {
        "base": base,
        "again": base,
        "window": base[1:5, 2::2],
        "bits": base.view(torch.int16)[2],
        "turned": unrepeatable(3, 5).t(),
        "spread": unrepeatable(1, 4).expand(3, 4),
        "gaps": unrepeatable(9)[1::3],
        "conj": z.conj(),
        "neg": z.conj().imag,
    }

def describe(**tensors):
    base = tensors["base"]
    return {
        "copies": tensors,
        "layout": {
            name: f"{t.stride()} {t.storage_offset()} {t.is_conj()} {t.is_neg()}"
            for name, t in tensors.items()
        },
        "shared": [
            name
            for name, t in tensors.items()
            if t.untyped_storage().data_ptr() == base.untyped_storage().data_ptr()
        ]
        == ["base", "again", "window", "bits"],
        "same": tensors["again"] is base,
    }

masked = Kernel(
    "masked",
    inputs=lambda rng: {"x": rng.normal((4, 64), dtype=torch.bfloat16)},
    backends={"eager": lambda x: x.masked_fill(x < 0, torch.finfo(x.dtype).min)},
)
layouts = Kernel("views", inputs=views, backends={"eager": describe}, reference=False)

Pair = collections.namedtuple("Pair", "first second")

@dataclasses.dataclass(frozen=True)
class Options:
    scale: torch.Tensor

def nested_inputs():
    return {
        "pair": Pair(unrepeatable(2).requires_grad_(), [unrepeatable(3).requires_grad_(), None]),
        "options": Options(unrepeatable(())),
        "table": {1: "one", "eps": float("inf")},
        "kind": torch.float16,
        "act": torch.tanh,
    }

def nested(pair, options, table, kind, act):
    assert table == {1: "one", "eps": float("inf")} and pair.second[1] is None and kind is torch.float16
    return {"out": (act(pair.first) * options.scale, [3, "text"]), "lse": None, "odd": object()}

structure = Kernel("nested", inputs=nested_inputs, backends={"eager": nested})

def net():
    model = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.BatchNorm1d(3))
    model[0].weight.data = unrepeatable(3, 5)
    return model

modules = Kernel(
    "module", inputs=lambda: {"input": torch.randn(4, 5)}, backends={"eager": net(), "twin": net()}
)
as_input = Kernel(
    "module_input",
    inputs=lambda: {"layer": net(), "x": torch.randn(4, 5)},
    backends={"eager": lambda layer, x: layer(x)},
)

sparse = Kernel(
    "sparse",
    inputs=lambda rng: {"table": rng.normal((10, 3)).requires_grad_(), "mix": torch.eye(3).to_sparse_csr()},
    backends={
        "eager": lambda table, mix: (
            torch.nn.functional.embedding(torch.tensor([7, 1, 7]), table, sparse=True) @ mix.to_dense()
        )
    },
)

def jagged_inputs(rng):
    offsets = torch.tensor([0, 2, 2, 5])
    make = lambda: torch.nested.nested_tensor_from_jagged(unrepeatable(5, 3).requires_grad_(), offsets)
    return {"a": make(), "b": make()}

jagged = Kernel("jagged", inputs=jagged_inputs, backends={"eager": lambda a, b: a * b})

def with_holes(x):
    values = torch.empty(6)
    values[0], values[3:5] = x[0], x[1:3]
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 3, 6]), torch.tensor([1, 2]))

holes = Kernel("holes", inputs=lambda rng: {"x": rng.normal(3)}, backends={"eager": with_holes})

class Greedy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x.data.mul_(2)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(2) if grad.is_contiguous() else grad * 2

greedy = Kernel(
    "greedy", inputs=vector, backends={"greedy": lambda x: Greedy.apply(x), "eager": lambda x: x * 2}
)
detached = Kernel("detached", inputs=vector, backends={"eager": lambda x: x.detach()})
dropout = Kernel("dropout", inputs=vector, backends={"eager": lambda x: torch.nn.functional.dropout(x)})
no_float64 = Kernel("no_float64", inputs=vector, backends={"eager": lambda x: x.view(torch.int32).view(8) * x})
names = Kernel(
    "con",
    inputs=lambda mode: {"x": torch.ones(1)},
    backends={"a:b": lambda x: x, "A:b": lambda x: -x},
    sweep={"mode": ["a/b", "A/b", "a%2Fb", "..", "x" * 400, 1, "1"]},
)
"""


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("storing")
    secrets = {"MY_TOKEN": "hunter2", "NVIDIA_TF32_OVERRIDE": "0"}
    return capture(write_kernels(folder, KERNELS), folder / "old", env=secrets, umask=0o027)


@pytest.fixture(scope="module")
def replayed(stored):
    return capture(
        stored.path.parent / "kernels.py", stored.path.parent / "new", "--inputs-from", stored.path
    )


def test_files_are_where_the_format_says_and_hold_what_torch_computes(stored):
    folder = stored.path / "softmax/rows=4,cols=7,dtype=float32"
    inputs = load_file(folder / "inputs.safetensors")
    x = inputs["x"].requires_grad_()
    expected = x.softmax(-1)
    assert torch.equal(load_file(folder / "eager-fwd.safetensors")["output"], expected)
    gradients = load_file(folder / "eager-bwd.safetensors")
    assert torch.equal(gradients["grad.x"], torch.autograd.grad(expected, x, inputs["upstream.output"])[0])
    assert torch.equal(gradients["grad_broadcast.x"], torch.autograd.grad(x.softmax(-1).sum(), x)[0])
    assert torch.equal(load_file(folder / "reference-fwd.safetensors")["output"], x.double().softmax(-1))


def test_a_narrow_result_has_a_float32_reference_from_the_rounded_inputs(stored):
    x = stored.tensors("softmax", "inputs", 1)["x"]
    assert x.dtype == torch.bfloat16
    assert torch.equal(stored.tensors("softmax", "reference", 1)["output"], x.double().softmax(-1).float())


def test_a_mask_in_the_reference_is_the_results_own(stored):
    assert stored.tensors("masked", "reference")["output"].min() == torch.finfo(torch.bfloat16).min


def test_without_noise_a_reference_that_float32_cannot_hold_stays_in_float64(stored, tmp_path):
    kernels = stored.manifest["kernels"]["masked"]["target"]
    bare = capture(f"{kernels}:masked", tmp_path / "bare", "--no-noise")
    assert bare.tensors("masked", "reference")["output"].min() == torch.finfo(torch.float64).min


def test_a_missing_reference_says_why(stored):
    assert "invalid for input of size 16" in stored.run("no_float64", "reference")["failure"]["message"]
    assert stored.run("views", "reference")["skipped"] == "the kernel declares none"


@pytest.mark.parametrize(("number", "name"), list(enumerate(name for name in DTYPES if hasattr(torch, name))))
def test_every_dtype_keeps_its_bytes(stored, number, name):
    for case, count in enumerate((8, 1, 0), start=3 * number):
        entry = stored.run("dtypes", case=case)["tensors"]["output"]
        assert entry["dtype"] == name
        expected = torch.arange(count * getattr(torch, name).itemsize) * 37 % (2 if name == "bool" else 256)
        raw = stored.load(entry).reshape(-1).view(torch.uint8).tolist() if count else []
        assert raw == expected.tolist()
        assert "unwritten" not in entry


@pytest.mark.parametrize("which", ["stored", "replayed"])
def test_strides_offsets_and_aliases_reach_the_backend(which, request):
    captured = request.getfixturevalue(which)
    values = captured.run("views")["values"]
    assert values["output.shared"] is True and values["output.same"] is True
    assert values["output.layout.window"] == "(8, 2) 10 False False"
    assert values["output.layout.turned"] == "(1, 5) 0 False False"
    assert values["output.layout.spread"] == "(0, 1) 0 False False"
    assert values["output.layout.gaps"] == "(3,) 1 False False"
    assert values["output.layout.conj"] == "(1,) 0 True False"
    assert values["output.layout.neg"] == "(2,) 1 False True"
    inputs, outputs = captured.tensors("views", "inputs"), captured.tensors("views")
    assert torch.equal(inputs["neg"], inputs["conj"].imag)
    assert torch.equal(inputs["window"], inputs["base"][1:5, 2::2])
    assert all(torch.equal(outputs[f"output.copies.{name}"], tensor) for name, tensor in inputs.items())


def test_a_replay_repeats_every_bit_though_inputs_would_not(stored, replayed):
    assert digests(replayed) == digests(stored)
    assert f"next: numdiff compare {stored.path} {replayed.path}" in replayed.said
    verdicts = {
        finding["verdict"] for finding in findings("compare", stored.path, replayed.path, status=0).values()
    }
    assert "identical" in verdicts and verdicts <= {"identical", "uncovered"}


def test_nested_results_keep_their_structure(stored):
    run = stored.run("nested")
    out = {"tuple": ["output.out.0", {"list": ["output.out.1.0", "output.out.1.1"]}]}
    assert run["tree"] == {
        "output": {"dict": [out, "output.lse", "output.odd"], "keys": ["out", "lse", "odd"]}
    }
    assert (run["values"]["output.out.1.0"], run["values"]["output.out.1.1"]) == (3, "text")
    assert "object" in run["unread"]["output.odd"]


def test_a_gradient_that_is_none_is_not_a_zero_one(stored):
    assert stored.run("nested")["values"]["grad.pair.1.0"] is None
    assert "grad.pair.0" in stored.run("nested")["tensors"]
    assert stored.run("detached")["values"] == {"grad.x": None}


def test_modules_share_one_stored_set_of_weights_restored_for_every_run(stored):
    inputs, eager, twin = (stored.tensors("module", name) for name in ("inputs", "eager", "twin"))
    assert stored.cases("module")[0]["key"] == "input=4x5"
    assert {"param.0.weight", "param.1.running_mean"} <= inputs.keys()
    assert all(torch.equal(eager[name], twin[name]) for name in eager)
    assert eager["grad.param.0.weight"].shape == (3, 5)
    assert eager["mutated.param.1.num_batches_tracked"] == 1
    assert not any("repeats" in entry for entry in stored.run("module")["tensors"].values())
    assert stored.tensors("module", "reference")["grad.param.0.weight"].dtype == torch.float64
    assert "grad.layer.0.weight" in stored.tensors("module_input")


def test_a_sparse_gradient_is_stored_coalesced(stored):
    entry = stored.run("sparse")["tensors"]["grad.table"]
    upstream = stored.tensors("sparse", "inputs")["upstream.output"]
    assert (entry["layout"], entry["full_shape"]) == ("sparse_coo", [10, 3])
    assert stored.load(entry["parts"]["indices"]).tolist() == [[1, 7]]
    assert torch.equal(stored.load(entry), torch.stack([upstream[1], upstream[0] + upstream[2]]))


def test_jagged_tensors_are_stored_as_values_and_offsets(stored):
    inputs, run = stored.tensors("jagged", "inputs"), stored.run("jagged")["tensors"]
    assert run["grad.a"]["full_shape"] == [3, -1, 3]
    assert stored.load(run["output"]["parts"]["offsets"]).tolist() == [0, 2, 2, 5]
    assert torch.equal(stored.load(run["grad.a"]), inputs["b"] * inputs["upstream.output"])


def test_the_holes_of_a_jagged_result_are_zeroed(stored):
    x, entry = stored.tensors("holes", "inputs")["x"].tolist(), stored.run("holes")["tensors"]["output"]
    assert stored.load(entry).tolist() == [x[0], 0, 0, x[1], x[2], 0]
    assert stored.load(entry["parts"]["lengths"]).tolist() == [1, 2]


def test_a_backend_that_changes_its_inputs_spoils_no_other(stored):
    inputs, greedy, eager = (stored.tensors("greedy", name) for name in ("inputs", "greedy", "eager"))
    assert torch.equal(greedy["mutated.x"], inputs["x"] * 2)
    assert torch.equal(greedy["mutated.upstream.output"], inputs["upstream.output"] * 2)
    assert eager.keys() == {"output", "grad.x", "grad_broadcast.x"}
    assert torch.equal(eager["output"], inputs["x"] * 2)
    assert torch.equal(eager["grad.x"], inputs["upstream.output"] * 2)


def test_dropout_draws_the_same_mask_in_every_run(stored):
    assert "repeats" not in stored.run("dropout")["tensors"]["output"]


def test_paths_are_portable_and_never_shared(stored):
    files = {
        case["backends"][name]["tensors"]["output"]["file"]
        for case in stored.cases("con")
        for name in ("a:b", "A:b")
    }
    assert len({file.casefold() for file in files}) == 14
    for parts in (file.split("/") for file in files):
        assert len(parts) == 3 and parts[0] != "con"
        assert all(len(part) < 200 and not part.endswith(".") and ":" not in part for part in parts)


def test_the_environment_is_recorded_without_secrets(stored):
    environment = stored.manifest["environment"]
    assert environment["torch"]["version"] == torch.__version__
    assert environment["cpu"]["capability"] == torch.backends.cpu.get_cpu_capability()
    assert environment["flags"]["deterministic_algorithms"] is False
    assert environment["variables"]["NVIDIA_TF32_OVERRIDE"] == "0"
    assert "hunter2" not in str(stored.manifest)


def test_files_follow_the_umask_and_nothing_else_is_left(stored):
    files = [os.path.join(folder, name) for folder, _, names in os.walk(stored.path) for name in names]
    assert {stat.S_IMODE(os.stat(file).st_mode) for file in files} == {0o640}
    assert {os.path.splitext(file)[1] for file in files} == {".json", ".safetensors"}


def test_digests_hold(stored):
    numdiff("show", stored.path, "--check", status=0)
