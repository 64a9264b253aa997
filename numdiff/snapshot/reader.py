"""Opening a snapshot, and finding its cases, runs and tensors."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

from numdiff.arrays import Array, permuted
from numdiff.capture_options import CaptureOptions
from numdiff.errors import DamagedError, NumdiffError
from numdiff.snapshot.ids import GRAD, TensorId, case_identity, is_safe_path, join_id, no_match, role, selects
from numdiff.snapshot.manifest import (
    FORMAT,
    JOURNAL,
    MANIFEST,
    NO_RUN,
    NOISE,
    RECORDING,
    Case,
    Entry,
    Manifest,
    Run,
    Summary,
    entries_of,
    files_of,
    float_of,
    ids_below,
    leaf_names,
    with_parts_and_repeats,
)
from numdiff.snapshot.serde import RecordError, from_json
from numdiff.snapshot.settings import flatten_settings
from numdiff.snapshot.storage.folder import Folder, read_file
from numdiff.snapshot.storage.safetensors_io import as_declared, read_tensors, refuse_lfs_pointer
from numdiff.snapshot.summary import summarise
from numdiff.snapshot.tensors import LoadedTensor, MeasuredNoise, Store, TensorSpec, load_tensor
from numdiff.text import counted

MAX_MANIFEST_BYTES = 1 << 30  # About three million tensors.
_CACHED_HEADERS = 4096  # Enough for the files of one batch of the judging pipeline.


@dataclass(frozen=True, eq=False)
class Snapshot:
    """An opened capture, or any other set of tensors that was read as one."""

    location: str  # As a message should give it.
    manifest: Manifest
    store: Store
    folder: Folder

    @cached_property
    def _cases(self) -> dict[str, Case]:
        return {case_identity(case.kernel, case.key): case for case in self.manifest.cases}

    def case(self, like: Case | TensorId) -> Case | None:
        """Return the case with the same kernel and parameters, in whatever order its key lists them."""
        return self._cases.get(case_identity(like.kernel, like.key))

    def run(self, id: TensorId, label: str = "it") -> "RunRef":
        """Return the run that ``id`` lies in. It is empty, and ``is_absent``, if the snapshot has no such run."""
        case = self.case(id)
        return RunRef(self, (case and case.run(id.backend or "")) or NO_RUN, label)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The recorded environment, by dotted path."""
        return flatten_settings(self.manifest.environment)

    @property
    def incomplete(self) -> str | None:
        """A sentence that says why this is not a whole capture, or None if it is whole."""
        manifest = self.manifest
        count = f"{len(manifest.cases):,} of {manifest.planned or 0:,} cases"
        if not manifest.complete and manifest.kind == "recording":
            ranks = manifest.request.get("missing_ranks")
            why = "its 'with' block did not end"
            if isinstance(ranks, list) and ranks:
                why = f"rank {', '.join(map(str, ranks))} did not finish"
            return f"{self.location} is incomplete ({why}): record it again, with force=True"
        if (
            not manifest.complete
            and manifest.request.get("collected")
            and not manifest.request.get("inputs_from")
        ):
            return f"{self.location} is incomplete ({count}): run the command in the finish.txt that 'numdiff run' left"
        if not manifest.complete:
            return f"{self.location} is incomplete ({count}): run its capture again with --resume"
        if manifest.planned not in (None, len(manifest.cases)):
            return f"{self.location} is incomplete: its manifest lists {count}"
        if manifest.shard and manifest.shard[-1] > 1:
            part = "/".join(map(str, manifest.shard))
            return f"{self.location} is incomplete: it is only shard {part}; join the shards with 'numdiff merge'"
        return None

    def unlisted(self, case: Case, run: Run) -> Iterator[tuple[str, str]]:
        """Yield the name of each tensor that was put into a run's files after capture, with a sentence about it."""
        if not isinstance(self.store, SafetensorsStore):
            return
        own = {
            (each.file, each.key) for entry in run.tensors.values() for each in with_parts_and_repeats(entry)
        }
        held = {(file, key) for file in {file for file, _ in own} for key in self.store.keys(file)}
        if held - own:  # After an accept, two runs may share a file.
            for file, key in sorted(held - {(each.file, each.key) for each in entries_of(case)}):
                yield key, f"{key!r} was added to {self.folder.describe(file)} after capture"


