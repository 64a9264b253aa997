"""A release's checklist, once it is filled in."""

from dataclasses import dataclass
from typing import Literal

ItemState = Literal["ticked", "failed", "unproven", "not required"]


@dataclass(frozen=True)
class ChecklistItem:
    key: str  # Fixed, for scripts.
    title: str
    state: ItemState
    evidence: tuple[str, ...]  # What was seen, a fact each.


@dataclass(frozen=True)
class Checklist:
    items: tuple[ChecklistItem, ...]
    digests: dict[str, str]  # Of each side's manifest, which holds the digest of every tensor.
    policy: str | None = None  # The file that the demands came from.

    @property
    def open_items(self) -> list[ChecklistItem]:
        return [item for item in self.items if item.state in ("failed", "unproven")]

    @property
    def status(self) -> int:
        """1 when an item fails, else 2 when one has no evidence."""
        states = {item.state for item in self.items}
        return 1 if "failed" in states else 2 if "unproven" in states else 0
