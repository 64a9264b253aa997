"""A call's arguments and results as named leaves, and as patterns that other tensors can be put into."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from numdiff.capture.leaves import Leaves, flatten
from numdiff.compat import torch_private
from numdiff.snapshot.recordings import HELD, INPUT

_HELD_DEPTH = 4  # A cache, its list of layers, a layer and its keys.


def input_leaves(module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Leaves:
    """A required argument is named by its position, whether or not this caller gives it by keyword."""
    places = _required(module)[len(args) :] if kwargs else []
    names = {name: str(place) for place, name in enumerate(places, len(args))}
    named = {names.get(name, name): value for name, value in kwargs.items()}
    return flatten({INPUT: {**{str(place): value for place, value in enumerate(args)}, **named}})


def _required(module: torch.nn.Module) -> list[str]:
    try:
        parameters = inspect.signature(
            getattr(module, torch_private.COMPILED_CHILD, module).forward
        ).parameters.values()
    except (TypeError, ValueError):
        return []
    positional = (each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)
    return [each.name for each in positional if each.default is each.empty]


def torch_tensors(leaves: Leaves) -> dict[str, torch.Tensor]:
    return {name: each for name, each in leaves.tensors.items() if isinstance(each, torch.Tensor)}


def distinct(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Each tensor once, under the first of its names."""
    first: dict[int, str] = {}
    return {name: each for name, each in tensors.items() if first.setdefault(id(each), name) == name}


def reshapes(outputs: Mapping[str, torch.Tensor], inputs: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """The outputs that are a view of the whole of an input, with its name."""

    def span(tensor: torch.Tensor) -> tuple[object, ...]:
        if tensor.layout != torch.strided or tensor.is_nested or not tensor.is_contiguous():
            return (id(tensor),)
        base = tensor if (viewed := torch_private.view_base(tensor)) is None else viewed
        return id(base), tensor.storage_offset(), tensor.numel(), tensor.dtype

    spans = {span(each): name for name, each in inputs.items()}
    return {name: spans[span(each)] for name, each in outputs.items() if span(each) in spans}


def held_tensors(leaves: Leaves) -> dict[str, torch.Tensor]:
    found = _inside(leaves).items()
    return {name: each for name, each in found if isinstance(each, torch.Tensor)}


def _inside(leaves: Leaves) -> dict[str, Any]:
    """The tensors and modules in the leaves that are objects."""
    found: dict[str, Any] = {}
    seen: set[int] = set()

    def visit(name: str, value: Any, depth: int) -> None:
        if isinstance(value, torch.Tensor | torch.nn.Module):
            found[name] = value
        elif depth < _HELD_DEPTH and id(value) not in seen and not callable(value):
            seen.add(id(value))
            for key, item in _members(value):
                visit(f"{name}.{key}", item, depth + 1)

    for name, value in leaves.objects.items():
        visit(f"{HELD}.{name.partition('.')[2] or name}", value, 0)
    return found


def _members(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    return list((value if isinstance(value, dict) else getattr(value, "__dict__", {})).items())


@dataclass(frozen=True)
class ArgTemplate:
    """A copy of a nested value as it was at one moment. Its tensors share memory with the real ones."""

    value: Any
    tensors: dict[str, torch.Tensor]
    shared: dict[int, Any]  # What is not copied: modules, functions and handles.

    @staticmethod
    def of(value: Any, leaves: Leaves) -> "ArgTemplate":
        real = distinct(torch_tensors(leaves) | held_tensors(leaves))
        tensors = {name: each.detach() for name, each in real.items()}
        stand_ins = {id(real[name]): each for name, each in tensors.items()}
        shared = {id(each): each for each in _inside(leaves).values() if isinstance(each, torch.nn.Module)}
        for each in leaves.objects.values():
            if not _can_be_copied(each, shared | stand_ins):
                shared[id(each)] = each
        return ArgTemplate(copy.deepcopy(value, shared | stand_ins), tensors, shared)

    def filled(self, make: Callable[[str, torch.Tensor], torch.Tensor]) -> Any:
        """A fresh copy, with ``make(name, tensor)`` for each tensor."""
        made = {id(each): make(name, each) for name, each in self.tensors.items()}
        return copy.deepcopy(self.value, self.shared | made)


def _can_be_copied(value: Any, memo: dict[int, Any]) -> bool:
    if callable(value) or not hasattr(value, "__dict__"):
        return False
    try:
        copy.deepcopy(value, memo)
    except Exception:  # A stream or a process group, say.
        return False
    return True
