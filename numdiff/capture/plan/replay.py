"""``--inputs-from``: which of an old snapshot's cases a job replays, and the options that it inherits."""

from dataclasses import fields, replace

from numdiff.capture.plan.catalogue import is_built_in
from numdiff.capture.protocol import CaptureOptions, CapturePlan, CaseJob
from numdiff.errors import NumdiffError
from numdiff.formats.opening import open_snapshot
from numdiff.snapshot.ids import case_identity, case_key
from numdiff.snapshot.integrity import is_intact
from numdiff.snapshot.manifest import Case, with_parts_and_repeats
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.serde import RecordError, from_json
from numdiff.snapshot.settings import flatten_settings, value_text
from numdiff.snapshot.storage.folder import LocalFolder


def open_inputs(location: str) -> Snapshot:
    snapshot = open_snapshot(location)
    if snapshot.manifest.kind != "capture":
        raise NumdiffError(
            f"--inputs-from needs a snapshot that 'numdiff capture' wrote, and {location} is not one"
        )
    return snapshot


def options_of(snapshot: Snapshot) -> CaptureOptions:
    try:
        return from_json(CaptureOptions, snapshot.manifest.request)
    except RecordError as error:
        raise NumdiffError(f"the manifest of {snapshot.location} is damaged: request.{error}") from None


def inheriting(request: CaptureOptions, old: Snapshot, *, size_given: bool) -> CaptureOptions:
    """The request, with the old capture's choice of cases wherever it makes none of its own."""
    before = options_of(old)
    if not request.targets and not all(map(is_built_in, before.targets)):
        theirs = ", ".join(target for target in before.targets if not is_built_in(target))
        raise NumdiffError(
            f"{old.location} holds kernels from {theirs}: name the files or modules to capture"
        )
    return replace(
        request,
        targets=request.targets or before.targets,
        inherited_axes={**before.inherited_axes, **before.axes},
        size=request.size if size_given else before.size,
        num_inputs=request.num_inputs or before.num_inputs,
        layouts=request.layouts or before.layouts,
        inputs_from=old.manifest.id,
    )


def case_slot(work: CaseJob | Case) -> str:
    """What matches a job to a stored case, also where the key waits for the inputs' shapes."""
    return case_identity(work.kernel, case_key(work.params))


def with_stored_inputs(jobs: list[CaseJob], old: Snapshot) -> list[CaseJob]:
    """A job whose inputs ``old`` lacks makes its own."""
    usable = (case for case in old.manifest.cases if isinstance(case.inputs.tree, dict))
    stored = {case_slot(case): case.inputs for case in usable}
    if jobs and not any(case_slot(job) in stored for job in jobs):
        raise NumdiffError(f"{old.location} holds the inputs of none of these cases: see 'numdiff show'")
    for job in jobs if isinstance(old.folder, LocalFolder) else ():  # A damaged file is no fault of a kernel.
        for entry in stored[case_slot(job)].tensors.values() if case_slot(job) in stored else ():
            old.store.array(entry)
    root = old.folder.describe("")
    return [replace(job, stored_inputs=stored.get(case_slot(job)), stored_root=root) for job in jobs]


def input_files(job: CaseJob) -> set[str]:
    """The old snapshot's files that the job replays."""
    entries = job.stored_inputs.tensors.values() if job.stored_inputs else ()
    return {each.file for entry in entries for each in with_parts_and_repeats(entry)}


# ``--resume``: making sure that a capture goes on as it began, and finding what is left.

_OPTIONS = {"targets": "the kernels", "backends": "--backend", "axes": "--set", "inherited_axes": "--set"}


def finished_cases(
    earlier: Snapshot, request: CaptureOptions, plan: CapturePlan, shard: list[int] | None = None
) -> list[Case]:
    """The earlier attempt's cases that are planned and whole. Raises if the two attempts must not be mixed."""
    refusal = f"cannot resume {earlier.location}"
    advice = "repeat the first command in the first environment, or start again with --force"
    if earlier.manifest.shard != shard:
        was, now = ("/".join(map(str, each or ())) or "none" for each in (earlier.manifest.shard, shard))
        raise NumdiffError(f"{refusal}: --shard changed from {was} to {now}; {advice}")
    before = options_of(earlier)
    for each in fields(CaptureOptions):
        was, now = getattr(before, each.name), getattr(request, each.name)
        if was != now:
            option = _OPTIONS.get(each.name, f"--{each.name.replace('_', '-')}")
            raise NumdiffError(f"{refusal}: {option} changed from {was} to {now}; {advice}")
    old, new = flatten_settings(earlier.manifest.environment), flatten_settings(plan.environment)
    for path in {**old, **new}:
        if path != "git.dirty" and old.get(path) != new.get(path):
            change = f"{path} changed from {value_text(old.get(path))} to {value_text(new.get(path))}"
            raise NumdiffError(f"{refusal}: {change}; {advice}")
    if earlier.manifest.code_digest != plan.code_digest:
        if earlier.manifest.complete:
            raise NumdiffError(
                f"{refusal}: it is complete, and the kernels' code has changed; replace it with --force"
            )
        return []  # The code was edited since, so every case runs again.
    backends = {case_slot(job): job.backends for job in plan.jobs}
    return [
        case
        for case in earlier.manifest.cases
        if case_slot(case) in backends
        and set(backends[case_slot(case)]) <= set(case.backends)
        and is_intact(case, earlier.store)
    ]
