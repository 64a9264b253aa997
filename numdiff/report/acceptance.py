"""What ``accept`` says: each change, and how far the baseline now is from its first state."""

from collections import Counter
from collections.abc import Sequence

from numdiff.judge.verdicts import FAILING
from numdiff.report import overview
from numdiff.report.terminal import layout
from numdiff.snapshot.baseline_drift import BaselineDrift, baseline_drifts
from numdiff.snapshot.manifest import AcceptedChange, AcceptRecord
from numdiff.snapshot.reader import Snapshot
from numdiff.text import counted, cut, figure, table

_SHOWN = 12
_COLUMNS = ("was", "id", "first error", "before", "after", "moved by")


def render(
    old: Snapshot,
    new: Snapshot,
    history: Sequence[AcceptRecord],
    kept: Sequence[str],
    wrong: Sequence[str],
    *,
    dry_run: bool,
    everything: bool,
) -> str:
    """``history`` ends with this accept, or is empty if there was nothing to accept."""
    limit = None if everything else _SHOWN
    notes = [f"note      kept {id}: new was not asked for it (--remove drops it)" for id in kept]
    notes = cut(notes, limit and 2, "note      ")
    if not history:
        return layout(
            [notes, [f"NOTHING TO ACCEPT  {old.location} already has what was chosen of {new.location}"]]
        )
    changes = history[-1].changes
    found = {each.id: each for each in baseline_drifts(history, (change.id for change in changes))}
    ordered = sorted(changes, key=lambda each: (each.verdict not in FAILING, -(each.moved or 0)))
    header, *rows = table(
        [_COLUMNS, *(_row(change, found.get(change.id)) for change in ordered)], right=range(2, 6)
    )
    warnings = [f"WARNING   added, but 'numdiff verify' fails it: {each}" for each in wrong]
    warnings += [f"WARNING   {each.id}: {each}" for each in found.values() if each.grew]
    counts = ", ".join(
        f"{count:,} {verdict}" for verdict, count in Counter(each.verdict for each in ordered).items()
    )
    doubt = f"; 'numdiff verify' fails {len(wrong):,} of those added" * bool(wrong)
    word = "WOULD ACCEPT" if dry_run else "ACCEPTED"
    return layout(
        [
            [
                f"from   {new.location}  {overview.settings_line(new.manifest.environment)}",
                f"reason {history[-1].reason or 'none was given (--reason)'}",
            ],
            [
                header,
                *cut(rows, limit, ""),
                "errors are relative RMS against the reference; the first is the first baseline's",
            ],
            [*cut(warnings, limit and 5, "WARNING   "), *notes],
            [f"{word}  {counted(len(changes), 'change')} into {old.location} ({counts}){doubt}"],
        ]
    )


def _row(change: AcceptedChange, drift: BaselineDrift | None) -> tuple[str, ...]:
    return (
        change.verdict,
        change.id,
        *map(figure, (drift and drift.first, change.before, change.after, change.moved)),
    )
