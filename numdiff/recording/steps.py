"""Recording an optimizer's steps, and making a step again on other tensors. Each parameter's part in one is a case."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from numdiff.capture.leaves import Leaves, flatten, open_objects
from numdiff.capture.modules import state_of
from numdiff.errors import NumdiffError
from numdiff.recording.arguments import ArgTemplate, distinct, torch_tensors
from numdiff.recording.call import ModuleCall
from numdiff.recording.state import Generators
from numdiff.recording.tensor_store import TensorStore, fingerprint, load
from numdiff.snapshot.ids import MUTATED, PARAM, role
from numdiff.snapshot.manifest import Failure, Run
from numdiff.snapshot.recordings import GRADIENT, SETTING, STATE, UPDATE
from numdiff.snapshot.tensors import Store

Given = Callable[[ModuleCall, str], Tensor]  # Returns a fresh tensor for one of a case's inputs.
_NO_SETTINGS = ("params", "param_names")


def optimizers_of(given: Any) -> list[Optimizer]:
    """Return the optimizers that ``record`` was given. A wrapper, such as Accelerate's, gives the one inside it."""
    found = []
    for each in given if isinstance(given, list | tuple) else [] if given is None else [given]:
        while isinstance(getattr(each, "optimizer", None), Optimizer) and isinstance(each, Optimizer):
            each = each.optimizer
        if not isinstance(each, Optimizer):
            raise NumdiffError(
                f"optimizer must be a torch.optim.Optimizer or a list of them, not a {type(each).__name__}"
            )
        found.append(each)
    return list(dict.fromkeys(found))


@dataclass(eq=False)
class OptimizerStep:
    """One step of one optimizer, with all that it takes to make it again."""

    kind: type[Optimizer]
    # The optimizer's attributes as they were before the step, or why they cannot be copied.
    attributes: ArgTemplate | Exception
    generators: Generators
    parameters: dict[ModuleCall, int]  # The id of each case's parameter.
    # The digests of the weight and the state that the step left.
    left: dict[ModuleCall, dict[str, str | None]]

    @property
    def calls(self) -> list[ModuleCall]:
        return list(self.parameters)

    def again(self, given: Given) -> Iterator[tuple[ModuleCall, Leaves, dict[str, Tensor]]]:
        """Make the step with a copy of the optimizer. Yield each case's results, and the weight and state it left."""
        if isinstance(self.attributes, Exception):
            raise self.attributes
        calls, weights = {call.case.kernel: call for call in self.parameters}, {}

        def make(place: str, kept: Tensor) -> Tensor:
            kernel, _, name = place.rpartition("\n")
            if kernel not in calls:
                return kept
            tensor = given(calls[kernel], name)
            if name == PARAM:
                tensor = weights[kernel] = nn.Parameter(tensor)
                if GRADIENT in calls[kernel].case.inputs.tensors:
                    tensor.grad = _like(tensor, given(calls[kernel], GRADIENT))
            return tensor

        twin = object.__new__(self.kind)
        vars(twin).update(self.attributes.filled(make))
        now = Generators.now()
        try:
            self.generators.restore()
            twin.step()
        finally:
            now.restore()
        for kernel, call in calls.items():
            state = _state(twin, weights[kernel])
            results = _results(weights[kernel], given(call, PARAM), state)
            yield call, results, {PARAM: weights[kernel], **torch_tensors(state)}


