"""``--trust-digests``: taking two tensors as identical, unread, when their manifests record one digest."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from numdiff.arrays import Array, Bytes, from_numpy
from numdiff.dtypes import DTYPES
from numdiff.errors import DamagedError
from numdiff.judge.assessment import Assessment, Pair
from numdiff.judge.cases import CasePair, CaseResult, compare_case
from numdiff.judge.jobs import Job
from numdiff.judge.values import assess
from numdiff.snapshot.manifest import Case, Entry, entries_of
from numdiff.snapshot.reader import SafetensorsStore, Snapshot, Store


def compare_trusting(cases: CasePair) -> Job[tuple[CaseResult, int]]:
    """With the number of tensors that were taken as identical."""
    old, new = cases.snapshots
    job = compare_case(replace(cases, snapshots=(_trusting(old, cases.old), _trusting(new, cases.new))))
    answer: Any = None
    trusted = 0
    while True:
        try:
            pairs = job.send(answer)
        except StopIteration as stop:
            return stop.value, trusted
        equal = list(map(_have_one_digest, pairs))
        trusted += sum(equal)
        measured = iter((yield [pair for pair, known in zip(pairs, equal, strict=True) if not known]))
        answer = [_identical() if known else next(measured) for known in equal]


def all_digests_agree(cases: CasePair) -> bool:
    old, new = (
        [each.digest for each in entries_of(case)] if case else None for case in (cases.old, cases.new)
    )
    return old == new and None not in (old or ())


@dataclass(frozen=True, eq=False)
class _Recorded:
    """A tensor's bytes, which are fetched only when they are asked for."""

    store: Store
    entry: Entry

    def read(self, start: int, stop: int) -> Bytes:
        return self._array.source.read(start, stop)

    @cached_property
    def _array(self) -> Array:
        array, entry = self.store.array(self.entry), self.entry
        if (array.dtype.name, list(array.shape)) != (entry.dtype, entry.shape):
            raise DamagedError(f"{entry.file}: {entry.key!r} is not the tensor that the manifest describes")
        return array


@dataclass(frozen=True)
class _Trusting:
    snapshot: Snapshot
    least_sizes: Counter[str]  # By file: the bytes of its tensors.

    def array(self, entry: Entry) -> Array:
        """A file that is gone, or too short for its tensors, is not trusted: its listing shows as much."""
        store, summary = self.snapshot.store, entry.summary
        if (
            entry.digest is None
            or entry.dtype not in DTYPES
            or min(entry.shape, default=1) < 0
            or summary is None
            or summary.nan >= math.prod(entry.shape)  # That is no evidence, and must be found to be none.
            or self.snapshot.folder.size(entry.file) <= self.least_sizes[entry.file]
        ):
            return store.array(entry)
        return Array(DTYPES[entry.dtype], tuple(entry.shape), _Recorded(store, entry))


def _trusting(snapshot: Snapshot, case: Case | None) -> Snapshot:
    if case is None or not isinstance(snapshot.store, SafetensorsStore):
        return snapshot
    sizes: Counter[str] = Counter()
    for entry in {(each.file, each.key): each for each in entries_of(case)}.values():
        sizes[entry.file] += math.prod(entry.shape) * DTYPES.get(entry.dtype, DTYPES["uint8"]).bits // 8
    return replace(snapshot, store=_Trusting(snapshot, sizes))


def _have_one_digest(pair: Pair) -> bool:
    old, new = pair.old.source, pair.new.source
    return isinstance(old, _Recorded) and isinstance(new, _Recorded) and old.entry.digest == new.entry.digest


@cache
def _identical() -> Assessment:
    one = from_numpy(np.ones(1))
    return assess([Pair(one, one)])[0]
