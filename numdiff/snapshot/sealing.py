"""Digests and summaries for a case whose files are written, taken from the files themselves."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from numdiff.errors import DamagedError
from numdiff.snapshot.digest import digest
from numdiff.snapshot.manifest import Case, Entry, Run, entries_of, texts_of
from numdiff.snapshot.reading import SafetensorsStore, Store
from numdiff.snapshot.summary import summarise
from numdiff.snapshot.texts import read_text

Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


def seal(case: Case, store: Store, *, mapper: Mapper = map) -> Case:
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
