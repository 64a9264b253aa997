"""Choosing how the parts that ranks hold of one tensor are joined.

A ``DTensor`` says how it is placed. A plain tensor does not, so its role and its neighbours decide which layouts it
may have, the other side's shape rules most of those out, and the values choose among what is left.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from numdiff.arrays import Array
from numdiff.judge.views.layouts import (
    AVERAGE,
    REPLICATE,
    SHARD,
    SUM,
    Grid,
    Layout,
    distance,
    grid_of,
    lines,
    varies,
)
from numdiff.snapshot.integrity import digest
from numdiff.snapshot.manifest import Entry, MeshAxis
from numdiff.snapshot.tensors import Store

# Terms of a sum have little in common. Values that are nearer than this are replicas, whose sum would hide a
# reduction that averages where it should add.
_TERMS_APART = 1 / 16
_NEARLY_AS_CLOSE = 2  # The simpler layout wins unless another is so many times as close.


class Freedom(NamedTuple):
    """What a tensor may be besides replicas and shards, where it does not say so itself."""

    batch_term: bool = False  # A term of a sum or a mean over ranks that have different data.
    always_batch_term: bool = False  # It is one even if the ranks agree, as a weight's gradient is.
    shard_term: bool = False  # A term of a sum over ranks that have the same data, and shards of the model.
    follows_loss: bool = False  # A gradient, whose size depends on how the ranks' losses are combined.


@dataclass(frozen=True, eq=False)
class Job:
    """The ranks of one recording. One process is a job with one rank."""

    store: Store
    grid: Grid  # For plain tensors.
    data: Mapping[int, object]  # What tells each rank's inputs to the model from those of another.
    _digests: dict[tuple[str, str], str] = field(default_factory=dict)

    def digest(self, entry: Entry) -> str:
        """Return the digest of what the file holds now, since a replica that is taken to be equal is not judged."""
        if (entry.file, entry.key) not in self._digests:
            self._digests[entry.file, entry.key] = digest(self.store.array(entry))
        return self._digests[entry.file, entry.key]


@dataclass(frozen=True, eq=False)
class Parts:
    """One tensor of one recording, as each rank stored it."""

    job: Job
    entries: Mapping[int, Entry]
    freedom: Freedom

    @cached_property
    def arrays(self) -> dict[int, Array]:
        """Each rank's values. Raises ``DamagedError``."""
        return {rank: self.job.store.array(entry) for rank, entry in self.entries.items()}

    @cached_property
    def contents(self) -> dict[int, object]:
        """What is equal for ranks whose values are. Raises ``DamagedError``."""
        if len(self.entries) == 1:
            return dict.fromkeys(self.entries)
        return {rank: self.job.digest(entry) for rank, entry in self.entries.items()}

    def layouts(self, *, averaged: bool) -> Iterator[tuple[int, Layout]]:
        """Yield each possible layout, the simplest first, with the number of axes on which it takes equal parts
        for shards.
        """
        placements = {rank: each.placement for rank, each in self.entries.items() if each.placement}
        declared = next(iter(placements.values())).axes if placements else []
        grid = grid_of(placements) if placements else self.job.grid
        if grid is None or grid.size != len(self.entries):
            return
        open_axes = range(grid.ndim - len(declared))
        batch = [at for at in open_axes if varies(self.job.data, grid, at)]
        for axes in product(*(self._choices(grid, at, is_batch=at in batch) for at in open_axes)):
            split = [grid.shape[at] for at in batch if axes[at].kind != REPLICATE]
            factor = 1 / float(np.prod(split)) if averaged and self.freedom.follows_loss else 1.0
            unlikely = sum(axes[at].kind == SHARD and not varies(self.contents, grid, at) for at in open_axes)
            yield unlikely, Layout(grid, (*axes, *(replace(each, index=0) for each in declared)), factor)

    def _choices(self, grid: Grid, at: int, *, is_batch: bool) -> list[MeshAxis]:
        freedom = self.freedom
        if grid.shape[at] == 1:
            return [MeshAxis(REPLICATE)]
        if is_batch and freedom.always_batch_term:
            return [MeshAxis(SUM)]
        sizes = zip(*(each.shape for each in self.entries.values()), strict=False)
        # Where one rank has every row and the others have none, they have lost their replicas.
        dims = (dim for dim, each in enumerate(sizes) if is_batch or not 1 < max(each) == sum(each))
        choices = [MeshAxis(REPLICATE), *(MeshAxis(SHARD, dim=dim) for dim in dims)]
        if is_batch and freedom.batch_term:
            return [*choices, MeshAxis(SUM), *[MeshAxis(AVERAGE)] * (not freedom.follows_loss)]
        may_be_terms = not is_batch and freedom.shard_term and varies(self.contents, grid, at)
        return [*choices, *[MeshAxis(SUM)] * may_be_terms]

    def are_replicas_summed(self, layout: Layout) -> bool:
        """Return whether a layout guesses a sum over ranks that have the same data and nearly the same values."""
        placement = next(iter(self.entries.values())).placement
        for at, axis in enumerate(layout.axes[: layout.grid.ndim - len(placement.axes if placement else ())]):
            if axis.kind == SUM and not varies(self.job.data, layout.grid, at):
                first, *others = (self.arrays[rank] for rank in lines(layout.grid, at)[0])
                if all(distance(first, other) < _TERMS_APART for other in others):
                    return True
        return False


