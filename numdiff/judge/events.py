"""The tensors and plain values of two recordings, each judged alone, in the order of execution."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, get_args

from numdiff.judge.cases import CasePair
from numdiff.judge.drift import Upstream, upstream_of
from numdiff.judge.finding import UNCOVERED, Finding, remarked, with_problem
from numdiff.judge.jobs import Job, together
from numdiff.judge.leaves import ignored_text, judge_leaf
from numdiff.judge.references import damaged_references, reference_of
from numdiff.judge.runs import Place, RunPair, View, failure_text
from numdiff.judge.selection import leaf_names
from numdiff.judge.soundness import unlisted_tensors
from numdiff.rule import has_limits
from numdiff.snapshot.ids import GRAD, PARAM, UPSTREAM, role
from numdiff.snapshot.manifest import Case
from numdiff.snapshot.recordings import (
    BUFFER,
    DUMP,
    HELD,
    INPUT,
    SETTING,
    Timing,
    passed_through,
    replayed_from,
    timing_of,
)

# Those that happen at one time are listed in this order.
Kind = Literal["call", "input", "setting", "weight", "result", "upstream", "gradient", "dump"]
Code = tuple[int, int]  # The own code of one call: its rank, and when it was entered. At 0, the user's.

_KINDS: dict[str, Kind] = {
    INPUT: "input",
    HELD: "input",
    SETTING: "setting",
    PARAM: "weight",
    BUFFER: "weight",
    UPSTREAM: "upstream",
    GRAD: "gradient",
    DUMP: "dump",
}


@dataclass(frozen=True, slots=True)
class Event:
    kind: Kind
    finding: Finding
    timing: Timing
    runs: RunPair | None = None  # None for a finding about the whole call.
    upstream: Upstream = Upstream()  # noqa: RUF009 (frozen)

    @property
    def order(self) -> tuple[int, ...]:
        """A backward pass undoes its forward pass, last call first, and precedes the next forward pass."""
        timing = self.timing
        if self.kind == "gradient":
            time = timing.backward, 1, -timing.enter
        elif self.kind == "upstream" or (self.kind == "dump" and timing.backward):
            time = timing.backward, 1, -timing.exit
        else:
            time = timing.exit if self.kind == "result" else timing.enter, 0, 0
        return *time, get_args(Kind).index(self.kind), timing.rank

    @property
    def own(self) -> Code:
        return self.timing.rank, self.timing.enter

    @property
    def caller(self) -> Code:
        return self.timing.rank, self.timing.parent

    @property
    def maker(self) -> Code:
        return self.own if self.kind in ("result", "gradient") else self.caller

    @property
    def user(self) -> Code:
        return self.caller if self.kind in ("result", "gradient", "dump") else self.own


def events_of(cases: CasePair) -> Job[list[Event]]:
    """The timing is old's, which also says who called whom."""
    old, new = cases.old, cases.new
    timing = timing_of(cases.case, cases.snapshots[0 if old else 1])
    whole = _whole_call(cases)
    if whole is not None:
        return [Event("call", whole, timing)]
    assert old is not None and new is not None
    timing.backward = timing.backward or timing_of(new, cases.snapshots[1]).backward
    leaves, upstream = list(_leaves(cases, timing)), upstream_of(old.inputs)
    sides = list(zip(cases.snapshots, (old, new), strict=True))
    added = unlisted_tensors(sides, ["inputs", "reference", ""])
    findings = yield from together(_judged(runs, name) for runs, name in leaves)
    events = [
        Event(_KINDS.get(role(name), "result"), finding, timing, runs, upstream)
        for (runs, name), finding in zip(leaves, findings, strict=True)
    ]
    references = [reference_of(side, "", given=False) for side in sides]
    return events + [Event("call", each, timing) for each in (*damaged_references(old, references), *added)]


