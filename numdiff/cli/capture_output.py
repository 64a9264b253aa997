"""The text that ``capture`` and ``list`` print."""

import itertools
import os
from collections import Counter
from pathlib import Path

from numdiff.capture.driver.output_folder import latest_sibling
from numdiff.capture.plan.calls import target_words
from numdiff.capture.protocol import CapturePlan, CaseJob, SizeEstimate
from numdiff.capture.source_log import SITES
from numdiff.capture_options import CaptureOptions, replay_flags
from numdiff.cli.output import say
from numdiff.snapshot.ids import join_id
from numdiff.snapshot.manifest import NO_RUN, Failure, Manifest, Run, StoredNote, entries_of, float_of
from numdiff.snapshot.storage.urls import Url
from numdiff.text import counted, listed, printable, shell_line, size_text

_LISTED = 8
_STAGES = {
    "inputs": "inputs",
    "fwd": "forward",
    "bwd": "backward",
    "bwd_broadcast": "backward with the broadcast upstream gradient; --no-broadcast leaves it out",
}


def print_lines(lines: list[str]) -> None:
    say("".join(f"{printable(line)}\n" for line in lines))


def _cases_text(jobs: list[CaseJob]) -> str:
    """Return the number of cases. Which variations their inputs allow is known only once they run."""
    variations = sum(job.is_variation for job in jobs)
    cases = counted(len(jobs) - variations, "case")
    return f"{cases} and up to {counted(variations, 'variation')}" if variations else cases


def opening_lines(location: str, plan: CapturePlan, done: int) -> list[str]:
    environment = plan.environment
    versions = [
        f"{name} {environment[name]['version']}" for name in ("torch", "triton") if name in environment
    ]
    what = f"{_cases_text(plan.jobs)} of {counted(len(plan.kernels), 'kernel')}"
    resumed = f", {done:,} already stored" if done else ""
    lines = [
        f"capturing {what} into {location}{resumed} ({', '.join([*versions, environment['device']['name']])})"
    ]
    notes = list(plan.notes)
    fresh = sum(job.stored_root is not None and job.stored_inputs is None for job in plan.jobs)
    if fresh:
        notes.append(f"the old snapshot has no inputs for {counted(fresh, 'case')}: they are made anew")
    return [*lines, *(f"note: {note}" for note in notes), *(f"WARNING {each}" for each in plan.warnings)]


def _runs(manifest: Manifest) -> dict[str, Run]:
    runs = {join_id(case.id, name): run for case in manifest.cases for name, run in case.backends.items()}
    return {id: run for id, run in runs.items() if not run.inapplicable}


def failed_runs(manifest: Manifest) -> dict[str, Failure]:
    return {name: run.failure for name, run in _runs(manifest).items() if run.failure}


def closing_lines(location: str, manifest: Manifest) -> list[str]:
    runs, failures = _runs(manifest), failed_runs(manifest)
    lines = [
        line for name, failure in list(failures.items())[:_LISTED] for line in _failure_lines(name, failure)
    ]
    if len(failures) > _LISTED:
        lines.append(f"... and {len(failures) - _LISTED:,} more: {shell_line(['numdiff', 'show', location])}")
    skips = Counter(run.skipped for run in runs.values() if run.skipped is not None)
    lines += [f"skipped {counted(count, 'run')}: {reason}" for reason, count in skips.most_common(_LISTED)]
    lines += _warnings(manifest, runs) + _code_notes(manifest, runs) + _idle_notes(manifest, runs)
    cases = manifest.applicable_cases
    if idle := len(manifest.cases) - len(cases):
        lines.append(f"note: --thorough left out {counted(idle, 'variation')} that the inputs do not allow")
    entries = [entry for case in cases for entry in entries_of(case)]
    nbytes = sum({(entry.file, entry.key): entry.nbytes for entry in entries}.values())
    stored = f"{counted(len(entries), 'tensor')} of {counted(len(cases), 'case')} ({size_text(nbytes)})"
    failed = f"; {len(failures):,} of {counted(len(runs), 'run')} FAILED" if failures else ""
    return [*lines, f"stored {stored} in {location}{failed}"]


def _failure_lines(name: str, failure: Failure) -> list[str]:
    message = failure.message.splitlines()
    shown = message if len(message) <= 6 else [*message[:3], "...", *message[-2:]]
    frames = (failure.traceback or "").splitlines()
    where = frames[-1:] if failure.kind == "exception" else [line for line in frames if "File " in line][:1]
    return [f"ERROR {name} ({_STAGES[failure.stage]})", *(f"  {line.strip()}" for line in (*shown, *where))]


