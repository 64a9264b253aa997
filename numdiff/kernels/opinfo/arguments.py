"""Writing an operator's arguments as the tensors and plain values that a snapshot stores, and reading them back."""

from collections.abc import Callable
from typing import Any

import torch

_PLAIN = (bool, int, float, complex, str, type(None), torch.dtype, torch.device)
# Snapshots store no other objects, so each of these is written as a dict with one key.
_SLICE, _NAMED, _ON_CPU = "<slice>", "<name>", "<on the CPU>"
_BY_NAME = {
    str(each): each
    for each in (
        *(Ellipsis, torch.strided),
        *(torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d),
    )
}


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Return nested tuples, lists and dicts with ``change`` applied to each leaf."""
    if isinstance(value, dict):
        return {name: mapped(change, each) for name, each in value.items()}
    if isinstance(value, tuple | list):
        items = [mapped(change, each) for each in value]
        return items if isinstance(value, list) else tuple(items)
    return change(value)


def leaves_of(value: Any) -> list[Any]:
    leaves: list[Any] = []
    mapped(leaves.append, value)
    return leaves


def is_storable(leaf: Any) -> bool:
    return isinstance(leaf, (torch.Tensor, slice, *_PLAIN)) or str(leaf) in _BY_NAME


def encoded(leaf: Any, device: torch.device) -> Any:
    """Return a leaf as a snapshot can store it. Stored tensors come back on the case's device, unless marked."""
    if isinstance(leaf, torch.Tensor):
        return leaf if leaf.device.type == device.type else {_ON_CPU: leaf}
    if isinstance(leaf, slice):
        return {_SLICE: (leaf.start, leaf.stop, leaf.step)}
    if isinstance(leaf, str) and leaf in (device.type, str(device)):
        return device
    return leaf if isinstance(leaf, _PLAIN) else {_NAMED: str(leaf)}


def decoded(value: Any) -> Any:
    """Undo ``encoded`` throughout a nested value."""
    if isinstance(value, tuple | list):
        return type(value)(map(decoded, value))
    if not isinstance(value, dict):
        return value
    if _SLICE in value:
        return slice(*value[_SLICE])
    if _NAMED in value:
        return _BY_NAME[value[_NAMED]]
    return value[_ON_CPU].cpu() if _ON_CPU in value else {name: decoded(each) for name, each in value.items()}
