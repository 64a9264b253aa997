"""The gate in words, for any report to lay out: the checklist, waivers, accepted changes and gaps.

Every layout of a release has one order: the open items, the other items, what was waived, accepted or not covered,
the sign-off, and then an appendix with the evidence.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from numdiff.diagnosis.groups import Diagnosis, diagnose
from numdiff.diagnosis.kernel_diff import code_change
from numdiff.judge.policy.waiver import WaiverUse
from numdiff.judge.results import Checklist, ChecklistItem, Comparison, Finding, severity
from numdiff.judge.verdicts import VERDICTS
from numdiff.report import overview
from numdiff.report.details import COMMAND_LABEL, call_text, headline, multiple_text, range_text
from numdiff.report.failures import failure_groups, rank
from numdiff.snapshot import calls
from numdiff.snapshot.manifest import leaf_names
from numdiff.text import counted, cut, figure, first_of, index_text, listed, shell_line, times, truncate

FACTS = 3  # So many are shown under an item. The appendix has the others.

_STATE_WORDS = {"failed": "FAILED", "unproven": "NO EVIDENCE"}
_BOXES = {"ticked": "x", "waived": "!", "not required": "-"}
_WORST = 5
_WIDTH = 400


class Fact(NamedTuple):
    """One line of evidence. If it is about a finding, it is written after that finding's id."""

    text: str
    id: str = ""
    stands_for: int = 1  # The number of findings that it sums up.

    def __str__(self) -> str:
        return self.id + self.text


@dataclass(frozen=True)
class OpenItem:
    """An item that keeps a release from passing, with what a reader needs in order to act on it."""

    item: ChecklistItem
    brief: list[Fact]  # The few worst. Like failures share a line.
    left_out: int  # The findings that ``brief`` does not speak of, or else the facts.
    evidence: list[Fact]  # A line for each finding or fact.
    advice: str  # The item's own, or a pointer to an earlier item that has the same.
    explain: str  # The command that shows the worst finding in depth, or "".
    fix: str  # The command that follows the advice, where one is known, or "".


def heading(comparison: Comparison) -> tuple[str, list[str]]:
    """Return the words that head a page, and the lines below them. A pass that needs waivers says so at once."""
    word, counts = overview.verdict(comparison)
    waivers = sum(bool(use.waived) for use in comparison.waivers)
    word += f" with {counted(waivers, 'waiver')}" * (comparison.passed and waivers > 0)
    if comparison.checklist is None:
        return word, [counts]
    results = f"{'Failing' if comparison.failures else 'Results'}: {overview.of_findings(comparison)[1]}."
    return word, [_readiness(comparison, comparison.checklist), results]


def state_word(comparison: Comparison, item: ChecklistItem) -> str:
    """Return what stands before an item's title. An item that needs a waiver does not look like a clean tick."""
    if item.state == "ticked" and any(
        each.verdict == "waived" and _fails(each, item) for each in comparison.findings
    ):
        return "waived"
    return _STATE_WORDS.get(item.state, item.state)


def open_items(comparison: Comparison, checklist: Checklist) -> list[OpenItem]:
    """Return the open items, those that failed before those that lack evidence."""
    items = sorted(checklist.open_items, key=lambda item: item.state != "failed")
    opened = []
    for item in items:
        first = next(each for each in items if each.advice == item.advice)
        advice = item.advice if first is item else f"The same as for {first.title}."
        opened.append(_open_item(comparison, item, advice or ""))
    return opened


def ways_without_a_fix(comparison: Comparison) -> list[str]:
    """Return how else a release's failures can be settled. These hold for several items, so they are said once."""
    verdicts = [VERDICTS[each.verdict] for each in comparison.failures]
    waivable = [each for each in verdicts if each.about_kernel]
    captured = all(side.manifest.kind == "capture" for side in comparison.sides.values())
    accept = (
        "If a change is intended, make it part of old with 'numdiff accept'. "
        "Then capture new once more, since a release needs two separate captures."
    )
    waive = "To release with a known failure, add a waiver to the policy."
    return [accept] * (captured and any(not each.broken for each in waivable)) + [waive] * bool(waivable)


