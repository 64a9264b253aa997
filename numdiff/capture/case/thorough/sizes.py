"""The variations that make one axis of a case very short or very long.

Equal sizes in different tensors are taken to be one axis. Axes are numbered in the order in which the inputs have
them. Where the size is a value of the sweep, the kernel's own ``inputs`` makes the new case. Otherwise its tensors are
cut or extended.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from numdiff.capture.case.inputs import CaseInputs, make_inputs
from numdiff.capture.case.thorough.editing import (
    Inapplicable,
    arguments,
    values_of,
    weight_names,
    with_details,
    with_plain_values,
    with_values,
)
from numdiff.capture.case.thorough.trials import PlainCode
from numdiff.capture.case.thorough.values import is_normalised, is_ordinary, is_sorted, is_structured
from numdiff.capture.noise.operands import FLOATS
from numdiff.capture.plan.sweep import is_excluded
from numdiff.capture.rng import Rng
from numdiff.snapshot.ids import is_upstream

LONG = 70_001  # Past the largest float16 and uint16, and no multiple of a tile.
# Beside a long axis, one other is cut to the first of these and several to the second, where the kernel allows it.
_NARROW, _NARROWER = 4, 2
_MOST_MATCHINGS = 16  # Of the equal sizes in several tensors, that are tried for one axis.
_SAMPLED_LENGTH = 128  # The work at this length and at its multiples foretells the work at ``LONG``.
_MOST_WORK = 1 << 26  # The elements that the operators of a forward pass may read and write.
_MOST_INPUT_ELEMENTS = 1 << 22
# With a repeated index, these write one place twice, and which value stays is not specified.
_OVERWRITING = {
    "scatter",
    "index_put",
    "_index_put_impl",
    "index_copy",
    "put",
    "max_unpool2d",
    "max_unpool3d",
}


def sizes_of(inputs: CaseInputs) -> list[int]:
    """Return the distinct sizes above 1 among the arguments' axes, in order."""
    return list(dict.fromkeys(size for shape in _shapes(inputs).values() for size in shape if size > 1))


def _shapes(inputs: CaseInputs) -> dict[str, list[int]]:
    return {name: entry.full_shape or entry.shape for name, entry in arguments(inputs).items()}


@dataclass(frozen=True)
class _Axis:
    """The places in the inputs' shapes that change together."""

    size: int
    # For each tensor, its places of that size which belong to other axes. Without any, all of that size change.
    apart: Mapping[str, Collection[int]] = field(default_factory=dict)


def with_other_size(plain: PlainCode, name: str) -> CaseInputs:
    """Return the inputs of a variation such as ``axis0_3`` or ``equal_axes_1``. Raises ``Inapplicable``."""
    which, _, wanted = name.rpartition("_")
    new = LONG if wanted == "long" else int(wanted)
    axis = _equal_axes(plain.base) if which == "equal_axes" else _axis(plain, int(which.removeprefix("axis")))
    if axis is None or axis.size == new or axis.size > new == LONG:
        raise Inapplicable("the inputs have no such axis, or it has that size")
    narrow = _beside_long(_shapes(plain.base).values(), axis.size)
    for others in [narrow, {}] if new == LONG and narrow else [{}]:
        with plain.rejections():
            resized = partial(_resized, plain, axis, others)
            if new != LONG or _is_affordable(plain, resized):
                inputs = resized(new)
                # A sum of one term has no order, so x - x.mean() is exactly 0 there in any correct code.
                if plain.accepts(inputs, backward=False, shaken=new != 1):
                    return with_details(inputs, backward=plain.accepts(inputs, backward=True))
    raise Inapplicable("the plain code does not take that size, or the case would be too large")


def _beside_long(shapes: Iterable[list[int]], size: int) -> dict[int, int]:
    """Return the new sizes of the other axes, by their present ones, when an axis of this size is made long."""
    rest = [each for each, _ in _numbered_axes(shapes)]
    rest.remove(size)
    most = _NARROW if len(rest) < 2 else _NARROWER
    return {each: most for each in rest if each > most}


def long_shapes(shapes: list[list[int]], name: str, fixed: Collection[int]) -> list[list[int]] | None:
    """Return the likely shapes in a variation such as ``axis0_long`` without running anything, or None if it will be
    left out. ``fixed`` has the sizes that a module's weights have.
    """
    axes, number = _numbered_axes(shapes), int(name.removeprefix("axis").removesuffix("_long"))
    if number >= len(axes) or axes[number][0] >= LONG or axes[number][0] in fixed:
        return None
    size, narrow = axes[number][0], _beside_long(shapes, axes[number][0])
    others = {} if narrow.keys() & set(fixed) else narrow
    resized = [[others.get(each, each) for each in shape] for shape in shapes]
    for old, new in zip(shapes, resized, strict=True):
        if size in old:
            new[old.index(size)] = LONG
    return resized if sum(map(math.prod, resized)) <= _MOST_INPUT_ELEMENTS else None


