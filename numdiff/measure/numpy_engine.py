"""The NumPy engine, which defines every statistic in float64. Requests of one shape and dtype are measured
together.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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
from numdiff.measure.tiles import (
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
    scale: Values
    weight: Values


def measure_alike(requests: Sequence[StatsRequest], advance: Callable[[int], None]) -> list[ErrorStats]:
    """Measure requests that differ only in their data, ``floor`` and ``local``. ``advance`` is told finished
    elements.
    """
    return _measure_pieces(requests, pieces(tiling(requests[0].old.shape)), advance)


def measure_part(requests: Sequence[StatsRequest], part: Piece) -> list[ErrorStats]:
    """Measure only one rectangle of such requests, which another engine could not take."""
    return _measure_pieces(requests, split_piece(part), lambda elements: None)


def _measure_pieces(
    requests: Sequence[StatsRequest], cover: Iterable[Piece], advance: Callable[[int], None]
) -> list[ErrorStats]:
    totals: list[ErrorStats] = []
    with np.errstate(all="ignore"):
        for piece in cover:
            part = _measure_piece(requests, piece)
            totals = list(map(merge_stats, totals, part)) if totals else part
            advance(piece.size)
    return totals


def _measure_piece(requests: Sequence[StatsRequest], piece: Piece) -> list[ErrorStats]:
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
    z = _steps(new, base, request.step)
    found |= (
        _differences(gap, piece)
        | _norms(old, new, gap.error, request.old.size)
        | _base_stats(request, base, old)
    )
    found |= _limits(requests, piece, gap, np.abs(z), base.scale)
    found["new"] = _side_stats(request, piece, new, z, base)
    found["old"], found["rms_base"] = [None] * len(requests), found["rms_old"]
    if reference is not None:
        found["old"] = _side_stats(request, piece, old, _steps(old, base, request.step), base)
        found["rms_base"] = rms(_parts(reference), request.old.size)
    return _rows(ErrorStats, found)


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
    outward = np.einsum("ji,ji,ji->j", ulps.astype(np.float64), rose * 2.0 - 1, np.sign(_parts(old)))
    if np.iscomplexobj(old):
        ulps, outward = np.maximum(ulps[:, ::2], ulps[:, 1::2]), outward / 2
    return _Diff(old, new, error, exact, ulps, outward, mismatched)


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
        return _Base(values, noise.astype(np.float64), _signs(values))
    magnitude = np.abs(values)
    around = scales(magnitude.reshape(len(requests), len(piece.rows), -1), piece.tiles).reshape(values.shape)
    floors = np.array([[max(request.floor, request.smallest)] for request in requests])
    scale = np.maximum(magnitude, np.clip(around, floors, np.finfo(np.float64).max))
    return _Base(values, scale, _divide(values, scale))


def _signs(values: Values) -> Values:
    if not np.iscomplexobj(values):
        return np.asarray(np.sign(values))
    return np.where(values == 0, 0, np.exp(1j * np.angle(values)))


def _base_stats(request: StatsRequest, base: _Base, old: Values) -> Columns:
    found = {"max_base": np.abs(base.values).max(axis=1)}
    if request.noise is not None:
        return found | dict.fromkeys(ONLY_WITHOUT_NOISE, [0] * len(old))
    exponents = (np.maximum(np.abs(old), request.smallest).view(np.int64) >> 52) - 1023
    return found | {
        "weight": _dot(base.weight, base.weight),
        "negative": _count(base.values != 0 if np.iscomplexobj(base.values) else base.values < 0),
        "old_exponents": (exponents * (old != 0)).sum(axis=1),
    }


def _steps(side: Values, base: _Base, step: float) -> Values:
    z = _divide(side - base.values, base.scale) * (1 / step)
    z[np.isinf(base.scale)] = 0
    if np.iscomplexobj(z):
        z = np.nan_to_num(z, nan=Z_CAP)
    np.clip(_parts(z), -Z_CAP, Z_CAP, out=_parts(z))
    return z


def _side_stats(request: StatsRequest, piece: Piece, side: Values, z: Values, base: _Base) -> list[SideStats]:
    error, abs_z = side - base.values, np.abs(z)
    max_z, over = abs_z.max(axis=1), abs_z > request.cap
    if max_z.max() > request.cap:
        z, abs_z = np.where(over, _signs(z) * request.cap, z), np.minimum(abs_z, request.cap)
    columns = {
        "max_abs": np.abs(error).max(axis=1),
        "max_z": max_z,
        "rms": rms(_parts(error), request.old.size),
        "abs_z": abs_z.sum(axis=1),
        "weighted": _dot(z, base.weight),
        "max_tile": segment_means(abs_z.reshape(len(z), len(piece.rows), -1), SHORTEST_TILE).max(axis=(1, 2)),
    }
    if request.noise is not None:
        columns |= {"capped": _count(over), "max_capped": np.where(over, np.abs(error), 0).max(axis=1)}
        return _rows(SideStats, columns | dict.fromkeys(ONLY_WITHOUT_NOISE, [0] * len(z)))
    visible = np.abs(base.values) >= np.maximum(VISIBLE * base.scale, request.smallest)
    change = np.divide(error, base.values, out=np.zeros_like(error), where=visible)
    drift = np.clip(change.real, -ROUGH, ROUGH)
    columns |= {
        "abs_weighted": _dot(abs_z, np.abs(base.weight)),
        "drift": (np.nan_to_num(drift) if np.iscomplexobj(change) else drift).sum(axis=1),
        "zeroed": _count((base.values.real >= request.smallest) & (side.real <= 0)),
    }
    return _rows(SideStats, columns | dict.fromkeys(ONLY_WITH_NOISE, [0] * len(z)))


def _rows(kind: Any, columns: Columns) -> list[Any]:
    """Return an instance of the named tuple ``kind`` for each request, with every field taken by its name."""
    return list(map(kind._make, zip(*(_as_list(columns[name]) for name in kind._fields), strict=True)))


def _local_limits(requests: Sequence[StatsRequest]) -> Values:
    return np.array([[request.local] for request in requests])


def _limits(
    requests: Sequence[StatsRequest], piece: Piece, gap: _Diff, abs_z: Values, scale: Values
) -> Columns:
    """Hold each element to the request's limits."""
    request, error, ulps = requests[0], gap.error, gap.ulps
    beyond, share = gap.mismatched, np.zeros(error.shape)
    allowed = np.broadcast_to(np.inf, error.shape)
    if request.local is not None:
        local = _local_limits(requests)
        beyond, share, allowed = beyond | (abs_z > local), abs_z / local, scale * (local * request.step)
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
    found = {"worst": _take(share, at), "worst_at": piece.flat(at), "worst_allowed": _take(allowed, at)}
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
    aligned = np.abs(values) * 2.0 ** (-1022 - dtype.min_exponent)
    places = (aligned.view(np.int64) + (1 << shift >> 1)) >> shift
    sign = values.view(np.int64) >> 63
    return (places ^ sign) - sign
