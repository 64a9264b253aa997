"""Judging a weight that an optimizer has updated. An update is far smaller than its weight, so it sets the scale."""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

from numdiff.dtypes import DTYPES
from numdiff.judge.pairs import TensorPair
from numdiff.judge.pipeline import judge_pair
from numdiff.judge.results import Finding

# Adam moves an element by a full step in its gradient's direction. A relative error e in the gradient turns a share
# of about e of those steps around, which is 2 * sqrt(e) of the update. The rest is room for e to accumulate.
_TURNED = 8
_LARGEST_SHARE = 1 / 2  # An update that is left out, doubled or unrelated is off by all of itself, or more.
_OPTIMIZER_ROUNDINGS = 4  # A fused optimizer rounds a weight once, and a plain one after each operation.
_ROUNDED_SHARE = 1 / 8  # In half precision a whole update is that small, so this limit applies as well.
_RESIZED = 1.5  # Steps that are turned around leave the update's size as it was.
# A step that is turned around is off by twice its length, and is not the longest on both sides.
_FURTHEST = 4
_MANY = 16  # The tensor's energy, in units of its largest element's. A peaked softmax's gradient has about 2.

Explanation = Literal["rounding", "other size", "unknown"]


class Change(NamedTuple):
    """The size of the difference between two states of a weight."""

    rms: float
    largest: float

    def is_broad(self, size: int) -> bool:
        """Return whether it is spread over many elements. A few may be rounded the other way by chance."""
        return self.rms > 0 and size * (self.rms / self.largest) ** 2 >= min(_MANY, size / 4)


class Update(NamedTuple):
    """How far a weight has moved on each side since it was first seen, and how far apart the sides now are."""

    old: Change
    new: Change
    error: Change
    size: int
    rounding: float  # The RMS error that the optimizer's own arithmetic may make.

    def explain(self, drift: float, *, from_noise: bool, may_be_noise: bool) -> Explanation:
        """Say what accounts for the error.

        Args:
            drift: The largest relative error of the results that have passed so far.
            from_noise: The weight's gradient is only rounding noise, so its update has no direction.
            may_be_noise: It is small enough to be noise. Noise in a few elements has no steady size either.
        """
        small, large = sorted((self.old, self.new))
        if self.error.rms <= min(self.rounding, _ROUNDED_SHARE * self.old.rms):
            return "rounding"
        noise_explains = drift > 0 and small.rms > 0  # Noise never accounts for an update that is left out.
        any_size = noise_explains and (from_noise or (may_be_noise and self.size < _MANY))
        if large.rms > _RESIZED * small.rms and large.is_broad(self.size) and not any_size:
            return "other size"
        turned = self.error.rms <= self.old.rms * min(_TURNED * math.sqrt(drift), _LARGEST_SHARE)
        few = self.error.rms <= self.rounding and not self.error.is_broad(self.size)
        return "rounding" if drift and (turned or few or (from_noise and noise_explains)) else "unknown"

    @property
    def has_no_outlier(self) -> bool:
        """Whether every element is off by no more than a step that was turned around."""
        return self.error.largest <= _FURTHEST * self.old.largest

    def __str__(self) -> str:
        return (
            f"it has moved by {self.old.rms:.3g} RMS in old and {self.new.rms:.3g} in new, "
            f"and they are {self.error.rms:.3g} apart"
        )


def measure_update(first: TensorPair, now: TensorPair, finding: Finding) -> Update | None:
    """Measure the update between two calls, or return None if the weight is not the same kind of tensor in all four."""
    old = _change(judge_pair(replace(now, old=first.old, new=now.old, reference=None)))
    new = _change(judge_pair(replace(now, old=first.new, reference=None)))
    error, summary = _change(finding), now.old.summary(now.name)
    if old is None or new is None or error is None or summary is None:
        return None
    entry = now.old.run.tensors[now.name]
    if not (dtype := DTYPES[entry.dtype]).inexact:
        return None
    rounding = _OPTIMIZER_ROUNDINGS * dtype.part.eps * summary.rms
    return Update(old, new, error, math.prod(entry.shape), rounding)


def _change(finding: Finding) -> Change | None:
    measured = finding.assessment
    if measured is None or not set(finding.problems) <= {"values"}:
        return None
    return Change(measured.rms_error or 0.0, measured.max_abs_error or 0.0)
