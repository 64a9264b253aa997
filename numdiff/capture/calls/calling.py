"""Making a collected call again. A repro script holds a copy of ``make_call``, so it may use nothing but torch."""

from collections.abc import Callable, Collection
from typing import Any

import torch


def make_call(
    function: Callable[..., Any],
    arguments: dict[str, Any],
    positional: int,
    *,
    grad: bool = True,
    autocast: str | None = None,
    on_host: Collection[str] = (),
    written: Collection[str] = (),
    only: int | None = None,
) -> Any:
    """Call the function as the program did. The arguments that it changes are copied first, and returned too."""

    def mapped(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
        if isinstance(value, dict):
            return {key: mapped(change, each) for key, each in value.items()}
        if isinstance(value, (tuple, list)):
            return (
                [mapped(change, each) for each in value]
                if isinstance(value, list)
                else (*mapped(change, [*value]),)
            )
        return change(value) if isinstance(value, torch.Tensor) else value

    def tensors(value: Any) -> list[torch.Tensor]:
        found: list[torch.Tensor] = []
        mapped(found.append, value)
        return found

    def copied(tensor: torch.Tensor) -> torch.Tensor:  # Autograd lets nothing change a leaf.
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)

    device = next((each.device.type for each in tensors(arguments)), "cpu")
    arguments = arguments | {name: mapped(torch.Tensor.cpu, arguments[name]) for name in on_host}
    copies = {name: mapped(copied, arguments[name]) for name in written}
    items = list((arguments | copies).items())
    dtype = getattr(torch, autocast) if autocast else None
    with torch.set_grad_enabled(grad), torch.autocast(device, dtype, enabled=dtype is not None):
        result = function(*(value for _, value in items[:positional]), **dict(items[positional:]))
    result = result if only is None else result[only]
    returned = set(map(id, tensors(result)))
    others = {name: each for name, each in copies.items() if not returned.issuperset(map(id, tensors(each)))}
    return result if not others else others if result is None else {**others, "result": result}
