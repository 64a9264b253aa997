"""Showing a collector the operators that a program calls."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from numdiff.capture.calls import operators
from numdiff.capture.calls.targets import picks_operator
from numdiff.collecting.collector import Collector, SeenCall
from numdiff.collecting.main_module import NOT_IMPORTABLE, importable_name
from numdiff.collecting.threads import ThreadReach
from numdiff.compat import torch_dispatcher, torch_private
from numdiff.snapshot.ids import is_glob

_NO_LOSS = (operators.NOT_COMPUTING, operators.IN_FORWARD_CASE)  # So these are not counted.
_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


@dataclass(frozen=True)
class _Watched:
    """What is worked out once for each operator."""

    kernel: str
    left_out: str | None
    names: list[str]  # Of its arguments.
    written: list[str]
    unread: list[str]
    without_dropout: bool
    tensors_only: list[int]  # The arguments that Python must not give as numbers.


def watch_operators(
    collector: Collector, globs: list[str], threads: ThreadReach
) -> Callable[[str, str], None]:
    """Send the operators that the globs pick to the collector, on every thread that can be reached.

    Return a function that makes one operator's calls those of a function, given ``mylib::rope`` and ``mylib.ops:rope``.
    """
    functions: dict[str, str] = {}
    examined = functools.cache(functools.partial(_examine, collector, functions))

    def handle(find: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
        with torch_dispatcher.unwatched(), ExitStack() as stack:
            # The program's own ``__torch_function__`` has seen this call already.
            stack.enter_context(torch_private.without_function_modes())
            operator = find()
            known, finish = examined(operator), None
            if known.tensors_only:
                args = tuple(
                    _as_tensor(each) if at in known.tensors_only else each for at, each in enumerate(args)
                )
            if known.left_out is None:
                finish = collector.observe(_seen(known, args, kwargs))
            elif known.left_out not in _NO_LOSS and not torch_dispatcher.is_tracing():
                collector.leave_out(known.left_out, known.kernel)
            if operator.namespace != "aten":  # Its Python code may enter modes of its own.
                stack.close()
            result = operator(*args, **kwargs)
        if finish:
            finish(result)
        return result

    handler = torch_private.untraced(handle)

    def watch(name: str) -> None:
        find = operators.operator_finder(operators.kernel_name(name))
        torch_dispatcher.watch_operator(name, functools.partial(handler, find))
        if unreached:  # They lose nothing unless an operator is watched.
            collector.tally.add("unseen", unreached)

    def watch_as_function(name: str, kernel: str) -> None:
        if name not in functions and not _is_watched(name, globs):
            watch(name)
        functions.setdefault(name, kernel)
        examined.cache_clear()

    torch_dispatcher.start_watching()
    unreached = threads.run_on_each(torch_dispatcher.watch_this_thread)
    operators.track_definitions(lambda name: watch(name) if _is_watched(name, globs) else None)
    return watch_as_function


def _is_watched(name: str, globs: list[str]) -> bool:
    """Return whether an operator's calls may be cases. If they may not, the operators that it calls are seen."""
    picking = [glob for glob in globs if glob == "*" or picks_operator(glob, operators.kernel_name(name))]
    if not picking or operators.is_internal(name):
        return False
    if not name.startswith("aten::"):
        return True
    schema = torch_dispatcher.schema_named(name)
    if operators.only_moves_data(schema) or not operators.gives_tensors(schema):
        return False
    is_named = not all(map(is_glob, picking))
    return is_named or operators.is_whole(schema) or not torch_dispatcher.is_composite(name)


def _examine(collector: Collector, functions: dict[str, str], operator: Any) -> _Watched:
    schema = torch_dispatcher.schema_of(operator)
    kernel, left_out = operators.kernel_name(operator.name()), operators.why_not_replayed(operator)
    if operator.name() in functions:
        kernel = functions[operator.name()]
    elif left_out is None and operator.namespace != "aten":
        definer = operators.definer_of(schema.name)
        if (module := importable_name(definer)) is not None:
            collector.tally.add("definer", kernel, module)
        elif definer == "__main__":
            left_out = NOT_IMPORTABLE
    if operators.is_elementwise(operator):
        collector.tally.add("elementwise", kernel)
    tensors = [
        at for at, each in enumerate(schema.arguments) if str(each.type) in ("Tensor", "Optional[Tensor]")
    ]
    return _Watched(
        kernel,
        left_out,
        [each.name for each in schema.arguments],
        operators.written_arguments(schema),
        [each.name for each in schema.arguments if each.is_out],
        operators.is_whole(schema),
        [] if torch_dispatcher.takes_numbers_as_tensors(schema) else tensors,
    )


def _seen(known: _Watched, args: tuple[Any, ...], kwargs: dict[str, Any]) -> SeenCall:
    arguments = dict(zip(known.names, args, strict=False), **kwargs)
    if known.without_dropout:
        arguments |= {name: 0.0 for name in operators.DROPOUT_ARGUMENTS if name in arguments}
    return SeenCall(known.kernel, arguments, len(args), known.written, known.unread)


def _as_tensor(value: Any) -> Any:
    """Return a number as the tensor that it was, before the dispatcher unwrapped it for Python."""
    dtype = _NUMBER_DTYPES.get(type(value))
    return value if dtype is None else torch.scalar_tensor(value, dtype=dtype, device="cpu")
