"""A dispatch mode that computes each operator in float64, and rounds its results at random to their own dtypes.

The method is known as Monte Carlo arithmetic. An operator whose results are exact, such as a copy or a maximum, is
left alone. Any other gets two errors, each multiplied by the run's *amplitude*:

- The difference between PyTorch's own result and the true one, with a random sign. It can shift a whole row at once.
  The true one is computed from operands that have moved a little, which stands for the roundings inside the
  operator that another implementation may make.
- A random rounding. Equal values round alike, so ties survive.
"""

import math
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from numdiff.capture.noise.operands import (
    FLOATS,
    DispatchedCall,
    at_most_single,
    has_subclass,
    is_rounded,
    leaves,
    parts_of,
    widened,
)
from numdiff.compat.torch_private import UntracedDispatchMode

# Library functions in float32 and float64 are a few last places off, and no fault is nearly as small as this.
_WIDE_ROUNDING = 16
# The standard deviation of an operand's relative error, in roundings. One real rounding has 0.21.
_OPERAND_ERROR = 0.15
# A sum in float32 or float64 rounds every partial sum, so its terms get so many times as much.
_ACCUMULATED = 8
# The weights of PyTorch's own error and of the random one. At an amplitude of 1, they add up to one rounding.
_OWN_SHARE = _RANDOM_SHARE = 0.7
# That error is noise only up to so many times what moved operands and one rounding explain, in RMS
# and at its largest. Beyond that it is a fault.
_MOST_OWN_RMS, _MOST_OWN_PEAK = 16, 32
_TF32_ROUNDING = 2.0**-9  # Tensor cores truncate to 10 bits.

_EXPONENT_BITS, _MULTIPLIER = 0x7FF << 52, 0x2545F4914F6CDD1D
_UNIFORM = math.sqrt(12)  # The width of a uniform distribution whose standard deviation is 1.


class CannotMeasure(Exception):
    """The noise of some code cannot be measured. The message says why."""


class NeedsOwnKernels(CannotMeasure):
    """An operator cannot be perturbed. If it is cuDNN's or oneDNN's, PyTorch's own operators can do its work."""


Range = tuple[float, float]


class _Written(NamedTuple):
    """A tensor that an inexact call writes."""

    place: int  # Among the leaves of the call's results and then of its arguments.
    own_error: float  # PyTorch's own error counts as noise up to this size.
    range: Range


class _Examined(NamedTuple):
    """What the first run found of one call. If it is exact, nothing counts as written."""

    written: Sequence[_Written] = ()
    operands: Sequence[Range] = ()  # For each leaf of its arguments.


@dataclass
class Operators:
    """What is known of the calls that some code makes. All of its runs share this."""

    spend: Callable[
        [Any, list[Tensor]], None
    ]  # It is told of each new call, and may raise ``CannotMeasure``.
    tf32: Collection[str] = ()  # Which of "matmul" and "convolution" may compute in TF32.
    dtype: torch.dtype | None = None  # That of all the code's results, if they have one in common.
    examined: dict[tuple[int, Any], _Examined] = field(default_factory=dict)  # By a call's place in a run.


def rounding_unit(dtype: torch.dtype) -> float:
    """Return the relative size of one rounding of a dtype, as the noise runs make it."""
    info = torch.finfo(dtype)
    return info.eps * (_WIDE_ROUNDING if info.bits >= 32 else 1)


def operand_error(dtype: torch.dtype, *, tf32: bool) -> float:
    """Return the standard deviation of the relative error that the terms of a sum get in float32 or float64."""
    return _OPERAND_ERROR * (_TF32_ROUNDING if tf32 else _ACCUMULATED * rounding_unit(dtype))


