"""Following differences through a recording, to tell the code at fault from what lies downstream of it."""

import cmath
from dataclasses import dataclass, field, replace

from numdiff.dtypes import DTYPES
from numdiff.judge.modes import propagation
from numdiff.judge.modes.steps import judge_state, judge_update
from numdiff.judge.modes.timeline import CallScope, TimelineEvent
from numdiff.judge.modes.updates import Update, measure_update
from numdiff.judge.pairs import TensorPair
from numdiff.judge.results import Cause, Finding, as_uncovered, with_notes, with_warnings
from numdiff.judge.tolerance.assumed_noise import step
from numdiff.snapshot.ids import GRAD, PARAM, role
from numdiff.snapshot.manifest import StoredNote
from numdiff.snapshot.recordings import ROOT, UPDATE
from numdiff.snapshot.tensors import spec_text

# The causes for which a difference is left unjudged, each with the reason that a report gives.
_EXCUSES: dict[Cause, str] = {
    "accumulated_rounding": (
        "beyond its limit, but its inputs already differ by rounding, which may be all that this is"
    ),
    "narrow_sum": "beyond its limit, but it may be summed in half precision, in an order that follows the threads",
    "not_replayed": "it is the sum of backward passes that a replay cannot repeat",
    "cancellation": "beyond its limit, but it is so small that its terms may have cancelled",
}
_TOO_NOISY = "it is within its rounding noise, but that has grown so large that it could hide any fault"
_ONLY_NEWS_NOISE = (
    "it is within the rounding noise of new, which cannot vouch for itself, but not within any of old's"
)
# What would settle such a difference, where a replay does not.
_NO_REPLAY = (
    "compare old with a plain recording of new, which has these gradients; or, to judge them to first order, "
    "replay old's code too and compare the two replays"
)
_WRAP = (
    "a replay does not repeat the code outside the model: move that code into the forward method of a module "
    "that holds the model, and record and replay that module"
)
_ONE_STEP = (
    "record both sides with numdiff.record(..., optimizer=...), which judges each step; "
    "a replay then runs each step on old's gradients"
)
_NOISY_GRADIENT = (
    "a replay does not repeat the code between the backward pass and the step: record old again with noise=True, "
    "or ignore '*/inputs/gradient' if that code has not changed"
)
_IGNORE = "give it a rule with an absolute limit, or with ignore if it does not matter"

# A schedule that is computed in float32 rounds a few times in each step.
_SINGLE_PRECISION = step(DTYPES["float32"])

_WeightKey = tuple[int, str, str | None]  # A rank, a module, and the name of one of its weights or settings.


