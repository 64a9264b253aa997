"""A tensor's digest: of its dtype and shape too, since a changed header leaves the bytes alone."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from numdiff.arrays import Array
from numdiff.errors import DamagedError
from numdiff.snapshot.manifest import Case, Entry, Run, entries_of, runs_of, texts_of
from numdiff.snapshot.reader import SafetensorsStore, Snapshot, Store
from numdiff.snapshot.serde import dumps
from numdiff.snapshot.storage.code_texts import read_text
from numdiff.snapshot.summary import summarise


def digest(array: Array) -> str:
    import xxhash

    state = xxhash.xxh3_128(f"{array.dtype.name}[{','.join(map(str, array.shape))}]".encode())
    for block in array.blocks():
        state.update(block.data)
    return f"xxh3-128:{state.hexdigest()}"


# Digests and summaries for a case whose files are written, taken from the files themselves.

Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


def add_digests(case: Case, store: Store, *, mapper: Mapper = map) -> Case:
    """``mapper`` may be a thread pool's ``map``. A summary that a worker took on its device is kept."""
    entries = list(entries_of(case))

    def measure(entry: Entry) -> dict[str, Any]:
        array = store.array(entry)
        return {"digest": digest(array), "summary": entry.summary or summarise(array)}

    found = dict(zip(map(id, entries), mapper(measure, entries), strict=True))

    def sealed(entry: Entry) -> Entry:
        parts = {name: sealed(part) for name, part in entry.parts.items()}
        return replace(entry, parts=parts, repeats=list(map(sealed, entry.repeats)), **found[id(entry)])

    def sealed_run(run: Run) -> Run:
        return replace(run, tensors={name: sealed(entry) for name, entry in run.tensors.items()})

    return replace(
        case,
        inputs=sealed_run(case.inputs),
        reference=case.reference and sealed_run(case.reference),
        backends={name: sealed_run(run) for name, run in case.backends.items()},
    )


def is_intact(case: Case, store: Store) -> bool:
    try:
        if isinstance(store, SafetensorsStore):
            for name in texts_of(case):
                read_text(store.folder, name)
            if case.trace and not store.folder.size(case.trace):
                return False
        return all(digest(store.array(entry)) == entry.digest for entry in entries_of(case))
    except DamagedError:
        return False


# Whether a snapshot's files are still what was captured, and the digest that identifies it.


def integrity_faults(snapshot: Snapshot, cases: Iterable[Case]) -> Iterator[str]:
    """Reads every byte of the cases."""
    texts: set[str] = set()
    for case in cases:
        texts |= texts_of(case)
        for entry in entries_of(case):
            try:
                if digest(snapshot.store.array(entry)) != entry.digest:
                    yield f"{entry.key!r} in {snapshot.folder.describe(entry.file)} does not match its digest"
            except DamagedError as error:
                yield str(error)
        yield from (said for _, run in runs_of(case) for _, said in snapshot.unlisted(case, run))
    for name in sorted(texts):
        try:
            read_text(snapshot.folder, name)
        except DamagedError as error:
            yield str(error)


def first_fault(snapshot: Snapshot, cases: Iterable[Case]) -> str | None:
    return next(integrity_faults(snapshot, cases), None)


def manifest_digest(snapshot: Snapshot) -> str:
    """Of the manifest as it was read, so that neither the location nor git's line endings change it."""
    return f"sha256:{hashlib.sha256(dumps(snapshot.manifest).encode()).hexdigest()}"
