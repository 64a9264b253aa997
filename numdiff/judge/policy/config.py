"""Finding and reading ``numdiff.toml``, or ``[tool.numdiff]`` in ``pyproject.toml``."""

import codecs
import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from datetime import date, datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from numdiff.dtypes import parse_dtype
from numdiff.errors import NumdiffError, unknown
from numdiff.judge.policy.name_map import NameMap, read_maps
from numdiff.judge.policy.rules import (
    RULE_KEYS,
    CheckDefaults,
    Coverage,
    Policy,
    ReleaseRequirements,
    Upgrade,
    rule_from,
    strictness_of,
)
from numdiff.judge.policy.waiver import Waiver

MAX_POLICY_BYTES = 4 << 20

WAIVER_KEYS = tuple(field.name for field in fields(Waiver))


COVERAGE_KEYS = tuple(field.name for field in fields(Coverage))


RELEASE_KEYS = (*COVERAGE_KEYS, "require", "device", "upgrade", "may_change")


_TABLES = ("rule", "waiver", "release", "check", "map")
_GAP_SWITCHES = ("strict", "allow_inconclusive")
_TOP_SWITCHES = (*_GAP_SWITCHES, "allow_dtype_change")
_HOMES = {"[[rule]]": RULE_KEYS, "[[waiver]]": WAIVER_KEYS, "[release]": RELEASE_KEYS}
# The marks of UTF-32 come first: one begins with one of UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def load_policy(path: str | os.PathLike[str] | None = None) -> Policy:
    """Read the policy in ``path``, or else the nearest one from the working directory upward, if there is any."""
    where, settings = _nearest() if path is None else _named(Path(path).expanduser())
    return _within(where, partial(_policy, where), settings) if where else Policy()


def _policy(where: str, settings: dict[str, Any]) -> Policy:
    for key in settings:
        for table, keys in _HOMES.items():
            if _key_name(key) in keys:
                raise NumdiffError(f"the key {key!r} belongs in a {table} table")
    tables = _normalise(settings, (*_TABLES, *_TOP_SWITCHES))
    switches = {key: _switch(key, tables.get(key, False)) for key in _GAP_SWITCHES}
    return Policy(
        rules=_each_table(
            "rule", lambda each: rule_from(_normalise(each, RULE_KEYS)), tables.get("rule", [])
        ),
        path=where,
        waivers=_each_table("waiver", _read_waiver, tables.get("waiver", [])),
        requirements=_within("release", _read_requirements, tables.get("release", {})),
        check=_within("check", partial(_read_check, os.path.dirname(where)), tables.get("check", {})),
        strictness=strictness_of(**switches) or "default",
        maps=_within("map", _read_map_table, tables.get("map", {})),
        allow_dtype_change=_switch("allow_dtype_change", tables.get("allow_dtype_change", False)),
    )


def _read_map_table(table: Any) -> tuple[NameMap, ...]:
    for key, value in table.items() if isinstance(table, dict) else ():
        if _key_name(key) in _TOP_SWITCHES and isinstance(_convert(_key_name(key), value), bool):
            raise NumdiffError(f"the key {key!r} belongs at the top of the policy, above every table")
    return read_maps(table)


def _named(path: Path) -> tuple[str, dict[str, Any]]:
    document = _parse(_read(path), path)
    section = _section(document, path)
    if section is None and path.name == "pyproject.toml":
        raise NumdiffError(f"{path} has no [tool.numdiff] table")
    for name in (*_TABLES, *_TOP_SWITCHES):
        if section is not None and name in document:
            table = (
                f"[[{name}]]"
                if isinstance(document[name], list)
                else f"[{name}]"
                if name in _TABLES
                else name
            )
            raise NumdiffError(f"{path} has both {table} and [tool.numdiff]: keep one of them")
    return str(path), document if section is None else section


def _nearest() -> tuple[str | None, dict[str, Any]]:
    """Find the nearest policy. The search ends at the root of a git checkout, since the project ends there."""
    here = Path.cwd()
    for steps, folder in enumerate((here, *here.parents)):
        own, shared = (Path(*[".."] * steps, name) for name in ("numdiff.toml", "pyproject.toml"))
        if os.path.lexists(own):
            return _named(own)
        if os.path.isfile(shared) and re.search(
            r"\btool\W+numdiff\b|^\s*\[tool]", text := _read(shared), re.M
        ):
            section = _section(_parse(text, shared), shared)
            if section is not None:
                return str(shared), section
        if os.path.exists(folder / ".git"):
            break
    return None, {}


