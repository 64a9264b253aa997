"""Writing a snapshot to a folder, under a lock, so that an interruption loses nothing.

The manifest comes first and says that it is incomplete. Each case is appended to a journal once its files are
written. The whole manifest then takes the first one's place. A snapshot that replaces another is built in a
folder beside it, and the two are swapped at the end.
"""

import contextlib
import ctypes
import json
import os
import re
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import filelock

from numdiff import __version__
from numdiff.errors import NumdiffError
from numdiff.snapshot.manifest import CODE, FORMAT, JOURNAL, MANIFEST, Case, Manifest, files_of
from numdiff.snapshot.reader import Snapshot, read_snapshot
from numdiff.snapshot.serde import dumps, to_json
from numdiff.snapshot.storage.folder import LocalFolder, atomic_file

_LOCK = ".lock"
_NEXT_MANIFEST = f".{MANIFEST}.next"
_OWN_FILES = (_LOCK, _NEXT_MANIFEST)
_LITTER = (".DS_Store", ".gitkeep", "lost+found")  # With only these, a folder is still empty.
_UNLISTED_FILE = re.compile(r"[^/]+/[^/]+/([^/]+\.safetensors|\.tmp\w+|trace\.json)")
_TEXT = re.compile(
    rf"{CODE}/([0-9a-f]{{20}}\.(py|ptx)|\.tmp\w+)"
)  # One that no case lists must not outlive --no-code.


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

    def begin(self, manifest: Manifest, kept: list[Case]) -> None:
        """Write the incomplete manifest. ``kept`` are the cases of an earlier attempt that need not run again."""
        _replace_file(self.root / JOURNAL, "".join(f"{dumps(case)}\n" for case in kept))
        write_manifest(self.root, replace(manifest, complete=False, cases=[]))

    def add(self, case: Case) -> None:
        with self._lock, open(self.root / JOURNAL, "a", encoding="ascii") as journal:
            journal.write(f"{dumps(case)}\n")

    def finish(self, manifest: Manifest) -> None:
        write_manifest(self.root, replace(manifest, complete=True))
        (self.root / JOURNAL).unlink(missing_ok=True)
        if self.root != self._target:
            _swap(self.root, self._target)


def write_manifest(root: Path, manifest: Manifest) -> None:
    """Write a manifest with one case on each line, which is quick and lets a diff show which cases changed."""
    head = json.dumps(to_json(replace(manifest, cases=[])), indent=1, allow_nan=False).removesuffix("\n}")
    cases = ",\n".join(f"  {dumps(case)}" for case in manifest.cases)
    _replace_file(root / MANIFEST, f'{head},\n "cases": [\n{cases}\n ]\n}}\n')


def _replace_file(path: Path, text: str) -> None:
    with atomic_file(path, _NEXT_MANIFEST) as file:
        file.write(text.encode("ascii"))
        file.flush()
        os.fsync(file.fileno())


def check_folder(path: Path, *, force: bool, resume: bool) -> Snapshot | None:
    """Return the snapshot at ``path``, if there is one. Raise unless ``open_folder_writer`` may write there."""
    if path.exists() and not path.is_dir():
        raise NumdiffError(f"{path} is a file: a snapshot needs a folder")
    names = set(os.listdir(path) if path.exists() else ()).difference(_OWN_FILES, _LITTER)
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
        raise NumdiffError(
            f"{path} holds an incomplete snapshot, or another capture is writing it: "
            "finish it with --resume, or replace it with --force"
        )
    return snapshot


@contextlib.contextmanager
def open_folder_writer(path: Path, *, force: bool = False, resume: bool = False) -> Iterator[FolderWriter]:
    """Lock the folder and yield its writer. Raises ``OSError`` where the file system refuses."""
    check_folder(path, force=force, resume=resume)
    path.mkdir(parents=True, exist_ok=True)
    target = path.resolve()
    staging = _staging_folder(target)
    with _lock_folder(target, path):
        present = check_folder(path, force=force, resume=resume)  # Again, now that nobody else can write.
        staged = check_folder(staging, force=True, resume=True)
        if resume and staged is not None:
            yield FolderWriter(target, staging, staged)
        elif present is None or (resume and not (force and present.manifest.complete)):
            yield FolderWriter(target, target, present)
        else:
            _require_replaceable(target, path, "capture")
            if staged is not None:
                _remove(staging, keeping_in=None)
            staging.mkdir(exist_ok=True)
            yield FolderWriter(target, staging, None)


