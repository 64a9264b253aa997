"""What makes one call's arguments distinct from another's, and copying them as a case's inputs."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from numdiff.arrays import Array
from numdiff.capture.leaves import encode_constant, encode_value, flatten, type_name
from numdiff.capture.materialize import extent
from numdiff.capture.plan.axes import axis_text
from numdiff.capture.tensors import describe_tensor, dtype_of, on_host
from numdiff.compat import torch_private
from numdiff.snapshot.manifest import Entry, Run

# In bytes. Kernels are chosen by a pointer's alignment, so a tensor keeps its offset within this.
_ALIGNMENT = 256
_SHAPES_IN_A_KEY, _VALUES_IN_A_KEY, _LONGEST_VALUE = 3, 2, 12


class NotCollectable(Exception):
    """A call cannot be a case. The message names that kind of call, in the plural."""


class CallSignature:
    """The properties of a call's arguments, sorted by how the sampling treats them. Every call makes one."""

    def __init__(self) -> None:
        self.form: list[Any] = []  # The nesting, dtypes, devices and options.
        self.sizes: list[int] = []
        self.details: list[Any] = []  # Strides and numbers.
        self.tensors: list[torch.Tensor] = []
        self.device = "cpu"  # The kind, which is the CPU only if all tensors are on it.
        self.requires_grad = False
        self._unstorable: Any = None

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "CallSignature":
        """Return the signature of a call's arguments. Raises ``NotCollectable``."""
        signature = cls()
        signature.form += arguments
        signature._add(arguments.values())
        other = signature._unstorable
        if not (torch.is_tensor(other) or any(map(torch.numel, signature.tensors))):
            raise NotCollectable("calls without a tensor to compute from")
        if other is not None:
            raise NotCollectable(f"calls with an argument of type {type_name(other)}")
        return signature

    def _add(self, values: Iterable[Any]) -> None:
        for value in values:
            kind = type(value)
            if kind is torch.Tensor or kind is torch.nn.Parameter:
                self._add_tensor(value)
            elif kind is int or kind is float:
                self.form.append(kind)
                self.details.append(repr(value))  # NaN equals nothing.
            elif kind is tuple or kind is list or kind is torch.Size:
                self.form.append(len(value))
                self._add(value)
            elif kind is dict:
                self.form.append(tuple(map(str, value)))
                self._add(value.values())
            elif kind is torch.device:
                self.form.append(value.type)
            elif (
                value is None
                or kind is bool
                or encode_constant(value)
                or encode_value(value) is not NotImplemented
            ):
                self.form.append(value)
            elif not torch.is_tensor(self._unstorable):
                self._unstorable = value

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
            raise NotCollectable("calls on sparse, nested, quantized or meta tensors")
        shape, on_cpu, requires_grad = tensor.shape, tensor.is_cpu, tensor.requires_grad
        if not on_cpu and self.device == "cpu":
            self.device = "cuda" if tensor.is_cuda else tensor.device.type
        self.requires_grad |= requires_grad
        self.form.append((tensor.dtype, len(shape), on_cpu, requires_grad))
        self.sizes += shape
        self.details.append(tensor.stride())
        self.tensors.append(tensor)


def case_params(arguments: dict[str, Any], identity: object) -> dict[str, str]:
    """Return a case's parameters: its main shapes, dtype and options, and a digest of all that makes it distinct."""
    leaves = flatten(arguments)
    tensors = list(leaves.tensors.items())
    params = {name: axis_text(tensor.shape) if tensor.dim() else "scalar" for name, tensor in tensors}
    params = dict(list(params.items())[:_SHAPES_IN_A_KEY])
    plain = {name: axis_text(value) for name, value in arguments.items() if type(value) in (int, bool, str)}
    params |= [(name, text) for name, text in plain.items() if len(text) <= _LONGEST_VALUE][:_VALUES_IN_A_KEY]
    main = next((tensor for _, tensor in tensors if tensor.is_floating_point()), tensors[0][1])
    digest = hashlib.sha256(repr(identity).encode(errors="surrogatepass")).hexdigest()[:8]
    return params | {"dtype": axis_text(main.dtype), "call": digest}


def copy_inputs(arguments: dict[str, Any]) -> tuple[Run, dict[str, Array]]:
    """Return the arguments as a case's inputs, and a copy of each tensor in host memory by its name."""
    leaves = flatten({name: _with_plain_tuples(value) for name, value in arguments.items()})
    entries: dict[str, Entry] = {}
    arrays: dict[str, Array] = {}
    first_names: dict[int, str] = {}
    storages: dict[int, int] = {}
    for name, tensor in leaves.tensors.items():
        if (first := first_names.setdefault(id(tensor), name)) != name:
            entries[name], arrays[name] = replace(entries[first], key=name, same_as=first), arrays[first]
            continue
        entry, arrays[name] = _copy(tensor, name)
        storage = storages.setdefault(torch_private.storage_id(tensor), len(storages))
        entries[name] = replace(entry, storage=storage, parameter=isinstance(tensor, torch.nn.Parameter))
    widths = {name: tensor.element_size() for name, tensor in leaves.tensors.items()}
    values = leaves.values | {name: encode_constant(each) for name, each in leaves.objects.items()}
    return Run(_in_least_storage(entries, widths), values, tree=leaves.tree), arrays


def _copy(tensor: torch.Tensor, name: str) -> tuple[Entry, Array]:
    """Copy a tensor with its axes in the order that they have in memory. A transpose then has its weight's bytes."""
    axes = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    if axes == sorted(axes) or tensor.is_contiguous() or dtype_of(tensor).bits < 8:
        entry, copies = describe_tensor(tensor, "", name, copy=True)
        return entry, on_host(copies[name])
    entry, copies = describe_tensor(tensor.detach().permute(axes), "", name, copy=True)
    layout: dict[str, Any] = {
        "shape": list(tensor.shape),
        "stride": list(tensor.stride()),
        "stored_axes": axes,
    }
    return replace(entry, requires_grad=tensor.requires_grad, **layout), on_host(copies[name])


def _with_plain_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_plain_tuples(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_with_plain_tuples, value))
    return value


def _in_least_storage(entries: dict[str, Entry], widths: dict[str, int]) -> dict[str, Entry]:
    """Cut each storage down to what its views reach, since a small view may lie in a buffer of all the weights."""
    fitted = {}
    for name, entry in entries.items():
        sharers = [(each, widths[other]) for other, each in entries.items() if each.storage == entry.storage]
        start = min(each.offset * width for each, width in sharers) // _ALIGNMENT * _ALIGNMENT
        end = max(extent(each) * width for each, width in sharers)
        offset = entry.offset - start // widths[name]
        fitted[name] = replace(entry, offset=offset, storage_bytes=max(end - start, 0))
    return fitted
