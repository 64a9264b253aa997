"""A whole capture: plan it in a worker, have its cases run, and store them as a snapshot."""

import os
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from numdiff.capture.crew import Crew, Work, local_crew
from numdiff.capture.lane import WriteError
from numdiff.capture.naming import fresh_folder
from numdiff.capture.replaying import slot, with_stored_inputs
from numdiff.capture.request import Estimate, Job, Launch, Plan, Request
from numdiff.capture.resuming import finished_cases
from numdiff.capture.sharding import Shard, take_shard
from numdiff.capture.space import check_space
from numdiff.errors import NumdiffError
from numdiff.snapshot.destinations import Sink, check_destination, open_destination
from numdiff.snapshot.manifest import Case, Manifest
from numdiff.snapshot.mixing import joined
from numdiff.snapshot.reading import Snapshot
from numdiff.snapshot.records import to_json
from numdiff.snapshot.urls import Url
from numdiff.snapshot.writing import new_manifest

Hire = Callable[[Request, Launch], AbstractContextManager[Crew]]


@dataclass(frozen=True)
class Destination:
    path: Path | Url | None = None  # None: a fresh folder under snapshots/.
    force: bool = False
    resume: bool = False
    check_space: bool = True


class Observer:
    """Told of a capture's progress, from any thread. This one ignores it."""

    plan: Plan | None = None  # Once the capture has begun.

    def began(self, path: Path | Url, plan: Plan, done: int) -> None:
        """``done`` cases are kept from an earlier attempt."""

    def stored(self, case: Case) -> None:
        """The case is on the disk, and in the journal."""

    def noted(self, note: str) -> None:
        """Something that came to light after the capture began."""


def survey(
    request: Request, launch: Launch, *, shard: Shard | None = None
) -> tuple[Plan, dict[int, Estimate]]:
    """What a capture would run, and each case's size by its index, where that can be estimated."""
    with local_crew(request, launch) as crew:
        plan, _ = _planned(crew.plan(), request, None, shard)
        estimates = crew.estimates()
    return plan, {job.index: estimates[job.index] for job in plan.jobs if job.index in estimates}


def capture(
    request: Request,
    launch: Launch,
    destination: Destination,
    *,
    inputs_from: Snapshot | None = None,
    observer: Observer | None = None,
    shard: Shard | None = None,
    hire: Hire = local_crew,
) -> tuple[Path | Url, Manifest]:
    """Where the snapshot is, and its manifest. A kernel's failure is in the manifest; numdiff's own is raised."""
    path, force, resume = destination.path, destination.force, destination.resume
    try:
        if path is not None:  # Before the seconds that torch takes to import.
            check_destination(path, force=force, resume=resume)
        with hire(request, launch) as crew:
            plan, manifest = _planned(crew.plan(), request, inputs_from, shard)
            estimates = crew.estimates() if destination.check_space else {}
            if not resume:
                _check_space(path or Path("snapshots"), plan.jobs, plan, estimates)
            path = path or fresh_folder(plan.environment, shard=manifest.shard)
            with open_destination(path, force=force, resume=resume) as sink:
                run = _Capture(plan, manifest, request, sink, observer or Observer())
                _check_space(path, run.jobs, plan, estimates)
                return path, run.complete(path, crew, inputs_from)
    except OSError as error:
        raise _cannot_write(path, error.strerror or str(error), destination) from None
    except WriteError as error:
        raise _cannot_write(path, str(error), destination) from None


def _planned(
    plan: Plan, request: Request, inputs_from: Snapshot | None, shard: Shard | None
) -> tuple[Plan, Manifest]:
    """The plan with only the jobs to run here, and the manifest that they begin with."""
    jobs = plan.jobs if inputs_from is None else with_stored_inputs(plan.jobs, inputs_from)
    manifest = new_manifest(
        environment=plan.environment,
        request=to_json(request),
        kernels=plan.kernels,
        code_digest=plan.code_digest,
    )
    if shard is not None:
        jobs, part = take_shard(jobs, shard)
        manifest = replace(manifest, shard=[shard.number, shard.count], part=part)
        note = f"shard {shard.number}/{shard.count} has {len(jobs):,} of the {part.total:,} cases"
        plan = replace(plan, notes=[note, *plan.notes])
    return replace(plan, jobs=jobs), replace(manifest, planned=len(jobs))


def _check_space(path: Path | Url, jobs: list[Job], plan: Plan, estimates: dict[int, Estimate]) -> None:
    if isinstance(path, Url):  # Cases only pass through this machine, so the largest must fit.
        known = [job for job in jobs if job.index in estimates]
        jobs = sorted(known, key=lambda job: estimates[job.index].stored_bytes)
        jobs = [job for job in jobs if estimates[job.index].input_bytes <= plan.memory_bytes][-1:]
        path = Path(tempfile.gettempdir())
    check_space(path, jobs, estimates, memory_bytes=plan.memory_bytes)


def _cannot_write(path: Path | Url | None, cause: str, destination: Destination) -> NumdiffError:
    if isinstance(path, Url):
        return NumdiffError(f"cannot write to {tempfile.gettempdir()}, on the way to {path}: {cause}")
    message = f"cannot write to {path or 'snapshots'}: {cause}"
    if path is not None and os.path.exists(path / "manifest.json"):
        state = "What was there is untouched" if destination.force else "The snapshot is incomplete"
        message += f". {state}; run the same command with --resume to finish it"
    return NumdiffError(message)


class _Capture:
    def __init__(
        self, plan: Plan, manifest: Manifest, request: Request, sink: Sink, observer: Observer
    ) -> None:
        self._plan, self._sink, self._observer = plan, sink, observer
        self._cases: dict[str, Case] = {}
        if (earlier := sink.earlier) is not None:
            self._cases = {
                slot(case): case for case in finished_cases(earlier, request, plan, manifest.shard)
            }
            manifest = replace(
                earlier.manifest,
                planned=manifest.planned,
                kernels=manifest.kernels,
                part=manifest.part,
                code_digest=plan.code_digest,
            )
        self._manifest = manifest
        self.jobs = [job for job in plan.jobs if slot(job) not in self._cases]

    def complete(self, path: Path | Url, crew: Crew, inputs_from: Snapshot | None) -> Manifest:
        self._sink.begin(self._manifest, list(self._cases.values()))
        self._observer.plan = self._plan
        self._observer.began(path, self._plan, len(self._cases))
        others = crew.run(Work(self.jobs, self._sink, inputs_from, self._added))
        environment, notes = joined([self._manifest.environment, *others])
        for note in notes:
            self._observer.noted(note)
        cases = [self._cases[slot(job)] for job in self._plan.jobs]
        manifest = replace(self._manifest, complete=True, environment=environment, cases=cases)
        self._sink.finish(manifest)
        return manifest

    def _added(self, job: Job, case: Case) -> None:
        self._cases[slot(job)] = case
        self._observer.stored(case)