@dataclass(frozen=True)
class RunRef:
    """A run, together with the snapshot that holds its bytes."""

    snapshot: Snapshot
    run: Run
    label: str  # What messages call it: "old", "new", "the reference", or a backend's name.

    def __contains__(self, name: str) -> bool:
        return name in self.run

    @property
    def is_absent(self) -> bool:
        return self.run is NO_RUN

    def tensor(self, name: str) -> LoadedTensor:
        """Open one tensor. Raises ``DamagedError`` if it cannot be read."""
        return load_tensor(self.snapshot.store, self.run.tensors[name])

    def repeats(self, name: str) -> list[LoadedTensor]:
        """Open the stored later runs of a tensor that varied from run to run."""
        entry = self.run.tensors.get(name)
        return [load_tensor(self.snapshot.store, repeat) for repeat in entry.repeats] if entry else []

    def noise(self, name: str) -> MeasuredNoise | None:
        """Open a reference's measured noise, if it has any. Raises ``DamagedError`` if that cannot be read."""
        entry = self.run.tensors.get(name)
        if entry is None or entry.noise is None or NOISE not in entry.parts:
            return None
        spread = self.snapshot.store.array(entry.parts[NOISE])
        if spread.dtype.name != "bfloat16" or list(spread.shape) != entry.shape or not entry.noise.unit > 0:
            where = self.snapshot.folder.describe(entry.parts[NOISE].file)
            raise DamagedError(f"the noise of {name!r} in {where} does not fit its reference")
        return MeasuredNoise(spread, entry.noise)

    def number(self, name: str) -> float | complex | None:
        """Return the result if it is a Python float or complex number."""
        return float_of(self.run.values.get(name))

    def spec(self, name: str) -> TensorSpec | None:
        """Return the result as the manifest describes it, or None if it is absent or unread."""
        entry = self.run.tensors.get(name)
        if entry is not None:
            shape = entry.shape if entry.full_shape is None else entry.full_shape
            return TensorSpec(entry.dtype, tuple(shape), entry.layout)
        return TensorSpec(value=self.run.values[name]) if name in self.run.values else None

    def summary(self, name: str) -> Summary | None:
        """Return the summary that was stored at capture, or else compute one."""
        entry = self.run.tensors.get(name)
        try:
            return (entry.summary or summarise(self.snapshot.store.array(entry))) if entry else None
        except DamagedError:
            return None

    @cached_property
    def largest_gradient(self) -> float:
        """The largest RMS among the gradients from the random upstream gradient."""
        summaries = [self.summary(name) for name in self.run.tensors if role(name) == GRAD]
        return max((summary.rms for summary in summaries if summary), default=0.0)

    def unwritten(self, name: str) -> int:
        """Return how many elements came from memory that the kernel never wrote, in its worst run."""
        entry = self.run.tensors.get(name)
        if entry is None or not (entry.unwritten or entry.repeats):
            return 0
        return max(each.unwritten for each in (entry, *entry.repeats))

    def unwritten_text(self, name: str) -> str | None:
        """Return a sentence about those elements, or None if there are none."""
        if not (count := self.unwritten(name)):
            return None
        return f"{counted(count, 'element')} in {self.label} came from memory that was never written"


def paired_cases(old: Snapshot, new: Snapshot) -> list[tuple[Case | None, Case | None]]:
    """Return each case as old and new have it: old's in their order, and then those that only new has."""
    return [(old._cases.get(each), new._cases.get(each)) for each in {**old._cases, **new._cases}]


class SafetensorsStore:
    """A store whose tensors are in the safetensors files of a folder."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._header = lru_cache(_CACHED_HEADERS)(partial(_header_or_damage, folder))

    def array(self, entry: Entry) -> Array:
        arrays = self._header(entry.file)
        if isinstance(arrays, str):
            raise DamagedError(arrays)
        if entry.key not in arrays:
            raise DamagedError(f"{self.folder.describe(entry.file)} lacks the tensor {entry.key!r}")
        array, axes = as_declared(arrays[entry.key], entry.dtype), entry.stored_axes
        if axes is None:
            return array
        if sorted(axes) != list(range(len(array.shape))) or array.dtype.bits < 8:
            where = self.folder.describe(entry.file)
            raise DamagedError(f"{entry.key!r} in {where} does not have the axes that the manifest gives it")
        return permuted(array, [axes.index(axis) for axis in range(len(axes))])

    def keys(self, file: str) -> list[str]:
        """Return the names of the tensors in a file, or [] if it is damaged."""
        arrays = self._header(file)
        return [] if isinstance(arrays, str) else list(arrays)


def _header_or_damage(folder: Folder, path: str) -> dict[str, Array] | str:
    try:
        return read_tensors(folder, path)
    except DamagedError as error:
        return str(error)


def stored_options(snapshot: Snapshot) -> list[CaptureOptions]:
    """Return the options of the snapshot's own capture, and then those of each capture that was accepted into it."""
    manifest, options = snapshot.manifest, []
    for where, record in [
        ("request", manifest.request),
        *(("an accept's request", each.request) for each in manifest.accepts),
    ]:
        try:
            options.append(from_json(CaptureOptions, record))
        except RecordError as error:
            raise NumdiffError(f"the manifest of {snapshot.location} is damaged: {where}.{error}") from None
    return options


def judged_runs(snapshot: Snapshot, case: Case) -> list[tuple[str, Run]]:
    """Return the runs whose results can have findings. In a recording that includes the inputs."""
    inputs = [("inputs", case.inputs)] if snapshot.manifest.kind == RECORDING else []
    return [*inputs, *case.backends.items()]


def _all_ids(snapshot: Snapshot) -> Iterator[str]:
    for case in snapshot.manifest.cases:
        if snapshot.manifest.kind == RECORDING:
            yield from (join_id(case.id, "inputs", name) for name in leaf_names(case.inputs))
        yield from ids_below(case)


def require_matches(patterns: Sequence[str], snapshots: Sequence[Snapshot]) -> None:
    """Raise if a pattern picks no id in any snapshot, since a mistyped filter would silently narrow the result."""
    if not patterns:
        return
    ids = [id for snapshot in snapshots for id in _all_ids(snapshot)]
    for pattern in patterns:
        if not selects([pattern], ids):
            raise no_match(pattern, ids)


def read_snapshot(folder: Folder, location: str) -> Snapshot:
    """Open the snapshot in ``folder``. If it is incomplete, it has the cases that were stored whole."""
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
    """Return the cases in the journal. A last line without its end is ignored, and a later line replaces an earlier
    one.
    """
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
