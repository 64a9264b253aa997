"""Filling in the release checklist. Only evidence ticks an item, and the lack of a failure is not enough."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from numdiff.gate.additions import wrong_additions
from numdiff.gate.items import NOTHING_COMPARED, Objection, failed, not_required, ticked, unproven
from numdiff.gate.requirements import coverage_item, device_item, environment_item, upgrade_item
from numdiff.judge.pairs import case_pairs
from numdiff.judge.policy.rules import Policy
from numdiff.judge.policy.waiver import WaiverUse
from numdiff.judge.results import Checklist, ChecklistItem, Comparison, Finding
from numdiff.judge.verdicts import VERDICTS
from numdiff.rule import Rule, limits_text
from numdiff.snapshot.ids import MUTATED, role
from numdiff.snapshot.integrity import integrity_faults, manifest_digest
from numdiff.snapshot.manifest import RECORDING, Case, Entry
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.recordings import is_step, timing_of
from numdiff.text import counted, first_of, times


class _Wording(NamedTuple):
    """What an item says when failing findings keep it open."""

    why: str  # The number of those findings goes in its braces.
    noun: str  # For one of them.
    remedy: str


_FAILURES = {
    "inputs": _Wording(
        "Old and new were given different inputs in {}, so they could not be compared there.",
        "case",
        "Give new the same inputs and weights as old",
    ),
    "missing": _Wording("New lacks {} that old has.", "result", "Bring back what is missing"),
    "types": _Wording("The dtype or the shape changed in {}.", "result", "Restore old's dtype and shape"),
    "nonfinite": _Wording(
        "One side has a NaN or an infinity that the other lacks, in {}.",
        "result",
        "Fix the code in which the NaN or infinity arises",
    ),
    "crashes": _Wording("New crashed or raised an exception in {}.", "run", "Fix the crash"),
    "mutation": _Wording(
        "One side writes to an input that the other leaves alone, in {}.",
        "result",
        "Make new treat its inputs as old does",
    ),
    "determinism": _Wording(
        "New varies from run to run by more than the limit in {}.",
        "result",
        "Remove the cause of the variation",
    ),
    "tolerance": _Wording(
        "New differs from old by more than the limit in {}.", "result", "Fix what changed the values"
    ),
}


@dataclass(frozen=True)
class _Unmatched:
    """A tensor of new that old has nothing to compare with."""

    id: str
    entry: Entry
    reference: Entry | None
    is_input: bool  # It is what the run left in an input.

    @property
    def nonfinite(self) -> int:
        """The number of NaN and infinities beyond the reference's. Without a reference only NaN counts, as -inf may
        be a mask.
        """
        own, true = self.entry.summary, self.reference and self.reference.summary
        if own is None:
            return 0
        return max(own.nan - true.nan, 0) + max(own.inf - true.inf, 0) if true else own.nan


def fill_checklist(comparison: Comparison, policy: Policy) -> Checklist:
    """Return the checklist for a comparison of two releases."""
    old, new, requirements = comparison.old, comparison.new, policy.requirements
    assert old is not None
    measured = [
        finding
        for finding in comparison.findings
        if finding.is_evidence or (finding.assessment and finding.problems)
    ]
    items = (
        _complete(comparison),
        _intact(comparison),
        _separate(comparison, old),
        _inputs(comparison, old),
        coverage_item(comparison, measured, requirements.coverage),
        device_item(new, measured, requirements.device),
        *_about_results(comparison, measured, _unjudged(comparison, old, policy), policy),
        _waivers(comparison),
        upgrade_item(old, new, requirements.upgrades),
        environment_item(comparison, old, requirements),
    )
    sides = comparison.stored or comparison.sides
    return Checklist(items, {name: manifest_digest(side) for name, side in sides.items()}, policy.path)


def _unjudged(comparison: Comparison, old: Snapshot, policy: Policy) -> list[_Unmatched]:
    """Return new's tensors that old lacks, or never made because it crashed or was skipped.

    Those that are ignored or filtered out are left out, as are those with a finding such as a waived mutation.
    """
    judged = {finding.origin for finding in comparison.findings if finding.problems}
    found = []
    for cases in case_pairs(old, comparison.new, policy):
        true = cases.run("reference").new.run.tensors
        for runs in cases.runs():
            for name, entry in runs.new.run.tensors.items():
                id = runs.id.leaf(name)
                if (
                    name in runs.old.run.tensors
                    or id in judged
                    or not runs.id.is_selected(policy.only, [name])
                ):
                    continue
                if not runs.tolerance(name).ignores:
                    found.append(_Unmatched(str(id), entry, true.get(name), role(name) == MUTATED))
    return found


def _complete(comparison: Comparison) -> ChecklistItem:
    if comparison.incomplete:
        why = "A snapshot holds only part of what was to be captured."
        advice = "Complete that snapshot, and run the release again."
        return unproven("complete", Objection(why, advice, tuple(comparison.incomplete)))
    counts = (
        f"{counted(len(side.manifest.applicable_cases), 'case')} in {name}"
        for name, side in comparison.sides.items()
    )
    return ticked("complete", [f"both are whole, with {' and '.join(counts)}"])


def _intact(comparison: Comparison) -> ChecklistItem:
    sides = (comparison.stored or comparison.sides).values()
    if plain := _plain_files(comparison, "digests that would reveal a later change", of_runs=False):
        return unproven("intact", plain)
    damage = [fault for side in sides for fault in integrity_faults(side, side.manifest.cases)]
    damage += [each.reason or each.id for each in comparison.findings if "corrupt" in each.problems]
    if damage:
        why = "A snapshot was damaged or edited after it was captured."
        advice = "Restore it from a good copy, or capture it again."
        return failed("intact", Objection(why, advice, tuple(dict.fromkeys(damage))))
    return ticked("intact", ["every stored tensor matches its digest"])


def _separate(comparison: Comparison, old: Snapshot) -> ChecklistItem:
    new = comparison.new
    if plain := _plain_files(comparison, "record of which run made them", of_runs=False):
        return unproven("separate", plain)
    if _origins(old).isdisjoint(_origins(new)):
        return ticked(
            "separate", [f"old was made at {old.manifest.created}, and new at {new.manifest.created}"]
        )
    why = "Old and new hold results of one and the same capture, so their agreement proves nothing."
    fact = (
        "they are copies of one capture"
        if old.manifest.id == new.manifest.id
        else "results in both come from one capture, through 'numdiff accept'"
    )
    return failed("separate", Objection(why, "Capture new again.", (fact,)))


def _plain_files(comparison: Comparison, lacking: str, *, of_runs: bool = True) -> Objection | None:
    """Return an objection if a side is only stored tensors, which hold none of what ``lacking`` names.

    A pytest baseline has an id and digests, and lacks only a record of runs.
    """
    facts = tuple(
        f"{side.location} is neither a capture nor a recording"
        for side in comparison.sides.values()
        if side.manifest.id is None or (of_runs and side.manifest.kind not in ("capture", RECORDING))
    )
    advice = (
        "Make both sides with 'numdiff capture', 'numdiff run' or numdiff.record. "
        "To judge only the values in these files, use 'numdiff compare'."
    )
    return Objection(f"Plain tensor files hold no {lacking}.", advice, facts) if facts else None


def _origins(snapshot: Snapshot) -> set[str | None]:
    """Return the ids of the captures that a snapshot's results came from, and each id that it has had."""
    accepts = snapshot.manifest.accepts
    return {snapshot.manifest.id, *(id for each in accepts for id in (each.source, each.into))} - {None}


