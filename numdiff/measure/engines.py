"""Hands each job to the engine that will finish first."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from numdiff.arrays import device_bytes
from numdiff.errors import DamagedError
from numdiff.measure import numpy_engine
from numdiff.measure.pieces import PIECE
from numdiff.measure.totals import Job, Totals

# Told a job's place in the list, and that so many more elements are done.
Advance = Callable[[int, int], None]
Found = dict[int, Totals | DamagedError]

# In elements. Smaller jobs are quicker in NumPy's batches than one by one in a kernel.
SMALLEST_ON_CPU, SMALLEST_ON_GPU = 1 << 12, 1 << 18
# NumPy measures so many in the time that loading the CPU kernel takes, and that compiling it takes.
REPAYS_LOADING, REPAYS_COMPILING = 1 << 20, 1 << 27

_asked = {False: 0, True: 0}  # Elements that this process could have given to the quick and careful kernels.
_gpu_failures: list[str] = []


def measure(jobs: Sequence[Job], *, advance: Advance | None = None) -> list[Totals | DamagedError]:
    """Each job's totals, or the error that kept its bytes from being read."""
    tell = advance or (lambda place, elements: None)
    large = [place for place, job in enumerate(jobs) if job.old.size >= SMALLEST_ON_CPU]
    found = _on_gpu(jobs, large, tell)
    found |= _on_cpu(jobs, [place for place in large if place not in found], tell)
    found |= _by_definition(jobs, [place for place in range(len(jobs)) if place not in found], tell)
    return [found[place] for place in range(len(jobs))]


def _on_gpu(jobs: Sequence[Job], places: list[int], advance: Advance) -> Found:
    found: Found = {}
    for place in places:
        if _suits_gpu(jobs[place]) and (totals := _by_triton(jobs[place])):
            found[place] = totals
            advance(place, jobs[place].old.size)
    return found


def _suits_gpu(job: Job) -> bool:
    tensors = [device_bytes(array) for array in (job.old, job.new, job.reference or job.old)]
    if any(tensor is None or not tensor.is_cuda or tensor.device != tensors[0].device for tensor in tensors):
        return False
    interpreted = os.environ.get("TRITON_INTERPRET", "").lower() not in ("", "0", "false", "off", "no", "n")
    return job.old.size >= SMALLEST_ON_GPU and not interpreted and not _gpu_failures


def _by_triton(job: Job) -> Totals | None:
    from numdiff.measure.records import is_supported

    try:
        from numdiff.measure import triton_engine

        return triton_engine.measure(job) if is_supported(job) else None
    except Exception as error:  # Triton is itself under test, and may be missing, too old or broken.
        _gpu_failures.append(type(error).__name__)
        if not isinstance(error, ModuleNotFoundError):
            reason = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
            warnings.warn(
                f"numdiff measures on the CPU, since its GPU kernel failed ({reason})", stacklevel=1
            )
        return None


def _on_cpu(jobs: Sequence[Job], places: list[int], advance: Advance) -> Found:
    if not places:
        return {}
    from numdiff.measure import records

    places = [place for place in places if records.is_supported(jobs[place])]
    for place in places:
        _asked[not records.suits_float32(jobs[place])] += jobs[place].old.size
    if sum(_asked.values()) < REPAYS_LOADING:
        return {}
    from numdiff.measure import compiled, numba_engine

    ready = {careful: _kernel(careful) for careful in _asked if _asked[careful]}
    places = [place for place in places if ready[not records.suits_float32(jobs[place])]]

    def kernels(careful: bool, elements: int) -> compiled.Kernel | None:
        if not ready.get(careful):
            _asked[careful] += elements
            ready[careful] = _kernel(careful)
        return ready[careful]

    totals = numba_engine.measure(
        [jobs[at] for at in places], kernels, lambda at, done: advance(places[at], done)
    )
    return dict(zip(places, totals, strict=True))


def _kernel(careful: bool) -> Callable[[int, int, int, int], object] | None:
    from numdiff.measure import compiled

    return compiled.kernel(careful=careful, may_compile=_asked[careful] >= REPAYS_COMPILING)


def _by_definition(jobs: Sequence[Job], places: list[int], advance: Advance) -> Found:
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for place in places:
        groups[_likeness(jobs[place])].append(place)
    found: Found = {}
    for group in groups.values():
        together = max(PIECE // jobs[group[0]].old.size, 1)
        for start in range(0, len(group), together):
            found |= _measure_batch(jobs, group[start : start + together], advance)
    return found


def _likeness(job: Job) -> Hashable:
    tensors = job.old.shape, job.old.dtype, job.new.dtype, job.reference and job.reference.dtype
    limits = job.local is None, job.tolerance, job.ulps, job.bitwise, job.forgive
    return tensors, limits, job.dtype, job.step, job.smallest


def _measure_batch(jobs: Sequence[Job], places: list[int], advance: Advance) -> Found:
    def tell(elements: int) -> None:
        for place in places:
            advance(place, elements)

    try:
        return dict(
            zip(places, numpy_engine.measure_alike([jobs[place] for place in places], tell), strict=True)
        )
    except DamagedError as error:
        if len(places) == 1:
            return {places[0]: error}
        return {place: _measure_batch(jobs, [place], advance)[place] for place in places}
