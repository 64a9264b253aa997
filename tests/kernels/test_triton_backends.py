import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from catalogue import (
    OPERATORS,
    UNQUANTISED,
    cases_of,
    changed,
    errors_of,
    inputs_of,
    kernel_named,
    scattered,
    scattered_upstream,
    within_rounding,
)
from command import environment

import numdiff
from numdiff.kernels import _triton, float8_linear, matmul

HERE = Path(__file__).parent
HOPPER_SHARED_MEMORY = 227 * 1024

needs_triton = pytest.mark.skipif(not _triton.INSTALLED, reason="needs Triton")


def printed_by(*arguments):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment(TRITON_INTERPRET="0"))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def interpreted():
    return printed_by(HERE / "interpret.py")


@needs_triton
@pytest.mark.parametrize("runs", ["swept", "laid_out"])
@pytest.mark.parametrize("name", UNQUANTISED)
def test_forward_and_backward_match_float64(interpreted, name, runs):
    assert len(interpreted[runs][name]) >= 2
    for case, errors in interpreted[runs][name]:
        assert len(errors) >= 2
        assert within_rounding(errors, case["dtype"]), (case, errors)


@needs_triton
def test_float8_is_exact_on_values_that_it_holds(interpreted):
    assert interpreted["float8"] == {"output": 0, "grad.x": 0, "grad.weight": 0}


@needs_triton
def test_offsets_do_not_wrap_at_int32(interpreted):
    assert interpreted["past_int32"] < torch.finfo(torch.float16).eps


@needs_triton
def test_every_kernel_compiles_for_hopper():
    shared_memory = printed_by(HERE / "compile_for_hopper.py")
    assert len(shared_memory) == 16
    assert max(shared_memory.values()) <= HOPPER_SHARED_MEMORY


WITHOUT_TRITON = """
import importlib, json, sys
sys.modules["triton"] = None
import numdiff
reasons = []
for name in sys.argv[1:]:
    try:
        getattr(importlib.import_module(f"numdiff.kernels.{name}"), name).backends["triton"]()
    except numdiff.Skip as skip:
        reasons.append(str(skip))
print(json.dumps(reasons))
"""


def test_without_triton_the_modules_import_and_the_backend_is_skipped():
    reason = "Triton is not installed: pip install triton"
    assert printed_by("-c", WITHOUT_TRITON, *OPERATORS) == [reason] * len(OPERATORS)


@needs_triton
def test_float64_is_skipped_rather_than_computed_in_float32():
    with pytest.raises(numdiff.Skip, match="float64"):
        kernel_named("softmax").backends["triton"](x=torch.ones(2, 2, dtype=torch.float64))


def test_dots_follow_the_tf32_flag():
    program = """
import json, torch
from numdiff.kernels._triton import dot_precision
before = dot_precision(torch.float32)
torch.backends.cuda.matmul.allow_tf32 = True
print(json.dumps([before, dot_precision(torch.float32), dot_precision(torch.float16)]))
"""
    assert printed_by("-c", program) == ["ieee", "tf32", "ieee"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", UNQUANTISED)
def test_scattered_inputs_match_float64_on_a_gpu(name):
    kernel = kernel_named(name)
    case = {**cases_of(kernel.sweep)[-1], "dtype": torch.bfloat16}
    errors = errors_of(kernel, "triton", case, device="cuda", layout=scattered, upstream=scattered_upstream)
    assert within_rounding(errors, case["dtype"]), errors


@pytest.mark.gpu
@pytest.mark.parametrize("case", matmul.SWEEP[-3:], ids=lambda case: str(case["dtype"]))
def test_the_autotuners_choice_moves_no_bit(monkeypatch, case):
    inputs = changed(inputs_of(matmul.matmul, case), torch.Tensor.cuda)
    products = []
    for config in matmul.CONFIGS:
        monkeypatch.setattr(matmul.matmul_tiles, "configs", [config])
        products.append(matmul.launch_matmul(**inputs))
    assert torch.equal(*products)


@pytest.mark.gpu
def test_a_long_float8_product_is_summed_in_float32():
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(16, 70_001, generator=generator).cuda().to(torch.float8_e4m3fn) for _ in range(2))
    if not float8_linear.has_float8_units(a):
        pytest.skip("the GPU has no float8 units")
    true = a.double() @ b.double().T
    assert (matmul.launch_matmul(a, b.T, dtype=torch.float32) - true).norm() < 1e-3 * true.norm()
