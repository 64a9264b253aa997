"""Every private name of Ray that numdiff uses. If one is gone, ``IncompatibleError`` says which."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

from numdiff.errors import IncompatibleError

_API_SERVER = "ray._private.node.Node.start_api_server"


@contextmanager
def without_api_server() -> Iterator[None]:
    """Keep a Ray cluster that starts in this block from starting its API server, which tasks do not need.

    Even with the dashboard and usage statistics off, that server asks three clouds' metadata services which of them
    it runs on. No setting stops that, so no cluster is started if this patch cannot be made.
    """
    import ray

    with ExitStack() as stack:
        try:
            stack.enter_context(mock.patch(_API_SERVER))
        except (ImportError, AttributeError):
            raise IncompatibleError("Ray", ray.__version__, _API_SERVER) from None
        yield
