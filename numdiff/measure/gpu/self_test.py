"""Testing each variant of the GPU kernel before use, since the Triton that compiles it is often the one under test.

It measures two small pairs with planted faults, laid out as the request is, and must agree with the NumPy engine.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from numdiff.arrays import Array, device_bytes
from numdiff.measure import numpy_engine
from numdiff.measure.gpu.variants import Variant
from numdiff.measure.stats import ErrorStats, StatsRequest
from numdiff.measure.tiles import SEGMENTS, tiling

# These allow far more than float32's rounding, and a few elements that it puts on the other side of a threshold.
_APART, _COUNTED_APART = 0.01, 2
_EXACT = ("measured", "nonfinite", "both_nan", "max_abs", "max_abs_at", "max_ulp")
_MAY_TIE = ("worst_at", "worst_allowed")

_passed: set[Variant] = set()


def require_agreement(
    engine: Callable[[StatsRequest, Variant], ErrorStats | None], request: StatsRequest, variant: Variant
) -> None:
    """Raise ``RuntimeError`` if this variant of ``engine`` is wrong on a request like this one."""
    if variant in _passed:
        return
    for signed in (True, False):
        trial = _trial(request, variant, signed=signed)
        (true,) = numpy_engine.measure_alike([trial])
        if (found := engine(trial, variant)) is None:
            raise RuntimeError("as this Triton compiles it, it declines ordinary values")
        # An engine may stop counting these at the first negative value.
        excused = ("negative", "new.zeroed", "old.zeroed") if found.negative and true.negative else ()
        if wrong := next((name for name in _disagreements(found, true) if name not in excused), None):
            raise RuntimeError(f"as this Triton compiles it, its {wrong} is wrong")
    _passed.add(variant)


def _trial(request: StatsRequest, variant: Variant, *, signed: bool) -> StatsRequest:
    """Return a small request with faults. Each sum has terms of mostly one sign, so that it does not cancel."""
    generator, shape = torch.Generator("cpu").manual_seed(0), _smaller(request.old.shape, variant)
    true, share = torch.rand((2, math.prod(shape)), generator=generator, dtype=torch.float64, device="cpu")
    true = (true - 0.3 * signed) * 64
    old, new = true * (1 - request.dtype.eps * share), true * (1 + request.dtype.eps * share)
    old[1::97], new[2::89] = 0, 0
    new[5::101] *= -1
    new[-1] = 100
    if variant.careful:
        old[0] = new[0] = new[3:4] = math.nan
    return replace(
        request,
        old=_placed(old, shape, request.old),
        new=_placed(new, shape, request.new),
        reference=request.reference and _placed(true, shape, request.reference),
        noise=request.noise and _placed(true.abs() + 1, shape, request.noise),
        places_only=False,
    )


def _smaller(shape: tuple[int, ...], variant: Variant) -> tuple[int, ...]:
    """Return a shape of at most three tiles each way, with the same remainders, so that it suits the variant."""
    tiles, inner = tiling(shape), [length for _, length in reversed(variant.inner_axes)]
    rows, outer = (
        min(length, 2 * tile + length % tile)
        for length, tile in ((tiles.rows, SEGMENTS), (tiles.columns // math.prod(inner), tiles.width))
    )
    return rows, outer, *inner


def _placed(values: torch.Tensor, shape: tuple[int, ...], like: Array) -> Array:
    """Return the values in another array's dtype, on its device, and as far from alignment."""
    data, model = values.to(getattr(torch, like.dtype.name)).view(torch.uint8), device_bytes(like)
    skew = model.data_ptr() % 16
    tensor = torch.empty(skew + len(data), dtype=torch.uint8, device=model.device)[skew:].copy_(data)
    return Array(like.dtype, shape, type(like.source)(tensor))  # type: ignore[call-arg]


def _disagreements(found: Any, true: Any) -> Iterator[str]:
    """Yield the name of each statistic that differs by more than rounding explains."""
    for name, value, wanted in zip(true._fields, found, true, strict=True):
        if name in _MAY_TIE or value == wanted:
            continue
        if hasattr(value, "_fields"):
            yield from (f"{name}.{part}" for part in _disagreements(value, wanted))
        elif not _is_near(value, wanted) or (name in _EXACT and isinstance(true, ErrorStats)):
            yield name


def _is_near(value: object, wanted: object) -> bool:
    if not (isinstance(value, int | float) and isinstance(wanted, int | float)):
        return False
    return math.isclose(value, wanted, rel_tol=_APART, abs_tol=_COUNTED_APART * isinstance(wanted, int))
