"""Normalisations, whose parameter gradients are ill-conditioned sums."""

import torch
import torch.nn.functional as F

from ..recipe import WITH_DOUBLE, narrower, operator

FAULTS = "unbiased eps_1e-3 mean_detached statistic_in_bfloat16"


def _standardise(variant, x, axes):
    mean = x.mean(axes, keepdim=True)
    centred = x - (mean.detach() if variant == "mean_detached" else mean)
    count = x.numel() // mean.numel()
    variance = centred.square().sum(axes, keepdim=True) / (count - (variant == "unbiased"))
    if variant == "welford":
        variance = x.var(axes, correction=0, keepdim=True)
    scale = (variance + (1e-3 if variant == "eps_1e-3" else 1e-5)).rsqrt()
    return centred * (narrower(scale) if variant == "statistic_in_bfloat16" else scale)


@operator(
    x=(4, 16, 30),
    w=(16,),
    b=(16,),
    data="small heavy offset",
    grads="x w",
    compiled=True,
    correct="composed welford",
    faults=FAULTS,
)
def group_norm(variant, x, w, b):
    if variant == "library":
        return F.group_norm(x, 8, w, b)
    return _standardise(variant, x.view(4, 8, -1), 2).view_as(x) * w[:, None] + b[:, None]


@operator(
    x=(40, 48),
    w=(48,),
    b=(48,),
    data="small outlier_columns lognormal",
    grads="x w b",
    correct="composed welford",
    faults=FAULTS,
)
def batch_norm(variant, x, w, b):
    if variant == "library":
        return F.batch_norm(x, None, None, w, b, training=True)
    return _standardise(variant, x, 0) * w + b


@operator(
    x=(32, 64),
    r=(32, 64),
    w=(64,),
    data="normal outlier_rows outlier_columns",
    grads="x w",
    correct="composed",
    faults="unbiased mean_detached statistic_in_bfloat16",
    compiled=True,
)
def add_layer_norm(variant, x, r, w):
    if variant == "library":
        return F.layer_norm(x + r, w.shape, w)
    return _standardise(variant, x + r, 1) * w


@operator(
    x=(24, 80),
    w=(80,),
    data="small heavy outlier_rows",
    grads="x w",
    correct="composed",
    faults="padded_count eps_outside scale_detached",
    compiled=True,
)
def cast_rms_norm(variant, x, w):
    """RMS norm as language models write it: cast back before the weight is applied."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    power = wide.square().sum(-1, keepdim=True) / (84 if variant == "padded_count" else 80)
    scale = 1 / (power.sqrt() + 1e-5) if variant == "eps_outside" else (power + 1e-5).rsqrt()
    if variant == "composed":
        return x * w / (power + 1e-5).sqrt()
    return (wide * (scale.detach() if variant == "scale_detached" else scale)).to(x.dtype) * w


@operator(
    x=(20, 70),
    data="normal outlier_rows sparse",
    grads="x",
    dtypes=WITH_DOUBLE,
    correct="composed",
    faults="tail_dropped norm_detached statistic_in_bfloat16",
)
def l2_normalise(variant, x):
    if variant == "library":
        return F.normalize(x, dim=-1)
    scale = (x[:, :64] if variant == "tail_dropped" else x).square().sum(-1, True).rsqrt()
    scale = narrower(scale) if variant == "statistic_in_bfloat16" else scale
    return x * (scale.detach() if variant == "norm_detached" else scale)
