"""Verifying one result: by the stated limit for the yardstick, and by the yardstick for the other backends."""

import re
from dataclasses import dataclass, replace

from numdiff.dtypes import DTYPES
from numdiff.errors import DamagedError
from numdiff.judge.finding import UNCOVERED, Finding, Tolerance, remarked, with_problem
from numdiff.judge.jobs import Job
from numdiff.judge.leaves import ignored_text, judge_leaf
from numdiff.judge.policy import Rulebook
from numdiff.judge.remarks import unwritten_text
from numdiff.judge.runs import Place, RunPair, View, stop_text
from numdiff.judge.stated_limit import against_reference, is_measurable
from numdiff.rule import has_limits
from numdiff.snapshot.ids import MUTATED, role
from numdiff.snapshot.manifest import Case, Run
from numdiff.snapshot.reader import Snapshot

EAGER = "eager"

_GROSS = 8  # Times the stated limit: no conditioning of a problem excuses this much.
_WIDEST = ("float64", "complex128")
_NUMERIC = ("nonfinite", "values", "nondeterministic")


@dataclass(frozen=True)
class Trial:
    """One case, and how it is to be verified."""

    snapshot: Snapshot
    case: Case
    yardstick: str
    rules: Rulebook
    max_rel_error: float | None = None

    @property
    def source(self) -> str | None:
        """The backend whose float64 run is the reference."""
        info = self.snapshot.manifest.kernels.get(self.case.kernel)
        return info.reference if info else None

    def view(self, backend: str) -> View:
        return View(self.snapshot, self.case.backends[backend], backend)

    @property
    def reference(self) -> View:
        return View(self.snapshot, self.case.reference or Run(), "the reference")

    def runs(self, old: View, backend: str) -> RunPair:
        place = Place.of(self.case, backend)
        return RunPair(place, old, self.view(backend), self.reference, self.rules, always_measure=True)

    def is_plain(self, backend: str | None) -> bool:
        """Whether it is PyTorch's own operators, whose float64 code is apart from that for other dtypes."""
        run = self.case.backends.get(EAGER)
        return backend == EAGER and not (run and run.triton)

    def can_blame(self, backend: str) -> bool:
        """Whether the reference is sound, and owes nothing to this backend."""
        return self.source != backend and (self.source in (None, "reference") or self.is_plain(self.source))


@dataclass(frozen=True, slots=True)
class Standing:
    """How the yardstick itself did on one leaf."""

    alone: Finding
    unstable: str | None = None  # How it varies from run to run, if that is beyond the limit.


def standing(trial: Trial, name: str) -> Job[Standing]:
    alone = yield from _alone(trial, trial.yardstick, name)
    view = trial.view(trial.yardstick)
    entry = view.run.tensors.get(name)
    if name not in view.run.varying and not (entry and entry.repeats):
        return Standing(alone)
    first = replace(view.run, tensors=view.run.tensors | {name: replace(entry, repeats=[])} if entry else {})
    runs = trial.runs(replace(view, run=replace(first, varying=[])), trial.yardstick)
    repeated = _calling_old((yield from judge_leaf(runs, name)), "its first run")
    unstable = repeated.reason if "nondeterministic" in repeated.problems else None
    return Standing(
        remarked(alone, notes=[note for note in repeated.notes if "run to run" in note]), unstable
    )


def _alone(trial: Trial, backend: str, name: str) -> Job[Finding]:
    """The backend against the reference, with no other backend's help."""
    runs = replace(trial.runs(trial.reference, backend), reference=None)
    tolerance = _tolerance(trial, backend, name)
    if tolerance.rule and tolerance.rule.ignore:
        return runs.finding(name, UNCOVERED, ignored_text(tolerance), tolerance=tolerance)
    try:
        if is_measurable(runs, name):
            finding = yield from against_reference(runs, name, tolerance, trial.max_rel_error)
        elif name in runs.old or _mutates_alone(trial, backend, name):
            finding = yield from judge_leaf(runs, name)
        else:
            if name in runs.new.run.tensors:
                runs.new.tensor(name)
            finding = runs.finding(name, UNCOVERED, _no_reference(trial))
    except DamagedError as error:
        finding = runs.finding(name, "corrupt", str(error))
    return replace(finding, against="reference")


