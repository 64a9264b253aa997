"""Every internal class and private name of Triton that numdiff uses. If one is gone, ``IncompatibleError`` says which.

Triton reads ``TRITON_INTERPRET`` as it is imported, so nothing here imports it before it is called.
"""

from importlib import import_module
from operator import attrgetter
from typing import Any

from numdiff.errors import IncompatibleError

TRIAL_METHOD = "_bench"  # The autotuner's method that times one configuration.


def _get(module: str, path: str) -> Any:
    import triton

    try:
        return attrgetter(path)(import_module(f"triton.{module}"))
    except (ImportError, AttributeError):
        raise IncompatibleError("Triton", triton.__version__, f"triton.{module}.{path}") from None


def compiled_kernel_class() -> Any:
    """Return the class of ``@triton.jit`` functions. Each launch calls its ``run``."""
    _get("runtime.jit", "JITFunction.run")
    return _get("runtime.jit", "JITFunction")


def autotuner_class() -> Any:
    """Return the class of ``@triton.autotune`` functions. Each launch calls its ``run``."""
    for method in ("run", "prune_configs"):
        _get("runtime.autotuner", f"Autotuner.{method}")
    return _get("runtime.autotuner", "Autotuner")


def interpreted_kernel_class() -> Any:
    """Return the class of interpreted ``@triton.jit`` functions, patched if need be so that a launch calls ``run``."""
    interpreted = _get("runtime.interpreter", "InterpretedFunction")
    if not hasattr(interpreted, "run"):
        _launch_through_run(interpreted)
    return interpreted


def _launch_through_run(interpreted: Any) -> None:
    """Before Triton 3.6, each interpreted kernel has a ``run`` of its own, and ``kernel[grid]`` goes round it."""
    initialise = interpreted.__init__

    def keep_run_aside(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
        initialise(kernel, *args, **kwargs)
        kernel._own_run = vars(kernel).pop("run")

    interpreted.__init__ = keep_run_aside
    interpreted.__getitem__ = _get("runtime.jit", "KernelInterface.__getitem__")
    interpreted.run = lambda kernel, /, *args, **kwargs: kernel._own_run(*args, **kwargs)


def allowed_configs(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return the configurations that an autotuner would choose from for these arguments."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    return tuner.prune_configs(kwargs)


def out_of_resources_error() -> type[Exception]:
    """Return the exception for a configuration that does not fit the device."""
    return _get("runtime.errors", "OutOfResources")
