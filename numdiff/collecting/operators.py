"""Showing a collector the operators that a program calls."""

import sys
import threading
from dataclasses import dataclass
from typing import Any

import torch

from numdiff.capture.calls import operators
from numdiff.capture.calls.targets import picks_operator
from numdiff.collecting.collector import Collector, SeenCall
from numdiff.collecting.main_module import NOT_IMPORTABLE, importable_name
from numdiff.compat import torch_dispatcher, torch_private

_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


@dataclass(frozen=True)
class _Watched:
    """What is worked out once for each operator."""

    kernel: str
    is_picked: bool
    left_out: str | None
    names: list[str]  # Of its arguments.
    written: list[str]
    unread: list[str]
    without_dropout: bool
    tensors_only: list[int]  # The arguments that Python must not give as numbers.


def watch_operators(collector: Collector, globs: list[str]) -> None:
    """Send the operators that the globs pick to the collector, on this thread and on those that start later."""
    watched: dict[Any, _Watched] = {}

    def handle(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        known = watched.get(operator) or watched.setdefault(operator, _examine(operator, globs, collector))
        if any(type(args[at]) in _NUMBER_DTYPES for at in known.tensors_only if at < len(args)):
            args = tuple(
                _as_tensor(each) if at in known.tensors_only else each for at, each in enumerate(args)
            )
        finish = None
        if known.is_picked and known.left_out:
            collector.leave_out(known.left_out, known.kernel)
        elif known.is_picked:
            arguments = dict(zip(known.names, args, strict=False)) | kwargs
            if known.without_dropout:
                arguments |= {name: 0.0 for name in operators.DROPOUT_ARGUMENTS if name in arguments}
            finish = collector.observe(
                SeenCall(known.kernel, arguments, len(args), known.written, known.unread)
            )
        # The program's own ``__torch_function__`` has seen this call already.
        with torch_dispatcher.unwatched(), torch_private.without_function_modes():
            result = operator(*args, **kwargs)
        if finish:
            finish(result)
        return result

    aten = (name for name in torch_dispatcher.operator_names() if name.startswith("aten::"))
    passed_over = [name for name in aten if _is_passed_over(name, globs)]
    torch_dispatcher.watch_operators(torch_private.untraced(handle), passed_over)
    torch_dispatcher.watch_this_thread()
    threading.setprofile(_watch_new_thread)


def _watch_new_thread(*_: Any) -> None:
    sys.setprofile(None)
    torch_dispatcher.watch_this_thread()


def _is_passed_over(name: str, globs: list[str]) -> bool:
    """Return whether an ATen operator is never a case. One that calls others is a case if it is asked for by name."""
    schema = torch_dispatcher.schema_named(name)
    if operators.only_moves_data(schema):
        return True
    if not torch_dispatcher.is_composite(name) or operators.is_whole(schema):
        return False
    kernel = operators.kernel_name(schema)
    return not any(picks_operator(glob, kernel) for glob in globs if not glob.endswith("*"))


def _examine(operator: Any, globs: list[str], collector: Collector) -> _Watched:
    schema = torch_dispatcher.schema_of(operator)
    kernel, left_out = operators.kernel_name(schema), operators.why_not_replayed(operator)
    if left_out is None and operator.namespace != "aten":
        # An extension module defines its operators unseen, and most are in a package of the namespace's name.
        definer = operators.definer_of(schema.name) or operator.namespace
        if (module := importable_name(definer)) is not None:
            collector.tally.definers[kernel] = module
        elif definer == "__main__":
            left_out = NOT_IMPORTABLE
    tensors = [
        at for at, each in enumerate(schema.arguments) if str(each.type) in ("Tensor", "Optional[Tensor]")
    ]
    return _Watched(
        kernel,
        left_out != operators.NOT_COMPUTING and any(picks_operator(glob, kernel) for glob in globs),
        left_out,
        [each.name for each in schema.arguments],
        operators.written_arguments(schema),
        [each.name for each in schema.arguments if each.is_out],
        operators.is_whole(schema),
        [] if torch_dispatcher.takes_numbers_as_tensors(schema) else tensors,
    )


def _as_tensor(value: Any) -> Any:
    """Return a number as the tensor that it was, before the dispatcher unwrapped it for Python."""
    dtype = _NUMBER_DTYPES.get(type(value))
    return value if dtype is None else torch.scalar_tensor(value, dtype=dtype, device="cpu")
