"""Flattening nested values into named leaves, and rebuilding them. This works without torch."""

import copy
import dataclasses
import math
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numdiff.arrays import from_numpy
from numdiff.capture.objects import content_digest, holds_no_numbers, members
from numdiff.dtypes import DTYPES
from numdiff.errors import NumdiffError
from numdiff.snapshot.manifest import NO_NUMBERS, Entry, Run, Unread
from numdiff.snapshot.tensors import MemoryStore

_TOO_MANY_DIGITS = 10**4300  # From here on, Python refuses to write or read an integer in decimal.
MAX_DEPTH = 32
MAX_LEAVES = 1_000_000
_OBJECT_DEPTH = 8  # The keys in a cache of an encoder and a decoder lie 4 deep.
_MOST_VISITS = 64  # Objects that all refer to each other could otherwise be reached in countless ways.


@dataclass
class Leaves:
    """The leaves that ``flatten`` found, under names such as ``output``, ``output.0`` and ``output.lse``."""

    tensors: dict[str, Any] = field(default_factory=dict)  # torch tensors and NumPy arrays.
    values: dict[str, Any] = field(default_factory=dict)  # As JSON.
    objects: dict[str, Any] = field(default_factory=dict)  # All else.
    narrow: dict[str, Any] = field(default_factory=dict)  # The values that were NumPy floats under 64 bits.
    tree: dict[str, Any] = field(default_factory=dict)  # For each root, how its leaves nest.

    def __contains__(self, name: str) -> bool:
        return name in self.tensors or name in self.values or name in self.objects

    def fresh_name(self, name: str) -> str:
        """Return a name that no leaf has yet. In ``{"a.b": x, "a": {"b": y}}`` the second leaf becomes ``a.b~2``."""
        name = name.encode(errors="backslashreplace").decode()
        candidate, count = name, 1
        while candidate in self or candidate == "__metadata__":  # That one is safetensors' own.
            count += 1
            candidate = f"{name}~{count}"
        return candidate


def flatten(roots: Mapping[str, Any]) -> Leaves:
    """Return the leaves of some named values, and a tree that records how they were nested."""
    leaves = Leaves()
    for name, value in roots.items():
        leaves.tree[name] = _add(leaves, name, value, 0)
    return leaves


