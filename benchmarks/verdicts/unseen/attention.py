"""Attention as language and vision models serve and train it."""

import math

import torch
import torch.nn.functional as F
from torch.nn.attention import sdpa_kernel

from ..operators.attention import BACKENDS
from ..recipe import liger, narrower, through
from .parts import held_out, indices, product, stored_as, wide, with_gradient_of


def _causal(scores, *, ahead=0):
    at = indices(scores.shape[-1], scores)
    return scores.masked_fill(at > at[:, None] + ahead, -torch.inf)


def _online(scores, v, *, block, rescaled=True):
    """Softmax times `v` with a running maximum. The weights enter the product in the dtype of `v`."""
    top, total, mixed = torch.full_like(scores[..., :1], -1e30), 0, 0
    for part, values in zip(scores.split(block, -1), v.split(block, -2), strict=True):
        higher = torch.maximum(top, part.detach().amax(-1, keepdim=True))
        weights, decay, top = (part - higher).exp(), (top - higher).exp(), higher
        total = total * decay + weights.sum(-1, keepdim=True)
        mixed = mixed * (decay if rescaled else 1) + stored_as(weights, v.dtype) @ wide(values)
    return mixed / total


def _backend(variant, q, k, v, **options):
    with sdpa_kernel(BACKENDS[variant]):
        return F.scaled_dot_product_attention(q, k, v, **options)


@held_out(
    **dict.fromkeys("qkv", (45, 32)),
    data="normal wide",
    grads="q k v",
    correct="composed",
    native="online",
    compiled=True,
    faults="cap_derivative_missing cap_before_scale one_key_ahead rescale_missing tf32",
)
def capped_attention(variant, q, k, v):
    online = variant in ("online", "rescale_missing")
    raw = wide(q) @ wide(k).T if online else product(variant, q, k.T)
    scores = 20 * (raw * 32**-0.5 / 20).tanh()
    if variant == "cap_before_scale":
        scores = 20 * (raw / 20).tanh() * 32**-0.5
    elif variant == "cap_derivative_missing":
        scores = with_gradient_of(scores, raw * 32**-0.5)
    scores = _causal(scores, ahead=int(variant == "one_key_ahead"))
    if online:
        return _online(scores, v, block=16, rescaled=variant == "online")
    if variant == "composed":
        return (scores - scores.logsumexp(-1, keepdim=True)).exp() @ v
    return product(variant, wide(scores).softmax(-1).to(v.dtype), v)


@held_out(
    **dict.fromkeys("qkv", (4, 22, 16)),
    sink=(4, 1, 1),
    data="normal heavy",
    grads="q v sink",
    correct="gated",
    native="online",
    faults="sink_in_base_2 sink_of_first_head sink_counted_twice gate_detached tf32",
)
def sink_attention(variant, q, k, v, sink):
    """Each head has a learned logit that takes weight and gives no value."""
    q, k = (wide(q), wide(k)) if variant == "online" else (q, k)
    scores = _causal(product(variant, q, k.mT) / 4)
    if variant in ("gated", "online", "gate_detached"):
        log_total = scores.logsumexp(-1, keepdim=True)
        gate = ((log_total.detach() if variant == "gate_detached" else log_total) - sink).sigmoid()
        return gate * (_online(scores, v, block=8) if variant == "online" else scores.softmax(-1) @ v)
    sink = sink * math.log(2) if variant == "sink_in_base_2" else sink
    sink = sink + math.log(2) if variant == "sink_counted_twice" else sink
    sink = sink[:1] if variant == "sink_of_first_head" else sink
    weights = torch.cat([scores, sink.expand(4, 22, 1)], -1).softmax(-1)
    return product(variant, weights[..., :-1], v)


@held_out(
    **dict.fromkeys("qkv", (1, 1, 56, 32)),
    data="normal outlier_columns",
    grads="q k v",
    correct="composed",
    native="flash efficient cudnn",
    faults="boundary_off_by_one scale_of_padded_width last_key_gradient_lost weights_in_bfloat16 tf32",
)
def packed_attention(variant, q, k, v):
    """Three documents in one sequence, each causal within itself."""
    if variant in ("flash", "efficient", "cudnn"):
        documents = zip(*(x.split([7, 33, 16], 2) for x in (q, k, v)), strict=True)
        packed = ([x.clone(memory_format=torch.contiguous_format) for x in xs] for xs in documents)
        return torch.cat([_backend(variant, *xs, is_causal=True) for xs in packed], 2)
    at = indices(56, q)
    start = (at >= 7) * 7 + (at >= 40) * 33 - int(variant == "boundary_off_by_one")
    seen = (at <= at[:, None]) & (at >= start[:, None])
    if variant == "library":
        return _backend(variant, q, k, v, attn_mask=seen)
    if variant == "last_key_gradient_lost":
        k, v = (torch.where(at[:, None] == 39, x.detach(), x) for x in (k, v))
    scores = product(variant, q, k.mT) * (40 if variant == "scale_of_padded_width" else 32) ** -0.5
    weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
    return product(variant, narrower(weights) if variant == "weights_in_bfloat16" else weights, v)


