"""The state that a URL holds while a snapshot is written to it. An object store cannot append, rename or lock.

All of it lies in one folder, which goes once the manifest is written:

- ``start.json``: the manifest, without cases.
- ``cases/``: a record of each case whose files have arrived.
- ``owner``: a token of the latest attempt. An earlier one that still runs stops when it sees another's.
- ``predecessor``: the id of the snapshot that was there at the start, if any, until its replacement begins.
- ``replaces.json`` and ``files/``: where a snapshot is being replaced, the list of its files, and the new ones.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

from numdiff.arrays import Source
from numdiff.errors import NumdiffError
from numdiff.snapshot.ids import case_identity, is_safe_path
from numdiff.snapshot.manifest import Case, Manifest, files_of
from numdiff.snapshot.reader import SafetensorsStore, Snapshot
from numdiff.snapshot.serde import from_json
from numdiff.snapshot.storage.folder import Folder, map_in_threads
from numdiff.snapshot.storage.remote import RemoteFolder

WORK = ".numdiff-new"
START, CASES, OWNER = f"{WORK}/start.json", f"{WORK}/cases", f"{WORK}/owner"
PREDECESSOR = f"{WORK}/predecessor"
REPLACES, STAGED = f"{WORK}/replaces.json", f"{WORK}/files/"


def record_path(case: Case) -> str:
    """Return the path of the record that says that a case's files have arrived."""
    identity = case_identity(case.kernel, case.key).encode(errors="surrogatepass")
    return f"{CASES}/{hashlib.sha256(identity).hexdigest()[:32]}.json"


def read_unfinished(folder: RemoteFolder) -> Snapshot | None:
    """Return the cases that have arrived as an incomplete snapshot, or None if no snapshot is being written."""
    store = folder.connection
    start = store.read_small(START)
    if start is None:
        return None
    records = map_in_threads(store.read_small, sorted(store.sizes(CASES, below=False)))
    try:
        cases = [from_json(Case, json.loads(record)) for record in records if record]
        manifest = replace(from_json(Manifest, json.loads(start)), complete=False, cases=cases)
    except (ValueError, RecursionError) as error:
        raise NumdiffError(f"{folder.describe(WORK)} is damaged ({error}): remove it") from None
    if not all(is_safe_path(path) for case in cases for path in files_of(case)):
        raise NumdiffError(f"{folder.describe(WORK)} names a path outside the snapshot: remove it")
    files: Folder = _Subfolder(folder, STAGED) if folder.exists(REPLACES) else folder
    return Snapshot(folder.describe(""), manifest, SafetensorsStore(files), files)


@dataclass(frozen=True)
class _Subfolder:
    folder: Folder
    prefix: str

    def describe(self, path: str) -> str:
        return self.folder.describe(self.prefix + path)

    def exists(self, path: str) -> bool:
        return self.folder.exists(self.prefix + path)

    def size(self, path: str) -> int:
        return self.folder.size(self.prefix + path)

    def source(self, path: str, offset: int = 0) -> Source:
        return self.folder.source(self.prefix + path, offset)

    def files(self) -> Iterator[str]:
        return (
            path.removeprefix(self.prefix) for path in self.folder.files() if path.startswith(self.prefix)
        )
