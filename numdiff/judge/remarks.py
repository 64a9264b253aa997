"""What a reader should know about a tensor besides its verdict."""

from collections.abc import Iterator

from numdiff.errors import DamagedError
from numdiff.judge.layouts import Stored
from numdiff.judge.runs import View
from numdiff.rule import Rule, has_limits
from numdiff.snapshot.integrity import digest
from numdiff.snapshot.manifest import Entry, with_parts_and_repeats


def edits(name: str, *views: View | None) -> Iterator[str]:
    """A warning for each side whose stored bytes are no longer those that were captured."""
    for view in views:
        if view and is_edited(view, name):
            yield f"edited after capture in {view.label}: judged on the values that are there now"


def is_edited(view: View, name: str) -> bool:
    entry = view.run.tensors.get(name)
    if entry is None or not (entry.digest or entry.parts or entry.repeats):
        return False
    return any(_edited(view, each) for each in with_parts_and_repeats(entry))


def _edited(view: View, entry: Entry) -> bool:
    try:
        return entry.digest is not None and digest(view.snapshot.store.array(entry)) != entry.digest
    except DamagedError:  # Reported as such by whoever reads it.
        return False


def layout_change(old: Entry, new: Entry) -> Iterator[str]:
    if old.layout != new.layout:
        yield f"layout changed: {old.layout} -> {new.layout}"
    elif old.stride != new.stride and old.stride and new.stride and old.full_shape is None:
        # Along an axis of one element a stride means nothing.
        steps = zip(old.shape, old.stride, new.stride, strict=False)
        if old.shape == new.shape and all(old.shape) and any(size > 1 and a != b for size, a, b in steps):
            yield f"stride changed: {old.stride} -> {new.stride}"


def proves_nothing(tensor: Stored, rule: Rule | None) -> Iterator[str]:
    """From the summary taken at capture, so that equal bytes need no second pass."""
    summary = tensor.entry.summary
    if rule and 0 < tensor.array.size <= rule.outliers and not rule.min_sqnr and rule.mean_rel_error is None:
        yield f"proves nothing: the rule allows {rule.outliers:,} outliers, and it has no more elements"
    if summary is None or summary.max is None or summary.nan or summary.inf:
        return
    if summary.max_abs == 0:
        yield "proves little: it is all zero"
    elif rule and tensor.array.dtype.inexact and _zeros_pass(summary.max_abs, rule):
        yield f"proves nothing: zeros would pass this tolerance, as no value exceeds {summary.max_abs:.3g}"


def _zeros_pass(largest: float, rule: Rule) -> bool:
    if not has_limits(rule) or rule.exact or rule.ulps is not None or rule.min_sqnr:
        return False
    unbounded = rule.rtol is None and rule.atol is None
    mean_allows = rule.mean_rel_error is None or rule.mean_rel_error >= 1
    return mean_allows and (unbounded or largest <= (rule.atol or 0) + (rule.rtol or 0) * largest)


def unwritten_text(view: View, name: str) -> str | None:
    entry = view.run.tensors.get(name)
    if entry is None or not (entry.unwritten or entry.repeats):
        return None
    count = max(each.unwritten for each in (entry, *entry.repeats))
    if not count:
        return None
    return f"{count:,} element{'s' * (count > 1)} in {view.label} came from memory that was never written"
