"""Files that are no capture, gathered into the cases of a snapshot."""

import re
from dataclasses import replace

from numdiff.errors import DamagedError, NumdiffError
from numdiff.formats import checkpoints
from numdiff.formats.contents import ArrayStore, claim
from numdiff.formats.registry import READABLE, UNSUPPORTED, kind_of, read_contents, stem
from numdiff.snapshot.ids import join_id
from numdiff.snapshot.manifest import FORMAT, Case, Manifest, Run, runs_of
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.storage.folder import Folder
from numdiff.snapshot.storage.safetensors_io import refuse_lfs_pointer
from numdiff.snapshot.tensors import Store

BARE = "tensor"  # The id of a lone file's only tensor, where the file gives it no name.

_Cases = list[tuple[Case, str]]  # Each with a file that it came from.


def read_lone_file(folder: Folder, path: str, location: str) -> Snapshot:
    size = folder.size(path)
    kind, store = "sharded" if checkpoints.is_index(path) else kind_of(folder, path), ArrayStore()
    if kind is None or kind == UNSUPPORTED:
        start = folder.source(path).read(0, min(size, 64)).tobytes()
        refuse_lfs_pointer(start, location)
        if not start:
            raise NumdiffError(f"{location} is empty")
        raise NumdiffError(f"{location} is not a kind of file that numdiff reads: it reads {READABLE}")
    if kind == "sharded":
        run = checkpoints.read_checkpoint(folder, checkpoints.read_index(folder, path), store)
    else:
        run = store.add(Run(), path, read_contents(folder, path, kind))
    case = as_lone_case(_plain_case("", run), store)
    return Snapshot(location, Manifest(FORMAT, True, kind, cases=[case]), store, folder)


def is_lone_file(snapshot: Snapshot) -> bool:
    return [case.id for case in snapshot.manifest.cases] == [""]


def as_lone_case(case: Case, store: Store) -> Case:
    """Without the file's name. A bare tensor then needs a name of its own."""
    run = case.backends[""]
    if "" in run.tensors and BARE not in run:
        try:
            store.array(run.tensors[""])
            run = replace(run, tensors={name or BARE: entry for name, entry in run.tensors.items()})
        except DamagedError:
            pass
    return _plain_case("", run)


def read_files(folder: Folder, paths: list[str], location: str) -> Snapshot:
    """Files that belong together are read as one case. Each other file is a case of its own."""
    store = ArrayStore()
    kinds = {
        path: kind for path in paths if not checkpoints.is_index(path) and (kind := kind_of(folder, path))
    }
    readable = {path: kind for path, kind in kinds.items() if kind != UNSUPPORTED}
    names, cases = set(readable.values()), []
    for checkpoint in checkpoints.find_checkpoints(folder, paths, readable):
        run = checkpoints.read_checkpoint(folder, checkpoint, store)
        cases.append((_plain_case(checkpoint.name, run), checkpoint.path))
        for path in checkpoint.shards:
            kinds.pop(path, None)
    kind, dumps = _read_dumps(folder, kinds, store)
    cases += _read_iterations(folder, paths, kinds, store)
    for path, each in kinds.items():
        run = store.add(Run(), path, read_contents(folder, path, each))
        cases.append((_plain_case(path if each == UNSUPPORTED else stem(path), run), path))
    cases = dumps + sorted(cases, key=lambda pair: pair[1])
    _refuse_shared_ids(folder, cases)
    kind = kind or (names.pop() if len(names) == 1 else "files")
    return Snapshot(location, Manifest(FORMAT, True, kind, cases=[case for case, _ in cases]), store, folder)


def _read_dumps(folder: Folder, kinds: dict[str, str], store: ArrayStore) -> tuple[str | None, _Cases]:
    """Takes tritonbench's and Inductor's files out of ``kinds``."""
    kind = None
    cases: _Cases = []
    pickled = [path for path, each in kinds.items() if each in ("torch", "pickle")]
    if not pickled:
        return None, []
    from numdiff.formats.tools import inductor, tritonbench

    for name, belongs, read in (
        ("tritonbench", tritonbench.is_export, tritonbench.read_exports),
        ("inductor", inductor.is_dump, inductor.read_dumps),
    ):
        taken = {path: kinds.pop(path) for path in pickled if path in kinds and belongs(path)}
        if taken:
            kind, cases = name, [*read(folder, taken, store), *cases]
    return kind, cases


def _read_iterations(folder: Folder, paths: list[str], kinds: dict[str, str], store: ArrayStore) -> _Cases:
    """Takes out of ``kinds`` the folders in which Polygraphy wrote a file for each iteration."""
    runs: dict[str, tuple[Run, str]] = {}
    above = {path.rpartition("/")[0] for path, kind in kinds.items() if kind == "polygraphy"}
    for path in paths if above else ():
        name, _, file = path.rpartition("/")
        if name in above and re.fullmatch(r"\d{1,18}\.json", file):
            from numdiff.formats.tools.polygraphy import read_iteration

            kinds.pop(path, None)
            store.add(
                runs.setdefault(name, (Run(), path))[0], path, read_iteration(folder, path, int(file[:-5]))
            )
    return [(_plain_case(name, run), path) for name, (run, path) in runs.items()]


def _plain_case(name: str, run: Run) -> Case:
    return Case(name, "", backends={"": run})


def _refuse_shared_ids(folder: Folder, cases: _Cases) -> None:
    """``a.npy`` beside ``a.pt``, or ``a/b.npy`` beside an ``a.npz`` that holds ``b``."""
    case_owners: dict[str, str] = {}
    leaf_owners: dict[str, str] = {}
    for case, path in cases:
        claim(case_owners, case.id, path, folder)
        for backend, run in runs_of(case):
            prefix = join_id(case.id, backend)
            for name in (*run.tensors, *run.values, *run.unread):
                claim(leaf_owners, join_id(prefix, name), path, folder)
