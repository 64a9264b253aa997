"""The Markdown report, which fits a pull-request comment.

Other people's text is always inside a code span or a fence. Nothing there is markup, a link or a mention.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from numdiff.diagnosis.groups import diagnose
from numdiff.judge.results import Checklist, ChecklistItem, Comparison, severity
from numdiff.report import checklist as gate
from numdiff.report import overview, terminal
from numdiff.report.details import context_of
from numdiff.text import printable, shell_line, truncate

MAX_BYTES = 60_000  # GitHub takes a comment of 65,536 characters. The rest is for a line of the user's own.

_WIDTH = 500  # Of one piece of text.
_SHARE = 3_000  # Bytes for each list but the failures, which get all that is left.
_OPEN_ITEMS = 8_000  # Bytes for the facts under a release's open items, and as many for their evidence.
_FULL_FAILURES = 10
_BLOCK_LINES = 30


@dataclass(frozen=True)
class _List:
    head: str
    entries: Sequence[str]

    def text(self, room: int) -> str:
        """Return as many entries as fit in so many bytes, and a count of the others."""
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
    """Return the report, in at most ``MAX_BYTES``."""
    word, lines = gate.heading(comparison)
    head = [f"## numdiff {comparison.command}: {word}", *map(_prose, lines), _sides(comparison)]
    if comparison.checklist is None:
        tail = [*_remarks(comparison), *_overview(comparison), _next(comparison)]
    else:
        head += _release(comparison, comparison.checklist)
        tail = [_worst_cases(comparison), *_overview(comparison)]
    texts = [each.text(_SHARE) for each in tail]
    failures = _failures(comparison, MAX_BYTES - sum(_size(part) + 2 for part in (*head, *texts)) - 10)
    return "\n\n".join(filter(None, [*head, *failures, *texts])) + "\n"


def render_error(command: str, message: str) -> str:
    """Return the report of a command that could not do its job."""
    return f"## numdiff {command}: ERROR\n\n{_fenced(message.splitlines()[-_BLOCK_LINES:])}\n"


def code(text: str, *, width: int = _WIDTH) -> str:
    """Return text as a code span of at most about ``width`` bytes."""
    text = printable(truncate(text, width))
    text = _within(text, width) or " "
    fence = "`" * (_longest_run(text) + 1)
    pad = " " * ("`" in (text[0], text[-1]))
    return f"{fence}{pad}{text}{pad}{fence}"


def _prose(text: str) -> str:
    """Return a heading's line as it is, or as code if it holds a name that could be read as markup or a mention."""
    return (
        text
        if re.fullmatch(r"[A-Za-z0-9 ,.:;()-]*", text) and not re.search(r"\w[.:]\w", text)
        else code(text)
    )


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


