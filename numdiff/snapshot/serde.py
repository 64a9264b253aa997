"""Converting dataclasses to and from JSON values, and checking those values against the annotations."""

import json
import types
import typing
from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from typing import Any, Literal, TypeVar

T = TypeVar("T")
_Reader = Callable[[Any], Any]

MAX_NESTING = 200  # Of JSON containers in a free-form value; captured values use two for each level.

_NAMES = {str: "text", int: "an integer", bool: "true or false", float: "a number"}
_readers: dict[Any, _Reader] = {}


class RecordError(ValueError):
    """A JSON value has the wrong type. ``path`` lists the keys that lead to it."""

    def __init__(self, wanted: str, found: Any = MISSING) -> None:
        shown = type(found).__name__ if isinstance(found, list | dict) else repr(found)[:60]
        super().__init__(wanted if found is MISSING else f"should be {wanted}, not {shown}")
        self.path: list[str] = []

    def __str__(self) -> str:
        return f"{'.'.join(self.path) or 'the top level'} {super().__str__()}"


def from_json(kind: type[T], value: Any) -> T:
    """Build a dataclass from a JSON value. Unknown fields are ignored, so a later release can add fields to a
    format.
    """
    return typing.cast(T, _reader(kind)(value))


def to_json(record: Any) -> Any:
    """Return a record as a JSON value, without the fields that have their defaults."""
    if isinstance(record, dict):
        return {key: to_json(value) for key, value in record.items()}
    if isinstance(record, list | tuple):
        return [to_json(value) for value in record]
    if not is_dataclass(record):
        return record
    kind: Any = type(record)
    values = ((name, getattr(record, name), default) for name, default in _defaults(kind))
    return {name: to_json(value) for name, value, default in values if value != default}


def dumps(record: Any) -> str:
    """Return a record as one line of strict JSON."""
    return json.dumps(to_json(record), allow_nan=False, separators=(",", ":"))


@cache
def _defaults(kind: Any) -> list[tuple[str, Any]]:
    return [
        (f.name, f.default if f.default_factory is MISSING else f.default_factory()) for f in fields(kind)
    ]


def _reader(kind: Any) -> _Reader:
    if kind not in _readers:
        _readers[kind] = lambda value: _readers[kind](value)  # For a record that holds its own kind.
        _readers[kind] = _build(kind)
    return _readers[kind]


def _build(kind: Any) -> _Reader:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return _shallow
    if origin is Literal:
        return lambda value: value if value in arguments else _refuse(" or ".join(arguments), value)
    if origin in (types.UnionType, typing.Union):
        inner = _reader(arguments[0])
        return lambda value: None if value is None else inner(value)
    if origin is list:
        return _list_reader(arguments[0])
    if origin is dict:
        return _dict_reader(_reader(arguments[1]))
    if is_dataclass(kind):
        return _record_reader(kind)
    allowed = (int, float) if kind is float else (kind,)
    return lambda value: value if type(value) in allowed else _refuse(_NAMES[kind], value)


def _refuse(wanted: str, value: Any) -> Any:
    raise RecordError(wanted, value)


def _shallow(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_NESTING):
        nested = [
            item.values() if type(item) is dict else item for item in level if type(item) in (list, dict)
        ]
        level = [child for children in nested for child in children]
        if not level:
            return value
    raise RecordError(f"is nested more than {MAX_NESTING} deep")


def _at(key: object, read: _Reader, value: Any) -> Any:
    try:
        return read(value)
    except RecordError as error:
        error.path.insert(0, str(key))
        raise


def _list_reader(item_kind: Any) -> _Reader:
    item = _reader(item_kind)

    def read(value: Any) -> Any:
        if type(value) is not list:
            raise RecordError("a list", value)
        if set(map(type, value)) == {item_kind}:
            return value
        return [_at(index, item, child) for index, child in enumerate(value)]

    return read


def _dict_reader(item: _Reader) -> _Reader:
    def read(value: Any) -> Any:
        if type(value) is not dict:
            raise RecordError("an object", value)
        return {key: _at(key, item, child) for key, child in value.items()}

    return read


def _record_reader(kind: Any) -> _Reader:
    hints = {name: _resolved(hint, kind) for name, hint in kind.__annotations__.items()}
    readers = {name: _reader(hint) for name, hint in hints.items()}
    # Most fields are scalars, and a manifest may hold a million: those skip the call.
    scalars = {name: _scalar(hint) for name, hint in hints.items()}
    required = {name for name, default in _defaults(kind) if default is MISSING}

    def read(value: Any) -> Any:
        if type(value) is not dict:
            raise RecordError("an object", value)
        if not required <= value.keys():
            raise RecordError(f"lacks {min(required - value.keys())!r}")
        return kind(
            **{
                name: child if type(child) is scalars[name] else _at(name, readers[name], child)
                for name, child in value.items()
                if name in readers
            }
        )

    return read


def _scalar(hint: Any) -> Any:
    first = typing.get_args(hint)[0] if isinstance(hint, types.UnionType) else hint
    return first if first in _NAMES else None


def _resolved(hint: Any, owner: type) -> Any:
    """Replace the name in an annotation such as ``list["Entry"]`` by the class, where a record holds its own kind."""
    arguments = typing.get_args(hint)
    if owner.__name__ not in arguments:
        return hint
    return typing.get_origin(hint)[tuple(owner if each == owner.__name__ else each for each in arguments)]
