"""The check step: turning one tensor pair and its measurements into a finding."""

from dataclasses import replace

from numdiff.errors import DamagedError
from numdiff.judge.measure import Measured, MeasuredPair
from numdiff.judge.pairs import TensorPair
from numdiff.judge.policy.rules import Tolerance, with_noise_kind
from numdiff.judge.properties import accept_planted_nan, check_aliasing, check_zero_signs
from numdiff.judge.results import Finding, Operands, make_finding, with_notes, with_problem, with_warnings
from numdiff.judge.tolerance.assessment import Assessment, Element
from numdiff.judge.tolerance.values import assess, check_values
from numdiff.rule import Rule, has_limits
from numdiff.snapshot.ids import GRAD, GRAD_BROADCAST, MUTATED, role
from numdiff.snapshot.integrity import is_edited
from numdiff.snapshot.manifest import NO_NUMBERS, RECORDING, Entry, StoredNote
from numdiff.snapshot.reader import RunRef
from numdiff.snapshot.tensors import LoadedTensor, spec_text, user_region

_EDITED = "edited after capture in {}: judged on the values that are there now"


def check_pair(pair: TensorPair, measured: Measured) -> Finding:
    """Return the finding for one pair, whatever each side holds: a tensor, a plain value or nothing."""
    if pair.tolerance.ignores:
        return pair.uncovered("ignored", pair.tolerance.ignored_text(), tolerance=pair.tolerance)
    if isinstance(measured, DamagedError):
        return pair.finding("corrupt", str(measured))
    if measured is None:
        finding = _check_structure(pair)
    elif pair.old_is_exact:
        return _check_special_values(pair, measured, _check_against_truth(pair, measured))
    elif pair.name in pair.new.run.tensors:
        finding = check_aliasing(pair, _check_special_values(pair, measured, _check_tensors(pair, measured)))
    else:
        finding = _check_runs(pair, measured)
    return _check_variation(pair, _check_unwritten(pair, finding))


def _check_special_values(pair: TensorPair, measured: MeasuredPair, finding: Finding) -> Finding:
    """Check the NaN and the zeros that a variation of ``--thorough`` planted."""
    finding = accept_planted_nan(pair, finding)
    first = measured.arrays[0] if measured.arrays and finding.verdict != "corrupt" else None
    return check_zero_signs(pair, finding, first.old, first.new) if first else finding


def _check_tensors(pair: TensorPair, measured: MeasuredPair) -> Finding:
    """Check the shapes, the values and the dtypes of two tensors."""
    old, new = measured.old, measured.new
    if measured.mismatch:
        finding = pair.finding("shape", measured.mismatch, old=old.spec, new=new.spec)
    elif old.is_empty:
        finding = with_notes(
            pair.finding("identical", old=old.spec, new=new.spec), ["proves nothing: it is empty"]
        )
    else:
        finding = _check_runs(pair, measured)
    if old.array.dtype is not new.array.dtype:
        within = "; values within the tolerance" if finding.is_evidence else ""
        finding = with_problem(finding, "dtype", f"{old.array.dtype.name} -> {new.array.dtype.name}{within}")
    finding = _note_weak_evidence(
        with_notes(finding, layout_changes(old.entry, new.entry)), old, pair.tolerance
    )
    if finding.verdict == "identical":
        return finding
    return with_warnings(finding, edit_warnings(pair.name, pair.old, pair.new, pair.reference))


