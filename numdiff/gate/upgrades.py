"""Whether the environment changed as the policy expects, and in no other way."""

from collections.abc import Sequence
from typing import Any

from numdiff.gate.coverage import has_words
from numdiff.judge.comparison import Comparison
from numdiff.judge.demands import Demands, Upgrade
from numdiff.judge.signoff import Item
from numdiff.rule import glob_matches
from numdiff.snapshot.reading import Snapshot
from numdiff.snapshot.settings import flattened, value_text

_ALWAYS = ("git",)  # Any upgrade is a commit.
# Settings that say the same thing again.
_IMPLIED = {
    "torch.version": ("torch.commit",),
    "device.name": ("device.capability", "device.multiprocessors"),
}


def upgrade_item(old: Snapshot, new: Snapshot, upgrades: Sequence[Upgrade]) -> Item:
    title = "The expected upgrade happened"
    if not upgrades:
        return Item("upgrade", title, "not required", ("the policy expects none",))
    was, now = (flattened(side.manifest.environment) for side in (old, new))
    if not was or not now:
        return Item("upgrade", title, "unproven", ("a side records no environment",))
    faults = [fault for each in upgrades if (fault := _fault(each, was.get(each.path), now.get(each.path)))]
    happened = (_change(each.path, was.get(each.path), now.get(each.path)) for each in upgrades)
    return Item("upgrade", title, "failed" if faults else "ticked", tuple(faults or happened))


def _fault(upgrade: Upgrade, was: Any, now: Any) -> str | None:
    if was is None and now is None:
        return f"{upgrade.path} is recorded on neither side"
    if was == now:
        return f"{upgrade.path} is {was} on both sides"
    for side, value, wanted in (("old", was, upgrade.old), ("new", now, upgrade.new)):
        if not (_names(wanted, value) if upgrade.path == "device.name" else _fits(wanted, value)):
            return f"{upgrade.path} is {value_text(value)} in {side}, where {wanted} is expected"
    return None


def _fits(wanted: str, value: Any) -> bool:
    """``3.7`` fits 3.7.1 and 3.7+git, but not 3.70."""
    wanted, text = wanted.lower(), value_text(value).lower()
    return any(glob_matches(wanted + rest, text) for rest in ("", ".*", "+*"))


def _names(wanted: str, value: Any) -> bool:
    """A merged snapshot may record several devices, and all must fit."""
    return all(has_words(name, wanted) for name in value_text(value).split(" and "))


def environment_item(comparison: Comparison, old: Snapshot, demands: Demands) -> Item:
    title = "Nothing else in the environment changed"
    if not old.manifest.environment or not comparison.new.manifest.environment:
        return Item("environment", title, "unproven", ("a side records no environment",))
    expected = {path for each in demands.upgrades for path in (each.path, *_IMPLIED.get(each.path, ()))}
    allowed: list[str] = []
    others: list[str] = []
    for each in comparison.environment:
        if each.path not in expected:
            free = any(_covers(pattern, each.path) for pattern in (*_ALWAYS, *demands.may_change))
            (allowed if free else others).append(_change(each.path, each.old, each.new))
    if others:
        return Item("environment", title, "failed", tuple(others))
    same = len(flattened(old.manifest.environment).keys() - {each.path for each in comparison.environment})
    return Item(
        "environment",
        title,
        "ticked",
        (f"{same:,} settings are equal", *(f"allowed: {each}" for each in allowed)),
    )


def _covers(pattern: str, path: str) -> bool:
    return glob_matches(pattern.lower(), path.lower()) or path.lower().startswith(f"{pattern.lower()}.")


def _change(path: str, was: Any, now: Any) -> str:
    return f"{path}: {value_text(was)} -> {value_text(now)}"
