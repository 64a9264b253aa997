"""Whether cases from two environments may stand in one snapshot, and the environment that it then records.

The software must be the same. The machines may differ, as those of a CI matrix or a cluster do, but never silently.
"""

from collections.abc import Sequence
from copy import deepcopy
from functools import reduce
from typing import Any

from numdiff.snapshot.settings import flattened, leaves, value_text

Environment = dict[str, Any]

_OF_THE_MACHINE = (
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
    one, other = flattened(first), flattened(second)
    found = [(path, one.get(path), other.get(path)) for path in {**one, **other}]
    return [each for each in found if each[1] != each[2] and not each[0].startswith(_OF_THE_MACHINE)]


def joined(environments: Sequence[Environment]) -> tuple[Environment, list[str]]:
    """The first, with all the values wherever the machines differ; and a note on each such setting."""
    result, notes, settings = deepcopy(environments[0]), [], [dict(leaves(each)) for each in environments]
    for path in dict.fromkeys(path for each in settings for path in each):
        values = sorted({value_text(each.get(path)) for each in settings})
        if len(values) > 1:
            section = reduce(lambda above, key: above.setdefault(key, {}), path[:-1], result)
            section[path[-1]] = " and ".join(values)
            notes.append(f"the cases ran on machines that differ in {'.'.join(path)}: {section[path[-1]]}")
    return result, notes
