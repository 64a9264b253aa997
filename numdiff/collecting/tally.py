"""What a program's processes have called, kept so that it survives any way in which they may end.

Each process counts in files that it has mapped into its memory. A count costs no system call, and the operating system
keeps it after an ``exec``, a signal or a crash. A file is a row of records: a count and a length, of eight bytes each,
and then that many bytes of JSON, which say what is counted. A length of 0 ends the row.
"""

import contextlib
import json
import struct
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from numdiff.collecting.reach import map_for_good
from numdiff.collecting.spool import process_stem

# The first word of a key. ``_add_to`` shows which words follow it.
Kind = Literal["case", "call", "left out", "definer", "import path", "graph", "unseen", "elementwise"]

_SUFFIX = ".tally"
_FILE_BYTES = 1 << 16
_HEAD = struct.Struct("qq")
_CELL = 8
_UNCOUNTED = ("unseen", "calls that could not be counted: the temporary folder could not be written")


@dataclass
class Tally:
    """What all of a program's processes have called."""

    counts: Counter[str] = field(default_factory=Counter)  # By the id of a stored case.
    calls: Counter[str] = field(default_factory=Counter)  # By kernel, whether stored or not.
    # By reason, and then by kernel.
    left_out: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    definers: dict[str, str] = field(default_factory=dict)  # The module of each operator that is not torch's.
    import_path: list[str] = field(default_factory=list)
    compiled_graphs: int = 0
    unseen: list[str] = field(default_factory=list)  # What could not even be counted.
    elementwise: set[str] = field(default_factory=set)  # The operators that are.


class TallyWriter:
    """Counts for one process. A forked child needs one of its own."""

    def __init__(self, spool: Path) -> None:
        self._spool = spool
        self._lock = threading.RLock()
        self._cells: dict[tuple[str, ...], memoryview] = {}
        self._free = memoryview(b"")  # The rest of the latest file.
        self._spare = memoryview(bytearray(_CELL)).cast("q")  # It counts whatever there is no room for.

    def add(self, kind: Kind, *words: str, count: int = 1) -> None:
        """Add to the count of a key. It never raises, since a child may outlive the program and its spool."""
        key = (kind, *words)
        with self._lock:
            if (cell := self._cells.get(key)) is None:
                cell = self._cells[key] = self._new_cell(key)
            cell[0] += count

    def _new_cell(self, key: tuple[str, ...]) -> memoryview:
        text = _text(key)
        size = _HEAD.size + len(text)
        if len(self._free) < size:
            try:
                self._begin_file(size)
            except OSError:
                return self._spare
        record, self._free = self._free[:size], self._free[size:]
        record[_HEAD.size :] = text
        head = record[: _HEAD.size].cast("q")
        head[1] = len(text)  # Last, so that a reader never finds half a record.
        return head[:1]

    def _begin_file(self, room: int) -> None:
        first = _record(_UNCOUNTED, 0)
        path, size = process_stem(self._spool).with_suffix(_SUFFIX), len(first) + max(room, _FILE_BYTES)
        path.write_bytes(
            first.ljust(size, b"\0")
        )  # On a full disk, a write to a sparse file's mapping is fatal.
        memory = map_for_good(path, size)
        self._spare, self._free = memory[:_CELL].cast("q"), memory[len(first) :]


def report_unseen(spool: Path, unseen: list[str]) -> None:
    """Add sentences about calls that could not even be counted."""
    records = b"".join(_record(("unseen", each), 1) for each in unseen)
    with contextlib.suppress(OSError):
        process_stem(spool).with_suffix(_SUFFIX).write_bytes(records)


def read_tally(spool: Path) -> Tally:
    """Return the sum of what the processes have counted."""
    total = Counter[tuple[str, ...]]()
    for path in sorted(spool.glob(f"*{_SUFFIX}")):
        for key, count in _records(path.read_bytes()):
            total[key] += count
    tally = Tally()
    for key, count in (+total).items():
        _add_to(tally, key, count)
    return tally


def _add_to(tally: Tally, key: tuple[str, ...], count: int) -> None:
    match key:
        case ("case", id):
            tally.counts[id] = count
        case ("call", kernel):
            tally.calls[kernel] = count
        case ("left out", reason, kernel):
            tally.left_out[reason][kernel] = count
        case ("definer", kernel, module):
            tally.definers[kernel] = module
        case ("import path", *folders):  # A later one has what the program has put in front since.
            tally.import_path = list(dict.fromkeys([*folders, *tally.import_path]))
        case ("graph",):
            tally.compiled_graphs = count
        case ("unseen", sentence):
            tally.unseen.append(sentence)
        case ("elementwise", kernel):
            tally.elementwise.add(kernel)


def _text(key: tuple[str, ...]) -> bytes:
    text = json.dumps(key).encode("ascii")
    return text + b" " * (-len(text) % _CELL)


def _record(key: tuple[str, ...], count: int) -> bytes:
    text = _text(key)
    return _HEAD.pack(count, len(text)) + text


def _records(data: bytes) -> Iterator[tuple[tuple[str, ...], int]]:
    start = _HEAD.size
    while start <= len(data):
        count, length = _HEAD.unpack_from(data, start - _HEAD.size)
        if not length or start + length > len(data):
            return
        yield tuple(json.loads(data[start : start + length])), count
        start += length + _HEAD.size
