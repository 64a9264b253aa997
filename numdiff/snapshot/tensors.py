"""Opening stored tensors, and lining sparse and jagged ones up as dense arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import Array, MemorySource, from_numpy
from numdiff.errors import DamagedError
from numdiff.snapshot.manifest import Entry, Noise

Indices = NDArray[np.int64]
Region = tuple[tuple[int, int], ...]


class Store(Protocol):
    """Gives the bytes of a snapshot's tensors."""

    def array(self, entry: Entry) -> Array:
        """Return the tensor as it is in its file now, which may not be what the entry says.

        Raises ``DamagedError`` if it cannot be read.
        """


@dataclass
class MemoryStore:
    """A store whose tensors are in memory, by the file and key that they will be written under."""

    files: dict[str, dict[str, Array]] = field(default_factory=dict)
    texts: dict[str, bytes] = field(default_factory=dict)  # Source code and traces, by file.

    def array(self, entry: Entry) -> Array:
        return self.files[entry.file][entry.key]

    def add(self, file: str, arrays: dict[str, Array]) -> None:
        self.files.setdefault(file, {}).update(arrays)


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """What one side of a finding holds: a tensor's dtype and shape, or a plain ``value`` if there is no dtype."""

    dtype: str | None = None
    shape: tuple[int, ...] | None = None  # -1 is a ragged axis.
    layout: str = "strided"
    value: Any = None


_shared_spec = lru_cache(maxsize=256)(TensorSpec)  # Thousands of findings share a few.


def spec_text(spec: TensorSpec | None) -> str:
    """Return a short description of a tensor or plain value, for a message."""
    if spec is None:
        return "absent"
    if spec.dtype is None:
        value = spec.value
        text = str(next(iter(value.values()))) if isinstance(value, dict) and len(value) == 1 else repr(value)
        return text if len(text) <= 60 else f"{text[:57]}..."
    return f"a tensor of {spec.dtype}"


@dataclass(frozen=True, eq=False, slots=True)
class LoadedTensor:
    """A tensor as it is in its file now, with the indices or offsets that say where its values belong."""

    entry: Entry
    array: Array
    shape: tuple[int, ...]  # As the user knows it.
    indices: Indices | None = None  # Sparse: a column for each value.
    rows: Indices | None = None  # Jagged: the start and the length of each row, as two rows.

    @property
    def spec(self) -> TensorSpec:
        return _shared_spec(self.array.dtype.name, self.shape, self.entry.layout)

    @property
    def is_empty(self) -> bool:
        """Whether it has no elements. An all-zero sparse tensor stores no values, but is not empty."""
        return math.prod(self.shape if self.indices is not None else self.array.shape) == 0


class MeasuredNoise(NamedTuple):
    """The rounding noise of one result."""

    spread: Array  # In bfloat16, with the shape of the reference's values.
    figures: Noise


def load_tensor(store: Store, entry: Entry) -> LoadedTensor:
    """Open a stored tensor and its parts. Raises ``DamagedError`` if they are unreadable or do not fit each other."""
    array = store.array(entry)
    if entry.layout == "strided":
        return LoadedTensor(entry, array, array.shape)
    shape = tuple(entry.full_shape or ())
    parts = {name: _integers(store.array(part)) for name, part in entry.parts.items()}
    if entry.layout == "jagged":
        stored = LoadedTensor(entry, array, shape, rows=_rows(parts, shape, array))
    else:
        stored = LoadedTensor(entry, array, shape, indices=_indices(parts, shape, array))
    if stored.rows is None and stored.indices is None:
        raise DamagedError(
            f"{entry.file}: the parts of the {entry.layout} tensor {entry.key!r} do not fit it"
        )
    return stored


def numbers_as_tensors(*numbers: float | complex, single: bool = False) -> list[LoadedTensor]:
    """Return Python numbers as tensors of one dtype. That is single precision if all fit it, as after ``item()``.

    ``single`` says that they were computed in no more than that, so they are rounded to it if they are in its range.
    """
    wide = np.array(numbers)
    with np.errstate(over="ignore"):
        narrow = wide.astype(np.complex64 if wide.dtype.kind == "c" else np.float32)
    fits = np.allclose(narrow, wide, rtol=2.0**-23 if single else 0, atol=0, equal_nan=True)
    values = narrow if fits else wide
    arrays = [from_numpy(np.asarray(value)) for value in values]
    return [LoadedTensor(Entry("", "", array.dtype.name, []), array, ()) for array in arrays]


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


def shape_mismatch(old: LoadedTensor, new: LoadedTensor) -> str | None:
    """Return why two tensors cannot be compared element by element, or None if they can."""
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
    """Return a shape as a message gives it."""
    return f"[{', '.join('ragged' if size < 0 else str(size) for size in shape)}]"


def align_tensors(tensors: Sequence[LoadedTensor]) -> list[LoadedTensor]:
    """Return tensors of one shape with their values in arrays of one shape too. Raises ``DamagedError``."""
    patterns = [tensor.indices for tensor in tensors if tensor.indices is not None]
    if not patterns:
        return list(tensors)
    if len(patterns) < len(tensors):
        return [tensor if tensor.indices is None else _densify(tensor, tensor.indices) for tensor in tensors]
    if all(np.array_equal(pattern, patterns[0]) for pattern in patterns):
        return list(tensors)
    axes = min(map(len, patterns))  # One may hold as dense an axis that another holds as sparse.
    union, places = np.unique(
        np.hstack([pattern[:axes] for pattern in patterns]), axis=1, return_inverse=True
    )
    split = np.split(places.reshape(-1), np.cumsum([pattern.shape[1] for pattern in patterns])[:-1])
    shape = (union.shape[1], *tensors[0].shape[axes:])
    return [
        replace(tensor, array=_scatter(tensor, np.vstack([place, pattern[axes:]]), shape), indices=union)
        for tensor, pattern, place in zip(tensors, patterns, split, strict=True)
    ]


def _densify(tensor: LoadedTensor, indices: Indices) -> LoadedTensor:
    return replace(tensor, array=_scatter(tensor, indices, tensor.shape), indices=None)


def _scatter(tensor: LoadedTensor, indices: Indices, shape: tuple[int, ...]) -> Array:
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


def user_region(region: Region, tensor: LoadedTensor) -> Region:
    """Turn a box among a sparse or jagged tensor's stored values into a box in the tensor's own shape."""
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
