"""Running a collected call as a case, in the worker.

A snapshot gives only names. An operator is called if it computes, and a function if the command line names it.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from numdiff.capture.calls.calling import make_call
from numdiff.capture.calls.functions import functions_in, is_autograd_function
from numdiff.capture.calls.operators import operator_finder, track_definitions, why_not_replayed
from numdiff.capture.calls.precision import TF32_FLAGS, set_flags
from numdiff.capture.calls.targets import CodeTarget, is_function, parse_target
from numdiff.capture.case.process_state import restored_state
from numdiff.capture.case.running import WorkerContext, run_case
from numdiff.capture.kernel import Kernel, Skip
from numdiff.capture.leaves import flatten
from numdiff.capture.plan.calls import backend_of
from numdiff.capture.plan.cases import CaseTask
from numdiff.capture.plan.discovery import import_source
from numdiff.capture.plan.sweep import SweepPoint
from numdiff.capture.protocol import CaseJob
from numdiff.capture_options import CaptureOptions
from numdiff.compat import torch_dispatcher
from numdiff.errors import NumdiffError
from numdiff.snapshot.ids import EAGER, is_glob
from numdiff.snapshot.manifest import NO_RUN, Case, Failure
from numdiff.snapshot.storage.folder import LocalFolder, copy_files
from numdiff.snapshot.tensors import MemoryStore
from numdiff.snapshot.writing.own_files import is_shared

# ATen's fused optimizers and loss scaling read these as float32, whatever the dtype of their other arguments.
_ALWAYS_FLOAT32 = ("state_steps", "lr", "grad_scale", "inv_scale", "found_inf")


class CallRunner:
    """Holds the code that the command line names, and runs collected calls."""

    def __init__(self, request: CaptureOptions) -> None:
        """Import the targets, apart from globs over modules. Those are imported as the calls need them."""
        track_definitions()
        self._is_replay = request.inputs_from is not None
        self._targets = list(map(parse_target, request.targets))
        self._module = functools.cache(import_source)
        self._copied: set[str] = set()
        for target in self._targets:
            # A program may have run for hours, so there a wrong name only fails the cases that need it.
            with contextlib.nullcontext() if self._is_replay else contextlib.suppress(NumdiffError):
                if not is_glob(target.source):
                    self._module(target.source)
                if target.twin:
                    self._module(target.twin.source)
                    if not is_glob(target.twin.name or ""):
                        self._twin(target, "")

    def run(self, job: CaseJob, context: WorkerContext, root: Path) -> tuple[Case, MemoryStore]:
        """Run the call under the program's precision flags. The inputs that it shares are copied to ``root``."""
        assert job.call is not None
        overridden = TF32_FLAGS if context.request.tf32 is not None else ()
        task = CaseTask(job, self._kernel(job), SweepPoint({}, job.params), None)
        if job.call.no_broadcast is not None:
            context = replace(context, request=replace(context.request, broadcast=False))
        with restored_state():
            set_flags({name: value for name, value in job.call.flags.items() if name not in overridden})
            case, store = run_case(task, context)
        failure = next((run.failure for run in case.backends.values() if run.failure), None)
        if failure and not self._is_replay and (reduced := _without_failed_pass(job, failure)):
            return self.run(reduced, context, root)
        return self._with_shared_inputs(replace(case, call=job.call), store, job, root), store

    def _kernel(self, job: CaseJob) -> Kernel:
        twin = None
        if is_function(job.kernel):
            targets = [each for each in self._targets if each.picks(job.kernel)]
            function = _as_called(job, lambda: self._function(job.kernel, targets))
            if twinned := next((each for each in targets if each.twin), None):
                twin = _as_called(job, lambda: self._twin(twinned, job.kernel.partition(":")[2]))
        else:
            function = _as_called(job, lambda: _operator(job.kernel))
        return Kernel(
            job.kernel, inputs=_no_inputs, backends=dict.fromkeys(job.backends, function), reference=twin
        )

    def _function(self, kernel: str, targets: list[CodeTarget]) -> Any:
        module_name = kernel.partition(":")[0]
        for target in targets:
            module = (
                _import_if_present(module_name) if is_glob(target.source) else self._module(target.source)
            )
            if module and (found := functions_in(module, module_name, target).get(kernel)):
                return found
        raise Skip(f"there is no function {kernel}")

    def _twin(self, target: CodeTarget, own_name: str) -> Any:
        assert target.twin is not None and target.twin.name is not None
        name = target.twin.name.replace("*", own_name)
        try:
            return attrgetter(name)(self._module(target.twin.source))
        except AttributeError:
            # Under a glob, some functions may well have no twin.
            kind = Skip if is_glob(target.twin.name) else NumdiffError
            raise kind(f"{target.twin.source} has no twin {name!r}") from None

    def _with_shared_inputs(self, case: Case, store: MemoryStore, job: CaseJob, root: Path) -> Case:
        """Return the case with its shared inputs in their own files again, and take them out of ``store``."""
        stored = (job.stored_inputs or NO_RUN).tensors
        tensors = dict(case.inputs.tensors)
        for name, entry in case.inputs.tensors.items():
            if name in stored and is_shared(file := stored[name].file):
                if file not in self._copied or not (root / file).exists():
                    copy_files(LocalFolder(job.stored_root or "."), [file], root)
                    self._copied.add(file)
                store.files[entry.file].pop(entry.key, None)
                tensors[name] = replace(
                    entry, file=file, key=stored[name].key, stored_axes=stored[name].stored_axes
                )
        store.files = {file: arrays for file, arrays in store.files.items() if arrays}
        return replace(case, inputs=replace(case.inputs, tensors=tensors))


