"""Who runs a capture's jobs. Here, a worker for each device of this machine."""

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

from numdiff.capture.lane import Lane
from numdiff.capture.process import Worker
from numdiff.capture.replaying import input_files
from numdiff.capture.request import Estimate, Job, Launch, Plan, Request
from numdiff.snapshot.copying import copy_files
from numdiff.snapshot.destinations import Sink
from numdiff.snapshot.folder import LocalFolder
from numdiff.snapshot.manifest import Case
from numdiff.snapshot.reading import SafetensorsStore, Snapshot
from numdiff.snapshot.sealing import seal

_SEALING_THREADS = min(os.cpu_count() or 1, 8)
_WAITING_CASES = 16  # Beyond this the workers wait, so that a slow upload cannot fill the disk.


@dataclass(frozen=True)
class Work:
    jobs: list[Job]
    sink: Sink
    inputs_from: Snapshot | None
    added: Callable[[Job, Case], None]  # Told of each case that the sink has, from any thread.


class Crew(Protocol):
    def plan(self) -> Plan: ...

    def estimates(self) -> dict[int, Estimate]:
        """By job index, where a size can be estimated."""

    def run(self, work: Work) -> list[dict[str, Any]]:
        """Gives the environments of any other machines that took part."""


@contextlib.contextmanager
def local_crew(request: Request, launch: Launch) -> Iterator[Crew]:
    """Compilers get an empty cache: one from before an upgrade would hide what changed."""
    with tempfile.TemporaryDirectory(prefix="numdiff-", ignore_cleanup_errors=True) as scratch:
        launch = replace(launch, compile_cache=os.path.abspath(launch.compile_cache or scratch))
        worker = Worker(request, launch, launch.devices[0] if launch.devices else None)
        try:
            yield _Local(request, launch, worker, Path(scratch, "inputs"))
        finally:
            worker.stop()


class _Local:
    def __init__(self, request: Request, launch: Launch, first: Worker, fetched: Path) -> None:
        self._request, self._launch, self._first, self._fetched = request, launch, first, fetched
        self._devices = launch.devices
        self._jobs: deque[Job] = deque()

    def plan(self) -> Plan:
        plan = self._first.plan()
        if len(self._devices) <= 1:
            self._devices = plan.devices
        return plan

    def estimates(self) -> dict[int, Estimate]:
        return self._first.estimates()

    def run(self, work: Work) -> list[dict[str, Any]]:
        self._jobs.extend(work.jobs)
        room = threading.Semaphore(_WAITING_CASES + len(self._devices))
        with ThreadPoolExecutor(_SEALING_THREADS) as tensors, ThreadPoolExecutor(_SEALING_THREADS) as cases:
            sealing: deque[Future[None]] = deque()

            def stored(job: Job, case: Case) -> None:
                shutil.rmtree(self._fetched / str(job.index), ignore_errors=True)
                room.acquire()
                sealing.append(future := cases.submit(self._seal, work, job, case, tensors))
                future.add_done_callback(lambda _: room.release())

            self._run_lanes(work, stored)
            for future in sealing:
                future.result()
        return []

    def _seal(self, work: Work, job: Job, case: Case, pool: ThreadPoolExecutor) -> None:
        """Here and not in the worker, whose environment need not have xxhash."""
        try:
            case = seal(case, SafetensorsStore(LocalFolder(str(work.sink.root))), mapper=pool.map)
            work.sink.add(case)
        except BaseException:
            self._jobs.clear()
            raise
        work.added(job, case)

    def _take(self, old: Snapshot | None) -> Job | None:
        """Remote inputs are fetched for the worker, whose environment need not have fsspec or its drivers."""
        try:
            job = self._jobs.popleft()
        except IndexError:
            return None
        if old is None or isinstance(old.folder, LocalFolder):
            return job
        root = self._fetched / str(job.index)
        copy_files(old.folder, input_files(job), root)
        return replace(job, stored_root=str(root))

    def _run_lanes(self, work: Work, stored: Callable[[Job, Case], None]) -> None:
        lanes = [
            Lane(self._request, self._launch, device, work.sink.root, self._first if number == 0 else None)
            for number, device in enumerate(self._devices[: max(len(self._jobs), 1)])
        ]
        with ThreadPoolExecutor(len(lanes)) as pool:
            try:
                running = [
                    pool.submit(lane.run, lambda: self._take(work.inputs_from), stored) for lane in lanes
                ]
                for future in wait(running, return_when=FIRST_EXCEPTION).done:
                    future.result()
            finally:
                for lane in lanes:
                    lane.stop()
