"""The arguments and results of one call that a dispatch mode sees, and their copies in another precision."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Narrower types are left out. Casting to one is quantisation, which every correct implementation does alike.
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

_SEQUENCES = (tuple, list)


class DispatchedCall(NamedTuple):
    """An operator with its arguments."""

    operator: Any
    args: Any
    kwargs: Any

    def arguments(self) -> list[Any]:
        """Return the leaves of its arguments."""
        return leaves([*self.args, *self.kwargs.values()])

    def run(self) -> Any:
        return self.operator(*self.args, **self.kwargs)

    def map(self, change: Callable[[Any], Any]) -> "DispatchedCall":
        """Return the call with ``change`` applied to each leaf of its arguments."""
        kwargs = {name: _mapped(change, each) for name, each in self.kwargs.items()}
        return DispatchedCall(self.operator, _mapped(change, self.args), kwargs)


def has_subclass(types: Any) -> bool:
    """Return whether a call has a subclass, such as a jagged tensor. It comes back to a mode with its plain tensors."""
    return any(each is not Tensor and each is not torch.nn.Parameter for each in types)


def name_of(operator: Any) -> str:
    """Return an operator's name without its namespace, its overload, or the underscore of an in-place form."""
    return str(operator.name().partition("::")[2].partition(".")[0].removesuffix("_"))


def leaves(value: Any) -> list[Any]:
    """Return the leaves of an operator's arguments or results, which nest in tuples and lists."""
    if not isinstance(value, _SEQUENCES):
        return [value]
    found = []
    for each in value:
        found += leaves(each) if isinstance(each, _SEQUENCES) else [each]
    return found


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors among an operator's arguments or results."""
    return [each for each in leaves(value) if isinstance(each, Tensor)]


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    return [_mapped(change, each) for each in value] if isinstance(value, _SEQUENCES) else change(value)


def is_rounded(value: Any) -> bool:
    """Return whether a value is a real or complex tensor in one of ``FLOATS``."""
    return isinstance(value, Tensor) and value.dtype.to_real() in FLOATS


def parts_of(tensor: Tensor) -> Tensor:
    """Return a real tensor as it is, and a complex one with a last axis for its two parts."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def widened(value: Any, memory_format: torch.memory_format = torch.preserve_format) -> Any:
    """Return an argument with float64 in place of any of ``FLOATS``. A tensor is copied, whatever its dtype is."""
    if _real_dtype(value) in FLOATS:
        return _with_parts(value, torch.float64, memory_format)
    return value.clone(memory_format=memory_format) if isinstance(value, Tensor) else value


def at_most_single(value: Any) -> Any:
    """Return an argument with float32 in place of float64."""
    is_double = _real_dtype(value) == torch.float64
    return _with_parts(value, torch.float32, torch.preserve_format) if is_double else value


def _real_dtype(value: Any) -> torch.dtype | None:
    dtype = value.dtype if isinstance(value, Tensor) else value
    return dtype.to_real() if isinstance(dtype, torch.dtype) else None


def _with_parts(value: Any, real: torch.dtype, memory_format: torch.memory_format) -> Any:
    """Return a copy of a tensor, or a dtype, whose real numbers are ``real``."""
    if isinstance(value, torch.dtype):
        return real.to_complex() if value.is_complex else real
    return value.to(_with_parts(value.dtype, real, memory_format), copy=True, memory_format=memory_format)