def _whole_call(cases: CasePair) -> Finding | None:
    place, old, new = Place.of(cases.case), cases.old, cases.new
    tolerance = cases.rules.tolerance(place.id("output"), None)
    if old is None or "" not in old.backends:
        return place.finding(None, "added")
    was, now = old.backends[""].failure, new and "" in new.backends and new.backends[""].failure
    if new is not None and "" in new.backends and not was and not now:
        return None
    if tolerance.rule is not None and tolerance.rule.ignore:
        return place.finding(None, UNCOVERED, ignored_text(tolerance), tolerance=tolerance)
    if was:
        return place.finding(None, UNCOVERED, failure_text("old", was))
    if now:
        return place.finding(None, "error", failure_text("new", now))
    return place.finding(None, "missing", "it ran in old, but not in new")


def _leaves(cases: CasePair, timing: Timing) -> Iterator[tuple[RunPair, str]]:
    assert cases.old is not None and cases.new is not None
    (first, second), old, new = cases.snapshots, cases.old, cases.new
    reference = reference_of(cases.reference or (first, old), "", given=bool(cases.reference))
    reference = reference or reference_of((second, new), "", given=False)
    replay = bool(replayed_from(first) or replayed_from(second))
    skipped = set(_no_longer_copied(old, new))
    for label, was, now in (("inputs", old.inputs, new.inputs), ("", old.backends[""], new.backends[""])):
        views = View(first, was, "old"), View(second, now, "new")
        runs = RunPair(Place.of(old, label), *views, reference, cases.rules)
        for name in dict.fromkeys(leaf_names(was) + leaf_names(now)):
            if name in skipped and name not in runs.new:
                continue
            if not label or _is_compared(runs, name, outermost=not timing.parent, replay=replay):
                yield runs, name


def _no_longer_copied(old: Case, new: Case) -> Iterator[str]:
    """Old's gradients through a plain copy, where new hands on the input itself and so has none of its own."""
    for output in new.backends[""].tensors:
        if source := passed_through(new, output):
            entering, leaving = f"{UPSTREAM}.{output}", f"{GRAD}.{source}"
            one, other = old.inputs.tensors.get(entering), old.backends[""].tensors.get(leaving)
            if one and other and one.digest == other.digest:
                yield from (entering, leaving)


def _is_compared(inputs: RunPair, name: str, *, outermost: bool, replay: bool) -> bool:
    """Libraries rename and reorder what they pass between their modules; the results still tell."""
    if name in inputs.old and name in inputs.new:
        return name not in inputs.old.run.unread or name not in inputs.new.run.unread
    if name in inputs.old.run.values or name in inputs.new.run.values:
        return False
    if role(name) == INPUT:
        return outermost and not replay
    if role(name) == PARAM:
        return name.count(".") == 1  # A child's is here on one side if the child ran on the other.
    return role(name) == UPSTREAM and not (outermost and replay)


def _judged(runs: RunPair, name: str) -> Job[Finding]:
    if role(name) == SETTING and runs.old.side(name) == runs.new.side(name):
        return runs.finding(name, "identical")
    finding = yield from judge_leaf(runs, name)
    if role(name) == "output":
        finding = remarked(finding, notes=[f"in new: {note}" for note in runs.new.run.notes])
    if not _rests_on_new(runs, name, finding):
        return finding
    # A reference that new's code computed shares new's faults, so it may excuse rounding but never favour new.
    back = yield from judge_leaf(replace(runs, old=runs.new, new=runs.old), name)
    if back.passed is not False:
        return replace(finding, verdict="close")
    alone = yield from judge_leaf(replace(runs, reference=None), name)
    said = (
        "new's code gives another result than old's even in float64, or old was much less accurate: "
        "to tell which, replay old's code too, and compare the two replays"
    )
    return remarked(alone, notes=[said]) if alone.passed is False else with_problem(finding, "values", said)


def _rests_on_new(runs: RunPair, name: str, finding: Finding) -> bool:
    reference, rule = runs.reference, finding.tolerance and finding.tolerance.rule
    if reference is None or reference.snapshot is not runs.new.snapshot or name not in reference.run.tensors:
        return False
    return finding.verdict in ("close", "improved") and not (rule and has_limits(rule))
