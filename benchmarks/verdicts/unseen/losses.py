"""Losses of post-training, detection and speech. Sums of log probabilities are taken in float32."""

import torch
import torch.nn.functional as F

from ..recipe import liger, narrower, scaled_gradient
from .parts import held_out, indices, narrow_sum, wide, with_gradient_of


def _token_logs(variant, x):
    """The log probability of one fixed token at each position."""
    tokens = (indices(x[..., 0].numel(), x) * 13 % x.shape[-1]).view(*x.shape[:-1], 1)
    if variant == "liger":
        losses = liger("cross_entropy")(wide(x).flatten(0, -2), tokens.flatten(), reduction="none")
        return -losses.view(x.shape[:-1])
    if variant == "by_log_sum":
        return x.gather(-1, tokens)[..., 0] - x.logsumexp(-1)
    return wide(x).log_softmax(-1).gather(-1, tokens)[..., 0]


@held_out(
    x=(2, 3, 14, 24),
    drift=(2, 3, 14, 24),
    data="normal wide",
    grads="x",
    correct="by_log_sum",
    native="liger",
    faults="prompt_token_counted length_averaged narrow_sequence_sum rejected_detached",
)
def preference_loss(variant, x, drift):
    """Direct preference optimisation of three pairs, against a reference model close to the policy."""
    answer = indices(14, x) >= (2 if variant == "prompt_token_counted" else 3)
    logs = torch.stack([_token_logs(variant, y) for y in (x, wide(x.detach()) + wide(drift) / 2)]) * answer
    sums = narrow_sum(logs.unbind(-1)) if variant == "narrow_sequence_sum" else logs.sum(-1)
    chosen, rejected = (sums[0] - sums[1]) / (11 if variant == "length_averaged" else 1)
    rejected = rejected.detach() if variant == "rejected_detached" else rejected
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


@held_out(
    x=(4, 12, 40),
    drift=(2, 4, 12),
    reward=(4, 1),
    data="normal heavy",
    grads="x",
    correct="by_log_sum",
    native="liger",
    faults="upper_clip_symmetric clipped_pass_gradient penalty_detached biased_spread",
)
def clipped_policy_loss(variant, x, drift, reward):
    """Each token's clipped objective, with rewards standardised in their group and a KL penalty."""
    logs, reward = _token_logs(variant, x), wide(reward)
    old, reference = logs.detach() + wide(drift) / 4
    gain = (reward - reward.mean()) / (reward.std(correction=int(variant != "biased_spread")) + 1e-4)
    ratio = (logs - old).exp()
    clipped = ratio.clamp(0.8, 1.2 if variant == "upper_clip_symmetric" else 1.28)
    clipped = with_gradient_of(clipped, ratio) if variant == "clipped_pass_gradient" else clipped
    gap = reference - (logs.detach() if variant == "penalty_detached" else logs)
    return 0.04 * (gap.exp() - gap - 1) - torch.minimum(ratio * gain, clipped * gain)


@held_out(
    x=(6, 330),
    data="normal wide outlier_rows",
    grads="x",
    correct="by_moments",
    native="float_logits",
    faults="eps_in_log padding_as_zero_logits small_flushed probabilities_in_bfloat16",
)
def token_entropy(variant, x):
    x = wide(x) if variant == "float_logits" else x
    x = F.pad(x, (0, 6)) if variant == "padding_as_zero_logits" else x
    p = x.softmax(-1)
    if variant == "by_moments":
        shifted = x - x.detach().amax(-1, keepdim=True)
        return shifted.logsumexp(-1) - (p * shifted).sum(-1)
    logs = (p + 1e-4).log() if variant == "eps_in_log" else x.log_softmax(-1)
    p = narrower(p) if variant == "probabilities_in_bfloat16" else p
    return -((p * (p > 1e-3) if variant == "small_flushed" else p) * logs).sum(-1)


