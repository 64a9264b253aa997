"""Writing to the terminal, to a pipe or to a file, so that no accident there changes an exit status."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TextIO

from numdiff.errors import NumdiffError

_BAR_AFTER_SECONDS = 0.5


def say(text: str, stream: TextIO | None = None) -> None:
    """Write ``text`` as it is. A reader that has gone, as after ``| head``, is no error."""
    stream = stream or sys.stdout
    if stream is None:  # It was closed before the command began.
        return
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        silence(stream)
        if not isinstance(error, BrokenPipeError) and stream is not sys.stderr:
            raise NumdiffError(f"cannot write to standard output: {error.strerror}") from None


def silence(stream: TextIO) -> None:
    """Python flushes the stream again as it exits, and would then exit 120."""
    with suppress(OSError, ValueError), open(os.devnull, "w") as nothing:
        os.dup2(nothing.fileno(), stream.fileno())


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def wants_colour(stream: TextIO | None) -> bool:
    return is_terminal(stream) and not os.environ.get("NO_COLOR")


def write_file(path: str, text: str) -> None:
    try:
        path = os.path.expanduser(path)
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.write(text)
    except OSError as error:
        raise NumdiffError(f"cannot write the report {path}: {error.strerror}") from None


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None] | None]:
    """A function to tell of the bytes done and their total. The bar shows on a terminal, once the job is long."""
    if not is_terminal(sys.stderr):
        yield None
        return
    start = time.monotonic()
    bars: list[Any] = []
    with ExitStack() as stack:

        def advance(done: int, total: int) -> None:
            if not bars and time.monotonic() - start > _BAR_AFTER_SECONDS:
                bars.append(stack.enter_context(_bar(description)))
            for bar in bars:
                bar.update(bar.task_ids[0], completed=done, total=total)

        yield advance


def _bar(description: str) -> Any:
    from rich import progress
    from rich.console import Console

    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn())
    bar = progress.Progress(description, *columns, console=Console(stderr=True), transient=True)
    bar.add_task(description)
    return bar
