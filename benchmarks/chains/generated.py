"""Seeded chains of everyday operators: a convolution or a product, and then norms, activations and pooling."""

import random
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from .variants import Block, kernel_of


class Apply(nn.Module):
    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


class Affine(nn.Module):
    def __init__(self, channels: int, axes: int) -> None:
        super().__init__()
        shape = (channels, *[1] * axes)
        self.scale, self.shift = nn.Parameter(torch.randn(shape)), nn.Parameter(torch.randn(shape))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.scale + self.shift


_ACTIVATIONS = (
    nn.ReLU,
    nn.ReLU,
    nn.GELU,
    nn.SiLU,
    nn.Tanh,
    nn.Sigmoid,
    nn.Mish,
    nn.Hardswish,
    nn.LeakyReLU,
    nn.Hardtanh,
)
_POINTWISE = (
    lambda x: x.clamp(-0.3, 0.7),
    lambda x: x * 0.3 - 0.1,
    lambda x: x * x.sigmoid() + x,
    lambda x: x - x.mean(1, keepdim=True),
    lambda x: x.softmax(1),
    lambda x: x.abs() / 3,
)
_ENDINGS = (
    lambda x: x.amax(1),
    lambda x: x.min(1).values,
    lambda x: x.logsumexp(1),
    lambda x: x.sum(1),
    lambda x: x.flatten(1).mean(1),
    lambda x: x.log_softmax(1),
)


def chain(seed: int) -> Block:
    choose = random.Random(seed)
    axes = choose.choice((0, 0, 1, 2, 2, 2, 3))
    if axes:
        given, channels = choose.choice((3, 8, 16)), choose.choice((8, 16, 24))
        shape = (4, given, *[(96, 14, 7)[axes - 1]] * axes)
        kind = choose.choice(("Conv", "Conv", "ConvTranspose"))
        layers = [getattr(nn, f"{kind}{axes}d")(given, channels, 3, padding=1)]
        norms = [getattr(nn, f"{name}{axes}d")(channels) for name in ("BatchNorm", "InstanceNorm")]
    else:
        given, channels = choose.choice((64, 256, 1024)), choose.choice((48, 128))
        shape, layers = (48, given), [nn.Linear(given, channels)]
        norms = [nn.BatchNorm1d(channels), nn.LayerNorm(channels)]
    kinds = ["norm", "activation", "activation", "pointwise", "affine", *["pool"] * bool(axes)]
    for kind in choose.sample(kinds, choose.randint(2, 4)):
        if kind == "norm":
            layers.append(choose.choice([*norms, nn.GroupNorm(4, channels)]))
        elif kind == "pool":
            layers.append(getattr(nn, f"{choose.choice(('Max', 'Max', 'Avg'))}Pool{axes}d")(2))
        elif kind == "affine":
            layers.append(Affine(channels, axes))
        else:
            layers.append(
                choose.choice(_ACTIVATIONS)() if kind == "activation" else Apply(choose.choice(_POINTWISE))
            )
    if choose.random() < 0.3:
        layers.append(Apply(choose.choice(_ENDINGS)))
    return nn.Sequential(*layers), shape


KERNELS = [kernel_of(f"chain{seed}", partial(chain, seed)) for seed in range(1, 61)]
