"""The record that ``accept`` keeps of each change: its verdict, and its error before and after."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from numdiff.gate.case_merge import Merged, state
from numdiff.judge.assessment import Accuracy, Assessment
from numdiff.judge.finding import Finding
from numdiff.judge.jobs import Job, together
from numdiff.judge.leaves import judge_leaf
from numdiff.judge.references import reference_of
from numdiff.judge.runs import Place, RunPair, View
from numdiff.snapshot.manifest import AcceptedChange, Case
from numdiff.snapshot.reader import Snapshot

_NEGLIGIBLE = 0.01  # Of a tensor's own error. A float64 reference moves by far less from version to version.


@dataclass(frozen=True)
class Source:
    """One side's case, with the snapshot that holds its bytes."""

    snapshot: Snapshot
    case: Case | None

    def view(self, backend: str, name: str) -> View | None:
        run = self.case.backends.get(backend) if self.case else None
        return View(self.snapshot, run, "it") if run and state(run, name) is not None else None


def changes_of(merged: Merged, old: Source, new: Source) -> Job[list[AcceptedChange]]:
    case = old.case or new.case
    assert case is not None
    with_leaves = {backend for backend, name in merged.changed if name is not None}
    jobs = (
        _change(merged, Place.of(case, backend), name, old, new)
        for backend, name in merged.changed
        if name is not None
    )
    return [*(yield from together(jobs)), *_of_runs(merged, case, with_leaves, old, new)]


def _of_runs(
    merged: Merged, case: Case, with_leaves: set[str], old: Source, new: Source
) -> Iterator[AcceptedChange]:
    for backend, _ in merged.changed:
        if backend not in with_leaves:
            was, now = (side.case is not None and backend in side.case.backends for side in (old, new))
            yield AcceptedChange(
                Place.of(case, backend).id(), "uncovered" if was and now else "added" if now else "missing"
            )


def _change(merged: Merged, place: Place, name: str, old: Source, new: Source) -> Job[AcceptedChange]:
    change = yield from _measured(merged, place, name, old, new)
    was, now = (reference_of((side.snapshot, side.case), "", given=False) for side in (old, new))
    if name not in merged.new_references or merged.new_inputs or not was or not now or name not in now:
        return change
    figures = (yield from judge_leaf(RunPair(place, was, now), name)).assessment
    moved = _moved(figures) if figures and not figures.nonfinite else None
    return replace(change, new_reference=moved is None or moved > _NEGLIGIBLE * (change.before or 0))


def _measured(merged: Merged, place: Place, name: str, old: Source, new: Source) -> Job[AcceptedChange]:
    backend, id = place.backend or "", place.id(name)
    was, now = old.view(backend, name), new.view(backend, name)
    if was and now and not merged.new_inputs:
        finding = yield from _judged(place, name, was, now, old)
        figures = finding.assessment
        if figures is not None and not figures.nonfinite:
            before, after = _error(figures.old_accuracy), _error(figures.new_accuracy)
            return AcceptedChange(id, finding.verdict, before, after, _moved(figures))
        if figures is not None:
            return AcceptedChange(id, finding.verdict, (yield from _own_error(place, name, was, old)))
        verdict = finding.verdict
    else:
        verdict = "inputs" if was and now else "added" if now else "missing"
    before = yield from _own_error(place, name, was, old)
    return AcceptedChange(id, verdict, before, (yield from _own_error(place, name, now, new)))


def _judged(place: Place, name: str, was: View, now: View, true: Source) -> Job[Finding]:
    reference = reference_of((true.snapshot, true.case), place.backend or "", given=False)
    return (yield from judge_leaf(RunPair(place, was, now, reference, always_measure=True), name))


def _own_error(place: Place, name: str, view: View | None, source: Source) -> Job[float | None]:
    figures = (yield from _judged(place, name, view, view, source)).assessment if view else None
    return _error(figures.old_accuracy) if figures else None


def _error(accuracy: Accuracy | None) -> float | None:
    return float(accuracy.rel_rms_error) if accuracy and math.isfinite(accuracy.rel_rms_error) else None


def _moved(figures: Assessment) -> float | None:
    if not figures.max_abs_error:
        return 0.0
    decibels = figures.sqnr_db
    return 10 ** (-decibels / 20) if decibels is not None and -6000 < decibels < math.inf else None
