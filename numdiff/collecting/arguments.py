"""What makes one call's arguments distinct from another's, and copying them as a case's inputs."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from numdiff.arrays import Array
from numdiff.capture.leaves import encode_value, flatten, type_name
from numdiff.capture.materialize import extent
from numdiff.capture.plan.axes import axis_text
from numdiff.capture.tensors import describe_tensor, on_host
from numdiff.compat import torch_private
from numdiff.snapshot.manifest import Entry, Run

_ALIGNMENT = (
    256  # Bytes. Kernels are chosen by a pointer's alignment, so a tensor keeps its offset within this.
)
_SHAPES_IN_A_KEY, _VALUES_IN_A_KEY, _LONGEST_VALUE = 3, 2, 12


class NotCollectable(Exception):
    """A call cannot be a case. The message names that kind of call, in the plural."""


@dataclass
class CallSignature:
    """The properties of a call's arguments, sorted by how the sampling treats them."""

    form: list[Any] = field(default_factory=list)  # The nesting, dtypes, devices and options.
    sizes: list[int] = field(default_factory=list)
    details: list[Any] = field(default_factory=list)  # Strides and numbers.
    tensors: list[torch.Tensor] = field(default_factory=list)

    def add(self, value: Any) -> None:
        """Add one argument. Raises ``NotCollectable``."""
        kind = type(value)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            if value.layout != torch.strided or value.is_nested or value.is_quantized or value.is_meta:
                raise NotCollectable("calls on sparse, nested, quantized or meta tensors")
            self.form.append((value.dtype, value.dim(), value.device.type, value.requires_grad))
            self.sizes += value.shape
            self.details.append(value.stride())
            self.tensors.append(value)
        elif kind is int or kind is float:
            self.form.append(kind)
            self.details.append(repr(value))  # NaN equals nothing.
        elif kind in (tuple, list, torch.Size, dict):
            self.form.append(tuple(map(str, value)) if kind is dict else len(value))
            for each in value.values() if kind is dict else value:
                self.add(each)
        elif kind is torch.device:
            self.form.append(value.type)
        elif encode_value(value) is not NotImplemented:
            self.form.append(value)
        else:
            raise NotCollectable(f"calls with a {type_name(value)} among their arguments")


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
        entry, copies = describe_tensor(tensor, "", name, copy=True)
        storage = storages.setdefault(torch_private.storage_id(tensor), len(storages))
        entries[name] = replace(entry, storage=storage, parameter=isinstance(tensor, torch.nn.Parameter))
        arrays[name] = on_host(copies[name])
    widths = {name: tensor.element_size() for name, tensor in leaves.tensors.items()}
    return Run(_in_least_storage(entries, widths), leaves.values, tree=leaves.tree), arrays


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
