"""Storing source and generated code. A snapshot holds each text once, in a file that is named by its digest."""

import hashlib
from pathlib import Path

from numdiff.errors import DamagedError
from numdiff.snapshot.manifest import CODE
from numdiff.snapshot.storage.folder import Folder, atomic_file, read_file

MAX_TEXT_BYTES = 64 << 20  # The PTX of an attention kernel has about one megabyte.


def encode_text(text: str) -> bytes:
    """Return the bytes that a text is stored as."""
    return text.encode(errors="backslashreplace")


def text_name(data: bytes, extension: str) -> str:
    """Return the file name of a text. It uses hashlib, since a worker's environment need not have xxhash."""
    return f"{hashlib.sha256(data).hexdigest()[:20]}.{extension}"


def read_text(folder: Folder, name: str) -> str:
    """Return a stored text. Raises ``DamagedError`` if it changed in any way other than its line endings."""
    path = f"{CODE}/{name}"
    data = read_file(folder, path, limit=MAX_TEXT_BYTES)
    for candidate in (data, data.replace(b"\r\n", b"\n")):
        if text_name(candidate, name.partition(".")[2]) == name:
            return candidate.decode(errors="replace")
    raise DamagedError(f"{folder.describe(path)} has changed since it was stored")


def write_text(path: Path, data: bytes) -> None:
    """Store a text unless it is there already. Several workers may write the same one at once."""
    if not (path.is_file() and path.read_bytes() == data):
        with atomic_file(path) as file:
            file.write(data)
