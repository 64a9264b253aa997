"""Finding the updates that only new makes. Unlike a call that is added, they leave the model with other weights."""

import math
from collections.abc import Sequence
from dataclasses import replace

from numdiff.judge.modes.models.timeline import TimelineEvent
from numdiff.judge.results import make_finding
from numdiff.snapshot.ids import PARAM, params_of
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.recordings import DUMP, UPDATE, has_optimizer, is_step, prefix_of

_EXTRA = "new updates the weight in this step, and old does not"


def with_extra_steps(events: Sequence[TimelineEvent], old: Snapshot, new: Snapshot) -> list[TimelineEvent]:
    """Return the events, with a failure for each step that moves a weight of old's in new alone.

    Steps stay ``added`` once new has called the model more often than old, since new then only ran for longer.
    """
    added = [each for each in events if each.kind == "call" and each.finding.verdict == "added"]
    if not (has_optimizer(old) and any(each.is_step for each in added)):
        return list(events)
    calls = (each for each in added if not (each.timing.parent or each.is_step or each.finding.name))
    later = (each.timing.enter for each in calls if DUMP not in params_of(each.finding.key))
    end, weights = min(later, default=math.inf), _weights(old)

    def judged(event: TimelineEvent) -> TimelineEvent:
        finding = event.finding
        if not (event.is_step and finding.verdict == "added" and finding.name is None):
            return event
        summary = new.run(finding.origin).summary(UPDATE)  # There is none if only some ranks made the step.
        is_zero = summary is not None and not (summary.max_abs or summary.nan or summary.inf)
        if event.timing.enter > end or finding.kernel not in weights or is_zero:
            return event
        return replace(event, finding=make_finding(finding.origin, "values", _EXTRA))

    return list(map(judged, events))


def _weights(recording: Snapshot) -> set[str]:
    """Return the state dict's name for each parameter that a recording has."""
    found: set[str] = set()
    for case in recording.manifest.cases:
        names = (name.partition(".") for name in case.inputs.tensors)
        own = (prefix_of(case.kernel) + name for role, _, name in names if role == PARAM)
        found.update([case.kernel] if is_step(case.key) else own)
    return found
