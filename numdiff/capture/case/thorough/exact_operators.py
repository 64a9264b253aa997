"""A dispatch mode in which every operator is as right as its result's dtype allows.

Each operator is computed on contiguous float64 copies of its operands, and the result is rounded once. What is still
wrong in such a run is the doing of the code that calls the operators, and of its dtypes. It is no operator's fault.
"""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from numdiff.capture.case.thorough.editing import INTEGERS
from numdiff.capture.noise.operands import (
    FLOATS,
    DispatchedCall,
    has_subclass,
    is_rounded,
    name_of,
    tensors_in,
    widened,
)
from numdiff.compat.torch_private import UntracedDispatchMode, storage_id

# These only copy or make values.
_COPYING = re.compile(r"_to_copy|clone|copy|fill|zero|masked_fill|.*_like|new_.*|lift_fresh.*")
# These move or choose values, or subtract the largest first. No order of their work can overflow.
_OF_ANY_RANGE = re.compile(
    r"(a|arg|cum)?(max|min)|aminmax|(adaptive_)?max_pool.*|sort|topk|kthvalue|(nan)?median|cat|stack|index|gather"
    r"|index_select|take|embedding|flip|roll|repeat|tri[lu]|.*pad.*|.*softmax|log(cum)?sumexp|any|all|.*_copy"
    r"|_local_scalar_dense|(select|slice)_(scatter|backward)"
)
# Which of several equal values these return the index of is not specified. Each has the place of its ``dim``.
_ANY_OF_EQUALS = {"topk": 2, "sort": 1, "kthvalue": 2, "median": 1, "nanmedian": 1, "mode": 1}
# On integers these may overflow, which their float64 results show.
INTEGER_ARITHMETIC = {
    "add",
    "sub",
    "rsub",
    "mul",
    "neg",
    "sum",
    "cumsum",
    "mm",
    "bmm",
    "mv",
    "dot",
    "_to_copy",
    "copy",
}
_READS_STORAGE = re.compile(r".*(empty|as_strided|resize|set_to|storage).*|set")
_WORK_OF_A_CALL = 1 << 14  # In elements. It keeps a Python loop from running along a very long axis.


class OutOfRange(Exception):
    """An operator got values on which correct implementations of it may differ."""


def is_pointwise(operator: Any) -> bool:
    """Return whether each element of an operator's result depends on one element of each operand."""
    return torch.Tag.pointwise in operator.tags or bool(_COPYING.fullmatch(name_of(operator)))


def safe_range(dtype: torch.dtype) -> tuple[float, float]:
    """Return the magnitudes whose fourth power fits the type that sums of this dtype are kept in.

    A variance squares its operand, and the gradient of a norm cubes the root of that.
    """
    info = torch.finfo(torch.promote_types(dtype, torch.float32))
    return info.tiny**0.25, info.max**0.25


def magnitude(values: Tensor) -> float:
    """Return the largest finite magnitude among some values."""
    return float(values.detach().abs().nan_to_num(0, 0, 0).max()) if values.numel() else 0.0


class ExactOperators(UntracedDispatchMode):
    """One run. Given ``tolerated``, it raises ``OutOfRange`` for any operator whose name is not among those.

    If ``shaken``, the terms of each sum move by one rounding, so that a result which depends on their order changes.
    """

    def __init__(self, tolerated: Collection[str] | None = None, *, shaken: bool = False) -> None:
        super().__init__()
        self._tolerated, self._shaken = tolerated, shaken
        self.operators: set[Any] = set()  # Those that got floating-point values, apart from views.
        self.integer_operators: set[Any] = set()  # Those that got none.
        self.out_of_range: set[str] = set()
        self.overwrites_operand = False  # Some call's ``out`` lay in the memory of one of its operands.
        self.work = 0  # Of all operators, in elements that are read or written.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_subclass(types):
            return NotImplemented
        kwargs = kwargs or {}
        call = DispatchedCall(operator, args, kwargs)
        operands = tensors_in(call.arguments())
        if not (operands and _computes(operator)):
            return call.run()
        floats = list(filter(is_rounded, operands))
        (self.operators if floats else self.integer_operators).add(operator)
        if not all(map(_is_dense, operands)):
            return call.run()
        # Attention has this tag for its dropout, which is seldom on.
        if torch.Tag.nondeterministic_seeded in operator.tags and not is_attention(operator):
            self.work += _work(operator, operands, [])
            return call.run()
        outs = set(map(storage_id, tensors_in(kwargs.get("out"))))
        self.overwrites_operand |= not outs.isdisjoint(map(storage_id, tensors_in(args)))
        # This comes first, since the call may change its operands.
        exact = _exact_results(call, shaken=self._shaken and _accumulates(operator))
        fits = _fits(operator, [each for each in floats if each is not kwargs.get("out")], kwargs)
        fits &= not (floats and self._has_coarse_scores(operator, floats))
        fits &= bool(floats) or not _wraps(call, exact)
        # A sum of infinities depends on how it is made, so PyTorch's own way counts.
        own_counts = not is_pointwise(operator) and not all(each.isfinite().all() for each in floats)
        returned = call.run()
        for own, true in zip(tensors_in(returned), exact, strict=False):
            # Bytes may be a workspace.
            if _is_dense(own) and own.shape == true.shape and own.dtype != torch.uint8:
                # The later results are statistics for the backward pass, which shows whether they suffice.
                fits &= not (true is exact[0] and _accumulates(operator) and _overflows(true, own.dtype))
                if not own_counts or "out" in kwargs:
                    own.copy_(true)
        self.work += _work(operator, operands, exact)
        if not fits:
            self.out_of_range.add(name_of(operator))
            if self._tolerated is not None and name_of(operator) not in self._tolerated:
                raise OutOfRange(name_of(operator))
        return returned

    def _has_coarse_scores(self, operator: Any, floats: list[Tensor]) -> bool:
        """Return whether attention's scores are so large that they are known to only half of their bits.

        A fused kernel scales a score in one way for its row's maximum and in another for the exponential.
        """
        if is_attention(operator):
            largest = magnitude(floats[0]) * magnitude(floats[1])
        elif "softmax" in name_of(operator) and any(name_of(each).endswith("mm") for each in self.operators):
            largest = magnitude(floats[0].clamp(min=0))
        else:
            return False
        return largest > _sum_rounding(floats[0].dtype) ** -0.5