@dataclass
class DivergenceTracer:
    """Tracks which code has received a faulty, drifting or inconclusive value. It must be given the events in order.

    Only errors that passed count as drift, so an excuse widens no limit by which anything passes, and none for other
    code. What is computed from an inconclusive value is inconclusive too, unless it is far worse than that value.
    """

    replay: bool  # Each module had the same inputs on both sides, so nothing is carried to the next.
    names: dict[CallScope, str]
    bypassed: set[CallScope]  # Calls whose gradients have, on one side only, a part that no replay has.
    absorbing: set[CallScope]  # Calls whose own code makes, in new, the roundings of modules that old called.
    replay_advice: str
    may_replay: bool  # A replay of old is possible, and this is not one yet.
    changed_switches: dict[str, None] = field(default_factory=dict)  # A sentence for each of an optimizer's.
    # The failure that has reached each call's code.
    _faults: dict[CallScope, str] = field(default_factory=dict)
    # Code that was given values which are not identical, and code that was given inconclusive ones.
    _drifting: set[CallScope] = field(default_factory=set)
    _doubted: set[CallScope] = field(default_factory=set)
    _drift: float = 0.0  # The largest relative error so far of a result that passed.
    _gradient_drift: float = 0.0  # Likewise, of a parameter's gradient.
    _gradient_doubt: float = 0.0  # Likewise, of one that was inconclusive, or of such an update.
    _doubt: float = 0.0  # Likewise, of a result that was inconclusive.
    _updated: dict[CallScope, float] = field(default_factory=dict)  # Likewise, of a call's own weights.
    _rounded: bool = False  # Something has differed without failing.
    # A value has come from outside the model with a difference that the runs which measured the noise did not have.
    _unmeasured: bool = False
    _failure: str | None = None  # The first.
    _first: dict[_WeightKey, TensorPair] = field(default_factory=dict)  # Where each was first seen.
    # Weights whose gradient is small enough to be rounding noise, each with whether it was shown to be.
    _noise: dict[_WeightKey, bool] = field(default_factory=dict)
    _updates: dict[object, Update | None] = field(default_factory=dict)  # By the weight and its contents.
    _reported: dict[object, str] = field(default_factory=dict)  # Changes of those, with the finding's id.

    def trace(self, event: TimelineEvent) -> Finding | None:
        """Return the event's finding in the light of the earlier ones, or None for an input with nothing to report."""
        finding = event.finding
        if event.kind == "call":
            return self._about_call(event)
        if event.pair and propagation.may_be_noise(finding, event.pair, event.upstream):
            weight = event.timing.rank, finding.kernel, event.pair.name.removeprefix(f"{GRAD}.")
            self._noise[weight] = self._noise.get(weight) or propagation.is_unreliable(finding, event.pair)
        if finding.verdict == "identical":
            self._is_unchanged(event)
        elif _is_stepped(event):
            self._after_step(event)
            return None
        elif event.kind == "setting":
            return self._about_setting(event)
        else:
            finding = self._about_weight(event) if event.kind == "weight" else self._about_value(event)
            if self.replay and event.is_step and event.kind == "input" and finding.follows:
                return None  # It comes from the user's own run, and the step was replayed without it.
            self._propagate(event, finding)
        return None if finding.passed and not finding.cause and not _is_computed(event) else finding

    def _propagate(self, event: TimelineEvent, finding: Finding) -> None:
        """Record that the code which receives this value has now received its fault or its drift."""
        failed = finding.passed is False
        if event.kind == "dump" or (finding.assessment is None and not failed):
            return
        fault = self._faults.get(event.maker) if event.kind != "weight" else None
        fault = (finding.follows or finding.id) if failed else fault
        self._failure, self._rounded = self._failure or fault, self._rounded or not fault
        if fault is None:
            self._add_error(event, finding)
        if propagation.is_parameter_gradient(finding):  # Only the optimizer gets it.
            return
        if event.is_step and event.kind == "result":  # It comes back as a stepped weight or state.
            return
        if not self.replay:
            self._drifting.add(event.user)
        if fault is not None and (not self.replay or _is_plain_input(event)):
            self._faults.setdefault(event.user, fault)

    def _add_error(self, event: TimelineEvent, finding: Finding) -> None:
        error = min(propagation.relative_error(finding), 1.0)
        if finding.cause == "not_replayed" or (finding.cause and finding.passed):
            return
        if propagation.is_parameter_gradient(finding) or event.is_step:
            self._gradient_drift = max(self._gradient_drift, error if finding.passed else 0.0)
            if not finding.passed:
                self._gradient_doubt = max(self._gradient_doubt, error)
                self._doubted |= {event.user} if event.is_step and event.kind == "input" else set()
        elif finding.passed:
            self._drift = max(self._drift, error)
        elif event.kind == "weight":
            self._updated[event.own] = max(self._updated.get(event.own, 0.0), error)
        else:
            self._doubt = max(self._doubt, error)
            self._doubted.add(event.user)

    def _after_step(self, event: TimelineEvent) -> None:
        """Take in a weight or a state that differs as a step left it. That step was judged, so this is not."""
        if self.replay:
            return
        self._drifting.add(event.own)
        self._rounded = self._rounded or not self._failure
        if self._failure:
            self._faults.setdefault(event.own, self._failure)
        elif not event.is_step:
            self._updated[event.own] = max(
                self._updated.get(event.own, 0.0), propagation.relative_error(event.finding)
            )
            self._unmeasured = self._unmeasured or bool(self._gradient_doubt)

    def _about_call(self, event: TimelineEvent) -> Finding:
        finding = event.finding
        if finding.verdict != "missing":
            return finding
        follows = self._faults.get(event.caller)
        for code in (event.own, event.caller):
            self._faults.setdefault(code, follows or finding.id)
        return replace(finding, follows=follows)

    def _about_value(self, event: TimelineEvent) -> Finding:
        finding, outside = event.finding, not event.maker[1]
        given = outside and event.kind in ("input", "upstream") and not event.is_step
        if given and event.kind == "input" and not self._carries_drift(event) and _differs(finding):
            return _as_inputs(finding, "the model's input differs, so what follows says nothing")
        finding, is_final = self._by_own_rule(event)
        if finding.passed and given and not self._unmeasured and event.pair:
            held = propagation.held_to_noise(event.pair, event.pair.old, carried=True)
            self._unmeasured = held is None or held.reason is not None
        if finding.passed is not False or finding.verdict == "corrupt":
            return finding
        if finding.problems == ("values",) and self._is_not_replayed(event):
            excused = _excused(finding, "not_replayed", _NO_REPLAY)
            return replace(excused, assessment=None, notes=(), typed_notes=())
        if follows := self._faults.get(event.maker) or (
            self._failure if outside and (self.replay or event.is_step) else None
        ):
            return replace(finding, follows=follows)
        if event.pair and propagation.is_only_values(finding) and not is_final:
            finding, is_measured = self._by_noise(event, finding)
            if finding.passed is not False:
                return finding
            if not is_measured and _has_cancelled(event, event.pair):
                said = "its terms cancel, and it differs by no more than their rounding"
                return _as_close(finding, "cancellation", said)
            if excuse := self._excuse(event, event.pair, is_measured=is_measured):
                return _excused(finding, excuse, self._advice(event))
        if given and finding.verdict != "missing":
            what = "the model's input" if event.kind == "input" else "the gradient from the loss"
            return _as_inputs(finding, f"{what} differs, so what follows says nothing")
        return with_notes(finding, self._blame(event))

    def _by_own_rule(self, event: TimelineEvent) -> tuple[Finding, bool]:
        """Judge a step's result, or a value that the default rule left undecided. Also return whether that is final."""
        finding, pair, carried = event.finding, event.pair, self._carries_drift(event)
        if pair is None:
            return finding, False
        noise = propagation.noise_of(pair.old, pair.name) if carried else None
        if event.is_step and finding.name == UPDATE:
            drift = 0.0 if noise and self._noise_applies(event) else self._carried(event)
            return judge_update(finding, pair, noise, drift)
        if event.is_step and event.kind == "result":
            finding = judge_state(finding, pair, noise)
        if propagation.is_undecided(finding) and not (self.replay and event.maker[1]):
            held = propagation.held_to_noise(pair, pair.old, carried=carried)
            if held and (held.reason or not held.too_noisy):
                finding = propagation.with_measured_limits(finding, held)
        return finding, False

    def _by_noise(self, event: TimelineEvent, finding: Finding) -> tuple[Finding, bool]:
        """Hold a value that is beyond its limit to measured noise. Also return whether that is decisive."""
        pair, carried, outside = event.pair, self._carries_drift(event), not event.maker[1]
        assert pair is not None
        if self.replay and not outside:  # The replay measured the noise of each module's own code.
            return finding, event.is_step
        trusted = self._noise_applies(event)
        if event.is_step and finding.name == UPDATE:  # Its own rule has taken old's noise into account.
            noise = propagation.noise_of(pair.old, UPDATE)
            return finding, not carried or (trusted and noise is not None and not noise.scaled)
        held = propagation.held_to_noise(pair, pair.old, carried=carried)
        if held and held.reason and _may_outgrow_scaled_noise(event, pair, held.used):
            held = None
        is_olds = held is not None
        held = held or propagation.held_to_noise(pair, pair.new, carried=carried)
        if held is None or (not is_olds and not carried):
            return finding, False
        judged = propagation.with_measured_limits(finding, held)
        if held.reason:
            # The code outside the model never ran again, so its noise is only an estimate.
            return judged, trusted and (not outside or event.is_step)
        # A parameter's gradient is all noise if its terms cancel. Those terms have been judged.
        may_be_noise = propagation.is_parameter_gradient(finding) or event.is_step
        if is_olds and (not held.too_noisy or (may_be_noise and not self._is_in_doubt(event))):
            said = ["proves little: it is mostly rounding noise"] if held.too_noisy else []
            return with_notes(judged, said), True
        reason = _TOO_NOISY if is_olds else _ONLY_NEWS_NOISE
        return as_uncovered(judged, "inconclusive", reason, "accumulated_rounding", self._advice(event)), True

    def _noise_applies(self, event: TimelineEvent) -> bool:
        """Return whether the code that made a value was given no difference that the noise runs lacked."""
        return event.maker not in self._doubted and not (self._carries_drift(event) and self._unmeasured)

    def _is_in_doubt(self, event: TimelineEvent) -> bool:
        """Return whether the code that made a value was given an inconclusive one."""
        return event.maker in self._doubted or (event.is_step and bool(self._gradient_doubt))

    def _is_not_replayed(self, event: TimelineEvent) -> bool:
        if event.kind not in ("gradient", "upstream") or event.pair is None:
            return False
        left_out = (
            StoredNote.GRADIENT_LEFT_OUT.find(side.run, event.pair.name)
            for side in (event.pair.old, event.pair.new)
        )
        return event.maker in self.bypassed or (self.replay and any(left_out))

    def _excuse(self, event: TimelineEvent, pair: TensorPair, *, is_measured: bool) -> Cause | None:
        """Return why a value that is beyond its limit is inconclusive, or None if it fails."""
        finding, carried = event.finding, self._carried(event)
        if not is_measured and self._rounded and _may_have_cancelled(event, pair, carried):
            return "cancellation"
        if not self.replay and propagation.may_be_narrow_sum(finding, pair, event.upstream):
            return "narrow_sum"  # Random rounding takes so large an error of torch's own kernel for a fault.
        if not self._carries_drift(event):
            return None
        if is_measured:  # A value may lie at a kink that no run moved it across.
            return "accumulated_rounding" if propagation.may_be_flips(finding, 0.0) else None
        if event.is_step and event.kind == "result":  # Adam turns a gradient of noise into a full step.
            return "accumulated_rounding"
        if propagation.is_exact(finding):
            explained = propagation.may_be_flips(finding, carried) or (
                event.maker in self._doubted and propagation.within_gain(finding, carried)
            )
        else:
            explained = propagation.within_gain(finding, carried) or propagation.may_be_flips(
                finding, carried
            )
        return "accumulated_rounding" if explained else None

    def _carried(self, event: TimelineEvent) -> float:
        """Return the largest relative error that the code which made this value may have been given."""
        if not self._carries_drift(event):
            return 0.0
        if event.is_step:
            return max(self._gradient_drift, self._gradient_doubt)
        if self.replay:  # The user's own run has accumulated what the replay kept apart.
            return max(min(propagation.GAIN * self._drift, 1.0), self._doubt, *self._updated.values())
        doubt = self._doubt if event.maker in self._doubted else 0.0
        return max(self._drift, doubt, self._updated.get(event.maker, 0.0))

    def _carries_drift(self, event: TimelineEvent) -> bool:
        if event.is_step and event.kind == "input":  # The user's code made it from the model's gradients.
            return self._rounded
        if self.replay:  # Only the values that the code outside the model made come from the user's own run.
            return not event.maker[1] and self._rounded
        return event.maker in self._drifting or event.maker in self.absorbing

    def _advice(self, event: TimelineEvent) -> str:
        """Return what would settle a difference that rounding may explain."""
        if event.kind == "weight":
            return _ONE_STEP
        if event.is_step:
            return _NOISY_GRADIENT if self.replay else self.replay_advice
        if not event.maker[1] and (self.replay or event.maker not in self._doubted):
            return _WRAP
        return _IGNORE if self.replay else self.replay_advice

    def _blame(self, event: TimelineEvent) -> list[str]:
        notes = []
        if event.kind in ("input", "upstream", "dump") and event.maker in self.names:
            maker = self.names[event.maker]
            way = "backward" if event.kind == "upstream" else "forward"
            notes.append(
                f"made by the own {way} code of {'the model' if maker == ROOT else maker}, between modules"
            )
        if event.is_step and event.kind == "input":
            notes.append("made from the modules' gradients by the code before the optimizer's step")
        if self._carries_drift(event):
            said = "its inputs differ by rounding, though far less than this"
            notes.append(f"{said}: a replay would make sure" if self.may_replay else said)
        return notes

    def _is_unchanged(self, event: TimelineEvent) -> bool:
        """Return whether old still has the setting that it began with, or both sides still have the weight."""
        if event.kind not in ("weight", "setting"):
            return False
        assert event.pair is not None
        first, now = _contents(self._first.setdefault(_key(event), event.pair)), _contents(event.pair)
        return first == now if event.kind == "weight" else first[0] == now[0]

    def _about_weight(self, event: TimelineEvent) -> Finding:
        finding, pair = event.finding, event.pair
        assert pair is not None
        name, contents = pair.name.partition(".")[2] or finding.kernel, _contents(pair)
        held = None if self.replay else propagation.held_to_noise(pair, pair.old, carried=True)
        if held is None or held.reason or held.too_noisy:
            self._unmeasured = True
        elif propagation.is_only_values(finding):  # It is a buffer as an earlier call left it.
            return propagation.with_measured_limits(finding, held)
        if self._is_unchanged(event):
            # A buffer, such as a table of frequencies, is computed when the model is built and may round.
            if finding.passed is False or (role(pair.name) == PARAM and _differs(finding)):
                return self._once(_as_inputs(finding, f"the module's weights changed: {name}"), contents)
            return finding
        update, said = self._update(event, pair), f"the module's weights were updated differently: {name}"
        if update is None and finding.passed is not False:
            return finding
        explanation = update and update.explain(
            max(self._drift, self._gradient_drift),
            from_noise=self._noise.get(_key(event), False),
            may_be_noise=_key(event) in self._noise,
        )
        if update and explanation == "rounding":
            if finding.passed:
                return finding
            if self.replay and update.has_no_outlier:
                return _as_close(finding, "accumulated_rounding", f"rounded gradients explain it: {update}")
        if update:
            finding = replace(finding, reason=str(update))
        # Adam turns a gradient of noise into a full step.
        excusable = self._rounded and (update or propagation.is_only_values(finding))
        within_rounding = update and finding.passed and update.error.rms <= update.rounding
        if (excusable or within_rounding) and self._failure is None and explanation != "other size":
            excused = _excused(finding, "accumulated_rounding", self._advice(event))
            return replace(
                excused, reason=f"its update differs, which rounding may explain: {finding.reason}"
            )
        return self._once(replace(_as_inputs(finding, said), follows=self._failure), contents)

    def _update(self, event: TimelineEvent, pair: TensorPair) -> Update | None:
        """Return the update of a parameter that differs, unless the user's own rule judges it."""
        finding, key = event.finding, (_key(event), _contents(pair))
        if role(pair.name) != PARAM or finding.passed is None or pair.tolerance.has_limits:
            return None
        if key not in self._updates:
            self._updates[key] = measure_update(self._first[_key(event)], pair, finding)
        return self._updates[key]

    def _about_setting(self, event: TimelineEvent) -> Finding | None:
        """Fail a changed number, which is part of what the module computes. A changed switch only gets a warning."""
        finding, pair, leaf = event.finding, event.pair, event.finding.name or ""
        if pair is None or not _differs(finding):
            return finding
        old, new = pair.old.spec(leaf), pair.new.spec(leaf)
        owner = "optimizer" if event.is_step else "module"
        said = f"the {owner}'s setting {leaf.partition('.')[2]} changed: {spec_text(old)} -> {spec_text(new)}"
        is_number = pair.old.number(leaf) is not None or pair.new.number(leaf) is not None
        if event.is_step:
            return self._about_step_setting(event, pair, said)
        if not self._is_unchanged(event) and is_number and finding.passed is False:
            # It changes as the model runs, so it may be a statistic or a timer as well as a schedule.
            return pair.uncovered("inconclusive", said, _IGNORE, warnings=(said,))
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
        self._failure = self._failure or finding.id
        self._faults.setdefault(event.own, finding.follows or finding.id)
        return finding

    def _once(self, finding: Finding, change: object) -> Finding:
        """Report a change once. Later calls, and modules that share the weight, follow the first finding."""
        first = self._reported.setdefault(change, finding.follows or finding.id)
        return finding if first == finding.id else replace(finding, follows=first)


