"""Connecting to a Ray cluster or starting one, and waiting for its tasks."""

import contextlib
import logging
import os
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock
from urllib.parse import urlsplit

from numdiff.cluster.files import Unreachable
from numdiff.compat.ray_private import on_loopback, without_api_server, without_uv_upload
from numdiff.errors import NumdiffError
from numdiff.snapshot.storage.urls import Url

LOCAL = "local"
ATTEMPTS = 4  # At a task whose process or node is lost, or that Ray ends for lack of memory.

# Despite its name, the first keeps Ray on 127.0.0.1 on any system. Without it, Ray finds its address by
# opening a socket towards a public one.
LOCAL_SETTINGS = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

_CONNECT_SECONDS = 10
_POLL_SECONDS = 2
_WITHOUT_NODES_SECONDS = 300  # Long enough for an autoscaler to replace the last one.


T = TypeVar("T")
# Tasks handed over for each that can run. Ray keeps a process on its GPU only while tasks wait for it;
# with all of them handed over, results and files could pile up without bound.
_DEPTH = 3


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Connect for the block, and send this numdiff to every node. A program's own connection is left as it is."""
    with mock.patch.dict(os.environ, LOCAL_SETTINGS if address == LOCAL else {}):
        ray = _import_ray()
        if ray.is_initialized():
            yield
            return
        try:
            with without_uv_upload():
                _start(ray, address)
            yield
        except ray.exceptions.RayError as error:
            raise NumdiffError(f"Ray could not run the job: {last_line(error)}") from None
        finally:
            ray.shutdown()


def _import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise NumdiffError("--ray needs Ray, which is not installed: pip install ray") from None
    return ray


def _start(ray: Any, address: str) -> None:
    package = Path(__file__).parents[1]
    options = {
        "address": address,
        "logging_level": logging.ERROR,
        "log_to_driver": False,
        "runtime_env": {"py_modules": [str(package)], "excludes": ["__pycache__"]},
    }
    url = Url(address if "://" in address else f"ray://{address}")
    try:
        if address == LOCAL:
            with without_api_server(), on_loopback():
                # Ray asks a metadata service about any TPU that it finds.
                ray.init(**options, include_dashboard=False, resources={"TPU": 0})
        else:
            _knock(address, url)
            ray.init(**options)
    except Exception as error:
        where = str(url) if "://" in address else str(url).removeprefix("ray://")
        raise NumdiffError(f"cannot use Ray at {where}: {url.scrubbed(last_line(error))}") from None


def _knock(address: str, url: Url) -> None:
    """Raise at once if nothing listens at the address. Ray itself would try for minutes."""
    if address != "auto":
        parts = urlsplit(str(url))
        if not parts.hostname or (parts.port is None and "://" not in address):
            raise ValueError("--ray takes local, auto, HOST:PORT or ray://HOST:PORT")
        socket.create_connection((parts.hostname, parts.port or 10001), _CONNECT_SECONDS).close()


def last_line(error: BaseException) -> str:
    """Return the last line of an error's message."""
    lines = str(error).strip().splitlines()
    return lines[-1].strip() if lines else type(error).__name__


def node_resources() -> list[dict[str, float]]:
    """Return the resources of each node that is alive."""
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def capacity(needs: dict[str, float]) -> int:
    """Return how many tasks with these needs the cluster can run at once."""
    return sum(int(min(has.get(name, 0) // need for name, need in needs.items())) for has in node_resources())


def _first_done(tasks: list[Any], needs: dict[str, float]) -> Any:
    """Wait for any task to finish. Raise if no fitting node is left for minutes, where Ray would wait for ever."""
    import ray

    last_seen = time.monotonic()
    while True:
        done, _ = ray.wait(tasks, timeout=_POLL_SECONDS, fetch_local=False)
        if done:
            return done[0]
        if capacity(needs):
            last_seen = time.monotonic()
        elif time.monotonic() - last_seen > _WITHOUT_NODES_SECONDS:
            wanted = " and ".join(f"{need:g} {name}" for name, need in needs.items())
            raise NumdiffError(
                f"the Ray cluster has had no node with {wanted} for {_WITHOUT_NODES_SECONDS} s"
            )


def _result_of(task: Any) -> Any:
    """Return a task's result. A ``NumdiffError`` in the task is raised as it was."""
    import ray

    try:
        return ray.get(task)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, NumdiffError):
            raise error.cause from None
        raise NumdiffError(f"a Ray task failed: {last_line(error)}") from None


def _losses() -> tuple[type[Exception], ...]:
    """Return the exceptions with which Ray says that it lost a task or its result."""
    from ray import exceptions

    names = (
        "WorkerCrashedError",
        "NodeDiedError",
        "OutOfMemoryError",
        "LocalRayletDiedError",
        "ObjectLostError",
    )
    return tuple(getattr(exceptions, name) for name in names)


def as_task(function: Callable[..., Any], needs: dict[str, float]) -> Any:
    """Return a function as a Ray task with these resources."""
    import ray

    # By default Ray ends a process after each task that used a GPU.
    options = {"num_cpus": needs.get("CPU", 0), "num_gpus": needs.get("GPU", 0), "max_calls": 0}
    # With any other count, Ray retries for ever a task that its memory monitor ended. So ``spread`` retries.
    return ray.remote(max_retries=0, **options)(function)


def spread(
    items: Sequence[T], submit: Callable[[T, set[str]], Any], needs: dict[str, float]
) -> Iterator[tuple[T, Any]]:
    """Run a task for each item. Yield the item with its result, or with Ray's exception if every attempt was lost.

    ``submit`` starts an item's task. It is told the places that a node could not read, and sends their files along.
    """
    import ray

    waiting = deque((item, 1) for item in items)  # Each with the number of its attempt.
    running: dict[Any, tuple[T, int]] = {}
    lacking: set[str] = set()
    try:
        while waiting or running:
            bound = _DEPTH * max(capacity(needs), 1) if waiting else 0
            while waiting and len(running) < bound:
                item, attempt = waiting.popleft()
                running[submit(item, lacking)] = item, attempt
            task = _first_done(list(running), needs)
            item, attempt = running.pop(task)
            try:
                result = _result_of(task)
            except Unreachable as error:
                waiting.appendleft((item, attempt))
                lacking.add(str(error))
                continue
            except _losses() as error:
                if attempt < ATTEMPTS:
                    waiting.appendleft((item, attempt + 1))
                    continue
                result = error
            yield item, result
    finally:
        for task in running if ray.is_initialized() else ():  # Else the call would start a cluster.
            ray.cancel(task)
