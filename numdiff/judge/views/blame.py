"""Saying which ranks a finding about a joined tensor concerns, and finding replicas that disagree."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from numdiff.errors import DamagedError
from numdiff.judge.results import Comparison, Finding, make_finding, with_notes, with_warnings
from numdiff.judge.views.joining import Match, Whole
from numdiff.judge.views.layouts import REPLICATE, errors_by_owner, grid_of, lines
from numdiff.judge.views.ranks import Joiner, RankedCalls, ranks_text
from numdiff.snapshot.ids import PARAM, TensorId, role

_AT_FAULT = 1 / 4  # A rank is named if its error is at least this share of the largest.
_NO_LAYOUT = "no way of joining the ranks' parts gives both sides one shape"


def name_ranks(comparison: Comparison, joiner: Joiner) -> Comparison:
    """Return the comparison with the ranks at fault in each failure's reason, and the first of them in its id."""
    findings = [_with_ranks(each, joiner) for each in comparison.findings]
    ids = {was.id: now.id for was, now in zip(comparison.findings, findings, strict=True)}
    first = comparison.first_divergence
    return replace(
        comparison,
        findings=[
            replace(each, follows=ids[each.follows]) if each.follows in ids else each for each in findings
        ],
        first_divergence=first and ids.get(first, first),
    )


def _with_ranks(finding: Finding, joiner: Joiner) -> Finding:
    match = joiner.matches.get(finding.origin)
    if match is None:
        return with_notes(finding, [_NO_LAYOUT] * (finding.origin in joiner.unmatched))
    label, whole = _suspect(match)
    if finding.passed is not False:
        return with_warnings(finding, [f"{label}'s replicas differ"] * whole.replicas_differ)
    ranks = sorted(whole.parts.entries)
    with suppress(DamagedError):
        ranks = _ranks_at_fault(match, whole) or ranks
    if whole.replicas_differ:
        where = f"{label}'s replicas disagree; on {ranks_text(ranks)}"
    else:
        where = f"{'in the sum over' if whole.layout.has_terms else 'on'} {label}'s {ranks_text(ranks)}"
    reason = f"{where}: {finding.reason}" if finding.reason else where
    finding = replace(finding, reason=reason, in_shards=not set(whole.layout.taken.flat) <= set(ranks))
    if whole.layout.has_terms:  # Any of the terms may be the wrong one.
        return finding
    return replace(finding, id=str(finding.origin._replace(key=f"rank={ranks[0]},{finding.key}")))


def _suspect(match: Match) -> tuple[str, Whole]:
    """Return the side whose ranks are to be named, with its label. That is new, unless only old has ranks or replicas
    that differ.
    """
    sides = ("new", match.new), ("old", match.old)
    return max(sides, key=lambda side: (side[1].replicas_differ, len(side[1].parts.entries) > 1))


def _ranks_at_fault(match: Match, whole: Whole) -> list[int]:
    errors = errors_by_owner(match.old.array, match.new.array, whole.layout.owners(whole.parts.arrays))
    owners = [owner for owner, error in errors.items() if error >= _AT_FAULT * max(errors.values())]
    return sorted({rank for each in owners for rank in whole.layout.sharing_with(each, whole.parts.contents)})


def check_replicas(comparison: Comparison, calls: RankedCalls) -> Comparison:
    """Return a rank-by-rank comparison with a remark on each ``DTensor`` whose replicas differ in new.

    Old may have the same fault, so holding each rank to old's does not show it. Replicas of a weight must be equal.
    """
    remarks = {
        id._replace(key=calls.calls[id.kernel, id.key][rank].key): (
            f"new's replicas disagree: rank {rank} differs from rank {other}"
        )
        for id, rank, other in _differing_replicas(calls)
    }
    findings = [with_warnings(each, filter(None, [remarks.get(each.origin)])) for each in comparison.findings]
    judged = {each.origin for each in findings}
    findings += [
        make_finding(origin, "values", said)
        for origin, said in remarks.items()
        if role(origin.name or "") == PARAM
        and origin not in judged
        and origin.is_selected(comparison.only, ())
    ]
    first = next((each.id for each in findings if each.passed is False), None)
    return replace(comparison, findings=findings, first_divergence=first)


def _differing_replicas(calls: RankedCalls) -> Iterator[tuple[TensorId, int, int]]:
    """Yield each tensor that is declared to be replicated, with a rank that differs and the first of its group."""
    for id in calls.all_tensor_ids():
        entries = calls.entries(id)
        placements = {rank: each.placement for rank, each in entries.items() if each.placement}
        if not placements or (grid := grid_of(placements)) is None:
            continue
        for at, axis in enumerate(next(iter(placements.values())).axes, 1):
            for first, *others in lines(grid, at) if axis.kind == REPLICATE else ():
                yield from (
                    (id, rank, first) for rank in others if entries[rank].digest != entries[first].digest
                )
