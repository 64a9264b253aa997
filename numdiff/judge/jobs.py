"""Judging in batches: the logic is written a tensor at a time, and the measuring is done in bulk.

A job is a generator. It yields the pairs that it needs assessed, is sent their assessments, and returns its
result. ``together`` makes one job of many, so thousands of small tensors reach the engine in one call.
"""

from collections.abc import Callable, Generator, Iterable
from itertools import islice
from typing import Any, TypeVar

from numdiff.arrays import Array
from numdiff.judge.assessment import Assessment, Pair
from numdiff.judge.values import assess
from numdiff.measure.dispatch import numpy_only
from numdiff.snapshot.storage.safetensors_io import preload

T = TypeVar("T")
Job = Generator[list[Pair], list[Assessment], T]
Progress = Callable[[int], None]  # Is told of each further number of bytes that was read.

_BATCH = 2048  # Jobs alive at a time: enough to repay an engine's start, few enough to bound memory.
_SMALL_BYTES, _PRELOADED_BYTES = 64 << 10, 32 << 20
_NEAR = 2e-5  # Twice the relative error that the engines' tests allow.
_DECIDED_EXACTLY = {"rtol", "atol", "ulps", "exact", "outliers"}


def together(jobs: Iterable[Job[T]]) -> Job[list[T]]:
    """The results of all the jobs, in their order."""
    remaining, results = iter(jobs), []
    while batch := list(islice(remaining, _BATCH)):
        results += yield from _in_step(batch)
    return results


def _in_step(jobs: list[Job[T]]) -> Job[list[T]]:
    results: list[Any] = [None] * len(jobs)
    answers: dict[int, Any] = dict.fromkeys(range(len(jobs)))
    while True:
        requests = {}
        for number, answer in answers.items():
            try:
                requests[number] = jobs[number].send(answer)
            except StopIteration as stop:
                results[number] = stop.value
        if not requests:
            return results
        assessed = iter((yield [pair for pairs in requests.values() for pair in pairs]))
        answers = {number: list(islice(assessed, len(pairs))) for number, pairs in requests.items()}


def finish(job: Job[T], progress: Progress | None = None) -> T:
    answer: Any = None
    while True:
        try:
            pairs = job.send(answer)
        except StopIteration as stop:
            return stop.value
        answer = _assessed(pairs, progress) if pairs else []


def _assessed(pairs: list[Pair], progress: Progress | None) -> list[Assessment]:
    """The compiled engines sum in float32, so the definition decides whatever is within their error of a limit."""
    found = assess(_preloaded(pairs), progress=progress)
    near = [place for place, each in enumerate(found) if _is_near_limit(each)]
    with numpy_only():
        for place, exact in zip(near, assess([pairs[place] for place in near]), strict=True):
            found[place] = exact
    return found


def _is_near_limit(found: Assessment) -> bool:
    return 0 < abs((found.limit_used or 0) - 1) < _NEAR and not found.limits.keys() <= _DECIDED_EXACTLY


def _preloaded(pairs: list[Pair]) -> list[Pair]:
    """A small tensor is read several times, and opening its file each time would cost more than measuring it."""
    small: list[Array] = []
    room = _PRELOADED_BYTES
    for pair in pairs:
        nbytes = pair.old.nbytes + pair.new.nbytes
        if nbytes <= _SMALL_BYTES and nbytes <= room:
            room -= nbytes
            small += pair.old, pair.new
    held = preload(small)
    return [pair.of(held.get(pair.old, pair.old), held.get(pair.new, pair.new)) for pair in pairs]
