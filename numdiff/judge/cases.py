"""Judging one case: which of its runs and leaves can be compared, and what is said of the others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from numdiff.errors import DamagedError
from numdiff.judge.finding import UNCOVERED, Finding, remarked
from numdiff.judge.inputs import Inputs, changed_outputs, compare_inputs, inputs_finding
from numdiff.judge.jobs import Job, together
from numdiff.judge.leaves import ignored_text, judge_leaf
from numdiff.judge.policy import Rulebook
from numdiff.judge.references import damaged_references, reference_of
from numdiff.judge.remarks import unwritten_text
from numdiff.judge.runs import STAGES, Place, RunPair, View, failure_text, skipped_backward, stop_text
from numdiff.judge.selection import leaf_names, selects
from numdiff.judge.soundness import unlisted_tensors
from numdiff.snapshot.ids import GRAD, MUTATED, UPSTREAM, role
from numdiff.snapshot.manifest import Case, Run
from numdiff.snapshot.reader import Snapshot

_ABSENT = Run()
_MUTATED_UPSTREAM = f"{MUTATED}.{UPSTREAM}."


@dataclass(frozen=True, slots=True)
class CasePair:
    """One case in both snapshots. It may be absent from either."""

    old: Case | None
    new: Case | None
    snapshots: tuple[Snapshot, Snapshot]
    rules: Rulebook
    only: Sequence[str] = ()
    reference: tuple[Snapshot, Case | None] | None = None  # One that was given, in place of old's own.

    @property
    def case(self) -> Case:
        case = self.old or self.new
        assert case is not None
        return case


@dataclass(frozen=True, slots=True)
class CaseResult:
    findings: list[Finding]
    same_inputs: bool = False


def compare_case(cases: CasePair) -> Job[CaseResult]:
    old, new = cases.old, cases.new
    backends = [runs for runs in _run_pairs(cases) if _selected(cases, runs)]
    if not backends and not selects(cases.only, [cases.case.id]):
        return CaseResult([])
    if (old is None or new is None) and list(cases.case.backends) == [""]:
        findings, _ = yield from _compare_run(cases, backends[0], Inputs())  # A plain file is no case.
        return CaseResult(findings)
    if old is None or new is None or stop_text("", old.inputs) or stop_text("", new.inputs):
        return CaseResult(list(_whole_case(cases, backends)))
    views = View(cases.snapshots[0], old.inputs, "old"), View(cases.snapshots[1], new.inputs, "new")
    sides = list(zip(cases.snapshots, (old, new), strict=True))
    added = unlisted_tensors(sides, ["inputs"])  # Each just before its files are read, which then stay open.
    inputs = yield from compare_inputs(*views, changed_outputs(old, new))
    added += unlisted_tensors(sides, ["reference", *(runs.place.backend or "" for runs in backends)])
    by_run = yield from together(_compare_run(cases, runs, inputs) for runs in backends)
    findings = [remarked(finding, notes=inputs.notes) for findings, _ in by_run for finding in findings]
    findings[:0] = _about_inputs(cases, inputs, voided=any(voided for _, voided in by_run))
    unused = reference_of((cases.snapshots[1], new), "", given=False)
    findings += damaged_references(cases.case, [*(runs.reference for runs in backends), unused])
    findings += added
    same = bool(old.inputs.tensors) and not (inputs.forward or inputs.damaged or old.inputs.unread)
    return CaseResult(findings, same and not any(finding.verdict == "inputs" for finding in findings))


def _run_pairs(cases: CasePair) -> Iterator[RunPair]:
    olds, news = (case.backends if case else {} for case in (cases.old, cases.new))
    for backend in {**olds, **news}:
        yield RunPair(
            Place.of(cases.case, backend),
            View(cases.snapshots[0], olds.get(backend, _ABSENT), "old"),
            View(cases.snapshots[1], news.get(backend, _ABSENT), "new"),
            reference_of(
                cases.reference or (cases.snapshots[0], cases.old), backend, given=bool(cases.reference)
            ),
            cases.rules,
        )


def _names(runs: RunPair) -> list[str]:
    return list(dict.fromkeys(leaf_names(runs.old.run) + leaf_names(runs.new.run)))


def _selected(cases: CasePair, runs: RunPair) -> bool:
    return runs.place.is_selected(cases.only, _names(runs))


def _chosen(cases: CasePair, runs: RunPair) -> list[str]:
    return [name for name in _names(runs) if runs.place.is_selected(cases.only, [name])]


def _about_inputs(cases: CasePair, inputs: Inputs, *, voided: bool) -> Iterator[Finding]:
    for name, damage in inputs.damaged.items():
        yield Place.of(cases.case, "inputs").finding(name, "corrupt", damage)
    if voided:
        yield inputs_finding(Place.of(cases.case), inputs, *cases.snapshots)


def _whole_case(cases: CasePair, backends: list[RunPair]) -> Iterator[Finding]:
    """A case that one side lacks, or whose inputs it could not make."""
    old, new = cases.old, cases.new
    damage = next(filter(None, map(_damaged_file, backends)), None)
    verdict = _stop_verdict(old.inputs if old else None, new.inputs if new else None)
    assert verdict is not None
    if verdict[0] == "added" and any(stop_text("", runs.new.run) for runs in backends):
        yield from filter(None, (_whole_run(cases, runs) for runs in backends))
    elif verdict[0] == "missing" and backends and not any(map(_ever_ran, backends)):
        yield Place.of(cases.case).finding(None, UNCOVERED, "every backend was skipped in old")
    else:
        yield _ruled(cases, backends, Place.of(cases.case), *(("corrupt", damage) if damage else verdict))


def _ever_ran(runs: RunPair) -> bool:
    return runs.old.run.skipped is None or bool(runs.old.run.tensors)


def _damaged_file(runs: RunPair) -> str | None:
    """A plain file that cannot be read is listed as one tensor without a name."""
    for view in (runs.old, runs.new):
        try:
            if "" in view.run.tensors:
                view.tensor("")
        except DamagedError as error:
            return str(error)
    return None


def _whole_run(cases: CasePair, runs: RunPair) -> Finding | None:
    """The finding about a backend's run as a whole, unless both sides ran to their end."""
    old, new = (None if view.run is _ABSENT else view.run for view in (runs.old, runs.new))
    damage = _damaged_file(runs)
    verdict = ("corrupt", damage) if damage else _stop_verdict(old, new)
    if verdict is None and skipped_backward(runs.old.run) and (skipped := skipped_backward(runs.new.run)):
        verdict = UNCOVERED, f"on both sides, {skipped}"
    if verdict is None and not _names(runs):
        verdict = UNCOVERED, "it has no results on either side"
    return verdict and _ruled(cases, [runs], runs.place, *verdict)


