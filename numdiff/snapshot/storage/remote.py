"""Reading a folder behind a URL. It is read in blocks, so that small tensors share a request and memory is bounded."""

import contextlib
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from numdiff.arrays import Bytes, Source
from numdiff.errors import DamagedError
from numdiff.snapshot.storage.connection import Connection, TransferError
from numdiff.snapshot.storage.urls import Url

_HEAD = 64 << 10  # The first block. Of many files only the header is wanted.
_BLOCK = 4 << 20
_AHEAD = 4  # Blocks that are fetched side by side once a file is read in order.
_CACHED_BYTES = 192 << 20
_THREADS = 8
_SIBLINGS = 16  # In a folder of no more files, such as a case's, the first blocks are fetched side by side.
_LISTED_ALONE = 16  # After so many folders in one, all that lies below it is listed at once.


class RemoteFolder:
    """A ``Folder`` behind a URL. It raises ``DamagedError`` for an absent file, and ``TransferError`` if the store
    fails.
    """

    def __init__(self, url: Url, *, cached_bytes: int = _CACHED_BYTES) -> None:
        self.connection = Connection(url)
        self._sizes: dict[str, int] = {}
        self._children: dict[str, set[str]] = defaultdict(set)  # Of each folder that was listed.
        self._listings: Counter[str] = Counter()
        self._blocks: OrderedDict[tuple[str, int], tuple[Future[bytes], int]] = OrderedDict()
        self._room = cached_bytes
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(_THREADS)

    def describe(self, path: str) -> str:
        return self.connection.describe(path)

    def exists(self, path: str) -> bool:
        return self._size(path) is not None

    def size(self, path: str) -> int:
        size = self._size(path)
        if size is None:
            raise self._absent(path)
        return size

    def source(self, path: str, offset: int = 0) -> Source:
        return _RemoteSource(self, path, offset)

    def files(self) -> Iterator[str]:
        found = self.connection.sizes("", below=True)
        self._sizes |= found
        return iter(sorted(filter(None, found)))

    def read(self, path: str, start: int, stop: int) -> Bytes:
        size = self.size(path)
        if stop > size:
            raise DamagedError(f"{self.describe(path)} is truncated")
        numbers = range(_number(start), _number(stop - 1) + 1) if start < stop else ()
        pieces = []
        for number in numbers:
            first = _start(number)
            pieces.append(self._block(path, number, size)[max(start - first, 0) : stop - first])
        # A view would keep its whole block alive after the cache has dropped it.
        return np.concatenate(pieces) if pieces else np.empty(0, np.uint8)

    def _absent(self, path: str) -> DamagedError:
        return DamagedError(f"cannot read {self.describe(path)}: No such file or directory")

    def _size(self, path: str) -> int | None:
        parent = path.rpartition("/")[0]
        if path not in self._sizes and parent:
            self._list(parent)
        if path not in self._sizes:
            try:
                info = self.connection.info(path)
            except FileNotFoundError:
                return None
            if info["type"] != "file":
                return None
            if info["size"] is None:
                raise TransferError(f"cannot read {self.describe(path)}: the server does not give its size")
            self._sizes[path] = info["size"]
        return self._sizes[path]

    def _list(self, parent: str) -> None:
        if parent in self._children:
            return
        above = parent.rpartition("/")[0]
        self._listings[above] += 1
        below = self._listings[above] == _LISTED_ALONE
        found = {}
        with contextlib.suppress(TransferError):  # The right to read does not bring the right to list.
            found = self.connection.sizes(above if below else parent, below=below)
        with self._lock:
            self._sizes |= found
            self._children.setdefault(parent, set())
            for path in found:
                self._children[path.rpartition("/")[0]].add(path)

    def _block(self, path: str, number: int, size: int) -> Bytes:
        with self._lock:
            siblings = self._children.get(path.rpartition("/")[0], ())
            if number == 0 and (path, 0) not in self._blocks and len(siblings) <= _SIBLINGS:
                for each in filter(self._sizes.get, siblings):
                    self._fetch(each, 0, self._sizes[each])
            in_order = number > 1 and (path, number - 1) in self._blocks
            wanted = range(number, min(number + (_AHEAD if in_order else 1), _number(size - 1) + 1))
            futures = [self._fetch(path, each, size) for each in wanted]
            while self._room < 0:
                self._room += self._blocks.popitem(last=False)[1][1]
        try:
            return np.frombuffer(futures[0].result(), np.uint8)
        except FileNotFoundError:
            raise self._absent(path) from None

    def _fetch(self, path: str, number: int, size: int) -> Future[bytes]:
        key = path, number
        if key not in self._blocks:
            start, stop = _start(number), min(_start(number + 1), size)
            self._blocks[key] = self._pool.submit(self.connection.read, path, start, stop), stop - start
            self._room -= stop - start
        self._blocks.move_to_end(key)
        return self._blocks[key][0]


def _number(position: int) -> int:
    return 0 if position < _HEAD else 1 + (position - _HEAD) // _BLOCK


def _start(number: int) -> int:
    return number and _HEAD + (number - 1) * _BLOCK


@dataclass(frozen=True, slots=True)
class _RemoteSource:
    folder: RemoteFolder
    path: str
    offset: int

    def read(self, start: int, stop: int) -> Bytes:
        return self.folder.read(self.path, self.offset + start, self.offset + stop)
