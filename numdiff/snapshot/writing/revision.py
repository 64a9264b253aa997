"""Replacing a baseline with a revised one in a single step, for ``numdiff accept``.

A folder's successor is built beside it, and the two are swapped. A store cannot swap folders, so there the
changed cases get folders of their own, and the one write of the manifest brings them all in.
"""

import contextlib
import re
import tempfile
import uuid
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from numdiff.arrays import Array
from numdiff.errors import NumdiffError
from numdiff.snapshot.ids import FileNames
from numdiff.snapshot.manifest import (
    CODE,
    MANIFEST,
    Case,
    Entry,
    Manifest,
    entries_of,
    files_of,
    map_entries,
    texts_of,
)
from numdiff.snapshot.reader import Snapshot, read_snapshot
from numdiff.snapshot.storage.connection import Connection, TransferError
from numdiff.snapshot.storage.folder import Folder, LocalFolder, copy_files
from numdiff.snapshot.storage.remote import RemoteFolder
from numdiff.snapshot.storage.safetensors_io import write_tensors
from numdiff.snapshot.writing.local import open_folder_writer, tidy_folder, write_manifest
from numdiff.snapshot.writing.own_files import is_named_like_ours, is_shared
from numdiff.snapshot.writing.staging import link_or_copy


def revise_snapshot(old: Snapshot, new: Snapshot, manifest: Manifest) -> Manifest:
    """Replace ``old`` by ``manifest``, whose entries come from both snapshots. Return it with their new locations."""
    try:
        if isinstance(old.folder, RemoteFolder):
            with tempfile.TemporaryDirectory(prefix="numdiff-") as spool:
                return _revise_url(_CaseRewriter(old, new, Path(spool)), manifest, old.folder.connection)
        return _revise_folder(old, new, manifest)
    except OSError as error:
        raise NumdiffError(f"cannot write to {old.location}: {error.strerror or error}") from None


def tidy_baseline(old: Snapshot) -> None:
    """Clear what an interrupted accept left beside a folder. At a URL, the next revision does."""
    if isinstance(old.folder, LocalFolder):
        tidy_folder(Path(old.folder.root))


class _CaseRewriter:
    """Writes the changed cases under ``root``."""

    def __init__(self, old: Snapshot, new: Snapshot, root: Path) -> None:
        self.old, self._new, self.root = old, new, root
        self.old_files = set().union(*map(files_of, old.manifest.cases))
        self._untouched = set(map(id, old.manifest.cases))
        self._old_entries = {id(entry) for case in old.manifest.cases for entry in entries_of(case)}
        self._folders = {case.id: _folder(case) for case in old.manifest.cases}
        self._taken = {folder.casefold() for folder in self._folders.values() if folder}

    def add(self, case: Case, *, mark: str = "") -> Case:
        """Write one case unless it is unchanged. A ``mark`` gives it a new folder, so it overwrites none of old's
        files.
        """
        if id(case) in self._untouched:
            return case
        texts = {f"{CODE}/{name}" for name in texts_of(case)}
        copy_files(self._new.folder, texts - self.old_files, self.root)
        folder = self._folders.get(case.id) or self._fresh_folder(case)
        return self._write(replace(case, trace=None), _with_version(folder, mark))

    def _fresh_folder(self, case: Case) -> str:
        folder = _folder(case) or f"{FileNames()[case.kernel]}/{FileNames()[case.key]}"
        while folder.casefold() in self._taken:
            folder += "~"
        self._taken.add(folder.casefold())
        return folder

    def _write(self, case: Case, folder: str) -> Case:
        files: dict[str, dict[str, Array]] = defaultdict(dict)
        names = FileNames()

        def relocate(entry: Entry) -> Entry:
            if is_shared(entry.file) and id(entry) in self._old_entries:
                return entry
            file = f"{folder}/{names[entry.file.rpartition('/')[2]]}"
            while entry.key in files[file]:  # Two captures gave two backends the same file.
                file = file.removesuffix(".safetensors") + "~.safetensors"
            source = self.old if id(entry) in self._old_entries else self._new
            files[file][entry.key] = source.store.array(entry)
            return replace(entry, file=file, stored_axes=None)

        case = map_entries(case, relocate)
        for file, arrays in files.items():
            write_tensors(self.root / file, arrays)
        return case


def _folder(case: Case) -> str | None:
    return next(
        (entry.file.rpartition("/")[0] for entry in entries_of(case) if not is_shared(entry.file)), None
    )


def _with_version(folder: str, mark: str) -> str:
    return f"{_without_version(folder)}~v{mark}" if mark else folder


def _without_version(folder: str) -> str:
    return re.sub(r"~v[0-9a-f]{8}$", "", folder)


def _revise_folder(old: Snapshot, new: Snapshot, manifest: Manifest) -> Manifest:
    path = Path(old.folder.describe(""))
    with open_folder_writer(path, force=True) as writer:
        _require_unchanged(old, old.folder)
        rewriter = _CaseRewriter(old, new, writer.root)
        manifest = replace(manifest, cases=list(map(rewriter.add, manifest.cases)))
        for file in set().union(*map(files_of, manifest.cases)):
            if not (writer.root / file).exists():
                (writer.root / file).parent.mkdir(parents=True, exist_ok=True)
                link_or_copy(path / file, writer.root / file)
        writer.finish(manifest)
    return manifest


def _revise_url(builder: _CaseRewriter, manifest: Manifest, store: Connection) -> Manifest:
    cases = []
    for case in manifest.cases:
        cases.append(builder.add(case, mark=uuid.uuid4().hex[:8]))
        for file in list(LocalFolder(str(builder.root)).files()):
            store.upload(file, builder.root / file)
            (builder.root / file).unlink()
    manifest = replace(manifest, cases=cases)
    write_manifest(builder.root, manifest)
    unneeded = builder.old_files.union(_leftovers(store, cases)).difference(*map(files_of, cases))
    _require_unchanged(builder.old, RemoteFolder(store.url))  # A store has no lock, so as late as can be.
    store.upload(MANIFEST, builder.root / MANIFEST)
    with contextlib.suppress(TransferError):  # The baseline is whole, also without the right to delete.
        for file in unneeded:
            store.remove(file)
    return manifest


def _leftovers(store: Connection, cases: list[Case]) -> set[str]:
    """Return the files at a URL that an interrupted revision may have uploaded, or may have failed to delete."""
    folders = {CODE, *(_without_version(_folder(case) or "") for case in cases)}
    return {
        file
        for file in store.sizes("", below=True)
        if is_named_like_ours(file, interrupted=True) and _without_version(file.rpartition("/")[0]) in folders
    }


def _require_unchanged(old: Snapshot, folder: Folder) -> None:
    if read_snapshot(folder, old.location).manifest != old.manifest:
        raise NumdiffError(f"{old.location} changed while it was being read: run the command again")
