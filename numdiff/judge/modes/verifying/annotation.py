"""Deciding what each finding of ``verify`` proves, given how the anchor did and where the reference came from."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from numdiff.dtypes import DTYPES
from numdiff.judge.measure import is_measurable
from numdiff.judge.modes.files import damaged_inputs, damaged_references, unlisted_tensors
from numdiff.judge.modes.stated_limits import unless_rounding_explains
from numdiff.judge.modes.verifying.case import GROSS, AlignedVerify, VerifyCase, is_far_off, is_mutation
from numdiff.judge.modes.verifying.self_checks import check_control, check_slope
from numdiff.judge.pairs import TensorPair
from numdiff.judge.pipeline import Checked, judge_pair
from numdiff.judge.policy.rules import Tolerance
from numdiff.judge.results import (
    Finding,
    Outcome,
    as_uncovered,
    as_unverified,
    make_finding,
    make_uncovered,
    notes_of_kind,
    with_notes,
    with_problem,
    with_warnings,
)
from numdiff.judge.verdicts import VERDICTS
from numdiff.snapshot.ids import MUTATED, TensorId, role
from numdiff.snapshot.manifest import Case, Run, StoredNote

_OTHER_RANDOM_NUMBERS = (
    "it draws random numbers, and backends draw other ones from the same seed: make the mask or noise an input, "
    'or compile with numdiff.compiled(function, options={"fallback_random": True})'
)
_WIDEST = ("float64", "complex128")
_OUTCOMES: dict[bool | None, Outcome] = {True: "pass", False: "fail", None: "cannot verify"}

# What would settle each kind of inconclusive finding.
_GIVE_A_REFERENCE = "give the kernel a reference= that runs, or reference=False to do without one"
_STATE_A_LIMIT = "state the error that you accept, in a rule or with 'numdiff verify --max-rel-error'"
_CHECK_THE_REFERENCE = (
    "if the float64 result is the right one, the backend is at fault, and any --max-rel-error fails it; "
    "if not, give the kernel a reference= of its own, or a rule with ignore"
)
_REMOVE_THE_VARIATION = "make the backend repeatable, or give a rule that allows for its variation"
_ADD_A_PLAIN_BACKEND = "declare an 'eager' backend first, or give reference="
_NAME_A_TWIN = "name the function's plain PyTorch twin, with --function MODULE:NAME=MODULE:TWIN"


class _AnchorResult(NamedTuple):
    """How the anchor itself did on one result."""

    alone: Finding
    unstable: str | None = None  # How it varies from run to run, if that is beyond the limit.


def annotate_case(aligned: AlignedVerify, checked: Checked) -> list[Finding]:
    """Return all the findings of one case."""
    case, stored = aligned.case, aligned.case.case
    stopped = _stopped(stored.run_id(), "the case", stored.inputs)
    if stopped or not stored.backends:
        findings = [stopped or make_uncovered(stored.run_id(), "skipped", "no backend ran")]
    else:
        findings = [
            *damaged_inputs(case.snapshot, stored),
            *damaged_references(stored, [case.reference]),
            *_annotate_backends(aligned, checked),
            *unlisted_tensors([(case.snapshot, stored)], ["inputs", "reference", *stored.backends]),
        ]
    return [replace(each, outcome=each.outcome or _OUTCOMES[each.passed]) for each in findings]


def _annotate_backends(aligned: AlignedVerify, checked: Checked) -> Iterator[Finding]:
    case = aligned.case
    anchors = {name: _anchor_result(aligned, name, checked) for name in aligned.anchor}
    for backend, names in aligned.names.items():
        id = case.case.run_id(backend)
        if id.is_selected(case.only, [*names, *anchors]):
            for each in _about_run(case, id, names):
                yield (
                    as_uncovered(each, "ignored", f"ignored: {each.reason}")
                    if _ignores_all(case, id)
                    else each
                )
        for name in (name for name in names if id.is_selected(case.only, [name])):
            pair, anchor = aligned.others.get((backend, name)), anchors.get(name)
            if backend == case.anchor:
                yield _verify_anchor(case, name, anchors[name])
                continue
            if pair is None or (
                anchor and anchor.alone.verdict == "corrupt" and not is_mutation(pair.old, pair.new, name)
            ):
                finding = _judge_alone(case, backend, name)
            else:
                finding = _verify_other(case, pair, checked[pair], anchor)
            yield _finish(case, backend, name, finding)


def _stopped(id: TensorId, label: str, run: Run) -> Finding | None:
    reason = run.stop_reason(label)
    if reason is None:
        return None
    return make_finding(id, "error", reason) if run.failure else make_uncovered(id, "skipped", reason)


def _about_run(case: VerifyCase, id: TensorId, names: list[str]) -> Iterator[Finding]:
    """Yield the findings about a backend's run as a whole."""
    backend = id.backend or ""
    run = case.case.backends[backend]
    if stopped := _stopped(id, backend, run):
        yield stopped
        return
    if skipped := StoredNote.BACKWARD_SKIPPED.find(run):
        yield make_uncovered(id, "skipped", skipped)
    if not names:
        yield make_uncovered(id, "skipped", "it has no results")


