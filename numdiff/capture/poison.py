"""Filling new memory, so that what a kernel never writes cannot hold an earlier, correct result.

``torch.empty``, ``empty_like``, ``new_empty`` and C++'s ``at::empty`` all end in two dispatcher operators,
which are wrapped here. A dispatch mode or deterministic algorithms would change which kernels run; this does not.
"""

import ctypes
import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from numdiff.arrays import Array
from numdiff.capture.tensors import as_bits, flat_bytes
from numdiff.compat import torch_private

_LAYOUT_KEYS = {
    torch.strided: "",
    torch.sparse_coo: "Sparse",
    torch_private.mkldnn_layout(): "Mkldnn",
    torch.jagged: "NestedTensor",
}

_fills: list[Callable[[str], int]] = []


def poison_byte(dtype_name: str) -> int:
    """Return the byte that, repeated, is NaN in a float type that has one, and -1 or the maximum in an integer
    type.
    """
    return 1 if dtype_name == "bool" else 0x80 if dtype_name.endswith("fnuz") else 0xFF


def zero_byte(dtype_name: str) -> int:
    """Return the byte that, repeated, is zero in any dtype."""
    return 0


@contextmanager
def fill_new_memory(byte_for: Callable[[str], int]) -> Iterator[None]:
    """Fill each new tensor, on every thread, with the byte for its dtype."""
    _wrap_inductor_allocators()
    library = torch.library.Library("aten", "IMPL")
    _fills.append(byte_for)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That a kernel is overridden.
            for operator in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
                library.impl(operator, functools.partial(_allocate, operator), "BackendSelect")
        yield
    finally:
        _fills.pop()
        torch_private.unregister(library)


@torch_private.untraced  # Dynamo would compile it when compiled code allocates.
def _allocate(operator: Any, *args: Any, **options: Any) -> torch.Tensor:
    """Pick the backend as the replaced kernel does, and fill what it returns."""
    device = options.get("device")
    prefix = _LAYOUT_KEYS.get(options.get("layout") or torch.strided, "SparseCsr")
    if str(options.get("dtype")).startswith("torch.q"):
        prefix = "Quantized"
    tensor = operator.redispatch(_keys(prefix, device.type if device else "cpu"), *args, **options)
    return tensor if prefix else _filled(tensor)


_keys = functools.cache(torch_private.dispatch_keys)


def _filled(tensor: torch.Tensor) -> torch.Tensor:
    if not _fills:
        return tensor
    with torch_private.without_dispatch_modes(), torch_private.without_function_modes():
        if not tensor.is_meta and (storage := tensor.untyped_storage()).nbytes():
            byte = _fills[-1](str(tensor.dtype).removeprefix("torch."))
            if tensor.is_cpu:
                ctypes.memset(storage.data_ptr(), byte, storage.nbytes())
            else:
                storage.fill_(byte)
    return tensor


@functools.cache
def _wrap_inductor_allocators() -> None:
    torch_private.wrap_inductor_allocators(_allocate_for_inductor)


@torch_private.untraced
def _allocate_for_inductor(allocate: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
    return _filled(allocate(*args))


def may_be_poison(array: Array) -> torch.Tensor:
    """Return for each element whether it could be poison. Any NaN could, since arithmetic changes its bits."""
    elements = _elements(array)
    if array.dtype.inexact and array.dtype.bits >= 16:
        parts = elements.view(getattr(torch, array.dtype.part.name)).isnan()
        return parts.any(-1)
    if array.dtype.kind == "float" and array.dtype.bits == 8:
        return elements.view(getattr(torch, array.dtype.name)).isnan().squeeze(-1)
    return (elements == (poison_byte(array.dtype.name) if array.dtype.bits <= 8 else -1)).squeeze(-1)


def count_unwritten(poisoned: list[Array], zeroed: Array) -> int:
    """Count the elements that could be poison in every poisoned run, and are something else when memory is zeroed."""
    found = (_elements(poisoned[0]) != _elements(zeroed)).any(-1)
    if zeroed.dtype.inexact:
        found &= ~may_be_poison(zeroed)
    for array in poisoned:
        found &= may_be_poison(array)
    return int(torch.count_nonzero(found))


def _elements(array: Array) -> torch.Tensor:
    """Return the bits as integers, with a row for each element. A complex element has two columns."""
    part = getattr(torch, array.dtype.part.name)
    return as_bits(flat_bytes(array).view(part)).view(-1, 2 if array.dtype.kind == "complex" else 1)
