"""Writing reports to files. A report replaces no data, and the last run's reports never stay in place."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from itertools import takewhile
from types import ModuleType

from numdiff.cli.output import say, write_file
from numdiff.errors import NumdiffError

# A flag, the module with its ``render`` and ``render_error``, and the flag's help.
FORMATS = {
    "json": ("numdiff.report.json_report", "Write every finding as JSON."),
    "markdown": ("numdiff.report.markdown", "Write a summary that fits a pull-request comment."),
    "junit": ("numdiff.report.junit", "Write JUnit XML, a test for each finding."),
    "html": ("numdiff.report.page", "Write one self-contained page, with error maps."),
}

_DATA = (".safetensors", ".npy", ".npz", ".pt", ".pth", ".pkl", ".pickle", ".bin", ".ckpt", ".toml", ".py")
# One of these is near the start of every report.
_MARKS = (b'"format": 1,\n "command": ', b"## numdiff ", b'<testsuites name="numdiff ', b": numdiff ")
_UNFINISHED = "numdiff is still running, or was killed before it could write this report"


def renderer(name: str) -> ModuleType:
    """Return the module that renders a format."""
    return import_module(FORMATS[name][0])


def write_report(path: str, text: str) -> None:
    """Write a report to a file, or to standard output if the path is ``-``."""
    if path == "-":
        say(text)
    else:
        write_file(path, text)


def check_destinations(command: str, files: Mapping[str, str], arguments: Iterable[object]) -> None:
    """Refuse a report that would replace data, such as anything that the command's other arguments name."""
    try:
        _check_destinations(files, arguments)
    except NumdiffError as error:
        _write_errors(command, _earlier_reports(files), str(error))
        raise


def _check_destinations(files: Mapping[str, str], arguments: Iterable[object]) -> None:
    words = (word for each in arguments for word in (each if isinstance(each, list) else [each]))
    inputs = [_resolved(word) for word in words if isinstance(word, str) and word]
    owners: dict[str, str] = {}
    for name, path in files.items():
        if not path or (path != "-" and os.path.isdir(path)):
            raise NumdiffError(f"--{name} needs a file's name or -, not {'the folder ' * bool(path)}{path!r}")
        if path.startswith("--"):
            raise NumdiffError(f"--{name} needs a file's name or -, but is followed by {path}")
        if _holds_data(path, inputs):
            raise NumdiffError(f"--{name} {path} would overwrite data: give the report a name of its own")
        other = owners.setdefault(_resolved(path), name)
        if other != name:
            raise NumdiffError(f"--{other} and --{name} cannot both be written to {path}")


def _resolved(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def _holds_data(path: str, inputs: list[str]) -> bool:
    real = _resolved(path)
    if path.lower().endswith(_DATA) or real.lower().endswith(_DATA):
        return True
    if not os.path.isfile(real) or not os.path.getsize(real) or _is_report(real):
        return False
    return os.path.basename(real) == "manifest.json" or any(
        real == each or real.startswith(each + os.sep) for each in inputs
    )


def _is_report(path: str) -> bool:
    with suppress(OSError):
        if os.path.isfile(path := _resolved(path)):
            with open(path, "rb") as file:
                start = file.read(1024)
            return any(mark in start for mark in _MARKS)
    return False


@contextmanager
def reporting_errors(command: str, files: Mapping[str, str]) -> Iterator[None]:
    """Make every report say why, if the block raises. Earlier reports go first, in case the process is killed."""
    _write_errors(command, _earlier_reports(files), _UNFINISHED)
    try:
        yield
    except BaseException as error:
        _write_errors(command, files, _cause(error))
        raise


def report_usage_error(command: str, words: Sequence[str], message: str) -> None:
    """Replace the earlier reports that a command line names, when it cannot be parsed.

    Other files stay as they are, since a flag may have taken one of the inputs for its value.
    """
    options, files = list(takewhile("--".__ne__, words)), {}
    for word, following in zip(options, [*options[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if flag.startswith("--") and flag[2:] in FORMATS:
            files[flag[2:]] = value if equals else following
    _write_errors(command, _earlier_reports(files), message)


def _earlier_reports(files: Mapping[str, str]) -> dict[str, str]:
    return {name: path for name, path in files.items() if path != "-" and _is_report(path)}


def _cause(error: BaseException) -> str:
    if isinstance(error, NumdiffError | OSError):
        return str(error)
    return "interrupted" if isinstance(error, KeyboardInterrupt | SystemExit) else repr(error)


def _write_errors(command: str, files: Mapping[str, str], message: str) -> None:
    for name, path in files.items():
        with suppress(NumdiffError):  # The first error is the one to tell.
            write_report(path, renderer(name).render_error(command, message))
