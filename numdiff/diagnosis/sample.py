"""A bounded look at a pair of tensors, seen as matrices whose rows lie along the last axis."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import Array, Floats
from numdiff.dtypes import DType
from numdiff.judge.tolerance.assessment import ArrayPair, Assessment
from numdiff.judge.tolerance.assumed_noise import local_limit, step
from numdiff.measure.tiles import mask_value
from numdiff.snapshot.tensors import Region

Mask = NDArray[np.bool_]

ELEMENTS = 1 << 16
_SPREAD = 4  # Evenly spaced runs along an axis, besides those at the failure's edges.
_FEWEST_ROWS = 16
_ROW_READ = 1 << 14


@dataclass(frozen=True)
class Pattern:
    """Something seen in the data. It has a cause only if the data speaks for that one over the others."""

    kind: str
    observation: str
    cause: str = ""


@dataclass(frozen=True)
class Sample:
    """The values where some rows cross some columns: all of them, if the tensor is small."""

    pair: ArrayPair
    assessment: Assessment
    rows: NDArray[np.int64]
    columns: NDArray[np.int64]
    old: NDArray[Any]
    new: NDArray[Any]
    reference: NDArray[Any] | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pair.old.shape

    @property
    def whole(self) -> bool:
        return self.old.size == self.pair.old.size

    @property
    def base(self) -> NDArray[Any]:
        return self.old if self.reference is None else self.reference

    @cached_property
    def error(self) -> Floats:
        return errors(self.base, self.new)

    @cached_property
    def size(self) -> Floats:
        """The base's magnitudes; 0 for NaN, infinities, and fills such as a mask."""
        size, dtype = np.abs(self.base), self.pair.new.dtype
        return np.where(size < (self.assessment.fills_from or mask_value(dtype)), size, 0)

    @cached_property
    def scale(self) -> Floats:
        """The larger of each value and the mean magnitude of its row."""
        dtype = coarser(self.pair)
        typical = self.size.mean(axis=1, keepdims=True) if len(self.columns) >= 16 else self.size.mean()
        least = max(self.pair.floor, 2.0**dtype.min_exponent if dtype.inexact else 1.0)
        return np.maximum(self.size, np.maximum(typical * 1.25, least))

    @cached_property
    def changed(self) -> Mask:
        return self.error > 0 if self.reference is None else errors(self.old, self.new) > 0

    @cached_property
    def gross(self) -> Mask:
        """Further off than rounding explains."""
        dtype = coarser(self.pair)
        if not dtype.inexact:
            return self.changed
        limit = self.assessment.limits.get("local", local_limit(dtype, 1)) * step(dtype)
        return self.changed & (self.error > limit * self.scale)

    @cached_property
    def bad(self) -> Mask:
        """The gross errors; if there is none, all that changed."""
        return self.gross if self.gross.any() else self.changed

    def along(self, axis: int) -> NDArray[np.int64]:
        """Each element's index on one of the tensor's axes, to be broadcast."""
        stride, width = math.prod(self.shape[axis + 1 :]), matrix(self.shape)[1]
        if stride < width:
            return (self.columns // stride % self.shape[axis])[None, :]
        return (self.rows // (stride // width) % self.shape[axis])[:, None]

    def box(self, marked: Mask) -> Region | None:
        """Around the marked elements."""
        rows, columns = np.flatnonzero(marked.any(axis=1)), np.flatnonzero(marked.any(axis=0))
        if not rows.size:
            return None
        places = (self.along(axis) for axis in range(len(self.shape)))
        hit = (each[0, columns] if each.shape[1] > 1 else each[rows % len(each), 0] for each in places)
        return tuple((int(each.min()), int(each.max()) + 1) for each in hit)


def matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """Rows and columns. Trailing axes of one element do not count."""
    columns = next((size for size in reversed(shape) if size > 1), 1)
    return math.prod(shape) // columns, columns


def coarser(pair: ArrayPair) -> DType:
    floats = [array.dtype.part for array in (pair.old, pair.new) if array.dtype.inexact]
    return min(floats, key=lambda dtype: dtype.mantissa) if floats else pair.new.dtype


def widened(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def errors(old: NDArray[Any], new: NDArray[Any]) -> Floats:
    """``|new - old|``: infinite for a NaN or infinity that is not matched, and 0 for one that is."""
    error: Floats = np.abs(new - old)
    odd = np.isnan(error)
    if odd.any():
        was, now = old[odd], new[odd]
        error[odd] = np.where((was == now) | (np.isnan(was) & np.isnan(now)), 0, np.inf)
    return error


def quantile(values: NDArray[Any], share: float) -> float:
    """Of at most a few thousand of the values. NumPy's own is many times slower on small arrays."""
    values = values[:: (values.size >> 12) | 1]
    place = min(int(share * values.size), values.size - 1)
    return float(np.partition(values, place)[place])


def take(pair: ArrayPair, assessment: Assessment, region: Region | None, elements: int = ELEMENTS) -> Sample:
    """About ``elements`` values, from all over and from the edges of ``region``. Raises ``DamagedError``."""
    shape = pair.old.shape
    height, width = matrix(shape)
    anchors = [divmod(_flat(index, shape), width) for index in _landmarks(assessment, region)]
    wide = width if pair.old.size <= elements else max(elements // min(height, _FEWEST_ROWS), 1)
    spans = _runs(width, wide, [column for _, column in anchors])
    runs = _runs(height, elements // sum(map(len, spans)), [row for row, _ in anchors])
    rows, columns = (np.concatenate([np.arange(r.start, r.stop) for r in each]) for each in (runs, spans))
    if len(columns) == width:
        ranges = [(run.start * width, run.stop * width) for run in runs]
    elif width <= _ROW_READ:  # One read of a row is cheaper than several of its parts.
        ranges = [(row * width, (row + 1) * width) for row in rows.tolist()]
    else:
        ranges = [(row * width + s.start, row * width + s.stop) for row in rows.tolist() for s in spans]

    def read(array: Array) -> NDArray[Any]:
        values = array.values_in(ranges).reshape(len(rows), -1)
        return widened(values if values.shape[1] == len(columns) else values[:, columns])

    reference = read(pair.reference) if pair.reference and assessment.reference_used else None
    return Sample(pair, assessment, rows, columns, read(pair.old), read(pair.new), reference)


def _flat(index: tuple[int, ...], shape: tuple[int, ...]) -> int:
    return sum(place * math.prod(shape[axis + 1 :]) for axis, place in enumerate(index))


def _landmarks(assessment: Assessment, region: Region | None) -> list[tuple[int, ...]]:
    if region is None:
        return []
    corners = [tuple(start for start, _ in region), tuple(stop - 1 for _, stop in region)]
    return corners + ([assessment.worst.index] if assessment.worst else [])


def _runs(length: int, wanted: int, anchors: list[int]) -> list[range]:
    """Disjoint runs that hold about ``wanted`` places, the anchors among them."""
    if length <= wanted:
        return [range(length)]
    centres = sorted({*anchors, *(number * (length - 1) // _SPREAD for number in range(_SPREAD + 1))})
    size = max(wanted // len(centres), 1)
    runs: list[range] = []
    for centre in centres:
        start = min(max(centre - size // 2, 0), length - size)
        if runs and start <= runs[-1].stop:
            runs[-1] = range(runs[-1].start, start + size)
        else:
            runs.append(range(start, start + size))
    return runs
