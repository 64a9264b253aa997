"""One backend against the reference alone: the limit for its dtype, where no other backend sets one."""

import sys
from dataclasses import replace

from numdiff.dtypes import DType
from numdiff.judge.assessment import Accuracy, Assessment, Pair
from numdiff.judge.finding import Finding, Tolerance, remarked, with_problem
from numdiff.judge.floors import floor
from numdiff.judge.jobs import Job
from numdiff.judge.layouts import Stored, align, located, shape_mismatch
from numdiff.judge.remarks import edits, proves_nothing
from numdiff.judge.runs import RunPair, as_tensors, is_empty, is_single
from numdiff.judge.tensors import assessed
from numdiff.rule import Rule, has_limits
from numdiff.snapshot.manifest import Summary, float_of
from numdiff.snapshot.summary import summarise

# Relative RMS error, in steps of the dtype. One rounding gives 0.21. Correct half-precision kernels round a few
# times; correct float32 sums reach 10 steps, and TF32 starts at 2,400.
_STEPS_BY_BITS = {4: 0.5, 8: 1, 16: 4, 32: 256, 64: 256}
_LOCAL = 2  # No element may be off by more than this times the limit, as a share of the largest value.


def stated_limit(dtype: DType) -> float:
    return _STEPS_BY_BITS[dtype.part.bits] * dtype.eps


def is_measurable(runs: RunPair, name: str) -> bool:
    old, new = runs.old, runs.new
    if name in new.run.tensors:
        return name in old.run.tensors or (old.number(name) is not None and not new.run.tensors[name].shape)
    return old.number(name) is not None and new.number(name) is not None


def against_reference(
    runs: RunPair, name: str, tolerance: Tolerance, max_rel_error: float | None
) -> Job[Finding]:
    """``runs.old`` is the reference. A user's limits replace the stated one. Raises ``DamagedError``."""
    true, own, *repeats = _operands(runs, name)
    mismatch = shape_mismatch(true, own)
    if mismatch or is_empty(true):
        return runs.finding(name, "shape" if mismatch else "identical", mismatch)
    aligned = align([true, own, *(each for each in repeats if not shape_mismatch(true, each))])
    least = floor(runs.new, runs.old, name) if name in runs.new.run.tensors else 0.0
    pairs = [Pair(aligned[0].array, each.array, rule=tolerance.rule, floor=least) for each in aligned[1:]]
    rule, edited = tolerance.rule or Rule(), list(edits(name, runs.old))
    if own.array.dtype.inexact and (max_rel_error is not None or not has_limits(rule)):
        source = Tolerance("verify" if max_rel_error is None else "flags")
        taken = true.entry.summary if aligned[0].array is true.array and not edited else None
        summary = taken or summarise(aligned[0].array)
        tolerance, assessments = source, (yield from _held(pairs, summary, rule, max_rel_error))
    else:
        assessments = yield pairs
    findings = [
        assessed(runs, name, tolerance, located(assessment, aligned[0]), pair, true, own)
        for assessment, pair in zip(assessments, pairs, strict=True)
    ]
    notes = proves_nothing(own, tolerance.rule)
    return remarked(_worst_run(findings), notes=notes, warnings=[*edits(name, runs.new), *edited])


def _operands(runs: RunPair, name: str) -> list[Stored]:
    true, own = runs.old.number(name), runs.new.number(name)
    if true is not None and own is not None:
        runs_made = (own, float_of(runs.new.run.repeats.get(name)))
        return as_tensors(true) + as_tensors(
            *(each for each in runs_made if each is not None), single=is_single(own, true)
        )
    exact = runs.old.tensor(name) if true is None else as_tensors(true)[0]
    return [exact, runs.new.tensor(name), *runs.new.repeats(name)]


def _held(
    pairs: list[Pair], summary: Summary, rule: Rule, max_rel_error: float | None
) -> Job[list[Assessment]]:
    dtype = pairs[0].new.dtype
    # Below the smallest normal value, rounding is absolute.
    scale = max(summary.rms, pairs[0].floor, 2.0**dtype.min_exponent)
    limit = stated_limit(dtype) if max_rel_error is None else max_rel_error
    local = _LOCAL * limit * max(summary.max_abs, scale) if max_rel_error is None else sys.float_info.max
    rule = Rule(atol=min(local, sys.float_info.max), unordered=rule.unordered, outliers=rule.outliers)
    assessments = yield [replace(pair, rule=rule) for pair in pairs]
    limits = {"rel_rms_error": limit} | ({"atol": local} if max_rel_error is None else {})
    return [_with_overall_limit(each, scale, limits) for each in assessments]


def _with_overall_limit(assessment: Assessment, scale: float, limits: dict[str, float]) -> Assessment:
    if assessment.verdict in ("corrupt", "uncovered"):
        return assessment
    error, limit = (assessment.rms_error or 0.0) / scale, limits["rel_rms_error"]
    assessment = replace(
        assessment,
        limits=dict(limits),
        limit_used=max(assessment.limit_used or 0.0, error / limit),
        new_accuracy=Accuracy(error, assessment.max_abs_error or 0.0),
        reference_used=True,
        notes=(),
        max_abs=assessment.max_abs and replace(assessment.max_abs, allowed=limits.get("atol")),
    )
    if error <= limit or "nonfinite" in assessment.problems:
        return assessment
    reason = f"relative RMS error {error:.2e} against the reference, where {limit:.2e} is allowed"
    return replace(assessment, verdict="values", problems=("values",), reason=reason)


def _worst_run(findings: list[Finding]) -> Finding:
    first = findings[0]
    failing = [finding for finding in findings if finding.passed is False]
    if not failing or len(failing) == len(findings):
        return first
    if first.passed is False:
        return with_problem(first, "nondeterministic", "another run of it passes")
    worst = replace(failing[0], problems=())
    return with_problem(worst, "nondeterministic", f"its first run passes; in another, {worst.reason}")
