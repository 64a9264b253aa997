"""A linear layer trained in float8, with one dynamic scale for each tensor.

Inputs and weights are rounded to e4m3 and the upstream gradient to e5m2. The reference is the
layer without that rounding, and the `bfloat16` backend is the layer that float8 replaces.
"""

# Triton reads annotations as argument types, so its kernels have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import numdiff
from numdiff.kernels._sweeps import in_each_float
from numdiff.kernels._triton import load_tile, store_tile, tl, triton, triton_backend
from numdiff.kernels.matmul import launch_matmul

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SMALLEST_MAX = 1e-12  # Keeps the scale of an all-zero tensor finite.
BLOCK = 64

# product(a, b, dtype) is a @ b.T, with a rounded to dtype and b to e4m3. It ends in a copy:
# compiled by torch 2.11, a Function whose last step hands on an intermediate unchanged gets zero gradients.
Product = Callable[[torch.Tensor, torch.Tensor, torch.dtype], torch.Tensor]


@triton.jit
def locate(cols, BLOCK: tl.constexpr):
    tile = tl.program_id(0).to(tl.int64)
    tiles_across = (cols + BLOCK - 1) // BLOCK
    index = tl.arange(0, BLOCK)
    return tile // tiles_across * BLOCK + index, tile % tiles_across * BLOCK + index


@triton.jit
def tile_maxima(x_ptr, maxima_ptr, rows, cols, row_stride, col_stride, BLOCK: tl.constexpr):
    row, col = locate(cols, BLOCK)
    x = load_tile(x_ptr, row, col, rows, cols, row_stride, col_stride).to(tl.float32)
    tl.store(maxima_ptr + tl.program_id(0), tl.max(tl.max(tl.abs(x), axis=1), axis=0))


@triton.jit
def scale_and_round(
    x_ptr, scale_ptr, rounded_ptr, rows, cols, row_stride, col_stride,
    LIMIT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, col = locate(cols, BLOCK)
    x = load_tile(x_ptr, row, col, rows, cols, row_stride, col_stride).to(tl.float32)
    scaled = tl.minimum(tl.maximum(x * tl.load(scale_ptr), -LIMIT), LIMIT)
    store_tile(rounded_ptr, row, col, rows, cols, scaled)


def scale_for(largest: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The scale that takes `largest` to the top of `dtype`'s range.

    It divides in float64, where eager and compiled code round alike: one ULP of difference in
    the scale would move some elements by a whole float8 step.
    """
    return (torch.finfo(dtype).max / largest.double().clamp(min=SMALLEST_MAX)).float()


def launch_rounding(x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """A contiguous float8 copy of `x * scale`, and the scale."""
    tiles = triton.cdiv(x.shape[0], BLOCK) * triton.cdiv(x.shape[1], BLOCK)
    maxima = x.new_empty(tiles, dtype=torch.float32)
    tile_maxima[(tiles,)](x, maxima, *x.shape, *x.stride(), BLOCK=BLOCK)
    scale = scale_for(maxima.max(), dtype)
    rounded = x.new_empty(x.shape, dtype=dtype)
    limit = torch.finfo(dtype).max
    scale_and_round[(tiles,)](x, scale, rounded, *x.shape, *x.stride(), LIMIT=limit, BLOCK=BLOCK)
    return rounded, scale


def triton_product(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    (a8, a_scale), (b8, b_scale) = launch_rounding(a, dtype), launch_rounding(b, E4M3)
    return launch_matmul(a8, b8.T, scale=1 / (a_scale * b_scale), dtype=a.dtype)


def rounding(x: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Like `launch_rounding`, but padded with zeros to the multiples of 16 that cuBLAS needs."""
    scale, limit = scale_for(x.abs().max(), dtype), torch.finfo(dtype).max
    scaled = (x.float() * scale).clamp(-limit, limit)
    padded = functional.pad(scaled, (0, -x.shape[1] % 16, 0, -x.shape[0] % 16))
    return padded.to(dtype).contiguous(), scale


def hardware_product(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    (a8, a_scale), (b8, b_scale) = rounding(a, dtype), rounding(b, E4M3)
    c = torch._scaled_mm(a8, b8.T, 1 / a_scale, 1 / b_scale, out_dtype=a.dtype)
    return c[: len(a), : len(b)].clone(memory_format=torch.contiguous_format)


def emulated_product(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    (a8, a_scale), (b8, b_scale) = rounding(a, dtype), rounding(b, E4M3)
    c = a8.float() @ b8.float().T
    return (c[: len(a), : len(b)] / (a_scale * b_scale)).to(a.dtype, copy=True)


def linear_with(product: Product) -> Callable[..., torch.Tensor]:
    """The layer whose three matrix products, one forward and two backward, are `product`."""

    class Float8Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            ctx.save_for_backward(x, weight)
            return product(x, weight, E4M3)

        @staticmethod
        def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            x, weight = ctx.saved_tensors
            return product(dy, weight.T, E5M2), product(dy.T, x.T, E5M2)

    return lambda x, weight: Float8Linear.apply(x, weight)


def has_float8_units(x: torch.Tensor) -> bool:
    return x.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(x.device) >= (8, 9)


hardware, emulated = linear_with(hardware_product), linear_with(emulated_product)
compiled_hardware, compiled_emulated = numdiff.compiled(hardware), numdiff.compiled(emulated)


def require_float8_in_triton(x: torch.Tensor) -> None:
    if x.is_cuda and not has_float8_units(x):
        raise numdiff.Skip("float8 in Triton needs an NVIDIA GPU of compute capability 8.9 or more")


def eager(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (hardware if has_float8_units(x) else emulated)(x, weight)


def compiled(x: torch.Tensor, weight: torch.Tensor) -> Any:
    require_float8_in_triton(x)
    return (compiled_hardware if has_float8_units(x) else compiled_emulated)(x, weight)


def in_triton(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    require_float8_in_triton(x)
    return linear_with(triton_product)(x, weight)


def in_bfloat16(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.linear(x.bfloat16(), weight.bfloat16()).to(x.dtype)


def inputs(m: int, n: int, k: int, dtype: torch.dtype, rng: numdiff.Rng) -> dict[str, Any]:
    """Weights are as small as trained ones: unscaled, many would be subnormal in e4m3."""
    return {
        "x": rng.normal((m, k), dtype=dtype).requires_grad_(),
        "weight": rng.normal((n, k), dtype=dtype, std=0.02).requires_grad_(),
    }


float8_linear = numdiff.Kernel(
    "float8_linear",
    inputs=inputs,
    backends={
        "eager": eager,
        "compile": compiled,
        "triton": triton_backend(in_triton),
        "bfloat16": in_bfloat16,
    },
    reference=lambda x, weight: functional.linear(x, weight),
    sweep=in_each_float("m n k", [(1, 48, 64), (16, 32, 16), (67, 35, 97)]),
    full=in_each_float("m n k", [(129, 1, 255), (513, 1000, 257), (1024, 1024, 1024), (32, 48, 4096)]),
    # Rounding leaves about 31.5 dB in e4m3 and 25.5 dB in e5m2. The noise of two operands adds,
    # which gives 28.5 dB forward and 24.5 dB backward; small tensors scatter by a few dB.
    tolerance=[
        numdiff.Rule(
            match="*/output", command="verify", min_sqnr=24, reason="both operands are rounded to e4m3"
        ),
        numdiff.Rule(
            match="*/grad*", command="verify", min_sqnr=20, reason="the gradient is rounded to e5m2"
        ),
    ],
    slow_backends=["compile"],
)
