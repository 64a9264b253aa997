"""What a second run of a module must start from, and must leave as it found it."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.utils.checkpoint
from torch import nn
from torch.overrides import TorchFunctionMode

from numdiff.compat import torch_private


@dataclass(frozen=True)
class Generators:
    """The states of the global random number generators."""

    python: Any
    numpy: Any
    cpu: torch.Tensor
    cuda: torch.Tensor | None  # The current device's.

    @staticmethod
    def now() -> "Generators":
        cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        return Generators(random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.cuda is not None:
            torch.cuda.set_rng_state(self.cuda)


@dataclass(frozen=True)
class SavedState:
    """The generators, and the attributes of a module and of those below it."""

    generators: Generators
    attributes: list[tuple[dict[str, Any], dict[str, Any]]]

    @staticmethod
    def of(module: nn.Module) -> "SavedState":
        return SavedState(Generators.now(), [(vars(each), dict(vars(each))) for each in module.modules()])

    def restore(self) -> None:
        self.generators.restore()
        for attributes, saved in self.attributes:
            attributes.clear()
            attributes.update(saved)


@contextmanager
def back_at(moment: SavedState, module: nn.Module) -> Iterator[None]:
    """Run as if at an earlier moment. What the run does to the module's lists and dicts is undone too."""
    now = SavedState.of(module)
    try:
        moment.restore()
        for attributes, _ in moment.attributes:
            public = {key: value for key, value in attributes.items() if not key.startswith("_")}
            attributes.update(
                {key: value.copy() for key, value in public.items() if type(value) in (list, dict)}
            )
        yield
    finally:
        now.restore()


@contextmanager
def as_reference() -> Iterator[None]:
    """Uncompiled: each compilation counts towards the limit at which torch runs the user's own code eagerly."""
    with ExitStack() as stack:
        if torch_private.is_dynamo_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        with _StayingWide():
            yield


class _StayingWide(TorchFunctionMode):
    """Code casts to float32 to gain precision, as ``logits.float()`` does. In a reference that would lose it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.float:
            func = torch.Tensor.double
        if func is torch.Tensor.view:  # It reads the same bits as another dtype.
            return func(*args, **(kwargs or {}))
        return func(*map(_wide, args), **{name: _wide(value) for name, value in (kwargs or {}).items()})


def _wide(argument: Any) -> Any:
    return torch.float64 if argument is torch.float32 else argument


@contextmanager
def without_checkpoints() -> Iterator[None]:
    """Keep activations, whatever checkpoint is around or inside the module: each child must be called once."""
    hooks = torch.autograd.graph.saved_tensors_hooks
    direct = SimpleNamespace(apply=lambda function, preserve_rng_state, *args: function(*args))
    with ExitStack() as stack:
        stack.enter_context(hooks(torch.Tensor.detach, lambda saved: saved))
        stack.enter_context(patch.object(torch.utils.checkpoint, "CheckpointFunction", direct))
        # The other kind of checkpoint drops activations through hooks. Without them it has nothing to compute again.
        for kind in hooks.__subclasses__():
            if kind.__module__ == torch.utils.checkpoint.__name__:
                stack.enter_context(patch.multiple(kind, __enter__=_do_nothing, __exit__=_do_nothing))
        yield


def _do_nothing(*args: Any) -> None:
    pass
