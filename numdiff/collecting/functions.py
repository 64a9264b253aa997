"""Showing a collector the calls of the user's functions and autograd Functions.

A function's code is replaced, and not its name in a module. So the call is seen however the function was reached: by
``from ... import``, under another name, from a registry, or inside a ``functools.partial``.
"""

import inspect
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch

from numdiff.capture.calls.functions import functions_in, is_autograd_function
from numdiff.capture.calls.targets import CodeTarget
from numdiff.collecting.collector import Collector, Finish, SeenCall
from numdiff.compat import torch_dispatcher, torch_private

_Observer = Callable[[tuple[Any, ...], dict[str, Any]], Finish | None]

# Replaced code must have as many free variables as the original. It runs in the original's globals, so all that it
# needs comes in a default argument. ``torch.compile`` traces the first branch, and so builds the graph that it would.
_FORWARDING = """
def enclosing({free}):
    def forwarding(*args, numdiff_hooks, **kwargs):
        original, is_compiling, observe = numdiff_hooks
        if is_compiling():
            return original(*args, **kwargs)
        finish = observe(args, kwargs)
        result = original(*args, **kwargs)
        if finish is not None:
            finish(result)
        return result
        ({free})
    return forwarding
"""


class FunctionWatcher:
    """Sends the calls of the functions that some targets name to a collector."""

    def __init__(
        self, collector: Collector, targets: list[CodeTarget], watch_operator: Callable[[str, str], None]
    ) -> None:
        self._collector, self._targets, self._watch_operator = collector, targets, watch_operator
        self._watched: set[Any] = set()
        self._autograd: dict[type, _Observer] = {}
        # Now, before any module has bound it, as in ``softmax = Softmax.apply``.
        _intercept(vars(torch.autograd.Function)["apply"].__func__, self._observe_apply)

    def watch(self, module: ModuleType, name: str) -> None:
        """Watch the functions of a module that has been imported. One with several names goes by the first."""
        for target in self._targets:
            for kernel, function in functions_in(module, name, target).items():
                if function in self._watched:
                    continue
                self._watched.add(function)
                if operator := torch_dispatcher.custom_operator_name(function):
                    self._watch_operator(operator, kernel)  # It may also be called through ``torch.ops``.
                elif is_autograd_function(function):
                    has_context = function.setup_context is torch.autograd.Function.setup_context
                    self._autograd[function] = self._observer(
                        kernel, _parameters(function.forward)[has_context:]
                    )
                else:
                    _intercept(function, self._observer(kernel, _parameters(function)))

    def _observe_apply(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Finish | None:
        observe = self._autograd.get(args[0])
        return observe(args[1:], kwargs) if observe else None

    def _observer(self, kernel: str, parameters: list[str]) -> _Observer:
        def observe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Finish | None:
            names = (parameters[at] if at < len(parameters) else f"arg{at}" for at in range(len(args)))
            arguments = {name + "_" * (name in kwargs): each for name, each in zip(names, args, strict=True)}
            return self._collector.observe(SeenCall(kernel, arguments | kwargs, len(args)))

        return observe


def _parameters(function: Callable[..., Any]) -> list[str]:
    """Return the names of the parameters that can be given by position."""
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def _intercept(function: Any, observe: _Observer) -> None:
    """Make a function call ``observe`` first. Its identity, signature and source stay what they were."""
    code = function.__code__
    original: Any = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__, original.__annotations__ = function.__kwdefaults__, function.__annotations__
    vars(original).update(vars(function))
    made: dict[str, Any] = {}
    free = "".join(f"free{number}, " for number in range(len(code.co_freevars)))
    exec(compile(_FORWARDING.format(free=free), "<numdiff run>", "exec"), made)

    def untraced_observe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Finish | None:
        finish = observe(args, kwargs)
        return finish and torch_private.untraced(finish)

    function.__signature__ = inspect.signature(function)
    function.__code__ = made["enclosing"](*code.co_freevars).__code__.replace(co_name=code.co_name)
    function.__kwdefaults__ = {
        "numdiff_hooks": (
            original,
            torch.compiler.is_dynamo_compiling,
            torch_private.untraced(untraced_observe),
        )
    }
    vars(function).setdefault("__wrapped__", original)
