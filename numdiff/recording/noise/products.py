"""Adding noise to a model's matrix products and convolutions without computing them in float64.

They are most of a model's work, and their weights most of its values. A product's error is a sum of one for each term,
so moving the values of one factor gives errors of the same kind and size.
"""

import math
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from numdiff.capture.noise.operands import has_subclass
from numdiff.capture.noise.random_rounding import operand_error
from numdiff.compat import torch_private

_MATRIX_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "grouped_mm", "scaled_mm")
_PRODUCTS = frozenset([*_MATRIX_PRODUCTS, "convolution", "convolution_backward", "embedding_dense_backward"])
_LARGE = 1 << 18  # A weight of so many elements is looked up, cast and summed with ordinary rounding.
# In half precision a value moves by a whole last place or not at all. A factor within this many epsilons of 1 moves a
# quarter of them, which is about the error of rounding both operands and the result once.
_HALF_PRECISION_REACH = 0.5


class NoisyProducts(torch_private.UntracedDispatchMode):
    """Makes products, and operators on large weights, by itself. All other operators go to the mode below it."""

    def __init__(self, weights: Iterable[Tensor], tf32: Collection[str], seed: int) -> None:
        super().__init__()
        self._large = {each.shape for each in weights if each.numel() >= _LARGE}
        self._tf32, self._seed = tf32, seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_subclass(types):
            return NotImplemented
        name, kwargs = operator.name().removeprefix("aten::").lstrip("_").partition(".")[0], kwargs or {}
        tensors = [each for each in args if isinstance(each, Tensor)]
        is_plain = all(
            each.layout == torch.strided and not (each.is_nested or each.is_complex()) for each in tensors
        )
        if not is_plain or not (name in _PRODUCTS or any(each.shape in self._large for each in tensors)):
            return operator(*args, **kwargs)
        with torch_private.without_dispatch_modes():
            return operator(*(self._with_moved_factors(name, args) if name in _PRODUCTS else args), **kwargs)

    def _with_moved_factors(self, name: str, args: Any) -> list[Any]:
        """Return the arguments with each factor but the largest moved. Every result depends on one of those."""
        # The term that is added is no factor, and nor is a scale.
        places = range(1, 3) if "add" in name else range(2 if name in _MATRIX_PRODUCTS else len(args))
        factors = [place for place in places if _is_factor(args[place])]
        moved = sorted(factors, key=lambda place: args[place].numel())[:-1]
        kind = "convolution" if "convolution" in name else "matmul"
        return [self._moved(each, kind) if place in moved else each for place, each in enumerate(args)]

    def _moved(self, factor: Tensor, kind: str) -> Tensor:
        if factor.device not in self._generators:
            self._generators[factor.device] = torch.Generator(factor.device).manual_seed(self._seed)
        if (info := torch.finfo(factor.dtype)).bits < 32:
            reach = _HALF_PRECISION_REACH * info.eps
        else:  # It has the variance of both factors' errors, and a uniform one reaches sqrt(3) deviations.
            tf32 = factor.is_cuda and factor.dtype == torch.float32 and kind in self._tf32
            reach = math.sqrt(2 * 3) * operand_error(factor.dtype, tf32=tf32)
        chance = torch.empty_like(factor, dtype=torch.promote_types(factor.dtype, torch.float32))
        chance.uniform_(1 - reach, 1 + reach, generator=self._generators[factor.device])
        return chance.mul_(factor).to(factor.dtype)


def _is_factor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 1 and value.itemsize > 1
