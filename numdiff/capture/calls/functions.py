"""Finding the functions that a target names in a module. Collecting and replaying go by this one rule."""

import inspect
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch

from numdiff.capture.calls.operators import definer_of
from numdiff.capture.calls.targets import CodeTarget
from numdiff.compat.torch_dispatcher import custom_operator_name
from numdiff.snapshot.ids import is_glob


def functions_in(module: ModuleType, module_name: str, target: CodeTarget) -> dict[str, Any]:
    """Return the module's functions, autograd Functions and custom operators that the target picks, by ``MODULE:NAME``.

    A glob leaves out what the module imported from another package, so it never reaches ``os.system`` or torch.
    """
    if target.name is None:
        return {}
    if is_glob(target.name):
        package = module.__name__.partition(".")[0]
        values = {name: _without_apply(value) for name, value in vars(module).items()}
        found = {
            name: value
            for name, value in values.items()
            if _is_collectable(value) and _module_of(value).partition(".")[0] == package
        }
    else:
        try:
            found = {target.name: _without_apply(attrgetter(target.name)(module))}
        except AttributeError:
            return {}
    named = {f"{module_name}:{name}": value for name, value in found.items() if _is_collectable(value)}
    return {name: value for name, value in named.items() if target.picks(name)}


def _module_of(value: Any) -> str:
    operator = custom_operator_name(value)
    return definer_of(operator) if operator else str(value.__module__)


def _without_apply(value: Any) -> Any:
    """Return the autograd Function whose ``apply`` a value is, as in ``softmax = Softmax.apply``, or else the value."""
    is_apply = inspect.ismethod(value) and value.__name__ == "apply" and is_autograd_function(value.__self__)
    return value.__self__ if is_apply else value


def _is_collectable(value: Any) -> bool:
    """Return whether a value is an autograd Function, a custom operator, or a function that does its work at once."""
    later = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if inspect.isfunction(value):
        return not any(each(value) for each in later)
    return is_autograd_function(value) or custom_operator_name(value) is not None


def is_autograd_function(value: Any) -> bool:
    """Return whether a value is a subclass of ``torch.autograd.Function``."""
    return isinstance(value, type) and issubclass(value, torch.autograd.Function)
