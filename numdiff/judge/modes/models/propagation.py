"""Keeping track of which code in a recording has been given a faulty, a drifting or an inconclusive value."""

import math
from dataclasses import dataclass, field

import numpy as np

from numdiff.judge.modes.models.findings import (
    is_cancelled_buffer,
    is_exact,
    is_parameter_gradient,
    relative_error,
    step_of,
)
from numdiff.judge.modes.models.noise import dense_arrays
from numdiff.judge.modes.models.timeline import CallScope, TimelineEvent
from numdiff.judge.results import Finding
from numdiff.judge.tolerance.model_noise import blocks
from numdiff.snapshot.ids import GRAD, UPSTREAM

_FLIPS_BY_CHANCE = 2  # However few values lie near a threshold, so many may.
_NO_CHANCE = 1e-3  # With fewer flips than this to expect, even one changed integer is no accident.


@dataclass
class Propagation:
    """What has reached each call's code so far. It must be given the events in order.

    Only errors that passed count as drift, so an excuse widens no limit by which anything passes, and none for other
    code. What is computed from an inconclusive value is inconclusive too, unless it is far worse than that value.
    """

    replay: bool  # Each module had the same inputs on both sides, so nothing is carried to the next.
    absorbing: set[CallScope]  # Calls whose own code makes, in new, the roundings of modules that old called.
    # The failure that has reached each call's code.
    faults: dict[CallScope, str] = field(default_factory=dict)
    # Code that was given values which are not identical, and code that was given inconclusive ones.
    drifting: set[CallScope] = field(default_factory=set)
    doubted: set[CallScope] = field(default_factory=set)
    drift: float = 0.0  # The largest relative error so far of a result that passed.
    summed: float = 0.0  # The sum of those errors. In a replay, each is one module's own.
    gradient_drift: float = 0.0  # As ``drift``, of a parameter's gradient.
    gradient_doubt: float = 0.0  # Likewise, of one that was inconclusive, or of such an update.
    doubt: float = 0.0  # Likewise, of a result that was inconclusive.
    updated: dict[CallScope, float] = field(default_factory=dict)  # Likewise, of a call's own weights.
    rounded: bool = False  # Something has differed without failing.
    # A value has come from outside the model with a difference that the runs which measured the noise did not have.
    unmeasured: bool = False
    failure: str | None = None  # The first.

    def add(self, event: TimelineEvent, finding: Finding) -> None:
        """Record that the code which receives this value has now received its fault or its drift."""
        failed = finding.passed is False
        if event.kind == "dump" or (finding.assessment is None and not failed):
            return
        fault = self.faults.get(event.maker) if event.kind != "weight" else None
        fault = (finding.follows or finding.id) if failed else fault
        self.failure, self.rounded = self.failure or fault, self.rounded or not fault
        if fault is None and not is_cancelled_buffer(finding):
            self._add_error(event, finding)
        if is_parameter_gradient(finding):  # Only the optimizer gets it.
            return
        if event.is_step and event.kind == "result":  # It comes back as a stepped weight or state.
            return
        if not self.replay:
            self.drifting.add(event.user)
        if fault is not None and (not self.replay or _is_plain_input(event)):
            self.faults.setdefault(event.user, fault)

    def _add_error(self, event: TimelineEvent, finding: Finding) -> None:
        error = min(relative_error(finding), 1.0)
        if finding.cause == "not_replayed" or (finding.cause and finding.passed):
            return
        if is_parameter_gradient(finding) or event.is_step:
            self.gradient_drift = max(self.gradient_drift, error if finding.passed else 0.0)
            if not finding.passed:
                self.gradient_doubt = max(self.gradient_doubt, error)
                self.doubted |= {event.user} if event.is_step and event.kind == "input" else set()
        elif finding.passed:
            self.drift, self.summed = max(self.drift, error), self.summed + error
        elif event.kind == "weight":
            self.updated[event.own] = max(self.updated.get(event.own, 0.0), error)
        else:
            self.doubt = max(self.doubt, error)
            self.doubted.add(event.user)

    def add_stepped(self, event: TimelineEvent) -> None:
        """Take in a weight or a state that differs as a step left it. That step was judged, so this is not."""
        if self.replay:
            return
        self.drifting.add(event.own)
        self.rounded = self.rounded or not self.failure
        if self.failure:
            self.faults.setdefault(event.own, self.failure)
        elif not event.is_step:
            self.updated[event.own] = max(self.updated.get(event.own, 0.0), relative_error(event.finding))
            self.unmeasured = self.unmeasured or bool(self.gradient_doubt)

    def noise_applies(self, event: TimelineEvent) -> bool:
        """Return whether the code that made a value was given no difference that the noise runs lacked."""
        return event.maker not in self.doubted and not (self.carries_drift(event) and self.unmeasured)

    def is_in_doubt(self, event: TimelineEvent) -> bool:
        """Return whether the code that made a value was given an inconclusive one."""
        return event.maker in self.doubted or (event.is_step and bool(self.gradient_doubt))

    def carried(self, event: TimelineEvent) -> float:
        """Return the largest relative error that the code which made this value may have been given."""
        if not self.carries_drift(event):
            return 0.0
        if event.is_step:
            return max(self.gradient_drift, self.gradient_doubt)
        if self.replay:  # The user's own run has accumulated what the replay kept apart.
            return max(self.summed, self.doubt, *self.updated.values())
        doubt = self.doubt if event.maker in self.doubted else 0.0
        return max(self.drift, doubt, self.updated.get(event.maker, 0.0))

    def carries_drift(self, event: TimelineEvent) -> bool:
        if event.is_step and event.kind == "input":  # The user's code made it from the model's gradients.
            return self.rounded
        if self.replay:  # Only the values that the code outside the model made come from the user's own run.
            return not event.maker[1] and self.rounded
        return event.maker in self.drifting or event.maker in self.absorbing


