"""Following differences through a recording, to tell the code at fault from what lies downstream of it."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from numdiff.judge.modes.models.cancellation import (
    has_cancelled,
    is_within_input,
    may_be_narrow_sum,
    may_have_cancelled,
)
from numdiff.judge.modes.models.findings import (
    as_excused,
    as_explained,
    as_inputs,
    differs,
    is_exact,
    is_only_values,
    is_parameter_gradient,
    is_undecided,
    relative_error,
    with_measured_limits,
)
from numdiff.judge.modes.models.noise import held_to_noise, noise_of
from numdiff.judge.modes.models.propagation import Propagation, may_be_drift, may_be_flips
from numdiff.judge.modes.models.steps import judge_state, judge_update
from numdiff.judge.modes.models.timeline import CallScope, TimelineEvent
from numdiff.judge.modes.models.weights import IGNORE, WeightChanges, is_stepped
from numdiff.judge.pairs import TensorPair
from numdiff.judge.results import Cause, Finding, as_uncovered, with_notes
from numdiff.snapshot.manifest import StoredNote
from numdiff.snapshot.recordings import ROOT, UPDATE

_TOO_NOISY = "it is within its rounding noise, but that has grown so large that it could hide any fault"
_BELOW_THE_INPUT = (
    "proves little: it is mostly rounding noise, and is below the rounding of the module's input"
)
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
_NOISY_GRADIENT = (
    "a replay does not repeat the code between the backward pass and the step: record old again with noise=True, "
    "or ignore '*/inputs/gradient' if that code has not changed"
)


class Growth(NamedTuple):
    """The relative error of an inconclusive value that has no measured noise, and the largest one that came before."""

    id: str
    before: float
    after: float


@dataclass
class DivergenceTracer:
    """Judges each value of a recording in the light of those before it. It must be given the events in order."""

    flow: Propagation
    weights: WeightChanges
    names: dict[CallScope, str]
    bypassed: set[CallScope]  # Calls whose gradients have, on one side only, a part that no replay has.
    replay_advice: str
    may_replay: bool  # A replay of old is possible, and this is not one yet.
    growths: list[Growth] = field(default_factory=list)

    def trace(self, event: TimelineEvent) -> Finding | None:
        """Return the event's finding in the light of the earlier ones, or None for an input with nothing to report."""
        finding = event.finding
        if event.kind == "call":
            return self._about_call(event)
        self.weights.see(event)
        if finding.verdict != "identical":
            if is_stepped(event):
                self.flow.add_stepped(event)
                return None
            if self.weights.is_cancelled(event):  # It was judged when an earlier call wrote it.
                self.flow.drifting.add(event.own)
                return None
            if event.kind == "setting":
                return self.weights.about_setting(event)
            finding = self.weights.about_weight(event) if event.kind == "weight" else self._about_value(event)
            if self.flow.replay and event.is_step and event.kind == "input" and finding.follows:
                return None  # It comes from the user's own run, and the step was replayed without it.
            self.flow.add(event, finding)
            self.weights.see_written(event, finding)
        return None if finding.passed and not finding.cause and not _is_computed(event) else finding

    def _about_call(self, event: TimelineEvent) -> Finding:
        finding = event.finding
        if event.is_step and finding.verdict == "values":  # Only new made this step.
            follows, self.flow.failure = self.flow.failure, self.flow.failure or finding.id
            return replace(finding, follows=follows)
        if finding.verdict != "missing":
            return finding
        follows = self.flow.faults.get(event.caller)
        for code in (event.own, event.caller):
            self.flow.faults.setdefault(code, follows or finding.id)
        return replace(finding, follows=follows)

    def _about_value(self, event: TimelineEvent) -> Finding:
        finding, outside = event.finding, not event.maker[1]
        given = outside and event.kind in ("input", "upstream") and not event.is_step
        if given and event.kind == "input" and not self.flow.carries_drift(event) and differs(finding):
            return as_inputs(finding, "the model's input differs, so what follows says nothing")
        finding, is_final = self._by_own_rule(event)
        if finding.passed and given and not self.flow.unmeasured and event.pair:
            held = held_to_noise(event.pair, event.pair.old, carried=True)
            self.flow.unmeasured = held is None or held.reason is not None
        if finding.passed is not False or finding.verdict == "corrupt":
            return finding
        if finding.problems == ("values",) and self._is_not_replayed(event):
            excused = as_excused(finding, "not_replayed", _NO_REPLAY)
            return replace(excused, assessment=None, notes=(), typed_notes=())
        if follows := self.flow.faults.get(event.maker) or (
            self.flow.failure if outside and (self.flow.replay or event.is_step) else None
        ):
            return replace(finding, follows=follows)
        if event.pair and is_only_values(finding) and not is_final:
            finding, is_measured = self._by_noise(event, finding)
            if finding.passed is not False:
                return finding
            if not is_measured and has_cancelled(event.finding, event.pair, event.upstream):
                said = "its terms cancel, and it differs by no more than their rounding"
                return as_explained(finding, "cancellation", said)
            if excuse := self._excuse(event, event.pair, is_measured=is_measured):
                if excuse == "accumulated_rounding" and not (is_measured or is_exact(finding)):
                    self.growths.append(Growth(finding.id, self.flow.carried(event), relative_error(finding)))
                return as_excused(finding, excuse, self._advice(event))
        if given and finding.verdict != "missing":
            what = "the model's input" if event.kind == "input" else "the gradient from the loss"
            return as_inputs(finding, f"{what} differs, so what follows says nothing")
        return with_notes(finding, self._blame(event))

    def _by_own_rule(self, event: TimelineEvent) -> tuple[Finding, bool]:
        """Judge a step's result, or a value that the default rule left undecided. Also return whether that is final."""
        finding, pair, carried = event.finding, event.pair, self.flow.carries_drift(event)
        if pair is None:
            return finding, False
        noise = noise_of(pair.old, pair.name) if carried else None
        if event.is_step and finding.name == UPDATE:
            drift = 0.0 if noise and self.flow.noise_applies(event) else self.flow.carried(event)
            return judge_update(finding, pair, noise, drift)
        if event.is_step and event.kind == "result":
            finding = judge_state(finding, pair, noise)
        if is_undecided(finding) and not (self.flow.replay and event.maker[1]):
            held = held_to_noise(pair, pair.old, carried=carried)
            if held and (held.reason or not held.too_noisy):
                finding = with_measured_limits(finding, held)
        return finding, False

    def _by_noise(self, event: TimelineEvent, finding: Finding) -> tuple[Finding, bool]:
        """Hold a value that is beyond its limit to measured noise. Also return whether that is decisive."""
        pair, carried, outside = event.pair, self.flow.carries_drift(event), not event.maker[1]
        assert pair is not None
        if self.flow.replay and not outside:  # The replay measured the noise of each module's own code.
            return finding, event.is_step
        trusted = self.flow.noise_applies(event)
        if event.is_step and finding.name == UPDATE:  # Its own rule has taken old's noise into account.
            noise = noise_of(pair.old, UPDATE)
            return finding, not carried or (trusted and noise is not None and not noise.scaled)
        held = held_to_noise(pair, pair.old, carried=carried)
        if held and held.reason and _may_outgrow_scaled_noise(event, pair, held.used):
            held = None
        is_olds = held is not None
        held = held or held_to_noise(pair, pair.new, carried=carried)
        if held is None or (not is_olds and not carried):
            return finding, False
        if is_olds and held.too_noisy and is_within_input(finding, pair):
            return as_explained(finding, "cancellation", _BELOW_THE_INPUT), True
        judged = with_measured_limits(finding, held)
        if held.reason:
            # The code outside the model never ran again, so its noise is only an estimate.
            return judged, trusted and (not outside or event.is_step)
        # A parameter's gradient is all noise if its terms cancel. Those terms have been judged.
        may_be_noise = is_parameter_gradient(finding) or event.is_step
        if is_olds and (not held.too_noisy or (may_be_noise and not self.flow.is_in_doubt(event))):
            said = ["proves little: it is mostly rounding noise"] if held.too_noisy else []
            return with_notes(judged, said), True
        reason = _TOO_NOISY if is_olds else _ONLY_NEWS_NOISE
        return as_uncovered(judged, "inconclusive", reason, "accumulated_rounding", self._advice(event)), True

    def _is_not_replayed(self, event: TimelineEvent) -> bool:
        if event.kind not in ("gradient", "upstream") or event.pair is None:
            return False
        left_out = (
            StoredNote.GRADIENT_LEFT_OUT.find(side.run, event.pair.name)
            for side in (event.pair.old, event.pair.new)
        )
        return event.maker in self.bypassed or (self.flow.replay and any(left_out))

    def _excuse(self, event: TimelineEvent, pair: TensorPair, *, is_measured: bool) -> Cause | None:
        """Return why a value that is beyond its limit is inconclusive, or None if it fails."""
        finding, carried = event.finding, self.flow.carried(event)
        if (
            not is_measured
            and self.flow.rounded
            and may_have_cancelled(finding, pair, event.upstream, carried)
        ):
            return "cancellation"
        if not self.flow.replay and may_be_narrow_sum(finding, pair, event.upstream):
            return "narrow_sum"  # Random rounding takes so large an error of torch's own kernel for a fault.
        if not self.flow.carries_drift(event):
            return None
        if is_measured:  # A value may lie at a kink that no run moved it across.
            return "accumulated_rounding" if may_be_flips(event, 0.0) else None
        if event.is_step and event.kind == "result":  # Adam turns a gradient of noise into a full step.
            return "accumulated_rounding"
        if is_exact(finding):
            explained = may_be_flips(event, carried) or (
                event.maker in self.flow.doubted and may_be_drift(event, carried)
            )
        else:
            explained = may_be_drift(event, carried) or may_be_flips(event, carried)
        return "accumulated_rounding" if explained else None

    def _advice(self, event: TimelineEvent) -> str:
        """Return what would settle a difference that rounding may explain."""
        if event.is_step:
            return _NOISY_GRADIENT if self.flow.replay else self.replay_advice
        if not event.maker[1] and (self.flow.replay or event.maker not in self.flow.doubted):
            return _WRAP
        return IGNORE if self.flow.replay else self.replay_advice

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
        if self.flow.carries_drift(event):
            said = "its inputs differ by rounding, though far less than this"
            notes.append(f"{said}: a replay would make sure" if self.may_replay else said)
        return notes


def _may_outgrow_scaled_noise(event: TimelineEvent, pair: TensorPair, used: float) -> bool:
    """Return whether a value may be beyond noise that was scaled up from a finer dtype, and still be right.

    Coarser rounding moves values across a ReLU's threshold, where a gradient jumps. New's own noise shows that.
    The scale itself is known only within a factor of two, which matters if a value has ``used`` little over its limit.
    """
    noise, is_forward = noise_of(pair.old, pair.name), event.kind not in ("gradient", "upstream")
    has_own = noise_of(pair.new, pair.name) is not None
    return noise is not None and noise.scaled and (has_own or event.is_step or not is_forward or used < 2)


def _is_computed(event: TimelineEvent) -> bool:
    """Return whether the model computed this value. Equal inputs from the user are no evidence for a pass."""
    if event.kind in ("input", "upstream"):
        return bool(event.maker[1]) and event.finding.assessment is not None
    return event.kind not in ("setting", "weight")
