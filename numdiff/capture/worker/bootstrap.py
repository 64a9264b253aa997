"""The script that starts a worker, in this interpreter or in one where numdiff is not installed.

Only the numdiff package itself is made importable there, never the packages beside it. Until the check of
Python's version, this must run on any Python 3.
"""

import contextlib
import importlib.util
import json
import os
import select
import shutil
import signal
import sys
import traceback

_NEEDED = ("torch", "numpy", "safetensors")


def _main() -> None:
    _start_watchdog(scratch=sys.argv.pop())
    # The pipes become private: whatever a kernel prints goes to the log, and it reads nothing.
    commands, events = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    refusal = _unfit()
    if not refusal:
        try:
            _import_numdiff(os.path.dirname(os.path.dirname(here)))
            from numdiff.capture.worker.main import serve
        except Exception as error:
            traceback.print_exc()
            refusal = f"{sys.executable} cannot start a worker: {type(error).__name__}: {error}"
    if refusal:
        print(json.dumps({"event": "refused", "message": refusal}), file=events, flush=True)
        return
    sys.path.insert(0, os.getcwd())  # As for ``python -m``: a module in the working directory can be named.
    serve(commands, events)


def _start_watchdog(scratch: str) -> None:
    """Fork a process that ends the worker and all that it started, should the supervisor die without doing so.

    A thread or a signal handler would not run while a kernel holds the GIL. A supervisor that lives ends the
    watchdog with the rest of the process group.
    """
    worker = os.getpid()
    if os.fork():
        return
    try:
        os.closerange(1, 3)
        hangup = select.poll()
        hangup.register(0, select.POLLHUP)  # This reads none of the commands.
        hangup.poll()
        os.setpgid(0, 0)
        with contextlib.suppress(OSError):  # None of them may be left.
            os.killpg(worker, signal.SIGKILL)
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
    finally:
        os._exit(0)


def _unfit() -> str:
    if sys.version_info < (3, 10):  # noqa: UP036
        return f"{sys.executable} is Python {sys.version.split()[0]}, and kernels need 3.10 or later"
    missing = [name for name in _NEEDED if importlib.util.find_spec(name) is None]
    if missing:
        return f"{sys.executable} lacks {' and '.join(missing)}: {sys.executable} -m pip install {' '.join(missing)}"
    return ""


def _import_numdiff(package: str) -> None:
    spec = importlib.util.spec_from_file_location("numdiff", os.path.join(package, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["numdiff"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["numdiff"])


if __name__ == "__main__":
    _main()
