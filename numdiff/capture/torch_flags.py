"""The one table of torch's precision and determinism flags.

All of them are put back after a kernel has run. Those that are ``RECORDED`` are also part of a snapshot's environment,
and must be listed in snapshot/settings.py. Those that are ``REPLAYED`` are also set again for a program's calls.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import attrgetter
from typing import Any, NamedTuple

import torch

RESTORED, RECORDED, REPLAYED = range(3)  # Each use includes those before it.


class Flag(NamedTuple):
    """How to reach one flag. Reading raises if this version lacks it."""

    read: Callable[[], Any]
    write: Callable[[Any], object]
    use: int


def _attributes(use: int, *paths: str) -> dict[str, Flag]:
    """Return flags that are attributes under ``torch.backends``."""

    def write(path: str, value: Any) -> None:
        *owners, name = path.split(".")
        setattr(reduce(getattr, owners, torch.backends), name, value)

    return {
        path: Flag(partial(attrgetter(path), torch.backends), partial(write, path), use) for path in paths
    }


def _cuda_functions(use: int, getter: str, setter: str) -> dict[str, Flag]:
    cuda = torch.backends.cuda
    return {f"cuda.{getter}": Flag(getattr(cuda, getter), getattr(cuda, setter), use)}


# By the names that an environment has them under, and in the order in which they must be set.
FLAGS: dict[str, Flag] = {
    # A level of ``fp32_precision`` comes before those that inherit from it.
    **_attributes(RECORDED, "fp32_precision", "cudnn.fp32_precision", "cuda.matmul.fp32_precision"),
    **_attributes(RECORDED, "cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision"),
    **_attributes(RECORDED, "mkldnn.fp32_precision", "mkldnn.matmul.fp32_precision"),
    **_attributes(RESTORED, "mkldnn.conv.fp32_precision", "mkldnn.rnn.fp32_precision"),
    # The older names for TF32. Their getters raise once the flags above were set.
    "float32_matmul_precision": Flag(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, REPLAYED
    ),
    **_attributes(RECORDED, "cuda.matmul.allow_tf32"),
    **_attributes(REPLAYED, "cudnn.allow_tf32"),
    **_attributes(RESTORED, "mkldnn.allow_tf32"),
    **_attributes(
        REPLAYED,
        "cuda.matmul.allow_fp16_accumulation",
        "cuda.matmul.allow_fp16_reduced_precision_reduction",
        "cuda.matmul.allow_bf16_reduced_precision_reduction",
    ),
    "cuda.matmul.allow_bf16_reduced_precision_reduction_split_k": Flag(
        lambda: torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction_split_k,
        lambda allowed: setattr(  # It is set together with the flag above.
            torch.backends.cuda.matmul,
            "allow_bf16_reduced_precision_reduction",
            (torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction, allowed),
        ),
        RECORDED,
    ),
    **_attributes(REPLAYED, "cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "mkldnn.enabled"),
    **_attributes(RECORDED, "mkldnn.deterministic"),
    **_attributes(RESTORED, "opt_einsum.enabled", "opt_einsum.strategy"),
    **_cuda_functions(REPLAYED, "flash_sdp_enabled", "enable_flash_sdp"),
    **_cuda_functions(REPLAYED, "mem_efficient_sdp_enabled", "enable_mem_efficient_sdp"),
    **_cuda_functions(REPLAYED, "math_sdp_enabled", "enable_math_sdp"),
    **_cuda_functions(REPLAYED, "cudnn_sdp_enabled", "enable_cudnn_sdp"),
    **_cuda_functions(RECORDED, "fp16_bf16_reduction_math_sdp_allowed", "allow_fp16_bf16_reduction_math_sdp"),
    **_cuda_functions(RECORDED, "preferred_blas_library", "preferred_blas_library"),
    **_cuda_functions(RECORDED, "preferred_linalg_library", "preferred_linalg_library"),
    "mha.fastpath_enabled": Flag(
        torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled, RESTORED
    ),
    "deterministic_algorithms": Flag(  # A call that the program made must not raise in a replay.
        torch.are_deterministic_algorithms_enabled,
        partial(torch.use_deterministic_algorithms, warn_only=True),
        REPLAYED,
    ),
    "deterministic_algorithms.warn_only": Flag(
        torch.is_deterministic_algorithms_warn_only_enabled,
        lambda warn_only: torch.use_deterministic_algorithms(
            torch.are_deterministic_algorithms_enabled(), warn_only=warn_only
        ),
        RESTORED,
    ),
    "default_dtype": Flag(
        lambda: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda name: torch.set_default_dtype(getattr(torch, name)),
        REPLAYED,
    ),
}


def flags_for(use: int) -> dict[str, Flag]:
    """Return the flags that are ``RECORDED``, or that are ``REPLAYED``."""
    return {name: flag for name, flag in FLAGS.items() if flag.use >= use}
