"""Filling in the release checklist. Only evidence ticks an item, and the lack of a failure is not enough."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from numdiff.gate.requirements import coverage_item, device_item, environment_item, upgrade_item
from numdiff.judge.pairs import case_pairs
from numdiff.judge.policy.rules import Policy
from numdiff.judge.results import Checklist, ChecklistItem, Comparison, Finding
from numdiff.judge.verdicts import VERDICTS
from numdiff.rule import Rule, limits_text
from numdiff.snapshot.ids import MUTATED, role
from numdiff.snapshot.integrity import integrity_faults, manifest_digest
from numdiff.snapshot.manifest import RECORDING, Case, Entry
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.recordings import timing_of
from numdiff.text import counted

_NOTHING = "no numbers were compared"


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
        finding for finding in comparison.findings if finding.assessment and finding.passed is not None
    ]
    items = (
        _complete(comparison),
        _intact(comparison),
        _separate(old, new),
        _inputs(comparison, old),
        coverage_item(comparison, measured, requirements.coverage),
        device_item(new, measured, requirements.device),
        *_about_results(comparison, measured, _unjudged(comparison, old, policy)),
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
    title = "Both snapshots are complete"
    if comparison.incomplete:
        return ChecklistItem("complete", title, "unproven", tuple(comparison.incomplete))
    counts = (f"{len(side.manifest.cases):,} in {name}" for name, side in comparison.sides.items())
    return ChecklistItem("complete", title, "ticked", (f"cases: {', '.join(counts)}",))


def _intact(comparison: Comparison) -> ChecklistItem:
    title = "Both snapshots are intact"
    sides = (comparison.stored or comparison.sides).values()
    if plain := [side for side in sides if side.manifest.id is None]:
        return ChecklistItem(
            "intact", title, "unproven", tuple(f"{side.location} has no digests" for side in plain)
        )
    damage = [fault for side in sides for fault in integrity_faults(side, side.manifest.cases)]
    damage += [each.reason or each.id for each in comparison.findings if "corrupt" in each.problems]
    if damage:
        return ChecklistItem("intact", title, "failed", tuple(dict.fromkeys(damage)))
    return ChecklistItem("intact", title, "ticked", ("every stored tensor matches its digest",))


def _separate(old: Snapshot, new: Snapshot) -> ChecklistItem:
    title = "They are two separate captures"
    if old.manifest.id is None or new.manifest.id is None:
        return ChecklistItem("separate", title, "unproven", ("plain files do not say where they came from",))
    if old.manifest.id == new.manifest.id:
        return ChecklistItem("separate", title, "failed", ("they are copies of one capture",))
    if not _origins(old).isdisjoint(_origins(new)):
        said = "results in both come from one capture, through 'numdiff accept': capture again"
        return ChecklistItem("separate", title, "failed", (said,))
    return ChecklistItem(
        "separate", title, "ticked", (f"made {old.manifest.created} and {new.manifest.created}",)
    )


def _origins(snapshot: Snapshot) -> set[str | None]:
    """Return the ids of the captures that a snapshot's results came from, and each id that it has had."""
    accepts = snapshot.manifest.accepts
    return {snapshot.manifest.id, *(id for each in accepts for id in (each.source, each.into))} - {None}


def _inputs(comparison: Comparison, old: Snapshot) -> ChecklistItem:
    compared = {finding.case for finding in comparison.findings if finding.assessment}
    cases = [case for case in old.manifest.cases if case.id in compared]
    said = f"equal bit for bit in {len(cases):,} of {len(old.manifest.cases):,} cases"
    if old.manifest.kind == RECORDING:  # The inputs of the inner calls are the model's own results.
        cases = [case for case in old.manifest.cases if cases and not timing_of(case, old).parent]
        said = f"the model had the same inputs and weights in {counted(len(cases), 'call')}"
    unproven = [
        f"{case.id}: the input {name} was not stored"
        for case in cases
        for name in case.inputs.unread
        if not _has_same_digest(case, comparison.new, name)
    ]
    objects = {
        name: None
        for case in cases
        for name, value in case.inputs.values.items()
        if isinstance(value, dict) and "object" in value
    }
    said += f", but for objects that cannot be stored: {', '.join(objects)}" * bool(objects)
    unproven = _uncaptured(comparison) or (unproven if cases else [_NOTHING])
    return _item_without(comparison, "inputs", "The inputs are the same", said, unproven)


def _has_same_digest(case: Case, new: Snapshot, name: str) -> bool:
    digest = case.inputs.unread_digests.get(name)
    return digest is not None and digest == new.run(case.run_id("inputs")).run.unread_digests.get(name)