def _mutates_alone(trial: Trial, backend: str, name: str) -> bool:
    """Whether a custom kernel changed an input that a reference, which ran to its end, left alone."""
    reference = trial.reference.run
    return (
        role(name) == MUTATED
        and bool(reference.tensors)
        and not reference.failure
        and not trial.is_plain(backend)
    )


def _tolerance(trial: Trial, backend: str, name: str) -> Tolerance:
    """By the backend's dtype, not the reference's."""
    return trial.runs(trial.view(backend), backend).tolerance(name)


def _no_reference(trial: Trial) -> str:
    why = trial.case.reference and stop_text("it", trial.case.reference)
    return f"there is no reference: {why}" if why else "there is no reference"


def _by_user(trial: Trial, backend: str, name: str) -> bool:
    rule = _tolerance(trial, backend, name).rule
    return trial.max_rel_error is not None or (rule is not None and has_limits(rule))


def _is_gross(finding: Finding) -> bool:
    used = finding.assessment.limit_used if finding.assessment else None
    stated = finding.tolerance is not None and finding.tolerance.source == "verify"
    return finding.verdict != "values" or not stated or used is None or used > _GROSS


def _is_beyond_noise(relative: Finding) -> bool:
    """Whether it is far past limits that already allow for the yardstick's own variation."""
    found = relative.assessment
    return (
        relative.passed is False
        and found is not None
        and bool(found.nonfinite or (found.limit_used or 0) > _GROSS)
    )


def _unverified(finding: Finding, reason: str, *, warn: bool = False) -> Finding:
    finding = replace(finding, verdict=UNCOVERED, problems=(), reason=reason, pair=None)
    return remarked(finding, warnings=[reason] * warn)


def _unstable(trial: Trial, finding: Finding, how: str) -> Finding:
    reason = f"the yardstick is nondeterministic: {how}"
    if finding.backend == trial.yardstick and not trial.is_plain(trial.yardstick):
        finding = with_problem(finding, "nondeterministic", reason)
    else:
        finding = _unverified(finding, reason, warn=True)
    return replace(finding, outcome="baseline nondeterministic")


def verify_yardstick(trial: Trial, name: str, own: Standing) -> Finding:
    finding, backend = own.alone, trial.yardstick
    if finding.verdict == "corrupt":
        return finding
    if own.unstable:
        finding = _unstable(trial, finding, own.unstable)
    elif finding.passed is False and not _by_user(trial, backend, name):
        said = f"the yardstick, {backend}, is itself past the limit for its dtype: {finding.reason}"
        excused = trial.source == backend or (
            trial.is_plain(backend) and not (trial.can_blame(backend) and _is_gross(finding))
        )
        finding = _unverified(finding, said, warn=True) if excused else remarked(finding, warnings=[said])
    return _finished(trial, backend, name, finding)


def verify_other(trial: Trial, backend: str, name: str, yardstick: Standing | None) -> Job[Finding]:
    """``yardstick`` is None where that backend did not make the leaf."""
    runs = trial.runs(trial.view(trial.yardstick), backend)
    mutation = role(name) == MUTATED and not (runs.old.stopped_before(name) or runs.new.stopped_before(name))
    if (yardstick is None or yardstick.alone.verdict == "corrupt" or name not in runs.old) and not mutation:
        finding = yield from _alone(trial, backend, name)
        return _finished(trial, backend, name, finding)
    doubted = trial.source == backend and yardstick is not None and not yardstick.alone.passed
    relative = yield from judge_leaf(replace(runs, reference=None) if doubted else runs, name)
    finding = replace(_calling_old(relative, trial.yardstick), against=trial.yardstick)
    if yardstick and is_measurable(runs, name) and relative.assessment and not doubted:
        numeric = yield from _numeric(trial, runs, name, finding, yardstick)
        finding = _with_structure(numeric, finding)
    return _finished(trial, backend, name, finding)