def _stop_verdict(old: Run | None, new: Run | None) -> tuple[str, str | None] | None:
    was, now = stop_text("old", old or _ABSENT), stop_text("new", new or _ABSENT)
    if new is not None and new.failure is not None:
        if (
            old is None
            or old.failure is None
            or STAGES.index(new.failure.stage) < STAGES.index(old.failure.stage)
        ):
            return "error", now
        return UNCOVERED, f"fails on both sides; {failure_text('new', new.failure)}"
    if old is None or (old.skipped is not None and new is not None and not now):
        return (UNCOVERED, now) if now else ("added", was)
    lost = bool(old.tensors) and (new is None or not new.tensors)
    if was and not lost and (new is not None or old.skipped is not None):
        return UNCOVERED, f"skipped on both sides: {old.skipped}" if now and old.skipped else was
    if new is None or now:
        return "missing", now or "in old, but not in new"
    return None


def _ruled(
    cases: CasePair, backends: list[RunPair], place: Place, verdict: str, reason: str | None
) -> Finding:
    """A finding about a whole run or case. It is ignored only when all that lies below it is."""
    tolerances = [runs.tolerance(name) for runs in backends for name in _chosen(cases, runs) or [""]]
    if tolerances and all(each.rule is not None and each.rule.ignore for each in tolerances):
        return place.finding(None, UNCOVERED, ignored_text(tolerances[0]), tolerance=tolerances[0])
    poison = [unwritten_text(runs.new, name) for runs in backends for name in runs.new.run.tensors]
    return place.finding(
        None, verdict, reason, warnings=tuple(filter(None, poison)) if verdict == "added" else ()
    )


def _compare_run(cases: CasePair, runs: RunPair, inputs: Inputs) -> Job[tuple[list[Finding], bool]]:
    """The findings, and whether differing inputs kept any leaf from being judged."""
    whole = _whole_run(cases, runs)
    if whole and (whole.verdict == "corrupt" or runs.old.run is _ABSENT or runs.new.run is _ABSENT):
        names = [name for name in _chosen(cases, runs) if role(name) != MUTATED or not runs.place.backend]
        if whole.verdict not in ("missing", "added") or not names:
            return [whole], False
        return (yield from together(judge_leaf(runs, name) for name in names)), False
    names = [name for name in _chosen(cases, runs) if _was_reached(runs, name, whole)]
    sound = [name for name in names if not _is_void(runs, name, inputs)]
    findings = yield from together(judge_leaf(runs, name) for name in sound)
    findings = [remarked(each, notes=_upstream_notes(each, inputs)) for each in findings]
    if findings:
        findings[0] = remarked(findings[0], notes=_run_notes(runs))
    return [whole, *findings] if whole else findings, len(sound) < len(names)


def _was_reached(runs: RunPair, name: str, whole: Finding | None) -> bool:
    """A leaf that a side lacks because it stopped early is covered by the finding about the run."""
    if whole is None or (name in runs.old and name in runs.new):
        return True
    lacking = runs.new if name in runs.old else runs.old
    return whole.passed is not False and not lacking.stopped_before(name)


def _follows_upstream(name: str) -> bool:
    return role(name) == GRAD or name.startswith(_MUTATED_UPSTREAM)


def _upstream_notes(finding: Finding, inputs: Inputs) -> list[str]:
    return inputs.consequences if finding.passed is False and _follows_upstream(finding.name or "") else []


def _is_void(runs: RunPair, name: str, inputs: Inputs) -> bool:
    if not (inputs.forward or (inputs.upstream and _follows_upstream(name))):
        return False
    rule = runs.tolerance(name).rule
    # A gradient that was lost is missing, whatever the upstream gradients were.
    holders = (runs.old, runs.new) if inputs.forward else (runs.old.run.tensors, runs.new.run.tensors)
    comparable = role(name) == MUTATED or all(name in each for each in holders)
    return comparable and not (rule and rule.ignore)


def _run_notes(runs: RunPair) -> Iterator[str]:
    old, new = runs.old.run, runs.new.run
    yield from (f"in new: {note}" for note in new.notes if note not in old.notes)
    if old.tree != new.tree and set(leaf_names(old)) == set(leaf_names(new)):
        yield "the results have the same names, but are nested or ordered differently"
