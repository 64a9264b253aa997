"""The Markdown report, which fits a pull-request comment.

Other people's text is always inside a code span or a fence. Nothing there is markup, a link or a mention.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from numdiff.diagnosis.groups import diagnose
from numdiff.judge.results import Checklist, Comparison
from numdiff.report import checklist as gate
from numdiff.report import overview, terminal
from numdiff.report.details import context_of
from numdiff.text import printable, shell_line, truncate

MAX_BYTES = 60_000  # GitHub takes a comment of 65,536 characters. The rest is for a line of the user's own.

_WIDTH = 500  # Of one piece of text.
_SHARE = 3_000  # Bytes for each list but the failures, which get all that is left.
_FULL_FAILURES = 10
_BLOCK_LINES = 30
_STATES = {
    "ticked": "",
    "failed": "**FAILED** ",
    "unproven": "**NO EVIDENCE** ",
    "not required": "*Not required:* ",
}


@dataclass(frozen=True)
class _List:
    head: str
    entries: Sequence[str]

    def text(self, room: int) -> str:
        """As many entries as fit in so many bytes, and a count of the others."""
        lines, room = [self.head], room - _size(self.head) - 100
        for entry in self.entries:
            room -= _size(entry) + 1
            if room < 0:
                break
            lines.append(entry)
        rest = len(self.entries) - (len(lines) - 1)
        lines += [f"\n... and {rest:,} more: the JSON report has them all."] * bool(rest)
        return "\n".join(lines) if self.entries else ""


def render(comparison: Comparison) -> str:
    word, counts = overview.verdict(comparison)
    head = [f"## numdiff {comparison.command}: {word}", counts, _sides(comparison)]
    head += [_checklist(comparison.checklist)] if comparison.checklist else []
    tail = [each.text(_SHARE) for each in _lists(comparison)]
    failures = _failures(comparison, MAX_BYTES - sum(_size(part) + 2 for part in (*head, *tail)) - 10)
    return "\n\n".join(filter(None, [*head, *failures, *tail])) + "\n"


def render_error(command: str, message: str) -> str:
    """Return the report of a command that could not do its job."""
    return f"## numdiff {command}: ERROR\n\n{_fenced(message.splitlines()[-_BLOCK_LINES:])}\n"


def code(text: str, *, width: int = _WIDTH) -> str:
    """A code span."""
    text = printable(truncate(text, width))
    text = _within(text, width) or " "
    fence = "`" * (_longest_run(text) + 1)
    pad = " " * ("`" in (text[0], text[-1]))
    return f"{fence}{pad}{text}{pad}{fence}"


def _within(text: str, size: int) -> str:
    """Cut by bytes. A long run of backticks would need two more such runs around it."""
    text = re.sub("`{20,}", lambda run: f"{'`' * 17}...", text)
    data = text.encode()
    return text if len(data) <= size else data[: size - 3].decode(errors="ignore") + "..."


def _fenced(lines: Sequence[str]) -> str:
    text = "\n".join(_within(printable(line), 2 * _WIDTH) for line in lines)
    fence = "`" * max(_longest_run(text) + 1, 3)
    return f"{fence}text\n{text}\n{fence}"


def _longest_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _size(text: str) -> int:
    return len(text.encode())


def _row(*cells: str) -> str:
    return f"| {' | '.join(cell.replace('|', chr(92) + '|') for cell in cells)} |"


def _table_head(title: str, columns: Sequence[str]) -> str:
    return f"### {title}\n\n{_row(*columns)}\n|{'---|' * len(columns)}"


def _bullets(title: str, entries: Sequence[str]) -> _List:
    return _List(f"### {title}\n", [f"- {entry}" for entry in entries])


def _sides(comparison: Comparison) -> str:
    lines = [
        f"- **{name}** {code(location)}" + (f", {code(settings)}" if settings else "")
        for name, location, settings in overview.side_rows(comparison)
    ]
    lines += [f"- **same** {code(common)}" for common in [overview.in_common(comparison)] if common]
    lines += [f"- **first divergence** {code(id)}" for id in [comparison.first_divergence] if id]
    return "\n".join(lines)


def _checklist(checklist: Checklist) -> str:
    lines = [
        f"- [{'x' if item.state == 'ticked' else ' '}] {_STATES[item.state]}{item.title}: "
        + ", ".join(code(fact, width=200) for fact in gate.facts(item))
        for item in checklist.items
    ]
    return "\n".join(["### Checklist\n", *lines])


def _failures(comparison: Comparison, room: int) -> list[str]:
    """The first of each group in full, in up to half of the room; then the others by name."""
    found, blocks = diagnose(comparison), ["### Failures"]
    leaders = {group.findings[0].id: group for group in found.groups}
    ordered = [group.findings[0] for group in found.groups]
    ordered += [each for each in comparison.failures if each.id not in leaders]
    for finding in ordered[: min(len(leaders), _FULL_FAILURES)]:
        context = context_of(comparison, finding, leaders[finding.id])
        block = _fenced(terminal.block(finding, found.looks.get(finding.id), context)[:_BLOCK_LINES])
        if sum(map(_size, blocks)) + _size(block) > room // 2:
            break
        blocks.append(block)
    rows = [
        _row(each.verdict, code(each.id), code(gate.worst_text(each))) for each in ordered[len(blocks) - 1 :]
    ]
    rest = _List(_table_head("More failures", ("verdict", "id", "what")), rows)
    return [*blocks, rest.text(room - sum(_size(each) + 2 for each in blocks))] if ordered else []


def _lists(comparison: Comparison) -> Iterator[_List]:
    findings = comparison.findings
    unsettled = overview.unsettled_groups(comparison)
    yield _bullets(
        "Not judged", [f"{code(str(group))} To settle it: {code(advice)}" for group, advice in unsettled]
    )
    yield _bullets("Warnings", [code(each) for each in gate.warnings(comparison)])
    yield _bullets(
        "Waivers", [f"**{use.state}** {code(gate.waiver_text(use))}" for use in comparison.waivers]
    )
    yield _bullets("Waived", [code(gate.waived_text(each)) for each in findings if each.verdict == "waived"])
    yield _bullets("Accepted into old", [code(text) for text in gate.accept_texts(comparison)])
    yield _bullets("Since the first baseline", [code(f"{each.id}: {each}") for each in comparison.drifts])
    yield _bullets("Not covered", [code(text) for text in gate.not_covered(comparison)])
    rows = [_row(code(kernel), *figures) for kernel, *figures in overview.kernel_rows(comparison)]
    yield _List(_table_head("Kernels", overview.KERNEL_COLUMNS), rows)
    rows = [
        _row(*map(code, (each.path, overview.setting_text(each.old), overview.setting_text(each.new))))
        for each in comparison.environment
    ]
    yield _List(_table_head("Environment", ("setting", "old", "new")), rows)
    yield _bullets("Notes", [code(note) for note in overview.general_notes(comparison)])
    yield from _ending(comparison)


def _ending(comparison: Comparison) -> Iterator[_List]:
    if comparison.checklist is None:
        command = overview.next_command(comparison)
        yield _List("### Next\n", [_fenced([shell_line(command)])] if command else [])
        return
    cases = [
        _fenced([f"# {each.verdict}: {gate.worst_text(each)}", gate.command_for(comparison, each)])
        for each in gate.worst(comparison)
    ]
    yield _List("### Worst cases\n", cases)
    yield _bullets(
        "Digests", [f"**{side}** {code(digest)}" for side, digest in comparison.checklist.digests.items()]
    )
