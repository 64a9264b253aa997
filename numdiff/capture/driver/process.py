"""Starting worker processes, and exchanging messages with them."""

import contextlib
import json
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any

from numdiff.capture.failures import from_exit
from numdiff.capture.protocol import CapturePlan, SizeEstimate, WorkerOptions
from numdiff.capture.worker import bootstrap
from numdiff.capture_options import CaptureOptions
from numdiff.errors import NumdiffError
from numdiff.snapshot.serde import dumps, from_json

PACKAGE_VARIABLE = "NUMDIFF_RUN_PACKAGE"  # With it, a process under ``numdiff run`` collects its calls.

_LOG_BYTES = 4000
# These would make another interpreter import this one's packages.
_PYTHON_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "__PYVENV_LAUNCHER__")

WorkerEvent = dict[str, Any]


class ForkServer:
    """The process that imports torch once, and from which all of a capture's workers on one machine are forked."""

    def __init__(
        self, request: CaptureOptions, worker_options: WorkerOptions, *, cwd: Path | None = None
    ) -> None:
        self.request, self.options, self._cwd = request, worker_options, cwd
        self._lock = threading.Lock()
        self._closed = False
        self._start()

    def _start(self) -> None:
        python = interpreter(self.options.python)
        self._requests, theirs = socket.socketpair()
        try:
            self._process = subprocess.Popen(
                [python, "-u", bootstrap.__file__, self.options.scratch or ""],
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=self._cwd,
                env=_environment(self.options, python),
                start_new_session=True,  # Ctrl-C is for the supervisor alone.
            )
        except OSError as error:
            self._requests.close()
            raise NumdiffError(f"cannot run {python}: {error.strerror}") from None
        finally:
            theirs.close()
        assert self._process.stdout is not None
        self._log = _Log(self._process.stdout, self.options.verbose)

    def fork(self) -> tuple[IO[bytes], IO[bytes], IO[bytes]]:
        """Ask for a worker, and return the pipes for its commands, its events and its log."""
        commands, events, log = os.pipe(), os.pipe(), os.pipe()
        theirs = [commands[0], events[1], log[1]]
        with self._lock:
            if self._process.poll() is not None and not self._closed:  # As when memory ran out.
                self._requests.close()
                self._start()
            with contextlib.suppress(OSError):  # It has ended, and the pipe for events will show that.
                socket.send_fds(self._requests, [b"w"], theirs)
        for each in theirs:
            os.close(each)
        return os.fdopen(commands[1], "wb"), os.fdopen(events[0], "rb"), os.fdopen(log[0], "rb")

    def last_words(self) -> tuple[int | None, str]:
        """Return the exit status and the output of a server that has ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        return self._process.poll(), self._log.text()

    def close(self) -> None:
        """End the server, even while it is importing. Stop its workers first."""
        with self._lock:
            self._closed = True
            if self._process.poll() is None:
                _kill_group(self._process.pid)
            self._process.wait()
            self._requests.close()


class WorkerProcess:
    """A running worker."""

    def __init__(self, server: ForkServer, device: str | None) -> None:
        self._server = server
        self._events: queue.SimpleQueue[WorkerEvent] = queue.SimpleQueue()
        self._pid: int | None = None
        self._stopped = False
        self._started = time.monotonic()
        self.start_seconds = 0.0  # From the fork to the plan.
        self._commands, events, log = server.fork()
        self.log = _Log(log, server.options.verbose)
        self._reader = threading.Thread(target=self._read, args=(events,), daemon=True)
        self._reader.start()
        self.send("start", request=server.request, device=device, options=server.options)

    def plan(self) -> CapturePlan:
        """Wait until the worker has imported the kernels, and return its plan."""
        self.wait_until_ready()
        self.send("plan")
        return from_json(CapturePlan, self._answer("plan")["plan"])

    def wait_until_ready(self) -> None:
        """Wait until the worker has imported the kernels."""
        self._answer("ready")
        self.start_seconds = time.monotonic() - self._started

    def estimates(self) -> dict[int, SizeEstimate]:
        self.send("estimate")
        found = self._answer("estimates")["estimates"]
        return {index: from_json(SizeEstimate, estimate) for index, estimate in found}

    def _answer(self, kind: str) -> WorkerEvent:
        while (event := self.receive(None))["event"] not in (kind, "ended"):
            pass
        if event["event"] == kind:
            return event
        status, log = (event["status"], self.log.text()) if self._pid else self._server.last_words()
        said = log.strip().rpartition("\n")[2]
        if status == bootstrap.UNFIT_STATUS:
            raise NumdiffError(said)
        name = self._server.options.python or "the worker"
        how = from_exit(status, "inputs", "").message.replace("the worker", name, 1)
        raise NumdiffError(f"{how} while loading the kernels" + (f": {said}" if said else ""))

    def send(self, command: str, **fields: Any) -> None:
        with contextlib.suppress(OSError, ValueError):  # It has ended, and ``receive`` will say how.
            self._commands.write(dumps({"command": command, **fields}).encode() + b"\n")
            self._commands.flush()

    def receive(self, deadline: float | None) -> WorkerEvent:
        """Return the next event. It is ``late`` at the deadline on the monotonic clock, and ``ended`` if the worker
        exits.
        """
        seconds = (
            None if deadline is None else min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX / 2)
        )
        try:
            event = self._events.get(timeout=seconds)
        except queue.Empty:
            return {"event": "late"}
        if event["event"] == "ended":
            self._events.put(event)  # It stays ended.
        if event["event"] == "refused":
            raise NumdiffError(event["message"])
        return event

    def stop(self) -> None:
        """End the worker and every process that it started. One that is not forked yet ends as soon as it is."""
        self._stopped = True
        if self._pid is not None and self._reader.is_alive():
            _kill_group(self._pid)
            self._reader.join()
        with contextlib.suppress(OSError):
            self._commands.close()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                try:
                    event = json.loads(line[line.index(b'{"event"') :])
                except ValueError:  # Cut by a crash, or printed by a site hook at start-up.
                    continue
                if event["event"] == "ended":  # A child that it forked may keep the pipe open.
                    self._events.put(event)
                    return
                if event["event"] == "started":
                    self._pid, self._started = event["pid"], time.monotonic()
                    if self._stopped:
                        _kill_group(event["pid"])
                else:
                    self._events.put(event)
        if self._pid is not None:  # The server has died, and the worker with it.
            _kill_group(self._pid)
        self._events.put({"event": "ended", "status": -signal.SIGKILL})


class _Log:
    """Keeps the end of what a process prints."""

    def __init__(self, pipe: IO[bytes], verbose: bool) -> None:
        self._tail = bytearray()
        self._reader = threading.Thread(target=self._read, args=(pipe, verbose), daemon=True)
        self._reader.start()

    def text(self) -> str:
        """Return what a process that has ended printed since ``clear``."""
        self._reader.join(1)
        return bytes(self._tail).decode(errors="replace")

    def clear(self) -> None:
        self._tail.clear()

    def _read(self, pipe: IO[bytes], verbose: bool) -> None:
        with pipe:
            while data := os.read(pipe.fileno(), 1 << 16):
                self._tail += data
                del self._tail[:-_LOG_BYTES]
                if verbose:
                    os.write(2, data)


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def interpreter(given: str | None) -> str:
    """Return the path of the interpreter that ``--python`` names, or of this one."""
    if given is None:
        return sys.executable
    given = os.path.expanduser(given)
    found = shutil.which(os.path.join(given, "bin", "python") if os.path.isdir(given) else given)
    if found is None:
        raise NumdiffError(f"--python {given}: there is no such interpreter")
    return os.path.abspath(found)  # Links stay: a virtual environment is known by the link's own folder.


def _environment(worker_options: WorkerOptions, python: str) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name != PACKAGE_VARIABLE}
    if worker_options.python is not None:
        for name in _PYTHON_VARIABLES:
            environment.pop(name, None)
        environment["PYTHONDONTWRITEBYTECODE"] = "1"
        environment["PATH"] = os.pathsep.join([os.path.dirname(python), environment.get("PATH", os.defpath)])
    # Idle threads would otherwise spin, on the cores that the supervisor and the other workers need.
    environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if worker_options.compile_cache is not None:
        environment["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(worker_options.compile_cache, "inductor")
        environment["TRITON_CACHE_DIR"] = os.path.join(worker_options.compile_cache, "triton")
        for cache in ("FX_GRAPH", "AUTOGRAD", "AUTOTUNE", "BUNDLED_AUTOTUNE"):
            environment[f"TORCHINDUCTOR_{cache}_REMOTE_CACHE"] = "0"
    return environment