def _without_failed_pass(job: CaseJob, failure: Failure) -> CaseJob | None:
    """Return the job without the backward pass that raised, so that the rest is judged. Return None if none did.

    A program may give weights to an operator that has no derivative, or that refuses a gradient with stride 0.
    That is only for the first capture. In a replay, a backward pass that raises is a finding.
    """
    assert job.call is not None and job.stored_inputs is not None
    stage, reason = failure.stage if failure.kind == "exception" else None, failure.message.partition("\n")[0]
    if stage == "bwd_broadcast" and job.call.no_broadcast is None:
        return replace(job, call=replace(job.call, no_broadcast=reason))
    if stage != "bwd" or job.call.no_backward is not None:
        return None
    tensors = {name: replace(each, requires_grad=False) for name, each in job.stored_inputs.tensors.items()}
    inputs = replace(job.stored_inputs, tensors=tensors)
    return replace(job, call=replace(job.call, no_backward=reason), stored_inputs=inputs)


def _no_inputs(**_: Any) -> dict[str, Any]:
    raise NumdiffError("the inputs of a collected call cannot be made again")


def _import_if_present(module: str) -> ModuleType | None:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        return None


def _operator(kernel: str) -> Any:
    """Return the operator that a kernel such as ``aten.add.Tensor`` names, if it exists and computes."""
    namespace, _, name = kernel.partition(".")
    # ``torch.ops`` is not asked, since it also has TorchScript's operators, such as ``aten::save``.
    if not torch_dispatcher.is_registered(f"{namespace}::{name}"):
        advice = "" if namespace == "aten" else ": name the module that defines it on the command line"
        raise Skip(f"torch {torch.__version__} has no operator {kernel}{advice}")
    operator = operator_finder(kernel)()
    if kind := why_not_replayed(operator):
        raise Skip(f"{kernel} is not called, as a replay leaves out {kind}")
    return operator


def _as_called(job: CaseJob, find: Callable[[], Any]) -> Callable[..., Any]:
    """Return a backend that makes the job's call. It looks the function up itself, so a lacking one skips the run."""
    call = job.call
    assert call is not None
    is_narrow = all(entry.dtype != "float64" for entry in (job.stored_inputs or NO_RUN).tensors.values())

    def backend(**arguments: Any) -> Any:
        function = find()
        if is_narrow and any(each.dtype == torch.float64 for each in flatten(arguments).tensors.values()):
            arguments = {name: _for_reference(job.kernel, name, value) for name, value in arguments.items()}
        return make_call(
            function.apply if is_autograd_function(function) else function,
            arguments,
            call.positional,
            grad=call.grad,
            autocast=call.autocast,
            on_host=call.on_host,
            written=call.written,
            only=call.only,
        )

    return backend


def _for_reference(kernel: str, name: str, value: Any) -> Any:
    """Return an argument as the float64 run needs it. Above all, nothing may ask for a narrower result."""
    if isinstance(value, torch.dtype) and value in (torch.float32, torch.float16, torch.bfloat16):
        return torch.float64
    if backend_of(kernel) != EAGER:
        return value
    if name in _ALWAYS_FLOAT32 and isinstance(value, torch.Tensor | list):
        return [each.float() for each in value] if isinstance(value, list) else value.float()
    return False if name == "half_to_float" else value
