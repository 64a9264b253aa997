"""Whether a snapshot's files are still what was captured, and the digest that identifies it."""

import hashlib
from collections.abc import Iterable, Iterator

from numdiff.errors import DamagedError
from numdiff.snapshot.digest import digest
from numdiff.snapshot.manifest import Case, entries_of, runs_of, texts_of
from numdiff.snapshot.reading import Snapshot
from numdiff.snapshot.records import dumps
from numdiff.snapshot.texts import read_text


def faults(snapshot: Snapshot, cases: Iterable[Case]) -> Iterator[str]:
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
    return next(faults(snapshot, cases), None)


def identity(snapshot: Snapshot) -> str:
    """Of the manifest as it was read, so that neither the location nor git's line endings change it."""
    return f"sha256:{hashlib.sha256(dumps(snapshot.manifest).encode()).hexdigest()}"
