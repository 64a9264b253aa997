"""Choosing one of an operator's samples for a case, lengthening it, and preparing its `out=` or in-place call."""

import math
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import numdiff
from numdiff.kernels.opinfo.arguments import encoded, is_storable, leaves_of, mapped
from numdiff.kernels.opinfo.exceptions import HERMITIAN

Shape = tuple[int, ...]

VARIANTS = ("plain", "out", "inplace")
MOST_ROWS = 1024  # A lengthened tensor, or a result of it, has at most so many times `n` elements.
_RANDOM = "it draws random numbers, which may differ between dtypes, backends and versions"


class OperatorCall(NamedTuple):
    """The arguments of one call."""

    input: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[Tensor]:
        return [each for each in leaves_of(self) if isinstance(each, Tensor)]


class Unfit(Exception):
    """A sample cannot serve a case, for the reason given. The next one may."""


def sample_inputs(
    entry: Any,
    number: int,
    n: int | None,
    variant: str,
    dtype: torch.dtype,
    rng: numdiff.Rng,
    device: torch.device,
) -> dict[str, Any]:
    """Return the inputs of a case: the first sample that can serve it, counting from ``number`` and going round.

    If no sample runs with a last axis of ``n`` elements, they are taken as they are.
    """
    if variant not in VARIANTS:
        raise ValueError(f"variant is plain, out or inplace, not {variant!r}")
    if type(number) is not int or not (n is None or (type(n) is int and n >= 0)):
        raise ValueError(f"sample is a whole number, and n one from 0, not {number!r} and {n!r}")
    if (variant == "out" and not entry.supports_out) or (variant == "inplace" and not entry.inplace_variant):
        raise numdiff.Skip(f"it has no {variant} variant")
    if dtype not in entry.supported_dtypes(device.type):
        raise numdiff.Skip(f"torch does not support it in {dtype} on {device.type}")
    differentiable = variant == "plain" and dtype in entry.supported_backward_dtypes(device.type)
    differentiable &= not HERMITIAN.fullmatch(entry.full_name)
    reason = "torch has no sample of it"
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        samples = _samples(entry, dtype, device, differentiable=differentiable)
        samples = samples if n is None else sorted(samples, key=_richness, reverse=True)
        samples = [samples[(number + place) % len(samples)] for place in range(len(samples))]
        guesses = (
            each
            for sample in samples
            if n is not None
            for each in _lengthened(sample, n, dtype, rng, square=variant != "plain")
        )
        for max_elements, candidates in ((MOST_ROWS * (n or 0), guesses), (None, samples)):
            for sample in candidates:
                if reason == _RANDOM and not all(each.numel() for each in sample.tensors()[:1]):
                    continue  # It would draw no numbers only because it is empty.
                try:
                    inputs = _prepared(entry, sample, variant, max_elements)
                except Unfit as unfit:
                    reason = str(unfit)
                else:
                    return {"variant": variant, **mapped(lambda leaf: encoded(leaf, device), inputs)}
    raise numdiff.Skip(reason)


def _samples(
    entry: Any, dtype: torch.dtype, device: torch.device, *, differentiable: bool
) -> list[OperatorCall]:
    """Return the samples in a fixed, shuffled order, since neighbours are alike. Scalars and empty ones come last."""
    with torch.enable_grad():
        made = entry.sample_inputs_func(entry, device.type, dtype, differentiable)
        samples = [OperatorCall(each.input, tuple(each.args), dict(each.kwargs)) for each in made]
    for sample in samples:  # A factory's result has no inputs to give a gradient to.
        sample.kwargs.pop("requires_grad", None)
    random.Random(0).shuffle(samples)
    return sorted(samples, key=lambda sample: any(each.numel() < 2 for each in sample.tensors()[:1]))


def _prepared(entry: Any, sample: OperatorCall, variant: str, max_elements: int | None) -> dict[str, Any]:
    """Try the plain call, and return the inputs for the variant. Only a guess has ``max_elements`` for its result."""
    if not all(map(is_storable, leaves_of(sample))):
        raise Unfit("its samples hold objects, which a snapshot cannot store")
    inputs = {"input": sample.input, "args": sample.args, "kwargs": sample.kwargs}
    input, args, kwargs = mapped(lambda each: each.clone() if isinstance(each, Tensor) else each, sample)
    before = _generator_states()
    try:
        result = entry.op(input, *args, **kwargs)
    except Exception as error:
        if max_elements is not None:
            raise Unfit("it rejects the sample") from error
        return inputs  # Torch's own sample should run, so the backend is left to report this.
    if _generator_states() != before:
        raise Unfit(_RANDOM)
    if max_elements is not None and any(
        isinstance(each, Tensor) and each.numel() > max_elements for each in leaves_of(result)
    ):
        raise Unfit("its result is too large")
    if variant == "out":
        if not all(isinstance(each, Tensor) and each.layout == torch.strided for each in leaves_of(result)):
            raise Unfit("its result is not dense tensors")
        inputs["out"] = mapped(lambda each: each.new_zeros(each.shape), result)
    if variant == "inplace" and not _fits_in_place(sample, result):
        raise Unfit("in every sample, the result has another size or dtype than the input")
    return inputs


