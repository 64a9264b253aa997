"""Calling one backend once on fresh inputs, forward and then backward."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from numdiff.capture import devices
from numdiff.capture.case.inputs import CaseInputs, random_upstream, upstream_entry
from numdiff.capture.case.mutation import MutationWatch, find_aliases
from numdiff.capture.case.process_state import restored_state
from numdiff.capture.environment import flags
from numdiff.capture.leaves import Leaves, decode_value, flatten, leaves_to_run, rebuild
from numdiff.capture.materialize import InputTensor, materialize, written_into
from numdiff.capture.modules import module_of, state_of, with_weights
from numdiff.capture.poison import fill_new_memory
from numdiff.compat import torch_private
from numdiff.snapshot.ids import GRAD, GRAD_BROADCAST, IN_BROADCAST, OUTPUT, PARAM, UPSTREAM, is_upstream
from numdiff.snapshot.manifest import Run, Stage
from numdiff.snapshot.tensors import MemoryStore

Upstream = Literal["random", "broadcast"]

_PLACEHOLDER_FILE = ""  # Files are named once the repeats are settled.


@dataclass(frozen=True)
class BackendCall:
    """Says which backend to call, on which inputs, and how."""

    backend: Callable[..., Any]
    inputs: CaseInputs
    device: torch.device
    upstream: Upstream | None  # None: forward only.
    wide: bool = False  # In float64, as the reference.
    fill: Callable[[str], int] | None = None  # What new memory holds.
    # Also go backward from a broadcast gradient, through the same graph. Only plain code is sure to allow that.
    also_broadcast: bool = False
    aliases: bool = False  # Record which outputs share their memory.
    known: Collection[str] = ()  # The leaves of the pass from the random upstream gradient.
    announce: Callable[[Stage], None] = lambda stage: None
    # Entered for the backend's own work alone, without numdiff's copies.
    around: Callable[[Stage], AbstractContextManager[None]] = lambda stage: nullcontext()
    # The inputs of the call before, by name. This call gets the same tensors, with its own values written to them.
    kept: dict[str, InputTensor] | None = None
    after_forward: Callable[[], None] = lambda: None  # Called before the outputs are read.


@dataclass
class PassResult:
    """Copies of one call's results, still on the device. If the call raises, it holds what was made before that."""

    run: Run = field(default_factory=lambda: Run(tree={}))
    store: MemoryStore = field(default_factory=MemoryStore)
    stage: Stage = "fwd"
    backward_ran: bool = False
    random: bool = False  # The forward pass drew from one of torch's generators.
    aliases: dict[str, str] | None = None

    def keep(self, leaves: Leaves) -> None:
        staged = leaves_to_run(leaves, self.store, lambda name: _PLACEHOLDER_FILE, copy=True)
        self.run.tensors.update(staged.tensors)
        self.run.values.update(staged.values)
        self.run.unread.update(staged.unread)
        self.run.unread_digests.update(staged.unread_digests)
        self.run.tree.update(staged.tree)


def run_forward_backward(call: BackendCall, result: PassResult) -> None:
    """Make the call, and put its outputs, its gradients and any inputs that it changed into ``result``."""
    inputs = call.inputs
    entries = {name: entry for name, entry in inputs.run.tensors.items() if not is_upstream(name)}
    with ExitStack() as stack:
        stack.enter_context(restored_state())
        stack.callback(lambda: result.run.flags.update(flags()))  # As the call left them.
        placed = materialize(entries, inputs.store, call.device, wide=call.wide)
        placed = placed if call.kept is None else written_into(call.kept, placed)
        used: dict[str, InputTensor] = {}
        arguments = _arguments(call, placed, used)
        used |= _swap_in_weights(call, placed, stack)
        watch = MutationWatch()
        for name, each in used.items():
            watch.add(name, each)
        devices.seed_generators(inputs.seed, call.device)  # Dropout draws the same mask in every run.
        seeded = devices.generator_states(call.device)
        with _running(call, result, "fwd"):
            returned = call.backend(**arguments)
        result.random = devices.generator_states(call.device) != seeded
        call.after_forward()
        devices.synchronize(call.device)
        outputs = flatten({OUTPUT: returned})
        result.aliases = find_aliases(outputs.tensors, used) if call.aliases else None
        if call.upstream != "broadcast":
            result.keep(outputs)
        wanted = {name: each for name, each in used.items() if each.leaf.requires_grad}
        if call.upstream and wanted:
            _backward(call, result, outputs, wanted, watch)
            if call.also_broadcast:
                for each in wanted.values():
                    each.leaf.grad = None
                _backward(replace(call, upstream="broadcast"), result, outputs, wanted, watch)
        weights = {
            f"{prefix}.{name}": tensor
            for prefix, module in _modules(call).items()
            for name, tensor in state_of(module).items()
        }
        changed = watch.changed(flatten(arguments).tensors | weights)
        result.keep(
            _changed_only_in_broadcast(changed, call.known) if call.upstream == "broadcast" else changed
        )


