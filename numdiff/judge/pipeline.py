"""The one pipeline that judges tensors: align, measure, check, annotate.

``compare``, ``verify``, recordings and ``accept`` each bring an ``align`` and an ``annotate`` function, and share the
two steps between them. docs/architecture.md has the overview.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

from numdiff.judge.check import check_pair
from numdiff.judge.measure import measure_pairs
from numdiff.judge.pairs import TensorPair
from numdiff.judge.results import Finding
from numdiff.judge.tolerance.values import Progress
from numdiff.snapshot.reader import Snapshot

_BATCH = 2048  # So many pairs are measured together: enough to repay an engine's start, and few enough to bound memory.


class Aligned(Protocol):
    """What ``align`` makes of one case: the pairs to judge, and whatever else its ``annotate`` needs."""

    @property
    def pairs(self) -> Sequence[TensorPair]: ...


Checked = Mapping[TensorPair, Finding]
CaseT = TypeVar("CaseT")
AlignedT = TypeVar("AlignedT", bound=Aligned)
ResultT = TypeVar("ResultT")


def judge(
    cases: Iterable[CaseT],
    align: Callable[[CaseT], AlignedT],
    annotate: Callable[[AlignedT, Checked], ResultT],
    progress: Progress | None = None,
) -> list[ResultT]:
    """Judge the cases, and return what ``annotate`` makes of each."""
    results = []
    # 1. Align: decide from the manifests alone which tensors are to be held to which.
    for aligned in _in_batches(map(align, cases)):
        pairs = [pair for case in aligned for pair in case.pairs]
        checked = {}
        for start in range(0, len(pairs), _BATCH):  # One file of tensors is one case, and may exceed a batch.
            batch = pairs[start : start + _BATCH]
            # 2. Measure: read the tensors, and compute their error statistics in bulk.
            measured = measure_pairs(batch, progress)
            # 3. Check: hold each pair to its tolerance.
            for pair, measurement in zip(batch, measured, strict=True):
                checked[pair] = check_pair(pair, measurement)
        # 4. Annotate: put each case's findings into their context.
        results += [annotate(case, checked) for case in aligned]
    return results


def judge_pair(pair: TensorPair) -> Finding:
    """Measure and check one more pair, for an ``annotate`` function that finds that it needs a second look."""
    return check_pair(pair, measure_pairs([pair])[0])


def _in_batches(cases: Iterable[AlignedT]) -> Iterator[list[AlignedT]]:
    batch: list[AlignedT] = []
    size = 0
    for case in cases:
        batch.append(case)
        size += len(case.pairs)
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    yield batch


def byte_counter(report: Callable[[int, int], None] | None, *snapshots: Snapshot) -> Progress | None:
    """Return a ``Progress`` that tells ``report`` the bytes read so far, and the total that the manifests foretell."""
    if report is None:
        return None
    runs = (
        run
        for each in snapshots
        for case in each.manifest.cases
        for run in (case.inputs, *case.backends.values())
    )
    total, done = sum(entry.nbytes for run in runs for entry in run.tensors.values()), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        report(min(done, total), total)

    return advance
