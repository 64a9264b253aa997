"""In a recording, which differences may be nothing but the rounding of earlier modules, carried forward."""

import math

from numdiff.dtypes import DTYPES
from numdiff.judge.default_rule import step
from numdiff.judge.finding import Finding
from numdiff.judge.runs import RunPair
from numdiff.snapshot.keys import GRAD, PARAM, UPSTREAM, role
from numdiff.snapshot.manifest import Run

# A sharp softmax or a sum that cancels multiplies a relative error. docs/models.md has the largest factor seen.
GAIN = 16
# Drift flips a ReLU's mask or an argmax wherever a value lies within it of the threshold. The share of such
# values is about the drift itself; this factor leaves room for values that crowd around the threshold.
_FLIPS = 64
_FLIPS_BY_CHANCE = 2
_CANCELLED = 1 / 8  # A sum of unrelated terms is rarely this much smaller than their norm.


def relative_error(finding: Finding) -> float:
    """The RMS of the difference, as a share of old's; 1 where that is undefined."""
    measured = finding.assessment
    if measured is None or not measured.max_abs_error:
        return 0.0
    return 1.0 if measured.sqnr_db is None else 10 ** (-measured.sqnr_db / 20)


def is_only_values(finding: Finding) -> bool:
    """Whether it fails the default rule, and nothing else. A limit that the user gave is never excused."""
    default = finding.tolerance is not None and finding.tolerance.rule is None
    return default and finding.problems == ("values",) and finding.assessment is not None


def within_gain(finding: Finding, drift: float) -> bool:
    return relative_error(finding) <= max(GAIN * drift, _step(finding))


def may_be_flips(finding: Finding, drift: float) -> bool:
    """Whether only a few elements fail, in a gradient or in integers: those are not continuous in the inputs."""
    assert finding.assessment is not None and finding.old is not None
    if _step(finding) and not (finding.name or "").startswith(f"{GRAD}.input."):
        return False
    size = math.prod(finding.old.shape or ())
    return 0 < finding.assessment.exceeding <= _FLIPS_BY_CHANCE + size * min(_FLIPS * drift, 1 / GAIN)


def is_parameter_gradient(finding: Finding) -> bool:
    return (finding.name or "").startswith(f"{GRAD}.{PARAM}.")


def is_noise(finding: Finding, runs: RunPair, upstream: float, drift: float) -> bool:
    """Whether a parameter's gradient is what a cancellation left, and is off by no more than its terms' rounding.

    The true gradient of a bias before a batch norm, or of attention's key bias, is 0. ``upstream`` is the norm of
    the call's upstream gradient, whose rows a bias's gradient sums.
    """
    old, new = (view.summary(finding.name or "") for view in (runs.old, runs.new))
    if not is_parameter_gradient(finding) or not old or not new or not old.rms or not new.rms:
        return False
    assert finding.old is not None
    if max(old.rms, new.rms) < _step(finding) * runs.old.largest_gradient:
        return True
    shape = finding.old.shape or ()
    terms = upstream / math.sqrt(shape[0]) if len(shape) == 1 else 0.0
    error = relative_error(finding) * old.rms
    return old.rms < _CANCELLED * terms and error <= max(_step(finding), drift) * terms


def upstream_norm(inputs: Run) -> float:
    entries = (entry for name, entry in inputs.tensors.items() if role(name) == UPSTREAM)
    return max(
        (each.summary.rms * math.prod(each.shape) ** 0.5 for each in entries if each.summary), default=0.0
    )


def _step(finding: Finding) -> float:
    dtype = DTYPES.get((finding.old and finding.old.dtype) or "")
    return step(dtype.part) if dtype and dtype.inexact else 0.0
