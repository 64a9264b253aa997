"""Operators that cuBLAS, cuDNN, the fused attention backends and tiled Triton kernels each compute."""

import torch
import torch.nn.functional as F
from torch.nn.attention import sdpa_kernel

from .. import tiled
from ..recipe import narrower, operator, stepwise_sum, tf32, through
from .attention import BACKENDS

_TILINGS = {"depth32": {"depth": 32}, "depth128": {"depth": 128}, "split4": {"depth": 32, "splits": 4}}
_PRODUCT_FAULTS = "tf32 tail_dropped accumulator_in_half"
_HALF = (torch.float16, torch.bfloat16)


def _product(variant, a, b):
    if variant in _TILINGS:
        return tiled.product(a, b, **_TILINGS[variant])
    if variant == "accumulator_in_half":
        parts = [left @ right for left, right in zip(a.split(16, 1), b.split(16), strict=True)]
        return stepwise_sum(torch.stack(parts), torch.float16, len(parts))
    if variant == "tail_dropped":
        return a[:, :-4] @ b[:-4]
    return tf32(a) @ tf32(b) if variant == "tf32" else a @ b


_LINEAR = {"native": " ".join(_TILINGS), "faults": _PRODUCT_FAULTS}


@operator(a=(36, 1540), b=(1540, 56), data="normal outlier_rows outlier_columns lognormal", **_LINEAR)
def linear_relu(variant, a, b):
    return _product(variant, a, b / 32).relu()


@operator(a=(24, 3076), b=(3076, 48), r=(24, 48), data="heavy offset outlier_rows", **_LINEAR)
def linear_residual(variant, a, b, r):
    return _product(variant, a, b / 64) + r


@operator(
    a=(32, 512),
    b=(64, 512),
    data="normal outlier_rows",
    native="scaled_mm",
    dtypes=_HALF,
    faults="scale_2pct wrong_format tail_dropped",
)
def scaled_product(variant, a, b):
    narrow = torch.float8_e5m2 if variant == "wrong_format" else torch.float8_e4m3fn
    left, right = a.clamp(-448, 448).float().to(narrow), b.float().to(narrow)
    if variant == "scaled_mm":
        quarter = torch.tensor(0.25, device=a.device)
        return torch._scaled_mm(left, right.T, quarter, quarter, out_dtype=a.dtype)
    out = _product(variant, left.to(a.dtype), right.to(a.dtype).T) / 16
    return out * 1.02 if variant == "scale_2pct" else out


_DOTS = {"native": "block64 block1024", "faults": "tail_dropped accumulator_in_half"}


@operator(x=(1, 20000), y=(1, 20000), data="normal lognormal", suffix="_1", **_DOTS)
@operator(x=(6, 5000), y=(6, 5000), data="normal outlier_rows", suffix="_6", **_DOTS)
@operator(x=(200, 1100), y=(200, 1100), data="normal outlier_rows", suffix="_200", **_DOTS)
def row_dot(variant, x, y):
    if variant.startswith("block"):
        return tiled.row_dot(x, y, block=int(variant[5:]))
    if variant == "accumulator_in_half":
        return stepwise_sum((x * y).T, torch.float16, 256)
    return (x * y)[:, : -76 if variant == "tail_dropped" else None].sum(-1)


@operator(x=(1, 9000), data="normal heavy", suffix="_1", **_DOTS)
@operator(x=(48, 1100), data="small outlier_rows", suffix="_48", **_DOTS)
def vector_norm(variant, x):
    if variant.startswith("block"):
        return tiled.row_dot(x, x, block=int(variant[5:])).sqrt()
    if variant == "accumulator_in_half":
        return stepwise_sum((x / 64).square().T, torch.float16, 1100).sqrt() * 64
    return torch.linalg.vector_norm(x[:, : -76 if variant == "tail_dropped" else None], dim=-1)


@operator(
    x=(64, 700),
    data="normal wide offset",
    native="block64 block1024",
    faults="zero_padding tail_dropped",
)
def log_sum_exp(variant, x):
    if variant.startswith("block"):
        return tiled.log_sum_exp(x, block=int(variant[5:]))
    x = F.pad(x, (0, 324)) if variant == "zero_padding" else x
    return (x[:, :640] if variant == "tail_dropped" else x).logsumexp(-1)


