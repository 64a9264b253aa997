"""Opening the folder that a recording goes to. It belongs to one process, or the ranks of a job share it."""

import contextlib
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch.distributed as distributed

from numdiff.compat import torch_private
from numdiff.errors import NumdiffError
from numdiff.recording.ranks import world_size
from numdiff.recording.tensor_store import writing_to
from numdiff.snapshot.manifest import Manifest
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.writing.local import FolderWriter, SharedFolderWriter, check_folder, open_folder_writer

# How often this rank has recorded to a folder of each name. Ranks may reach one folder by different paths.
_recorded: Counter[str] = Counter()


@dataclass(frozen=True)
class RecordingTarget:
    """An open folder for one process's part of a recording."""

    root: Path
    rank: int | None  # None outside a distributed job.
    # Is given the manifest with this process's cases, and whether the block ran to its end.
    close: Callable[[Manifest, bool], None]


@contextlib.contextmanager
def open_target(path: Path, manifest: Manifest, *, force: bool) -> Iterator[RecordingTarget]:
    """Begin a recording at ``path``, alone or as one rank of the running job."""
    with contextlib.ExitStack() as stack:
        with writing_to(path):
            if world_size() > 1:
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


def _alone(writer: FolderWriter, manifest: Manifest) -> RecordingTarget:
    def close(manifest: Manifest, whole: bool) -> None:
        if whole:
            writer.finish(replace(manifest, planned=len(manifest.cases)))
        else:
            writer.begin(manifest, manifest.cases)

    writer.begin(manifest, [])
    return RecordingTarget(writer.root, None, close)


def _join(path: Path, manifest: Manifest, *, force: bool) -> RecordingTarget:
    """Return the destination of one rank of a distributed job, whose ranks all write one snapshot."""
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    request = manifest.request | {"ranks": ranks, "missing_ranks": list(range(ranks)), "placements": True}
    shared = replace(manifest, id=_shared_id(path.resolve().name), request=request)
    writer = SharedFolderWriter(path, shared, require_free=partial(_refuse, force=force))

    def close(own: Manifest, whole: bool) -> None:
        writer.update(lambda shared: _merged(shared, own, rank if whole else None))

    return RecordingTarget(writer.root, rank, close)


def _shared_id(name: str) -> str:
    """Return an id that every rank of this job agrees on, and that no other recording has."""
    _recorded[name] += 1
    store = torch_private.default_store()
    job = store.compare_set("numdiff.record", "", uuid.uuid4().hex).decode()
    return uuid.uuid5(uuid.UUID(job), f"{name!a}/{_recorded[name]}").hex


def _merged(shared: Manifest, own: Manifest, finished: int | None) -> Manifest:
    cases = sorted([*shared.cases, *own.cases], key=lambda case: int(case.params["rank"]))
    idle = dict.fromkeys([*shared.request.get("never_called", []), *own.request["never_called"]])
    called = {case.kernel for case in cases}
    request = shared.request | {
        "missing_ranks": [rank for rank in shared.request["missing_ranks"] if rank != finished],
        "never_called": [name for name in idle if name not in called],
    }
    environment = own.environment if finished == 0 or not shared.environment else shared.environment
    complete = not request["missing_ranks"]
    planned = len(cases) if complete else None
    return replace(
        shared, cases=cases, request=request, environment=environment, complete=complete, planned=planned
    )
