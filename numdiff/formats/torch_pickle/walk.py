"""Flattening a pickle's nested objects into named leaves: tensors, plain values, and what was not understood."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from numdiff.arrays import Array
from numdiff.dtypes import DTYPES
from numdiff.errors import DamagedError
from numdiff.formats.contents import Contents, Damaged, FileTensor, NotUnderstoodError, dotted
from numdiff.formats.spans import Span
from numdiff.formats.torch_pickle.tensors import BYTES, RECONSTRUCT, SCALAR, STAND_INS, Rebuilder
from numdiff.formats.torch_pickle.unpickler import Call, Global, Machine, called

MAX_DEPTH = 100
MAX_LEAVES = 1_000_000
# Shared references let a small pickle stand for a vast tree, and strides of 0 let it stand for vast tensors.
FREE_STEPS = 100_000  # Beyond these, a walk may take two steps for each operation that the pickle has.
FREE_TENSOR_BYTES = 16 << 30  # Beyond these, the tensors may have MAX_EXPANSION times the file's bytes.
MAX_EXPANSION = 4096

_CHARACTERS_A_STEP = 64
_MAX_BYTES_VALUE = 1024  # Longer bytes are a uint8 tensor.
_SCALARS = (type(None), bool, int, float, str)
_MAPPINGS = {"builtins.dict", "collections.OrderedDict", "collections.defaultdict"}
# These stand for their first argument.
_WRAPPERS = {
    "torch.Size",
    "builtins.tuple",
    "builtins.list",
    *(f"torch.jit._pickle.build_{kind}list" for kind in ("int", "double", "bool", "tensor")),
    "torch.jit._pickle.restore_type_tag",
}
_Children = Iterable[tuple[Any, Any]]


def find_leaves(root: Any, machine: Machine, made: Rebuilder) -> Contents:
    """Return the leaves below a pickle's root object."""
    walk = _Walk(machine, made)
    walk.visit("", root, 0)
    return walk.contents


