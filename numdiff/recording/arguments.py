"""A call's arguments and results as named leaves, and as patterns that other tensors can be put into."""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from numdiff.capture.leaves import Leaves, flatten, open_objects, walk
from numdiff.capture.objects import holds_no_numbers, members
from numdiff.compat import torch_private
from numdiff.recording.tensor_store import fingerprint
from numdiff.snapshot.ids import MUTATED
from numdiff.snapshot.manifest import NO_NUMBERS
from numdiff.snapshot.recordings import HELD, INPUT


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


def held_name(name: str) -> str:
    """Return the name for what an argument holds: ``held.cache`` for ``input.cache``."""
    return HELD + name.removeprefix(INPUT) if name.startswith(INPUT) else name


def _as_held(leaves: Mapping[str, Any]) -> dict[str, Any]:
    return {held_name(name): each for name, each in leaves.items()}


def opened_arguments(leaves: Leaves, apart: Collection[int] = ()) -> Leaves:
    """Return a call's arguments with the tensors and numbers inside their objects. Code and handles are left out."""
    held = Leaves(leaves.tensors, leaves.values, _as_held(leaves.objects))
    found = open_objects(held, callables=False, apart=apart)
    found.objects = {name: each for name, each in found.objects.items() if each.digest != NO_NUMBERS}
    return found


def holders(value: Any) -> dict[int, Any]:
    """Return the containers and objects within a value that could be written to, by their ids."""
    return {
        id(each): each
        for _, each, is_read in walk("", value, callables=False)
        if is_read and not isinstance(each, tuple | torch.Tensor) and not _is_code(each)
    }


def _is_code(value: Any) -> bool:
    """Return whether a value is code, a name, a handle or a sentinel."""
    return callable(value) or holds_no_numbers(value) or type(value) is object


class WriteWatch:
    """Finds what a call writes into the objects and containers among its arguments, such as a cache.

    A tensor that is itself an argument and is changed in place is not its concern.
    """

    def __init__(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._arguments = module, args, kwargs
        leaves = input_leaves(*self._arguments)
        self._given = torch_tensors(leaves)
        self._before = self._marks(opened_arguments(leaves))

    def _marks(self, leaves: Leaves) -> dict[str, object]:
        tensors = {
            name: id(each) if self._given.get(name) is each else fingerprint(each)
            for name, each in leaves.tensors.items()
        }
        return tensors | {name: repr(each) for name, each in (leaves.values | leaves.objects).items()}

    def writes(self) -> Leaves:
        """Return what is new or has changed, under names such as ``mutated.held.cache.keys``. What is gone is None."""
        now = opened_arguments(input_leaves(*self._arguments))
        marks = self._marks(now)

        def changed(leaves: Mapping[str, Any]) -> dict[str, Any]:
            return {
                written_name(name): each
                for name, each in leaves.items()
                if marks[name] != self._before.get(name)
            }

        gone = {written_name(name): None for name in self._before if name not in marks}
        return Leaves(changed(now.tensors), changed(now.values) | gone, changed(now.objects))


def written_name(name: str) -> str:
    """Return the name of the result that holds what a call wrote to this place among its arguments."""
    return f"{MUTATED}.{held_name(name)}"


def write_into(target: Any, source: Any, apart: dict[int, Any]) -> bool:
    """Make a container or an object hold what another of its type holds, and return whether that was possible.

    Those whose ids are in ``apart`` are left as they are.
    """
    if target is source or id(target) in apart:
        return True
    if type(target) is not type(source) or _is_code(target):
        return False
    was, now = members(target), members(source)
    if was is None or now is None or isinstance(target, slice | range):
        return False
    apart = apart | {id(target): target}  # It may hold itself.
    kept = {key for key in now if key in was and write_into(was[key], now[key], apart)}
    merged = {key: was[key] if key in kept else each for key, each in now.items()}
    return len(kept) == len(was) == len(now) or refill(target, merged, set(was).difference(now))


def refill(target: Any, items: dict[Any, Any], gone: set[Any]) -> bool:
    """Give a container or an object these members, drop those in ``gone``, and return whether that was possible."""
    if isinstance(target, list | deque):
        target.clear()
        target.extend(items.values())
    elif isinstance(target, tuple | Mapping) and not isinstance(target, dict):
        return False
    else:
        kind = type(target)
        put, drop = (
            (kind.__setitem__, kind.__delitem__)
            if isinstance(target, dict)
            else (object.__setattr__, object.__delattr__)
        )
        for key in gone:
            drop(target, key)
        for key, item in items.items():
            put(target, key, item)
    return True


@dataclass(frozen=True)
class ArgTemplate:
    """A copy of a nested value as it was at one moment. Its tensors share memory with the real ones."""

    value: Any
    tensors: dict[str, torch.Tensor]
    shared: dict[int, Any]  # What is not copied: modules, functions and handles.

    @staticmethod
    def of(value: Any, leaves: Leaves) -> "ArgTemplate":
        inside = {
            name: each
            for root, whole in _as_held(leaves.objects).items()
            for name, each, _ in walk(root, whole, callables=False)
        }
        real = distinct(torch_tensors(Leaves(leaves.tensors | inside)))
        tensors = {name: each.detach() for name, each in real.items()}
        stand_ins = {id(real[name]): each for name, each in tensors.items()}
        shared: dict[int, Any] = {}
        for each in reversed(inside.values()):  # A member comes before what holds it.
            if id(each) not in stand_ins and not _is_copied(each, shared | stand_ins):
                shared[id(each)] = each
        return ArgTemplate(copy.deepcopy(value, shared | stand_ins), tensors, shared)

    def filled(self, make: Callable[[str, torch.Tensor], torch.Tensor]) -> Any:
        """A fresh copy, with ``make(name, tensor)`` for each tensor."""
        made = {id(each): make(name, each) for name, each in self.tensors.items()}
        return copy.deepcopy(self.value, self.shared | made)


def _is_copied(value: Any, memo: dict[int, Any]) -> bool:
    if _is_code(value):
        return False
    try:
        copy.deepcopy(value, memo)
    except Exception:  # It is a handle of some kind.
        return False
    return True
