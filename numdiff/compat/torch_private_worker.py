"""The private names of torch that a worker needs to keep its process the same from one run to the next."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from numdiff.compat.torch_private import _get
from numdiff.compat.torch_private_environment import _CONFIG_MODULES


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Do as ``torch.compiler.disable`` does, without the seconds that importing Dynamo takes."""
    frames = _get(torch, "_C._dynamo.eval_frame")
    set_callback = _get(frames, "set_eval_frame")

    def call(*args: Any, **kwargs: Any) -> Any:
        callback = set_callback(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_callback(callback)

    if hasattr(frames, "set_code_exec_strategy"):
        skip = _get(frames, "_FrameAction.SKIP")
        frames.set_code_exec_strategy(call.__code__, _get(frames, "_FrameExecStrategy")(skip, skip))
    else:  # torch 2.6.
        _get(frames, "skip_code")(call.__code__)
    return call


def compiler_stance() -> tuple[str, Any]:
    """Return the stance that ``torch.compiler.set_stance`` set, and the backend that it forces, if any."""
    if "torch._dynamo" not in sys.modules:
        return "default", None
    stance = _get(torch, "_dynamo.eval_frame._stance")
    return stance.stance, stance.backend


def set_compiler_setting(name: str, value: Any) -> None:
    """Change a setting in one of the compiler's ``config`` modules, by a name such as ``inductor.freezing``."""
    prefix, _, key = name.partition(".")
    setattr(sys.modules[_CONFIG_MODULES[prefix]], key, value)


def default_device() -> torch.device | None:
    """Return what ``torch.set_default_device`` was last given."""
    return getattr(getattr(_get(torch, "_GLOBAL_DEVICE_CONTEXT"), "device_context", None), "device", None)


def mode_depths() -> tuple[int, int]:
    """Return how many ``TorchFunctionMode`` and ``TorchDispatchMode`` objects are entered."""
    return _get(torch, "_C._len_torch_function_stack")(), _get(torch, "_C._len_torch_dispatch_stack")()


def leave_modes(depths: tuple[int, int]) -> None:
    """Leave the modes that were entered since ``mode_depths`` gave these numbers."""
    for _ in range(mode_depths()[0] - depths[0]):
        _get(torch, "overrides._pop_mode")()  # ``torch.device`` pushes its mode without entering it.
    entered = _get(torch, "utils._python_dispatch._get_current_dispatch_mode_stack")()
    for mode in reversed(entered[depths[1] :]):
        mode.__exit__(None, None, None)