def _check_run(pair: TensorPair, measured: MeasuredPair, repeat: int) -> Finding:
    """Check the values of one of new's stored runs."""
    assessment, tolerance = check_values(measured.measurements[repeat]), pair.tolerance
    arrays = measured.arrays[repeat]
    operands = Operands(
        arrays.old.shape,
        repeat,
        pair.reference is not None,
        pair.old_is_exact,
        tolerance.rule is not None and tolerance.rule.unordered,
    )
    if measured.limit is not None:
        assessment = measured.limit.apply(assessment, arrays)
    if measured.limit is not None or (pair.old_is_exact and arrays.noise):
        tolerance = Tolerance("verify" if pair.max_rel_error is None else "flags")
    notes = assessment.notes
    if arrays.new.dtype.inexact and not tolerance.has_limits and pair.max_rel_error is None:
        by_noise = assessment.noise_used or (arrays.noise is not None and not assessment.limits)
        tolerance = with_noise_kind(tolerance, measured=by_noise)
        notes += _why_assumed(pair) if assessment.problems and not by_noise else ()
    return make_finding(
        pair.id,
        assessment.verdict,
        assessment.reason,
        problems=assessment.problems,
        gap=assessment.gap,
        advice=assessment.advice,
        old=measured.old.spec,
        new=measured.new.spec,
        tolerance=tolerance,
        assessment=None
        if assessment.verdict == "corrupt"
        else _in_user_positions(assessment, measured.positions),
        operands=operands,
        notes=notes,
        warnings=assessment.warnings,
    )


def _why_assumed(pair: TensorPair) -> tuple[str, ...]:
    """Return a note with the reason why capture could not measure a result's noise, if it stored one."""
    reference = pair.old if pair.old_is_exact else pair.reference
    entry = reference and reference.run.tensors.get(pair.name)
    return (f"its noise could not be measured: {entry.no_noise}",) if entry and entry.no_noise else ()


def _check_runs(pair: TensorPair, measured: MeasuredPair) -> Finding:
    """Check new's first run against old, and then its later runs where they differ from the first.

    Variation fails if it takes a run across the limit, or if new's runs are themselves too far apart.
    """
    finding, first = _check_run(pair, measured, 0), measured.arrays[0]
    if first.repeats and pair.name in pair.old.run.tensors:
        finding = with_notes(finding, [f"{pair.old.label} varies from run to run"], "varies")
    if len(measured.arrays) == 1:
        return finding
    later = [_check_run(pair, measured, repeat) for repeat in range(1, len(measured.arrays))]
    for each in later:
        if each.verdict == "corrupt":
            return with_problem(finding, "corrupt", each.reason or "a repeat cannot be read")
    spreads = assess(
        [replace(each, old=first.new, reference=None, repeats=(), noise=None) for each in measured.arrays[1:]]
    )
    largest = max(spread.max_abs_error or 0 for spread in spreads)
    by = "in NaN or infinities" if any(spread.nonfinite for spread in spreads) else f"by up to {largest:.3g}"
    said = f"{pair.new.label} varies from run to run, {by}"
    failing = [each for each in later if each.problems]
    if finding.passed is False:
        too_far_apart = not first.repeats and any(spread.problems for spread in spreads)
        if too_far_apart or len(failing) < len(later):
            return with_problem(finding, "nondeterministic", said)
    elif failing:
        worst = max(failing, key=_severity)
        finding = replace(finding, assessment=worst.assessment, operands=worst.operands)
        return with_problem(finding, "nondeterministic", f"{said}; in its worst run, {worst.reason}")
    elif finding.passed:
        finding = next((each for each in later if each.gap == "inconclusive"), finding)
    return with_notes(finding, [said], "varies")


def _severity(finding: Finding) -> tuple[int, float]:
    assert finding.assessment is not None
    return finding.assessment.nonfinite, finding.assessment.limit_used or 0


