"""Recognising a recorded sum whose error is large only because its terms cancel, or are added in half precision."""

import math
from dataclasses import replace
from typing import NamedTuple

from numdiff.judge.modes.models.findings import (
    inputs_of,
    is_parameter_gradient,
    is_written_buffer,
    relative_error,
    step_of,
)
from numdiff.judge.pairs import TensorPair
from numdiff.judge.pipeline import judge_pair
from numdiff.judge.results import Finding
from numdiff.snapshot.ids import UPSTREAM, role
from numdiff.snapshot.manifest import Run
from numdiff.snapshot.recordings import INPUT

_CANCELLED = 1 / 8  # A sum of unrelated terms is rarely this much smaller than their norm.
_SPREAD = 16  # What rounding leaves of terms that cancel varies so much, between elements and between runs.
_SLIGHT = 1 / 32  # An error up to this share of a gradient leaves its size and direction as they were.
_NOISY = 1 / 8  # Two computations of a gradient that are this far apart do not tell its value.


class UpstreamSize(NamedTuple):
    """The size of a call's largest upstream gradient, whose rows the gradient of a bias sums."""

    norm: float = 0.0
    size: int = 0
    largest: float = 0.0  # Its largest element.


def upstream_of(inputs: Run) -> UpstreamSize:
    """Return the size of the largest upstream gradient among a call's inputs."""
    found = [
        UpstreamSize(
            entry.summary.rms * math.sqrt(math.prod(entry.shape)),
            math.prod(entry.shape),
            entry.summary.max_abs,
        )
        for name, entry in inputs.tensors.items()
        if role(name) == UPSTREAM and entry.summary
    ]
    return max(found, default=UpstreamSize())


def has_cancelled(finding: Finding, pair: TensorPair, upstream: UpstreamSize) -> bool:
    """Return whether a gradient is shown to be off only by the rounding of terms that are far larger than it."""
    if _is_within_terms(finding, pair, upstream) and _is_slight(finding, pair):
        return True
    return may_have_cancelled(finding, pair, upstream) and _is_zero_in_float64(finding, pair)


def may_have_cancelled(
    finding: Finding, pair: TensorPair, upstream: UpstreamSize, drift: float = 0.0
) -> bool:
    """Return whether a gradient or a buffer, and its error, are both small enough to be what a cancellation left."""
    return (
        _is_negligible(finding, pair)
        or _is_within_terms(finding, pair, upstream, drift)
        or is_within_input(finding, pair, drift)
    )


def is_within_input(finding: Finding, pair: TensorPair, drift: float = 0.0) -> bool:
    """Return whether a buffer that a call wrote is, on both sides, below the rounding of that call's first input.

    So is a batch norm's running mean after one call, if its input was centred by an earlier batch norm.
    """
    if not is_written_buffer(finding) or finding.assessment is None:
        return False
    old, given = pair.old.summary(pair.name), inputs_of(pair.old, pair).summary(f"{INPUT}.0")
    if old is None or given is None:
        return False
    return max(old.rms, finding.assessment.rms_error or 0) <= max(step_of(finding), drift) * given.rms


def may_be_noise(finding: Finding, pair: TensorPair, upstream: UpstreamSize) -> bool:
    """Return whether a parameter's gradient in old is no larger than the rounding of the terms that it sums.

    The true gradient of a bias before a batch norm, or of attention's key bias, is 0. But that of a small gate or
    a weak branch is as small, and is no noise.
    """
    old = pair.old.summary(pair.name)
    if not is_parameter_gradient(finding) or old is None:
        return False
    return old.rms <= step_of(finding) * max(pair.old.largest_gradient, _terms(finding, upstream))


def is_unreliable(finding: Finding, pair: TensorPair) -> bool:
    """Return whether old's gradient is far from new's, or from the float64 reference."""
    if relative_error(finding) > _NOISY:
        return True
    if pair.reference is None or pair.name not in pair.reference.run.tensors:
        return False
    return relative_error(judge_pair(replace(pair, new=pair.reference, reference=None))) > _NOISY


def may_be_narrow_sum(finding: Finding, pair: TensorPair, upstream: UpstreamSize) -> bool:
    """Return whether a half-precision gradient of a bias or a scale is off only as another order of its sum would
    be.

    On a CPU, torch's layer norm sums these in their own dtype, a part for each thread. Such errors grow with the
    root of the number of rows. Unlike those of a wrong factor, they do not follow the gradient's direction. A
    sum that has lost more than half of its digits is wrong, whatever the cause.
    """
    entry, measured = pair.old.run.tensors.get(finding.name or ""), finding.assessment
    if entry is None:
        return False
    narrow = entry.dtype in ("bfloat16", "float16") and entry.device == "cpu" and len(entry.shape) == 1
    if not narrow or not is_parameter_gradient(finding) or measured is None or measured.reference_used:
        return False
    limit = min(math.sqrt(upstream.size / entry.shape[0]) * step_of(finding), math.sqrt(step_of(finding)))
    return relative_error(finding) <= limit and _is_undirected(finding)


def _is_slight(finding: Finding, pair: TensorPair) -> bool:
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


def _is_within_terms(finding: Finding, pair: TensorPair, upstream: UpstreamSize, drift: float = 0.0) -> bool:
    """Return whether a gradient may be what a cancellation left of a bias's, off only by its terms' rounding.

    A recording does not tell a bias from another 1-D parameter, whose terms may be far smaller. So this is no proof.
    """
    old, measured, terms = pair.old.summary(pair.name), finding.assessment, _terms(finding, upstream)
    if not is_parameter_gradient(finding) or old is None or measured is None or old.rms >= _CANCELLED * terms:
        return False
    limit = max(step_of(finding), drift) * terms
    return (measured.rms_error or 0) <= limit and (measured.max_abs_error or 0) <= _SPREAD * limit


def _is_negligible(finding: Finding, pair: TensorPair) -> bool:
    """Return whether a parameter's gradient is, on both sides, below the rounding of its call's largest one."""
    old, measured = pair.old.summary(pair.name), finding.assessment
    if not is_parameter_gradient(finding) or old is None or measured is None:
        return False
    return max(old.rms, (measured.rms_error or 0) / 2) < step_of(finding) * pair.old.largest_gradient


def _is_zero_in_float64(finding: Finding, pair: TensorPair) -> bool:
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
