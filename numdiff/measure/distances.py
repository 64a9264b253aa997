"""How far apart two values are: exactly between integers, and in representable values between floats."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numdiff.dtypes import DType


def integer_distance(old: NDArray[Any], new: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """``|new - old|`` exactly, and where new is the greater."""
    common = np.result_type(old, new, np.uint8)
    if common.kind == "f":  # uint64 against a signed type: only Python's integers hold the difference.
        difference = new.astype(object) - old.astype(object)
        return np.abs(difference), difference > 0
    old, new = old.astype(common), new.astype(common)
    return np.maximum(old, new).astype(np.uint64) - np.minimum(old, new).astype(np.uint64), new > old


def ulp_distance(
    old: NDArray[Any], new: NDArray[Any], dtype: DType
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """The steps of ``dtype`` between finite float64 values, and where new is the greater."""
    first, second = _ordinals(old, dtype), _ordinals(new, dtype)
    # The subtraction may wrap, but never by more than an unsigned view undoes.
    return (np.maximum(first, second) - np.minimum(first, second)).view(np.uint64), second > first


def _ordinals(values: NDArray[np.float64], dtype: DType) -> NDArray[np.int64]:
    """Each value's place among those of ``dtype``, counted from 0; a finer value takes the nearest."""
    # With the smallest normal values aligned, float64's bits are the type's, followed by more fraction.
    shift = 52 - dtype.mantissa
    aligned = np.abs(values) * 2.0 ** (-1022 - dtype.min_exponent)
    places = (aligned.view(np.int64) + (1 << shift >> 1)) >> shift
    sign = values.view(np.int64) >> 63
    return (places ^ sign) - sign
