"""Reading the files under one root, whole or a range at a time, and writing a file atomically."""

import mmap
import os
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar

import numpy as np

from numdiff.arrays import BLOCK_BYTES, Bytes, Source
from numdiff.errors import DamagedError

T = TypeVar("T")
R = TypeVar("R")


MAP_FROM = 256 << 10  # Below this, copying is quicker than mapping.
# Where the page cache has such pages, a mapping that holds them whole takes one fault each.
_HUGE_PAGE = 2 << 20
_joined = lru_cache(maxsize=256)(os.path.join)  # Asked again for each of a file's tensors.
_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class Folder(Protocol):
    """The files under one root, on a disk or behind a URL.

    Paths are relative and use ``/``. A file that cannot be read raises ``DamagedError``, which names it.
    """

    def describe(self, path: str) -> str:
        """Return the path as a message should give it."""

    def exists(self, path: str) -> bool: ...

    def size(self, path: str) -> int: ...

    def source(self, path: str, offset: int = 0) -> Source:
        """Return the file's bytes from ``offset`` on."""

    def files(self) -> Iterator[str]:
        """Yield every file below the root, in sorted order."""


def system_path(path: str) -> str:
    """Return a path as this process must spell it. One that the locale cannot encode is UTF-8 on disk."""
    if path.isascii():
        return path
    try:
        os.fsencode(path)
    except UnicodeEncodeError:
        return os.fsdecode(path.encode(errors="surrogateescape"))
    return path


def _listed_name(name: str) -> str:
    """Undo ``system_path`` for a name that the file system's encoding could not decode."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="surrogateescape")


def read_file(folder: Folder, path: str, *, limit: int) -> bytes:
    """Return a whole file. Raises ``DamagedError`` if it has more than ``limit`` bytes."""
    size = folder.size(path)
    if size > limit:
        raise DamagedError(f"{folder.describe(path)} has {size:,} bytes, past the limit of {limit:,}")
    return folder.source(path).read(0, size).tobytes()


@dataclass(frozen=True, slots=True)
class FileSource:
    """The bytes of a local file. Each range is mapped on its own, so its pages go with it and no file stays open."""

    path: str
    offset: int

    def read(self, start: int, stop: int) -> Bytes:
        try:
            descriptor = os.open(system_path(self.path), _READ_ONLY)
            try:
                data = _read(descriptor, self.offset + start, stop - start)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise DamagedError(f"cannot read {self.path}: {error.strerror}") from None
        if data.size != stop - start:
            raise DamagedError(f"{self.path} is truncated")
        return data


def _read(descriptor: int, position: int, count: int) -> Bytes:
    if count < MAP_FROM or position + count > (size := os.fstat(descriptor).st_size):
        os.lseek(descriptor, position, os.SEEK_SET)
        return np.frombuffer(os.read(descriptor, min(count, MAP_FROM)), np.uint8)
    page = _HUGE_PAGE if count >= 2 * _HUGE_PAGE else mmap.ALLOCATIONGRANULARITY
    start, stop = position // page * page, min(-(-(position + count) // page) * page, size)
    mapped = mmap.mmap(descriptor, stop - start, access=mmap.ACCESS_READ, offset=start)
    if page == _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # What must come from the disk is then read into such pages.
            mapped.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapped, np.uint8, count, position - start)


@dataclass(frozen=True)
class LocalFolder:
    """A ``Folder`` on this machine."""

    root: str

    def describe(self, path: str) -> str:
        return _joined(self.root, path)

    def exists(self, path: str) -> bool:
        return os.path.lexists(system_path(self.describe(path)))

    def size(self, path: str) -> int:
        try:
            status = os.stat(system_path(self.describe(path)))
        except (OSError, ValueError) as error:
            raise DamagedError(
                f"cannot read {self.describe(path)}: {getattr(error, 'strerror', error)}"
            ) from None
        if not stat.S_ISREG(status.st_mode):
            raise DamagedError(f"{self.describe(path)} is not a regular file")
        return status.st_size

    def source(self, path: str, offset: int = 0) -> Source:
        return FileSource(self.describe(path), offset)

    def files(self) -> Iterator[str]:
        return iter(sorted(self._walk("", frozenset())))

    def _walk(self, prefix: str, above: frozenset[str]) -> Iterator[str]:
        real = os.path.realpath(system_path(self.describe(prefix)))
        if real in above:  # A link back to a folder above it.
            return
        try:
            children = list(os.scandir(real))
        except OSError as error:
            raise DamagedError(f"cannot list {self.describe(prefix)}: {error.strerror}") from None
        for child in children:
            name = _listed_name(child.name)
            if child.is_dir():
                yield from self._walk(f"{prefix}{name}/", above | {real})
            else:
                yield prefix + name


@contextmanager
def atomic_file(path: Path, temporary_name: str | None = None) -> Iterator[BinaryIO]:
    """Open a file for writing that appears at ``path`` whole, once the block ends, or not at all."""
    path = Path(system_path(str(path)))
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(temporary_name or f".tmp{uuid.uuid4().hex}")
    try:
        with open(temporary, "wb") as file:
            yield file
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def copy_files(folder: Folder, paths: Iterable[str], root: Path) -> None:
    """Copy files from any folder to under ``root``, a block at a time. Raises ``DamagedError`` and ``OSError``."""
    for path in sorted(paths):
        size, source = folder.size(path), folder.source(path)
        with atomic_file(root / path) as file:
            for start in range(0, size, BLOCK_BYTES):
                file.write(source.read(start, min(start + BLOCK_BYTES, size)).data)


def map_in_threads(work: Callable[[T], R], items: Iterable[T], *, threads: int = 16) -> list[R]:
    """Map a function that waits on a disk or a network. After an error, the items that have not begun are dropped."""
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
