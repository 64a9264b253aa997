"""Joining the shards of one capture into the snapshot that an unsharded run would have written."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from numdiff.capture_options import option_label
from numdiff.errors import DamagedError, NumdiffError
from numdiff.snapshot.integrity import is_intact
from numdiff.snapshot.manifest import Case, Manifest, ShardPlan, files_of
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.settings import diff_settings, merge_environments, software_differences
from numdiff.snapshot.sources import CHANGED, joined_sources
from numdiff.snapshot.storage.folder import LocalFolder, copy_files, map_in_threads
from numdiff.snapshot.storage.urls import Url
from numdiff.snapshot.writing.local import new_manifest
from numdiff.snapshot.writing.writer import SnapshotWriter, open_writer
from numdiff.text import shorten

_LISTED = 12
_CASES_AT_ONCE = 4


def merge_shards(
    parts: Sequence[Snapshot], place: Path | Url, *, force: bool = False, resume: bool = False
) -> tuple[Manifest, list[str]]:
    """Write the shards as one snapshot, and return its manifest and notes for the user. The shards are only read."""
    parts = sorted(map(_require_shard, parts), key=lambda part: part.manifest.shard or [])
    for part in parts[1:]:
        _require_alike(parts[0], part)
    _require_same_code(parts)
    _require_each_once(parts)
    _require_apart(parts, place)
    cases, first = _in_order(parts), parts[0].manifest
    environment, notes = merge_environments([part.manifest.environment for part in parts])
    manifest = new_manifest(
        environment=environment,
        request=first.request,
        planned=len(cases),
        kernels=first.kernels,
        code_digest=first.code_digest,
        sources=joined_sources(*(part.manifest.sources for part in parts)),
    )
    with open_writer(place, force=force, resume=resume, resumable=True) as writer:
        kept = {case.id: case for case in _already_copied(writer.earlier, [case for _, case in cases], place)}
        writer.begin(manifest, list(kept.values()))
        left = [each for each in cases if each[1].id not in kept]
        map_in_threads(lambda each: _copy(*each, writer), left, threads=_CASES_AT_ONCE)
        manifest = replace(manifest, complete=True, cases=[case for _, case in cases])
        writer.finish(manifest)
    return manifest, notes


def _require_shard(snapshot: Snapshot) -> Snapshot:
    manifest = snapshot.manifest
    if not manifest.complete or manifest.planned not in (None, len(manifest.cases)):
        raise NumdiffError(f"cannot merge: {snapshot.incomplete}")
    if manifest.shard is None or manifest.part is None:
        raise NumdiffError(f"{snapshot.location} is not a shard: 'numdiff capture --shard I/N' writes those")
    if manifest.accepts:
        raise NumdiffError(
            f"{snapshot.location} was changed by 'numdiff accept': merge first, and accept then"
        )
    shard = manifest.shard
    if len(shard) != 2 or not 1 <= shard[0] <= shard[1] or len(manifest.part.places) != len(manifest.cases):
        raise NumdiffError(
            f"the manifest of {snapshot.location} is damaged: its shard does not fit its cases"
        )
    return snapshot


def _shard(snapshot: Snapshot) -> tuple[int, int, ShardPlan]:
    shard, part = snapshot.manifest.shard, snapshot.manifest.part
    assert shard is not None and part is not None
    return shard[0], shard[1], part


def _require_alike(first: Snapshot, other: Snapshot) -> None:
    """Raise unless both shards were made by the same software, from the same options and kernels."""
    names = {**first.manifest.request, **other.manifest.request}
    shared = [name for name in first.manifest.kernels if name in other.manifest.kernels]
    differences = [
        *diff_settings(
            *(
                {"the number of shards": _shard(part)[1], "numdiff's version": part.manifest.numdiff}
                for part in (first, other)
            )
        ),
        *software_differences(first.manifest.environment, other.manifest.environment),
        *(
            replace(each, path=option_label(each.path))
            for each in diff_settings(_options(first, names), _options(other, names))
        ),
        *diff_settings(_kernel_settings(first, shared), _kernel_settings(other, shared)),
    ]
    found = []
    for each in differences:
        one, two = ("absent" if value is None else value for value in (each.old, each.new))
        found.append(f"{each.path} is {one} in {first.location} and {two} in {other.location}")
    if found:
        raise NumdiffError(f"cannot merge shards of different captures: {'; '.join(shorten(found, _LISTED))}")
    if _shard(first)[2].plan != _shard(other)[2].plan:
        raise NumdiffError(
            f"cannot merge shards of different captures: {first.location} and {other.location} are parts of "
            f"different sweeps, of {_shard(first)[2].total:,} and {_shard(other)[2].total:,} cases. "
            "Were the kernels edited in between?"
        )


def _require_same_code(parts: list[Snapshot]) -> None:
    """Raise if two shards loaded different versions of a project file. What is installed may differ by machine."""
    holders: dict[str, Snapshot] = {}
    for part in parts:
        for name, digest in part.manifest.sources.items():
            if name.startswith("./") and digest != CHANGED:
                first = holders.setdefault(name, part)
                if first.manifest.sources[name] != digest:
                    raise NumdiffError(
                        f"cannot merge shards of different captures: {name} differs between {first.location} "
                        f"and {part.location}"
                    )


def _options(part: Snapshot, names: Iterable[str]) -> dict[str, Any]:
    options = {name: part.manifest.request.get(name, "the default") for name in names}
    if isinstance(options.get("targets"), list):  # Each machine may have its checkout in another folder.
        options["targets"] = [os.path.basename(str(target)) for target in options["targets"]]
    return options


def _kernel_settings(part: Snapshot, names: list[str]) -> dict[str, Any]:
    kernels, compared = part.manifest.kernels, ("backends", "reference", "rules")
    settings = {f"{name}'s {field}": getattr(kernels[name], field) for name in names for field in compared}
    return {"the digest of the kernels' code": part.manifest.code_digest} | settings


def _require_each_once(parts: list[Snapshot]) -> None:
    count, holders = _shard(parts[0])[1], defaultdict(list)
    for part in parts:
        holders[_shard(part)[0]].append(part.location)
    faults = [
        f"the parts overlap: shard {number}/{count} is in {' and in '.join(locations)}"
        for number, locations in holders.items()
        if len(locations) > 1
    ]
    if lacking := count - len(holders):
        numbers = range(1, min(count, len(holders) + _LISTED) + 1)
        missing = ", ".join(
            shorten([f"{each}/{count}" for each in numbers if each not in holders], _LISTED, total=lacking)
        )
        faults.insert(0, f"shard {missing} is missing" if lacking == 1 else f"shards {missing} are missing")
    if faults:
        raise NumdiffError(f"cannot merge: {'; '.join(shorten(faults, _LISTED))}")


def _require_apart(parts: list[Snapshot], place: Path | Url) -> None:
    for part in parts:
        root = part.folder.describe("")
        if root.rstrip("/") == str(place).rstrip("/") or (
            isinstance(place, Path) and os.path.realpath(root) == os.path.realpath(place)
        ):
            raise NumdiffError(f"{place} is one of the parts: merge into another folder")


def _in_order(parts: list[Snapshot]) -> list[tuple[Snapshot, Case]]:
    placed: dict[int, tuple[Snapshot, Case]] = {}
    holders: dict[str, Snapshot] = {}
    for part in parts:
        for place, case in zip(_shard(part)[2].places, part.manifest.cases, strict=True):
            if holders.setdefault(case.id, part) is not part:
                raise NumdiffError(
                    f"cannot merge: the parts overlap: {case.id} is in {holders[case.id].location} "
                    f"and in {part.location}"
                )
            placed[place] = part, case
    total = _shard(parts[0])[2].total
    if len(placed) != total or len(holders) != total:
        raise NumdiffError(f"cannot merge: cases are missing: the parts hold {len(placed):,} of {total:,}")
    return [placed[place] for place in sorted(placed)]


def _already_copied(earlier: Snapshot | None, cases: list[Case], place: Path | Url) -> list[Case]:
    """Return the cases that an interrupted merge of the same shards has copied intact."""
    if earlier is None:
        return []
    wanted = {case.id: case for case in cases}
    if earlier.manifest.planned != len(cases) or any(wanted.get(c.id) != c for c in earlier.manifest.cases):
        raise NumdiffError(
            f"cannot resume {place}: it holds other cases than these parts; replace it with --force"
        )
    return [case for case in earlier.manifest.cases if is_intact(case, earlier.folder)]


def _copy(part: Snapshot, case: Case, writer: SnapshotWriter) -> None:
    advice = "Repair that shard with 'numdiff capture --resume', and merge again with --force"
    try:
        copy_files(part.folder, files_of(case), writer.root)
    except DamagedError as error:
        raise NumdiffError(f"cannot merge: {error}. {advice}") from None
    if not is_intact(case, LocalFolder(str(writer.root))):
        raise NumdiffError(
            f"cannot merge: the files of {case.id} in {part.location} are damaged: they do not match their "
            f"digests. {advice}"
        )
    writer.add(case)