def _check_against_truth(pair: TensorPair, measured: MeasuredPair) -> Finding:
    """Check each of new's runs against the true values in old. The dtypes are expected to differ."""
    if not measured.arrays:
        return pair.finding("shape" if measured.mismatch else "identical", measured.mismatch)
    runs = [_check_run(pair, measured, repeat) for repeat in range(len(measured.arrays))]
    finding, failing = runs[0], [each for each in runs if each.passed is False]
    if 0 < len(failing) < len(runs) and finding.passed is False:
        finding = with_problem(finding, "nondeterministic", "another run of it passes")
    elif 0 < len(failing) < len(runs):
        reason = f"its first run passes; in another, {failing[0].reason}"
        finding = with_problem(replace(failing[0], problems=()), "nondeterministic", reason)
    warnings = edit_warnings(pair.name, pair.new) + (
        [_EDITED.format(pair.old.label)] if measured.old_edited else []
    )
    return with_warnings(_note_weak_evidence(finding, measured.new, runs[0].tolerance), warnings)


def _check_structure(pair: TensorPair) -> Finding:
    """Check a pair whose sides do not both hold numbers."""
    old, new, name = pair.old.run, pair.new.run, pair.name
    if name in old.tensors and name in new.unread:
        return pair.finding("missing", f"no longer a tensor that can be read: {new.unread[name]}")
    if name in old.unread or name in new.unread:
        return _check_unread(pair)
    return _check_plain_values(pair) if name in old and name in new else _check_one_sided(pair)


def _check_unread(pair: TensorPair) -> Finding:
    """Check a result that was not understood. It is harmless only if it is known to be equal or to hold no numbers."""
    name, holders = pair.name, [side for side in (pair.old, pair.new) if pair.name in side]
    reason = f"unread: {pair.old.run.unread.get(name) or pair.new.run.unread.get(name)}"
    digests = {side.run.unread_digests.get(name) for side in holders}
    if digests == {NO_NUMBERS} or (len(holders) == 2 and len(digests) == 1 and None not in digests):
        return pair.uncovered("unread", reason)
    if len(holders) == 1:
        differs = f"only {holders[0].label} has it"
    elif None in digests and all(name in side.run.unread for side in holders):
        differs = "it may differ"
    else:
        differs = "it differs"
    advice = (
        "store its numbers as plain tensors or arrays, or give it a rule with ignore if they do not matter"
    )
    return pair.uncovered("inconclusive", f"{reason}; {differs}", advice)


def _check_one_sided(pair: TensorPair) -> Finding:
    name = pair.name
    has, lacks = (pair.old, pair.new) if name in pair.old else (pair.new, pair.old)
    if role(name) == MUTATED and has.snapshot.manifest.kind in ("capture", RECORDING):
        changed = name.removeprefix(f"{MUTATED}.")
        return pair.finding("mutation", f"{has.label} changes its input {changed}; {lacks.label} does not")
    if has is pair.new:
        return pair.finding("added")
    skipped = StoredNote.BACKWARD_SKIPPED.find(lacks.run) if lacks.run.stopped_before(name) else None
    return pair.finding(
        "missing", f"in {has.label}, but not in {lacks.label}" + (f": {skipped}" if skipped else "")
    )


def _check_plain_values(pair: TensorPair) -> Finding:
    """Check a result that both sides have, and that is a tensor on at most one of them."""
    name, run = pair.name, pair.old.run
    old, new, is_gradient = pair.old.spec(name), pair.new.spec(name), role(name) in (GRAD, GRAD_BROADCAST)
    assert old is not None and new is not None
    if old == new and type(old.value) is type(new.value):
        if old.value is None and not run.tensors and len(run.values) == 1:
            return pair.uncovered("skipped", "the only result is None on both sides")
        if is_gradient and role(name) not in map(role, run.tensors):
            return pair.uncovered("skipped", "every gradient is None on both sides")
        return pair.finding("identical")
    change = f"{spec_text(old)} in {pair.old.label}, {spec_text(new)} in {pair.new.label}"
    if new.dtype is None and new.value is None:
        return pair.finding("missing", f"the gradient was lost: {change}" if is_gradient else change)
    if old.dtype is not None or new.dtype is not None:
        return pair.finding("shape", change)
    return pair.finding("values" if type(old.value) is type(new.value) else "dtype", change)


