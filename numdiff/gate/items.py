"""The names of the release checklist's items, and a constructor for each state that an item can be in."""

from collections.abc import Iterable
from typing import NamedTuple

from numdiff.judge.results import ChecklistItem

# A title names a subject and claims nothing, so that it reads rightly after "FAILED" as well as after a tick.
TITLES = {
    "complete": "Snapshot completeness",
    "intact": "Snapshot integrity",
    "separate": "Separate captures",
    "inputs": "Inputs",
    "coverage": "Required coverage",
    "device": "Required device",
    "missing": "Missing results",
    "types": "Dtypes and shapes",
    "nonfinite": "NaN and infinity",
    "crashes": "Crashes",
    "mutation": "Writes to inputs",
    "determinism": "Determinism",
    "tolerance": "Values",
    "waivers": "Waivers",
    "upgrade": "Required upgrade",
    "environment": "Environment",
}


class Objection(NamedTuple):
    """What keeps an item open. Reports print ``why`` and ``advice`` as prose, so users' text goes in ``facts``."""

    why: str  # One sentence.
    advice: str
    facts: tuple[str, ...]


NOTHING_COMPARED = Objection(
    "No numbers were compared.",
    "Capture kernels that run on both sides, and check that no rule or --only leaves them all out.",
    ("no result has finite values in both old and new that were judged",),
)


def ticked(key: str, facts: Iterable[str]) -> ChecklistItem:
    """Return an item that the facts prove."""
    return ChecklistItem(key, TITLES[key], "ticked", tuple(facts))


def not_required(key: str, reason: str) -> ChecklistItem:
    """Return an item that does not apply to this release."""
    return ChecklistItem(key, TITLES[key], "not required", (reason,))


def failed(key: str, objection: Objection) -> ChecklistItem:
    """Return an item that the evidence speaks against."""
    return ChecklistItem(key, TITLES[key], "failed", objection.facts, objection.why, objection.advice)


def unproven(key: str, objection: Objection) -> ChecklistItem:
    """Return an item that lacks evidence."""
    return ChecklistItem(key, TITLES[key], "unproven", objection.facts, objection.why, objection.advice)
