"""What a reader finds in one file, and the store that turns it into a snapshot's runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from numdiff.arrays import Array
from numdiff.errors import DamagedError
from numdiff.snapshot.manifest import Entry, Run


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    array: Array
    details: Mapping[str, Any] = field(default_factory=dict)  # Fields of its ``Entry``.
    parts: Mapping[str, Array] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Damaged:
    """In the place of a tensor whose bytes cannot be had."""

    message: str


@dataclass(frozen=True, slots=True)
class Contents:
    """A file's leaves by name. A file that is one bare tensor names it ``""``."""

    tensors: dict[str, Tensor | Damaged] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors or name in self.values or name in self.unread


def damaged_file(message: str) -> Contents:
    return Contents({"": Damaged(message)})


class ArrayStore:
    """The tensors of the files that were read. It holds where their bytes are, not the bytes."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[str, str], Array | Damaged] = {}

    def array(self, entry: Entry) -> Array:
        found = self._arrays[entry.file, entry.key]
        if isinstance(found, Damaged):
            raise DamagedError(found.message)
        return found

    def add(self, run: Run, path: str, contents: Contents, rename: Callable[[str], str] = str) -> Run:
        """Put the leaves of the file ``path`` into ``run``."""
        for name, tensor in contents.tensors.items():
            run.tensors[rename(name)] = self._entry(path, name, tensor)
        run.values.update({rename(name): value for name, value in contents.values.items()})
        run.unread.update({rename(name): reason for name, reason in contents.unread.items()})
        return run

    def _entry(self, path: str, key: str, tensor: Tensor | Damaged) -> Entry:
        while (path, key) in self._arrays:  # A tensor may be named like another's part.
            key += "~"
        if isinstance(tensor, Damaged):
            self._arrays[path, key] = tensor
            return Entry(path, key, "uint8", [])
        array = self._arrays[path, key] = tensor.array
        parts = {
            part: self._entry(path, f"{key}:{part}", Tensor(each)) for part, each in tensor.parts.items()
        }
        return Entry(path, key, array.dtype.name, list(array.shape), parts=parts, **tensor.details)
