"""Checking the reference's gradients without autograd, whose float64 run shares any fault in a derivative.

The loss is the sum of each output times its upstream gradient. Its slope along one random direction checks all
elements of a gradient at once. Where the two disagree, the direction is halved until one element is left, and only
that element's own slope counts as evidence.
"""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from numdiff.capture.case.forward_backward import BackendCall, PassResult
from numdiff.capture.case.thorough.editing import owners, values_of, with_values
from numdiff.capture.case.thorough.exact_operators import magnitude
from numdiff.capture.case.thorough.values import is_ordinary, is_symmetric
from numdiff.capture.case.widening import run_in_float64
from numdiff.capture.materialize import dense_values
from numdiff.capture.noise.measuring import plainly
from numdiff.capture.noise.operands import name_of, parts_of, tensors_in
from numdiff.capture.rng import Rng
from numdiff.compat.torch_private import UntracedDispatchMode
from numdiff.snapshot.ids import GRAD, OUTPUT, UPSTREAM, role
from numdiff.snapshot.manifest import Entry, Slope
from numdiff.snapshot.tensors import MemoryStore

_ROUNDINGS = 16  # An output is taken to be off by so many roundings.
_WRONG = 1e-3  # A slope must be off by this share of itself, or of the gradient's RMS, to count.
# With an error bound above this share of one element's term, a direction is split to avoid kinks.
_UNCLEAR = 1e-2
# The most directions that are tried for one gradient, and the most for that reason alone.
_DIRECTIONS, _UNCLEAR_DIRECTIONS = 64, 7
# The gradient of code that uses these is not its slope, by design: it passes straight through a rounding, leaves out
# a padding row, or assumes that the input is symmetric or normalised.
_BY_DESIGN = re.compile(r"round|floor|ceil|trunc|sign|.*(quantize|embedding|cholesky|eigh|ctc_loss).*")
_STOPPING = ("detach", "detach_", "item", "tolist", "data")


class _Operators(UntracedDispatchMode):
    """Finds the coarsest floating-point type that a float64 run rounds to, and the operators of ``_BY_DESIGN``."""

    def __init__(self) -> None:
        super().__init__()
        self.eps, self.by_design = torch.finfo(torch.float64).eps, False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = operator(*args, **(kwargs or {}))
        self.by_design |= bool(_BY_DESIGN.fullmatch(name_of(operator)))
        if any(each.dtype.to_real() == torch.float64 for each in tensors_in(args)):
            inexact = (each for each in tensors_in(returned) if each.is_floating_point() or each.is_complex())
            self.eps = max([self.eps, *(torch.finfo(each.dtype).eps for each in inexact)])
        return returned


class _Stops(TorchFunctionMode):
    """Finds whether code stops a gradient on purpose."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(
            getattr(func, "__self__", None) if func.__name__ == "__get__" else func, "__name__", ""
        )
        if torch.is_grad_enabled() and args:
            self.found |= name in _STOPPING and getattr(args[0], "requires_grad", False)
            self.found |= name.endswith("set_grad_enabled") and args[0] is False
        return func(*args, **(kwargs or {}))


@dataclass
class _Loss:
    """The float64 forward pass, as a function of one input at a time."""

    call: BackendCall
    upstream: dict[str, Tensor]  # By the output's name.
    centre: dict[str, Tensor]
    eps: float

    def slope(self, name: str, values: Tensor, direction: Tensor) -> tuple[float, float]:
        """Return the slope along a direction, and a bound on its error that is wide at a kink."""
        step, changes = self.eps**0.4, []
        # An output that cancels to zero still has the rounding of its terms, which are taken to be about 1.
        rounding = max(magnitude(each) for each in self.upstream.values())
        for distance in (step, -step, step / 2, -step / 2):
            moved = _whole(values + distance * direction, self.call.inputs.run.tensors[name])
            outputs = _outputs(replace(self.call, inputs=with_values(self.call.inputs, {name: moved})))
            change = 0.0
            for output, upstream in self.upstream.items():
                centre, now = self.centre[output], outputs.get(output)
                if now is None or now.shape != centre.shape:
                    return math.nan, math.inf
                differs = now != centre
                change += float(((now - centre) * upstream)[differs].sum())
                rounding = max(rounding, float((centre * upstream)[differs].norm()))
            changes.append(change / distance)
        right, left, near_right, near_left = changes
        far, near = (right + left) / 2, (near_right + near_left) / 2
        # Where the function is smooth, the gap between its one-sided slopes halves with the step.
        kink = abs((right - left) - 2 * (near_right - near_left))
        return near, kink + 4 * abs(far - near) + _ROUNDINGS * self.eps * rounding / step


def _parts(tensor: Tensor) -> Tensor:
    return parts_of(tensor).double().cpu()


def _whole(parts: Tensor, entry: Entry) -> Tensor:
    return torch.view_as_complex(parts) if parts.dim() > len(entry.shape) else parts


def _outputs(call: BackendCall) -> dict[str, Tensor]:
    result = PassResult()
    run_in_float64(call, result)
    entries = ((name, each) for name, each in result.run.tensors.items() if role(name) == OUTPUT)
    return {name: _parts(dense_values(result.store.array(each), call.device)) for name, each in entries}


def with_slopes(reference: Mapping[str, Entry], store: MemoryStore, call: BackendCall) -> dict[str, Entry]:
    """Return the reference's entries, with a ``slope`` on each gradient that finite differences contradict."""
    inputs, found = call.inputs, dict(reference)
    loss = _loss_of(replace(call, wide=True, upstream=None), reference)
    for name, entry in owners(inputs).items() if loss else ():
        gradient = reference.get(f"{GRAD}.{name}")
        if (
            loss
            and gradient
            and gradient.layout == entry.layout == "strided"
            and gradient.shape == entry.shape
        ):
            slope = _contradiction(loss, name, _parts(dense_values(store.array(gradient), call.device)))
            found[f"{GRAD}.{name}"] = replace(gradient, slope=slope)
    return found


