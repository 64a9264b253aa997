"""Products of quantised operands, quantisation-aware training, and epilogues that store float8."""

import torch

from .. import tiled
from ..recipe import narrower, through
from .parts import FLOAT8, HALVES, held_out, indices, narrow_sum, product, wide, with_gradient_of


@held_out(
    x=(16, 448),
    codes=(14, 32, 72),
    scales=(14, 1, 72),
    data="normal outlier_columns heavy",
    dtypes=HALVES,
    correct="scaled_after",
    native="triton",
    faults="zero_point_off_by_one last_scale_stale top_code_wrapped narrow_accumulator scales_in_bfloat16",
)
def int4_product(variant, x, codes, scales):
    """Weights of four bits, with a scale for each group of 32."""
    codes = (codes * 2).round().clamp(-8, 7)
    codes = codes + 1 if variant == "zero_point_off_by_one" else codes
    codes = codes.masked_fill(codes == -8, 8) if variant == "top_code_wrapped" else codes
    scales = (1 + scales.abs()) / 64
    scales = torch.cat([scales[:-1], scales[-2:-1]]) if variant == "last_scale_stale" else scales
    scales = narrower(scales) if variant == "scales_in_bfloat16" else scales
    if variant == "scaled_after":
        return (x.view(16, 14, 32).transpose(0, 1) @ codes * scales).sum(0)
    w = (codes * scales).flatten(0, 1)
    return tiled.product(x, w, depth=64, splits=2) if variant == "triton" else product(variant, x, w)


def _block_quantised(variant, x):
    """Float8 values and a scale for each last axis: a power of two, so that every variant rounds alike."""
    top = x.abs().amax(-1, keepdim=True)
    scale = top / torch.frexp(top).mantissa / (512 if variant == "scale_rounded_down" else 256)
    scaled = (x / scale).clamp(-448, 448).float()
    if variant == "quantised_toward_zero":
        scaled = (scaled.view(torch.int32) & -(1 << 20)).view(torch.float32)
    return through(scaled, torch.float8_e4m3fn).to(x.dtype), scale


@held_out(
    a=(24, 16, 128),
    b=(48, 16, 128),
    data="normal outlier_columns lognormal",
    correct="promoted",
    native="triton",
    faults="scale_rounded_down quantised_toward_zero scale_of_next_block narrow_accumulator",
)
def block_scaled_product(variant, a, b):
    (left, left_scale), (right, right_scale) = (_block_quantised(variant, wide(x)) for x in (a, b))
    left_scale = left_scale.roll(-1, 1) if variant == "scale_of_next_block" else left_scale
    if variant in ("library", "triton"):
        left, right = ((x / 8).flatten(1).to(a.dtype) for x in (left * left_scale, right * right_scale))
        return tiled.product(left, right.T, depth=128) if variant == "triton" else left @ right.T
    parts = left.transpose(0, 1) @ right.permute(1, 2, 0)
    parts = parts * left_scale.transpose(0, 1) * right_scale.permute(1, 2, 0) / 64
    return narrow_sum(parts) if variant == "narrow_accumulator" else sum(parts)


@held_out(
    x=(20, 72),
    step=(20, 1),
    data="normal heavy",
    grads="x step",
    correct="by_cases",
    faults="floor_for_round range_symmetric clipped_pass_gradient step_gradient_inside_only",
)
def learned_quantiser(variant, x, step):
    """Four-bit fake quantisation with a straight-through gradient and a learned step for each row."""
    x, step = wide(x), 0.25 + wide(step).abs() / 16
    ratio, low = x / step, -7 if variant == "range_symmetric" else -8
    levels = (ratio.floor() if variant == "floor_for_round" else ratio.round()).detach()
    inside, levels = (levels >= low) & (levels <= 7), levels.clamp(low, 7)
    if variant == "by_cases":
        return with_gradient_of(levels * step, x * inside + step * (levels - ratio.detach() * inside))
    out = with_gradient_of(levels, ratio if variant == "clipped_pass_gradient" else ratio * inside) * step
    return torch.where(inside, out, out.detach()) if variant == "step_gradient_inside_only" else out


@held_out(
    x=(20, 128),
    data="normal outlier_columns heavy",
    dtypes=FLOAT8,
    correct="butterflies via_bfloat16",
    faults="last_stage_missing last_signs_missing stale_scale_saturates",
)
def hadamard_quantise(variant, x):
    """A random Hadamard rotation that spreads outliers, then float8 with one scale."""
    at = indices(128, x)
    flipped = (at * at // 7 % 2 == 1) & (at < (120 if variant == "last_signs_missing" else 128))
    y = torch.where(flipped, -x, x)
    if variant == "library":
        shared = sum((at & at[:, None]) >> bit & 1 for bit in range(7))
        y = y @ (1 - 2 * (shared % 2)).to(x.dtype)
    else:
        for stage in range(6 if variant == "last_stage_missing" else 7):
            a, b = y.view(20, -1, 2, 1 << stage).unbind(2)
            y = torch.stack([a + b, a - b], 2).view(20, 128)
    y = narrower(y) if variant == "via_bfloat16" else y
    scale = (896 if variant == "stale_scale_saturates" else 448) / y.abs().amax()
    return (y * scale).clamp(-448, 448)


@held_out(
    dy=(24, 120),
    x=(24, 120),
    data="normal heavy outlier_rows",
    dtypes=FLOAT8,
    correct="composed via_bfloat16",
    faults="density_term_missing sigmoid_form subnormals_flushed cast_before_scale",
)
def quantised_gelu_gradient(variant, dy, x):
    """GELU's backward pass, stored as float8 with a scale from earlier steps."""
    dy = dy / 64
    if variant == "library":
        dx = torch.ops.aten.gelu_backward(dy, x)
    elif variant == "sigmoid_form":
        gate = (1.702 * x).sigmoid()
        dx = dy * gate * (1 + 1.702 * x * (1 - gate))
    else:
        density = (-x * x / 2).exp() * (2 * torch.pi) ** -0.5 * (variant != "density_term_missing")
        dx = dy * (torch.special.ndtr(x) + x * density)
    dx = narrower(dx) if variant == "via_bfloat16" else dx
    if variant == "cast_before_scale":
        dx = through(dx.float(), torch.float8_e4m3fn).to(x.dtype)
    out = (dx * 96).clamp(-448, 448)
    return out * (out.abs() >= 2**-6) if variant == "subnormals_flushed" else out
