"""Showing from outside that a process is collected: it keeps the spool's request mapped into its memory.

A mapping lasts exactly as long as the collector does. A fork inherits both, and ``exec`` ends both.
"""

import contextlib
import os
from pathlib import Path

from numdiff.collecting.spool import REQUEST


def mark_as_collected(spool: Path) -> None:
    """Map the request. Python's own ``mmap`` would hold a descriptor, and unmap the file before the process ends."""
    with contextlib.suppress(ImportError, OSError), open(spool / REQUEST, "rb") as request:
        import ctypes
        import mmap

        size, offset = ctypes.c_size_t(1), ctypes.c_long(0)
        ctypes.CDLL(None).mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, request.fileno(), offset)


def is_marked(maps: bytes, spool: Path) -> bool:
    """Return whether a process is collected, given the text of its ``/proc/PID/maps``."""
    return os.fsencode(f"/{spool.name}/{REQUEST}") in maps
