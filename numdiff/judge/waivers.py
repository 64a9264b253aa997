"""Applying the policy's waivers to a comparison's failures."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from datetime import date, datetime, timezone

from numdiff.errors import DamagedError
from numdiff.judge.measure import arrays_behind
from numdiff.judge.policy.rules import Policy
from numdiff.judge.policy.waiver import Waiver, WaiverState, WaiverUse
from numdiff.judge.results import Comparison, Finding, with_notes, with_warnings
from numdiff.judge.tolerance.assessment import ArrayPair, Assessment
from numdiff.judge.tolerance.values import assess
from numdiff.rule import Rule
from numdiff.snapshot.ids import id_matches, selects


def with_waivers(comparison: Comparison, policy: Policy, *, on: date | None = None) -> Comparison:
    """Return the comparison with each failure waived that a waiver covers. If several do, the last one is used."""
    on = on or datetime.now(timezone.utc).date()
    waivers = dict(_in_scope(comparison, policy))
    if not waivers:
        return comparison
    waived: dict[str, list[str]] = defaultdict(list)
    refused: dict[str, list[str]] = defaultdict(list)
    findings = []
    for finding in comparison.findings:
        objections = (
            _objections_by_waiver(comparison, finding, waivers, on) if finding.passed is False else {}
        )
        holding = [name for name, objection in objections.items() if objection is None]
        for name in holding[-1:]:
            waived[name].append(finding.id)
            finding = _waive(finding, name, waivers[name])
        for name in () if holding else objections:
            refused[name].append(finding.id)
            finding = with_warnings(finding, [f"not waived by {name}: {objections[name]}"])
        findings.append(finding)
    uses = tuple(_waiver_use(name, each, waived[name], refused[name], on) for name, each in waivers.items())
    return _with_findings(
        replace(comparison, waivers=uses, warnings=(*comparison.warnings, *_unused_warnings(uses, findings))),
        findings,
    )


def _in_scope(comparison: Comparison, policy: Policy) -> Iterator[tuple[str, Waiver]]:
    """Yield the waivers for this command, by name. Skip those whose findings ``--only`` left out."""
    for number, waiver in enumerate(policy.waivers, 1):
        seen = not comparison.only or any(_matches(waiver, each) for each in comparison.findings)
        if seen and waiver.command in (None, comparison.command):
            yield ", ".join(filter(None, (policy.path, f"waiver {number}"))), waiver


def _matches(waiver: Waiver, finding: Finding) -> bool:
    """Return whether a waiver names the finding. A joined tensor's id may be given with or without its rank."""
    return selects([waiver.match], [finding.id, str(finding.origin)])


def _objections_by_waiver(
    comparison: Comparison, finding: Finding, waivers: dict[str, Waiver], on: date
) -> dict[str, str | None]:
    """Return, for each waiver that matches the finding, why it does not hold, or None if it does."""
    names = [name for name, waiver in waivers.items() if _matches(waiver, finding)]
    runs = _assessments(comparison, finding) if names else []
    return {name: next(_objections(waivers[name], finding, runs, on), None) for name in names}


def _with_findings(comparison: Comparison, findings: list[Finding]) -> Comparison:
    """Put the findings in. One that failed downstream of a waived finding becomes a failure in its own right."""
    waived = {each.id for each in findings if each.verdict == "waived"}
    findings = [replace(each, follows=None) if each.follows in waived else each for each in findings]
    first = comparison.first_divergence
    if first in waived:
        first = next((each.id for each in findings if each.passed is False), None)
    return replace(comparison, findings=findings, first_divergence=first)


def _unused_warnings(uses: tuple[WaiverUse, ...], findings: list[Finding]) -> Iterator[str]:
    for use in uses:
        if not use.waived and not use.refused:
            ended = f", and expired on {use.waiver.expires}" if use.state == "expired" else ""
            below = f"{use.waiver.match.removesuffix('/')}/*"
            meant = any(each.passed is False and id_matches(below, each.id) for each in findings)
            advice = f"a glob must match a whole id, so try {below!r}" if meant else "remove it"
            yield f"{use.name} (match {use.waiver.match!r}) is unused{ended}: {advice}"


def _waive(finding: Finding, name: str, waiver: Waiver) -> Finding:
    """Return the finding as waived. It keeps its problems, its reason and its figures."""
    owner = f" (owner: {waiver.owner})" if waiver.owner else ""
    finding = with_notes(finding, [f"waived by {name} until {waiver.expires}{owner}: {waiver.reason}"])
    return replace(finding, verdict="waived", outcome=finding.outcome and "pass")


def _waiver_use(name: str, waiver: Waiver, waived: list[str], refused: list[str], on: date) -> WaiverUse:
    state: WaiverState = (
        "expired" if waiver.expires < on else "exceeded" if refused else "used" if waived else "unused"
    )
    return WaiverUse(name, waiver, state, tuple(waived), tuple(refused))


def _assessments(comparison: Comparison, finding: Finding) -> list[Assessment | None]:
    """Return the figures of each of new's runs, since a finding has those of only one. None stands for unknown."""
    name, new = finding.name, comparison.new.run(finding.origin)
    if name is None or finding.assessment is None:
        return [finding.assessment]
    try:
        runs = [new.tensor(name), *repeats] if (repeats := new.repeats(name)) else []
    except DamagedError:
        return [finding.assessment, None]
    others = []
    if runs and finding.values_fail and (pair := arrays_behind(comparison, finding)):
        rule = replace(pair.rule or Rule(), atol=0)
        fitting = (each.array for each in runs if each.indices is None and each.array.shape == pair.old.shape)
        others = assess([ArrayPair(pair.old, array, rule=rule) for array in fitting])
    unknown = name in new.run.varying or len(others) < len(runs)
    return [finding.assessment, *others, *([None] if unknown else [])]


def _objections(waiver: Waiver, finding: Finding, runs: list[Assessment | None], on: date) -> Iterator[str]:
    if waiver.expires < on:
        yield f"it expired on {waiver.expires}"
    if others := [problem for problem in finding.problems if problem not in waiver.problems]:
        yield f"it covers {', '.join(waiver.problems)}, but not {', '.join(others)}"
    for run in runs:
        if run is not None and run.nonfinite > waiver.max_nonfinite:
            yield f"its bound is exceeded: {run.nonfinite:,} NaN or infinities, max_nonfinite {waiver.max_nonfinite:,}"
        if run is None or run.max_abs_error is None:
            if not waiver.unmeasured:
                yield "the error could not be measured, and it does not say unmeasured = true"
        elif not waiver.bounds:
            yield "it has no bound on the error"
        else:
            yield from _past_bounds(waiver, run)


def _past_bounds(waiver: Waiver, run: Assessment) -> Iterator[str]:
    for name, bound in waiver.bounds.items():
        found = _figure(name, run)
        if not (found >= bound if name == "min_sqnr" else found <= bound):  # So that NaN is never within it.
            yield f"its bound is exceeded: {name} is {bound:g}, and the finding has {found:.4g}"


def _figure(name: str, run: Assessment) -> float:
    if run.max_abs_error == 0 and name != "max_ulp_error":
        return math.inf if name == "min_sqnr" else 0
    # A report's relative error leaves out the elements where old is 0, which a bound must not.
    if name == "max_rel_error" and run.rtol_to_pass is None:
        return math.inf
    found = run.sqnr_db if name == "min_sqnr" else getattr(run, name)
    return math.nan if found is None else found
