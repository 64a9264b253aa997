"""The variations that give a case other values, and keep its shapes and strides.

A floating-point input keeps what it seems to mean: its zeros, its masks, its sign and its range. Each variation offers
several changes, and takes those that the plain code accepts. Only ``integers.py`` changes the size of integers.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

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
from numdiff.capture.case.thorough.exact_operators import magnitude
from numdiff.capture.case.thorough.trials import PlainCode
from numdiff.capture.noise.operands import FLOATS
from numdiff.capture.rng import Rng
from numdiff.snapshot.ids import OUTPUT, role

Tensors = dict[str, Tensor]
Change = Callable[[Tensors], Tensors]  # Returns the tensors that it changes.

PLANTED_SHARE = 1 / 4  # Of a tensor's elements. The rest keep the scale that errors are judged at.
_FEWEST_FOR_A_PATTERN = 4  # Fewer values are sorted or whole by chance.
_MASK_DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64, *FLOATS)


@dataclass(frozen=True)
class Meaning:
    """What the values of a floating-point input must keep."""

    low: float = -math.inf
    high: float = math.inf
    structured: bool = False  # Its elements depend on each other, so they can only be scaled together.


def meaning_of(values: Tensor, *, pointwise: bool = False) -> Meaning | None:
    """Return what an input's values must keep, or None if they must stay as they are."""
    if values.dtype.to_real() not in FLOATS:
        return None
    if values.is_complex():
        return Meaning(structured=True)
    ordinary = values[is_ordinary(values)].double()
    is_whole = bool((ordinary == ordinary.round()).all())  # Masks, counts and labels are.
    if not ordinary.numel() or (is_whole and ordinary.abs().max() < 1 / torch.finfo(values.dtype).eps / 2):
        return None
    if pointwise:  # Outside its domain, the plain code gives NaN.
        return Meaning()
    if is_normalised(values):
        return None
    least, most = float(ordinary.min()), float(ordinary.max())
    bound = 1.0 if max(-least, most) <= 1 else math.inf
    return Meaning(0.0 if least > 0 else -bound, 0.0 if most < 0 else bound, is_structured(values))


def is_ordinary(values: Tensor) -> Tensor:
    """Return which elements are neither zeros nor the fills of a mask."""
    return (values != 0) & (values.abs() < torch.finfo(values.dtype).max / 2)


def is_normalised(values: Tensor) -> bool:
    """Return whether each row holds probabilities, or has a length of 1."""
    if not values.dim() or values.shape[-1] < 2:
        return False
    wide, room = values.double(), max(4 * torch.finfo(values.dtype).eps, 1e-5)
    return any(bool(((total - 1).abs() <= room).all()) for total in (wide.sum(-1), wide.square().sum(-1)))


def is_symmetric(values: Tensor) -> bool:
    """Return whether a tensor holds symmetric or Hermitian matrices."""
    square = values.dim() > 1 and values.shape[-1] == values.shape[-2] > 1
    return square and torch.allclose(values, values.mH, rtol=1e-2, atol=1e-4 * magnitude(values))


def is_sorted(values: Tensor) -> bool:
    """Return whether each row is in ascending order, as boundaries and offsets are."""
    enough = values.dim() > 0 and values.shape[-1] > 1 and values.numel() >= _FEWEST_FOR_A_PATTERN
    return enough and not values.is_complex() and bool((values[..., 1:] >= values[..., :-1]).all())


def is_structured(values: Tensor) -> bool:
    """Return whether the elements of a tensor depend on each other."""
    return is_symmetric(values) or is_sorted(values)


