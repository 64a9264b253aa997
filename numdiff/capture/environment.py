"""Recording what a result can depend on besides the kernel and its inputs: versions, the device, flags and
variables.
"""

import os
import platform
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch

from numdiff.capture import devices

# Only these are recorded: snapshots get shared, and an environment holds secrets.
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

# Under torch.backends. A version lacks some, and the older TF32 getters raise once the newer setters were used.
_BACKEND_FLAGS = (
    *("fp32_precision", "cuda.matmul.fp32_precision", "cudnn.fp32_precision", "cudnn.conv.fp32_precision"),
    *("cudnn.rnn.fp32_precision", "mkldnn.fp32_precision", "mkldnn.matmul.fp32_precision"),
    *("cuda.matmul.allow_tf32", "cudnn.allow_tf32", "cuda.matmul.allow_fp16_accumulation"),
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction_split_k",
    *("cuda.flash_sdp_enabled", "cuda.mem_efficient_sdp_enabled", "cuda.math_sdp_enabled"),
    *("cuda.cudnn_sdp_enabled", "cuda.fp16_bf16_reduction_math_sdp_allowed"),
    *("cuda.preferred_blas_library", "cuda.preferred_linalg_library"),
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "mkldnn.enabled", "mkldnn.deterministic"),
)


def describe_environment(device: torch.device, *, code_folder: str = ".") -> dict[str, Any]:
    """Return the environment of this process. The git commit is that of ``code_folder``."""
    environment = {
        "python": {"version": platform.python_version()},
        "torch": {"version": str(torch.__version__), "commit": torch.version.git_version},
        "triton": _triton(),
        "numpy": {"version": np.__version__},
        "cuda": _toolkit(torch.version.cuda, "cudnn", device),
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
    """Return the precision and determinism settings that are now in force."""
    getters: dict[str, Callable[[], Any]] = {
        "float32_matmul_precision": torch.get_float32_matmul_precision,
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled,
        "default_dtype": torch.get_default_dtype,
    }
    found = {name: _guarded(getter) for name, getter in getters.items()}
    found |= {name: _guarded(_backend_flag, name) for name in _BACKEND_FLAGS}
    return {name: value for name, value in found.items() if value is not None}


def set_tf32(allowed: bool) -> None:
    """Switch TF32 on or off in cuBLAS and cuDNN."""
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


def _backend_flag(path: str) -> Any:
    value = reduce(getattr, path.split("."), torch.backends)
    return value() if callable(value) else value


def _guarded(getter: Callable[..., Any], *arguments: Any) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            value = getter(*arguments)
    except (AttributeError, RuntimeError, AssertionError):
        return None
    return value if value is None or isinstance(value, bool | int | str) else str(value).rpartition(".")[2]


def _triton() -> dict[str, Any] | None:
    triton = sys.modules.get("triton")
    if triton is None:
        return None
    return {"version": triton.__version__, "interpreter": os.environ.get("TRITON_INTERPRET") == "1"}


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
