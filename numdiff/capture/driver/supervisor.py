"""Running a whole capture: planning it in a worker, having its cases run, and storing them as a snapshot."""

import tempfile
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from numdiff.capture.driver.device_worker import WriteError
from numdiff.capture.driver.executor import CaptureObserver, Executor, Workload, local_executor
from numdiff.capture.driver.output_folder import HOME, check_space, fresh_folder
from numdiff.capture.plan.calls import call_estimates, with_calls
from numdiff.capture.plan.replay import (
    case_slot,
    code_change,
    edited_inputs,
    finished_cases,
    with_stored_inputs,
)
from numdiff.capture.plan.sharding import Shard, take_shard
from numdiff.capture.protocol import CapturePlan, CaseJob, SizeEstimate, WorkerOptions
from numdiff.capture_options import CaptureOptions
from numdiff.snapshot.manifest import Case, Manifest
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.serde import to_json
from numdiff.snapshot.settings import merge_environments
from numdiff.snapshot.sources import joined_sources
from numdiff.snapshot.storage.urls import Url
from numdiff.snapshot.writing.local import new_manifest
from numdiff.snapshot.writing.write_errors import cannot_write
from numdiff.snapshot.writing.writer import SnapshotWriter, check_destination, open_writer

ExecutorFactory = Callable[[CaptureOptions, WorkerOptions], AbstractContextManager[Executor]]


@dataclass(frozen=True)
class OutputOptions:
    """Says where a capture is written, and what may happen to a snapshot that is there."""

    path: Path | Url | None = None  # None: a fresh folder under snapshots/.
    force: bool = False
    resume: bool = False
    check_space: bool = True


def plan_capture(
    request: CaptureOptions,
    worker_options: WorkerOptions,
    *,
    inputs_from: Snapshot | None = None,
    shard: Shard | None = None,
) -> tuple[CapturePlan, dict[int, SizeEstimate]]:
    """Return what a capture would run, and each job's size by its index, where that can be estimated."""
    with local_executor(request, worker_options) as executor:
        plan, _ = _restrict_plan(executor.plan(), request, inputs_from if request.collected else None, shard)
        estimates = executor.estimates() | call_estimates(plan.jobs)
    return plan, {job.index: estimates[job.index] for job in plan.jobs if job.index in estimates}


def capture(
    request: CaptureOptions,
    worker_options: WorkerOptions,
    destination: OutputOptions,
    *,
    inputs_from: Snapshot | None = None,
    observer: CaptureObserver | None = None,
    shard: Shard | None = None,
    make_executor: ExecutorFactory = local_executor,
) -> tuple[Path | Url, Manifest]:
    """Run a capture, and return its location and manifest. A kernel's failure is stored, and numdiff's own is
    raised.
    """
    path, force, resume = destination.path, destination.force, destination.resume
    if request.collected and inputs_from and inputs_from.settings.get("device.type") == "cpu":
        # Some operators exist for the CPU alone, so a program's calls stay on it unless a device is named.
        worker_options = replace(worker_options, devices=worker_options.devices or ["cpu"])
    try:
        if path is not None:  # Before the seconds that torch takes to import.
            check_destination(path, force=force, resume=resume)
        with make_executor(request, worker_options) as executor:
            plan, manifest = _restrict_plan(executor.plan(), request, inputs_from, shard)
            if inputs_from is not None:
                plan = replace(plan, warnings=edited_inputs(plan.jobs, inputs_from))
            estimates = executor.estimates() | call_estimates(plan.jobs) if destination.check_space else {}
            if not resume:
                _check_space(path or HOME, plan.jobs, plan, estimates)
            path = path or fresh_folder(plan.environment, shard=manifest.shard)
            with ExitStack() as stack:
                writer = stack.enter_context(open_writer(path, force=force, resume=resume, resumable=True))
                earlier = writer.earlier
                kept = finished_cases(earlier, request, plan, manifest.shard) if earlier else []
                if earlier and (change := code_change(earlier, plan)):
                    note = f"every stored case runs again, as {change}"
                    kept, plan = [], replace(plan, notes=[*plan.notes, note])
                    if earlier.manifest.complete:  # As with --force, it stays until its successor is whole.
                        stack.close()
                        writer = stack.enter_context(open_writer(path, force=True, resumable=True))
                run = _Capture(plan, manifest, kept, writer, observer or CaptureObserver())
                _check_space(path, run.jobs, plan, estimates)
                return path, run.complete(path, executor, inputs_from)
    except (OSError, WriteError) as error:
        raise cannot_write(path or HOME, error, resumable=True) from None


