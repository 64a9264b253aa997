"""What a reader finds in one file, and the store that turns it into a snapshot's runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from numdiff.arrays import Array
from numdiff.errors import DamagedError, NumdiffError
from numdiff.snapshot.manifest import Entry, Run
from numdiff.snapshot.storage.folder import Folder


@dataclass(frozen=True, eq=False, slots=True)
class FileTensor:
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

    tensors: dict[str, FileTensor | Damaged] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)
    _uses: dict[str, int] = field(default_factory=dict)

    def fresh_name(self, name: str) -> str:
        """``{"a.b": x, "a": {"b": y}}`` gives two leaves one name; the second becomes ``a.b~2``."""
        candidate = name = name.encode(errors="backslashreplace").decode()
        while candidate in self.tensors or candidate in self.values or candidate in self.unread:
            self._uses[name] = self._uses.get(name, 1) + 1
            candidate = f"{name}~{self._uses[name]}"
        return candidate

    def include(self, name: str, inner: "Contents") -> None:
        """Add the leaves of a file that is stored inside this one."""
        for leaf, tensor in inner.tensors.items():
            self.tensors[self.fresh_name(dotted(name, leaf))] = tensor
        for leaf, value in inner.values.items():
            self.values[self.fresh_name(dotted(name, leaf))] = value
        for leaf, reason in inner.unread.items():
            self.unread[self.fresh_name(dotted(name, leaf))] = reason


def dotted(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent and child else parent or child


def damaged_file(message: str) -> Contents:
    return Contents({"": Damaged(message)})


def claim(owners: dict[str, str], name: str, path: str, folder: Folder) -> None:
    """Note that the file ``path`` gives the id ``name``. If another did, neither can be chosen."""
    if owners.setdefault(name, path) != path:
        raise NumdiffError(
            f"{folder.describe(owners[name])} and {folder.describe(path)} both give the id {name!r}: "
            "move or rename one, or compare the files one by one"
        )


class ArrayStore:
    """The tensors of the files that were read. It holds where their bytes are, not the bytes."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[str, str], Array | Damaged] = {}
        self.withheld: dict[str, Entry] = {}  # By case: a tensor that may be uninitialised memory.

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

    def _entry(self, path: str, key: str, tensor: FileTensor | Damaged) -> Entry:
        while (path, key) in self._arrays:  # A tensor may be named like another's part.
            key += "~"
        if isinstance(tensor, Damaged):
            self._arrays[path, key] = tensor
            return Entry(path, key, "uint8", [])
        array = self._arrays[path, key] = tensor.array
        if not tensor.parts and not tensor.details:
            return Entry(path, key, array.dtype.name, list(array.shape))
        parts = {
            part: self._entry(path, f"{key}:{part}", FileTensor(each)) for part, each in tensor.parts.items()
        }
        return Entry(path, key, array.dtype.name, list(array.shape), parts=parts, **tensor.details)


class NotUnderstoodError(Exception):
    """An object is sound, but of a kind that has no reader. The message is the reason that a report gives."""