def _loss_of(call: BackendCall, reference: Mapping[str, Entry]) -> _Loss | None:
    """Return the loss, or None if its slopes need not be the gradients or cannot be told from rounding."""
    operators, stops = _Operators(), _Stops()

    @contextmanager
    def watched(stage: str) -> Iterator[None]:
        with plainly(operators), stops:
            yield

    plain = replace(call, around=lambda stage: plainly(nullcontext()))
    _outputs(replace(call, around=watched))
    centre, stored = _outputs(plain), call.inputs.run.tensors
    # With ``--mode bwd`` the outputs are not among the entries.
    roots = [
        name
        for name in centre
        if f"{UPSTREAM}.{name}" in stored and (name not in reference or reference[name].requires_grad)
    ]
    upstream = {name: _parts(values_of(call.inputs, f"{UPSTREAM}.{name}")) for name in roots}
    if operators.by_design or stops.found or operators.eps > torch.finfo(torch.float32).eps:
        return None
    # Autograd counts the upstream gradient of a masked output, such as minus infinity, and no slope can.
    if not all(centre[name].isfinite().all() for name in roots):
        return None
    fits = upstream and all(each.shape == centre[name].shape for name, each in upstream.items())
    return _Loss(plain, upstream, centre, operators.eps) if fits else None


def _contradiction(loss: _Loss, name: str, gradient: Tensor) -> Slope | None:
    """Return an element of the gradient that is not the slope, where the forward pass is smooth."""
    own = values_of(loss.call.inputs, name)
    # The gradient of a symmetric matrix is a matter of convention.
    if own.element_size() < 2 or is_symmetric(own):
        return None
    values = _parts(own)
    usable = is_ordinary(torch.view_as_real(own) if own.is_complex() else own) & gradient.isfinite()
    places = usable.flatten().nonzero().flatten()
    if not len(places):
        return None
    rng, gradient = Rng(f"{loss.call.inputs.task.seed}/slopes/{name}"), gradient.where(usable, 0)
    signs = rng.integers(values.shape, high=2) * 2 - 1
    sizes = values.abs().clamp(min=float(values[usable].abs().median()))
    whole = (signs * rng.uniform(values.shape, 0.5, 1, dtype=torch.float64) * sizes).where(usable, 0)
    typical = float((gradient * whole).norm()) / math.sqrt(len(places))
    waiting, unclear = [places], 0
    for _ in range(_DIRECTIONS):
        if not waiting:
            break
        some = waiting.pop()
        direction = torch.zeros_like(whole).put_(some, whole.take(some))
        slope, error = loss.slope(name, values, direction)
        if slope == 0 and len(some) == len(places):  # A step function, whose gradient is a surrogate.
            break
        expected = float((gradient * direction).sum())
        room = _WRONG * (max(abs(slope), typical) if len(some) == 1 else typical)
        if abs(slope - expected) > error + room:
            if len(some) > 1:
                waiting += some.tensor_split(2)
                continue
            # Beside a small element, that step may span many jumps, whose average looks smooth.
            share = float(values.take(some).abs() / sizes.take(some))
            finer, finer_error = loss.slope(name, values, direction * share)
            if abs(finer - expected * share) > finer_error + room * share:
                size, index = float(whole.take(some)), np.unravel_index(int(some), values.shape)
                return Slope(list(map(int, index)), slope / size, (error + room) / abs(size))
        elif (
            len(some) > 1
            and not error <= _UNCLEAR * typical
            and (unclear := unclear + 2) < _UNCLEAR_DIRECTIONS
        ):
            waiting[:0] = some.tensor_split(2)
    return None