class RandomRounding(UntracedDispatchMode):
    """One run. It may be entered several times, for a forward and a backward pass."""

    def __init__(self, operators: Operators, seed: int, amplitude: float) -> None:
        super().__init__()
        self._operators, self._amplitude, self._calls = operators, amplitude, 0
        self._random = random.Random(seed)
        self._operand_key, self._result_key = self._random.getrandbits(62), self._random.getrandbits(62)
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = DispatchedCall(operator, args, kwargs or {})
        if has_subclass(types):
            return NotImplemented
        if not _computes(call):
            return call.run()
        self._calls += 1
        examined, key = self._operators.examined, (self._calls, operator)
        if key not in examined:
            examined[key] = self._examine(call)
        written, operands = examined[key]
        # This comes first, since the call may change its operands.
        wide = _in_float64(self._moved(call, operands)) if written else []
        returned = call.run()
        tensors = leaves(returned) + call.arguments() if written else []
        for each in written:
            own, true = tensors[each.place], wide[each.place]
            if _fits(own, true):
                self._round(parts_of(own), parts_of(true).double(), each)
            elif (own.shape, own.dtype) == (true.shape, true.dtype):
                own.copy_(true)  # Such as pivots, which belong to the values.
        return returned

    def _examine(self, call: DispatchedCall) -> _Examined:
        """Find out whether a call is exact. float64 has no wider type to tell that, so it is examined in float32."""
        narrow = call.map(at_most_single)
        exact, own = _in_float64(narrow.map(widened)), _leaves_after(narrow.map(_copy))
        self._operators.spend(call.operator, [each for each in own if isinstance(each, Tensor)])
        places = list(_written(narrow.arguments(), own, exact))
        inexact = any(_fits(own[at], exact[at]) and _differs(own[at], exact[at]) for at in places)
        if not (inexact or _casts_up(call, self._operators.dtype)):
            return _Examined()
        operands = list(map(_range_of, call.arguments()))
        moved = _in_float64(self._moved(narrow, operands))
        written = [
            _Written(at, _own_error_bound(own[at], exact[at], moved[at]), _range_of(own[at])) for at in places
        ]
        return _Examined(written, operands)

    def _moved(self, call: DispatchedCall, ranges: Sequence[Range]) -> DispatchedCall:
        """Return the call on float64 copies of its operands, each of which is moved a little within its range."""
        wide, name = call.map(widened), call.operator.name().partition(".")[0]
        for operand, copy, (low, high) in zip(call.arguments(), wide.arguments(), ranges, strict=False):
            if not is_rounded(operand) or operand.layout != torch.strided:
                continue
            values, size = parts_of(copy), rounding_unit(operand.dtype)
            if torch.Tag.pointwise in call.operator.tags or "copy" in name:
                chance = _chance_by_value(values, self._operand_key)
            else:
                chance = self._chance_by_place(values)
                size *= _ACCUMULATED if torch.finfo(operand.dtype).bits >= 32 else 1
                size = _TF32_ROUNDING if self._uses_tf32(name, operand) else size
            values.mul_(chance.mul_(_UNIFORM * _OPERAND_ERROR * size).add_(1))
            if high == 1:
                values.clamp_(low, high)
        return wide

    def _uses_tf32(self, name: str, operand: Tensor) -> bool:
        kind = "convolution" if "convolution" in name else "matmul" if name.endswith("mm") else None
        return operand.is_cuda and operand.dtype.to_real() == torch.float32 and kind in self._operators.tf32

    def _chance_by_place(self, values: Tensor) -> Tensor:
        """Return a number between -1/2 and 1/2 for each element. torch's own generators are not touched."""
        if values.device not in self._generators:
            self._generators[values.device] = torch.Generator(values.device).manual_seed(self._operand_key)
        drawn = torch.empty(values.shape, device=values.device, dtype=torch.float32)
        return drawn.uniform_(-0.5, 0.5, generator=self._generators[values.device]).double()

    def _round(self, own: Tensor, true: Tensor, written: _Written) -> None:
        """Replace PyTorch's result by the true values with this run's errors, where it is inexact and finite."""
        info = torch.finfo(own.dtype)
        own_error = own.to(torch.float64, copy=True).sub_(true).nan_to_num_(0, 0, 0)
        moves = own_error.bool()
        multiple = self._amplitude * _OWN_SHARE * self._random.choice((-1, 1))
        moved = torch.add(true, own_error.clamp_(-written.own_error, written.own_error), alpha=multiple)
        spacing = (true.view(torch.int64) & _EXPONENT_BITS).view(torch.float64).clamp_(min=info.tiny)
        chance = _chance_by_value(true, self._result_key)
        moved.addcmul_(chance, spacing, value=self._amplitude * _RANDOM_SHARE * rounding_unit(own.dtype))
        moved.clamp_(max(written.range[0], -info.max), min(written.range[1], info.max))
        own.copy_(torch.where(moves, moved.to(own.dtype), own))


