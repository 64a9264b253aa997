"""The terminal report: one screen, with the verdict on its last line."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from numdiff.diagnosis.groups import FailureGroup, diagnose
from numdiff.diagnosis.patterns import Inspection, inspect_failure
from numdiff.judge.results import Checklist, Comparison, Finding
from numdiff.judge.verdicts import BLOCKING_GAPS
from numdiff.report import checklist, overview
from numdiff.report.details import (
    COMMAND_LABEL,
    Line,
    context_of,
    details,
    dtypes_text,
    followers_text,
    headline,
    multiple_text,
    position_text,
    range_text,
    summary,
    tolerance_text,
)
from numdiff.report.layers import layer_table
from numdiff.text import cut, figure, listed, printable, shell_line, table, times, truncate

SCREEN_LINES = 40

_WIDTH = 400  # Of a message from a kernel; ``--all`` and the JSON report have it whole.
_SHOWN = {"differences": 4, "remarks": 3, "kernels": 6, "listed": 3}
_COLOURS = {
    "FAIL": "1;31",
    "FAILED": "1;31",
    "PASSED": "1;32",
    "INCOMPLETE": "1;33",
    "NOTHING COMPARED": "1;33",
    "CANNOT VERIFY": "1;33",
    "UNPROVEN": "1;33",
    "INCONCLUSIVE": "1;33",
    "UNJUDGED": "1;33",
    "WARNING": "1;33",
}
_REMARKS: dict[str, Callable[[Finding], Iterable[str]]] = {
    "WARNING": lambda each: each.warnings,
    "unjudged": lambda each: (
        [each.reason or ""] * (each.passed is None and each.reason not in (None, *each.warnings))
    ),
    "added": lambda each: [""] * (each.verdict == "added"),
    "note": lambda each: each.notes,
}
_TENSOR_COLUMNS = (
    *("verdict", "id", "dtype", "max abs", "at", "max rel", "max ULP"),
    *("beyond", "times limit", "vs reference", "limit"),
)


def render(comparison: Comparison, *, everything: bool = False, colour: bool = False) -> str:
    """With ``everything``, nothing is left out and each tensor is listed."""
    head = list(header(comparison, everything=everything))
    if comparison.checklist is not None:
        return layout([head, *_release(comparison, comparison.checklist, everything)], colour=colour)
    limit = None if everything else 1 if comparison.failures else _SHOWN["remarks"]
    said = [f"{label:<9} {text}" for label, text in remarks(comparison, limit=limit)]
    tail = [unsettled_lines(comparison, limit), said, _kernels(comparison, everything), _ending(comparison)]
    if everything:
        body = [*_every_failure(comparison), _tensors(comparison.findings)]
    else:
        used = sum(len(section) + 1 for section in (head, *tail) if section)
        body = _groups(comparison, SCREEN_LINES - used)
    return layout([head, *body, *tail], colour=colour)


def _release(comparison: Comparison, filled: Checklist, everything: bool) -> Iterator[Sequence[str]]:
    """A page to sign, and so longer than a screen."""
    yield from checklist.terminal_sections(comparison, filled, everything=everything)
    if everything:
        yield from (*_every_failure(comparison), _tensors(comparison.findings))
    yield ["  ".join(overview.verdict(comparison))]


def layout(sections: Iterable[Sequence[str]], *, colour: bool = False) -> str:
    shown = (map(printable, section) for section in sections if section)
    return "\n\n".join("\n".join(map(_painted, lines) if colour else lines) for lines in shown) + "\n"


def _painted(line: str) -> str:
    for word, code in _COLOURS.items():
        if line.startswith(f"{word} "):
            return f"\x1b[{code}m{word}\x1b[0m{line[len(word) :]}"
    return line


def header(comparison: Comparison, *, everything: bool, narrowing: bool = True) -> Iterator[str]:
    yield from table(overview.side_rows(comparison))
    if common := overview.in_common(comparison):
        yield f"same {common}"
    changes = [
        f"diff {each.path}: {overview.setting_text(each.old)} -> {overview.setting_text(each.new)}"
        for each in overview.other_differences(comparison)
    ]
    yield from cut(changes, None if everything else _SHOWN["differences"], "diff ")
    yield from (f"note {note}" for note in overview.general_notes(comparison, narrowing=narrowing))


def block(
    finding: Finding, look: Inspection | None = None, context: Iterable[Line] = (), *, whole: bool = False
) -> list[str]:
    """Return a finding's lines: the few that a failure needs, or with ``whole`` all that is known of it."""
    word = {False: "FAIL", True: "pass", None: "-"}[finding.passed]
    lines = [f"{word} {finding.verdict:<7} {finding.id}{_in_brackets(multiple_text(finding))}".rstrip()]
    for label, text in (details if whole else summary)(finding, look, context):
        parts = text.splitlines() if whole else [text if label == COMMAND_LABEL else truncate(text, _WIDTH)]
        lines += [f"  {'' if number else label:<10} {part}" for number, part in enumerate(parts)]
    return lines


