"""Judging one leaf of a run, whatever each side holds there: a tensor, a plain value or nothing."""

from numdiff.errors import DamagedError
from numdiff.judge.finding import UNCOVERED, Finding, Tolerance, remarked, with_problem
from numdiff.judge.jobs import Job
from numdiff.judge.remarks import unwritten_text
from numdiff.judge.runs import RunPair, side_text, skipped_backward
from numdiff.judge.tensors import judge_numbers, judge_tensors
from numdiff.snapshot.ids import GRAD, GRAD_BROADCAST, MUTATED, role
from numdiff.snapshot.recordings import RECORDING


def judge_leaf(runs: RunPair, name: str) -> Job[Finding]:
    tolerance = runs.tolerance(name)
    if tolerance.rule is not None and tolerance.rule.ignore:
        return runs.finding(name, UNCOVERED, ignored_text(tolerance), tolerance=tolerance)
    try:
        finding = yield from _judged(runs, name, tolerance)
    except DamagedError as error:
        return runs.finding(name, "corrupt", str(error))
    return _with_variation(_with_poison(finding, runs, name), runs, name)


def ignored_text(tolerance: Tolerance) -> str:
    why = tolerance.rule and tolerance.rule.reason
    return f"ignored by {tolerance.name}" + (f": {why}" if why else "")


def _judged(runs: RunPair, name: str, tolerance: Tolerance) -> Job[Finding]:
    old, new = runs.old, runs.new
    if name in old.run.tensors and name in new.run.tensors:
        return (yield from judge_tensors(runs, name, tolerance))
    was, now = old.number(name), new.number(name)
    if was is not None and now is not None and type(was) is type(now):
        return (yield from judge_numbers(runs, name, tolerance, was, now))
    for view in (old, new):
        if name in view.run.tensors:
            view.tensor(name)  # Damage takes precedence.
    if name in old.run.unread or name in new.run.unread:
        return _unread(runs, name)
    return _unlike(runs, name) if name in old and name in new else _one_sided(runs, name)


def _unread(runs: RunPair, name: str) -> Finding:
    old, new = runs.old, runs.new
    if name in old.run.tensors:
        return runs.finding(name, "missing", f"no longer a tensor that can be read: {new.run.unread[name]}")
    return runs.finding(name, UNCOVERED, f"unread: {old.run.unread.get(name) or new.run.unread.get(name)}")


def _one_sided(runs: RunPair, name: str) -> Finding:
    has, lacks = (runs.old, runs.new) if name in runs.old else (runs.new, runs.old)
    if role(name) == MUTATED and has.snapshot.manifest.kind in ("capture", RECORDING):
        changed = name.removeprefix(f"{MUTATED}.")
        return runs.finding(
            name, "mutation", f"{has.label} changes its input {changed}; {lacks.label} does not"
        )
    if has is runs.new:
        return runs.finding(name, "added")
    skipped = skipped_backward(lacks.run) if lacks.stopped_before(name) else None
    why = f": {skipped}" if skipped else ""
    return runs.finding(name, "missing", f"in {has.label}, but not in {lacks.label}{why}")


def _unlike(runs: RunPair, name: str) -> Finding:
    """Both sides have the leaf, and at most one is a tensor."""
    old, new = runs.old.side(name), runs.new.side(name)
    assert old is not None and new is not None
    change = f"{side_text(old)} in {runs.old.label}, {side_text(new)} in {runs.new.label}"
    if old == new and type(old.value) is type(new.value):
        if old.value is None and not runs.old.run.tensors and len(runs.old.run.values) == 1:
            return runs.finding(name, UNCOVERED, "the only result is None on both sides")
        if role(name) in (GRAD, GRAD_BROADCAST) and role(name) not in map(role, runs.old.run.tensors):
            return runs.finding(name, UNCOVERED, "every gradient is None on both sides")
        return runs.finding(name, "identical")
    if new.dtype is None and new.value is None:
        lost = "the gradient was lost: " if role(name) in (GRAD, GRAD_BROADCAST) else ""
        return runs.finding(name, "missing", lost + change)
    if old.dtype is not None or new.dtype is not None:
        return runs.finding(name, "shape", change)
    return runs.finding(name, "values" if type(old.value) is type(new.value) else "dtype", change)


def _with_poison(finding: Finding, runs: RunPair, name: str) -> Finding:
    was, now = unwritten_text(runs.old, name), unwritten_text(runs.new, name)
    if not was and not now:
        return finding
    if now and not was and name in runs.old:
        return with_problem(finding, "nonfinite" if "nonfinite" in finding.problems else "values", now)
    return remarked(finding, warnings=filter(None, (was, now)))


def _with_variation(finding: Finding, runs: RunPair, name: str) -> Finding:
    if name not in runs.new.run.varying or name in runs.new.run.repeats:  # A float's other value was judged.
        return finding
    said = f"its type, shape or plain value varies from run to run in {runs.new.label}"
    if name in runs.old.run.varying:
        return remarked(finding, warnings=[said])
    return with_problem(finding, "nondeterministic", said)
