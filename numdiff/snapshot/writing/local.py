"""Writing a snapshot to a folder, under a lock, so that an interruption loses nothing.

The manifest comes first and says that it is incomplete. Each case is appended to a journal once its files are
written. The whole manifest then takes the first one's place. A snapshot that replaces another is built in a
staging folder beside it, and the two are swapped at the end.
"""

import contextlib
import json
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import filelock

from numdiff import __version__
from numdiff.errors import NumdiffError, UnfinishedError
from numdiff.snapshot.manifest import FORMAT, JOURNAL, MANIFEST, Case, Manifest
from numdiff.snapshot.reader import Snapshot, read_snapshot
from numdiff.snapshot.serde import dumps, to_json
from numdiff.snapshot.sources import joined_sources
from numdiff.snapshot.storage.folder import LocalFolder, atomic_file
from numdiff.snapshot.writing import staging
from numdiff.snapshot.writing.own_files import (
    LOCK,
    NEXT_MANIFEST,
    WORKING_FILES,
    is_named_like_ours,
    listed_files,
)

_LITTER = (".DS_Store", ".gitkeep", "lost+found")  # With only these, a folder is still empty.


def new_manifest(**fields: Any) -> Manifest:
    """Return an incomplete manifest with a fresh id and the present time."""
    created = datetime.now(timezone.utc).isoformat(timespec="seconds")
    return Manifest(
        FORMAT, complete=False, id=uuid.uuid4().hex, created=created, numdiff=__version__, **fields
    )


class FolderWriter:
    """The ``SnapshotWriter`` for a folder. ``open_folder_writer`` makes it."""

    def __init__(self, target: Path, root: Path, earlier: Snapshot | None) -> None:
        self.root = root
        self.earlier = earlier  # What is being resumed.
        self._target = target
        self._lock = threading.Lock()
        self._begun: Manifest

    def begin(self, manifest: Manifest, kept: list[Case]) -> None:
        """Write the incomplete manifest. ``kept`` are the cases of an earlier attempt that need not run again."""
        _replace_file(self.root / JOURNAL, "".join(f"{dumps(case)}\n" for case in kept))
        self._begun = replace(manifest, complete=False, cases=[])
        write_manifest(self.root, self._begun)

    def add(self, case: Case) -> None:
        with self._lock, open(self.root / JOURNAL, "a", encoding="ascii") as journal:
            if (sources := joined_sources(self._begun.sources, case.sources)) != self._begun.sources:
                write_manifest(self.root, begun := replace(self._begun, sources=sources))
                self._begun = begun
            journal.write(f"{dumps(replace(case, sources={}))}\n")

    def finish(self, manifest: Manifest) -> None:
        if self.earlier is not None and self.root == self._target:
            _delete_superseded(self.root, self.earlier.manifest, manifest)
        write_manifest(self.root, replace(manifest, complete=True))
        (self.root / JOURNAL).unlink(missing_ok=True)
        if self.root != self._target:
            staging.swap_in(self._target, manifest)


def _delete_superseded(root: Path, earlier: Manifest, manifest: Manifest) -> None:
    """Delete the files of an earlier attempt in the same folder that the finished snapshot does not need."""
    was, now = listed_files(earlier.cases), listed_files(manifest.cases)
    for file in set(staging.files_in(root)) - now:
        if file in was or is_named_like_ours(file, interrupted=not earlier.complete):
            (root / file).unlink()
            with contextlib.suppress(OSError):
                os.removedirs((root / file).parent)  # It stops at ``root``, which holds the manifest.


def write_manifest(root: Path, manifest: Manifest) -> None:
    """Write a manifest with one case on each line, which is quick and lets a diff show which cases changed."""
    head = json.dumps(to_json(replace(manifest, cases=[])), indent=1, allow_nan=False).removesuffix("\n}")
    cases = ",\n".join(f"  {dumps(case)}" for case in manifest.cases)
    _replace_file(root / MANIFEST, f'{head},\n "cases": [\n{cases}\n ]\n}}\n')


def _replace_file(path: Path, text: str) -> None:
    with atomic_file(path, NEXT_MANIFEST) as file:
        file.write(text.encode("ascii"))
        file.flush()
        os.fsync(file.fileno())


def check_folder(path: Path, *, force: bool, resume: bool) -> Snapshot | None:
    """Return the snapshot at ``path``, if there is one. Raise unless ``open_folder_writer`` may write there."""
    staging.finish_cut_swap(path.resolve())
    if path.exists() and not path.is_dir():
        raise NumdiffError(f"{path} is a file: a snapshot needs a folder")
    names = set(os.listdir(path) if path.exists() else ()).difference(WORKING_FILES, _LITTER)
    if not names or (names == {JOURNAL} and not (path / JOURNAL).stat().st_size):
        return None
    try:
        snapshot = read_snapshot(LocalFolder(str(path)), str(path))
    except NumdiffError as error:
        why = f" ({error})" if MANIFEST in names else ""
        raise NumdiffError(f"{path} is not empty and is not a snapshot{why}: choose another folder") from None
    if not force and not resume:
        if snapshot.manifest.complete:
            raise NumdiffError(
                f"{path} already holds a snapshot: choose another folder, or replace it with --force"
            )
        raise UnfinishedError(
            f"{path} holds an incomplete snapshot, or another capture is writing it:",
            "finish it with --resume, or replace it with --force",
        )
    return snapshot


