"""Running work on all cores, with its results in order and few of them pending."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from itertools import chain, islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST = 12  # Each holds a window in memory, and more would only wait for it.


def thread_count() -> int:
    """Return how many threads to measure with."""
    return min(
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, _MOST
    )


def in_parallel(
    function: Callable[[T], R], items: Iterable[T], *, most: int = _MOST
) -> Generator[R, None, None]:
    """Map a function over items on all cores. Closing the generator drops the work that has not begun."""
    rest, count = iter(items), min(thread_count(), most)
    first = list(islice(rest, 2))
    if count == 1 or len(first) < 2:
        yield from map(function, chain(first, rest))
        return
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(count)
    try:
        pending = deque(pool.submit(function, item) for item in chain(first, islice(rest, 3 * count)))
        while pending:
            yield pending.popleft().result()
            pending.extend(pool.submit(function, item) for item in islice(rest, 1))
    finally:
        pool.shutdown(cancel_futures=True)
