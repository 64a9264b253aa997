"""Running one case in the worker: its inputs, each backend, and then the reference."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch

from numdiff.arrays import Array, device_bytes
from numdiff.capture import devices
from numdiff.capture.case.files import CaseFiles
from numdiff.capture.case.forward_backward import BackendCall, PassResult, Upstream, run_forward_backward
from numdiff.capture.case.inputs import FILE, CaseInputs, key_of, prepare_inputs, shape_key
from numdiff.capture.case.noise import with_draws_of, with_noise
from numdiff.capture.case.repeats import run_repeatedly
from numdiff.capture.case.verify import forget_findings, verify_on_device
from numdiff.capture.case.widening import widened
from numdiff.capture.failures import at_large_size, from_exception, text_of
from numdiff.capture.hooks.inductor import check_hook
from numdiff.capture.hooks.launch_log import LaunchLog
from numdiff.capture.hooks.profiling import MARGINS, ProfiledRun
from numdiff.capture.hooks.triton_launches import PinnedConfig, TritonActivity, watch_triton
from numdiff.capture.kernel import Skip, reset_compiler
from numdiff.capture.materialize import extent
from numdiff.capture.plan.cases import CaseTask, describe_kernel, options_for
from numdiff.capture.poison import poison_byte
from numdiff.capture.tensors import flat_bytes, to_array
from numdiff.capture_options import CaptureOptions
from numdiff.dtypes import DTYPES
from numdiff.errors import IncompatibleError
from numdiff.measure.dispatch import SMALLEST_ON_GPU
from numdiff.snapshot.ids import EAGER, OUTPUT, FileNames, role
from numdiff.snapshot.manifest import NO_RUN, Case, Entry, Failure, Run, Stage, StoredNote, map_runs
from numdiff.snapshot.tensors import MemoryStore

INPUTS, REFERENCE = "inputs", "reference"
_VERIFYING, _MEASURING_NOISE = "/verifying", "/noise"  # Steps that no backend can be named like.
_RESIDENT_SHARE = 8  # Results that wait to be verified take at most an eighth of the device's memory.


class StepReporter(Protocol):
    """Tells the supervisor which step is running, so that it knows what to blame for a crash and when to time out."""

    def begin(self, name: str, stage: Stage, *, large: bool) -> None:
        """Report that a step has begun. It is called again with the same name for each later stage of the step."""

    def end(self) -> None: ...


class WorkerLost(Exception):
    """After this failure only a new process can go on."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


@dataclass(frozen=True)
class WorkerContext:
    """Holds what stays the same for all of a worker's cases."""

    request: CaptureOptions
    device: torch.device
    flags: dict[str, Any]
    steps: StepReporter
    verifying: str | None = None  # The folder for the findings of ``--verify``.
    # The process is numdiff's own. In a user's, compiled graphs are kept and the profiler is left alone.
    own_process: bool = True
    fresh: bool = True  # No other case has run in this process, or can be running on its device.


def run_case(task: CaseTask, context: WorkerContext) -> tuple[Case, MemoryStore]:
    """Run one case, and return its record and the tensors that are to be written."""
    job = task.job
    context = replace(context, request=options_for(job, context.request))
    device = (
        str(context.device)
        if context.device.type == "cpu"
        else f"{context.device} {devices.name_of(context.device)}"
    )
    if context.verifying is not None:
        forget_findings(context.verifying, job.index)
    inputs = _make_inputs(task, context)
    if isinstance(inputs, Run):
        key = job.key or shape_key(task, {})
        return Case(
            job.kernel, key, job.params, device, inputs, None, dict.fromkeys(job.backends, inputs)
        ), MemoryStore()
    key = key_of(inputs)
    room = devices.memory_bytes(context.device) // _RESIDENT_SHARE if context.verifying else 0
    files = CaseFiles(
        job.folder if job.key else f"{job.folder}/{FileNames()[key]}", FileNames([INPUTS]), room
    )
    for name in (REFERENCE, *task.kernel.backends):  # In this order, so that no name depends on --backend.
        files.names[name]
    backends: dict[str, Run] = {}
    for name in job.backends:
        launches = TritonActivity()
        backends[name] = _run_backend(name, task.kernel.backends[name], inputs, context, files, launches)
        for label, pin in launches.choices.items() if context.request.configs else ():
            backends[f"{name}@{label}"] = _run_pinned(name, label, pin, inputs, context, files)
    reference = _run_reference(inputs, backends, context, files)
    tensors = {name: files.take(entry, inputs.store, FILE) for name, entry in inputs.run.tensors.items()}
    stored = replace(inputs.run, tensors=tensors)
    case = Case(job.kernel, key, job.params, device, stored, reference, backends, files.take_trace())
    case = map_runs(case, files.without_unwritable)
    if context.verifying is not None:
        case = _verify(case, task, files, context, context.verifying)
    return case, files.store


