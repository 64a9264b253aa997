"""The layout of the settings that a compiled kernel reads, and of the record that it writes.

A kernel measures a run of tiles into one record of float64 fields. Each comes in two precisions. The *quick*
one works in float32 and assumes finite values of ordinary size; the *careful* one works in float64, and
handles NaN, infinities and masks. ``unsound`` tells from a record alone whether the assumptions held, so a run
goes from the quick kernel to the careful one, and from there to the NumPy engine.
"""

import math
from collections import namedtuple
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numdiff.dtypes import DType
from numdiff.measure.stats import Z_CAP, ErrorStats, SideStats, StatsRequest
from numdiff.measure.tiles import mask_value, tiling

Records = NDArray[np.float64]  # [runs, FIELDS], or one such row.

ROW_AXES = 8  # Axes longer than 1 that the rows of the matrix may span.

_SIDE_SUMS = "squares abs_z abs_weighted weighted drift drift_squared rough zeroed zeroed_visible"
_SUMS = (
    "sum_rel sum_ulps old_squares new_squares error_squares product nonzero from_zero "
    "base_squares weight changed normal negative sum_exponents tiny "
    "skipped nonfinite both_nan bad_reference beyond "
    + " ".join(f"{side}_side_{name}" for side in ("new", "old") for name in _SIDE_SUMS.split())
).split()
_MAXIMA = (  # noqa: SIM905
    "max_rel max_base new_side_max_abs new_side_max_z old_side_max_abs old_side_max_z max_abs worst "
    "column_start column_stop"
).split()
# max_ulp holds the bits of a uint64. Starts are negated, so that a box grows by maxima alone.
_OTHERS = ["max_ulp", "max_abs_at", "worst_at", "worst_allowed", "inner_columns", "row_starts"]


def _numbered(names: list[str]) -> Any:
    return namedtuple("Places", names)(*range(len(names)))


FIELD = _numbered(_SUMS + _MAXIMA + _OTHERS)
ROW_STOPS = FIELD.row_starts + ROW_AXES
FIELDS = ROW_STOPS + ROW_AXES

_SETTINGS = (
    "step smallest floor local rtol atol ulps mask aligner shift inner axes "
    "bitwise forgive explicit places_only"
)
SETTING = _numbered([*_SETTINGS.split(), "row_strides"])
ROW_LENGTHS = SETTING.row_strides + ROW_AXES

# Squares of magnitudes from here up are normal, in float32 and in float64.
TINY_QUICK, TINY_CAREFUL = 2.0**-60, 2.0**-480


def _copied(kind: Any, prefix: str = "") -> list[tuple[str, int, bool]]:
    """List the statistics that a record holds under their own name: the name, its index, and whether it counts."""
    return [
        (name, getattr(FIELD, prefix + name), getattr(annotation, "__origin__", annotation) is int)
        for name, annotation in kind.__annotations__.items()
        if hasattr(FIELD, prefix + name) and name != "max_ulp"
    ]


_F = FIELD
_ERRORS = _F.max_abs, _F.new_side_max_abs, _F.old_side_max_abs


_COPIED = _copied(ErrorStats)
_COPIED_BY_SIDE = {side: _copied(SideStats, f"{side}_side_") for side in ("new", "old")}


def is_supported(request: StatsRequest) -> bool:
    """Return whether a kernel can take the request: real floating types of whole bytes, with a sign and a zero."""
    return False
    return _is_supported(
        request.old.shape, request.old.dtype, request.new.dtype, (request.reference or request.old).dtype
    )


@lru_cache(maxsize=1024)
def _is_supported(shape: tuple[int, ...], *dtypes: DType) -> bool:
    plain = all(dtype.kind == "float" and dtype.bits >= 8 and dtype.mantissa for dtype in dtypes)
    return plain and len(_row_axes(shape)) <= ROW_AXES


def suits_float32(request: StatsRequest) -> bool:
    """Return whether the quick kernel, which sums in float32, may try the request."""
    for limit in (max(request.floor, 1), request.local, *(request.tolerance or ())):
        if limit and not TINY_QUICK < limit < 1 / TINY_QUICK:
            return False
    return request.old.dtype is request.new.dtype and request.dtype.bits <= 32 and not request.forgive