@held_out(
    x=(90, 20),
    data="normal wide heavy",
    grads="x",
    correct="by_margin",
    compiled=True,
    faults="modulator_detached alpha_swapped probability_clamped last_anchors_dropped",
)
def focal_loss(variant, x):
    """A detector's classification loss: few positives among many easy negatives."""
    x = x - 2
    positive = (indices(1800, x) % 47 == 5).view(90, 20)
    y = positive.to(x.dtype)
    if variant == "by_margin":
        wrong = torch.where(positive, -x, x)
        return ((0.75 - y / 2) * wrong.sigmoid().square() * F.softplus(wrong, threshold=50)).sum() / 39
    p, losses = x.sigmoid(), F.binary_cross_entropy_with_logits(x, y, reduction="none")
    losses = losses.clamp(max=4.6) if variant == "probability_clamped" else losses
    modulator = torch.where(positive, 1 - p, p).square()
    modulator = modulator.detach() if variant == "modulator_detached" else modulator
    terms = (0.25 + y / 2 if variant == "alpha_swapped" else 0.75 - y / 2) * modulator * losses
    return terms[: 88 if variant == "last_anchors_dropped" else 90].sum() / 39


@held_out(
    x=(40, 3, 14),
    data="normal wide",
    grads="x",
    correct="recursion",
    faults="repeats_merged last_frame_dropped final_blank_forgotten narrow_lattice",
)
def ctc_loss(variant, x):
    logs, targets = wide(x).log_softmax(-1), (indices(27, x) ** 2 // 5 % 13 + 1).view(3, 9)
    if variant == "library":
        return F.ctc_loss(logs, targets, (40,) * 3, (9,) * 3, reduction="none")
    path = F.pad(torch.stack([torch.zeros_like(targets), targets], -1).flatten(1), (0, 1))
    may_skip = (path != 0) & ((path != path.roll(2, 1)) | (variant == "repeats_merged"))
    emitted, never = logs.gather(2, path.expand(40, 3, 19)), -1e30
    lattice = emitted[0].masked_fill(indices(19, x) > 1, never)
    for frame in emitted[1 : 39 if variant == "last_frame_dropped" else 40]:
        before = F.pad(lattice, (2, 0), value=never)
        ways = [lattice, before[:, 1:-1], before[:, :-2].masked_fill(~may_skip, never)]
        lattice = frame + torch.stack(ways).logsumexp(0)
        lattice = narrow_sum([lattice]) if variant == "narrow_lattice" else lattice
    return -(lattice[:, -2] if variant == "final_blank_forgotten" else lattice[:, -2:].logsumexp(-1))


@held_out(
    x=(10, 210),
    data="normal offset outlier_columns",
    grads="x",
    correct="composed",
    native="liger",
    faults="z_gradient_halved z_of_shifted_logits weights_not_in_mean ragged_shard_dropped",
)
def weighted_z_loss(variant, x):
    """Cross entropy with class weights, plus a penalty on the square of the log partition."""
    labels, weights = indices(10, x) * 19, (1 + indices(210, x) % 4).to(x.dtype) / 2
    if variant == "liger":
        return liger("cross_entropy")(x, labels, weight=weights, lse_square_scale=0.01)
    if variant == "library":
        return F.cross_entropy(x, labels, weights) + 0.01 * x.logsumexp(-1).square().mean()
    shards = x.split(64, -1)[: 3 if variant == "ragged_shard_dropped" else 4]
    logs = torch.stack([shard.logsumexp(-1) for shard in shards]).logsumexp(0)
    losses = (logs - x.gather(1, labels[:, None])[:, 0]) * weights[labels]
    z = logs - x.detach().amax(-1) if variant == "z_of_shifted_logits" else logs
    z = scaled_gradient(z, 0.5) if variant == "z_gradient_halved" else z
    count = 10 if variant == "weights_not_in_mean" else weights[labels].sum()
    return losses.sum() / count + 0.01 * z.square().mean()
