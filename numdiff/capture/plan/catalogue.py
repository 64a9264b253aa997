"""Listing the kernels that can be named without a path: the built-in ones, and those of other packages."""

import os
import pkgutil
import sys
from importlib.machinery import PathFinder
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

ENTRY_POINT_GROUP = "numdiff.kernels"
EVERYTHING = "all"
# The catalogues of generated cases. They are too large to be part of ``all``.
OPINFO, GRAPHS = GENERATED = ("opinfo", "graphs")


def built_in_names() -> list[str]:
    """Return the names of the built-in kernels that ``all`` stands for, without importing them."""
    modules = pkgutil.iter_modules([str(Path(__file__).parents[2] / "kernels")])
    return sorted(name for _, name, _ in modules if not name.startswith("_") and name not in GENERATED)


def is_built_in(target: str) -> bool:
    """Return whether a target names built-in kernels, as ``softmax``, ``torch_ops.conv2d`` and ``all`` do."""
    if target.endswith(".py") or "/" in target or ":" in target:
        return False
    if target in GENERATED or target.startswith(f"{OPINFO}."):
        return not _is_users_own(target)
    return target == EVERYTHING or target in built_in_names() or target.startswith("torch_ops.")


def _is_users_own(target: str) -> bool:
    """Return whether a plugin or a module has this name. A folder without ``__init__.py`` may be a snapshot."""
    package, _, inner = target.partition(".")
    spec = PathFinder.find_spec(package, [os.getcwd(), *sys.path])
    if spec is not None and not spec.has_location:
        spec = PathFinder.find_spec(inner, list(spec.submodule_search_locations or ())) if inner else None
    return (spec is not None and spec.has_location) or target in plugins()


def plugins() -> dict[str, EntryPoint]:
    """Return the entry points through which other packages offer kernels, by name."""
    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
