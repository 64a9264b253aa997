"""Two implementations of one model: modules that one side fused away, and arguments that the sides give in other forms.

Neither is a fault in itself. Each is a note, unless the own code of the module around it fails.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from numdiff.judge.modes.models.timeline import CallScope, TimelineEvent
from numdiff.judge.pairs import TensorPair
from numdiff.judge.results import Finding, as_uncovered, with_notes, with_warnings
from numdiff.snapshot.ids import MUTATED, OUTPUT, UPSTREAM, params_of, role
from numdiff.snapshot.manifest import NO_RUN
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.recordings import (
    BUFFER,
    DUMP,
    HELD,
    INPUT,
    NO_FILTERS,
    filters_of,
    never_called,
)

_BUFFERS_UNSEEN = (
    "it changed its buffers in old, and in new it is fused away, so what became of them is not stored"
)
_DUMP_BUFFERS = "dump those buffers on both sides, and ignore this call"


class Fusions:
    """Sets aside the findings that another implementation may explain, and settles them once all else is judged."""

    def __init__(self, events: Sequence[TimelineEvent], old: Snapshot, new: Snapshot) -> None:
        self._old = old
        self._events = events
        missing = (each for each in events if each.kind == "call" and each.finding.verdict == "missing")
        # A module that only new's filters left out may well have run.
        watched_alike, idle = filters_of(new) in (filters_of(old), NO_FILTERS), set(never_called(new))
        self._gone = {each.own: each for each in missing if watched_alike or each.finding.kernel in idle}
        cases = (old.case(each.finding.origin) for each in self._gone.values())
        # The results of those calls that had a gradient. Whatever was computed from them is still compared.
        self._fused_results = {
            entry.digest
            for case in filter(None, cases)
            for name, entry in case.backends.get("", NO_RUN).tensors.items()
            if f"{UPSTREAM}.{name}" in case.inputs
        }
        # For each finding that is set aside, the call whose own code decides.
        self._around = {place: scope for place, each in enumerate(events) if (scope := self._scope(each))}

    @property
    def absorbing(self) -> set[CallScope]:
        """The calls whose own code does, in new, the work of a module that is fused away."""
        return {scope for place, scope in self._around.items() if self._events[place].kind == "call"}

    def __contains__(self, place: int) -> bool:
        return place in self._around

    def _scope(self, event: TimelineEvent) -> CallScope | None:
        finding, pair = event.finding, event.pair
        if finding.passed is not False or finding.verdict == "corrupt" or event.is_step:
            return None
        if event.kind == "call" and event.own in self._gone:
            scope = event.caller
            while scope in self._gone and self._gone[scope].caller < scope:
                scope = self._gone[scope].caller
            return scope if scope[1] and DUMP not in params_of(finding.key) else None
        if pair is None:
            return None
        if role(pair.name) in (INPUT, HELD) and (_is_none_on_one_side(pair) or _is_mask_in_two_forms(pair)):
            return event.own if event.timing.parent else None
        if role(pair.name) != OUTPUT or self._was_used_by_the_loss(pair):
            return None
        if event.timing.parent:
            return event.caller if _is_none_on_one_side(pair) else None
        # A model whose last layer is fused into its loss no longer returns that layer's result.
        entry = pair.old.run.tensors.get(pair.name)
        is_gone = entry and entry.digest in self._fused_results and finding.verdict == "missing"
        return event.own if is_gone and any(role(name) == OUTPUT for name in pair.new.run.tensors) else None

    def _was_used_by_the_loss(self, pair: TensorPair) -> bool:
        return f"{UPSTREAM}.{pair.name}" in self._old.run(pair.id._replace(backend="inputs"))

    def settle(self, findings: Sequence[Finding | None]) -> Iterator[Finding | None]:
        """Yield the findings of all events, given those of the events that were not set aside."""
        judged = [(event, each) for event, each in zip(self._events, findings, strict=True) if each]
        at_fault = {_maker(event) for event, each in judged if each.passed is False and not each.follows}
        # What is harmless in another layer is how new is written, and is not why this layer fails.
        forward = {_maker(event) for event, each in judged if each.passed is False and _is_forward(event)}
        wrong = forward | at_fault
        harmless = {
            _in_any_layer(self._events[at]) for at, scope in self._around.items() if scope not in wrong
        }
        blamed = at_fault & forward
        first: dict[CallScope, str] = {}
        for place, (event, finding) in enumerate(zip(self._events, findings, strict=True)):
            if place not in self._around:
                yield finding
            elif (
                # Where the forward pass agrees, or a mask only has another form, the wrong result says more.
                (scope := self._around[place]) in blamed
                and _in_any_layer(event) not in harmless
                and not (event.pair and _is_mask_in_two_forms(event.pair))
            ):
                said = "the module around it does not agree either, so this is no harmless rewrite"
                follows = first.setdefault(scope, event.finding.id)
                yield with_notes(
                    replace(event.finding, follows=None if follows == event.finding.id else follows), [said]
                )
            else:
                yield self._as_note(event)

    def _as_note(self, event: TimelineEvent) -> Finding:
        finding = event.finding
        if event.kind != "call":
            judged_by = "its call" if event.kind == "input" else "the module around it"
            if event.pair and _is_mask_in_two_forms(event.pair):
                said = "it is a boolean mask on one side only, so its call is judged by its results"
                return as_uncovered(replace(finding, assessment=None), "skipped", said)
            if event.timing.parent:
                return as_uncovered(
                    finding, "skipped", f"{finding.reason}, so {judged_by} is judged by its results"
                )
            said = f"the model no longer returns {finding.name}: the module that made it was fused away"
            return with_warnings(as_uncovered(finding, "skipped", said), [said])
        results = self._old.run(finding.origin._replace(backend="")).run
        if any(name.startswith(f"{MUTATED}.{BUFFER}.") for name in results.tensors):
            return as_uncovered(finding, "inconclusive", _BUFFERS_UNSEEN, advice=_DUMP_BUFFERS)
        return as_uncovered(
            finding, "skipped", "it is fused away in new, so the module around it is judged in its place"
        )


def _maker(event: TimelineEvent) -> CallScope | None:
    """Return the call whose own code made a value. No code made a weight or a setting."""
    return None if event.kind in ("weight", "setting") else event.own if event.kind == "call" else event.maker


def _is_forward(event: TimelineEvent) -> bool:
    return event.kind not in ("gradient", "upstream")


def _in_any_layer(event: TimelineEvent) -> tuple[object, ...]:
    """Return what a finding is about, without the numbers that tell one layer from another."""
    finding = event.finding
    return finding.name, finding.key, *(part for part in finding.kernel.split(".") if not part.isdigit())


def _is_mask_in_two_forms(pair: TensorPair) -> bool:
    """Return whether a tensor is boolean on one side only. Attention takes such a mask, or one that it adds."""
    entries = [side.run.tensors.get(pair.name) for side in (pair.old, pair.new)]
    return all(entries) and sum(each.dtype == "bool" for each in filter(None, entries)) == 1


def _is_none_on_one_side(pair: TensorPair) -> bool:
    sides = (pair.old.run, pair.new.run)
    return all(pair.name in run for run in sides) and any(
        run.values.get(pair.name, 0) is None for run in sides
    )
