"""Whether a capture will fit on its disk."""

import shutil
from pathlib import Path

from numdiff.capture.request import Estimate, Job
from numdiff.errors import NumdiffError


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.0f} PB"


def check_space(folder: Path, jobs: list[Job], estimates: dict[int, Estimate], *, memory_bytes: int) -> None:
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
