"""Viewing two recordings with the weights of each fused module where the side that fused it has them."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from numdiff.errors import DamagedError
from numdiff.judge.views.derived import DerivedStore, computed, widened
from numdiff.snapshot.ids import GRAD, PARAM
from numdiff.snapshot.manifest import NO_RUN, Case, Entry, Run
from numdiff.snapshot.reader import Snapshot, paired_cases
from numdiff.snapshot.recordings import (
    prefix_of,
    replayed_from,
    timing_of,
)


def with_fused_weights(old: Snapshot, new: Snapshot) -> tuple[Snapshot, Snapshot]:
    """Give the weights of each call that only one side made, and their gradients, to the call around it.

    That is where the other side has them, since the module's own code uses them there.
    """
    pairs = paired_cases(old, new)
    shared = [(was.id, now.id) for was, now in pairs if was and now]
    if len(shared) in (0, len(pairs)):
        return old, new
    return _view(old, {was for was, _ in shared}), _view(new, {now for _, now in shared})


def _view(snapshot: Snapshot, shared: Container[str]) -> Snapshot:
    calls, store = CallTree(snapshot), DerivedStore(snapshot.store)
    # Where a replay gives a module the gradient of a weight inside it, that is already the whole.
    total = _first if replayed_from(snapshot) else partial(_sum, store)
    cases = [
        with_weights_of(case, calls.fused_into(case, shared), total) if case.id in shared else case
        for case in snapshot.manifest.cases
    ]
    return replace(snapshot, manifest=replace(snapshot.manifest, cases=cases), store=store)


class CallTree:
    """Knows which of a recording's calls made which."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._within: dict[tuple[int, int], list[Case]] = defaultdict(list)  # By a call's rank and entry.
        for case in snapshot.manifest.cases:
            timing = timing_of(case, snapshot)
            if 0 < timing.parent < timing.enter:
                self._within[timing.rank, timing.parent].append(case)

    def fused_into(self, case: Case, shared: Container[str]) -> Iterator[Case]:
        """Yield the calls within one whose work it does itself on a side that has only the ``shared`` ids."""
        timing = timing_of(case, self._snapshot)
        for child in self._within[timing.rank, timing.enter]:
            if child.id not in shared:
                yield child
                yield from self.fused_into(child, shared)


def _first(shares: Sequence[Entry]) -> Entry:
    return shares[0]


def _sum(store: DerivedStore, shares: Sequence[Entry]) -> Entry | None:
    """Return the sum of several calls' shares of a gradient, or None if they cannot be added."""
    if len(shares) == 1:
        return shares[0]
    if any(each.layout != "strided" or each.shape != shares[0].shape for each in shares):
        return None
    try:
        arrays = list(map(store.array, shares))
        total = computed(
            arrays[0].dtype,
            arrays[0].shape,
            lambda start, stop: np.sum([widened(each.values(start, stop)) for each in arrays], axis=0),
        )
        sources = {f"share {number}": each for number, each in enumerate(shares)}
        return replace(store.add(total, sources, "sum"), model_noise=None)
    except DamagedError:
        return None


def with_weights_of(
    parent: Case, children: Iterable[Case], total: Callable[[Sequence[Entry]], Entry | None] = _first
) -> Case:
    """Return a call as it would have been recorded if its own code had used the weights of these calls within it."""
    prefix, results = prefix_of(parent.kernel), parent.backends.get("", NO_RUN)
    weights: dict[str, Entry] = {}
    shares: dict[str, list[Entry]] = defaultdict(list)
    for child in (each for each in children if each.kernel.startswith(prefix)):
        below = child.kernel.removeprefix(prefix)
        weights = dict(_renamed(child.inputs, f"{PARAM}.", below)) | weights
        for name, entry in _renamed(child.backends.get("", NO_RUN), f"{GRAD}.{PARAM}.", below):
            shares[name].append(entry)
    if not weights:
        return parent
    tensors, unread = dict(results.tensors), dict(results.unread)
    for name, entries in shares.items():
        if (summed := total([tensors.pop(name), *entries] if name in tensors else entries)) is None:
            unread[name] = "it is the sum of several calls' shares, which cannot be added"
        else:
            tensors[name] = summed
    return replace(
        parent,
        inputs=replace(parent.inputs, tensors=weights | parent.inputs.tensors),
        backends={"": replace(results, tensors=tensors, unread=unread)},
    )


def _renamed(run: Run, start: str, below: str) -> Iterator[tuple[str, Entry]]:
    """Yield the tensors whose names have this start, as the module around theirs would name them."""
    for name, entry in run.tensors.items():
        if name.startswith(start):
            yield f"{start}{below}.{name.removeprefix(start)}", entry
