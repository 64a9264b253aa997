"""Handing tasks to Ray, which places and retries them, and taking their results as they come."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from numdiff.cluster.access import Unreachable
from numdiff.cluster.session import RETRIES, capacity, first_done, losses, result_of

T = TypeVar("T")

# Tasks handed over for each that can run. Ray keeps a process on its GPU only while tasks wait for it;
# with all of them handed over, results and files could pile up without bound.
_DEPTH = 3


def as_task(function: Callable[..., Any], needs: dict[str, float]) -> Any:
    import ray

    # By default Ray ends a process after each task that used a GPU.
    options = {"num_cpus": needs.get("CPU", 0), "num_gpus": needs.get("GPU", 0), "max_calls": 0}
    return ray.remote(max_retries=RETRIES, **options)(function)


def spread(
    items: Sequence[T], submit: Callable[[T, set[str]], Any], needs: dict[str, float]
) -> Iterator[tuple[T, Any]]:
    """Each item with its task's result, or with Ray's exception if every attempt was lost.

    ``submit`` starts an item's task. It is told the places that a node could not read, and sends their files along.
    """
    import ray

    waiting = deque(items)
    running: dict[Any, T] = {}
    lacking: set[str] = set()
    try:
        while waiting or running:
            bound = _DEPTH * max(capacity(needs), 1) if waiting else 0
            while waiting and len(running) < bound:
                item = waiting.popleft()
                running[submit(item, lacking)] = item
            task = first_done(list(running), needs)
            item = running.pop(task)
            try:
                result = result_of(task)
            except Unreachable as error:
                waiting.appendleft(item)
                lacking.add(str(error))
                continue
            except losses() as error:
                result = error
            yield item, result
    finally:
        for task in running if ray.is_initialized() else ():  # Else the call would start a cluster.
            ray.cancel(task)