def _attend(variant, q, k, v, *, bias=None, causal=False):
    if variant in BACKENDS:
        with sdpa_kernel(BACKENDS[variant]):
            return F.scaled_dot_product_attention(q, k, v, bias, is_causal=causal)
    scores = q @ k.mT * q.shape[-1] ** -0.5 * (1.02 if variant == "scale_2pct" else 1)
    scores = scores if bias is None else scores + bias
    scores = scores + torch.full_like(scores, -torch.inf).triu(1) if causal else scores
    weights = scores.softmax(-1)
    if variant == "small_flushed":
        weights = weights * (weights > 2e-3)
    return (narrower(weights) if variant == "weights_in_bfloat16" else weights) @ v


_BACKENDS = {"native": "flash efficient cudnn", "grads": "q k v"}
_HEADS = dict.fromkeys("qkv", (1, 4, 128, 64)) | _BACKENDS | {"dtypes": (torch.bfloat16,), "data": "normal"}


@operator(faults="scale_2pct", **_HEADS)
def many_heads(variant, q, k, v):
    return _attend(variant, q, k, v)


@operator(faults="scale_2pct", **_HEADS)
def many_causal_heads(variant, q, k, v):
    return _attend(variant, q, k, v, causal=True)


@operator(
    q=(1, 2, 40, 32),
    k=(1, 1, 40, 32),
    v=(1, 1, 40, 32),
    data="normal outlier_rows",
    faults="scale_2pct small_flushed weights_in_bfloat16",
    **_BACKENDS,
)
def grouped_attention(variant, q, k, v):
    return _attend(variant, q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1), causal=True)


@operator(
    **dict.fromkeys("qkv", (1, 1, 80, 32)),
    data="normal heavy",
    faults="slope_5pct small_flushed weights_in_bfloat16",
    **_BACKENDS,
)
def alibi_attention(variant, q, k, v):
    at = torch.arange(80, device=q.device)
    bias = (at - at[:, None]).abs().to(q.dtype) * (-1.05 if variant == "slope_5pct" else -1) / 16
    return _attend(variant, q, k, v, bias=bias[None, None])


@operator(
    **dict.fromkeys("qkv", (100, 32)),
    data="normal wide",
    native="block16 block64 efficient cudnn",
    faults="window_off_by_one scale_2pct small_flushed",
)
def window_attention(variant, q, k, v):
    if variant.startswith("block"):
        return tiled.window_attention(q, k, v, window=24, block=int(variant[5:]))
    seen = q.new_ones(100, 100).tril().triu(-24 if variant == "window_off_by_one" else -23)
    return _attend(variant, q[None, None], k[None, None], v[None, None], bias=seen.log())[0, 0]


def _convolve(variant, convolution, x, w, **options):
    if variant == "tf32":
        x, w = tf32(x), tf32(w)
    elif variant == "channel_dropped":
        x = torch.cat([x[:, :-1], 0 * x[:, -1:]], 1)
    elif variant == "weights_in_float8":
        w = w + (through(w.detach(), torch.float8_e4m3fn) - w.detach())
    elif variant == "channels_last":
        x = x.contiguous(memory_format=torch.channels_last)
    with torch.backends.cudnn.flags(enabled=variant != "without_cudnn", allow_tf32=False):
        return convolution(x, w, **options)


_CONVOLUTION = {
    "native": "without_cudnn channels_last",
    "grads": "x w",
    "faults": "tf32 channel_dropped weights_in_float8",
}


@operator(x=(2, 16, 9, 9), w=(16, 16, 3, 3), data="normal lognormal", **_CONVOLUTION)
def dilated_convolution(variant, x, w):
    return _convolve(variant, F.conv2d, x, w, padding=2, dilation=2)


@operator(x=(2, 24, 6, 6), w=(24, 8, 4, 4), data="normal sparse", **_CONVOLUTION)
def transposed_convolution(variant, x, w):
    return _convolve(variant, F.conv_transpose2d, x, w, stride=2, padding=1)
