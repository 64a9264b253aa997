"""From two opened snapshots to a ``Comparison``."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from numdiff.judge.batches import Judge, judge_here
from numdiff.judge.cases import CasePair
from numdiff.judge.comparison import Comparison
from numdiff.judge.environment import differences
from numdiff.judge.jobs import Progress
from numdiff.judge.launches import with_first_kernel
from numdiff.judge.policy import Policy, changed_kernel_rules, idle_kernel_rules, idle_rules, rulebook
from numdiff.judge.recordings import with_recorded_findings
from numdiff.judge.references import check_given
from numdiff.judge.selection import require_matches
from numdiff.snapshot.ids import case_identity
from numdiff.snapshot.manifest import Case
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.recordings import RECORDING


def compare_snapshots(
    old: Snapshot,
    new: Snapshot,
    policy: Policy,
    *,
    reference: Snapshot | None = None,
    progress: Progress | None = None,
    trust_digests: bool = False,
    judge: Judge = judge_here,
) -> Comparison:
    require_matches(policy.only, [old, new])
    warnings = [
        *idle_rules(policy, [old, new], "compare"),
        *idle_kernel_rules(old),
        *changed_kernel_rules(old, new),
    ]
    warnings += check_given(reference, old) if reference else []
    cases = list(case_pairs(old, new, policy, reference))
    same_capture = old.manifest.id is not None and old.manifest.id == new.manifest.id
    comparison = Comparison(
        "compare",
        old,
        new,
        [],
        environment=differences(old, new, ((each.old, each.new) for each in cases if each.old and each.new)),
        only=policy.only,
        notes=("old and new are copies of one capture",) if same_capture else (),
        warnings=tuple(warnings),
    )
    kinds = {old.manifest.kind, new.manifest.kind}
    if RECORDING in kinds:
        if trust_digests or judge is not judge_here:
            unused = "--ray and --trust-digests do not apply to recordings: all was read, on this machine"
            comparison = replace(comparison, notes=(*comparison.notes, unused))
        return with_recorded_findings(comparison, cases, progress)
    judged = judge(cases, trust_digests=trust_digests, progress=progress)
    results = judged.results
    comparison = replace(
        comparison,
        findings=[finding for result in results for finding in result.findings],
        notes=(*comparison.notes, *judged.notes, *([judged.trust_note] if trust_digests else [])),
        same_inputs=sum(result.same_inputs for result in results),
    )
    return with_first_kernel(comparison) if kinds == {"inductor"} else comparison


def case_pairs(
    old: Snapshot, new: Snapshot, policy: Policy, reference: Snapshot | None = None
) -> Iterator[CasePair]:
    """Old's cases in their order, then those that only new has. Old's rules apply to all of them."""
    olds, news, given = _by_identity(old), _by_identity(new), _by_identity(reference) if reference else {}
    rules = cache(partial(rulebook, policy, old, command="compare"))
    for identity, case in {**olds, **news}.items():
        source = (reference, given.get(identity)) if reference else None
        yield CasePair(
            olds.get(identity), news.get(identity), (old, new), rules(case.kernel), policy.only, source
        )


def _by_identity(snapshot: Snapshot) -> dict[str, Case]:
    return {case_identity(case.kernel, case.key): case for case in snapshot.manifest.cases}
