"""Following differences through a recording, to tell the code at fault from what lies downstream of it."""

from dataclasses import dataclass, field, replace

from numdiff.judge.modes import propagation
from numdiff.judge.modes.timeline import CallScope, TimelineEvent
from numdiff.judge.results import Cause, Finding, as_uncovered, with_notes, with_warnings
from numdiff.snapshot.ids import PARAM, role
from numdiff.snapshot.manifest import StoredNote
from numdiff.snapshot.recordings import ROOT
from numdiff.snapshot.tensors import spec_text

# The causes for which a difference is left unjudged, each with the reason that a report gives.
_EXCUSES: dict[Cause, str] = {
    "accumulated_rounding": (
        "beyond its limit, but its inputs already differ by rounding, which may be all that this is"
    ),
    "narrow_sum": "beyond its limit, but it may be summed in half precision, in an order that follows the threads",
    "not_replayed": "it is the sum of backward passes that a replay cannot repeat",
    "cancellation": "its terms cancel, and it differs by no more than their rounding",
}


@dataclass
class DivergenceTracer:
    """Tracks which code has received a faulty or drifting value. It must be given the events in their order."""

    replay: bool  # Each module had the same inputs on both sides, so nothing is carried to the next.
    names: dict[CallScope, str]
    bypassed: set[CallScope]  # Calls whose gradients have, on one side only, a part that no replay has.
    _faults: dict[CallScope, str] = field(
        default_factory=dict
    )  # The failure that has reached each call's code.
    _drifting: set[CallScope] = field(
        default_factory=set
    )  # Code that was given values which are not identical.
    _drift: float = 0.0  # The largest relative error so far that is no failure.
    _updated: dict[CallScope, float] = field(
        default_factory=dict
    )  # Likewise, of a call's weights after a step.
    _rounded: bool = False  # Something has differed without failing.
    _failure: str | None = None  # The first.
    _first: dict[tuple[int, str, str | None], object] = field(default_factory=dict)  # Weights and settings.
    _reported: dict[object, str] = field(default_factory=dict)  # Changes of those, with the finding's id.

    def trace(self, event: TimelineEvent) -> Finding | None:
        """Return the event's finding in the light of the earlier ones, or None for an input with nothing to report."""
        finding = event.finding
        if event.kind == "call":
            return self._about_call(event)
        if finding.verdict == "identical":
            self._is_unchanged(event)
        elif event.kind == "setting":
            return self._about_setting(event)
        else:
            finding = self._about_weight(event) if event.kind == "weight" else self._about_value(event)
            self._propagate(event, finding)
        return None if finding.passed and not _is_computed(event) else finding

    def _propagate(self, event: TimelineEvent, finding: Finding) -> None:
        """Record that the code which receives this value has now received its fault or its drift."""
        failed = finding.passed is False
        if event.kind == "dump" or (finding.assessment is None and not failed):
            return
        fault = self._faults.get(event.maker) if event.kind != "weight" else None
        fault = (finding.follows or finding.id) if failed else fault
        self._failure, self._rounded = self._failure or fault, self._rounded or not fault
        if propagation.is_parameter_gradient(finding):  # Only the optimizer gets it.
            return
        error = min(propagation.relative_error(finding), 1.0)
        if fault is None and event.kind == "weight" and finding.passed is None:
            self._updated[event.own] = max(self._updated.get(event.own, 0.0), error)
        elif fault is None:
            self._drift = max(self._drift, error)
        if not self.replay:
            self._drifting.add(event.user)
        if fault is not None and (not self.replay or _is_plain_input(event)):
            self._faults.setdefault(event.user, fault)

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
        given = outside and event.kind in ("input", "upstream")
        if given and event.kind == "input" and event.maker not in self._drifting and _differs(finding):
            return _as_inputs(finding, "the model's input differs, so what follows says nothing")
        if finding.passed is not False or finding.verdict == "corrupt":
            return finding
        if finding.problems == ("values",) and self._is_not_replayed(event):
            return replace(_excused(finding, "not_replayed"), assessment=None, notes=(), typed_notes=())
        if event.maker in self._faults:
            return replace(finding, follows=self._faults[event.maker])
        if propagation.is_only_values(finding) and (excuse := self._excuse(event)):
            return _excused(finding, excuse)
        if given and finding.verdict != "missing":
            what = "the model's input" if event.kind == "input" else "the gradient from the loss"
            return _as_inputs(finding, f"{what} differs, so what follows says nothing")
        return with_notes(finding, self._blame(event))

    def _is_not_replayed(self, event: TimelineEvent) -> bool:
        if event.kind not in ("gradient", "upstream") or event.pair is None:
            return False
        left_out = (
            StoredNote.GRADIENT_LEFT_OUT.find(side.run, event.pair.name)
            for side in (event.pair.old, event.pair.new)
        )
        return event.maker in self.bypassed or (self.replay and any(left_out))

    def _excuse(self, event: TimelineEvent) -> Cause | None:
        finding, largest = event.finding, max(self._drift, self._updated.get(event.maker, 0.0))
        carried = largest if self._carries_drift(event) else 0.0
        if event.pair and propagation.is_noise(finding, event.pair, event.upstream, carried):
            return "cancellation"
        if (
            not self.replay
            and event.pair
            and propagation.may_be_narrow_sum(finding, event.pair, event.upstream)
        ):
            return "narrow_sum"
        if not self._carries_drift(event) or (
            event.pair and propagation.is_scaled(finding, event.pair, carried)
        ):
            return None
        if propagation.within_gain(finding, carried) or propagation.may_be_flips(finding, carried):
            return "accumulated_rounding"
        return None

    def _carries_drift(self, event: TimelineEvent) -> bool:
        if self.replay:  # Only a value that is dumped outside the forward pass comes from the user's own run.
            return event.kind == "dump" and not event.maker[1] and self._drift > 0
        return event.maker in self._drifting

    def _blame(self, event: TimelineEvent) -> list[str]:
        notes = []
        if event.kind in ("input", "upstream", "dump") and event.maker in self.names:
            maker = self.names[event.maker]
            way = "backward" if event.kind == "upstream" else "forward"
            notes.append(
                f"made by the own {way} code of {'the model' if maker == ROOT else maker}, between modules"
            )
        if self._carries_drift(event):
            notes.append("its inputs differ by rounding, though far less than this: a replay would make sure")
        return notes

    def _is_unchanged(self, event: TimelineEvent) -> bool:
        """Return whether old still has the setting that it began with, or both sides still have the weight."""
        if event.kind not in ("weight", "setting"):
            return False
        value = _contents(event) if event.kind == "weight" else _contents(event)[0]
        key = event.timing.rank, event.finding.kernel, event.finding.name
        return self._first.setdefault(key, value) == value

    def _about_weight(self, event: TimelineEvent) -> Finding:
        finding, name = event.finding, event.finding.name or ""
        if self._is_unchanged(event):
            # A buffer, such as a table of frequencies, is computed when the model is built and may round.
            if finding.passed is False or (role(name) == PARAM and _differs(finding)):
                finding = _as_inputs(finding, f"the module's weights changed: {name.partition('.')[2]}")
                return self._once(finding, _contents(event))
            return finding
        if finding.passed is not False:
            return finding
        if self._failure is None and self._rounded and propagation.is_only_values(finding):
            return _excused(
                finding, "accumulated_rounding"
            )  # Adam turns a gradient of noise into a full step.
        finding = _as_inputs(
            finding, f"the module's weights were updated differently: {name.partition('.')[2]}"
        )
        return self._once(replace(finding, follows=self._failure), _contents(event))

    def _about_setting(self, event: TimelineEvent) -> Finding:
        """Fail a changed number, which is part of what the module computes. A changed switch only gets a warning."""
        finding, pair, leaf = event.finding, event.pair, event.finding.name or ""
        if pair is None or not _differs(finding):
            return finding
        old, new = pair.old.spec(leaf), pair.new.spec(leaf)
        said = f"the module's setting {leaf.partition('.')[2]} changed: {spec_text(old)} -> {spec_text(new)}"
        if not self._is_unchanged(event) or (pair.old.number(leaf) is None and pair.new.number(leaf) is None):
            return with_warnings(pair.uncovered("unread", said), [said])
        finding = self._once(pair.finding("values", said), (finding.kernel, said))
        self._failure = self._failure or finding.id
        self._faults.setdefault(event.own, finding.follows or finding.id)
        return finding

    def _once(self, finding: Finding, change: object) -> Finding:
        """Report a change once. Later calls, and modules that share the weight, follow the first finding."""
        first = self._reported.setdefault(change, finding.follows or finding.id)
        return finding if first == finding.id else replace(finding, follows=first)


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


def _contents(event: TimelineEvent) -> tuple[object, ...]:
    assert event.pair is not None
    name, pair = event.finding.name or "", (event.pair.old.run, event.pair.new.run)
    return tuple(
        run.tensors[name].digest if name in run.tensors else repr(run.values.get(name)) for run in pair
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


def _excused(finding: Finding, cause: Cause) -> Finding:
    return as_uncovered(finding, "inconclusive", _EXCUSES[cause], cause)
