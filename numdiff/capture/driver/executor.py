"""The interface for running a capture's jobs, and the executor that runs a worker on each device of this machine."""

import contextlib
import os
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from numdiff.capture.driver.device_worker import DeviceWorker
from numdiff.capture.driver.process import WorkerProcess
from numdiff.capture.plan.replay import input_files
from numdiff.capture.protocol import CapturePlan, CaseJob, SizeEstimate, WorkerOptions
from numdiff.capture_options import CaptureOptions
from numdiff.snapshot.integrity import add_digests
from numdiff.snapshot.manifest import Case
from numdiff.snapshot.reader import SafetensorsStore, Snapshot
from numdiff.snapshot.storage.folder import LocalFolder, copy_files
from numdiff.snapshot.writing.writer import SnapshotWriter

_DIGEST_THREADS = min(os.cpu_count() or 1, 8)
_WAITING_CASES = 16  # Beyond this the workers wait, so that a slow upload cannot fill the disk.


@dataclass(frozen=True)
class Workload:
    """The jobs to run, and where their results go."""

    jobs: list[CaseJob]
    writer: SnapshotWriter
    inputs_from: Snapshot | None
    added: Callable[[CaseJob, Case], None]  # Told of each case that the sink has, from any thread.


class Executor(Protocol):
    """Plans and runs a capture, on this machine or on a Ray cluster."""

    def plan(self) -> CapturePlan: ...

    def estimates(self) -> dict[int, SizeEstimate]:
        """Return the size of each job by its index, where that can be estimated."""

    def run(self, work: Workload) -> list[dict[str, Any]]:
        """Run the jobs, and return the environments of any other machines that took part."""


@contextlib.contextmanager
def local_executor(request: CaptureOptions, worker_options: WorkerOptions) -> Iterator[Executor]:
    """Yield an executor for this machine. Compilers get an empty cache, since an old one would hide what changed."""
    with tempfile.TemporaryDirectory(prefix="numdiff-", ignore_cleanup_errors=True) as scratch:
        worker_options = replace(
            worker_options,
            compile_cache=os.path.abspath(worker_options.compile_cache or scratch),
            scratch=scratch,
        )
        worker = WorkerProcess(
            request, worker_options, worker_options.devices[0] if worker_options.devices else None
        )
        try:
            yield _LocalExecutor(request, worker_options, worker, Path(scratch, "inputs"))
        finally:
            worker.stop()


class _LocalExecutor:
    def __init__(
        self, request: CaptureOptions, worker_options: WorkerOptions, first: WorkerProcess, fetched: Path
    ) -> None:
        self._options, self._worker_options, self._first, self._fetched = (
            request,
            worker_options,
            first,
            fetched,
        )
        self._devices = worker_options.devices
        self._jobs: deque[CaseJob] = deque()

    def plan(self) -> CapturePlan:
        plan = self._first.plan()
        if len(self._devices) <= 1:
            self._devices = plan.devices
        return plan

    def estimates(self) -> dict[int, SizeEstimate]:
        return self._first.estimates()

    def run(self, work: Workload) -> list[dict[str, Any]]:
        self._jobs.extend(work.jobs)
        room = threading.Semaphore(_WAITING_CASES + len(self._devices))
        with ThreadPoolExecutor(_DIGEST_THREADS) as tensors, ThreadPoolExecutor(_DIGEST_THREADS) as cases:
            storing: deque[Future[None]] = deque()

            def stored(job: CaseJob, case: Case) -> None:
                shutil.rmtree(self._fetched / str(job.index), ignore_errors=True)
                room.acquire()
                storing.append(future := cases.submit(self._store, work, job, case, tensors))
                future.add_done_callback(lambda _: room.release())

            self._run_workers(work, stored)
            for future in storing:
                future.result()
        return []

    def _store(self, work: Workload, job: CaseJob, case: Case, pool: ThreadPoolExecutor) -> None:
        """Add the digests to a case, and store it. The worker cannot, since its environment need not have xxhash."""
        try:
            case = add_digests(case, SafetensorsStore(LocalFolder(str(work.writer.root))), mapper=pool.map)
            work.writer.add(case)
        except BaseException:
            self._jobs.clear()
            raise
        work.added(job, case)

    def _take(self, old: Snapshot | None) -> CaseJob | None:
        """Return the next job, with remote inputs fetched. The worker's environment need not have fsspec or its
        drivers.
        """
        try:
            job = self._jobs.popleft()
        except IndexError:
            return None
        if old is None or isinstance(old.folder, LocalFolder):
            return job
        root = self._fetched / str(job.index)
        copy_files(old.folder, input_files(job), root)
        return replace(job, stored_root=str(root))

    def _run_workers(self, work: Workload, stored: Callable[[CaseJob, Case], None]) -> None:
        workers = [
            DeviceWorker(
                self._options,
                self._worker_options,
                device,
                work.writer.root,
                self._first if number == 0 else None,
            )
            for number, device in enumerate(self._devices[: max(len(self._jobs), 1)])
        ]
        with ThreadPoolExecutor(len(workers)) as pool:
            try:
                running = [
                    pool.submit(worker.run, lambda: self._take(work.inputs_from), stored)
                    for worker in workers
                ]
                for future in wait(running, return_when=FIRST_EXCEPTION).done:
                    future.result()
            finally:
                for worker in workers:
                    worker.stop()
