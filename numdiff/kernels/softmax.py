"""Softmax over the last axis of a matrix."""

# Triton reads annotations as argument types, so its kernels have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch

import numdiff
from numdiff.kernels._sweeps import in_each_float
from numdiff.kernels._triton import load_tile, row_tiling, store_tile, tl, triton, triton_backend


@triton.jit
def row_max_and_total(
    x_ptr, row, rows, row_stride, col_stride,
    COLS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    """Each row's maximum, and its sum of exp(x - maximum), in one pass."""
    # The lowest finite float32: from minus infinity, a masked first tile would give NaN.
    top = tl.full((BLOCK_ROWS,), -3.4028234663852886e38, tl.float32)
    total = tl.full((BLOCK_ROWS,), 0.0, tl.float32)
    for start in range(0, COLS, BLOCK_COLS):
        col = start + tl.arange(0, BLOCK_COLS)
        x = load_tile(x_ptr, row, col, rows, COLS, row_stride, col_stride).to(tl.float32)
        x = tl.where(col[None, :] < COLS, x, float("-inf"))
        new_top = tl.maximum(top, tl.max(x, axis=1))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top[:, None]), axis=1)
        top = new_top
    return top, total


@triton.jit
def softmax_forward(
    x_ptr, y_ptr, rows, row_stride, col_stride,
    COLS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    top, total = row_max_and_total(x_ptr, row, rows, row_stride, col_stride, COLS, BLOCK_ROWS, BLOCK_COLS)
    for start in range(0, COLS, BLOCK_COLS):
        col = start + tl.arange(0, BLOCK_COLS)
        x = load_tile(x_ptr, row, col, rows, COLS, row_stride, col_stride).to(tl.float32)
        x = tl.where(col[None, :] < COLS, x, float("-inf"))
        store_tile(y_ptr, row, col, rows, COLS, tl.exp(x - top[:, None]) / total[:, None])


@triton.jit
def softmax_backward(
    y_ptr, dy_ptr, dx_ptr, rows, dy_row_stride, dy_col_stride,
    COLS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    products = tl.full((BLOCK_ROWS, BLOCK_COLS), 0.0, tl.float32)
    for start in range(0, COLS, BLOCK_COLS):
        col = start + tl.arange(0, BLOCK_COLS)
        y = load_tile(y_ptr, row, col, rows, COLS, COLS, 1).to(tl.float32)
        dy = load_tile(dy_ptr, row, col, rows, COLS, dy_row_stride, dy_col_stride).to(tl.float32)
        products += y * dy
    expected = tl.sum(products, axis=1)[:, None]
    for start in range(0, COLS, BLOCK_COLS):
        col = start + tl.arange(0, BLOCK_COLS)
        y = load_tile(y_ptr, row, col, rows, COLS, COLS, 1).to(tl.float32)
        dy = load_tile(dy_ptr, row, col, rows, COLS, dy_row_stride, dy_col_stride).to(tl.float32)
        store_tile(dx_ptr, row, col, rows, COLS, y * (dy - expected))


class TritonSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        y = x.new_empty(x.shape)
        grid, constants = row_tiling(x)
        softmax_forward[grid](x, y, len(x), *x.stride(), **constants)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> torch.Tensor:
        (y,) = ctx.saved_tensors
        dx = torch.empty_like(y)
        grid, constants = row_tiling(y)
        softmax_backward[grid](y, dy, dx, len(y), *dy.stride(), **constants)
        return dx


def eager(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(-1)


def inputs(rows: int, cols: int, dtype: torch.dtype, rng: numdiff.Rng) -> dict[str, Any]:
    """From eight rows on, the last two are masked: half of one, and all of the other."""
    x = rng.normal((rows, cols), dtype=dtype)
    if rows >= 8:
        x[-2, : cols // 2] = -torch.inf
        x[-1] = torch.finfo(dtype).min
    return {"x": x.requires_grad_()}


softmax = numdiff.Kernel(
    "softmax",
    inputs=inputs,
    backends={
        "eager": eager,
        "compile": numdiff.compiled(eager),
        "triton": triton_backend(lambda x: TritonSoftmax.apply(x)),
    },
    sweep=in_each_float("rows cols", [(1, 1), (37, 127), (16, 256), (9, 1025)]),
    full=in_each_float(
        "rows cols",
        [(0, 64), (257, 1), (1, 4097), (513, 1000), (1024, 1024), (4099, 127), (33, 50257)],
    ),
    slow_backends=["compile"],
)