def _release(comparison: Comparison, checklist: Checklist) -> Iterator[str]:
    """Yield a release's report from its open items to the evidence for them."""
    opened = gate.open_items(comparison, checklist)
    share = _OPEN_ITEMS // max(len(opened), 1)  # So that every open item is there, however many are.
    if opened:
        yield "\n".join(["### Open items\n", *(_open_item(comparison, each, share) for each in opened)])
    yield _bullets("Instead of a fix", gate.ways_without_a_fix(comparison)).text(_SHARE)
    closed = [_closed_item(comparison, item) for item in gate.closed_items(checklist)]
    yield "\n".join([f"### {'Other items' if opened else 'Items'}\n", *closed]) if closed else ""
    yield from (each.text(_SHARE // 2) for each in _remark_lists(comparison))
    yield "### Sign-off"
    yield "\n".join(_signed(label, texts) for label, texts in gate.sign_off(comparison, checklist).items())
    yield "Name, date and signature: " + "\\_" * 30
    yield "## Appendix"
    for each in opened:
        head = f'### <a name="{_anchor(each.item)}"></a>Evidence: {each.item.title}\n'
        yield _List(head, [f"- {code(str(fact))}" for fact in each.evidence]).text(share)


def _anchor(item: ChecklistItem) -> str:
    return f"numdiff-evidence-{item.key}"


def _open_item(comparison: Comparison, opened: gate.OpenItem, room: int) -> str:
    item = opened.item
    state = gate.state_word(comparison, item)
    lines = [f"- [ ] **{state}: {item.title}.** {item.why} [Evidence](#{_anchor(item)})"]
    lines += [code(str(fact), width=min(room // len(opened.brief), 2 * _WIDTH)) for fact in opened.brief]
    lines += [f"And {opened.left_out:,} more."] * bool(opened.left_out)
    return "\n  - ".join([*lines, f"Next: {opened.advice}" + f" {code(opened.fix)}" * bool(opened.fix)])


def _closed_item(comparison: Comparison, item: ChecklistItem) -> str:
    said = ", ".join(code(fact, width=150) for fact in gate.facts(item))
    if item.state != "ticked":
        return f"- {item.title}: not required, as {said}"
    return f"- [x] {item.title}{' (**waived**)' * (gate.state_word(comparison, item) == 'waived')}: {said}"


def _signed(label: str, texts: list[str]) -> str:
    said = [code(text, width=2 * _WIDTH) for text in texts]
    if len(said) == 1:
        return f"- **{label}** {said[0]}"
    return _List(f"- **{label}**", [f"  - {each}" for each in said]).text(2 * _SHARE)


def _failures(comparison: Comparison, room: int) -> list[str]:
    """Return the worst failure of each group in full, in up to half of the room, and then the others by name."""
    found, blocks = diagnose(comparison), ["### Failures"]
    leaders = {group.findings[0].id: group for group in found.groups}
    ordered = [group.findings[0] for group in found.groups]
    for finding in ordered[:_FULL_FAILURES]:
        context = context_of(comparison, finding, leaders[finding.id])
        block = _fenced(terminal.block(finding, found.looks.get(finding.id), context)[:_BLOCK_LINES])
        if sum(map(_size, blocks)) + _size(block) > room // 2:
            break
        blocks.append(block)
    shown = {each.id for each in ordered[: len(blocks) - 1]}
    others = sorted((each for each in comparison.failures if each.id not in shown), key=severity)
    rows = [_row(each.verdict, code(each.id), code(gate.worst_text(each))) for each in others]
    rest = _List(_table_head("More failures", ("verdict", "id", "what")), rows)
    return [*blocks, rest.text(room - sum(_size(each) + 2 for each in blocks))] if comparison.failures else []


def _remarks(comparison: Comparison) -> Iterator[_List]:
    yield _bullets(
        "Not judged", [code(str(fact), width=2 * _WIDTH) for fact in gate.unsettled_facts(comparison)]
    )
    yield _bullets("Waivers", [code(gate.waiver_text(use), width=2 * _WIDTH) for use in comparison.waivers])
    yield from _remark_lists(comparison)


def _remark_lists(comparison: Comparison) -> Iterator[_List]:
    for title, said in gate.remark_lists(comparison).items():
        yield _bullets(title, [code(str(fact)) for fact in said])


def _overview(comparison: Comparison) -> Iterator[_List]:
    titles, *kernels = overview.kernel_table(comparison)
    yield _List(
        _table_head("Kernels", titles), [_row(code(kernel), *figures) for kernel, *figures in kernels]
    )
    rows = [
        _row(*map(code, (each.path, overview.setting_text(each.old), overview.setting_text(each.new))))
        for each in comparison.environment
    ]
    yield _List(_table_head("Environment", ("setting", "old", "new")), rows)
    yield _bullets("Notes", [code(note) for note in overview.general_notes(comparison)])


def _next(comparison: Comparison) -> _List:
    command = overview.next_command(comparison)
    return _List("### Next\n", [_fenced([shell_line(command)])] if command else [])


def _worst_cases(comparison: Comparison) -> _List:
    cases = [
        _fenced([f"# {each.verdict}: {gate.worst_text(each)}", gate.command_for(comparison, each)])
        for each in gate.worst(comparison)
    ]
    return _List("### Worst cases\n", cases)
