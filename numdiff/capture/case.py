"""Running one case in the worker: its inputs, each backend, and then the reference."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch

from numdiff.arrays import Array, device_bytes
from numdiff.capture import devices
from numdiff.capture.case_files import CaseFiles
from numdiff.capture.compiling import reset_compiler
from numdiff.capture.environment import flags
from numdiff.capture.failures import at_large_size, from_exception
from numdiff.capture.inductor_hooks import check_hook
from numdiff.capture.inputs import FILE, Inputs, key_of, prepare_inputs, shape_key
from numdiff.capture.kernel import Skip
from numdiff.capture.placing import extent
from numdiff.capture.planning import Task, describe_kernel, request_for
from numdiff.capture.poison import poison_byte
from numdiff.capture.profiling import MARGINS, Profile
from numdiff.capture.recording import Recorder
from numdiff.capture.repeats import run_repeatedly
from numdiff.capture.request import Request
from numdiff.capture.staging import MemoryStore
from numdiff.capture.tensors import flat_bytes, to_array
from numdiff.capture.trial import Call, Trial, Upstream, run_trial
from numdiff.capture.triton_hooks import Launches, Pin, watching
from numdiff.capture.verifying import forget, verify_resident
from numdiff.dtypes import DTYPES
from numdiff.measure.engines import SMALLEST_ON_GPU
from numdiff.snapshot.keys import OUTPUT, Names, role
from numdiff.snapshot.manifest import Case, Entry, Failure, Run, Stage

INPUTS, REFERENCE = "inputs", "reference"
_VERIFYING = "/verifying"  # A step that no backend can be named like.
_RESIDENT_SHARE = 8  # Results that wait to be verified take at most an eighth of the device's memory.


class Steps(Protocol):
    """How the supervisor learns what to blame, and when to start its clock."""

    def begin(self, name: str, stage: Stage, *, large: bool) -> None:
        """Called again, with the same name, for each later stage."""

    def end(self) -> None: ...


class DeviceLost(Exception):
    """After this failure the process cannot use its device again."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


@dataclass(frozen=True)
class Bench:
    """What stays the same for all of a worker's cases."""

    request: Request
    device: torch.device
    flags: dict[str, Any]
    steps: Steps
    verifying: str | None = None  # The folder for the findings of ``--verify``.


def run_case(task: Task, bench: Bench) -> tuple[Case, MemoryStore]:
    job = task.job
    bench = replace(bench, request=request_for(job, bench.request))
    device = (
        str(bench.device) if bench.device.type == "cpu" else f"{bench.device} {devices.name_of(bench.device)}"
    )
    if bench.verifying is not None:
        forget(bench.verifying, job.index)
    inputs = _inputs(task, bench)
    if isinstance(inputs, Run):
        key = job.key or shape_key(task, {})
        return Case(
            job.kernel, key, job.params, device, inputs, None, dict.fromkeys(job.backends, inputs)
        ), MemoryStore()
    key = key_of(inputs)
    room = devices.memory_bytes(bench.device) // _RESIDENT_SHARE if bench.verifying else 0
    files = CaseFiles(job.folder if job.key else f"{job.folder}/{Names()[key]}", Names([INPUTS]), room)
    for name in (REFERENCE, *task.kernel.backends):  # In this order, so that no name depends on --backend.
        files.names[name]
    backends: dict[str, Run] = {}
    for name in job.backends:
        launches = Launches()
        backends[name] = _backend(name, task.kernel.backends[name], inputs, bench, files, launches)
        for label, pin in launches.choices.items() if bench.request.configs else ():
            backends[f"{name}@{label}"] = _pinned(name, label, pin, inputs, bench, files)
    reference = _reference(inputs, backends, bench, files)
    tensors = {name: files.take(entry, inputs.store, FILE) for name, entry in inputs.run.tensors.items()}
    stored = replace(inputs.run, tensors=tensors)
    case = Case(job.kernel, key, job.params, device, stored, reference, backends, files.take_trace())
    if bench.verifying is not None:
        case = _verify(case, task, files, bench, bench.verifying)
    return case, files.store


