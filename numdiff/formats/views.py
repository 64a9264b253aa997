"""Tensors that are not stored in row-major, little-endian order, put in that order a block at a time."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import Array, Bytes, Source
from numdiff.dtypes import DTYPES, DType
from numdiff.errors import DamagedError
from numdiff.formats.containers.spans import Span
from numdiff.formats.contents import FileTensor, NotUnderstoodError
from numdiff.snapshot.storage.safetensors_io import MAX_DIMENSIONS

_WINDOW_BYTES = 16 << 20  # Of a storage, mapped at one time.
_Axes = list[tuple[int, int]]  # Lengths and strides, in elements.


def item_bytes(dtype: DType) -> int:
    """Of one of torch's elements: for packed float4, a pair of values."""
    return max(dtype.bits // 8, 1)


def checked_counts(counts: Any, what: str, where: str) -> tuple[int, ...]:
    """A shape or strides."""
    if not isinstance(counts, tuple | list) or len(counts) > MAX_DIMENSIONS:
        raise DamagedError(f"{where} gives a tensor no valid {what} of up to {MAX_DIMENSIONS} dimensions")
    if not all(type(count) is int and 0 <= count < 2**63 for count in counts):
        raise DamagedError(f"{where} gives a tensor a negative, huge or non-integer {what}")
    return tuple(counts)


def dense_strides(shape: Sequence[int], *, fortran: bool = False) -> tuple[int, ...]:
    parts = (shape[:axis] if fortran else shape[axis + 1 :] for axis in range(len(shape)))
    return tuple(math.prod(max(length, 1) for length in part) for part in parts)


def view(
    storage: Span,
    dtype: DType,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    *,
    offset: int = 0,
    big_endian: bool = False,
    conj: bool = False,
    neg: bool = False,
) -> Array:
    """The tensor at ``offset`` in ``storage``. All counts are in torch's elements, and are checked here."""
    item, empty = item_bytes(dtype), 0 in shape
    if len(strides) != len(shape) or math.prod(filter(None, shape)) * item >= 2**63:
        raise DamagedError(f"{storage.where} gives a tensor an impossible shape or strides: {list(shape)}")
    axes = [] if empty else _merged(shape, strides)
    start, size = (0, 0) if empty else (offset * item, _extent(axes) * item)
    if start + size > storage.size:
        raise DamagedError(
            f"{storage.where} is truncated, or gives a false shape: {dtype.name} of shape {list(shape)} "
            f"needs {start + size:,} bytes, and has {storage.size:,}"
        )
    source: Source = storage.part(start, size)
    if len(axes) > 1 or (axes and axes[0][1] != 1):
        source = _Gathered(source, item, axes)
    if (big_endian and item > 1) or conj or neg:
        source = _Resolved(source, dtype, big_endian, conj and dtype.kind == "complex", neg)
    if dtype.bits == 4:
        shape = (*shape[:-1], 2 * (shape[-1] if shape else 1))
    return Array(dtype, shape, source)


def _merged(shape: Sequence[int], strides: Sequence[int]) -> _Axes:
    """The same elements in the fewest axes."""
    axes: _Axes = []
    for length, stride in zip(shape, strides, strict=True):
        if length > 1 and axes and axes[-1][1] == length * stride:
            axes[-1] = (axes[-1][0] * length, stride)
        elif length > 1:
            axes.append((length, stride))
    return axes


def _extent(axes: _Axes) -> int:
    return 1 + sum((length - 1) * stride for length, stride in axes)


def whole_items(start: int, stop: int, item: int) -> tuple[int, int, slice]:
    """The elements that hold a range of bytes, and that range within their bytes."""
    first = start // item
    return first, -(-stop // item), slice(start - first * item, stop - first * item)


@dataclass(frozen=True, eq=False, slots=True)
class _Gathered:
    source: Source
    item: int
    axes: _Axes

    def read(self, start: int, stop: int) -> Bytes:
        first, last, wanted = whole_items(start, stop, self.item)
        result = np.empty(last - first, f"u{self.item}" if self.item <= 8 else f"V{self.item}")
        position = 0
        for offset, box in _boxes(self.axes, first, last):
            shape = [length for length, _ in box]
            target = result[position : position + math.prod(shape)]
            self._copy(target.reshape(shape), offset, [stride for _, stride in box])
            position += target.size
        return result.view(np.uint8)[wanted]

    def _copy(self, target: NDArray[Any], offset: int, strides: list[int]) -> None:
        reaches = [(length - 1) * stride for length, stride in zip(target.shape, strides, strict=True)]
        size = (1 + sum(reaches)) * self.item
        if size <= _WINDOW_BYTES:
            data = self.source.read(offset * self.item, offset * self.item + size)
            steps = [stride * self.item for stride in strides]
            target[...] = np.ndarray(target.shape, target.dtype, data.data, 0, steps)
            return
        axis = reaches.index(max(reaches))
        half = target.shape[axis] // 2
        near, far = np.split(target, [half], axis)
        self._copy(near, offset, strides)
        self._copy(far, offset + half * strides[axis], strides)


def _boxes(axes: _Axes, first: int, last: int, offset: int = 0) -> Iterator[tuple[int, _Axes]]:
    """The elements from ``first`` to ``last`` as a few boxes, in order, each with its offset."""
    stride, inner = axes[0][1], axes[1:]
    row = math.prod(length for length, _ in inner)
    while first < last:
        index, within = divmod(first, row)
        rows = 0 if within else (last - first) // row
        if rows:
            yield offset + index * stride, [(rows, stride), *inner]
            first += rows * row
        else:
            end = min(last - index * row, row)
            yield from _boxes(inner, within, end, offset + index * stride)
            first += end - within


@dataclass(frozen=True, eq=False, slots=True)
class _Resolved:
    """Byte order, and torch's lazy conjugation and negation."""

    source: Source
    dtype: DType
    swap: bool
    conj: bool
    neg: bool

    def read(self, start: int, stop: int) -> Bytes:
        item, width = item_bytes(self.dtype), item_bytes(self.dtype.part)
        first, last, wanted = whole_items(start, stop, item)
        raw = self.source.read(first * item, last * item)
        parts = raw.view(f"{'>' if self.swap else '<'}u{width}").astype(f"<u{width}")
        sign = parts.dtype.type(1 << (8 * width - 1))
        if self.conj:
            parts[1::2] ^= sign
        if self.neg and self.dtype.inexact:
            parts ^= sign
        elif self.neg:
            np.negative(parts, out=parts)
        return parts.view(np.uint8)[wanted]


_DTYPES = {
    f"{dtype.kind[0]}{dtype.bits // 8}": dtype
    for dtype in DTYPES.values()
    if re.fullmatch(r"bool|u?int\d+|float\d+|complex(64|128)", dtype.name)
}


def numpy_dtype(description: str) -> tuple[DType, bool]:
    """The dtype that a text such as ``>f4`` means, and whether it is big-endian."""
    dtype = _DTYPES.get(description.lstrip("<>|="))
    if dtype is None:
        raise NotUnderstoodError(
            f"it is a NumPy array of dtype {description[:40]!r}, which numdiff cannot measure"
        )
    return dtype, description.startswith(">")


def numpy_tensor(data: Span, description: str, shape: Any, *, fortran: bool) -> FileTensor:
    """The array that fills ``data``."""
    dtype, big_endian = numpy_dtype(description)
    shape = checked_counts(shape, "shape", data.where)
    strides = dense_strides(shape, fortran=fortran)
    array = view(data, dtype, shape, strides, big_endian=big_endian)
    if math.prod(shape) * item_bytes(dtype) < data.size:
        raise DamagedError(
            f"{data.where} has bytes after its array: its header is false, or it holds several"
        )
    return FileTensor(array, {"stride": list(strides)})
