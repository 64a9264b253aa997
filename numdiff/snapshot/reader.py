"""Opening a snapshot, and the tensors that its manifest lists."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Protocol

from numdiff.arrays import Array
from numdiff.errors import DamagedError, NumdiffError
from numdiff.snapshot.ids import case_identity, is_safe_path
from numdiff.snapshot.manifest import (
    FORMAT,
    JOURNAL,
    MANIFEST,
    Case,
    Entry,
    Manifest,
    Run,
    entries_of,
    files_of,
    with_parts_and_repeats,
)
from numdiff.snapshot.serde import RecordError, from_json
from numdiff.snapshot.storage.folder import Folder, read_file
from numdiff.snapshot.storage.safetensors_io import as_declared, read_tensors, refuse_lfs_pointer

MAX_MANIFEST_BYTES = 1 << 30  # About three million tensors.
_OPEN_HEADERS = 32


class Store(Protocol):
    def array(self, entry: Entry) -> Array:
        """The tensor as it is in its file now, which may not be what the entry says. Raises ``DamagedError``."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A capture, or any other tensors that were read as one."""

    location: str  # As a message should give it.
    manifest: Manifest
    store: Store
    folder: Folder

    @property
    def incomplete(self) -> str | None:
        """Why this is not the whole of a capture, if it is not."""
        manifest = self.manifest
        count = f"{len(manifest.cases):,} of {manifest.planned or 0:,} cases"
        if not manifest.complete and manifest.kind == "recording":
            ranks = manifest.request.get("missing_ranks")
            why = "its 'with' block did not end"
            if isinstance(ranks, list) and ranks:
                why = f"rank {', '.join(map(str, ranks))} did not finish"
            return f"{self.location} is incomplete ({why}): record it again, with force=True"
        if not manifest.complete:
            return f"{self.location} is incomplete ({count}): run its capture again with --resume"
        if manifest.planned not in (None, len(manifest.cases)):
            return f"{self.location} is incomplete: its manifest lists {count}"
        if manifest.shard and manifest.shard[-1] > 1:
            part = "/".join(map(str, manifest.shard))
            return f"{self.location} is incomplete: it is only shard {part}; join the shards with 'numdiff merge'"
        return None

    def unlisted(self, case: Case, run: Run) -> Iterator[tuple[str, str]]:
        """Each tensor that was put into the run's files after capture: its name there, and what to say of it."""
        if not isinstance(self.store, SafetensorsStore):
            return
        own = {
            (each.file, each.key) for entry in run.tensors.values() for each in with_parts_and_repeats(entry)
        }
        held = {(file, key) for file in {file for file, _ in own} for key in self.store.keys(file)}
        if held - own:  # After an accept, two runs may share a file.
            for file, key in sorted(held - {(each.file, each.key) for each in entries_of(case)}):
                yield key, f"{key!r} was added to {self.folder.describe(file)} after capture"


class SafetensorsStore:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._header = lru_cache(_OPEN_HEADERS)(partial(_header_or_damage, folder))

    def array(self, entry: Entry) -> Array:
        arrays = self._header(entry.file)
        if isinstance(arrays, str):
            raise DamagedError(arrays)
        if entry.key not in arrays:
            raise DamagedError(f"{self.folder.describe(entry.file)} lacks the tensor {entry.key!r}")
        return as_declared(arrays[entry.key], entry.dtype)

    def keys(self, file: str) -> list[str]:
        """None of a damaged file, which ``array`` reports."""
        arrays = self._header(file)
        return [] if isinstance(arrays, str) else list(arrays)


def _header_or_damage(folder: Folder, path: str) -> dict[str, Array] | str:
    try:
        return read_tensors(folder, path)
    except DamagedError as error:
        return str(error)


def read_snapshot(folder: Folder, location: str) -> Snapshot:
    """The snapshot in ``folder``. Of an incomplete one, the cases that were stored whole."""
    where = folder.describe(MANIFEST)
    try:
        manifest = from_json(Manifest, _checked_format(_load(folder), where))
        if not manifest.complete and folder.exists(JOURNAL):
            manifest = replace(manifest, cases=_read_journal(folder))
    except RecordError as error:
        raise NumdiffError(f"{where} is damaged: {error}") from None
    except RecursionError:
        raise NumdiffError(f"{where} is damaged: it is nested too deeply") from None
    _check_cases(manifest.cases, where)
    return Snapshot(location, manifest, SafetensorsStore(folder), folder)


def _load(folder: Folder) -> Any:
    where, data = folder.describe(MANIFEST), read_file(folder, MANIFEST, limit=MAX_MANIFEST_BYTES)
    refuse_lfs_pointer(data, where)
    try:
        return json.loads(data, parse_constant=lambda name: None)
    except ValueError as error:
        raise NumdiffError(f"{where} is truncated or not valid JSON: {error}") from None


def _checked_format(record: Any, where: str) -> Any:
    version = record.get("format") if isinstance(record, dict) else None
    if type(version) is not int or version < 1:
        raise NumdiffError(f"{where} is not a numdiff manifest: it names no format version")
    if version > FORMAT:
        raise NumdiffError(
            f"{where} has format {version}, newer than format {FORMAT}: upgrade numdiff to read it"
        )
    return record


def _read_journal(folder: Folder) -> list[Case]:
    """A line without its end was cut by a kill or a full disk. A later line replaces an earlier one."""
    cases = {}
    for line in read_file(folder, JOURNAL, limit=MAX_MANIFEST_BYTES).split(b"\n")[:-1]:
        try:
            case = from_json(Case, json.loads(line))
        except ValueError:
            continue
        cases[case_identity(case.kernel, case.key)] = case
    return list(cases.values())


def _check_cases(cases: list[Case], where: str) -> None:
    seen = set()
    for case in cases:
        identity = case_identity(case.kernel, case.key)
        if identity in seen:
            raise NumdiffError(f"{where} is damaged: it lists the case {case.id!r} twice")
        seen.add(identity)
        for path in files_of(case):
            if not is_safe_path(path):
                raise NumdiffError(f"{where} names the path {path!r}, which is outside the snapshot")