def is_explicit(request: StatsRequest) -> bool:
    """Return whether the request has a user's limits on each element."""
    return request.tolerance is not None or request.ulps is not None or request.bitwise


def settings(requests: Sequence[StatsRequest], *, careful: bool) -> NDArray[np.float64]:
    """Return the fields of ``SETTING`` for each of some like requests. A limit that they lack is infinite."""
    request, axes = requests[0], _row_axes(requests[0].old.shape)
    exponent, mantissa = (-1022, 52) if careful else (-126, 23)
    strides, lengths = zip(*axes, *[(1, 1)] * (ROW_AXES - len(axes)), strict=True)
    limits = *(request.tolerance or (0.0, math.inf)), math.inf if request.ulps is None else request.ulps
    values = (
        mask_value(request.dtype),
        2.0 ** (exponent - request.dtype.min_exponent),
        mantissa - request.dtype.mantissa,
    )
    modes = (
        inner(request.old.shape),
        len(axes),
        request.bitwise,
        request.forgive,
        is_explicit(request),
        request.places_only,
    )
    found = np.empty((len(requests), ROW_LENGTHS + ROW_AXES))
    found[:] = request.step, request.smallest, 0, 0, *limits, *values, *modes, *strides, *lengths
    found[:, SETTING.floor] = [max(request.floor, request.smallest) for request in requests]
    found[:, SETTING.local] = [math.inf if request.local is None else request.local for request in requests]
    return found


def unsound(records: Records, request: StatsRequest, *, careful: bool) -> NDArray[np.bool_]:
    """Return for each record whether something in it overflowed or underflowed, so that it must be measured again."""
    if records.shape == (1, FIELDS):  # As for each window, where plain floats are several times quicker.
        return np.array([not is_sound(records[0], request, careful=careful)])
    with np.errstate(all="ignore"):
        return np.logical_not(_is_sound(records.T, records[:, : len(_SUMS)].sum(axis=1), request, careful))


def is_sound(record: Records, request: StatsRequest, *, careful: bool) -> bool:
    """Return whether nothing in one record overflowed or underflowed."""
    fields = record.tolist()
    return bool(_is_sound(fields, sum(fields[: len(_SUMS)]), request, careful))


def _is_sound(fields: Any, total: Any, request: StatsRequest, careful: bool) -> Any:
    """Decide soundness. Each field, and the total of the sums, is a float or an array with a value for each record."""
    # What underflows beside it is lost in rounding.
    least = (TINY_CAREFUL if careful else TINY_QUICK) * 2**10
    old, new = fields[_F.old_squares], fields[_F.new_squares]
    sound = (
        (abs(total) < math.inf) & (fields[_F.tiny] == 0) & (old + new + fields[_F.base_squares] < least**-2)
    )
    for error in _ERRORS:
        sound &= (fields[error] == 0) | (fields[error] >= least)
    sound &= (old >= least**2) | (fields[_F.nonzero] == 0)
    if not careful or request.new.dtype.bits == 64:  # Else none of new's squares can underflow.
        sound &= (new >= least**2) | (fields[_F.nonzero] + fields[_F.from_zero] == 0)
    if not careful:
        sound &= (fields[_F.new_side_max_z] <= Z_CAP) & (fields[_F.old_side_max_z] <= Z_CAP)
        sound &= fields[_F.max_base] < mask_value(request.dtype)
    return sound


def combine_records(records: Records) -> Records:
    """Join several records into one for all their tiles."""
    found, sums = np.zeros(FIELDS), len(_SUMS)
    found[:sums] = records[:, :sums].sum(axis=0)
    found[sums : _F.max_ulp] = records[:, sums : _F.max_ulp].max(axis=0)
    found.view(np.uint64)[_F.max_ulp] = records[:, _F.max_ulp].view(np.uint64).max()
    for value, fields in (_F.max_abs, [_F.max_abs_at]), (_F.worst, [_F.worst_at, _F.worst_allowed]):
        first = np.where(records[:, value] == found[value], records[:, fields[0]], math.inf).argmin()
        found[fields] = records[first, fields]
    if found[_F.beyond]:
        found[_F.inner_columns] = np.bitwise_or.reduce(records[:, _F.inner_columns].astype(np.int64))
        found[_F.row_starts :] = records[:, _F.row_starts :].max(axis=0)
    return found


