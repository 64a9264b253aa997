"""Self-attention, causal or not, over sequences whose first `padding` keys are masked.

With both masks, the first `padding` queries see no key at all, and their output is zero.
"""

# Triton reads annotations as argument types, so its kernels have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from typing import Any

import torch

import numdiff
from numdiff.kernels._sweeps import in_each_float
from numdiff.kernels._triton import dot_precision, load_tile, store_tile, tl, triton, triton_backend

# A stride is named for its tensor and axis: q_b (batch), q_h (head), q_s (sequence), q_d (feature).


@triton.jit
def locate(heads, SEQ: tl.constexpr, BLOCK: tl.constexpr):
    """This program's batch item, head, and block of positions."""
    program = tl.program_id(0).to(tl.int64)
    blocks = (SEQ + BLOCK - 1) // BLOCK
    head = program // blocks
    return head // heads, head % heads, program % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def mask_scores(scores, query, key, padding, SEQ: tl.constexpr, CAUSAL: tl.constexpr):
    visible = (key >= padding) & (key < SEQ) & (query < SEQ)
    if CAUSAL:
        visible = visible & (key <= query)
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def attention_forward(
    q_ptr, k_ptr, v_ptr, out_ptr, top_ptr, total_ptr,
    q_b, q_h, q_s, q_d, k_b, k_h, k_s, k_d, v_b, v_h, v_s, v_d, heads, padding, scale,
    SEQ: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    b, h, query = locate(heads, SEQ, BLOCK)
    dim = tl.arange(0, BLOCK_DIM)
    q = load_tile(q_ptr + b * q_b + h * q_h, query, dim, SEQ, DIM, q_s, q_d)
    top = tl.full((BLOCK,), -1e30, tl.float32)  # Finite, or a fully masked tile would give NaN.
    total = tl.full((BLOCK,), 0.0, tl.float32)
    out = tl.full((BLOCK, BLOCK_DIM), 0.0, tl.float32)
    for start in range(0, SEQ, BLOCK):
        key = start + tl.arange(0, BLOCK)
        k = load_tile(k_ptr + b * k_b + h * k_h, key, dim, SEQ, DIM, k_s, k_d)
        v = load_tile(v_ptr + b * v_b + h * v_h, key, dim, SEQ, DIM, v_s, v_d)
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        scores = mask_scores(scores, query[:, None], key[None, :], padding, SEQ, CAUSAL)
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        p = tl.exp((scores - new_top[:, None]) * scale)
        shrink = tl.exp((top - new_top) * scale)
        total = total * shrink + tl.sum(p, axis=1)
        out = tl.dot(p.to(v.dtype), v, out * shrink[:, None], input_precision=PRECISION)
        top = new_top
    total = tl.where(total == 0.0, 1.0, total)
    first = (b * heads + h) * SEQ
    tl.store(top_ptr + first + query, top, mask=query < SEQ)
    tl.store(total_ptr + first + query, total, mask=query < SEQ)
    store_tile(out_ptr + first * DIM, query, dim, SEQ, DIM, out / total[:, None])


@triton.jit
def attention_backward_queries(
    q_ptr, k_ptr, v_ptr, do_ptr, top_ptr, total_ptr, delta_ptr, dq_ptr,
    q_b, q_h, q_s, q_d, k_b, k_h, k_s, k_d, v_b, v_h, v_s, v_d, do_b, do_h, do_s, do_d,
    heads, padding, scale,
    SEQ: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    b, h, query = locate(heads, SEQ, BLOCK)
    dim = tl.arange(0, BLOCK_DIM)
    first = (b * heads + h) * SEQ
    q = load_tile(q_ptr + b * q_b + h * q_h, query, dim, SEQ, DIM, q_s, q_d)
    do = load_tile(do_ptr + b * do_b + h * do_h, query, dim, SEQ, DIM, do_s, do_d)
    top = tl.load(top_ptr + first + query, mask=query < SEQ, other=0.0)[:, None]
    total = tl.load(total_ptr + first + query, mask=query < SEQ, other=1.0)[:, None]
    delta = tl.full((BLOCK,), 0.0, tl.float32)
    dq = tl.full((BLOCK, BLOCK_DIM), 0.0, tl.float32)
    # The first pass sums delta from p and dp. Taking it from the rounded output is cheaper,
    # but dp - delta then fails to cancel where one key has all the weight.
    for second_pass in tl.static_range(2):
        for start in range(0, SEQ, BLOCK):
            key = start + tl.arange(0, BLOCK)
            k = load_tile(k_ptr + b * k_b + h * k_h, key, dim, SEQ, DIM, k_s, k_d)
            v = load_tile(v_ptr + b * v_b + h * v_h, key, dim, SEQ, DIM, v_s, v_d)
            scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
            scores = mask_scores(scores, query[:, None], key[None, :], padding, SEQ, CAUSAL)
            p = tl.exp((scores - top) * scale) / total
            dp = tl.dot(do, tl.trans(v), input_precision=PRECISION)
            if second_pass:
                ds = p * (dp - delta[:, None])
                dq = tl.dot(ds.to(k.dtype), k, dq, input_precision=PRECISION)
            else:
                delta += tl.sum(p * dp, axis=1)
    tl.store(delta_ptr + first + query, delta, mask=query < SEQ)
    store_tile(dq_ptr + first * DIM, query, dim, SEQ, DIM, dq * scale)


@triton.jit
def attention_backward_keys(
    q_ptr, k_ptr, v_ptr, do_ptr, top_ptr, total_ptr, delta_ptr, dk_ptr, dv_ptr,
    q_b, q_h, q_s, q_d, k_b, k_h, k_s, k_d, v_b, v_h, v_s, v_d, do_b, do_h, do_s, do_d,
    heads, padding, scale,
    SEQ: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """Here the score tiles are keys by queries, so that no product has to be transposed."""
    b, h, key = locate(heads, SEQ, BLOCK)
    dim = tl.arange(0, BLOCK_DIM)
    first = (b * heads + h) * SEQ
    k = load_tile(k_ptr + b * k_b + h * k_h, key, dim, SEQ, DIM, k_s, k_d)
    v = load_tile(v_ptr + b * v_b + h * v_h, key, dim, SEQ, DIM, v_s, v_d)
    dk = tl.full((BLOCK, BLOCK_DIM), 0.0, tl.float32)
    dv = tl.full((BLOCK, BLOCK_DIM), 0.0, tl.float32)
    for start in range(0, SEQ, BLOCK):
        query = start + tl.arange(0, BLOCK)
        q = load_tile(q_ptr + b * q_b + h * q_h, query, dim, SEQ, DIM, q_s, q_d)
        do = load_tile(do_ptr + b * do_b + h * do_h, query, dim, SEQ, DIM, do_s, do_d)
        top = tl.load(top_ptr + first + query, mask=query < SEQ, other=0.0)[None, :]
        total = tl.load(total_ptr + first + query, mask=query < SEQ, other=1.0)[None, :]
        delta = tl.load(delta_ptr + first + query, mask=query < SEQ, other=0.0)[None, :]
        scores = tl.dot(k, tl.trans(q), input_precision=PRECISION)
        scores = mask_scores(scores, query[None, :], key[:, None], padding, SEQ, CAUSAL)
        p = tl.exp((scores - top) * scale) / total
        dv = tl.dot(p.to(do.dtype), do, dv, input_precision=PRECISION)
        ds = p * (tl.dot(v, tl.trans(do), input_precision=PRECISION) - delta)
        dk = tl.dot(ds.to(q.dtype), q, dk, input_precision=PRECISION)
    store_tile(dk_ptr + first * DIM, key, dim, SEQ, DIM, dk * scale)
    store_tile(dv_ptr + first * DIM, key, dim, SEQ, DIM, dv)


def launch(
    kernel: Any,
    strided: tuple[torch.Tensor, ...],
    contiguous: tuple[torch.Tensor, ...],
    *,
    causal: bool,
    padding: int,
) -> None:
    """Run one of the three kernels, with a program for each block of positions in each head."""
    q = strided[0]
    batch, heads, seq, dim = q.shape
    block_dim = max(triton.next_power_of_2(dim), 16)
    block = 64 if block_dim * q.element_size() <= 256 else 32  # What fits in shared memory.
    precision = dot_precision(q.dtype)
    # Without tensor cores a product is unrolled for each thread, which with 4 warps is slow to compile.
    warps = 16 if q.dtype == torch.float32 and precision == "ieee" else 4
    strides = [stride for tensor in strided for stride in tensor.stride()]
    kernel[(batch * heads * triton.cdiv(seq, block),)](
        *strided, *contiguous, *strides, heads, padding, 1 / math.sqrt(dim),
        SEQ=seq, DIM=dim, CAUSAL=causal, PRECISION=precision,
        BLOCK=block, BLOCK_DIM=block_dim, num_stages=2, num_warps=warps,
    )  # fmt: skip


class TritonAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, padding: int
    ) -> torch.Tensor:
        out = q.new_empty(q.shape)
        top, total = (q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(2))
        ctx.masks = {"causal": causal, "padding": padding}
        launch(attention_forward, (q, k, v), (out, top, total), **ctx.masks)
        ctx.save_for_backward(q, k, v, top, total)
        return out

    @staticmethod
    def backward(ctx: Any, do: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, top, total = ctx.saved_tensors
        dq, dk, dv = (q.new_empty(q.shape) for _ in range(3))
        delta = torch.empty_like(top)
        launch(attention_backward_queries, (q, k, v, do), (top, total, delta, dq), **ctx.masks)
        launch(attention_backward_keys, (q, k, v, do), (top, total, delta, dk, dv), **ctx.masks)
        return dq, dk, dv, None, None


def eager(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, padding: int) -> torch.Tensor:
    position = torch.arange(q.shape[-2], device=q.device)
    hidden = position < padding
    if causal:
        hidden = hidden | (position > position[:, None])
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    weights = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1)
    return weights.masked_fill(hidden, 0.0) @ v


def inputs(
    batch: int,
    heads: int,
    seq: int,
    head_dim: int,
    causal: bool,
    padding: int,
    dtype: torch.dtype,
    rng: numdiff.Rng,
) -> dict[str, Any]:
    shape = (batch, heads, seq, head_dim)
    tensors = {name: rng.normal(shape, dtype=dtype).requires_grad_() for name in "qkv"}
    return {**tensors, "causal": causal, "padding": padding}


AXES = "batch heads seq head_dim causal padding"

flash_attention = numdiff.Kernel(
    "flash_attention",
    inputs=inputs,
    backends={
        "eager": eager,
        "compile": numdiff.compiled(eager),
        "triton": triton_backend(
            lambda q, k, v, causal, padding: TritonAttention.apply(q, k, v, causal, padding)
        ),
    },
    sweep=in_each_float(
        AXES,
        [
            (1, 1, 1, 16, False, 0),
            (2, 1, 64, 32, True, 0),
            (1, 2, 37, 24, False, 0),
            (1, 1, 77, 40, True, 5),
        ],
    ),
    full=in_each_float(
        AXES,
        [
            (4, 48, 128, 64, False, 0),
            (4, 48, 128, 64, True, 0),
            (2, 3, 257, 80, True, 70),
            (1, 2, 1025, 128, False, 0),
            (3, 5, 33, 1, False, 3),
        ],
    ),
    slow_backends=["compile"],
)
