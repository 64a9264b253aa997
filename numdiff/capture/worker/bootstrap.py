"""The script that starts a capture's workers, in this interpreter or in one where numdiff is not installed.

It imports torch once, and then forks a worker whenever the supervisor sends it three pipes over the socket that is its
standard input. It never opens a device or imports a kernel, so each worker begins as a new process would.

Only the numdiff package itself is made importable, never the packages beside it. Until the check of Python's version,
this must run on any Python 3.
"""

import contextlib
import gc
import importlib.util
import os
import select
import shutil
import signal
import socket
import sys
import traceback

UNFIT_STATUS = 78  # This interpreter cannot run a worker, and its last line of output says why.
CHECK_ONLY = "--check"  # As the only argument: find out whether it can, and do no more.

_NEEDED = ("torch", "numpy", "safetensors")
# On macOS the system's libraries do not work after a fork, so there each worker runs this script anew.
_FORKS_TORCH = sys.platform == "linux"


def _main() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    _require_packages()
    if sys.argv[1:] == [CHECK_ONLY]:
        return
    _import_numdiff(os.path.dirname(os.path.dirname(here)))
    if len(sys.argv) == 1:  # A worker that was started anew.
        pipes = _make_pipes_private()
        _import_worker()
    elif not _FORKS_TORCH:
        _fork_workers(sys.argv.pop(), [])
        os.execv(sys.executable, [sys.executable, "-u", __file__])
    else:
        from numdiff.capture.worker.bytecode import compile_in_background

        scratch = sys.argv.pop()
        compilers = compile_in_background(os.path.join(scratch, "bytecode")) if scratch else []
        _import_worker()
        _fork_workers(scratch, compilers)
        pipes = _make_pipes_private()
    from numdiff.capture.worker.main import serve

    sys.path.insert(0, os.getcwd())  # As for ``python -m``: a module in the working directory can be named.
    serve(os.fdopen(pipes[0]), os.fdopen(pipes[1], "w"))


def _make_pipes_private() -> "tuple[int, int]":
    """Return the pipes for commands and events. Whatever a kernel prints goes to the log, and it reads nothing."""
    pipes = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return pipes


def _fork_workers(scratch: str, compilers: "list[int]") -> None:
    """Fork workers on request, and report how each one ends. This returns only in a new worker.

    Should the supervisor die, this ends the workers and all that they started. They could not do that themselves,
    since a thread or a signal handler would not run while a kernel holds the GIL.
    """
    event_pipes: dict[int, int] = {}  # By process id.
    requests = socket.socket(fileno=os.dup(0))
    woken, waking = socket.socketpair()
    with requests, woken, waking:
        waking.setblocking(False)
        signal.set_wakeup_fd(waking.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while True:
            if woken in select.select([requests, woken], [], [])[0]:
                woken.recv(4096)
                _report_ended(event_pipes)
                continue
            _, pipes, _, _ = socket.recv_fds(requests, 1, 3)
            if not pipes:
                break
            if (worker := os.fork()) == 0:
                _become_worker(pipes, list(event_pipes.values()))
                return
            commands, event_pipes[worker], log = pipes
            os.close(commands)
            os.close(log)
    for worker in event_pipes:
        _kill_group(worker)
    for compiler in compilers:
        os.kill(compiler, signal.SIGKILL)
    for child in [*event_pipes, *compilers]:
        os.waitpid(child, 0)
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _become_worker(pipes: "list[int]", others: "list[int]") -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()  # So that the compilers it starts can be ended with it.
    for number, pipe in enumerate(pipes):
        os.dup2(pipe, number)
    for pipe in pipes + others:
        os.close(pipe)
    os.write(1, b'{"event": "started", "pid": %d}\n' % os.getpid())


def _report_ended(event_pipes: "dict[int, int]") -> None:
    for worker in list(event_pipes):
        ended, status = os.waitpid(worker, os.WNOHANG)
        if ended:
            _kill_group(worker)
            pipe = event_pipes.pop(worker)
            with contextlib.suppress(OSError):  # The first line end closes any event that a crash cut short.
                os.write(pipe, b'\n{"event": "ended", "status": %d}\n' % os.waitstatus_to_exitcode(status))
            os.close(pipe)


def _kill_group(worker: int) -> None:
    with contextlib.suppress(OSError):  # None of its processes may be left.
        os.killpg(worker, signal.SIGKILL)


def _require_packages() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        _refuse(f"is Python {sys.version.split()[0]}, and kernels need 3.10 or later")
    missing = [name for name in _NEEDED if importlib.util.find_spec(name) is None]
    if missing:
        _refuse(f"lacks {' and '.join(missing)}: {sys.executable} -m pip install {' '.join(missing)}")


def _import_numdiff(package: str) -> None:
    spec = importlib.util.spec_from_file_location("numdiff", os.path.join(package, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["numdiff"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["numdiff"])


def _import_worker() -> None:
    gc.disable()  # Importing torch makes a million objects that all stay alive.
    try:
        importlib.import_module("numdiff.capture.worker.main")
    except Exception as error:
        traceback.print_exc()
        _refuse(f"cannot start a worker: {type(error).__name__}: {' '.join(str(error).split())[:2000]}")
    gc.freeze()
    gc.enable()


def _refuse(reason: str) -> None:
    print(sys.executable, reason, file=sys.stderr, flush=True)
    os._exit(UNFIT_STATUS)


if __name__ == "__main__":
    _main()
