"""Making a block's calls of the model and steps of the optimizer again, on what the recording holds of them."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from numdiff.capture.leaves import flatten, open_objects
from numdiff.capture.modules import state_of, with_weights
from numdiff.capture.noise.measuring import Around
from numdiff.compat import torch_private
from numdiff.recording.arguments import (
    ArgTemplate,
    distinct,
    input_leaves,
    opened_arguments,
    torch_tensors,
    written_name,
)
from numdiff.recording.call import ModuleCall
from numdiff.recording.choosing import ModuleSelection
from numdiff.recording.gradients import Boundary
from numdiff.recording.noise.isolation import Undo, can_be_overwritten, drop_hooks
from numdiff.recording.noise.tally import NoiseTally
from numdiff.recording.state import SavedState, back_at, without_checkpoints
from numdiff.recording.steps import OptimizerStep
from numdiff.recording.tensor_store import load
from numdiff.snapshot.ids import GRAD, MUTATED, OUTPUT, PARAM, UPSTREAM, role
from numdiff.snapshot.manifest import Entry, Run
from numdiff.snapshot.recordings import BUFFER, DUMP, GRADIENT
from numdiff.snapshot.tensors import Store

_AUTOCAST_DEVICES = ("cpu", "cuda")


@dataclass(eq=False)
class OuterCall:
    """A call that the user's own code made, with all that it takes to make it again when the block has ended."""

    call: ModuleCall
    function: Callable[..., Any]
    arguments: ArgTemplate
    moment: SavedState
    grad_enabled: bool
    autocast: dict[str, torch.dtype]  # By the type of each device on which it was enabled.

    @staticmethod
    def before(call: ModuleCall, function: Callable[..., Any], arguments: ArgTemplate) -> "OuterCall":
        """Return the call that is about to begin. Its inputs are stored, so their memory is not kept alive."""
        assert call.module is not None
        for name, tensor in arguments.tensors.items():
            if name in call.case.inputs.tensors and _is_plain(tensor):
                tensor.data = tensor.new_empty(0)
        enabled = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
        autocast = {device: torch.get_autocast_dtype(device) for device in enabled}
        return OuterCall(
            call, function, arguments, SavedState.of(call.module), torch.is_grad_enabled(), autocast
        )

    @property
    def calls(self) -> list[ModuleCall]:
        return [self.call, *self.call.inner]


@dataclass
class Shadow:
    """One run of the whole block. It hands its own results on to its later calls and steps, as the user's run did."""

    store: Store
    needed: set[str | None]  # The digests of what calls and steps after the present one were given.
    values: dict[str | None, Tensor] = field(default_factory=dict)  # By the digest of the recorded value.
    # By a parameter's id: this run's gradient since the last step, and the recorded one.
    gradients: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    stepped: set[int] = field(default_factory=set)  # The parameters whose gradients a step will need.

    def value(self, entry: Entry) -> Tensor:
        """Return a fresh tensor with this run's value for a recorded one."""
        tensor = load(entry, self.store, _device(entry))
        own = self.values.get(entry.digest)
        fits = own is not None and (own.shape, own.dtype) == (tensor.shape, tensor.dtype)
        return tensor.copy_(own) if own is not None and fits and can_be_overwritten(tensor) else tensor

    def hand_on(self, digest: str | None, tensor: Tensor) -> None:
        if digest in self.needed and tensor.is_floating_point():
            self.values[digest] = tensor.detach().to("cpu", copy=True)

    def add_gradient(self, parameter: int, own: Tensor, entry: Entry) -> None:
        if parameter in self.stepped and own.is_floating_point():
            recorded = load(entry, self.store, torch.device("cpu"))
            before = self.gradients.get(parameter, (0, 0))
            self.gradients[parameter] = own.cpu().double() + before[0], recorded.double() + before[1]

    def step(self, step: OptimizerStep, tally: NoiseTally) -> None:
        """Make an optimizer's step with ordinary rounding. The judge allows for its own rounding by itself."""

        def given(call: ModuleCall, name: str) -> Tensor:
            tensor = self.value(call.case.inputs.tensors[name])
            if name == GRADIENT and (sums := self.gradients.pop(step.parameters[call], None)):
                # The user's code may have clipped or unscaled the gradient, and its error with it.
                own, recorded = (each.to(tensor.device) for each in sums)
                tensor = (tensor + (own - recorded) * _ratio(tensor, recorded)).to(tensor.dtype)
                tally.add(call.case.inputs, name, tensor)
            return tensor

        for call, results, left in step.again(given):
            for name, tensor in torch_tensors(results).items():
                tally.add(call.results, name, tensor)
            for name, tensor in left.items():
                self.hand_on(step.left[call].get(name), tensor)