def _verify(case: Case, task: CaseTask, files: CaseFiles, context: WorkerContext, folder: str) -> Case:
    """Verify the case on its device, if it is large enough for the GPU engine. Its files can still be verified
    later.
    """
    arrays = [array for file in files.resident.files.values() for array in file.values()]
    suits = any(device_bytes(array) is not None and array.size >= SMALLEST_ON_GPU for array in arrays)
    verified: list[Case] = []
    if suits and files.device_room >= 0 and _VERIFYING not in task.job.failures:
        kernel = describe_kernel(task.kernel, "")
        context.steps.begin(_VERIFYING, "fwd", large=False)
        _attempt(
            lambda: verified.append(verify_on_device(case, kernel, files.resident, folder, task.job.index)),
            lambda: "fwd",
            context,
        )
        context.steps.end()
    return verified[0] if verified else case


def _make_inputs(task: CaseTask, context: WorkerContext) -> CaseInputs | Run:
    """Return the inputs, or a run that says why there are none."""
    made: list[CaseInputs] = []
    if INPUTS in task.job.failures:
        return Run(failure=task.job.failures[INPUTS])
    context.steps.begin(INPUTS, "inputs", large=False)
    outcome = _attempt(lambda: made.append(prepare_inputs(task, context.device)), lambda: "inputs", context)
    context.steps.end()
    return made[0] if made else outcome


def _attempt(work: Callable[[], None], stage: Callable[[], Stage], context: WorkerContext) -> Run:
    """Call ``work``, and return an empty run that says whether it failed or was skipped."""
    try:
        work()
    except Skip as skip:
        return Run(skipped=text_of(skip) or "no reason given")
    except IncompatibleError:
        raise
    except BaseException as error:  # A kernel may call sys.exit. Ctrl-C goes to the supervisor, not here.
        if not (context.own_process or isinstance(error, Exception)):
            raise
        failure = from_exception(error, stage())
    else:
        return Run()
    if failure.kind == "out_of_memory" and not context.fresh:  # Another case may hold the memory.
        raise WorkerLost(failure)
    gc.collect()  # The exception's frames held the tensors.
    if not devices.is_usable(context.device):
        raise WorkerLost(replace(failure, kind="device_error"))
    return Run(failure=failure)


def _is_stored(name: str, context: WorkerContext) -> bool:
    """Return whether a result is stored. ``--mode bwd`` has to run the forward pass, but keeps none of its outputs."""
    return context.request.mode != "bwd" or role(name) != OUTPUT


def _run_pinned(
    name: str, label: str, pin: PinnedConfig, inputs: CaseInputs, context: WorkerContext, files: CaseFiles
) -> Run:
    return _run_backend(
        f"{name}@{label}", inputs.task.kernel.backends[name], inputs, context, files, TritonActivity(pin)
    )


def _run_backend(
    name: str,
    backend: Any,
    inputs: CaseInputs,
    context: WorkerContext,
    files: CaseFiles,
    launches: TritonActivity,
) -> Run:
    log = LaunchLog()
    run, results = _run_passes(name, backend, inputs, context, launches, log)
    for result in results:
        for key, entry in result.run.tensors.items():
            if _is_stored(key, context):
                run.tensors[key] = files.take_result(name, key, entry, result.store)
    if not results:
        return run
    del results, result  # Before the profiled run needs the device's memory.
    if not context.own_process:
        return run
    check_hook(log)
    run = replace(run, code=log.code(files.store.texts, stored=context.request.code))
    if run.failure is None and run.code and (context.request.trace or context.device.type == "cuda"):
        upstream: Upstream | None = "random" if "bwd" in run.code.stages else None
        call = BackendCall(backend, inputs, context.device, upstream)
        run = _run_profiled(name, run, call, TritonActivity(launches.pin), context, files)
    return run


