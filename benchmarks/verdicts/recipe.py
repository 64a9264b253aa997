"""How an operator of the generated corpus is declared, and the inputs that it is given."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

import torch

USUAL = (torch.float32, torch.float16, torch.bfloat16)
WITH_DOUBLE = (*USUAL, torch.float64)


@dataclass(frozen=True)
class Operator:
    """`function(variant, **inputs)` computes every variant; "library" is always a correct one.

    A `correct` or `faults` variant computes in float32 and rounds once, as a fused kernel does.
    "library" and the `native` variants also run in the tensor's own dtype, as eager code does.
    """

    function: Callable[..., torch.Tensor]
    name: str
    shapes: dict[str, tuple[int, ...]]
    data: list[str]
    correct: list[str]
    native: list[str]
    faults: list[str]
    grads: list[str]
    dtypes: tuple[torch.dtype, ...]
    compiled: bool
    held_out: bool


OPERATORS: dict[str, Operator] = {}


def operator(
    *,
    data: str,
    faults: str,
    correct: str = "",
    native: str = "",
    grads: str = "",
    dtypes: tuple[torch.dtype, ...] = USUAL,
    compiled: bool = False,
    held_out: bool = False,
    suffix: str = "",
    **shapes: tuple[int, ...],
) -> Callable:
    """Register a function. Lists are words; the first input is drawn from each of `data`."""

    def register(function: Callable) -> Callable:
        name = function.__name__ + suffix
        lists = (words.split() for words in (data, correct, native, faults, grads))
        OPERATORS[name] = Operator(function, name, shapes, *lists, dtypes, compiled, held_out)
        return function

    return register


def draw(kind: str, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """Float64 values of the named distribution."""

    def normal() -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    x = normal()
    if kind == "heavy":  # Student's t with three degrees of freedom
        return x / (sum(normal() ** 2 for _ in range(3)) / 3).sqrt()
    if kind == "outlier_rows":
        x.view(-1, shape[-1])[1::11] *= 100
    elif kind == "outlier_columns":
        x[..., 3::29] *= 40
    elif kind == "lognormal":
        x = (1.5 * x).exp()
    elif kind == "sparse":
        x = x * (normal() > 1)
    elif kind == "offset":
        x = x + 10
    else:
        x = x * {"normal": 1, "wide": 4, "small": 0.02, "tiny": 1e-4, "huge": 200}[kind]
    return x


def through(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x` after a stay in another dtype."""
    return x.to(dtype).to(x.dtype)


def narrower(x: torch.Tensor) -> torch.Tensor:
    """`x` kept in bfloat16, which is a fault for every wider dtype."""
    return through(x, torch.bfloat16)


def tf32(x: torch.Tensor) -> torch.Tensor:
    """`x` as a TF32 tensor core reads it; the gradient passes unchanged."""
    kept = (x.detach().float().contiguous().view(torch.int32) & -(1 << 13)).view(torch.float32)
    return x + (kept.to(x.dtype) - x.detach())


def scaled_gradient(x: torch.Tensor, factor: float) -> torch.Tensor:
    """`x` itself, with a backward pass that is wrong by `factor`."""
    return x.detach() + (x - x.detach()) * factor


def liger(name: str) -> Callable:
    """One of Liger's functions. It is optional: the generator skips a variant that cannot be imported."""
    return getattr(importlib.import_module("liger_kernel.transformers.functional"), f"liger_{name}")


def stepwise_sum(terms: torch.Tensor, dtype: torch.dtype, steps: int) -> torch.Tensor:
    """The sum along the first axis, with an accumulator that is rounded to `dtype` after each of `steps`."""
    total = 0
    for part in terms.chunk(steps):
        total = through(total + part.sum(0), dtype)
    return total
