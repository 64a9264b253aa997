"""Feeding jobs to one worker process, and replacing the process when a kernel ends it.

A worker writes a case only once all of it has run, so a crash can cost the cases that were not yet written.
They run again, without the step that was to blame. Each crash rules out one step, so this ends.

If memory runs out, an earlier case may have kept it. So the case is tried once more, first in a new process.
A case that runs out of memory or time beside other workers is not blamed at all, but postponed until they have ended.
"""

import signal
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from numdiff.capture.driver.process import ForkServer, WorkerEvent, WorkerProcess
from numdiff.capture.failures import at_large_size, from_exit
from numdiff.capture.protocol import CaseJob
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
        server: ForkServer,
        device: str,
        root: Path,
        worker: WorkerProcess | None = None,
        *,
        postpone: Callable[[CaseJob], None] | None = None,
    ) -> None:
        """``postpone`` takes back a job with neighbours that is to run again without them."""
        self._server, self._device, self._root = server, device, root
        self._worker, self._postpone = worker, postpone
        self._stopped = False
        self._again: deque[CaseJob] = deque()
        self._unstored: dict[int, CaseJob] = {}
        self._running: CaseJob | None = None
        self._step: WorkerEvent | None = None  # The latest of the running job.
        self._deadline: float | None = None
        self._waiting_since: float | None = None  # For the device, which does not count toward the deadline.
        self._careful = False  # After an end that nobody could be blamed for: one case at a time.
        self._cases_begun = 0  # By the present process.
        self._retried: set[int] = set()  # The jobs that had their second try for memory.

    def prepare(self) -> None:
        """Start a process unless one is running, and wait until it has imported the kernels."""
        if self._worker is not None:
            return
        self._worker = worker = WorkerProcess(self._server, self._device)
        self._cases_begun = 0
        if self._stopped:
            worker.stop()
        try:
            worker.wait_until_ready()
        except NumdiffError:
            worker.stop()
            self._worker = None
            raise

    def run(self, take: Callable[[], CaseJob | None], stored: Callable[[CaseJob, Case], None]) -> None:
        """Run the jobs that ``take`` gives until it gives None, and call ``stored`` with each case whose files are
        written.

        The process stays alive afterwards, for another call or for ``stop``.
        """
        while not self._stopped:
            if self._running is None and not (self._careful and self._unstored):
                self._start(self._again.popleft() if self._again else take())
            if not self._unstored and self._running is None:
                if self._again:
                    continue
                return
            assert self._worker is not None
            event = self._worker.receive(self._deadline if self._waiting_since is None else None)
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
        try:
            self.prepare()
        except NumdiffError:  # The neighbours may have left no memory even for that.
            if self._postpone is None or not job.neighbours:
                raise
            self._postpone(job)
            return
        assert self._worker is not None
        self._cases_begun += 1
        self._running = self._unstored[job.index] = job
        self._step = None
        self._worker.send("run", job=job, root=str(self._root))

    def _handle(self, event: WorkerEvent, worker: WorkerProcess) -> None:
        kind = event["event"]
        if kind == "step":
            if self._deadline is None:
                self._deadline = time.monotonic() + self._server.options.timeout
            self._step = event
        elif kind == "idle":
            self._deadline = None
        elif kind == "waiting":
            self._waiting_since = time.monotonic()
        elif kind == "resumed":
            if self._deadline is not None and self._waiting_since is not None:
                self._deadline += time.monotonic() - self._waiting_since
            self._waiting_since = None
        elif kind == "computed":
            self._running = self._step = None
            worker.log.clear()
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
            return timeout_failure(self._server.options.timeout, stage)
        if event["event"] == "lost":
            failure = from_json(Failure, event["failure"])
        else:
            failure = from_exit(event["status"], stage, worker.log.text())
        return at_large_size(failure) if self._step and self._step["large"] else failure

    def _recover(self, failure: Failure, *, memory: bool) -> None:
        job = self._running
        if job is not None and job.neighbours and self._postpone and (memory or failure.kind == "timeout"):
            self._postpone(self._unstored.pop(job.index))
        elif job is not None and memory and self._cases_begun > 1 and job.index not in self._retried:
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
        self._worker = self._running = self._step = self._deadline = self._waiting_since = None
