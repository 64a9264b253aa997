"""The eager backends, which are the references, against independent formulas; and the sweeps."""

import hashlib
import math
import re
from collections import Counter

import pytest
import torch
from catalogue import OPERATORS, cases_of, changed, errors_of, inputs_of, kernel_named, results_of
from command import numdiff
from torch.nn import functional

from numdiff.kernels import float8_linear


@pytest.mark.parametrize("name", OPERATORS)
def test_sweeps_are_small_and_have_a_size_of_one_and_every_float(name):
    kernel = kernel_named(name)
    quick, full = cases_of(kernel.sweep), cases_of(kernel.full)
    assert list(kernel.backends)[:3] == ["eager", "compile", "triton"]
    assert len(quick) <= 18
    assert any(value == 1 and value is not True for case in quick for value in case.values())
    assert {case["dtype"] for case in full} == {torch.float32, torch.float16, torch.bfloat16}


def test_every_full_case_is_listed_with_its_size():
    listed = numdiff("list", *OPERATORS, "--size", "full", status=0).stdout
    sized = re.findall(r"^ *[\d.,]+ [kMG]?B +(\w+)/", listed, re.MULTILINE)
    assert Counter(sized) == {name: len(cases_of(kernel_named(name).full)) for name in OPERATORS}


def test_inputs_keep_their_bits():
    digest = hashlib.sha256()
    for kernel in map(kernel_named, OPERATORS):
        for value in inputs_of(kernel, cases_of(kernel.sweep)[-1]).values():
            if torch.is_tensor(value):
                digest.update((value.values() if value.is_nested else value).detach().double().numpy())
    assert digest.hexdigest()[:16] == "3ca7942a872bd3fb"


@pytest.mark.parametrize("causal", [False, True])
def test_attention_is_torchs_on_the_positions_after_the_padding(causal):
    kernel = kernel_named("flash_attention")
    case = {"batch": 2, "heads": 3, "seq": 11, "head_dim": 8, "causal": causal, "padding": 4}
    inputs = inputs_of(kernel, {**case, "dtype": torch.float64})
    output = kernel.backends["eager"](**inputs)
    unpadded = [inputs[name][:, :, 4:] for name in "qkv"]
    expected = functional.scaled_dot_product_attention(*unpadded, is_causal=causal)
    torch.testing.assert_close(output[:, :, 4:], expected)
    assert bool(output[:, :, :4].any()) is not causal


def test_softmax_has_a_half_masked_and_a_fully_masked_row():
    kernel = kernel_named("softmax")
    output = kernel.backends["eager"](**inputs_of(kernel, {"rows": 8, "cols": 4, "dtype": torch.float16}))
    assert output[-2, :2].tolist() == [0, 0]
    assert output[-1].tolist() == [0.25] * 4


def test_jagged_sum_is_the_sum_of_each_row():
    kernel = kernel_named("jagged_sum")
    inputs = inputs_of(kernel, {"B": 200, "M": 3, "seqlen": 20, "sparsity": 0.5, "dtype": torch.float64})
    rows = inputs["x"].detach().unbind()
    assert {len(row) for row in rows} == {0, *range(4, 17)}
    torch.testing.assert_close(kernel.backends["eager"](**inputs), torch.stack([row.sum(0) for row in rows]))


def test_jagged_sum_refuses_a_sparsity_in_percent():
    case = {"B": 2, "M": 3, "seqlen": 20, "sparsity": 30, "dtype": torch.float32}
    with pytest.raises(ValueError, match="fraction from 0 to 1, not 30"):
        inputs_of(kernel_named("jagged_sum"), case)


@pytest.mark.parametrize("backend", ["eager", pytest.param("triton", marks=pytest.mark.gpu)])
def test_float8_has_the_sqnr_that_its_formats_allow(backend):
    case = {"m": 67, "n": 35, "k": 97, "dtype": torch.float32}
    errors = errors_of(
        float8_linear.float8_linear, backend, case, device="cpu" if backend == "eager" else "cuda"
    )
    sqnr = {name: -20 * math.log10(error * torch.finfo(torch.float32).eps) for name, error in errors.items()}
    assert sqnr == pytest.approx({"output": 28.5, "grad.x": 24.5, "grad.weight": 24.5}, abs=1)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="needs _scaled_mm on the CPU")
def test_float8_through_scaled_mm_equals_its_emulation():
    inputs = inputs_of(float8_linear.float8_linear, {"m": 67, "n": 35, "k": 97, "dtype": torch.float32})
    hardware, emulated = (
        results_of(layer, inputs) for layer in (float8_linear.hardware, float8_linear.emulated)
    )
    torch.testing.assert_close(hardware, emulated, rtol=1e-5, atol=1e-5)


def test_float8_of_zeros_is_zero():
    inputs = inputs_of(float8_linear.float8_linear, {"m": 3, "n": 4, "k": 5, "dtype": torch.float32})
    results = results_of(float8_linear.eager, changed(inputs, torch.zeros_like), torch.zeros_like)
    assert not any(result.any() for result in results.values())
