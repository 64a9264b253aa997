"""Aligning the calls of two recordings, and turning their findings into events that can be put in order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from numdiff.errors import DamagedError
from numdiff.judge.modes.files import damaged_references, unlisted_tensors
from numdiff.judge.modes.models.cancellation import UpstreamSize, upstream_of
from numdiff.judge.pairs import CasePair, RunPair, TensorPair, reference_of
from numdiff.judge.pipeline import Checked, judge_pair
from numdiff.judge.results import (
    Finding,
    as_uncovered,
    make_finding,
    make_uncovered,
    with_notes,
    with_problem,
)
from numdiff.judge.views.precision import is_rounded
from numdiff.snapshot.ids import GRAD, MUTATED, OUTPUT, PARAM, UPSTREAM, role
from numdiff.snapshot.integrity import is_edited
from numdiff.snapshot.manifest import Case
from numdiff.snapshot.recordings import (
    BUFFER,
    DUMP,
    GRADIENT,
    HELD,
    INPUT,
    SETTING,
    STATE,
    Timing,
    has_argument_writes,
    is_step,
    passed_through,
    replayed_from,
    timing_of,
)

# Those that happen at one time are listed in this order.
EventKind = Literal["call", "input", "setting", "weight", "result", "upstream", "gradient", "dump"]
CallScope = tuple[int, int]  # The own code of one call: its rank, and when it was entered. At 0, the user's.

_EDITED = "it does not match its digest: it changed after it was recorded"
_ROUNDED_INPUTS = "beyond its limit, but within the noise that new measured, and new's inputs were rounded"
_SAME_DTYPE = "record old in new's dtype and replay that, or give it a rule"
_KINDS: dict[str, EventKind] = {
    INPUT: "input",
    HELD: "input",
    GRADIENT: "input",
    SETTING: "setting",
    STATE: "weight",
    PARAM: "weight",
    BUFFER: "weight",
    UPSTREAM: "upstream",
    GRAD: "gradient",
    DUMP: "dump",
}


@dataclass(frozen=True, slots=True)
class TimelineEvent:
    """One finding, with the moment and the call at which its value was made."""

    kind: EventKind
    finding: Finding
    timing: Timing
    pair: TensorPair | None = None  # It is None for a finding about the whole call.
    upstream: UpstreamSize = UpstreamSize()  # noqa: RUF009 (frozen)

    @property
    def order(self) -> tuple[int, ...]:
        """The sort key. A backward pass visits its calls last first, and comes before the next forward pass."""
        timing = self.timing
        if self.kind == "gradient":
            time = timing.backward, 1, -timing.enter
        elif self.kind == "upstream" or (self.kind == "dump" and timing.backward):
            time = timing.backward, 1, -timing.exit
        else:
            time = timing.exit if self.kind == "result" else timing.enter, 0, 0
        return *time, get_args(EventKind).index(self.kind), timing.rank

    @property
    def is_step(self) -> bool:
        """Whether it is about a parameter's part in an optimizer's step."""
        return is_step(self.finding.key)

    @property
    def own(self) -> CallScope:
        return self.timing.rank, self.timing.enter

    @property
    def caller(self) -> CallScope:
        return self.timing.rank, self.timing.parent

    @property
    def maker(self) -> CallScope:
        return self.own if self.kind in ("result", "gradient") else self.caller

    @property
    def user(self) -> CallScope:
        return self.caller if self.kind in ("result", "gradient", "dump") else self.own


@dataclass(frozen=True, slots=True)
class AlignedCall:
    """One call of one module in both recordings."""

    cases: CasePair
    timing: Timing  # It is old's, which also says who called whom.
    whole: Finding | None = (
        None  # A finding about the call as a whole, unless it ran to its end on both sides.
    )
    leaves: Sequence[TensorPair] = ()
    unpaired: Sequence[TensorPair] = ()  # Only one side has these, for a reason that is no fault.

    @property
    def pairs(self) -> list[TensorPair]:
        return [pair for pair in self.leaves if not _is_same_setting(pair)]


def align_call(cases: CasePair) -> AlignedCall:
    """Pair a call's inputs as well as its results, since one module's inputs are another's results."""
    old, new = cases.old, cases.new
    timing = timing_of(cases.case, cases.snapshots[0 if old else 1])
    if (whole := _whole_call(cases)) is not None:
        return AlignedCall(cases, timing, whole)
    assert old is not None and new is not None
    timing.backward = timing.backward or timing_of(new, cases.snapshots[1]).backward
    replay, copied = any(map(replayed_from, cases.snapshots)), set(_no_longer_copied(old, new))
    inputs, results = cases.run("inputs"), cases.run("")
    leaves: list[TensorPair] = []
    unpaired: list[TensorPair] = []
    for runs in (inputs, results):
        for name in runs.names():
            is_compared = (
                _is_compared(runs, name, outermost=not timing.parent, replay=replay)
                if runs is inputs
                else _is_compared_result(runs, name)
            )
            is_gone = name in copied and name not in runs.new
            (leaves if is_compared and not is_gone else unpaired).append(runs.pair(name))
    return AlignedCall(cases, timing, leaves=leaves, unpaired=unpaired)


