"""Writing a case's files on other threads, while the worker goes on to the next case."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from numdiff.snapshot.storage.code_texts import write_text
from numdiff.snapshot.storage.safetensors_io import write_tensors
from numdiff.snapshot.tensors import MemoryStore

_MAX_WAITING_BYTES = 2 << 30
_THREADS = 4
_THREADED_BYTES = 1 << 20  # Handing a smaller case's files to threads takes longer than writing them.


class BackgroundWriter:
    """A queue of cases to write that is bounded in bytes. A case that is larger than the bound is queued alone."""

    def __init__(self, root: Path, *, max_waiting_bytes: int = _MAX_WAITING_BYTES) -> None:
        self._root = root
        self._bound = max_waiting_bytes
        self._waiting = 0
        self._room = threading.Condition()
        self._cases = ThreadPoolExecutor(_THREADS)
        self._files = ThreadPoolExecutor(_THREADS)

    def submit(self, store: MemoryStore, done: Callable[[Exception | None], None]) -> None:
        """Queue a case, and block while the queue is full. ``done`` is called on another thread, with any error."""
        size = 1 + sum(array.nbytes for arrays in store.files.values() for array in arrays.values())
        size += sum(map(len, store.texts.values()))
        with self._room:
            self._room.wait_for(lambda: self._waiting == 0 or self._waiting + size <= self._bound)
            self._waiting += size
        self._cases.submit(self._save, store, size, done)

    def drain(self) -> None:
        with self._room:
            self._room.wait_for(lambda: self._waiting == 0)

    def _save(self, store: MemoryStore, size: int, done: Callable[[Exception | None], None]) -> None:
        failure = None
        try:
            self._clear({(self._root / file).parent for file in store.files})
            each = self._files.map if size >= _THREADED_BYTES else map
            list(each(lambda file: write_tensors(self._root / file, store.files[file]), store.files))
            for file, data in store.texts.items():
                write_text(self._root / file, data)
        except Exception as error:
            failure = error
        try:
            done(failure)
        finally:
            with self._room:
                self._waiting -= size
                self._room.notify_all()

    @staticmethod
    def _clear(folders: set[Path]) -> None:
        """Delete the files that an interrupted attempt at the same case left behind."""
        for folder in folders:
            for leftover in (*folder.glob("*.safetensors"), *folder.glob(".tmp*")):
                leftover.unlink()
