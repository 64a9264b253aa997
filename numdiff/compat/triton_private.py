"""Every internal class and private name of Triton that numdiff uses. If one is gone, ``IncompatibleError`` says which.

Triton reads ``TRITON_INTERPRET`` as it is imported, so nothing here imports it before it is called.
"""

import inspect
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from types import ModuleType
from typing import Any

from numdiff.errors import IncompatibleError

TRIAL_METHOD = "_bench"  # The autotuner's method that times one configuration.
# The functions that compile a kernel and its launcher, by module. Without one, workers only wait longer for each other.
COMPILERS = {"triton.runtime.jit": "JITFunction._do_compile", "triton.runtime.build": "_build"}


def _get(module: str, path: str) -> Any:
    import triton

    try:
        return attrgetter(path)(import_module(f"triton.{module}"))
    except (ImportError, AttributeError):
        raise IncompatibleError("Triton", triton.__version__, f"triton.{module}.{path}") from None


def is_installed() -> bool:
    """Return whether Triton is installed. A bare folder of that name, which uninstalling can leave, does not count."""
    spec = find_spec("triton")
    return spec is not None and spec.origin is not None


def is_interpreting() -> bool:
    """Return whether ``@triton.jit`` now makes interpreted kernels. Before Triton 3.4, only "1" asks for that."""
    import triton

    if hasattr(triton, "knobs"):
        return bool(_get("knobs", "runtime.interpret"))
    return os.environ.get("TRITON_INTERPRET") == "1"


def ptxas_banner(capability: int) -> str:
    """Return what ``--version`` prints for the ptxas that Triton takes for a compute capability such as 90."""
    # Past its cache, which would keep this answer even if a kernel chose another ptxas later.
    ask = inspect.unwrap(_get("backends.nvidia.compiler", "get_ptxas_version"))
    return ask(capability) if inspect.signature(ask).parameters else ask()


def is_gluon(kernel: Any) -> bool:
    """Return whether a jitted function is written in Gluon."""
    return hasattr(kernel, "is_gluon") and kernel.is_gluon()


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


def watch_interpreted_values(watch: Callable[[Any], None]) -> None:
    """Call ``watch`` with the ``tl.dtype`` of each value that the interpreter makes."""
    handle = _get("runtime.interpreter", "TensorHandle")
    initialise = handle.__init__

    def watched(value: Any, /, *args: Any, **kwargs: Any) -> None:
        initialise(value, *args, **kwargs)
        watch(value.dtype.scalar)

    handle.__init__ = watched


def autotune_without_driver() -> None:
    """Make ``@triton.autotune`` work without a GPU. Older versions ask the driver for a timer at once."""
    autotuner = autotuner_class()
    if hasattr(autotuner, "do_bench"):  # It asks only when it has something to time.
        return
    initialise = autotuner.__init__

    def with_timer(tuner: Any, /, *args: Any, **kwargs: Any) -> None:
        kwargs["do_bench"] = kwargs.get("do_bench") or _get("testing", "do_bench")
        initialise(tuner, *args, **kwargs)

    autotuner.__init__ = with_timer
    # Triton 3.2 lists the options that its interpreter must not pass on to a kernel, and misses some of its own.
    reserved = getattr(import_module("triton.runtime.interpreter"), "RESERVED_KWS", [])
    reserved += _get("runtime.autotuner", "Config")({}).all_kwargs()


def libdevice_stubs() -> ModuleType:
    """Return the module of empty functions that the compiler replaces with a device's. Interpreted, they give None."""
    return import_module(_get("language.extra.libdevice", "__name__"))


def interpreter_limit(error: BaseException) -> str | None:
    """Return what the interpreter cannot do, if that and not the kernel is why this error was raised."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
    builder = _get("runtime.interpreter", "InterpreterBuilder")
    if isinstance(error, AttributeError) and isinstance(error.obj, builder):
        return f"lacks {error.name}"
    if (module, function) == ("triton.language.core", "wrapper") and isinstance(error, ValueError):
        # It replaces a built-in function only in ``tl`` itself, and the others refuse to run outside the compiler.
        return f"cannot call {frame.f_locals['fn'].__module__}.{frame.f_locals['fn'].__name__}"
    if module != "triton.runtime.interpreter":
        return None
    if isinstance(error, NotImplementedError):
        return f"lacks {function.removeprefix('create_')}"
    if function == "_patch_lang" and isinstance(error, AssertionError):
        return "cannot run a kernel whose module does not import triton.language"
    handle = getattr(frame.f_locals.get("self"), "handle", None)
    if (
        isinstance(error, TypeError)
        and function == "<lambda>"
        and handle is not None
        and handle.data.size == 1
    ):
        # ``tensor.__index__``. A scalar is held as an array of one element, which NumPy no longer converts.
        return "cannot take a loop's bound at run time, before Triton 3.7 and from NumPy 2.4 on"
    return None


def _attribute(owner: Any, path: str) -> Any:
    import triton

    try:
        return attrgetter(path)(owner)
    except AttributeError:
        raise IncompatibleError("Triton", triton.__version__, f"{type(owner).__name__}.{path}") from None


def tuned_function_name(tuner: Any) -> str:
    """Return the name of the function that an autotuner tunes."""
    return _attribute(tuner, "base_fn.__name__")


def declared_configs(tuner: Any) -> list[Any]:
    """Return the configurations that an autotuner was given."""
    return _attribute(tuner, "configs")


def forget_choices(tuner: Any) -> None:
    """Make an autotuner forget the configurations that it has chosen."""
    _attribute(tuner, "cache").clear()


@contextmanager
def replaced_configs(tuner: Any, configs: list[Any]) -> Iterator[None]:
    """Make an autotuner choose from these configurations in the block."""
    declared, tuner.configs = declared_configs(tuner), configs
    try:
        yield
    finally:
        tuner.configs = declared


def allowed_configs(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return the configurations that an autotuner would choose from for these arguments."""
    tuner.nargs = dict(zip(_attribute(tuner, "arg_names"), args, strict=False))
    return tuner.prune_configs(kwargs)


def out_of_resources_error() -> type[Exception]:
    """Return the exception for a configuration that does not fit the device."""
    return _get("runtime.errors", "OutOfResources")
