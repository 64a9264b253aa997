"""The pieces of a mixture of experts: routing, grouped products, their activation, and combining."""

import torch
import torch.nn.functional as F

from ..recipe import narrower
from .parts import held_out, indices, narrow_sum, product, wide, with_gradient_of


def _chosen(logits, count):
    """The best experts of each token. Ties go to the first, so that every variant chooses alike."""
    return logits.detach().sort(dim=-1, descending=True, stable=True).indices[:, :count]


@held_out(
    x=(48, 32),
    data="normal wide heavy",
    grads="x",
    correct="softmax_of_chosen",
    native="float_softmax",
    faults="last_expert_unseen sum_misses_last sum_detached eps_1e-3 scores_in_bfloat16",
)
def router_weights(variant, x):
    chosen = _chosen(x[:, :-1] if variant == "last_expert_unseen" else x, 6)
    if variant == "softmax_of_chosen":
        return 2.5 * x.gather(1, chosen).softmax(-1)
    scores = (wide(x) if variant == "float_softmax" else x).softmax(-1).gather(1, chosen)
    scores = narrower(scores) if variant == "scores_in_bfloat16" else scores
    total = scores[:, : 5 if variant == "sum_misses_last" else 6].sum(-1, keepdim=True)
    total = total + 1e-3 if variant == "eps_1e-3" else total
    return 2.5 * scores / (total.detach() if variant == "sum_detached" else total)


@held_out(
    x=(130, 16),
    data="normal wide offset",
    grads="x",
    correct="by_tokens",
    faults="padding_counted first_choice_only last_tile_dropped z_loss_detached",
)
def balance_loss(variant, x):
    """The load-balancing loss and the router's z-loss, over all but five tokens of padding."""
    x = wide(x)[: 130 if variant == "padding_counted" else 125]
    chosen = _chosen(x, 1 if variant == "first_choice_only" else 2)
    load = (chosen[..., None] == indices(16, x)).to(x.dtype).mean((0, 1))
    logs = x.logsumexp(-1)
    if variant == "by_tokens":
        return (16 * (x - logs[:, None]).exp() @ load + 0.01 * logs * logs).sum() / 125
    shares = x.softmax(-1)[: 112 if variant == "last_tile_dropped" else None].sum(0) / len(x)
    logs = logs.detach() if variant == "z_loss_detached" else logs
    return 16 * (load * shares).sum() + 0.01 * logs.square().mean()


@held_out(
    x=(45, 160),
    w=(4, 160, 24),
    data="normal outlier_rows heavy",
    correct="split_k",
    native="padded",
    faults="offset_off_by_one empty_expert_skipped ragged_rows_unwritten narrow_accumulator tf32",
)
def grouped_product(variant, x, w):
    """Tokens sorted by expert, of which one has none."""
    w, parts = w / 16, x.split([20, 0, 2, 23] if variant == "offset_off_by_one" else [19, 0, 3, 23])
    if variant == "padded":
        out = torch.stack([F.pad(part, (0, 0, 0, 32 - len(part))) for part in parts]) @ w
        return torch.cat([rows[: len(part)] for rows, part in zip(out, parts, strict=True)])
    experts = (0, 1, 3) if variant == "empty_expert_skipped" else (0, 2, 3)
    out = torch.cat([product(variant, parts[at], w[e]) for at, e in zip((0, 2, 3), experts, strict=True)])
    return out * (indices(45, x) // 3 != 6)[:, None] if variant == "ragged_rows_unwritten" else out


@held_out(
    x=(12, 192),
    bias=(192,),
    data="normal wide outlier_columns",
    grads="x bias",
    correct="by_silu",
    compiled=True,
    faults="alpha_1_6 clamp_passes_gradient linear_unclamped sum_in_bfloat16",
)
def clamped_glu(variant, x, bias):
    """An expert's activation, with gate and linear parts interleaved and each limited to 7."""
    x = wide(x) + bias  # In half precision the sum would round onto the limit, where the gradient jumps.
    gate = x[:, ::2].clamp(max=7)
    linear = x[:, 1::2] if variant == "linear_unclamped" else x[:, 1::2].clamp(-7, 7)
    if variant == "clamp_passes_gradient":
        gate, linear = with_gradient_of(gate, x[:, ::2]), with_gradient_of(linear, x[:, 1::2])
    gate, linear = gate.to(bias.dtype), linear.to(bias.dtype)
    gate, linear = (narrower(gate), narrower(linear)) if variant == "sum_in_bfloat16" else (gate, linear)
    if variant == "by_silu":
        return F.silu(1.702 * gate) * (linear + 1) / 1.702
    return gate * ((1.6 if variant == "alpha_1_6" else 1.702) * gate).sigmoid() * (linear + 1)


@held_out(
    y=(200, 40),
    logits=(25, 8),
    data="normal outlier_rows heavy",
    grads="logits",
    correct="atomics",
    native="batched",
    faults="token_over_capacity weights_of_neighbour small_weights_skipped weights_in_bfloat16",
)
def combine_experts(variant, y, logits):
    """Each token's weighted sum of eight experts' rows, which lie in the experts' order."""
    weights, rows = logits.softmax(-1), indices(200, y) * 73 % 200
    if variant == "atomics":
        return y.new_zeros(25, 40).index_add(0, indices(200, y) // 8, y[rows] * weights.view(-1, 1))
    if variant == "batched":
        return (weights[:, None] @ y[rows].view(25, 8, 40))[:, 0]
    if variant == "token_over_capacity":
        weights = weights * (rows.view(25, 8) < 198)
    elif variant == "weights_of_neighbour":
        weights = torch.cat([weights[:-1], weights[-2:-1]])
    elif variant == "small_weights_skipped":
        weights = weights * (weights > 0.01)
    weights = narrower(weights) if variant == "weights_in_bfloat16" else weights
    return (y[rows].view(25, 8, 40) * weights[..., None]).sum(1)


@held_out(
    x=(64, 12, 32),
    dy=(64, 12, 40),
    data="normal outlier_columns sparse",
    correct="micro_batches",
    native="float_buffer",
    faults="narrow_buffer first_batch_overwritten padding_token_added tf32",
)
def accumulated_gradient(variant, x, dy):
    """An expert's weight gradient over 64 micro-batches, whose last token is padding."""
    real = (indices(12, x) < 11) | ((indices(64, x)[:, None] == 63) & (variant == "padding_token_added"))
    x = x * real[..., None] / 64
    if variant in ("library", "tf32"):
        return product(variant, x.flatten(0, 1).T, dy.flatten(0, 1))
    parts = wide(x.mT @ dy)[int(variant == "first_batch_overwritten") :]
    return narrow_sum(parts) if variant == "narrow_buffer" else sum(parts)
