"""Giving a node a snapshot's files. It reads them itself if it sees the same snapshot, or else the driver sends
them.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from numdiff.arrays import Bytes, MemorySource, Source
from numdiff.errors import DamagedError, NumdiffError
from numdiff.snapshot.manifest import MANIFEST
from numdiff.snapshot.storage.folder import Folder, LocalFolder
from numdiff.snapshot.storage.remote import RemoteFolder
from numdiff.snapshot.storage.urls import Url

_STORE_SETTINGS = (
    *(
        "AWS_ENDPOINT_URL",
        "AWS_REGION",
        "AWS_DEFAULT_REGION",
        "AWS_EC2_METADATA_DISABLED",
        "AWS_MAX_ATTEMPTS",
    ),
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "STORAGE_EMULATOR_HOST", "FSSPEC_"),
)
_MARKED_BYTES = 4096  # A manifest begins with its random id.


class Unreachable(NumdiffError):
    """This node does not see the snapshot, so the task must be given its files. The message is the place."""


@dataclass(frozen=True)
class Address:
    """Where the driver sees a snapshot, with a mark by which a node can tell that it sees the same one."""

    place: str | Url
    mark: str | None


def store_settings() -> dict[str, str]:
    """Return the environment variables that give a URL the same meaning on a node as here."""
    return {name: value for name, value in os.environ.items() if name.startswith(_STORE_SETTINGS)}


def apply_store_settings(settings: dict[str, str]) -> None:
    """Apply the driver's ``store_settings`` on a node."""
    if settings:
        import fsspec.config

        os.environ.update(settings)
        fsspec.config.set_conf_env(fsspec.config.conf)


def address_of(folder: Folder) -> Address:
    """Return the address of a snapshot's folder."""
    if isinstance(folder, RemoteFolder):
        return Address(folder.connection.url, _mark(folder))
    if isinstance(folder, LocalFolder):
        return Address(os.path.abspath(folder.root), _mark(folder))
    return Address("", None)


def reach(address: Address) -> Folder:
    """Open a folder on a node. Raises ``Unreachable`` unless it holds the driver's snapshot."""
    folder = _reached(address)
    if folder is None:
        raise Unreachable(str(address.place))
    return folder


@lru_cache(3)
def _reached(address: Address) -> Folder | None:
    place = address.place
    folder: Folder = RemoteFolder(place) if isinstance(place, Url) else LocalFolder(place)
    return folder if address.mark is not None and _mark(folder) == address.mark else None


def _mark(folder: Folder) -> str | None:
    try:
        size = folder.size(MANIFEST)
        start = folder.source(MANIFEST).read(0, min(size, _MARKED_BYTES))
    except NumdiffError:
        return None
    return f"{size} {hashlib.sha256(start.tobytes()).hexdigest()}"


@dataclass(frozen=True)
class FileBundle:
    """Files that travel through Ray's object store, read as a ``Folder``."""

    root: str
    contents: dict[str, Bytes] = field(default_factory=dict)
    damage: dict[str, str] = field(default_factory=dict)  # Why the sender could not read the others.

    def describe(self, path: str) -> str:
        return os.path.join(self.root, path)

    def exists(self, path: str) -> bool:
        return path in self.contents

    def size(self, path: str) -> int:
        return self._data(path).size

    def source(self, path: str, offset: int = 0) -> Source:
        return MemorySource(self._data(path)[offset:])

    def files(self) -> Iterator[str]:
        return iter(sorted(self.contents))

    def _data(self, path: str) -> Bytes:
        if path not in self.contents:
            raise DamagedError(self.damage.get(path, f"{self.describe(path)} was not sent to the node"))
        return self.contents[path]


def bundle_files(folder: Folder, paths: Iterable[str]) -> FileBundle:
    """Read files into a bundle that can be sent to a node."""
    bundle = FileBundle(folder.describe(""))
    for path in paths:
        try:
            bundle.contents[path] = np.asarray(folder.source(path).read(0, folder.size(path)))
        except DamagedError as error:
            bundle.damage[path] = str(error)
    return bundle
