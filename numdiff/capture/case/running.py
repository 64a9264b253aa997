"""Running one case in the worker: its inputs, each backend, and then the reference."""

import gc
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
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
from numdiff.capture.case.thorough.controls import control_inputs, controls_in
from numdiff.capture.case.thorough.editing import Inapplicable
from numdiff.capture.case.thorough.finite_differences import with_slopes
from numdiff.capture.case.thorough.first_calls import (
    NOT_FROM_THE_START,
    InNewProcess,
    from_the_start,
    has_one_implementation,
)
from numdiff.capture.case.thorough.graph_reuse import GraphReuse
from numdiff.capture.case.thorough.history import among_other_calls
from numdiff.capture.case.thorough.varying import (
    as_reference,
    has_slopes_checked,
    held_in_own_range,
    is_exempt,
    options_in,
    varied,
    with_rejection_as_skip,
)
from numdiff.capture.case.verify import forget_findings, verify_on_device
from numdiff.capture.case.widening import run_in_float64
from numdiff.capture.failures import at_large_size, from_exception, text_of
from numdiff.capture.hooks.inductor import check_hook
from numdiff.capture.hooks.launch_log import LaunchLog
from numdiff.capture.hooks.profiling import MARGINS, ProfiledRun
from numdiff.capture.hooks.triton_launches import PinnedConfig, TritonActivity, watch_triton
from numdiff.capture.kernel import Skip, reset_compiler, uncompiled
from numdiff.capture.materialize import extent
from numdiff.capture.plan.cases import CaseTask, describe_kernel, options_for
from numdiff.capture.poison import poison_byte
from numdiff.capture.tensors import flat_bytes, to_array
from numdiff.capture_options import CaptureOptions
from numdiff.dtypes import DTYPES
from numdiff.errors import IncompatibleError
from numdiff.measure.dispatch import SMALLEST_ON_GPU
from numdiff.snapshot.ids import EAGER, GRAD, OUTPUT, FileNames, role
from numdiff.snapshot.manifest import CONTROL, NO_RUN, Case, Entry, Failure, Run, Stage, StoredNote, map_runs
from numdiff.snapshot.tensors import MemoryStore

INPUTS, REFERENCE = "inputs", "reference"
# Steps that no backend can be named like.
_VERIFYING, _MEASURING_NOISE, _DIFFERENCING = "/verifying", "/noise", "/differences"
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
    reuse: GraphReuse = field(default_factory=GraphReuse)
    in_new_process: InNewProcess | None = None
    keeps_graphs: bool = False  # This case may use what the one before it compiled.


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
        key, stopped = job.key or shape_key(task, {}), with_rejection_as_skip(inputs, task.variation)
        runs = dict.fromkeys(job.backends, stopped)
        return Case(
            job.kernel, key, job.params, device, replace(stopped, variation=task.variation), None, runs
        ), MemoryStore()
    key, variation = key_of(inputs), inputs.run.variation
    context = replace(context, keeps_graphs=context.reuse.begin(inputs))
    context = replace(context, request=options_in(variation, context.request))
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
    _add_controls(inputs, backends, reference, context, files)
    context.reuse.end(inputs, backends)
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
    if (stored := task.job.stored_inputs) and stored.skipped is not None:
        return replace(stored, variation=None)
    if INPUTS in task.job.failures:
        return Run(failure=task.job.failures[INPUTS])
    context.steps.begin(INPUTS, "inputs", large=False)

    def make() -> None:
        made.append(varied(prepare_inputs(task, context.device), context.device, context.request))

    outcome = _attempt(make, lambda: "inputs", context)
    context.steps.end()
    return made[0] if made else outcome