class InputValues:
    """The inputs whose values may be changed, with ways to change them."""

    def __init__(self, plain: PlainCode) -> None:
        self.plain, self._seed = plain, plain.base.task.seed
        self.all = {name: values_of(plain.base, name) for name in arguments(plain.base)}
        found = {name: meaning_of(each, pointwise=plain.is_pointwise) for name, each in self.all.items()}
        self.meanings = {name: each for name, each in found.items() if each is not None}
        self.free = [name for name, each in self.meanings.items() if not each.structured]

    def choose(self, changes: Sequence[Change], *, backward: bool = False, nan: bool = False) -> CaseInputs:
        """Return the inputs with all the changes, or else with as many as the plain code accepts one by one."""

        def attempt(start: Tensors, some: Iterable[Change]) -> Tensors | None:
            tensors = dict(start)
            for change in some:
                tensors |= change(self.all | tensors)
            if all(_same(each, start.get(name, self.all[name])) for name, each in tensors.items()):
                return None
            inputs = with_values(self.plain.base, tensors)
            return tensors if self.plain.accepts(inputs, backward=backward, nan=nan) else None

        kept = attempt({}, changes) or {}
        for change in changes if not kept and len(changes) > 1 else ():
            kept = attempt(kept, [change]) or kept
        if not kept:
            raise Inapplicable("no input can take such values")
        return with_details(with_values(self.plain.base, kept), backward=backward)

    def first(self, options: Iterable[Sequence[Change]], *, backward: bool = False) -> CaseInputs:
        """Return what ``choose`` makes of the first list of changes that it can use."""
        for changes in options:
            try:
                return self.choose(changes, backward=backward)
            except Inapplicable:
                continue
        raise Inapplicable("no input can take such values")

    def put(self, name: str, tensor: Tensor, values: Tensor | float, where: Tensor | None = None) -> Tensor:
        """Return the tensor with new values, in those places where they keep its meaning."""
        meaning, new = self.meanings[name], torch.as_tensor(values, dtype=torch.float64)
        fits = ~((new < meaning.low) | (new > meaning.high)) & is_ordinary(self.all[name])
        return torch.where(fits if where is None else fits & where, new.to(tensor.dtype), tensor)

    def plant(
        self, value_of: Callable[[torch.finfo], list[float]], *, share: float, jitter: float = 0.0
    ) -> list[Change]:
        """Return a change for each value, which puts it in random places of every input that is free to take it."""
        count = len(value_of(torch.finfo(torch.float32)))

        def change(number: int, tensors: Tensors) -> Tensors:
            changed = {}
            for name in self.free:
                tensor = tensors[name]
                value = value_of(torch.finfo(tensor.dtype))[number]
                moved = Rng(f"{self._seed}/{name}").uniform(tensor.shape, -1, 1, dtype=torch.float64)
                new = value + jitter * moved if jitter else value
                changed[name] = self.put(name, tensor, new, self.places(name, number, share / count))
            return changed

        return [partial(change, number) for number in range(count)]

    def places(self, name: str, number: int, share: float) -> Tensor:
        """Return a random mask of an input's elements, which is another one for each number.

        Half of the places are the same in all inputs, so that planted values meet each other as well as ordinary ones.
        """
        shape = self.all[name].shape
        each = max(int(shape.numel() * share / 2), 1)
        places = torch.cat(
            [self._order(seed, shape.numel()).roll(-number * each)[:each] for seed in ("", name)]
        )
        return torch.zeros(shape.numel(), dtype=torch.bool).index_fill_(0, places, True).view(shape)

    def _order(self, name: str, count: int) -> Tensor:
        return Rng(f"{self._seed}/places/{name}").integers(count, high=2**62).argsort(stable=True)

    def scale(self, names: Iterable[str], factor_of: Callable[[torch.finfo], float]) -> Change:
        """Return the change that multiplies some inputs by the power of two nearest to a factor."""

        def change(tensors: Tensors) -> Tensors:
            changed = {}
            for name in names:
                tensor, meaning = tensors[name], self.meanings[name]
                factor = 2.0 ** round(math.log2(factor_of(torch.finfo(tensor.dtype))))
                if factor < 1 or math.inf in (-meaning.low, meaning.high):
                    changed[name] = torch.where(is_ordinary(tensor), tensor * factor, tensor)
            return changed

        return change


def _same(one: Tensor, other: Tensor) -> bool:
    signs = one.is_complex() or one.dtype not in FLOATS or torch.equal(one.signbit(), other.signbit())
    return signs and bool(((one == other) | ((one != one) & (other != other))).all())


def _both_signs(magnitudes: Iterable[float]) -> list[float]:
    return [sign * each for each in magnitudes for sign in (1, -1)]


def _large(values: InputValues) -> CaseInputs:
    """Plant values around those where exp(x) and exp(2x) overflow, in the input's dtype and in float32."""

    def magnitudes(info: torch.finfo) -> list[float]:
        own, single = math.log(info.max), math.log(torch.finfo(torch.float32).max)
        return _both_signs([20, own / 2 + 0.35, own - 0.35, own + 0.35, single + 0.35, 120, 1000])

    changes = values.plant(magnitudes, share=PLANTED_SHARE, jitter=0.25)
    return _with_gradients_if_possible(values, values.choose(changes))


def _with_gradients_if_possible(values: InputValues, inputs: CaseInputs) -> CaseInputs:
    return with_details(inputs, backward=values.plain.accepts(inputs, backward=True))


