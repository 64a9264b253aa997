"""Deciding which differences in a recording may be only the rounding of earlier modules, carried forward.

Measured noise decides where a recording has it. The estimates here are for what it does not cover.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from numdiff.arrays import Array
from numdiff.dtypes import DTYPES
from numdiff.judge.pairs import TensorPair
from numdiff.judge.pipeline import judge_pair
from numdiff.judge.policy.rules import with_noise_kind
from numdiff.judge.results import Finding, with_problem
from numdiff.judge.tolerance.assessment import Assessment
from numdiff.judge.tolerance.assumed_noise import step
from numdiff.judge.tolerance.model_noise import Held, blocks, hold, score
from numdiff.snapshot.ids import GRAD, PARAM, UPSTREAM, role
from numdiff.snapshot.manifest import ModelNoise, Run
from numdiff.snapshot.reader import RunRef

# A sharp softmax or a sum that cancels multiplies a relative error: by up to 6.4 in a module of distilgpt2. Where
# no noise was measured, this tells a failure from an inconclusive result. Without such a factor, either every fault
# after the first rounding difference would be inconclusive, or the accumulated rounding of a deep model would fail.
GAIN = 16
# Drift flips a ReLU's mask or an argmax wherever a value lies within it of the threshold. The share of such
# values is about the drift itself; this factor leaves room for values that crowd around the threshold.
_FLIPS = 64
_FLIPS_BY_CHANCE = 2
_NO_CHANCE = 1e-3  # With fewer flips than this to expect, even one changed integer is no accident.
_GROSS = 1 / 2  # Beyond this relative error, little is left of a tensor.
MANY = 16  # The tensor's energy, in units of its largest element's. A peaked softmax's gradient has about 2.
_CANCELLED = 1 / 8  # A sum of unrelated terms is rarely this much smaller than their norm.
_SPREAD = 16  # What rounding leaves of terms that cancel varies so much, between elements and between runs.
_SLIGHT = 1 / 32  # An error up to this share of a gradient leaves its size and direction as they were.
_NOISY = 1 / 8  # Two computations of a gradient that are this far apart do not tell its value.


class UpstreamSize(NamedTuple):
    """The size of a call's largest upstream gradient, whose rows the gradient of a bias sums."""

    norm: float = 0.0
    size: int = 0


def noise_of(side: RunRef, name: str) -> ModelNoise | None:
    """Return the measured noise of a recorded tensor, if it has any."""
    entry = side.run.tensors.get(name)
    return entry.model_noise if entry else None


def held_to_noise(pair: TensorPair, side: RunRef, *, carried: bool) -> Held | None:
    """Hold new to one side's noise: that of the whole model if rounding was ``carried`` here, or else its module's."""
    noise = noise_of(side, pair.name)
    deviation = None if noise is None else noise.total if carried else noise.own
    arrays = dense_arrays(pair.name, pair.old, pair.new) if deviation else None
    if noise is None or deviation is None or arrays is None:
        return None
    return hold(score(blocks(*arrays), noise.typical), deviation)


def dense_arrays(name: str, *sides: RunRef) -> list[Array] | None:
    """Return a tensor's values on each side, or None unless they are dense, equally shaped and not empty."""
    if not all(name in side.run.tensors and side.run.tensors[name].layout == "strided" for side in sides):
        return None
    arrays = [side.tensor(name).array for side in sides]
    return arrays if arrays[0].size and all(each.shape == arrays[0].shape for each in arrays) else None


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


def as_failure(finding: Finding, reason: str) -> Finding:
    """Return a finding whose values fail for this reason alone."""
    measured = finding.assessment and replace(
        finding.assessment, verdict="values", problems=("values",), reason=reason
    )
    return with_problem(replace(finding, problems=(), assessment=measured), "values", reason)


def relative_error(finding: Finding) -> float:
    """Return the RMS of the difference as a share of old's RMS, or 1 where that is undefined.

    For integers, it is the error of the rows that they would pick from a table.
    """
    measured = finding.assessment
    if measured is None or not measured.max_abs_error:
        return 0.0
    if not _step(finding) and finding.old is not None:  # An index that differs picks something unrelated.
        return math.sqrt(2 * measured.exceeding / math.prod(finding.old.shape or ()))
    return 1.0 if measured.sqnr_db is None else 10 ** (-measured.sqnr_db / 20)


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


def within_gain(finding: Finding, drift: float) -> bool:
    """Return whether the error is no more than the drift so far, amplified as one module may amplify it.

    Amplification never accounts for a gross error: only inputs that were about as far off do.
    """
    limit = min(GAIN * drift, max(_GROSS, 2 * drift))
    return relative_error(finding) <= max(limit, _step(finding))


def may_be_flips(finding: Finding, drift: float) -> bool:
    """Return whether only a few elements fail, in a gradient or in integers. Neither is continuous in the inputs."""
    assert finding.assessment is not None and finding.old is not None
    if _step(finding) and not (finding.name or "").startswith((f"{GRAD}.input.", f"{UPSTREAM}.")):
        return False
    expected = math.prod(finding.old.shape or ()) * min(_FLIPS * drift, 1 / GAIN)
    if not _step(finding) and expected < _NO_CHANCE:
        return False
    return 0 < finding.assessment.exceeding <= _FLIPS_BY_CHANCE + expected


def is_exact(finding: Finding) -> bool:
    """Return whether the finding is about integers or booleans, which rounding can only flip."""
    return not _step(finding)


