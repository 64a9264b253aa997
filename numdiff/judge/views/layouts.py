"""The ways in which ranks can share a tensor, and putting the whole tensor together for one of them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import Array
from numdiff.dtypes import DTYPES
from numdiff.judge.views.derived import Values, can_encode, computed, concatenated, widened
from numdiff.snapshot.manifest import MeshAxis, Placement

Grid = NDArray[np.int64]  # Ranks, with an axis for each kind of parallelism.

REPLICATE, SHARD, SUM, AVERAGE = "replicate", "shard", "sum", "avg"
_REDUCTIONS: dict[str, Any] = {SUM: np.add, AVERAGE: np.add, "max": np.maximum, "min": np.minimum}
_BLOCK = 1 << 20  # So many elements are compared at a time.


def grid_of(placements: Mapping[int, Placement]) -> Grid | None:
    """Return the ranks by their coordinates, or None if those do not fill a grid.

    A mesh may cover only some of the job's ranks, so the first axis goes from one such mesh to the next.
    """
    meshes = sorted({each.mesh for each in placements.values()})
    ranks = {
        (meshes.index(each.mesh), *(axis.index for axis in each.axes)): rank
        for rank, each in placements.items()
    }
    if len(set(map(len, ranks))) != 1 or len(ranks) != len(placements):
        return None
    shape = [len(set(indices)) for indices in zip(*ranks, strict=True)]
    if math.prod(shape) != len(ranks):
        return None
    return np.array([ranks[place] for place in sorted(ranks)]).reshape(shape)


def lines(grid: Grid, axis: int) -> list[list[int]]:
    """Return the groups of ranks that differ only along one axis."""
    found: list[list[int]] = np.moveaxis(grid, axis, -1).reshape(-1, grid.shape[axis]).tolist()
    return found


def varies(contents: Mapping[int, object], grid: Grid, axis: int) -> bool:
    """Return whether the ranks along an axis have different contents."""
    return any(contents[rank] != contents[line[0]] for line in lines(grid, axis) for rank in line)


@dataclass(frozen=True, eq=False)
class Layout:
    """One way to put a tensor together. Along an axis of replicas, ``index`` says which of them is taken."""

    grid: Grid
    axes: tuple[MeshAxis, ...]
    factor: float = 1.0  # The whole is multiplied by this.

    @property
    def taken(self) -> Grid:
        """The grid without the replicas that are not taken."""
        places = (
            slice(axis.index, axis.index + 1) if axis.kind == REPLICATE else slice(None) for axis in self.axes
        )
        return self.grid[tuple(places)]

    def join(self, parts: Mapping[int, Array]) -> Array | None:
        """Return the whole tensor, or None if the ranks' parts do not fit this layout."""
        whole = self._fold(parts, keep_first=False)
        if whole is None or self.factor == 1 or not whole.dtype.inexact:
            return whole
        return _reduced([whole], SUM, self.factor)

    def _fold(self, parts: Mapping[int, Array], *, keep_first: bool) -> Array | None:
        """Join the innermost axis first, as a later axis divides what an earlier one has sharded."""
        taken = self.taken
        arrays = {place: parts[int(taken[place])] for place in np.ndindex(taken.shape)}
        for at in sorted(range(taken.ndim), key=lambda at: (not self.axes[at].strided, -at)):
            groups: dict[tuple[int, ...], list[Array]] = {}
            for place, array in arrays.items():
                groups.setdefault((*place[:at], 0, *place[at + 1 :]), []).append(array)
            arrays = {}
            for place, group in groups.items():
                if (joined := _join_along(group, self.axes[at], keep_first=keep_first)) is None:
                    return None
                arrays[place] = joined
        return next(iter(arrays.values()))

    def owners(self, parts: Mapping[int, Array]) -> Array:
        """Return for each element of the whole the rank that holds it, or the first that holds a term of it."""

        def filled(rank: int) -> Array:
            return computed(
                DTYPES["int32"], parts[rank].shape, lambda start, stop: np.full(stop - start, rank)
            )

        found = self._fold({rank: filled(rank) for rank in parts}, keep_first=True)
        assert found is not None
        return found

    def sharing_with(self, rank: int, contents: Mapping[int, object]) -> list[int]:
        """Return the ranks that hold the same elements as this one: its equal replicas, and the other terms."""
        place = np.argwhere(self.grid == rank)[0]
        around = (
            at if axis.kind == SHARD else slice(None) for at, axis in zip(place, self.axes, strict=True)
        )
        ranks = np.ravel(self.grid[tuple(around)]).tolist()
        return [each for each in ranks if self.has_terms or contents[each] == contents[rank]]

    @property
    def has_terms(self) -> bool:
        """Whether each element is computed from the values of several ranks."""
        sizes = zip(self.axes, self.grid.shape, strict=True)
        return any(axis.kind in _REDUCTIONS and size > 1 for axis, size in sizes)

    def with_each_replica(self, contents: Mapping[int, object]) -> list["Layout"]:
        """Return the layout once for each choice among replicas that differ. There is one if they all agree."""
        choices = [
            [MeshAxis(REPLICATE, index) for index in range(self.grid.shape[at])]
            if axis.kind == REPLICATE and varies(contents, self.grid, at)
            else [axis]
            for at, axis in enumerate(self.axes)
        ]
        layouts = (Layout(self.grid, axes, self.factor) for axes in product(*choices))
        distinct: dict[object, Layout] = {}
        for each in layouts:
            distinct.setdefault(tuple(contents[rank] for rank in each.taken.ravel().tolist()), each)
        return list(distinct.values())