def _ignores_all(case: VerifyCase, id: TensorId) -> bool:
    """Return whether the rules ignore, for this backend, every tensor that any run of the case made."""
    runs = [case.reference.run, *case.case.backends.values()]
    dtypes = {name: entry.dtype for run in runs for name, entry in run.tensors.items()} or {"": ""}
    return all(case.rules.tolerance(id.leaf(name), dtype).ignores for name, dtype in dtypes.items())


def _anchor_result(aligned: AlignedVerify, name: str, checked: Checked) -> _AnchorResult:
    alone = _annotate_alone(aligned.case, aligned.anchor[name], checked[aligned.anchor[name]])
    if name not in aligned.repeats:
        return _AnchorResult(alone)
    repeated = checked[aligned.repeats[name]]
    alone = with_notes(alone, notes_of_kind(repeated, "varies"), "varies")
    return _AnchorResult(alone, repeated.reason if "nondeterministic" in repeated.problems else None)


def _judge_alone(case: VerifyCase, backend: str, name: str) -> Finding:
    """Judge a backend against the reference alone, where the anchor turned out to be of no help."""
    pair = case.pair_alone(backend, name)
    return _annotate_alone(case, pair, judge_pair(pair))


def _annotate_alone(case: VerifyCase, pair: TensorPair, finding: Finding) -> Finding:
    """Leave a result that the reference lacks unverified, unless it is an input that a custom kernel changed."""
    if pair.tolerance.ignores:
        return finding
    finding, reference = unless_rounding_explains(pair, finding), case.reference.run
    mutates = (
        role(pair.name) == MUTATED
        and reference.tensors
        and not reference.failure
        and not case.is_plain(pair.id.backend)
    )
    if not (pair.name in reference or mutates or finding.verdict == "corrupt"):
        if reference.failure:
            advice = _NAME_A_TWIN if case.case.call else _GIVE_A_REFERENCE
            finding = pair.uncovered("inconclusive", case.no_reference_text(), advice)
        else:
            finding = pair.uncovered("skipped", case.no_reference_text())
    return replace(finding, against="reference")


def _verify_anchor(case: VerifyCase, name: str, result: _AnchorResult) -> Finding:
    """Decide on the anchor's own result. If it may be the reference that is off, the result is left unverified."""
    finding, anchor = result.alone, case.anchor
    if finding.verdict == "corrupt":
        return finding
    if result.unstable:
        finding = _with_unstable_anchor(case, finding, result.unstable)
    elif finding.passed is False and not (case.has_user_limits(anchor, name) or finding.cause == "zero_sign"):
        measured = finding.tolerance is not None and finding.tolerance.noise == "measured"
        limit = "beyond its measured noise" if measured else "past the limit for its dtype"
        said = f"{anchor} is itself {limit}: {finding.reason}"
        # Measured noise allows for the problem's conditioning, so a gross error beyond it has no excuse.
        blamed = (
            case.can_blame(anchor)
            or (measured and finding.problems == ("values",))
            or case.is_screened(finding)
        )
        excused = (case.source == anchor or case.is_plain(anchor)) and not (blamed and _is_gross(finding))
        finding = (
            as_unverified(finding, said, _how_to_settle(finding))
            if excused
            else with_warnings(finding, [said])
        )
    return _finish(case, anchor, name, finding)


def _verify_other(
    case: VerifyCase, pair: TensorPair, relative: Finding, anchor: _AnchorResult | None
) -> Finding:
    """Decide on another backend's result. ``relative`` is its finding against the anchor."""
    # A reference that this backend computed, and that the anchor does not confirm, must not speak for it.
    if case.source == pair.id.backend and anchor is not None and not anchor.alone.passed:
        return replace(judge_pair(replace(pair, reference=None)), against=case.anchor)
    relative = replace(relative, against=case.anchor)
    if anchor is None or relative.assessment is None or not is_measurable(pair.old, pair.new, pair.name):
        return relative
    finding = _verify_values(case, pair, relative, anchor)
    if relative.cause == "aliasing" and finding.passed is not False:  # So does a shared memory.
        return relative
    if "dtype" in relative.problems and "dtype" not in finding.problems:  # That fails however the values did.
        assert relative.old is not None and relative.new is not None
        return with_problem(
            finding, "dtype", f"{case.anchor} gives {relative.old.dtype}, not {relative.new.dtype}"
        )
    return finding


