"""Flattening a pickle's nested objects into named leaves: tensors, plain values, and what was not understood."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from numdiff.arrays import Array
from numdiff.dtypes import DTYPES
from numdiff.errors import DamagedError
from numdiff.formats.containers.spans import Span
from numdiff.formats.contents import Contents, Damaged, FileTensor, NotUnderstoodError, dotted
from numdiff.formats.torch_pickle.numpy_arrays import compound_array
from numdiff.formats.torch_pickle.tensors import (
    BYTES,
    RECONSTRUCT,
    SCALAR,
    STAND_INS,
    Rebuilder,
    attribute_states,
)
from numdiff.formats.torch_pickle.unpickler import Call, Global, Machine, called
from numdiff.formats.unread import blocks, digest_of, holds_number
from numdiff.snapshot.manifest import NO_NUMBERS, Unread

MAX_DEPTH = 100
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
# The attributes that torch and Transformers put on tensors and state dicts for their own use.
_BOOKKEEPING = re.compile(r"_is_(param|buffer|hf_initialized)|\w*_dynamo_\w+")
_JAGGED_PARTS = {"_values", "_offsets", "_lengths", "_ragged_idx", "_metadata_cache"}  # It has read them.
# Objects from these modules say where, when and with what a file was made.
_PROVENANCE = {"pathlib", "pathlib._local", "datetime", "uuid", "torch.torch_version"}
_UNNAMED = "?"
_Children = Iterable[tuple[Any, Any]]


@dataclass(slots=True)
class _Remainder:
    """What is left of an unknown object once its tensors and floats have become leaves."""

    prefix: int  # The length of the object's own name.
    facts: list[str] = field(default_factory=list)
    seen: set[int] = field(default_factory=set)  # The ``id`` of each object inside it.
    whole: bool = True

    def note(self, name: str, fact: object) -> None:
        self.facts.append(repr((name[self.prefix :].lstrip("."), fact)))

    def digest(self) -> str | None:
        """The facts are sorted, since the order of attributes and of a set's items means nothing."""
        return (digest_of(sorted(self.facts)) if self.facts else NO_NUMBERS) if self.whole else None


def find_leaves(root: Any, machine: Machine, made: Rebuilder) -> Contents:
    """Return the leaves below a pickle's root object."""
    walk = _Walk(machine, made)
    walk.visit("", root, 0)
    walk.contents.check_size(made.where)
    return walk.contents