def _open_item(comparison: Comparison, item: ChecklistItem, advice: str) -> OpenItem:
    found = diagnose(comparison)
    failures: list[Finding] = []
    brief = []
    for group in failure_groups(comparison, found):
        if members := [each for each in group.findings if _fails(each, item)]:
            brief.append(_group_fact(comparison, found, members, group.traits))
            failures += members
    evidence = [Fact(_after_id("", worst_text(each)), each.id) for each in failures]
    unsettled = comparison.unsettled if item.key == VERDICTS["values"].checklist_item else []
    if unsettled:
        evidence += [Fact(_after_id("not judged", each.reason or ""), each.id) for each in unsettled]
        brief += unsettled_facts(comparison)
    findings = [*failures, *unsettled]
    told = {said for each in findings for said in (each.id, each.reason)}
    others = [Fact(truncate(fact, _WIDTH)) for fact in item.evidence if fact not in told]
    brief += others
    shown = FACTS if len(brief) > FACTS + 1 else len(brief)  # A count of the rest would take a line too.
    left_out = sum(fact.stands_for for fact in brief[shown:] if fact.id) or len(brief[shown:])
    explain = shell_line(overview.explain_command(comparison, findings[0]) if findings else ())
    fix = shell_line(findings[0].command if findings else ())
    return OpenItem(item, brief[:shown], left_out, evidence + others, advice, explain, fix)


def _group_fact(
    comparison: Comparison, found: Diagnosis, members: list[Finding], traits: Sequence[str]
) -> Fact:
    """Return one line for some like failures: how large they are, what is wrong, and what changed with it."""
    first = members[0]
    size = [f"and {len(members) - 1:,} more like it"] * (len(members) > 1) + [range_text(members)]
    if first.follows:
        said = [f"downstream of {first.follows}"]
    else:
        change, call = code_change(comparison, first), call_text(comparison, first)
        said = [
            *["the first divergence"] * (first.id == comparison.first_divergence),
            headline(first, found.looks.get(first.id)),
            _nonfinite_element(first),
            *(f"fails: {trait}" for trait in traits),
            f"changed {change.sentence}" if change and change.kinds else "",
            f"called at {call}" if call else "",
            *first.warnings,
        ]
    text = _after_id(", ".join(filter(None, size)), *(each for each in said if each))
    return Fact(text, first.id, len(members))


def _nonfinite_element(finding: Finding) -> str:
    """Return the values at an unmatched NaN or infinity, which tell the side that has it, or "" if there is none."""
    element = finding.assessment.worst if finding.assessment and finding.assessment.nonfinite else None
    return (
        f"{index_text(element.index)} is {figure(element.old)} in old and {figure(element.new)} in new"
        if element
        else ""
    )


def _fails(finding: Finding, item: ChecklistItem) -> bool:
    return any(VERDICTS[problem].checklist_item == item.key for problem in finding.problems)


def _after_id(remark: str, *texts: str) -> str:
    return f" ({remark})" * bool(remark) + ": " + "; ".join(truncate(text, _WIDTH) for text in texts)


def closed_items(checklist: Checklist) -> list[ChecklistItem]:
    """Return the ticked items, and then those that are not required."""
    return [item for state in ("ticked", "not required") for item in checklist.items if item.state == state]


def facts(item: ChecklistItem, limit: int | None = FACTS) -> list[str]:
    """Return the first few facts of an item, or all."""
    return cut(item.evidence, limit, more="and {:,} more")


def sign_off(comparison: Comparison, checklist: Checklist) -> dict[str, list[str]]:
    """Return what a signature vouches for, by label: the verdict, the waivers, other exceptions and the snapshots."""
    return {
        "verdict": [f"{heading(comparison)[0]}. {_readiness(comparison, checklist)}"],
        "waivers": [waiver_text(use) for use in comparison.waivers] or ["none"],
        "exceptions": list(_exceptions(comparison)) or ["none"],
        "policy": [checklist.policy or "none"],
        **{name: [f"{side.location} ({checklist.digests[name]})"] for name, side in comparison.sides.items()},
    }


