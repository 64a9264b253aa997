"""Choosing a capture's folder when none is given, and checking that the capture will fit there."""

import contextlib
import itertools
import re
import shutil
from pathlib import Path
from typing import Any

from numdiff.capture.protocol import CaseJob, SizeEstimate
from numdiff.errors import NumdiffError
from numdiff.snapshot.manifest import MANIFEST
from numdiff.snapshot.reader import Snapshot, read_snapshot
from numdiff.snapshot.storage.folder import LocalFolder
from numdiff.text import size_text

HOME = Path("snapshots")
_SIBLINGS_READ = 10


def fresh_folder(environment: dict[str, Any], *, shard: list[int] | None = None) -> Path:
    """Create and return a folder such as ``snapshots/torch2.11.0-triton3.6.0-h100``, with ``-2`` if that is taken."""
    versions = [
        name + environment[name]["version"].partition("+")[0]
        for name in ("torch", "triton")
        if name in environment
    ]
    device = environment["device"]["name"].lower().removeprefix("nvidia ")
    stem = re.sub(r"[^a-z0-9.]+", "-", "-".join([*versions, device]).lower()).strip("-.")
    if shard:
        stem += f"-shard{shard[0]}of{shard[1]}"
    HOME.mkdir(exist_ok=True)
    folders = (HOME / (stem if count == 1 else f"{stem}-{count}") for count in itertools.count(1))
    return next(folder for folder in folders if _claim(folder))


def _claim(folder: Path) -> bool:
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


def latest_sibling(folder: Path, targets: list[str]) -> Path | None:
    """Return the latest whole capture beside ``folder`` that has the same targets and some of its cases."""
    manifests = [each for each in folder.parent.glob(f"[!.]*/{MANIFEST}") if each.parent.name != folder.name]
    for manifest in sorted(manifests, key=lambda each: each.lstat().st_mtime, reverse=True)[:_SIBLINGS_READ]:
        with contextlib.suppress(NumdiffError):
            other = _read(manifest.parent)
            whole = other.manifest.kind == "capture" and not other.incomplete
            if whole and other.manifest.request.get("targets", []) == targets:
                own = _read(folder).manifest
                if any(other.case(case) for case in own.cases):
                    return manifest.parent
    return None


def _read(folder: Path) -> Snapshot:
    return read_snapshot(LocalFolder(str(folder)), str(folder))


def check_space(
    folder: Path, jobs: list[CaseJob], estimates: dict[int, SizeEstimate], *, memory_bytes: int
) -> None:
    """Raise if the jobs are not expected to fit on the disk that holds ``folder``."""
    known = [estimates[job.index] for job in jobs if job.index in estimates]
    # A case whose inputs exceed the memory is recorded as out of memory and stores nothing.
    storable = [each for each in known if each.input_bytes <= memory_bytes] or known
    needed = sum(each.stored_bytes for each in storable) * len(jobs) / max(len(known), 1)
    existing = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise NumdiffError(
            f"not enough disk space for {folder}: about {size_text(needed)} is needed and {size_text(free)} is free. "
            "Narrow the sweep with --set or --num-inputs, or go ahead with --no-space-check"
        )