class SharedFolderWriter:
    """Writes one snapshot together with other processes that share the folder, as the ranks of a job do.

    The first process to come begins the snapshot, and the last to finish completes it. None waits for another.
    They recognise their snapshot by ``manifest.id``. One that is being replaced stays until the new one is whole.
    """

    def __init__(self, path: Path, manifest: Manifest, *, require_free: Callable[[Snapshot], None]) -> None:
        """``require_free`` is given any other snapshot that is at ``path``, and raises unless it may be replaced."""
        self._path, self._id, target = path, manifest.id, path.resolve()
        target.mkdir(parents=True, exist_ok=True)
        self._lock, self.root = filelock.FileLock(target / _LOCK), target
        with self._lock:
            present = check_folder(path, force=True, resume=False)
            if present is not None and present.manifest.id != self._id:
                require_free(present)
                _require_replaceable(target, path, "record")
                self.root = _staging_folder(target)
                self.root.mkdir(exist_ok=True)
            self._writer, begun = (
                FolderWriter(target, self.root, None),
                check_folder(self.root, force=True, resume=False),
            )
            if begun is None or begun.manifest.id != self._id:
                self._writer.begin(manifest, [])
                _delete_files(self.root, begun.manifest.cases if begun else [])

    def update(self, change: Callable[[Manifest], Manifest]) -> None:
        """Apply ``change`` to the shared manifest. If that makes it ``complete``, finish the snapshot."""
        with self._lock:
            shared = check_folder(self.root, force=True, resume=False)
            if shared is None or shared.manifest.id != self._id:
                raise NumdiffError(f"{self._path} was replaced while this process was recording to it")
            manifest = change(shared.manifest)
            if manifest.complete:
                self._writer.finish(manifest)
            else:
                self._writer.begin(manifest, manifest.cases)


def _delete_files(root: Path, cases: list[Case]) -> None:
    for file in set().union(*map(files_of, cases)):
        (root / file).unlink(missing_ok=True)
        for folder in list(Path(file).parents)[:-1]:
            with contextlib.suppress(OSError):
                (root / folder).rmdir()


def _staging_folder(target: Path) -> Path:
    """Return the folder beside a snapshot in which its successor is built."""
    return target.with_name(f".{target.name}.numdiff-new")


def _require_replaceable(target: Path, shown: Path, verb: str) -> None:
    if os.path.ismount(target):
        raise NumdiffError(f"{shown} is a mount point, so it cannot be replaced: {verb} into a folder in it")


@contextlib.contextmanager
def _lock_folder(folder: Path, shown: Path) -> Iterator[None]:
    """Hold the folder's lock. The system drops it when the process ends, so a kill leaves none behind."""
    lock = filelock.FileLock(folder / _LOCK, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise NumdiffError(
            f"another capture is writing to {shown}: wait for it, or choose another folder"
        ) from None
    try:
        yield
    finally:
        (folder / _LOCK).unlink(missing_ok=True)
        lock.release()


def _swap(staging: Path, target: Path) -> None:
    for file in LocalFolder(str(staging)).files():  # On the disk before the only other copy goes.
        with open(staging / file, "rb") as written:
            os.fsync(written.fileno())
    retired = target.with_name(f".{target.name}.numdiff-old-{uuid.uuid4().hex[:8]}")
    staging.chmod(target.stat().st_mode)
    if _exchange_folders(staging, target):
        staging.rename(retired)
    else:
        target.rename(retired)
        staging.rename(target)
    _remove(retired, keeping_in=target)


def _exchange_folders(first: Path, second: Path) -> bool:
    """Swap two folders in one step if the system can, so that no kill leaves the name without a snapshot."""
    if sys.platform == "win32":
        return False
    library, paths = ctypes.CDLL(None), (os.fsencode(first), os.fsencode(second))
    here, exchange = -100, 2  # AT_FDCWD; RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS.
    if hasattr(library, "renameat2"):
        return library.renameat2(here, paths[0], here, paths[1], exchange) == 0
    return hasattr(library, "renamex_np") and library.renamex_np(*paths, exchange) == 0


def _remove(folder: Path, *, keeping_in: Path | None) -> None:
    """Delete a snapshot's own files. Any other file in it moves to ``keeping_in``, or stays if that is None."""
    snapshot = check_folder(folder, force=True, resume=True)
    cases = snapshot.manifest.cases if snapshot else []
    own = {MANIFEST, JOURNAL, *_OWN_FILES}.union(*map(files_of, cases))
    interrupted = snapshot is not None and not snapshot.manifest.complete
    for parent, folders, names in os.walk(folder, topdown=False):
        for name in (*names, *(each for each in folders if Path(parent, each).is_symlink())):
            file = Path(parent, name)
            relative = file.relative_to(folder).as_posix()
            if (
                relative in own
                or _TEXT.fullmatch(relative)
                or (interrupted and _UNLISTED_FILE.fullmatch(relative))
            ):
                file.unlink()
            elif keeping_in is not None and not os.path.lexists(keeping_in / relative):
                (keeping_in / relative).parent.mkdir(parents=True, exist_ok=True)
                file.rename(keeping_in / relative)
        with contextlib.suppress(OSError):
            os.rmdir(parent)