def _verify(case: Case, task: Task, files: CaseFiles, bench: Bench, folder: str) -> Case:
    """Where the GPU engine would be used. However this ends, the case can still be verified from its files."""
    arrays = [array for file in files.resident.files.values() for array in file.values()]
    suits = any(device_bytes(array) is not None and array.size >= SMALLEST_ON_GPU for array in arrays)
    verified: list[Case] = []
    if suits and files.device_room >= 0 and _VERIFYING not in task.job.failures:
        kernel = describe_kernel(task.kernel, "")
        bench.steps.begin(_VERIFYING, "fwd", large=False)
        _attempt(
            lambda: verified.append(verify_resident(case, kernel, files.resident, folder, task.job.index)),
            lambda: "fwd",
            bench,
        )
        bench.steps.end()
    return verified[0] if verified else case


def _inputs(task: Task, bench: Bench) -> Inputs | Run:
    """The inputs, or a run that says why there are none."""
    made: list[Inputs] = []
    if INPUTS in task.job.failures:
        return Run(failure=task.job.failures[INPUTS])
    bench.steps.begin(INPUTS, "inputs", large=False)
    outcome = _attempt(lambda: made.append(prepare_inputs(task, bench.device)), lambda: "inputs", bench)
    bench.steps.end()
    return made[0] if made else outcome


def _attempt(work: Callable[[], None], stage: Callable[[], Stage], bench: Bench) -> Run:
    """An empty run that says how the work ended."""
    try:
        work()
    except Skip as skip:
        return Run(skipped=str(skip) or "no reason given")
    except BaseException as error:  # A kernel may call sys.exit. Ctrl-C goes to the supervisor, not here.
        failure = from_exception(error, stage())
    else:
        return Run()
    gc.collect()  # The exception's frames held the tensors.
    if not devices.is_usable(bench.device):
        raise DeviceLost(replace(failure, kind="device_error"))
    return Run(failure=failure)


def _is_stored(name: str, bench: Bench) -> bool:
    """``--mode bwd`` has to run the forward pass, but keeps none of its outputs."""
    return bench.request.mode != "bwd" or role(name) != OUTPUT


def _pinned(name: str, label: str, pin: Pin, inputs: Inputs, bench: Bench, files: CaseFiles) -> Run:
    return _backend(f"{name}@{label}", inputs.task.kernel.backends[name], inputs, bench, files, Launches(pin))


def _backend(
    name: str, backend: Any, inputs: Inputs, bench: Bench, files: CaseFiles, launches: Launches
) -> Run:
    recorder = Recorder()
    run, trials = _passes(name, backend, inputs, bench, launches, recorder)
    for trial in trials:
        for key, entry in trial.run.tensors.items():
            if _is_stored(key, bench):
                run.tensors[key] = files.take_result(name, key, entry, trial.store)
    if not trials:
        return run
    del trials, trial  # Before the profiled run needs the device's memory.
    check_hook(recorder)
    run = replace(run, code=recorder.code(files.store.texts, stored=bench.request.code))
    if run.failure is None and run.code and (bench.request.trace or bench.device.type == "cuda"):
        upstream: Upstream | None = "random" if "bwd" in run.code.stages else None
        call = Call(backend, inputs, bench.device, upstream)
        run = _profiled(name, run, call, Launches(launches.pin), bench, files)
    return run


def _profiled(name: str, run: Run, call: Call, launches: Launches, bench: Bench, files: CaseFiles) -> Run:
    """One more run, as a step of its own: if the profiler ends the worker, the backend is not blamed."""
    step = f"{name}/profiled"
    failure = call.inputs.task.job.failures.get(step)
    for margin in MARGINS:
        profile = Profile(name, bench.device, Recorder(tracing=bench.request.trace), margin)
        if failure is None:
            work = partial(run_trial, replace(call, around=profile.during), Trial())
            bench.steps.begin(step, "fwd", large=False)
            with watching(launches):
                failure = _attempt(work, lambda: "fwd", bench).failure
            bench.steps.end()
        if failure or profile.whole:
            break
    if bench.request.trace:
        files.trace += profile.trace(with_source=bench.request.code)
    return profile.added_to(run, failure)


