"""Comparing two recordings of a model. ``timeline`` aligns their calls, and ``divergence`` orders cause and effect."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from numdiff.errors import NumdiffError
from numdiff.judge.modes.models.divergence import DivergenceTracer, Growth
from numdiff.judge.modes.models.extra_steps import with_extra_steps
from numdiff.judge.modes.models.findings import is_parameter_gradient, relative_error
from numdiff.judge.modes.models.fusion import Fusions
from numdiff.judge.modes.models.propagation import Propagation
from numdiff.judge.modes.models.timeline import CallScope, TimelineEvent, align_call, annotate_call
from numdiff.judge.modes.models.weights import WeightChanges
from numdiff.judge.pairs import CasePair
from numdiff.judge.pipeline import judge
from numdiff.judge.results import Comparison, Finding, with_notes
from numdiff.judge.tolerance.values import Progress
from numdiff.snapshot.ids import PARAM, role, selects
from numdiff.snapshot.manifest import RECORDING, StoredNote
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.recordings import (
    UPDATE,
    has_optimizer,
    is_step,
    never_called,
    replayed_from,
    timing_of,
    why_no_noise,
)
from numdiff.text import counted, shorten

_NOTABLE = 0.01  # An update that passes with this relative error is worth a note.


def judge_recordings(
    comparison: Comparison, cases: Sequence[CasePair], progress: Progress | None, advice: str | None
) -> Comparison:
    """Return the comparison with the findings of two recordings, in the order of execution.

    Everything is judged, and a filter narrows only the report, since what lies upstream of a finding decides what
    it means. ``advice`` takes the place of the advice to replay old.
    """
    assert comparison.old is not None
    old, new = comparison.old, comparison.new
    replay = _is_replay(old, new)
    by_case = judge(cases, align_call, annotate_call, progress)
    events = sorted((event for found in by_case for event in found), key=lambda event: event.order)
    events = with_extra_steps(events, old, new)
    calls = [event for event in events if event.finding.verdict != "added"]
    names = {event.own: event.finding.kernel for event in calls}
    replaying = f"replay with numdiff.record(..., inputs_from={old.location!r})"
    settling = advice or f"{replaying}, and compare old with the replay"
    fusions = Fusions(events, old, new)
    flow = Propagation(replay, fusions.absorbing)
    weights = WeightChanges(flow)
    tracer = DivergenceTracer(
        flow, weights, names, _bypassed(old, new), settling, may_replay=not (replay or advice)
    )
    traced = [None if place in fusions else tracer.trace(event) for place, event in enumerate(events)]
    findings = _note_changed_settings(events, list(fusions.settle(traced)))
    findings = _narrow(findings, comparison.only)
    first = next((each.id for each in findings if each.passed is False), None)
    return replace(
        comparison,
        findings=findings,
        first_divergence=first,
        notes=(*comparison.notes, *_notes(old, new, replay=replay), *_noise_note(findings, replay=replay)),
        warnings=(
            *comparison.warnings,
            *weights.changed_switches,
            *_advice(findings, old, new, advice or replaying, replay=replay),
            *(() if first else _steepest(tracer.growths, findings)),
        ),
    )


def _is_replay(old: Snapshot, new: Snapshot) -> bool:
    for one, other in ((old, new), (new, old)):
        if one.manifest.kind != RECORDING:
            raise NumdiffError(
                f"{other.location} is a recording of a model, but {one.location} is not: record both sides"
            )
        source = replayed_from(one)
        if source and source not in (other.manifest.id, replayed_from(other)):
            raise NumdiffError(
                f"{one.location} is a replay of another recording than {other.location}: "
                "compare it with the one that it was replayed from"
            )
    return bool(replayed_from(old) or replayed_from(new))


def _bypassed(old: Snapshot, new: Snapshot) -> set[CallScope]:
    """Return the calls that a gradient of a gradient entered on the recorded side, by old's timing."""
    if bool(replayed_from(old)) == bool(replayed_from(new)):
        return set()
    cases = (new if replayed_from(old) else old).manifest.cases
    ids = {case.id for case in cases if any(map(StoredNote.SECOND_ORDER.find, case.backends.values()))}
    timings = (timing_of(case, old) for case in old.manifest.cases if case.id in ids)
    return {(timing.rank, timing.enter) for timing in timings}


