"""The NumPy engine, which defines every statistic in float64. Requests of one shape and dtype are measured
together.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import device_bytes
from numdiff.dtypes import DType
from numdiff.measure.stats import (
    ONLY_WITH_NOISE,
    ONLY_WITHOUT_NOISE,
    ROUGH,
    SHORTEST_TILE,
    VISIBLE,
    Z_CAP,
    ErrorStats,
    SideStats,
    StatsRequest,
    merge_stats,
)
from numdiff.measure.threads import in_parallel
from numdiff.measure.tiles import (
    PIECE,
    Piece,
    bounding_boxes,
    pieces,
    read_piece,
    rms,
    scales,
    segment_means,
    split_piece,
    tiling,
)

Values = NDArray[Any]  # [jobs, elements]
Columns = dict[str, Any]  # For each total, its value in each job.
T = TypeVar("T")
R = TypeVar("R")

_THREADS = 4  # Each holds some 30 MB of temporaries, and more would only wait for the GIL.

# Once it has freed a block of this size, glibc stops handing each piece's temporaries back to the system.
np.empty(16 << 20, np.uint8)


class _Diff(NamedTuple):
    """The elementwise differences of new against old."""

    old: Values
    new: Values
    error: Values
    exact: Values  # The error again, as integers where the values are.
    ulps: Values
    outward: Values  # One sum for each job.
    mismatched: Values


class _Base(NamedTuple):
    values: Values
    magnitude: Values
    scale: Values
    weight: Values


def measure_alike(
    requests: Sequence[StatsRequest], advance: Callable[[int], None] | None = None
) -> list[ErrorStats]:
    """Measure requests that differ only in their data, ``floor`` and ``local``. ``advance`` is told finished
    elements.
    """
    cover = list(pieces(tiling(requests[0].old.shape)))
    return _join(cover, in_threads(partial(_measure_piece, requests), cover, requests), advance)


def measure_part(requests: Sequence[StatsRequest], part: Piece) -> list[ErrorStats]:
    """Measure only one rectangle of such requests, which another engine could not take."""
    cover = list(split_piece(part))
    return _join(cover, map(partial(_measure_piece, requests), cover), None)


def in_threads(function: Callable[[T], R], items: list[T], requests: Sequence[StatsRequest]) -> Iterator[R]:
    """Map a function that reads the requests' arrays over items, in a few threads if that is safe and worth it."""
    # Other threads know nothing of the stream that wrote a device's bytes.
    worthwhile = len(items) > 1 and sum(request.old.size for request in requests) >= len(items) * PIECE // 2
    if worthwhile and all(device_bytes(array) is None for request in requests for array in request.arrays):
        return in_parallel(function, items, most=_THREADS)
    return map(function, items)


def _join(
    cover: list[Piece], parts: Iterator[list[ErrorStats]], advance: Callable[[int], None] | None
) -> list[ErrorStats]:
    totals: list[ErrorStats] = []
    for piece, part in zip(cover, parts, strict=True):
        totals = list(map(merge_stats, totals, part)) if totals else part
        if advance:
            advance(piece.size)
    return totals


def _measure_piece(requests: Sequence[StatsRequest], piece: Piece) -> list[ErrorStats]:
    with np.errstate(all="ignore"):
        return _rows(ErrorStats, _columns(requests, piece))


def _columns(requests: Sequence[StatsRequest], piece: Piece) -> Columns:
    request = requests[0]
    stored = (
        read_piece([request.old for request in requests], piece),
        read_piece([request.new for request in requests], piece),
    )
    wide = np.result_type(*stored, np.float64)
    old, new, reference = stored[0].astype(wide), stored[1].astype(wide), None
    if request.reference is not None:
        reference = read_piece([request.reference for request in requests if request.reference], piece)
        reference = reference.astype(np.result_type(reference, wide))
    found, mismatched = _zero_nonfinite(old, new, reference)
    gap = _diff(request, old, new, stored, mismatched)
    base = _base(requests, old if reference is None else reference, piece)
    found |= _differences(gap, piece) | _norms(old, new, gap.error, request.old.size)
    found |= _base_stats(request, base, old)
    found["new"], abs_z = _side_stats(request, piece, new, base)
    found |= _limits(requests, piece, gap, abs_z, base.scale)
    found["old"], found["rms_base"] = [None] * len(requests), found["rms_old"]
    if reference is not None:
        found["old"], _ = _side_stats(request, piece, old, base)
        found["rms_base"] = rms(_parts(reference), request.old.size)
    return found


