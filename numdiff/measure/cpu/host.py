"""What the CPU kernel needs to know about the processor that it is compiled for."""

from functools import cache
from typing import Any


@cache
def host_cpu() -> tuple[Any, str, str]:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return llvm, llvm.get_host_cpu_name(), features


def register_bits() -> int:
    """The width that the kernels are written for. LLVM splits it where registers are narrower."""
    return 512 if "+avx512f" in host_cpu()[2].split(",") else 256


def converts_float16() -> bool:
    """Whether the processor widens float16 itself. LLVM would otherwise call a library that may be missing."""
    llvm, _, features = host_cpu()
    return "+f16c" in features.split(",") or llvm.get_process_triple().startswith(("aarch64", "arm64"))