def _places(inputs: CaseInputs, size: int) -> dict[str, list[int]]:
    """Return where the shape of each argument has this size."""
    shapes = _shapes(inputs).items()
    return {name: [at for at, each in enumerate(shape) if each == size] for name, shape in shapes}


def _numbered_axes(shapes: Iterable[list[int]]) -> list[tuple[int, int]]:
    """Return each axis as its size, and the number of later places of that size in the same shape."""
    found = ((size, shape[at + 1 :].count(size)) for shape in shapes for at, size in enumerate(shape))
    return list(dict.fromkeys(each for each in found if each[0] > 1))


def _equal_axes(inputs: CaseInputs) -> _Axis | None:
    """Return the last axes that are as long as each other in one tensor, such as an image's height and width."""
    sizes = [size for size, later in _numbered_axes(_shapes(inputs).values()) if later]
    return _Axis(sizes[-1]) if sizes else None


def _axis(plain: PlainCode, number: int) -> _Axis | None:
    """Return an axis by its number. Where a shape has its size twice, the plain code shows which places match."""
    axes = _numbered_axes(_shapes(plain.base).values())
    if number >= len(axes):
        return None
    size, later = axes[number]
    places = {name: each for name, each in _places(plain.base, size).items() if each}
    if all(len(each) == 1 for each in places.values()):
        return _Axis(size)
    first = next(name for name, each in places.items() if len(each) > later)
    choices: list[list[int | None]] = []
    for name, each in places.items():
        # The likeliest match comes first, and is the one that broadcasting would make.
        likely = each[-1 - later] if len(each) > later else None
        choices.append([likely] if name == first else list(dict.fromkeys([likely, None, *each])))
    for chosen in itertools.islice(itertools.product(*choices), _MOST_MATCHINGS):
        axis = _Axis(size, {name: set(places[name]) - {at} for name, at in zip(places, chosen, strict=True)})
        with plain.rejections():  # At a size of 1, broadcasting would hide a wrong match.
            plain.run(_resized(plain, axis, {}, size + 1))
            return axis
    return None


def _is_affordable(plain: PlainCode, resized: Callable[[int], CaseInputs]) -> bool:
    """Return whether a long axis keeps the case small. The work may grow with its square, as in attention."""
    if not plain.counts_work:
        return False
    samples = [resized(_SAMPLED_LENGTH * times) for times in (1, 2, 3)]
    stored = [sum(math.prod(each.shape) for each in sample.run.tensors.values()) for sample in samples]
    if _at_full_length(*stored) > _MOST_INPUT_ELEMENTS:
        return False
    return _at_full_length(*(plain.run(sample).mode.work for sample in samples)) <= _MOST_WORK


def _at_full_length(first: int, second: int, third: int) -> float:
    """Return what the parabola through the counts of the three samples gives for ``LONG``."""
    steps = LONG / _SAMPLED_LENGTH - 1
    return first + steps * (second - first) + steps * (steps - 1) / 2 * max(third - 2 * second + first, 0)


def _resized(plain: PlainCode, axis: _Axis, others: Mapping[int, int], length: int) -> CaseInputs:
    """Return the inputs with an axis at this length. ``others`` gives other axes new sizes, by their present ones."""
    base, sizes = plain.base, {**others, axis.size: length}
    fixed = {size for name in weight_names(base) for size in base.run.tensors[name].shape}
    if fixed & sizes.keys():
        raise Inapplicable("a module's weights have that size")
    inputs, left = base, dict(sizes)
    # The sweep does not say which of its equal values is which axis.
    for size, new in () if axis.apart else sizes.items():
        if (remade := _from_sweep(inputs, size, new, plain.device)) is not None:
            inputs = remade
            del left[size]
    beside = others.get(axis.size, axis.size)
    return _cut_or_extended(inputs, left, axis, beside, plain.operators) if left else inputs


