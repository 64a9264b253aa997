"""Casts, sums and products that the held-out operators share."""

from collections.abc import Iterable
from functools import partial

import torch

from ..recipe import operator, tf32, through

held_out = partial(operator, held_out=True)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
HALVES = (torch.float16, torch.bfloat16)
SINGLE_AND_DOUBLE = (torch.float32, torch.float64)


def wide(x: torch.Tensor) -> torch.Tensor:
    """`x` in at least float32, as eager code keeps its statistics and states."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def indices(count: int, like: torch.Tensor) -> torch.Tensor:
    """The integers below `count`, on the device of `like`."""
    return torch.arange(count, device=like.device)


def with_gradient_of(value: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """`value`, with the backward pass of `other`."""
    return value.detach() + (other - other.detach())


def stored_as(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x` rounded to `dtype`; unlike `through`, it leaves the gradient unrounded."""
    return with_gradient_of(through(x.detach(), dtype), x)


def narrow_sum(parts: Iterable[torch.Tensor]) -> torch.Tensor:
    """The sum of `parts` in a bfloat16 accumulator."""
    total = 0
    for part in parts:
        total = stored_as(total + part, torch.bfloat16)
    return total


def product(variant: str, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b`, which the variants "tf32", "split_k" and "narrow_accumulator" each compute their way."""
    if variant == "tf32":
        return tf32(a) @ tf32(b)
    if variant not in ("split_k", "narrow_accumulator"):
        return a @ b
    parts = map(torch.matmul, a.split(16, -1), b.split(16, -2))
    return sum(parts) if variant == "split_k" else narrow_sum(parts)