def _generator_states() -> list[bytes]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return [state.numpy().tobytes() for state in states]


def _fits_in_place(sample: OperatorCall, result: Any) -> bool:
    input = sample.input
    if not isinstance(input, Tensor) or not isinstance(result, Tensor) or result.dtype != input.dtype:
        return False
    return result.shape == input.shape or (len(sample.tensors()) == 1 and result.numel() == input.numel())


def _richness(sample: OperatorCall) -> tuple[int, bool, bool]:
    """Return a key that is larger for samples on which more variations of ``--thorough`` can act."""
    shapes = [each.shape for each in sample.tensors() if each.numel() > 1]
    return min(len(shapes), 3), bool(shapes) and len(shapes[0]) > 1, len(set(shapes)) == 1


def _lengthened(
    sample: OperatorCall, n: int, dtype: torch.dtype, rng: numdiff.Rng, *, square: bool
) -> Iterator[OperatorCall]:
    """Yield guesses at the sample with its first tensor's last axis ``n`` long. The operator tells which is right.

    The same size may recur as the last axis of other tensors, as any of their axes, or in a shape that is an
    argument. Indices are left as they are, so they stay valid. With ``square``, the first guess makes every matrix
    square, so that the result of a product has the shape of its operands.
    """
    tensors = sample.tensors()
    if (
        not tensors
        or any(each.layout != torch.strided or not each.numel() for each in tensors)
        or not tensors[0].dim()
    ):
        return
    size = tensors[0].shape[-1]

    def in_last_axis(shape: Shape) -> Shape:
        return (*shape[:-1], n) if shape[-1:] == (size,) else shape

    def in_every_axis(shape: Shape) -> Shape:
        return tuple(n if each == size else each for each in shape)

    def as_square(shape: Shape) -> Shape:
        return (*shape[:-2], *[n] * len(shape[-2:]))

    def changed(value: Any, change: Callable[[Shape], Shape], in_shapes: bool) -> Any:
        if isinstance(value, Tensor) and value.dtype in (dtype, torch.bool):
            shape = change(tuple(value.shape))
            return _resized(value, shape, rng) if math.prod(shape) <= MOST_ROWS * n else value
        if isinstance(value, dict):
            return {name: changed(each, change, in_shapes) for name, each in value.items()}
        if not isinstance(value, tuple | list):
            return value
        if in_shapes and all(type(each) is int for each in value):
            return change(tuple(value))
        items = [changed(each, change, in_shapes) for each in value]
        return items if isinstance(value, list) else tuple(items)

    guesses = [(change, in_shapes) for in_shapes in (False, True) for change in (in_last_axis, in_every_axis)]
    is_product = (
        square and sum(each.dim() > 1 for each in tensors) > 1 and len({each.shape for each in tensors}) > 1
    )
    for guess in [(as_square, False)] * is_product + guesses:
        args = tuple(changed(each, *guess) for each in sample.args)
        longer = OperatorCall(changed(sample.input, *guess), args, changed(sample.kwargs, *guess))
        if longer.tensors()[0].shape[-1] == n:
            yield longer


def _resized(tensor: Tensor, shape: Shape, rng: numdiff.Rng) -> Tensor:
    """Return a tensor of this shape whose values lie in the range of the given one's, and so in the same domain."""
    if shape == tensor.shape:
        return tensor
    values = tensor.detach().cpu().flatten()
    finite = values[values.isfinite()] if values.is_floating_point() and values.itemsize > 1 else values[:0]
    if len(finite) and not torch.equal(finite, finite.round()):
        drawn = rng.uniform(shape, float(finite.min()), float(finite.max()), dtype=tensor.dtype)
    else:  # Whole numbers may be counts, signs or labels.
        drawn = values[rng.integers(shape, high=len(values))]
    return drawn.to(tensor.device).requires_grad_(tensor.requires_grad)