def _numeric(trial: Trial, runs: RunPair, name: str, relative: Finding, yardstick: Standing) -> Job[Finding]:
    """The verdict on the values alone."""
    backend = runs.new.label
    by_user, referenced = _by_user(trial, backend, name), name in trial.reference
    if not referenced:
        if yardstick.unstable and not _is_beyond_noise(relative):
            return _unstable(trial, relative, yardstick.unstable)
        if trial.max_rel_error is not None:
            held = yield from against_reference(runs, name, Tolerance(), trial.max_rel_error)
            relative = replace(held, against=trial.yardstick)
        return remarked(relative, notes=[f"judged against {trial.yardstick} alone; {_no_reference(trial)}"])
    if yardstick.alone.passed and not yardstick.unstable and not by_user:
        return relative
    alone = yield from _alone(trial, backend, name)
    if alone.passed is not False or by_user or (trial.can_blame(trial.yardstick) and _is_gross(alone)):
        return alone
    if yardstick.unstable and not _is_beyond_noise(relative):
        return _unstable(trial, alone, yardstick.unstable)
    if any(problem in _NUMERIC for problem in relative.problems):
        return relative
    said = f"{backend} is no worse than {trial.yardstick}, but both are past the limit: {alone.reason}"
    return _unverified(alone, said, warn=True)


def _with_structure(numeric: Finding, relative: Finding) -> Finding:
    """A dtype unlike the yardstick's fails, however the values did."""
    if "dtype" not in relative.problems or "dtype" in numeric.problems:
        return numeric
    assert relative.old is not None and relative.new is not None
    return with_problem(
        numeric, "dtype", f"{relative.against} gives {relative.old.dtype}, not {relative.new.dtype}"
    )


def _was_not_widened(trial: Trial, finding: Finding) -> bool:
    """Whether the result is in float64 already, or no input had fewer bits to be cast up from."""
    dtypes = filter(None, (DTYPES.get(entry.dtype) for entry in trial.case.inputs.tensors.values()))
    widened = any(each.inexact and each.name not in _WIDEST for each in dtypes)
    return not widened or (finding.new is not None and finding.new.dtype in _WIDEST)


def _calling_old(finding: Finding, name: str) -> Finding:
    """The default rule's reasons speak of old, and ``verify`` has none."""
    if finding.assessment is None or finding.reason is None:
        return finding
    return replace(
        finding,
        reason=re.sub(r"(?:(?<=from )|(?<=against )|(?<=zero in ))old\b", lambda _: name, finding.reason),
    )


def _finished(trial: Trial, backend: str, name: str, finding: Finding) -> Finding:
    is_source = trial.source in (backend, backend.partition("@")[0])  # Or one configuration of it.
    if finding.passed and is_source and not trial.is_plain(backend) and name in trial.reference:
        finding = _unverified(
            finding,
            f"{backend} is its own reference and is not plain PyTorch, so a bug would be in both: "
            "declare an 'eager' backend first, or give reference=",
        )
    if trial.source == backend and finding.verdict == "identical" and _was_not_widened(trial, finding):
        said = "proves nothing: in these dtypes the reference is the same computation"
        finding = remarked(replace(finding, assessment=None), notes=[said])
    poison = unwritten_text(trial.view(backend), name)
    if poison and poison not in (finding.reason or ""):
        problem = "nonfinite" if finding.assessment and finding.assessment.nonfinite else "values"
        finding = replace(with_problem(finding, problem, poison), outcome=None)
    return finding
