"""Matching a capture to an earlier one, whose inputs ``--inputs-from`` replays or whose work ``--resume`` finishes."""

from dataclasses import asdict, replace
from typing import Any

from numdiff.capture.plan.calls import collected_options
from numdiff.capture.plan.catalogue import is_built_in
from numdiff.capture.protocol import CapturePlan, CaseJob
from numdiff.capture_options import CaptureOptions, option_label, sweep_of
from numdiff.errors import DamagedError, NumdiffError
from numdiff.formats.opening import open_snapshot
from numdiff.snapshot.ids import case_identity, case_key
from numdiff.snapshot.integrity import is_edited, is_intact, matches_digest
from numdiff.snapshot.manifest import NO_RUN, Case, Run, runs_of, with_parts_and_repeats
from numdiff.snapshot.reader import RunRef, Snapshot, stored_options
from numdiff.snapshot.settings import comparable_settings, diff_settings, value_text
from numdiff.snapshot.sources import changed_sources
from numdiff.snapshot.storage.folder import LocalFolder
from numdiff.text import counted, listed, shell_line

# These end a worker before it can say which code the run had loaded, so a resumed capture cannot keep the case.
_FATAL_FAILURES = ("crash", "timeout", "device_error")
_NAMED = 2


def open_inputs(location: str) -> Snapshot:
    """Open the snapshot that ``--inputs-from`` names."""
    snapshot = open_snapshot(location)
    if snapshot.manifest.kind != "capture":
        raise NumdiffError(
            f"--inputs-from needs a snapshot that 'numdiff capture' wrote, and {location} is not one"
        )
    return snapshot


def replay_options(given: dict[str, Any], old: Snapshot) -> CaptureOptions:
    """Return the options that the user gave, by name, with old's choice of cases wherever they make none."""
    before = stored_options(old)[0]
    if before.collected:
        return collected_options(given, old)
    if not given.get("targets") and not all(map(is_built_in, before.targets)):
        theirs = ", ".join(target for target in before.targets if not is_built_in(target))
        raise NumdiffError(
            f"{old.location} holds kernels from {theirs}: name the files or modules to capture"
        )
    sweep = sweep_of(before)
    inherited = replace(
        sweep, targets=before.targets, axes={}, inherited_axes=sweep.axes, inputs_from=old.manifest.id
    )
    return replace(inherited, **given)


def case_slot(work: CaseJob | Case) -> str:
    """Return the text that matches a job to a stored case. It works before the shapes in a case's key are known."""
    return case_identity(work.kernel, case_key(work.params))


def with_stored_inputs(jobs: list[CaseJob], old: Snapshot) -> list[CaseJob]:
    """Return the jobs with old's inputs and noise attached. A job whose inputs old lacks will make its own."""
    # A variation that old has no inputs for stays skipped, since there would be nothing to compare it with.
    usable = (
        case
        for case in old.manifest.cases
        if isinstance(case.inputs.tree, dict) or (case.inputs.variation and case.inputs.skipped)
    )
    cases = {case_slot(case): case for case in usable}
    stored = {slot: case.inputs for slot, case in cases.items()}
    references = {slot: _with_noise(old, cases[slot]) for slot in map(case_slot, jobs) if slot in cases}
    if jobs and not any(case_slot(job) in stored for job in jobs):
        raise NumdiffError(f"{old.location} holds the inputs of none of these cases: see 'numdiff show'")
    for job in jobs if isinstance(old.folder, LocalFolder) else ():  # A damaged file is no fault of a kernel.
        for entry in stored[case_slot(job)].tensors.values() if case_slot(job) in stored else ():
            try:
                old.store.array(entry)
            except DamagedError as error:
                raise DamagedError(f"{error}. {_repair_advice(old)}") from None
    root = old.folder.describe("")
    return [
        replace(job, stored_inputs=stored.get(slot), stored_reference=references.get(slot), stored_root=root)
        for job, slot in zip(jobs, map(case_slot, jobs), strict=True)
    ]


