"""Judging in batches: the logic is written a tensor at a time, and the measuring is done in bulk.

A job is a generator. It yields the pairs that it needs assessed, is sent their assessments, and returns its
result. ``together`` makes one job of many, so thousands of small tensors reach the engine in one call.
"""

from collections.abc import Callable, Generator, Iterable
from itertools import islice
from typing import Any, TypeVar

from numdiff.judge.assessment import Assessment, Pair
from numdiff.judge.values import assess

T = TypeVar("T")
Job = Generator[list[Pair], list[Assessment], T]
Progress = Callable[[int], None]  # Is told of each further number of bytes that was read.

_BATCH = 2048  # Jobs alive at a time: enough to repay an engine's start, few enough to bound memory.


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
        answer = list(assess(pairs, progress=progress)) if pairs else []
