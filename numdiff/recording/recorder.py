"""Watching the calls of a model's modules.

A module's call is wrapped where ``Module.compile`` would wrap it. Hooks would switch off torch's fused transformer
path and so change the results, and would be copied and pickled with the model.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from numdiff.capture.leaves import Leaves, flatten, open_objects
from numdiff.compat import torch_private
from numdiff.judge.views.fused_weights import CallTree, with_weights_of
from numdiff.recording.arguments import (
    ArgTemplate,
    WriteWatch,
    distinct,
    holders,
    input_leaves,
    opened_arguments,
    reshapes,
    torch_tensors,
)
from numdiff.recording.call import ModuleCall, Returned
from numdiff.recording.choosing import ModuleSelection
from numdiff.recording.feedback import Feedback
from numdiff.recording.gradients import Boundary
from numdiff.recording.noise.measuring import Repeated, measure_model_noise
from numdiff.recording.noise.runs import NoiseRun, OuterCall
from numdiff.recording.ranks import is_sharded, while_gathered
from numdiff.recording.replay import ModuleReplay, Rerun, replay
from numdiff.recording.state import Generators, SavedState
from numdiff.recording.steps import StepRecorder
from numdiff.recording.tensor_store import TensorStore, fingerprint
from numdiff.snapshot.ids import GRAD, MUTATED, OUTPUT, UPSTREAM, case_key
from numdiff.snapshot.manifest import Case, Run, StoredNote
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.recordings import DUMP, STEP, Timing, timing_of
from numdiff.snapshot.tensors import Store

Function = Callable[..., Any]
# A call's own parameters, and those that it may borrow.
_Weights = tuple[dict[str, Tensor], dict[str, Tensor]]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stack: list[ModuleCall] = []
        self.side: ModuleReplay | NoiseRun | None = None


# The recorder whose noise runs are going on. Another one that is open must not take them for the user's calls.
_measuring: ContextVar["Recorder | None"] = ContextVar("measuring", default=None)


class Recorder:
    def __init__(
        self,
        choice: ModuleSelection,
        tensor_store: TensorStore,
        *,
        rank: int | None,
        old: Snapshot | None,
        noise: bool | None,
    ) -> None:
        model = next(iter(choice.names))
        self._noise, self._why_no_noise = noise, _why_no_noise(model, rank, noise)
        self.calls: list[ModuleCall] = []
        self.device: torch.device | None = None  # Of the first result.
        self._choice, self._tensor_store, self._rank, self._old = choice, tensor_store, rank, old
        self._olds = {case.id: case for case in old.manifest.cases} if old else {}
        self._old_calls = CallTree(old) if old else None
        self._feedback = Feedback(self._olds.values())
        self._clock = 0
        self._replaying = False  # For the threads on which a side run's backward pass runs.
        self._returning = 0  # When the call that the backward pass last entered had returned.
        self._counts: Counter[tuple[str, str]] = Counter()
        self._graphless: dict[nn.Module, list[ModuleCall]] = defaultdict(list)
        self._thread = _Thread()
        self._handles: list[Any] = []
        self._outer: list[OuterCall] = []
        self._steps = StepRecorder(
            model,
            tensor_store,
            self._enter_step,
            old.store if old else None,
            self._feedback.has_olds_data,
        )

    @contextmanager
    def watching(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._steps.watching(optimizers))
            for module in self._choice.names:
                stack.enter_context(torch_private.intercept_calls(module, self._on_call))
            try:
                yield
            finally:
                for handle in self._handles:
                    handle.remove()

    @property
    def _wants_noise(self) -> bool:
        return self._old is None and self._why_no_noise is None

    def measure_noise(self, store: Store) -> str | None:
        """Measure the noise of a plain recording, whose tensors are in ``store``. Return why any of it has none."""
        if self._old:
            return None
        if self._why_no_noise:
            return self._why_no_noise
        repeated: list[Repeated] = [*self._outer, *self._steps.steps]
        repeated.sort(key=lambda each: each.calls[0].timing.enter)
        return measure_model_noise(repeated, self._choice, store, self._noise_run, limited=not self._noise)

    def mark_stepped(self) -> None:
        self._steps.mark_stepped(self.calls, sharded=self._rank is not None)

    @contextmanager
    def _noise_run(self, run: NoiseRun) -> Iterator[None]:
        token = _measuring.set(self)
        self._announce(run)
        try:
            yield
        finally:
            self._announce(None)
            _measuring.reset(token)

    def dump(self, name: str, value: Any) -> None:
        if _measuring.get() not in (None, self):
            return
        side, backward = self._thread.side, _in_backward()
        if side is not None:
            if not backward and (child := side.next_call(name, dump=True)):
                side.dumped(child, value)
        # Within a backward pass, gradients are enabled where a checkpoint repeats its forward pass.
        elif not (backward and (self._replaying or torch.is_grad_enabled())):
            call = self._enter(name, DUMP, None)
            call.timing.exit = call.timing.enter
            if backward:
                call.timing.backward, call.timing.exit = self._clock, self._returning
            if call.old is None or not call.timing.parent:
                self._tensor_store.put(call.case, call.results, flatten({DUMP: value}))

    def _on_call(self, module: nn.Module, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _measuring.get() not in (None, self):
            return function(*args, **kwargs)
        side = self._thread.side
        if side is not None:
            child = side.next_call(self._choice.names[module], dump=False)
            return side.stand_in(child, function, args, kwargs) if child else function(*args, **kwargs)
        if _in_backward():
            return self._recomputed(module, function, args, kwargs)
        call = self._enter(self._choice.names[module], "call", module)
        self._thread.stack.append(call)
        try:
            return (self._replayed if call.old else self._recorded)(call, function, args, kwargs)
        except BaseException:
            call.old = None  # There is no result to stand in with.
            raise
        finally:
            self._thread.stack.pop()
            call.timing.exit = self._tick()
            call.children = []

    def _tick(self) -> int:
        self._clock += 1
        return self._clock

    def _enter(self, name: str, kind: str, module: nn.Module | None) -> ModuleCall:
        self._counts[name, kind] += 1
        axes = {} if self._rank is None else {"rank": str(self._rank)}
        key = case_key(axes | {kind: str(self._counts[name, kind])})
        case = Case(name, key, reference=Run(), backends={"": Run()})
        call = ModuleCall(case, Timing(self._tick(), rank=self._rank or 0), module, self._olds.get(case.id))
        if self._old and call.old:
            call.timing.backward = timing_of(call.old, self._old).backward
        stack = self._thread.stack
        if stack:
            call.parent, call.timing.parent = stack[-1], stack[-1].timing.enter
            stack[-1].children.append(call)
        for outer in stack if module is not None else ():
            outer.below.add(module)
        if stack:
            stack[0].inner.append(call)
        self.calls.append(call)
        return call

    def _enter_step(self, name: str) -> ModuleCall:
        call = self._enter(name, STEP, None)
        call.timing.exit = self._tick()
        return call

    def _recorded(
        self, call: ModuleCall, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        assert call.module is not None
        leaves = input_leaves(call.module, args, kwargs)
        inputs = distinct(torch_tensors(leaves))
        self._store_inputs(call, opened_arguments(leaves), self._choice.buffers(call.module))
        watch = WriteWatch(call.module, args, kwargs)
        outer = None
        if self._wants_noise and not call.parent:
            outer = OuterCall.before(call, function, ArgTemplate.of((args, kwargs), leaves))
        boundary = Boundary(inputs, self._handles) if torch.is_grad_enabled() else None
        with while_gathered(call.module, partial(self._weights, call)) as weights:
            result = function(*args, **kwargs)
        self._outer += [outer] if outer else []
        outputs = flatten({OUTPUT: result})
        self._tensor_store.put(call.case, call.results, outputs)
        self._store_changes(call, inputs | self._choice.buffers(call.module), outputs)
        self._tensor_store.put_opened(call.case, call.results, watch.writes())
        self._store_parameters(call, outputs)
        if boundary is None:
            self._graphless[call.module].append(call)
        else:
            self._close(call, boundary, outputs, weights())
        return result

    def _replayed(
        self, call: ModuleCall, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        assert call.module is not None and call.old is not None and self._old is not None
        leaves = input_leaves(call.module, args, kwargs)
        inputs = distinct(torch_tensors(leaves))
        given, buffers = opened_arguments(leaves), self._choice.buffers(call.module)
        given.tensors = (
            {} if call.parent else self._feedback.arguments(given.tensors, call.old, self._old.store)
        )
        self._store_inputs(call, given, self._feedback.not_fed_back(buffers, call.old))
        buffered = set(map(fingerprint, buffers.values()))
        watch = WriteWatch(call.module, args, kwargs)
        before = {name: _state(tensor) for name, tensor in inputs.items()}
        arguments, moment = ArgTemplate.of((args, kwargs), leaves), SavedState.of(call.module)
        result = function(*args, **kwargs)
        outputs = flatten({OUTPUT: result})
        writes = watch.writes()
        self._feedback.add(self._choice.buffers(call.module).values(), apart=buffered)
        if not call.parent:
            self._feedback.add([*open_objects(outputs).tensors.values(), *writes.tensors.values()])
        written = {*writes.tensors, *writes.values, *writes.objects} if call.parent else set()
        sources = {id(tensor): name for name, tensor in inputs.items()}
        call.returned = Returned(
            ArgTemplate.of(result, outputs),
            {name: sources[id(each)] for name, each in outputs.tensors.items() if id(each) in sources},
            reshapes(torch_tensors(outputs), inputs),
            [name for name, tensor in inputs.items() if _state(tensor) != before[name]],
            Generators.now(),
            ArgTemplate.of((args, kwargs), input_leaves(call.module, args, kwargs)) if written else None,
            written,
            holders((args, kwargs)),
        )
        assert self._old_calls is not None
        fused = self._old_calls.fused_into(call.old, {each.case.id for each in call.children})
        call.old = with_weights_of(call.old, fused)
        weights = self._store_parameters(call, outputs) | self._choice.buffers(call.module)
        for name, tensor in self._choice.borrowed(call.module, call.below).items():
            if f"{GRAD}.{name}" in call.old.backends[""].tensors:
                weights[name] = tensor
        rerun = Rerun(
            call, function, arguments, moment, weights, self._old.store, self._tensor_store, self._noise
        )
        replay(rerun, self._announce)
        for each in call.children if call.timing.parent else (*call.children, call):
            each.returned = None
        return result

    def _announce(self, side: ModuleReplay | NoiseRun | None) -> None:
        self._thread.side, self._replaying = side, side is not None

    def _store_inputs(self, call: ModuleCall, arguments: Leaves, buffers: dict[str, Tensor]) -> None:
        assert call.module is not None
        self._tensor_store.put_opened(call.case, call.case.inputs, arguments)
        self._tensor_store.put(
            call.case, call.case.inputs, Leaves(buffers, self._choice.settings(call.module))
        )

    def _store_parameters(self, call: ModuleCall, outputs: Leaves) -> dict[str, Tensor]:
        """Only now is it known which modules below it ran, and a lazy module has its weights."""
        assert call.module is not None
        parameters = self._choice.parameters(call.module, call.below)
        self._tensor_store.put(call.case, call.case.inputs, Leaves(tensors=parameters))
        self.device = self.device or next((each.device for each in torch_tensors(outputs).values()), None)
        return parameters

    def _store_changes(self, call: ModuleCall, tensors: dict[str, Tensor], outputs: Leaves) -> None:
        """By their bytes: a Triton kernel's writes leave torch's version counter alone."""
        before, returned = call.case.inputs.tensors, set(map(id, outputs.tensors.values()))
        changed = {
            f"{MUTATED}.{name}": tensor
            for name, tensor in tensors.items()
            if name in before and id(tensor) not in returned and fingerprint(tensor) != before[name].digest
        }
        self._tensor_store.put(call.case, call.results, Leaves(tensors=changed))

    def _recomputed(
        self, module: nn.Module, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """A checkpoint repeats a call. If the first had no graph, its gradients are those of the repeat."""
        waiting = self._graphless[module]
        if not waiting or not torch.is_grad_enabled():
            return function(*args, **kwargs)
        inputs = distinct(torch_tensors(input_leaves(module, args, kwargs)))
        digests = {(name, fingerprint(tensor)) for name, tensor in inputs.items()}
        alike = (
            each
            for each in reversed(waiting)
            if digests <= {(name, entry.digest) for name, entry in each.case.inputs.tensors.items()}
        )
        waiting.remove(call := next(alike, waiting[-1]))
        boundary = Boundary(inputs, self._handles)
        result = function(*args, **kwargs)
        self._close(call, boundary, flatten({OUTPUT: result}), self._weights(call))
        return result

    def _weights(self, call: ModuleCall) -> _Weights:
        assert call.module is not None
        own = distinct(self._choice.parameters(call.module, call.below))
        return own, self._choice.borrowed(call.module, call.below)

    def _close(self, call: ModuleCall, boundary: Boundary, outputs: Leaves, weights: _Weights) -> None:
        boundary.close(
            distinct(torch_tensors(outputs)),
            *weights,
            partial(self._keep_gradient, call, call.case.inputs, UPSTREAM),
            partial(self._keep_gradient, call, call.results, GRAD),
            partial(_note_bypass, call.results),
        )

    def _keep_gradient(self, call: ModuleCall, run: Run, prefix: str, name: str, gradient: Tensor) -> None:
        call.timing.backward = call.timing.backward or self._clock
        self._returning = call.timing.exit if prefix == UPSTREAM else call.timing.enter
        call.passes.setdefault(f"{prefix}.{name}", set()).add(torch_private.current_backward_pass())
        self._tensor_store.add(call.case, run, f"{prefix}.{name}", gradient)


def _why_no_noise(model: nn.Module, rank: int | None, noise: bool | None) -> str | None:
    """Return why the model is not to run again under random rounding, or None if it is."""
    if noise is False:
        return "it was recorded with noise=False"
    if rank is not None or is_sharded(model):
        return "a distributed model never runs again, since that could add collectives"
    return None


def _note_bypass(run: Run) -> None:
    if not StoredNote.SECOND_ORDER.find(run):
        run.notes.append(StoredNote.SECOND_ORDER.sentence())


def _state(tensor: Tensor) -> tuple[str | None, int]:
    """An operation in place joins autograd's graph even where it leaves every value as it was."""
    return fingerprint(tensor), torch_private.version_counter(
        tensor
    ) if tensor.requires_grad and not tensor.is_inference() else 0


def _in_backward() -> bool:
    return torch_private.current_backward_pass() != -1
