"""The interface for running a capture's jobs, and the executor that runs them in workers on this machine."""

import contextlib
import itertools
import os
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from numdiff.capture.driver.capacity import Capacity
from numdiff.capture.driver.device_worker import DeviceWorker
from numdiff.capture.driver.process import ForkServer, WorkerProcess
from numdiff.capture.driver.schedule import Schedule
from numdiff.capture.plan.calls import call_estimates
from numdiff.capture.plan.replay import input_files
from numdiff.capture.protocol import CapturePlan, CaseJob, SizeEstimate, WorkerOptions
from numdiff.capture_options import CaptureOptions
from numdiff.errors import NumdiffError
from numdiff.snapshot.integrity import add_digests
from numdiff.snapshot.manifest import Case, entries_of
from numdiff.snapshot.reader import SafetensorsStore, Snapshot
from numdiff.snapshot.storage.folder import LocalFolder, copy_files
from numdiff.snapshot.storage.urls import Url
from numdiff.snapshot.writing.writer import SnapshotWriter

_DIGEST_THREADS = min(os.cpu_count() or 1, 8)
_THREADED_BYTES = 1 << 20  # Handing a smaller case's tensors to threads takes longer than their digests.
_WAITING_CASES = 16  # Beyond this the workers wait, so that a slow upload cannot fill the disk.


class CaptureObserver:
    """Is told of a capture's progress, from any thread. This base class ignores it."""

    plan: CapturePlan | None = None  # Once the capture has begun.

    def began(self, path: Path | Url, plan: CapturePlan, jobs: list[CaseJob]) -> None:
        """Called once before any case runs. The plan's other jobs are kept from an earlier attempt."""

    def started(self, job: CaseJob) -> None:
        """Called when a worker is given a job."""

    def postponed(self, job: CaseJob) -> None:
        """Called when a job that has started is to start again later, with its device to itself."""

    def stored(self, job: CaseJob) -> None:
        """Called when a job's case is on the disk and in the journal."""

    def noted(self, note: str) -> None:
        """Called with a note on something that came to light after the capture began."""


@dataclass(frozen=True)
class Workload:
    """The jobs to run, and where their results go."""

    jobs: list[CaseJob]
    writer: SnapshotWriter
    inputs_from: Snapshot | None
    added: Callable[[CaseJob, Case], None]  # Told of each case that the sink has, from any thread.
    observer: CaptureObserver


class Executor(Protocol):
    """Plans and runs a capture, on this machine or on a Ray cluster."""

    def plan(self) -> CapturePlan: ...

    def estimates(self) -> dict[int, SizeEstimate]:
        """Return the size of each job by its index, where that can be estimated."""

    def run(self, work: Workload) -> list[dict[str, Any]]:
        """Run the jobs, and return the environments of any other machines that took part."""


@contextlib.contextmanager
def local_executor(request: CaptureOptions, worker_options: WorkerOptions) -> Iterator[Executor]:
    """Yield an executor for this machine."""
    with fork_server(worker_options) as server, executor_on(server, request, keep=False) as executor:
        yield executor


@contextlib.contextmanager
def fork_server(worker_options: WorkerOptions) -> Iterator[ForkServer]:
    """Yield a server for ``executor_on``. Compilers get an empty cache, since an old one would hide what changed."""
    with tempfile.TemporaryDirectory(prefix="numdiff-", ignore_cleanup_errors=True) as scratch:
        worker_options = replace(
            worker_options,
            compile_cache=os.path.abspath(worker_options.compile_cache or scratch),
            scratch=scratch,
        )
        with contextlib.closing(ForkServer(CaptureOptions(), worker_options)) as server:
            yield server


@contextlib.contextmanager
def executor_on(server: ForkServer, request: CaptureOptions, *, keep: bool) -> Iterator[Executor]:
    """Yield an executor whose workers this server forks. With ``keep``, the server can then serve another capture."""
    server.request, devices = request, server.options.devices
    first = WorkerProcess(server, devices[0] if devices else None)
    try:
        yield _LocalExecutor(server, first, Path(server.options.scratch or "", "inputs"), keep)
    finally:
        first.stop()