def _huge(values: InputValues) -> CaseInputs:
    """Plant values past the range of exact integers, of int32 and int64, of a square, and near the largest."""

    def magnitudes(info: torch.finfo) -> list[float]:
        wanted = [1.3 * 2**24, 1.3 * 2**31, 1.3 * 2**63, 1.3 * math.sqrt(info.max), info.max / 50]
        return _both_signs([*(min(each, info.max / 3) for each in wanted), 0.75 * info.max])

    return values.choose(values.plant(magnitudes, share=PLANTED_SHARE))


def _scaled_down(values: InputValues, powers: Sequence[float], *, backward: bool) -> CaseInputs:
    """Scale all inputs, or else the first, by the first of these powers of the smallest normal value that does."""

    def factor(power: float, info: torch.finfo) -> float:
        return float(min(info.tiny**power, info.eps**0.5))

    names = [name for name in values.meanings if backward or not values.all[name].is_complex()]
    choices = [names, names[:1]] if len(names) > 1 else [names]
    options = ([values.scale(some, partial(factor, power))] for power in powers for some in choices)
    return values.first(options, backward=backward)


def _quotients(values: InputValues) -> CaseInputs:
    """Make the first input far larger than the others, by another factor in each part of it."""
    has_divisor = values.plain.is_pointwise and bool(python_floats(values.plain.base))
    if len(values.free) < (1 if has_divisor else 2):
        raise Inapplicable("it takes two floating-point inputs")
    first = values.free[0]

    def change(part: int, power: float, tensors: Tensors) -> Tensors:
        changed = {}
        for name in values.free:
            tensor = tensors[name]
            factor = torch.finfo(tensor.dtype).max ** (power if name == first else -power * (part % 2))
            where = (torch.arange(tensor.numel()) % 16 == part).view(tensor.shape)
            changed[name] = values.put(
                name, tensor, values.all[name].double() * 2.0 ** round(math.log2(factor)), where
            )
        return changed

    return values.choose([partial(change, *each) for each in enumerate((0.15, 0.12, 0.3, 0.3, 0.9, 0.6))])


def _infinities(values: InputValues) -> CaseInputs:
    share = PLANTED_SHARE / 4 if values.plain.is_pointwise else 0
    return values.choose(values.plant(lambda info: [math.inf, -math.inf], share=share))


def _nans(values: InputValues) -> CaseInputs:
    """Plant NaN. Pointwise code also gets the infinities that it makes NaN of."""
    pointwise = values.plain.is_pointwise
    planted = [math.nan, math.inf, -math.inf] if pointwise else [math.nan]
    changes = values.plant(lambda info: planted, share=PLANTED_SHARE / 4 if pointwise else 0)
    return with_details(values.choose(changes, nan=True), torch_only=True)


def _subnormals(values: InputValues) -> CaseInputs:
    if not values.plain.is_pointwise:
        raise Inapplicable("beside ordinary values in a sum, they would not show")
    changes = values.plant(lambda info: _both_signs([info.tiny / 4, info.tiny * 1.5]), share=PLANTED_SHARE)
    return with_details(values.choose(changes), torch_only=True)


def _signed_zeros(values: InputValues) -> CaseInputs:
    """Plant zeros. Their sign counts in an output that passes through zero there, unlike that of a ReLU."""
    plain = values.plain
    inputs = values.choose(values.plant(lambda info: [-0.0, 0.0], share=PLANTED_SHARE))
    if not plain.is_pointwise or any(map(_may_give_either_zero, plain.operators)):
        return inputs
    zeros = {name: values_of(inputs, name) for name in values.free}
    nudged = {
        name: each.where(each != 0, torch.full_like(each, 2**-10).copysign(each))
        for name, each in zeros.items()
    }
    near = plain.true_results(plain.run(with_values(inputs, nudged)))
    signed = [
        name
        for name, each in near.items()
        if role(name) == OUTPUT and each.is_floating_point() and each.all()
    ]
    return with_details(inputs, signed=signed)


def _may_give_either_zero(operator: str) -> bool:
    """IEEE 754 allows that of a maximum and a minimum, and no standard defines the activation functions."""
    return "max" in operator or "min" in operator or (hasattr(functional, operator) and operator != "tanh")


