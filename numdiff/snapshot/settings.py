"""Comparing and merging nested settings, such as the environments that two snapshots recorded."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from typing import Any

from numdiff.snapshot.manifest import Run

Environment = dict[str, Any]

# The parts of one snapshot may come from machines that differ in these, as those of a CI matrix or a cluster do.
_MACHINE_SETTINGS = (
    *("cpu.", "device.name", "device.capability", "device.multiprocessors", "cuda.driver", "rocm.driver"),
    *("variables.OMP_NUM_THREADS", "variables.MKL_NUM_THREADS", "variables.OPENBLAS_NUM_THREADS"),
    "git.dirty",
    "triton.ptxas",  # Triton brings one for each generation of GPU.
)

# An environment's "schema" says which settings it could hold, since an absent one otherwise means "not set".
# These are the starts of the paths that each schema added. An environment that names none has schema 1.
_ADDED_IN = {
    2: (
        *("triton.distribution", "triton.ptxas", "cuda.cublas"),
        *("variables.TRITON_PTXAS_", "variables.TRITON_LIBDEVICE_PATH"),
        *("flags.inductor.", "flags.dynamo.", "flags.functorch.", "flags.compiler."),
    ),
}
SCHEMA = max(_ADDED_IN)

_BETWEEN_VALUES = " and "  # In a merged setting.


@dataclass(frozen=True, slots=True)
class Difference:
    """A setting that differs between two sides. None stands for a setting that is absent."""

    path: str  # "triton.version"
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.path} {value_text(self.old)} -> {value_text(self.new)}"


def walk_settings(settings: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each setting that has a value, with the keys that lead to it. A key may itself hold dots."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from (((key, *path), leaf) for path, leaf in walk_settings(value))
        elif value is not None:
            yield (key,), value


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the settings by their dotted paths."""
    return {prefix + ".".join(path): value for path, value in walk_settings(settings)}


def comparable_settings(*environments: Environment) -> list[dict[str, Any]]:
    """Return each environment's settings by their dotted paths, without those that another was too old to record."""
    unknown = _unknown_to_oldest(environments)
    return [
        {path: value for path, value in flatten_settings(each).items() if not path.startswith(unknown)}
        for each in environments
    ]


def _oldest_schema(environments: Iterable[Environment]) -> int:
    return min(schema if isinstance(schema := each.get("schema"), int) else 1 for each in environments)


def _unknown_to_oldest(environments: Iterable[Environment]) -> tuple[str, ...]:
    oldest = _oldest_schema(environments)
    return ("schema", *(path for schema, paths in _ADDED_IN.items() if schema > oldest for path in paths))


def value_text(value: Any) -> str:
    """Return a setting's value as a message gives it."""
    return "unset" if value is None else str(value)


def diff_settings(old: dict[str, Any], new: dict[str, Any]) -> list[Difference]:
    """Return a difference for each key whose values differ, in the order of the keys. Both sides are JSON values.

    All settings are compared here: environments, launch configurations and capture options.
    """
    if old == new:  # This is the usual case, and it spares the import.
        return []
    from deepdiff import DeepDiff

    # By default DeepDiff skips keys such as __version__, reports two unlike dicts as one change, and reads a
    # reordered list as an insertion and a removal.
    tree = DeepDiff(
        old,
        new,
        view="tree",
        ignore_private_variables=False,
        threshold_to_diff_deeper=0,
        zip_ordered_iterables=True,
    )
    changed = {level.path(output_format="list")[0] for levels in tree.values() for level in levels}
    return [Difference(key, old.get(key), new.get(key)) for key in {**old, **new} if key in changed]


def environment_differences(
    old: Environment, new: Environment, runs: Iterable[tuple[Run, Run]] = ()
) -> list[Difference]:
    """Return how two environments differ, and then how the flags differ that these pairs of runs set themselves."""
    if not old or not new:  # Plain files record no environment.
        return []
    defaults, unknown = comparable_settings(old, new), _unknown_to_oldest([old, new])
    found = sorted(diff_settings(*defaults), key=lambda each: each.path)
    for flags in {
        repr(flags): flags for was, now in runs if (flags := (was.flags, now.flags))[0] != flags[1]
    }.values():
        own = [flatten_settings(each, "flags.") for each in flags]
        paths = [path for path in {**own[0], **own[1]} if not path.startswith(unknown)]
        in_force = [default | each for default, each in zip(defaults, own, strict=True)]
        found += diff_settings(*({path: side.get(path) for path in paths} for side in in_force))
    return list({repr(each): each for each in found}.values())


def software_differences(first: Environment, second: Environment) -> list[Difference]:
    """Return the differences that forbid putting cases from both environments into one snapshot."""
    return diff_settings(
        *(
            {path: value for path, value in each.items() if not path.startswith(_MACHINE_SETTINGS)}
            for each in comparable_settings(first, second)
        )
    )


def merge_environments(environments: Sequence[Environment]) -> tuple[Environment, list[str]]:
    """Return one environment that lists every value where the machines differ, and a note on each such setting."""
    result = deepcopy(min(environments, key=lambda each: _oldest_schema([each])))
    notes, settings = [], [dict(walk_settings(each)) for each in environments]
    unknown = _unknown_to_oldest(environments)
    for path in dict.fromkeys(path for each in settings for path in each):
        values = sorted({value_text(each.get(path)) for each in settings})
        if len(values) > 1 and not ".".join(path).startswith(unknown):
            section = reduce(lambda above, key: above.setdefault(key, {}), path[:-1], result)
            section[path[-1]] = _BETWEEN_VALUES.join(values)
            notes.append(f"the cases ran on machines that differ in {'.'.join(path)}: {section[path[-1]]}")
    return result, notes


def split_values(text: str) -> list[str]:
    """Return each machine's value of a setting that ``merge_environments`` may have joined."""
    return text.split(_BETWEEN_VALUES)
