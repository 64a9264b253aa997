"""Running ``compare --ray``, with a task for each batch of cases. Only findings come back."""

import math
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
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
from numdiff.cluster.session import ATTEMPTS, as_task, capacity, connected, spread
from numdiff.errors import NumdiffError
from numdiff.judge.modes.compare import CaseResult, judge_cases
from numdiff.judge.pairs import CasePair
from numdiff.judge.tolerance.values import Progress
from numdiff.snapshot.manifest import Case, Manifest, entries_of
from numdiff.snapshot.reader import SafetensorsStore, Snapshot
from numdiff.snapshot.storage.urls import Url

_NEEDS = {"CPU": 1.0}
_BATCH_BYTES = 256 << 20  # A larger case is a batch of its own.
_BATCHES_EACH = 4  # For each CPU, so that they finish at about the same time.


@dataclass(frozen=True)
class _Side:
    """What a node needs to open a snapshot. The manifest has no cases."""

    location: str
    manifest: Manifest
    address: Address
    root: str  # As the driver's messages give it.


def judge_on_ray(
    address: str, cases: Sequence[CasePair], *, trust_digests: bool, progress: Progress | None
) -> list[CaseResult]:
    """Judge the cases on a Ray cluster. Those that their trusted digests settle are judged here."""
    settled = [index for index, each in enumerate(cases) if trust_digests and _all_digests_agree(each)]
    here = judge_cases([cases[index] for index in settled], trust_digests=trust_digests, progress=None)
    results = dict(zip(settled, here, strict=True))
    left = [index for index in range(len(cases)) if index not in results]
    with redirect_stdout(sys.stderr), connected(address):  # Ray prints when it loses a node.
        for batch, judged in _spread(
            cases, left, _snapshots(cases[0]) if cases else [], trust_digests=trust_digests
        ):
            results.update(zip(batch, judged, strict=True))
            if progress is not None:
                progress(sum(_nbytes(cases[index]) for index in batch))
    return [results[index] for index in range(len(cases))]


def _all_digests_agree(cases: CasePair) -> bool:
    old, new = (
        [each.digest for each in entries_of(case)] if case else None for case in (cases.old, cases.new)
    )
    return old == new and None not in (old or ())


def _spread(
    cases: Sequence[CasePair], indices: list[int], snapshots: list[Snapshot], *, trust_digests: bool
) -> Iterator[tuple[list[int], list[CaseResult]]]:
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
            bundle_files(snapshot.folder, _files([_cases(cases[index])[number] for index in batch]))
            if str(side.address.place) in lacking
            else None
            for number, (side, snapshot) in enumerate(zip(sides, snapshots, strict=True))
        ]
        bare = [_with_snapshots(cases[index], [None] * len(sides)) for index in batch]
        return task.remote(shared, bare, bundles, trust_digests)

    for batch, judged in spread(list(_batches(cases, indices)), submit, _NEEDS):
        if not isinstance(judged, list):
            raise NumdiffError(
                f"Ray lost the task that compares {cases[batch[0]].case.id} {ATTEMPTS} times ({type(judged).__name__})"
            )
        yield batch, judged


def _judge_batch(
    shared: tuple[list[_Side], dict[str, str]],
    bare: list[CasePair],
    bundles: list[FileBundle | None],
    trust: bool,
) -> list[CaseResult]:
    """Judge a batch of cases. This runs on a node."""
    sides, settings = shared
    apply_store_settings(settings)
    folders = [bundle or reach(side.address) for side, bundle in zip(sides, bundles, strict=True)]
    snapshots = [
        Snapshot(side.location, side.manifest, SafetensorsStore(folder), folder)
        for side, folder in zip(sides, folders, strict=True)
    ]
    judged = judge_cases(
        [_with_snapshots(each, snapshots) for each in bare], trust_digests=trust, progress=None
    )
    roots = {folder.describe(""): side.root for side, folder in zip(sides, folders, strict=True)}
    return [_with_driver_paths(each, roots) for each in judged]


def _with_driver_paths(result: CaseResult, roots: dict[str, str]) -> CaseResult:
    """Rename the damaged files in a result as the driver would. ``roots`` has the driver's name for each of the
    node's.
    """
    pattern = re.compile("|".join(map(re.escape, sorted(roots, key=len, reverse=True))))
    findings = [
        replace(each, reason=pattern.sub(lambda found: roots[found[0]], each.reason))
        if each.reason and "corrupt" in each.problems
        else each
        for each in result.findings
    ]
    return result._replace(findings=findings)


def _snapshots(cases: CasePair) -> list[Snapshot]:
    return [*cases.snapshots, *(cases.given[:1] if cases.given else ())]


def _cases(cases: CasePair) -> list[Case | None]:
    return [cases.old, cases.new, *(cases.given[1:] if cases.given else ())]


def _with_snapshots(cases: CasePair, snapshots: Sequence[Any]) -> CasePair:
    given = cases.given and (snapshots[2], cases.given[1])
    return replace(cases, snapshots=(snapshots[0], snapshots[1]), given=given)


def _files(cases: list[Case | None]) -> set[str]:
    return {entry.file for case in cases if case for entry in entries_of(case)}


def _nbytes(cases: CasePair) -> int:
    entries = (entry for case in _cases(cases) if case for entry in entries_of(case))
    return sum(entry.nbytes for entry in entries)


def _batches(cases: Sequence[CasePair], indices: list[int]) -> Iterator[list[int]]:
    most = math.ceil(len(indices) / (_BATCHES_EACH * max(capacity(_NEEDS), 1)))
    batch: list[int] = []
    size = 0
    for index in indices:
        if batch and (len(batch) == most or size + _nbytes(cases[index]) > _BATCH_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(index)
        size += _nbytes(cases[index])
    yield from filter(None, [batch])
