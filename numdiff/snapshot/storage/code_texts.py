"""Source and generated code: each text once in a snapshot, in a file that is named by its digest."""

import hashlib
import os
import uuid
from pathlib import Path

from numdiff.errors import DamagedError
from numdiff.snapshot.manifest import CODE
from numdiff.snapshot.storage.folder import Folder, read_file

MAX_TEXT_BYTES = 64 << 20  # The PTX of an attention kernel has about one megabyte.


def encode_text(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def text_name(data: bytes, extension: str) -> str:
    """By hashlib, since a worker's environment need not have xxhash."""
    return f"{hashlib.sha256(data).hexdigest()[:20]}.{extension}"


def read_text(folder: Folder, name: str) -> str:
    """Raises ``DamagedError`` unless it is the text that was stored, whatever git did to its line ends."""
    path = f"{CODE}/{name}"
    data = read_file(folder, path, limit=MAX_TEXT_BYTES)
    for candidate in (data, data.replace(b"\r\n", b"\n")):
        if text_name(candidate, name.partition(".")[2]) == name:
            return candidate.decode(errors="replace")
    raise DamagedError(f"{folder.describe(path)} has changed since it was stored")


def write_file(path: Path, data: bytes) -> None:
    """Whole or not at all, so that several workers can write the same text at once."""
    if path.is_file() and path.read_bytes() == data:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".tmp{uuid.uuid4().hex}")
    try:
        temporary.write_bytes(data)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
