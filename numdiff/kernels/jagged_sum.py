"""The sum of a jagged (B, *, M) nested tensor over its ragged axis."""

# Triton reads annotations as argument types, so its kernels have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from typing import Any

import torch

import numdiff
from numdiff.kernels._sweeps import FLOATS
from numdiff.kernels._triton import load_tile, store_tile, tl, triton, triton_backend


@triton.jit
def locate(offsets_ptr, offsets_stride, rows, cols, BLOCK_B: tl.constexpr, BLOCK_M: tl.constexpr):
    """This program's batch rows and columns, and where each of those rows begins and ends."""
    tile = tl.program_id(0).to(tl.int64)
    tiles_across = (cols + BLOCK_M - 1) // BLOCK_M
    row = tile // tiles_across * BLOCK_B + tl.arange(0, BLOCK_B)
    col = tile % tiles_across * BLOCK_M + tl.arange(0, BLOCK_M)
    begin = tl.load(offsets_ptr + row * offsets_stride, mask=row < rows, other=0)
    end = tl.load(offsets_ptr + (row + 1) * offsets_stride, mask=row < rows, other=0)
    return row, col, begin.to(tl.int64), end.to(tl.int64)


@triton.jit
def jagged_sum_forward(
    values_ptr, offsets_ptr, sums_ptr, rows, cols, offsets_stride, position_stride, col_stride,
    BLOCK_B: tl.constexpr, BLOCK_SEQ: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    row, col, begin, end = locate(offsets_ptr, offsets_stride, rows, cols, BLOCK_B, BLOCK_M)
    position = begin[:, None, None] + tl.arange(0, BLOCK_SEQ)[None, :, None]
    sums = tl.full((BLOCK_B, BLOCK_SEQ, BLOCK_M), 0.0, tl.float32)
    remaining = tl.max(end - begin, axis=0)
    while remaining > 0:
        inside = (position < end[:, None, None]) & (col[None, None, :] < cols)
        pointers = values_ptr + position * position_stride + col[None, None, :] * col_stride
        sums += tl.load(pointers, mask=inside, other=0.0).to(tl.float32)
        position += BLOCK_SEQ
        remaining -= BLOCK_SEQ
    store_tile(sums_ptr, row, col, rows, cols, tl.sum(sums, axis=1))


@triton.jit
def jagged_sum_backward(
    dsums_ptr, offsets_ptr, dvalues_ptr, rows, cols, offsets_stride, row_stride, col_stride,
    BLOCK_B: tl.constexpr, BLOCK_SEQ: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    row, col, begin, end = locate(offsets_ptr, offsets_stride, rows, cols, BLOCK_B, BLOCK_M)
    position = begin[:, None, None] + tl.arange(0, BLOCK_SEQ)[None, :, None]
    dsums = load_tile(dsums_ptr, row, col, rows, cols, row_stride, col_stride)
    remaining = tl.max(end - begin, axis=0)
    while remaining > 0:
        inside = (position < end[:, None, None]) & (col[None, None, :] < cols)
        tl.store(dvalues_ptr + position * cols + col[None, None, :], dsums[:, None, :], mask=inside)
        position += BLOCK_SEQ
        remaining -= BLOCK_SEQ


def launch(kernel: Any, source: torch.Tensor, offsets: torch.Tensor, length: int) -> torch.Tensor:
    """Run either kernel from `source` into a new matrix of `length` rows."""
    rows, cols = len(offsets) - 1, source.shape[1]
    result = source.new_empty((length, cols))
    kernel[(triton.cdiv(rows, 16) * triton.cdiv(cols, 32),)](
        source, offsets, result, rows, cols, *offsets.stride(), *source.stride(),
        BLOCK_B=16, BLOCK_SEQ=16, BLOCK_M=32, num_warps=8,
    )  # fmt: skip
    return result


class TritonJaggedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(offsets)
        ctx.length = len(values)
        return launch(jagged_sum_forward, values, offsets, len(offsets) - 1)

    @staticmethod
    def backward(ctx: Any, dsums: torch.Tensor) -> tuple[torch.Tensor, None]:
        (offsets,) = ctx.saved_tensors
        return launch(jagged_sum_backward, dsums, offsets, ctx.length), None


def padded_sum(values: torch.Tensor, offsets: torch.Tensor, seqlen: int) -> torch.Tensor:
    """Pad each row to `seqlen` and sum. Unlike `index_add`, this is deterministic on a GPU."""
    position = offsets[:-1, None] + torch.arange(seqlen, device=offsets.device)
    inside = position < offsets[1:, None]
    return torch.where(inside[..., None], values[position % len(values)], 0.0).sum(1)


compiled_sum = numdiff.compiled(padded_sum)


def row_lengths(rows: int, seqlen: int, sparsity: float, rng: numdiff.Rng) -> torch.Tensor:
    """Lengths within 0.3 * seqlen of seqlen * (1 - sparsity). The second row of many is empty."""
    if not 0 <= sparsity <= 1:
        raise ValueError(f"sparsity is a fraction from 0 to 1, not {sparsity}")
    middle, spread = math.floor(seqlen * (1 - sparsity)), math.floor(0.3 * seqlen)
    lengths = rng.integers((rows,), low=middle - spread, high=middle + spread + 1)
    lengths = lengths.clamp(1, seqlen)
    lengths[1:2] = 0
    return lengths


def inputs(
    B: int, M: int, seqlen: int, sparsity: float, dtype: torch.dtype, rng: numdiff.Rng
) -> dict[str, Any]:
    lengths = row_lengths(B, seqlen, sparsity, rng)
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    values = rng.normal((int(offsets[-1]), M), dtype=dtype)
    x = torch.nested.nested_tensor_from_jagged(values, offsets.to(values.device))
    return {"x": x.requires_grad_(), "seqlen": seqlen}


jagged_sum = numdiff.Kernel(
    "jagged_sum",
    inputs=inputs,
    backends={
        "eager": lambda x, seqlen: padded_sum(x.values(), x.offsets(), seqlen),
        "compile": lambda x, seqlen: compiled_sum(x.values(), x.offsets(), seqlen),
        "triton": triton_backend(lambda x, seqlen: TritonJaggedSum.apply(x.values(), x.offsets())),
    },
    sweep={
        "B": [1, 19],
        "M": [1, 35],
        "seqlen": [8, 50],
        "sparsity": [0.1, 0.75],
        "dtype": [torch.float32],
    },
    full={
        "B": [3, 99],
        "M": [35, 64],
        "seqlen": [1, 500],
        "sparsity": [0.1, 0.75],
        "dtype": list(FLOATS),
    },
    slow_backends=["compile"],
)