def _note_changed_settings(events: list[TimelineEvent], findings: list[Finding | None]) -> list[Finding]:
    """Add to each failure of a call the settings that changed in that call."""
    changes: dict[str, list[str]] = {}
    for event, finding in zip(events, findings, strict=True):
        if event.kind == "setting" and finding:
            changes.setdefault(finding.case, []).extend(finding.warnings)
    return [
        with_notes(each, changes.get(each.case, ())) if each.passed is False else each
        for each in findings
        if each is not None
    ]


def _narrow(findings: list[Finding], only: Sequence[str]) -> list[Finding]:
    kept = [each for each in findings if selects(only, [each.case, each.id])]
    ids = {each.id for each in kept}
    return [
        with_notes(replace(each, follows=None), [f"it is downstream of {each.follows}"])
        if each.follows and each.follows not in ids
        else each
        for each in kept
    ]


def _notes(old: Snapshot, new: Snapshot, *, replay: bool) -> Iterator[str]:
    if replay:
        yield "a replay: each module ran on the same stored inputs, so each failure is its own"
    if has_optimizer(old) and not any(is_step(case.key) for case in old.manifest.cases):
        yield "the optimizer made no step in old, so no update was compared"
    was, now = never_called(old), never_called(new)
    for names, where in [(was, "")] if was == now else [(was, " in old"), (now, " in new")]:
        if names:
            shown = shorten(names, 6, "and {:,} more (numdiff show)")
            yield f"never called{where}, so not recorded: {', '.join(shown)}"


def _noise_note(findings: list[Finding], *, replay: bool) -> Iterator[str]:
    """Yield how much a pass by the noise of the whole model, or by the rounding of a weight, leaves unseen."""
    passes = (each for each in findings if each.passed and each.assessment and each.assessment.noise_used)
    errors = [
        relative_error(each) for each in passes if not (is_parameter_gradient(each) or is_step(each.key))
    ]
    if errors and not replay:
        yield (
            f"rounding has accumulated to {100 * max(errors):.2g}% of a tensor, which is within its measured "
            "noise: only a replay can see a fault that is no larger"
        )
    updates = [(relative_error(each), each.id) for each in findings if each.passed and each.name == UPDATE]
    if updates and (most := max(updates))[0] >= _NOTABLE:
        yield (
            f"rounding explains that updates differ by up to {most[0]:.0%}, in {most[1]}: "
            "a fault in a few elements of such an update would not be seen"
        )


def _steepest(growths: list[Growth], findings: list[Finding]) -> Iterator[str]:
    """Yield where an error that could not be judged grows most, since a fault is likeliest there."""
    shown = {each.id for each in findings}
    grown = (each for each in growths if each.id in shown and 0 < each.before < each.after)
    if most := max(grown, key=lambda each: each.after / each.before, default=None):
        yield f"the relative error grows most at {most.id}, from {most.before:.2g} to {most.after:.2g}"


def _advice(
    findings: list[Finding], old: Snapshot, new: Snapshot, settling: str, *, replay: bool
) -> Iterator[str]:
    if any(each.verdict == "missing" and is_step(each.key) for each in findings) and not has_optimizer(new):
        yield "only old has the optimizer's steps: record new with numdiff.record(..., optimizer=...) too"
    unseen = set(never_called(new)) if new.manifest.request.get("compiled") else set()
    if any(each.verdict == "missing" and each.kernel in unseen for each in findings):
        yield (
            "new cannot see the calls inside a compiled module: record both sides "
            "with a depth that ends at that module (depth=0 for the whole model)"
        )
    if count := sum(each.cause == "not_replayed" for each in findings):
        yield (
            f"{counted(count, 'gradient')} cannot be judged, as a replay cannot repeat "
            "a gradient of a gradient, or a backward pass through a part of the model: "
            "replay old's code too, and compare the two replays"
        )
    results = (each for each in findings if each.gap and role(each.name or "") != PARAM)
    count = sum(each.cause in ("accumulated_rounding", "narrow_sum") for each in results)
    if count and not replay:
        yield (
            f"{counted(count, 'tensor')} cannot be judged, as rounding has accumulated and "
            f"could hide a fault: {settling}"
        )
        if reason := why_no_noise(old):
            yield f"old's rounding noise was not measured: {reason}"
