"""Making an error map, a histogram and a list of the worst elements, in one pass and bounded memory."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import Array, Floats
from numdiff.diagnosis.patterns import has_plain_positions
from numdiff.diagnosis.sample import coarser, errors, matrix, widened
from numdiff.dtypes import DType
from numdiff.errors import DamagedError
from numdiff.judge.measure import arrays_behind
from numdiff.judge.results import Comparison, Finding
from numdiff.judge.tolerance.assessment import ArrayPair, Element, Number
from numdiff.judge.tolerance.values import sorted_if_unordered
from numdiff.measure.numpy_engine import integer_distance, ulp_distance
from numdiff.snapshot.ids import GRAD, is_upstream, role

LEVELS = 4  # Of finite error in a map, each a tenth of the one above. 0 is no error.
NONFINITE = LEVELS + 1

_BLOCK = 1 << 16
_WORST = 8
_MOST_INPUTS = 6
_EDGES = np.array([1, 2, 3, 5, 17, 257, 4097, 65537, 2**24 + 1], np.uint64)
_BINS = ("0", "1", "2", "3-4", "5-16", "17-256", "257-4K", "4K-64K", "64K-16M", ">16M", "NaN/Inf")


@dataclass(frozen=True)
class ErrorMap:
    """Where new differs from old, and by how much. Positions are those of the stored values."""

    worst: list[Element]
    histogram: list[tuple[str, int]]  # Elements by their distance.
    unit: str  # Of that distance.
    cells: Floats  # The largest error in each rectangle of the matrix; infinite for an unmatched NaN.
    cell: tuple[int, int]  # The rows and columns in one.
    matrix: tuple[int, int]

    @property
    def largest(self) -> float:
        return float(self.cells[np.isfinite(self.cells)].max(initial=0))

    @property
    def levels(self) -> NDArray[np.int64]:
        above = sum(self.cells > self.largest / 10**power for power in range(1, LEVELS))
        return np.where(np.isinf(self.cells), NONFINITE, (self.cells > 0) * (1 + above))


def arrays_to_map(comparison: Comparison, finding: Finding) -> ArrayPair | None:
    """Return a finding's arrays as they were judged, or None if they have no elements or cannot be read."""
    pair = arrays_behind(comparison, finding)
    return sorted_if_unordered(pair) if pair and pair.old.size else None


def inputs_at(comparison: Comparison, finding: Finding, elements: list[Element]) -> dict[str, list[Number]]:
    """Return the values at some elements of each dense input that broadcasts to the finding's shape."""
    if finding.operands is None or not has_plain_positions(finding):
        return {}
    shape, inputs = finding.operands.shape, comparison.new.run(finding.origin._replace(backend="inputs"))
    found = {}
    for name, entry in inputs.run.tensors.items():
        sizes = list(zip(reversed(entry.shape), reversed(shape), strict=False))
        fits = len(entry.shape) <= len(shape) and all(own in (1, size) for own, size in sizes)
        if not fits or entry.layout != "strided" or (is_upstream(name) and role(finding.name or "") != GRAD):
            continue
        with suppress(DamagedError):
            array = comparison.new.store.array(entry)
            found[name] = [_value_at(array, each.index) for each in elements]
    return dict(islice(found.items(), _MOST_INPUTS))


def _value_at(array: Array, index: tuple[int, ...]) -> Number:
    """Return the element that broadcasting puts at an index."""
    at = int(np.ravel_multi_index(index[len(index) - len(array.shape) :], array.shape, mode="clip"))
    value: Number = array.values(at, at + 1).item()
    return value


