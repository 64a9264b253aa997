"""Element-wise operators, optimiser steps and casts to float8."""

import torch
import torch.nn.functional as F

from ..recipe import WITH_DOUBLE, narrower, operator, scaled_gradient

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


@operator(
    x=(20, 90),
    y=(20, 90),
    data="normal heavy outlier_columns tiny",
    grads="x",
    compiled=True,
    correct="composed",
    faults="hard_sigmoid gate_detached sigmoid_in_bfloat16",
    dtypes=WITH_DOUBLE,
)
def swiglu(variant, x, y):
    if variant == "library":
        return F.silu(x) * y
    gate = F.hardsigmoid(x) if variant == "hard_sigmoid" else x.sigmoid()
    gate = narrower(gate) if variant == "sigmoid_in_bfloat16" else gate
    return x * y * (gate.detach() if variant == "gate_detached" else gate)


@operator(
    x=(2000,),
    data="normal wide heavy",
    grads="x",
    correct="composed",
    faults="threshold_3 gradient_2pct",
    dtypes=WITH_DOUBLE,
)
def softplus(variant, x):
    if variant == "composed":
        return torch.logaddexp(x, torch.zeros_like(x))
    x = scaled_gradient(x, 1.02) if variant == "gradient_2pct" else x
    return F.softplus(x, threshold=3 if variant == "threshold_3" else 50)


@operator(
    x=(16, 110),
    data="wide huge heavy",
    grads="x",
    correct="sigmoid",
    compiled=True,
    faults="cap_off clamp",
)
def soft_cap(variant, x):
    if variant == "sigmoid":
        return 16 * (x / 4).sigmoid() - 8
    cap = 8.5 if variant == "cap_off" else 8
    return x.clamp(-8, 8) if variant == "clamp" else cap * (x / cap).tanh()


@operator(
    x=(40, 48),
    data="normal outlier_rows heavy",
    grads="x",
    correct="complex",
    compiled=True,
    faults="position_off narrow_angle base_off",
)
def rotary(variant, x):
    rates = (9000 if variant == "base_off" else 10000) ** -(torch.arange(24.0).double() / 24)
    angles = (torch.arange(40.0).double()[:, None] + (variant == "position_off")) * rates
    angles = (narrower(angles) if variant == "narrow_angle" else angles).to(x.device)
    cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
    if variant == "complex":
        turned = torch.complex(a, b) * torch.complex(cos, sin)
        return torch.cat([turned.real, turned.imag], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


@operator(
    g=(30, 60),
    m=(30, 60),
    v=(30, 60),
    data="normal heavy sparse",
    correct="folded",
    faults="no_bias_correction eps_inside beta_off",
    compiled=True,
)
def adam_update(variant, g, m, v):
    m = torch.lerp(m, g, 0.15 if variant == "beta_off" else 0.1)
    v = 0.95 * (v * v + 0.01) + 0.05 * g * g
    first, second = (1, 1) if variant == "no_bias_correction" else (1 - 0.9**9, 1 - 0.95**9)
    if variant == "folded":
        return m * (second**0.5 / first) / (v.sqrt() + 1e-3 * second**0.5)
    root = (v / second + 1e-3).sqrt() if variant == "eps_inside" else (v / second).sqrt() + 1e-3
    return m / first / root


@operator(
    p=(1800,),
    g=(1800,),
    m=(1800,),
    data="normal small lognormal",
    correct="fused",
    faults="no_decay no_nesterov",
    dtypes=WITH_DOUBLE,
)
def sgd_step(variant, p, g, m):
    if variant == "fused":
        return p * (1 - 0.019) - 0.19 * g - 0.081 * m
    g = g if variant == "no_decay" else g + 0.1 * p
    m = 0.9 * m + g
    return p - 0.1 * (m if variant == "no_nesterov" else g + 0.9 * m)


@operator(
    x=(32, 96),
    data="normal heavy outlier_rows",
    dtypes=FLOAT8,
    correct="reciprocal",
    faults="one_scale scale_off saturated",
)
def quantise_rows(variant, x):
    largest = x.abs().amax() if variant == "one_scale" else x.abs().amax(-1, keepdim=True)
    if variant == "reciprocal":
        return x * narrower(384 / largest)
    y = x / largest * (240 if variant == "scale_off" else 384)
    return y.clamp(-128, 128) if variant == "saturated" else y


@operator(
    x=(40, 136),
    w=(136, 64),
    data="normal heavy",
    dtypes=FLOAT8,
    correct="via_bfloat16",
    faults="tail_dropped scale_off",
)
def float8_matmul(variant, x, w):
    y = x[:, :128] @ w[:128] if variant == "tail_dropped" else x @ w
    y = narrower(y) if variant == "via_bfloat16" else y
    return y * (0.4 if variant == "scale_off" else 0.5)
