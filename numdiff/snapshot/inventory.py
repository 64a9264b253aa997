"""Listing what a snapshot holds, and checking it against its digests, for ``numdiff show``."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from numdiff.errors import DamagedError, NumdiffError
from numdiff.snapshot.calls import describe_call
from numdiff.snapshot.ids import id_matches, join_id, no_match, role
from numdiff.snapshot.integrity import matches_digest
from numdiff.snapshot.manifest import (
    RECORDING,
    Entry,
    Placement,
    Summary,
    leaf_names,
    runs_of,
    with_parts_and_repeats,
)
from numdiff.snapshot.reader import RunRef, Snapshot
from numdiff.snapshot.recordings import SETTING, never_called
from numdiff.snapshot.summary import summarise
from numdiff.snapshot.tensors import spec_text


@dataclass(frozen=True, slots=True)
class InventoryItem:
    """One row of the list. It is a tensor if it has an entry, and otherwise a plain value or a note about a run."""

    id: str
    entry: Entry | None = None
    summary: Summary | None = None
    notes: tuple[str, ...] = ()
    fault: str | None = None

    @property
    def size(self) -> int:
        """The number of stored values."""
        return math.prod(self.entry.shape) if self.entry else 0


@dataclass(frozen=True)
class Inventory:
    """The items of one snapshot that match a pattern."""

    snapshot: Snapshot
    items: list[InventoryItem]
    pattern: str | None
    checked: bool  # The digests were.

    @property
    def status(self) -> int:
        if any(item.fault for item in self.items):
            return 1
        return 2 if self.checked and self.snapshot.incomplete else 0


def take_inventory(snapshot: Snapshot, pattern: str | None = None, *, check: bool = False) -> Inventory:
    """List the snapshot's items. With ``check``, also read each tensor and compare it with its digest."""
    if check and snapshot.manifest.kind not in ("capture", RECORDING):
        raise NumdiffError(f"{snapshot.location} is not a capture, so it has no digests to check")
    found = list(_leaves(snapshot, settings=pattern is not None or snapshot.manifest.kind != RECORDING))
    chosen = [leaf for leaf in found if pattern is None or id_matches(pattern, leaf[0])]
    if pattern is not None and not chosen:
        raise no_match(pattern, [leaf[0] for leaf in found])
    idle = [name for name in never_called(snapshot) if pattern is None or id_matches(pattern, name)]
    items = [_item(*leaf, check=check) for leaf in chosen]
    items += [
        each for each in _unlisted(snapshot, check=check) if pattern is None or id_matches(pattern, each.id)
    ]
    items += _calls(snapshot, [id for id, _, _ in chosen])
    items += [InventoryItem(name, notes=("never called, so not recorded",)) for name in idle]
    return Inventory(snapshot, items, pattern, check)


def _leaves(snapshot: Snapshot, *, settings: bool) -> Iterator[tuple[str, RunRef, str | None]]:
    for case in snapshot.manifest.applicable_cases:
        for label, run in runs_of(case):
            ref = RunRef(snapshot, run, "it")
            if run.failure or run.skipped is not None or run.notes:
                yield join_id(case.id, label), ref, None
            names = [name for name in leaf_names(run) if settings or role(name) != SETTING]
            yield from ((join_id(case.id, label, name), ref, name) for name in names)


def _calls(snapshot: Snapshot, ids: list[str]) -> Iterator[InventoryItem]:
    """Yield where the program made each call whose case holds one of the ids."""
    listed = {"/".join(id.split("/")[:2]) for id in ids}
    for case in snapshot.manifest.cases:
        if case.call and case.id in listed:
            yield InventoryItem(case.id, notes=(f"called at {describe_call(case.call)}",))


def _unlisted(snapshot: Snapshot, *, check: bool) -> Iterator[InventoryItem]:
    for case in snapshot.manifest.cases:
        for label, run in runs_of(case):
            for name, said in snapshot.unlisted(case, run):
                id = join_id(case.id, label, name)
                yield InventoryItem(id, fault=said) if check else InventoryItem(id, notes=(said,))


def _item(id: str, ref: RunRef, name: str | None, *, check: bool) -> InventoryItem:
    if name is None:
        return InventoryItem(id, notes=tuple(filter(None, (ref.run.stop_reason("it"), *ref.run.notes))))
    entry = ref.run.tensors.get(name)
    if entry is None:
        unread = ref.run.unread.get(name)
        return InventoryItem(
            id, notes=(f"unread: {unread}" if unread else f"is {spec_text(ref.spec(name))}",)
        )
    notes = (
        ref.unwritten_text(name),
        _placement_text(entry.placement) if entry.placement else None,
        "varies from run to run" if entry.repeats else None,
        "with measured noise" if entry.noise else entry.no_noise and f"no measured noise: {entry.no_noise}",
    )
    try:
        array = ref.tensor(name).array
        fault = _edit(ref.snapshot, entry) if check else None
        summary = summarise(array) if fault or entry.summary is None else entry.summary
    except DamagedError as error:
        return InventoryItem(id, entry, entry.summary, fault=str(error))
    return InventoryItem(id, entry, summary, tuple(filter(None, notes)), fault)


def _placement_text(placement: Placement) -> str:
    words = {"replicate": "a replica", "shard": "shard {index} of dimension {dim}"}
    parts = (
        words.get(axis.kind, "a partial {kind}").format(index=axis.index, dim=axis.dim, kind=axis.kind)
        for axis in placement.axes
    )
    return f"part of a DTensor: {', '.join(parts)}"


def _edit(snapshot: Snapshot, entry: Entry) -> str | None:
    for each in with_parts_and_repeats(entry):
        if each.digest is None:
            return f"the manifest has no digest for {each.key!r}"
        if not matches_digest(snapshot.store, each):
            return (
                f"{snapshot.folder.describe(each.file)} was edited after capture: the digest does not match"
            )
    return None
