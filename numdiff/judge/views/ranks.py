"""Viewing the recordings of distributed jobs as those of one process."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from numdiff.errors import DamagedError
from numdiff.judge.views.derived import DerivedStore
from numdiff.judge.views.joining import Freedom, Job, Match, Parts, Whole, best_match, each_replica, wholes
from numdiff.judge.views.layouts import Grid, grid_of
from numdiff.snapshot.ids import GRAD, MUTATED, PARAM, UPSTREAM, TensorId, case_key, params_of, role
from numdiff.snapshot.manifest import NO_RUN, TOTAL, Case, Entry, Run, leaf_names
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.recordings import BUFFER, DUMP, INPUT, timing_of
from numdiff.text import listed

_CALL, _RANK = "call", "rank"  # Axes of a case's key.
_INPUTS, _RESULTS = "inputs", ""  # The labels of a call's runs.

CallId = tuple[str, str]  # A case's kernel, and its key without the rank.


def ranks_text(ranks: list[int]) -> str:
    """Return "rank 1" or "ranks 0, 1"."""
    return f"rank{'s' * (len(ranks) > 1)} {listed(list(map(str, sorted(ranks))), 8)}"


def without_rank(id: str) -> str:
    """Return the id that a rank's call or tensor has once the ranks are joined."""
    return re.sub(rf"/{_RANK}=\d+,", "/", id)


def is_total(name: str) -> bool:
    """Return whether a result is a parameter's ``.grad``, and not one call's share of it."""
    return name.startswith(f"{GRAD}.{PARAM}.") and name.endswith(f".{TOTAL}")


@dataclass(frozen=True, eq=False)
class RankedCalls:
    """A recording's calls, each with the case that every rank stored of it."""

    snapshot: Snapshot

    @cached_property
    def calls(self) -> dict[CallId, dict[int, Case]]:
        found: dict[CallId, dict[int, Case]] = defaultdict(dict)
        for case in self.snapshot.manifest.cases:
            axes = {name: value for name, value in params_of(case.key).items() if name != _RANK}
            found[case.kernel, case_key(axes)][timing_of(case, self.snapshot).rank] = case
        return dict(found)

    @cached_property
    def ranks(self) -> list[int]:
        return sorted({rank for cases in self.calls.values() for rank in cases})

    def runs(self, id: TensorId) -> dict[int, Run]:
        """Return each rank's run. It is empty if the rank did not make the call."""
        cases = self.calls.get((id.kernel, id.key), {})
        return {rank: (rank in cases and cases[rank].run(id.backend or "")) or NO_RUN for rank in self.ranks}

    def entries(self, id: TensorId) -> dict[int, Entry]:
        """Return the entries of the ranks that have the tensor."""
        return {rank: run.tensors[id.name] for rank, run in self.runs(id).items() if id.name in run.tensors}

    def tensor_ids(self, call: CallId) -> Iterator[TensorId]:
        for label in (_INPUTS, _RESULTS):
            runs = self.runs(TensorId(*call, label)).values()
            yield from (
                TensorId(*call, label, name) for name in {n: None for run in runs for n in run.tensors}
            )

    def all_tensor_ids(self) -> Iterator[TensorId]:
        return (id for call in self.calls for id in self.tensor_ids(call))

    def first_case(self, call: CallId) -> Case:
        return next(iter(self.calls[call].values()))

    def parent(self, call: CallId) -> int:
        """Return when the call that made this one was entered, or 0 for the user's own code."""
        return timing_of(self.first_case(call), self.snapshot).parent

    def given(self) -> Iterator[TensorId]:
        """Yield the ids of the model's own arguments."""
        for call in self.calls:
            if not self.parent(call):
                yield from (id for id in self.tensor_ids(call) if role(id.name or "") == INPUT)

    @cached_property
    def job(self) -> Job:
        given = [self.entries(id) for id in self.given()]
        data = {rank: [each[rank].digest for each in given if rank in each] for rank in self.ranks}
        return Job(self.snapshot.store, self._finest_grid(), data)

    def _finest_grid(self) -> Grid:
        """Return the grid of the device mesh that tells the most kinds of parallelism apart."""
        grids = [np.array(self.ranks)]
        for id in self.all_tensor_ids() if len(self.ranks) > 2 else ():
            placements = {rank: each.placement for rank, each in self.entries(id).items() if each.placement}
            if len(placements) == len(self.ranks) and (grid := grid_of(placements)) is not None:
                grids.append(grid)
        return max(grids, key=lambda grid: grid.squeeze().ndim)


