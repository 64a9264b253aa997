"""One finding in depth, for ``numdiff explain``."""

import math
from collections.abc import Iterator, Mapping, Sequence

from numdiff.diagnosis.error_map import LEVELS, ErrorMap, arrays_to_map, error_map, inputs_at
from numdiff.diagnosis.kernel_diff import code_change
from numdiff.diagnosis.patterns import has_plain_positions, inspect_failure
from numdiff.judge.results import Comparison, Finding
from numdiff.judge.tolerance.assessment import Number
from numdiff.report import terminal
from numdiff.report.details import context_of, dtypes_text, labels
from numdiff.report.overview import setting_text
from numdiff.text import counted, distinct_figures, figure, index_text, table

_MAP = {"height": 16, "width": 72}
_SHADES, _PLAIN_SHADES = "·░▒▓█N", ".-+*#N"
_BAR = 40


def render(comparison: Comparison, finding: Finding, *, colour: bool = False, glyphs: bool = True) -> str:
    """Without ``glyphs`` the map and the bars are ASCII."""
    look = inspect_failure(comparison, finding) if finding.passed is False else None
    sections = [
        list(terminal.header(comparison, everything=True, narrowing=False)),
        terminal.block(finding, look, context_of(comparison, finding), whole=True),
        *_values(comparison, finding, _SHADES if glyphs else _PLAIN_SHADES),
        _traceback(comparison, finding),
        *_code(comparison, finding),
    ]
    return terminal.layout(sections, colour=colour)


def _values(comparison: Comparison, finding: Finding, shades: str) -> Iterator[list[str]]:
    pair = arrays_to_map(comparison, finding)
    if pair is None:
        return
    found = error_map(pair, **_MAP)
    if not found.worst:
        yield [f"all {counted(pair.old.size, 'value')} of {dtypes_text(finding)} are equal"]
        return
    stored = "" if has_plain_positions(finding) else " (positions among the stored values)"
    inputs = inputs_at(comparison, finding, found.worst)
    rows = worst_rows(found, finding, inputs)
    yield [
        f"worst elements{stored}{', and the inputs at the same index' * bool(inputs)}",
        *(f"  {line}" for line in table(rows, right=range(1, len(rows[0])))),
    ]
    yield [f"distance in {found.unit}", *(f"  {line}" for line in _histogram(found, shades[LEVELS]))]
    yield [f"error map of {map_caption(found)}{stored}", *_map(found, shades)]


def worst_rows(
    found: ErrorMap, finding: Finding, inputs: Mapping[str, Sequence[Number]] | None = None
) -> list[tuple[str, ...]]:
    """Return a row of titles, and then one for each element. ``inputs`` are further columns, from ``inputs_at``."""
    referenced, inputs = any(each.reference is not None for each in found.worst), inputs or {}
    rows = [("index", *labels(finding), *["reference"] * referenced, "error", *inputs)]
    for place, each in enumerate(found.worst):
        values = distinct_figures(each.old, each.new, *[each.reference] * referenced)
        given = (
            f"{column[place]:.9g}" if isinstance(column[place], float) else figure(column[place])
            for column in inputs.values()
        )
        rows.append((index_text(each.index), *values, figure(abs(each.new - each.old)), *given))
    return rows


def bar_shares(found: ErrorMap) -> list[float]:
    """On a log scale, so that one element shows beside millions."""
    most = math.log1p(max(count for _, count in found.histogram))
    return [math.log1p(count) / most for _, count in found.histogram]


def map_caption(found: ErrorMap) -> str:
    """Return what a map shows, to follow the words "error map of"."""
    size = f"{counted(found.matrix[0], 'row')} by {counted(found.matrix[1], 'column')}"
    if found.cell == (1, 1):
        return f"{size}, with a cell for each element"
    return f"{size}; a cell shows the largest error among {math.prod(found.cell):,} neighbouring elements"


def level_names(found: ErrorMap) -> list[str]:
    """For each level of the map, from 0."""
    bounds = [f"up to {figure(found.largest / 10**power)}" for power in reversed(range(LEVELS))]
    return ["equal", *bounds, "NaN or infinity"]


def _histogram(found: ErrorMap, mark: str) -> list[str]:
    bars = (mark * math.ceil(share * _BAR) for share in bar_shares(found))
    rows = [(name, f"{count:,}", bar) for (name, count), bar in zip(found.histogram, bars, strict=True)]
    return [*table(rows, right=(0, 1)), "(bars on a log scale)"]


def _map(found: ErrorMap, shades: str) -> Iterator[str]:
    levels, last = found.levels, str(found.matrix[1] - 1)
    margin = len(str(found.matrix[0]))
    yield f"  {'':{margin}} 0" + (last.rjust(levels.shape[1] - 1) if levels.shape[1] > len(last) + 1 else "")
    for number, row in enumerate(levels):
        yield f"  {number * found.cell[0]:>{margin}} {''.join(shades[level] for level in row)}"
    names = enumerate(level_names(found))
    yield "  " + "   ".join(f"{shades[level]} {name}" for level, name in names if (levels == level).any())


def _traceback(comparison: Comparison, finding: Finding) -> list[str]:
    run = comparison.new.run(finding.origin).run if finding.name is None else None
    text = run.failure.traceback if run and run.failure else None
    return ["where it stopped", *(f"  {line}" for line in text.splitlines())] if text else []


def _code(comparison: Comparison, finding: Finding) -> Iterator[list[str]]:
    change = code_change(comparison, finding)
    if change is None:
        return
    if change.launch:
        settings = (
            f"  {each.path}: {setting_text(each.old)} -> {setting_text(each.new)}" for each in change.launch
        )
        yield ["launch differences", *settings]
    for title, lines in change.diffs():
        yield [f"diff: {title}", *(f"  {line.expandtabs(4)}" for line in lines)]
