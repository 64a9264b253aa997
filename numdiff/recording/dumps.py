"""Sending ``numdiff.dump`` to the recordings that are open. This works without torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Listener = Callable[[str, Any], None]

listeners: list[Listener] = []


@contextmanager
def dumping_to(listener: Listener) -> Iterator[None]:
    """Give each value that is dumped in the block to ``listener``, with its name."""
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)
