"""Judging the weights and settings that a recorded call was given. They may have changed since its first call."""

import cmath
from dataclasses import dataclass, field, replace

from numdiff.dtypes import DTYPES
from numdiff.judge.modes.models.cancellation import (
    is_unreliable,
    may_be_noise,
)
from numdiff.judge.modes.models.findings import (
    as_excused,
    as_explained,
    as_inputs,
    differs,
    is_cancelled_buffer,
    is_only_values,
    with_measured_limits,
)
from numdiff.judge.modes.models.noise import held_to_noise
from numdiff.judge.modes.models.propagation import Propagation
from numdiff.judge.modes.models.timeline import TimelineEvent
from numdiff.judge.modes.models.updates import Update, measure_update
from numdiff.judge.pairs import TensorPair
from numdiff.judge.results import Finding, with_warnings
from numdiff.judge.tolerance.assumed_noise import step
from numdiff.snapshot.ids import GRAD, PARAM, role
from numdiff.snapshot.tensors import spec_text

_ONE_STEP = (
    "record both sides with numdiff.record(..., optimizer=...), which judges each step; "
    "a replay then runs each step on old's gradients"
)
IGNORE = "give it a rule with an absolute limit, or with ignore if it does not matter"

# A schedule that is computed in float32 rounds a few times in each step.
_SINGLE_PRECISION = step(DTYPES["float32"])

_WeightKey = tuple[int, str, str | None]  # A rank, a module, and the name of one of its weights or settings.


