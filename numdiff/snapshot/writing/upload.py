"""Writing a snapshot to a URL. Each case is uploaded as it is finished, and the manifest comes last."""

import contextlib
import json
import tempfile
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from numdiff.errors import NumdiffError, UnfinishedError
from numdiff.snapshot.ids import is_safe_path
from numdiff.snapshot.manifest import CODE, JOURNAL, MANIFEST, Case, Manifest, files_of
from numdiff.snapshot.reader import Snapshot, read_snapshot
from numdiff.snapshot.serde import dumps
from numdiff.snapshot.sources import joined_sources
from numdiff.snapshot.storage.connection import Connection, TransferError
from numdiff.snapshot.storage.folder import LocalFolder, map_in_threads
from numdiff.snapshot.storage.remote import RemoteFolder
from numdiff.snapshot.storage.urls import Url
from numdiff.snapshot.writing.local import write_manifest
from numdiff.snapshot.writing.own_files import is_named_like_ours, is_shared
from numdiff.snapshot.writing.unfinished import (
    CASES,
    OWNER,
    PREDECESSOR,
    REPLACES,
    STAGED,
    START,
    WORK,
    read_unfinished,
    record_path,
)
from numdiff.snapshot.writing.write_errors import cannot_write


@dataclass(frozen=True)
class UploadToken:
    """Holds all that another process needs to upload the files of cases."""

    url: Url
    prefix: str
    owner: str  # The random id of this attempt to write the snapshot.


class CaseUploader:
    """Uploads the files of cases from under ``root``, and then deletes them from the disk."""

    def __init__(self, token: UploadToken, root: Path) -> None:
        self.token, self._root = token, root
        self._store = Connection(token.url)
        # Texts and inputs that cases share, so they stay on the disk and go once.
        self._shared: set[str] = set()

    def is_owner(self) -> bool:
        return self._store.read_small(OWNER) == self.token.owner.encode()

    def require_owner(self) -> None:
        if not self.is_owner():
            raise NumdiffError(f"another capture has begun to write to {self.token.url}, so this one stops")

    def upload(self, case: Case) -> None:
        self.require_owner()
        map_in_threads(self._upload, files_of(case) - self._shared)

    def _upload(self, path: str) -> None:
        self._store.upload(self.token.prefix + path, self._root / path)
        if path.rpartition("/")[0] == CODE or is_shared(path):
            self._shared.add(path)
        else:
            (self._root / path).unlink()


class UrlWriter:
    """The ``SnapshotWriter`` for a URL. ``root`` is a folder on this machine that the files pass through."""

    def __init__(
        self, url: Url, root: Path, earlier: Snapshot | None, replaces: list[str] | None, predecessor: bytes
    ) -> None:
        self.root, self.earlier, self._predecessor = root, earlier, predecessor
        self.token = UploadToken(url, "" if replaces is None else STAGED, uuid.uuid4().hex)
        self._replaces = replaces
        self._store, self._uploader = Connection(url), CaseUploader(self.token, root)
        self._lock = threading.Lock()
        self._begun: Manifest

    def begin(self, manifest: Manifest, kept: list[Case]) -> None:
        self._store.write(OWNER, self.token.owner.encode())
        recorded = set(self._store.sizes(CASES, below=False))
        map_in_threads(self._store.remove, recorded.difference(map(record_path, kept)))
        if self._replaces is not None:
            self._store.write(REPLACES, json.dumps(self._replaces).encode())
        self._write_start(replace(manifest, complete=False, cases=[]))
        self._store.write(PREDECESSOR, self._predecessor)
        map_in_threads(self.record, [case for case in kept if record_path(case) not in recorded])

    def add(self, case: Case) -> None:
        self._uploader.upload(case)
        self.record(case)

    def record(self, case: Case) -> None:
        """Record that a case's files have arrived."""
        with self._lock:
            if (sources := joined_sources(self._begun.sources, case.sources)) != self._begun.sources:
                self._write_start(replace(self._begun, sources=sources))
        self._store.write(record_path(case), dumps(replace(case, sources={})).encode())

    def _write_start(self, manifest: Manifest) -> None:
        self._store.write(START, dumps(manifest).encode())
        self._begun = manifest

    def finish(self, manifest: Manifest) -> None:
        self._uploader.require_owner()
        files = set().union(*map(files_of, manifest.cases))
        sizes = self._store.sizes("", below=True)
        for path in sorted(files):
            if self.token.prefix + path not in sizes:
                raise TransferError(
                    f"{self._store.describe(self.token.prefix + path)} is gone since its upload"
                )
        if self._replaces is not None:  # From here on the new snapshot is the whole one.
            self._store.remove(PREDECESSOR)
            self._store.remove(MANIFEST)
            map_in_threads(lambda path: self._store.copy(STAGED + path, path, sizes[STAGED + path]), files)
            map_in_threads(self._store.remove, set(self._replaces) - files)
        write_manifest(self.root, replace(manifest, complete=True))
        self._store.upload(MANIFEST, self.root / MANIFEST)
        with contextlib.suppress(TransferError):  # The snapshot is whole, also without the right to delete.
            self._store.remove(START)
            unlisted = (path for path in sizes if path not in files)
            map_in_threads(
                self._store.remove, [path for path in unlisted if is_named_like_ours(path, interrupted=False)]
            )
            map_in_threads(self._store.remove, self._store.sizes(WORK, below=True))