class StepRecorder:
    """Stores the steps of the user's optimizers. In a replay, the results are those of a step on old's tensors."""

    def __init__(
        self,
        model: nn.Module,
        store: TensorStore,
        enter: Callable[[str], ModuleCall],
        old: Store | None,
        has_olds_data: Callable[[], bool],
    ) -> None:
        self._model, self._store, self._enter, self._old = model, store, enter, old
        self._has_olds_data = has_olds_data
        self.steps: list[OptimizerStep] = []
        self._depth = 0  # A subclass's step may call that of its base, and each of them runs the hooks.
        self._open: tuple[OptimizerStep, dict[ModuleCall, Tensor]] | None = (
            None  # With each case's parameter.
        )
        self._copies: dict[tuple[ModuleCall, str], Tensor] = {}  # Of the inputs that cannot be loaded back.
        self._last_hooks: dict[Optimizer, RemovableHandle] = {}

    @contextmanager
    def watching(self, optimizers: Iterable[Optimizer]) -> Iterator[None]:
        with ExitStack() as stack:
            for number, optimizer in enumerate(optimizers):
                stack.callback(optimizer.register_step_pre_hook(partial(self._before, number)).remove)
                self._last_hooks[optimizer] = optimizer.register_step_post_hook(self._after)
                stack.callback(self._last_hooks[optimizer].remove)
            yield

    def _before(
        self, number: int, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self._depth += 1
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if self._depth > 1:
            return None
        if not callable(closure):
            self._begin(number, optimizer)
            return None

        def evaluate() -> Any:
            """The gradients exist only once the closure has run."""
            loss = closure()
            if self._open is None:
                self._begin(number, optimizer)
            return loss

        return (
            (args, kwargs | {"closure": evaluate})
            if "closure" in kwargs
            else ((args[0], evaluate, *args[2:]), kwargs)
        )

    @torch.no_grad()
    def _begin(self, number: int, optimizer: Optimizer) -> None:
        # GradScaler leaves it to a fused optimizer to unscale the gradients, and to skip a step after an overflow.
        scale, overflow = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        if overflow:
            return
        names = {id(each): name for name, each in distinct(state_of(self._model)).items()}
        groups = ((group, each) for group in optimizer.param_groups for each in group["params"])
        parameters, tensors = {}, {}
        for place, (group, parameter) in enumerate(groups):
            name = names.get(id(parameter), f"(optimizer {number}).{place}")
            if not parameter.requires_grad and parameter.grad is None:
                tensors[name] = parameter
                continue
            parameters[call := self._enter(name)] = parameter
            inputs = _state(optimizer, parameter)
            inputs.tensors[PARAM] = parameter
            tensors |= {f"{name}\n{leaf}": each for leaf, each in torch_tensors(inputs).items()}
            if parameter.grad is not None:
                inputs.tensors[GRADIENT] = parameter.grad if scale is None else parameter.grad / scale
            self._store.put_opened(call.case, call.case.inputs, Leaves(values=_settings(group)))
            self._store.put_opened(call.case, call.case.inputs, inputs)
            if PARAM not in call.case.inputs.tensors or type(parameter.data) is not Tensor:
                self._copies[call, PARAM] = parameter.detach().clone()
        ids = {call: id(each) for call, each in parameters.items()}
        self._open = (
            OptimizerStep(type(optimizer), _template(optimizer, tensors), Generators.now(), ids, {}),
            parameters,
        )

    @torch.no_grad()
    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._depth -= 1
        if self._depth or self._open is None:
            return
        (step, parameters), self._open = self._open, None
        self.steps += [step] if parameters else []
        is_replayed = any(map(_has_other_tensors_than_old, parameters))
        for call, parameter in parameters.items():
            state = _state(optimizer, parameter)
            step.left[call] = _digests({PARAM: parameter, **torch_tensors(state)})
            if call.old is None or not is_replayed:
                before = self._copies.pop((call, PARAM), None)
                before = self._own(call, PARAM) if before is None else before
                self._store.put_opened(call.case, call.results, _results(parameter, before, state))
        self._copies.clear()
        if is_replayed:
            self._replay(step, has_hooks=len(self._last_hooks[optimizer].hooks_dict_ref() or ()) > 1)

    def _own(self, call: ModuleCall, name: str) -> Tensor:
        entry = call.case.inputs.tensors[name]
        return self._store.load(entry, torch.device(entry.device or "cpu"))

    def _olds(self, call: ModuleCall, name: str) -> Tensor:
        """Return old's input in the place of new's. An optimizer that keeps other state than old's keeps its own."""
        own, entry = self._own(call, name), call.old.inputs.tensors.get(name) if call.old else None
        if self._old is None or entry is None or tuple(entry.shape) != own.shape:
            return own
        olds = load(entry, self._old, own.device)
        return own.copy_(olds) if own.layout == olds.layout == torch.strided else olds.to(own.dtype)

    def _replay(self, step: OptimizerStep, *, has_hooks: bool) -> None:
        """Make the step on old's tensors. The user's hooks would reach the real weights, so they do not run."""
        replayed = [call for call in step.calls if call.old]
        try:
            if isinstance(step.attributes, Exception):
                _skip(replayed, f"the optimizer cannot be copied ({step.attributes})")
            elif has_hooks and any(
                _digests(left) != step.left[call] for call, _, left in step.again(self._own)
            ):
                _skip(replayed, "a hook on the optimizer changes what its step does")
            else:
                for call, results, _ in step.again(self._olds):
                    if call.old:
                        self._store.put_opened(call.case, call.results, results)
        except NumdiffError:
            raise
        except Exception as error:
            message = f"when its step was replayed on old's gradients: {type(error).__name__}: {error}"
            for call in replayed:
                call.case.backends[""] = Run(failure=Failure("exception", message))
        for call in () if self._has_olds_data() else step.calls:
            call.case.inputs.tensors.clear()  # They came from other data, so they say nothing.

    def mark_stepped(self, calls: Iterable[ModuleCall], *, sharded: bool) -> None:
        """Mark the weights and the state that calls were given just as a step left them.

        A module may see a weight whole while the optimizer sees a shard of it. Those are matched by name.
        """
        left = {call: digests for step in self.steps for call, digests in step.left.items()}
        digests: set[str | None] = set()
        names: set[str] = set()
        for call in calls:
            tensors = call.case.inputs.tensors
            for name, entry in tensors.items():
                by_name = sharded and f"{call.case.kernel}{name.removeprefix(PARAM)}" in names
                if role(name) in (PARAM, STATE) and (entry.digest in digests or by_name):
                    tensors[name] = replace(entry, stepped=True)
            if call in left:
                digests.update(left[call].values())
                names.add(call.case.kernel)


def _has_other_tensors_than_old(call: ModuleCall) -> bool:
    olds = call.old.inputs.tensors if call.old else {}
    return any(
        name in olds and olds[name].digest != each.digest for name, each in call.case.inputs.tensors.items()
    )


def _digests(tensors: Mapping[str, Tensor]) -> dict[str, str | None]:
    return {name: fingerprint(each) for name, each in tensors.items()}


def _skip(calls: Iterable[ModuleCall], reason: str) -> None:
    for call in calls:
        call.case.backends[""] = Run(skipped=reason)


def _state(optimizer: Optimizer, parameter: Tensor) -> Leaves:
    return open_objects(flatten({STATE: optimizer.state.get(parameter, {})}))


def _results(after: Tensor, before: Tensor, state: Leaves) -> Leaves:
    """Return a step's results. The update is exact, since it is taken in a type that is wider than half precision."""
    wide = torch.promote_types(after.dtype, torch.float32)

    def renamed(leaves: Mapping[str, Any]) -> dict[str, Any]:
        return {f"{MUTATED}.{name}": each for name, each in leaves.items()}

    update = after.detach().to(wide) - before.to(wide)
    return Leaves({UPDATE: update, **renamed(state.tensors)}, renamed(state.values), renamed(state.objects))


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a group's settings. Each number is a float, whether it was given as 0, as 0.0 or as a tensor."""
    leaves = flatten({SETTING: {key: each for key, each in group.items() if key not in _NO_SETTINGS}})
    numbers = {name: each.item() for name, each in torch_tensors(leaves).items() if each.numel() == 1}
    return {
        name: float(each) if type(each) is int else each for name, each in (leaves.values | numbers).items()
    }


def _like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """Return a gradient with its parameter's strides, which a fused optimizer takes for granted."""
    return torch.empty_like(parameter).copy_(gradient) if gradient.layout == torch.strided else gradient


def _template(optimizer: Optimizer, tensors: Mapping[str, Tensor]) -> ArgTemplate | Exception:
    """Return a copy of an optimizer's attributes with empty stand-ins for these tensors, and without its hooks."""
    attributes: dict[str, Any] = {
        name: OrderedDict() if isinstance(each, OrderedDict) and name.endswith("_hooks") else each
        for name, each in vars(optimizer).items()
        if name not in ("step", "grad_scale", "found_inf")  # A scheduler's ``step`` calls the real optimizer.
    }
    stand_ins = {name: torch.empty(0) for name in tensors}
    try:
        value = copy.deepcopy(attributes, {id(tensors[name]): each for name, each in stand_ins.items()})
    except Exception as error:  # It holds a handle of some kind.
        return error
    return ArgTemplate(value, stand_ins, {})
