"""Losses: scalars and short vectors, with gradients of a wide range."""

import torch
import torch.nn.functional as F

from ..recipe import WITH_DOUBLE, narrower, operator


def _labels(x):
    return torch.arange(len(x), device=x.device) * 7 % x.shape[1]


@operator(
    x=(12, 170),
    data="normal wide heavy",
    grads="x",
    correct="composed",
    compiled=True,
    faults="smoothing_halved tail_dropped logits_in_bfloat16",
)
def smoothed_cross_entropy(variant, x):
    if variant == "library":
        return F.cross_entropy(x, _labels(x), label_smoothing=0.1, reduction="none")
    x = narrower(x) if variant == "logits_in_bfloat16" else x
    logs = x - (x[:, :128] if variant == "tail_dropped" else x).logsumexp(-1, True)
    share = 0.05 if variant == "smoothing_halved" else 0.1
    return -(1 - share) * logs.gather(1, _labels(x)[:, None])[:, 0] - share * logs.mean(-1)


@operator(
    x=(16, 100),
    y=(16, 100),
    data="normal wide",
    grads="x",
    correct="composed",
    faults="reversed last_row_dropped count_off",
    compiled=True,
)
def kl_divergence(variant, x, y):
    p, q = y.log_softmax(-1), x.log_softmax(-1)
    if variant == "library":
        return F.kl_div(q, p, log_target=True, reduction="batchmean")
    p, q = (q, p) if variant == "reversed" else (p, q)
    rows = (p.exp() * (p - q)).sum(-1)
    return rows[: 15 if variant == "last_row_dropped" else 16].sum() / (16 + (variant == "count_off"))


@operator(
    x=(1500,),
    y=(1500,),
    data="normal wide heavy",
    grads="x",
    correct="composed",
    faults="clamped tail_dropped",
    dtypes=WITH_DOUBLE,
)
def binary_cross_entropy(variant, x, y):
    y = (y > 0).to(x.dtype)
    if variant == "library":
        return F.binary_cross_entropy_with_logits(x, y)
    x = x.clamp(-2.5, 2.5) if variant == "clamped" else x
    terms = torch.logaddexp(x, torch.zeros_like(x)) - x * y
    return terms[: 1408 if variant == "tail_dropped" else None].sum() / 1500


@operator(
    x=(30, 50),
    y=(30, 50),
    data="normal heavy offset",
    grads="x",
    correct="composed",
    faults="threshold_off count_off",
)
def huber(variant, x, y):
    if variant == "library":
        return F.huber_loss(x, y)
    gap, delta = (x - y).abs(), 1.1 if variant == "threshold_off" else 1
    terms = torch.where(gap < delta, gap * gap / 2, delta * (gap - delta / 2))
    return terms.sum() / (30 * 64 if variant == "count_off" else 1500)


@operator(
    x=(14, 120),
    data="normal wide outlier_rows offset",
    grads="x",
    correct="composed",
    faults="tail_dropped padding_in_sum sum_in_bfloat16",
    dtypes=WITH_DOUBLE,
)
def log_softmax(variant, x):
    if variant == "library":
        return x.log_softmax(-1)
    x = x - x.amax(-1, keepdim=True).detach()
    total = (x[:, :96] if variant == "tail_dropped" else x).exp().sum(-1, keepdim=True)
    total = narrower(total) if variant == "sum_in_bfloat16" else total
    return x - (total + (variant == "padding_in_sum")).log()


@operator(
    x=(24, 64),
    y=(24, 64),
    data="normal outlier_rows lognormal",
    grads="x",
    correct="composed",
    faults="tail_dropped norm_detached",
)
def cosine_similarity(variant, x, y):
    if variant == "library":
        return F.cosine_similarity(x, y)
    norms = (x.square().sum(-1) * y.square().sum(-1)).sqrt()
    dot = (x * y)[:, : 60 if variant == "tail_dropped" else None].sum(-1)
    return dot / (norms.detach() if variant == "norm_detached" else norms)