def _sum_rounding(dtype: torch.dtype) -> float:
    return torch.finfo(torch.promote_types(dtype, torch.float32)).eps


def is_attention(operator: Any) -> bool:
    """Return whether an operator is one of PyTorch's fused attentions."""
    return operator.namespace == "aten" and "attention" in name_of(operator)


def _work(operator: Any, operands: list[Tensor], results: list[Tensor]) -> int:
    """Estimate what a call costs. Some compute a score for each pair of rows or classes, and return none of them."""
    has_pairs = is_attention(operator) or name_of(operator) == "multilabel_margin_loss_forward"
    scores = operands[0].numel() * max(operands[1].shape, default=1) if has_pairs else 0
    return _WORK_OF_A_CALL + scores + sum(each.numel() for each in (*operands, *results))


def _computes(operator: Any) -> bool:
    is_view = (
        operator.is_view or torch.Tag.inplace_view in operator.tags or name_of(operator) == "_unsafe_view"
    )
    return not is_view and not _READS_STORAGE.fullmatch(name_of(operator))


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)


def _accumulates(operator: Any) -> bool:
    return not (is_pointwise(operator) or _OF_ANY_RANGE.fullmatch(name_of(operator)))


def _fits(operator: Any, floats: list[Tensor], kwargs: Any) -> bool:
    """Return whether an operator's floating-point operands are such that all correct implementations agree."""
    dtype = kwargs.get("dtype")
    casts = name_of(operator) == "_to_copy" and floats and not floats[0].is_complex()
    # What an integer becomes is undefined out of its range, and an 8-bit float may saturate or not.
    if casts and dtype is not None and dtype.to_real() not in (*FLOATS, torch.bool):
        return _holds(dtype, floats[0].double())
    if not _accumulates(operator):
        return True
    sizes = ((magnitude(each), *safe_range(each.dtype.to_real())) for each in floats)
    return all(size == 0 or low <= size <= high for size, low, high in sizes)


def _holds(dtype: torch.dtype, values: Tensor) -> bool:
    """Return whether float64 values are within the range of a dtype."""
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return bool(((values > info.min - 1.0) & (values < info.max + 1.0)).all())


def _wraps(call: DispatchedCall, results: list[Tensor]) -> bool:
    """Return whether an operator on integers has a result that its dtype cannot hold."""
    if name_of(call.operator) not in INTEGER_ARITHMETIC or not results or results[0].dtype not in INTEGERS:
        return False

    def as_float(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(torch.float64, copy=True)
        return torch.float64 if isinstance(value, torch.dtype) else value

    return not _holds(results[0].dtype, call.map(as_float).run())


def _overflows(true: Tensor, dtype: torch.dtype) -> bool:
    """Return whether a sum is so near the end of its dtype's range that another order of its terms could pass it."""
    return dtype in FLOATS and torch.finfo(dtype).max / 2 < magnitude(true)


def _exact_results(call: DispatchedCall, *, shaken: bool) -> list[Tensor]:
    """Return an operator's results from float64 copies of its operands, or [] if it does not run on those."""
    wide = call.map(_shaken if shaken else _widened)
    try:
        if name_of(wide.operator) in _ANY_OF_EQUALS and not wide.kwargs.get("stable") and wide.args[0].dim():
            return _with_other_ties(*wide)
        return tensors_in(wide.run())
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return []


def _with_other_ties(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """Run an operator backwards along its axis, so that a result which depends on the order of equal values changes."""
    place = _ANY_OF_EQUALS[name_of(operator)]
    axis = args[place] if len(args) > place else kwargs.get("dim", -1)
    values, *indices = tensors_in(operator(args[0].flip(axis), *args[1:], **kwargs))
    return [values, *(args[0].shape[axis] - 1 - each for each in indices)]


def _shaken(value: Any) -> Any:
    """Widen an operand, and move each element up or down by one rounding. torch's own generators are not touched.

    A smaller move could be rounded away again, and a sum of a few terms would then seem to be exact.
    """
    wide = _widened(value)
    if not is_rounded(value):
        return wide
    chance = torch.empty(wide.shape, dtype=torch.float64, device=wide.device)
    chance.uniform_(-0.5, 0.5, generator=torch.Generator(wide.device).manual_seed(wide.numel()))
    return wide.mul_(1 + chance.sign_() * _sum_rounding(value.dtype) / 2)


def _widened(value: Any) -> Any:
    return widened(value, torch.contiguous_format)
