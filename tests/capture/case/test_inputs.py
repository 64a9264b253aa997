"""What a backend receives, in a capture and in its replay, and what it may change in the broadcast pass."""

import pytest
import torch
from captures import capture, write_kernels

import numdiff

KERNELS = """
import numpy as np

def parameters(rng):
    return {
        "w": torch.nn.Parameter(rng.normal((3, 4)).t()),
        "frozen": torch.nn.Parameter(rng.normal(2), requires_grad=False),
        "x": rng.normal(3),
    }

def seen(**inputs):
    kinds = [(type(each).__name__, each.requires_grad, each.stride()) for each in inputs.values()]
    return inputs["w"] @ inputs["x"], str(kinds)

parameter = Kernel("parameter", inputs=parameters, backends={"eager": seen})

def matrix(layout, form):
    dense = torch.arange(48.0).view(4, 12) % 7
    dense[:2, :3] = 0
    forms = {"batch": torch.stack([dense, dense.flip(1)]), "hybrid": torch.stack([dense, -dense], -1)}
    blocksize = (2, 3) if layout.startswith("bs") else None
    kind = getattr(torch, f"sparse_{layout}")
    return forms.get(form, dense).to_sparse(layout=kind, blocksize=blocksize, dense_dim=int(form == "hybrid"))

def is_as_made(x, layout, form):
    made = matrix(layout, form)
    parts = ("values", *(("crow_indices", "col_indices") if layout.endswith("r") else ("ccol_indices", "row_indices")))
    return x.layout == made.layout and all(torch.equal(getattr(x, p)().cpu(), getattr(made, p)()) for p in parts)

sparse = Kernel(
    "sparse",
    inputs=lambda layout, form: {"x": matrix(layout, form), "layout": layout, "form": form},
    backends={"eager": is_as_made},
    sweep={"layout": ["csr", "csc", "bsr", "bsc"], "form": ["plain", "batch", "hybrid"]},
)

def scribbling(scribble):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x.data
            return x * 2

        @staticmethod
        def backward(ctx, dy):
            dx = dy * 2
            scribble(ctx.x, dy.data)
            return dx

    return lambda x: Double.apply(x)

changes = Kernel(
    "changes",
    inputs=vector,
    backends={
        "eager": lambda x: x * 2,
        "broadcast": scribbling(lambda x, dy: dy.is_contiguous() or x.zero_()),
        "always": scribbling(lambda x, dy: x.copy_(dy)),
        "strideless": scribbling(lambda x, dy: dy.as_strided((8,), (1,)).zero_()),
    },
)

scalar = Kernel(
    "scalar",
    inputs=lambda rng: {"x": rng.uniform(64, dtype=torch.float16)},
    backends={"eager": lambda x: x.cpu().numpy().sum(), "wrong": lambda x: x.cpu().numpy()[8:].sum()},
)
"""


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def both(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("receiving")
    kernels = write_kernels(folder, KERNELS)
    first = capture(kernels, folder / "first", device=request.param)
    return first, capture(kernels, folder / "replay", "--inputs-from", first.path, device=request.param)


def test_a_parameter_stays_one(both):
    expected = [("Parameter", True, (1, 4)), ("Parameter", False, (1,)), ("Tensor", False, (1,))]
    for captured in both:
        for name in ("eager", "reference"):
            assert captured.run("parameter", name)["values"]["output.1"] == str(expected)
        x = captured.tensors("parameter", "inputs")["x"]
        assert torch.equal(captured.tensors("parameter")["grad_broadcast.w"], x.expand(4, 3))


def test_compressed_sparse_inputs_arrive_with_their_blocks_and_batches(both):
    for captured in both:
        assert [case["backends"]["eager"]["values"]["output"] for case in captured.cases("sparse")] == [
            True
        ] * 12


def test_a_change_that_only_the_broadcast_pass_makes_is_kept_under_its_own_name(both):
    findings = numdiff.verify(both[0].path, only="changes").failures
    assert [(each.backend, each.name, each.verdict) for each in findings] == [
        ("broadcast", "mutated.x (in the broadcast pass)", "mutation"),
        ("always", "mutated.x", "mutation"),
        ("strideless", "mutated.upstream.output", "mutation"),
        ("strideless", "mutated.upstream.output (outside its view) (in the broadcast pass)", "mutation"),
    ]
    assert not both[0].tensors("changes", "broadcast")["mutated.x (in the broadcast pass)"].any()


def test_a_numpy_scalar_is_verified_in_its_own_dtype(both):
    findings = numdiff.verify(both[0].path, only="scalar").findings
    assert [(each.new.dtype, each.outcome) for each in findings] == [("float16", "pass"), ("float16", "fail")]
