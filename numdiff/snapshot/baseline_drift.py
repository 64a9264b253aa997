"""Computing how far a series of accepted changes has taken a baseline from its first state."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from numdiff.snapshot.manifest import AcceptedChange, AcceptRecord

_WARN_FROM = 2  # Equally good kernels differ in their error by less than this factor.


@dataclass(frozen=True)
class BaselineDrift:
    """The history of one tensor in a baseline. The figures are relative RMS errors."""

    id: str
    accepts: int
    first: float | None  # The first baseline's, against the reference.
    now: float | None  # The present baseline's.
    moved: float | None  # The sum of the accepted changes: about the most that it is from the first baseline.
    new_reference: bool  # The reference was replaced on the way.

    @property
    def growth(self) -> float:
        """The factor by which the error may have grown. If the reference was replaced too, the moves themselves
        count.
        """
        if self.first is None:
            return 1.0
        if self.now is None:
            return math.inf
        now = max(self.now, self.moved or 0) if self.new_reference else self.now
        return now / self.first if self.first else math.inf if now else 1.0

    @property
    def grew(self) -> bool:
        return self.growth > _WARN_FROM

    def __str__(self) -> str:
        said = [f"accepted {'once' if self.accepts == 1 else f'{self.accepts:,} times'}"]
        if self.first is not None:
            now = "unmeasured" if self.now is None else f"{self.now:.2e}"
            times = f" ({self.now / self.first:.3g}x)" if self.first and self.now else ""
            said.append(
                f"error against the reference {self.first:.2e} in the first baseline, {now} now{times}"
            )
        if self.moved is not None and (self.first is None or self.new_reference):
            said.append(f"moved by {self.moved:.2e} in all")
        return "; ".join(said + ["the reference was replaced too"] * self.new_reference)


def baseline_drifts(accepts: Sequence[AcceptRecord], ids: Iterable[str]) -> list[BaselineDrift]:
    """Return the drift of each of ``ids`` that was accepted and has a figure, the most grown first."""
    histories = defaultdict(list)
    for accept in accepts:
        for change in accept.changes:
            histories[change.id].append(change)
    wanted = set(ids)
    found = [
        _drift(id, changes) for id, changes in histories.items() if id in wanted and _has_changed(changes)
    ]
    measured = [each for each in found if each.first is not None or each.moved is not None]
    return sorted(measured, key=lambda each: (-each.growth, -(each.moved or 0)))


def _has_changed(changes: list[AcceptedChange]) -> bool:
    """Return False for a tensor that was only added, and so is its own first baseline, or that was removed."""
    return changes[-1].verdict != "missing" and [change.verdict for change in changes] != ["added"]


def _drift(id: str, changes: list[AcceptedChange]) -> BaselineDrift:
    errors = (error for change in changes for error in (change.before, change.after) if error is not None)
    moves = [change.moved for change in changes if change.moved is not None]
    replaced = any(change.new_reference for change in changes)
    return BaselineDrift(
        id, len(changes), next(errors, None), changes[-1].after, sum(moves) if moves else None, replaced
    )