def error_map(pair: ArrayPair, *, height: int, width: int) -> ErrorMap:
    """Read a whole pair, and return a map of at most ``height`` by ``width`` cells. Raises ``DamagedError``."""
    rows, columns = matrix(pair.old.shape)
    cell = -(-rows // height), -(-columns // width)
    cells, counts = np.zeros((-(-rows // cell[0]), -(-columns // cell[1]))), np.zeros(len(_BINS), np.int64)
    worst: list[tuple[float, int]] = []
    dtype = coarser(pair)
    with np.errstate(all="ignore"):
        for down, across in _blocks(rows, columns):
            start, stop = down[0] * columns + across[0], down[-1] * columns + across[-1] + 1
            error, distances = _measured(pair.old.values(start, stop), pair.new.values(start, stop), dtype)
            counts[:-1] += np.bincount(np.searchsorted(_EDGES, distances, "right"), minlength=len(_BINS) - 1)
            counts[-1] += np.count_nonzero(np.isinf(error))
            _pool(cells, error.reshape(len(down), -1), down, across, cell)
            worst = _largest(worst, error, start)
    counts[0] = pair.old.size - counts[1:].sum()
    last = max(np.flatnonzero(counts[:-1]), default=0)
    shown = [
        (name, int(n))
        for place, (name, n) in enumerate(zip(_BINS, counts, strict=True))
        if n or place <= last
    ]
    unit = f"ULPs of {dtype.name}" if dtype.inexact else "units"
    return ErrorMap([_element(pair, at) for _, at in worst], shown, unit, cells, cell, (rows, columns))


def _blocks(rows: int, columns: int) -> Iterator[tuple[range, range]]:
    """Yield rectangles that are contiguous in memory."""
    tall = max(_BLOCK // columns, 1)
    for row in range(0, rows, tall):
        for column in range(0, columns, _BLOCK):
            yield range(row, min(row + tall, rows)), range(column, min(column + _BLOCK, columns))


def _measured(old: NDArray[Any], new: NDArray[Any], dtype: DType) -> tuple[Floats, NDArray[np.uint64]]:
    """Return each element's error, and the distances of those that differ and are finite."""
    if not dtype.inexact:
        exact = integer_distance(old, new)[0]
        return exact.astype(np.float64), np.minimum(exact[exact > 0].astype(np.float64), 2.0**32).astype(
            np.uint64
        )
    old, new = widened(old), widened(new)
    error = errors(old, new)
    differs = (error > 0) & np.isfinite(old) & np.isfinite(new)
    error[differs & np.isinf(error)] = np.finfo(np.float64).max
    old, new = old[differs], new[differs]
    parts = (np.real, np.imag) if "c" in (old.dtype.kind, new.dtype.kind) else (np.real,)
    return error, np.maximum.reduce(
        [ulp_distance(part(old).copy(), part(new).copy(), dtype)[0] for part in parts]
    )


def _pool(cells: Floats, error: Floats, down: range, across: range, cell: tuple[int, int]) -> None:
    places = []
    for axis, (span, size) in reversed(list(enumerate(zip((down, across), cell, strict=True)))):
        first, last = span[0] // size, span[-1] // size
        edges = np.maximum(np.arange(first, last + 1) * size - span[0], 0)
        error = np.maximum.reduceat(error, edges, axis=axis)
        places.append(slice(first, last + 1))
    cells[places[1], places[0]] = np.maximum(cells[places[1], places[0]], error)


def _largest(worst: list[tuple[float, int]], error: Floats, start: int) -> list[tuple[float, int]]:
    """Return the largest errors. On a tie, the first ones win."""
    places = np.flatnonzero(error > (worst[-1][0] if len(worst) == _WORST else 0))
    if places.size > _WORST:
        places = places[error[places] >= np.partition(error[places], -_WORST)[-_WORST]]
    places = places[np.argsort(-error[places], kind="stable")[:_WORST]]
    found = [(float(error[place]), start + int(place)) for place in places]
    return sorted([*worst, *found], key=lambda each: (-each[0], each[1]))[:_WORST]


def _element(pair: ArrayPair, at: int) -> Element:
    index = tuple(map(int, np.unravel_index(at, pair.old.shape)))
    old, new = (array.values(at, at + 1).item() for array in (pair.old, pair.new))
    return Element(index, old, new, pair.reference.values(at, at + 1).item() if pair.reference else None)