@dataclass
class WeightChanges:
    """Follows each module's weights and settings from call to call. It must be given the events in order."""

    flow: Propagation
    changed_switches: dict[str, None] = field(default_factory=dict)  # A sentence for each of an optimizer's.
    _first: dict[_WeightKey, TensorPair] = field(default_factory=dict)  # Where each was first seen.
    # Weights whose gradient is small enough to be rounding noise, each with whether it was shown to be.
    _noise: dict[_WeightKey, bool] = field(default_factory=dict)
    _updates: dict[object, Update | None] = field(default_factory=dict)  # By the weight and its contents.
    _cancelled: set[object] = field(default_factory=set)  # The contents of buffers that are only rounding.
    _reported: dict[object, str] = field(default_factory=dict)  # Each change, with the finding's id.

    def see(self, event: TimelineEvent) -> None:
        """Take note of where a weight or a setting is first seen, and of a gradient that may be only noise."""
        finding = event.finding
        if event.pair and may_be_noise(finding, event.pair, event.upstream):
            weight = event.timing.rank, finding.kernel, event.pair.name.removeprefix(f"{GRAD}.")
            self._noise[weight] = self._noise.get(weight) or is_unreliable(finding, event.pair)
        if finding.verdict == "identical":
            self._is_unchanged(event)

    def see_written(self, event: TimelineEvent, finding: Finding) -> None:
        """Take note of a buffer that a call left as no more than what rounding leaves of terms that cancel."""
        if event.pair and is_cancelled_buffer(finding):
            self._cancelled.add(_contents(event.pair))

    def is_cancelled(self, event: TimelineEvent) -> bool:
        """Return whether a call was given such a buffer, intact."""
        is_given = event.kind == "weight" and event.finding.verdict != "corrupt"
        return is_given and event.pair is not None and _contents(event.pair) in self._cancelled

    def _is_unchanged(self, event: TimelineEvent) -> bool:
        """Return whether old still has the setting that it began with, or both sides still have the weight."""
        if event.kind not in ("weight", "setting"):
            return False
        assert event.pair is not None
        first, now = _contents(self._first.setdefault(_key(event), event.pair)), _contents(event.pair)
        return first == now if event.kind == "weight" else first[0] == now[0]

    def about_weight(self, event: TimelineEvent) -> Finding:
        """Return the finding about a parameter or a buffer that a call was given, and that differs."""
        finding, pair = event.finding, event.pair
        assert pair is not None
        name, contents = pair.name.partition(".")[2] or finding.kernel, _contents(pair)
        held = None if self.flow.replay else held_to_noise(pair, pair.old, carried=True)
        if held is None or held.reason or held.too_noisy:
            self.flow.unmeasured = True
        elif is_only_values(finding):  # It is a buffer as an earlier call left it.
            return with_measured_limits(finding, held)
        if self._is_unchanged(event):
            # A buffer, such as a table of frequencies, is computed when the model is built and may round.
            if finding.passed is False or (role(pair.name) == PARAM and differs(finding)):
                return self._once(as_inputs(finding, f"the module's weights changed: {name}"), contents)
            return finding
        update, said = self._update(event, pair), f"the module's weights were updated differently: {name}"
        if update is None and finding.passed is not False:
            return finding
        explanation = update and update.explain(
            max(self.flow.drift, self.flow.gradient_drift),
            from_noise=self._noise.get(_key(event), False),
            may_be_noise=_key(event) in self._noise,
        )
        if update and explanation == "rounding":
            if finding.passed:
                return finding
            if self.flow.replay and update.has_no_outlier:
                return as_explained(
                    finding, "accumulated_rounding", f"rounded gradients explain it: {update}"
                )
        if update:
            finding = replace(finding, reason=str(update))
        # Adam turns a gradient of noise into a full step.
        excusable = self.flow.rounded and (update or is_only_values(finding))
        within_rounding = update and finding.passed and update.error.rms <= update.rounding
        if (excusable or within_rounding) and self.flow.failure is None and explanation != "other size":
            excused = as_excused(finding, "accumulated_rounding", _ONE_STEP)
            return replace(
                excused, reason=f"its update differs, which rounding may explain: {finding.reason}"
            )
        return self._once(replace(as_inputs(finding, said), follows=self.flow.failure), contents)

    def _update(self, event: TimelineEvent, pair: TensorPair) -> Update | None:
        """Return the update of a parameter that differs, unless the user's own rule judges it."""
        finding, key = event.finding, (_key(event), _contents(pair))
        if role(pair.name) != PARAM or finding.passed is None or pair.tolerance.has_limits:
            return None
        if key not in self._updates:
            self._updates[key] = measure_update(self._first[_key(event)], pair, finding)
        return self._updates[key]

    def about_setting(self, event: TimelineEvent) -> Finding | None:
        """Fail a changed number, which is part of what the module computes. A changed switch only gets a warning."""
        finding, pair, leaf = event.finding, event.pair, event.finding.name or ""
        if pair is None or not differs(finding):
            return finding
        old, new = pair.old.spec(leaf), pair.new.spec(leaf)
        owner = "optimizer" if event.is_step else "module"
        said = f"the {owner}'s setting {leaf.partition('.')[2]} changed: {spec_text(old)} -> {spec_text(new)}"
        is_number = pair.old.number(leaf) is not None or pair.new.number(leaf) is not None
        if event.is_step:
            return self._about_step_setting(event, pair, said)
        if not self._is_unchanged(event) and is_number and finding.passed is False:
            # It changes as the model runs, so it may be a statistic or a timer as well as a schedule.
            return pair.uncovered("inconclusive", said, IGNORE, warnings=(said,))
        if not self._is_unchanged(event) or not is_number:
            return with_warnings(pair.uncovered("skipped", said), [said])
        return self._as_changed_setting(
            event, self._once(pair.finding("values", said), (finding.kernel, said))
        )

    def _about_step_setting(self, event: TimelineEvent, pair: TensorPair, said: str) -> Finding | None:
        """Report a change once for all parameters. A rate that one side keeps in a float32 tensor has not changed."""
        old, new = pair.old.number(pair.name), pair.new.number(pair.name)
        if old is None and new is None:
            self.changed_switches[said] = None
            return None
        if old is not None and new is not None and cmath.isclose(old, new, rel_tol=_SINGLE_PRECISION):
            return None
        return self._as_changed_setting(event, self._once(pair.finding("values", said), pair.name))

    def _as_changed_setting(self, event: TimelineEvent, finding: Finding) -> Finding:
        self.flow.failure = self.flow.failure or finding.id
        self.flow.faults.setdefault(event.own, finding.follows or finding.id)
        return finding

    def _once(self, finding: Finding, change: object) -> Finding:
        """Report a change once. Later calls, and modules that share the weight, follow the first finding."""
        first = self._reported.setdefault(change, finding.follows or finding.id)
        return finding if first == finding.id else replace(finding, follows=first)


def is_stepped(event: TimelineEvent) -> bool:
    """Return whether a weight or a state is intact, and on both sides as a recorded step left it."""
    pair, finding = event.pair, event.finding
    if event.kind != "weight" or pair is None or finding.verdict == "corrupt" or finding.warnings:
        return False
    entries = (side.run.tensors.get(pair.name) for side in (pair.old, pair.new))
    return all(each is not None and each.stepped for each in entries)


def _key(event: TimelineEvent) -> _WeightKey:
    return event.timing.rank, event.finding.kernel, event.finding.name


def _contents(pair: TensorPair) -> tuple[object, ...]:
    name, runs = pair.name, (pair.old.run, pair.new.run)
    return tuple(
        run.tensors[name].digest if name in run.tensors else repr(run.values.get(name)) for run in runs
    )
