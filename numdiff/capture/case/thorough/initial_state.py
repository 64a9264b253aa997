"""Putting the Python state of a kernel back to what it was before its first call, such as a cache that was empty.

The state is every container, closure, class, instance and module that the backends can reach. The standard library,
PyTorch, Triton, pytest and numdiff are not entered, and nothing is known of what C++ code or the device keeps.
"""

import functools
import operator
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

from numdiff.capture.kernel import Kernel
from numdiff.capture.source_log import FRAMEWORK

_NOT_ENTERED = {*sys.stdlib_module_names, *FRAMEWORK, "numdiff", "pytest", "_pytest"}
_HOLDERS = (dict, list, set, deque, CellType, type)
_PYTHONS_OWN = ("__builtins__", "__warningregistry__", "__spec__", "__loader__")
# Whoever defined these classes, their attributes are the user's.
_NAMESPACES = (torch.nn.Module, SimpleNamespace, Mapping)
# The attributes through which these lead to other code and its data.
_WRAPPERS = {
    FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
    MethodType: ("__self__", "__func__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.partial: ("func", "args", "keywords"),
}


class InitialState:
    """Holds what each mutable object within reach of some kernels contained when it was first seen."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}  # By id. Holding an object keeps its id from being used again.
        self._contents: list[tuple[Any, list[Any]]] = []

    def remember(self, kernel: Kernel) -> None:
        """Note the state that a kernel can reach. This must come before any of its functions is called."""
        waiting: list[Any] = [*kernel.backends.values()]
        while waiting:
            value = waiting.pop()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                if _is_holder(value):
                    self._contents.append((value, _contents(value)))
                waiting += _reached_from(value)

    def has_changed(self) -> bool:
        return any(not _holds(holder, contents) for holder, contents in self._contents)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Run the block in the initial state, and then return to the present one."""
        present = [(holder, _contents(holder)) for holder, _ in self._contents]
        try:
            _put_all(self._contents)
            yield
        finally:
            # Dynamo keeps what it compiles in new globals of the function's module, and may need them later.
            _put_all([(holder, _new_globals(holder, contents) + contents) for holder, contents in present])


def _is_entered(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] not in _NOT_ENTERED


def _is_holder(value: Any) -> bool:
    """Return whether an object's contents can change. Its type is asked, since a lazy object would load itself."""
    kind = type(value)
    return issubclass(kind, _HOLDERS) and (not issubclass(kind, type) or _is_entered(value.__module__))


def _attributes(value: Any) -> dict[str, Any]:
    """Return an object's own attributes, without running any code of its class."""
    with suppress(AttributeError, TypeError):
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
        return attributes
    return {}


def _reached_from(value: Any) -> Iterable[Any]:
    """Return the objects that code can get to from this one."""
    kind = type(value)
    if issubclass(kind, type):
        return [*_contents(value), *value.__bases__] if _is_holder(value) else ()
    if _is_holder(value):
        return _contents(value)
    if issubclass(kind, tuple | frozenset):
        return value
    attributes = _attributes(value)
    if issubclass(kind, ModuleType):
        return [attributes] if _is_entered(attributes.get("__name__")) else ()
    if kind is FunctionType and not _is_entered(value.__globals__.get("__name__")):
        return [attributes.get("__wrapped__")]
    if kind in _WRAPPERS:
        names = (*_WRAPPERS[kind], *["__globals__"] * (kind is FunctionType))
        return [attributes, *(getattr(value, name) for name in names)]
    if _is_entered(kind.__module__) or issubclass(kind, _NAMESPACES):
        return [attributes, kind]
    # A library's wrapper, such as a custom operator or a cached function, leads to the function inside it.
    return [each for each in attributes.values() if callable(each)] if callable(value) else ()


def _contents(holder: Any) -> list[Any]:
    """Return what an object holds. Keys and their values take turns, and Python's own entries are left out."""
    if isinstance(holder, CellType):
        with suppress(ValueError):
            return [holder.cell_contents]
        return []
    if isinstance(holder, dict | type):
        items = list(dict.items(holder) if isinstance(holder, dict) else vars(holder).items())
        return [
            each for item in items if not (type(item[0]) is str and item[0] in _PYTHONS_OWN) for each in item
        ]
    return list(holder)


def _new_globals(holder: Any, before: list[Any]) -> list[Any]:
    """Return the names that a module has gained, with their values."""
    if type(holder) is not dict or "__builtins__" not in holder:
        return []
    names = holder.keys() - {*before[::2], *_PYTHONS_OWN}
    return [each for name in names for each in (name, holder[name])]


def _holds(holder: Any, contents: list[Any]) -> bool:
    now = _contents(holder)
    return len(now) == len(contents) and all(map(operator.is_, now, contents))


def _put_all(states: list[tuple[Any, list[Any]]]) -> None:
    for holder, contents in states:
        if not _holds(holder, contents):
            _put(holder, contents)


def _put(holder: Any, contents: list[Any]) -> None:
    if isinstance(holder, CellType):
        if contents:
            holder.cell_contents = contents[0]
        else:
            del holder.cell_contents
    elif isinstance(holder, dict | type):
        remove: Any = delattr if isinstance(holder, type) else operator.delitem
        store: Any = setattr if isinstance(holder, type) else operator.setitem
        now, wanted = (
            dict(zip(each[::2], each[1::2], strict=True)) for each in (_contents(holder), contents)
        )
        for key in now.keys() - wanted.keys():
            if type(now[key]) is not ModuleType:  # A second import would not add a submodule again.
                remove(holder, key)
        for key, value in wanted.items():
            if key not in now or now[key] is not value:
                store(holder, key, value)
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents)
