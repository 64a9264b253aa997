"""Finding the state that the user's own code can reach from a model's ``forward`` methods, without running it.

The search follows the names in that code: globals, closures, and attributes of objects, classes and Python modules. It
does not read the code of installed packages.
"""

import dis
import inspect
import io
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from pathlib import Path
from queue import Queue, SimpleQueue
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from numdiff.capture.objects import attributes, members
from numdiff.compat import torch_private
from numdiff.recording.noise.isolation import has_hooks

_ENTRY_POINTS = ("forward", "backward", "__call__")  # Torch calls these, so no code of the user's names them.
_FILE_ACCESS = frozenset(["open", "save", "savez", "savetxt", "save_file", "write_text", "write_bytes"])
_STREAMS = (Iterator, io.IOBase, Queue, SimpleQueue)


@dataclass
class Reach:
    """What a call may read and change."""

    values: dict[int, Any] = field(default_factory=dict)  # By their ids.
    # Each global, class attribute and closure cell, as its owner and the name of the owner's attribute.
    variables: list[tuple[Any, str]] = field(default_factory=list)
    names: set[str] = field(default_factory=lambda: set(_ENTRY_POINTS))

    def lasting_effect(self, model: nn.Module) -> str | None:
        """Return what running the model again may do that cannot be undone, or None if there is no such thing."""
        if torch_private.has_global_module_hooks():
            return "call a global module hook"
        if found := sorted(self.names & _FILE_ACCESS):
            return f"write a file (its code names {found[0]!r})"
        own = set(model.modules())
        for value in self.values.values():
            if issubclass(type(value), _STREAMS):
                return f"advance an iterator, a file or a queue (a {type(value).__name__})"
            is_foreign = issubclass(type(value), nn.Module) and value not in own
            if is_foreign and (has_hooks(value) or list(value.buffers())):
                return f"change a module outside it (a {type(value).__name__})"
        return None


def reach_of(model: nn.Module, arguments: Iterable[Any]) -> Reach:
    """Return what a call of the model can reach. ``arguments`` are those that another run cannot have copies of."""
    reach, waiting = Reach(), [*model.modules(), *arguments]
    unread: list[tuple[Any, dict[str, Any]]] = []  # The attributes that no code has named so far.
    while waiting:
        while waiting:
            if id(value := waiting.pop()) not in reach.values:
                reach.values[id(value)] = value
                waiting += _inside(value, reach)
                unread.append((value, _attributes(value)))
        for owner, held in unread:
            named = reach.names.intersection(held)
            waiting += map(held.pop, named)
            if isinstance(owner, type | ModuleType):
                reach.variables += [(owner, name) for name in named]
    return reach


def _inside(value: Any, reach: Reach) -> Iterable[Any]:
    """Return what can be reached through a value without naming one of its attributes."""
    kind = type(value)
    if kind is FunctionType:
        return _used_by(value, reach)
    if kind in (MethodType, BuiltinMethodType, staticmethod, classmethod):
        return [getattr(value, name, None) for name in ("__self__", "__func__")]
    if kind is property:
        return [value.fget]
    if kind is partial:
        return [value.func, value.args, value.keywords]
    if issubclass(kind, dict | list | tuple | deque):
        return (members(value) or {}).values()
    return value.__mro__ if issubclass(kind, type) else [kind]


def _used_by(function: FunctionType, reach: Reach) -> list[Any]:
    wrapped = vars(function).get("__wrapped__")
    if _is_installed(function.__globals__.get("__name__")):
        return [wrapped]
    (names, global_names), cells = _names(function.__code__), function.__closure__ or ()
    reach.names |= names
    reach.variables += [(cell, "cell_contents") for cell in cells]
    scope, module = function.__globals__, inspect.getmodule(function)
    named = global_names.intersection(scope)
    if module is not None and vars(module) is scope:
        reach.variables += [(module, name) for name in named]
    return [wrapped, function.__defaults__, *map(scope.get, named), *map(_contents, cells)]


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[set[str], set[str]]:
    """Return all names in some code and in the functions that it defines, and those of them that are globals."""
    names = set(code.co_names)
    global_names = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    for inner in (_names(each) for each in code.co_consts if isinstance(each, CodeType)):
        names |= inner[0]
        global_names |= inner[1]
    return names, global_names


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _attributes(value: Any) -> dict[str, Any]:
    kind = type(value)
    if issubclass(kind, type | ModuleType):
        module = value.__module__ if issubclass(kind, type) else vars(value).get("__name__")
        return {} if _is_installed(module) else dict(vars(value))
    is_data = issubclass(kind, Tensor | Mapping | str | float | int)
    return {} if is_data else attributes(value)


def _is_installed(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    if package == "numdiff" or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(package), "__file__", None)
    return isinstance(file, str) and _lies_among_distributions(file)


@cache
def _lies_among_distributions(file: str) -> bool:
    path = Path(file)
    return any((path.parent.parent if path.stem == "__init__" else path.parent).glob("*.dist-info"))