def _check_unwritten(pair: TensorPair, finding: Finding) -> Finding:
    """Fail a result that newly holds memory which the kernel never wrote. If old has such memory too, only warn."""
    was, now = pair.old.unwritten_text(pair.name), pair.new.unwritten_text(pair.name)
    if now and not was and pair.name in pair.old:
        finding = with_problem(finding, "nonfinite" if "nonfinite" in finding.problems else "values", now)
        return replace(finding, cause="unwritten_memory")
    return with_warnings(finding, filter(None, (was, now))) if was or now else finding


def _check_variation(pair: TensorPair, finding: Finding) -> Finding:
    """Fail a result whose type, shape or plain value newly varies from run to run."""
    new = pair.new.run
    if (
        pair.name not in new.varying or pair.name in new.repeats
    ):  # A float's other value was judged as a repeat.
        return finding
    said = f"its type, shape or plain value varies from run to run in {pair.new.label}"
    if pair.name in pair.old.run.varying:
        return with_warnings(finding, [said])
    return with_problem(finding, "nondeterministic", said)


def edit_warnings(name: str, *sides: RunRef | None) -> list[str]:
    """Return a warning for each side whose stored bytes are no longer those that were captured."""
    return [_EDITED.format(side.label) for side in sides if side and is_edited(side, name)]


def layout_changes(old: Entry, new: Entry) -> list[str]:
    """Return a note if the layout or the strides changed. The stride of an axis with one element means nothing."""
    if old.layout != new.layout:
        return [f"layout changed: {old.layout} -> {new.layout}"]
    if old.stride != new.stride and old.stride and new.stride and old.full_shape is None:
        steps = zip(old.shape, old.stride, new.stride, strict=False)
        if old.shape == new.shape and all(old.shape) and any(size > 1 and a != b for size, a, b in steps):
            return [f"stride changed: {old.stride} -> {new.stride}"]
    return []


def _note_weak_evidence(finding: Finding, tensor: LoadedTensor, tolerance: Tolerance | None) -> Finding:
    """Note where a pass would prove little. This uses the stored summary, so equal bytes need no second pass."""
    summary, rule = tensor.entry.summary, tolerance and tolerance.rule
    if rule and 0 < tensor.array.size <= rule.outliers and not rule.min_sqnr and rule.mean_rel_error is None:
        said = f"proves nothing: the rule allows {rule.outliers:,} outliers, and it has no more elements"
        finding = with_notes(finding, [said])
    if summary is None or summary.max is None or summary.nan or summary.inf:
        return finding
    if summary.max_abs == 0:
        return with_notes(finding, ["proves little: it is all zero"], "all_zero")
    if rule and tensor.array.dtype.inexact and _zeros_would_pass(summary.max_abs, rule):
        said = f"proves nothing: zeros would pass this tolerance, as no value exceeds {summary.max_abs:.3g}"
        return with_notes(finding, [said])
    return finding


def _zeros_would_pass(largest: float, rule: Rule) -> bool:
    if not has_limits(rule) or rule.exact or rule.ulps is not None or rule.min_sqnr:
        return False
    unbounded = rule.rtol is None and rule.atol is None
    mean_allows = rule.mean_rel_error is None or rule.mean_rel_error >= 1
    return mean_allows and (unbounded or largest <= (rule.atol or 0) + (rule.rtol or 0) * largest)


def _in_user_positions(assessment: Assessment, tensor: LoadedTensor) -> Assessment:
    """Turn positions among a sparse or jagged tensor's stored values into positions in its own shape."""
    if tensor.indices is None and tensor.rows is None:
        return assessment

    def move(element: Element | None) -> Element | None:
        if element is None:
            return None
        box = user_region(tuple((position, position + 1) for position in element.index), tensor)
        return replace(element, index=tuple(start for start, _ in box))

    region = assessment.region and user_region(assessment.region, tensor)
    return replace(assessment, max_abs=move(assessment.max_abs), worst=move(assessment.worst), region=region)