def _add(leaves: Leaves, name: str, value: Any, depth: int) -> Any:
    """Add a value's leaves, and return its node in the tree.

    A leaf's node is its name. A container's is ``{"tuple" or "list": nodes}``, or ``{"dict": nodes, "keys":
    keys}``.
    """
    if depth > MAX_DEPTH:
        raise NumdiffError(
            f"{name.partition('.')[0]!r} is nested more than {MAX_DEPTH} deep, or holds itself"
        )
    if isinstance(value, tuple | list):
        nodes = [_add(leaves, f"{name}.{index}", item, depth + 1) for index, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": nodes, **_special(value)}
    items = _items(value)
    if items is not None:
        nodes = [_add(leaves, f"{name}.{key}", item, depth + 1) for key, item in items.items()]
        return {"dict": nodes, "keys": [_key(key) for key in items], **_special(value)}
    if len(leaves.tensors) + len(leaves.values) + len(leaves.objects) >= MAX_LEAVES:
        raise NumdiffError(f"{name.partition('.')[0]!r} has more than {MAX_LEAVES:,} leaves: use a tensor")
    name = leaves.fresh_name(name)
    if is_tensor(value):
        leaves.tensors[name] = value
    elif (encoded := encode_value(value)) is not NotImplemented:
        leaves.values[name] = encoded
        if _is_narrow(value):
            leaves.narrow[name] = value
    else:
        leaves.objects[name] = value
    return name


def _is_narrow(value: Any) -> bool:
    dtype = DTYPES.get(value.dtype.name) if isinstance(value, np.generic) else None
    return dtype is not None and dtype.inexact and dtype.part.bits < 64


def _special(container: Any) -> dict[str, str]:
    return {} if type(container) in (tuple, list, dict) else {"type": type_name(container)}


def has_special_types(node: Any) -> bool:
    """Return whether a tree holds a container whose type can only be rebuilt from an example."""
    if isinstance(node, str):
        return False
    return "type" in node or any(map(has_special_types, node[_kind(node)]))


def _kind(node: Mapping[str, Any]) -> str:
    return next(kind for kind in ("dict", "list", "tuple") if kind in node)


def _items(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and not callable(value):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return None


def _key(key: Any) -> Any:
    encoded = encode_value(key)
    return str(key) if encoded is NotImplemented else encoded


def is_tensor(value: Any) -> bool:
    """Return whether a value is a torch tensor, or a NumPy array of a dtype that can be stored."""
    if isinstance(value, np.ndarray):
        return value.dtype.name in DTYPES
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def type_name(value: Any) -> str:
    """Return the qualified name of a value's type."""
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


def encode_value(value: Any) -> Any:
    """Return a plain value as strict JSON, or ``NotImplemented`` if it is not plain."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is int and abs(value) >= _TOO_MANY_DIGITS:
        return {"int": hex(value)}
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if type(value) is complex:
        return {"complex": repr(value)}
    if type(value) is bytes:
        return {"bytes": value.hex()}
    if type_name(value) == "torch.dtype":
        return {"dtype": str(value).removeprefix("torch.")}
    if type_name(value) == "torch.device":  # Which one is no part of a case.
        return {"device": None}
    return NotImplemented


def encode_constant(value: Any) -> dict[str, str] | None:
    """Return a layout or a memory format as JSON, for a program's call, which has no ``inputs`` to make it anew.

    Everywhere else they stay objects, as they are in the snapshots that users already have.
    """
    is_constant = type_name(value) in ("torch.memory_format", "torch.layout")
    return {"constant": str(value).removeprefix("torch.")} if is_constant else None


def decode_value(encoded: Any, device: str) -> Any:
    """Undo ``encode_value`` or ``encode_constant``. A stored device becomes ``device``."""
    if not isinstance(encoded, dict):
        return encoded
    import torch

    decoders: dict[str, Callable[[Any], Any]] = {
        "int": lambda digits: int(digits, 16),
        "float": float,
        "complex": complex,
        "bytes": bytes.fromhex,
        "dtype": lambda name: getattr(torch, DTYPES[name].name),
        "constant": lambda name: _constants(torch)[name],
        "device": lambda _: torch.device(device),
    }
    ((kind, text),) = encoded.items()
    return decoders[kind](text)


def _constants(torch: Any) -> dict[str, Any]:
    return {
        name: each for name, each in vars(torch).items() if type(each) in (torch.memory_format, torch.layout)
    }


def rebuild(node: Any, leaf: Callable[[str], Any], like: Any = None) -> Any:
    """Return the value that ``node`` describes. Named tuples, dataclasses and dict types are taken from ``like``."""
    if isinstance(node, str):
        return leaf(node)
    if "dict" in node:
        models = _items(like) or {}
        keys = [decode_value(key, "cpu") for key in node["keys"]]
        if [_key(key) for key in models] != node["keys"]:
            like, models = None, dict.fromkeys(keys)
        children = zip(models.items(), node["dict"], strict=True)
        return _mapping_like(like, {key: rebuild(child, leaf, model) for (key, model), child in children})
    kind = _kind(node)
    nodes = node[kind]
    if not isinstance(like, tuple | list) or len(like) != len(nodes):
        like = [None] * len(nodes) if kind == "list" else (None,) * len(nodes)
    return _sequence_like(
        like, [rebuild(child, leaf, model) for child, model in zip(nodes, like, strict=True)]
    )


def _sequence_like(like: Any, items: Iterable[Any]) -> Any:
    return like._make(items) if hasattr(like, "_make") else type(like)(items)


def _mapping_like(like: Any, items: dict[Any, Any]) -> Any:
    if like is None or (isinstance(like, Mapping) and not isinstance(like, dict)):
        return items
    result = copy.copy(like)
    for key, item in items.items():
        if isinstance(like, dict):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


def walk(
    root: str, whole: Any, *, callables: bool, apart: Collection[int] = ()
) -> Iterator[tuple[str, Any, bool]]:
    """Yield a value and all that it holds, each with its name and whether its members follow.

    Objects whose ids are in ``apart`` are left out. Without ``callables``, a module or any other callable counts as
    code, and is not opened.
    """
    visits: Counter[int] = Counter()
    kept = []  # An id could be used again once its object is gone.

    def visit(name: str, value: Any, above: tuple[int, ...]) -> Iterator[tuple[str, Any, bool]]:
        if id(value) in apart or id(value) in above:
            return
        inside = _inside(value, callables=callables)
        visits[id(value)] += 1
        kept.append(value)
        if inside and (len(above) >= _OBJECT_DEPTH or visits[id(value)] > _MOST_VISITS):
            inside = None
        yield name, value, inside is not None
        for key, item in (inside or {}).items():
            yield from visit(f"{name}.{key}", item, (*above, id(value)))

    return visit(root, whole, ())


def _inside(value: Any, *, callables: bool) -> Mapping[Any, Any] | None:
    if is_tensor(value) and isinstance(value, np.ma.MaskedArray):
        return {"mask": np.ma.getmaskarray(value)}
    if is_tensor(value) and not isinstance(value, np.ndarray):
        from numdiff.capture.tensors import tensor_members

        return tensor_members(value)
    return {} if holds_no_numbers(value) or (callable(value) and not callables) else members(value)


def open_objects(leaves: Leaves, *, callables: bool = True, apart: Collection[int] = ()) -> Leaves:
    """Return the leaves with the tensors and numbers inside their objects added, and an ``Unread`` for each object.

    A tensor subclass that wraps other tensors counts as an object. Objects whose ids are in ``apart`` are left out.
    """
    found = Leaves(dict(leaves.tensors), dict(leaves.values), {}, dict(leaves.narrow), leaves.tree)
    found.objects = dict.fromkeys(leaves.objects)  # Their names are taken.
    for root, whole in (leaves.tensors | leaves.objects).items():
        for name, value, is_read in walk(root, whole, callables=callables, apart=apart):
            _add_member(found, name if name == root else found.fresh_name(name), value, is_read, name == root)
    found.objects = {name: each for name, each in found.objects.items() if each is not None}
    return found


def _add_member(leaves: Leaves, name: str, value: Any, is_read: bool, is_root: bool) -> None:
    if is_tensor(value) and not _has_only_members(value):
        leaves.tensors[name] = value
    elif not is_read and (encoded := encode_value(value)) is not NotImplemented:
        leaves.values[name] = encoded
        if _is_narrow(value):
            leaves.narrow[name] = value
    elif is_root or not is_read:
        leaves.tensors.pop(name, None)
        digest = NO_NUMBERS if is_read else content_digest(value)
        leaves.objects[name] = Unread(f"a {type_name(value)} cannot be stored", digest)


def _has_only_members(tensor: Any) -> bool:
    if isinstance(tensor, np.ndarray):
        return False
    from numdiff.capture.tensors import is_wrapper

    return is_wrapper(tensor)


def leaves_to_run(leaves: Leaves, store: MemoryStore, file_of: Callable[[str], str], *, copy: bool) -> Run:
    """Put the tensors into ``store``, and return them as a run. With ``copy``, later changes to them are not seen."""
    return opened_to_run(open_objects(leaves), store, file_of, copy=copy)


def opened_to_run(leaves: Leaves, store: MemoryStore, file_of: Callable[[str], str], *, copy: bool) -> Run:
    """Do what ``leaves_to_run`` does, for leaves that ``open_objects`` returned."""
    tensors, unread = {}, dict(leaves.objects)
    scalars = {name: np.asarray(value) for name, value in leaves.narrow.items()}  # So they keep their dtype.
    for name, tensor in (leaves.tensors | scalars).items():
        file = file_of(name)
        if isinstance(tensor, np.ndarray):
            array = from_numpy(tensor.copy() if copy else tensor)
            tensors[name], arrays = Entry(file, name, array.dtype.name, list(array.shape)), {name: array}
        else:
            from numdiff.capture.tensors import UnstorableError, describe_tensor

            try:
                tensors[name], arrays = describe_tensor(tensor, file, name, copy=copy)
            except UnstorableError as error:
                unread[name] = Unread(str(error), NO_NUMBERS if tensor.is_meta else None)
                continue
        store.add(file, arrays)
    return Run(
        tensors=tensors,
        values={name: value for name, value in leaves.values.items() if name not in scalars},
        unread={name: each.reason for name, each in unread.items()},
        unread_digests={name: each.digest for name, each in unread.items() if each.digest},
        tree=leaves.tree,
    )
