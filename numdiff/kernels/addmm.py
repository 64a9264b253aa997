"""A matrix product with a bias added to each row, as in a linear layer."""

# Triton reads annotations as argument types, so its kernels have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch

import numdiff
from numdiff.kernels._triton import load_tile, tl, triton, triton_backend
from numdiff.kernels.matmul import FULL, SWEEP, launch_matmul
from numdiff.kernels.matmul import inputs as matmul_inputs


@triton.jit
def column_sums(x_ptr, sums_ptr, cols, row_stride, col_stride, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    col = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.full((BLOCK, BLOCK), 0.0, tl.float32)
    for start in range(0, ROWS, BLOCK):
        row = start + tl.arange(0, BLOCK)
        sums += load_tile(x_ptr, row, col, ROWS, cols, row_stride, col_stride).to(tl.float32)
    tl.store(sums_ptr + col, tl.sum(sums, axis=0), mask=col < cols)


def launch_column_sums(x: torch.Tensor) -> torch.Tensor:
    rows, cols = x.shape
    sums = x.new_empty(cols)
    column_sums[(triton.cdiv(cols, 64),)](x, sums, cols, *x.stride(), ROWS=rows, BLOCK=64)
    return sums


class TritonAddmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(a, b)
        return launch_matmul(a, b, bias=bias)

    @staticmethod
    def backward(ctx: Any, dc: torch.Tensor) -> tuple[torch.Tensor, ...]:
        a, b = ctx.saved_tensors
        return launch_column_sums(dc), launch_matmul(dc, b.T), launch_matmul(a.T, dc)


def eager(bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.addmm(bias, a, b)


def inputs(m: int, n: int, k: int, dtype: torch.dtype, rng: numdiff.Rng) -> dict[str, Any]:
    bias = rng.normal((n,), dtype=dtype).requires_grad_()
    return {"bias": bias, **matmul_inputs(m, n, k, dtype, rng)}


addmm = numdiff.Kernel(
    "addmm",
    inputs=inputs,
    backends={
        "eager": eager,
        "compile": numdiff.compiled(eager),
        "triton": triton_backend(lambda bias, a, b: TritonAddmm.apply(bias, a, b)),
    },
    sweep=SWEEP,
    full=FULL,
    slow_backends=["compile"],
)
