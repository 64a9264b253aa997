"""Operators that Liger ships as fused kernels, beside eager code and float32 compositions."""

import torch
import torch.nn.functional as F

from ..recipe import liger, narrower, operator, scaled_gradient, tf32


def _labels(x, classes):
    labels = torch.arange(len(x), device=x.device) * 37 % classes
    labels[2::7] = -100
    return labels


@operator(
    x=(24, 200),
    w=(200,),
    data="normal outlier_rows outlier_columns small",
    grads="x w",
    native="liger llama",
    correct="divided",
    compiled=True,
    faults="eps_outside padded_mean statistic_in_bfloat16 gradient_term_missing",
)
def scaled_rms_norm(variant, x, w):
    if variant == "library":
        return F.rms_norm(x, w.shape, w, 1e-5)
    if variant == "liger":
        return liger("rms_norm")(x, w, 1e-5)
    if variant == "llama":
        return w * (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype)
    square = x.square().sum(-1, keepdim=True) / (208 if variant == "padded_mean" else 200)
    size = square.sqrt() + 1e-5 if variant == "eps_outside" else (square + 1e-5).sqrt()
    size = narrower(size) if variant == "statistic_in_bfloat16" else size
    return x / (size.detach() if variant == "gradient_term_missing" else size) * w


@operator(
    x=(20, 160),
    w=(160,),
    b=(160,),
    data="normal offset heavy outlier_rows",
    grads="x w b",
    native="liger",
    correct="composed",
    compiled=True,
    faults="unbiased mean_skips_last mean_gradient_missing statistic_in_bfloat16",
)
def affine_layer_norm(variant, x, w, b):
    if variant == "library":
        return F.layer_norm(x, w.shape, w, b)
    if variant == "liger":
        return liger("layer_norm")(x, w, b, 1e-5)
    mean = (x[:, :-1] if variant == "mean_skips_last" else x).sum(-1, keepdim=True) / 160
    centred = x - (mean.detach() if variant == "mean_gradient_missing" else mean)
    factor = (centred.square().sum(-1, keepdim=True) / (160 - (variant == "unbiased")) + 1e-5).rsqrt()
    return centred * (narrower(factor) if variant == "statistic_in_bfloat16" else factor) * w + b


@operator(
    x=(2, 8, 150),
    w=(8,),
    b=(8,),
    data="normal offset lognormal",
    grads="x w b",
    native="liger",
    correct="composed",
    faults="unbiased eps_1e-3 tail_skipped",
)
def instance_norm(variant, x, w, b):
    if variant == "library":
        return F.instance_norm(x, weight=w, bias=b)
    if variant == "liger":
        return liger("group_norm")(x, w, b, 8, 8, 1e-5)
    seen = x[..., :128] if variant == "tail_skipped" else x
    variance, mean = torch.var_mean(seen, -1, correction=int(variant == "unbiased"), keepdim=True)
    return (x - mean) * (variance + (1e-3 if variant == "eps_1e-3" else 1e-5)).rsqrt() * w[:, None] + b[
        :, None
    ]


@operator(
    x=(16, 128),
    w=(128,),
    data="normal heavy outlier_rows",
    grads="x w",
    native="liger",
    correct="composed",
    compiled=True,
    faults="mean_removed last_column_skipped gradient_2pct",
)
def gemma_norm(variant, x, w):
    if variant == "liger":
        return liger("rms_norm")(x, w, 1e-6, offset=1.0, casting_mode="gemma")
    if variant == "library":
        return F.rms_norm(x, w.shape, 1 + w, 1e-6)
    x = scaled_gradient(x, 1.02) if variant == "gradient_2pct" else x
    x = x - x.mean(-1, keepdim=True) if variant == "mean_removed" else x
    square = (x[:, :-1] if variant == "last_column_skipped" else x).square().sum(-1, keepdim=True) / 128
    return x * (square + 1e-6).rsqrt() * (1 + w)


@operator(
    a=(12, 200),
    b=(12, 200),
    data="normal wide outlier_columns",
    grads="a b",
    native="liger",
    correct="by_sigmoid",
    faults="sigmoid_form cubic_missing gate_in_bfloat16",
)
def geglu(variant, a, b):
    if variant == "liger":
        return liger("geglu")(a, b)
    if variant == "library":
        return F.gelu(a, approximate="tanh") * b
    inner = 1.5957691216057308 * (a + 0.044715 * a**3 * (variant != "cubic_missing"))
    gate = (1.702 * a if variant == "sigmoid_form" else inner).sigmoid()
    return a * (narrower(gate) if variant == "gate_in_bfloat16" else gate) * b


