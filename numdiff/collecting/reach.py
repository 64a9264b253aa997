"""Showing from outside that a process is collected: it keeps the spool's request mapped into its memory.

A mapping lasts exactly as long as the collector does. A fork inherits both, and ``exec`` ends both.
"""

import contextlib
import os
from pathlib import Path

from numdiff.collecting.spool import REQUEST


def mark_as_collected(spool: Path) -> None:
    """Map the request."""
    with contextlib.suppress(ImportError, OSError):
        map_for_good(spool / REQUEST, 1)


def map_for_good(path: Path, size: int) -> memoryview:
    """Map the start of a file. Python's own ``mmap`` would hold a descriptor, and unmap it before the process ends."""
    import ctypes
    import mmap

    map_file = ctypes.CDLL(None, use_errno=True).mmap
    map_file.restype = ctypes.c_ssize_t
    access, offset = mmap.PROT_READ | mmap.PROT_WRITE, ctypes.c_long(0)
    with open(path, "r+b") as file:
        address = map_file(None, ctypes.c_size_t(size), access, mmap.MAP_SHARED, file.fileno(), offset)
    if address == -1:
        raise OSError(ctypes.get_errno(), f"cannot map {path}")
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def is_marked(maps: bytes, spool: Path) -> bool:
    """Return whether a process is collected, given the text of its ``/proc/PID/maps``."""
    return os.fsencode(f"/{spool.name}/{REQUEST}") in maps
