"""Finding a module's parameters and buffers, and running the module on fresh copies of them."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from numdiff.compat import torch_private

_MAX_WRAPPERS = 16


def module_of(backend: Any) -> torch.nn.Module | None:
    """Return the module that a callable is, wraps, or is a method of."""
    for _ in range(_MAX_WRAPPERS):
        if isinstance(backend, torch.nn.Module):
            return backend
        if isinstance(backend, functools.partial):
            backend = backend.func
        else:
            backend = getattr(backend, "__self__", None) or getattr(backend, "__wrapped__", None)
    return None


def _tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    return torch_private.parameter_table(module), torch_private.buffer_table(module)


def _slots(module: torch.nn.Module) -> Iterator[tuple[str, Any, str]]:
    """Yield each tensor's name, and the table and key that hold it. A compiled module has the original's names."""
    for path, owner in module.named_modules():
        prefix = "".join(
            f"{part}." for part in path.split(".") if part not in ("", torch_private.COMPILED_CHILD)
        )
        for table in _tables(owner):
            yield from ((prefix + key, table, key) for key, tensor in table.items() if tensor is not None)


def state_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return a module's parameters and buffers by name. Tied weights appear under each of their names."""
    return {name: table[key] for name, table, key in _slots(module)}


@contextmanager
def with_weights(module: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Run the block with other tensors in the module. Its own come back unchanged, whatever the block does."""
    tables = [table for owner in module.modules() for table in _tables(owner)]
    originals = [(table, dict(table.items())) for table in tables]
    attributes = [(vars(owner), dict(vars(owner))) for owner in module.modules()]
    for name, table, key in list(_slots(module)):
        table[key] = state[name]
    try:
        yield
    finally:
        now = state_of(module)
        # A module that replaced a buffer, such as a cache, notes that in attributes which must go back with it.
        replaced = any(tensor is not state.get(name) for name, tensor in now.items())
        for table, contents in originals + attributes * replaced:
            for key in [key for key, _ in table.items() if key not in contents]:
                del table[key]
            for key, value in contents.items():
                table[key] = value