def _readiness(comparison: Comparison, checklist: Checklist) -> str:
    required = sum(item.state != "not required" for item in checklist.items)
    if titles := [item.title for item in checklist.open_items]:
        return f"Not ready to release, with {len(titles)} of {required} items open: {'; '.join(titles)}."
    said = f"All {required} required items are ticked" + " for what --only picks" * bool(comparison.only)
    if waived := comparison.counts.get("waived"):
        return f"{said}, but only by waiving {counted(waived, 'failure')}."
    return f"{said}."


def _exceptions(comparison: Comparison) -> Iterator[str]:
    """Yield what, besides a waiver, makes the verdict say less than it seems to."""
    if comparison.only:
        yield f"narrowed by --only to {' or '.join(comparison.only)}"
    if count := comparison.counts.get("uncovered"):
        accepted = len(comparison.accepted_gaps)
        yield f"{counted(count, 'result')} not judged" + (
            f", {accepted:,} of them inconclusive and accepted by --allow-inconclusive" * bool(accepted)
        )
    if count := comparison.counts.get("added"):
        yield f"{counted(count, 'result')} only in new, and not compared with old"
    if count := sum(
        bool(each.assessment and each.tolerance and each.tolerance.rule) for each in comparison.findings
    ):
        yield f"{counted(count, 'result')} held to a rule or to flags in place of the default limits"
    if comparison.pairing_flags:
        yield f"judged with {shell_line(comparison.pairing_flags)}"
    if comparison.interpreted:
        yield "Triton kernels ran in the interpreter, and not on a GPU"


def waiver_text(use: WaiverUse) -> str:
    """Return what a waiver did, its owner, its terms and its reason."""
    waiver = use.waiver
    terms = [f"{name} {bound:g}" for name, bound in waiver.bounds.items()]
    terms += [f"max_nonfinite {waiver.max_nonfinite}"] * bool(waiver.max_nonfinite)
    terms += ["unmeasured"] * waiver.unmeasured
    effects = [f"waives {counted(len(use.waived), 'failure')}"] * bool(use.waived)
    effects += [f"leaves {counted(len(use.refused), 'failure')} open"] * bool(use.refused)
    state = {"used": "In force until", "unused": "Unused, valid until", "expired": "EXPIRED on"}.get(
        use.state, "EXCEEDED, valid until"
    )
    return (
        f"{state} {waiver.expires}, for {waiver.match}{': it ' * bool(effects)}{' and '.join(effects)}. "
        f"Owner: {waiver.owner or 'not named'}. Reason: {waiver.reason.strip().rstrip('.')}. "
        f"It covers {' and '.join(waiver.problems)}, with {', '.join(terms)} ({use.name})."
    )


def waived_facts(comparison: Comparison) -> list[Fact]:
    """Return a line for each failure that a waiver let pass, with the worst first."""
    waived = sorted((each for each in comparison.findings if each.verdict == "waived"), key=severity)
    return [Fact(f": {', '.join(each.problems)}, {worst_text(each)}", each.id) for each in waived]


def unsettled_facts(comparison: Comparison) -> list[Fact]:
    """Return a line for each group of findings that must be judged and were not, with what would settle it."""
    said = []
    for group, advice in overview.unsettled_groups(comparison):
        first, *others = group.findings
        remark = f"and {len(others):,} more like it, " * bool(others) + "not judged"
        said.append(
            Fact(f"{_after_id(remark, group.text)}. To settle it, {advice}.", first.id, len(group.findings))
        )
    return said


def drift_texts(comparison: Comparison) -> list[str]:
    """Return a line for each accepted tensor, which says how its error has moved since the first baseline."""
    return [f"{each.id}: {each}" for each in comparison.drifts]


def not_covered(comparison: Comparison) -> list[str]:
    """Return a line for each thing that the verdict says nothing about."""
    uncovered = overview.grouped(
        comparison.findings, lambda each: [each.reason or ""] * (each.passed is None)
    )
    added = overview.grouped(comparison.findings, lambda each: ["only in new"] * (each.verdict == "added"))
    groups = [truncate(str(group), _WIDTH) for group in (*uncovered, *added)]
    if comparison.checklist is None:
        return groups
    said = [*_beyond_release(comparison, comparison.checklist), *_left_out(comparison), *groups]
    return said or ["Only what was not captured. Every result in old and new was judged."]