def _zero_nonfinite(old: Values, new: Values, reference: Values | None) -> tuple[Columns, Values]:
    """Count the elements that cannot be measured, and set them to 0 in place."""
    skipped = ~(np.isfinite(old) & np.isfinite(new))
    both_nan = mismatched = skipped
    if skipped.any():
        both_nan = np.isnan(old) & np.isnan(new)
        mismatched = skipped & ~both_nan & (old != new)
        old[skipped] = new[skipped] = 0
    unusable = skipped
    if reference is not None:
        unusable = skipped | ~np.isfinite(reference)
        reference[unusable] = 0
    count = _count(skipped)
    found = {"measured": old.shape[1] - count, "bad_reference": _count(unusable) - count}
    return found | {"nonfinite": _count(mismatched), "both_nan": _count(both_nan)}, mismatched


def _diff(
    request: StatsRequest, old: Values, new: Values, stored: tuple[Values, Values], mismatched: Values
) -> _Diff:
    if request.dtype.inexact:
        ulps, rose = ulp_distance(_parts(old), _parts(new), request.dtype)
        error = exact = np.abs(new - old)
    else:
        ulps, rose = integer_distance(*stored)
        error, exact = ulps.astype(np.float64), ulps
    outward = _dot(ulps.astype(np.float64), _outward(_parts(old), rose))
    if np.iscomplexobj(old):
        ulps, outward = np.maximum(ulps[:, ::2], ulps[:, 1::2]), outward / 2
    return _Diff(old, new, error, exact, ulps, outward, mismatched)


def _outward(old: Values, rose: Values) -> Values:
    """Return 1 where a change leads away from 0 on old's side, -1 where it does not, and 0 where old is 0."""
    sign = (old > 0).view(np.int8) - (old < 0).view(np.int8)
    return np.asarray(sign * (2 * rose.view(np.int8) - 1), np.float64)


def _differences(gap: _Diff, piece: Piece) -> Columns:
    zero, at = gap.old == 0, gap.exact.argmax(axis=1)
    relative = gap.error / np.abs(gap.old)
    if np.isinf(_take(gap.error, at)).any():  # The difference overflowed, and the ratio need not.
        relative = np.where(np.isinf(gap.error), np.abs(gap.new / gap.old - 1), relative)
    relative[zero] = 0
    return {
        "max_abs": _take(gap.exact, at),
        "max_abs_at": piece.flat(at),
        "max_ulp": gap.ulps.max(axis=1),
        "sum_ulps": gap.outward,
        "max_rel": relative.max(axis=1),
        "sum_rel": relative.sum(axis=1),
        "nonzero": zero.shape[1] - _count(zero),
        "from_zero": _count(zero & (gap.error > 0)),
    }


def _norms(old: Values, new: Values, error: Values, size: int) -> Columns:
    rms_old, rms_new = rms(_parts(old), size), rms(_parts(new), size)
    old, new = (
        _parts(x) / np.where(norm > 0, norm, 1)[:, None] for x, norm in ((old, rms_old), (new, rms_new))
    )
    return {
        "rms_old": rms_old,
        "rms_new": rms_new,
        "rms_error": rms(error, size),
        "cosine": _dot(old, new) / size,
    }


def _base(requests: Sequence[StatsRequest], values: Values, piece: Piece) -> _Base:
    if requests[0].noise is not None:
        noise = read_piece([request.noise for request in requests if request.noise], piece)
        return _Base(values, np.abs(values), noise.astype(np.float64), _signs(values))
    magnitude = np.abs(values)
    around = scales(magnitude.reshape(len(requests), len(piece.rows), -1), piece.tiles).reshape(values.shape)
    floors = np.array([[max(request.floor, request.smallest)] for request in requests])
    scale = np.maximum(magnitude, np.maximum(around, floors, out=around), out=around)
    return _Base(values, magnitude, scale, _divide(values, scale))


