"""Describing what went wrong in a kernel, whether it raised an exception or ended its process."""

import re
import signal
import traceback
from dataclasses import replace
from pathlib import Path

from numdiff.errors import NumdiffError
from numdiff.snapshot.manifest import Case, Failure, FailureKind, Stage, map_runs

_MAX_MESSAGE = 2000
_FRAMES = 8
_OWN_CODE = (str(Path(__file__).parent), str(Path(__file__).parents[1] / "compat"), "<frozen")
_KINDS: dict[FailureKind, str] = {
    "out_of_memory": r"MemoryError|out of memory|can(no|')t allocate memory|ALLOC_FAILED|bad_alloc",
    "int32_overflow": r"32BitIndex|32.?bit index|\bINT(32)?_MAX\b|int32_t>::max|numeric_limits<int>::max"
    r"|\b214748364[78]\b|integer out of range|greater than maximum$"
    r"|(\bint(32(_t)?)?|32.bit)\b.*overflow|overflow.*\b(int32|32.bit)",
    "device_error": r"(CUDA|HIP) error|Triton Error \[(CUDA|HIP)\]|AcceleratorError",
}
_BAD_ADDRESS = re.compile(r"illegal memory access|SIGSEGV|SIGBUS|Memory access fault")
_LABELS = {"out_of_memory": "out of memory", "int32_overflow": "int32 overflow"}


_FRAME = re.compile(r'^(?:[^\s:,][^:,\n]*, line \d+(?=: )|\s*File "[^"\n]*", line \d+)', re.MULTILINE)


def text_of(error: BaseException) -> str:
    """Return an exception's message, even if its ``__str__`` raises."""
    try:
        return str(error)
    except BaseException as inner:
        return f"(its message cannot be shown: str() raised {type(inner).__name__})"


def summary_of(error: BaseException) -> str:
    """Return an exception's type and message, in bounded length."""
    text = text_of(error).strip()
    if not isinstance(error, NumdiffError):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    half = _MAX_MESSAGE // 2  # A compiler puts its reason last.
    return text if len(text) <= _MAX_MESSAGE else f"{text[:half]} [...] {text[-half:]}"


def user_frames(error: BaseException) -> list[str]:
    """Return the last frames outside numdiff. They give file names without folders, since snapshots get shared."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(_OWN_CODE)]
    return [f"{Path(frame.filename).name}, line {frame.lineno}: {frame.line}" for frame in theirs[-_FRAMES:]]


def from_exception(error: BaseException, stage: Stage) -> Failure:
    """Return the failure for an exception, with its kind recognised from the message."""
    message = summary_of(error)
    kinds = (kind for kind, pattern in _KINDS.items() if re.search(pattern, message, re.IGNORECASE))
    kind: FailureKind = next(kinds, "exception")
    if kind in _LABELS:
        message = f"{_LABELS[kind]}: {message}"
    return Failure(kind, message, stage, "\n".join(user_frames(error)) or None)


def from_exit(status: int | None, stage: Stage, log: str) -> Failure:
    """Return the failure for a worker that ended. ``log`` is what it printed during the step.

    The status is None if the worker closed its pipe, and then had to be killed.
    """
    if status is None:
        how = "stopped answering"
    elif status >= 0:
        how = f"exited with status {status}"
    else:
        name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
        how = f"was ended by {name} ({signal.strsignal(-status)})"
    said = re.sub(r'File "[^"]*/', 'File "', log.partition("\nExtension modules:")[0]).strip()
    if status == -signal.SIGKILL:
        return Failure("crash", f"the worker {how}: most often the system ran out of memory", stage)
    return Failure("crash", f"the worker {how}", stage, said[:_MAX_MESSAGE] or None)


def at_large_size(failure: Failure) -> Failure:
    """Relabel a bad address in a case with offsets past 2^31, which is nearly always an offset that wrapped."""
    if not _BAD_ADDRESS.search(failure.message):
        return failure
    message = f"likely int32 overflow, as an input has offsets past 2^31: {failure.message}"
    return replace(failure, kind="int32_overflow", message=message)


def without_source(case: Case) -> Case:
    """Return the case without the source lines that tracebacks and compilers quote, for ``--no-code``."""
    return map_runs(case, lambda run: replace(run, failure=run.failure and _redact(run.failure)))


def _redact(failure: Failure) -> Failure:
    """Keep only the first line of the message, and for Triton the reason after the last caret. Others may quote
    source.
    """
    lines = re.split(r"\n|\\n", failure.message)[:1]  # An error inside another has its line ends escaped.
    if "CompilationError" in lines[0]:
        lines += re.findall(r"^ *\^\n(?!at \d+:\d+)(\S.*)", failure.message, re.MULTILINE)[-1:]
    frames = _FRAME.findall(failure.traceback or "")
    return replace(failure, message=" ".join(lines), traceback="\n".join(frames) or None)
