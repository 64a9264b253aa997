"""A copy of a worker from before it opened its device or imported a kernel. It makes calls in new processes."""

import contextlib
import os
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any


class Spare:
    """Forks when it is made. It is in its worker's process group, so it ends with that, and so do its children."""

    def __init__(self, load: Callable[[], Any]) -> None:
        """``load`` sets a new process up. Its result is the first argument of each function that is called there."""
        self._connection, theirs = Pipe()
        if os.fork() == 0:
            try:
                self._connection.close()
                _serve(theirs, load)
            finally:
                os._exit(0)
        theirs.close()

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return the result of a function in a new process, or None if it raised or crashed. All is pickled."""
        with contextlib.suppress(OSError, EOFError):
            self._connection.send((function, arguments))
            return self._connection.recv()
        return None


def _serve(worker: Connection, load: Callable[[], Any]) -> None:
    while True:
        function, arguments = worker.recv()
        results, theirs = Pipe(duplex=False)
        if (child := os.fork()) == 0:
            try:
                theirs.send(function(load(), *arguments))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        theirs.close()
        # A process that the child started may keep the pipe open, so its end is not waited for.
        ended = False
        while not (ended or results.poll(0.1)):
            ended = os.waitpid(child, os.WNOHANG)[0] == child
        result = None
        with results, contextlib.suppress(OSError, EOFError):
            result = results.recv() if results.poll() else None
        if not ended:
            os.waitpid(child, 0)
        worker.send(result)
