"""Verifying the results that only new has, so that a wrong one cannot slip into a release or a baseline."""

from collections.abc import Collection
from dataclasses import replace

from numdiff.judge.modes.verify import verify_snapshot
from numdiff.judge.policy.rules import Policy
from numdiff.judge.results import Finding
from numdiff.snapshot.reader import Snapshot


def wrong_additions(new: Snapshot, ids: Collection[str], policy: Policy) -> list[str]:
    """Return a sentence for each of these results of new whose values ``verify`` fails."""
    if not ids or new.manifest.kind != "capture":
        return []
    wanted = set(ids)
    others: dict[str, list[Finding]] = {
        case.id: []
        for case in new.manifest.cases
        if wanted.isdisjoint(
            str(case.run_id(backend).leaf(name))
            for backend, run in case.backends.items()
            for name in run.tensors
        )
    }
    failures = verify_snapshot(new, replace(policy, only=()), known=others).failures
    return [
        f"{each.id}: {each.reason}" for each in failures if each.id in wanted and "values" in each.problems
    ]