def _beyond_release(comparison: Comparison, checklist: Checklist) -> Iterator[str]:
    """Yield what a release did not look at, although no finding is uncovered for it."""
    if comparison.interpreted:
        sides = " and ".join(comparison.interpreted)
        yield f"Triton kernels as compiled for a GPU: in {sides} they ran in the interpreter"
    for each in calls.left_out(comparison.old) if comparison.old else ():
        yield f"calls that 'numdiff run' left out: {each}"
    for item in checklist.open_items:
        if item.key in ("coverage", "device"):
            yield truncate(f"{item.title}: {listed(item.evidence, FACTS, '; ')}", _WIDTH)
        elif item.state == "unproven":
            yield f"{item.title}, for which there is no evidence"
    if unmeasured := [each.id for each in comparison.findings if each.problems and not _was_compared(each)]:
        yield f"the values of {first_of(unmeasured)}, which failed before they could be compared"


def _was_compared(failure: Finding) -> bool:
    """Return whether a failure's values were compared. A plain value, such as a setting, has no figures."""
    return failure.assessment is not None or any(VERDICTS[problem].numeric for problem in failure.problems)


def _left_out(comparison: Comparison) -> list[str]:
    if not comparison.only or comparison.checklist is None:
        return []
    kernels = Counter(
        case.kernel
        for case in (comparison.old.manifest.cases if comparison.old else ())
        for backend, run in case.backends.items()
        for name in leaf_names(run)
        if not case.run_id(backend).is_selected(comparison.only, [name])
    )
    said = f"--only left out {counted(kernels.total(), 'result')} of old, in {', '.join(kernels)}"
    return [truncate(said, _WIDTH)] * bool(kernels)


def worst(comparison: Comparison) -> list[Finding]:
    """Return the worst few findings: failures, then waived ones, then the passes that came nearest to their limit."""
    differing = (
        each
        for each in comparison.findings
        if each.problems or (each.assessment and each.assessment.limit_used)
    )
    return sorted(
        differing, key=lambda each: (each.passed is not False, not each.problems, rank(comparison, each))
    )[:_WORST]


def worst_text(finding: Finding) -> str:
    """Return the size of a finding's error, or its reason if the size is not what is wrong."""
    measured = finding.assessment
    if measured is None or not measured.max_abs_error or (finding.problems and not multiple_text(finding)):
        return truncate(finding.reason or "", 200)
    used = measured.limit_used
    return f"max error {figure(measured.max_abs_error)}" + (
        f", {times(used)} times the limit" if used else ""
    )


def command_for(comparison: Comparison, finding: Finding) -> str:
    """Return the command that fixes a finding, or else the one that explains it."""
    return shell_line(finding.command or overview.explain_command(comparison, finding))


def accept_texts(comparison: Comparison) -> list[str]:
    """Return a line for each time that changes were accepted into old, with the newest first."""
    accepts = comparison.old.manifest.accepts if comparison.old else []
    return [
        f"{each.time[:10]}, {counted(len(each.changes), 'change')} from {overview.settings_line(each.environment)}: "
        f"{each.reason or 'no reason was given'}"
        for each in reversed(accepts)
    ]


def warnings(comparison: Comparison) -> list[str]:
    """Return the warnings that no failure carries."""
    others = [each for each in comparison.findings if each.passed is not False]
    groups = overview.grouped(others, lambda each: each.warnings)
    return [*comparison.incomplete, *comparison.warnings, *(truncate(str(group), _WIDTH) for group in groups)]


def remarks(comparison: Comparison) -> Iterator[tuple[str, list[str]]]:
    """Yield what was waived or accepted, by label, for a terminal report without a checklist."""
    yield "WARNING", [f"{each.id}: {each}" for each in comparison.drifts if each.grew]
    yield "waived", list(map(str, waived_facts(comparison)))
    yield (
        "accepted",
        [*(f"{each.id}: {each}" for each in comparison.drifts if not each.grew), *accept_texts(comparison)],
    )


