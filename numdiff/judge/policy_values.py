"""A policy file's keys and values as people type them."""

import contextlib
import re
from collections.abc import Callable, Iterable
from datetime import date, datetime
from typing import Any, TypeVar

from numdiff.errors import NumdiffError, unknown

T = TypeVar("T")

MAX_TABLES = 10_000  # Of each kind.

_NUMBERS = (
    *("rtol", "atol", "ulps", "min_sqnr", "mean_rel_error"),
    *("max_abs_error", "max_rel_error", "max_ulp_error"),
)
_COUNTS = ("outliers", "max_nonfinite")
_SWITCHES = ("exact", "unordered", "ignore", "unmeasured", "backward")
_WORDS = {"true": True, "yes": True, "false": False, "no": False}
_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d{1,2})\2(\d{1,2})([T ]\d\d?:\d\d.*)?")
_MONTH_BY_NAME = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")


def key_name(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def normalised(table: Any, known: Iterable[str]) -> dict[str, Any]:
    """``min-sqnr`` and ``RTOL`` by their own names, and values in quotes as their key's type."""
    if not isinstance(table, dict):
        raise NumdiffError("it must be one table, begun by its name in single brackets")
    result = {}
    for key, value in table.items():
        name = key_name(key)
        if name not in known:
            raise unknown("key", key, known)
        if name in result:
            raise NumdiffError(f"the key {name!r} is given twice")
        result[name] = _typed(name, value)
    return result


def _typed(key: str, value: Any) -> Any:
    """A value that is not understood is left for its reader to refuse."""
    if isinstance(value, str):
        value = value.strip()
        if key == "command":
            return value.lower()
        if key in _SWITCHES:
            return _WORDS.get(value.lower(), value)
        if key in _NUMBERS or key in _COUNTS:
            if re.fullmatch(r"[1-9]\d{0,2}\.000", value):
                raise NumdiffError(
                    f"{key} = {value!r} is ambiguous: write {value[:-4]} or {value.replace('.', '')}"
                )
            with contextlib.suppress(ValueError):
                value = float(value)
    return int(value) if key in _COUNTS and isinstance(value, float) and value.is_integer() else value


def within(where: str, read: Callable[[Any], T], value: Any) -> T:
    try:
        return read(value)
    except NumdiffError as error:
        raise NumdiffError(f"{where}: {error}") from None


def each_table(name: str, read: Callable[[Any], T], tables: Any) -> tuple[T, ...]:
    tables = [tables] if isinstance(tables, dict) else tables
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise NumdiffError(f"{name} must be a list of tables: begin each with [[{name}]]")
    if len(tables) > MAX_TABLES:
        raise NumdiffError(f"it has {len(tables):,} {name}s, past the limit of {MAX_TABLES:,}")
    return tuple(within(f"{name} {number}", read, table) for number, table in enumerate(tables, 1))


def text(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise NumdiffError(f"{key} must be text in quotes that is not blank, not {value!r}")
    return value.strip()


def texts(key: str, value: Any, *, commas: bool = True) -> tuple[str, ...]:
    """A list, or one text. With ``commas``, "a, b" is two, unless it names a backend's configuration."""
    items = [text(key, each) for each in (value if isinstance(value, list) else [value])]
    pieces = (
        piece for each in items for piece in (each.split(",") if commas and "@" not in each else [each])
    )
    return tuple(text(key, piece) for piece in pieces)


def day(key: str, value: Any) -> date:
    if isinstance(value, date):
        return value.date() if isinstance(value, datetime) else value
    said = value if isinstance(value, str) else ""
    with contextlib.suppress(ValueError):
        if found := _YEAR_FIRST.fullmatch(said):
            return date(int(found[1]), int(found[3]), int(found[4]))
    for form in _MONTH_BY_NAME:
        with contextlib.suppress(ValueError):
            return datetime.strptime(" ".join(re.split(r"[\s,-]+", said)), form).date()
    unsure = re.fullmatch(r"\d{1,2}[-/.]\d{1,2}[-/.]\d{2,4}", said)
    cause = "does not say which number is the month" if unsure else "is no day of the calendar"
    raise NumdiffError(f"{key} = {value!r} {cause}: write it as YYYY-MM-DD")
