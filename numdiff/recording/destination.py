"""The folder that a recording goes to: of one process, or shared by the ranks of a distributed job."""

import contextlib
import os
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import filelock
import torch.distributed as distributed

from numdiff.errors import NumdiffError
from numdiff.recording.tensor_store import writing_to
from numdiff.snapshot.manifest import Case, Manifest, files_of
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.writing.local import FolderWriter, check_folder, open_folder_writer

_recorded: Counter[Path] = Counter()  # How often this rank has recorded to each folder.


@dataclass(frozen=True)
class Destination:
    root: Path
    rank: int | None  # None outside a distributed job.
    # Is given the manifest with this process's cases, and whether the block ran to its end.
    close: Callable[[Manifest, bool], None]


@contextlib.contextmanager
def open_destination(path: Path, manifest: Manifest, *, force: bool) -> Iterator[Destination]:
    with contextlib.ExitStack() as stack:
        with writing_to(path):
            if (
                distributed.is_available()
                and distributed.is_initialized()
                and distributed.get_world_size() > 1
            ):
                destination = _join(path, manifest, force=force)
            else:
                _refuse(check_folder(path, force=True, resume=False), force=force)
                destination = _alone(stack.enter_context(open_folder_writer(path, force=force)), manifest)
        yield destination


def _refuse(present: Snapshot | None, *, force: bool) -> None:
    if present is not None and not force:
        raise NumdiffError(
            f"{present.location} already holds a snapshot: choose another folder, or pass force=True"
        )


def _alone(writer: FolderWriter, manifest: Manifest) -> Destination:
    def close(manifest: Manifest, whole: bool) -> None:
        if whole:
            writer.finish(replace(manifest, planned=len(manifest.cases)))
        else:
            writer.begin(manifest, manifest.cases)

    writer.begin(manifest, [])
    return Destination(writer.root, None, close)


def _join(path: Path, manifest: Manifest, *, force: bool) -> Destination:
    """The first rank to come begins the snapshot, and the last to finish completes it. No rank waits for another."""
    root, rank, ranks = path.resolve(), distributed.get_rank(), distributed.get_world_size()
    identity = _shared_id(root)
    root.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(root / ".lock")
    with lock:
        folder = _working_folder(path, identity, force=force)
        writer, present = FolderWriter(root, folder, None), check_folder(folder, force=True, resume=False)
        if present is None or present.manifest.id != identity:
            waiting = {"ranks": ranks, "missing_ranks": list(range(ranks))}
            writer.begin(replace(manifest, id=identity, request=manifest.request | waiting), [])
            _delete_files(folder, present.manifest.cases if present else [])

    def close(own: Manifest, whole: bool) -> None:
        with lock:
            shared = check_folder(folder, force=True, resume=False)
            if shared is None or shared.manifest.id != identity:
                raise NumdiffError(f"{path} was replaced while rank {rank} was recording to it")
            merged = _merged(shared.manifest, own, rank if whole else None)
            if merged.request["missing_ranks"]:
                writer.begin(merged, merged.cases)
            else:
                writer.finish(replace(merged, planned=len(merged.cases)))

    return Destination(folder, rank, close)


def _working_folder(path: Path, identity: str, *, force: bool) -> Path:
    """Beside a snapshot that is to be replaced, which stays until the last rank has finished."""
    root, present = path.resolve(), check_folder(path, force=True, resume=False)
    if present is None or present.manifest.id == identity:
        return root
    _refuse(present, force=force)
    if os.path.ismount(root):
        raise NumdiffError(f"{path} is a mount point, so it cannot be replaced: record into a folder in it")
    (staging := root.with_name(f".{root.name}.numdiff-new")).mkdir(exist_ok=True)
    return staging


def _shared_id(root: Path) -> str:
    """The same on every rank, and never that of an earlier job, whose parts must not count for this one."""
    _recorded[root] += 1
    store = distributed.distributed_c10d._get_default_store()
    job = store.compare_set("numdiff.record", "", uuid.uuid4().hex).decode()
    return uuid.uuid5(uuid.UUID(job), str(_recorded[root])).hex


def _merged(shared: Manifest, own: Manifest, finished: int | None) -> Manifest:
    cases = sorted([*shared.cases, *own.cases], key=lambda case: int(case.params["rank"]))
    idle = dict.fromkeys([*shared.request.get("never_called", []), *own.request["never_called"]])
    called = {case.kernel for case in cases}
    request = shared.request | {
        "missing_ranks": [rank for rank in shared.request["missing_ranks"] if rank != finished],
        "never_called": [name for name in idle if name not in called],
    }
    environment = own.environment if finished == 0 or not shared.environment else shared.environment
    return replace(shared, cases=cases, request=request, environment=environment)


def _delete_files(root: Path, cases: list[Case]) -> None:
    for file in set().union(*map(files_of, cases)):
        (root / file).unlink(missing_ok=True)
        for folder in list(Path(file).parents)[:-1]:
            with contextlib.suppress(OSError):
                (root / folder).rmdir()
