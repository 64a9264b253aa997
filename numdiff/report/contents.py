"""What a snapshot holds, for ``numdiff show``."""

from collections.abc import Iterator, Sequence

from numdiff.dtypes import DTYPES
from numdiff.report.overview import headline
from numdiff.report.terminal import layout
from numdiff.snapshot.calls import left_out
from numdiff.snapshot.inventory import Inventory, InventoryItem
from numdiff.snapshot.manifest import Entry, Summary
from numdiff.snapshot.settings import flatten_settings
from numdiff.snapshot.tensors import shape_text
from numdiff.text import counted, figure, table, truncate

_COLUMNS = (
    *("id", "dtype", "shape", "stride", "layout", "contiguous", "device", "requires_grad"),
    *("elements", "min", "max", "mean", "std", "NaN", "Inf"),
)


def render(inventory: Inventory, *, colour: bool = False) -> str:
    items = inventory.items
    rows = [_row(item, item.entry) for item in items if item.entry]
    tensors = table([_COLUMNS, *rows], right=range(8, 15)) if rows else []
    remarks = [f"note {item.id}: {truncate(note, 400)}" for item in items for note in item.notes]
    faults = [f"FAIL {item.id}: {item.fault}" for item in items if item.fault]
    return layout(
        [list(_header(inventory)), tensors, remarks, faults, [_ending(inventory, len(rows))]], colour=colour
    )


def _header(inventory: Inventory) -> Iterator[str]:
    snapshot = inventory.snapshot
    manifest = snapshot.manifest
    made = f"captured {manifest.created}" if manifest.created else manifest.kind
    yield "  ".join(filter(None, [snapshot.location, made, ", ".join(headline(snapshot).values())]))
    if inventory.pattern is None:
        settings = [
            (path, truncate(str(value), 100))
            for path, value in flatten_settings(manifest.environment).items()
        ]
        yield from (f"  {line}" for line in table(settings))
    if any(run.interpreted for case in manifest.cases for run in case.backends.values()):
        yield "note Triton kernels ran in the interpreter"
    if inventory.pattern is None:
        yield from (f"note left out: {each}" for each in left_out(snapshot))
    if snapshot.incomplete:
        yield f"WARNING {snapshot.incomplete}"


def _row(item: InventoryItem, entry: Entry) -> tuple[str, ...]:
    summary = item.summary or Summary()
    shape = entry.shape if entry.full_shape is None else entry.full_shape
    counts = (figure(summary.nan), figure(summary.inf)) if item.summary else ("-", "-")
    return (
        *(item.id, entry.dtype, shape_text(shape), "-" if entry.stride is None else str(entry.stride)),
        entry.layout,
        "-" if entry.stride is None else _yes_or_no(_is_contiguous(entry, entry.stride)),
        entry.device or "-",
        _yes_or_no(entry.requires_grad),
        figure(item.size),
        *(_statistic(value) for value in (summary.min, summary.max, summary.mean, summary.std)),
        *counts,
    )


def _statistic(value: float | None) -> str:
    return f"{value:.5g}" if isinstance(value, float) else figure(value)


def _yes_or_no(holds: bool) -> str:
    return "yes" if holds else "no"


def _is_contiguous(entry: Entry, stride: Sequence[int]) -> bool:
    shape, expected = list(entry.shape), 1
    if shape and entry.dtype in DTYPES and DTYPES[entry.dtype].bits == 4:  # Strides count pairs of values.
        shape[-1] //= 2
    for size, step in zip(reversed(shape), reversed(stride), strict=False):
        if size > 1 and step != expected:
            return 0 in shape
        expected *= size
    return True


def _ending(inventory: Inventory, tensors: int) -> str:
    faults, said = sum(bool(item.fault) for item in inventory.items), counted(tensors, "tensor")
    if faults:
        return f"FAILED  {faults:,} of {said} damaged or edited"
    if not inventory.checked:
        return said
    if inventory.snapshot.incomplete:
        return f"INCOMPLETE  the digests of the {said} that are there match"
    return f"PASSED  the digests of {said} match"
