"""The terminal report: one screen, with the verdict on its last line."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from numdiff.judge.comparison import Comparison
from numdiff.judge.finding import UNCOVERED, Finding
from numdiff.report import overview
from numdiff.report.details import details, dtypes_text, position_text, tolerance_text
from numdiff.report.text import figure, percent, printable, shell_line, shortened, table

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
    "WARNING": "1;33",
}
_REMARKS: dict[str, Callable[[Finding], Iterable[str]]] = {
    "WARNING": lambda each: each.warnings,
    UNCOVERED: lambda each: [each.reason or ""] * (each.passed is None and each.reason not in each.warnings),
    "added": lambda each: [""] * (each.verdict == "added"),
    "note": lambda each: each.notes,
}
_TENSOR_COLUMNS = (
    *("verdict", "id", "dtype", "max abs", "at", "max rel", "max ULP"),
    *("beyond", "of limit", "vs reference", "tolerance"),
)


def render(comparison: Comparison, *, everything: bool = False, colour: bool = False) -> str:
    """With ``everything``, nothing is left out and each tensor is listed."""
    head = list(_header(comparison, everything))
    tail = [list(_remarks(comparison, everything)), _kernels(comparison, everything), _ending(comparison)]
    if everything:
        body = [*(block(each, whole=True) for each in comparison.failures), _tensors(comparison.findings)]
    else:
        used = sum(len(section) + 1 for section in (head, *tail) if section)
        body = failure_sections(comparison.failures, SCREEN_LINES - used)
    return layout([head, *body, *tail], colour=colour)


def layout(sections: Iterable[Sequence[str]], *, colour: bool = False) -> str:
    shown = (map(printable, section) for section in sections if section)
    return "\n\n".join("\n".join(map(_painted, lines) if colour else lines) for lines in shown) + "\n"


def _painted(line: str) -> str:
    for word, code in _COLOURS.items():
        if line.startswith(f"{word} "):
            return f"\x1b[{code}m{word}\x1b[0m{line[len(word) :]}"
    return line


def _cut(lines: Sequence[str], limit: int | None, label: str) -> list[str]:
    if limit is None or len(lines) <= limit + 1:
        return list(lines)
    return [*lines[:limit], f"{label}... and {len(lines) - limit:,} more (--all)"]


def _header(comparison: Comparison, everything: bool) -> Iterator[str]:
    yield from table(overview.side_rows(comparison))
    if common := overview.in_common(comparison):
        yield f"same {common}"
    changes = [
        f"diff {each.path}: {overview.setting_text(each.old)} -> {overview.setting_text(each.new)}"
        for each in overview.other_differences(comparison)
    ]
    yield from _cut(changes, None if everything else _SHOWN["differences"], "diff ")
    yield from (f"note {note}" for note in overview.general_notes(comparison))


def block(finding: Finding, *, whole: bool = False) -> list[str]:
    """All that is known of one failing finding."""
    lines = [f"FAIL {finding.verdict:<7} {finding.id}".rstrip()]
    for label, text in details(finding):
        parts = text.splitlines() if whole else [text if label == "to mend" else shortened(text, _WIDTH)]
        lines += [f"  {'' if number else label:<10} {part}" for number, part in enumerate(parts)]
    return lines


def failure_sections(failures: Sequence[Finding], room: int) -> list[list[str]]:
    """As many failures in full as there is room for, one of each kind first; then a few more by name."""
    ordered = _varied(failures)
    sections: list[list[str]] = []
    for finding in ordered:
        lines = block(finding)
        rest = min(len(ordered) - len(sections) - 1, _SHOWN["listed"] + 1)
        if sections and len(lines) + 1 + rest + bool(rest) > room:
            break
        sections.append(lines)
        room -= len(lines) + 1
    listed = [f"FAIL {each.verdict:<7} {each.id}" for each in ordered[len(sections) :]]
    return [*sections, _cut(listed, max(room - 2, 0), "FAIL ")]


def _varied(failures: Sequence[Finding]) -> list[Finding]:
    """The first of each verdict, then the first of each kernel, then the second of each."""
    seen: Counter[object] = Counter()
    ranks = []
    for finding in failures:
        ranks.append((seen[finding.verdict] > 0, seen[finding.kernel, finding.verdict]))
        seen.update([finding.verdict, (finding.kernel, finding.verdict)])
    return [failures[number] for number in sorted(range(len(failures)), key=ranks.__getitem__)]


def _remarks(comparison: Comparison, everything: bool) -> Iterator[str]:
    """What is said of the findings that do not fail."""
    others = [finding for finding in comparison.findings if finding.passed is not False]
    limit = None if everything else 1 if comparison.failures else _SHOWN["remarks"]
    yield from (f"WARNING   {warning}" for warning in comparison.incomplete)
    yield from _cut([f"WARNING   {warning}" for warning in comparison.warnings], limit, "WARNING   ")
    for label, said in _REMARKS.items():
        if everything:
            remarks = [f"{each.id}: {text}" for each in others for text in said(each) if text]
        else:
            remarks = [shortened(str(group), _WIDTH) for group in overview.grouped(others, said)]
        yield from _cut([f"{label:<9} {remark}" for remark in remarks], limit, f"{label:<9} ")


def _kernels(comparison: Comparison, everything: bool) -> list[str]:
    rows = overview.kernel_rows(comparison)
    if not rows:
        return []
    header, *lines = table([overview.KERNEL_COLUMNS, *rows], right=range(1, 7))
    limit = _SHOWN["kernels"] // 2 if comparison.failures else _SHOWN["kernels"] * 2
    return [header, *_cut(lines, None if everything else limit, "")]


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
        "-"
        if measured.limit_used is None
        else percent(measured.limit_used)
        if measured.limit_used < 10
        else ">10x",
        " -> ".join(figure(side.rel_rms_error) for side in sides if side) or "-",
        tolerance_text(finding),
    )


def _ending(comparison: Comparison) -> list[str]:
    command = overview.next_command(comparison)
    return [*[f"next: {shell_line(command)}"] * bool(command), "  ".join(overview.verdict(comparison))]