def _ties(values: InputValues) -> CaseInputs:
    """Round to a few values, which halves are among. Also make the first row constant."""

    def rounded(name: str, tensors: Tensors) -> Tensors:
        wide = values.all[name].double()
        step = 2.0 ** math.floor(math.log2(float(wide[is_ordinary(values.all[name])].abs().median())))
        return {
            name: values.put(
                name, tensors[name], (wide.abs() / step).round().clamp(min=1) * step * wide.sign()
            )
        }

    def constant_row(name: str, tensors: Tensors) -> Tensors:
        tensor = tensors[name]
        return {name: values.put(name, tensor, tensor.flatten()[0].double(), _row(tensor, 0))}

    changes = [partial(rounded, name) for name in values.free]
    return values.choose(changes + [partial(constant_row, name) for name in values.free[:1]])


def _offset(values: InputValues) -> CaseInputs:
    """Move an input so far from zero that the mean of its squares says nothing of its variance."""

    def moved(name: str, power: float, tensors: Tensors) -> Tensors:
        tensor, meaning = tensors[name], values.meanings[name]
        size = float(tensor[is_ordinary(tensor)].abs().median()) * torch.finfo(tensor.dtype).eps ** -power
        offset = 2.0 ** round(math.log2(size)) * (1 if meaning.high > 0 else -1)
        return {name: values.put(name, tensor, tensor.double() + offset)}

    names = [
        name for name in values.free if math.inf in (-values.meanings[name].low, values.meanings[name].high)
    ]
    options = ([partial(moved, name, power) for name in names[:1]] for power in (0.45, 0.3))
    return _with_gradients_if_possible(values, values.first(options))


def _row(tensor: Tensor, number: int, share: float = 1.0) -> Tensor:
    """Return a mask of the first part of one row. It is empty unless there are other rows too."""
    columns = tensor.shape[-1] if tensor.dim() else 1
    where = torch.zeros(tensor.numel() // columns, columns, dtype=torch.bool)
    if len(where) > 1:
        where[number % len(where), : int(columns * share)] = True
    return where.view(tensor.shape)


def _masked_rows(values: InputValues) -> CaseInputs:
    """Mask whole rows in each input that is a mask. Without one, put minus infinity into the first input."""

    def filled(name: str, number: int, share: float, fill: float, tensors: Tensors) -> Tensors:
        return {name: tensors[name].masked_fill(_row(tensors[name], number, share), fill)}

    changes: list[Change] = []
    for name, tensor in values.all.items():
        if name in values.plain.written or tensor.dim() < 2 or tensor.dtype not in _MASK_DTYPES:
            continue
        kinds = tensor.double().unique().tolist()
        if len(kinds) == 2 and 0 in kinds:  # Either value may be the one that masks.
            changes += [partial(filled, name, row, 1.0, fill) for row, fill in enumerate(kinds)]
            changes += [partial(filled, name, row, 0.75, fill) for row, fill in enumerate(kinds, 2)]
        elif kinds[0] < -torch.finfo(torch.float16).max / 2 and tensor.is_floating_point():
            changes += [partial(filled, name, row, share, kinds[0]) for row, share in enumerate((1.0, 0.75))]
    for name in () if changes else values.free[:1]:
        if values.meanings[name].low == -math.inf and not values.plain.is_pointwise:
            lowest = torch.finfo(values.all[name].dtype).min
            rows = [(1.0, -math.inf), (0.75, -math.inf), (1.0, lowest)]
            changes += [partial(filled, name, row, share, fill) for row, (share, fill) in enumerate(rows)]
    return _with_gradients_if_possible(values, values.choose(changes))


def _unit_scalars(values: InputValues) -> CaseInputs:
    """Set each Python float to 1, which a compiler may take for an operation that does nothing."""
    plain = values.plain
    ones = {name: 1.0 for name, value in python_floats(plain.base).items() if value != 1}
    inputs = with_plain_values(plain.base, ones)
    if not ones or plain.forward.random or not plain.accepts(inputs, backward=False):
        raise Inapplicable("no Python float can be 1")
    return _with_gradients_if_possible(values, inputs)


_VARIATIONS: dict[str, Callable[[InputValues], CaseInputs]] = {
    "large": _large,
    "small": partial(_scaled_down, powers=[0.0], backward=True),
    "offset": _offset,
    "masked_rows": _masked_rows,
    "huge": _huge,
    "tiny": partial(_scaled_down, powers=[0.8, 0.4, 0.2], backward=False),
    "quotients": _quotients,
    "infinities": _infinities,
    "signed_zeros": _signed_zeros,
    "ties": _ties,
    "nans": _nans,
    "subnormals": _subnormals,
    "unit_scalars": _unit_scalars,
}


def with_other_values(plain: PlainCode, name: str) -> CaseInputs:
    """Return the inputs of one variation of the values. Raises ``Inapplicable``."""
    return _VARIATIONS[name](InputValues(plain))
