"""Computing a tensor's minimum, maximum, mean and standard deviation, in one pass and bounded memory."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import Array, device_bytes
from numdiff.dtypes import decode
from numdiff.snapshot.manifest import Summary

_WINDOW = 1 << 21  # Elements read at a time.
_BLOCK = 1 << 17  # Elements worked on at a time: their float64 copy stays in the cache.
_ON_DEVICE = ("float64", "float32", "float16", "bfloat16")


class _Moments(NamedTuple):
    """The moments of one block's finite elements. ``mean`` and ``spread`` are in units of ``2 ** exponent``."""

    size: int
    min: Any
    max: Any
    exponent: int
    mean: float
    spread: float  # The sum of squared distances from the mean.


def summarise(array: Array) -> Summary:
    """Return an array's summary. The standard deviation is that of a sample, as ``torch.std`` gives it."""
    if (resident := device_bytes(array)) is not None and array.dtype.name in _ON_DEVICE:
        return summarise_on_device(resident, array.dtype.name)
    moments, nan, inf = [], 0, 0
    step = _BLOCK * array.dtype.bits // 8
    for start in range(0, array.size, _WINDOW):
        window = array.raw(start, min(start + _WINDOW, array.size))
        for position in range(0, window.size, step):
            values = _real(decode(window[position : position + step], array.dtype))
            least, most = values.min().item(), values.max().item()
            if not (math.isfinite(least) and math.isfinite(most)):
                nan += int(np.isnan(values).sum())
                inf += int(np.isinf(values).sum())
                values = values[np.isfinite(values)]
                least, most = (values.min().item(), values.max().item()) if values.size else (0, 0)
            if values.size:
                moments.append(_moments(values, least, most))
    return _combine(moments, nan, inf) if moments else Summary(nan=nan, inf=inf)


def summarise_on_device(raw: Any, dtype_name: str) -> Summary:
    """Return the summary of a torch tensor of bytes, computed on the device that holds it."""
    import torch

    moments, nan, inf = [], 0, 0
    for window in raw.view(getattr(torch, dtype_name)).split(8 * _WINDOW):
        values = window[window.isfinite()].double()
        if values.numel() < window.numel():
            nan, inf = nan + int(window.isnan().sum()), inf + int(window.isinf().sum())
        if values.numel():
            least, most = (each.item() for each in values.aminmax())
            exponent = max(math.frexp(max(-least, most))[1], -1000)
            variance, mean = torch.var_mean(values * 2.0**-exponent, correction=0)
            moments.append(
                _Moments(len(values), least, most, exponent, mean.item(), variance.item() * len(values))
            )
    return _combine(moments, nan, inf) if moments else Summary(nan=nan, inf=inf)


def _real(values: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        if values.dtype.kind == "c":
            return np.abs(values.astype(np.complex128))
        if values.dtype == np.float16:  # NumPy reduces half precision one element at a time.
            return values.astype(np.float32)
        return values.view(np.uint8) if values.dtype == np.bool_ else values


def _moments(values: NDArray[Any], least: Any, most: Any) -> _Moments:
    wide = values.astype(np.float64)
    exponent = 0
    if values.dtype == np.float64:  # Only its squares can leave float64's range.
        exponent = math.frexp(max(-least, most, 5e-324))[1]
        np.ldexp(wide, -exponent, out=wide)
    mean = float(wide.mean())
    wide -= mean
    return _Moments(wide.size, least, most, exponent, mean, float(np.einsum("i,i->", wide, wide)))


def _combine(blocks: list[_Moments], nan: int, inf: int) -> Summary:
    size, exponent = sum(block.size for block in blocks), max(block.exponent for block in blocks)
    means = [math.ldexp(block.mean, block.exponent - exponent) for block in blocks]
    mean = math.fsum(each * block.size for each, block in zip(means, blocks, strict=True)) / size
    spread = math.fsum(
        math.ldexp(block.spread, 2 * (block.exponent - exponent)) + block.size * (each - mean) ** 2
        for each, block in zip(means, blocks, strict=True)
    )
    std = _ldexp(math.sqrt(spread / (size - 1)), exponent) if size > 1 else None
    least, most = min(block.min for block in blocks), max(block.max for block in blocks)
    return Summary(least, most, _ldexp(mean, exponent), std, nan, inf)


def _ldexp(value: float, exponent: int) -> float:
    try:
        return math.ldexp(value, exponent)
    except OverflowError:
        return math.copysign(sys.float_info.max, value)