@contextlib.contextmanager
def open_folder_writer(
    path: Path, *, force: bool = False, resume: bool = False, resumable: bool = False
) -> Iterator[FolderWriter]:
    """Lock the folder and yield its writer. Raises ``OSError`` where the file system refuses.

    If the block does not finish a replacement, its files are kept only if the command is ``resumable``.
    """
    check_folder(path, force=force, resume=resume)
    path.mkdir(parents=True, exist_ok=True)
    target = path.resolve()
    with _lock_folder(target, path):
        present = check_folder(path, force=force, resume=resume)  # Again, now that nobody else can write.
        staging.clear_leftovers(target)
        try:
            staged = _staged(target) if resume else None
            if staged is not None and staged.manifest.kind == "capture" and not staged.manifest.accepts:
                yield FolderWriter(target, staging.staging_folder(target), staged)
            elif present is None or (resume and not (force and present.manifest.complete)):
                yield FolderWriter(target, target, present)
            else:
                _require_replaceable(target, path, "capture")
                yield FolderWriter(target, staging.begin_staging(target), None)
        finally:
            staging.clear_leftovers(target)
            if not resumable:
                staging.discard_staging(target)


def tidy_folder(path: Path) -> None:
    """Clear what an interrupted command left in and beside a snapshot, unless it is in use or read-only."""
    with contextlib.suppress(OSError, NumdiffError), _lock_folder(target := path.resolve(), path):
        staging.clear_leftovers(target)


def _staged(target: Path) -> Snapshot | None:
    """Return the successor that was begun for the snapshot at ``target``, if it got as far as a manifest."""
    root = staging.staging_folder(target)
    if not staging.is_staged(target) or not (root / MANIFEST).exists():
        return None
    return read_snapshot(LocalFolder(str(root)), str(root))


class SharedFolderWriter:
    """Writes one snapshot together with other processes that share the folder, as the ranks of a job do.

    The first process to come begins the snapshot, and the last to finish completes it. None waits for another.
    They recognise their snapshot by ``manifest.id``. One that is being replaced stays until the new one is whole.
    """

    def __init__(self, path: Path, manifest: Manifest, *, require_free: Callable[[Snapshot], None]) -> None:
        """``require_free`` is given any other snapshot that is at ``path``, and raises unless it may be replaced."""
        self._path, self._id, self._target = path, manifest.id, path.resolve()
        staging.finish_cut_swap(self._target)
        self._target.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(self._target / LOCK)
        with self._lock:
            present = check_folder(path, force=True, resume=False)
            self.root, begun = self._target, present
            if present is not None and present.manifest.id != self._id:
                require_free(present)
                _require_replaceable(self._target, path, "record")
                self.root, begun = staging.staging_folder(self._target), _staged(self._target)
            self._writer = FolderWriter(self._target, self.root, None)
            if begun is None or begun.manifest.id != self._id:
                staging.clear_leftovers(self._target)
                if present is not None:
                    staging.begin_staging(self._target)
                self._writer.begin(manifest, [])

    def update(self, change: Callable[[Manifest], Manifest]) -> None:
        """Apply ``change`` to the shared manifest. If that makes it ``complete``, finish the snapshot."""
        with self._lock:
            in_place = self.root == self._target
            shared = check_folder(self.root, force=True, resume=False) if in_place else _staged(self._target)
            if shared is None or shared.manifest.id != self._id:
                raise NumdiffError(f"{self._path} was replaced while this process was recording to it")
            manifest = change(shared.manifest)
            if manifest.complete:
                self._writer.finish(manifest)
                staging.clear_leftovers(self._target)
                (self._target / LOCK).unlink(missing_ok=True)
            else:
                self._writer.begin(manifest, manifest.cases)


def _require_replaceable(target: Path, shown: Path, verb: str) -> None:
    if os.path.ismount(target):
        raise NumdiffError(f"{shown} is a mount point, so it cannot be replaced: {verb} into a folder in it")


@contextlib.contextmanager
def _lock_folder(folder: Path, shown: Path) -> Iterator[None]:
    """Hold the folder's lock. The system drops it when the process ends, so a kill leaves none behind."""
    lock = filelock.FileLock(folder / LOCK, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise NumdiffError(
            f"another capture is writing to {shown}: wait for it, or choose another folder"
        ) from None
    try:
        yield
    finally:
        (folder / LOCK).unlink(missing_ok=True)
        lock.release()
