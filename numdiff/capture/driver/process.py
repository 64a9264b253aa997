"""Starting one worker process, and exchanging messages with it."""

import contextlib
import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any

from numdiff.capture.failures import from_exit
from numdiff.capture.protocol import CapturePlan, SizeEstimate, WorkerOptions
from numdiff.capture_options import CaptureOptions
from numdiff.errors import NumdiffError
from numdiff.snapshot.serde import dumps, from_json

_BOOTSTRAP = Path(__file__).parents[1] / "worker" / "bootstrap.py"
_POLL_SECONDS = 0.2
_LOG_BYTES = 4000
# These would make another interpreter import this one's packages.
_PYTHON_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "__PYVENV_LAUNCHER__")

WorkerEvent = dict[str, Any]


class WorkerProcess:
    """A running worker. The thread that constructs it must outlive it, since on Linux the worker ends with that
    thread.
    """

    def __init__(
        self,
        request: CaptureOptions,
        worker_options: WorkerOptions,
        device: str | None,
        *,
        cwd: Path | None = None,
    ) -> None:
        python = _interpreter(worker_options.python)
        self._name = worker_options.python or "the worker"
        self._events: queue.Queue[WorkerEvent | None] = queue.Queue()
        self._log = bytearray()
        try:
            self._process = subprocess.Popen(
                [python, "-u", str(_BOOTSTRAP), worker_options.scratch or ""],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=cwd,
                env=_environment(worker_options, python),
                start_new_session=True,  # So that the compilers it starts can be ended with it.
            )
        except OSError as error:
            raise NumdiffError(f"cannot run {python}: {error.strerror}") from None
        self._logger = threading.Thread(
            target=self._keep_log, args=(self._process.stderr, worker_options.verbose), daemon=True
        )
        self._logger.start()
        threading.Thread(target=self._read, args=(self._process.stdout,), daemon=True).start()
        self.send("start", request=request, device=device, verifying=worker_options.verifying)

    def plan(self) -> CapturePlan:
        """Wait until the worker has imported the kernels, and return its plan."""
        return from_json(CapturePlan, self.answer()["plan"])

    def estimates(self) -> dict[int, SizeEstimate]:
        self.send("estimate")
        return {index: from_json(SizeEstimate, estimate) for index, estimate in self.answer()["estimates"]}

    def answer(self) -> WorkerEvent:
        event = self.receive(None)
        if event["event"] == "ended":
            said = self.log().strip().rpartition("\n")[2]
            how = from_exit(event["status"], "inputs", "").message.replace("the worker", self._name, 1)
            raise NumdiffError(f"{how} while loading the kernels" + (f": {said}" if said else ""))
        return event

    def send(self, command: str, **fields: Any) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # It has ended, and ``receive`` will say how.
            self._process.stdin.write(dumps({"command": command, **fields}).encode() + b"\n")
            self._process.stdin.flush()

    def receive(self, deadline: float | None) -> WorkerEvent:
        """Return the next event. It is ``late`` at the deadline on the monotonic clock, and ``ended`` if the worker
        exits.
        """
        while True:
            over = self._process.poll() is not None  # A child that it forked may keep the pipe open.
            try:
                event = self._events.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if not over:
                    if deadline is not None and time.monotonic() > deadline:
                        return {"event": "late"}
                    continue
                event = None
            if event is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(5)
                status = self._process.poll()  # Before ``stop``, whose own signal says nothing.
                self.stop()
                return {"event": "ended", "status": status}
            if event["event"] == "refused":
                raise NumdiffError(event["message"])
            return event

    def log(self) -> str:
        """Return the end of what the worker printed since ``clear_log``."""
        return bytes(self._log).decode(errors="replace")

    def clear_log(self) -> None:
        self._log.clear()

    def stop(self) -> None:
        """End the worker and every process that it started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._logger.join(1)
        with contextlib.suppress(OSError):
            assert self._process.stdin is not None
            self._process.stdin.close()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                with contextlib.suppress(
                    ValueError
                ):  # Cut by a crash, or printed by a site hook at start-up.
                    event = json.loads(line[line.index(b'{"event"') :])
                    self._events.put(event)
        self._events.put(None)

    def _keep_log(self, pipe: IO[bytes], verbose: bool) -> None:
        with pipe:
            while data := os.read(pipe.fileno(), 1 << 16):
                self._log += data
                del self._log[:-_LOG_BYTES]
                if verbose:
                    os.write(2, data)


def _interpreter(given: str | None) -> str:
    if given is None:
        return sys.executable
    given = os.path.expanduser(given)
    found = shutil.which(os.path.join(given, "bin", "python") if os.path.isdir(given) else given)
    if found is None:
        raise NumdiffError(f"--python {given}: there is no such interpreter")
    return os.path.abspath(found)  # Links stay: a virtual environment is known by the link's own folder.


def _environment(worker_options: WorkerOptions, python: str) -> dict[str, str]:
    environment = dict(os.environ)
    if worker_options.python is not None:
        for name in _PYTHON_VARIABLES:
            environment.pop(name, None)
        environment["PYTHONDONTWRITEBYTECODE"] = "1"
        environment["PATH"] = os.pathsep.join([os.path.dirname(python), environment.get("PATH", os.defpath)])
    if worker_options.compile_cache is not None:
        environment["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(worker_options.compile_cache, "inductor")
        environment["TRITON_CACHE_DIR"] = os.path.join(worker_options.compile_cache, "triton")
        for cache in ("FX_GRAPH", "AUTOGRAD", "AUTOTUNE", "BUNDLED_AUTOTUNE"):
            environment[f"TORCHINDUCTOR_{cache}_REMOTE_CACHE"] = "0"
    return environment
