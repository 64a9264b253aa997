"""The interface for writing a snapshot, to a folder or to a URL. Only a URL imports what URLs need."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from numdiff.snapshot.manifest import Case, Manifest
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.storage.urls import Url
from numdiff.snapshot.writing import local


class SnapshotWriter(Protocol):
    """Writes one snapshot: ``begin``, then ``add`` for each case, then ``finish``.

    Put a case's files under ``root`` before adding it. They need not stay there afterwards.
    """

    root: Path
    earlier: Snapshot | None  # What is being resumed.

    def begin(self, manifest: Manifest, kept: list[Case]) -> None: ...

    def add(self, case: Case) -> None: ...

    def finish(self, manifest: Manifest) -> None: ...


def check_destination(place: Path | Url, *, force: bool, resume: bool) -> None:
    """Raise unless ``open_writer`` may write there."""
    if isinstance(place, Url):
        from numdiff.snapshot.writing.upload import check_url

        check_url(place, force=force, resume=resume)
    else:
        local.check_folder(place, force=force, resume=resume)


def open_writer(
    place: Path | Url, *, force: bool = False, resume: bool = False
) -> AbstractContextManager[SnapshotWriter]:
    """Return a context that gives the writer for a folder or a URL."""
    if isinstance(place, Url):
        from numdiff.snapshot.writing.upload import open_url_writer

        return open_url_writer(place, force=force, resume=resume)
    return local.open_folder_writer(place, force=force, resume=resume)
