"""The release gate from Python."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from numdiff.api.snapshots import Location, Progress, judged, policy_of
from numdiff.formats.opening import open_pair, open_snapshot
from numdiff.judge.comparison import Comparison
from numdiff.judge.policy import Policy, flags_rule
from numdiff.rule import Rule
from numdiff.snapshot.reader import Snapshot


def release(
    old: Location,
    new: Location,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    exact: bool = False,
    only: str | Iterable[str] = (),
    policy: Location | Sequence[Rule] | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """As ``compare``, with the release checklist. The result passes only if every required item is ticked.

    >>> result = numdiff.release("snapshots/v1", "snapshots/v2")
    >>> [item.title for item in result.checklist.open_items]
    ['The expected upgrade happened']
    """
    from numdiff.gate.checklist import fill_in

    settings = policy_of(policy, flags_rule(rtol=rtol, atol=atol, exact=exact), only)
    comparison = judged(*open_pair(old, new), settings, progress=progress)
    checklist = fill_in(comparison, settings)
    return replace(comparison, command="release", checklist=checklist)


def checked(
    baseline: Snapshot,
    capture: Location,
    policy: Policy,
    *,
    warnings: Sequence[str],
    progress: Progress | None,
) -> Comparison:
    """The judging half of ``numdiff check``."""
    found = judged(baseline, open_snapshot(capture), policy, progress=progress)
    return replace(found, command="check", warnings=(*warnings, *found.warnings))
