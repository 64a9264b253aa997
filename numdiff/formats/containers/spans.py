"""A run of bytes inside a file, and reading it from front to back."""

from dataclasses import dataclass

import numpy as np

from numdiff.arrays import Bytes, MemorySource, Source
from numdiff.errors import DamagedError
from numdiff.snapshot.storage.folder import Folder

_BUFFER = 1 << 16


@dataclass(frozen=True, eq=False, slots=True)
class Span:
    """A ``Source`` that knows its size, and refuses to read past it."""

    source: Source
    start: int
    size: int
    where: str  # The file, as a message should give it.

    def read(self, start: int, stop: int) -> Bytes:
        self._check(start, stop)
        return self.source.read(self.start + start, self.start + stop)

    def part(self, start: int, size: int) -> "Span":
        self._check(start, start + size)
        return Span(self.source, self.start + start, size, self.where)

    def head(self, size: int) -> bytes:
        return self.read(0, min(size, self.size)).tobytes()

    def _check(self, start: int, stop: int) -> None:
        if not 0 <= start <= stop <= self.size:
            raise DamagedError(f"{self.where} is truncated, or gives a false size")


def file_span(folder: Folder, path: str) -> Span:
    return Span(folder.source(path), 0, folder.size(path), folder.describe(path))


def memory_span(data: bytes, where: str) -> Span:
    return Span(MemorySource(np.frombuffer(data, np.uint8)), 0, len(data), where)


class Cursor:
    """A buffered, read-only file over a span."""

    def __init__(self, span: Span, buffer: int = _BUFFER) -> None:
        self.span = span
        self.position = 0
        self._step = buffer
        self._buffer = b""
        self._base = 0

    def take(self, count: int) -> bytes:
        """Exactly ``count`` bytes."""
        start = self.position - self._base
        if start < 0 or not start <= start + count <= len(self._buffer):
            stop = min(self.position + self._step, self.span.size) if count >= 0 else -1
            self._buffer = self.span.read(self.position, max(stop, self.position + count)).tobytes()
            self._base, start = self.position, 0
        self.position += count
        return self._buffer[start : start + count]

    def skip(self, count: int) -> Span:
        """The next ``count`` bytes, unread."""
        part = self.span.part(self.position, count)
        self.position += count
        return part

    def line(self, limit: int) -> bytes:
        line = bytearray()
        while len(line) <= limit:
            size = max(1, min(64 + len(line), _BUFFER, self.span.size - self.position))
            piece, newline, rest = self.take(size).partition(b"\n")
            line += piece
            if newline:
                self.position -= len(rest)
                return bytes(line)
        raise DamagedError(f"{self.span.where} has a line past the limit of {limit:,} bytes")

    # What zipfile and the decompressors ask of a file.

    def read(self, count: int = -1) -> bytes:
        left = max(self.span.size - self.position, 0)
        return self.take(left if count < 0 else min(count, left)) if left else b""

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self.position, self.span.size)[whence]
        if position < 0:
            raise OSError("a position before the start of the file")
        self.position = position
        return position

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.position
