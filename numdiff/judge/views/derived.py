"""Arrays that are computed from stored ones a range at a time, and the store that gives them entries."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import Array, Bytes
from numdiff.dtypes import DType, value_table
from numdiff.snapshot.integrity import digest
from numdiff.snapshot.manifest import Entry
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.summary import summarise
from numdiff.snapshot.tensors import Store

Values = NDArray[Any]


class DerivedStore:
    """A store that has computed tensors beside those of another store."""

    def __init__(self, inner: Store) -> None:
        self.inner = inner
        self._arrays: dict[tuple[str, str], Array] = {}
        self._made: dict[Hashable, Entry] = {}

    def array(self, entry: Entry) -> Array:
        return self._arrays.get((entry.file, entry.key)) or self.inner.array(entry)

    def add(self, array: Array, sources: Mapping[str, Entry], recipe: Hashable) -> Entry:
        """Return an entry for the array that ``recipe`` made of the sources. Raises ``DamagedError``.

        The sources become its parts, so that an edit to one of their files is still noticed.
        """
        first = next(iter(sources.values()))
        identity = recipe, *((each.file, each.key, str(each.stored_axes)) for each in sources.values())
        if identity not in self._made:
            made = Entry(
                first.file, f"{first.key} (view {len(self._made)})", array.dtype.name, [*array.shape]
            )
            if first.digest is not None:
                made = replace(made, digest=digest(array), summary=summarise(array))
            self._arrays[made.file, made.key], self._made[identity] = array, made
        made = self._made[identity]
        return replace(
            first,
            key=made.key,
            dtype=made.dtype,
            shape=made.shape,
            digest=made.digest,
            summary=made.summary,
            stride=first.stride if first.shape == made.shape else None,
            parts={**first.parts, **sources},
        )


def as_stored(snapshot: Snapshot) -> Snapshot:
    """Return a view with the store that reads its files, for checks of the files themselves."""
    store = snapshot.store
    while isinstance(store, DerivedStore):
        store = store.inner
    return snapshot if store is snapshot.store else replace(snapshot, store=store)


def concatenated(arrays: Sequence[Array], dim: int) -> Array | None:
    """Return the arrays side by side along a dimension, or None if they do not fit."""
    first = arrays[0]
    outlines = {(each.dtype, len(each.shape), each.shape[:dim], each.shape[dim + 1 :]) for each in arrays}
    if len(outlines) > 1 or not 0 <= dim < len(first.shape) or first.dtype.bits < 8:
        return None
    shape = (*first.shape[:dim], sum(each.shape[dim] for each in arrays), *first.shape[dim + 1 :])
    parts = [(each, math.prod(each.shape[dim:]) * each.dtype.bits // 8) for each in arrays if each.size]
    return Array(first.dtype, shape, _Interleaved(parts))


@dataclass(frozen=True, eq=False)
class _Interleaved:
    """Bytes in rows, each of which holds one row of every part in turn."""

    parts: Sequence[tuple[Array, int]]  # Each with the number of bytes in one of its rows.

    def read(self, start: int, stop: int) -> Bytes:
        if start >= stop:
            return np.empty(0, np.uint8)
        width = sum(own for _, own in self.parts)
        first, last = -(-start // width), stop // width  # The rows that are wanted whole.
        if first > last:
            return self._within(last, start % width, stop % width)
        rows = [
            part.source.read(first * own, last * own).reshape(-1, own)
            for part, own in self.parts
            if first < last
        ]
        middle = [np.hstack(rows).reshape(-1)] if rows else []
        head = self._within(first - 1, start % width or width, width)
        return np.concatenate([head, *middle, self._within(last, 0, stop % width)])

    def _within(self, row: int, start: int, stop: int) -> Bytes:
        pieces = [np.empty(0, np.uint8)]
        for part, own in self.parts:
            if max(start, 0) < min(stop, own):
                pieces.append(part.source.read(row * own + max(start, 0), row * own + min(stop, own)))
            start, stop = start - own, stop - own
        return np.concatenate(pieces)


def can_encode(dtype: DType) -> bool:
    """Return whether ``computed`` can make an array of this dtype."""
    return dtype.bits >= 8 and (dtype.mantissa > 0 or not dtype.inexact)


def computed(dtype: DType, shape: tuple[int, ...], compute: Callable[[int, int], Values]) -> Array:
    """Return the array whose elements in a flat range are ``compute(start, stop)``, rounded to ``dtype``."""
    return Array(dtype, shape, _Computed(dtype, compute))


@dataclass(frozen=True, eq=False)
class _Computed:
    dtype: DType
    compute: Callable[[int, int], Values]

    def read(self, start: int, stop: int) -> Bytes:
        size = self.dtype.bits // 8
        if start >= stop:
            return np.empty(0, np.uint8)
        with np.errstate(all="ignore"):
            data = _encoded(self.compute(start // size, -(-stop // size)), self.dtype)
        return data[start % size :][: stop - start]


def widened(values: Values) -> Values:
    """Return floats in double precision, and other values as they are."""
    return values.astype(np.result_type(values, np.float64)) if values.dtype.kind in "fc" else values


def _encoded(values: Values, dtype: DType) -> Bytes:
    """Round to the nearest value, and ties to the even one. Like torch, reach a narrow float through float32."""
    if dtype.name == "complex32":
        return _encoded(values.astype(np.complex64).view(np.float32), dtype.part)
    if dtype.kind == "float" and dtype.bits < 32:
        values = values.astype(np.float32)
    if dtype.name == "bfloat16":
        bits = values.view(np.uint32)
        nearest = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
        return np.where(np.isnan(values), 0x7FC0, nearest).astype("<u2").view(np.uint8)
    if dtype.kind == "float" and dtype.bits == 8:
        return _float8_codes(values, value_table(dtype))
    return values.astype(np.dtype(dtype.name).newbyteorder("<")).view(np.uint8)


def _float8_codes(values: Values, table: Values) -> Bytes:
    finite = table[:128][np.isfinite(table[:128])]
    middles, sizes = (finite[:-1] + finite[1:]) / 2, np.abs(values)
    below, above = (np.searchsorted(middles, sizes, side) for side in ("left", "right"))
    codes = np.where(below % 2, above, below)
    codes[np.isinf(values)] = len(finite) if len(finite) < 128 else 128  # The infinity, or else the NaN.
    codes[np.signbit(values) & ((codes > 0) | (table[128] == 0))] |= 128  # Some types have no -0.
    codes[np.isnan(values)] = np.flatnonzero(np.isnan(table))[0]
    return codes.astype(np.uint8)
