"""What Triton's interpreter cannot do is skipped with the reason, and a kernel's own fault shows its line."""

import numpy as np
import pytest
import torch
from captures import capture, write_kernels
from packaging.version import Version

triton = pytest.importorskip("triton")

KERNELS = """
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice

@triton.jit
def through_bfloat16(x):
    return (x.to(tl.bfloat16) * x.to(tl.bfloat16)).to(tl.float32)

@triton.jit
def through_float8(x):
    return x.to(tl.float8e5).to(tl.float32)

@triton.jit
def through_float16(x):
    return x.to(tl.float16).to(tl.float32)

@triton.jit
def portable(x):
    return libdevice.tanh(x)

@triton.jit
def vendor(x):
    return cuda_libdevice.tanh(x)

@triton.jit
def assembly(x):
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)

@triton.jit
def faulty(x):
    return x + tl.arange(0, 4)

@triton.jit
def apply(x_ptr, y_ptr, FUNCTION: tl.constexpr):
    tl.store(y_ptr + tl.arange(0, 8), FUNCTION(tl.load(x_ptr + tl.arange(0, 8))))

@triton.jit
def first(pointers, y_ptr):
    tl.store(y_ptr, tl.load(pointers[0]) * 2)

@triton.jit
def loop(x_ptr, y_ptr, n):
    for at in range(n):
        tl.store(y_ptr + at, tl.load(x_ptr + at))

def backend(launch):
    def call(x):
        launch(x, y := torch.zeros_like(x))
        return y
    return call

def in_gluon(x, y):
    from triton.experimental import gluon
    gluon.jit(loop.fn)[(1,)](x, y, 8)

@torch.library.triton_op("limits::copy", mutates_args=())
def copy(x: torch.Tensor) -> torch.Tensor:
    torch.library.wrap_triton(apply)[(1,)](x, y := torch.zeros_like(x), through_float16)
    return y

helpers = (through_bfloat16, through_float8, through_float16, portable, vendor, assembly, faulty)
limits = Kernel("limits", inputs=lambda: {"x": torch.arange(8.0)}, reference=False, backends={
    **{each.fn.__name__: backend(lambda x, y, each=each: apply[(1,)](x, y, each)) for each in helpers},
    "tuple": backend(lambda x, y: first[(1,)]((x.bfloat16(),), y)),
    "loop": backend(lambda x, y: loop[(1,)](x, y, 8)),
    "gluon": backend(in_gluon),
    "wrapped": lambda x: copy(x),
})
"""


@pytest.fixture(scope="module")
def limits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    return capture(write_kernels(folder, KERNELS), folder / "out", status=1)


def copied(limits, backend):
    return limits.tensors("limits", backend)["output"].tolist() == list(range(8))


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        ("through_bfloat16", "computes bfloat16 wrongly"),
        ("through_float8", "computes float8 wrongly"),
        ("tuple", "computes bfloat16 wrongly"),
        ("portable", "libdevice.tanh"),
        ("vendor", "libdevice.tanh"),
        ("assembly", "lacks inline_asm"),
        ("gluon", "cannot run Gluon"),
    ],
)
def test_a_limit_is_named(limits, backend, reason):
    if backend == "gluon":
        pytest.importorskip("triton.experimental.gluon")
    run = limits.run("limits", backend)
    assert reason in run.get("skipped", ""), run


def test_what_only_some_versions_can_do_runs_there_and_is_skipped_elsewhere(limits):
    assert copied(limits, "through_float16")
    if Version(triton.__version__) < Version("3.7") and Version(np.__version__) >= Version("2.4"):
        assert "a loop's bound" in limits.run("limits", "loop")["skipped"]
    else:
        assert copied(limits, "loop")
    if skipped := limits.run("limits", "wrapped").get("skipped"):
        assert "wrap_triton" in skipped and torch.__version__ < "2.13"
    else:
        assert copied(limits, "wrapped")


def test_a_fault_shows_the_line_in_the_kernels_helper(limits):
    frames = limits.run("limits", "faulty")["failure"]["traceback"].splitlines()
    assert frames[-1].endswith("return x + tl.arange(0, 4)") and "FUNCTION(tl.load" in frames[-2]
    assert frames[-1] in limits.said
