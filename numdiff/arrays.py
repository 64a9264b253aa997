"""A tensor as numdiff measures it: a dtype, a shape, and bytes that are read a range at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from numdiff.dtypes import DTYPES, DType, decode

Bytes = NDArray[np.uint8]

Floats = NDArray[np.float64]


BLOCK_BYTES = 8 << 20


class Source(Protocol):
    """The bytes of one tensor, little-endian and in row-major order."""

    def read(self, start: int, stop: int) -> Bytes:
        """A range of them: read-only, maybe unaligned, and resident only while the result is alive.

        Safe from several threads. Raises ``DamagedError`` when the bytes cannot be had.
        """


@dataclass(frozen=True, eq=False, slots=True)
class MemorySource:
    data: Bytes

    def read(self, start: int, stop: int) -> Bytes:
        return self.data[start:stop]


@dataclass(frozen=True, eq=False, slots=True, init=False)
class Array:
    """A dense tensor. ``shape`` counts values, so packed float4 has twice torch's last dimension."""

    dtype: DType
    shape: tuple[int, ...]
    source: Source
    size: int = field(init=False, repr=False)
    nbytes: int = field(init=False, repr=False)

    def __init__(self, dtype: DType, shape: tuple[int, ...], source: Source) -> None:
        size, put = math.prod(shape), object.__setattr__
        put(self, "dtype", dtype)
        put(self, "shape", shape)
        put(self, "source", source)
        put(self, "size", size)
        put(self, "nbytes", (size * dtype.bits + 7) // 8)

    def raw(self, start: int, stop: int) -> Bytes:
        """The bytes that hold the elements from ``start`` to ``stop``, in flat order."""
        return self.source.read(start * self.dtype.bits // 8, (stop * self.dtype.bits + 7) // 8)

    def values(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """The elements from ``start`` to ``stop``, flat and decoded exactly."""
        stop = self.size if stop is None else min(stop, self.size)
        values = decode(self.raw(start, stop), self.dtype)
        return values[start % 2 :][: stop - start] if self.dtype.bits == 4 else values

    def gathered(self, spans: Sequence[tuple[int, int]]) -> Bytes:
        """Several ranges of elements of whole bytes, joined. They come from an accelerator in one copy."""
        gather, size = getattr(self.source, "gather", None), self.dtype.bits // 8
        if gather is None or len(spans) == 1:
            return np.concatenate([self.raw(*span) for span in spans])
        found: Bytes = gather([(start * size, stop * size) for start, stop in spans])
        return found

    def values_in(self, spans: Sequence[tuple[int, int]]) -> NDArray[Any]:
        """The elements of several ranges, joined."""
        if self.dtype.bits == 4:
            return np.concatenate([self.values(*span) for span in spans])
        return decode(self.gathered(spans), self.dtype)

    def blocks(self) -> Iterator[Bytes]:
        """All the bytes, in pieces of bounded size."""
        nbytes = self.nbytes
        for start in range(0, nbytes, BLOCK_BYTES):
            yield self.source.read(start, min(start + BLOCK_BYTES, nbytes))


def in_memory(array: Array) -> Array:
    """Return a copy of an array in fresh host memory, wherever its bytes were."""
    return Array(array.dtype, array.shape, MemorySource(np.array(array.raw(0, array.size))))


def permuted(array: Array, axes: Sequence[int]) -> Array:
    """Return an array of whole bytes with its axes in another order, as ``torch.permute`` does."""
    return Array(array.dtype, tuple(array.shape[axis] for axis in axes), _Permuted(array, axes))


@dataclass(frozen=True, eq=False)
class _Permuted:
    """Any range lies all over the original, which may be at a URL. So that is read once, when first needed."""

    array: Array
    axes: Sequence[int]

    def read(self, start: int, stop: int) -> Bytes:
        return self._data[start:stop]

    @cached_property
    def _data(self) -> Bytes:
        array, width = self.array, self.array.dtype.bits // 8
        elements = array.raw(0, array.size).view(f"u{width}" if width <= 8 else f"V{width}")
        return elements.reshape(array.shape).transpose(self.axes).flatten().view(np.uint8)


def device_bytes(array: Array) -> Any:
    """The flat uint8 torch tensor that holds an array's bytes if they are on an accelerator, else None."""
    return getattr(array.source, "tensor", None)


def remember(array: Array, name: str, start: int, data: bytes) -> None:
    """Tell an array on an accelerator of a few of its bytes that have just come to the host, to save a copy."""
    array.source.seen[name] = start, data  # type: ignore[attr-defined]


def from_numpy(values: NDArray[Any]) -> Array:
    """An ``Array`` of a NumPy array's values, whatever its order and endianness."""
    flat = np.ascontiguousarray(values, dtype=values.dtype.newbyteorder("<")).reshape(-1)
    return Array(DTYPES[values.dtype.name], values.shape, MemorySource(flat.view(np.uint8)))
