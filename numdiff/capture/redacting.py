"""``--no-code``: failures without the lines of source that tracebacks and compilers quote."""

import re
from dataclasses import replace

from numdiff.snapshot.manifest import Case, Failure, Run

_FRAME = re.compile(r'^(?:[^\s:,][^:,\n]*, line \d+(?=: )|\s*File "[^"\n]*", line \d+)', re.MULTILINE)


def without_source(case: Case) -> Case:
    def redacted(run: Run) -> Run:
        return replace(run, failure=run.failure and _redacted(run.failure))

    return replace(
        case,
        inputs=redacted(case.inputs),
        reference=case.reference and redacted(case.reference),
        backends={name: redacted(run) for name, run in case.backends.items()},
    )


def _redacted(failure: Failure) -> Failure:
    """A message's later lines may quote anything. Triton's reason is the line after its last caret."""
    lines = re.split(r"\n|\\n", failure.message)[:1]  # An error inside another has its line ends escaped.
    if "CompilationError" in lines[0]:
        lines += re.findall(r"^ *\^\n(?!at \d+:\d+)(\S.*)", failure.message, re.MULTILINE)[-1:]
    frames = _FRAME.findall(failure.traceback or "")
    return replace(failure, message=" ".join(lines), traceback="\n".join(frames) or None)
