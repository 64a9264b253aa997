"""Correct and faulty implementations of one block, and the kernel that has them all as backends."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.func import functional_call

import numdiff

from .faults import FAULTS, Planted, truncated

Block = tuple[nn.Module, tuple[int, ...]]  # With the shape of its input.

_PRODUCTS = tuple(getattr(nn, f"Conv{kind}{axes}d") for kind in ("", "Transpose") for axes in (1, 2, 3))


def eager(block: nn.Module, x: torch.Tensor) -> torch.Tensor:
    result = block(x)
    return result[0] if isinstance(result, tuple) else result


def _moved(block: nn.Module, x: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Run the block in another dtype or on another device, and bring its changed buffers back."""
    state = dict(block.named_parameters()) | dict(block.named_buffers())
    there = {
        name: each.to(device, dtype if each.is_floating_point() else None) for name, each in state.items()
    }
    result = functional_call(block, there, (x.to(device, dtype),))
    for name, buffer in block.named_buffers():
        buffer.data.copy_(there[name])
    return result[0] if isinstance(result, tuple) else result


def fused(block: nn.Module, x: torch.Tensor) -> torch.Tensor:
    """Compute in a wider type and round once, as one fused kernel would."""
    return _moved(block, x, x.device, torch.float64 if x.itemsize >= 4 else torch.float32).to(x.dtype)


def on_the_cpu(block: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return _moved(block, x, torch.device("cpu"), x.dtype).to(x.device)


def without_libraries(block: nn.Module, x: torch.Tensor) -> torch.Tensor:
    """Use PyTorch's own kernels in place of cuDNN's and oneDNN's. Capture puts the flags back afterwards."""
    torch.backends.cudnn.enabled = torch.backends.mkldnn.enabled = False
    return eager(block, x)


def _same(x: torch.Tensor) -> torch.Tensor:
    return x


def _with_fault(block: nn.Module, x: torch.Tensor, *, fault: str, backward: bool) -> torch.Tensor:
    """Run the block with a fault in the first of its products or convolutions to run."""
    layers = [each for each in block.modules() if isinstance(each, (nn.Linear, *_PRODUCTS))]

    def planted(layer: nn.Module, x: torch.Tensor) -> torch.Tensor:
        for each in layers:
            del each.forward
        if fault == "truncation":
            dtype, x = x.dtype, x.float()
            run = partial(_moved, layer, device=x.device, dtype=torch.float32)
            change = partial(truncated, dtype=dtype)
        else:
            dtype, run, change = x.dtype, layer.forward, FAULTS[fault]
        result = run(Planted.apply(x, _same, change)) if backward else Planted.apply(run(x), change, _same)
        return result.to(dtype)

    for layer in layers:
        layer.forward = partial(planted, layer)
    try:
        return eager(block, x)
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


CORRECT = {"eager": eager, "fused": fused, "cpu": on_the_cpu, "no_libraries": without_libraries}
FAULTY = {
    f"{fault}_{side}": partial(_with_fault, fault=fault, backward=side == "backward")
    for fault in (*FAULTS, "truncation")
    for side in ("forward", "backward")
}


def kernel_of(name: str, make: Callable[[], Block]) -> numdiff.Kernel:
    """Return a kernel with a case for each dtype, in which every backend gets the same block and input."""

    def inputs(dtype: torch.dtype, rng: numdiff.Rng) -> dict:
        torch.manual_seed(0)
        block, shape = make()
        for parameter in block.parameters():  # A layer that starts at zero would hide what comes before it.
            if parameter.abs().max() < 1e-4:
                parameter.data.normal_(std=0.1)
        draw = rng.uniform if sum(name.encode()) % 3 == 0 else rng.normal
        return {"block": block.to(dtype), "x": draw(shape, dtype=dtype).requires_grad_()}

    return numdiff.Kernel(
        name,
        inputs=inputs,
        backends={**CORRECT, "compile": numdiff.compiled(eager), **FAULTY},
        sweep={"dtype": [torch.float32, torch.float16, torch.bfloat16]},
        slow_backends=["compile", "cpu"],
    )