def _warnings(manifest: Manifest, runs: dict[str, Run]) -> list[str]:
    tensors = {
        f"{run_id}/{name}": entry for run_id, run in runs.items() for name, entry in run.tensors.items()
    }
    references = {case.id: case.reference.failure for case in manifest.cases if case.reference}
    groups = {
        "unwritten memory (poison) is in": [name for name, entry in tensors.items() if entry.unwritten],
        "runs differ in": [name for name, entry in tensors.items() if entry.repeats],
        "Triton's interpreter ran in place of a GPU for": [
            name for name, run in runs.items() if run.interpreted
        ],
        "only the forward pass is captured, as the backward pass raised an exception, for": [
            f"{case.id} ({case.call.no_backward})"
            for case in manifest.cases
            if case.call and case.call.no_backward
        ],
        "the backward pass from a broadcast gradient is left out, as it raised an exception, for": [
            f"{case.id} ({case.call.no_broadcast})"
            for case in manifest.cases
            if case.call and case.call.no_broadcast
        ],
        "no float64 reference could be computed for": [
            f"{name} ({failure.message.splitlines()[0]})" for name, failure in references.items() if failure
        ],
        "rounding noise could not be measured for": [
            f"{case.id} ({reason})"
            for case in manifest.cases
            for reason in {entry.no_noise for entry in (case.reference or NO_RUN).tensors.values()} - {None}
        ],
    }
    return [f"note: {what} {listed(names, 1)}" for what, names in groups.items() if names]


def _idle_notes(manifest: Manifest, runs: dict[str, Run]) -> list[str]:
    """Of what was asked for, and came to nothing."""
    lines = []
    if manifest.request.get("configs") and not any(
        manifest.declared_backend(case.kernel, name) != name
        for case in manifest.cases
        for name in case.backends
    ):
        lines.append("note: --configs added nothing, as no backend launched an autotuned Triton kernel")
    if runs and not any(run.tensors or run.failure or _has_floats(run) for run in runs.values()):
        lines.append("WARNING no backend gave a tensor, so this snapshot holds nothing to compare")
    return lines


def _has_floats(run: Run) -> bool:
    return any(float_of(value) is not None for value in run.values.values())


def _code_notes(manifest: Manifest, runs: dict[str, Run]) -> list[str]:
    gaps = Counter(gap for run in runs.values() if run.code for gap in run.code.gaps.values())
    gaps.update(filter(None, map(StoredNote.TRACE_INCOMPLETE.find, runs.values())))
    lines = [f"note: in {counted(count, 'run')}, {gap}" for gap, count in gaps.most_common(_LISTED)]
    traces = [case.trace for case in manifest.cases if case.trace]
    if traces:
        lines.append(f"wrote {counted(len(traces), 'trace')} for Perfetto, such as {traces[0]}")
    return lines


def _import_flags(plan: CapturePlan | None) -> list[str]:
    """Return the ``--import-path`` that a replay needs. Installed packages must come from its own environment."""
    searched = {os.path.abspath(each) for each in ["", *os.environ.get("PYTHONPATH", "").split(os.pathsep)]}
    words = []
    for folder in map(Path, plan.added_folders if plan else ()):
        if str(folder) not in searched and set(SITES).isdisjoint(folder.parts):
            is_below = folder.is_relative_to(Path.cwd())
            words += ["--import-path", os.path.relpath(folder) if is_below else str(folder)]
    return words


def next_steps(
    path: Path | Url, request: CaptureOptions, inputs_from: str | None, plan: CapturePlan | None
) -> list[str]:
    is_comparable = isinstance(path, Path) and not request.collected  # Another run had other inputs.
    old = inputs_from or (latest_sibling(Path(str(path)), request.targets) if is_comparable else None)
    if old is not None and Path(old).resolve() != Path(str(path)).resolve():
        return [f"next: {shell_line(['numdiff', 'compare', str(old), str(path)])}"]
    new = (
        f"{str(path).rstrip('/')}-new"
        if isinstance(path, Url)
        else str(path.with_name(f"{path.resolve().name}-new"))
    )
    again = [
        "numdiff",
        "capture",
        *target_words(request),
        *replay_flags(request),
        *_import_flags(plan),
        "--inputs-from",
        str(path),
        "-o",
        new,
    ]
    compare = ["numdiff", "compare", str(path), new]
    return [
        "next, after your change or upgrade:",
        *(f"  {shell_line(each)}" for each in (again, compare)),
    ]


def listing_lines(plan: CapturePlan, estimates: dict[int, SizeEstimate], others: list[str]) -> list[str]:
    lines = []
    for kernel, group in itertools.groupby(plan.jobs, lambda job: job.kernel):
        jobs = list(group)
        idle = [name for name in plan.kernels[kernel].backends if name not in jobs[0].backends]
        left_out = f" (not run: {', '.join(idle)})" if idle else ""
        lines.append(f"{kernel}: {_cases_text(jobs)}; backends {', '.join(jobs[0].backends)}{left_out}")
        for job in jobs:
            estimate = estimates.get(job.index)
            size = size_text(estimate.stored_bytes) if estimate else "?"
            lines.append(f"  {size:>8}  {join_id(kernel, estimate.key if estimate else job.key)}")
    total = size_text(sum(estimate.stored_bytes for estimate in estimates.values()))
    unknown = len(plan.jobs) - len(estimates)
    rest = f", without {unknown:,} of unknown size" if unknown else ""
    lines.append(f"{_cases_text(plan.jobs)}, about {total} on disk{rest}")
    if any(job.is_variation for job in plan.jobs):
        lines.append(
            "note: a capture leaves out the variations that the inputs do not allow, usually about half"
        )
    lines += [f"note: {note}" for note in plan.notes]
    if others:
        lines.append(f"also available by name: {', '.join(others)}")
    return lines