def _worst_error(drift: float) -> float:
    """Return the most that a relative RMS error is taken to become in one module, where no noise was measured.

    Code with a jump amplifies an error most. A share of about ``drift`` of the values lies near enough to cross a
    threshold, and each of those is then wholly wrong, which makes an RMS error of the root of that share.
    """
    return math.sqrt(min(drift, 1.0))


def may_be_drift(event: TimelineEvent, drift: float) -> bool:
    """Return whether a value's error is no more than inputs that were off by ``drift`` may cause."""
    error, limit = relative_error(event.finding), max(_worst_error(drift), step_of(event.finding))
    return min(error, 1.0) <= limit or (_may_jump(event) and error * _share_without_flips(event) <= limit)


def may_be_flips(event: TimelineEvent, drift: float) -> bool:
    """Return whether only a few elements fail, in a gradient or in integers. Neither is continuous in the inputs."""
    finding = event.finding
    assert finding.assessment is not None and finding.old is not None
    size = math.prod(finding.old.shape or ())
    may_flip = size * drift >= _NO_CHANCE if is_exact(finding) else _may_jump(event)
    # The module may have amplified the error before it reached the threshold.
    return may_flip and 0 < finding.assessment.exceeding <= _FLIPS_BY_CHANCE + size * _worst_error(drift)


def _may_jump(event: TimelineEvent) -> bool:
    """Return whether this is a gradient between modules, and no error in it is larger than a flip can be.

    At most, a flip turns the largest gradient around, or lets through one that a mask had stopped.
    """
    finding, pair = event.finding, event.pair
    if pair is None or not pair.name.startswith((f"{GRAD}.input.", f"{UPSTREAM}.")):
        return False
    old, error = pair.old.summary(pair.name), finding.assessment and finding.assessment.max_abs_error
    return old is not None and (error or 0) <= 2 * max(old.max_abs, event.upstream.largest)


def _share_without_flips(event: TimelineEvent) -> float:
    """Return the share of the RMS error that is left without the few elements that may flip by chance."""
    assert event.pair is not None
    if (arrays := dense_arrays(event.pair.name, event.pair.old, event.pair.new)) is None:
        return 1.0
    largest, rest = np.zeros(0), 0.0
    for old, new in blocks(*arrays):
        with np.errstate(all="ignore"):
            squares = np.square(np.abs(new - old), dtype=np.float64)
        squares = np.sort(np.concatenate([largest, squares[np.isfinite(squares)]]))
        largest, rest = squares[-_FLIPS_BY_CHANCE:], rest + float(squares[:-_FLIPS_BY_CHANCE].sum())
    return math.sqrt(rest / (rest + largest.sum())) if rest else 0.0


def _is_plain_input(event: TimelineEvent) -> bool:
    """Return whether an input is a plain value. A replay gives a module old's tensors, but new's plain values."""
    return (
        event.kind == "input" and event.pair is not None and event.finding.name in event.pair.new.run.values
    )