@held_out(
    q=(1, 2, 8, 64),
    k=(1, 2, 48, 16, 64),
    v=(1, 2, 48, 16, 64),
    data="normal wide heavy",
    correct="splits",
    native="online flash efficient",
    faults="stale_slots_read newest_token_missing merged_in_base_2 narrow_log_sums cache_through_float8 tf32",
)
def paged_decode(variant, q, k, v):
    """Eight query heads to a cached head, over 613 tokens in scattered pages of 16."""
    length = {"stale_slots_read": 624, "newest_token_missing": 612}.get(variant, 613)
    k, v = (x[:, :, indices(39, q) * 11 % 48].flatten(2, 3)[:, :, :length].contiguous() for x in (k, v))
    if variant in BACKENDS:
        return _backend(variant, q, k, v)
    if variant == "cache_through_float8":
        k, v = (through(x.float(), torch.float8_e4m3fn).to(x.dtype) for x in (k, v))
    scores = product(variant, wide(q), wide(k).mT) / 8
    if variant == "online":
        return _online(scores, v, block=64)
    splits = list(zip(scores.split(128, -1), v.split(128, -2), strict=True))
    mixed = torch.stack([product(variant, part.softmax(-1), values) for part, values in splits])
    logs = torch.stack([part.logsumexp(-1, keepdim=True) for part, _ in splits])
    logs = narrower(logs) if variant == "narrow_log_sums" else logs
    return ((logs * (math.log(2) if variant == "merged_in_base_2" else 1)).softmax(0) * mixed).sum(0)


@held_out(
    **dict.fromkeys("qkv", (2, 2, 25, 16)),
    table=(2, 81),
    data="normal heavy",
    grads="q table",
    correct="composed",
    native="efficient online",
    faults="bias_transposed bias_scaled bias_gradient_of_one_window scores_in_bfloat16 tf32",
)
def relative_bias_attention(variant, q, k, v, table):
    """Windows of 5 by 5 patches, with a learned bias for each offset between two of them."""
    place = indices(25, q) // 5 * 9 + indices(25, q) % 5
    bias = wide(table)[:, place[:, None] - place + 40].to(q.dtype).repeat(2, 1, 1, 1)
    if variant in BACKENDS:
        return _backend(variant, q, k, v, attn_mask=bias)
    if variant == "bias_gradient_of_one_window":
        bias = torch.cat([bias[:1], bias[1:].detach()])
    bias = bias.mT if variant == "bias_transposed" else bias
    scores = product(variant, wide(q), wide(k).mT) / 4 + (bias / 4 if variant == "bias_scaled" else bias)
    if variant == "online":
        return _online(scores, v, block=16)
    return product(variant, (narrower(scores) if variant == "scores_in_bfloat16" else scores).softmax(-1), v)


@held_out(
    x=(1, 2, 12, 64),
    w=(64,),
    data="normal small outlier_columns",
    grads="x w",
    correct="composed",
    native="liger",
    faults="norm_over_all_heads pairs_interleaved backward_not_inverted positions_in_half table_in_bfloat16",
)
def normed_rotary(variant, x, w):
    """A norm of each head, then a rotation of its first half, late in a long context."""
    places = torch.arange(4090.0, 4102.0, dtype=torch.float64)
    places = through(places, torch.float16) if variant == "positions_in_half" else places
    angles = places[:, None] * 5e5 ** -(torch.arange(16, dtype=torch.float64) / 16)
    cos, sin = angles.cos().to(x), angles.sin().to(x)
    if variant == "liger":
        y = liger("rms_norm")(x, 1 + w / 4, 1e-6, in_place=False)
        cos, sin = cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)
        turned = liger("rope")(y[:, :1, :, :32].clone(), y[:, 1:, :, :32].clone(), cos, sin)
        return torch.cat([torch.cat(turned, 1), y[..., 32:]], -1)
    if variant == "library":
        y = F.rms_norm(x, (64,), 1 + w / 4, 1e-6)
    else:
        power = x.square().mean((1, 3) if variant == "norm_over_all_heads" else 3, keepdim=True)
        y = x / (power + 1e-6).sqrt() * (1 + w / 4)
    cos, sin = (narrower(cos), narrower(sin)) if variant == "table_in_bfloat16" else (cos, sin)
    a, b = (y[..., :32:2], y[..., 1:32:2]) if variant == "pairs_interleaved" else y[..., :32].chunk(2, -1)
    out = torch.cat([a * cos - b * sin, b * cos + a * sin, y[..., 32:]], -1)
    if variant == "backward_not_inverted":
        return with_gradient_of(out, torch.cat([a * cos + b * sin, b * cos - a * sin, y[..., 32:]], -1))
    return out
