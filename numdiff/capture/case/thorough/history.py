"""The variations in which other calls come before or after a case's own, with nothing reset between them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch

from numdiff.capture.case.forward_backward import BackendCall, PassResult, run_forward_backward
from numdiff.capture.case.inputs import CaseInputs
from numdiff.capture.case.thorough.editing import (
    Inapplicable,
    arguments,
    python_floats,
    values_of,
    with_details,
    with_plain_values,
    with_values,
)
from numdiff.capture.case.thorough.sizes import may_be_index, sizes_of
from numdiff.capture.case.thorough.trials import PlainCode
from numdiff.capture.case.thorough.values import is_ordinary, meaning_of
from numdiff.capture.noise.operands import FLOATS
from numdiff.snapshot.manifest import OtherCall

# torch.compile makes a size or a number dynamic in the second call, and first uses that graph again in the third.
_STEPS = (2, 1)
# How much shorter an axis is in each. A larger call leaves more in a workspace than the case's own overwrites.
_CUTS = ((2, -3), _STEPS)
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
        choices = filter(None, (sizes, *([size] for size in sizes)))
        options = [_other_shapes(inputs, some, cuts) for some in choices for cuts in _CUTS]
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


def _other_shapes(inputs: CaseInputs, sizes: list[int], cuts: tuple[int, ...]) -> list[OtherCall]:
    shapes = {name: entry.shape for name, entry in arguments(inputs).items() if set(entry.shape) & set(sizes)}
    counts = {name: each for name, each in inputs.run.values.items() if type(each) is int and each in sizes}
    return [
        OtherCall(
            0.5**step,
            {name: [size - cut * (size in sizes) for size in shape] for name, shape in shapes.items()},
            {name: each - cut for name, each in counts.items()},
        )
        for step, cut in zip(_STEPS, cuts, strict=True)
    ]


def _inputs_of(inputs: CaseInputs, call: OtherCall) -> CaseInputs:
    tensors = {}
    for name, entry in arguments(inputs).items():
        values = values_of(inputs, name)
        if entry.layout == "strided":
            values = values.roll(1) * call.scale if values.dtype in FLOATS else values
            for axis, size in enumerate(call.shapes.get(name, ())):
                values = values.index_select(axis, torch.arange(size).clamp_(max=values.shape[axis] - 1))
            tensors[name] = values
    return with_plain_values(with_values(inputs, tensors), call.values)


@contextmanager
def among_other_calls(call: BackendCall) -> Iterator[BackendCall]:
    """Make the calls that come before the case's own, and yield that one with those that follow it."""
    variation = call.inputs.run.variation
    if variation is not None and variation.later:
        with _unless_in_cuda_graph() as check:
            yield replace(call, after_forward=partial(_make_later_calls, call, variation.later, check))
    elif variation is not None and variation.earlier:
        call = replace(call, kept={})
        _make_calls(call, variation.earlier)
        yield call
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
