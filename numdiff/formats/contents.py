"""What a reader finds in one file, and the store that turns it into a snapshot's runs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from numdiff.arrays import Array
from numdiff.errors import DamagedError, NumdiffError
from numdiff.snapshot.manifest import Entry, Run, Unread
from numdiff.snapshot.storage.folder import Folder

MAX_LEAVES = 1_000_000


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
    unread: dict[str, Unread] = field(default_factory=dict)
    _uses: dict[str, int] = field(default_factory=dict)

    def fresh_name(self, name: str) -> str:
        """``{"a.b": x, "a": {"b": y}}`` gives two leaves one name; the second becomes ``a.b~2``."""
        candidate = name = name.encode(errors="backslashreplace").decode()
        while candidate in self.tensors or candidate in self.values or candidate in self.unread:
            self._uses[name] = self._uses.get(name, 1) + 1
            candidate = f"{name}~{self._uses[name]}"
        return candidate

    def add(self, name: str, leaf: FileTensor | Damaged | Unread) -> None:
        """Add a leaf, under a name that no other has."""
        if isinstance(leaf, Unread):
            self.unread[self.fresh_name(name)] = leaf
        else:
            self.tensors[self.fresh_name(name)] = leaf

    def add_value(self, name: str, value: Any) -> None:
        """Add a plain value, in the form that a capture stores."""
        if type(value) is complex or (type(value) is float and not math.isfinite(value)):
            value = {type(value).__name__: repr(value)}
        self.values[self.fresh_name(name)] = value

    def include(self, name: str, inner: "Contents") -> None:
        """Add the leaves of a file that is stored inside this one."""
        for leaves in (inner.tensors, inner.unread):
            for leaf, found in leaves.items():
                self.add(dotted(name, leaf), found)
        for leaf, value in inner.values.items():
            self.add_value(dotted(name, leaf), value)

    def check_size(self, where: str) -> None:
        """Raise ``DamagedError`` if there are more than ``MAX_LEAVES`` leaves."""
        if len(self.tensors) + len(self.values) + len(self.unread) > MAX_LEAVES:
            raise DamagedError(f"{where} is past the limit of {MAX_LEAVES:,} values and tensors")


def dotted(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent and child else parent or child


def damaged_file(message: str) -> Contents:
    return Contents({"": Damaged(message)})


def put_unread(run: Run, name: str, leaf: Unread) -> None:
    """List a leaf in a run as unread."""
    run.unread[name] = leaf.reason
    run.unread_digests.pop(name, None)
    if leaf.digest is not None:
        run.unread_digests[name] = leaf.digest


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
        """Put the leaves of the file ``path`` into ``run``. None replaces a leaf that an earlier file gave."""

        def free(name: str) -> str:
            numbered = (f"{name}~{number}" for number in count(2))
            return next(each for each in numbered if each not in run) if name in run else name

        for name, tensor in contents.tensors.items():
            run.tensors[free(rename(name))] = self._entry(path, name, tensor)
        for name, value in contents.values.items():
            run.values[free(rename(name))] = value
        for name, leaf in contents.unread.items():
            put_unread(run, free(rename(name)), leaf)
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
