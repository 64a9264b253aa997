"""``compare --ray``: a task for each batch of cases. Only findings come back."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from numdiff.cluster.files import (
    Address,
    FileBundle,
    address_of,
    apply_store_settings,
    bundle_files,
    reach,
    store_settings,
)
from numdiff.cluster.findings import renamed, with_values, without_values
from numdiff.cluster.session import RETRIES, as_task, capacity, connected, spread
from numdiff.dtypes import DTYPES
from numdiff.errors import NumdiffError
from numdiff.judge.batches import Judged, judge_here
from numdiff.judge.cases import CasePair
from numdiff.judge.digests import all_digests_agree
from numdiff.judge.jobs import Progress
from numdiff.snapshot.manifest import Case, Manifest, entries_of
from numdiff.snapshot.reader import SafetensorsStore, Snapshot
from numdiff.snapshot.storage.urls import Url

_NEEDS = {"CPU": 1.0}
_BATCH_BYTES = 256 << 20  # A larger case is a batch of its own.
_BATCHES_EACH = 4  # For each CPU, so that they finish at about the same time.


@dataclass(frozen=True)
class _Side:
    """A snapshot without its cases."""

    location: str
    manifest: Manifest
    address: Address
    root: str  # As the driver's messages give it.


def judge_on_ray(
    address: str, cases: Sequence[CasePair], *, trust_digests: bool, progress: Progress | None
) -> Judged:
    snapshots = _snapshots(cases[0]) if cases else []
    if not all(isinstance(snapshot.store, SafetensorsStore) for snapshot in snapshots):
        judged = judge_here(cases, trust_digests=trust_digests, progress=progress)
        return replace(
            judged, notes=("--ray spreads only snapshots: plain files were compared on this machine",)
        )
    settled = [place for place, each in enumerate(cases) if trust_digests and all_digests_agree(each)]
    here = judge_here([cases[place] for place in settled], trust_digests=trust_digests, progress=None)
    results, trusted = dict(zip(settled, here.results, strict=True)), here.trusted
    again = lru_cache(1)(
        lambda place: judge_here([cases[place]], trust_digests=False, progress=None).results[0]
    )
    with redirect_stdout(sys.stderr), connected(address):  # Ray prints when it loses a node.
        left = [place for place in range(len(cases)) if place not in results]
        for batch, judged in _spread(cases, left, snapshots, trust_digests=trust_digests):
            trusted += judged.trusted
            for place, result in zip(batch, judged.results, strict=True):
                results[place] = with_values(result, place, again)
                if progress is not None:
                    progress(_nbytes(cases[place]))
    return Judged([results[place] for place in range(len(cases))], trusted)


def _spread(
    cases: Sequence[CasePair], places: list[int], snapshots: list[Snapshot], *, trust_digests: bool
) -> Iterator[tuple[list[int], Judged]]:
    import ray

    sides = [
        _Side(
            each.location, replace(each.manifest, cases=[]), address_of(each.folder), each.folder.describe("")
        )
        for each in snapshots
    ]
    settings = store_settings() if any(isinstance(side.address.place, Url) for side in sides) else {}
    shared, task = ray.put((sides, settings)), as_task(_judge_batch, _NEEDS)

    def submit(batch: list[int], lacking: set[str]) -> Any:
        bundles = [
            bundle_files(snapshot.folder, _files([_cases(cases[place])[number] for place in batch]))
            if str(side.address.place) in lacking
            else None
            for number, (side, snapshot) in enumerate(zip(sides, snapshots, strict=True))
        ]
        bare = [_with_snapshots(cases[place], [None] * len(sides)) for place in batch]
        return task.remote(shared, bare, bundles, trust_digests)

    for batch, judged in spread(list(_batches(cases, places)), submit, _NEEDS):
        if not isinstance(judged, Judged):
            raise NumdiffError(
                f"Ray lost the task that compares {cases[batch[0]].case.id} {RETRIES + 1} times"
            )
        yield batch, judged


def _judge_batch(
    shared: tuple[list[_Side], dict[str, str]],
    bare: list[CasePair],
    bundles: list[FileBundle | None],
    trust: bool,
) -> Judged:
    """On a node."""
    sides, settings = shared
    apply_store_settings(settings)
    folders = [bundle or reach(side.address) for side, bundle in zip(sides, bundles, strict=True)]
    snapshots = [
        Snapshot(side.location, side.manifest, SafetensorsStore(folder), folder)
        for side, folder in zip(sides, folders, strict=True)
    ]
    judged = judge_here(
        [_with_snapshots(each, snapshots) for each in bare], trust_digests=trust, progress=None
    )
    roots = {folder.describe(""): side.root for side, folder in zip(sides, folders, strict=True)}
    return replace(judged, results=[without_values(renamed(each, roots)) for each in judged.results])


def _snapshots(cases: CasePair) -> list[Snapshot]:
    return [*cases.snapshots, *(cases.reference[:1] if cases.reference else ())]


def _cases(cases: CasePair) -> list[Case | None]:
    return [cases.old, cases.new, *(cases.reference[1:] if cases.reference else ())]


def _with_snapshots(cases: CasePair, snapshots: Sequence[Any]) -> CasePair:
    reference = cases.reference and (snapshots[2], cases.reference[1])
    return replace(cases, snapshots=(snapshots[0], snapshots[1]), reference=reference)


def _files(cases: list[Case | None]) -> set[str]:
    return {entry.file for case in cases if case for entry in entries_of(case)}


def _nbytes(cases: CasePair) -> int:
    entries = (entry for case in _cases(cases) if case for entry in entries_of(case))
    return sum(math.prod(each.shape) * DTYPES.get(each.dtype, DTYPES["uint8"]).bits // 8 for each in entries)


def _batches(cases: Sequence[CasePair], places: list[int]) -> Iterator[list[int]]:
    most = math.ceil(len(places) / (_BATCHES_EACH * max(capacity(_NEEDS), 1)))
    batch: list[int] = []
    size = 0
    for place in places:
        if batch and (len(batch) == most or size + _nbytes(cases[place]) > _BATCH_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(place)
        size += _nbytes(cases[place])
    yield from filter(None, [batch])
