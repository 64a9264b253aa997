"""Unified diffs of stored texts, bounded in time and length."""

import difflib
import re

from numdiff.errors import DamagedError
from numdiff.judge.code_changes import TextChange
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.storage.code_texts import read_text

_MAX_DIFFS = 20
_MAX_LINES = 400  # Of one diff.
_MAX_LINE_LENGTH = 1000
_WINDOW = (
    1000  # Lines of each side that difflib sees, from the first change on: its time is quadratic or worse.
)
_CONTEXT = 3


def text_diffs(
    changes: list[TextChange], old: Snapshot | None, new: Snapshot | None
) -> list[tuple[str, list[str]]]:
    """A side is None if it stores no texts."""
    diffs = []
    for change in changes[:_MAX_DIFFS]:
        try:
            lines = _diff(_lines(change.old, old, "old"), _lines(change.new, new, "new"))
        except DamagedError as error:
            lines = [f"no diff: {error}"]
        diffs.append((change.title, lines))
    if len(changes) > _MAX_DIFFS:
        diffs.append(("more", [f"{len(changes) - _MAX_DIFFS:,} more texts differ"]))
    return diffs


def _lines(text: str | list[str] | None, snapshot: Snapshot | None, side: str) -> list[str]:
    if not isinstance(text, str):
        return text or []
    if snapshot is None:
        raise DamagedError(f"{side} was captured with --no-code")
    return read_text(snapshot.folder, text).splitlines()


def _diff(old: list[str], new: list[str]) -> list[str]:
    first = next(
        (index for index, (one, other) in enumerate(zip(old, new, strict=False)) if one != other),
        min(len(old), len(new)),
    )
    start = max(first - _CONTEXT, 0)
    end = start + _WINDOW
    lines = list(difflib.unified_diff(old[start:end], new[start:end], "old", "new", n=_CONTEXT, lineterm=""))
    shown = [_renumbered(line, start)[:_MAX_LINE_LENGTH] for line in lines[:_MAX_LINES]]
    if len(lines) > _MAX_LINES or old[end:] != new[end:]:
        shown.append("... cut here: the whole texts are in each snapshot's code folder")
    return shown


def _renumbered(line: str, start: int) -> str:
    if not line.startswith("@@"):
        return line
    return re.sub(r"(?<=[-+])\d+", lambda found: str(int(found[0]) + start), line)
