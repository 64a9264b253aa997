"""Listing the kernels that can be named without a path: the built-in ones, and those of other packages."""

import pkgutil
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

ENTRY_POINT_GROUP = "numdiff.kernels"
EVERYTHING = "all"


def built_in_names() -> list[str]:
    """Return the names of the built-in kernels, without importing them."""
    modules = pkgutil.iter_modules([str(Path(__file__).parents[2] / "kernels")])
    return sorted(module.name for module in modules if not module.name.startswith("_"))


def is_built_in(target: str) -> bool:
    """Return whether a target names built-in kernels, as ``softmax``, ``torch_ops.conv2d`` and ``all`` do."""
    if target.endswith(".py") or "/" in target or ":" in target:
        return False
    return target == EVERYTHING or target in built_in_names() or target.startswith("torch_ops.")


def plugins() -> dict[str, EntryPoint]:
    """Return the entry points through which other packages offer kernels, by name."""
    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