def _inputs(comparison: Comparison, old: Snapshot) -> ChecklistItem:
    compared = {finding.case for finding in comparison.findings if finding.assessment}
    cases = [case for case in old.manifest.cases if case.id in compared]
    said = "equal bit for bit wherever values were compared"
    if old.manifest.kind == RECORDING:  # The inputs of the inner calls are the model's own results.
        cases = [case for case in old.manifest.cases if cases and not timing_of(case, old).parent]
        cases = [case for case in cases if not is_step(case.key)]
        said = f"the model had the same inputs in {counted(len(cases), 'call')}"
    unstored = tuple(
        f"{case.id}: the input {name} was not stored"
        for case in cases
        for name in case.inputs.unread
        if not _has_same_digest(case, comparison.new, name)
    )
    objects = {
        name: None
        for case in cases
        for name, value in case.inputs.values.items()
        if isinstance(value, dict) and "object" in value
    }
    said += f", but for objects that cannot be stored: {', '.join(objects)}" * bool(objects)
    doubt = _plain_files(comparison, "record of the inputs") or (None if cases else NOTHING_COMPARED)
    if unstored and not doubt:
        why = f"{counted(len(unstored), 'input')} could not be stored, so nothing shows that both sides had the same."
        doubt = Objection(
            why, "Pass tensors and plain values as inputs, and capture both sides again.", unstored
        )
    return _item_without(comparison, "inputs", said, doubt)


