"""How far a comparison has got."""

import math
from collections.abc import Callable, Iterable

from numdiff.dtypes import DTYPES
from numdiff.judge.jobs import Progress
from numdiff.snapshot.reader import Snapshot


def byte_counter(report: Callable[[int, int], None], snapshots: Iterable[Snapshot]) -> Progress:
    """Tells ``report`` the bytes read so far, and their total as the manifests foretell it."""
    total = sum(
        math.prod(entry.shape) * DTYPES.get(entry.dtype, DTYPES["uint8"]).bits // 8
        for snapshot in snapshots
        for case in snapshot.manifest.cases
        for run in (case.inputs, *case.backends.values())
        for entry in run.tensors.values()
    )
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        report(min(done, total), total)

    return advance