def _verify_values(case: VerifyCase, pair: TensorPair, relative: Finding, anchor: _AnchorResult) -> Finding:
    backend, name = pair.new.label, pair.name
    if name not in case.reference:
        if anchor.unstable and not is_far_off(relative):
            return _with_unstable_anchor(case, relative, anchor.unstable)
        if case.max_rel_error is not None:
            held = replace(pair, tolerance=Tolerance(), old_is_exact=True, max_rel_error=case.max_rel_error)
            relative = replace(judge_pair(held), against=case.anchor)
        return with_notes(relative, [f"judged against {case.anchor} alone; {case.no_reference_text()}"])
    by_user = case.has_user_limits(backend, name)
    if anchor.alone.passed and not anchor.unstable and not by_user:
        return relative
    alone = _judge_alone(case, backend, name)
    if alone.passed is not False or by_user or (case.can_blame(case.anchor) and _is_gross(alone)):
        return alone
    if anchor.unstable and not is_far_off(relative):
        return _with_unstable_anchor(case, alone, anchor.unstable)
    if any(VERDICTS[problem].numeric for problem in relative.problems):
        return relative
    return as_unverified(
        alone,
        f"{backend} is no worse than {case.anchor}, but both are past the limit: {alone.reason}",
        _how_to_settle(alone),
    )


def _how_to_settle(finding: Finding) -> str:
    """Return the advice for a result that is past the limit for its dtype. No limit allows an unmatched NaN."""
    return _STATE_A_LIMIT if finding.problems == ("values",) else _CHECK_THE_REFERENCE


def _is_gross(finding: Finding) -> bool:
    used = finding.assessment.limit_used if finding.assessment else None
    by_dtype = finding.tolerance is not None and finding.tolerance.source == "verify"
    return finding.verdict != "values" or not by_dtype or used is None or used > GROSS


def _with_unstable_anchor(case: VerifyCase, finding: Finding, how: str) -> Finding:
    reason = how if finding.backend == case.anchor else f"it is held to {case.anchor}, and {how}"
    if finding.backend == case.anchor and not case.is_plain(case.anchor):
        finding = with_problem(finding, "nondeterministic", reason)
    else:
        finding = as_unverified(finding, reason, _REMOVE_THE_VARIATION)
    return replace(finding, outcome="baseline nondeterministic")


def _finish(case: VerifyCase, backend: str, name: str, finding: Finding) -> Finding:
    """Take back a pass that only shows that a backend agrees with itself, and fail any unwritten memory."""
    is_source = case.source == case.snapshot.manifest.declared_backend(case.case.kernel, backend)
    if finding.passed and is_source and not case.is_plain(backend) and name in case.reference:
        finding = as_uncovered(
            finding,
            "inconclusive",
            f"{backend} is its own reference and is not plain PyTorch, so a bug would be in both",
            advice=_NAME_A_TWIN if case.case.call else _ADD_A_PLAIN_BACKEND,
        )
    if case.source == backend and finding.verdict == "identical" and not _was_widened(case.case, finding):
        said = "proves nothing: in these dtypes the reference is the same computation"
        finding = with_notes(replace(finding, assessment=None), [said])
    finding = check_slope(case, backend, name, check_control(case, backend, name, finding))
    if finding.values_fail and case.runs[backend].run.random:
        finding = with_notes(finding, [_OTHER_RANDOM_NUMBERS])
    unwritten = case.runs[backend].unwritten_text(name)
    if unwritten and finding.cause != "unwritten_memory":
        nonfinite = finding.assessment is not None and finding.assessment.nonfinite
        finding = replace(
            with_problem(finding, "nonfinite" if nonfinite else "values", unwritten), outcome=None
        )
    return finding


def _was_widened(case: Case, finding: Finding) -> bool:
    """Return whether the reference had more bits than this result: some input was cast up, and it is no float64."""
    dtypes = filter(None, (DTYPES.get(entry.dtype) for entry in case.inputs.tensors.values()))
    widened = any(each.inexact and each.name not in _WIDEST for each in dtypes)
    return widened and not (finding.new is not None and finding.new.dtype in _WIDEST)
