"""Reading a recorded tensor's finding, and giving it another verdict in the light of what came before it."""

import math
from dataclasses import replace

from numdiff.dtypes import DTYPES
from numdiff.judge.pairs import TensorPair
from numdiff.judge.policy.rules import with_noise_kind
from numdiff.judge.results import Cause, Finding, as_uncovered, with_notes, with_problem
from numdiff.judge.tolerance.assessment import Assessment
from numdiff.judge.tolerance.assumed_noise import step
from numdiff.judge.tolerance.model_noise import Held
from numdiff.snapshot.ids import GRAD, MUTATED, PARAM
from numdiff.snapshot.reader import RunRef
from numdiff.snapshot.recordings import BUFFER

# The causes for which a difference is left unjudged, each with the reason that a report gives.
_EXCUSES: dict[Cause, str] = {
    "accumulated_rounding": (
        "beyond its limit, but its inputs already differ by rounding, which may be all that this is"
    ),
    "narrow_sum": "beyond its limit, but it may be summed in half precision, in an order that follows the threads",
    "not_replayed": "it is the sum of backward passes that a replay cannot repeat",
    "cancellation": "beyond its limit, but it is so small that its terms may have cancelled",
}


def relative_error(finding: Finding) -> float:
    """Return the RMS of the difference as a share of old's RMS, or 1 where that is undefined.

    For integers, it is the error of the rows that they would pick from a table.
    """
    measured = finding.assessment
    if measured is None or not measured.max_abs_error:
        return 0.0
    if not step_of(finding) and finding.old is not None:  # An index that differs picks something unrelated.
        return math.sqrt(2 * measured.exceeding / math.prod(finding.old.shape or ()))
    return 1.0 if measured.sqnr_db is None else 10 ** (-measured.sqnr_db / 20)


def step_of(finding: Finding) -> float:
    """Return the relative error that counts as one step in the tensor's dtype, or 0 for integers."""
    dtype = DTYPES.get((finding.old and finding.old.dtype) or "")
    return step(dtype.part) if dtype and dtype.inexact else 0.0


def inputs_of(side: RunRef, pair: TensorPair) -> RunRef:
    """Return what one side gave to the call or the step that a pair belongs to."""
    return side.snapshot.run(pair.id._replace(backend="inputs"))


def is_exact(finding: Finding) -> bool:
    """Return whether the finding is about integers or booleans, which rounding can only flip."""
    return not step_of(finding)


def is_parameter_gradient(finding: Finding) -> bool:
    """Return whether the finding is about the gradient of a parameter."""
    return (finding.name or "").startswith(f"{GRAD}.{PARAM}.")


def is_written_buffer(finding: Finding) -> bool:
    """Return whether the finding is about a buffer as a call left it, such as a batch norm's running mean."""
    return (finding.name or "").startswith(f"{MUTATED}.{BUFFER}.")


def is_cancelled_buffer(finding: Finding) -> bool:
    """Return whether a written buffer was found to be below the rounding of the values that it will be used with."""
    return finding.cause == "cancellation" and is_written_buffer(finding)


def is_only_values(finding: Finding) -> bool:
    """Return whether a finding fails the default rule and nothing else. A limit that the user gave is never
    excused.
    """
    default = finding.tolerance is not None and finding.tolerance.rule is None
    return default and finding.problems == ("values",) and finding.assessment is not None


def is_undecided(finding: Finding) -> bool:
    """Return whether the default rule could not tell if a tensor's values are right."""
    default = finding.tolerance is not None and finding.tolerance.rule is None
    return default and finding.gap == "inconclusive" and finding.assessment is not None


def is_open(finding: Finding) -> bool:
    """Return whether the default rule did not pass a tensor's values, and found nothing else wrong."""
    return is_only_values(finding) or is_undecided(finding)


def differs(finding: Finding) -> bool:
    """Return whether a value differs at all, unless the user's own rule allows for the difference."""
    if finding.passed and finding.tolerance is not None and finding.tolerance.rule is not None:
        return False
    return finding.verdict not in ("identical", "corrupt", "uncovered")


def with_measured_limits(finding: Finding, held: Held) -> Finding:
    """Return the finding with the limits that measured noise gave it, and with their verdict."""
    assert finding.assessment is not None and finding.tolerance is not None
    used = held.used if math.isfinite(held.used) else None
    measured = replace(
        without_limits(finding.assessment), limits=held.limits, limit_used=used, noise_used=True
    )
    finding = replace(
        finding, assessment=measured, tolerance=with_noise_kind(finding.tolerance, measured=True)
    )
    return as_failure(finding, held.reason) if held.reason else as_close(finding)


def without_limits(assessment: Assessment) -> Assessment:
    """Return the figures without the default rule's limits, which no longer apply."""
    worst = assessment.worst and replace(assessment.worst, allowed=None)
    return replace(assessment, limits={}, limit_used=None, worst=worst)


def as_close(finding: Finding) -> Finding:
    """Return a finding whose values pass after all."""
    measured = finding.assessment and replace(
        finding.assessment, verdict="close", problems=(), reason=None, exceeding=0, worst=None, region=None
    )
    return replace(
        finding, verdict="close", problems=(), reason=None, gap=None, advice=None, assessment=measured
    )


def as_explained(finding: Finding, cause: Cause, said: str) -> Finding:
    """Pass a value that was judged again at the scale that applies to it."""
    passed = as_close(finding)
    measured = passed.assessment and replace(passed.assessment, limit_used=None)
    return with_notes(replace(passed, cause=cause, assessment=measured), [said])


def as_failure(finding: Finding, reason: str) -> Finding:
    """Return a finding whose values fail for this reason alone."""
    measured = finding.assessment and replace(
        finding.assessment, verdict="values", problems=("values",), reason=reason
    )
    return with_problem(replace(finding, problems=(), assessment=measured), "values", reason)


def as_inputs(finding: Finding, said: str) -> Finding:
    """Return the finding as one about what the model was given, which no module is to blame for."""
    if finding.verdict == "corrupt":
        return finding
    reason = f"{said} ({finding.reason})" if finding.reason else said
    return replace(finding, verdict="inputs", problems=("inputs",), reason=reason)


def as_excused(finding: Finding, cause: Cause, advice: str) -> Finding:
    """Return a finding that is beyond its limit as an inconclusive one."""
    return as_uncovered(finding, "inconclusive", _EXCUSES[cause], cause, advice)