def _section(document: dict[str, Any], path: Path) -> dict[str, Any] | None:
    tools = document.get("tool")
    section = tools.get("numdiff") if isinstance(tools, dict) else None
    if not isinstance(section, dict | None):
        raise NumdiffError(f"{path}: tool.numdiff must be a table; write each rule as [[tool.numdiff.rule]]")
    return section


def _read(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_POLICY_BYTES + 1)
    except OSError as error:
        raise NumdiffError(f"cannot read the policy {path}: {error.strerror}") from None
    if len(data) > MAX_POLICY_BYTES:
        raise NumdiffError(f"{path} is past the limit of {MAX_POLICY_BYTES:,} bytes for a policy")
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError:  # Keys and numbers are ASCII, so the guess touches only comments and reasons.
        text = data.decode("cp1252", errors="replace")
    return re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff").rstrip("\x1a"))


def _encoding(data: bytes) -> str:
    marked = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if marked is None and b"\0" in data[:2]:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return marked or "utf-8"


def _parse(text: str, path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(text)
    except RecursionError:
        raise NumdiffError(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise NumdiffError(f"{path} is not valid TOML: {error}{_quoted_line(text, str(error))}") from None


def _quoted_line(text: str, message: str) -> str:
    found = re.search(r"line (\d+)", message)
    line = (text.split("\n")[int(found[1]) - 1] if found else text.rstrip().rpartition("\n")[2]).strip(" \t")
    if re.search("[\u201c\u201d\u2018\u2019]", line):
        return f": {line[:80]!r} has curly quotes; use straight ones"
    if "\xa0" in line:
        return f": {line[:80]!r} has a no-break space; use a plain one"
    return f": {line[:80]!r}" if line else ""


# Reading the ``[[waiver]]``, ``[release]`` and ``[check]`` tables.


_NEEDED = {"match": "a glob over ids", "reason": "why it may pass", "expires": "its last day, as YYYY-MM-DD"}
_MAIN_SETTING = {
    "device": "device.name",
    "gpu": "device.name",
    "git": "git.commit",
    "pytorch": "torch.version",
}


def _read_waiver(table: Any) -> Waiver:
    values = _normalise(table, WAIVER_KEYS)
    for key, meaning in _NEEDED.items():
        if key not in values:
            raise NumdiffError(f"it lacks {key}: {meaning}")
    problems = tuple(each.lower() for each in _texts("problems", values.get("problems", "values")))
    values.update(expires=_day("expires", values["expires"]), problems=problems)
    return Waiver(**values)


def _read_requirements(table: Any) -> ReleaseRequirements:
    values = _normalise(table, RELEASE_KEYS)
    own = {key: values[key] for key in COVERAGE_KEYS if key in values}
    more = _each_table("release.require", _coverage, values.get("require", []))
    return ReleaseRequirements(
        coverage=(*[_coverage(own)] * bool(own), *more),
        device=_text("device", values["device"]) if "device" in values else None,
        upgrades=tuple(_upgrades(values.get("upgrade", {}))),
        may_change=_texts("may_change", values.get("may_change", [])),
    )


def _coverage(table: Any) -> Coverage:
    values = _normalise(table, COVERAGE_KEYS)
    backward = _switch("backward", values.get("backward", False))
    kernels, backends, dtypes = (
        _texts(key, values.get(key, [])) for key in ("kernels", "backends", "dtypes")
    )
    names = tuple(_within("dtypes", parse_dtype, each).name for each in dtypes)
    return Coverage(kernels=kernels, backends=backends, dtypes=names, backward=backward)


def _upgrades(table: Any, prefix: str = "") -> Iterator[Upgrade]:
    """Read entries such as ``triton = "3.6 -> 3.7"``. TOML reads an unquoted ``triton.version`` as a nested table."""
    if not isinstance(table, dict):
        raise NumdiffError(f'upgrade must be a table such as {{ triton = "3.6 -> 3.7" }}, not {table!r}')
    for key, value in table.items():
        path = prefix + key.strip()
        if isinstance(value, dict) and path.count(".") < 8:
            yield from _upgrades(value, f"{path}.")
            continue
        if not isinstance(value, str):
            why = ", as a number cannot tell 3.1 from 3.10" if isinstance(value, float) else ""
            raise NumdiffError(
                f'upgrade.{path} must be in quotes{why}: "NEW", "OLD -> NEW", or "*" for any change'
            )
        old, arrow, new = value.replace("\u2192", "->").replace("=>", "->").rpartition("->")
        yield Upgrade(
            _setting(path), _text(f"upgrade.{path}", old) if arrow else "*", _text(f"upgrade.{path}", new)
        )


def _setting(path: str) -> str:
    if path.lower().startswith("variables."):
        return path
    path = path.lower()
    return path if "." in path else _MAIN_SETTING.get(path, f"{path}.version")


def _read_check(folder: str, table: Any) -> CheckDefaults:
    """Read the ``[check]`` table. Its paths are relative to the policy file's folder."""
    values = _normalise(table, ("kernels", "baseline"))
    kernels = _texts("kernels", values.get("kernels", []), commas=False)
    beside = partial(_relative_to, folder)
    baseline = beside(_text("baseline", values["baseline"])) if "baseline" in values else None
    return CheckDefaults(tuple(beside(each) if _is_file(each) else each for each in kernels), baseline)


def _is_file(target: str) -> bool:
    return target.endswith(".py") or ".py:" in target or "/" in target


def _relative_to(folder: str, path: str) -> str:
    return path if "://" in path else os.path.join(folder, os.path.expanduser(path))


# Reading keys and values as people type them.

T = TypeVar("T")

MAX_TABLES = 10_000  # Of each kind.

_NUMBERS = (
    *("rtol", "atol", "ulps", "min_sqnr", "mean_rel_error"),
    *("max_abs_error", "max_rel_error", "max_ulp_error"),
)
_COUNTS = ("outliers", "max_nonfinite")
_SWITCHES = ("exact", "unordered", "ignore", "unmeasured", "backward", *_TOP_SWITCHES)
_WORDS = {"true": True, "yes": True, "false": False, "no": False}
_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d{1,2})\2(\d{1,2})([T ]\d\d?:\d\d.*)?")
_MONTH_BY_NAME = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")


def _key_name(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _normalise(table: Any, known: Iterable[str]) -> dict[str, Any]:
    """Return a table with keys such as ``min-sqnr`` and ``RTOL`` respelt, and quoted values converted to their
    type.
    """
    if not isinstance(table, dict):
        raise NumdiffError("it must be one table, begun by its name in single brackets")
    result = {}
    for key, value in table.items():
        name = _key_name(key)
        if name not in known and name in (*_TOP_SWITCHES, "map"):
            raise NumdiffError(f"the key {key!r} belongs at the top of the policy, above every table")
        if name not in known:
            raise unknown("key", key, known)
        if name in result:
            raise NumdiffError(f"the key {name!r} is given twice")
        result[name] = _convert(name, value)
    return result


def _convert(key: str, value: Any) -> Any:
    """Convert a value to its key's type. One that is not understood is left for its reader to refuse."""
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


def _within(where: str, read: Callable[[Any], T], value: Any) -> T:
    try:
        return read(value)
    except NumdiffError as error:
        raise NumdiffError(f"{where}: {error}") from None


def _each_table(name: str, read: Callable[[Any], T], tables: Any) -> tuple[T, ...]:
    tables = [tables] if isinstance(tables, dict) else tables
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise NumdiffError(f"{name} must be a list of tables: begin each with [[{name}]]")
    if len(tables) > MAX_TABLES:
        raise NumdiffError(f"it has {len(tables):,} {name}s, past the limit of {MAX_TABLES:,}")
    return tuple(_within(f"{name} {number}", read, table) for number, table in enumerate(tables, 1))


def _switch(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise NumdiffError(f"{key} must be true or false, not {value!r}")
    return value


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise NumdiffError(f"{key} must be text in quotes that is not blank, not {value!r}")
    return value.strip()


def _texts(key: str, value: Any, *, commas: bool = True) -> tuple[str, ...]:
    """Read a list of texts, or a single one. With ``commas``, "a, b" is two, unless it names a backend's
    configuration.
    """
    items = [_text(key, each) for each in (value if isinstance(value, list) else [value])]
    pieces = (
        piece for each in items for piece in (each.split(",") if commas and "@" not in each else [each])
    )
    return tuple(_text(key, piece) for piece in pieces)


def _day(key: str, value: Any) -> date:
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
