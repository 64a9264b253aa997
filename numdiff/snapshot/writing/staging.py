"""Replacing a snapshot with a successor that is built in a hidden folder beside it, and clearing up afterwards.

The staging folder names the very snapshot that it is to replace, and is of no use once that is gone or changed.
The user's own files are linked into it before the two folders are swapped, so they are never out of their place.
Whatever step a kill interrupts, ``clear_leftovers`` can tell what remains from the folders alone.
"""

import contextlib
import ctypes
import filecmp
import os
import re
import shutil
import stat
import sys
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from numdiff.errors import NumdiffError
from numdiff.snapshot.manifest import JOURNAL, MANIFEST, Manifest
from numdiff.snapshot.reader import read_snapshot
from numdiff.snapshot.storage.folder import LocalFolder
from numdiff.snapshot.writing.own_files import (
    LOCK,
    NEXT_MANIFEST,
    PREDECESSOR,
    is_named_like_ours,
    listed_files,
)

_RECORDS = (JOURNAL, MANIFEST, PREDECESSOR)  # These say whose the other files are, so they are deleted last.


def staging_folder(target: Path) -> Path:
    """Return the folder in which the successor of the snapshot at ``target`` is built."""
    return target.with_name(f".{target.name}.numdiff-new")


def begin_staging(target: Path) -> Path:
    """Make an empty staging folder for the snapshot that is now at ``target``, and return it."""
    discard_staging(target)
    staging = staging_folder(target)
    staging.mkdir(exist_ok=True)
    (staging / PREDECESSOR).write_text(_identity(target))
    return staging


def discard_staging(target: Path) -> None:
    """Delete an unfinished successor. The user's files in it are only links to those in ``target``."""
    staging = staging_folder(target)
    if (staging / PREDECESSOR).exists():
        _delete_files(staging, files_in(staging))


def is_staged(target: Path) -> bool:
    """Return whether a successor was begun for the snapshot that is now at ``target``."""
    return _succeeds(staging_folder(target), target)


def _succeeds(staging: Path, folder: Path) -> bool:
    try:
        return (staging / PREDECESSOR).read_text() == _identity(folder)
    except OSError:
        return False


def _identity(folder: Path) -> str:
    """Return a text that changes when the manifest is rewritten, or is deleted and restored from a copy."""
    status = (folder / MANIFEST).stat()
    return f"{status.st_ino} {status.st_ctime_ns}"


def swap_in(target: Path, manifest: Manifest) -> None:
    """Put the finished successor, which ``manifest`` describes, in the place of the snapshot at ``target``."""
    staging, listed = staging_folder(target), listed_files(manifest.cases) - {LOCK}
    _delete_files(staging, [file for file in files_in(staging) if file not in listed])
    for file in files_in(staging):  # On the disk before the only other copy goes.
        with open(staging / file, "rb") as written:
            os.fsync(written.fileno())
    # With the same lock file in both folders, the lock holds through the swap.
    for file in (LOCK, *_users_files(target, empty_folders=True)):
        _carry(file, target, staging)
    shutil.copymode(target, staging)
    if not _exchange_folders(staging, target):
        target.rename(_fresh_retired_folder(target))
        try:
            staging.rename(target)
        finally:
            finish_cut_swap(target)


def _exchange_folders(first: Path, second: Path) -> bool:
    """Swap two folders in one step if the system can, so that no kill leaves the name without a snapshot."""
    if sys.platform == "win32":
        return False
    library, paths = ctypes.CDLL(None), (os.fsencode(first), os.fsencode(second))
    here, exchange = -100, 2  # AT_FDCWD; RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS.
    if hasattr(library, "renameat2"):
        return library.renameat2(here, paths[0], here, paths[1], exchange) == 0
    return hasattr(library, "renamex_np") and library.renamex_np(*paths, exchange) == 0


def finish_cut_swap(target: Path) -> None:
    """Where a swap takes two renames and was interrupted between them, make the second."""
    staging = staging_folder(target)
    cut = staging.exists() and not target.exists()
    if cut and any(_succeeds(staging, retired) for retired in _retired_folders(target)):
        staging.rename(target)


