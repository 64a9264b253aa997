"""RMS norm over the last axis of a matrix, with a weight."""

from typing import Any

import torch
from torch.nn import functional

import numdiff
from numdiff.kernels._norm import TritonNorm
from numdiff.kernels._sweeps import in_each_float
from numdiff.kernels._triton import triton_backend

EPS = 1e-6  # Torch's default follows the dtype, so the float64 reference would compute another.


def eager(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, list(weight.shape), weight, EPS)


def inputs(rows: int, cols: int, dtype: torch.dtype, rng: numdiff.Rng) -> dict[str, Any]:
    return {
        "x": rng.normal((rows, cols), dtype=dtype, mean=0.5).requires_grad_(),
        "weight": rng.uniform((cols,), dtype=dtype, low=0.5, high=1.5).requires_grad_(),
    }


rms_norm = numdiff.Kernel(
    "rms_norm",
    inputs=inputs,
    backends={
        "eager": eager,
        "compile": numdiff.compiled(eager),
        "triton": triton_backend(lambda x, weight: TritonNorm.apply(x, weight, None, EPS)),
    },
    sweep=in_each_float("rows cols", [(1, 33), (37, 127), (16, 256), (5, 515)]),
    full=in_each_float("rows cols", [(0, 64), (1, 4097), (8, 4096), (513, 1000), (1024, 1024), (4099, 127)]),
    slow_backends=["compile"],
)
