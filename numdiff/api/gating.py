"""The release gate from Python."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from numdiff.api.snapshots import Location, Maps, ProgressReport, policy_of
from numdiff.formats.opening import open_pair, open_snapshot
from numdiff.judge.modes.compare import compare_snapshots
from numdiff.judge.policy.rules import Policy, flags_rule, with_pairing
from numdiff.judge.results import Comparison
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
    strict: bool = False,
    allow_inconclusive: bool = False,
    map: Maps = (),
    allow_dtype_change: bool = False,
    progress: ProgressReport | None = None,
) -> Comparison:
    """As ``compare``, with the release checklist. The result passes only if every required item is ticked.

    >>> result = numdiff.release("snapshots/v1", "snapshots/v2")
    >>> [item.key for item in result.checklist.open_items]
    ['upgrade']
    """
    from numdiff.gate.checklist import fill_checklist

    settings = policy_of(
        policy,
        flags_rule(rtol=rtol, atol=atol, exact=exact),
        only,
        strict=strict,
        allow_inconclusive=allow_inconclusive,
    )
    settings = with_pairing(settings, map, allow_dtype_change=allow_dtype_change)
    comparison = compare_snapshots(*open_pair(old, new), settings, progress=progress)
    checklist = fill_checklist(comparison, settings)
    return replace(comparison, command="release", checklist=checklist)


def judge_check(
    baseline: Snapshot,
    capture: Location,
    policy: Policy,
    *,
    warnings: Sequence[str],
    progress: ProgressReport | None,
) -> Comparison:
    """The judging half of ``numdiff check``."""
    found = compare_snapshots(baseline, open_snapshot(capture), policy, progress=progress)
    return replace(found, command="check", warnings=(*warnings, *found.warnings))
