"""The record that ``accept`` keeps of each change: its verdict, and its error before and after."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from numdiff.gate.case_merge import LeafKey, MergedCase
from numdiff.judge.pairs import CasePair, TensorPair, reference_of
from numdiff.judge.pipeline import Checked, judge, judge_pair
from numdiff.judge.policy.rules import Tolerance
from numdiff.judge.tolerance.assessment import Accuracy, Assessment
from numdiff.snapshot.ids import TensorId
from numdiff.snapshot.manifest import AcceptedChange, Case
from numdiff.snapshot.reader import RunRef

_NEGLIGIBLE = 0.01  # A share of a tensor's own error. A float64 reference moves by far less between versions.


@dataclass(frozen=True)
class _AlignedAccept:
    cases: CasePair
    merged: MergedCase
    results: dict[LeafKey, TensorPair]  # The changed results that both sides made from the same inputs.
    references: dict[str, TensorPair]  # The references that are replaced with them, by name.

    @property
    def pairs(self) -> list[TensorPair]:
        return [*self.results.values(), *self.references.values()]


def measure_changes(merges: Iterable[tuple[CasePair, MergedCase]]) -> list[AcceptedChange]:
    """Return a record of each result that an accept changes, judged by the default rule."""
    return [change for changes in judge(merges, _align_case, _annotate_case) for change in changes]


def _align_case(merge: tuple[CasePair, MergedCase]) -> _AlignedAccept:
    cases, merged = merge
    aligned = _AlignedAccept(cases, merged, {}, {})
    references = cases.run("reference")
    for backend, name in () if merged.new_inputs else merged.changed:
        runs = replace(cases.run(backend), always_measure=True)
        if name is not None and name in runs.old and name in runs.new:
            aligned.results[backend, name] = runs.pair(name)
        if (
            name is not None
            and name in merged.new_references
            and name in references.new
            and not references.old.is_absent
        ):
            aligned.references[name] = replace(references.pair(name), reference=None)
    return aligned


def _annotate_case(aligned: _AlignedAccept, checked: Checked) -> list[AcceptedChange]:
    leaves = [(backend, name) for backend, name in aligned.merged.changed if name is not None]
    changes = [_leaf_change(aligned, backend, name, checked) for backend, name in leaves]
    with_leaves = {backend for backend, _ in leaves}
    for runs in (
        aligned.cases.run(backend) for backend, _ in aligned.merged.changed if backend not in with_leaves
    ):
        verdict = "missing" if runs.new.is_absent else "added" if runs.old.is_absent else "uncovered"
        changes.append(AcceptedChange(str(runs.id), verdict))
    return changes


def _leaf_change(aligned: _AlignedAccept, backend: str, name: str, checked: Checked) -> AcceptedChange:
    cases, pair = aligned.cases, aligned.results.get((backend, name))
    runs, figures = cases.run(backend), checked[pair].assessment if pair else None
    id = runs.id.leaf(name)
    verdict = (
        checked[pair].verdict
        if pair
        else "missing"
        if name not in runs.new
        else "inputs"
        if name in runs.old
        else "added"
    )
    if figures is not None and not figures.nonfinite:
        change = AcceptedChange(
            str(id), verdict, _error(figures.old_accuracy), _error(figures.new_accuracy), _moved(figures)
        )
    else:
        after = None if figures else _own_error(id, runs.new, cases.new)
        change = AcceptedChange(str(id), verdict, _own_error(id, runs.old, cases.old), after)
    if name not in aligned.references:
        return change
    figures = checked[aligned.references[name]].assessment
    moved = _moved(figures) if figures and not figures.nonfinite else None
    return replace(change, new_reference=moved is None or moved > _NEGLIGIBLE * (change.before or 0))


def _own_error(id: TensorId, side: RunRef, case: Case | None) -> float | None:
    """Return one side's error against its own reference, for a result that cannot be held to the other side."""
    if (id.name or "") not in side:
        return None
    pair = TensorPair(id, side, side, reference_of(side.snapshot, case), Tolerance(), always_measure=True)
    figures = judge_pair(pair).assessment
    return _error(figures.old_accuracy) if figures else None


def _error(accuracy: Accuracy | None) -> float | None:
    return float(accuracy.rel_rms_error) if accuracy and math.isfinite(accuracy.rel_rms_error) else None


def _moved(figures: Assessment) -> float | None:
    if not figures.max_abs_error:
        return 0.0
    decibels = figures.sqnr_db
    return 10 ** (-decibels / 20) if decibels is not None and -6000 < decibels < math.inf else None
