"""One finding, picked by its id, with its values even if it passes."""

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches

from numdiff.diagnosis.origins import Origins
from numdiff.errors import DamagedError, NumdiffError
from numdiff.judge.assessment import Pair
from numdiff.judge.comparison import Comparison
from numdiff.judge.finding import Finding
from numdiff.judge.layouts import Stored, align, shape_mismatch
from numdiff.judge.ordering import sorted_rows
from numdiff.judge.runs import View, is_empty
from numdiff.judge.selection import id_matches, ids_below, leaf_names
from numdiff.snapshot.ids import case_identity, join_id
from numdiff.snapshot.manifest import runs_of
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.recordings import RECORDING

_LISTED = 5
_SEARCHED = 300  # Ids that difflib sees: those with the most parts in common.


@dataclass(frozen=True)
class Sides:
    """The runs behind a finding. In ``verify``, old is the yardstick or the reference."""

    old: View | None
    new: View | None
    reference: View | None


def resolve(wanted: str, snapshots: list[Snapshot]) -> tuple[str, tuple[str, ...]]:
    """The id or glob as it is stored, whatever the order of its axes; and the filter to judge it with."""
    scopes = {id: scope for snapshot in snapshots for id, scope in _ids(snapshot) if id}
    found = (
        wanted
        if wanted in scopes
        else next((id for id in scopes if _identity(id) == _identity(wanted)), None)
    )
    if found is None and not any(id_matches(wanted, id) for id in scopes):
        raise _no_such_id(wanted, list(scopes))
    # What a module's result follows from shows only beside all the others.
    whole = snapshots[0].manifest.kind == RECORDING
    return found or wanted, () if whole else (scopes[found] if found else wanted,)


def _ids(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    """Each id, with the narrowest filter under which it is judged."""
    for case in snapshot.manifest.cases:
        yield from ((id, id) for id in ids_below(case))
        for label, run in runs_of(case):
            names = () if label in case.backends else leaf_names(run)
            yield from ((join_id(case.id, label, name), case.id) for name in names)


def _no_such_id(wanted: str, ids: list[str]) -> NumdiffError:
    if len(ids) > _SEARCHED:
        pieces = {wanted[start : start + 4] for start in range(min(len(wanted), 100))}
        ids = sorted(ids, key=lambda id: -sum(piece in id for piece in pieces))[:_SEARCHED]
    nearest = get_close_matches(wanted[:1000], ids, n=1, cutoff=0)
    return NumdiffError(
        f"no tensor has the id {wanted!r}" + "".join(f": the nearest is {id!r}" for id in nearest)
    )


def _identity(id: str) -> list[str]:
    return [case_identity("", part) for part in id.strip().split("/")]


def pick(comparison: Comparison, wanted: str) -> Finding:
    """The finding with that id; or the one that covers it, or the only one below it, or the only one failing."""
    findings = comparison.findings
    exact = [each for each in findings if each.id == wanted]
    above = [each for each in findings if each.name is None and wanted.startswith(f"{each.id}/")]
    below = [each for each in findings if id_matches(wanted, each.id)]
    failing = [each for each in below if each.passed is False]
    for candidates in (exact[:1], above[-1:], below, failing):
        if len(candidates) == 1:
            return candidates[0]
    if not below and len(findings) == 1 and findings[0].name is None:
        return findings[0]  # The glob picks a tensor of a run that stopped.
    if not below:
        raise NumdiffError(f"nothing was judged under the id {wanted!r}")
    listed = "".join(f"\n  {each.verdict:<9} {each.id}" for each in (failing or below)[:_LISTED])
    raise NumdiffError(f"{wanted!r} names {len(below):,} findings: give one id, such as{listed}")


def sides_of(comparison: Comparison, finding: Finding) -> Sides:
    first = comparison.old or comparison.new
    case, new = Origins(first).case(finding), Origins(comparison.new).run(finding)
    reference = View(first, case.reference, "reference") if case and case.reference else None
    old = dict(runs_of(case)).get(finding.against or finding.backend or "") if case else None
    own = View(comparison.new, new, "new") if new else None
    if comparison.old is None and finding.against in (None, "reference"):
        return Sides(reference, own, None)
    return Sides(View(first, old, "old") if old else None, own, reference)


def pair_of(comparison: Comparison, finding: Finding) -> Pair | None:
    """None unless both sides hold a tensor of one shape, with elements."""
    pair = finding.pair or (_reread(comparison, finding) if finding.assessment else None)
    rule = finding.tolerance.rule if finding.tolerance else None
    if pair and rule and rule.unordered:
        return Pair(
            sorted_rows(pair.old), sorted_rows(pair.new), pair.reference and sorted_rows(pair.reference)
        )
    return pair if pair and pair.old.size else None


def _reread(comparison: Comparison, finding: Finding) -> Pair | None:
    sides = sides_of(comparison, finding)
    old, new, reference = (_tensor(view, finding.name) for view in (sides.old, sides.new, sides.reference))
    if old is None or new is None or shape_mismatch(old, new) or is_empty(old):
        return None
    tensors = align([old, new, *([reference] if reference and not shape_mismatch(old, reference) else [])])
    return Pair(tensors[0].array, tensors[1].array, tensors[2].array if tensors[2:] else None)


def _tensor(view: View | None, name: str | None) -> Stored | None:
    try:
        return view.tensor(name) if view and name is not None and name in view.run.tensors else None
    except DamagedError:
        return None
