"""Verifying one snapshot: each backend's results are held to the float64 reference.

One backend of each case is the *anchor*: ``--against``, or else eager, or else the first. It is held to the measured
noise, or without that to the limit for its dtype. The others are compared with it, so they may be a few times as
wrong as it is.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache

from numdiff.errors import NumdiffError, unknown
from numdiff.judge.modes.verifying.annotation import annotate_case
from numdiff.judge.modes.verifying.case import VerifyCase, align_case
from numdiff.judge.pipeline import byte_counter, judge
from numdiff.judge.policy.rules import Policy, Rulebook, rulebook_for, unused_kernel_rules, unused_rules
from numdiff.judge.results import Comparison, Finding
from numdiff.judge.waivers import with_waivers
from numdiff.rule import Rule
from numdiff.snapshot.calls import left_out_notes
from numdiff.snapshot.ids import EAGER, selects
from numdiff.snapshot.manifest import RECORDING, Case, ids_below
from numdiff.snapshot.reader import Snapshot, require_matches
from numdiff.text import counted


def verify_snapshot(
    snapshot: Snapshot,
    policy: Policy,
    *,
    against: str | None = None,
    max_rel_error: float | None = None,
    progress: Callable[[int, int], None] | None = None,
    known: Mapping[str, list[Finding]] | None = None,
) -> Comparison:
    """Judge every backend of the snapshot under the policy, waivers included.

    ``known`` has the findings, by case id, that a capture already reached on the device under the same policy.
    """
    _check_request(snapshot, against, max_rel_error)
    require_matches(policy.only, [snapshot])
    rules = cache(lambda kernel: _for_verify(rulebook_for(policy, snapshot, kernel, command="verify")))
    by_case = dict(known or {})
    cases = [
        VerifyCase(
            snapshot,
            case,
            _choose_anchor(snapshot, case, against),
            rules(case.kernel),
            policy.only,
            max_rel_error,
        )
        for case in snapshot.manifest.applicable_cases
        if case.id not in by_case and selects(policy.only, ids_below(case))
    ]
    results = judge(cases, align_case, annotate_case, byte_counter(progress, snapshot, snapshot))
    by_case |= {each.case.id: findings for each, findings in zip(cases, results, strict=True)}
    comparison = Comparison(
        "verify",
        None,
        snapshot,
        [finding for case in snapshot.manifest.cases for finding in by_case.get(case.id, ())],
        only=policy.only,
        notes=(*_note_other_anchors(snapshot, against, policy.only), *left_out_notes(snapshot)),
        warnings=(*unused_rules(policy, [snapshot], "verify"), *unused_kernel_rules(snapshot)),
        policy_file=policy.named,
        strictness=policy.strictness,
    )
    return with_waivers(comparison, policy)


def _check_request(snapshot: Snapshot, against: str | None, max_rel_error: float | None) -> None:
    if snapshot.manifest.kind == RECORDING:
        raise NumdiffError(
            f"{snapshot.location} is a recording of a model, so it has no backends to verify: "
            "record again with inputs_from, and compare the two"
        )
    if snapshot.manifest.kind != "capture":
        raise NumdiffError(
            f"{snapshot.location} is not a capture, so it holds no backends and reference to verify: "
            "use 'numdiff compare OLD NEW --reference PATH'"
        )
    backends = {backend: None for case in snapshot.manifest.cases for backend in case.backends}
    if against is not None and against not in backends:
        raise unknown("backend", against, backends)
    if max_rel_error is not None and not 0 < max_rel_error < math.inf:
        raise NumdiffError(f"the largest relative error must be a finite number above 0, not {max_rel_error}")


def _for_verify(rules: Rulebook) -> Rulebook:
    """Drop ``exact`` and ``ulps``, which are meant for two captures of one backend. None has the reference's bits."""
    tolerances = (
        replace(each, rule=replace(each.rule or Rule(), exact=False, ulps=None)) for each in rules.tolerances
    )
    return replace(rules, tolerances=tuple(tolerances))


def _choose_anchor(snapshot: Snapshot, case: Case, against: str | None) -> str:
    info = snapshot.manifest.kernels.get(case.kernel)
    choices = (against, EAGER, *(info.backends if info else ()), *case.backends)
    ran = [backend for backend, run in case.backends.items() if not run.inapplicable]
    return next((backend for backend in choices if backend is not None and backend in ran), "")


def _note_other_anchors(snapshot: Snapshot, against: str | None, only: tuple[str, ...]) -> Iterator[str]:
    lacking = (
        case
        for case in snapshot.manifest.applicable_cases
        if against and case.backends and against not in case.backends
    )
    counts = Counter(
        _choose_anchor(snapshot, case, against) for case in lacking if selects(only, ids_below(case))
    )
    for backend, count in counts.items():
        yield f"{backend} takes the place of {against} in {counted(count, 'case')} without it"
