"""Undoing what a run on the side does to the tensors, generators and objects that it shares with the user's run."""

import io
import logging
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from types import CellType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from numdiff.capture.noise.operands import has_subclass
from numdiff.capture.objects import holds_no_numbers, members
from numdiff.compat import torch_private
from numdiff.recording.arguments import refill
from numdiff.recording.tensor_store import fingerprint

_DEPTH = 4  # The keys in a cache that a module keeps lie so deep.
_UNSET = object()


class Undo(torch_private.UntracedDispatchMode):
    """Remembers what operators overwrite and which generators they draw from, until ``restore`` puts that back.

    Other libraries' operators go past the modes below this one. Noise passes through them, and they add none.
    """

    def __init__(self) -> None:
        super().__init__()
        self._written: list[tuple[Tensor, Tensor]] = []
        self._versions = ExitStack()  # The user's graph may have saved a tensor, for a later backward pass.
        self._generators: list[tuple[torch.Generator, Tensor]] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if has_subclass(types):
            return NotImplemented
        in_place = (
            operator.name().partition(".")[0].endswith("_") and torch.Tag.inplace_view not in operator.tags
        )
        target = args[0] if in_place and args else kwargs.get("out")
        for each in target if isinstance(target, list | tuple) else [target]:
            if isinstance(each, Tensor):
                self.before_writing(each)
        if (generator := kwargs.get("generator")) is not None:
            self._generators.append((generator, generator.get_state()))
        if operator.namespace in ("aten", "prims"):
            return operator(*args, **kwargs)
        with torch_private.without_dispatch_modes():
            return operator(*args, **kwargs)

    def before_writing(self, tensor: Tensor) -> None:
        if can_be_overwritten(tensor):
            with torch_private.without_dispatch_modes():
                self._written.append((tensor.data, tensor.detach().clone()))
            if not tensor.is_inference():
                self._versions.enter_context(torch_private.keeping_version_counter(tensor))

    def restore(self) -> None:
        with torch.inference_mode():
            while self._written:
                Tensor.copy_(*self._written.pop())
        self._versions.close()
        while self._generators:
            torch.Generator.set_state(*self._generators.pop())


def can_be_overwritten(tensor: Tensor) -> bool:
    """Return whether each element of a tensor has memory of its own."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    return all(stride or size == 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


@contextmanager
def keeping_variables(variables: Iterable[tuple[Any, str]]) -> Iterator[None]:
    """Afterwards, put back these attributes of classes, Python modules and closure cells."""
    saved = [(owner, name, _variable(owner, name)) for owner, name in variables]
    try:
        yield
    finally:
        for owner, name, value in saved:
            if value is not _UNSET and _variable(owner, name) is not value:
                setattr(owner, name, value)


def _variable(owner: Any, name: str) -> Any:
    try:
        return owner.cell_contents if isinstance(owner, CellType) else vars(owner)[name]
    except (KeyError, ValueError):
        return _UNSET


@contextmanager
def keeping_values(values: Iterable[Any]) -> Iterator[None]:
    """Afterwards, put back the contents of these containers, objects, arrays and generators, but not of those inside.

    Tensors are among them, since ``Undo`` does not see what a Triton kernel or NumPy writes.
    """
    with ExitStack() as stack:
        for value in values:
            if type(value) is Tensor and can_be_overwritten(value) and not value.is_meta:
                stack.callback(_put_back_tensor, value.data, value.detach().clone())
            elif isinstance(value, nn.Module):
                stack.callback(_put_back, vars(value), dict(vars(value)))
            elif restore := _restorer(value):
                stack.callback(restore)
            elif (held := _members(value)) is not None:
                stack.callback(_put_back, value, held)
        yield


@contextmanager
def keeping_objects(model: nn.Module) -> Iterator[None]:
    """Afterwards, put back the contents of the containers, objects and generators in a model's attributes."""
    seen: dict[int, Any] = {}
    level = [each for module in model.modules() for each in vars(module).values()]
    for _ in range(_DEPTH):
        found = {id(each): each for each in level if id(each) not in seen}
        found = {key: each for key, each in found.items() if not isinstance(each, nn.Module | Tensor)}
        seen |= found
        level = [each for value in found.values() for each in (_members(value) or {}).values()]
    with keeping_values(seen.values()):
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """Drop what is printed, logged and warned of. The user has seen that of the real run."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        yield


def _members(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, nn.Module | Tensor) or holds_no_numbers(value):
        return None
    # Any other mapping may load its items when they are read.
    held = members(value) if isinstance(value, dict | list | tuple) or not hasattr(value, "keys") else None
    return None if held is None else dict(held)


def _put_back_tensor(tensor: Tensor, saved: Tensor) -> None:
    if fingerprint(tensor) != fingerprint(saved):  # Its memory may be read-only.
        with torch.inference_mode():
            tensor.copy_(saved)


def _put_back_items(holder: Any, saved: Any) -> None:
    holder.clear()
    (holder.extend if isinstance(holder, list) else holder.update)(saved)


def _restorer(value: Any) -> Callable[[], object] | None:
    """Return a function that puts back a value whose state is not in its members."""
    if type(value) is np.ndarray and value.flags.writeable:
        return partial(np.copyto, value, value.copy())
    if type(value) in (set, list, dict) and members(value) is None:  # It is a set, or is very long.
        return partial(_put_back_items, value, value.copy())
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return partial(value.set_state, value.get_state())
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    return None


def _put_back(holder: Any, saved: dict[Any, Any]) -> None:
    now = members(holder) or {}
    if len(now) != len(saved) or any(key not in now or now[key] is not each for key, each in saved.items()):
        refill(holder, saved, set(now).difference(saved))


def drop_hooks(model: nn.Module) -> None:
    """Give a model's modules tables without the user's hooks. The tables that they had are not changed."""
    for module in model.modules():
        for name, table in torch_private.hook_tables(module).items():
            vars(module)[name] = type(table)(item for item in table.items() if _is_torchs(item[1]))


def has_hooks(model: nn.Module) -> bool:
    """Return whether any of a model's modules has a hook of the user's around its calls."""
    tables = (each for module in model.modules() for each in torch_private.hook_tables(module).values())
    return not all(_is_torchs(hook) for table in tables for hook in table.values())


def _is_torchs(hook: object) -> bool:
    """Return whether a hook is one of those by which torch makes a weight, as for ``weight_norm`` and pruning."""
    return type(hook).__module__.startswith("torch.nn.utils.")