def is_parameter_gradient(finding: Finding) -> bool:
    """Return whether the finding is about the gradient of a parameter."""
    return (finding.name or "").startswith(f"{GRAD}.{PARAM}.")


def may_be_noise(finding: Finding, pair: TensorPair, upstream: UpstreamSize) -> bool:
    """Return whether a parameter's gradient in old is no larger than the rounding of the terms that it sums.

    The true gradient of a bias before a batch norm, or of attention's key bias, is 0. But that of a small gate or
    a weak branch is as small, and is no noise.
    """
    old = pair.old.summary(pair.name)
    if not is_parameter_gradient(finding) or old is None:
        return False
    return old.rms <= _step(finding) * max(pair.old.largest_gradient, _terms(finding, upstream))


def is_unreliable(finding: Finding, pair: TensorPair) -> bool:
    """Return whether old's gradient is far from new's, or from the float64 reference."""
    if relative_error(finding) > _NOISY:
        return True
    if pair.reference is None or pair.name not in pair.reference.run.tensors:
        return False
    return relative_error(judge_pair(replace(pair, new=pair.reference, reference=None))) > _NOISY


def is_slight(finding: Finding, pair: TensorPair) -> bool:
    """Return whether the error is small beside old's own values, and is not one wrong factor."""
    old, measured = pair.old.summary(pair.name), finding.assessment
    if old is None or measured is None:
        return False
    small = relative_error(finding) <= _SLIGHT and (measured.max_abs_error or 0) <= _SLIGHT * old.max_abs
    return small and _is_undirected(finding)


def _is_undirected(finding: Finding) -> bool:
    """Return whether most of the error lies across old's direction, as rounding does and a wrong factor does not."""
    assert finding.assessment is not None
    return 1 - (finding.assessment.cosine_similarity or 0) ** 2 >= relative_error(finding) ** 2 / 2


def is_within_terms(finding: Finding, pair: TensorPair, upstream: UpstreamSize, drift: float = 0.0) -> bool:
    """Return whether a gradient may be what a cancellation left of a bias's, off only by its terms' rounding.

    A recording does not tell a bias from another 1-D parameter, whose terms may be far smaller. So this is no proof.
    """
    old, measured, terms = pair.old.summary(pair.name), finding.assessment, _terms(finding, upstream)
    if not is_parameter_gradient(finding) or old is None or measured is None or old.rms >= _CANCELLED * terms:
        return False
    limit = max(_step(finding), drift) * terms
    return (measured.rms_error or 0) <= limit and (measured.max_abs_error or 0) <= _SPREAD * limit


def is_negligible(finding: Finding, pair: TensorPair) -> bool:
    """Return whether a parameter's gradient is, on both sides, below the rounding of its call's largest one."""
    old, measured = pair.old.summary(pair.name), finding.assessment
    if not is_parameter_gradient(finding) or old is None or measured is None:
        return False
    return max(old.rms, (measured.rms_error or 0) / 2) < _step(finding) * pair.old.largest_gradient


def is_zero_in_float64(finding: Finding, pair: TensorPair) -> bool:
    """Return whether the reference shows old's values to be only noise, and new's differ by no more than as much."""
    sides = pair.old, pair.new, pair.reference
    old, new, true = (side.summary(pair.name) if side else None for side in sides)
    if old is None or new is None or true is None or finding.assessment is None:
        return False
    alike = old.rms / _SPREAD <= new.rms and (finding.assessment.max_abs_error or 0) <= _SPREAD * old.max_abs
    return alike and true.rms < _CANCELLED * min(old.rms, new.rms)


def _terms(finding: Finding, upstream: UpstreamSize) -> float:
    """Return the size of a sum of unrelated rows of the upstream gradient, if the tensor may be such a sum."""
    shape = (finding.old and finding.old.shape) or ()
    return upstream.norm / math.sqrt(shape[0]) if len(shape) == 1 and shape[0] else 0.0


def may_be_narrow_sum(finding: Finding, pair: TensorPair, upstream: UpstreamSize) -> bool:
    """Return whether a half-precision gradient of a bias or a scale is off only as another order of its sum would
    be.

    On a CPU, torch's layer norm sums these in their own dtype, a part for each thread. Such errors grow with the
    root of the number of rows. Unlike those of a wrong factor, they do not follow the gradient's direction.
    """
    entry, measured = pair.old.run.tensors.get(finding.name or ""), finding.assessment
    if entry is None:
        return False
    narrow = entry.dtype in ("bfloat16", "float16") and entry.device == "cpu" and len(entry.shape) == 1
    if not narrow or not is_parameter_gradient(finding) or measured is None or measured.reference_used:
        return False
    growth = min(math.sqrt(upstream.size / entry.shape[0]), GAIN)
    return relative_error(finding) <= growth * _step(finding) and _is_undirected(finding)


def upstream_of(inputs: Run) -> UpstreamSize:
    """Return the size of the largest upstream gradient among a call's inputs."""
    found = [
        UpstreamSize(entry.summary.rms * math.sqrt(math.prod(entry.shape)), math.prod(entry.shape))
        for name, entry in inputs.tensors.items()
        if role(name) == UPSTREAM and entry.summary
    ]
    return max(found, default=UpstreamSize())


def _step(finding: Finding) -> float:
    dtype = DTYPES.get((finding.old and finding.old.dtype) or "")
    return step(dtype.part) if dtype and dtype.inexact else 0.0