def _attempt(work: Callable[[], None], stage: Callable[[], Stage], context: WorkerContext) -> Run:
    """Call ``work``, and return an empty run that says whether it failed or was skipped."""
    try:
        work()
    except Skip as skip:
        return Run(skipped=text_of(skip) or "no reason given", inapplicable=isinstance(skip, Inapplicable))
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
    if is_exempt(name, replace(run, code=log.code({}, stored=False)), inputs.run.variation):
        return Run(skipped="only PyTorch's own operators are held to this variation", inapplicable=True)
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
        aliases=request.thorough and not wide,
        announce=lambda stage: context.steps.begin(name, stage, large=large),
    )
    call = replace(call, around=log.during) if log else call

    def run_pass(call: BackendCall) -> None:
        if wide:
            run_in_float64(with_draws_of(call) if random else as_reference(call), results[-1])
        else:
            run_repeatedly(call, results[-1], request.repeat)

    def work() -> None:
        if context.own_process and not context.keeps_graphs:
            reset_compiler()
        first = results[0]
        with nullcontext(call) if wide else among_other_calls(call) as own:
            run_pass(own)
            if request.broadcast and first.backward_ran:
                results.append(PassResult(stage="bwd_broadcast"))
                run_pass(replace(own, upstream="broadcast", known={*first.run.tensors, *first.run.values}))

    call.announce("fwd")
    with watch_triton(launches):
        outcome = _attempt(work, lambda: results[-1].stage, context)
    context.steps.end()
    outcome = outcome if wide else with_rejection_as_skip(outcome, inputs.run.variation)
    if outcome.skipped is not None and results[-1].stage == "fwd":
        return outcome, []
    if outcome.failure and large:
        outcome = replace(outcome, failure=at_large_size(outcome.failure))
    return _merge_passes(outcome, results, launches, context, 1 if wide else request.repeat), results


def _add_controls(
    inputs: CaseInputs, backends: dict[str, Run], reference: Run, context: WorkerContext, files: CaseFiles
) -> None:
    """Give a control to the results of each backend that the reference cannot speak for, since it is that backend's
    own float64 run or there is none.
    """
    kernel = inputs.task.kernel
    source = next(iter(kernel.backends)) if kernel.reference is None else None
    for name, backend in kernel.backends.items():
        run, step = backends.get(name, NO_RUN), f"{name}/{CONTROL}"
        plain = control_inputs(inputs, run) if name == source or not reference.tensors else None
        if plain is None or step in inputs.task.job.failures:
            continue
        upstream: Upstream | None = None if context.request.mode == "fwd" else "random"
        fill = poison_byte if context.request.poison else None
        call = BackendCall(backend, plain, context.device, upstream, fill=fill)
        context.steps.begin(step, "fwd", large=False)
        result = _from_the_start(name, call, run, context, files) or _run_control(call, context)
        context.steps.end()
        controls, store = controls_in(result, run)
        run.tensors.update(
            {key: files.with_control(run.tensors[key], each, store) for key, each in controls.items()}
        )


def _run_control(call: BackendCall, context: WorkerContext) -> PassResult:
    result = PassResult()
    if context.own_process:
        reset_compiler()
    with watch_triton(TritonActivity()):
        _attempt(partial(run_forward_backward, call, result), lambda: "fwd", context)
    return result


def _from_the_start(
    name: str, call: BackendCall, run: Run, context: WorkerContext, files: CaseFiles
) -> PassResult | None:
    """Replace a run's results by those of a new process, and return the control from another, if it needs that."""
    variation, kernel = call.inputs.run.variation, call.inputs.task.kernel
    if not (context.in_new_process and variation and variation.earlier and has_one_implementation(kernel)):
        return None
    if (results := from_the_start(name, call, run, context.in_new_process)) is None:
        run.notes.append(NOT_FROM_THE_START)
        return None
    for key, entry in results.after_others.run.tensors.items():
        if key in run.tensors:
            taken = files.take_result(name, key, entry, results.after_others.store)
            run.tensors[key] = replace(taken, repeats=run.tensors[key].repeats)
    return results.first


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
        aliases=results[0].aliases,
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
    if context.request.thorough and not (run.failure or run.triton or random) and has_slopes_checked(inputs):
        call = BackendCall(uncompiled(function), inputs, context.device, None)
        entries = _check_slopes(call, entries, store, context)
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
        if inputs.run.variation and theirs:
            held_in_own_range(entry, store, theirs[0].dtype)
        run.tensors[name] = files.take_result(REFERENCE, name, _narrow_reference(entry, store, bits), store)
    return run


def _check_slopes(
    call: BackendCall, entries: dict[str, Entry], store: MemoryStore, context: WorkerContext
) -> dict[str, Entry]:
    """Return the reference's entries after finite differences, in a step of their own."""
    checked = [entries]
    if GRAD in map(role, entries) and _DIFFERENCING not in call.inputs.task.job.failures:
        context.steps.begin(_DIFFERENCING, "fwd", large=False)
        _attempt(lambda: checked.append(with_slopes(entries, store, call)), lambda: "fwd", context)
        context.steps.end()
    return checked[-1]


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
