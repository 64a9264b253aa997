"""The variations in which other calls come before or after a case's own, with nothing reset between them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch

from numdiff.capture.case.forward_backward import BackendCall, PassResult, run_forward_backward
from numdiff.capture.case.inputs import CaseInputs, prepare_inputs
from numdiff.capture.case.thorough.editing import (
    Inapplicable,
    arguments,
    python_floats,
    values_of,
    with_details,
    with_plain_values,
    with_values,
)
from numdiff.capture.case.thorough.initial_state import InitialState
from numdiff.capture.case.thorough.sizes import may_be_index, sizes_of
from numdiff.capture.case.thorough.trials import PlainCode
from numdiff.capture.case.thorough.values import is_ordinary, meaning_of
from numdiff.capture.kernel import uncompiled
from numdiff.capture.noise.measuring import without_compiling
from numdiff.capture.noise.operands import FLOATS
from numdiff.snapshot.manifest import OtherCall

# torch.compile makes a size or a number dynamic in the second call, and first uses that graph again in the third.
_STEPS = (2, 1)
_OWN_SCALE = 0.75  # The case's own call must not be one that an earlier case in the process has made.


def with_other_calls(plain: PlainCode, name: str) -> CaseInputs:
    """Return inputs whose variation lists the other calls to make. Raises ``Inapplicable``."""
    inputs = _scaled(plain.base)
    if not plain.accepts(inputs, backward=False):
        inputs = plain.base
    if name == "before_another_call":
        options = [[OtherCall(0.5)]]
    elif name == "after_other_values":
        options = [_other_values(inputs, kinds) for kinds in ((float, int, bool), (float,), ())]
    else:
        sizes = [size for size in sizes_of(inputs) if size > 3 and not _may_be_indexed(inputs, size)]
        options = [_other_shapes(inputs, some) for some in (sizes, *([size] for size in sizes)) if some]
    for calls in options:
        with plain.rejections():
            for call in calls:
                plain.run(_inputs_of(inputs, call))
            return with_details(inputs, **{"later" if name == "before_another_call" else "earlier": calls})
    raise Inapplicable("the plain code takes no such calls")


def _scaled(inputs: CaseInputs) -> CaseInputs:
    tensors = {name: values_of(inputs, name) for name in arguments(inputs)}
    scaled = {
        name: torch.where(is_ordinary(each), each * _OWN_SCALE, each)
        for name, each in tensors.items()
        if meaning_of(each)
    }
    floats = {name: value * _OWN_SCALE for name, value in python_floats(inputs).items()}
    return with_plain_values(with_values(inputs, scaled), floats)


def _other_values(inputs: CaseInputs, kinds: tuple[type, ...]) -> list[OtherCall]:
    """Return calls with other numbers of these kinds. They are smaller, so that a length stays within its tensor."""

    def other(value: Any, step: int) -> Any:
        if type(value) is int:
            return value - step if value > step else value
        return value / 2**step if type(value) is float else not value

    values = {name: each for name, each in inputs.run.values.items() if type(each) in kinds}
    return [
        OtherCall(0.5**step, values={name: other(each, step) for name, each in values.items()})
        for step in _STEPS
    ]


def _may_be_indexed(inputs: CaseInputs, size: int) -> bool:
    """Return whether some input rules out cutting the axes of this size by a few elements."""
    own = arguments(inputs)
    for name, entry in inputs.run.tensors.items():
        if entry.same_as is None and (name not in own or entry.layout != "strided") and size in entry.shape:
            return True
    integers = (each for name in own if may_be_index(each := values_of(inputs, name)))
    counts = (each for each in inputs.run.values.values() if type(each) is int)
    return any(size - max(_STEPS) <= each.max() <= size for each in integers) or any(
        each > size and each % size == 0 for each in counts
    )


def _other_shapes(inputs: CaseInputs, sizes: list[int]) -> list[OtherCall]:
    shapes = {name: entry.shape for name, entry in arguments(inputs).items() if set(entry.shape) & set(sizes)}
    counts = {name: each for name, each in inputs.run.values.items() if type(each) is int and each in sizes}
    return [
        OtherCall(
            0.5**step,
            {name: [size - step * (size in sizes) for size in shape] for name, shape in shapes.items()},
            {name: each - step for name, each in counts.items()},
        )
        for step in _STEPS
    ]


def _inputs_of(inputs: CaseInputs, call: OtherCall) -> CaseInputs:
    tensors = {}
    for name, entry in arguments(inputs).items():
        values = values_of(inputs, name)
        if entry.layout == "strided":
            values = values.roll(1) * call.scale if values.dtype in FLOATS else values
            tensors[name] = values[tuple(map(slice, call.shapes.get(name, ())))]
    return with_plain_values(with_values(inputs, tensors), call.values)


@contextmanager
def among_other_calls(call: BackendCall, state: InitialState, notes: list[str]) -> Iterator[BackendCall]:
    """Make the calls that come before the case's own, and yield that one with those that follow it."""
    variation = call.inputs.run.variation
    if variation is not None and variation.later:
        with _unless_in_cuda_graph() as check:
            yield replace(call, after_forward=partial(_make_later_calls, call, variation.later, check))
    elif variation is not None and variation.earlier:
        with from_the_start(replace(call, kept={}), state, notes) as first:
            _make_calls(first, variation.earlier)
            yield first
    else:
        yield call


