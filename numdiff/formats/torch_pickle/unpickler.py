"""Reading a pickle as inert data. Nothing is imported, called or hashed, and a call is only written down.

The standard unpickler is not used even with its names replaced, since it copies every tensor's bytes into memory
and allocates whatever a length or a memo index asks for.
"""

import codecs
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from numdiff.errors import DamagedError
from numdiff.formats.containers.spans import Cursor, memory_span

MAX_OPERATIONS = 10_000_000  # A state dict takes about 30 for each tensor.
MAX_TEXT_BYTES = 1 << 30  # Protocol 2 stores NumPy arrays as text.
MAX_INTEGER_BYTES = 1024
MAX_LINE_BYTES = 256 << 20  # Protocol 0 stores all bytes as lines.

_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


@dataclass(frozen=True, slots=True)
class Global:
    """A name that the pickle would import."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module[:100]}.{self.name[:100]}"


@dataclass(eq=False, slots=True)
class Call:
    """``function(*arguments)``, and what the pickle then did to the result. A dict is a call of ``DICT``."""

    function: Any
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)  # Appended.
    pairs: list[Any] = field(default_factory=list)  # Assigned: key, value, key, value, ...


DICT = Global("builtins", "dict")
SET = Global("builtins", "set")
PERSISTENT = Global("pickle", "persistent_load")


class Machine:
    """Reads the pickles at a cursor. Bytes become a ``Span`` of the file, and are not read."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.operations = 0
        self.text_bytes = 0
        self.persistent: list[Call] = []
        self.stack: list[Any] = []
        self.marks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def load(self) -> Any:
        self.stack, self.marks, self.memo = [], [], {}
        take, where = self.cursor.take, self.cursor.span.where
        try:
            for count in range(self.operations, MAX_OPERATIONS):
                code = take(1)
                if code == b".":
                    self.operations = count
                    return self.stack.pop()
                _OPERATIONS[code](self)
        except (LookupError, ValueError, TypeError, AttributeError):
            raise DamagedError(f"{where} is damaged: it is not a valid pickle") from None
        raise DamagedError(f"{where} is past the limit of {MAX_OPERATIONS:,} pickle operations")

    def number(self, size: int, signed: bool = False) -> int:
        return int.from_bytes(self.cursor.take(size), "little", signed=signed)

    def integer(self, size: int) -> int:
        if size > MAX_INTEGER_BYTES:
            raise DamagedError(f"{self.cursor.span.where} has an integer of over {MAX_INTEGER_BYTES} bytes")
        return self.number(size, True)

    def text(self, size: int, encoding: str = "utf-8") -> str:
        self.text_bytes += size
        if self.text_bytes > MAX_TEXT_BYTES:
            raise DamagedError(
                f"{self.cursor.span.where} is past the limit of {MAX_TEXT_BYTES:,} bytes of text"
            )
        return self.cursor.take(size).decode(encoding, "surrogatepass")

    def line(self, encoding: str = "utf-8") -> str:
        line = self.cursor.line(MAX_LINE_BYTES)
        self.text_bytes += len(line)
        return line.decode(encoding)

    def mark(self) -> None:
        self.marks.append(self.stack)
        self.stack = []

    def marked(self) -> list[Any]:
        items, self.stack = self.stack, self.marks.pop()
        return items

    def last(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def append(self, items: list[Any]) -> None:
        target = self.stack[-1]
        (target if type(target) is list else target.items).extend(items)

    def assign(self, pairs: list[Any]) -> None:
        self.stack[-1].pairs.extend(_even(pairs))

    def build(self) -> None:
        state = self.stack.pop()
        target = self.stack[-1]  # It may have keyword arguments already, or an earlier state.
        target.state = state if target.state is None else (target.state, state)

    def put(self, index: int) -> None:
        self.memo[index] = self.stack[-1]

    def reference(self, identity: Any) -> Call | Global:
        if type(identity) is tuple and identity[:1] == ("module",):  # A legacy file keeps a class's source.
            return identity[1]
        self.persistent.append(Call(PERSISTENT, (identity,)))
        return self.persistent[-1]


def _even(pairs: list[Any]) -> list[Any]:
    if len(pairs) % 2:
        raise ValueError
    return pairs


def _global(module: Any, name: Any) -> Global:
    if type(module) is not str or type(name) is not str:
        raise TypeError
    return Global(_OLD_MODULES.get(module, module), name)


def _call(function: Any, arguments: Any, keywords: Any = None) -> Call:
    if type(arguments) is not tuple:
        raise TypeError
    return Call(function, arguments, keywords)


def _instance(function: Any, *arguments: Any) -> Call:
    return Call(function, arguments)


def _decimal(text: str) -> int | bool:
    if len(text) > 2 * MAX_INTEGER_BYTES:
        raise ValueError
    return text == "01" if text in ("00", "01") else int(text.removesuffix("L"))


def _quoted(machine: Machine) -> str:
    return codecs.decode(machine.line("latin-1")[1:-1], "unicode-escape")


def _pushing(make: Callable[[Machine], Any]) -> Callable[[Machine], None]:
    def operation(machine: Machine) -> None:
        value = make(machine)  # It may change which list is the stack.
        machine.stack.append(value)

    return operation


_VALUES: dict[bytes, Callable[[Machine], Any]] = {
    b"N": lambda m: None,
    b"\x88": lambda m: True,
    b"\x89": lambda m: False,
    b"K": lambda m: m.cursor.take(1)[0],
    b"M": lambda m: m.number(2),
    b"J": lambda m: m.number(4, True),
    b"\x8a": lambda m: m.integer(m.number(1)),
    b"\x8b": lambda m: m.integer(m.number(4)),
    b"I": lambda m: _decimal(m.line()),
    b"L": lambda m: _decimal(m.line()),
    b"G": lambda m: struct.unpack(">d", m.cursor.take(8))[0],
    b"F": lambda m: float(m.line()),
    b"\x8c": lambda m: m.text(m.number(1)),
    b"X": lambda m: m.text(m.number(4)),
    b"\x8d": lambda m: m.text(m.number(8)),
    b"U": lambda m: m.text(m.number(1), "latin-1"),
    b"T": lambda m: m.text(m.number(4), "latin-1"),
    b"V": lambda m: m.line("raw-unicode-escape"),
    b"S": _quoted,
    b"C": lambda m: memory_span(m.cursor.take(m.number(1)), m.cursor.span.where),
    b"B": lambda m: m.cursor.skip(m.number(4)),
    b"\x8e": lambda m: m.cursor.skip(m.number(8)),
    b"\x96": lambda m: m.cursor.skip(m.number(8)),
    b")": lambda m: (),
    b"\x85": lambda m: (m.stack.pop(),),
    b"\x86": lambda m: tuple(m.last(2)),
    b"\x87": lambda m: tuple(m.last(3)),
    b"t": lambda m: tuple(m.marked()),
    b"]": lambda m: [],
    b"l": Machine.marked,
    b"}": lambda m: Call(DICT),
    b"d": lambda m: Call(DICT, pairs=_even(m.marked())),
    b"\x8f": lambda m: Call(SET),
    b"\x91": lambda m: Call(SET, items=m.marked()),
    b"c": lambda m: _global(m.line(), m.line()),
    b"\x93": lambda m: _global(*m.last(2)),
    b"R": lambda m: _call(*m.last(2)),
    b"\x81": lambda m: _call(*m.last(2)),
    b"\x92": lambda m: _call(*m.last(3)),
    b"i": lambda m: _instance(_global(m.line(), m.line()), *m.marked()),
    b"o": lambda m: _instance(*m.marked()),
    b"Q": lambda m: m.reference(m.stack.pop()),
    b"P": lambda m: m.reference(m.line()),
    b"h": lambda m: m.memo[m.cursor.take(1)[0]],
    b"j": lambda m: m.memo[m.number(4)],
    b"g": lambda m: m.memo[_decimal(m.line()) % 2**32],
    b"2": lambda m: m.stack[-1],
}
_OPERATIONS: dict[bytes, Callable[[Machine], Any]] = {
    **{code: _pushing(make) for code, make in _VALUES.items()},
    b"\x80": lambda m: m.cursor.take(1),  # The protocol.
    b"\x95": lambda m: m.cursor.take(8),  # A frame's length.
    b"(": Machine.mark,
    b"0": lambda m: m.stack.pop() if m.stack else m.marked(),
    b"1": Machine.marked,
    b"a": lambda m: m.append(m.last(1)),
    b"e": lambda m: m.append(m.marked()),
    b"\x90": lambda m: m.append(m.marked()),
    b"s": lambda m: m.assign(m.last(2)),
    b"u": lambda m: m.assign(m.marked()),
    b"b": Machine.build,
    b"q": lambda m: m.put(m.cursor.take(1)[0]),
    b"r": lambda m: m.put(m.number(4)),
    b"p": lambda m: m.put(_decimal(m.line()) % 2**32),
    b"\x94": lambda m: m.put(len(m.memo)),
}


def called(node: Any) -> str:
    """Return the name of the function that a node calls, such as ``torch.Size``, or ``""`` if it is no call."""
    return str(node.function) if type(node) is Call and type(node.function) is Global else ""


def fields(node: Any) -> dict[str, Any]:
    """Return the items of a small dict that have text keys."""
    pairs = node.pairs[:64] if type(node) is Call else []
    return {key: value for key, value in zip(pairs[::2], pairs[1::2], strict=True) if type(key) is str}