def _signs(values: Values) -> Values:
    if not np.iscomplexobj(values):
        return np.asarray(np.sign(values))
    return np.where(values == 0, 0, np.exp(1j * np.angle(values)))


def _base_stats(request: StatsRequest, base: _Base, old: Values) -> Columns:
    found = {"max_base": base.magnitude.max(axis=1)}
    if request.noise is not None:
        return found | dict.fromkeys(ONLY_WITHOUT_NOISE, [0] * len(old))
    exponents = np.maximum(np.abs(old), request.smallest).view(np.int64) >> 52
    return found | {
        "weight": _dot(base.weight, base.weight),
        "negative": _count(base.values != 0 if np.iscomplexobj(base.values) else base.values < 0),
        "old_exponents": exponents.sum(axis=1)
        - 1023 * old.shape[1]
        - _count(old == 0) * (math.frexp(request.smallest)[1] - 1),
    }


def _steps(request: StatsRequest, error: Values, base: _Base) -> Values:
    z = _divide(error, base.scale)
    z *= 1 / request.step
    if request.noise is not None:
        z[np.isinf(base.scale)] = 0
    if np.iscomplexobj(z):
        z = np.nan_to_num(z, nan=Z_CAP)
    np.clip(_parts(z), -Z_CAP, Z_CAP, out=_parts(z))
    return z


def _side_stats(
    request: StatsRequest, piece: Piece, side: Values, base: _Base
) -> tuple[list[SideStats], Values]:
    """Return each request's statistics of one side, and each element's |z| before the cap."""
    error = side - base.values
    z = _steps(request, error, base)
    abs_z = uncapped = np.abs(z)
    max_z = abs_z.max(axis=1)
    if max_z.max() > request.cap:
        z, abs_z = np.where(abs_z > request.cap, _signs(z) * request.cap, z), np.minimum(abs_z, request.cap)
    columns = {
        "max_abs": np.abs(error).max(axis=1),
        "max_z": max_z,
        "rms": rms(_parts(error), request.old.size),
        "abs_z": abs_z.sum(axis=1),
        "weighted": _dot(z, base.weight),
        "max_tile": segment_means(abs_z.reshape(len(z), len(piece.rows), -1), SHORTEST_TILE).max(axis=(1, 2)),
    }
    if request.noise is not None:
        over = uncapped > request.cap
        columns |= {"capped": _count(over), "max_capped": np.where(over, np.abs(error), 0).max(axis=1)}
        return _rows(SideStats, columns | dict.fromkeys(ONLY_WITHOUT_NOISE, [0] * len(z))), uncapped
    visible = base.magnitude >= np.maximum(VISIBLE * base.scale, request.smallest)
    change = np.divide(error, base.values, out=np.zeros_like(error), where=visible)
    drift = np.clip(change.real, -ROUGH, ROUGH)
    columns |= {
        "abs_weighted": _dot(abs_z, np.abs(base.weight)),
        "drift": (np.nan_to_num(drift) if np.iscomplexobj(change) else drift).sum(axis=1),
        "zeroed": _count((base.values.real >= request.smallest) & (side.real <= 0)),
    }
    return _rows(SideStats, columns | dict.fromkeys(ONLY_WITH_NOISE, [0] * len(z))), uncapped


def _rows(kind: Any, columns: Columns) -> list[Any]:
    """Return an instance of the named tuple ``kind`` for each request, with every field taken by its name."""
    return list(map(kind._make, zip(*(_as_list(columns[name]) for name in kind._fields), strict=True)))