def to_stats(request: StatsRequest, record: Records, elements: int) -> ErrorStats:
    """Return the statistics in one sound record that covers so many elements."""
    values, size = record.tolist(), request.old.size
    if request.reference is None:
        values[_F.base_squares] = values[_F.old_squares]
    if request.reference is None and not request.forgive:
        values[_F.new_side_squares], values[_F.new_side_max_abs] = (
            values[_F.error_squares],
            values[_F.max_abs],
        )
    error, old, new = values[_F.error_squares], values[_F.old_squares], values[_F.new_squares]
    return ErrorStats(
        **_by_name(values, _COPIED),
        measured=elements - int(values[_F.skipped]),
        max_ulp=int(record.view(np.uint64)[_F.max_ulp]),
        rms_error=math.sqrt(error / size),
        rms_old=math.sqrt(old / size),
        rms_new=math.sqrt(new / size),
        rms_base=math.sqrt(values[_F.base_squares] / size),
        cosine=_cosine(old, new, error, values[_F.product]),
        box=_box(request.old.shape, values) if values[_F.beyond] else None,
        new=_side_stats(values, "new", size),
        old=_side_stats(values, "old", size) if request.reference else None,
    )


def _side_stats(values: list[float], side: str, size: int) -> SideStats:
    squares = values[getattr(_F, f"{side}_side_squares")]
    return SideStats(**_by_name(values, _COPIED_BY_SIDE[side]), rms=math.sqrt(squares / size))


def _by_name(values: list[float], copied: list[tuple[str, int, bool]]) -> dict[str, Any]:
    return {name: int(values[index]) if counts else values[index] for name, index, counts in copied}


def _cosine(old: float, new: float, error: float, product: float) -> float:
    if not old or not new:
        return 0.0
    # Near 1 the law of cosines is far more precise: the rounding of the two large sums cancels.
    return ((old + new - error) / 2 if error < min(old, new) else product) / math.sqrt(old) / math.sqrt(new)


def _box(shape: tuple[int, ...], values: list[float]) -> tuple[tuple[int, int], ...] | None:
    """Return the box around the elements beyond their limit. ``inner_columns`` has a bit for each column modulo
    ``inner``.
    """
    columns, period, bits = tiling(shape).columns, inner(shape), int(values[_F.inner_columns])
    box, stride, axis = [], 1, 0
    for length in reversed(shape):
        if length == 1:
            box.append((0, 1))
        elif stride < period:
            hit = [column // stride % length for column in range(period) if bits >> column & 1]
            box.append((min(hit), max(hit) + 1))
        elif stride < columns:
            first, last = int(-values[_F.column_start]), int(values[_F.column_stop]) - 1
            box.append((first // period, last // period + 1))
        else:
            box.append((int(-values[_F.row_starts + axis]), int(values[ROW_STOPS + axis])))
            axis += 1
        stride *= length
    return tuple(reversed(box)) or None


def _axes(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """Return the stride and the length of each axis that is longer than 1, from the last."""
    return [
        (math.prod(shape[axis + 1 :]), shape[axis]) for axis in range(len(shape))[::-1] if shape[axis] > 1
    ]


@lru_cache(maxsize=1024)
def _row_axes(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    columns = tiling(shape).columns
    return [(stride // columns, length) for stride, length in _axes(shape) if stride >= columns]


@lru_cache(maxsize=1024)
def inner(shape: tuple[int, ...]) -> int:
    """Return the stride of the outermost axis among the columns. It is under 16, since only short rows are joined."""
    return max((stride for stride, _ in _axes(shape) if stride < tiling(shape).columns), default=1)
