"""Undoing what a run on the side does to the tensors, generators and objects that it shares with the user's run."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from numdiff.capture.objects import holds_no_numbers, members
from numdiff.compat import torch_private
from numdiff.recording.arguments import refill

_DEPTH = 4  # The keys in a cache that a module keeps lie so deep.


class Undo(torch_private.UntracedDispatchMode):
    """Remembers what operators overwrite and which generators they draw from, until ``restore`` puts that back.

    Other libraries' operators go past the modes below this one. Noise passes through them, and they add none.
    """

    def __init__(self) -> None:
        super().__init__()
        self._written: list[tuple[Tensor, Tensor]] = []
        self._generators: list[tuple[torch.Generator, Tensor]] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(each is not Tensor and each is not nn.Parameter for each in types):
            return NotImplemented  # A subclass comes back with its plain tensors.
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

    def restore(self) -> None:
        with torch.inference_mode():
            while self._written:
                Tensor.copy_(*self._written.pop())
        while self._generators:
            torch.Generator.set_state(*self._generators.pop())


def can_be_overwritten(tensor: Tensor) -> bool:
    """Return whether each element of a tensor has memory of its own."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    return all(stride or size == 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


@contextmanager
def keeping_objects(model: nn.Module) -> Iterator[None]:
    """Afterwards, put back the contents of the containers, objects and generators in a model's attributes."""
    seen: dict[int, Any] = {}
    level = [each for module in model.modules() for each in vars(module).values()]
    with ExitStack() as stack:
        for _ in range(_DEPTH):
            found, level = level, []
            for value in found:
                if id(value) in seen or isinstance(value, nn.Module | Tensor) or holds_no_numbers(value):
                    continue
                seen[id(value)] = value
                if restore := _generator_restorer(value):
                    stack.callback(restore)
                # Any other mapping may load its items when they are read.
                elif isinstance(value, dict | list | tuple) or not hasattr(value, "keys"):
                    held = members(value)
                    if held is not None:
                        stack.callback(_put_back, value, dict(held))
                        level += held.values()
        yield


def _generator_restorer(value: Any) -> Callable[[], object] | None:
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
