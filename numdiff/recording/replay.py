"""Running one module again, on the side, with an old recording's inputs, weights and upstream gradients.

The recorded modules that it calls do not run: each returns what it returned in the old recording, and passes back
the gradients that it passed back there. So only the module's own code is tested, and no rounding accumulates. What
that code hands to a child is a result too, and is stored among the child's inputs.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from numdiff.capture.leaves import Leaves, flatten, open_objects
from numdiff.capture.modules import state_of, with_weights
from numdiff.capture.noise.measuring import Around
from numdiff.compat import torch_private
from numdiff.errors import NumdiffError
from numdiff.recording.arguments import (
    ArgTemplate,
    WriteWatch,
    distinct,
    input_leaves,
    opened_arguments,
    torch_tensors,
    write_into,
    written_name,
)
from numdiff.recording.call import ModuleCall, Returned
from numdiff.recording.noise.replayed import Replayed, add_noise, result_key
from numdiff.recording.ranks import CommunicationError, without_communication
from numdiff.recording.state import SavedState, as_reference, back_at, without_checkpoints
from numdiff.recording.tensor_store import TensorStore, fingerprint, load
from numdiff.snapshot.ids import GRAD, MUTATED, OUTPUT, PARAM, UPSTREAM, role
from numdiff.snapshot.manifest import NO_RUN, Entry, Failure, Run
from numdiff.snapshot.recordings import BUFFER, DUMP, passed_through
from numdiff.snapshot.tensors import Store

_WIDE = (torch.float64, torch.complex128)


@dataclass(frozen=True)
class Rerun:
    """A call that has just returned, with all that it takes to make it again."""

    call: ModuleCall
    function: Callable[..., Any]
    arguments: ArgTemplate
    moment: SavedState
    weights: Mapping[str, Tensor]  # Its own, by their stored names.
    store: Store  # The old recording's.
    tensor_store: TensorStore
    noise: bool | None  # Whether to measure the noise. None: only if a result is not old's.


def replay(rerun: Rerun, announce: Callable[["ModuleReplay | None"], None]) -> None:
    """Fill in the call's results and its reference. ``announce`` is told who answers for its children."""
    case = rerun.call.case
    assert case.reference is not None
    try:
        fault = _attempt(first := ModuleReplay(rerun), announce)
        if fault is not None:
            message = f"when replayed on old's inputs: {fault}"
            case.backends[""] = Run(failure=Failure("exception", message))
            return
        # Widening the children's weights is costly, and is needed only if the module uses them itself.
        fault = _attempt(ModuleReplay(rerun, wide=True), announce)
        if fault is not None and rerun.call.children:
            fault = _attempt(ModuleReplay(rerun, wide=True, every_weight=True), announce)
        if fault is not None:
            rerun.call.results.notes.append(f"it has no float64 reference: {fault}")
        elif any(each.changed for each in first.results) if rerun.noise is None else rerun.noise:
            add_noise(first.results, partial(_noise_run, rerun, announce), rerun.tensor_store)
    except CommunicationError as error:
        _skip(rerun.call, str(error))
    finally:
        announce(None)


def _skip(call: ModuleCall, reason: str) -> None:
    """Leave out all that a call's own code makes: its results, its dumps and what it hands to its children."""
    for each in (call, *(child for child in call.children if child.module is None)):
        each.case.backends[""] = Run(skipped=reason)
    for child in call.children:
        child.case = replace(child.case, inputs=replace(child.case.inputs, skipped=reason))


def _noise_run(rerun: Rerun, announce: Callable[["ModuleReplay"], None], around: Around) -> dict[str, Tensor]:
    side = ModuleReplay(rerun, around=around)
    announce(side)
    side.run()
    return side.held


def _attempt(side: "ModuleReplay", announce: Callable[["ModuleReplay"], None]) -> str | None:
    announce(side)
    try:
        side.run()
    except (NumdiffError, CommunicationError):
        raise
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _is_view_of(viewed: Tensor | None, value: Tensor, returned: Returned) -> TypeGuard[Tensor]:
    if viewed is None or returned.changed:
        return False
    return viewed.requires_grad and viewed.numel() == value.numel()


def _lacks_gradients(child: ModuleCall) -> bool:
    """Whether old's only handed on an input, and new's does not. Its backward pass is then tested with the parent's."""
    assert child.old is not None and child.returned is not None
    names = [name for name in child.old.backends[""].tensors if role(name) == OUTPUT]
    made = set(names).difference(child.returned.handed_on, child.returned.reshaped)
    return bool(made) and all(passed_through(child.old, name) for name in names)


