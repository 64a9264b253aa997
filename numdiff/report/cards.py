"""What the HTML report shows of each failure: its lines, a heat map, a histogram and the code's diff."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, zip_longest
from typing import Any

from numdiff.diagnosis.error_map import ErrorMap, arrays_to_map, error_map
from numdiff.diagnosis.groups import Diagnosis, FailureGroup
from numdiff.diagnosis.kernel_diff import code_change
from numdiff.diagnosis.patterns import has_plain_positions
from numdiff.diagnosis.sample import Pattern
from numdiff.errors import DamagedError
from numdiff.judge.results import Comparison, Finding
from numdiff.report.details import Line, context_of, details
from numdiff.report.explanation import bar_shares, level_names, map_caption, worst_rows
from numdiff.report.overview import explain_command, setting_text
from numdiff.text import shell_line, truncate

_CARDS = 200  # About 3 MB of maps at most.
_ELEMENTS = 1 << 28  # Read for the maps of each group's further members; its first always has one.
_MAP = {"height": 24, "width": 64}
_WIDTH = 2000


@dataclass(frozen=True)
class Card:
    id: str
    anchor: str
    verdict: str
    patterns: tuple[Pattern, ...]
    traits: tuple[str, ...]
    members: int  # Of its group.
    lines: list[Line]
    plots: dict[str, Any] | None
    launch: list[tuple[str, str, str]]
    diffs: list[tuple[str, list[str]]]
    diffs_at: str | None  # The anchor of an earlier card with the same diffs.
    command: str


def cards(comparison: Comparison, found: Diagnosis) -> list[list[Card]]:
    """For each group. Where there are too many, the first of each group come before the second."""
    turns = zip_longest(
        *([(number, each) for each in group.findings] for number, group in enumerate(found.groups))
    )
    chosen = [each for turn in turns for each in turn if each][:_CARDS]
    made: dict[int, list[Card]] = {}
    shown: dict[str, str] = {}
    left = _ELEMENTS
    for place, (number, finding) in enumerate(chosen):
        left -= (
            math.prod(finding.operands.shape)
            if finding.operands and finding.values_fail and number in made
            else 0
        )
        mapped = number not in made or left >= 0
        card = _card(
            comparison, finding, found, found.groups[number], f"failure-{place + 1}", shown, mapped=mapped
        )
        made.setdefault(number, []).append(card)
    return list(made.values())


def _card(
    comparison: Comparison,
    finding: Finding,
    found: Diagnosis,
    group: FailureGroup,
    anchor: str,
    shown: dict[str, str],
    *,
    mapped: bool,
) -> Card:
    look, change = found.looks.get(finding.id), code_change(comparison, finding)
    diffs = (
        [(title, [line.expandtabs(4) for line in lines]) for title, lines in change.diffs()] if change else []
    )
    first = shown.setdefault(repr(diffs), anchor) if diffs else anchor
    return Card(
        finding.id,
        anchor,
        finding.verdict,
        look.patterns if look else (),
        group.traits,
        len(group.findings),
        [
            (label, truncate(text, _WIDTH))
            for label, text in details(
                finding, look and replace(look, patterns=()), context_of(comparison, finding)
            )
        ],
        _plots(comparison, finding) if mapped else None,
        [(each.path, setting_text(each.old), setting_text(each.new)) for each in change.launch]
        if change
        else [],
        diffs if first == anchor else [],
        None if first == anchor else first,
        shell_line(explain_command(comparison, finding)),
    )


def _plots(comparison: Comparison, finding: Finding) -> dict[str, Any] | None:
    try:
        pair = arrays_to_map(comparison, finding)
        found = pair and error_map(pair, **_MAP)
    except DamagedError:
        return None
    if not found or not found.worst:
        return None
    names, (height, width) = level_names(found), found.cells.shape
    return {
        "caption": map_caption(found) + ("" if has_plain_positions(finding) else " (the stored values)"),
        "size": (width, height),
        "last": [size - 1 for size in found.matrix],
        "paths": [(level, names[level], path) for level, path in _paths(found)],
        "unit": found.unit,
        "bars": [
            (*bar, round(share * 100, 1))
            for bar, share in zip(found.histogram, bar_shares(found), strict=True)
        ],
        "worst": worst_rows(found, finding)[:6],
    }


def _paths(found: ErrorMap) -> Iterator[tuple[int, str]]:
    """For each level that occurs, an SVG path of its runs of cells."""
    paths: dict[int, list[str]] = {}
    for row, levels in enumerate(found.levels.tolist()):
        column = 0
        for level, run in groupby(levels):
            length = len(list(run))
            paths.setdefault(level, []).append(f"M{column} {row}h{length}v1h-{length}z")
            column += length
    return ((level, "".join(paths[level])) for level in sorted(paths))
