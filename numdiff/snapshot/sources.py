"""The digests of the code that a capture loaded, which tell whether its results are still those of today's code.

A source is a file, or the folder of an installed package. Its name is its path, from ``./`` or ``~`` if it can be.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

CHANGED = ""  # In place of a digest: the source changed during the capture, so no state of it matches.

_BLOCK_BYTES = 1 << 20


def source_digest(path: str) -> str | None:
    """Return the digest of a file, or of the Python files in a folder. Return None if it cannot be read.

    It uses hashlib, since a worker's environment need not have xxhash.
    """
    digest = hashlib.sha256()
    below = (os.path.join(parent, name) for parent, _, names in os.walk(path) for name in names)
    files = sorted(file for file in below if file.endswith(".py")) if os.path.isdir(path) else [path]
    files = list(filter(os.path.isfile, files))
    try:
        for file in files:
            digest.update(os.fsencode(file.removeprefix(path)) + b"\0")
            with open(file, "rb", buffering=0) as opened:
                while block := opened.read(_BLOCK_BYTES):
                    digest.update(block)
    except OSError:
        return None
    return digest.hexdigest()[:16] if files else None


def source_name(path: str, *, project: str | None) -> str:
    """Return the name of an absolute path. It stays the same when the ``project`` folder or the home folder moves."""
    for root, short in ((project, "."), (os.path.expanduser("~"), "~")):
        if root is not None and Path(path).is_relative_to(root):
            return f"{short}/{Path(path).relative_to(root).as_posix()}"
    return path


def joined_sources(*records: Mapping[str, str]) -> dict[str, str]:
    """Return the sources of several workers or captures together. One on which they disagree is ``CHANGED``."""
    joined: dict[str, str] = {}
    for record in records:
        for name, digest in record.items():
            joined[name] = digest if joined.get(name, digest) == digest else CHANGED
    return dict(sorted(joined.items()))


def changed_sources(recorded: Mapping[str, str], loaded: Mapping[str, str]) -> list[str]:
    """Return the names of the sources that are not as ``recorded``.

    ``loaded`` is what a new worker has loaded so far. What it may load later is read from the disk.
    """
    return [
        name
        for name in {**recorded, **loaded}
        if recorded.get(name, CHANGED) != (loaded.get(name) or source_digest(os.path.expanduser(name)))
    ]
