"""The variations in which other calls come before a case's own, with nothing reset between them."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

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
from numdiff.snapshot.manifest import EarlierCall

# torch.compile makes a size or a number dynamic in the second call, and first uses that graph again in the third.
_STEPS = (2, 1)
_OWN_SCALE = 0.75  # The case's own call must not be one that an earlier case in the process has made.


def after_other_calls(plain: PlainCode, name: str) -> CaseInputs:
    """Return inputs whose variation lists the calls to make first. Raises ``Inapplicable``."""
    inputs = _scaled(plain.base)
    if not plain.accepts(inputs, backward=False):
        inputs = plain.base
    if name == "after_other_values":
        options = [_other_values(inputs, kinds) for kinds in ((float, int, bool), (float,), ())]
    else:
        sizes = [size for size in sizes_of(inputs) if size > 3 and not _may_be_indexed(inputs, size)]
        options = [_other_shapes(inputs, some) for some in (sizes, *([size] for size in sizes)) if some]
    for calls in options:
        with plain.rejections():
            for call in calls:
                plain.run(_inputs_of(inputs, call))
            return with_details(inputs, earlier=calls)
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


def _other_values(inputs: CaseInputs, kinds: tuple[type, ...]) -> list[EarlierCall]:
    """Return calls with other numbers of these kinds. They are smaller, so that a length stays within its tensor."""

    def other(value: Any, step: int) -> Any:
        if type(value) is int:
            return value - step if value > step else value
        return value / 2**step if type(value) is float else not value

    values = {name: each for name, each in inputs.run.values.items() if type(each) in kinds}
    return [
        EarlierCall(0.5**step, values={name: other(each, step) for name, each in values.items()})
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


def _other_shapes(inputs: CaseInputs, sizes: list[int]) -> list[EarlierCall]:
    shapes = {name: entry.shape for name, entry in arguments(inputs).items() if set(entry.shape) & set(sizes)}
    counts = {name: each for name, each in inputs.run.values.items() if type(each) is int and each in sizes}
    return [
        EarlierCall(
            0.5**step,
            {name: [size - step * (size in sizes) for size in shape] for name, shape in shapes.items()},
            {name: each - step for name, each in counts.items()},
        )
        for step in _STEPS
    ]


def _inputs_of(inputs: CaseInputs, call: EarlierCall) -> CaseInputs:
    tensors = {}
    for name, entry in arguments(inputs).items():
        values = values_of(inputs, name)
        if entry.layout == "strided":
            values = values.roll(1) * call.scale if values.dtype in FLOATS else values
            tensors[name] = values[tuple(map(slice, call.shapes.get(name, ())))]
    return with_plain_values(with_values(inputs, tensors), call.values)


def make_earlier_calls(call: BackendCall) -> None:
    """Make the calls that come before the case's own, if there are any. The backend may reject them."""
    variation = call.inputs.run.variation
    for earlier in variation.earlier if variation else ():
        with suppress(Exception):
            run_forward_backward(replace(call, inputs=_inputs_of(call.inputs, earlier)), PassResult())
