"""Testing each variant of the GPU kernel before use, since the Triton that compiles it is often the one under test.

It measures a small pair with planted faults, laid out as the job is, and must agree with the definition.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

import torch

from numdiff.arrays import Array, device_bytes
from numdiff.measure import numpy_engine, record_layout
from numdiff.measure.gpu.variants import kind_of
from numdiff.measure.stats import ErrorStats, StatsRequest
from numdiff.measure.tiles import SEGMENTS, tiling

# Far beyond float32's rounding, and a few elements that it puts on the other side of a threshold.
_APART, _COUNTED_APART = 0.01, 2
_EXACT = ("measured", "nonfinite", "both_nan", "max_abs", "max_abs_at", "max_ulp")
_MAY_TIE = ("worst_at", "worst_allowed", "box")

_passed: set[Hashable] = set()


def hold(engine: Callable[[StatsRequest], ErrorStats | None], request: StatsRequest, careful: bool) -> None:
    """Raise ``RuntimeError`` if ``engine`` is wrong on a job like this one."""
    if (kind := (kind_of(request), careful)) in _passed:
        return
    trial = _like(request, careful)
    (true,) = numpy_engine.measure_alike([trial], lambda elements: None)
    if (found := engine(trial)) is None:
        raise RuntimeError("as this Triton compiles it, it declines ordinary values")
    if wrong := next(_disagreements(found, true), None):
        raise RuntimeError(f"as this Triton compiles it, its {wrong} is wrong")
    _passed.add(kind)


def _like(request: StatsRequest, careful: bool) -> StatsRequest:
    """Every sum has terms of mostly one sign, so that it has a size to be compared at."""
    generator, shape = torch.Generator("cpu").manual_seed(0), _smaller(request.old.shape)
    true, share = torch.rand((2, math.prod(shape)), generator=generator, dtype=torch.float64, device="cpu")
    true = (true - 0.3) * 64
    old, new = true * (1 - request.dtype.eps * share), true * (1 + request.dtype.eps * share)
    old[1::97], new[2::89] = 0, 0
    new[5::101] *= -1
    new[-1] = 100
    if careful:
        old[0] = new[0] = new[3] = math.nan
    sides = _placed(old, shape, request.old), _placed(new, shape, request.new)
    reference = request.reference and _placed(true, shape, request.reference)
    return replace(request, old=sides[0], new=sides[1], reference=reference, places_only=False)


def _smaller(shape: tuple[int, ...]) -> tuple[int, ...]:
    """At most three tiles each way, with the same remainders, so that Triton compiles nothing more."""
    tiles, inner = tiling(shape), record_layout.inner(shape)
    rows, outer = (
        min(length, 2 * tile + length % tile)
        for length, tile in ((tiles.rows, SEGMENTS), (tiles.columns // inner, tiles.width))
    )
    return rows, outer, inner


def _placed(values: torch.Tensor, shape: tuple[int, ...], like: Array) -> Array:
    """In the other array's dtype, on its device, and as far from alignment."""
    data, model = values.to(getattr(torch, like.dtype.name)).view(torch.uint8), device_bytes(like)
    skew = model.data_ptr() % 16
    tensor = torch.empty(skew + len(data), dtype=torch.uint8, device=model.device)[skew:].copy_(data)
    return Array(like.dtype, shape, type(like.source)(tensor))  # type: ignore[call-arg]


def _disagreements(found: tuple[object, ...], true: tuple[object, ...]) -> Iterator[str]:
    for name, value, wanted in zip(true._fields, found, true, strict=True):  # type: ignore[attr-defined]
        if name in _MAY_TIE or value == wanted:
            continue
        if isinstance(value, tuple) and isinstance(wanted, tuple):
            yield from (f"{name}.{part}" for part in _disagreements(value, wanted))
        elif not _is_near(value, wanted) or (name in _EXACT and isinstance(true, ErrorStats)):
            yield name


def _is_near(value: object, wanted: object) -> bool:
    if not (isinstance(value, int | float) and isinstance(wanted, int | float)):
        return False
    return math.isclose(value, wanted, rel_tol=_APART, abs_tol=_COUNTED_APART * isinstance(wanted, int))
