"""Faults that are planted in the result of a block's first operator, or in the gradient that it passes back."""

from collections.abc import Callable

import torch

Fault = Callable[[torch.Tensor], torch.Tensor]

FACTORS = {torch.bfloat16: 1.03, torch.float16: 1.005, torch.float32: 1.001}


def _zeroed_column(x: torch.Tensor) -> torch.Tensor:
    x = x.clone()
    x[..., -1] = 0
    return x


def _scaled_row(x: torch.Tensor) -> torch.Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    rows = x.view(-1, x.shape[-1])
    rows[len(rows) // 2] *= 1.25
    return x


def _small_factor(x: torch.Tensor) -> torch.Tensor:
    return x * FACTORS[x.dtype]


def _narrower_type(x: torch.Tensor) -> torch.Tensor:
    narrower = {torch.bfloat16: torch.float8_e4m3fn, torch.float16: torch.bfloat16}
    return x.to(narrower.get(x.dtype, torch.float16)).to(x.dtype)


def truncated(wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round float32 values towards zero, to the bits of a dtype. For float32 those are TF32's."""
    dropped = 16 if dtype == torch.bfloat16 else 13
    return (wide.contiguous().view(torch.int32) & -(1 << dropped)).view(torch.float32)


WRONG_VALUES: dict[str, Fault] = {"column": _zeroed_column, "row": _scaled_row, "factor": _small_factor}
FAULTS: dict[str, Fault] = {**WRONG_VALUES, "narrower": _narrower_type}


class Planted(torch.autograd.Function):
    """Applies one function to a tensor, and another to its gradient."""

    @staticmethod
    def forward(context, x, forward, backward):
        context.backward = backward
        return forward(x).clone()

    @staticmethod
    def backward(context, gradient):
        return context.backward(gradient), None, None