def _has_same_digest(case: Case, new: Snapshot, name: str) -> bool:
    digest = case.inputs.unread_digests.get(name)
    return digest is not None and digest == new.run(case.run_id("inputs")).run.unread_digests.get(name)


def _about_results(
    comparison: Comparison, measured: list[Finding], unjudged: list[_Unmatched], policy: Policy
) -> Iterator[ChecklistItem]:
    nothing = None if measured else NOTHING_COMPARED
    runs = _runs(comparison.new, measured)
    among, in_runs = f"among {counted(len(measured), 'result')}", f"in {counted(len(runs), 'run')}"
    item = partial(_item_without, comparison)
    gaps = comparison.only or "uncovered" in comparison.counts
    yield item(
        "missing",
        "new has every result that old has" + ", apart from what is not covered" * bool(gaps),
        nothing,
    )
    retyped = sum(bool(each.old and each.new and each.old.dtype != each.new.dtype) for each in measured)
    allowed = f"the dtype changed in {counted(retyped, 'result')}, which was allowed"
    yield item("types", allowed if retyped else f"no changes {among}", nothing)
    nonfinite = [
        f"{each.id}: {each.nonfinite:,} in a result that old lacks" for each in unjudged if each.nonfinite
    ]
    yield _failed_by_additions(
        item("nonfinite", f"no new NaN or infinity {among}", nothing), nonfinite, "has a NaN or an infinity"
    )
    yield item("crashes", f"no new crashes {in_runs}", nothing)
    unwatched = nothing or _plain_files(comparison, "record of what a kernel wrote to its inputs")
    mutation = item("mutation", f"no new writes {in_runs}", unwatched)
    yield _with_unjudged(mutation, [each for each in unjudged if each.is_input], "is a changed input")
    unrepeated = nothing or _plain_files(comparison, "second run to compare with the first") or _once(runs)
    steady = item("determinism", f"no variation beyond the limit {in_runs}, each repeated", unrepeated)
    if comparison.new.manifest.kind == RECORDING and steady.state == "unproven" and measured:
        steady = not_required("determinism", "a recording runs each call only once")
    yield _with_unjudged(steady, [each for each in unjudged if each.entry.repeats], "differs from run to run")
    tolerance = item("tolerance", _nearest(measured), _unsettled(comparison) or nothing)
    wrong = wrong_additions(comparison.new, [each.id for each in unjudged], policy)
    tolerance = _failed_by_additions(tolerance, wrong, "fails 'numdiff verify'")
    yield replace(tolerance, evidence=(*_accepted(comparison), *tolerance.evidence, *_own_limits(measured)))


def _once(runs: dict[str, int]) -> Objection | None:
    """Return an objection if any run was not repeated."""
    facts = tuple(f"{id} ran only once" for id, count in runs.items() if count < 2)
    why = f"New did not repeat {counted(len(facts), 'run')}, so nothing shows that a second gives the same result."
    return Objection(why, "Capture new again with --repeat 2.", facts) if facts else None


def _unsettled(comparison: Comparison) -> Objection | None:
    """Return an objection if results that must be judged were not."""
    facts = tuple(each.id for each in comparison.unsettled)
    why = f"{counted(len(facts), 'result')} could not be judged, and may be wrong."
    return Objection(why, "Settle each of them, and run the release again.", facts) if facts else None


def _accepted(comparison: Comparison) -> list[str]:
    count = len(comparison.accepted_gaps)
    return [f"{counted(count, 'result')} inconclusive, and accepted by --allow-inconclusive"] * bool(count)


def _failed_by_additions(item: ChecklistItem, found: list[str], fault: str) -> ChecklistItem:
    """Fail an item if there are facts against results that old lacks."""
    if not found:
        return item
    if item.state == "failed":
        return replace(item, evidence=(*item.evidence, *found))
    why = f"New {fault} in {counted(len(found), 'result')} that old lacks."
    advice = (
        "Fix the cause and capture new again. If the values are intended, give the result a rule with ignore."
    )
    return failed(item.key, Objection(why, advice, tuple(found)))


