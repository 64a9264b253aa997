"""Looking inside objects that are no containers, such as a cache or a tensor subclass. This works without torch."""

import contextlib
import enum
import functools
import hashlib
import inspect
import io
import logging
import pathlib
import pickle
import re
import sys
import threading
import types
from collections import deque
from collections.abc import Mapping
from typing import Any

_MOST_MEMBERS = 4096  # More than this is data, such as a vocabulary, and is too much for a manifest.
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # A class statement makes a type with only the first flag.
_WITHOUT_NUMBERS = (
    str,
    type,
    enum.Enum,
    io.IOBase,
    logging.Logger,
    pathlib.PurePath,
    re.Pattern,
    type(threading.Lock()),
    type(threading.RLock()),
    types.EllipsisType,
    types.ModuleType,
    types.NoneType,
)
_TORCH_HANDLES = {
    "torch": ("dtype", "device", "layout", "memory_format", "Stream", "Event"),
    "torch.cuda": ("Stream", "Event"),
    "torch.distributed": ("ProcessGroup", "Work"),
    "torch.distributed.device_mesh": ("DeviceMesh",),
}


def holds_no_numbers(value: Any) -> bool:
    """Return whether a value is known to be code, a name or a handle, and so no result."""
    if isinstance(value, _WITHOUT_NUMBERS) or inspect.isroutine(value):
        return True
    return any(
        isinstance(value, getattr(sys.modules.get(module), name, ()))
        for module, names in _TORCH_HANDLES.items()
        for name in names
    )


def members(value: Any) -> Mapping[Any, Any] | None:
    """Return all that a container or an object holds, by index, key or attribute. Return None if some is hidden."""
    torch = sys.modules.get("torch")
    found: Mapping[Any, Any]
    if isinstance(value, Mapping):
        found = value
    elif isinstance(value, list | tuple | deque):
        found = dict(enumerate(value))
    elif isinstance(value, slice | range):
        found = {"start": value.start, "stop": value.stop, "step": value.step}
    elif isinstance(value, functools.partial):
        found = {"args": value.args, "keywords": value.keywords}
    elif torch is not None and isinstance(value, torch.nn.Module):
        found = value.state_dict()
    elif isinstance(value, types.SimpleNamespace) or all(map(_is_python_class, type(value).__mro__[:-1])):
        found = attributes(value)
    else:
        return None
    return found if len(found) <= _MOST_MEMBERS else None


def _is_python_class(kind: type) -> bool:
    """Return whether a class adds nothing to its instances but attributes. One that is written in C may."""
    made_in_c = inspect.isbuiltin(vars(kind).get("__new__"))
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not made_in_c


def attributes(value: Any) -> dict[str, Any]:
    """Return the attributes in an object's ``__dict__`` and ``__slots__``. No property is run."""
    found = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if inspect.ismemberdescriptor(slot):
                with contextlib.suppress(AttributeError):  # The slot is empty.
                    found[name] = slot.__get__(value)
    return found


def content_digest(value: Any) -> str | None:
    """Return a digest of an object's pickle, or None if it has none. Nothing is ever unpickled."""
    try:
        return f"sha256:{hashlib.sha256(pickle.dumps(value, protocol=5)).hexdigest()}"
    except Exception:  # An object's own ``__reduce__`` may raise anything.
        return None