def _restrict_plan(
    plan: CapturePlan, request: CaptureOptions, inputs_from: Snapshot | None, shard: Shard | None
) -> tuple[CapturePlan, Manifest]:
    """Return the plan with only the jobs to run here, and the manifest that the snapshot begins with."""
    if request.collected and inputs_from is not None:
        plan = with_calls(plan, request, inputs_from)
    jobs = plan.jobs if inputs_from is None else with_stored_inputs(plan.jobs, inputs_from)
    manifest = new_manifest(
        environment=plan.environment,
        request=to_json(request),
        kernels=plan.kernels,
        code_digest=plan.code_digest,
        sources=joined_sources(plan.sources),
    )
    if shard is not None:
        jobs, part = take_shard(jobs, shard)
        manifest = replace(manifest, shard=[shard.number, shard.count], part=part)
        note = f"shard {shard.number}/{shard.count} has {len(jobs):,} of the {part.total:,} cases"
        plan = replace(plan, notes=[note, *plan.notes])
    return replace(plan, jobs=jobs), replace(manifest, planned=len(jobs))


def _check_space(
    path: Path | Url, jobs: list[CaseJob], plan: CapturePlan, estimates: dict[int, SizeEstimate]
) -> None:
    if isinstance(path, Url):  # Cases only pass through this machine, so the largest must fit.
        known = [job for job in jobs if job.index in estimates]
        jobs = sorted(known, key=lambda job: estimates[job.index].stored_bytes)
        jobs = [job for job in jobs if estimates[job.index].input_bytes <= plan.memory_bytes][-1:]
        path = Path(tempfile.gettempdir())
    check_space(path, jobs, estimates, memory_bytes=plan.memory_bytes)


class _Capture:
    def __init__(
        self,
        plan: CapturePlan,
        manifest: Manifest,
        kept: list[Case],
        writer: SnapshotWriter,
        observer: CaptureObserver,
    ) -> None:
        self._plan, self._writer, self._observer = plan, writer, observer
        self._cases = {case_slot(case): case for case in kept}
        if kept and writer.earlier is not None:
            manifest = replace(
                writer.earlier.manifest,
                planned=manifest.planned,
                kernels=manifest.kernels,
                part=manifest.part,
            )
        self._lock = threading.Lock()
        self._manifest = manifest
        self.jobs = [job for job in plan.jobs if case_slot(job) not in self._cases]

    def complete(self, path: Path | Url, executor: Executor, inputs_from: Snapshot | None) -> Manifest:
        self._writer.begin(self._manifest, list(self._cases.values()))
        self._observer.plan = self._plan
        self._observer.began(path, self._plan, self.jobs)
        others = executor.run(Workload(self.jobs, self._writer, inputs_from, self._added, self._observer))
        environment, notes = merge_environments([self._manifest.environment, *others])
        for note in notes:
            self._observer.noted(note)
        cases = [self._cases[case_slot(job)] for job in self._plan.jobs]
        manifest = replace(self._manifest, complete=True, environment=environment, cases=cases)
        self._writer.finish(manifest)
        return manifest

    def _added(self, job: CaseJob, case: Case) -> None:
        with self._lock:
            sources = joined_sources(self._manifest.sources, case.sources)
            self._manifest = replace(self._manifest, sources=sources)
        self._cases[case_slot(job)] = replace(case, sources={})
        self._observer.stored(job)
