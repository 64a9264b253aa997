"""What the Triton backends share. It imports without Triton too, and they are then skipped.

The length of a reduced axis is a `tl.constexpr` throughout the catalogue: under NumPy 2.4,
the interpreter of Triton 3.6 and older cannot run a `for` loop whose bound is a run-time value.
"""

# Triton reads annotations as argument types, so its kernels have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import functools
from collections.abc import Callable
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch

import numdiff
from numdiff.kernels._sweeps import FLOATS

__all__ = ["dot_precision", "load_tile", "row_tiling", "store_tile", "tl", "triton", "triton_backend"]

# A bare folder of that name, which uninstalling can leave, has no origin.
INSTALLED = getattr(find_spec("triton"), "origin", None) is not None

if INSTALLED:
    import triton
    import triton.language as tl
else:  # Just enough to define the kernels, which never run.
    tl = SimpleNamespace(constexpr=object)
    triton = SimpleNamespace(
        jit=lambda kernel: kernel,
        autotune=lambda **options: lambda kernel: kernel,
        Config=lambda blocks, **options: None,
    )


def triton_backend(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Make `function` a backend that is skipped where these kernels cannot run."""

    @functools.wraps(function)
    def backend(**inputs: Any) -> torch.Tensor:
        if not INSTALLED:
            raise numdiff.Skip("Triton is not installed: pip install triton")
        for value in inputs.values():
            if torch.is_tensor(value) and value.dtype not in (*FLOATS, torch.int64):
                raise numdiff.Skip(f"this kernel accumulates in float32 and takes no {value.dtype}")
        return function(**inputs)

    return backend


def dot_precision(dtype: torch.dtype) -> str:
    """The `input_precision` of `tl.dot` that follows torch's TF32 flag for matrix products."""
    flags = torch.backends.cuda.matmul
    # The older getter raises once the newer flag, added in torch 2.9, has been set.
    tf32 = flags.fp32_precision == "tf32" if hasattr(flags, "fp32_precision") else flags.allow_tf32
    return "tf32" if tf32 and dtype == torch.float32 else "ieee"


def row_tiling(x: torch.Tensor) -> tuple[tuple[int], dict[str, int]]:
    """The grid and constants of a kernel whose programs each walk along a few rows of `x`."""
    rows, cols = x.shape
    block_cols = min(max(triton.next_power_of_2(cols), 16), 512)
    block_rows = min(4096 // block_cols, 32)
    constants = {"COLS": cols, "BLOCK_ROWS": block_rows, "BLOCK_COLS": block_cols}
    return (triton.cdiv(rows, block_rows),), constants


@triton.jit
def load_tile(ptr, row, col, rows, cols, row_stride, col_stride):
    """The elements `[row, col]` of a `rows` x `cols` matrix, and zero past its edges."""
    row, col = row.to(tl.int64)[:, None], col.to(tl.int64)[None, :]
    inside = (row < rows) & (col < cols)
    return tl.load(ptr + row * row_stride + col * col_stride, mask=inside, other=0.0)


@triton.jit
def store_tile(ptr, row, col, rows, cols, tile):
    """Round `tile` into the elements `[row, col]` of a contiguous `rows` x `cols` matrix."""
    row, col = row.to(tl.int64)[:, None], col.to(tl.int64)[None, :]
    inside = (row < rows) & (col < cols)
    tl.store(ptr + row * cols + col, tile.to(ptr.dtype.element_ty), mask=inside)
