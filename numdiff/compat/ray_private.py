"""Every private name of Ray that numdiff uses. If one is gone, ``IncompatibleError`` says which."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

from numdiff.errors import IncompatibleError

_API_SERVER = "ray._private.node.Node.start_api_server"
_FOLLOWS_UV = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
_CONSTANTS = "ray._private.ray_constants"


def without_api_server() -> AbstractContextManager[None]:
    """Keep a Ray cluster that starts in this block from starting its API server, which tasks do not need.

    Even with the dashboard and usage statistics off, that server asks three clouds' metadata services which of them
    it runs on. No setting stops that, so no cluster is started if this patch cannot be made.
    """
    return _patched(_API_SERVER)


def on_loopback() -> AbstractContextManager[None]:
    """Keep a cluster that starts in this block on 127.0.0.1, even if Ray read its variables before they were set."""
    return _patched(f"{_CONSTANTS}.ENABLE_RAY_CLUSTER", new=False)


def without_uv_upload() -> AbstractContextManager[None]:
    """Keep Ray from uploading the working directory when this process was started by ``uv run``.

    Ray has a variable for this, but reads it once, when it is imported. A user who sets it has the last word.
    A Ray from before this feature lacks the constant.
    """
    if _FOLLOWS_UV in os.environ:
        return nullcontext()
    return _patched(f"{_CONSTANTS}.{_FOLLOWS_UV}", new=False, create=True)


@contextmanager
def _patched(name: str, **options: Any) -> Iterator[None]:
    import ray

    with ExitStack() as stack:
        try:
            stack.enter_context(mock.patch(name, **options))
        except (ImportError, AttributeError):
            raise IncompatibleError("Ray", ray.__version__, name) from None
        yield
