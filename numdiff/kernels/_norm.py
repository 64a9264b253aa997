"""The Triton kernels of layer norm and RMS norm, which is layer norm with no mean and no bias."""

# Triton reads annotations as argument types, so its kernels have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch

from numdiff.kernels._triton import load_tile, row_tiling, store_tile, tl, triton


@triton.jit
def load_vector(ptr, index, length, stride):
    return tl.load(ptr + index.to(tl.int64) * stride, mask=index < length, other=0.0).to(tl.float32)


@triton.jit
def norm_forward(
    x_ptr, weight_ptr, bias_ptr, y_ptr, mean_ptr, rstd_ptr, rows, eps,
    row_stride, col_stride, weight_stride, bias_stride,
    CENTER: tl.constexpr, COLS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    sums = tl.full((BLOCK_ROWS, BLOCK_COLS), 0.0, tl.float32)
    if CENTER:
        for start in range(0, COLS, BLOCK_COLS):
            col = start + tl.arange(0, BLOCK_COLS)
            sums += load_tile(x_ptr, row, col, rows, COLS, row_stride, col_stride).to(tl.float32)
    mean = tl.sum(sums, axis=1) / COLS
    # A second pass for the variance: E[x^2] - E[x]^2 cancels when the mean is large.
    squares = tl.full((BLOCK_ROWS, BLOCK_COLS), 0.0, tl.float32)
    for start in range(0, COLS, BLOCK_COLS):
        col = start + tl.arange(0, BLOCK_COLS)
        x = load_tile(x_ptr, row, col, rows, COLS, row_stride, col_stride).to(tl.float32)
        x = tl.where(col[None, :] < COLS, x - mean[:, None], 0.0)
        squares += x * x
    rstd = 1.0 / tl.sqrt(tl.sum(squares, axis=1) / COLS + eps)
    tl.store(mean_ptr + row, mean, mask=row < rows)
    tl.store(rstd_ptr + row, rstd, mask=row < rows)
    for start in range(0, COLS, BLOCK_COLS):
        col = start + tl.arange(0, BLOCK_COLS)
        x = load_tile(x_ptr, row, col, rows, COLS, row_stride, col_stride).to(tl.float32)
        weight = load_vector(weight_ptr, col, COLS, weight_stride)
        y = (x - mean[:, None]) * rstd[:, None] * weight[None, :]
        if CENTER:
            y += load_vector(bias_ptr, col, COLS, bias_stride)[None, :]
        store_tile(y_ptr, row, col, rows, COLS, y)


@triton.jit
def norm_backward_input(
    x_ptr, weight_ptr, dy_ptr, mean_ptr, rstd_ptr, dx_ptr, rows,
    row_stride, col_stride, dy_row_stride, dy_col_stride, weight_stride,
    CENTER: tl.constexpr, COLS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    mean = load_vector(mean_ptr, row, rows, 1)[:, None]
    rstd = load_vector(rstd_ptr, row, rows, 1)[:, None]
    sums = tl.full((BLOCK_ROWS, BLOCK_COLS), 0.0, tl.float32)
    products = tl.full((BLOCK_ROWS, BLOCK_COLS), 0.0, tl.float32)
    for start in range(0, COLS, BLOCK_COLS):
        col = start + tl.arange(0, BLOCK_COLS)
        x = load_tile(x_ptr, row, col, rows, COLS, row_stride, col_stride).to(tl.float32)
        dy = load_tile(dy_ptr, row, col, rows, COLS, dy_row_stride, dy_col_stride).to(tl.float32)
        weighted = dy * load_vector(weight_ptr, col, COLS, weight_stride)[None, :]
        products += weighted * ((x - mean) * rstd)
        if CENTER:
            sums += weighted
    through_mean = tl.sum(sums, axis=1)[:, None] / COLS
    through_rstd = tl.sum(products, axis=1)[:, None] / COLS
    for start in range(0, COLS, BLOCK_COLS):
        col = start + tl.arange(0, BLOCK_COLS)
        x = load_tile(x_ptr, row, col, rows, COLS, row_stride, col_stride).to(tl.float32)
        dy = load_tile(dy_ptr, row, col, rows, COLS, dy_row_stride, dy_col_stride).to(tl.float32)
        weighted = dy * load_vector(weight_ptr, col, COLS, weight_stride)[None, :]
        dx = (weighted - through_mean - (x - mean) * rstd * through_rstd) * rstd
        store_tile(dx_ptr, row, col, rows, COLS, dx)


@triton.jit
def norm_backward_parameters(
    x_ptr, dy_ptr, mean_ptr, rstd_ptr, dweight_ptr, dbias_ptr, cols,
    row_stride, col_stride, dy_row_stride, dy_col_stride,
    CENTER: tl.constexpr, ROWS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    """One program walks down each strip of columns, so no atomics decide the order of the sums."""
    col = tl.program_id(0).to(tl.int64) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    dweight = tl.full((BLOCK_ROWS, BLOCK_COLS), 0.0, tl.float32)
    dbias = tl.full((BLOCK_ROWS, BLOCK_COLS), 0.0, tl.float32)
    for start in range(0, ROWS, BLOCK_ROWS):
        row = start + tl.arange(0, BLOCK_ROWS)
        mean = load_vector(mean_ptr, row, ROWS, 1)[:, None]
        rstd = load_vector(rstd_ptr, row, ROWS, 1)[:, None]
        x = load_tile(x_ptr, row, col, ROWS, cols, row_stride, col_stride).to(tl.float32)
        dy = load_tile(dy_ptr, row, col, ROWS, cols, dy_row_stride, dy_col_stride).to(tl.float32)
        dweight += dy * ((x - mean) * rstd)
        dbias += dy
    tl.store(dweight_ptr + col, tl.sum(dweight, axis=0), mask=col < cols)
    if CENTER:
        tl.store(dbias_ptr + col, tl.sum(dbias, axis=0), mask=col < cols)


class TritonNorm(torch.autograd.Function):
    """Layer norm when given a bias, and RMS norm when given None."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, eps: float
    ) -> torch.Tensor:
        y = x.new_empty(x.shape)
        mean, rstd = (x.new_empty(len(x), dtype=torch.float32) for _ in range(2))
        strides = (*x.stride(), weight.stride(0), 0 if bias is None else bias.stride(0))
        ctx.center = bias is not None
        grid, constants = row_tiling(x)
        norm_forward[grid](
            x, weight, bias, y, mean, rstd, len(x), eps, *strides, CENTER=ctx.center, **constants
        )
        ctx.save_for_backward(x, weight, mean, rstd)
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, mean, rstd = ctx.saved_tensors
        rows, cols = x.shape
        dx, dweight = x.new_empty(x.shape), weight.new_empty(cols)
        dbias = weight.new_empty(cols) if ctx.center else None
        strides = (*x.stride(), *dy.stride())
        grid, constants = row_tiling(x)
        norm_backward_input[grid](
            x, weight, dy, mean, rstd, dx, rows, *strides, weight.stride(0),
            CENTER=ctx.center, **constants,
        )  # fmt: skip
        norm_backward_parameters[(triton.cdiv(cols, 128),)](
            x, dy, mean, rstd, dweight, dbias, cols, *strides,
            CENTER=ctx.center, ROWS=rows, BLOCK_ROWS=32, BLOCK_COLS=128,
        )  # fmt: skip
        return dx, dweight, dbias, None