@operator(
    x=(16, 128),
    alpha=(1,),
    w=(128,),
    b=(128,),
    data="normal heavy",
    grads="x alpha w",
    native="liger",
    correct="by_sigmoid",
    faults="pade clamped gradient_3pct",
)
def dynamic_tanh(variant, x, alpha, w, b):
    if variant == "liger":
        return liger("dyt")(x, alpha, w, b)
    y = scaled_gradient(alpha * x, 1.03) if variant == "gradient_3pct" else alpha * x
    if variant == "pade":
        return (y * (27 + y * y) / (27 + 9 * y * y)).clamp(-1, 1) * w + b
    y = y.clamp(-1.5, 1.5) if variant == "clamped" else y
    return (2 * (2 * y).sigmoid() - 1 if variant == "by_sigmoid" else y.tanh()) * w + b


@operator(
    x=(10, 400),
    data="normal wide outlier_rows",
    grads="x",
    native="liger",
    correct="by_log",
    compiled=True,
    faults="small_flushed tail_left_out sum_in_bfloat16 temperature_2pct",
)
def probabilities(variant, x):
    if variant == "liger":
        return liger("softmax")(x)
    if variant == "by_log":
        return x.log_softmax(-1).exp()
    if variant in ("library", "temperature_2pct"):
        return (x if variant == "library" else 1.02 * x).softmax(-1)
    terms = (x - x.amax(-1, keepdim=True).detach()).exp()
    total = (terms[:, :384] if variant == "tail_left_out" else terms).sum(-1, keepdim=True)
    out = terms / (narrower(total) if variant == "sum_in_bfloat16" else total)
    return out * (out > 1e-4) if variant == "small_flushed" else out


@operator(
    x=(12, 400),
    data="normal wide heavy",
    grads="x",
    native="liger",
    correct="composed",
    faults="tail_left_out ignored_counted small_flushed",
)
def token_loss(variant, x):
    labels = _labels(x, 384)
    if variant == "liger":
        return liger("cross_entropy")(x, labels)
    if variant == "library":
        return F.cross_entropy(x, labels)
    seen = x[:, :384] if variant == "tail_left_out" else x
    seen = seen.masked_fill(seen.softmax(-1) < 1e-4, -1e4) if variant == "small_flushed" else seen
    losses = (seen.logsumexp(-1) - x.gather(1, labels.clamp(min=0)[:, None])[:, 0]) * (labels >= 0)
    return losses.sum() / (len(x) if variant == "ignored_counted" else (labels >= 0).sum())


@operator(
    x=(24, 64),
    w=(100, 64),
    data="normal heavy",
    grads="x w",
    native="liger",
    faults="cap_missing tf32 ignored_counted",
)
def capped_head_loss(variant, x, w):
    labels, w = _labels(x, 100), w / 4
    if variant == "liger":
        return liger("fused_linear_cross_entropy")(x, w, labels, softcap=16.0)
    logits = tf32(x) @ tf32(w).T if variant == "tf32" else x @ w.T
    logits = logits if variant == "cap_missing" else 16 * (logits / 16).tanh()
    if variant == "ignored_counted":
        return F.cross_entropy(logits, labels, reduction="sum") / len(x)
    return F.cross_entropy(logits, labels)


@operator(
    x=(8, 300),
    y=(8, 300),
    data="normal wide",
    grads="x",
    native="liger",
    correct="by_entropy",
    faults="beta_off small_flushed tail_left_out",
)
def jensen_shannon(variant, x, y):
    log_q, log_p = x.log_softmax(-1), y.log_softmax(-1)
    if variant == "liger":
        return liger("jsd")(log_q, log_p)
    p, q, beta = log_p.exp(), log_q.exp(), 0.48 if variant == "beta_off" else 0.5
    mixed = beta * p + (1 - beta) * q
    log_mixed = mixed.clamp(min=torch.finfo(x.dtype).tiny).log()
    if variant == "by_entropy":
        return ((p * log_p + q * log_q) / 2 - mixed * log_mixed).sum() / len(x)
    terms = beta * p * (log_p - log_mixed) + (1 - beta) * q * (log_q - log_mixed)
    terms = terms * (mixed > 1e-3) if variant == "small_flushed" else terms
    return (terms[:, :256] if variant == "tail_left_out" else terms).sum() / len(x)
