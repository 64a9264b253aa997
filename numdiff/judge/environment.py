"""What differs between the environments of two captures."""

from collections.abc import Iterable, Iterator
from typing import Any

from numdiff.judge.comparison import Difference
from numdiff.snapshot.manifest import Case
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.settings import flatten_settings


def differences(old: Snapshot, new: Snapshot, cases: Iterable[tuple[Case, Case]]) -> list[Difference]:
    """Of the recorded environments, then of the flags that kernels set for themselves."""
    was, now = old.manifest.environment, new.manifest.environment
    if not was or not now:  # Plain files record none.
        return []
    found = sorted(_recorded(was, now), key=lambda each: each.path) if was != now else []
    return list({repr(each): each for each in (*found, *_set_by_runs(was, now, cases))}.values())


def _recorded(old: dict[str, Any], new: dict[str, Any]) -> Iterator[Difference]:
    from deepdiff import DeepDiff

    # Flat, so that a section which only one side has still reads as one setting a line.
    flat = flatten_settings(old), flatten_settings(new)
    tree = DeepDiff(
        *flat,
        view="tree",
        ignore_private_variables=False,
        threshold_to_diff_deeper=0,
        zip_ordered_iterables=True,
    )
    for path in {level.path(output_format="list")[0] for levels in tree.values() for level in levels}:
        yield Difference(path, flat[0].get(path), flat[1].get(path))


def _set_by_runs(
    old: dict[str, Any], new: dict[str, Any], cases: Iterable[tuple[Case, Case]]
) -> Iterator[Difference]:
    defaults = flatten_settings(old), flatten_settings(new)
    for first, second in cases:
        for backend, run in first.backends.items():
            other = second.backends.get(backend)
            if other is not None and run.flags != other.flags:
                was, now = flatten_settings(run.flags, "flags."), flatten_settings(other.flags, "flags.")
                for path in {**was, **now}:
                    values = was.get(path, defaults[0].get(path)), now.get(path, defaults[1].get(path))
                    if values[0] != values[1]:
                        yield Difference(path, *values)