def _join_along(arrays: Sequence[Array], axis: MeshAxis, *, keep_first: bool) -> Array | None:
    if len(arrays) == 1:
        return arrays[0]
    if axis.kind == SHARD:
        return concatenated(arrays, axis.dim)
    return (
        arrays[0]
        if keep_first
        else _reduced(arrays, axis.kind, 1 / len(arrays) if axis.kind == AVERAGE else 1)
    )


def _reduced(arrays: Sequence[Array], kind: str, factor: float) -> Array | None:
    dtype, shape = arrays[0].dtype, arrays[0].shape
    if kind not in _REDUCTIONS or not can_encode(dtype) or (factor != 1 and not dtype.inexact):
        return None
    if any((each.dtype, each.shape) != (dtype, shape) for each in arrays):
        return None

    def compute(start: int, stop: int) -> Values:
        total = reduce(_REDUCTIONS[kind], (widened(each.values(start, stop)) for each in arrays))
        return total if factor == 1 else total * factor

    return computed(dtype, shape, compute)


def _blocks(one: Array, other: Array) -> Iterator[tuple[int, Values, Values]]:
    """Yield each block's start, its squared errors, and the squares of its finite values on both sides."""
    for start in range(0, one.size, _BLOCK):
        first, second = (widened(each.values(start, start + _BLOCK) * 1.0) for each in (one, other))
        with np.errstate(all="ignore"):
            same = (first == second) | (np.isnan(first) & np.isnan(second))
            errors = np.where(same, 0, np.abs(first - second) ** 2)
            sizes = np.abs(first) ** 2 + np.abs(second) ** 2
        yield start, np.where(np.isnan(errors), np.inf, errors), sizes[np.isfinite(sizes)]


def distance(one: Array, other: Array) -> float:
    """Return the norm of the difference between arrays of one shape, as a share of their own norms."""
    error = size = 0.0
    for _, errors, sizes in _blocks(one, other):
        error, size = error + float(errors.sum()), size + float(sizes.sum())
    return math.sqrt(error / size) if 0 < size < math.inf else math.inf if error else 0.0


def errors_by_owner(one: Array, other: Array, owners: Array) -> dict[int, float]:
    """Return the norm of the difference in the elements of each owner."""
    totals: dict[int, float] = {}
    for start, errors, _ in _blocks(one, other):
        for owner, error in enumerate(np.bincount(owners.values(start, start + _BLOCK), errors).tolist()):
            totals[owner] = totals.get(owner, 0.0) + error
    return {owner: math.sqrt(error) for owner, error in totals.items() if error}