def _with_unjudged(item: ChecklistItem, unjudged: list[_Unmatched], what: str) -> ChecklistItem:
    """List unjudged facts for whoever signs. They fail nothing, since a new kernel may work in place or add in any
    order.
    """
    facts = (f"not judged, as old lacks it: {each.id} {what}" for each in unjudged)
    return replace(item, evidence=(*item.evidence, *facts))


def _runs(new: Snapshot, measured: list[Finding]) -> dict[str, int]:
    """Return how often each compared run of new was made, by its id."""
    runs = {id: new.run(id) for id in dict.fromkeys(finding.origin.leaf(None) for finding in measured)}
    return {str(id): 0 if each.is_absent else each.run.runs for id, each in runs.items()}


def _nearest(measured: list[Finding]) -> str:
    shares = (each.assessment.limit_used or 0 for each in measured if each.assessment and not each.problems)
    nearest = max(shares, default=0)
    return "all are within their limits" + f", the nearest at {times(nearest)} times its limit" * bool(
        nearest
    )


def _own_limits(measured: list[Finding]) -> Iterator[str]:
    """Yield a fact for each limit that is not the default, which whoever signs must see."""
    tolerances = (each.tolerance for each in measured if each.tolerance and each.tolerance.rule)
    for tolerance, count in Counter(tolerances).items():
        limits = limits_text(tolerance.rule or Rule())
        yield f"{count:,} held to {tolerance.name or 'the flags'}" + f" ({limits})" * bool(limits)


def _item_without(comparison: Comparison, key: str, said: str, doubt: Objection | None) -> ChecklistItem:
    """Return an item that holds if no finding has one of the verdicts that belong to its key.

    ``said`` is the evidence for a tick, and ``doubt`` the reason why there is none.
    """
    having = [
        finding
        for finding in comparison.findings
        if any(VERDICTS[problem].checklist_item == key for problem in finding.problems)
    ]
    if failing := tuple(finding.id for finding in having if finding.passed is False):
        why = _FAILURES[key].why.format(counted(len(failing), _FAILURES[key].noun))
        return failed(key, Objection(why, _advice(comparison, key), failing))
    if doubt:
        return unproven(key, doubt)
    return ticked(
        key, [f"passes only because of {counted(len(having), 'waived failure')}" if having else said]
    )


def _advice(comparison: Comparison, key: str) -> str:
    """Return how to fix the failures of an item."""
    kind = comparison.new.manifest.kind
    again = {"capture": "capture", RECORDING: "record"}.get(kind, "write")
    flag = " with --inputs-from" * (key == "inputs" and kind == "capture")
    is_replayable = comparison.old is not None and comparison.old.manifest.kind == "capture"
    if (
        flag
        and is_replayable
        and any(each.verdict == "inputs" and not each.command for each in comparison.findings)
    ):
        return f"Restore old's damaged inputs from a copy, or make old again. Then capture new again{flag}."
    return f"{_FAILURES[key].remedy}, and {again} new again{flag}."


def _waivers(comparison: Comparison) -> ChecklistItem:
    if not comparison.waivers:
        return not_required("waivers", "the policy has none")
    if broken := tuple(_broken(use) for use in comparison.waivers if use.state in ("expired", "exceeded")):
        why = f"{counted(len(broken), 'waiver')} no longer {'holds' if len(broken) == 1 else 'hold'}."
        advice = "Fix the failure and remove the waiver, or agree on a new date or bound in the policy."
        return failed("waivers", Objection(why, advice, broken))
    first = min(use.waiver.expires for use in comparison.waivers)
    return ticked("waivers", [f"{len(comparison.waivers):,} in force; the first ends on {first}"])


def _broken(use: WaiverUse) -> str:
    """Return the fact about a waiver that is expired or exceeded."""
    waiver = use.waiver
    how = f"expired on {waiver.expires}" if use.state == "expired" else f"exceeded by {first_of(use.refused)}"
    return f"{use.name}: {how} (for {waiver.match}{f', owned by {waiver.owner}' * bool(waiver.owner)})"
