"""Feeding jobs to one worker process, and replacing the process when a kernel ends it.

A worker writes a case only once all of it has run, so a crash can cost the cases that were not yet written.
They run again, without the step that was to blame. Each crash rules out one step, so this ends.

If memory runs out, an earlier case may have kept it. So the case is tried once more, first in a new process.
"""

import signal
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from numdiff.capture.driver.process import WorkerEvent, WorkerProcess
from numdiff.capture.failures import at_large_size, from_exit
from numdiff.capture.protocol import CaseJob, WorkerOptions
from numdiff.capture_options import CaptureOptions
from numdiff.errors import NumdiffError
from numdiff.snapshot.manifest import Case, Failure, Stage, runs_of, timeout_failure
from numdiff.snapshot.serde import from_json

_RETRIED = "this case ran out of memory, but not in a new process: an earlier kernel may leak memory"


class WriteError(NumdiffError):
    """A case's files could not be written. The message is the system's."""


class DeviceWorker:
    """Keeps a worker process running on one device."""

    def __init__(
        self,
        request: CaptureOptions,
        worker_options: WorkerOptions,
        device: str,
        root: Path,
        worker: WorkerProcess | None = None,
        *,
        cwd: Path | None = None,
    ) -> None:
        self._options, self._worker_options, self._device, self._root = request, worker_options, device, root
        self._worker, self._cwd = worker, cwd
        self._stopped = False
        self._again: deque[CaseJob] = deque()
        self._unstored: dict[int, CaseJob] = {}
        self._running: CaseJob | None = None
        self._step: WorkerEvent | None = None  # The latest of the running job.
        self._deadline: float | None = None
        self._careful = False  # After an end that nobody could be blamed for: one case at a time.
        self._cases_begun = 0  # By the present process.
        self._retried: set[int] = set()  # The jobs that had their second try for memory.

    def run(self, take: Callable[[], CaseJob | None], stored: Callable[[CaseJob, Case], None]) -> None:
        """Run the jobs that ``take`` gives until it gives None, and call ``stored`` with each case whose files are
        written.

        The process stays alive afterwards, for another call or for ``stop``.
        """
        while not self._stopped:
            if self._running is None and not (self._careful and self._unstored):
                self._start(self._again.popleft() if self._again else take())
            if not self._unstored and self._running is None:
                return
            assert self._worker is not None
            event = self._worker.receive(self._deadline)
            if event["event"] == "stored":
                job, case = self._unstored.pop(event["index"]), from_json(Case, event["case"])
                if job.index in self._retried and not any(run.failure for _, run in runs_of(case)):
                    case.inputs.notes.append(_RETRIED)
                stored(job, case)
            elif not self._stopped:
                self._handle(event, self._worker)

    def stop(self) -> None:
        """End the process. Another thread may call this."""
        self._stopped = True
        if (worker := self._worker) is not None:
            worker.stop()

    def _start(self, job: CaseJob | None) -> None:
        if job is None:
            return
        if self._worker is None:
            self._worker = WorkerProcess(self._options, self._worker_options, self._device, cwd=self._cwd)
            self._worker.plan()
            self._cases_begun = 0
        self._cases_begun += 1
        self._running = self._unstored[job.index] = job
        self._step = None
        self._worker.send("run", job=job, root=str(self._root))

    def _handle(self, event: WorkerEvent, worker: WorkerProcess) -> None:
        kind = event["event"]
        if kind == "step":
            if self._deadline is None:
                self._deadline = time.monotonic() + self._worker_options.timeout
            self._step = event
        elif kind == "idle":
            self._deadline = None
        elif kind == "computed":
            self._running = self._step = None
            worker.clear_log()
        elif kind == "unsaved":
            raise WriteError(event["message"])
        else:
            worker.stop()
            failure = self._failure(event, worker)
            # The system's answer to a lack of memory is SIGKILL.
            self._recover(
                failure, memory=failure.kind == "out_of_memory" or event.get("status") == -signal.SIGKILL
            )

    def _failure(self, event: WorkerEvent, worker: WorkerProcess) -> Failure:
        stage: Stage = self._step["stage"] if self._step else "inputs"
        if event["event"] == "late":
            return timeout_failure(self._worker_options.timeout, stage)
        if event["event"] == "lost":
            failure = from_json(Failure, event["failure"])
        else:
            failure = from_exit(event["status"], stage, worker.log())
        return at_large_size(failure) if self._step and self._step["large"] else failure

    def _recover(self, failure: Failure, *, memory: bool) -> None:
        job = self._running
        if job is not None and memory and self._cases_begun > 1 and job.index not in self._retried:
            self._retried.add(job.index)
            self._unstored = {job.index: job, **self._unstored}
        elif job is not None and self._step is not None and self._step["name"] not in job.failures:
            self._unstored[job.index] = replace(job, failures={**job.failures, self._step["name"]: failure})
        elif not self._careful:
            self._careful = True
        else:  # It ended twice between steps, as when writing takes the last memory: give up the whole case.
            for index, each in self._unstored.items():
                if "inputs" in each.failures:
                    raise NumdiffError(f"{failure.message}, before any kernel ran")
                self._unstored[index] = replace(each, failures={"inputs": replace(failure, stage="inputs")})
        self._again.extendleft(reversed(self._unstored.values()))
        self._unstored = {}
        self._worker = self._running = self._step = self._deadline = None