def accept_command(comparison: Comparison) -> tuple[str, ...]:
    """Return the command that accepts a check's worst failure, or () if none can be accepted."""
    failures = [
        each
        for each in comparison.failures
        if VERDICTS[each.verdict].about_kernel and not VERDICTS[each.verdict].broken
    ]
    if comparison.command != "check" or comparison.old is None or not failures:
        return ()
    sides = [
        f"./{side.location}" if side.location.startswith("-") else side.location
        for side in comparison.sides.values()
    ]
    return ("numdiff", "accept", *sides, "--only", min(failures, key=severity).id, "--reason", "WHY")


def remark_lists(comparison: Comparison) -> dict[str, list[Fact]]:
    """Return what a reader must know besides the failures, by title."""
    texts = {
        "Not covered": not_covered(comparison),
        "Warnings": warnings(comparison),
        "Accepted into old": accept_texts(comparison),
        "Since the first baseline": drift_texts(comparison),
    }
    return {"Waived": waived_facts(comparison)} | {
        title: list(map(Fact, each)) for title, each in texts.items()
    }


def terminal_sections(
    comparison: Comparison, checklist: Checklist, *, everything: bool
) -> Iterator[list[str]]:
    """Yield the sections of a release's terminal report, from the open items to the start of the appendix."""
    few, some = (None, None) if everything else (FACTS, _WORST)
    opened = open_items(comparison, checklist)
    yield _section(
        "open items", [line for each in opened for line in _open_lines(comparison, each, everything)]
    )
    yield _section("instead of a fix", ways_without_a_fix(comparison))
    closed = [
        f"[{_BOXES[state_word(comparison, item)]}] {item.title}: "
        + "not required, as " * (item.state != "ticked")
        + "; ".join(facts(item, few))
        for item in closed_items(checklist)
    ]
    yield _section("other items" if opened else "items", closed)
    for title, said in remark_lists(comparison).items():
        yield _section(title.lower(), cut(list(map(str, said)), some))
    signed = [
        f"{'' if number else label:<11} {text}"
        for label, texts in sign_off(comparison, checklist).items()
        for number, text in enumerate(texts)
    ]
    yield _section("sign-off", signed)
    cases = [
        (f"{each.verdict} {each.id}: {worst_text(each)}", f"  {command_for(comparison, each)}")
        for each in worst(comparison)
    ]
    yield _section("appendix: worst cases", [line for lines in cases for line in lines])


def _open_lines(comparison: Comparison, opened: OpenItem, everything: bool) -> Iterator[str]:
    item = opened.item
    yield f"[ ] {state_word(comparison, item)}  {item.title}: {item.why}"
    yield from (f"      {fact}" for fact in (opened.evidence if everything else opened.brief))
    if opened.left_out and not everything:
        yield f"      ... and {opened.left_out:,} more (--all)"
    if opened.explain:
        yield f"      evidence: {opened.explain}"
    yield f"      next: {opened.advice}"
    if opened.fix:
        yield f"      {COMMAND_LABEL}: {opened.fix}"


def _section(title: str, lines: Sequence[str]) -> list[str]:
    return [title, *(f"  {line}" for line in lines)] if lines else []


def json_fields(comparison: Comparison) -> dict[str, Any]:
    """Return the JSON report's fields about waivers, accepted changes and the checklist."""
    accepts = comparison.old.manifest.accepts if comparison.old else []
    checklist = comparison.checklist
    return {
        "waivers": [
            {"name": use.name, "state": use.state, "waived": use.waived, "refused": use.refused}
            | asdict(use.waiver)
            | {"expires": use.waiver.expires.isoformat()}
            for use in comparison.waivers
        ],
        "accepts": [
            {"time": each.time, "reason": each.reason, "source": each.source, "changes": len(each.changes)}
            for each in accepts
        ],
        "drift": [asdict(each) for each in comparison.drifts],
        "checklist": checklist and asdict(checklist),
    }
