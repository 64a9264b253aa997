"""Products, convolutions and blocks of several operators."""

import torch
import torch.nn.functional as F

from ..recipe import WITH_DOUBLE, narrower, operator, tf32

PRODUCTS = {"correct": "split", "faults": "tf32 tail_dropped narrow_accumulator"}


def _product(variant, x, w):
    """`x @ w`, scaled to keep the size of `x`."""
    w = w * 2.0 ** -(w.shape[-2].bit_length() // 2)
    if variant == "tf32":
        return tf32(x) @ tf32(w)
    if variant == "tail_dropped":
        return x[..., :-2] @ w[..., :-2, :]
    if variant not in ("split", "narrow_accumulator"):
        return x @ w
    total = 0
    for left, right in zip(x.split(8, -1), w.split(8, -2), strict=True):
        total = total + left @ right
        total = narrower(total) if variant == "narrow_accumulator" else total
    return total


@operator(
    x=(36, 1000),
    w=(1000, 50),
    suffix="_k1000",
    dtypes=WITH_DOUBLE,
    data="heavy outlier_rows outlier_columns offset tiny",
    **PRODUCTS,
)
@operator(x=(3, 20, 600), w=(3, 600, 30), suffix="_batched", data="lognormal sparse huge", **PRODUCTS)
@operator(x=(1, 8000), w=(8000, 7), suffix="_vector", data="normal offset", **PRODUCTS)
def product(variant, x, w):
    return _product(variant, x, w)


@operator(
    x=(30, 48),
    up=(48, 64),
    down=(64, 48),
    data="normal outlier_rows heavy",
    grads="x up",
    correct="split",
    faults="tf32 tail_dropped relu",
    compiled=True,
)
def mlp(variant, x, up, down):
    activation = F.relu if variant == "relu" else F.gelu
    return _product(variant, activation(_product(variant, x, up)), down)


@operator(
    x=(32, 32),
    qkv=(32, 96),
    up=(32, 64),
    down=(64, 32),
    w=(32,),
    data="normal outlier_columns",
    grads="x down w",
    correct="split",
    faults="tf32 tail_dropped not_causal",
    compiled=True,
)
def transformer_block(variant, x, qkv, up, down, w):
    h = _product(variant, F.layer_norm(x, w.shape, 1 + w / 8), qkv)
    q, k, v = h.view(1, 32, 3, 2, 16).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=variant != "not_causal")
    x = x + mixed.transpose(1, 2).reshape(32, 32)
    return x + _product(variant, F.silu(_product(variant, F.layer_norm(x, w.shape), up)), down)


@operator(
    x=(28, 48),
    w=(48, 128),
    c=(28, 32),
    data="normal wide sparse",
    grads="x",
    correct="split",
    faults="tf32 tail_dropped no_forget_bias",
    compiled=True,
)
def lstm_cell(variant, x, w, c):
    i, f, g, o = _product(variant, x, w).chunk(4, -1)
    f = f if variant == "no_forget_bias" else f + 1
    return o.sigmoid() * (f.sigmoid() * c + i.sigmoid() * g.tanh()).tanh()


@operator(
    x=(24, 40),
    w=(40, 70),
    data="normal heavy",
    grads="x w",
    correct="split",
    faults="tf32 tail_dropped",
)
def linear_cross_entropy(variant, x, w):
    return F.cross_entropy(_product(variant, x, w), torch.arange(24, device=x.device) * 2)


@operator(
    x=(2, 24, 40),
    w=(24, 1, 4),
    data="normal outlier_rows heavy",
    grads="x w",
    correct="shifts",
    faults="replicated_padding taps_reversed tf32",
)
def causal_convolution(variant, x, w):
    x = F.pad(x, (3, 0), "replicate" if variant == "replicated_padding" else "constant")
    if variant == "shifts":
        return sum(x[..., tap : tap + 40] * w[..., tap] for tap in range(4))
    w = w.flip(-1) if variant == "taps_reversed" else w
    return F.conv1d(tf32(x) if variant == "tf32" else x, w, groups=24)


@operator(
    x=(1, 16, 5, 5, 5),
    w=(8, 16, 3, 3, 3),
    data="normal lognormal offset",
    grads="x w",
    correct="halves",
    faults="last_channel_dropped tf32",
)
def convolution_3d(variant, x, w):
    if variant == "halves":
        return sum(map(F.conv3d, x.chunk(2, 1), w.chunk(2, 1), [None] * 2, [1] * 2, [1] * 2))
    x, w = (x[:, :-1], w[:, :-1]) if variant == "last_channel_dropped" else (x, w)
    return F.conv3d(tf32(x) if variant == "tf32" else x, w, padding=1)
