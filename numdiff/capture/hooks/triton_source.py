"""Extracting a Triton kernel's source with the helpers and constants that it uses, and its settings as JSON."""

import ast
import functools
import inspect
import math
import re
import textwrap
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch

_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion")
_ABSENT = object()


def constants_of(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a launch that are declared ``tl.constexpr``."""
    return {
        name: args[index] if index < len(args) else kwargs.get(name, default)
        for index, name, default in _constant_parameters(kernel.fn)
    }


def tensors_in(arguments: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Yield the tensors among a launch's arguments, also from tuples, descriptors and ``triton.reinterpret``."""
    for value in arguments:
        if isinstance(value, tuple):
            yield from tensors_in(value)
        elif isinstance(tensor := getattr(value, "base", value), torch.Tensor):
            yield tensor


@functools.cache
def _constant_parameters(function: Any) -> list[tuple[int, str, Any]]:
    parameters = enumerate(inspect.signature(function).parameters.values())
    return [
        (index, each.name, None if each.default is each.empty else each.default)
        for index, each in parameters
        if "constexpr" in str(each.annotation)
    ]


def launch_options(compiled: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the options that a kernel was compiled with, or without a compiled kernel those that the launch gave."""
    found = (
        (name, kwargs.get(name) if compiled is None else getattr(compiled.metadata, name, None))
        for name in _OPTIONS
    )
    return {name: value for name, value in found if value is not None}


def json_setting(value: Any) -> Any:
    """Return a setting as a JSON value that is the same in every process."""
    if type(value).__name__ == "constexpr":
        return json_setting(value.value)
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, tuple | list):
        return [json_setting(each) for each in value]
    return value.fn.__name__ if _is_jitted(value) else re.sub(r" at 0x\w+", "", str(value))


def source_of(kernel: Any, constants: Iterable[Any]) -> str:
    """Return the source of a kernel's constants, its helpers and itself. A helper may be passed among
    ``constants``.
    """
    found, values = [kernel], {}
    found += dict.fromkeys(each for each in constants if _is_own_helper(each))
    for function in found:  # It grows as helpers are found.
        for name, value in _globals_used(function):
            if _is_own_helper(value) and not any(value is each for each in found):
                found.append(value)
            elif type(value).__name__ in ("constexpr", "dtype", "bool", "int", "float", "str"):
                values[name] = f"{name} = tl.constexpr({json_setting(value)!r})\n"
    functions = [f"@triton.{_decorator(each)}\n{_text(each).rstrip()}\n" for each in reversed(found)]
    return "\n\n".join(filter(None, ["".join(values[name] for name in sorted(values)), *functions]))


def _decorator(function: Any) -> str:
    return "constexpr_function" if type(function).__name__ == "ConstexprFunction" else "jit"


def _is_jitted(value: Any) -> bool:
    kinds = {kind.__name__ for kind in type(value).__mro__}
    return not kinds.isdisjoint(("JITFunction", "JITCallable", "InterpretedFunction"))


def _is_own_helper(value: Any) -> bool:
    """Return whether a value is a jitted function of the user's. Triton's own, such as ``tl.sum``, go with its
    version.
    """
    return _is_jitted(value) and not str(value.fn.__module__).startswith("triton.")


def _text(function: Any) -> str:
    """Return a function's source without decorators, since an autotuner's list of configurations is not what ran."""
    return getattr(function, "src", None) or _definition(function.fn)


@functools.cache
def _definition(function: Any) -> str:
    text = textwrap.dedent(inspect.getsource(function))
    start = re.search(r"^[ \t]*def\s", text, re.MULTILINE)
    return text[start.start() if start else 0 :]


def _globals_used(function: Any) -> Iterator[tuple[str, Any]]:
    closure = inspect.getclosurevars(function.fn).nonlocals
    for first, *rest in _names(_text(function)):
        value = closure.get(first, function.fn.__globals__.get(first, _ABSENT))
        for attribute in rest:
            theirs = isinstance(value, ModuleType) and value.__name__.partition(".")[0] != "triton"
            value = getattr(value, attribute, _ABSENT) if theirs else _ABSENT
        yield ".".join([first, *rest]), value


@functools.cache
def _names(text: str) -> list[list[str]]:
    """Return the dotted names that a function reads, without its own variables."""
    nodes = list(ast.walk(ast.parse(textwrap.dedent(text))))
    own = {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    dotted = (ast.unparse(node).split(".") for node in nodes if isinstance(node, ast.Name | ast.Attribute))
    return [parts for parts in dotted if parts[0] not in own and all(map(str.isidentifier, parts))]
