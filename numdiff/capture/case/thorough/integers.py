"""The variation that gives extreme values to integers which are plain numbers, and no indices, lengths or labels."""

import math
import re
from functools import partial

import torch
from torch import Tensor

from numdiff.capture.case.inputs import CaseInputs
from numdiff.capture.case.thorough.editing import INTEGERS, Inapplicable
from numdiff.capture.case.thorough.exact_operators import INTEGER_ARITHMETIC, is_pointwise
from numdiff.capture.case.thorough.sizes import may_be_index
from numdiff.capture.case.thorough.trials import PlainCode
from numdiff.capture.case.thorough.values import PLANTED_SHARE, InputValues, Tensors, is_sorted
from numdiff.capture.noise.operands import name_of

# These are defined for any integers, and cannot overflow unless they get the smallest one, which is never planted.
_FOR_ANY_INTEGERS = re.compile(
    r"eq|ne|[lg][et]|abs|sgn|sign|relu|where|clamp.*|(a|arg|cum|f)?(max|min)|maximum|minimum|aminmax|gcd|div"
    r"|floor_divide|remainder|fmod|(bitwise|logical)_(and|or|xor|not)|any|all|clone|cat|stack|flip|roll|masked_fill"
    r"|(zeros|ones|full)_like"
)
_SHIFTS_BY_A_CONSTANT = ("aten::__rshift__.Scalar", "aten::bitwise_right_shift.Tensor_Scalar")


def with_huge_integers(plain: PlainCode) -> CaseInputs:
    """Return the inputs with integers up to their dtype's largest. Raises ``Inapplicable``."""
    values, mode = InputValues(plain), plain.forward.mode
    is_arithmetic = all(
        each.name() in _SHIFTS_BY_A_CONSTANT
        or name_of(each) in INTEGER_ARITHMETIC
        or _FOR_ANY_INTEGERS.fullmatch(name_of(each))
        for each in mode.integer_operators
    )
    tensors = (*values.all.values(), *plain.forward.results.values())
    has_floats = bool(mode.operators) or any(each.dtype not in (*INTEGERS, torch.bool) for each in tensors)
    if has_floats or plain.forward.triton or not (mode.integer_operators and is_arithmetic):
        raise Inapplicable("the plain code is not integer arithmetic alone")
    pointwise = all(
        each.name() in _SHIFTS_BY_A_CONSTANT or is_pointwise(each) for each in mode.integer_operators
    )
    names = [name for name, each in values.all.items() if _holds_numbers(each, pointwise=pointwise)]
    count = 2 * len(_magnitudes(1))

    def change(number: int, tensors: Tensors) -> Tensors:
        changed = {}
        for name in names:
            own, sign = values.all[name], (1, -1)[number % 2]
            largest = torch.iinfo(own.dtype).max
            if not _has_negatives(own):  # They may be positions, which kernels often hold in an int32.
                largest = min(largest, torch.iinfo(torch.int32).max)
            if sign > 0 or _has_negatives(own):
                where = values.places(name, number, PLANTED_SHARE / count) & (own != 0)
                changed[name] = tensors[name].masked_fill(where, sign * _magnitudes(largest)[number // 2])
        return changed

    return values.choose([partial(change, number) for number in range(count)])


def _magnitudes(largest: int) -> list[int]:
    """Return values that a narrower integer or a float cannot hold, or whose square or double overflows."""
    wanted = [2**15 + 3, 2**24 + 3, 2**32 + 3, 2**53 + 3, math.isqrt(largest) + 3, largest // 4 * 3, largest]
    return [each if each <= largest else largest // 3 for each in wanted]


def _has_negatives(values: Tensor) -> bool:
    """Return whether several negative values occur. One alone may be a mark, such as the -100 that a loss ignores."""
    return len(values[values < 0].unique()) > 1


def _holds_numbers(values: Tensor, *, pointwise: bool) -> bool:
    """Return whether a tensor holds integers that are no mask or offsets, and that a kernel cannot index with."""
    if values.dtype not in INTEGERS or len(values.unique()) <= 2 or is_sorted(values):
        return False
    return pointwise or _has_negatives(values) or not may_be_index(values)
