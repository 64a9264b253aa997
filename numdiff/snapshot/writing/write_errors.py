"""The message for a snapshot that cannot be written, as on a full disk."""

import os
import tempfile
from pathlib import Path

from numdiff.errors import NumdiffError, UnfinishedError
from numdiff.snapshot.manifest import JOURNAL, MANIFEST
from numdiff.snapshot.storage.urls import Url
from numdiff.snapshot.writing.staging import is_staged


def cannot_write(place: Path | Url, error: Exception, *, resumable: bool = False) -> NumdiffError:
    """Return the error that says why a snapshot could not be written, and how to go on."""
    cause = getattr(error, "strerror", None) or error
    if isinstance(place, Url):
        return NumdiffError(f"cannot write to {tempfile.gettempdir()}, on the way to {place}: {cause}")
    message = f"cannot write to {place}: {cause}"
    advice = "run the same command with --resume to finish it"
    if resumable and is_staged(place.resolve()):
        return UnfinishedError(f"{message}. What was there is untouched;", advice)
    if resumable and os.path.exists(place / MANIFEST) and os.path.exists(place / JOURNAL):
        return UnfinishedError(f"{message}. The snapshot is incomplete;", advice)
    return NumdiffError(message)