def _in_brackets(text: str) -> str:
    return f"  ({text})" * bool(text)


def failure_sections(comparison: Comparison, room: int) -> list[list[str]]:
    """Return a block for each failure, ungrouped, in about ``room`` lines. ``assert_close`` reports in this way."""
    blocks = (block(each, inspect_failure(comparison, each)) for each in comparison.failures)
    return _fitted(blocks, [_named(each) for each in comparison.failures], room)


def _named(finding: Finding, text: str | None = None) -> str:
    return f"FAIL {finding.verdict:<7} {finding.id if text is None else text}"


def _fitted(blocks: Iterable[list[str]], names: Sequence[str], room: int) -> list[list[str]]:
    """As many in full as there is room for; then a few more by name."""
    sections: list[list[str]] = []
    for lines in blocks:
        rest = min(len(names) - len(sections) - 1, _SHOWN["listed"] + 1)
        if sections and len(lines) + 1 + rest + bool(rest) > room:
            break
        sections.append(lines)
        room -= len(lines) + 1
    return [*sections, cut(names[len(sections) :], max(room - 2, 0), "FAIL ")]


def _groups(comparison: Comparison, room: int) -> list[list[str]]:
    """A block for the first failure of each group."""
    found = diagnose(comparison)
    leaders = [(group.findings[0], group) for group in found.groups]
    blocks = (
        block(each, found.looks.get(each.id), context_of(comparison, each, group)) for each, group in leaders
    )
    folded = [f"FAIL {text} (--all)" for text in followers_text(found.followers)]
    if found.unexamined:
        folded.append(f"FAIL {len(found.unexamined):,} more, not searched for a pattern (--all)")
    folded = cut(folded, _SHOWN["listed"], "FAIL ")
    names = [_named(each, _summary(group, found.looks.get(each.id))) for each, group in leaders]
    return [*_fitted(blocks, names, room - len(folded) - bool(folded)), folded]