def _fresh_retired_folder(target: Path) -> Path:
    return target.with_name(f".{target.name}.numdiff-old-{uuid.uuid4().hex[:8]}")


def _retired_folders(target: Path) -> list[Path]:
    pattern = re.compile(re.escape(f".{target.name}.numdiff-old-") + "[0-9a-f]{8}")
    return [target.with_name(name) for name in os.listdir(target.parent) if pattern.fullmatch(name)]


def clear_leftovers(target: Path) -> None:
    """Delete what earlier writes left in and beside ``target``, except a successor that can still be finished.

    The caller holds the lock. What cannot be deleted now is left for the next time.
    """
    with contextlib.suppress(OSError):
        for name in (PREDECESSOR, NEXT_MANIFEST):
            (target / name).unlink(missing_ok=True)
        if not is_staged(target):
            discard_staging(target)
            if (staging := staging_folder(target)).is_dir():  # After a swap, the old snapshot has this name.
                staging.rename(_fresh_retired_folder(target))
        for retired in _retired_folders(target):
            _remove_retired(retired, target)


def _remove_retired(retired: Path, target: Path) -> None:
    """Delete a replaced snapshot, once every file of the user's in it is in ``target`` too."""
    users = set(_users_files(retired, empty_folders=False))
    if (target / MANIFEST).exists():  # Without a snapshot there, they would be in the way of the next one.
        for file in sorted(users):
            _carry(file, retired, target)
        users = set()
    _delete_files(retired, [file for file in files_in(retired) if file not in users])


def files_in(folder: Path, *, empty_folders: bool = False) -> Iterator[str]:
    """Yield the relative path of each file below a folder. A link counts as a file, and is not followed."""
    for parent, folders, names in os.walk(folder):
        relative = Path(parent).relative_to(folder)
        links = [name for name in folders if Path(parent, name).is_symlink()]
        yield from ((relative / name).as_posix() for name in (*names, *links))
        if empty_folders and not folders and not names:
            yield relative.as_posix()


def _users_files(folder: Path, *, empty_folders: bool) -> list[str]:
    try:
        manifest = read_snapshot(LocalFolder(str(folder)), str(folder)).manifest
        listed, whole = listed_files(manifest.cases), manifest.complete
    except NumdiffError:
        listed, whole = listed_files([]), False
    return [
        file
        for file in files_in(folder, empty_folders=empty_folders and whole)
        if file not in listed and not is_named_like_ours(file, interrupted=not whole)
    ]


def _carry(file: str, origin: Path, destination: Path) -> None:
    """Give ``destination`` a file that ``origin`` has. If other content has its name there, it gets ``.old`` added."""
    for name in Path(file).parts:
        origin, destination = origin / name, destination / name
        while os.path.lexists(destination) and not _is_same(origin, destination):
            destination = destination.with_name(f"{destination.name}.old")
        if os.path.lexists(destination):
            continue
        if origin.is_symlink():
            destination.symlink_to(os.readlink(origin))
        elif origin.is_dir():
            destination.mkdir()
            destination.chmod(origin.stat().st_mode | stat.S_IRWXU)
        elif origin.exists():
            link_or_copy(origin, destination)


def _is_same(first: Path, second: Path) -> bool:
    if first.is_symlink() or second.is_symlink():
        return first.is_symlink() and second.is_symlink() and os.readlink(first) == os.readlink(second)
    return (first.is_dir() and second.is_dir()) or first.samefile(second) or filecmp.cmp(first, second)


def link_or_copy(source: Path, destination: Path) -> None:
    """Hard-link a file where that is possible, which takes no time and no room."""
    try:
        os.link(source.resolve(), destination)
    except OSError:
        shutil.copy2(source, destination)


def _delete_files(folder: Path, files: Iterable[str]) -> None:
    """Delete files of a hidden folder, and then each folder that is empty, itself included."""
    for file in sorted(files, key=lambda file: _RECORDS.index(file) if file in _RECORDS else -1):
        try:
            (folder / file).unlink()
        except PermissionError:  # Its folder may be read-only.
            (folder / file).parent.chmod(stat.S_IRWXU)
            (folder / file).unlink()
    for parent, _, _ in os.walk(folder, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(parent)
