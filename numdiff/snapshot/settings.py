"""Nested settings, such as a recorded environment, one at a time."""

from collections.abc import Iterator, Mapping
from typing import Any


def leaves(settings: Mapping[str, Any]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each setting that has a value, with the keys that lead to it. A key may itself hold dots."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from (((key, *path), leaf) for path, leaf in leaves(value))
        elif value is not None:
            yield (key,), value


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The same by their dotted paths."""
    return {prefix + ".".join(path): value for path, value in leaves(settings)}


def value_text(value: Any) -> str:
    return "unset" if value is None else str(value)
