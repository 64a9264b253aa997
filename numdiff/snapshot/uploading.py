"""Writing a snapshot to a URL: each case as it is finished, and the manifest last."""

import contextlib
import json
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from numdiff.errors import NumdiffError
from numdiff.snapshot.copying import side_by_side
from numdiff.snapshot.folder import LocalFolder
from numdiff.snapshot.keys import is_inside
from numdiff.snapshot.manifest import CODE, JOURNAL, MANIFEST, Case, Manifest, files_of
from numdiff.snapshot.reading import Snapshot, read_snapshot
from numdiff.snapshot.records import dumps
from numdiff.snapshot.remote import RemoteFolder
from numdiff.snapshot.transfers import Connection, TransferError
from numdiff.snapshot.unfinished import (
    CASES,
    OWNER,
    REPLACES,
    STAGED,
    START,
    WORK,
    read_unfinished,
    record_path,
)
from numdiff.snapshot.urls import Url
from numdiff.snapshot.writing import write_manifest


@dataclass(frozen=True)
class Ticket:
    """All that another process needs to upload the files of cases."""

    url: Url
    prefix: str
    token: str


class Courier:
    """Uploads cases from under ``root``, and frees the disk of them."""

    def __init__(self, ticket: Ticket, root: Path) -> None:
        self.ticket, self._root = ticket, root
        self._store = Connection(ticket.url)
        self._texts: set[str] = set()  # Cases share them, so they stay on the disk and go once.

    def is_owner(self) -> bool:
        return self._store.read_small(OWNER) == self.ticket.token.encode()

    def require_owner(self) -> None:
        if not self.is_owner():
            raise NumdiffError(f"another capture has begun to write to {self.ticket.url}, so this one stops")

    def deliver(self, case: Case) -> None:
        self.require_owner()
        side_by_side(self._upload, files_of(case) - self._texts)

    def _upload(self, path: str) -> None:
        self._store.upload(self.ticket.prefix + path, self._root / path)
        if path.rpartition("/")[0] == CODE:
            self._texts.add(path)
        else:
            (self._root / path).unlink()


class Uploader:
    """Made by ``open_uploader``. ``root`` is a folder on this machine that files pass through."""

    def __init__(self, url: Url, root: Path, earlier: Snapshot | None, replaces: list[str] | None) -> None:
        self.root, self.earlier = root, earlier
        self.ticket = Ticket(url, "" if replaces is None else STAGED, uuid.uuid4().hex)
        self._replaces = replaces
        self._store, self._courier = Connection(url), Courier(self.ticket, root)

    def begin(self, manifest: Manifest, kept: list[Case]) -> None:
        self._store.write(OWNER, self.ticket.token.encode())
        recorded = set(self._store.sizes(CASES, below=False))
        side_by_side(self._store.remove, recorded.difference(map(record_path, kept)))
        if self._replaces is not None:
            self._store.write(REPLACES, json.dumps(self._replaces).encode())
        self._store.write(START, dumps(replace(manifest, complete=False, cases=[])).encode())
        side_by_side(self.record, [case for case in kept if record_path(case) not in recorded])

    def add(self, case: Case) -> None:
        self._courier.deliver(case)
        self.record(case)

    def record(self, case: Case) -> None:
        """Of a case whose files have arrived."""
        self._store.write(record_path(case), dumps(case).encode())

    def finish(self, manifest: Manifest) -> None:
        self._courier.require_owner()
        files = set().union(*map(files_of, manifest.cases))
        sizes = self._store.sizes("", below=True)
        for path in sorted(files):
            if self.ticket.prefix + path not in sizes:
                raise TransferError(
                    f"{self._store.describe(self.ticket.prefix + path)} is gone since its upload"
                )
        if self._replaces is not None:  # From here on the new snapshot is the whole one.
            self._store.remove(MANIFEST)
            side_by_side(lambda path: self._store.copy(STAGED + path, path, sizes[STAGED + path]), files)
            side_by_side(self._store.remove, set(self._replaces) - files)
        write_manifest(self.root, replace(manifest, complete=True))
        self._store.upload(MANIFEST, self.root / MANIFEST)
        with contextlib.suppress(TransferError):  # The snapshot is whole, also without the right to delete.
            self._store.remove(START)
            side_by_side(self._store.remove, self._store.sizes(WORK, below=True))


@contextlib.contextmanager
def uploaded_after(url: Url, *, force: bool) -> Iterator[Path]:
    """A folder to write a snapshot in, which is uploaded if the block ends well. Its cases may share files."""
    inspect_url(url, force=force, resume=False)
    with tempfile.TemporaryDirectory(prefix="numdiff-", ignore_cleanup_errors=True) as scratch:
        yield (folder := Path(scratch, "snapshot"))
        manifest, store = read_snapshot(LocalFolder(str(folder)), str(url)).manifest, Connection(url)
        with open_uploader(url, force=force, resume=False) as sink:
            sink.begin(manifest, [])
            files = set().union(*map(files_of, manifest.cases))
            side_by_side(lambda path: store.upload(sink.ticket.prefix + path, folder / path), files)
            sink.finish(manifest)


def inspect_url(url: Url, *, force: bool, resume: bool) -> tuple[Snapshot | None, Snapshot | None]:
    """The snapshot that is there, and the one that is being written there. Raises unless one may write."""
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
        raise NumdiffError(
            f"{url} holds an incomplete snapshot, or another capture is writing it: "
            "finish it with --resume, or replace it with --force"
        )
    return present, unfinished


@contextlib.contextmanager
def open_uploader(url: Url, *, force: bool, resume: bool) -> Iterator[Uploader]:
    present, unfinished = inspect_url(url, force=force, resume=resume)
    noted = Connection(url).read_small(REPLACES)
    replaces = None if noted is None else [path for path in json.loads(noted) if is_inside(path)]
    if resume and unfinished:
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
        yield Uploader(url, Path(spool), earlier, replaces)