class _LocalExecutor:
    def __init__(self, server: ForkServer, first: WorkerProcess, fetched: Path, keep_server: bool) -> None:
        self._server, self._first, self._fetched, self._keep_server = server, first, fetched, keep_server
        self._devices = server.options.devices
        self._estimates: dict[int, SizeEstimate] | None = None
        self._plan: CapturePlan
        self._schedule: Schedule

    def plan(self) -> CapturePlan:
        self._plan = self._first.plan()
        if len(self._devices) <= 1:
            self._devices = self._plan.devices
        return self._plan

    def estimates(self) -> dict[int, SizeEstimate]:
        if self._estimates is None:
            self._estimates = self._first.estimates()
        return self._estimates

    def run(self, work: Workload) -> list[dict[str, Any]]:
        self._schedule = self._make_schedule(work.jobs)
        room = threading.Semaphore(_WAITING_CASES + self._schedule.workers)
        with ThreadPoolExecutor(_DIGEST_THREADS) as tensors, ThreadPoolExecutor(_DIGEST_THREADS) as cases:
            storing: deque[Future[None]] = deque()

            def stored(job: CaseJob, case: Case) -> None:
                shutil.rmtree(self._fetched / str(job.index), ignore_errors=True)
                room.acquire()
                storing.append(future := cases.submit(self._store, work, job, case, tensors))
                future.add_done_callback(lambda _: room.release())
                self._schedule.finish()

            self._run_workers(work, stored)
            for future in storing:
                future.result()
        return []

    def _make_schedule(self, jobs: list[CaseJob]) -> Schedule:
        capacity = Capacity.of_this_machine(self._plan, len(self._devices))
        asked = self._server.options.jobs
        workers = min(asked or capacity.default_workers(), len(jobs))
        estimates = self.estimates() | call_estimates(jobs) if workers > len(self._devices) else {}
        limits = {index: capacity.workers_beside(estimate) for index, estimate in estimates.items()}
        # Among those that run side by side the largest come first, so that none is left running alone at the end.
        jobs = sorted(
            jobs, key=lambda job: -estimates[job.index].stored_bytes if job.index in estimates else 0
        )
        start_seconds = None if asked else self._first.start_seconds
        return Schedule(jobs, limits, workers, len(self._devices), start_seconds=start_seconds)

    def _store(self, work: Workload, job: CaseJob, case: Case, pool: ThreadPoolExecutor) -> None:
        """Add the digests to a case, and store it. The worker cannot, since its environment need not have xxhash."""
        large = sum(entry.nbytes for entry in entries_of(case)) >= _THREADED_BYTES
        try:
            store = SafetensorsStore(LocalFolder(str(work.writer.root)))
            case = add_digests(case, store, mapper=pool.map if large else map)
            work.writer.add(case)
        except BaseException:
            self._schedule.close()
            raise
        work.added(job, case)

    def _take(self, number: int, work: Workload) -> CaseJob | None:
        """Return a worker's next job, with remote inputs fetched. The worker's environment need not have fsspec or
        its drivers.
        """
        if (job := self._schedule.take(number)) is None:
            return None
        work.observer.started(job)
        if work.inputs_from is None or isinstance(work.inputs_from.folder, LocalFolder):
            return job
        root = self._fetched / str(job.index)
        copy_files(work.inputs_from.folder, input_files(job), root)
        return replace(job, stored_root=str(root))

    def _run_workers(self, work: Workload, stored: Callable[[CaseJob, Case], None]) -> None:
        schedule, errors = self._schedule, []

        def postpone(job: CaseJob) -> None:
            work.observer.postponed(job)
            schedule.postpone(job)

        def feed(number: int, worker: DeviceWorker) -> None:
            try:
                if schedule.wait_until_needed(number) and self._has_started(number, worker, work):
                    while schedule.wait_for_job(number):
                        worker.run(lambda: self._take(number, work), stored)
            except BaseException as error:
                if schedule.close():  # Any later error only comes from being stopped.
                    errors.append(error)
            finally:
                worker.stop()
                schedule.leave(number)

        workers = [
            DeviceWorker(
                self._server, device, work.writer.root, None if number else self._first, postpone=postpone
            )
            for number, device in zip(range(schedule.workers), itertools.cycle(self._devices))
        ]
        with ThreadPoolExecutor(max(len(workers), 1)) as pool:
            try:
                for number, worker in enumerate(workers):
                    pool.submit(feed, number, worker)
                schedule.wait_until_closed()
            finally:
                schedule.close()
                for worker in workers:
                    worker.stop()
                if not self._keep_server:
                    self._server.close()
        if errors:
            raise errors[0]

    def _has_started(self, number: int, worker: DeviceWorker, work: Workload) -> bool:
        """Start a worker before it takes a job. The capture can do without any but the first on each device."""
        try:
            worker.prepare()
        except NumdiffError as error:
            if number < len(self._devices):
                raise
            if not self._schedule.is_closed:
                work.observer.noted(f"going on with fewer jobs, as a further worker could not start: {error}")
            return False
        return True