def _passes(
    name: str,
    backend: Any,
    inputs: Inputs,
    bench: Bench,
    launches: Launches,
    recorder: Recorder | None = None,
) -> tuple[Run, list[Trial]]:
    """The run without its tensors, which are in the trials: one for each kind of upstream gradient."""
    if name in inputs.task.job.failures:
        return Run(failure=inputs.task.job.failures[name]), []
    request, trials = bench.request, [Trial()]
    large = any(extent(entry) > 2**31 for entry in inputs.run.tensors.values())
    wide = name == REFERENCE
    call = Call(
        backend,
        inputs,
        torch.device("cpu") if wide and bench.device.type == "mps" else bench.device,  # It has no float64.
        upstream=None if request.mode == "fwd" else "random",
        wide=wide,
        fill=poison_byte if request.poison else None,
        announce=lambda stage: bench.steps.begin(name, stage, large=large),
    )
    call = replace(call, around=recorder.during) if recorder else call

    def run_pass(call: Call) -> None:
        run_trial(call, trials[-1]) if wide else run_repeatedly(call, trials[-1], request.repeat)

    def work() -> None:
        reset_compiler()
        run_pass(call)
        if request.broadcast and trials[0].backward_ran:
            trials.append(Trial(stage="bwd_broadcast"))
            run_pass(
                replace(call, upstream="broadcast", known={*trials[0].run.tensors, *trials[0].run.values})
            )

    call.announce("fwd")
    with watching(launches):
        outcome = _attempt(work, lambda: trials[-1].stage, bench)
    bench.steps.end()
    if outcome.skipped is not None and trials[-1].stage == "fwd":
        return outcome, []
    if outcome.failure and large:
        outcome = replace(outcome, failure=at_large_size(outcome.failure))
    return _merged(outcome, trials, launches, bench, 1 if wide else request.repeat), trials


def _merged(outcome: Run, trials: list[Trial], launches: Launches, bench: Bench, runs: int) -> Run:
    def stored(leaves: dict[str, Any]) -> dict[str, Any]:
        return {name: leaf for name, leaf in leaves.items() if _is_stored(name, bench)}

    notes = [note for trial in trials for note in trial.run.notes]
    if outcome.skipped is not None:
        notes.append(f"the backward pass was skipped: {outcome.skipped}")
    return Run(
        values=stored({name: value for trial in trials for name, value in trial.run.values.items()}),
        unread=stored({name: why for trial in trials for name, why in trial.run.unread.items()}),
        tree=stored(trials[0].run.tree) or None,
        failure=outcome.failure,
        runs=runs,
        varying=list(stored(dict.fromkeys(name for trial in trials for name in trial.run.varying))),
        repeats=stored({name: value for trial in trials for name, value in trial.run.repeats.items()}),
        triton=launches.triton,
        interpreted=launches.interpreted,
        flags={name: value for name, value in flags().items() if bench.flags.get(name) != value},
        notes=notes,
    )


def _reference(inputs: Inputs, backends: dict[str, Run], bench: Bench, files: CaseFiles) -> Run:
    kernel = inputs.task.kernel
    first = next(iter(kernel.backends))
    if kernel.reference is False or not bench.request.reference:
        return Run(
            skipped="the kernel declares none" if kernel.reference is False else "--no-reference was given"
        )
    if kernel.reference is None and first in inputs.task.job.failures:
        return Run(skipped=f"it would be {first}, which crashed or hung")
    if not any(run.tensors or run.values for run in backends.values()):
        return Run(skipped="no backend gave a result")
    function = kernel.backends[first] if kernel.reference is None else kernel.reference
    run, trials = _passes(REFERENCE, function, inputs, bench, Launches())
    for trial in trials:
        for name, entry in trial.run.tensors.items():
            results = [each.tensors[name] for each in backends.values() if name in each.tensors]
            if _is_stored(name, bench):
                bits = max((DTYPES[each.dtype].part.bits for each in results), default=64)
                run.tensors[name] = files.take_result(
                    REFERENCE, name, _narrowed(entry, trial.store, bits), trial.store
                )
    return run


def _narrowed(entry: Entry, store: MemoryStore, result_bits: int) -> Entry:
    """float32 has 13 more bits than any 16-bit type, at half the size of float64."""
    array = store.array(entry)
    if result_bits > 16 or array.dtype.part.name != "float64" or not array.size:
        return entry
    narrow = to_array(flat_bytes(array).view(torch.float64).float())
    dtype = DTYPES["complex64" if array.dtype.kind == "complex" else "float32"]
    store.add(entry.file, {entry.key: Array(dtype, array.shape, narrow.source)})
    return replace(entry, dtype=dtype.name)