@contextlib.contextmanager
def upload_afterwards(url: Url, *, force: bool) -> Iterator[Path]:
    """Yield a folder to write a snapshot in, and upload it if the block ends well. Its cases may share files."""
    check_url(url, force=force, resume=False)
    with tempfile.TemporaryDirectory(prefix="numdiff-", ignore_cleanup_errors=True) as scratch:
        yield (folder := Path(scratch, "snapshot"))
        manifest, store = read_snapshot(LocalFolder(str(folder)), str(url)).manifest, Connection(url)
        try:
            with open_url_writer(url, force=force, resume=False) as writer:
                writer.begin(manifest, [])
                files = set().union(*map(files_of, manifest.cases))
                map_in_threads(lambda path: store.upload(writer.token.prefix + path, folder / path), files)
                writer.finish(manifest)
        except OSError as error:
            raise cannot_write(url, error) from None


def check_url(url: Url, *, force: bool, resume: bool) -> tuple[Snapshot | None, Snapshot | None]:
    """Return the snapshot that is at the URL, and the one that is being written there. Raise unless one may write."""
    folder = RemoteFolder(url)
    unfinished, present = read_unfinished(folder), None
    refusal = f"{url} is not empty and is not a snapshot"
    if folder.exists(MANIFEST):
        try:
            present = read_snapshot(folder, str(url))
        except TransferError:
            raise
        except NumdiffError as error:
            raise NumdiffError(f"{refusal} ({error}): choose another place") from None
    elif unfinished is None and not all(
        path.startswith(f"{WORK}/") for path in folder.connection.sizes("", below=True)
    ):
        raise NumdiffError(f"{refusal}: choose another place")
    if present and not force and not resume:
        raise NumdiffError(
            f"{url} already holds a snapshot: choose another place, or replace it with --force"
        )
    if unfinished and not force and not resume:
        raise UnfinishedError(
            f"{url} holds an incomplete snapshot, or another capture is writing it:",
            "finish it with --resume, or replace it with --force",
        )
    return present, unfinished


@contextlib.contextmanager
def open_url_writer(url: Url, *, force: bool, resume: bool) -> Iterator[UrlWriter]:
    """Yield the writer for a URL, with a temporary folder for its files."""
    present, unfinished = check_url(url, force=force, resume=resume)
    noted = Connection(url).read_small(REPLACES)
    replaces = None if noted is None else [path for path in json.loads(noted) if is_safe_path(path)]
    predecessor = json.dumps(present and [present.manifest.id]).encode()
    if resume and unfinished and _was_begun_on(url, predecessor, present):
        earlier = unfinished
    elif resume and present and not force:
        earlier, replaces = present, None
        Connection(url).remove(REPLACES)
    else:
        earlier = None
        if present or unfinished:
            cases = [case for each in (present, unfinished) if each for case in each.manifest.cases]
            replaces = sorted({JOURNAL, *(replaces or ())}.union(*map(files_of, cases)))
    with tempfile.TemporaryDirectory(prefix="numdiff-", ignore_cleanup_errors=True) as spool:
        yield UrlWriter(url, Path(spool), earlier, replaces, predecessor)


def _was_begun_on(url: Url, predecessor: bytes, present: Snapshot | None) -> bool:
    """Return whether the unfinished snapshot is a successor of what is at the URL now, and not of one that is gone."""
    noted = Connection(url).read_small(PREDECESSOR)
    return present is None if noted is None else noted == predecessor