def _is_compared_result(results: RunPair, name: str) -> bool:
    # Optimizers keep state in their own ways.
    if name.startswith(f"{MUTATED}.{STATE}.") and is_step(results.id.key):
        return all(name in side.run.tensors for side in (results.old, results.new)) or all(
            name in side.run.values for side in (results.old, results.new)
        )
    return not _is_write(name) or all(
        has_argument_writes(side.snapshot) for side in (results.old, results.new)
    )


def _is_write(name: str) -> bool:
    return name.startswith(f"{MUTATED}.{HELD}.")


def _whole_call(cases: CasePair) -> Finding | None:
    id, runs = cases.case.run_id(), cases.run("")
    if runs.old.is_absent:
        return make_finding(id, "added")
    was, now = runs.old.run.failure, runs.new.run.failure
    skipped = runs.old.run.skipped or runs.new.run.skipped
    if not (runs.new.is_absent or was or now or skipped):
        return None
    if (tolerance := cases.rules.tolerance(id.leaf(OUTPUT), None)).ignores:
        return make_uncovered(id, "ignored", tolerance.ignored_text(), tolerance=tolerance)
    if was:
        return make_uncovered(id, "failed" if now else "inconclusive", was.describe("old"))
    if now:
        return make_finding(id, "error", now.describe("new"))
    if skipped and not runs.new.is_absent:
        advice = "record new without inputs_from, and compare the two recordings"
        return make_uncovered(id, "inconclusive", f"it was not replayed: {skipped}", advice)
    return make_finding(id, "missing", "it ran in old, but not in new")


def _no_longer_copied(old: Case, new: Case) -> Iterator[str]:
    """Yield old's gradients through a plain copy, where new hands on the input itself and so has no such gradients."""
    for output in new.backends[""].tensors:
        if source := passed_through(new, output):
            entering, leaving = f"{UPSTREAM}.{output}", f"{GRAD}.{source}"
            one, other = old.inputs.tensors.get(entering), old.backends[""].tensors.get(leaving)
            if one and other and one.digest == other.digest:
                yield from (entering, leaving)


def _is_compared(inputs: RunPair, name: str, *, outermost: bool, replay: bool) -> bool:
    """Return whether to judge an input. Libraries rename and reorder what they pass between their modules."""
    if name in inputs.old and name in inputs.new:
        return role(name) != STATE or (name in inputs.old.run.tensors) == (name in inputs.new.run.tensors)
    if name == GRADIENT:  # A replay from other data stores none of a step's tensors.
        return all(PARAM in side for side in (inputs.old, inputs.new))
    if any(name in side.run.values or side.run.skipped for side in (inputs.old, inputs.new)):
        return False
    if role(name) == INPUT:
        return outermost and not replay
    if role(name) == PARAM:
        return name.count(".") == 1  # A child's parameter is here on one side if the child ran on the other.
    return role(name) == UPSTREAM and not (outermost and replay)


def _is_same_setting(pair: TensorPair) -> bool:
    return role(pair.name) == SETTING and pair.old.spec(pair.name) == pair.new.spec(pair.name)