def _make_calls(call: BackendCall, others: list[OtherCall]) -> None:
    """Make other calls of the same backend, which may reject them. They are not logged."""
    for other in others:
        with suppress(Exception):
            inputs = _inputs_of(call.inputs, other)
            run_forward_backward(
                replace(call, inputs=inputs, around=lambda stage: nullcontext()), PassResult()
            )


def _make_later_calls(call: BackendCall, others: list[OtherCall], check: Callable[[], None]) -> None:
    check()
    _make_calls(call, others)
    check()


@contextmanager
def _unless_in_cuda_graph() -> Iterator[Callable[[], None]]:
    """Yield a function that raises ``Inapplicable`` once the block has begun to capture or replayed a CUDA graph."""
    graph = torch.cuda.CUDAGraph
    with ExitStack() as stack:
        spies = [
            stack.enter_context(
                mock.patch.object(graph, name, autospec=True, side_effect=getattr(graph, name))
            )
            for name in ("capture_begin", "replay")
        ]

        def check() -> None:
            if any(each.called for each in spies):
                raise Inapplicable("each replay of a CUDA graph overwrites its results, by design")

        yield check


@contextmanager
def from_the_start(call: BackendCall, state: InitialState, notes: list[str]) -> Iterator[BackendCall]:
    """Yield the call in a Python state that has seen no call yet, if its variation has earlier calls.

    Code that does something once in a process, such as registering an operator or drawing a random matrix, cannot
    start again. It goes on in its present state, and gets a note.
    """
    variation = call.inputs.run.variation
    if variation is not None and variation.earlier:
        usual = _tried(call)  # This also gets done what is done only once.
        if usual and (call.inputs.objects or state.has_changed()):
            if _starts_again(call, state, usual):
                with _started_again(call, state) as first:
                    yield first
                return
            notes.append("its Python state cannot be put back, so it had seen other calls before these")
    yield call


def _starts_again(call: BackendCall, state: InitialState, usual: PassResult) -> bool:
    with suppress(Exception), _started_again(call, state) as first:
        return (result := _tried(first)) is not None and result.random == usual.random
    return False


@contextmanager
def _started_again(call: BackendCall, state: InitialState) -> Iterator[BackendCall]:
    """Restore the initial state, and call ``inputs`` anew for its modules and for whatever else it sets up."""
    with state.restored():
        made = prepare_inputs(call.inputs.task, call.device)
        yield replace(
            call, inputs=replace(call.inputs, models=made.models, objects=made.objects, weights=made.weights)
        )


def _tried(call: BackendCall) -> PassResult | None:
    """Make the call without compiling anything, and return None if it raises."""
    result, backend = PassResult(), uncompiled(call.backend)
    with suppress(Exception):
        run_forward_backward(
            replace(call, backend=backend, kept=None, around=lambda stage: without_compiling()), result
        )
        return result
    return None