class NoiseRun:
    """One run of an outer call, forward and backward. The recorder sends it the calls of the modules inside.

    With ``own``, each value is set to the recorded one as soon as it is measured, so no error leaves its module.
    """

    def __init__(
        self,
        outer: OuterCall,
        choice: ModuleSelection,
        shadow: Shadow,
        tally: NoiseTally | None,
        *,
        own: bool = False,
    ) -> None:
        assert outer.call.module is not None
        self._outer, self._module, self._choice = outer, outer.call.module, choice
        self._shadow, self._tally, self._own = shadow, tally, own
        self._undo, self._handles = Undo(), list[Any]()
        self._leaves: list[Tensor] = []
        self._parameters: dict[int, int] = {}  # The id of each live parameter, by that of its copy.
        self._waiting: dict[tuple[str, bool], deque[ModuleCall]] = defaultdict(deque)
        for call in outer.call.inner:
            self._waiting[call.case.kernel, call.module is None].append(call)

    @contextmanager
    def forward(self, around: Around, *, hooks: bool) -> Iterator[dict[str, Tensor]]:
        """Make the call, and yield its outputs. When the block ends, all that it changed is put back."""
        outer = self._outer
        with ExitStack() as stack:
            stack.enter_context(back_at(outer.moment, self._module))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(outer.grad_enabled))
            stack.enter_context(without_checkpoints())
            stack.enter_context(with_weights(self._module, self._weights()))
            stack.callback(self._undo.restore)
            stack.callback(lambda: [each.remove() for each in self._handles])
            if not hooks:
                drop_hooks(self._module)
            args, kwargs = outer.arguments.filled(self._input)
            with ExitStack() as modes:
                for device in _AUTOCAST_DEVICES:
                    if device in outer.autocast or torch.is_autocast_enabled(device):
                        enabled = device in outer.autocast
                        modes.enter_context(torch.autocast(device, outer.autocast.get(device), enabled))
                with around(), self._undo:
                    result = self.stand_in(outer.call, outer.function, args, kwargs)
            yield torch_tensors(flatten({OUTPUT: result}))

    def backward(self, outputs: Mapping[str, Tensor], around: Around) -> None:
        """Make one backward pass, from the sum of the upstream gradients that reached the outputs."""
        roots = [
            (output, self._upstream(name, output))
            for name, output in distinct(outputs).items()
            if output.requires_grad and f"{UPSTREAM}.{name}" in self._outer.call.case.inputs.tensors
        ]
        if roots and self._leaves:
            tensors, gradients = zip(*roots, strict=True)
            with torch.autocast(tensors[0].device.type, enabled=False), around(), self._undo:
                torch.autograd.grad(tensors, self._leaves, gradients, allow_unused=True)

    def next_call(self, name: str, *, dump: bool) -> ModuleCall | None:
        waiting = self._waiting[name, dump]
        return waiting.popleft() if waiting else None

    def dumped(self, call: ModuleCall, value: Any) -> None:
        self._see(call.results, torch_tensors(open_objects(flatten({DUMP: value}))))

    def stand_in(
        self, call: ModuleCall, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make a call, and measure all that the recording holds of it."""
        module, choice = call.module, self._choice
        assert module is not None
        leaves = input_leaves(module, args, kwargs)
        inputs = distinct(torch_tensors(leaves))
        self._see(call.case.inputs, torch_tensors(opened_arguments(leaves)) | choice.buffers(module))
        boundary = Boundary(inputs, self._handles) if torch.is_grad_enabled() else None
        result = function(*args, **kwargs)
        outputs = flatten({OUTPUT: result})
        held = torch_tensors(opened_arguments(input_leaves(module, args, kwargs)))
        made = torch_tensors(open_objects(outputs))
        made |= {written_name(name): each for name, each in held.items()}
        made |= {f"{MUTATED}.{name}": each for name, each in (inputs | choice.buffers(module)).items()}
        self._see(call.results, made, hand_on=True)
        if boundary is not None:
            own, borrowed = choice.parameters(module, call.below), choice.borrowed(module, call.below)
            boundary.close(
                distinct(torch_tensors(outputs)),
                distinct(own),
                borrowed,
                lambda name, gradient: self._see(call.case.inputs, {f"{UPSTREAM}.{name}": gradient}),
                partial(self._see_gradient, call.results, own | borrowed),
                lambda: None,
            )
        return result

    def _see_gradient(self, run: Run, weights: Mapping[str, Tensor], name: str, gradient: Tensor) -> None:
        entry = run.tensors.get(f"{GRAD}.{name}")
        if entry and name in weights and _is_plain(gradient):
            with torch_private.without_dispatch_modes():
                self._shadow.add_gradient(self._parameters.get(id(weights[name]), 0), gradient, entry)
        if self._tally:
            with torch_private.without_dispatch_modes():
                self._tally.add(run, f"{GRAD}.{name}", gradient)

    def _see(self, run: Run, tensors: Mapping[str, Tensor], *, hand_on: bool = False) -> None:
        if self._tally is None:
            return
        with torch_private.without_dispatch_modes(), torch.no_grad():
            moved = [name for name, tensor in tensors.items() if self._tally.add(run, name, tensor)]
            for tensor, entry in ((tensors[name], run.tensors[name]) for name in moved):
                if self._own and can_be_overwritten(tensor):
                    self._undo.before_writing(tensor)
                    tensor.data.copy_(load(entry, self._shadow.store, tensor.device))
                elif hand_on:
                    self._shadow.hand_on(entry.digest, tensor)

    def _input(self, name: str, live: Tensor) -> Tensor:
        entry = self._outer.call.case.inputs.tensors.get(name)
        tensor = self._shadow.value(entry) if entry else live.clone()
        if not (entry and entry.requires_grad and self._outer.grad_enabled):
            return tensor
        self._leaves.append(tensor.requires_grad_())
        return tensor.clone()  # Unlike a leaf, it may be changed in place.

    def _weights(self) -> dict[str, Tensor]:
        """Return copies of the weights as the call had them. Those that the filters left out are as they are now."""
        entries: dict[int, Entry] = {}
        for call in self._outer.calls:
            state = state_of(call.module) if call.module else {}
            for name, stored in call.case.inputs.tensors.items():
                if role(name) in (PARAM, BUFFER) and (live := state.get(name.partition(".")[2])) is not None:
                    entries.setdefault(id(live), stored)
        made: dict[int, Tensor] = {}
        for live in distinct(state_of(self._module)).values():
            if nn.parameter.is_lazy(live):
                made[id(live)] = live
                continue
            entry = entries.get(id(live))
            copy = self._shadow.value(entry) if entry else live.detach().clone()
            if isinstance(live, nn.Parameter):
                copy = nn.Parameter(copy, entry.requires_grad if entry else live.requires_grad)
                self._leaves += [copy] * copy.requires_grad
                self._parameters[id(copy)] = id(live)
            made[id(live)] = copy
        return {name: made[id(live)] for name, live in state_of(self._module).items()}

    def _upstream(self, name: str, output: Tensor) -> Tensor:
        """Return the gradient from the user's loss, which is not run again.

        It gets the relative error that the output has, as that of a squared error would. That of a sum is constant.
        """
        call, store = self._outer.call, self._shadow.store
        upstream = load(call.case.inputs.tensors[f"{UPSTREAM}.{name}"], store, output.device)
        if not (_is_plain(upstream) and upstream.is_floating_point()) or upstream.amin() == upstream.amax():
            return upstream
        recorded = load(call.results.tensors[name], store, output.device).double()
        error = (output.detach() - recorded).nan_to_num_(0, 0, 0) * _ratio(upstream, recorded)
        return (upstream + error * upstream.bool()).to(upstream.dtype)


def _ratio(one: Tensor, other: Tensor) -> Tensor:
    """Return the ratio of two tensors' norms, or 0 if it is not finite."""
    return (one.double().norm() / other.norm()).nan_to_num(0, 0, 0)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested


def _device(entry: Entry) -> torch.device:
    return torch.device(entry.device or "cpu")