def edited_inputs(jobs: list[CaseJob], old: Snapshot) -> list[str]:
    """Return a warning if inputs that the jobs replay have changed since their capture. Only a local folder is read."""
    if not isinstance(old.folder, LocalFolder):
        return []
    intact: dict[tuple[str, str], bool] = {}  # By the tensor's place, which several cases may share.
    cases = 0
    for job in jobs:
        entries = job.stored_inputs.tensors.values() if job.stored_inputs else ()
        tensors = {(each.file, each.key): each for each in entries if each.digest}
        intact |= {at: matches_digest(old.store, each) for at, each in tensors.items() if at not in intact}
        cases += not all(intact[at] for at in tensors)
    files = list(dict.fromkeys(old.folder.describe(file) for (file, _), sound in intact.items() if not sound))
    warning = (
        f"the inputs of {counted(cases, 'case')} were damaged or edited after capture, in {listed(files, _NAMED)}. "
        f"They are replayed as they are now, so a comparison with {old.location} fails those cases. "
        f"{_repair_advice(old)}"
    )
    return [warning] if cases else []


def _repair_advice(old: Snapshot) -> str:
    command = shell_line(["numdiff", "show", old.location, "--check"])
    return f"Restore {old.location} from a copy, or make it again in its own environment ({command} lists the damage)"


def _with_noise(old: Snapshot, case: Case) -> Run:
    """Return a run of the reference's tensors that have measured noise. In a local folder, edited ones are left out."""
    reference, local = (
        RunRef(old, case.reference or NO_RUN, "the reference"),
        isinstance(old.folder, LocalFolder),
    )
    entries = reference.run.tensors.items()
    return Run(
        {name: entry for name, entry in entries if entry.noise and not (local and is_edited(reference, name))}
    )


def input_files(job: CaseJob) -> set[str]:
    """Return the files of the old snapshot that the job replays."""
    entries = (
        entry for run in (job.stored_inputs, job.stored_reference) if run for entry in run.tensors.values()
    )
    return {each.file for entry in entries for each in with_parts_and_repeats(entry)}


def finished_cases(
    earlier: Snapshot, request: CaptureOptions, plan: CapturePlan, shard: list[int] | None = None
) -> list[Case]:
    """Return the earlier attempt's cases that are planned and intact. Raise if the two attempts must not be mixed."""
    refusal = f"cannot resume {earlier.location}"
    advice = "repeat the first command in the first environment, or start again with --force"
    if earlier.manifest.shard != shard:
        was, now = ("/".join(map(str, each or ())) or "none" for each in (earlier.manifest.shard, shard))
        raise NumdiffError(f"{refusal}: --shard changed from {was} to {now}; {advice}")
    for each in diff_settings(asdict(stored_options(earlier)[0]), asdict(request)):
        raise NumdiffError(
            f"{refusal}: {option_label(each.path)} changed from {each.old} to {each.new}; {advice}"
        )
    for each in diff_settings(*comparable_settings(earlier.manifest.environment, plan.environment)):
        if each.path != "git.dirty":
            change = f"{each.path} changed from {value_text(each.old)} to {value_text(each.new)}"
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
        and not any(run.failure and run.failure.kind in _FATAL_FAILURES for _, run in runs_of(case))
        and is_intact(case, earlier.folder)
    ]


def code_change(earlier: Snapshot, plan: CapturePlan) -> str | None:
    """Return why the earlier attempt's cases may be those of other code, or None if their code is unchanged."""
    recorded = earlier.manifest.sources
    if not earlier.manifest.cases or not (changed := changed_sources(recorded, plan.sources)):
        return None
    why = f"{listed(changed, 3)} changed" if recorded else "it does not say which code it ran"
    if earlier.manifest.accepts:
        raise NumdiffError(
            f"cannot resume {earlier.location}: it holds accepted results, and {why}; replace it with --force"
        )
    return why
