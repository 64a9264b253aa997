"""Recording a whole model from Python. Neither function imports torch until a recording begins."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from numdiff.errors import NumdiffError
from numdiff.recording.dumps import listeners


@contextmanager
def record(
    model: Any,
    path: str | os.PathLike[str],
    *,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    depth: int | None = None,
    inputs_from: str | os.PathLike[str] | None = None,
    force: bool = False,
    noise: bool | None = None,
    optimizer: Any = None,
) -> Iterator[None]:
    """Store the inputs, weights, outputs and gradients of each module that runs in the block, as a snapshot.

    The block's own results are the same as without recording. If it raises, the snapshot is incomplete.

    >>> with numdiff.record(model, "snapshots/new", inputs_from="snapshots/old"):
    ...     model(tokens).loss.backward()

    Args:
        include: Globs over module names. Only these modules, those below them and the model are recorded.
        exclude: Globs over module names. These modules and those below them are left out.
        depth: How many levels below the model to record; 0 is the model alone.
        inputs_from: An earlier recording. Each module is run on its stored inputs, and again in float64.
        force: Replace the snapshot that is at ``path``.
        noise: Whether to measure rounding noise, for which the model runs five more times when the block ends. By
            default it does within a budget, unless those runs may have effects that cannot be undone. A replay does for
            each module that has a result which is not old's.
        optimizer: An optimizer, or a list of them. Each step's settings, gradients, updates and state are stored too.
    """
    from numdiff.recording.session import recording

    filters = {"include": _globs(include), "exclude": _globs(exclude), "depth": depth}
    old = None if inputs_from is None else os.fspath(inputs_from)
    with (
        _folder(path, old, force=force) as folder,
        recording(model, folder, filters, inputs_from=old, force=force, noise=noise, optimizer=optimizer),
    ):
        yield


def _folder(path: str | os.PathLike[str], old: str | None, *, force: bool) -> AbstractContextManager[Path]:
    """For a URL, a temporary one that is uploaded afterwards."""
    from torch import distributed

    from numdiff.snapshot.storage.urls import display_location, parse_location

    place = parse_location(path)
    if isinstance(place, Path):
        return nullcontext(place.expanduser())
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        raise NumdiffError(f"the ranks of a job record into a folder that they share, not into {place}")
    if old is not None and display_location(old).rstrip("/") == str(place).rstrip("/"):
        raise NumdiffError(f"a replay cannot replace {place}, which it is to be compared with")
    from numdiff.snapshot.writing.upload import upload_afterwards

    return upload_afterwards(place, force=force)


def dump(name: str, tensor: Any) -> None:
    """Store an intermediate value while a ``record`` block runs. At any other time, do nothing.

    It may be a tensor, a number, or a tuple, list or dict of them.

    >>> scores = query @ key.mT
    >>> numdiff.dump("scores", scores)
    """
    for listener in listeners:
        if not isinstance(name, str) or not name:
            raise NumdiffError(
                f"dump takes a name and then a value, but got a {type(name).__name__} or no name"
            )
        listener(name, tensor)


def _globs(patterns: str | Iterable[str]) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)
