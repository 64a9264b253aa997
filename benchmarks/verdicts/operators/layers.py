"""Layers of several operators, scatters through atomics, and results in float8."""

import torch
import torch.nn.functional as F

from ..recipe import narrower, operator, scaled_gradient, stepwise_sum, tf32

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


@operator(
    x=(600, 40),
    data="normal lognormal outlier_rows",
    correct="atomics atomics_again",
    faults="update_lost count_off_by_one accumulator_in_half",
)
def scatter_mean(variant, x):
    bins = (torch.arange(600, device=x.device) * 7919 % 601).square() * 30 // 601**2
    members = F.one_hot(bins).to(x.dtype)
    counts = members.sum(0)[:, None] + (variant == "count_off_by_one")
    if variant == "accumulator_in_half":
        return stepwise_sum(members[:, :, None] * x[:, None], torch.float16, 600) / counts
    if variant == "library":
        return members.T @ x / counts
    kept = slice(1 if variant == "update_lost" else 0, None)
    return x.new_zeros(30, 40).index_add(0, bins[kept], x[kept]) / counts


@operator(
    x=(1, 4, 14, 14),
    data="normal lognormal",
    grads="x",
    correct="again",
    faults="corners_aligned input_in_bfloat16 gradient_2pct",
)
def upsample(variant, x):
    x = narrower(x) if variant == "input_in_bfloat16" else x
    x = scaled_gradient(x, 1.02) if variant == "gradient_2pct" else x
    return F.interpolate(x, size=(25, 25), mode="bilinear", align_corners=variant == "corners_aligned")


@operator(
    x=(24, 64),
    up=(64, 96),
    gate=(64, 96),
    down=(96, 64),
    data="normal outlier_rows",
    grads="x down",
    compiled=True,
    faults="tf32 gelu_for_silu hidden_unit_dropped hidden_in_bfloat16",
)
def gated_block(variant, x, up, gate, down):
    y = F.rms_norm(x, (64,), eps=1e-6) / 8
    y, up, gate = (tf32(y), tf32(up), tf32(gate)) if variant == "tf32" else (y, up, gate)
    hidden = (F.gelu if variant == "gelu_for_silu" else F.silu)(y @ gate) * (y @ up)
    hidden = narrower(hidden) if variant == "hidden_in_bfloat16" else hidden
    kept = slice(1 if variant == "hidden_unit_dropped" else 0, None)
    return x + hidden[:, kept] @ down[kept] / 8


@operator(
    x=(32, 48),
    router=(48, 4),
    experts=(4, 48, 48),
    data="normal heavy",
    grads="x router",
    correct="looped",
    compiled=True,
    faults="tf32 router_detached temperature_5pct token_dropped",
)
def soft_mixture(variant, x, router, experts):
    shares = (x @ router / 8 * (1.05 if variant == "temperature_5pct" else 1)).softmax(-1)
    shares = scaled_gradient(shares, 0) if variant == "router_detached" else shares
    if variant == "token_dropped":
        shares = shares * (torch.arange(128, device=x.device).view(32, 4) != 77)
    x, experts = (tf32(x), tf32(experts)) if variant == "tf32" else (x, experts)
    if variant == "looped":
        return sum(shares[:, at, None] * F.gelu(x @ experts[at] / 8) for at in range(4))
    return (shares.T[:, :, None] * F.gelu(x @ experts / 8)).sum(0)


@operator(
    x=(8, 8, 8, 8),
    w=(8, 8, 3, 3),
    data="normal offset",
    grads="w",
    faults="tf32 eps_1e-2 edge_replicated",
)
def residual_convolution(variant, x, w):
    y = F.pad(x, (1, 1, 1, 1), "replicate" if variant == "edge_replicated" else "constant")
    y = F.conv2d(tf32(y), tf32(w / 16)) if variant == "tf32" else F.conv2d(y, w / 16)
    return x + F.silu(F.batch_norm(y, None, None, training=True, eps=1e-2 if variant == "eps_1e-2" else 1e-5))


@operator(
    x=(24, 64),
    y=(24, 64),
    data="normal outlier_rows",
    grads="x",
    correct="composed",
    faults="one_sided temperature_3pct tf32",
)
def contrastive_loss(variant, x, y):
    x, y = F.normalize(x), F.normalize(y)
    logits = (tf32(x) @ tf32(y).T if variant == "tf32" else x @ y.T) * (
        8.24 if variant == "temperature_3pct" else 8
    )
    if variant == "composed":
        return ((logits.logsumexp(0) + logits.logsumexp(1)) / 2 - logits.diagonal()).mean()
    labels = torch.arange(24, device=x.device)
    other = logits if variant == "one_sided" else logits.T
    return (F.cross_entropy(logits, labels) + F.cross_entropy(other, labels)) / 2


@operator(
    x=(3000,),
    data="normal wide tiny",
    grads="x",
    correct="composed",
    compiled=True,
    faults="threshold_2 exp_in_bfloat16 negative_tail_flushed",
)
def mish(variant, x):
    if variant == "library":
        return F.mish(x)
    grown = narrower(x.exp()) if variant == "exp_in_bfloat16" else x.exp()
    out = x * torch.where(x > (2 if variant == "threshold_2" else 20), x, grown.log1p()).tanh()
    return out * (x > -6) if variant == "negative_tail_flushed" else out


@operator(
    x=(4, 500),
    data="normal wide",
    grads="x",
    correct="by_sum",
    faults="carry_lost input_in_bfloat16 exclusive",
)
def log_cumulative_sum(variant, x):
    x = narrower(x) if variant == "input_in_bfloat16" else x
    if variant == "carry_lost":
        return torch.cat([part.logcumsumexp(-1) for part in x.split(384, -1)], -1)
    if variant == "exclusive":
        return F.pad(x, (1, -1), value=-8).logcumsumexp(-1)
    return x.exp().cumsum(-1).log() if variant == "by_sum" else x.logcumsumexp(-1)


_QUANTISED = {
    "dtypes": _FLOAT8,
    "correct": "reciprocal through_half",
    "faults": "scale_6pct clipped shared_scale",
}


def _quantised(variant, y, width):
    blocks = (y.half().to(y.dtype) if variant == "through_half" else y).unflatten(-1, (-1, width))
    top = blocks.abs().amax((-2, -1) if variant == "shared_scale" else -1, keepdim=True)
    top = top * (1.06 if variant == "scale_6pct" else 1)
    out = blocks * (448 / top) if variant == "reciprocal" else blocks / top * 448
    return (out.clamp(-240, 240) if variant == "clipped" else out).flatten(-2)


@operator(x=(16, 256), y=(16, 256), data="normal heavy", **_QUANTISED)
def quantised_gate(variant, x, y):
    return _quantised(variant, F.silu(x) * y, 128)


@operator(x=(24, 192), data="normal outlier_columns", **_QUANTISED)
def quantised_norm(variant, x):
    return _quantised(variant, F.layer_norm(x, (192,)), 32)