def _run_profiled(
    name: str, run: Run, call: BackendCall, launches: TritonActivity, context: WorkerContext, files: CaseFiles
) -> Run:
    """Run the backend once more under the profiler. It is a step of its own, so a crash is not blamed on the
    backend.
    """
    step = f"{name}/profiled"
    failure = call.inputs.task.job.failures.get(step)
    for margin in MARGINS:
        profile = ProfiledRun(name, context.device, LaunchLog(tracing=context.request.trace), margin)
        if failure is None:
            work = partial(run_forward_backward, replace(call, around=profile.during), PassResult())
            context.steps.begin(step, "fwd", large=False)
            with watch_triton(launches):
                failure = _attempt(work, lambda: "fwd", context).failure
            context.steps.end()
        if failure or profile.whole:
            break
    if context.request.trace:
        files.trace += profile.trace(with_source=context.request.code)
    return profile.added_to(run, failure)


def _run_passes(
    name: str,
    backend: Any,
    inputs: CaseInputs,
    context: WorkerContext,
    launches: TritonActivity,
    log: LaunchLog | None = None,
    *,
    random: bool = False,
) -> tuple[Run, list[PassResult]]:
    """Return a backend's run without its tensors, and the result that holds them for each kind of upstream
    gradient. ``random`` says that the backends draw random numbers, which the reference must then share.
    """
    if name in inputs.task.job.failures:
        return Run(failure=inputs.task.job.failures[name]), []
    request, results = context.request, [PassResult()]
    large = any(extent(entry) > 2**31 for entry in inputs.run.tensors.values())
    wide = name == REFERENCE
    call = BackendCall(
        backend,
        inputs,
        torch.device("cpu")
        if wide and context.device.type == "mps"
        else context.device,  # It has no float64.
        upstream=None if request.mode == "fwd" else "random",
        wide=wide,
        fill=poison_byte if request.poison else None,
        announce=lambda stage: context.steps.begin(name, stage, large=large),
    )
    call = replace(call, around=log.during) if log else call

    def run_pass(call: BackendCall) -> None:
        if wide:
            _run_in_float64(with_draws_of(call) if random else call, results[-1])
        else:
            run_repeatedly(call, results[-1], request.repeat)

    def work() -> None:
        if context.own_process:
            reset_compiler()
        run_pass(call)
        if request.broadcast and results[0].backward_ran:
            results.append(PassResult(stage="bwd_broadcast"))
            run_pass(
                replace(call, upstream="broadcast", known={*results[0].run.tensors, *results[0].run.values})
            )

    call.announce("fwd")
    with watch_triton(launches):
        outcome = _attempt(work, lambda: results[-1].stage, context)
    context.steps.end()
    if outcome.skipped is not None and results[-1].stage == "fwd":
        return outcome, []
    if outcome.failure and large:
        outcome = replace(outcome, failure=at_large_size(outcome.failure))
    return _merge_passes(outcome, results, launches, context, 1 if wide else request.repeat), results


def _run_in_float64(call: BackendCall, result: PassResult) -> None:
    """Run the reference. If torch refuses, its function may mix dtypes, so it runs again with every operand widened."""
    try:
        run_forward_backward(call, result)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        run_forward_backward(widened(call), result)


def _merge_passes(
    outcome: Run, results: list[PassResult], launches: TritonActivity, context: WorkerContext, runs: int
) -> Run:
    def stored(leaves: dict[str, Any]) -> dict[str, Any]:
        return {name: leaf for name, leaf in leaves.items() if _is_stored(name, context)}

    notes = [note for result in results for note in result.run.notes]
    if outcome.skipped is not None:
        notes.append(StoredNote.BACKWARD_SKIPPED.sentence(outcome.skipped))
    return Run(
        values=stored({name: value for result in results for name, value in result.run.values.items()}),
        unread=stored({name: why for result in results for name, why in result.run.unread.items()}),
        unread_digests=stored(
            {name: each for result in results for name, each in result.run.unread_digests.items()}
        ),
        tree=stored(results[0].run.tree) or None,
        failure=outcome.failure,
        runs=runs,
        varying=list(stored(dict.fromkeys(name for result in results for name in result.run.varying))),
        repeats=stored({name: value for result in results for name, value in result.run.repeats.items()}),
        triton=launches.triton,
        interpreted=launches.interpreted,
        flags={
            name: value
            for result in results
            for name, value in result.run.flags.items()
            if context.flags.get(name) != value
        },
        random=results[0].random,
        notes=notes,
    )


