"""Hands each job to an engine."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from numdiff.errors import DamagedError
from numdiff.measure import numpy_engine
from numdiff.measure.pieces import PIECE
from numdiff.measure.totals import Job, Totals

Advance = Callable[
    [int, int], None
]  # Told a job's place in the list, and that so many more elements are done.


def measure(jobs: Sequence[Job], *, advance: Advance | None = None) -> list[Totals | DamagedError]:
    """Each job's totals, or the error that kept its bytes from being read."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for place, job in enumerate(jobs):
        groups[_likeness(job)].append(place)
    found: dict[int, Totals | DamagedError] = {}
    for group in groups.values():
        together = max(PIECE // jobs[group[0]].old.size, 1)
        for start in range(0, len(group), together):
            found |= _measure_batch(jobs, group[start : start + together], advance)
    return [found[place] for place in range(len(jobs))]


def _likeness(job: Job) -> Hashable:
    tensors = job.old.shape, job.old.dtype, job.new.dtype, job.reference and job.reference.dtype
    limits = job.local is None, job.tolerance, job.ulps, job.bitwise, job.forgive
    return tensors, limits, job.dtype, job.step, job.smallest


def _measure_batch(
    jobs: Sequence[Job], places: list[int], advance: Advance | None
) -> dict[int, Totals | DamagedError]:
    def tell(elements: int) -> None:
        for place in places if advance else ():
            advance(place, elements)  # type: ignore[misc]

    try:
        return dict(
            zip(places, numpy_engine.measure_alike([jobs[place] for place in places], tell), strict=True)
        )
    except DamagedError as error:
        if len(places) == 1:
            return {places[0]: error}
        return {place: _measure_batch(jobs, [place], advance)[place] for place in places}
