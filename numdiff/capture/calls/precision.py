"""Reading the precision flags that a program has changed, and setting them again for its calls.

Flags that the program left alone are not stored, so a replay has the new version's defaults, as the program would.
"""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from numdiff.compat import torch_private

_Flag = tuple[Callable[[], Any], Callable[[Any], object]]  # Its getter and its setter.
TF32_FLAGS = ("float32_matmul_precision", "cudnn.allow_tf32")


def _attribute(owner: Any, name: str) -> _Flag:
    return partial(getattr, owner, name, None), partial(setattr, owner, name)


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # The older getters raise once the newer setters were used.
        return "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"


def _cudnn_allows_tf32() -> bool:
    cudnn: Any = torch.backends.cudnn
    try:
        return bool(cudnn.allow_tf32)
    except RuntimeError:
        return bool(cudnn.conv.fp32_precision == "tf32")


_CUDA = torch.backends.cuda
# By the names that an environment has them under. A snapshot can set no others.
_FLAGS: dict[str, _Flag] = {
    "float32_matmul_precision": (_matmul_precision, torch.set_float32_matmul_precision),
    "cudnn.allow_tf32": (_cudnn_allows_tf32, partial(setattr, torch.backends.cudnn, "allow_tf32")),
    "deterministic_algorithms": (
        torch.are_deterministic_algorithms_enabled,
        partial(torch.use_deterministic_algorithms, warn_only=True),
    ),
    "default_dtype": (
        lambda: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda name: torch.set_default_dtype(getattr(torch, name)),
    ),
    **{
        f"cuda.matmul.allow_{name}": _attribute(_CUDA.matmul, f"allow_{name}")
        for name in (
            "fp16_accumulation",
            "fp16_reduced_precision_reduction",
            "bf16_reduced_precision_reduction",
        )
    },
    **{
        f"cuda.{kind}_sdp_enabled": (
            getattr(_CUDA, f"{kind}_sdp_enabled"),
            getattr(_CUDA, f"enable_{kind}_sdp"),
        )
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
    **{
        f"cudnn.{name}": _attribute(torch.backends.cudnn, name)
        for name in ("enabled", "benchmark", "deterministic")
    },
    "mkldnn.enabled": _attribute(torch.backends.mkldnn, "enabled"),
}


def read_flags() -> tuple[Any, ...]:
    """Return the present value of each flag."""
    return tuple([read() for read, _ in _FLAGS.values()])


def changed_flags(start: tuple[Any, ...], now: tuple[Any, ...]) -> dict[str, Any]:
    """Return the flags that differ between two results of ``read_flags``, by name."""
    return {name: value for name, was, value in zip(_FLAGS, start, now, strict=True) if value != was}


def set_flags(flags: Mapping[str, Any]) -> None:
    """Set the flags, apart from any that this version of torch lacks."""
    with torch_private.unfrozen_flags():
        for name in flags.keys() & _FLAGS.keys():
            with contextlib.suppress(AttributeError):
                _FLAGS[name][1](flags[name])