def _is_stepped(event: TimelineEvent) -> bool:
    """Return whether a weight or a state is intact, and on both sides as a recorded step left it."""
    pair, finding = event.pair, event.finding
    if event.kind != "weight" or pair is None or finding.verdict == "corrupt" or finding.warnings:
        return False
    entries = (side.run.tensors.get(pair.name) for side in (pair.old, pair.new))
    return all(each is not None and each.stepped for each in entries)


def _may_outgrow_scaled_noise(event: TimelineEvent, pair: TensorPair, used: float) -> bool:
    """Return whether a value may be beyond noise that was scaled up from a finer dtype, and still be right.

    Coarser rounding moves values across a ReLU's threshold, where a gradient jumps. New's own noise shows that.
    The scale itself is known only within a factor of two, which matters if a value has ``used`` little over its limit.
    """
    noise, is_forward = propagation.noise_of(pair.old, pair.name), event.kind not in ("gradient", "upstream")
    has_own = propagation.noise_of(pair.new, pair.name) is not None
    return noise is not None and noise.scaled and (has_own or event.is_step or not is_forward or used < 2)


def _is_plain_input(event: TimelineEvent) -> bool:
    """Return whether an input is a plain value. A replay gives a module old's tensors, but new's plain values."""
    return (
        event.kind == "input" and event.pair is not None and event.finding.name in event.pair.new.run.values
    )


