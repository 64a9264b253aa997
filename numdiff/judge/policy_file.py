"""Finding and reading ``numdiff.toml``, or ``[tool.numdiff]`` in ``pyproject.toml``."""

import codecs
import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

from numdiff.errors import NumdiffError
from numdiff.judge.policy import RULE_KEYS, Policy, rule_from
from numdiff.judge.policy_gate import RELEASE_KEYS, WAIVER_KEYS, read_check, read_demands, read_waiver
from numdiff.judge.policy_values import each_table, key_name, normalised, within

MAX_POLICY_BYTES = 4 << 20

_TABLES = ("rule", "waiver", "release", "check")
_HOMES = {"[[rule]]": RULE_KEYS, "[[waiver]]": WAIVER_KEYS, "[release]": RELEASE_KEYS}
# The marks of UTF-32 come first: one begins with one of UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def load_policy(path: str | os.PathLike[str] | None = None) -> Policy:
    """The policy in ``path``; without one, the nearest from the working directory upward, if there is any."""
    where, settings = _nearest() if path is None else _named(Path(path).expanduser())
    return within(where, partial(_policy, where), settings) if where else Policy()


def _policy(where: str, settings: dict[str, Any]) -> Policy:
    for key in settings:
        for table, keys in _HOMES.items():
            if key_name(key) in keys:
                raise NumdiffError(f"the key {key!r} belongs in a {table} table")
    tables = normalised(settings, _TABLES)
    return Policy(
        rules=each_table("rule", lambda each: rule_from(normalised(each, RULE_KEYS)), tables.get("rule", [])),
        path=where,
        waivers=each_table("waiver", read_waiver, tables.get("waiver", [])),
        demands=within("release", read_demands, tables.get("release", {})),
        check=within("check", partial(read_check, os.path.dirname(where)), tables.get("check", {})),
    )


def _named(path: Path) -> tuple[str, dict[str, Any]]:
    document = _parse(_read(path), path)
    section = _section(document, path)
    if section is None and path.name == "pyproject.toml":
        raise NumdiffError(f"{path} has no [tool.numdiff] table")
    for name in _TABLES:
        if section is not None and name in document:
            table = f"[[{name}]]" if isinstance(document[name], list) else f"[{name}]"
            raise NumdiffError(f"{path} has both {table} and [tool.numdiff]: keep one of them")
    return str(path), document if section is None else section


def _nearest() -> tuple[str | None, dict[str, Any]]:
    """The search ends at the root of a git checkout: what lies above it is not the project's."""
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
