"""Planning a capture of a program's calls. The jobs come from the snapshot that holds them, not from the worker."""

from dataclasses import replace
from typing import Any

from numdiff.capture.calls.targets import checked_functions, is_function, parse_target
from numdiff.capture.protocol import CapturePlan, CaseJob, SizeEstimate
from numdiff.capture_options import OPTIONS, CaptureOptions, option_label
from numdiff.errors import NumdiffError, unknown
from numdiff.snapshot.ids import EAGER, FileNames, case_identity, is_upstream
from numdiff.snapshot.manifest import RESERVED_NAMES, SHARED, Case, KernelInfo, ProgramCall, Run
from numdiff.snapshot.reader import Snapshot, stored_options
from numdiff.text import counted, listed, shell_line

OWN_CODE = "own"  # The backend of a function, or of an operator that is not ATen's.
# A result is stored once, its reference takes twice that, and the noise of a 16-bit result takes as much again.
COPIES_OF_A_RESULT = 4


def backend_of(kernel: str) -> str:
    """Return the name of a collected kernel's one backend."""
    return EAGER if kernel.startswith("aten.") and not is_function(kernel) else OWN_CODE


def collected_options(given: dict[str, Any], old: Snapshot) -> CaptureOptions:
    """Return the options that replay a program's calls, with those that the user gave."""
    for name in given:
        if OPTIONS[name].scope == "sweep":
            raise NumdiffError(
                f"{option_label(name)} chooses among a kernel's cases, and {old.location} holds a program's calls"
            )
    if OWN_CODE in (given.get("backends") or [OWN_CODE]):
        require_functions(old, old.manifest.cases, given.get("targets", []))
    return CaptureOptions(
        **given, collected=True, left_out=stored_options(old)[0].left_out, inputs_from=old.manifest.id
    )


def with_functions(targets: list[str], functions: list[str] | None, old: Snapshot | None) -> list[str]:
    """Return the targets with the values of ``--function`` added."""
    if functions and not (old and stored_options(old)[0].collected):
        raise NumdiffError("--function is for 'numdiff run', and for replaying a snapshot that it wrote")
    return [*targets, *checked_functions(functions)]


def target_words(request: CaptureOptions) -> list[str]:
    """Return the words that name a capture's targets on the command line."""
    return [
        word
        for each in request.targets
        for word in (["--function", each] if request.collected and is_function(each) else [each])
    ]


def require_functions(old: Snapshot, cases: list[Case], targets: list[str]) -> None:
    """Raise if some of the cases are functions, and the targets name none of them."""
    functions = dict.fromkeys(case.kernel for case in cases if is_function(case.kernel))
    named = list(map(parse_target, targets))
    if functions and not any(target.picks(name) for target in named for name in functions):
        infos = (old.manifest.kernels.get(name, KernelInfo([])) for name in functions)
        theirs = dict.fromkeys(info.target or name for name, info in zip(functions, infos, strict=True))
        flags = shell_line(word for each in theirs for word in ("--function", each))
        raise NumdiffError(
            f"{old.location} holds calls of {listed(list(functions), 3)}, and a snapshot never chooses code to "
            f"import: name them on the command line, as with {flags}"
        )


def with_calls(plan: CapturePlan, request: CaptureOptions, old: Snapshot) -> CapturePlan:
    """Return the plan with a job for each of old's calls, apart from those of functions that are not named."""
    targets = {text: parse_target(text) for text in request.targets}
    for name in set(request.backends) - {EAGER, OWN_CODE}:
        raise unknown("backend", name, [EAGER, OWN_CODE])
    sources = {target.source for target in targets.values()}
    jobs: list[CaseJob] = []
    kernels, unnamed = {}, set()
    folders = FileNames([*RESERVED_NAMES, SHARED])
    case_folders: dict[str, FileNames] = {}
    for case in old.manifest.cases:
        name, backend = case.kernel, backend_of(case.kernel)
        is_held = not request.held or case_identity(name, case.key) in request.held
        if case.call is None or not is_held or backend not in (request.backends or [backend]):
            continue
        naming = [text for text, target in targets.items() if target.picks(name)]
        if is_function(name) and not naming:
            unnamed.add(name)
            continue
        was = old.manifest.kernels.get(name, KernelInfo([]))
        imported = was.target if was.target in sources else None
        twinned = [text for text in naming if targets[text].twin]
        kernels[name] = KernelInfo(
            [backend],
            "reference" if twinned else backend,
            target=next(iter(twinned + naming), imported),
            calls=was.calls,
        )
        folder = f"{folders[name]}/{case_folders.setdefault(name, FileNames())[case.key]}"
        jobs.append(CaseJob(len(jobs), name, case.key, case.params, [backend], folder, call=case.call))
    if not jobs:
        raise NumdiffError(f"no case is left to run: {old.location} holds no such calls")
    note = (
        f"left out {counted(len(unnamed), 'function')} that no --function names: {listed(sorted(unnamed), 3)}"
    )
    return replace(plan, jobs=jobs, kernels=kernels, notes=[*plan.notes, *[note] * bool(unnamed)])


def result_bytes(inputs: Run, call: ProgramCall) -> int:
    """Return about how many bytes a call's case stores besides the program's inputs."""
    own = (entry for name, entry in inputs.tensors.items() if not is_upstream(name))
    gradients = sum(entry.nbytes for entry in own if entry.requires_grad and not entry.same_as)
    upstream = call.result_bytes if gradients else 0
    return upstream + COPIES_OF_A_RESULT * (call.result_bytes + 2 * gradients)  # Random and broadcast.


def call_estimates(jobs: list[CaseJob]) -> dict[int, SizeEstimate]:
    """Return the size of each job that is a collected call. An input that several share counts for the first."""
    estimates = {}
    counted_already: set[tuple[str, str]] = set()
    for job in jobs:
        if job.call and job.stored_inputs:
            sizes = {(entry.file, entry.key): entry.nbytes for entry in job.stored_inputs.tensors.values()}
            new = sum(size for place, size in sizes.items() if place not in counted_already)
            counted_already.update(sizes)
            stored = new + result_bytes(job.stored_inputs, job.call)
            estimates[job.index] = SizeEstimate(job.key, sum(sizes.values()), stored)
    return estimates
