"""Layer norm over the last axis of a matrix, with a weight and a bias."""

from typing import Any

import torch
from torch.nn import functional

import numdiff
from numdiff.kernels._norm import TritonNorm
from numdiff.kernels._sweeps import in_each_float
from numdiff.kernels._triton import triton_backend

EPS = 1e-5


def eager(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias, EPS)


def inputs(rows: int, cols: int, dtype: torch.dtype, rng: numdiff.Rng) -> dict[str, Any]:
    """The mean is not zero and the weights are not one, or leaving either out would not show."""
    return {
        "x": rng.normal((rows, cols), dtype=dtype, mean=0.5).requires_grad_(),
        "weight": rng.uniform((cols,), dtype=dtype, low=0.5, high=1.5).requires_grad_(),
        "bias": rng.normal((cols,), dtype=dtype).requires_grad_(),
    }


layer_norm = numdiff.Kernel(
    "layer_norm",
    inputs=inputs,
    backends={
        "eager": eager,
        "compile": numdiff.compiled(eager),
        "triton": triton_backend(lambda x, weight, bias: TritonNorm.apply(x, weight, bias, EPS)),
    },
    sweep=in_each_float("rows cols", [(1, 33), (37, 127), (16, 256), (5, 515)]),
    full=in_each_float("rows cols", [(0, 64), (1, 4097), (8, 4096), (513, 1000), (1024, 1024), (4099, 127)]),
    slow_backends=["compile"],
)