def _limits(
    requests: Sequence[StatsRequest], piece: Piece, gap: _Diff, abs_z: Values, scale: Values
) -> Columns:
    """Hold each element to the request's limits."""
    request, error, ulps = requests[0], gap.error, gap.ulps
    local = np.array([math.inf if each.local is None else each.local for each in requests])
    beyond, share, allowed = gap.mismatched | (abs_z > local[:, None]), abs_z / local[:, None], None
    if request.tolerance is not None:
        allowed = request.tolerance[1] + request.tolerance[0] * np.abs(gap.old)
        beyond = beyond | (error > allowed if request.dtype.inexact else _greater(ulps, allowed))
        share = np.fmax(share, error / allowed)
    if request.ulps is not None:
        beyond, share = (
            beyond | _greater(ulps, request.ulps),
            np.fmax(share, ulps.astype(np.float64) / request.ulps),
        )
    if request.bitwise:
        differs = read_piece([j.old for j in requests], piece, bits=True) != read_piece(
            [j.new for j in requests], piece, bits=True
        )
        beyond, share = beyond | differs, np.where(differs, np.inf, share)
    share[gap.mismatched] = np.inf
    at = share.argmax(axis=1)
    there = _take(scale, at) * (local * request.step) if allowed is None else _take(allowed, at)
    found = {"worst": _take(share, at), "worst_at": piece.flat(at), "worst_allowed": there}
    return found | {"beyond": _count(beyond), "box": bounding_boxes(beyond, piece, request.old.shape)}


def _greater(counts: Values, limit: Values | float) -> Values:
    """Return ``counts > limit`` without rounding the counts to float64."""
    if counts.dtype == object:
        return np.asarray(counts > np.asarray(limit, object), bool)
    return (counts > np.minimum(limit, 2.0**64 - 2048).astype(np.uint64)) & (limit < 2.0**64)


def _divide(values: Values, by: Values) -> Values:
    """Divide by real numbers, part by part, since NumPy's complex division overflows near float64's limits."""
    return (_parts(values) / (by.repeat(2, axis=1) if np.iscomplexobj(values) else by)).view(values.dtype)


def _parts(values: Values) -> Values:
    return values.view(np.float64)


def _dot(a: Values, b: Values) -> Values:
    return np.einsum("ji,ji->j", _parts(a), _parts(b))


def _count(marked: Values) -> Values:
    return marked.sum(axis=1, dtype=np.int32) if marked.any() else np.zeros(len(marked), np.int32)


def _take(values: Values, places: Values) -> Values:
    return values[np.arange(len(values)), places]


def _as_list(column: Any) -> list[Any]:
    return column if isinstance(column, list) else column.tolist()


def integer_distance(old: NDArray[Any], new: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Return ``|new - old|`` exactly, and a mask of where new is the greater."""
    common = np.result_type(old, new, np.uint8)
    if common.kind == "f":  # uint64 against a signed type: only Python's integers hold the difference.
        difference = new.astype(object) - old.astype(object)
        return np.abs(difference), difference > 0
    old, new = old.astype(common), new.astype(common)
    return np.maximum(old, new).astype(np.uint64) - np.minimum(old, new).astype(np.uint64), new > old


def ulp_distance(
    old: NDArray[Any], new: NDArray[Any], dtype: DType
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Return the distance in ULPs of ``dtype`` between finite float64 values, and a mask of where new is the
    greater.
    """
    first, second = _ordinals(old, dtype), _ordinals(new, dtype)
    # The subtraction may wrap, but never by more than an unsigned view undoes.
    return (np.maximum(first, second) - np.minimum(first, second)).view(np.uint64), second > first


def _ordinals(values: NDArray[np.float64], dtype: DType) -> NDArray[np.int64]:
    """Return each value's rank among those of ``dtype``, counted from 0. A finer value takes the nearest rank."""
    # With the smallest normal values aligned, float64's bits are the type's, followed by more fraction.
    shift = 52 - dtype.mantissa
    aligned = np.abs(values)
    aligned *= 2.0 ** (-1022 - dtype.min_exponent)
    places, sign = aligned.view(np.int64), values.view(np.int64) >> 63
    places += 1 << shift >> 1
    places >>= shift
    places ^= sign
    places -= sign
    return places