class ModuleReplay:
    """One run. It stores its results, or if it is ``wide`` the reference. Inside ``around`` it only holds them."""

    def __init__(
        self, rerun: Rerun, *, wide: bool = False, every_weight: bool = False, around: Around | None = None
    ) -> None:
        assert rerun.call.old is not None and rerun.call.module is not None
        self._rerun, self._call, self._old, self._module = (
            rerun,
            rerun.call,
            rerun.call.old,
            rerun.call.module,
        )
        self._wide, self._every_weight, self._around = wide, every_weight, around
        self.results: list[Replayed] = []
        self.held: dict[str, Tensor] = {}
        self._waiting = [child for child in self._call.children if child.old is not None]
        self._roots: list[tuple[Tensor, Tensor]] = []  # Each with its stored gradient.
        self._leaves: list[tuple[ModuleCall, Run, str, Tensor]] = []  # Each with where its gradient is kept.
        self._watched: dict[str, tuple[Tensor, str | None]] = {}

    def run(self) -> None:
        olds = [each.old for each in (self._call, *self._waiting) if each.old]
        backward = any(name.startswith(GRAD) for old in olds for name in old.backends[""].tensors)
        with ExitStack() as stack:
            stack.enter_context(without_communication())
            stack.enter_context(back_at(self._rerun.moment, self._module))
            stack.enter_context(torch.set_grad_enabled(backward or torch.is_grad_enabled()))
            stack.enter_context(without_checkpoints())
            stack.enter_context(with_weights(self._module, self._weights()))
            args, kwargs = self._rerun.arguments.filled(self._input)
            watch = WriteWatch(self._module, args, kwargs)
            with as_reference() if self._wide else (self._around or nullcontext)():
                outputs = flatten({OUTPUT: self._rerun.function(*args, **kwargs)})
            self._keep(self._call, self._call.results, outputs)
            self._keep_opened(self._call, self._call.results, watch.writes())
            self._keep_changes(outputs)
            self._add_roots(torch_tensors(outputs), self._old.inputs, UPSTREAM)
            self._backward()

    def next_call(self, name: str, *, dump: bool) -> ModuleCall | None:
        """The child's next call, if the old recording has it."""
        found = (each for each in self._waiting if each.case.kernel == name and (each.module is None) == dump)
        child = next(found, None)
        if child is not None:
            self._waiting.remove(child)
        return child

    def dumped(self, child: ModuleCall, value: Any) -> None:
        with torch_private.without_function_modes():
            self._keep(child, child.results, flatten({DUMP: value}))

    def stand_in(
        self, child: ModuleCall, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Answer a call of the child from the old recording."""
        if _lacks_gradients(child):
            return function(*args, **kwargs)
        # Stored dtypes are what they are.
        with torch_private.without_function_modes() if self._wide else nullcontext():
            return self._answer(child, args, kwargs)

    def _answer(self, child: ModuleCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert child.old is not None and child.returned is not None and child.module is not None
        returned, old, stored = child.returned, child.old, child.old.backends[""]
        leaves = input_leaves(child.module, args, kwargs)
        # An object that the module keeps in an attribute is the user's own, and is already past this call.
        given, within = torch_tensors(leaves), torch_tensors(opened_arguments(leaves, returned.holders))
        self._keep_opened(child, child.case.inputs, Leaves(tensors=within))
        self._add_roots(given, stored, GRAD)
        for name in returned.changed:
            if (entry := stored.tensors.get(f"{MUTATED}.{name}")) and name in given:
                given[name].data.copy_(self._stored(entry, given[name]))

        def left(name: str, live: Tensor) -> Tensor:
            if name in within and written_name(name) not in returned.written:
                return within[name]
            return self._stored(stored.tensors.get(written_name(name)), live)

        if returned.arguments is not None:
            write_into((args, kwargs), returned.arguments.filled(left), returned.holders)

        def output(name: str, live: Tensor) -> Tensor:
            source = returned.handed_on.get(name, "")
            in_place, tracked = source in returned.changed, f"{UPSTREAM}.{name}" in old.inputs.tensors
            if source in given and not in_place and not tracked:  # Old may have copied what new hands on.
                return given[source]
            value = self._stored(stored.tensors.get(name), live)
            if tracked:
                value = self._tracked(child, child.case.inputs, f"{UPSTREAM}.{name}", value)
            elif _is_view_of(viewed := given.get(returned.reshaped.get(name, "")), value, returned):
                # A view that is then changed in place has no gradient of its own: it goes to what it views.
                return viewed.reshape(value.shape)
            return given[source].copy_(value) if in_place and source in given else value

        returned.generators.restore()
        return returned.pattern.filled(output)

    def _stored(self, entry: Entry | None, live: Tensor) -> Tensor:
        """Old's tensor in the dtype and on the device of the live one; or a copy of that, if old has none."""
        if entry and (entry.dtype == "bool") != (live.dtype == torch.bool):
            entry = None  # It is a mask in another form, which no cast would give.
        tensor = live.detach().clone() if entry is None else load(entry, self._rerun.store, live.device)
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor
        wide = torch.complex128 if tensor.is_complex() else torch.float64
        return tensor.to(wide if self._wide and tensor.element_size() > 1 else live.dtype)

    def _tracked(self, call: ModuleCall, run: Run, name: str, tensor: Tensor) -> Tensor:
        """A copy, which unlike a leaf may be changed in place."""
        self._leaves.append((call, run, name, tensor.requires_grad_()))
        return tensor.clone()

    def _input(self, name: str, live: Tensor) -> Tensor:
        tensor = self._stored(self._old.inputs.tensors.get(name), live)
        if f"{GRAD}.{name}" in self._old.backends[""].tensors:
            tensor = self._tracked(self._call, self._call.results, f"{GRAD}.{name}", tensor)
        if self._call.returned and name in self._call.returned.changed:
            self._watched[name] = (tensor, None)
        return tensor

    def _weights(self) -> dict[str, Tensor]:
        own = {id(tensor): name for name, tensor in reversed(list(self._rerun.weights.items()))}
        idle = {
            id(each) for child in self._waiting if child.module for each in state_of(child.module).values()
        }
        made: dict[int, Tensor] = {}
        for live in distinct(state_of(self._module)).values():
            if nn.parameter.is_lazy(live):
                made[id(live)] = live
            elif id(live) in own:
                made[id(live)] = self._own_weight(own[id(live)], live)
            elif id(live) in idle and isinstance(live, nn.Parameter) and not self._every_weight:
                made[id(live)] = live.detach()
            else:
                made[id(live)] = self._stored(None, live)
        return {name: made[id(live)] for name, live in state_of(self._module).items()}

    def _own_weight(self, name: str, live: Tensor) -> Tensor:
        entry = self._old.inputs.tensors.get(name)
        tensor = self._stored(entry if entry and tuple(entry.shape) == live.shape else None, live)
        if name.startswith(BUFFER) and entry:
            self._watched[name] = (tensor, fingerprint(tensor))
        elif name.startswith(PARAM):
            tensor = nn.Parameter(tensor, requires_grad=live.requires_grad)
            if live.requires_grad and f"{GRAD}.{name}" in self._old.backends[""].tensors:
                self._leaves.append((self._call, self._call.results, f"{GRAD}.{name}", tensor))
        return tensor

    def _keep_changes(self, outputs: Leaves) -> None:
        returned = set(map(id, outputs.tensors.values()))
        now = state_of(self._module)  # A module may have put another tensor in a buffer's place.
        changed = {}
        for name, (tensor, before) in self._watched.items():
            tensor = now.get(name.removeprefix(f"{BUFFER}."), tensor)
            if id(tensor) not in returned and fingerprint(tensor) != before:
                changed[f"{MUTATED}.{name}"] = tensor
        self._keep(self._call, self._call.results, Leaves(tensors=changed))

    def _add_roots(self, tensors: Mapping[str, Tensor], stored: Run, prefix: str) -> None:
        for name, tensor in tensors.items():
            entry = stored.tensors.get(f"{prefix}.{name}")
            if entry and tensor.requires_grad and (tensor.is_nested or tuple(entry.shape) == tensor.shape):
                self._roots.append((tensor.clone(), self._stored(entry, tensor).to(tensor.dtype)))

    def _backward(self) -> None:
        if not self._roots or not self._leaves:
            return
        roots, upstream = zip(*self._roots, strict=True)
        with torch.autocast(roots[0].device.type, enabled=False), (self._around or nullcontext)():
            leaves = [leaf for *_, leaf in self._leaves]
            gradients = torch.autograd.grad(roots, leaves, upstream, allow_unused=True)
        for (call, run, name, _), gradient in zip(self._leaves, gradients, strict=True):
            if gradient is not None:
                self._keep(call, run, Leaves(tensors={name: gradient}))

    def _keep(self, call: ModuleCall, run: Run, leaves: Leaves) -> None:
        self._keep_opened(call, run, open_objects(leaves))

    def _keep_opened(self, call: ModuleCall, run: Run, leaves: Leaves) -> None:
        if self._around:
            self.held |= {
                result_key(call, name): each.detach().clone() for name, each in torch_tensors(leaves).items()
            }
            return
        if self._wide:
            assert call.case.reference is not None
            floats = {name: each for name, each in torch_tensors(leaves).items() if each.dtype in _WIDE}
            run, leaves = call.case.reference, Leaves(tensors=floats)
        self._rerun.tensor_store.put_opened(call.case, run, leaves)
        old = (call.old and call.old.run("inputs" if run is call.case.inputs else "")) or NO_RUN
        for name in filter(run.tensors.__contains__, leaves.tensors):
            self.results.append(Replayed(call, name, run.tensors[name], old.tensors.get(name)))
