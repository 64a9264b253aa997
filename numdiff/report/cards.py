"""What the HTML report shows of each failure: its lines, a heat map, a histogram and the code's diff."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from numdiff.diagnosis.error_map import ErrorMap, arrays_to_map, error_map
from numdiff.diagnosis.groups import Diagnosis, FailureGroup
from numdiff.diagnosis.kernel_diff import code_change
from numdiff.diagnosis.patterns import Inspection, has_plain_positions, inspect_failure
from numdiff.diagnosis.sample import Pattern
from numdiff.errors import DamagedError
from numdiff.judge.results import Comparison, Finding
from numdiff.report.details import Line, context_of, details, headline, multiple_text, range_text, summary
from numdiff.report.explanation import bar_shares, level_names, map_caption, worst_rows
from numdiff.report.failures import failure_groups, rank
from numdiff.report.overview import explain_command, setting_text
from numdiff.text import shell_line, truncate

_WORST = 200  # So many of the worst failures get a card. That is about 3 MB of maps at most.
_GROUPS = 50  # So does the first failure of this many groups, so that one large fault cannot hide the others.
_ELEMENTS = 1 << 28  # Read for the maps of each group's further members; its first always has one.
_MAP = {"height": 24, "width": 64}
_WIDTH = 2000


@dataclass(frozen=True)
class Card:
    """One failure, as the page shows it."""

    id: str
    verdict: str
    multiple: str  # How many times its limit the error is, in words.
    headline: str
    follows: str | None
    patterns: tuple[Pattern, ...]
    lines: list[Line]
    figures: list[Line]  # The further lines, which are folded away.
    plots: dict[str, Any] | None
    launch: list[tuple[str, str, str]]
    diffs: list[tuple[str, list[str]]]
    diffs_at: str | None  # The id of an earlier card with the same diffs.
    command: str


@dataclass(frozen=True)
class CardGroup:
    """The cards of some like failures, with the worst first. Not every failure of the group need have one."""

    cards: list[Card]
    size: int
    multiples: str  # The range of the whole group's errors, in words.
    traits: tuple[str, ...]


def card_groups(comparison: Comparison, found: Diagnosis) -> list[CardGroup]:
    """Return the groups that have a card, with the worst first."""
    groups = failure_groups(comparison, found)
    worst = sorted(comparison.failures, key=lambda each: rank(comparison, each))[:_WORST]
    chosen = {each.id for each in (*worst, *(group.findings[0] for group in groups[:_GROUPS]))}
    maker = _CardMaker(comparison, found)
    return [
        maker.group(group, chosen) for group in groups if any(each.id in chosen for each in group.findings)
    ]


class _CardMaker:
    """Makes cards in the order of the page, and keeps count of what the earlier ones read and showed."""

    def __init__(self, comparison: Comparison, found: Diagnosis) -> None:
        self._comparison, self._looks = comparison, found.looks
        self._elements_left = _ELEMENTS
        self._diffs_shown: dict[str, str] = {}

    def group(self, group: FailureGroup, chosen: set[str]) -> CardGroup:
        first, *others = (each for each in group.findings if each.id in chosen)
        cards = [
            self._card(first, mapped=True),
            *(self._card(each, mapped=self._affords(each)) for each in others),
        ]
        return CardGroup(cards, len(group.findings), range_text(group.findings), group.traits)

    def _affords(self, finding: Finding) -> bool:
        if finding.operands and finding.values_fail:
            self._elements_left -= math.prod(finding.operands.shape)
        return self._elements_left >= 0

    def _look(self, finding: Finding) -> Inspection | None:
        if finding.id in self._looks or finding.assessment is None:
            return self._looks.get(finding.id)
        return inspect_failure(self._comparison, finding)

    def _card(self, finding: Finding, *, mapped: bool) -> Card:
        comparison = self._comparison
        look, change = self._look(finding), code_change(comparison, finding)
        diffs = [
            (title, [line.expandtabs(4) for line in lines])
            for title, lines in (change.diffs() if change else ())
        ]
        first = self._diffs_shown.setdefault(repr(diffs), finding.id) if diffs else finding.id
        # The card shows the patterns on their own, above its lines.
        said = finding, look and replace(look, patterns=()), list(context_of(comparison, finding))
        brief, full = (
            [(label, truncate(text, _WIDTH)) for label, text in lines(*said)] for lines in (summary, details)
        )
        return Card(
            finding.id,
            finding.verdict,
            multiple_text(finding),
            truncate(headline(finding, look), _WIDTH),
            finding.follows,
            look.patterns if look else (),
            brief,
            [line for line in full if line not in brief],
            _plots(comparison, finding) if mapped else None,
            [
                (each.path, setting_text(each.old), setting_text(each.new))
                for each in (change.launch if change else ())
            ],
            diffs if first == finding.id else [],
            None if first == finding.id else first,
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
    measured = finding.assessment
    # Each element has its own limit, so the one that the card calls the worst need not have the largest error.
    worst = measured.worst if measured and has_plain_positions(finding) else None
    elements = [worst, *(each for each in found.worst if each.index != worst.index)] if worst else found.worst
    names, (height, width) = level_names(found), found.cells.shape
    return {
        "caption": map_caption(found) + ("" if has_plain_positions(finding) else " (the stored values)"),
        "size": (width, height),
        "last": [size - 1 for size in found.matrix],
        "paths": [(level, names[level], path) for level, path in _paths(found)],
        "unit": found.unit,
        # The other differences are within their limits, and must not outshine the NaN.
        "only_nonfinite": bool(measured and 0 < measured.nonfinite == measured.exceeding),
        "bars": [
            (*bar, round(share * 100, 1))
            for bar, share in zip(found.histogram, bar_shares(found), strict=True)
        ],
        "worst": worst_rows(replace(found, worst=elements), finding)[:6],
        "worst_is_not_largest": elements[0].index != found.worst[0].index,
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
