"""Attention in several shapes, through each of PyTorch's backends."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..recipe import operator, tf32

BACKENDS = {
    "library": SDPBackend.MATH,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
FUSED = {
    "correct": "composed",
    "native": "flash efficient cudnn",
    "grads": "q k v",
    "faults": "padding_weighted scale_3pct tf32 last_value_dropped",
}


def _attend(variant, q, k, v, *, causal):
    if variant in BACKENDS:
        with sdpa_kernel(BACKENDS[variant]):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal)
    if variant == "tf32":
        q, k, v = tf32(q), tf32(k), tf32(v)
    scores = q @ k.mT * q.shape[-1] ** -0.5 * (1.03 if variant == "scale_3pct" else 1)
    if causal:
        scores = scores + torch.full_like(scores, -torch.inf).triu(1)
    if variant == "padding_weighted":
        return F.pad(scores, (0, 24)).softmax(-1)[..., :-24] @ v
    if variant == "last_value_dropped":
        return scores.softmax(-1)[..., :-1] @ v[..., :-1, :]
    return scores.softmax(-1) @ v


def _qkv(queries, keys, width):
    return {"q": (1, 1, queries, width), "k": (1, 1, keys, width), "v": (1, 1, keys, width)}


@operator(data="normal wide", suffix="_n40", **_qkv(40, 40, 64), **FUSED)
@operator(data="normal", suffix="_n300", **_qkv(300, 300, 32), **FUSED)
@operator(data="heavy", suffix="_n100", **_qkv(100, 100, 32), **FUSED)
def full_attention(variant, q, k, v):
    return _attend(variant, q, k, v, causal=False)


@operator(data="normal wide heavy", suffix="_n72", **_qkv(72, 72, 32), **FUSED)
@operator(data="normal", suffix="_n128", **_qkv(128, 128, 64), **FUSED)
@operator(data="normal offset", suffix="_n33", **_qkv(33, 33, 64), **FUSED)
def causal_attention(variant, q, k, v):
    return _attend(variant, q, k, v, causal=True)


@operator(data="normal wide", **_qkv(8, 2000, 64), **{**FUSED, "grads": "q"})
def decode_attention(variant, q, k, v):
    return _attend(variant, q, k, v, causal=False)


@operator(
    q=(2, 48, 16),
    k=(2, 48, 16),
    v=(2, 48, 16),
    data="normal heavy",
    grads="q v",
    correct="recurrent",
    faults="diagonal_missing decay_off tf32",
)
def linear_attention(variant, q, k, v):
    if variant == "recurrent":
        state, rows = 0, []
        for t in range(q.shape[1]):
            state = 0.875 * state + k[:, t, :, None] * v[:, t, None, :]
            rows.append((q[:, t, :, None] * state).sum(1))
        return torch.stack(rows, 1)
    steps = torch.arange(q.shape[1], device=q.device, dtype=torch.float64)
    decay = (0.86 if variant == "decay_off" else 0.875) ** (steps[:, None] - steps)
    q = tf32(q) if variant == "tf32" else q
    return (q @ k.mT * decay.tril(-(variant == "diagonal_missing")).to(q.dtype)) @ v


@operator(
    x=(16, 130),
    data="normal wide heavy outlier_rows",
    grads="x",
    compiled=True,
    correct="composed",
    faults="small_flushed max_clamped sum_detached last_left_out",
)
def masked_softmax(variant, x):
    x = x + torch.full_like(x, -torch.inf).triu(114)
    if variant == "library":
        return x.softmax(-1)
    shifted = x - x.amax(-1, keepdim=True).detach()
    p = (shifted.clamp(min=-8) if variant == "max_clamped" else shifted).exp()
    total = (p[:, 1:] if variant == "last_left_out" else p).sum(-1, keepdim=True)
    p = p / (total.detach() if variant == "sum_detached" else total)
    return p * (p > 1e-4) if variant == "small_flushed" else p
