"""Finding the one finding that a user's id or glob means, for ``numdiff explain``."""

from collections.abc import Iterator
from difflib import get_close_matches

from numdiff.errors import NumdiffError
from numdiff.judge.results import Comparison, Finding
from numdiff.snapshot.ids import case_identity, id_matches, join_id
from numdiff.snapshot.manifest import RECORDING, ids_below, leaf_names, runs_of
from numdiff.snapshot.reader import Snapshot

_SEARCHED = 300  # Ids that difflib sees: those with the most parts in common.


def resolve_id(wanted: str, snapshots: list[Snapshot]) -> tuple[str, tuple[str, ...]]:
    """Return the id as it is stored, whatever the order of its axes, and the filter to judge it with."""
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
    """Yield each id, with the narrowest filter under which it is judged."""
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


def pick_finding(comparison: Comparison, wanted: str) -> Finding:
    """Return the finding with that id. Failing that, return the one above it, the only one below, or the only
    failure.
    """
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
    listed = "".join(f"\n  {each.verdict:<9} {each.id}" for each in (failing or below)[:5])
    raise NumdiffError(f"{wanted!r} names {len(below):,} findings: give one id, such as{listed}")
