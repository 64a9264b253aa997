"""Correct Triton kernels whose order of summation follows their tiling. They need a GPU."""

import torch
import triton
import triton.language as tl


@triton.jit
def _product(a, b, out, m, n, k, DEPTH: tl.constexpr, SPLITS: tl.constexpr):
    rows = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None]
    columns = tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]
    total = tl.zeros((32, 32), tl.float32)
    for start in range(tl.program_id(2) * DEPTH, k, DEPTH * SPLITS):
        at = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * k + at[None, :], (rows < m) & (at[None, :] < k), 0.0)
        right = tl.load(b + at[:, None] * n + columns, (at[:, None] < k) & (columns < n), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.atomic_add(out + rows * n + columns, total, (rows < m) & (columns < n))


def product(a, b, *, depth, splits=1):
    """`a @ b`, left in float32."""
    (m, k), n = a.shape, b.shape[1]
    out = a.new_zeros(m, n, dtype=torch.float32)
    grid = triton.cdiv(m, 32), triton.cdiv(n, 32), splits
    _product[grid](a.contiguous(), b.contiguous(), out, m, n, k, depth, splits)
    return out


@triton.jit
def _row_dot(x, y, out, n, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        left = tl.load(x + tl.program_id(0) * n + at, at < n, 0.0).to(tl.float32)
        total += left * tl.load(y + tl.program_id(0) * n + at, at < n, 0.0).to(tl.float32)
    tl.store(out + tl.program_id(0), tl.sum(total))


def row_dot(x, y, *, block):
    """`(x * y).sum(-1)` of two matrices, left in float32."""
    out = x.new_empty(len(x), dtype=torch.float32)
    _row_dot[(len(x),)](x.contiguous(), y.contiguous(), out, x.shape[1], block)
    return out


@triton.jit
def _log_sum_exp(x, out, n, BLOCK: tl.constexpr):
    top = tl.full((), -1e30, tl.float32)
    total = tl.zeros((), tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + tl.program_id(0) * n + at, at < n, -float("inf")).to(tl.float32)
        higher = tl.maximum(top, tl.max(values))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(values - higher))
        top = higher
    tl.store(out + tl.program_id(0), top + tl.log(total))


def log_sum_exp(x, *, block):
    """Of each row, in one pass with a running maximum, left in float32."""
    out = x.new_empty(len(x), dtype=torch.float32)
    _log_sum_exp[(len(x),)](x.contiguous(), out, x.shape[1], block)
    return out


@triton.jit
def _window(q, k, v, out, n, window, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    rows, lanes = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, WIDTH)[None, :]
    queries = tl.load(q + rows * WIDTH + lanes, rows < n, 0.0)
    top, total = tl.full((16,), -1e30, tl.float32), tl.zeros((16,), tl.float32)
    mixed = tl.zeros((16, WIDTH), tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        keys = tl.load(k + at[:, None] * WIDTH + lanes, at[:, None] < n, 0.0)
        values = tl.load(v + at[:, None] * WIDTH + lanes, at[:, None] < n, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * WIDTH**-0.5
        scores = tl.where((at[None, :] <= rows) & (at[None, :] > rows - window), scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = total * decay + tl.sum(weights, 1)
        mixed = mixed * decay[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        top = higher
    tl.store(out + rows * WIDTH + lanes, mixed / total[:, None], rows < n)


def window_attention(q, k, v, *, window, block):
    """One head, in which each query sees the last `window` keys."""
    out = torch.empty_like(q)
    _window[(triton.cdiv(len(q), 16),)](q, k, v, out, len(q), window, q.shape[1], block)
    return out
