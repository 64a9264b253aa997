"""Which of a model's modules are recorded, and the weights and settings that count as each one's own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from numdiff.capture.leaves import encode_value
from numdiff.compat import torch_private
from numdiff.errors import NumdiffError
from numdiff.recording.arguments import distinct
from numdiff.snapshot.ids import PARAM, glob_matches
from numdiff.snapshot.recordings import BUFFER, ROOT, SETTING

_LONGEST_SETTING = 16  # Of a tuple, such as a kernel's size. A longer one is data.


@dataclass(frozen=True)
class ModuleSelection:
    names: dict[nn.Module, str]  # Those that are recorded. A shared module has the first of its names.
    wanted: set[nn.Module]  # Those that the filters by name let through, at any depth.
    compiled: list[str]  # Those that run inside a compiled graph, where there is no call to watch.

    def parameters(self, module: nn.Module, called: set[nn.Module]) -> dict[str, torch.Tensor]:
        """Its own, and those of the modules below it that no call of their own accounts for."""
        return self._tensors(PARAM, torch_private.parameter_table, _below(module, called))

    def borrowed(self, module: nn.Module, called: set[nn.Module]) -> dict[str, torch.Tensor]:
        """The other parameters below it, each once. Its own code may use them, as a tied output layer does."""
        own = set(map(id, self.parameters(module, called).values()))
        below = distinct(self._tensors(PARAM, torch_private.parameter_table, _below(module, ())))
        return {name: tensor for name, tensor in below.items() if id(tensor) not in own}

    def buffers(self, module: nn.Module) -> dict[str, torch.Tensor]:
        return self._tensors(BUFFER, torch_private.buffer_table, _below(module, self.names))

    def settings(self, module: nn.Module) -> dict[str, Any]:
        found = {
            f"{SETTING}.{prefix}{key}": _setting(value)
            for prefix, owner in _below(module, self.names)
            if owner in self.wanted
            for key, value in vars(owner).items()
            if not key.startswith("_")
        }
        return {name: value for name, value in found.items() if value is not NotImplemented}

    def _tensors(
        self, role: str, table: Callable[[nn.Module], dict[str, Any]], owners: Iterator[tuple[str, nn.Module]]
    ) -> dict[str, torch.Tensor]:
        return {
            f"{role}.{prefix}{key}": tensor
            for prefix, owner in owners
            if owner in self.wanted
            for key, tensor in table(owner).items()
            if tensor is not None and not nn.parameter.is_lazy(tensor)
        }


def _below(module: nn.Module, apart: Any, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield prefix, module
    for name, child in module.named_children():
        if child not in apart:
            yield from _below(
                child, apart, prefix if name == torch_private.COMPILED_CHILD else f"{prefix}{name}."
            )


def _setting(value: Any) -> Any:
    if isinstance(value, tuple) and len(value) <= _LONGEST_SETTING:
        items = list(map(encode_value, value))
        return NotImplemented if any(item is NotImplemented for item in items) else items
    return encode_value(value)


def choose(model: Any, include: Sequence[str], exclude: Sequence[str], depth: int | None) -> ModuleSelection:
    model = _unwrapped(model)
    if depth is not None and (type(depth) is not int or depth < 0):
        raise NumdiffError(f"depth must be a whole number, 0 or more, not {depth!r}")
    modules = dict(model.named_modules())
    _require_matches([*include, *exclude], [name for name in modules if name])
    choice = ModuleSelection({model: ROOT}, set() if include else {model}, [])
    for name, module in list(modules.items())[1:]:
        parts = name.split(".")
        line = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
        if _any_matches(exclude, line) or (include and not _any_matches(include, line)):
            continue
        choice.wanted.add(module)
        level = sum(_is_callable(modules[each]) for each in line)
        if not _is_callable(module) or (depth is not None and level > depth):
            continue
        if parts[-1] == torch_private.COMPILED_CHILD:  # Its wrapper is recorded in its place.
            continue
        if any(torch_private.is_compiled(modules[each]) for each in ("", *line[:-1])):
            choice.compiled.append(name.replace("_orig_mod.", ""))
        else:
            choice.names[module] = name
    return choice


def _unwrapped(model: Any) -> nn.Module:
    """The names in a data-parallel model are those of the model inside it."""
    if not isinstance(model, nn.Module):
        raise NumdiffError(f"record needs a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
        raise NumdiffError("DataParallel runs copies of the model: record model.module on one device")
    inner: nn.Module = (
        model.module if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) else model
    )
    return inner


def _is_callable(module: nn.Module) -> bool:
    """A ``ModuleList`` is not."""
    return "forward" in vars(module) or type(module).forward is not nn.Module.forward


def _any_matches(patterns: Sequence[str], names: Sequence[str]) -> bool:
    return any(glob_matches(pattern, name) for pattern in patterns for name in names)


def _require_matches(patterns: Sequence[str], names: Sequence[str]) -> None:
    for pattern in patterns:
        if not isinstance(pattern, str) or not _any_matches([pattern], names):
            hint = f"names look like {names[len(names) // 2]!r}" if names else "the model has none inside it"
            raise NumdiffError(f"{pattern!r} matches no module: {hint}")
