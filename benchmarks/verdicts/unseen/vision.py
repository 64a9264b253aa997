"""Convolutional blocks, sampling, and the layers and steps of diffusion models."""

import torch
import torch.nn.functional as F

from ..recipe import WITH_DOUBLE, liger, narrower
from .parts import held_out, indices, product, wide


@held_out(
    x=(2, 3, 28, 28),
    w=(24, 3, 7, 7),
    place=(16, 24),
    data="normal offset lognormal",
    grads="place",
    correct="split_k",
    native="unfolded channels_last",
    faults="channels_reversed ragged_depth_dropped tf32",
)
def patch_embedding(variant, x, w, place):
    """A strided convolution, a position table and a norm."""
    x, w = x.flip(1) if variant == "channels_reversed" else x, w / 16
    if variant in ("library", "channels_last"):
        x = x.contiguous(memory_format=torch.channels_last) if variant == "channels_last" else x
        tokens = F.conv2d(x, w, stride=7).flatten(2).mT
    else:
        depth = 144 if variant == "ragged_depth_dropped" else 147
        tokens = product(variant, F.unfold(x, 7, stride=7).mT[..., :depth], w.flatten(1).T[:depth])
    return F.layer_norm(tokens + place, (24,))


@held_out(
    x=(2, 12, 8, 8),
    w=(12, 1, 7, 7),
    up=(12, 48),
    down=(48, 12),
    data="normal heavy",
    grads="x w",
    correct="unfolded",
    native="channels_last",
    compiled=True,
    faults="rows_wrap_around response_over_batch response_detached sigmoid_gelu tf32",
)
def convnext_block(variant, x, w, up, down):
    """A depthwise convolution, a norm, and a feed-forward layer with global response normalisation."""
    y, w = F.pad(x, (3, 3, 0, 0), "circular" if variant == "rows_wrap_around" else "constant"), w / 8
    y = y.contiguous(memory_format=torch.channels_last) if variant == "channels_last" else y
    if variant == "unfolded":
        y = (F.unfold(y, 7, padding=(3, 0)).view(2, 12, 49, 64) * w.view(12, 49, 1)).sum(2).view_as(x)
    else:
        y = F.conv2d(y, w, padding=(3, 0), groups=12)
    y = product(variant, F.layer_norm(y.permute(0, 2, 3, 1), (12,), eps=1e-6), up / 4)
    y = y * (1.702 * y).sigmoid() if variant == "sigmoid_gelu" else F.gelu(y)
    axes = (0, 1, 2) if variant == "response_over_batch" else (1, 2)
    response = torch.linalg.vector_norm(y, dim=axes, keepdim=True)
    response = response.detach() if variant == "response_detached" else response
    y = y + y * response / (response.mean(-1, keepdim=True) + 1e-6)
    return x + product(variant, y, down / 8).permute(0, 3, 1, 2)


def _bilinear(image, points, *, lost_corner):
    """`image` [channels, 16, 16] at `points` in pixels, with zeros outside."""
    out, base = 0, points.detach().floor()
    for corner in ((0, 0), (0, 1), (1, 0), (1, 1)):
        offset = points.new_tensor(corner)
        weight = torch.where(offset > 0, points - base, 1 - (points - base))
        at = (base + offset).long()
        inside = ((at >= 0) & (at < 16)).all(-1)
        values = image[:, at[..., 1].clamp(0, 15), at[..., 0].clamp(0, 15)]
        values = values.detach() if lost_corner and corner == (1, 1) else values
        out = out + values * (weight[..., 0] * weight[..., 1] * inside)
    return out


@held_out(
    x=(1, 6, 16, 16),
    flow=(1, 16, 16, 2),
    data="normal lognormal",
    grads="x flow",
    correct="gathered",
    faults="corners_aligned border_repeated corner_gradient_lost narrow_coordinates",
)
def warp(variant, x, flow):
    """An image sampled along an optical flow, in float32 whatever its dtype."""
    x, at = wide(x), indices(16, x)
    points = torch.stack(torch.meshgrid(at, at, indexing="xy"), -1) + wide(flow) + 1 / 3
    if variant in ("gathered", "corner_gradient_lost"):
        return _bilinear(x[0], points[0], lost_corner=variant == "corner_gradient_lost")[None]
    grid = (points + 0.5) / 8 - 1
    grid = narrower(grid) if variant == "narrow_coordinates" else grid
    padding = "border" if variant == "border_repeated" else "zeros"
    return F.grid_sample(x, grid, padding_mode=padding, align_corners=variant == "corners_aligned")


@held_out(
    x=(2, 11, 72),
    scale=(2, 72),
    shift=(2, 72),
    data="normal small outlier_columns",
    grads="x scale shift",
    correct="folded",
    native="liger",
    compiled=True,
    faults="sample_boundary_off padded_width last_token_not_reduced modulation_in_bfloat16",
)
def modulated_norm(variant, x, scale, shift):
    """A diffusion transformer's norm, scaled and shifted by each sample's conditioning."""
    if variant == "liger":
        return liger("modulated_rms_norm")(x, None, scale / 4, shift)
    factor, shift = 1 + scale[:, None] / 4, shift[:, None]
    if variant == "library":
        return F.rms_norm(x, (72,), eps=1e-6) * factor + shift
    token = indices(22, x).view(2, 11, 1)
    if variant == "sample_boundary_off":
        factor, shift = (torch.where(token == 11, y[:1], y) for y in (factor, shift))
    elif variant == "last_token_not_reduced":
        factor, shift = (torch.where(token % 11 == 10, y.detach(), y) for y in (factor, shift))
    factor = narrower(factor) if variant == "modulation_in_bfloat16" else factor
    power = x.square().sum(-1, keepdim=True) / (80 if variant == "padded_width" else 72)
    return x * (factor * (power + 1e-6).rsqrt()) + shift


@held_out(
    x=(2, 4, 14, 14),
    noise=(2, 4, 14, 14),
    hint=(2, 4, 14, 14),
    data="normal heavy",
    dtypes=WITH_DOUBLE,
    correct="folded",
    faults="timestep_off_by_one spread_over_batch rescale_missing guidance_from_conditional",
)
def guided_denoising_step(variant, x, noise, hint):
    """One DDIM step with classifier-free guidance, rescaled to the conditional prediction's spread."""
    signal = (1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000, dtype=torch.float64) ** 2).cumprod(0)
    now, then = signal[[601 if variant == "timestep_off_by_one" else 600, 500]].tolist()
    conditional = noise + hint / 8
    guided = (conditional if variant == "guidance_from_conditional" else noise) + 7.5 * (conditional - noise)
    axes = (0, 1, 2, 3) if variant == "spread_over_batch" else (1, 2, 3)
    if variant != "rescale_missing":
        guided = guided * (0.3 + 0.7 * conditional.std(axes, keepdim=True) / guided.std(axes, keepdim=True))
    if variant == "folded":
        return (then / now) ** 0.5 * x + ((1 - then) ** 0.5 - (then * (1 - now) / now) ** 0.5) * guided
    clean = (x - (1 - now) ** 0.5 * guided) / now**0.5
    return then**0.5 * clean + (1 - then) ** 0.5 * guided
