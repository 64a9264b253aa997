"""Nested settings, such as a recorded environment, one at a time."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from functools import reduce
from typing import Any


def walk_settings(settings: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each setting that has a value, with the keys that lead to it. A key may itself hold dots."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from (((key, *path), leaf) for path, leaf in walk_settings(value))
        elif value is not None:
            yield (key,), value


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The same by their dotted paths."""
    return {prefix + ".".join(path): value for path, value in walk_settings(settings)}


def value_text(value: Any) -> str:
    return "unset" if value is None else str(value)


# Whether cases from two environments may stand in one snapshot, and the environment that it then records.
#
# The software must be the same. The machines may differ, as those of a CI matrix or a cluster do, but never silently.

Environment = dict[str, Any]

_MACHINE_SETTINGS = (
    *("cpu.", "device.name", "device.capability", "device.multiprocessors", "cuda.driver", "rocm.driver"),
    *(
        "variables.OMP_NUM_THREADS",
        "variables.MKL_NUM_THREADS",
        "variables.OPENBLAS_NUM_THREADS",
        "git.dirty",
    ),
)


def software_differences(first: Environment, second: Environment) -> list[tuple[str, Any, Any]]:
    """Each as its dotted path and the two values. None stands for one that is absent."""
    one, other = flatten_settings(first), flatten_settings(second)
    found = [(path, one.get(path), other.get(path)) for path in {**one, **other}]
    return [each for each in found if each[1] != each[2] and not each[0].startswith(_MACHINE_SETTINGS)]


def merge_environments(environments: Sequence[Environment]) -> tuple[Environment, list[str]]:
    """The first, with all the values wherever the machines differ; and a note on each such setting."""
    result, notes, settings = (
        deepcopy(environments[0]),
        [],
        [dict(walk_settings(each)) for each in environments],
    )
    for path in dict.fromkeys(path for each in settings for path in each):
        values = sorted({value_text(each.get(path)) for each in settings})
        if len(values) > 1:
            section = reduce(lambda above, key: above.setdefault(key, {}), path[:-1], result)
            section[path[-1]] = " and ".join(values)
            notes.append(f"the cases ran on machines that differ in {'.'.join(path)}: {section[path[-1]]}")
    return result, notes
