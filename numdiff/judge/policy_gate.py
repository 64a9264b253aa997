"""The tables of a policy file that the gate reads: ``[[waiver]]``, ``[release]`` and ``[check]``."""

import os
from collections.abc import Iterator
from dataclasses import fields
from functools import partial
from typing import Any

from numdiff.dtypes import parse_dtype
from numdiff.errors import NumdiffError
from numdiff.judge.demands import CheckDefaults, Coverage, Demands, Upgrade
from numdiff.judge.policy_values import day, each_table, normalised, text, texts, within
from numdiff.judge.waivers import Waiver

WAIVER_KEYS = tuple(field.name for field in fields(Waiver))
COVERAGE_KEYS = tuple(field.name for field in fields(Coverage))
RELEASE_KEYS = (*COVERAGE_KEYS, "require", "device", "upgrade", "may_change")

_NEEDED = {"match": "a glob over ids", "reason": "why it may pass", "expires": "its last day, as YYYY-MM-DD"}
_MAIN_SETTING = {
    "device": "device.name",
    "gpu": "device.name",
    "git": "git.commit",
    "pytorch": "torch.version",
}


def read_waiver(table: Any) -> Waiver:
    values = normalised(table, WAIVER_KEYS)
    for key, meaning in _NEEDED.items():
        if key not in values:
            raise NumdiffError(f"it lacks {key}: {meaning}")
    problems = tuple(each.lower() for each in texts("problems", values.get("problems", "values")))
    values.update(expires=day("expires", values["expires"]), problems=problems)
    return Waiver(**values)


def read_demands(table: Any) -> Demands:
    values = normalised(table, RELEASE_KEYS)
    own = {key: values[key] for key in COVERAGE_KEYS if key in values}
    more = each_table("release.require", _coverage, values.get("require", []))
    return Demands(
        coverage=(*[_coverage(own)] * bool(own), *more),
        device=text("device", values["device"]) if "device" in values else None,
        upgrades=tuple(_upgrades(values.get("upgrade", {}))),
        may_change=texts("may_change", values.get("may_change", [])),
    )


def _coverage(table: Any) -> Coverage:
    values = normalised(table, COVERAGE_KEYS)
    backward = values.get("backward", False)
    if not isinstance(backward, bool):
        raise NumdiffError(f"backward must be true or false, not {backward!r}")
    kernels, backends, dtypes = (texts(key, values.get(key, [])) for key in ("kernels", "backends", "dtypes"))
    names = tuple(within("dtypes", parse_dtype, each).name for each in dtypes)
    return Coverage(kernels=kernels, backends=backends, dtypes=names, backward=backward)


def _upgrades(table: Any, prefix: str = "") -> Iterator[Upgrade]:
    """``triton = "3.6 -> 3.7"``. TOML reads an unquoted ``triton.version`` as a table in a table."""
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
            _setting(path), text(f"upgrade.{path}", old) if arrow else "*", text(f"upgrade.{path}", new)
        )


def _setting(path: str) -> str:
    if path.lower().startswith("variables."):
        return path
    path = path.lower()
    return path if "." in path else _MAIN_SETTING.get(path, f"{path}.version")


def read_check(folder: str, table: Any) -> CheckDefaults:
    """Paths are from the policy file's folder."""
    values = normalised(table, ("kernels", "baseline"))
    kernels = texts("kernels", values.get("kernels", []), commas=False)
    beside = partial(_beside, folder)
    baseline = beside(text("baseline", values["baseline"])) if "baseline" in values else None
    return CheckDefaults(tuple(beside(each) if _is_file(each) else each for each in kernels), baseline)


def _is_file(target: str) -> bool:
    return target.endswith(".py") or ".py:" in target or "/" in target


def _beside(folder: str, path: str) -> str:
    return path if "://" in path else os.path.join(folder, os.path.expanduser(path))