def _run_reference(
    inputs: CaseInputs, backends: dict[str, Run], context: WorkerContext, files: CaseFiles
) -> Run:
    kernel = inputs.task.kernel
    first = next(iter(kernel.backends))
    if kernel.reference is False or not context.request.reference:
        return Run(
            skipped="the kernel declares none" if kernel.reference is False else "--no-reference was given"
        )
    if kernel.reference is None and first in inputs.task.job.failures:
        return Run(skipped=f"it would be {first}, which crashed or hung")
    if not any(run.tensors or run.values for run in backends.values()):
        return Run(skipped="no backend gave a result")
    function = kernel.backends[first] if kernel.reference is None else kernel.reference
    random = any(each.random for each in backends.values())
    run, results = _run_passes(REFERENCE, function, inputs, context, TritonActivity(), random=random)
    store = MemoryStore()
    entries: dict[str, Entry] = {}
    for result in results:
        entries |= {name: entry for name, entry in result.run.tensors.items() if _is_stored(name, context)}
        for file, arrays in result.store.files.items():
            store.add(file, arrays)
    if context.request.noise and entries and not run.failure:
        # Eager's roundings are the ones to allow for, even where a simpler function gives the true values.
        choices = [(kernel.backends.get(EAGER), backends.get(EAGER, NO_RUN)), (function, run)]
        plain = {id(each): each for each, its_run in choices if each is not None and not its_run.triton}
        upstream: Upstream | None = None if context.request.mode == "fwd" else "random"
        call = BackendCall(function, inputs, context.device, upstream, also_broadcast=len(results) > 1)
        entries = _measure_noise(
            call, entries, partial(with_noise, entries, store, backends, plain.values()), context
        )
    for name, entry in entries.items():
        theirs = [each.tensors[name] for each in backends.values() if name in each.tensors]
        bits = max((DTYPES[each.dtype].part.bits for each in theirs), default=64)
        run.tensors[name] = files.take_result(REFERENCE, name, _narrow_reference(entry, store, bits), store)
    return run


def _measure_noise(
    call: BackendCall,
    entries: dict[str, Entry],
    measure: Callable[[BackendCall], dict[str, Entry]],
    context: WorkerContext,
) -> dict[str, Entry]:
    """Return the reference's entries with their noise. It is a step of its own, so a crash in it costs nothing else."""
    failure, measured = call.inputs.task.job.failures.get(_MEASURING_NOISE), []
    if failure is None:
        call = replace(call, announce=lambda stage: context.steps.begin(_MEASURING_NOISE, stage, large=False))
        call.announce("fwd")
        failure = _attempt(lambda: measured.append(measure(call)), lambda: "fwd", context).failure
        context.steps.end()
    reason = failure.describe("measuring it").partition("\n")[0] if failure else None
    return (
        measured[0] if measured else {name: replace(each, no_noise=reason) for name, each in entries.items()}
    )


def _narrow_reference(entry: Entry, store: MemoryStore, result_bits: int) -> Entry:
    """Store the reference of a 16-bit result in float32, which has 13 more bits at half the size of float64."""
    array = store.array(entry)
    if result_bits > 16 or array.dtype.part.name != "float64" or not array.size:
        return entry
    wide = flat_bytes(array).view(torch.float64)
    if ((values := wide.float()).isinf() != wide.isinf()).any():  # As a mask of ``finfo(dtype).min`` would.
        return entry
    narrow = to_array(values)
    dtype = DTYPES["complex64" if array.dtype.kind == "complex" else "float32"]
    store.add(entry.file, {entry.key: Array(dtype, array.shape, narrow.source)})
    return replace(entry, dtype=dtype.name)
