"""Files that are no capture, gathered into the cases of a snapshot."""

from dataclasses import replace

from numdiff.errors import DamagedError, NumdiffError
from numdiff.formats.contents import ArrayStore
from numdiff.formats.files import READABLE, UNSUPPORTED, kind_of, read_contents, stem
from numdiff.snapshot.folder import Folder
from numdiff.snapshot.keys import join_id
from numdiff.snapshot.manifest import FORMAT, Case, Manifest, Run, runs_of
from numdiff.snapshot.reading import Snapshot, Store

BARE = "tensor"  # The id of a lone file's only tensor, where the file gives it no name.


def read_lone_file(folder: Folder, path: str, location: str) -> Snapshot:
    kind, store = kind_of(folder, path), ArrayStore()
    if kind is None or kind == UNSUPPORTED:
        folder.size(path)
        raise NumdiffError(f"{location} is not a kind of file that numdiff reads: it reads {READABLE}")
    case = _plain_case("", store.add(Run(), path, read_contents(folder, path, kind)))
    return Snapshot(location, Manifest(FORMAT, True, kind, cases=[as_lone_case(case, store)]), store, folder)


def is_lone_file(snapshot: Snapshot) -> bool:
    return [case.id for case in snapshot.manifest.cases] == [""]


def as_lone_case(case: Case, store: Store) -> Case:
    """Without the file's name. A bare tensor then needs a name of its own."""
    run = case.backends[""]
    if list(run.tensors) == [""] and not run.values and not run.unread:
        try:
            store.array(run.tensors[""])
            run = replace(run, tensors={BARE: run.tensors[""]})
        except DamagedError:
            pass
    return _plain_case("", run)


def read_files(folder: Folder, paths: list[str], location: str) -> Snapshot:
    store = ArrayStore()
    kinds = {path: kind for path in paths if (kind := kind_of(folder, path))}
    cases = []
    for path, kind in kinds.items():
        run = store.add(Run(), path, read_contents(folder, path, kind))
        cases.append((_plain_case(path if kind == UNSUPPORTED else stem(path), run), path))
    _refuse_shared_ids(folder, cases)
    found = set(kinds.values()) - {UNSUPPORTED}
    manifest = Manifest(
        FORMAT, True, found.pop() if len(found) == 1 else "files", cases=[c for c, _ in cases]
    )
    return Snapshot(location, manifest, store, folder)


def _plain_case(name: str, run: Run) -> Case:
    return Case(name, "", backends={"": run})


def _refuse_shared_ids(folder: Folder, cases: list[tuple[Case, str]]) -> None:
    """``a.npy`` beside ``a.pt``, or ``a/b.npy`` beside an ``a.npz`` that holds ``b``."""
    owners: dict[tuple[bool, str], str] = {}
    for case, path in cases:
        leaves = (
            (True, join_id(case.id, backend, name))
            for backend, run in runs_of(case)
            for name in (*run.tensors, *run.values, *run.unread)
        )
        for key in ((False, case.id), *leaves):
            if owners.setdefault(key, path) != path:
                raise NumdiffError(
                    f"{folder.describe(owners[key])} and {folder.describe(path)} both give the id {key[1]!r}: "
                    "move or rename one, or compare the files one by one"
                )
