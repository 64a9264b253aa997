"""The limit on a result's error against the true values, where no other backend is there to compare it with."""

import sys
from dataclasses import replace
from typing import NamedTuple

from numdiff.dtypes import DType
from numdiff.errors import DamagedError
from numdiff.judge.tolerance.assessment import Accuracy, ArrayPair, Assessment
from numdiff.judge.tolerance.fills import judge_apart
from numdiff.judge.tolerance.values import assess, sorted_if_unordered
from numdiff.rule import Rule
from numdiff.snapshot.manifest import Summary
from numdiff.snapshot.summary import summarise

# Relative RMS error, in steps of the dtype. One rounding gives 0.21. Correct half-precision kernels round a few
# times; correct float32 sums reach 10 steps, and TF32 starts at 2,400.
_STEPS_BY_BITS = {4: 0.5, 8: 1, 16: 4, 32: 256, 64: 256}
_LOCAL = 2  # No element may be off by more than this times the limit, as a share of the largest value.


class DtypeLimit(NamedTuple):
    """A limit on the relative RMS error, and another on each element."""

    rel_rms_error: float
    scale: float  # The RMS error is relative to this.
    atol: float | None  # It is None where the user chose the first limit.
    largest: float  # The largest finite magnitude among the true values.

    def element_rule(self, rule: Rule) -> Rule:
        """Return the rule that holds each element to ``atol``. It keeps what the user's rule says beside limits."""
        atol = sys.float_info.max if self.atol is None else min(self.atol, sys.float_info.max)
        return Rule(atol=atol, unordered=rule.unordered, outliers=rule.outliers)

    def apply(self, assessment: Assessment, pair: ArrayPair) -> Assessment:
        """Add the limit on the relative RMS error to an assessment that was made under ``element_rule``.

        If the true values have fills, the other values get a limit of their own.
        """
        if assessment.verdict in ("corrupt", "uncovered"):
            return assessment
        whole = self._with_rms_limit(assessment)
        try:
            return judge_apart(sorted_if_unordered(pair), self.largest, whole, self._judge_band)
        except DamagedError as error:
            return Assessment("corrupt", reason=str(error))

    def _judge_band(self, band: ArrayPair) -> Assessment:
        chosen = self.rel_rms_error if self.atol is None else None
        limit = dtype_limit(band.new.dtype, summarise(band.old), band.floor, chosen, band.floor_peak)
        return limit._with_rms_limit(assess([replace(band, rule=limit.element_rule(band.rule or Rule()))])[0])

    def _with_rms_limit(self, assessment: Assessment) -> Assessment:
        if assessment.verdict in ("corrupt", "uncovered"):
            return assessment
        error, limit = (assessment.rms_error or 0.0) / self.scale, self.rel_rms_error
        assessment = replace(
            assessment,
            limits={"rel_rms_error": limit}
            if self.atol is None
            else {"rel_rms_error": limit, "atol": self.atol},
            limit_used=max(assessment.limit_used or 0.0, error / limit),
            new_accuracy=Accuracy(error, assessment.max_abs_error or 0.0),
            reference_used=True,
            notes=(),
            max_abs=assessment.max_abs and replace(assessment.max_abs, allowed=self.atol),
        )
        if error <= limit or "nonfinite" in assessment.problems:
            return assessment
        reason = f"relative RMS error {error:.2e} against the reference, where {limit:.2e} is allowed"
        return replace(assessment, verdict="values", problems=("values",), reason=reason)


def dtype_limit(
    dtype: DType, true: Summary, floor: float, max_rel_error: float | None, floor_peak: float = 0.0
) -> DtypeLimit:
    """Return the limit for a result of this dtype. ``max_rel_error`` replaces it, if the user gave one."""
    # Below the smallest normal value, rounding is absolute.
    scale = max(true.rms, floor, 2.0**dtype.min_exponent)
    if max_rel_error is not None:
        return DtypeLimit(max_rel_error, scale, None, true.max_abs)
    limit = _STEPS_BY_BITS[dtype.part.bits] * dtype.eps
    return DtypeLimit(limit, scale, _LOCAL * limit * max(true.max_abs, scale, floor_peak), true.max_abs)
