"""Copying files out of any folder, a block at a time."""

import os
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from numdiff.arrays import BLOCK_BYTES
from numdiff.snapshot.folder import Folder

T = TypeVar("T")
R = TypeVar("R")


def copy_files(folder: Folder, paths: Iterable[str], root: Path) -> None:
    """Each file appears under ``root`` whole or not at all. Raises ``DamagedError`` and ``OSError``."""
    for path in sorted(paths):
        size, source, target = folder.size(path), folder.source(path), root / path
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(f".tmp{uuid.uuid4().hex}")
        try:
            with open(temporary, "wb") as file:
                for start in range(0, size, BLOCK_BYTES):
                    file.write(source.read(start, min(start + BLOCK_BYTES, size)).data)
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)


def side_by_side(work: Callable[[T], R], items: Iterable[T], *, threads: int = 16) -> list[R]:
    """For work that waits on a disk or a network. After an error, what has not begun is dropped."""
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