def _changed_only_in_broadcast(changed: Leaves, known: Collection[str]) -> Leaves:
    """Return the inputs that only the broadcast pass changed. For the others it may leave nothing but rounding
    noise.
    """
    tensors, values = (
        {name + IN_BROADCAST: leaf for name, leaf in each.items() if name not in known}
        for each in (changed.tensors, changed.values)
    )
    return Leaves(tensors, values)


@contextmanager
def _running(call: BackendCall, result: PassResult, stage: Stage) -> Iterator[None]:
    result.stage = "bwd_broadcast" if call.upstream == "broadcast" else stage
    call.announce(result.stage)
    with (
        fill_new_memory(call.fill) if call.fill else nullcontext(),
        call.around(stage if stage == "fwd" else result.stage),
    ):
        yield


def _arguments(
    call: BackendCall, placed: dict[str, InputTensor], used: dict[str, InputTensor]
) -> dict[str, Any]:
    inputs = call.inputs

    def leaf(name: str) -> Any:
        if name in placed:
            used[name] = placed[name]
            return placed[name].tensor
        if name in inputs.objects:
            return _copy_argument(inputs.objects[name])
        return decode_value(inputs.run.values[name], str(call.device))

    return {name: rebuild(node, leaf, inputs.models.get(name)) for name, node in inputs.run.tree.items()}


def _copy_argument(value: Any) -> Any:
    if callable(value):
        return value
    try:
        return copy.deepcopy(value)
    except Exception:  # A stream or a handle, say: every run gets the same one.
        return value


def _modules(call: BackendCall) -> dict[str, torch.nn.Module]:
    """Return the modules among the inputs, and the backend's own, by the prefix of their weights' names."""
    modules = {name: each for name, each in call.inputs.objects.items() if isinstance(each, torch.nn.Module)}
    own = module_of(call.backend)
    return modules if own is None else modules | {PARAM: own}


def _swap_in_weights(
    call: BackendCall, placed: dict[str, InputTensor], stack: ExitStack
) -> dict[str, InputTensor]:
    """Put fresh weights into each module."""
    lent: dict[str, InputTensor] = {}
    for prefix, module in _modules(call).items():
        names, state, made = call.inputs.weights[module], {}, {}
        for name, original in state_of(module).items():
            if names[name] not in made:
                tensor = made[names[name]] = _like(placed[names[name]].tensor, original, wide=call.wide)
                lent[f"{prefix}.{name}"] = InputTensor(tensor, tensor)
            state[name] = made[names[name]]
        stack.enter_context(with_weights(module, state))
    return lent


def _like(tensor: torch.Tensor, original: torch.Tensor, *, wide: bool) -> torch.Tensor:
    tensor = tensor.detach() if wide else tensor.detach().to(original.dtype)
    if isinstance(original, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, requires_grad=original.requires_grad)
    return tensor


def _backward(
    call: BackendCall,
    result: PassResult,
    outputs: Leaves,
    wanted: dict[str, InputTensor],
    watch: MutationWatch,
) -> None:
    result.stage = "bwd_broadcast" if call.upstream == "broadcast" else "bwd"
    roots = {
        name: _dense(each) for name, each in outputs.tensors.items() if getattr(each, "requires_grad", False)
    }
    upstreams = [_upstream(call, name, root, watch) for name, root in roots.items()]
    if roots:
        with _running(call, result, "bwd"):
            torch_private.run_backward(list(roots.values()), upstreams, keep_graph=call.also_broadcast)
        devices.synchronize(call.device)
        result.backward_ran = True
    else:
        result.run.notes.append("no output requires grad, so every gradient is None")
    prefix = GRAD_BROADCAST if call.upstream == "broadcast" else GRAD
    gradients = {f"{prefix}.{name}": each.gradient() for name, each in wanted.items()}
    lost = {name: None for name, gradient in gradients.items() if gradient is None}
    result.keep(
        Leaves(tensors={name: each for name, each in gradients.items() if name not in lost}, values=lost)
    )


def _dense(output: torch.Tensor) -> torch.Tensor:
    if output.is_nested:
        return output.values()
    return output if output.layout == torch.strided else output.to_dense()


def _upstream(call: BackendCall, name: str, output: torch.Tensor, watch: MutationWatch) -> torch.Tensor:
    if call.upstream == "broadcast":
        # Room for every element follows the one, so that a kernel which ignores strides reads poison, not the heap.
        room = torch.full((output.numel() + 1,), torch.nan, dtype=output.dtype, device=output.device)
        room[0] = 1
        tensor = room[0].expand(output.shape)
    elif (entry := upstream_entry(call.inputs, name, output)) is None:
        tensor = random_upstream(call.inputs, name, output).to(output.device)
    else:
        tensor = materialize({name: entry}, call.inputs.store, output.device, wide=call.wide)[name].tensor
    tensor = tensor.to(output.dtype)
    watch.add(f"{UPSTREAM}.{name}", InputTensor(tensor, tensor))
    return tensor
