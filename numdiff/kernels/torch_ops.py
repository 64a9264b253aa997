"""Torch's own operators, for vetting an upgrade of torch or of the libraries under it.

The axis `n` is the length of the axis that an operator reduces, scans or slides along.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend

import numdiff
from numdiff.kernels._operators import Draw, attention, operator

# For operators with no half-precision kernel, and for those that add with atomics on a GPU:
# in half precision, their results would change from run to run by whole rounding steps.
FLOAT32 = [torch.float32]


def matrix(n: int, draw: Draw) -> dict[str, Any]:
    return {"x": draw.normal(33, n)}


def positive_matrix(n: int, draw: Draw) -> dict[str, Any]:
    return {"x": draw.near_one(33, n)}


def matrix_without_ties(n: int, draw: Draw) -> dict[str, Any]:
    return {"x": draw.distinct(33, n)}


def image(n: int, draw: Draw) -> dict[str, Any]:
    return {"x": draw.normal(2, 3, 9, n)}


def channels(n: int, draw: Draw) -> dict[str, Any]:
    return {"x": draw.normal(3, 8, n), "weight": draw.near_one(8), "bias": draw.normal(8)}


def prediction(n: int, draw: Draw) -> dict[str, Any]:
    return {"x": draw.normal(33, n), "target": (draw.near_one(33, n) - 0.5).detach()}


def convolution(
    name: str, function: Callable[..., Any], image: tuple[int, ...], weight: tuple[int, ...], **options: int
) -> numdiff.Kernel:
    """`image` is the input's shape without its last axis. There are 16 channels out."""
    return operator(
        name,
        lambda x, weight, bias: function(x, weight, bias, **options),
        lambda n, draw: {
            "x": draw.normal(*image, n),
            "weight": draw.normal(*weight),
            "bias": draw.normal(16),
        },
        compiles=False,
    )


# Convolutions, pooling and resampling
conv1d = convolution("conv1d", F.conv1d, (2, 8), (16, 8, 5), padding=4, dilation=2)
conv2d = convolution("conv2d", F.conv2d, (2, 8, 9), (16, 8, 3, 3), padding=1)
conv2d_depthwise = convolution("conv2d_depthwise", F.conv2d, (2, 16, 7), (16, 1, 3, 3), padding=1, groups=16)
conv3d = convolution("conv3d", F.conv3d, (1, 8, 3, 5), (16, 8, 3, 3, 3), padding=1, stride=2)
conv_transpose2d = convolution("conv_transpose2d", F.conv_transpose2d, (1, 8, 3), (8, 16, 3, 3), stride=2)
avg_pool2d = operator("avg_pool2d", lambda x: F.avg_pool2d(x, 3, stride=2, padding=1), image)
max_pool2d = operator(
    "max_pool2d",
    lambda x: F.max_pool2d(x, 2, ceil_mode=True),
    lambda n, draw: {"x": draw.distinct(2, 3, 5 * n).detach().reshape(2, 3, 5, n).requires_grad_()},
)
interpolate = operator(
    "interpolate", lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), image, dtypes=FLOAT32
)

# Attention. No random mask for cuDNN: it promises nothing for a fully masked row.
sdpa_math = attention("sdpa_math", SDPBackend.MATH, masks=["none", "causal", "random"])
sdpa_flash = attention("sdpa_flash", SDPBackend.FLASH_ATTENTION, masks=["none", "causal", "random"])
sdpa_efficient = attention(
    "sdpa_efficient", SDPBackend.EFFICIENT_ATTENTION, masks=["none", "causal", "random"]
)
sdpa_cudnn = attention("sdpa_cudnn", SDPBackend.CUDNN_ATTENTION, masks=["none", "causal"])