def annotate_call(aligned: AlignedCall, checked: Checked) -> list[TimelineEvent]:
    """Return the call's findings as events, each still without regard to the calls before it."""
    cases, timing = aligned.cases, aligned.timing
    if aligned.whole is not None:
        return [TimelineEvent("call", aligned.whole, timing)]
    upstream = upstream_of(cases.case.inputs)
    events = [
        TimelineEvent(
            _KINDS.get(role(pair.name), "result"), _annotate_leaf(pair, checked), timing, pair, upstream
        )
        for pair in aligned.leaves
    ]
    references = [reference_of(*side) for side in cases.sides]
    damaged = damaged_references(cases.case, references)
    unpaired = filter(None, map(_about_unpaired, aligned.unpaired))
    unlisted = unlisted_tensors(cases.sides, ["inputs", "reference", ""])
    return events + [TimelineEvent("call", each, timing) for each in (*damaged, *unlisted, *unpaired)]


def _about_unpaired(pair: TensorPair) -> Finding | None:
    """Return the finding about a leaf that only one side has, or None for an input that a replay need not store."""
    has, lacks = (pair.old, pair.new) if pair.name in pair.old else (pair.new, pair.old)
    if pair.name in has.run.tensors:
        try:
            has.tensor(pair.name)
        except DamagedError as error:
            return pair.finding("corrupt", str(error))
        if is_edited(has, pair.name):
            return pair.finding("corrupt", _EDITED)
        is_optional = has is pair.new or not replayed_from(has.snapshot)
        if replayed_from(lacks.snapshot) and is_optional and role(pair.name) != MUTATED:
            return None
    if has is pair.new:
        return pair.finding("added")
    return pair.uncovered("skipped", "only old has it, so the call is judged by its other results")


def _annotate_leaf(pair: TensorPair, checked: Checked) -> Finding:
    if pair not in checked:
        return pair.finding("identical")
    finding = checked[pair]
    if finding.verdict == "mutation" and _is_write(pair.name) and _is_laid_out_anew(pair):
        said = (
            "the object that the call writes to has other attributes in new, so the writes cannot be paired"
        )
        advice = "dump its tensors under the same names on both sides, and ignore '*/mutated.held.*'"
        return pair.uncovered("inconclusive", said, advice)
    if role(pair.name) == OUTPUT:
        finding = with_notes(finding, [f"in new: {note}" for note in pair.new.run.notes])
    if not _rests_on_new_reference(pair, finding):
        return finding
    # A reference that new's code computed shares new's faults, so it may excuse rounding but never favour new.
    back = judge_pair(replace(pair, old=pair.new, new=pair.old))
    if not pair.assume_noise and any(map(_lost_accuracy, (finding, back))):
        # Nor may new's code excuse itself by being noisy. Its noise counts only where old is about as accurate.
        pair = replace(pair, assume_noise=True)
        finding = _annotate_leaf(pair, {pair: judge_pair(pair)})
        if finding.problems == ("values",) and back.passed and is_rounded(pair.old.run.tensors[pair.name]):
            return as_uncovered(finding, "inconclusive", _ROUNDED_INPUTS, advice=_SAME_DTYPE)
        return finding
    if back.passed is not False:
        return replace(finding, verdict="close")
    alone = judge_pair(replace(pair, reference=None))
    said = (
        "new's code gives another result than old's even in float64, or old was much less accurate: "
        "to tell which, replay old's code too, and compare the two replays"
    )
    return with_notes(alone, [said]) if alone.passed is False else with_problem(finding, "values", said)


def _lost_accuracy(finding: Finding) -> bool:
    return finding.assessment is not None and bool(finding.assessment.warnings)


def _is_laid_out_anew(pair: TensorPair) -> bool:
    """Return whether both sides wrote tensors into their arguments, and none of them to the same place."""
    old, new = (set(filter(_is_write, side.run.tensors)) for side in (pair.old, pair.new))
    return bool(old and new) and old.isdisjoint(new)


def _rests_on_new_reference(pair: TensorPair, finding: Finding) -> bool:
    reference = pair.reference
    if (
        reference is None
        or reference.snapshot is not pair.new.snapshot
        or pair.name not in reference.run.tensors
    ):
        return False
    return finding.verdict in ("close", "improved") and not pair.tolerance.has_limits