class _Walk:
    def __init__(self, machine: Machine, made: Rebuilder) -> None:
        self.contents = Contents()
        self._made = made
        self._steps = FREE_STEPS + 2 * (machine.operations + machine.text_bytes // _CHARACTERS_A_STEP)
        self._bytes = FREE_TENSOR_BYTES + MAX_EXPANSION * made.file.size
        self._above: set[int] = set()

    def visit(self, name: str, node: Any, depth: int) -> None:
        self._step(name, node)
        if type(node) in _SCALARS:
            self.contents.values[self._fresh(name)] = _encoded(node)
        elif id(node) in self._above:
            self.contents.unread[self._fresh(name)] = "it is a reference to an object that holds it"
        elif (children := _children(node)) is not None:
            if depth >= MAX_DEPTH:
                raise DamagedError(f"{self._made.where} is nested more than {MAX_DEPTH} deep")
            self._above.add(id(node))
            for key, child in children:
                self.visit(dotted(name, _key(key)), child, depth + 1)
            self._above.discard(id(node))
        else:
            try:
                self._leaf(name, node)
            except NotUnderstoodError as error:
                self.contents.unread[self._fresh(name)] = str(error)
                self._salvage(name, node, depth, set())

    def _leaf(self, name: str, node: Any) -> None:
        if called(node) in STAND_INS:
            self._tensor(name, node)
        elif type(node) is Span or called(node) in BYTES:
            self._raw_bytes(name, node)
        else:
            value = _plain_value(node)
            self.contents.values[self._fresh(name)] = value

    def _tensor(self, name: str, node: Call) -> None:
        try:
            tensor = self._made.tensor(node)
        except DamagedError as error:
            self.contents.tensors[self._fresh(name)] = Damaged(str(error))
            return
        if called(node) in SCALAR and not tensor.array.dtype.inexact:
            self.contents.values[self._fresh(name)] = tensor.array.values().item()
        else:
            self._keep(name, tensor)

    def _raw_bytes(self, name: str, node: Any) -> None:
        try:
            data = self._made.data(node)
        except (TypeError, ValueError):
            raise NotUnderstoodError("it is bytes in a form that numdiff does not read") from None
        if data.size <= _MAX_BYTES_VALUE:
            self.contents.values[self._fresh(name)] = {"bytes": data.head(data.size).hex()}
        else:
            self._keep(name, FileTensor(Array(DTYPES["uint8"], (data.size,), data)))

    def _keep(self, name: str, tensor: FileTensor) -> None:
        self._bytes -= tensor.array.nbytes
        if self._bytes < 0:
            raise DamagedError(
                f"{self._made.where} expands to tensors past the limit of {FREE_TENSOR_BYTES >> 30} GiB "
                f"and {MAX_EXPANSION} times its size"
            )
        self.contents.tensors[self._fresh(name)] = tensor

    def _salvage(self, name: str, node: Any, depth: int, seen: set[int]) -> None:
        """Collect the tensors inside an object that is not understood, such as a module or a named tuple."""
        seen.add(id(node))
        for key, child in _insides(node):
            self._step(name, key)
            if type(child) not in (Call, tuple, list) or id(child) in seen or id(child) in self._above:
                continue
            inner = dotted(name, _key(key))
            if called(child) in STAND_INS:
                try:  # Under each of its names, since the other side may not share it.
                    self._tensor(inner, child)
                    continue
                except NotUnderstoodError:
                    pass
            if depth < MAX_DEPTH:
                self._salvage(inner, child, depth + 1, seen)

    def _step(self, name: str, node: Any) -> None:
        self._steps -= 1 + (len(name) // 4 + (len(node) if type(node) is str else 0)) // _CHARACTERS_A_STEP
        if self._steps < 0:
            raise DamagedError(
                f"{self._made.where} repeats its own parts past the limit on shared references"
            )

    def _fresh(self, name: str) -> str:
        found = self.contents
        if len(found.tensors) + len(found.values) + len(found.unread) >= MAX_LEAVES:
            raise DamagedError(f"{self._made.where} is past the limit of {MAX_LEAVES:,} values and tensors")
        return found.fresh_name(name)


def _children(node: Any) -> _Children | None:
    """Return the children of a container that is understood."""
    if type(node) in (tuple, list):
        return enumerate(node)
    name = called(node)
    if name in _MAPPINGS and (not node.arguments or name == "collections.defaultdict"):
        return _pairs(node)
    if name in _WRAPPERS or (name and node.function.module == "torch.return_types"):
        return [("", node.arguments[0])] if node.arguments else None
    if name in RECONSTRUCT and type(node.state) is tuple and len(node.state) == 5:
        shape, items = node.state[1], node.state[4]
        if type(items) is list:  # An array of objects.
            return [("", item) for item in items] if shape == () else enumerate(items)
    if name == "torch._utils._rebuild_qtensor" and len(node.arguments) > 4:
        return _quantized(node.arguments)
    return None


def _quantized(arguments: tuple[Any, ...]) -> _Children | None:
    """Return a quantized tensor's stored integers, beside the numbers that give them their meaning."""
    if type(arguments[4]) is not tuple:
        return None
    integers = Call(Global("torch._utils", "_rebuild_tensor"), arguments[:4])
    return [("int_repr", integers), *zip(("scale", "zero_point", "axis"), arguments[4][1:4], strict=False)]


def _pairs(node: Call) -> _Children:
    return zip(node.pairs[::2], node.pairs[1::2], strict=True)


def _insides(node: Any) -> Iterator[tuple[Any, Any]]:
    if type(node) is not Call:
        return iter(enumerate(node) if type(node) in (tuple, list) else ())
    return chain(_pairs(node), [("", node.state)], enumerate(node.items), enumerate(node.arguments))


def _key(key: Any) -> str:
    if type(key) is tuple and len(key) <= 64 and all(type(part) in _SCALARS for part in key):
        return f"({', '.join(repr(part[:200] if type(part) is str else part) for part in key)})"
    if type(key) is Span and key.size <= _MAX_BYTES_VALUE:
        return repr(key.head(key.size))
    return str(key) if type(key) in (*_SCALARS, Global) else "?"


def _encoded(value: Any) -> Any:
    """Return a plain value in the form that a capture stores."""
    return {"float": repr(value)} if type(value) is float and not math.isfinite(value) else value


def _plain_value(node: Any) -> Any:
    name = called(node)
    if type(node) is Global and node.module == "torch" and node.name in DTYPES:
        return {"dtype": node.name}
    if name == "torch.device":
        return {"device": None}
    if name == "builtins.complex" and len(node.arguments) == 2 and set(map(type, node.arguments)) == {float}:
        return {"complex": repr(complex(*node.arguments))}
    raise NotUnderstoodError(f"it is {_described(node)}, which numdiff does not read")


def _described(node: Any) -> str:
    if type(node) is Global:
        return f"the class or function {node}"
    return f"an object made by {called(node)}" if called(node) else "an object of an unnamed class"
