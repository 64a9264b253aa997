"""Recording what a result can depend on besides the kernel and its inputs: versions, the device, flags and
variables.
"""

import ctypes
import os
import platform
import re
import subprocess
import sys
import warnings
from collections.abc import Callable
from enum import Enum
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from numdiff.capture import devices
from numdiff.capture.torch_flags import FLAGS, RECORDED, flags_for
from numdiff.compat import torch_private, triton_private
from numdiff.errors import IncompatibleError
from numdiff.snapshot.settings import SCHEMA

# Only these are recorded: snapshots get shared, and an environment holds secrets. Whatever is added to
# this file's record must also be listed in snapshot/settings.py, since older snapshots lack it.
VARIABLES = (
    *(
        "ATEN_CPU_CAPABILITY",
        "OMP_NUM_THREADS",
        "MKL_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "OPENBLAS_CORETYPE",
    ),
    *("MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"),
    *("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"),
    *("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "HIPBLASLT_ALLOW_TF32"),
    *("CUBLAS_WORKSPACE_CONFIG", "CUBLASLT_WORKSPACE_SIZE", "CUBLAS_EMULATE_SINGLE_PRECISION"),
    *("TORCH_BLAS_PREFER_CUBLASLT", "TORCH_BLAS_PREFER_HIPBLASLT", "TORCH_LINALG_PREFER_CUSOLVER"),
    *("DISABLE_ADDMM_CUDA_LT", "TORCH_CUDNN_V8_API_DISABLED", "TORCH_CUDNN_SDPA_ENABLED"),
    *("PYTORCH_TUNABLEOP_ENABLED", "PYTORCH_MPS_FAST_MATH", "MIOPEN_FIND_MODE", "CUDA_LAUNCH_BLOCKING"),
    *("TRITON_INTERPRET", "TRITON_F32_DEFAULT", "TRITON_DEFAULT_FP_FUSION", "TRITON_FORCE_DISABLE_FP_FUSION"),
    *(
        "TRITON_OVERRIDE_ARCH",
        "TRITON_KERNEL_OVERRIDE",
        "PTXAS_OPTIONS",
        "DISABLE_PTXAS_OPT",
        "DISABLE_LLVM_OPT",
    ),
    *("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_LIBDEVICE_PATH"),
    *("DISABLE_MMA_V3", "DISABLE_MMA_V5", "AMDGCN_USE_BUFFER_OPS"),
    *(
        "TORCHDYNAMO_DISABLE",
        "TORCH_COMPILE_DISABLE",
        "TORCHINDUCTOR_DETERMINISTIC",
        "TORCHINDUCTOR_FREEZING",
    ),
    *(
        "TORCHINDUCTOR_MAX_AUTOTUNE",
        "TORCHINDUCTOR_MAX_AUTOTUNE_GEMM",
        "TORCHINDUCTOR_COORDINATE_DESCENT_TUNING",
    ),
    *("TORCHINDUCTOR_EMULATE_PRECISION_CASTS", "TORCHINDUCTOR_USE_FAST_MATH"),
)


def describe_environment(device: torch.device, *, code_folder: str = ".") -> dict[str, Any]:
    """Return the environment of this process. The git commit is that of ``code_folder``."""
    environment = {
        "schema": SCHEMA,
        "python": {"version": platform.python_version()},
        "torch": {"version": str(torch.__version__), "commit": torch.version.git_version},
        "triton": _triton(device),
        "numpy": {"version": np.__version__},
        "cuda": _cuda(device),
        "rocm": _toolkit(torch.version.hip, "miopen", device),
        "device": _device(device),
        "cpu": {
            "machine": platform.machine(),
            "capability": torch.backends.cpu.get_cpu_capability(),
            "threads": torch.get_num_threads(),
        },
        "flags": flags(),
        "git": _git(code_folder),
        "variables": {name: os.environ[name] for name in VARIABLES if name in os.environ},
    }
    return {name: section for name, section in environment.items() if section is not None}


def flags() -> dict[str, Any]:
    """Return the precision and determinism settings now in force, and the compiler's that were changed in Python."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = {name: _plain_value(flag.read) for name, flag in flags_for(RECORDED).items()}
    for name, value, start in torch_private.compiler_settings():
        if _stable(value) != _stable(start):
            found[name] = _stable(value)
    return {name: value for name, value in found.items() if value is not None}


def set_tf32(allowed: bool) -> None:
    """Switch TF32 on in cuBLAS and cuDNN, or off in all of torch, whichever of its flags had been set."""
    with torch_private.unfrozen_flags():
        torch.backends.cuda.matmul.allow_tf32 = allowed
        torch.backends.cudnn.allow_tf32 = allowed
        # From torch 2.9 on, False only makes cuDNN inherit its precision, which may be TF32 again.
        for name, flag in () if allowed else FLAGS.items():
            if name.endswith("fp32_precision") and _guarded(flag.read) == "tf32":
                flag.write("ieee")


def _stable(value: Any) -> bool | int | str:
    """Return a setting as a plain value that is the same in every process. A function or an object gives its name."""
    if isinstance(value, bool | int | str):
        return value
    if value is None or isinstance(value, float | Enum | torch.dtype | os.PathLike):
        return str(value)
    if isinstance(value, dict):
        value = {f"{_stable(key)}: {_stable(each)}" for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [str(_stable(each)) for each in value]
        return f"[{', '.join(items if isinstance(value, list | tuple) else sorted(items))}]"
    return str(getattr(value, "__qualname__", type(value).__qualname__))


def _guarded(getter: Callable[[], Any]) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _plain_value(getter)


def _plain_value(getter: Callable[[], Any]) -> Any:
    try:
        value = getter()
    except (AttributeError, RuntimeError, AssertionError):
        return None
    return value if value is None or isinstance(value, bool | int | str) else str(value).rpartition(".")[2]


def _triton(device: torch.device) -> dict[str, Any] | None:
    triton: Any = sys.modules.get("triton")
    if not hasattr(triton, "__version__"):
        return None
    described = {"version": triton.__version__, "interpreter": triton_private.is_interpreting()}
    # ``__version__`` is a literal in the source. Only the distribution's version names the commit.
    if owners := _distributions_of(Path(triton.__file__)):
        names, versions = zip(*owners, strict=True)
        described |= {"distribution": ", ".join(names), "distribution_version": ", ".join(versions)}
    if device.type == "cuda" and torch.version.cuda and not described["interpreter"]:
        described["ptxas"] = _ptxas_version(device)
    return described


def _distributions_of(init_file: Path) -> list[tuple[str, str]]:
    """Return the name and version of each distribution that installed a package. One may have overwritten another."""
    package, found = init_file.parent.name, set()
    for each in metadata.distributions():
        listed = f"\n{package}/__init__.py," in f"\n{each.read_text('RECORD')}"
        if listed or package in (each.read_text("top_level.txt") or "").split():
            own = Path(str(each.locate_file(f"{package}/__init__.py")))
            if not own.exists() or own.samefile(init_file):  # An editable one keeps its files elsewhere.
                found.add((str(each.name), str(each.version)))
    return sorted(found)


def _ptxas_version(device: torch.device) -> str | None:
    major, minor = torch.cuda.get_device_capability(device)
    try:
        found = re.search(r"\bV(\d[\d.]*)", triton_private.ptxas_banner(10 * major + minor))
    except (IncompatibleError, RuntimeError, OSError, subprocess.SubprocessError):
        return None  # A kernel that needs no Triton can still be captured.
    return found[1] if found else None


def _cuda(device: torch.device) -> dict[str, Any] | None:
    toolkit = _toolkit(torch.version.cuda, "cudnn", device)
    return toolkit and toolkit | {"cublas": _cublas_version(toolkit["version"].partition(".")[0])}


def _cublas_version(cuda_major: str) -> str | None:
    """Ask the cuBLAS that this process has loaded, which need not be the one that pip installed."""
    try:
        get_property = ctypes.CDLL(f"libcublas.so.{cuda_major}", mode=os.RTLD_NOLOAD).cublasGetProperty
    except (OSError, AttributeError):
        return None
    parts = [ctypes.c_int() for _ in ("major", "minor", "patch")]
    failed = any(get_property(which, ctypes.byref(part)) for which, part in enumerate(parts))
    return None if failed else ".".join(str(part.value) for part in parts)


def _toolkit(version: str | None, library: str, device: torch.device) -> dict[str, Any] | None:
    if version is None:
        return None
    toolkit = {"version": version, library: _guarded(torch.backends.cudnn.version)}
    if device.type == "cuda":
        query = ("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        driver = _output(*query) if torch.version.cuda else _output("cat", "/sys/module/amdgpu/version")
        toolkit["driver"] = driver.partition("\n")[0] if driver else None
    return toolkit


def _device(device: torch.device) -> dict[str, Any]:
    described: dict[str, Any] = {"type": device.type, "name": devices.name_of(device)}
    properties = devices.properties(device)
    if hasattr(properties, "multi_processor_count"):
        described["capability"] = f"{properties.major}.{properties.minor}"
        described["multiprocessors"] = properties.multi_processor_count
    return described


def _git(folder: str) -> dict[str, Any] | None:
    git = ("git", "--no-optional-locks", "-C", folder)
    commit = _output(*git, "rev-parse", "HEAD")
    if not commit:
        return None
    return {"commit": commit, "dirty": bool(_output(*git, "status", "--porcelain", "--untracked-files=no"))}


def _output(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.strip()
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