def _summary(group: FailureGroup, look: Inspection | None) -> str:
    said = "; ".join([truncate(headline(group.findings[0], look), _WIDTH // 2), *group.traits])
    ids = listed([each.id for each in group.findings], 1)
    return f"{ids}{_in_brackets(range_text(group.findings))}: {truncate(said, _WIDTH)}"


def _every_failure(comparison: Comparison) -> Iterator[list[str]]:
    found = diagnose(comparison, None)
    for group in found.groups:
        for each in group.findings:
            context = context_of(comparison, each, group if each is group.findings[0] else None)
            yield block(each, found.looks.get(each.id), context, whole=True)
    for each in found.followers:
        yield block(each, found.looks.get(each.id), context_of(comparison, each), whole=True)


def remarks(comparison: Comparison, *, limit: int | None, gate: bool = True) -> Iterator[Line]:
    """Yield what is said of the findings that do not fail: ``limit`` lines with each label, or all."""
    blocking = BLOCKING_GAPS[comparison.strictness]
    others = [
        _without_reason(each) if each.gap in blocking else each
        for each in comparison.findings
        if each.passed is not False
    ]

    def labelled(label: str, texts: Sequence[str]) -> list[Line]:
        return [(label, text) for text in cut(texts, limit, "")]

    yield from (("WARNING", warning) for warning in comparison.incomplete)
    yield from labelled("WARNING", comparison.warnings)
    for label, texts in checklist.remarks(comparison) if gate else ():
        yield from labelled(label, [truncate(text, _WIDTH) for text in texts])
    for label, said in _REMARKS.items():
        if limit is None:
            texts = [f"{each.id}: {text}" for each in others for text in said(each) if text]
        else:
            texts = [truncate(str(group), _WIDTH) for group in overview.grouped(others, said)]
        yield from labelled(label, texts)
    yield from labelled(
        "note", [truncate(note, _WIDTH) for note in overview.passing_code_changes(comparison)]
    )


def _without_reason(finding: Finding) -> Finding:
    """Drop what ``unsettled_lines`` has already said."""
    return replace(
        finding, reason=None, warnings=tuple(each for each in finding.warnings if each != finding.reason)
    )


def unsettled_lines(comparison: Comparison, limit: int | None) -> list[str]:
    """Say what could not be judged and what would settle it, for ``limit`` groups of findings or for all."""
    groups = overview.unsettled_groups(comparison)
    lines = []
    for group, advice in groups[:limit]:
        texts = (
            [truncate(str(group), _WIDTH)]
            if limit
            else [f"{each.id}: {each.reason}" for each in group.findings]
        )
        lines += [*(f"UNJUDGED  {text}" for text in texts), f"settle    {advice}"]
    rest = sum(len(group.findings) for group, _ in groups[limit or len(groups) :])
    return lines + [f"UNJUDGED  ... and {rest:,} more (--all)"] * bool(rest)


def _kernels(comparison: Comparison, everything: bool) -> list[str]:
    """Return the table of kernels. For two precisions of a model, that of its layers says more."""
    limit = None if everything else _SHOWN["kernels"] // 2 if comparison.failures else _SHOWN["kernels"] * 2
    if layers := layer_table(comparison, limit):
        return table(layers, right=(1, 2))
    rows = overview.kernel_table(comparison)
    if not rows[1:]:
        return []
    titles, *lines = table(rows, right=range(1, len(rows[0])))
    return [titles, *cut(lines, limit, "")]


def _tensors(findings: Sequence[Finding]) -> list[str]:
    return table([_TENSOR_COLUMNS, *map(_tensor_row, findings)], right=(3, 5, 6, 7, 8)) if findings else []


def _tensor_row(finding: Finding) -> tuple[str, ...]:
    start, measured = (finding.verdict, finding.id, dtypes_text(finding)), finding.assessment
    if measured is None:
        return (*start, *"-" * 7, tolerance_text(finding))
    sides = (measured.old_accuracy, measured.new_accuracy)
    return (
        *start,
        figure(measured.max_abs_error),
        position_text(measured.max_abs.index, finding.new) if measured.max_abs else "-",
        figure(measured.max_rel_error),
        figure(measured.max_ulp_error),
        figure(measured.exceeding),
        "-" if measured.limit_used is None or measured.nonfinite else times(measured.limit_used),
        " -> ".join(figure(side.rel_rms_error) for side in sides if side) or "-",
        tolerance_text(finding),
    )


def _ending(comparison: Comparison) -> list[str]:
    command = overview.next_command(comparison)
    hints = [f"next: {shell_line(command)}"] * bool(command)
    hints += [
        f"if it is right: {shell_line(words)}" for words in [checklist.accept_command(comparison)] if words
    ]
    return [*hints, "  ".join(overview.verdict(comparison))]
