import pytest
import torch
from catalogue import cases_of, errors_of, inputs_of, within_rounding

import numdiff
from numdiff.kernels import torch_ops
from numdiff.kernels._operators import MOST_DISTINCT, Draw
from numdiff.kernels._sweeps import FLOATS

KERNELS = [value for value in vars(torch_ops).values() if isinstance(value, numdiff.Kernel)]
GPU_ONLY = [torch_ops.sdpa_efficient, torch_ops.sdpa_cudnn]


def name_of(kernel):
    return kernel.name


def test_there_are_thirty_or_more_with_names_of_their_own():
    assert len({kernel.name for kernel in KERNELS}) == len(KERNELS) >= 30
    assert all(kernel.name.startswith("torch_ops.") for kernel in KERNELS)


@pytest.mark.parametrize("kernel", [kernel for kernel in KERNELS if kernel not in GPU_ONLY], ids=name_of)
def test_eager_matches_float64(kernel):
    for case in cases_of(kernel.sweep):
        errors = errors_of(kernel, "eager", case)
        assert within_rounding(errors, case["dtype"]), (case, errors)


@pytest.mark.parametrize("kernel", GPU_ONLY, ids=name_of)
def test_an_attention_backend_that_the_device_lacks_is_skipped(kernel):
    with pytest.raises(numdiff.Skip, match="_ATTENTION for this device"):
        kernel.backends["eager"](**inputs_of(kernel, cases_of(kernel.sweep)[0]))


@pytest.mark.parametrize("kernel", [torch_ops.int_mm, torch_ops.rfft], ids=name_of)
def test_a_dtype_that_an_operator_lacks_is_skipped(kernel):
    with pytest.raises(numdiff.Skip, match="bfloat16"):
        inputs_of(kernel, {"n": 8, "dtype": torch.bfloat16})


def test_other_errors_of_attention_are_not_skipped():
    query = torch.ones(1, 1, 2, 4)
    with pytest.raises(RuntimeError, match="dtype"):
        torch_ops.sdpa_math.backends["eager"](query=query, key=query.half(), value=query)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("n", [1, 67, MOST_DISTINCT])
def test_distinct_values_have_no_ties(n, dtype):
    values = Draw(numdiff.Rng(), dtype).distinct(3, n)
    assert values.isfinite().all()
    assert [len(set(row)) for row in values.tolist()] == [n] * 3


def test_too_many_distinct_values_are_skipped():
    with pytest.raises(numdiff.Skip, match="without ties"):
        Draw(numdiff.Rng(), torch.bfloat16).distinct(MOST_DISTINCT + 1)
