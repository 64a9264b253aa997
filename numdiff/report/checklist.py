"""The gate in words, for any report to lay out: the checklist, waivers, accepted changes and gaps."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from numdiff.judge.policy.waiver import WaiverUse
from numdiff.judge.results import Checklist, ChecklistItem, Comparison, Finding
from numdiff.judge.verdicts import VERDICTS
from numdiff.report import overview
from numdiff.snapshot.manifest import leaf_names
from numdiff.text import counted, cut, figure, percent, shell_line, truncate

MARKS = {"ticked": "[x]", "failed": "[ ] FAILED", "unproven": "[ ] NO EVIDENCE", "not required": "[-]"}
WORST = 5

_FACTS = 3
_ON_PAGE = 200


def facts(item: ChecklistItem, limit: int | None = _FACTS) -> list[str]:
    return cut(item.evidence, limit, more="and {:,} more")


def waiver_text(use: WaiverUse) -> str:
    waiver = use.waiver
    terms = [f"{name} {bound:g}" for name, bound in waiver.bounds.items()]
    terms += [f"max_nonfinite {waiver.max_nonfinite}"] * bool(waiver.max_nonfinite) + [
        "unmeasured"
    ] * waiver.unmeasured
    counts = [f"waives {counted(len(use.waived), 'finding')}"] * bool(use.waived)
    counts += [f"{len(use.refused):,} still failing"] * bool(use.refused)
    said = f"{use.name} ({waiver.match}; {', '.join(waiver.problems)}; {', '.join(terms)}; until {waiver.expires})"
    return f"{said}: {waiver.reason}" + (f" [{', '.join(counts)}]" if counts else "")


def waived_text(finding: Finding) -> str:
    error = finding.assessment and finding.assessment.max_abs_error
    return f"{finding.id}: {', '.join(finding.problems)}" + (f", max error {figure(error)}" if error else "")


def not_covered(comparison: Comparison) -> list[str]:
    """What a release's filter left out, what was uncovered, and what only new has and so was held to nothing."""
    uncovered = overview.grouped(
        comparison.findings, lambda each: [each.reason or ""] * (each.passed is None)
    )
    added = overview.grouped(comparison.findings, lambda each: ["only in new"] * (each.verdict == "added"))
    return [*_left_out(comparison), *(truncate(str(group), 400) for group in (*uncovered, *added))]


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
    return [truncate(said, 400)] * bool(kernels)


def worst(comparison: Comparison, count: int = WORST) -> list[Finding]:
    """Failures, then waived findings, then the passes that came nearest to their limit."""

    def rank(finding: Finding) -> tuple[bool, bool, float]:
        used = finding.assessment.limit_used if finding.assessment else None
        return finding.passed is not False, not finding.problems, -(float("inf") if used is None else used)

    differing = (
        each
        for each in comparison.findings
        if each.problems or (each.assessment and each.assessment.limit_used)
    )
    return sorted(differing, key=rank)[:count]


def worst_text(finding: Finding) -> str:
    measured = finding.assessment
    if measured is None or not measured.max_abs_error:
        return truncate(finding.reason or "", 200)
    used = measured.limit_used or 0
    share = (
        f", {percent(used)} of its limit"
        if 0 < used <= 1
        else f", {used:.3g} times its limit"
        if used
        else ""
    )
    return f"max error {figure(measured.max_abs_error)}{share}"


def command_for(comparison: Comparison, finding: Finding) -> str:
    return shell_line(finding.command or overview.explain_command(comparison, finding))


def accept_texts(comparison: Comparison) -> list[str]:
    """The baseline's history, newest first."""
    accepts = comparison.old.manifest.accepts if comparison.old else []
    return [
        f"{each.time[:10]}, {counted(len(each.changes), 'change')} from {overview.settings_line(each.environment)}: "
        f"{each.reason or 'no reason was given'}"
        for each in reversed(accepts)
    ]


def warnings(comparison: Comparison) -> list[str]:
    """Those that no failure carries."""
    others = [each for each in comparison.findings if each.passed is not False]
    groups = overview.grouped(others, lambda each: each.warnings)
    return [*comparison.incomplete, *comparison.warnings, *(truncate(str(group), 400) for group in groups)]


def remarks(comparison: Comparison) -> Iterator[tuple[str, list[str]]]:
    """In brief, by label, for a report without a checklist."""
    yield "WARNING", [f"{each.id}: {each}" for each in comparison.drifts if each.grew]
    yield "waived", [waived_text(each) for each in comparison.findings if each.verdict == "waived"]
    yield (
        "accepted",
        [*(f"{each.id}: {each}" for each in comparison.drifts if not each.grew), *accept_texts(comparison)],
    )


def accept_command(comparison: Comparison) -> tuple[str, ...]:
    """After a check that fails in a way that can be accepted."""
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
    return ("numdiff", "accept", *sides, "--only", failures[0].id, "--reason", "WHY")


def terminal_sections(
    comparison: Comparison, checklist: Checklist, *, everything: bool
) -> Iterator[list[str]]:
    limit = None if everything else WORST
    yield [line for item in checklist.items for line in _item_lines(item, everything)]
    waived = [f"waived   {waived_text(each)}" for each in comparison.findings if each.verdict == "waived"]
    yield _section(
        "waivers",
        [*(f"{use.state:<8} {waiver_text(use)}" for use in comparison.waivers), *cut(waived, limit)],
        None,
    )
    drifts = [f"{each.id}: {each}" for each in comparison.drifts]
    yield _section("accepted into old", [*cut(accept_texts(comparison), limit), *cut(drifts, limit)], None)
    yield _section("not covered", not_covered(comparison) or ["nothing"], limit)
    cases = [
        (f"{each.verdict} {each.id}: {worst_text(each)}", f"  {command_for(comparison, each)}")
        for each in worst(comparison)
    ]
    yield _section("worst cases", [line for lines in cases for line in lines], None)
    yield _section("digests", [f"{side} {digest}" for side, digest in checklist.digests.items()], None)


def _item_lines(item: ChecklistItem, everything: bool) -> list[str]:
    said = facts(item, None if everything else _FACTS)
    if item.state in ("ticked", "not required"):
        return [f"{MARKS[item.state]} {item.title}: {'; '.join(said)}"]
    return [f"{MARKS[item.state]}  {item.title}", *(f"      {truncate(fact, 400)}" for fact in said)]


def _section(title: str, lines: Sequence[str], limit: int | None) -> list[str]:
    return [title, *(f"  {line}" for line in cut(lines, limit))] if lines else []


def page_content(comparison: Comparison) -> dict[str, Any]:
    """For templates/gate.html."""
    items = comparison.checklist.items if comparison.checklist else ()
    return {
        "limit": _ON_PAGE,
        "unsettled": [
            f"{truncate(str(group), 400)}. To settle it, {advice}."
            for group, advice in overview.unsettled_groups(comparison)
        ],
        "checklist": [(item, facts(item, _ON_PAGE // 10)) for item in items],
        "waivers": [f"{use.state}: {waiver_text(use)}" for use in comparison.waivers],
        "waived": [waived_text(each) for each in comparison.findings if each.verdict == "waived"],
        "accepts": accept_texts(comparison),
        "drifts": [f"{each.id}: {each}" for each in comparison.drifts],
        "not_covered": not_covered(comparison),
        "worst": [(each, worst_text(each), command_for(comparison, each)) for each in worst(comparison)],
    }


def json_fields(comparison: Comparison) -> dict[str, Any]:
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
