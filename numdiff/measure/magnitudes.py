"""Counting a tensor's values by magnitude, and viewing only the elements in one range of magnitudes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import Array, Bytes, Floats, device_bytes
from numdiff.dtypes import DType, decode, value_table
from numdiff.measure.threads import in_parallel
from numdiff.measure.tiles import mask_value

_BLOCK, _DEVICE_BLOCK = 1 << 20, 1 << 22  # In values.
_CODES = 1 << 16  # A value is counted by its leading 16 bits.
_LEVEL_BITS = 4  # An octave has 16 levels, which keeps a histogram short.


class Histogram(NamedTuple):
    """Counts of the finite magnitudes. A level is a magnitude rounded down; a complex value counts as two."""

    levels: Floats  # Ascending and above 0.
    counts: NDArray[np.int64]
    zeros: int


def has_nan(dtype: DType) -> bool:
    """Return whether a dtype has a sign, a zero and a NaN, as the functions here require."""
    return dtype.inexact and dtype.bits >= 8 and dtype.mantissa > 0


def histogram(array: Array) -> Histogram:
    """Count every value, on the device that holds the array."""
    part = array.dtype.part
    if (resident := device_bytes(array)) is not None:
        counts = _count_on_device(resident, part)
    else:
        counts = sum(in_parallel(partial(_count_block, array), range(0, array.size, _BLOCK)), np.int64(0))
    levels, level_of = _levels(part)
    return _occupied(levels, np.bincount(level_of, np.asarray(counts)[: level_of.size]).astype(np.int64))


def histogram_of(array: Array, spans: Sequence[tuple[int, int]]) -> Histogram:
    """Count the values in a few short ranges of elements."""
    part = array.dtype.part
    levels, level_of = _levels(part)
    places = level_of.take(_codes(array.gathered(spans), part))
    return _occupied(levels, np.bincount(places, minlength=1))


def _codes(raw: Bytes, part: DType) -> NDArray[Any]:
    words = part.bits // 16
    return raw.view("<u2")[words - 1 :: words] if words else raw


def _count_block(array: Array, start: int) -> Any:
    raw = array.raw(start, min(start + _BLOCK, array.size))
    return np.bincount(_codes(raw, array.dtype.part), minlength=_CODES)


def _count_on_device(raw: Any, part: DType) -> Any:
    import torch

    words = part.bits // 16
    codes = raw.view(torch.int16)[words - 1 :: words] if words else raw
    blocks = (block.int() & (_CODES - 1) for block in codes.split(_DEVICE_BLOCK))
    return reduce(torch.add, (block.bincount(minlength=_CODES) for block in blocks)).cpu().numpy()


@cache
def _levels(part: DType) -> tuple[Floats, NDArray[np.intp]]:
    """Return a dtype's levels in ascending order, and each code's place among them.

    Zeros have the first place. NaN and the infinities have the second, so that a count need not reach the end.
    """
    bits = np.arange(min(1 << part.bits, _CODES), dtype=f"<u{part.bits // 8}") << max(part.bits - 16, 0)
    with np.errstate(invalid="ignore"):
        sizes = np.abs(decode(bits.view(np.uint8), part), dtype=np.float64)
    finite, dropped = np.isfinite(sizes), 52 - _LEVEL_BITS
    rounded = (sizes.view(np.int64) >> dropped << dropped).view(np.float64)
    levels, places = np.unique(np.where(finite, rounded, 0), return_inverse=True)
    return levels[1:], np.where(finite, places + (places > 0), 1)


def _occupied(levels: Floats, counts: NDArray[np.int64]) -> Histogram:
    (places,) = (counts[2:] > 0).nonzero()
    return Histogram(levels[places], counts[2:][places], int(counts[0]))


@dataclass(frozen=True, eq=False, slots=True)
class Band:
    """The elements at which ``base`` has a magnitude from ``low`` up to ``high``.

    The band that starts at 0 also has the elements at which ``base`` is not finite. The two parts of a complex
    value can lie in two bands, each of which sees 0 for the other part.
    """

    base: Array
    low: float
    high: float
    largest: float  # The largest value of the results' dtype.

    def of(self, array: Array) -> Array:
        """Return a view of an array of the base's shape, with NaN outside the band. No engine measures those.

        ``finfo(x.dtype).min`` is another number in a float64 reference, so it becomes that of the results' dtype.
        """
        return Array(array.dtype, array.shape, _BandSource(self, array))

    def outside(self, start: int, stop: int) -> NDArray[np.bool_]:
        """Return which parts of a range of elements are not in the band, as ``[elements, parts]``."""
        values = self.base.values(start, stop)
        size = abs(np.stack([values.real, values.imag], 1) if np.iscomplexobj(values) else values[:, None])
        if self.low:
            return ~((size >= self.low) & (size < self.high))
        return np.asarray((size >= self.high) & (size < math.inf))


@dataclass(frozen=True, eq=False, slots=True)
class _BandSource:
    band: Band
    array: Array

    def read(self, start: int, stop: int) -> Bytes:
        dtype, width = self.array.dtype, self.array.dtype.bits // 8
        first, last = start // width, -(-stop // width)
        raw = self.array.raw(first, last).copy()
        if dtype.kind == "float" and dtype.bits >= 32 and dtype.max > self.band.largest:
            values = decode(raw, dtype)
            extreme = np.isfinite(values) & (abs(values) >= mask_value(dtype))
            values[extreme] = np.copysign(self.band.largest, values[extreme])
        words = raw.view(f"<u{dtype.part.bits // 8}").reshape(last - first, -1)
        outside = self.band.outside(first, last)
        # In every wider type, a value with all its bits set is a NaN.
        nan = np.isnan(value_table(dtype)).argmax().item() if width == 1 else np.iinfo(words.dtype).max
        if outside.shape == words.shape and dtype.kind == "complex":
            words[outside] = 0
        np.copyto(words, nan, where=outside.all(axis=1, keepdims=True))
        return raw[start - first * width : stop - first * width]