def _from_sweep(inputs: CaseInputs, size: int, new: int, device: torch.device) -> CaseInputs | None:
    """Return what ``inputs`` makes when the sweep's values of this size are changed, if that changes the tensors."""

    def changed(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(changed, value))
        return new if type(value) is int and value == size else value

    task = inputs.task
    values = {axis: changed(value) for axis, value in task.point.values.items()}
    # Objects are made anew in a replay, from the case's own parameters.
    if inputs.objects or all(repr(values[axis]) == repr(each) for axis, each in task.point.values.items()):
        return None
    if is_excluded(task.kernel, values):
        raise Inapplicable("the kernel excludes that size")
    remade = make_inputs(replace(task, point=replace(task.point, values=values)), device)
    remade = replace(remade, run=replace(remade.run, variation=inputs.run.variation))
    return remade if size not in sizes_of(remade) and (new == 1 or new in sizes_of(remade)) else None


def _cut_or_extended(
    inputs: CaseInputs, sizes: Mapping[int, int], axis: _Axis, beside: int, operators: set[str]
) -> CaseInputs:
    """Return the inputs with other sizes. The places that are apart from ``axis`` get the size ``beside``."""
    bounds = {**sizes, axis.size: min(sizes[axis.size], beside)} if axis.apart else sizes
    own, weights, tensors = arguments(inputs), weight_names(inputs), {}
    for name, entry in inputs.run.tensors.items():
        if entry.same_as or name in weights or is_upstream(name):
            continue
        if name in own and entry.layout == "strided":
            values = values_of(inputs, name)
            apart = axis.apart.get(name, ())
            shape = [beside if at in apart else sizes.get(size, size) for at, size in enumerate(entry.shape)]
            tensors[name] = _with_shape(values, shape, bounds, Rng(f"{inputs.task.seed}/{name}"))
            if operators & _OVERWRITING and may_be_index(values) and _gains_repeats(values, tensors[name]):
                raise Inapplicable("its indices would repeat")
        elif sizes.keys() & {*entry.shape, *(entry.full_shape or ())}:
            raise Inapplicable("a tensor of that size cannot be resized")
    # A Python integer may be a size, unless it is so small that it may be the number of an axis.
    rank = max(len(entry.shape) for entry in own.values())
    counts = {name: each for name, each in inputs.run.values.items() if type(each) is int and each > rank}
    if any(
        each % size == 0 and each not in sizes for each in counts.values() for size in sizes if size > rank
    ):
        raise Inapplicable("an integer may be a product of sizes")
    if axis.apart and axis.size in counts.values():
        raise Inapplicable("an integer may be the size of either axis")
    changed = {name: sizes[each] for name, each in counts.items() if each in sizes}
    return with_plain_values(with_values(inputs, tensors), changed)


def may_be_index(values: Tensor) -> bool:
    """Return whether a tensor has a dtype that PyTorch indexes with."""
    return values.dtype in (torch.int32, torch.int64)


def _gains_repeats(old: Tensor, new: Tensor) -> bool:
    return new.numel() > old.numel() or not torch.equal(new, old[tuple(map(slice, new.shape))])


def _with_shape(values: Tensor, shape: list[int], sizes: Mapping[int, int], rng: Rng) -> Tensor:
    """Return a tensor that is cut, or extended by its own slices in a random order. Indices stay within their axes."""
    grows, is_float = math.prod(shape) > values.numel(), values.dtype in FLOATS
    if math.prod(shape) > _MOST_INPUT_ELEMENTS:
        raise Inapplicable("the case would be too large")
    if may_be_index(values):
        values = _within(values, sizes, resized=shape != list(values.shape))
    if is_float and (
        (grows and is_structured(values)) or (is_normalised(values) and shape[-1] != values.shape[-1])
    ):
        raise Inapplicable("an input would lose its structure")
    moves = is_float and grows and not is_normalised(values) and not torch.equal(values, values.round())
    for axis, (size, new) in enumerate(zip(values.shape, shape, strict=True)):
        places = torch.cat([torch.arange(min(size, new)), rng.integers(max(new - size, 0), high=size)])
        values = values.index_select(axis, places) if new != size else values
    if moves:  # Equal slices would tie, and their rounding errors would add up.
        moved = values.double() * rng.uniform(shape, 0.75, 1.0, dtype=torch.float64)
        values = torch.where(is_ordinary(values), moved.to(values.dtype), values)
    return values


def _within(indices: Tensor, sizes: Mapping[int, int], *, resized: bool) -> Tensor:
    """Return integers that are valid indices into any resized axis that they were valid for."""
    most = int(indices.max())
    if most in sizes and (is_sorted(indices) or not resized) and most == int(indices.flatten()[-1]):
        raise Inapplicable("an input may hold offsets")
    for size, new in sizes.items():
        if most <= size and new < size:
            is_index = indices >= -size  # Others are marks, such as the -100 that a loss ignores.
            wrapped = torch.where(indices == size, new, torch.where(indices < 0, -1, indices % new))
            indices = torch.where(is_index, wrapped, indices)
    return indices
