"""Trying inputs on a kernel's plain code, to keep only those on which every correct implementation must agree.

A trial runs the plain code twice: in its own dtypes with exact operators, and in float64. If the two differ, the
code's own dtypes explain a wrong result, and the inputs are of no use. No backend's own result takes part in that.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from numdiff.capture import devices
from numdiff.capture.case.forward_backward import BackendCall, PassResult, run_forward_backward
from numdiff.capture.case.inputs import CaseInputs
from numdiff.capture.case.thorough.editing import arguments, copied, values_of
from numdiff.capture.case.thorough.exact_operators import (
    ExactOperators,
    OutOfRange,
    is_attention,
    is_pointwise,
    magnitude,
    safe_range,
)
from numdiff.capture.case.widening import run_in_float64
from numdiff.capture.hooks.triton_launches import TritonActivity, watch_triton
from numdiff.capture.kernel import Kernel, uncompiled
from numdiff.capture.materialize import dense_values
from numdiff.capture.noise.measuring import plainly
from numdiff.capture.noise.operands import FLOATS, name_of
from numdiff.capture.poison import poison_byte
from numdiff.errors import IncompatibleError
from numdiff.snapshot.ids import EAGER, MUTATED

# A result must keep this share of its dtype's bits: 9 of float32's, and 4 of float16's.
_BITS_KEPT = 0.4
# Without measured noise, nothing tells the judge that some inputs are harder, so they must cost next to nothing.
_BITS_KEPT_WITHOUT_NOISE = 0.8
_OVERALL_SHARE = 1 / 4  # Its RMS error may be this share of what one element's may be.
_WORSE = 1.5  # Where the case itself keeps fewer bits, its variation may have so many times its error.


class Distance(NamedTuple):
    """A result's relative errors, each as a multiple of what it may lose."""

    largest: float
    overall: float


EQUAL, _FAR = Distance(0.0, 0.0), Distance(math.inf, math.inf)


@dataclass
class Trial:
    """What the plain code did with some inputs, in its own dtypes and with exact operators."""

    results: dict[str, Tensor]
    mode: ExactOperators
    triton: bool
    random: bool
    inputs: CaseInputs = field(repr=False)  # With the upstream gradients that it used.


class PlainCode:
    """A kernel's plain code, and what it does with the inputs of the case that is to be varied."""

    def __init__(self, base: CaseInputs, device: torch.device, *, backward: bool, noise: bool) -> None:
        self.base, self.device, self.backward, self._noise = base, device, backward, noise
        self._function, self._true_function = _functions(base.task.kernel)
        self._is_watched = device.type != "mps"  # It has no float64.
        with self.rejections():
            self.forward = self.run(base)
            return
        self._is_watched = False  # Some code, such as torch.cond, does not run in a dispatch mode.
        self.forward = self.run(base)

    def run(
        self, inputs: CaseInputs, *, backward: bool = False, screened: bool = False, shaken: bool = True
    ) -> Trial:
        """Run the code with exact operators. If ``screened``, it raises ``OutOfRange`` where the case itself would
        not.
        """
        mode = ExactOperators(self._own(backward).mode.out_of_range if screened else None, shaken=shaken)
        around = mode if self._is_watched else nullcontext()
        call = self._call(self._function, copied(inputs), backward)
        result, launches = PassResult(), TritonActivity()
        with watch_triton(launches):
            run_forward_backward(replace(call, around=lambda stage: plainly(around)), result)
        return Trial(self._tensors(result), mode, launches.triton, result.random, call.inputs)

    def on(self, base: CaseInputs) -> "PlainCode":
        """Return the same code for another case."""
        return PlainCode(base, self.device, backward=self.backward, noise=self._noise)

    def _call(self, function: Callable[..., Any], inputs: CaseInputs, backward: bool) -> BackendCall:
        return BackendCall(function, inputs, self.device, "random" if backward else None, fill=poison_byte)

    def _tensors(self, result: PassResult) -> dict[str, Tensor]:
        entries = result.run.tensors.items()
        return {name: dense_values(result.store.array(entry), self.device) for name, entry in entries}

    def _own(self, backward: bool) -> Trial:
        return self._both_passes if backward else self.forward

    @cached_property
    def _both_passes(self) -> Trial:
        return self.run(self.base, backward=True)

    @property
    def operators(self) -> set[str]:
        """The names of the operators that the forward pass gives floating-point values to."""
        return set(map(name_of, self.forward.mode.operators))

    @property
    def is_opaque(self) -> bool:
        """Whether some of its work is out of sight."""
        others = (each.namespace not in ("aten", "prims") for each in self.forward.mode.operators)
        return self.forward.triton or not self.forward.mode.operators or any(others)

    @property
    def counts_work(self) -> bool:
        """Whether a trial's ``work`` says what the code costs."""
        return self._is_watched and not self.forward.triton

    @property
    def is_pointwise(self) -> bool:
        """Whether it works element by element, so that no input has a structure to keep."""
        return not self.is_opaque and all(map(is_pointwise, self.forward.mode.operators))

    @property
    def written(self) -> list[str]:
        """The arguments that the forward pass changes."""
        return [name for name in arguments(self.base) if f"{MUTATED}.{name}" in self.forward.results]

    def true_results(self, trial: Trial, *, backward: bool = False) -> dict[str, Tensor]:
        """Return the float64 results for a trial's inputs, or {} if there are none."""
        result = PassResult()
        call = replace(self._call(self._true_function, trial.inputs, backward), wide=True)
        with self.rejections(), watch_triton(TritonActivity()):
            run_in_float64(replace(call, around=lambda stage: plainly(nullcontext())), result)
            return self._tensors(result)
        return {}

    def _errors(self, trial: Trial, backward: bool) -> dict[str, Distance]:
        true = {} if trial.triton or trial.random else self.true_results(trial, backward=backward)
        hidden = self.is_opaque or any(map(is_attention, self.forward.mode.operators))
        bits = _BITS_KEPT if self._noise and not hidden else _BITS_KEPT_WITHOUT_NOISE
        return {name: distance(own, true[name], bits) for name, own in trial.results.items() if name in true}

    @cached_property
    def _own_errors(self) -> dict[str, Distance]:
        try:
            return self._errors(self._own(self.backward), self.backward)
        except Exception:  # It has no backward pass.
            return self._errors(self.forward, False)

    def accepts(self, inputs: CaseInputs, *, backward: bool, nan: bool = False, shaken: bool = True) -> bool:
        """Return whether the code gives the true results for these inputs. A new NaN counts only with ``nan``."""
        backward &= self.backward
        if self.is_opaque and not _is_moderate(inputs) and _is_moderate(self.base):
            return False
        with self.rejections():
            trial, own = (
                self.run(inputs, backward=backward, screened=True, shaken=shaken),
                self._own(backward).results,
            )
            if not nan and any(
                _has_nan(each) > _has_nan(own.get(name)) for name, each in trial.results.items()
            ):
                return False
            errors = self._errors(trial, backward)
            return all(
                now <= max(1, _WORSE * usual)
                for name, own_error in self._own_errors.items()
                if name in trial.results
                for now, usual in zip(errors.get(name, _FAR), own_error, strict=True)
            )
        return False

    def rejections(self) -> "_Rejections":
        """Return a context that swallows an exception by which the code rejects some inputs."""
        return _Rejections(self.device)


