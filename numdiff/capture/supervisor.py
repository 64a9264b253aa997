"""A whole capture: plan it in a worker, run its cases on each device, and store them as a snapshot."""

import contextlib
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path

from numdiff.capture.lane import Lane, WriteError
from numdiff.capture.naming import fresh_folder
from numdiff.capture.process import Worker
from numdiff.capture.replaying import slot, with_stored_inputs
from numdiff.capture.request import Estimate, Job, Launch, Plan, Request
from numdiff.capture.resuming import finished_cases
from numdiff.capture.space import check_space
from numdiff.errors import NumdiffError
from numdiff.snapshot.folder import LocalFolder
from numdiff.snapshot.manifest import Case, Manifest
from numdiff.snapshot.reading import SafetensorsStore, Snapshot
from numdiff.snapshot.records import from_json, to_json
from numdiff.snapshot.sealing import seal
from numdiff.snapshot.writing import Writer, check_destination, new_manifest, open_writer

_SEALING_THREADS = min(os.cpu_count() or 1, 8)


@dataclass(frozen=True)
class Destination:
    path: Path | None = None  # None: a fresh folder under snapshots/.
    force: bool = False
    resume: bool = False
    check_space: bool = True


class Observer:
    """Told of a capture's progress, from any thread. This one ignores it."""

    def began(self, path: Path, plan: Plan, done: int) -> None:
        """``done`` cases are kept from an earlier attempt."""

    def stored(self, case: Case) -> None:
        """The case is on the disk, and in the journal."""


def survey(request: Request, launch: Launch) -> tuple[Plan, dict[int, Estimate]]:
    """What a capture would run, and each case's size by its index, where that can be estimated."""
    with _planner(request, launch) as (worker, _):
        return worker.plan(), _estimates(worker)


def capture(
    request: Request,
    launch: Launch,
    destination: Destination,
    *,
    inputs_from: Snapshot | None = None,
    observer: Observer | None = None,
) -> tuple[Path, Manifest]:
    """The snapshot's folder and its manifest. A kernel's failure is in the manifest; numdiff's own is raised."""
    path = destination.path
    try:
        if path is not None:  # Before the seconds that torch takes to import.
            check_destination(path, force=destination.force, resume=destination.resume)
        with _planner(request, launch) as (worker, launch):
            plan = worker.plan()
            if inputs_from is not None:
                plan = replace(plan, jobs=with_stored_inputs(plan.jobs, inputs_from))
            estimates = _estimates(worker) if destination.check_space else {}
            if not destination.resume:
                check_space(path or Path("snapshots"), plan.jobs, estimates, memory_bytes=plan.memory_bytes)
            path = path or fresh_folder(plan.environment)
            with open_writer(path, force=destination.force, resume=destination.resume) as writer:
                run = _Capture(request, launch, plan, writer, observer or Observer())
                check_space(path, list(run.jobs), estimates, memory_bytes=plan.memory_bytes)
                return path, run.complete(path, worker)
    except OSError as error:
        raise _cannot_write(path, error.strerror or str(error), destination) from None
    except WriteError as error:
        raise _cannot_write(path, str(error), destination) from None


def _cannot_write(path: Path | None, cause: str, destination: Destination) -> NumdiffError:
    message = f"cannot write to {path or 'snapshots'}: {cause}"
    if path is not None and os.path.exists(path / "manifest.json"):
        state = "What was there is untouched" if destination.force else "The snapshot is incomplete"
        message += f". {state}; run the same command with --resume to finish it"
    return NumdiffError(message)


@contextlib.contextmanager
def _planner(request: Request, launch: Launch) -> Iterator[tuple[Worker, Launch]]:
    """The first worker. Compilers get an empty cache: one from before an upgrade would hide what changed."""
    with tempfile.TemporaryDirectory(prefix="numdiff-", ignore_cleanup_errors=True) as scratch:
        launch = replace(launch, compile_cache=os.path.abspath(launch.compile_cache or scratch))
        worker = Worker(request, launch, launch.devices[0] if launch.devices else None)
        try:
            yield worker, launch
        finally:
            worker.stop()


def _estimates(worker: Worker) -> dict[int, Estimate]:
    worker.send("estimate")
    return {index: from_json(Estimate, estimate) for index, estimate in worker.answer()["estimates"]}


class _Capture:
    def __init__(
        self, request: Request, launch: Launch, plan: Plan, writer: Writer, observer: Observer
    ) -> None:
        self._request, self._launch, self._plan, self._writer, self._observer = (
            request,
            launch,
            plan,
            writer,
            observer,
        )
        earlier = writer.earlier
        self._cases = {
            slot(case): case for case in (finished_cases(earlier, request, plan) if earlier else [])
        }
        self.jobs = deque(job for job in plan.jobs if slot(job) not in self._cases)
        manifest = (
            earlier.manifest
            if earlier
            else new_manifest(environment=plan.environment, request=to_json(request))
        )
        self._manifest = replace(manifest, planned=len(plan.jobs), kernels=plan.kernels)

    def complete(self, path: Path, first: Worker) -> Manifest:
        self._writer.begin(self._manifest, list(self._cases.values()))
        self._observer.began(path, self._plan, len(self._cases))
        with ThreadPoolExecutor(_SEALING_THREADS) as cases, ThreadPoolExecutor(_SEALING_THREADS) as tensors:
            sealing: deque[Future[None]] = deque()

            def stored(job: Job, case: Case) -> None:
                sealing.append(cases.submit(self._seal, job, case, tensors))

            self._run_lanes(first, stored)
            for future in sealing:
                future.result()
        manifest = replace(
            self._manifest, complete=True, cases=[self._cases[slot(job)] for job in self._plan.jobs]
        )
        self._writer.finish(manifest)
        return manifest

    def _seal(self, job: Job, case: Case, pool: ThreadPoolExecutor) -> None:
        """Here and not in the worker, whose environment need not have xxhash."""
        try:
            case = seal(case, SafetensorsStore(LocalFolder(str(self._writer.root))), mapper=pool.map)
            self._writer.add(case)
        except BaseException:
            self.jobs.clear()
            raise
        self._cases[slot(job)] = case
        self._observer.stored(case)

    def _take(self) -> Job | None:
        try:
            return self.jobs.popleft()
        except IndexError:
            return None

    def _run_lanes(self, first: Worker, stored: Callable[[Job, Case], None]) -> None:
        devices = self._launch.devices if len(self._launch.devices) > 1 else self._plan.devices
        lanes = [
            Lane(self._request, self._launch, device, self._writer.root, first if number == 0 else None)
            for number, device in enumerate(devices[: max(len(self.jobs), 1)])
        ]
        with ThreadPoolExecutor(len(lanes)) as pool:
            try:
                running = [pool.submit(lane.run, self._take, stored) for lane in lanes]
                for future in wait(running, return_when=FIRST_EXCEPTION).done:
                    future.result()
            finally:
                for lane in lanes:
                    lane.stop()