def _uncaptured(comparison: Comparison) -> list[str]:
    others = [side for side in comparison.sides.values() if side.manifest.kind not in ("capture", RECORDING)]
    return [
        f"{side.location} is neither a capture nor a recording, and only those show this" for side in others
    ]


def _about_results(
    comparison: Comparison, measured: list[Finding], unjudged: list[_Unmatched]
) -> Iterator[ChecklistItem]:
    nothing = [] if measured else [_NOTHING]
    unwatched = nothing or _uncaptured(comparison)
    runs = _runs(comparison.new, measured)
    once = [f"{id} ran only once: capture with --repeat 2" for id, count in runs.items() if count < 2]
    among, in_runs = f"among {len(measured):,} compared", f"in {counted(len(runs), 'run')}"
    item = partial(_item_without, comparison)
    gaps = comparison.only or "uncovered" in comparison.counts
    said = "new has every result that old has" + ", apart from what is not covered" * bool(gaps)
    yield item("missing", "Nothing is missing", said, nothing)
    yield item("types", "No dtype or shape changed", f"none {among}", nothing)
    nonfinite = item("nonfinite", "No new NaN or infinity", f"none {among}", nothing)
    yield _with_unjudged_nonfinite(nonfinite, unjudged)
    yield item("crashes", "No new crash", f"none {in_runs}", nothing)
    mutation = item("mutation", "No new change to an input", f"none {in_runs}", unwatched)
    yield _with_unjudged(mutation, [each for each in unjudged if each.is_input], "is a changed input")
    said = f"none beyond the limit {in_runs}, each repeated"
    steady = item("determinism", "No new nondeterminism", said, unwatched or once)
    if comparison.new.manifest.kind == RECORDING and steady.state == "unproven" and measured:
        steady = replace(steady, state="not required", evidence=("a recording runs each call only once",))
    yield _with_unjudged(steady, [each for each in unjudged if each.entry.repeats], "differs from run to run")
    unsettled = [f"{each.id} was not judged: {each.reason}" for each in comparison.unsettled]
    tolerance = item(
        "tolerance", "All values are within tolerance", _nearest(measured), [*nothing, *unsettled]
    )
    yield replace(tolerance, evidence=(*_accepted(comparison), *tolerance.evidence, *_own_limits(measured)))


def _accepted(comparison: Comparison) -> list[str]:
    count = len(comparison.accepted_gaps)
    return [f"but for {count:,} inconclusive, accepted by --allow-inconclusive"] * bool(count)


def _with_unjudged_nonfinite(item: ChecklistItem, unjudged: list[_Unmatched]) -> ChecklistItem:
    found = [
        f"{each.id}: {each.nonfinite:,} in a result that old lacks" for each in unjudged if each.nonfinite
    ]
    if not found:
        return item
    return replace(item, state="failed", evidence=(*item.evidence * (item.state == "failed"), *found))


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
    return f"the nearest used {max(shares, default=0):.0%} of its limit"


def _own_limits(measured: list[Finding]) -> Iterator[str]:
    """Yield a fact for each limit that is not the default, which whoever signs must see."""
    tolerances = (each.tolerance for each in measured if each.tolerance and each.tolerance.rule)
    for tolerance, count in Counter(tolerances).items():
        limits = limits_text(tolerance.rule or Rule())
        yield f"{count:,} held to {tolerance.name or 'the flags'}" + f" ({limits})" * bool(limits)


def _item_without(
    comparison: Comparison, key: str, title: str, said: str, unproven: list[str]
) -> ChecklistItem:
    """Return an item that holds if no finding has one of the verdicts that belong to its key."""
    problems = {verdict for verdict, info in VERDICTS.items() if info.checklist_item == key}
    having = [finding for finding in comparison.findings if not problems.isdisjoint(finding.problems)]
    if failing := [finding.id for finding in having if finding.passed is False]:
        return ChecklistItem(key, title, "failed", tuple(failing))
    if unproven:
        return ChecklistItem(key, title, "unproven", tuple(unproven))
    return ChecklistItem(key, title, "ticked", (f"but for {len(having):,} waived" if having else said,))


def _waivers(comparison: Comparison) -> ChecklistItem:
    title = "No waiver has expired or is exceeded"
    if not comparison.waivers:
        return ChecklistItem("waivers", title, "not required", ("there are none",))
    if broken := [use for use in comparison.waivers if use.state in ("expired", "exceeded")]:
        return ChecklistItem("waivers", title, "failed", tuple(f"{use.name}: {use.state}" for use in broken))
    first = min(use.waiver.expires for use in comparison.waivers)
    return ChecklistItem(
        "waivers", title, "ticked", (f"{len(comparison.waivers):,} in force; the first ends on {first}",)
    )
