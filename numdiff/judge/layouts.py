"""Sparse and jagged tensors as dense arrays that line up, and positions in those as the user knows them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import Array, MemorySource
from numdiff.errors import DamagedError
from numdiff.judge.assessment import Assessment, Worst
from numdiff.judge.finding import Side
from numdiff.snapshot.manifest import Entry
from numdiff.snapshot.reader import Store

Indices = NDArray[np.int64]
Region = tuple[tuple[int, int], ...]
_side = lru_cache(maxsize=256)(Side)  # Thousands of findings share a few.


@dataclass(frozen=True, eq=False, slots=True)
class Stored:
    """A tensor as it is in its file now, with the parts that place its values."""

    entry: Entry
    array: Array
    shape: tuple[int, ...]  # As the user knows it.
    indices: Indices | None = None  # Sparse: a column for each value.
    rows: Indices | None = None  # Jagged: the start and the length of each row, as two rows.

    @property
    def side(self) -> Side:
        return _side(self.array.dtype.name, self.shape, self.entry.layout)


def load(store: Store, entry: Entry) -> Stored:
    """Raises ``DamagedError``."""
    array = store.array(entry)
    if entry.layout == "strided":
        return Stored(entry, array, array.shape)
    shape = tuple(entry.full_shape or ())
    parts = {name: _integers(store.array(part)) for name, part in entry.parts.items()}
    if entry.layout == "jagged":
        stored = Stored(entry, array, shape, rows=_rows(parts, shape, array))
    else:
        stored = Stored(entry, array, shape, indices=_indices(parts, shape, array))
    if stored.rows is None and stored.indices is None:
        raise DamagedError(
            f"{entry.file}: the parts of the {entry.layout} tensor {entry.key!r} do not fit it"
        )
    return stored


def _integers(array: Array) -> Indices | None:
    return array.values().astype(np.int64).reshape(array.shape) if array.dtype.kind == "int" else None


def _rows(parts: dict[str, Any], shape: tuple[int, ...], values: Array) -> Indices | None:
    offsets = parts.get("offsets")
    if offsets is None or shape[1:].count(-1) != 1 or offsets.shape != (shape[0] + 1,):
        return None
    lengths = parts.get("lengths", np.diff(offsets))
    fits = len(values.shape) == len(shape) - 1 and all(
        size in (-1, stored) for size, stored in zip(shape[1:], values.shape, strict=True)
    )
    return np.stack([offsets[:-1], lengths]) if fits and np.shape(lengths) == shape[:1] else None


def _indices(parts: dict[str, Any], shape: tuple[int, ...], values: Array) -> Indices | None:
    indices = parts.get("indices")
    if indices is None or indices.ndim != 2 or len(indices) > len(shape) or values.dtype.bits < 8:
        return None
    if values.shape != (indices.shape[1], *shape[len(indices) :]):
        return None
    inside = all(((row >= 0) & (row < size)).all() for row, size in zip(indices, shape, strict=False))
    return indices if inside else None


def shape_mismatch(old: Stored, new: Stored) -> str | None:
    """Why the two cannot be compared element by element, if they cannot."""
    if old.shape != new.shape:
        return f"{shape_text(old.shape)} -> {shape_text(new.shape)}"
    if old.rows is None or new.rows is None:
        return None
    for row in np.flatnonzero((old.rows != new.rows).any(axis=0))[:1]:
        was, now = (f"offset {side[0, row]} and length {side[1, row]}" for side in (old.rows, new.rows))
        return f"the offsets differ: row {row} had {was}, and has {now}"
    if old.array.shape != new.array.shape:
        return f"the values had shape {shape_text(old.array.shape)}, and have {shape_text(new.array.shape)}"
    return None


def shape_text(shape: Sequence[int]) -> str:
    return f"[{', '.join('ragged' if size < 0 else str(size) for size in shape)}]"


def align(tensors: Sequence[Stored]) -> list[Stored]:
    """Tensors of one shape, with their values in arrays of one shape. Raises ``DamagedError``."""
    patterns = [tensor.indices for tensor in tensors if tensor.indices is not None]
    if not patterns:
        return list(tensors)
    if len(patterns) < len(tensors):
        return [tensor if tensor.indices is None else _dense(tensor, tensor.indices) for tensor in tensors]
    if all(np.array_equal(pattern, patterns[0]) for pattern in patterns):
        return list(tensors)
    axes = min(map(len, patterns))  # One may hold as dense an axis that another holds as sparse.
    union, places = np.unique(
        np.hstack([pattern[:axes] for pattern in patterns]), axis=1, return_inverse=True
    )
    split = np.split(places.reshape(-1), np.cumsum([pattern.shape[1] for pattern in patterns])[:-1])
    shape = (union.shape[1], *tensors[0].shape[axes:])
    return [
        replace(tensor, array=_scattered(tensor, np.vstack([place, pattern[axes:]]), shape), indices=union)
        for tensor, pattern, place in zip(tensors, patterns, split, strict=True)
    ]


def _dense(tensor: Stored, indices: Indices) -> Stored:
    return replace(tensor, array=_scattered(tensor, indices, tensor.shape), indices=None)


def _scattered(tensor: Stored, indices: Indices, shape: tuple[int, ...]) -> Array:
    values, axes = tensor.array, len(indices)
    width = math.prod(shape[axes:]) * values.dtype.bits // 8
    places = (
        np.ravel_multi_index(tuple(indices), shape[:axes]) if indices.size else np.zeros(values.shape[0], int)
    )
    if len(np.unique(places)) != len(places):
        raise DamagedError(f"{tensor.entry.file}: the sparse tensor {tensor.entry.key!r} repeats an index")
    data = np.zeros((math.prod(shape[:axes]), width), np.uint8)
    data[places] = values.raw(0, values.size).reshape(len(places), width)
    return Array(values.dtype, shape, MemorySource(data.reshape(-1)))


def located(assessment: Assessment, tensor: Stored) -> Assessment:
    """The assessment of ``tensor``'s aligned values, with its positions in the tensor's own shape."""
    if tensor.indices is None and tensor.rows is None:
        return assessment
    return replace(
        assessment,
        max_abs=_placed(assessment.max_abs, tensor),
        worst=_placed(assessment.worst, tensor),
        region=assessment.region and _box(assessment.region, tensor),
    )


def _placed(worst: Worst | None, tensor: Stored) -> Worst | None:
    if worst is None:
        return None
    box = _box(tuple((position, position + 1) for position in worst.index), tensor)
    return replace(worst, index=tuple(start for start, _ in box))


def _box(region: Region, tensor: Stored) -> Region:
    if tensor.indices is not None:
        columns = tensor.indices[:, region[0][0] : region[0][1]]
        return (*((int(axis.min()), int(axis.max()) + 1) for axis in columns), *region[1:])
    assert tensor.rows is not None
    axis, (starts, lengths) = tensor.shape.index(-1) - 1, tensor.rows
    first, last = np.maximum(region[axis][0] - starts, 0), np.minimum(region[axis][1] - starts, lengths)
    rows = np.flatnonzero(first < last)
    if not rows.size:  # A hole between rows: only an edited file has anything there.
        return ((0, len(starts)), *region)
    within = (int(first[rows].min()), int(last[rows].max()))
    return ((int(rows[0]), int(rows[-1]) + 1), *region[:axis], within, *region[axis + 1 :])
