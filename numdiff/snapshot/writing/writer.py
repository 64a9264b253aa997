"""Writing a snapshot to a folder or to a URL. Only a URL imports what URLs need."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from numdiff.snapshot.manifest import Case, Manifest
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.storage.urls import Url
from numdiff.snapshot.writing import local


class SnapshotWriter(Protocol):
    """A case's files are put under ``root``, and then the case is added. They need not stay there."""

    root: Path
    earlier: Snapshot | None  # What is being resumed.

    def begin(self, manifest: Manifest, kept: list[Case]) -> None: ...

    def add(self, case: Case) -> None: ...

    def finish(self, manifest: Manifest) -> None: ...


def check_destination(place: Path | Url, *, force: bool, resume: bool) -> None:
    """Raises unless ``open_writer`` may write there."""
    if isinstance(place, Url):
        from numdiff.snapshot.writing.upload import check_url

        check_url(place, force=force, resume=resume)
    else:
        local.check_folder(place, force=force, resume=resume)


def open_writer(
    place: Path | Url, *, force: bool = False, resume: bool = False
) -> AbstractContextManager[SnapshotWriter]:
    if isinstance(place, Url):
        from numdiff.snapshot.writing.upload import open_url_writer

        return open_url_writer(place, force=force, resume=resume)
    return local.open_folder_writer(place, force=force, resume=resume)