def _is_computed(event: TimelineEvent) -> bool:
    """Return whether the model computed this value. Equal inputs from the user are no evidence for a pass."""
    if event.kind in ("input", "upstream"):
        return bool(event.maker[1]) and event.finding.assessment is not None
    return event.kind not in ("setting", "weight")


def _may_have_cancelled(event: TimelineEvent, pair: TensorPair, drift: float = 0.0) -> bool:
    """Return whether a gradient and its error are both small enough to be what a cancellation left."""
    return propagation.is_negligible(event.finding, pair) or propagation.is_within_terms(
        event.finding, pair, event.upstream, drift
    )


def _has_cancelled(event: TimelineEvent, pair: TensorPair) -> bool:
    """Return whether a gradient is shown to be off only by the rounding of terms that are far larger than it."""
    finding = event.finding
    if propagation.is_within_terms(finding, pair, event.upstream) and propagation.is_slight(finding, pair):
        return True
    return _may_have_cancelled(event, pair) and propagation.is_zero_in_float64(finding, pair)


def _key(event: TimelineEvent) -> _WeightKey:
    return event.timing.rank, event.finding.kernel, event.finding.name


def _contents(pair: TensorPair) -> tuple[object, ...]:
    name, runs = pair.name, (pair.old.run, pair.new.run)
    return tuple(
        run.tensors[name].digest if name in run.tensors else repr(run.values.get(name)) for run in runs
    )


def _differs(finding: Finding) -> bool:
    """Return whether a value differs at all, unless the user's own rule allows for the difference."""
    if finding.passed and finding.tolerance is not None and finding.tolerance.rule is not None:
        return False
    return finding.verdict not in ("identical", "corrupt", "uncovered")


def _as_inputs(finding: Finding, said: str) -> Finding:
    if finding.verdict == "corrupt":
        return finding
    reason = f"{said} ({finding.reason})" if finding.reason else said
    return replace(finding, verdict="inputs", problems=("inputs",), reason=reason)


def _as_close(finding: Finding, cause: Cause, said: str) -> Finding:
    """Pass a value that was judged again at the scale that applies to it."""
    passed = propagation.as_close(finding)
    measured = passed.assessment and replace(passed.assessment, limit_used=None)
    return with_notes(replace(passed, cause=cause, assessment=measured), [said])


def _excused(finding: Finding, cause: Cause, advice: str) -> Finding:
    return as_uncovered(finding, "inconclusive", _EXCUSES[cause], cause, advice)
