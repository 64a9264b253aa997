"""Writing a snapshot to a folder or to a URL. Only a URL imports what URLs need."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from numdiff.snapshot import writing
from numdiff.snapshot.manifest import Case, Manifest
from numdiff.snapshot.reading import Snapshot
from numdiff.snapshot.urls import Url


class Sink(Protocol):
    """A case's files are put under ``root``, and then the case is added. They need not stay there."""

    root: Path
    earlier: Snapshot | None  # What is being resumed.

    def begin(self, manifest: Manifest, kept: list[Case]) -> None: ...

    def add(self, case: Case) -> None: ...

    def finish(self, manifest: Manifest) -> None: ...


def check_destination(place: Path | Url, *, force: bool, resume: bool) -> None:
    """Raises unless ``open_destination`` may write there."""
    if isinstance(place, Url):
        from numdiff.snapshot.uploading import inspect_url

        inspect_url(place, force=force, resume=resume)
    else:
        writing.check_destination(place, force=force, resume=resume)


def open_destination(
    place: Path | Url, *, force: bool = False, resume: bool = False
) -> AbstractContextManager[Sink]:
    if isinstance(place, Url):
        from numdiff.snapshot.uploading import open_uploader

        return open_uploader(place, force=force, resume=resume)
    return writing.open_writer(place, force=force, resume=resume)
