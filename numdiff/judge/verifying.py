"""From one opened snapshot to a ``Comparison`` of each backend with the reference."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

from numdiff.errors import NumdiffError, unknown
from numdiff.judge.comparison import Comparison
from numdiff.judge.finding import UNCOVERED, Finding, Outcome
from numdiff.judge.jobs import Job, Progress, finish, together
from numdiff.judge.policy import Policy, Rulebook, idle_kernel_rules, idle_rules, rulebook
from numdiff.judge.references import damaged_references
from numdiff.judge.runs import Place, View, skipped_backward, stop_text
from numdiff.judge.selection import ids_below, leaf_names, require_matches, selects
from numdiff.judge.soundness import damaged_inputs, unlisted_tensors
from numdiff.judge.yardstick import EAGER, Trial, standing, verify_other, verify_yardstick
from numdiff.rule import Rule
from numdiff.snapshot.ids import MUTATED, role
from numdiff.snapshot.manifest import Case, Run
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.recordings import RECORDING

_OUTCOMES: dict[bool | None, Outcome] = {True: "pass", False: "fail", None: "cannot verify"}


def verify_snapshot(
    snapshot: Snapshot,
    policy: Policy,
    *,
    against: str | None = None,
    max_rel_error: float | None = None,
    progress: Progress | None = None,
    known: Mapping[str, list[Finding]] | None = None,
) -> Comparison:
    """``known`` has the findings, by case id, that a capture reached on the device under the same policy."""
    _check_request(snapshot, against, max_rel_error)
    require_matches(policy.only, [snapshot])
    rules = cache(lambda kernel: _for_verify(rulebook(policy, snapshot, kernel, command="verify")))
    known = known or {}
    trials = (
        Trial(snapshot, case, _yardstick(snapshot, case, against), rules(case.kernel), max_rel_error)
        for case in snapshot.manifest.cases
        if case.id not in known
    )
    judged = iter(finish(together(verify_case(trial, policy.only) for trial in trials), progress))
    by_case = [known[case.id] if case.id in known else next(judged) for case in snapshot.manifest.cases]
    return Comparison(
        "verify",
        None,
        snapshot,
        [finding for findings in by_case for finding in findings],
        only=policy.only,
        notes=tuple(_stand_ins(snapshot, against, policy.only)),
        warnings=(*idle_rules(policy, [snapshot], "verify"), *idle_kernel_rules(snapshot)),
    )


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
    """``exact`` and ``ulps`` speak of two captures of one backend. No backend has a float64 reference's bits."""
    tolerances = tuple(
        replace(each, rule=replace(each.rule or Rule(), exact=False, ulps=None)) for each in rules.tolerances
    )
    return replace(rules, tolerances=tolerances)


def _yardstick(snapshot: Snapshot, case: Case, against: str | None) -> str:
    info = snapshot.manifest.kernels.get(case.kernel)
    choices = (against, EAGER, *(info.backends if info else ()), *case.backends)
    return next((backend for backend in choices if backend is not None and backend in case.backends), "")


def _stand_ins(snapshot: Snapshot, against: str | None, only: tuple[str, ...]) -> Iterator[str]:
    lacking = (
        case for case in snapshot.manifest.cases if against and case.backends and against not in case.backends
    )
    counts = Counter(
        _yardstick(snapshot, case, against) for case in lacking if selects(only, ids_below(case))
    )
    for backend, count in counts.items():
        yield f"{backend} is the yardstick in {count:,} case{'s' * (count > 1)} without {against}"


def verify_case(trial: Trial, only: tuple[str, ...] = ()) -> Job[list[Finding]]:
    case = trial.case
    if not selects(only, ids_below(case)):
        return []
    whole = _stopped(Place.of(case), "the case", case.inputs)
    if whole or not case.backends:
        findings = [whole or Place.of(case).finding(None, UNCOVERED, "no backend ran")]
    else:
        added = unlisted_tensors([(trial.snapshot, case)], ["inputs", "reference", *case.backends])
        findings = [*damaged_inputs(trial.snapshot, case), *damaged_references(case, [trial.reference])]
        findings += yield from _verify_backends(trial, only)
        findings += added
    return [replace(each, outcome=each.outcome or _OUTCOMES[each.passed]) for each in findings]


def _verify_backends(trial: Trial, only: tuple[str, ...]) -> Job[list[Finding]]:
    names = _names(trial.view(trial.yardstick), trial.reference, mutations=False)
    standings = dict(zip(names, (yield from together(standing(trial, name) for name in names)), strict=True))
    findings: list[Finding] = []
    for backend, run in trial.case.backends.items():
        place, is_yardstick = Place.of(trial.case, backend), backend == trial.yardstick
        expected = trial.reference if is_yardstick else trial.view(trial.yardstick)
        made = _names(trial.view(backend), expected, mutations=not is_yardstick)
        chosen = [name for name in made if place.is_selected(only, [name])]
        if place.is_selected(only, [*made, *names]):
            findings += _about_run(trial, place, run, made)
        if is_yardstick:
            findings += [verify_yardstick(trial, name, standings[name]) for name in chosen]
        else:
            jobs = (verify_other(trial, backend, name, standings.get(name)) for name in chosen)
            findings += yield from together(jobs)
    return findings


def _names(own: View, expected: View, *, mutations: bool) -> list[str]:
    """Its own leaves, and those that it should have made."""
    lacking = [
        name
        for name in leaf_names(expected.run)
        if name not in own and not own.stopped_before(name) and (mutations or role(name) != MUTATED)
    ]
    return leaf_names(own.run) + lacking


def _about_run(trial: Trial, place: Place, run: Run, names: list[str]) -> Iterator[Finding]:
    finding = _stopped(place, place.backend or "", run)
    if finding is None and (skipped := skipped_backward(run)):
        yield place.finding(None, UNCOVERED, skipped)
    if finding and _ignores_all(trial, place):
        yield replace(finding, verdict=UNCOVERED, problems=(), reason=f"ignored: {finding.reason}")
    elif finding or not names:
        yield finding or place.finding(None, UNCOVERED, "it has no results")


def _ignores_all(trial: Trial, place: Place) -> bool:
    """Whether the rules ignore every leaf that any run of the case made."""
    runs = [trial.reference.run, *trial.case.backends.values()]
    dtypes = {name: entry.dtype for run in runs for name, entry in run.tensors.items()} or {"": ""}
    rules = (trial.rules.tolerance(place.id(name), dtype).rule for name, dtype in dtypes.items())
    return all(rule is not None and rule.ignore for rule in rules)


def _stopped(place: Place, label: str, run: Run) -> Finding | None:
    reason = stop_text(label, run)
    return place.finding(None, "error" if run.failure else UNCOVERED, reason) if reason else None