# Products and transforms
linear = operator(
    "linear",
    lambda x, weight, bias: F.linear(x, weight, bias),
    lambda n, draw: {"x": draw.normal(2, 17, n), "weight": draw.normal(40, n), "bias": draw.normal(40)},
    compiles=False,
)
bmm = operator(
    "bmm",
    lambda a, b: torch.bmm(a, b),
    lambda n, draw: {"a": draw.normal(3, 17, n), "b": draw.normal(3, n, 24)},
    compiles=False,
)
int_mm = operator(  # cuBLAS wants more than 16 rows, and multiples of 8 on the other axes.
    "int_mm",
    lambda a, b: torch._int_mm(a, b),
    lambda n, draw: {"a": draw.integers(17, 8 * n), "b": draw.integers(24, 8 * n).T},
    dtypes=[torch.int8],
    compiles=False,
    reference=lambda a, b: (a.double() @ b.double()).int(),
)
rfft = operator("rfft", lambda x: torch.fft.rfft(x), matrix, dtypes=FLOAT32, compiles=False)

# Reductions
row_sum = operator("sum", lambda x: x.sum(-1), matrix)
mean = operator("mean", lambda x: x.mean(0), lambda n, draw: {"x": draw.normal(n, 33)})
var = operator("var", lambda x: x.var(-1), matrix)
vector_norm = operator("vector_norm", lambda x: torch.linalg.vector_norm(x, dim=-1), matrix)
logsumexp = operator("logsumexp", lambda x: x.logsumexp(-1), matrix)
amax = operator("amax", lambda x: x.amax(-1), matrix_without_ties)
argmax = operator("argmax", lambda x: x.argmax(-1), lambda n, draw: {"x": draw.distinct(33, n).detach()})

# Scans
cumsum = operator("cumsum", lambda x: x.cumsum(-1), matrix)
cumprod = operator("cumprod", lambda x: x.cumprod(-1), positive_matrix, dtypes=FLOAT32)
logcumsumexp = operator("logcumsumexp", lambda x: x.logcumsumexp(-1), matrix, dtypes=FLOAT32)

# Sorting and indexing
topk = operator("topk", lambda x: tuple(x.topk(min(8, x.shape[-1]))), matrix_without_ties)
sort = operator("sort", lambda x: tuple(x.sort()), matrix_without_ties)
embedding = operator(
    "embedding",
    lambda index, weight: F.embedding(index, weight, padding_idx=0),
    lambda n, draw: {"index": draw.indices(2, n, below=50), "weight": draw.normal(50, 24)},
)
gather = operator(
    "gather",
    lambda x, index: x.gather(-1, index),
    lambda n, draw: {"x": draw.normal(33, n), "index": draw.permutation(33, n)},
)
scatter_add = operator(
    "scatter_add",
    lambda x, index, source: x.scatter_add(-1, index, source),
    lambda n, draw: {
        "x": draw.normal(33, 16),
        "index": draw.indices(33, n, below=16),
        "source": draw.normal(33, n),
    },
    dtypes=FLOAT32,
)

# Activations and other functions of one element
gelu = operator("gelu", lambda x: F.gelu(x), matrix)
gelu_tanh = operator("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"), matrix)
silu = operator("silu", lambda x: F.silu(x), matrix)
softplus = operator("softplus", lambda x: F.softplus(x), matrix)
sigmoid = operator("sigmoid", lambda x: x.sigmoid(), matrix)
tanh = operator("tanh", lambda x: x.tanh(), matrix)
exp = operator("exp", lambda x: x.exp(), matrix)
sin = operator("sin", lambda x: x.sin(), matrix)
log = operator("log", lambda x: x.log(), positive_matrix)
rsqrt = operator("rsqrt", lambda x: x.rsqrt(), positive_matrix)

# Normalisation
log_softmax = operator("log_softmax", lambda x: x.log_softmax(-1), matrix)
group_norm = operator("group_norm", lambda x, weight, bias: F.group_norm(x, 2, weight, bias), channels)
batch_norm = operator(
    "batch_norm", lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, training=True), channels
)

# Losses
mse_loss = operator("mse_loss", lambda x, target: F.mse_loss(x, target), prediction)
huber_loss = operator("huber_loss", lambda x, target: F.huber_loss(x, target, reduction="none"), prediction)
bce_with_logits = operator(
    "bce_with_logits",
    lambda x, target: F.binary_cross_entropy_with_logits(x, target, reduction="none"),
    prediction,
)
smoothed_cross_entropy = operator(
    "smoothed_cross_entropy",
    lambda x, target: F.cross_entropy(x, target, label_smoothing=0.1),
    lambda n, draw: {"x": draw.normal(33, n), "target": draw.indices(33, below=n)},
)
