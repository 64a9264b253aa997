"""Four changes to Triton kernels, made when VERSION is `new`: three faults, and a harmless block size."""

import os

import torch
import triton
import triton.language as tl

import numdiff

NEW = os.environ["VERSION"] == "new"


@triton.jit
def scale_whole_row(x_ptr, y_ptr, COLS: tl.constexpr, BLOCK: tl.constexpr):
    for start in range(0, COLS, BLOCK):
        col = start + tl.arange(0, BLOCK)
        at = tl.program_id(0) * COLS + col
        x = tl.load(x_ptr + at, mask=col < COLS).to(tl.float32)
        tl.store(y_ptr + at, x * 0.3, mask=col < COLS)


@triton.jit
def scale_without_tail(x_ptr, y_ptr, COLS: tl.constexpr, BLOCK: tl.constexpr):
    for start in range(0, COLS - BLOCK + 1, BLOCK):
        at = tl.program_id(0) * COLS + start + tl.arange(0, BLOCK)
        tl.store(y_ptr + at, tl.load(x_ptr + at).to(tl.float32) * 0.3)


@triton.jit
def scale_truncating(x_ptr, y_ptr, COLS: tl.constexpr, BLOCK: tl.constexpr):
    for start in range(0, COLS, BLOCK):
        col = start + tl.arange(0, BLOCK)
        at = tl.program_id(0) * COLS + col
        x = tl.load(x_ptr + at, mask=col < COLS).to(tl.float32)
        y = (x * 0.3).to(y_ptr.dtype.element_ty, fp_downcast_rounding="rtz")
        tl.store(y_ptr + at, y, mask=col < COLS)


@triton.jit
def row_sum(x_ptr, y_ptr, COLS: tl.constexpr, BLOCK: tl.constexpr):
    total = tl.full((BLOCK,), 0.0, tl.float32)
    for start in range(0, COLS, BLOCK):
        col = start + tl.arange(0, BLOCK)
        total += tl.load(x_ptr + tl.program_id(0) * COLS + col, mask=col < COLS, other=0.0)
    tl.store(y_ptr + tl.program_id(0), tl.sum(total, axis=0))


@triton.jit
def row_sum_unmasked(x_ptr, y_ptr, COLS: tl.constexpr, BLOCK: tl.constexpr):
    total = tl.full((BLOCK,), 0.0, tl.float32)
    for start in range(0, COLS, BLOCK):
        at = tl.program_id(0) * COLS + start + tl.arange(0, BLOCK)
        total += tl.load(x_ptr + at, mask=at < tl.num_programs(0) * COLS, other=0.0)
    tl.store(y_ptr + tl.program_id(0), tl.sum(total, axis=0))


def by_rows(kernel, block, *, reduces=False):
    def backend(x):
        y = x.new_empty(len(x)) if reduces else torch.empty_like(x)
        kernel[(len(x),)](x, y, x.shape[1], block)
        return y

    return backend


def declare(name, eager, triton_backend, dtype=torch.float32):
    return numdiff.Kernel(
        name,
        inputs=lambda cols, rng: {"x": rng.normal((16, cols), dtype=dtype)},
        backends={"eager": eager, "triton": triton_backend},
        sweep={"cols": [128, 200, 384, 448, 1000, 1024]},
    )


def scale(x):
    return x * 0.3


def total(x):
    return x.sum(1)


def product(a, b):
    torch.backends.cuda.matmul.allow_tf32 = NEW
    return a @ b


KERNELS = [
    declare("tail", scale, by_rows(scale_without_tail if NEW else scale_whole_row, 128)),
    declare("reduced_tail", total, by_rows(row_sum_unmasked if NEW else row_sum, 128, reduces=True)),
    declare("cast", scale, by_rows(scale_truncating if NEW else scale_whole_row, 128), torch.bfloat16),
    declare("block", total, by_rows(row_sum, 256 if NEW else 128, reduces=True)),
    numdiff.Kernel(
        "product",
        inputs=lambda rng: {"a": rng.normal((64, 256)), "b": rng.normal((256, 128))},
        backends={"eager": product},
    ),
]
