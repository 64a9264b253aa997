"""Handing each request to the engine that will finish first: Triton on a GPU, Numba on the CPU, or NumPy."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from numdiff.arrays import device_bytes
from numdiff.errors import DamagedError
from numdiff.measure import compiled, numpy_engine
from numdiff.measure.fallback import warn_of_fallback
from numdiff.measure.stats import ErrorStats, Peaks, StatsRequest
from numdiff.measure.tiles import PIECE

# Told a job's place in the list, and that so many more elements are done.
Advance = Callable[[int, int], None]
_StatsByIndex = dict[int, ErrorStats | DamagedError]
_Alike = Callable[[Sequence[StatsRequest]], list[ErrorStats]]

# In elements. Below these, NumPy has finished before a kernel is found and its record read.
SMALLEST_CALL, SMALLEST_ON_GPU = 1 << 17, 1 << 18
# NumPy measures so many in the time that loading the CPU kernel takes, and in half the time that compiling it takes.
REPAYS_LOADING, REPAYS_COMPILING = 1 << 24, 1 << 27
REPAYS_TRITON = 1 << 25  # And in the time that one variant of the GPU kernel takes to compile.

_asked = {False: 0, True: 0}  # Elements that this process could have given to the quick and careful kernels.
_asked_on_gpu: Counter[Hashable] = Counter()  # The same for each variant of the GPU kernel.
_gpu_failures: list[str] = []
_numpy_only = ContextVar("by_definition_only", default=False)


def measure(
    requests: Sequence[StatsRequest], *, advance: Advance | None = None, peaks: Peaks | None = None
) -> list[ErrorStats | DamagedError]:
    """Return each request's statistics, or the error that kept its bytes from being read.

    Passes over the same tensors can share ``peaks``, which starts empty.
    """
    on_cpu = partial(_on_cpu, peaks={} if peaks is None else peaks)
    tell = advance or (lambda place, elements: None)
    found: _StatsByIndex = {}
    for engine in (_on_numpy,) if _numpy_only.get() else (_on_gpu, on_cpu, _on_numpy):
        if len(found) < len(requests):
            found |= engine(requests, [place for place in range(len(requests)) if place not in found], tell)
    return [found[place] for place in range(len(requests))]


@contextmanager
def numpy_only() -> Iterator[None]:
    """Make only the NumPy engine measure within the block."""
    token = _numpy_only.set(True)
    try:
        yield
    finally:
        _numpy_only.reset(token)


def _on_gpu(requests: Sequence[StatsRequest], places: list[int], advance: Advance) -> _StatsByIndex:
    found: _StatsByIndex = {}
    for place in places:
        if (
            _suits_gpu(requests[place])
            and _repays_triton(requests[place])
            and (totals := _by_triton(requests[place]))
        ):
            found[place] = totals
            advance(place, requests[place].old.size)
    return found


def _suits_gpu(request: StatsRequest) -> bool:
    if device_bytes(request.old) is None or request.old.size < SMALLEST_ON_GPU or _gpu_failures:
        return False
    tensors = list(map(device_bytes, request.arrays))
    if any(tensor is None or not tensor.is_cuda or tensor.device != tensors[0].device for tensor in tensors):
        return False
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("", "0", "false", "off", "no", "n")


def _repays_triton(request: StatsRequest) -> bool:
    """Return whether the GPU kernel can take the request, and this process has had enough like it to repay
    compiling.
    """
    from numdiff.measure.gpu.variants import variant_for

    if (variant := variant_for(request)) is None:
        return False
    _asked_on_gpu[variant] += request.old.size
    return _asked_on_gpu[variant] >= REPAYS_TRITON


def _by_triton(request: StatsRequest) -> ErrorStats | None:
    try:
        from numdiff.measure.gpu import engine

        return engine.measure(request, with_trial=True)
    except Exception as error:  # Triton is itself under test, and may be missing, too old or broken.
        _gpu_failures.append(type(error).__name__)
        if not isinstance(error, ModuleNotFoundError):
            warn_of_fallback("on the CPU", "GPU", error)
        return None


def _on_cpu(
    requests: Sequence[StatsRequest], places: list[int], advance: Advance, peaks: Peaks
) -> _StatsByIndex:
    if not (places := _worth_a_kernel(requests, places)):
        return {}
    from numdiff.measure.cpu import engine

    large = [place for place in places if requests[place].old.size > PIECE]
    small = [place for place in places if requests[place].old.size <= PIECE]
    totals = engine.measure_large(
        [requests[at] for at in large], _kernel, lambda at, done: advance(large[at], done), peaks
    )
    together = partial(engine.measure_alike, kernels=_kernel)
    return dict(zip(large, totals, strict=True)) | _in_batches(
        requests, small, advance, together, threads=False
    )


def _worth_a_kernel(requests: Sequence[StatsRequest], places: list[int]) -> list[int]:
    """Return the requests that a CPU kernel can take, once this process has had enough of them to repay its start."""
    if sum(requests[place].old.size for place in places) < SMALLEST_CALL:
        return []
    from numdiff.measure.cpu.engine import is_supported, needs_care

    kinds = {place: needs_care(requests[place]) for place in places if is_supported(requests[place])}
    for place, careful in kinds.items():
        _asked[careful] += requests[place].old.size
    if sum(_asked.values()) < REPAYS_LOADING and not compiled.is_loaded():
        return []
    ready = {careful: _kernel(careful, 0) for careful in set(kinds.values())}
    return [place for place, careful in kinds.items() if ready[careful]]


def _kernel(careful: bool, elements: int) -> compiled.Kernel | None:
    """Return a CPU kernel if it is worth having. Elements that the quick one passes on count towards the careful
    one.
    """
    _asked[True] += careful * elements
    return compiled.kernel(careful=careful, may_compile=_asked[careful] >= REPAYS_COMPILING)


def _on_numpy(requests: Sequence[StatsRequest], places: list[int], advance: Advance) -> _StatsByIndex:
    found: _StatsByIndex = {}
    for place in places:
        if requests[place].old.size > PIECE:
            engine = partial(numpy_engine.measure_alike, advance=partial(advance, place))
            found |= _measure_batch(requests, engine, [place])
    small = [place for place in places if place not in found]
    return found | _in_batches(requests, small, advance, numpy_engine.measure_alike, threads=True)


def _in_batches(
    requests: Sequence[StatsRequest], places: list[int], advance: Advance, engine: _Alike, *, threads: bool
) -> _StatsByIndex:
    """Measure small requests, with like ones together. Threads do not help a kernel, whose time goes to Python."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for place in places:
        groups[_batch_key(requests[place])].append(place)
    batches = []
    for group in groups.values():
        together = PIECE // requests[group[0]].old.size
        batches += [group[start : start + together] for start in range(0, len(group), together)]
    work, found = partial(_measure_batch, requests, engine), _StatsByIndex()
    own = [requests[place] for place in places]
    for batch in numpy_engine.in_threads(work, batches, own) if threads else map(work, batches):
        found |= batch
        for place in batch:
            advance(place, requests[place].old.size)
    return found


def _batch_key(request: StatsRequest) -> Hashable:
    tensors = (
        request.old.shape,
        request.old.dtype,
        request.new.dtype,
        request.reference and request.reference.dtype,
    )
    limits = (
        request.local is None,
        request.tolerance,
        request.ulps,
        request.bitwise,
        request.places_only,
        request.noise is None,
        request.cap,
    )
    return tensors, limits, request.dtype, request.step, request.smallest


def _measure_batch(requests: Sequence[StatsRequest], engine: _Alike, places: list[int]) -> _StatsByIndex:
    try:
        return dict(zip(places, engine([requests[place] for place in places]), strict=True))
    except DamagedError as error:
        if len(places) == 1:
            return {places[0]: error}
        return {place: _measure_batch(requests, engine, [place])[place] for place in places}