def are_split_alike(old: RankedCalls, new: RankedCalls) -> bool:
    """Return whether two recordings have the same ranks, each with the same part of the weights and of the data."""
    if old.ranks != new.ranks:
        return not (old.ranks and new.ranks)
    if len(old.ranks) == 1:
        return True
    # The first release did not store placements.
    placed = all(side.snapshot.manifest.request.get("placements") for side in (old, new))
    for id in (
        *old.given(),
        *(id for id in old.all_tensor_ids() if role(id.name or "") == PARAM or is_total(id.name or "")),
    ):
        was, now = old.entries(id), new.entries(id)
        for rank in was.keys() & now.keys():
            if was[rank].shape != now[rank].shape or (placed and was[rank].placement != now[rank].placement):
                return False
    return True


@dataclass(eq=False)
class Joiner:
    """Joins two recordings tensor by tensor, and remembers how."""

    old: RankedCalls
    new: RankedCalls
    matches: dict[TensorId, Match] = field(default_factory=dict)
    unmatched: set[TensorId] = field(default_factory=set)  # No layout gives these the other side's shape.

    def views(self) -> tuple[Snapshot, Snapshot]:
        """Return both recordings, each with one case for a call and with whole tensors."""
        for id in self.old.all_tensor_ids():
            with suppress(DamagedError):
                old, new = self._parts(self.old, id), self._parts(self.new, id)
                if old and new and (match := best_match(old, new, averaged=self.is_loss_averaged)):
                    self.matches[id] = match
                elif old and new:
                    self.unmatched.add(id)
        return self._view(self.old), self._view(self.new)

    @cached_property
    def is_loss_averaged(self) -> bool:
        """Whether the whole loss is the mean of the ranks' losses, and not their sum.

        The first gradient that can tell decides for all, so that a wrong factor in a later one is a failure.
        """
        timings = {call: timing_of(self.old.first_case(call), self.old.snapshot) for call in self.old.calls}

        def order(id: TensorId) -> tuple[int, int]:
            timing = timings[id.kernel, id.key]
            return timing.backward, -(timing.exit if id.backend == _INPUTS else timing.enter)

        for id in sorted(self.old.all_tensor_ids(), key=order):
            old, new = self._parts(self.old, id), self._parts(self.new, id)
            if not (old and new and old.freedom.follows_loss):
                continue
            with suppress(DamagedError):
                mean, total = (best_match(old, new, averaged=each) for each in (True, False))
                if mean and total and any(side.layout.factor != 1 for side in mean):
                    distances = mean.distance, total.distance
                    if distances[0] != distances[1]:
                        return distances[0] < distances[1]
        return True

    def _parts(self, side: RankedCalls, id: TensorId) -> Parts | None:
        """Return a tensor's parts, or None unless it is dense and every rank has it."""
        entries = side.entries(id)
        if len(entries) < len(side.ranks) or any(each.layout != "strided" for each in entries.values()):
            return None
        return Parts(side.job, entries, self._freedom(side, id, next(iter(entries.values()))))

    def _freedom(self, side: RankedCalls, id: TensorId, entry: Entry) -> Freedom:
        name, call, axes = id.name or "", (id.kernel, id.key), params_of(id.key)
        kind, parent, is_scalar = role(name), side.parent(call), math.prod(entry.shape) == 1
        is_state = kind in (PARAM, BUFFER) or name.startswith(f"{MUTATED}.{BUFFER}.") or is_total(name)
        if is_state or not (_CALL in axes or DUMP in axes) or (kind == INPUT and not parent):
            return Freedom()
        sharded, callers = self._sharded[side]
        if name.startswith(f"{GRAD}.{PARAM}."):
            return Freedom(True, True, call in sharded, True)
        # What leaves the model must be reduced, apart from a loss. Inside it, a sum may still be under way.
        follows_loss = kind == GRAD or (kind == UPSTREAM and not is_scalar)
        return Freedom(bool(parent) or is_scalar, False, bool(parent) and parent in callers, follows_loss)

    @cached_property
    def _sharded(self) -> dict[RankedCalls, tuple[set[CallId], set[int]]]:
        """For each side, the calls that have a shard for an argument or a weight, and the calls that made those."""
        found = {}
        for side, other in ((self.old, self.new), (self.new, self.old)):
            calls = {
                call
                for call in side.calls
                for id in side.tensor_ids(call)
                if role(id.name or "") in (INPUT, PARAM) and _is_shard(side.entries(id), other.entries(id))
            }
            found[side] = calls, set(map(side.parent, calls))
        return found

    def _view(self, side: RankedCalls) -> Snapshot:
        snapshot, store = side.snapshot, DerivedStore(side.snapshot.store)
        firsts = {call: side.first_case(call) for call in side.calls}
        if len(side.ranks) == 1 and all(each.id == "/".join(call) for call, each in firsts.items()):
            return snapshot
        cases = [
            replace(
                first,
                key=call[1],
                params=first.params | {_RANK: "0"},
                inputs=self._run(side, TensorId(*call, _INPUTS), store),
                backends={_RESULTS: self._run(side, TensorId(*call, _RESULTS), store)},
                reference=None,
            )
            for call, first in firsts.items()
        ]
        manifest = snapshot.manifest
        planned = len(cases) if manifest.planned == len(manifest.cases) else manifest.planned
        return replace(snapshot, manifest=replace(manifest, cases=cases, planned=planned), store=store)

    def _run(self, side: RankedCalls, id: TensorId, store: DerivedStore) -> Run:
        runs = side.runs(id)
        theirs = list((self.new if side is self.old else self.old).runs(id).values())
        joined = Run(
            failure=next((run.failure for run in runs.values() if run.failure), None),
            notes=list({note: None for run in runs.values() for note in run.notes}),
        )
        for name in leaf_names(*runs.values()):
            if all(name in run.tensors for run in runs.values()):
                found = self._tensor(side, id.leaf(name), store)
                if isinstance(found, Entry):
                    joined.tensors[name] = found
                else:
                    joined.unread[name] = found
            else:
                _join_plain(joined, name, runs, theirs[0])
        return joined

    def _tensor(self, side: RankedCalls, id: TensorId, store: DerivedStore) -> Entry | str:
        """Return the entry of the whole tensor, or why there is none."""
        entries = side.entries(id)
        for entry in entries.values():
            try:
                side.job.digest(entry)
            except DamagedError:
                return entry  # Judging it reports the damage.
        first, parts = next(iter(entries.values())), self._parts(side, id)
        if parts is None:
            same = len({tuple(map(_digest, (each, *each.parts.values()))) for each in entries.values()}) == 1
            return (
                first if same else f"the ranks hold different {first.layout} tensors, which cannot be joined"
            )
        if id in self.matches:
            return _entry(self.matches[id][side is self.new], store)
        for _, whole in wholes(parts, averaged=self.is_loss_averaged):
            if replicas := each_replica(whole):
                return _entry(replicas[0], store)
        return "the parts that the ranks hold do not fit together, or have a placement that cannot be joined"


