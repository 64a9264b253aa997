"""Fused epilogues, adapters, and the newer activations and norms of language models."""

import torch
import torch.nn.functional as F

from ..recipe import liger, narrower
from .parts import held_out, indices, narrow_sum, product, wide, with_gradient_of


@held_out(
    x=(26, 56),
    w=(56, 48),
    a=(56, 8),
    b=(8, 48),
    data="normal outlier_columns tiny",
    grads="x a b",
    correct="merged split_k",
    native="epilogue",
    faults="last_rank_dropped adapter_missing_from_dx scale_missing_in_backward low_rank_in_bfloat16 tf32",
)
def low_rank_adapter(variant, x, w, a, b):
    w, a, b = w / 8, a / 8, b / 16
    if variant == "merged":
        return x @ (w + 2 * a @ b)
    if variant == "epilogue":
        return torch.addmm(x @ w, x @ a, b, alpha=2)
    low = product(variant, x.detach() if variant == "adapter_missing_from_dx" else x, a)
    low = narrower(low) if variant == "low_rank_in_bfloat16" else low
    rank = 7 if variant == "last_rank_dropped" else 8
    change = product(variant, low[:, :rank], b[:rank])
    change = with_gradient_of(2 * change, change) if variant == "scale_missing_in_backward" else 2 * change
    return product(variant, x, w) + change


@held_out(
    x=(20, 72),
    w=(72, 64),
    bias=(64,),
    residual=(20, 64),
    data="normal outlier_rows",
    grads="x bias",
    correct="split_k",
    native="epilogue",
    compiled=True,
    faults="scale_1_plus_p mask_differs_in_backward bias_in_each_split derivative_of_output tf32",
)
def gelu_dropout_residual(variant, x, w, bias, residual):
    """A product's epilogue: bias, GELU, dropout of a tenth by a fixed mask, and the residual."""
    w, kept = w / 8, (indices(1280, x) ** 2 % 1013 % 10 != 3).view(20, 64)
    y = F.linear(x, w.T, bias) if variant == "epilogue" else product(variant, x, w) + bias
    y = y + bias if variant == "bias_in_each_split" else y
    active = F.gelu(y)
    if variant == "derivative_of_output":
        active = with_gradient_of(active, F.gelu(with_gradient_of(active, y)))
    dropped = active * kept
    if variant == "mask_differs_in_backward":
        dropped = with_gradient_of(dropped, active * torch.cat([kept[:16], kept[:4]]))
    return residual + dropped * (1.1 if variant == "scale_1_plus_p" else 1 / 0.9)


@held_out(
    x=(28, 40),
    up=(40, 200),
    down=(200, 40),
    data="normal heavy",
    grads="x",
    correct="split_k",
    native="liger",
    faults="negative_side_leaks hidden_saturated ragged_tile_dropped narrow_accumulator tf32",
)
def squared_relu_block(variant, x, up, down):
    y = product("library" if variant == "narrow_accumulator" else variant, x, up / 8)
    y = y.clamp(max=2.5) if variant == "hidden_saturated" else y
    hidden = liger("relu_squared")(y) if variant == "liger" else y.relu().square()
    hidden = hidden + 0.01 * y.clamp(max=0) if variant == "negative_side_leaks" else hidden
    width = 192 if variant == "ragged_tile_dropped" else 200
    return product(variant, hidden[:, :width], down[:width] / 16)


@held_out(
    x=(14, 112),
    w=(3,),
    b=(1,),
    data="normal heavy outlier_rows",
    grads="x w",
    correct="horner",
    native="liger",
    faults="weights_reversed cubic_statistic_detached padded_width statistics_in_bfloat16",
)
def polynomial_norm(variant, x, w, b):
    """A weighted sum of the first three powers, each divided by its root mean square."""
    if variant == "liger":
        return liger("poly_norm")(x, w, b)
    powers = [wide(x) ** power for power in (3, 2, 1)]
    width = 128 if variant == "padded_width" else 112
    scales = [(y.square().sum(-1, keepdim=True) / width + 1e-6).rsqrt() for y in powers]
    if variant == "horner":
        return ((w[0] * scales[0] * x + w[1] * scales[1]) * x + w[2] * scales[2]) * x + b
    scales[0] = scales[0].detach() if variant == "cubic_statistic_detached" else scales[0]
    scales = list(map(narrower, scales)) if variant == "statistics_in_bfloat16" else scales
    w = w.flip(0) if variant == "weights_reversed" else w
    return sum(w[at] * (powers[at] * scales[at]).to(x.dtype) for at in range(3)) + b


@held_out(
    x=(16, 100),
    data="normal small",
    grads="x",
    correct="by_support",
    native="liger",
    faults="support_one_short support_capped mean_gradient_missing narrow_running_sum",
)
def sparsemax(variant, x):
    if variant == "liger":
        return liger("sparsemax")(x)
    x = wide(x)
    ranked = x.sort(dim=-1, descending=True, stable=True).values
    sums = ranked.cumsum(-1)
    if variant == "narrow_running_sum":
        steps = [ranked[:, 0]]
        for column in ranked.T[1:]:
            steps.append(narrow_sum([steps[-1] + column]))
        sums = torch.stack(steps, -1)
    levels = (sums - 1) / (indices(100, x) + 1)
    count = (ranked > levels).sum(-1, keepdim=True)
    count = (count - 1).clamp(min=1) if variant == "support_one_short" else count
    level = levels.gather(1, (count.clamp(max=32) if variant == "support_capped" else count) - 1)
    if variant == "by_support":
        level = ((x * (x > level)).sum(-1, keepdim=True) - 1) / count
    return (x - (level.detach() if variant == "mean_gradient_missing" else level)).relu()
