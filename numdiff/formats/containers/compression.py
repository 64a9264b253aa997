"""Reading a file that was compressed whole, such as ``outputs.pickle.gz``."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module

from numdiff.arrays import Bytes, Source
from numdiff.errors import DamagedError
from numdiff.formats.containers.archives import MAX_RATIO, STEP, inflated
from numdiff.formats.containers.spans import Cursor, Span, file_span
from numdiff.snapshot.storage.folder import Folder
from numdiff.snapshot.storage.safetensors_io import refuse_lfs_pointer

# A file may expand to this many bytes, and as far as gzip can. Only bzip2 and xz go further.
FREE_BYTES = 1 << 30


@dataclass(frozen=True, eq=False)
class CompressedFile:
    """A ``Folder`` of one compressed file, which it shows as that file's content."""

    folder: Folder
    path: str
    module: str  # The standard library's module for the format.

    def describe(self, path: str) -> str:
        return self.folder.describe(path)

    def exists(self, path: str) -> bool:
        return path == self.path

    def files(self) -> Iterator[str]:
        yield self.path

    def size(self, path: str) -> int:
        return self._content.size

    def source(self, path: str, offset: int = 0) -> Source:
        return self._content.part(offset, self._content.size - offset)

    @cached_property
    def _content(self) -> Span:
        return Span(self, 0, inflated(self).size, self.where)

    @property
    def where(self) -> str:
        return self.describe(self.path)

    def read(self, start: int, stop: int) -> Bytes:
        return inflated(self).read(start, stop)

    def pieces(self, step: int = STEP) -> Iterator[bytes]:
        """Yield the content from its start. Raises ``DamagedError``."""
        packed = file_span(self.folder, self.path)
        refuse_lfs_pointer(packed.head(64), self.where)
        try:
            library = import_module(self.module)
        except ImportError:
            raise DamagedError(f"cannot read {self.where}: this Python has no {self.module} module") from None
        room = limit = FREE_BYTES + MAX_RATIO * packed.size
        try:
            with library.open(Cursor(packed)) as file:
                while piece := file.read(step):
                    room -= len(piece)
                    if room < 0:
                        raise DamagedError(f"{self.where} expands past the limit of {limit:,} bytes")
                    yield piece
        except (OSError, EOFError, zlib.error, getattr(library, "LZMAError", OSError)) as error:
            raise DamagedError(f"{self.where} is truncated or damaged: {error}") from None