def _digest(entry: Entry) -> str | None:
    return entry.digest


def _is_shard(own: Mapping[int, Entry], other: Mapping[int, Entry]) -> bool:
    """Return whether the ranks' parts of a tensor differ, and the other side has no whole tensor of their shape."""
    shapes = [{tuple(each.shape) for each in side.values()} for side in (own, other)]
    differ = [len(set(map(_digest, side.values()))) > 1 for side in (own, other)]
    return differ[0] and (differ[1] or shapes[0] != shapes[1])


def _entry(whole: Whole, store: DerivedStore) -> Entry:
    layout, entries = whole.layout, whole.parts.entries
    sources = {f"rank {rank}": entries[rank] for rank in layout.taken.ravel().tolist()}
    if len(sources) == 1 and layout.factor == 1:
        return next(iter(sources.values()))
    try:
        return store.add(whole.array, sources, (layout.taken.shape, layout.axes, layout.factor))
    except DamagedError:
        return next(iter(sources.values()))


def _join_plain(joined: Run, name: str, runs: Mapping[int, Run], theirs: Run) -> None:
    """Add a leaf that is not a tensor on every rank. Of plain values, one that differs from the other side's counts."""
    if all(name in run.values for run in runs.values()):
        values = [run.values[name] for run in runs.values()]
        joined.values[name] = max(values, key=lambda value: repr(value) != repr(theirs.values.get(name)))
    elif all(name in run.unread for run in runs.values()):
        joined.unread[name] = next(iter(runs.values())).unread[name]
        digests = {run.unread_digests.get(name) for run in runs.values()}
        if len(digests) == 1 and (shared := digests.pop()):
            joined.unread_digests[name] = shared
    elif lacking := [rank for rank, run in runs.items() if name not in run]:
        joined.unread[name] = f"it is absent on {ranks_text(lacking)}"
    else:
        joined.unread[name] = "it is not the same kind of value on every rank"
