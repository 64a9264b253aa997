"""What capture brings to light: run-to-run change, unwritten memory, layouts, configurations, the interpreter."""

import pytest
import torch
from captures import capture, write_kernels

KERNELS = """
import itertools
import triton
import triton.language as tl

def flaky(offsets):
    calls = itertools.chain(offsets, itertools.repeat(0))
    return lambda x: x + next(calls)

plain = lambda rng: {"x": rng.normal(8)}
sizes = itertools.count(1)
noise = Kernel(
    "noise",
    inputs=plain,
    reference=False,
    backends={
        "cold": flaky([1]),
        "third": flaky([0, 1e-3, 5, 1e-2]),
        "steady": flaky([]),
        "shape": lambda x: x[: next(sizes)],
    },
)

def short(make):
    def backend(x):
        out = make(x)
        out[:5] = x[:5]
        return out

    return backend

def accumulating(x):
    return torch.empty_like(x) + x

def poison_inputs(dtype):
    return {"x": torch.tensor([1, 0, 1, -1, 1, 0, 1, 1]).to(dtype)}

poison = Kernel(
    "poison",
    inputs=poison_inputs,
    reference=False,
    backends={
        "like": short(torch.empty_like),
        "new": short(lambda x: x.new_empty(8)),
        "whole": lambda x: x.clone(),
    },
    sweep={
        "dtype": [
            torch.float32,
            torch.bfloat16,
            torch.float8_e4m3fnuz,
            torch.complex64,
            torch.int32,
            torch.bool,
        ]
    },
)

class HalfGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: short(lambda grad: torch.empty(8, device=grad.device))(grad))

derived = Kernel(
    "derived",
    inputs=vector,
    reference=False,
    backends={
        "accumulating": accumulating,
        "gradient": lambda x: HalfGradient.apply(x),
        "honest": lambda x: x * float("nan"),
        "flags": lambda x: x * torch.are_deterministic_algorithms_enabled(),
    },
)

@triton.autotune([triton.Config({"BLOCK": size}, num_stages=3) for size in (4, 8)], key=["n"])
@triton.jit
def double(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at, mask=at < n) * (2 + BLOCK // 8), mask=at < n)

def launch(x):
    out = torch.empty_like(x)
    double[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x))
    return out

tuned = Kernel(
    "tuned",
    inputs=lambda dtype, rng: {"x": rng.normal(9, dtype=dtype)},
    sweep={"dtype": [torch.float32, torch.bfloat16]},
    backends={"eager": lambda x: x * 2, "triton": launch},
)

def leak(x):
    torch.backends.cudnn.benchmark = True
    return x

leaky = Kernel("leaky", inputs=plain, backends={"eager": leak})
"""

STRIDES = """
class Spy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone(memory_format=torch.contiguous_format))
    backward = staticmethod(
        lambda ctx, grad: torch.full(grad.shape, grad.stride(1) + grad.storage_offset() / 2)
    )

spy = Kernel(
    "spy",
    inputs=lambda rng: {"x": rng.normal((2, 3)).requires_grad_()},
    reference=False,
    backends={"eager": lambda x: (Spy.apply(x), str((x.stride(), x.storage_offset())))},
)
"""


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return request.param


@pytest.fixture(scope="module")
def exposed(tmp_path_factory, device):
    pytest.importorskip("triton")
    folder = tmp_path_factory.mktemp("exposing")
    return capture(write_kernels(folder, KERNELS), folder / "out", "--repeat", 4, "--configs", device=device)


def test_the_cold_call_counts_and_the_worst_run_is_kept(exposed):
    x = exposed.tensors("noise", "inputs")["x"]
    cold, third = (exposed.run("noise", name)["tensors"]["output"] for name in ("cold", "third"))
    assert torch.equal(exposed.load(cold), x + 1)
    assert [exposed.load(repeat).tolist() for repeat in cold["repeats"]] == [x.tolist()]
    assert [exposed.load(repeat).tolist() for repeat in third["repeats"]] == [(x + 5).tolist()]
    assert "repeats" not in exposed.run("noise", "steady")["tensors"]["output"]
    assert exposed.run("noise", "shape")["varying"] == ["output"]


@pytest.mark.parametrize("case", range(6))
def test_unwritten_elements_are_counted_in_every_dtype(exposed, case):
    counts = {
        name: run["tensors"]["output"].get("unwritten")
        for name, run in exposed.cases("poison")[case]["backends"].items()
    }
    assert counts == {"like": 3, "new": 3, "whole": None}


def test_poison_is_followed_through_arithmetic_and_backward_but_an_honest_nan_is_not_poison(exposed):
    assert exposed.run("derived", "accumulating")["tensors"]["output"]["unwritten"] == 8
    assert exposed.run("derived", "gradient")["tensors"]["grad.x"]["unwritten"] == 3
    assert "unwritten" not in exposed.run("derived", "honest")["tensors"]["output"]
    assert not exposed.tensors("derived", "flags")["output"].any()
    assert "unwritten memory (poison) is in poison/dtype=float32/like/output" in exposed.said


def test_each_autotuned_configuration_runs_alone(exposed):
    x = exposed.tensors("tuned", "inputs")["x"]
    for block, factor in ((4, 2), (8, 3)):
        name = f"triton@double,BLOCK={block},num_warps=4,num_stages=3"
        assert torch.equal(exposed.tensors("tuned", name)["output"], x * factor)


def test_the_interpreter_is_recorded_and_kept_from_dtypes_that_it_gets_wrong(exposed, device):
    on_cpu = device == "cpu"
    assert exposed.manifest["environment"]["triton"]["interpreter"] is on_cpu
    assert exposed.run("tuned", "triton").get("interpreted", False) is on_cpu
    assert "triton" not in exposed.run("tuned", "eager")
    assert ("computes bfloat16 wrongly" in exposed.run("tuned", "triton", 1).get("skipped", "")) is on_cpu


def test_a_flag_that_a_kernel_sets_is_recorded(exposed):
    assert exposed.run("leaky")["flags"] == {"cudnn.benchmark": True}


def test_layouts_give_the_same_values_other_strides(tmp_path):
    captured = capture(write_kernels(tmp_path, STRIDES), tmp_path / "out", "--layouts")
    seen = {
        case["key"]: (
            captured.run("spy", case=number)["values"]["output.1"],
            captured.tensors("spy", case=number)["grad.x"][0, 0],
        )
        for number, case in enumerate(captured.cases("spy"))
    }
    assert seen == {
        "x=2x3": ("((3, 1), 0)", 1),
        "x=2x3,layout=transposed": ("((1, 2), 0)", 2),
        "x=2x3,layout=sliced": ("((9, 2), 0)", 2),
        "x=2x3,layout=misaligned": ("((3, 1), 1)", 1.5),
    }
    assert (
        len({captured.run("spy", case=number)["tensors"]["output.0"]["digest"] for number in range(4)}) == 1
    )
    assert not captured.tensors("spy")["grad_broadcast.x"].any()  # Its upstream gradient had stride 0.
