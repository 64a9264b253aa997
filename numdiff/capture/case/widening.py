"""Letting a float64 reference run where its function also uses narrower tensors, such as one that it closes over."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from numdiff.capture.case.forward_backward import BackendCall, PassResult, run_forward_backward
from numdiff.compat.torch_private import UntracedDispatchMode
from numdiff.snapshot.manifest import Stage

_NARROW = (torch.float32, torch.float16, torch.bfloat16)


def run_in_float64(call: BackendCall, result: PassResult) -> None:
    """Run the reference. If torch refuses, its function may mix dtypes, so it runs again with every operand widened."""
    try:
        run_forward_backward(call, result)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        run_forward_backward(_with_widening(call), result)


def _with_widening(call: BackendCall) -> BackendCall:
    """Return the call with mixed operands widened."""

    @contextmanager
    def around(stage: Stage) -> Iterator[None]:
        with call.around(stage), _Widening():
            yield

    return replace(call, around=around)


class _Widening(UntracedDispatchMode):
    """Casts an operator's other floating operands to float64 if one of them is. What it writes in place stays."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            any(isinstance(each, Tensor) and each.dtype == torch.float64 for each in args)
            and not operator.is_view
        ):
            kept = int(operator.name().partition(".")[0].endswith("_"))
            args = (*args[:kept], *map(_widened, args[kept:]))
        return operator(*args, **(kwargs or {}))


def _widened(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) and value.dtype in _NARROW else value
