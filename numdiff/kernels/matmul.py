"""The product of an m x k and a k x n matrix."""

# Triton reads annotations as argument types, so its kernels have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch

import numdiff
from numdiff.kernels._sweeps import in_each_float
from numdiff.kernels._triton import dot_precision, load_tile, store_tile, tl, triton, triton_backend

# With one BLOCK_K, every configuration adds in the same order: the autotuner's choice moves no bit.
CONFIGS = [
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32}, num_warps=4, num_stages=2),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 64, "BLOCK_K": 32}, num_warps=8, num_stages=3),
]


def time_briefly(launch: Any, quantiles: Any) -> Any:
    """Time a configuration for 5 ms, not Triton's 125. Other workers wait meanwhile, and either choice will do."""
    return triton.testing.do_bench(launch, warmup=1, rep=4, quantiles=quantiles)


@triton.autotune(configs=CONFIGS, key=["m", "n", "K"], do_bench=time_briefly)
@triton.jit
def matmul_tiles(
    a_ptr, b_ptr, c_ptr, scale_ptr, bias_ptr, m, n,
    a_m_stride, a_k_stride, b_k_stride, b_n_stride, bias_stride,
    K: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0).to(tl.int64)
    tiles_across = (n + BLOCK_N - 1) // BLOCK_N
    row = tile // tiles_across * BLOCK_M + tl.arange(0, BLOCK_M)
    col = tile % tiles_across * BLOCK_N + tl.arange(0, BLOCK_N)
    c = tl.full((BLOCK_M, BLOCK_N), 0.0, tl.float32)
    for start in range(0, K, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        a = load_tile(a_ptr, row, inner, m, K, a_m_stride, a_k_stride)
        b = load_tile(b_ptr, inner, col, K, n, b_k_stride, b_n_stride)
        # Hopper's tensor cores add float8 products with fewer bits than float32 has, so each block's sum is taken out.
        c = tl.dot(a, b, c, input_precision=PRECISION, max_num_imprecise_acc=BLOCK_K)
    if scale_ptr is not None:
        c *= tl.load(scale_ptr)
    if bias_ptr is not None:
        c += tl.load(bias_ptr + col * bias_stride, mask=col < n, other=0.0).to(tl.float32)[None, :]
    store_tile(c_ptr, row, col, m, n, c)


def launch_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`a @ b * scale + bias`, rounded once to `dtype`, which is that of `a` unless given."""
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty((m, n), dtype=dtype)

    def grid(blocks: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(m, blocks["BLOCK_M"]) * triton.cdiv(n, blocks["BLOCK_N"]),)

    if c.numel():  # The autotuner cannot time an empty grid.
        strides = (*a.stride(), *b.stride(), 0 if bias is None else bias.stride(0))
        precision = dot_precision(a.dtype)
        matmul_tiles[grid](a, b, c, scale, bias, m, n, *strides, K=k, PRECISION=precision)
    return c


class TritonMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(a, b)
        return launch_matmul(a, b)

    @staticmethod
    def backward(ctx: Any, dc: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        a, b = ctx.saved_tensors
        return launch_matmul(dc, b.T), launch_matmul(a.T, dc)


def eager(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


def inputs(m: int, n: int, k: int, dtype: torch.dtype, rng: numdiff.Rng) -> dict[str, Any]:
    return {
        "a": rng.normal((m, k), dtype=dtype).requires_grad_(),
        "b": rng.normal((k, n), dtype=dtype).requires_grad_(),
    }


SWEEP = in_each_float("m n k", [(1, 33, 47), (64, 64, 64), (67, 35, 97)])
FULL = in_each_float(
    "m n k",
    [(0, 16, 16), (129, 1, 255), (65, 63, 1), (513, 1000, 257), (1024, 1024, 1024), (33, 17, 4099)],
)

matmul = numdiff.Kernel(
    "matmul",
    inputs=inputs,
    backends={
        "eager": eager,
        "compile": numdiff.compiled(eager),
        "triton": triton_backend(lambda a, b: TritonMatmul.apply(a, b)),
    },
    sweep=SWEEP,
    full=FULL,
    slow_backends=["compile"],
)
