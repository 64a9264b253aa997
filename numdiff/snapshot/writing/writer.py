"""The interface for writing a snapshot, to a folder or to a URL. Only a URL imports what URLs need."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

from numdiff.snapshot.manifest import Case, Manifest
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.storage.urls import Url
from numdiff.snapshot.writing import local
from numdiff.snapshot.writing.write_errors import cannot_write


class SnapshotWriter(Protocol):
    """Writes one snapshot: ``begin``, then ``add`` for each case, then ``finish``.

    Put a case's files under ``root`` before adding it. They need not stay there afterwards. Its ``sources`` go into
    the incomplete manifest before the case is listed, so no kill leaves a case whose code is unknown.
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


@contextmanager
def open_writer(
    place: Path | Url, *, force: bool = False, resume: bool = False, resumable: bool = False
) -> Iterator[SnapshotWriter]:
    """Yield the writer for a folder or a URL. An ``OSError`` in the block becomes a message about that place.

    ``resumable`` says that the command has ``--resume``, so that what it leaves unfinished is worth keeping.
    """
    opening: AbstractContextManager[SnapshotWriter]
    if isinstance(place, Url):
        from numdiff.snapshot.writing.upload import open_url_writer

        opening = open_url_writer(place, force=force, resume=resume)
    else:
        opening = local.open_folder_writer(place, force=force, resume=resume, resumable=resumable)
    try:
        with opening as writer:
            yield writer
    except OSError as error:
        raise cannot_write(place, error, resumable=resumable) from None
