"""The members of a zip file as spans: mapped where they lie, or inflated when they are first read."""

import struct
import threading
import weakref
import zipfile
import zlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any, Protocol

import numpy as np

from numdiff.arrays import Bytes
from numdiff.errors import DamagedError
from numdiff.formats.containers.spans import Cursor, Span, memory_span

MAX_RATIO = 1032  # Deflate can do no better.
STEP = 1 << 20

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END_RECORD = 22  # Bytes, without the comment.
_MAX_COMMENT = 1 << 16
_IN_MEMORY = 4 << 20  # A larger member is inflated into a temporary file.
_KEPT = 16  # Inflated members.
_HEAD = 1 << 12  # A read within this many bytes of the start inflates no further.
_inflating = threading.RLock()  # A compressed file may hold compressed members.


@dataclass(frozen=True)
class Archive:
    """One zip archive of a file."""

    span: Span
    members: dict[str, Span]  # By name.
    trailing: Span  # What follows its end, up to the next archive.


def archives(file: Span) -> list[Archive]:
    """Return the archives that lie one after another in a file. Only their directories are read."""
    found = []
    while file.size:  # A directory is at the end of its archive, so the last one is found first.
        found.append(_last_archive(file))
        file = file.part(0, file.size - found[-1].span.size)
    return found[::-1]


def _last_archive(archive: Span) -> Archive:
    cursor: Any = Cursor(archive)
    try:
        with zipfile.ZipFile(cursor) as directory:
            every = directory.infolist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, struct.error, OverflowError):
        raise DamagedError(f"{archive.where} is truncated or damaged: it has no zip directory") from None
    listed = [info for info in every if not info.filename.endswith("/")]
    if sum(info.compress_size for info in listed) > archive.size:
        raise DamagedError(f"{archive.where} has a false zip directory: its members are larger than the file")
    found = {info.filename: _member(archive, info) for info in listed}
    if len(found) < len(listed):
        raise DamagedError(f"{archive.where} has two members of one name")
    near = max(archive.size - _MAX_COMMENT - _END_RECORD, 0)
    record = near + archive.read(near, archive.size - _END_RECORD + 4).tobytes().rfind(b"PK\x05\x06")
    start, end = min([record, *(info.header_offset for info in every)]), record + _END_RECORD
    return Archive(archive.part(start, archive.size - start), found, archive.part(end, archive.size - end))


def _member(archive: Span, info: zipfile.ZipInfo) -> Span:
    if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise DamagedError(f"{archive.where} is encrypted, or compressed by another method than deflate")
    stored = Span(_Stored(archive, info.header_offset), 0, info.compress_size, archive.where)
    if info.compress_type == zipfile.ZIP_STORED:
        return stored
    if info.file_size > MAX_RATIO * info.compress_size:
        raise DamagedError(
            f"{archive.where} has a false zip directory: {info.filename!r} cannot be that large"
        )
    return Span(_Deflated(stored, info.file_size, info.CRC), 0, info.file_size, archive.where)


class _Stored:
    """A member's bytes follow a header whose length only that header gives."""

    def __init__(self, archive: Span, header: int) -> None:
        self._archive, self._header = archive, header
        self._start: int | None = None

    def read(self, start: int, stop: int) -> Bytes:
        if self._start is None:
            end = self._header + _LOCAL_HEADER.size
            magic, name, extra = _LOCAL_HEADER.unpack(self._archive.read(self._header, end).tobytes())
            if magic != b"PK\x03\x04":
                raise DamagedError(
                    f"{self._archive.where} is damaged: a member is not where its directory says"
                )
            self._start = end + name + extra
        return self._archive.read(self._start + start, self._start + stop)


@dataclass(frozen=True, eq=False)
class _Deflated:
    packed: Span
    size: int
    crc: int

    def read(self, start: int, stop: int) -> Bytes:
        if stop <= _HEAD < self.size:
            head = next(self.pieces(_HEAD), b"")
            if len(head) >= stop:
                return np.frombuffer(head, np.uint8)[start:stop]
        return inflated(self).read(start, stop)

    @property
    def where(self) -> str:
        return self.packed.where

    def pieces(self, step: int) -> Iterator[bytes]:
        """Checked against the directory's size and checksum by the end."""
        inflater, cursor, size, crc = zlib.decompressobj(-15), Cursor(self.packed, step), 0, 0
        try:
            while not inflater.eof:
                data = inflater.unconsumed_tail or cursor.read(step)
                piece = inflater.decompress(data, step)
                size, crc = size + len(piece), zlib.crc32(piece, crc)
                if size > self.size or not (data or piece):
                    break
                yield piece
        except zlib.error:
            size = -1
        if (size, crc) != (self.size, self.crc):
            raise DamagedError(f"{self.packed.where} is damaged: a compressed member fails its checksum")


class Packed(Hashable, Protocol):
    """Compressed bytes, which can be read only from their start."""

    @property
    def where(self) -> str: ...

    def pieces(self, step: int) -> Iterator[bytes]: ...


def inflated(packed: Packed) -> Span:
    """Return the content of compressed bytes. The last few are kept, in memory or in temporary files."""
    with _inflating:
        return _inflated(packed)


@lru_cache(_KEPT)
def _inflated(packed: Packed) -> Span:
    pieces, first = packed.pieces(STEP), bytearray()
    for piece in pieces:
        first += piece
        if len(first) > _IN_MEMORY:
            break
    else:
        return memory_span(bytes(first), packed.where)
    try:
        spilled = _Spilled(chain([bytes(first)], pieces))
        return Span(spilled, 0, spilled.size, packed.where)
    except OSError as error:
        raise DamagedError(
            f"cannot inflate {packed.where} into a temporary file: {error.strerror}; "
            "set TMPDIR to a folder with room"
        ) from None


class _Spilled:
    """Deflate can only be read from its start, and a Fortran-ordered array is read all over."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        import tempfile

        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.writelines(pieces)
        self._file.flush()
        self.size = self._file.tell()

    def read(self, start: int, stop: int) -> Bytes:
        import mmap

        if start == stop:
            return np.empty(0, np.uint8)
        lead = start % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(
            self._file.fileno(), lead + stop - start, access=mmap.ACCESS_READ, offset=start - lead
        )
        return np.frombuffer(mapped, np.uint8, offset=lead)
