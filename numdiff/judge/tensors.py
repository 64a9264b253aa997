"""Judging two tensors: their shapes, dtypes, values and repeats."""

from dataclasses import dataclass, replace

from numdiff.errors import DamagedError
from numdiff.judge.assessment import Assessment, Pair
from numdiff.judge.finding import PASSING, UNCOVERED, Finding, Tolerance, remarked, with_problem
from numdiff.judge.floors import floor
from numdiff.judge.jobs import Job
from numdiff.judge.layouts import Stored, align, located, shape_mismatch
from numdiff.judge.remarks import edits, layout_change, proves_nothing
from numdiff.judge.runs import RunPair, View, as_tensors, is_empty, is_single
from numdiff.snapshot.manifest import float_of


@dataclass(frozen=True, slots=True)
class _Aligned:
    pair: Pair
    repeats: list[Pair]  # New's other runs, each against old.
    places: Stored  # Gives the positions in the pair's arrays their meaning.


def judge_tensors(runs: RunPair, name: str, tolerance: Tolerance) -> Job[Finding]:
    """Raises ``DamagedError``."""
    old, new = runs.old.tensor(name), runs.new.tensor(name)
    mismatch = shape_mismatch(old, new)
    if mismatch or is_empty(old):
        finding = runs.finding(
            name, "shape" if mismatch else "identical", mismatch, old=old.side, new=new.side
        )
        finding = remarked(finding, notes=() if mismatch else ["proves nothing: it is empty"])
    else:
        finding = yield from _measured(runs, name, tolerance, old, new)
    if old.array.dtype is not new.array.dtype:
        change = f"{old.array.dtype.name} -> {new.array.dtype.name}"
        within = "; values within the tolerance" if finding.is_evidence else ""
        finding = with_problem(finding, "dtype", change + within)
    notes = (*layout_change(old.entry, new.entry), *proves_nothing(old, tolerance.rule))
    warnings = () if finding.verdict == "identical" else edits(name, runs.old, runs.new, runs.reference)
    return remarked(finding, notes=notes, warnings=warnings)


def judge_numbers(runs: RunPair, name: str, tolerance: Tolerance, *numbers: float | complex) -> Job[Finding]:
    """Old's and new's Python floats, such as a loss after ``item()``."""
    true = None if runs.reference is None else runs.reference.number(name)
    noise, later = (
        [] if (other := float_of(view.run.repeats.get(name))) is None else [other]
        for view in (runs.old, runs.new)
    )
    old, new, *others = as_tensors(*numbers, *noise, *later, single=is_single(numbers[0], true))
    reference = None if true is None else as_tensors(true)[0].array
    arrays = [each.array for each in others]
    pair = Pair(old.array, new.array, reference, tolerance.rule, tuple(arrays[: len(noise)]))
    aligned = _Aligned(pair, [replace(pair, new=array) for array in arrays[len(noise) :]], old)
    first, *repeats = yield [pair, *aligned.repeats]
    finding = assessed(runs, name, tolerance, first, pair, old, new)
    return (yield from _with_repeats(finding, aligned, repeats, runs.new.label)) if repeats else finding


def assessed(
    runs: RunPair,
    name: str,
    tolerance: Tolerance,
    assessment: Assessment,
    pair: Pair,
    old: Stored,
    new: Stored,
) -> Finding:
    """The finding that an assessment amounts to."""
    verdict, reason = assessment.verdict, assessment.reason
    return runs.place.finding(
        name,
        verdict,
        reason or ("all NaN on both sides" if verdict == UNCOVERED else None),
        problems=assessment.problems,
        old=old.side,
        new=new.side,
        tolerance=tolerance,
        assessment=None if verdict == "corrupt" else assessment,
        notes=assessment.notes,
        pair=None if verdict in PASSING else pair,
    )


def _measured(runs: RunPair, name: str, tolerance: Tolerance, old: Stored, new: Stored) -> Job[Finding]:
    aligned = _aligned(runs, name, tolerance, old, new)
    first, *later = yield [aligned.pair, *aligned.repeats]
    finding = assessed(runs, name, tolerance, located(first, aligned.places), aligned.pair, old, new)
    if aligned.pair.noise:
        finding = remarked(finding, notes=[f"{runs.old.label} varies from run to run"])
    if later:
        finding = yield from _with_repeats(finding, aligned, later, runs.new.label)
    return finding


def _aligned(runs: RunPair, name: str, tolerance: Tolerance, old: Stored, new: Stored) -> _Aligned:
    references = _reference(runs, name, old)
    least = floor(runs.old, runs.reference, name)
    noise, repeats = _repeats(runs.old, name, old), _repeats(runs.new, name, old)
    tensors = align([old, new, *references, *noise, *repeats])
    first, second, *others = [tensor.array for tensor in tensors]
    reference = others.pop(0) if references else None
    pair = Pair(
        first, second, reference, tolerance.rule, tuple(others[: len(noise)]), least, runs.always_measure
    )
    return _Aligned(pair, [pair.of(first, array) for array in others[len(noise) :]], tensors[0])


def _repeats(view: View, name: str, old: Stored) -> list[Stored]:
    if not view.run.tensors[name].repeats:
        return []
    return [each for each in view.repeats(name) if not shape_mismatch(old, each)]


def _reference(runs: RunPair, name: str, old: Stored) -> list[Stored]:
    """The reference, if there is one that fits. A damaged one has a finding of its own."""
    if runs.reference is None:
        return []
    if name not in runs.reference.run.tensors:
        true = runs.reference.number(name)
        return [] if true is None or old.shape else as_tensors(true)
    try:
        reference = runs.reference.tensor(name)
    except DamagedError:
        return []
    return [] if shape_mismatch(old, reference) else [reference]


def _with_repeats(finding: Finding, aligned: _Aligned, later: list[Assessment], label: str) -> Job[Finding]:
    """New's runs differ. That fails when it takes a run across the limit, or is itself beyond it."""
    pair = aligned.pair
    spreads = yield [replace(each, old=pair.new, reference=None, noise=()) for each in aligned.repeats]
    for each in later:
        if each.verdict == "corrupt":
            return with_problem(finding, "corrupt", each.reason or "a repeat cannot be read")
    largest = max(spread.max_abs_error or 0 for spread in spreads)
    by = "in NaN or infinities" if any(spread.nonfinite for spread in spreads) else f"by up to {largest:.3g}"
    said = f"{label} varies from run to run, {by}"
    beyond = [(each, repeat) for each, repeat in zip(later, aligned.repeats, strict=True) if each.problems]
    if finding.passed is False:
        wild = not pair.noise and any(spread.problems for spread in spreads)
        if wild or len(beyond) < len(later):
            return with_problem(finding, "nondeterministic", said)
    elif beyond:
        worst, repeat = max(beyond, key=lambda each: (each[0].nonfinite, each[0].limit_used or 0))
        finding = replace(finding, assessment=located(worst, aligned.places), pair=repeat)
        return with_problem(finding, "nondeterministic", f"{said}; in its worst run, {worst.reason}")
    return remarked(finding, notes=[said])