def _leaves_after(call: DispatchedCall) -> list[Any]:
    """Make a call, and return the leaves of its results and then of its arguments."""
    return leaves(call.run()) + call.arguments()


def _in_float64(wide: DispatchedCall) -> list[Any]:
    try:
        return _leaves_after(wide)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        why = str(error).partition("\n")[0]
        raise NeedsOwnKernels(f"{wide.operator.name()} does not run in float64: {why}") from None


def _computes(call: DispatchedCall) -> bool:
    """Return whether a call may round. Raises ``CannotMeasure`` if it may do so out of this mode's reach."""
    operator, name = call.operator, call.operator.name()
    if operator.is_view or torch.Tag.inplace_view in operator.tags or "empty" in name:
        return False
    if not any(map(is_rounded, call.arguments())) and not _casts(call):
        return False
    if operator.namespace not in ("aten", "prims"):
        raise CannotMeasure(f"it calls {name}, which is not one of PyTorch's own operators")
    if "scaled_dot_product" in name:
        raise CannotMeasure(f"it asks for {name}, which hides the roundings of a whole attention")
    if "rnn" in name:
        raise NeedsOwnKernels(f"{name} hides a whole recurrent network")
    return torch.Tag.nondeterministic_seeded not in operator.tags


def _written(arguments: list[Any], own: list[Any], exact: list[Any]) -> Iterator[int]:
    """Yield the places of a call's results, and of the arguments that it changed without returning them.

    The arguments are compared, since a schema need not declare the change: a batch norm's does not.
    """
    results = len(own) - len(arguments)
    yield from (place for place in range(results) if isinstance(own[place], Tensor))
    for place, before in enumerate(arguments, results):
        returned = any(own[place] is each for each in own[:results])
        if not returned and _fits(before, exact[place]) and _differs(before, exact[place]):
            yield place


def _casts(call: DispatchedCall) -> bool:
    dtype = call.kwargs.get("dtype")
    return dtype is not None and dtype.to_real() in FLOATS


def _casts_up(call: DispatchedCall, dtype: torch.dtype | None) -> bool:
    """Return whether a call widens real values from ``dtype``.

    That is exact, but it counts as a rounding: another implementation need not keep every step that follows wide.
    """
    if call.operator.name() != "aten::_to_copy" or call.args[0].dtype != dtype or not _casts(call):
        return False
    values = call.args[0]
    wider = call.kwargs["dtype"].itemsize > values.itemsize
    return wider and values.layout == torch.strided and _differs(parts_of(values).round(), parts_of(values))


def _fits(own: Any, true: Any) -> bool:
    """Return whether a result is one that rounding applies to, and can be overwritten."""
    if not (is_rounded(own) and is_rounded(true)) or own.layout != torch.strided:
        return False
    return own.shape == true.shape and own.numel() > 0


def _differs(own: Tensor, true: Tensor) -> bool:
    return bool(((own != true) & ~true.isnan()).any())


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _range_of(value: Any) -> Range:
    """Return the range that a tensor's values must keep, so that a probability, a cosine or a variance stays one."""
    if not _fits(value, value):
        return -math.inf, math.inf
    least, most = torch.stack(parts_of(value).aminmax()).tolist()
    high = 1 if least >= -1 and most <= 1 else math.inf
    return 0 if 0 <= least < most else -high, high


def _chance_by_value(values: Tensor, key: int) -> Tensor:
    """Return a number between -1/2 and 1/2 for each float64 value, from a hash of its bits."""
    mixed = (values.view(torch.int64) ^ key).mul_(_MULTIPLIER)
    return mixed.bitwise_xor_(mixed >> 29).mul_(_MULTIPLIER).double().mul_(2.0**-64)


def _own_error_bound(own: Any, exact: Any, moved: Any) -> float:
    """Return how large PyTorch's own error in a result may be and still count as noise. It is 0 if it is a fault."""
    if not _fits(own, exact):
        return 0.0
    error, explained = (
        parts_of(each.to(exact.dtype) - exact).nan_to_num_(0, 0, 0).abs_()
        for each in (own, moved.to(own.dtype))
    )
    bound = _MOST_OWN_PEAK * explained.max()
    return float(bound * ((error.max() <= bound) & (error.norm() <= _MOST_OWN_RMS * explained.norm())))
