"""Cross entropy of each row of logits, unreduced: each row gets its own upstream gradient."""

# Triton reads annotations as argument types, so its kernels have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
from torch.nn import functional

import numdiff
from numdiff.kernels._sweeps import in_each_float
from numdiff.kernels._triton import load_tile, row_tiling, store_tile, tl, triton, triton_backend
from numdiff.kernels.softmax import row_max_and_total

IGNORED = -100  # Torch's default ignore_index.


@triton.jit
def cross_entropy_forward(
    x_ptr, target_ptr, loss_ptr, top_ptr, total_ptr, rows, row_stride, col_stride, target_stride,
    COLS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    top, total = row_max_and_total(x_ptr, row, rows, row_stride, col_stride, COLS, BLOCK_ROWS, BLOCK_COLS)
    target = tl.load(target_ptr + row * target_stride, mask=row < rows, other=-1)
    counted = (target >= 0) & (target < COLS)
    chosen = tl.load(x_ptr + row * row_stride + target * col_stride, mask=counted, other=0.0)
    loss = tl.where(counted, tl.log(total) + (top - chosen.to(tl.float32)), 0.0)
    tl.store(loss_ptr + row, loss, mask=row < rows)
    tl.store(top_ptr + row, top, mask=row < rows)
    tl.store(total_ptr + row, total, mask=row < rows)


@triton.jit
def cross_entropy_backward(
    x_ptr, target_ptr, dloss_ptr, top_ptr, total_ptr, dx_ptr, rows,
    row_stride, col_stride, target_stride, dloss_stride,
    COLS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    target = tl.load(target_ptr + row * target_stride, mask=row < rows, other=-1)
    counted = (target >= 0) & (target < COLS)
    dloss = tl.load(dloss_ptr + row * dloss_stride, mask=counted, other=0.0).to(tl.float32)
    top = tl.load(top_ptr + row, mask=row < rows, other=0.0)
    total = tl.load(total_ptr + row, mask=row < rows, other=1.0)
    for start in range(0, COLS, BLOCK_COLS):
        col = start + tl.arange(0, BLOCK_COLS)
        x = load_tile(x_ptr, row, col, rows, COLS, row_stride, col_stride).to(tl.float32)
        p = tl.exp(x - top[:, None]) / total[:, None]
        dx = tl.where(col[None, :] == target[:, None], p - 1.0, p) * dloss[:, None]
        store_tile(dx_ptr, row, col, rows, COLS, dx)


class TritonCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        loss = x.new_empty(len(x))
        top, total = (x.new_empty(len(x), dtype=torch.float32) for _ in range(2))
        strides = (*x.stride(), *target.stride())
        grid, constants = row_tiling(x)
        cross_entropy_forward[grid](x, target, loss, top, total, len(x), *strides, **constants)
        ctx.save_for_backward(x, target, top, total)
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: torch.Tensor) -> tuple[torch.Tensor, None]:
        x, target, top, total = ctx.saved_tensors
        dx = x.new_empty(x.shape)
        strides = (*x.stride(), *target.stride(), *dloss.stride())
        grid, constants = row_tiling(x)
        cross_entropy_backward[grid](x, target, dloss, top, total, dx, len(x), *strides, **constants)
        return dx, None


def eager(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """In float32 at least, as models do: rounded log-probabilities would spoil the gradient."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return functional.cross_entropy(wide, target, reduction="none").to(logits.dtype)


def inputs(rows: int, vocab: int, dtype: torch.dtype, rng: numdiff.Rng) -> dict[str, Any]:
    """Every fifth row is ignored, and the first one's target is the last class."""
    target = rng.integers((rows,), high=vocab)
    target[4::5] = IGNORED
    target[:1] = vocab - 1
    logits = rng.normal((rows, vocab), dtype=dtype, std=2)
    return {"logits": logits.requires_grad_(), "target": target}


cross_entropy = numdiff.Kernel(
    "cross_entropy",
    inputs=inputs,
    backends={
        "eager": eager,
        "compile": numdiff.compiled(eager),
        "triton": triton_backend(lambda logits, target: TritonCrossEntropy.apply(logits, target)),
    },
    sweep=in_each_float("rows vocab", [(1, 33), (37, 127), (16, 256), (9, 1025)]),
    full=in_each_float("rows vocab", [(0, 64), (257, 1), (513, 1000), (64, 32000), (33, 50257), (7, 128256)]),
    slow_backends=["compile"],
)
