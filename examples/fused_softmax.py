"""A Triton softmax beside torch's own: `numdiff capture examples/fused_softmax.py --verify`."""

import torch
import triton
import triton.language as tl

import numdiff


@triton.jit
def forward_kernel(x_ptr, y_ptr, cols, BLOCK: tl.constexpr):
    col = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * cols + col, col < cols
    x = tl.load(x_ptr + at, mask=inside, other=float("-inf")).to(tl.float32)
    weights = tl.exp(x - tl.max(x, axis=0))
    tl.store(y_ptr + at, weights / tl.sum(weights, axis=0), mask=inside)


@triton.jit
def backward_kernel(y_ptr, dy_ptr, dx_ptr, cols, BLOCK: tl.constexpr):
    col = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * cols + col, col < cols
    y = tl.load(y_ptr + at, mask=inside, other=0.0).to(tl.float32)
    dy = tl.load(dy_ptr + at, mask=inside, other=0.0).to(tl.float32)
    tl.store(dx_ptr + at, y * (dy - tl.sum(y * dy, axis=0)), mask=inside)


class FusedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.contiguous()
        y, (rows, cols) = torch.empty_like(x), x.shape
        forward_kernel[(rows,)](x, y, cols, BLOCK=triton.next_power_of_2(cols))
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        dx, (rows, cols) = torch.empty_like(y), y.shape
        backward_kernel[(rows,)](y, dy.contiguous(), dx, cols, BLOCK=triton.next_power_of_2(cols))
        return dx


def inputs(rows, cols, dtype, rng):
    return {"x": rng.normal((rows, cols), dtype=dtype).requires_grad_()}


softmax = numdiff.Kernel(
    "softmax",
    inputs=inputs,
    backends={"eager": lambda x: x.softmax(-1), "triton": lambda x: FusedSoftmax.apply(x)},
    sweep={"rows": [16], "cols": [256, 1000, 1024], "dtype": [torch.float32, torch.float16]},
)