class _Walk:
    def __init__(self, machine: Machine, made: Rebuilder) -> None:
        self.contents = Contents()
        self._made = made
        self._steps = FREE_STEPS + 2 * (machine.operations + machine.text_bytes // _CHARACTERS_A_STEP)
        self._bytes = FREE_TENSOR_BYTES + MAX_EXPANSION * made.file.size
        self._above: set[int] = set()
        self._digests: dict[Span, str | None] = {}

    def visit(self, name: str, node: Any, depth: int) -> None:
        self._step(name, node)
        if type(node) in _SCALARS:
            self.contents.add_value(name, node)
        elif id(node) in self._above:
            self.contents.add(name, Unread("it is a reference to an object that holds it", NO_NUMBERS))
        elif (children := _children(node)) is not None:
            self._descend(name, node, children, depth)
        else:
            try:
                self._leaf(name, node, depth)
            except NotUnderstoodError as error:
                name = self.contents.fresh_name(name)
                self.contents.unread[name] = Unread(str(error), None)  # Its leaves must not take its name.
                remainder = _Remainder(len(name))
                if type(node) is not Global:
                    self._salvage(name, node, depth, remainder)
                self.contents.unread[name] = Unread(str(error), remainder.digest())

    def _descend(self, name: str, node: Any, children: _Children, depth: int) -> None:
        if depth >= MAX_DEPTH:
            raise DamagedError(f"{self._made.where} is nested more than {MAX_DEPTH} deep")
        self._above.add(id(node))
        for key, child in children:
            self.visit(dotted(name, _key(key)), child, depth + 1)
        self._above.discard(id(node))

    def _leaf(self, name: str, node: Any, depth: int) -> None:
        if self._array(name, node, depth):
            return
        if type(node) is Span or called(node) in BYTES:
            self._raw_bytes(name, node)
        else:
            self.contents.add_value(name, _plain_value(node))

    def _array(self, name: str, node: Any, depth: int) -> bool:
        """Add a tensor or an array with all that belongs to it. Return False if the node is something else."""
        try:
            compound = compound_array(self._made, node)
            tensor = self._made.tensor(node) if compound is None and called(node) in STAND_INS else None
        except DamagedError as error:
            self.contents.add(name, Damaged(str(error)))
            return True
        if compound is not None:
            for each in compound.tensors.values():
                self._step(name, None)
                self._spend(each.array.nbytes if isinstance(each, FileTensor) else 0)
            self.contents.include(name, compound)
        elif tensor is None:
            return False
        elif called(node) in SCALAR and not tensor.array.dtype.inexact:
            self.contents.add_value(name, tensor.array.values().item())
        else:
            self._keep(name, tensor)
            read = _JAGGED_PARTS if tensor.details.get("layout") == "jagged" else set()
            attributes = chain.from_iterable(_attributes(state, read) for state in attribute_states(node))
            self._descend(name, node, attributes, depth)
        return True

    def _raw_bytes(self, name: str, node: Any) -> None:
        try:
            data = self._made.data(node)
        except (TypeError, ValueError):
            raise NotUnderstoodError("it is bytes in a form that numdiff does not read") from None
        if data.size <= _MAX_BYTES_VALUE:
            self.contents.add_value(name, {"bytes": data.head(data.size).hex()})
        else:
            self._keep(name, FileTensor(Array(DTYPES["uint8"], (data.size,), data)))

    def _keep(self, name: str, tensor: FileTensor) -> None:
        self._spend(tensor.array.nbytes)
        self.contents.add(name, tensor)

    def _spend(self, size: int) -> None:
        self._bytes -= size
        if self._bytes < 0:
            raise DamagedError(
                f"{self._made.where} expands to tensors past the limit of {FREE_TENSOR_BYTES >> 30} GiB "
                f"and {MAX_EXPANSION} times its size"
            )

    def _salvage(self, name: str, node: Any, depth: int, remainder: _Remainder) -> None:
        """Read an object that is not understood, such as a module or a named tuple.

        Its tensors and floats become leaves, so that they may differ by rounding. Nothing tells whether the rest
        is a result or a setting, so that goes into the remainder.
        """
        kind = called(node)
        if kind == "torch.device" or (
            kind and kind != "datetime.timedelta" and node.function.module in _PROVENANCE
        ):
            return
        if depth >= MAX_DEPTH:
            remainder.whole = False
            return
        if type(node) is Call and called(node) not in _MAPPINGS:
            remainder.seen.add(id(node))
            remainder.note(name, node.function.name if called(node) else None)
        self._above.add(id(node))
        for key, child in _insides(node):
            self._step(name, child)
            inner = dotted(name, _key(key))
            if type(child) is float:
                self.contents.add_value(inner, child)
                remainder.note(inner, "a float")
            elif type(child) in _SCALARS:
                # A named setting, such as the folder of a run, counts only if it has a number in it.
                is_setting = type(key) is str and key != "" and not isinstance(child, int)
                if not is_setting or (child is not None and holds_number(child)):
                    remainder.note(inner, child)
            elif type(child) is Global:
                remainder.note(inner, child.name)
            elif type(child) is Span:
                if child not in self._digests:
                    self._digests[child] = digest_of(blocks(child))
                remainder.note(inner, self._digests[child])
                remainder.whole &= self._digests[child] is not None
            elif id(child) in self._above or id(child) in remainder.seen:
                remainder.note(inner, "a reference")
            elif not self._salvage_array(inner, child, depth + 1):
                self._salvage(inner, child, depth + 1, remainder)
        self._above.discard(id(node))

    def _salvage_array(self, name: str, node: Any, depth: int) -> bool:
        """Add an array under each of its names, since the other side may not share it."""
        try:
            return self._array(name, node, depth)
        except NotUnderstoodError:
            return False

    def _step(self, name: str, node: Any) -> None:
        self._steps -= 1 + (len(name) // 4 + (len(node) if type(node) is str else 0)) // _CHARACTERS_A_STEP
        if self._steps < 0:
            raise DamagedError(
                f"{self._made.where} repeats its own parts past the limit on shared references"
            )
        self.contents.check_size(self._made.where)


def _children(node: Any) -> _Children | None:
    """Return the children of a container that is understood."""
    if type(node) in (tuple, list):
        return enumerate(node)
    name = called(node)
    if name in _MAPPINGS and (not node.arguments or name == "collections.defaultdict"):
        return chain(_pairs(node), _attributes(node.state, set()))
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


def _pairs(node: Call) -> Iterator[tuple[Any, Any]]:
    """Yield a mapping's items. A key that cannot be written as a name, such as a tensor, is an item too."""
    for key, value in zip(node.pairs[::2], node.pairs[1::2], strict=True):
        if type(key) is not str and _key(key) == _UNNAMED:
            yield f"{_UNNAMED}key", key
        yield key, value


def _attributes(state: Any, read: set[str]) -> Iterator[tuple[Any, Any]]:
    """Yield the attributes in the state of a tensor or a mapping, except those that were ``read`` already."""
    is_pair = type(state) is tuple and len(state) == 2 and called(state[1]) in _MAPPINGS  # It has slots.
    for each in state if is_pair else [state]:
        if called(each) in _MAPPINGS and not each.arguments:
            for key, value in _pairs(each):
                if type(key) is not str or not (key in read or _is_bookkeeping(key, value)):
                    yield key, value
        elif each is not None:
            yield "state", each


def _is_bookkeeping(key: str, value: Any) -> bool:
    """Return whether an attribute is a library's own. A state dict's ``_metadata`` has a table of versions a module."""
    if key != "_metadata":
        return _BOOKKEEPING.fullmatch(key[:100]) is not None
    return called(value) in _MAPPINGS and all(
        called(table) in _MAPPINGS
        and table.pairs[:1] in ([], ["version"])
        and all(type(each) in (bool, int, str) for each in table.pairs)
        for table in value.pairs[1::2]
    )


def _insides(node: Any) -> _Children:
    if type(node) is not Call:
        return enumerate(node) if type(node) in (tuple, list) else ()
    if called(node) in ("builtins.set", "builtins.frozenset"):
        listed = node.arguments[0] if len(node.arguments) == 1 else node.arguments
        items = [*node.items, *listed] if type(listed) in (tuple, list) else [listed]
        return enumerate(sorted(items, key=_key))  # The order of strings changes with each process.
    made_by = [("function", node.function)] if type(node.function) is not Global else []
    state = [("", node.state)] if node.state is not None else []
    return chain(_pairs(node), state, enumerate(node.items), enumerate(node.arguments), made_by)


def _key(key: Any) -> str:
    if type(key) is tuple and len(key) <= 64 and all(type(part) in _SCALARS for part in key):
        return f"({', '.join(repr(part[:200] if type(part) is str else part) for part in key)})"
    if type(key) is Span and key.size <= _MAX_BYTES_VALUE:
        return repr(key.head(key.size))
    return str(key) if type(key) in (*_SCALARS, Global) else _UNNAMED


def _plain_value(node: Any) -> Any:
    name = called(node)
    if type(node) is Global and node.module == "torch" and node.name in DTYPES:
        return {"dtype": node.name}
    if name == "torch.device":
        return {"device": None}
    if name == "builtins.complex" and len(node.arguments) == 2 and set(map(type, node.arguments)) == {float}:
        return complex(*node.arguments)
    raise NotUnderstoodError(f"it is {_described(node)}, which numdiff does not read")


def _described(node: Any) -> str:
    if type(node) is Global:
        return f"the class or function {node}"
    return f"an object made by {called(node)}" if called(node) else "an object of an unnamed class"
