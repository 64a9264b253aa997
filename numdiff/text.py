"""Formatting figures, lists, commands and other people's text, in the same way for every message and report."""

import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

# Control characters, line separators, the marks that reorder text, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return the text as one line with its control characters escaped, so that a terminal shows it and does not
    obey it.
    """
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def truncate(text: str, width: int) -> str:
    """Return the text on one line of at most ``width`` characters."""
    text = re.sub(r"\s*\n\s*", " ", text[: 4 * width].strip())
    return text if len(text) <= width else f"{text[: width - 3]}..."


def shorten(
    items: Sequence[str], limit: int | None, more: str = "and {:,} more", *, total: int | None = None
) -> list[str]:
    """Return the first ``limit`` items, then ``more`` filled in with the number that were left out, if any.

    Give ``total`` where ``items`` is only the start of a list that would be costly to build whole.
    """
    left_out = 0 if limit is None else (len(items) if total is None else total) - limit
    return [*items[:limit], more.format(left_out)] if left_out > 0 else list(items)


def listed(items: Sequence[str], limit: int, separator: str = ", ") -> str:
    """Return the first ``limit`` items as a phrase: ``a, b and 3 more``."""
    shown = shorten(items, limit)
    return " ".join([separator.join(shown[:limit]), *shown[limit:]])


def cut(
    lines: Sequence[str], limit: int | None, label: str = "", more: str = "... and {:,} more (--all)"
) -> list[str]:
    """Shorten the lines of a report. One line past the limit stays, since the count would take a line too."""
    return shorten(lines, None if limit is None or len(lines) <= limit + 1 else limit, label + more)


def first_of(items: Sequence[str]) -> str:
    """Return the first item, and say how many more there are like it."""
    return " ".join(shorten(items, 1, "(and {:,} more like it)"))


def shell_line(words: Iterable[str]) -> str:
    """Return a command that can be pasted into a shell."""
    return " ".join(map(_shell_word, words))


def _shell_word(word: str) -> str:
    if not _UNPRINTABLE.search(word):
        return shlex.quote(word)
    data = word.encode(errors="backslashreplace")  # The only quoting that spells a control character out.
    return "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in data) + "'"


def figure(value: Any) -> str:
    """Format an integer in full, and any other number to three digits."""
    if value is None:
        return "-"
    if isinstance(value, complex):
        return f"{value.real:.2e}{value.imag:+.2e}j"
    if isinstance(value, float):
        return "0" if value == 0 else f"{value:.2e}"
    return str(value) if isinstance(value, bool) else f"{value:,}"


def distinct_figures(*values: Any) -> list[str]:
    """Format numbers with as many digits as it takes to tell the first two apart."""
    if not all(isinstance(value, float) for value in values):
        return [figure(value) for value in values]
    digits = next((n for n in range(2, 17) if f"{values[0]:.{n}e}" != f"{values[1]:.{n}e}"), 2)
    return ["0" if value == 0 else f"{value:.{digits}e}" for value in values]


def percent(share: float) -> str:
    """Format a share as a whole percentage, without rounding a small one to 0."""
    return f"{share:.0%}" if share >= 0.005 or share == 0 else "<1%"


def times(share: float) -> str:
    """Format a multiple of a limit to three digits, or to as many more as it takes to tell it from 1."""
    if 1000 <= share < 1e6:
        return f"{float(f'{share:.3g}'):,.0f}"
    texts = (f"{share:.{digits}g}" for digits in range(3, 18))
    return next(text for text in texts if text != "1" or share == 1)


def counted(count: int, noun: str) -> str:
    """Return a count and its noun, in the plural where needed."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def index_text(index: Sequence[int]) -> str:
    """Format an element's index."""
    return f"[{', '.join(map(str, index))}]"


def table(rows: Sequence[Sequence[str]], *, right: Iterable[int] = ()) -> list[str]:
    """Return rows as lines with aligned columns. The columns in ``right`` hold numbers."""
    cells, numeric = [[printable(cell) for cell in row] for row in rows], set(right)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if column in numeric else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]


def size_text(count: float) -> str:
    """Format a number of bytes."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.0f} PB"
