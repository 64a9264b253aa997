"""Computing the digests of stored tensors, and checking that a snapshot's files still match them."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

from numdiff.arrays import Array, Bytes
from numdiff.dtypes import DTYPES
from numdiff.errors import DamagedError
from numdiff.snapshot.manifest import (
    Case,
    Entry,
    entries_of,
    map_entries,
    runs_of,
    texts_of,
    with_parts_and_repeats,
)
from numdiff.snapshot.reader import RunRef, SafetensorsStore, Snapshot
from numdiff.snapshot.serde import dumps
from numdiff.snapshot.storage.borrowed_hash import borrowed_xxh3
from numdiff.snapshot.storage.code_texts import read_text
from numdiff.snapshot.storage.folder import Folder
from numdiff.snapshot.summary import summarise
from numdiff.snapshot.tensors import Store

ParallelMap = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]

_DIGEST = re.compile("xxh3-128:[0-9a-f]{32}")


def digest(array: Array) -> str:
    """Return a tensor's digest. It covers the dtype and shape too, since editing a header leaves the bytes alone."""
    header = f"{array.dtype.name}[{','.join(map(str, array.shape))}]".encode()
    try:
        import xxhash
    except ImportError:
        return f"xxh3-128:{borrowed_xxh3(chain([header], (block.data for block in array.blocks())))}"
    state = xxhash.xxh3_128(header)
    for block in array.blocks():
        state.update(block.data)
    return f"xxh3-128:{state.hexdigest()}"


def add_digests(case: Case, store: Store, *, mapper: ParallelMap = map) -> Case:
    """Return the case with a digest and a summary for each tensor, computed from the stored bytes.

    ``mapper`` may be a thread pool's ``map``. A summary that a worker computed on its device is kept.
    """

    def complete(entry: Entry) -> Entry:
        array = store.array(entry)
        return replace(entry, digest=digest(array), summary=entry.summary or summarise(array))

    completed = iter(mapper(complete, list(entries_of(case))))
    return map_entries(case, lambda _: next(completed))


def matches_digest(store: Store, entry: Entry) -> bool:
    """Read a tensor, and return whether it has the entry's digest. Raises ``DamagedError`` if it cannot be read."""
    return digest(store.array(entry)) == entry.digest


def is_edited(run: RunRef, name: str) -> bool:
    """Return whether a tensor's bytes changed after capture. Whoever reads an unreadable tensor reports that."""
    entry = run.run.tensors.get(name)
    for each in with_parts_and_repeats(entry) if entry else ():
        if each.digest is None:
            continue
        with suppress(DamagedError):
            if not matches_digest(run.snapshot.store, each):
                return True
    return False


def integrity_faults(snapshot: Snapshot, cases: Iterable[Case]) -> Iterator[str]:
    """Read every byte of the cases, and yield a sentence for each thing that is damaged, edited or added."""
    texts: set[str] = set()
    for case in cases:
        texts |= texts_of(case)
        yield from _tensor_faults(case, snapshot.store, snapshot.folder)
        yield from (said for _, run in runs_of(case) for _, said in snapshot.unlisted(case, run))
    yield from _text_faults(texts, snapshot.folder)


def first_fault(snapshot: Snapshot, cases: Iterable[Case]) -> str | None:
    """Return the first of ``integrity_faults``, without reading further."""
    return next(integrity_faults(snapshot, cases), None)


def is_intact(case: Case, folder: Folder) -> bool:
    """Return whether every file that the case needs is in the folder, as it was captured."""
    try:
        if case.trace and not folder.size(case.trace):
            return False
    except DamagedError:
        return False
    return not any(
        chain(_text_faults(texts_of(case), folder), _tensor_faults(case, SafetensorsStore(folder), folder))
    )


def _tensor_faults(case: Case, store: Store, folder: Folder) -> Iterator[str]:
    for entry in entries_of(case):
        try:
            if not matches_digest(store, entry):
                yield f"{entry.key!r} in {folder.describe(entry.file)} does not match its digest"
        except DamagedError as error:
            yield str(error)


def _text_faults(names: Iterable[str], folder: Folder) -> Iterator[str]:
    for name in sorted(names):
        try:
            read_text(folder, name)
        except DamagedError as error:
            yield str(error)


def manifest_digest(snapshot: Snapshot) -> str:
    """Return a digest of the parsed manifest, which neither the location nor git's line endings change."""
    return f"sha256:{hashlib.sha256(dumps(snapshot.manifest).encode()).hexdigest()}"


def trusting_digests(snapshot: Snapshot, case: Case | None) -> Snapshot:
    """Return the snapshot for ``--trust-digests``, in which one case's files are opened only when they are read."""
    if case is None or not isinstance(snapshot.store, SafetensorsStore):
        return snapshot
    sizes: Counter[str] = Counter()
    for entry in {(each.file, each.key): each for each in entries_of(case)}.values():
        sizes[entry.file] += entry.nbytes
    return replace(snapshot, store=_TrustingStore(snapshot, sizes))


def are_trusted_equal(old: Array, new: Array) -> bool:
    """Return whether both arrays come from ``trusting_digests``, and their manifests record the same digest."""
    one, other = old.source, new.source
    return (
        isinstance(one, _LazySource)
        and isinstance(other, _LazySource)
        and one.entry.digest == other.entry.digest
    )


@dataclass(frozen=True)
class _TrustingStore:
    snapshot: Snapshot
    tensor_bytes: Counter[str]  # By file.

    def array(self, entry: Entry) -> Array:
        """Take the dtype and shape from the manifest, unless the file is gone or too short for its tensors."""
        store, summary = self.snapshot.store, entry.summary
        if (
            not _DIGEST.fullmatch(entry.digest or "")
            or entry.dtype not in DTYPES
            or min(entry.shape, default=1) < 0
            or summary is None
            or summary.nan + summary.inf >= math.prod(entry.shape)  # With no finite value, it is no evidence.
            or self.snapshot.folder.size(entry.file) <= self.tensor_bytes[entry.file]
        ):
            return store.array(entry)
        return Array(DTYPES[entry.dtype], tuple(entry.shape), _LazySource(store, entry))


@dataclass(frozen=True, eq=False)
class _LazySource:
    """The bytes of a tensor whose file has not been opened yet."""

    store: Store
    entry: Entry

    def read(self, start: int, stop: int) -> Bytes:
        return self._array.source.read(start, stop)

    @cached_property
    def _array(self) -> Array:
        array, entry = self.store.array(self.entry), self.entry
        if (array.dtype.name, list(array.shape)) != (entry.dtype, entry.shape):
            raise DamagedError(f"{entry.file}: {entry.key!r} is not the tensor that the manifest describes")
        return array
