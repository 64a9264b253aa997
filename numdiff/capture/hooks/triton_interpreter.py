"""Telling the limits of Triton's interpreter from a kernel's faults. A run that meets a limit is skipped."""

import functools
import inspect
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, NoReturn

import torch

from numdiff.capture.hooks.triton_source import tensors_in
from numdiff.capture.kernel import Skip
from numdiff.compat import triton_private


def prepare_interpreter() -> None:
    """Raise ``Skip`` where the interpreter would go on with a wrong value, or where torch refuses its kernels."""
    triton_private.autotune_without_driver()
    triton_private.watch_interpreted_values(_check_value)
    stubs = triton_private.libdevice_stubs()
    for name, stub in inspect.getmembers(stubs, inspect.isfunction):
        setattr(stubs, name, _refusing(stub))
    torch.library.wrap_triton = _skipping_if_refused(torch.library.wrap_triton)


def skip_for(limit: str) -> NoReturn:
    """Skip the run because of this limit of the interpreter."""
    raise Skip(f"Triton's interpreter {limit}: it needs a GPU") from None


def interpret(launch: Callable[[], Any], arguments: Iterable[Any]) -> Any:
    """Call ``launch``, or skip it if it is beyond the interpreter. A kernel's own fault gets the kernel's lines."""
    for tensor in tensors_in(arguments):
        name = str(tensor.dtype).removeprefix("torch.")
        if name == "bfloat16" or name.startswith("float8"):
            skip_for(f"computes {name} wrongly")
    try:
        return launch()
    except Exception as error:
        # The interpreter wraps an error once for each jitted function that it passes through.
        chain: list[BaseException] = [error]
        while chain[-1].__cause__ is not None:
            chain.append(chain[-1].__cause__)
        if isinstance(chain[-1], Skip):
            raise chain[-1] from None
        if limit := triton_private.interpreter_limit(chain[-1]):
            skip_for(limit)
        raise error.with_traceback(_frames_outside_triton(chain)) from error.__cause__


def _check_value(dtype: Any) -> None:
    """The interpreter holds these types as integers, does their arithmetic on the bits, and rounds to them wrongly."""
    if dtype.is_bf16() or dtype.is_fp8():
        skip_for(f"computes {'bfloat16' if dtype.is_bf16() else 'float8'} wrongly")


def _refusing(stub: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stub)
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        skip_for(f"cannot call libdevice.{stub.__name__}")

    return refuse


def _skipping_if_refused(wrap_triton: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(wrap_triton)
    def wrap(kernel: Any, /) -> Any:
        try:
            return wrap_triton(kernel)
        except RuntimeError:
            # What else it refuses, such as ``@triton.heuristics``, it refuses on a GPU too.
            if isinstance(kernel, triton_private.interpreted_kernel_class()):
                skip_for(f"does not work with wrap_triton in torch {torch.__version__}")
            raise

    return wrap


def _frames_outside_triton(chain: list[BaseException]) -> TracebackType | None:
    """Join the tracebacks of an error and its causes, without Triton's frames, which would crowd out the kernel's."""
    steps = []
    for error in chain:
        step = error.__traceback__
        while step is not None:
            if step.tb_frame.f_globals.get("__name__", "").partition(".")[0] != "triton":
                steps.append(step)
            step = step.tb_next
    joined = None
    for step in reversed(steps):
        joined = TracebackType(joined, step.tb_frame, step.tb_lasti, step.tb_lineno)
    return joined