class Whole(NamedTuple):
    """A tensor that was put together."""

    parts: Parts
    layout: Layout
    array: Array
    replicas_differ: bool = False


class Match(NamedTuple):
    """One tensor, whole on both sides and in one shape."""

    old: Whole
    new: Whole

    @property
    def distance(self) -> float:
        return distance(self.old.array, self.new.array)


def wholes(parts: Parts, *, averaged: bool) -> list[tuple[int, Whole]]:
    """Return the tensor in each layout that its parts fit. Raises ``DamagedError``."""
    joined = ((cost, layout, layout.join(parts.arrays)) for cost, layout in parts.layouts(averaged=averaged))
    return [(cost, Whole(parts, layout, array)) for cost, layout, array in joined if array is not None]


def best_match(old: Parts, new: Parts, *, averaged: bool) -> Match | None:
    """Return both sides in the layouts that agree best, or None if none give them one shape. Raises ``DamagedError``.

    Of replicas that differ, the one that is furthest from the other side stands for all.
    """
    pairs = product(wholes(old, averaged=averaged), wholes(new, averaged=averaged))
    fitting = [(a + b, Match(was, now)) for (a, was), (b, now) in pairs if was.array.shape == now.array.shape]
    possible = [
        (cost, option)
        for cost, match in fitting
        if not any(side.parts.are_replicas_summed(side.layout) for side in match)
        and (option := _with_each_replica(match))
    ]
    least = min((cost for cost, _ in possible), default=0)
    options = [option for cost, option in possible if cost == least]
    if sum(map(len, options)) <= 1:
        return options[0][0] if options else None
    furthest = [
        max(((each.distance, each) for each in option), key=lambda item: item[0]) for option in options
    ]
    nearest = min(far for far, _ in furthest)
    return next(match for far, match in furthest if far <= _NEARLY_AS_CLOSE * nearest)


def _with_each_replica(match: Match) -> list[Match]:
    return [Match(was, now) for was, now in product(*map(each_replica, match))]


def each_replica(whole: Whole) -> Sequence[Whole]:
    """Return the tensor for each choice among replicas that differ. There is none if their shapes or dtypes do."""
    layouts = whole.layout.with_each_replica(whole.parts.contents)
    arrays = [(layout, layout.join(whole.parts.arrays)) for layout in layouts]
    found = [
        Whole(whole.parts, layout, array, len(layouts) > 1)
        for layout, array in arrays
        if array is not None and (array.dtype, array.shape) == (whole.array.dtype, whole.array.shape)
    ]
    return found if len(found) == len(layouts) else []
