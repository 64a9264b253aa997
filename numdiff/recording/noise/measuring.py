"""Measuring how rounding noise grows through a recorded model, within a budget, once the user's block has ended."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from numdiff.capture.noise.measuring import allowed_tf32, plainly, without_compiling
from numdiff.capture.noise.random_rounding import CannotMeasure, NeedsOwnKernels, Operators, RandomRounding
from numdiff.errors import IncompatibleError
from numdiff.recording.call import ModuleCall
from numdiff.recording.choosing import ModuleSelection
from numdiff.recording.noise.isolation import (
    has_hooks,
    keeping_objects,
    keeping_values,
    keeping_variables,
    quietly,
)
from numdiff.recording.noise.products import NoisyProducts
from numdiff.recording.noise.reach import Reach, reach_of
from numdiff.recording.noise.runs import NoiseRun, OuterCall, Shadow
from numdiff.recording.noise.tally import NoiseTally
from numdiff.recording.steps import OptimizerStep
from numdiff.recording.tensor_store import fingerprint
from numdiff.snapshot.ids import OUTPUT, role
from numdiff.snapshot.manifest import Entry, ModelNoise
from numdiff.snapshot.tensors import Store

# The first runs let errors accumulate. In the others each module starts from the recorded values.
TOTAL_RUNS, OWN_RUNS = 3, 2
# The budget for one run of the whole block. It counts work and not time, so that it is the same on every machine.
MOST_OPERATORS = 20_000  # Apart from products.
MOST_ELEMENTS_ON_A_CPU, MOST_ELEMENTS = 1 << 29, 1 << 33  # That those operators read and write.
MOST_RECORDED_ELEMENTS = 1 << 29  # Each run loads or scores them all.

Repeated = OuterCall | OptimizerStep
# Returns a context in which the recorder sends the calls of modules to this run.
Announce = Callable[[NoiseRun], AbstractContextManager[None]]


class _OverBudget(CannotMeasure):
    pass


@dataclass
class _BlockBudget:
    elements: float
    operators: float
    recorded: float

    def spend(self, operator: Any, tensors: list[Tensor]) -> None:
        self.operators -= 1
        self.elements -= sum(each.numel() for each in tensors)
        self._check()

    def admit(self, calls: Sequence[ModuleCall]) -> None:
        """Count what is recorded of these calls, before any of them runs again."""
        self.recorded -= sum({each.digest: math.prod(each.shape) for each in _entries(calls)}.values())
        self._check()

    def _check(self) -> None:
        if min(self.operators, self.elements, self.recorded) < 0:
            raise _OverBudget("the block is over the budget, which noise=True lifts")


@dataclass
class _Plan:
    """What the first run of an outer call found out, for the later ones."""

    operators: Operators
    reach: Reach
    hooks: bool  # The user's hooks change its outputs, so they must run.
    libraries: bool = True


def measure_model_noise(
    repeated: Sequence[Repeated], choice: ModuleSelection, store: Store, announce: Announce, *, limited: bool
) -> str | None:
    """Add the noise to the entries of these calls and steps. Return why some have none, or None if all have it."""
    return _Measurement(repeated, choice, store, announce, limited).run()


class _Measurement:
    def __init__(
        self,
        repeated: Sequence[Repeated],
        choice: ModuleSelection,
        store: Store,
        announce: Announce,
        limited: bool,
    ) -> None:
        self._repeated, self._choice, self._store, self._announce = repeated, choice, store, announce
        devices = {entry.device or "cpu" for each in repeated for entry in _entries(each.calls)}
        self._device = torch.device(max(devices, key=lambda name: name != "cpu", default="cpu"))
        most = MOST_ELEMENTS_ON_A_CPU if self._device.type == "cpu" else MOST_ELEMENTS
        limits = (most, MOST_OPERATORS, MOST_RECORDED_ELEMENTS) if limited else (math.inf,) * 3
        self._budget, self._limited = _BlockBudget(*limits), limited
        self._plans: dict[OuterCall, _Plan] = {}
        self._failed: dict[Repeated, str] = {}

    def run(self) -> str | None:
        typical: dict[str | None, float] = {}
        total, own = NoiseTally(self._store, typical), NoiseTally(self._store, typical)
        for seed in range(TOTAL_RUNS + OWN_RUNS):
            self._run_block(seed, total if seed < TOTAL_RUNS else own)
        calls = (call for each in self._repeated if each not in self._failed for call in each.calls)
        for run in (run for call in calls for run in (call.case.inputs, call.results)):
            for name, entry in run.tensors.items():
                if (found := total.noise(run, name)) is not None:
                    noise = ModelNoise(typical[entry.digest], found, own.noise(run, name))
                    run.tensors[name] = replace(entry, model_noise=noise)
        return next(iter(self._failed.values()), None)

    def _run_block(self, seed: int, tally: NoiseTally) -> None:
        is_own, shadow = seed >= TOTAL_RUNS, Shadow(self._store, set())
        last_use = {
            entry.digest: place
            for place, each in enumerate(() if is_own else self._repeated)
            for call in each.calls
            for entry in call.case.inputs.tensors.values()
        }
        if not is_own:
            steps = (each for each in self._repeated if isinstance(each, OptimizerStep))
            shadow.stepped = {parameter for step in steps for parameter in step.parameters.values()}
        for place, each in enumerate(self._repeated):
            if each in self._failed or (is_own and isinstance(each, OptimizerStep)):
                continue
            shadow.needed = {digest for digest, last in last_use.items() if last > place}
            try:
                if not seed:
                    self._budget.admit(each.calls)
                if isinstance(each, OptimizerStep):
                    shadow.step(each, tally)
                else:
                    self._run_call(each, seed, shadow, tally)
            except IncompatibleError:
                raise
            except _OverBudget as error:
                self._failed |= dict.fromkeys(self._repeated[place:], str(error))
            except Exception as error:  # The user's code may raise anything, and the recording is still good.
                self._failed[each] = _reason(error)
            shadow.values = {key: value for key, value in shadow.values.items() if key in shadow.needed}

    def _run_call(self, outer: OuterCall, seed: int, shadow: Shadow, tally: NoiseTally) -> None:
        if outer not in self._plans:
            self._plans[outer] = self._plan(outer)
        plan = self._plans[outer]
        mode = RandomRounding(plan.operators, seed, 1.0)
        assert outer.call.module is not None
        weights = (each for each in outer.call.module.parameters() if not nn.parameter.is_lazy(each))
        products = NoisyProducts(weights, plan.operators.tf32, seed)

        @contextmanager
        def around() -> Iterator[None]:
            with plainly(mode, libraries=plan.libraries), products:
                yield

        run = NoiseRun(outer, self._choice, shadow, tally, own=seed >= TOTAL_RUNS)
        try:
            with self._isolated(outer, run, plan.reach), run.forward(around, hooks=plan.hooks) as outputs:
                run.backward(outputs, around)
        except NeedsOwnKernels:
            if not plan.libraries:
                raise
            plan.libraries = False
            self._run_call(outer, seed, shadow, tally)

    def _plan(self, outer: OuterCall) -> _Plan:
        assert outer.call.module is not None
        reach = reach_of(outer.call.module, outer.arguments.shared.values())
        if self._limited and (effect := reach.lasting_effect(outer.call.module)):
            raise CannotMeasure(f"the model may {effect}, so it runs again only with noise=True")
        hooks = has_hooks(outer.call.module) and not self._hooks_only_watch(outer, reach)
        if hooks and self._limited:
            raise CannotMeasure("its results may depend on its hooks, which run again only with noise=True")
        dtypes = {each.dtype for each in _entries(outer.calls)}
        half = next((getattr(torch, name) for name in ("bfloat16", "float16") if name in dtypes), None)
        operators = Operators(self._budget.spend, allowed_tf32(self._device), half)
        return _Plan(operators, reach, hooks)

    def _hooks_only_watch(self, outer: OuterCall, reach: Reach) -> bool:
        """Return whether the call gives the recorded outputs without the user's hooks, which then need not run."""
        run = NoiseRun(outer, self._choice, Shadow(self._store, set()), None)
        recorded = {
            name: each.digest for name, each in outer.call.results.tensors.items() if role(name) == OUTPUT
        }
        try:
            with self._isolated(outer, run, reach), run.forward(nullcontext, hooks=False) as outputs:
                found = {name: fingerprint(each) for name, each in outputs.items()}
        except Exception:  # A hook may make a weight or an argument.
            return False
        return bool(found) and found.items() <= recorded.items()

    @contextmanager
    def _isolated(self, outer: OuterCall, run: NoiseRun, reach: Reach) -> Iterator[None]:
        assert outer.call.module is not None
        with ExitStack() as stack:
            stack.enter_context(without_compiling())
            stack.enter_context(quietly())
            stack.enter_context(keeping_variables(reach.variables))
            stack.enter_context(keeping_values(reach.values.values()))
            stack.enter_context(keeping_objects(outer.call.module))
            stack.enter_context(self._announce(run))
            yield


def _entries(calls: Sequence[ModuleCall]) -> Iterator[Entry]:
    for call in calls:
        yield from call.case.inputs.tensors.values()
        yield from call.results.tensors.values()


def _reason(error: Exception) -> str:
    if isinstance(error, CannotMeasure):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "the device ran out of memory"
    said = f"{type(error).__name__}: {error}".partition("\n")[0]
    return f"the code raised an exception when it ran again ({said})"