class _Rejections(suppress):
    """Swallows an exception by which code rejects its inputs, unless the device is of no use after it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(Exception)
        self._device = device

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        if error is None or isinstance(error, OutOfRange):
            return error is not None
        fatal = isinstance(error, IncompatibleError) or not devices.is_usable(self._device)
        return not fatal and bool(super().__exit__(kind, error, traceback))


def _functions(kernel: Kernel) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return the function whose dtypes count, and the one that gives the true values."""
    true = kernel.reference or next(iter(kernel.backends.values()))
    plain = kernel.backends.get(EAGER, true)
    return uncompiled(plain), uncompiled(kernel.reference or plain)


def _has_nan(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype.to_real() in FLOATS and bool(tensor.isnan().any())


def _is_moderate(inputs: CaseInputs) -> bool:
    """Return whether the arguments are within the range that any operator must take."""
    tensors = (values_of(inputs, name) for name in arguments(inputs))
    sizes = ((magnitude(each), *safe_range(each.dtype)) for each in tensors if each.dtype in FLOATS)
    return all(size == 0 or low <= size <= high for size, low, high in sizes)


def distance(own: Tensor, true: Tensor, bits_kept: float = _BITS_KEPT) -> Distance:
    """Return how far a result is from the true values. An unmatched NaN or infinity makes that infinite."""
    if own.shape != true.shape or own.is_complex() != true.is_complex():
        return _FAR
    if own.dtype.to_real() not in FLOATS:
        return EQUAL if torch.equal(own.double(), true.double()) else _FAR
    if own.is_complex():
        if not own.isfinite().all():  # Implementations differ in the other part of such a number.
            return _FAR
        own, true = torch.view_as_real(own), torch.view_as_real(true)
    held, info = true.to(own.dtype), torch.finfo(own.dtype)
    finite = held.isfinite()
    # A mask of ``finfo(dtype).min`` is beyond this dtype in float64.
    same = (own == held) | (own.isnan() & held.isnan()) | (own.abs() == info.max) & held.isinf()
    if not (same | (finite & own.isfinite())).all():
        return _FAR
    own, true = own[finite].double(), true[finite].double()
    if not true.numel():
        return EQUAL
    errors, sizes = (own - true).abs(), true.abs().clamp(min=info.tiny)
    peak, allowed = sizes.max(), info.eps**bits_kept
    largest = (errors / sizes.clamp(min=sizes.median())).max()
    overall = (errors / peak).norm() / (sizes / peak).norm()
    return Distance(float(largest) / allowed, float(overall) / (allowed * _OVERALL_SHARE))
