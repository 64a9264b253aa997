"""What the compiled engines share: the settings that a kernel reads, and the record that it writes.

A kernel measures a run of tiles into one record of float64 fields. Each comes in two precisions. The *quick*
one works in float32 and assumes finite values of ordinary size; the *careful* one works in float64, and
handles NaN, infinities and masks. ``unsound`` tells from a record alone whether the assumptions held, so a run
goes from the quick kernel to the careful one, and from there to the NumPy engine.
"""

import math
from collections import namedtuple
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numdiff.dtypes import DType
from numdiff.measure.tiles import mask_value, tiling
from numdiff.measure.totals import Z_CAP, Deviation, Job, Totals

Records = NDArray[np.float64]  # [runs, FIELDS]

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

_SETTINGS = "step smallest floor local rtol atol ulps mask aligner shift inner axes bitwise forgive explicit"
SETTING = _numbered([*_SETTINGS.split(), "row_strides"])
ROW_LENGTHS = SETTING.row_strides + ROW_AXES

# Squares of magnitudes from here up are normal, in float32 and in float64.
TINY_QUICK, TINY_CAREFUL = 2.0**-60, 2.0**-480
_SQUARES = [FIELD.old_squares, FIELD.new_squares, FIELD.base_squares]
_ERRORS = [FIELD.max_abs, FIELD.new_side_max_abs, FIELD.old_side_max_abs]


def is_supported(job: Job) -> bool:
    """Whether a kernel can take the job: real floating types of whole bytes, with a sign and a zero."""
    dtypes = [array.dtype for array in (job.old, job.new, job.reference) if array is not None]
    plain = all(dtype.kind == "float" and dtype.bits >= 8 and dtype.mantissa for dtype in dtypes)
    return plain and len(_row_axes(job.old.shape)) <= ROW_AXES


def suits_float32(job: Job) -> bool:
    """Whether the quick kernel may try."""
    limits = (max(job.floor, 1), job.local, *(job.tolerance or ()))
    ordinary = all(TINY_QUICK < limit < 1 / TINY_QUICK for limit in limits if limit)
    return ordinary and job.old.dtype is job.new.dtype and job.dtype.bits <= 32 and not job.forgive


def is_explicit(job: Job) -> bool:
    return job.tolerance is not None or job.ulps is not None or job.bitwise


def settings(job: Job, *, careful: bool) -> NDArray[np.float64]:
    """The fields of ``SETTING``. A limit that the job lacks is infinite."""
    rtol, atol = job.tolerance or (0.0, math.inf)
    local, ulps = (math.inf if limit is None else limit for limit in (job.local, job.ulps))
    exponent, mantissa = (-1022, 52) if careful else (-126, 23)
    axes = _row_axes(job.old.shape)
    strides, lengths = zip(*axes, *[(1, 1)] * (ROW_AXES - len(axes)), strict=True)
    limits = job.step, job.smallest, max(job.floor, job.smallest), local, rtol, atol, ulps
    ordinals = 2.0 ** (exponent - job.dtype.min_exponent), mantissa - job.dtype.mantissa
    modes = _inner(job.old.shape), len(axes), job.bitwise, job.forgive, is_explicit(job)
    return np.array([*limits, mask_value(job.dtype), *ordinals, *modes, *strides, *lengths], np.float64)


def unsound(records: Records, dtype: DType, *, careful: bool) -> NDArray[np.bool_]:
    """For each record, whether something in it overflowed or underflowed, or needed more care."""
    tiny = TINY_CAREFUL if careful else TINY_QUICK
    least = tiny * 2**10  # What underflows beside this is lost in rounding.
    squares, errors = records[:, _SQUARES], records[:, _ERRORS]
    nonzero, from_zero = records[:, FIELD.nonzero] > 0, records[:, FIELD.from_zero] > 0
    found = ~np.isfinite(records[:, : len(_SUMS)]).all(axis=1) | (records[:, FIELD.tiny] > 0)
    found |= (squares.max(axis=1) > least**-2) | ((errors > 0) & (errors < least)).any(axis=1)
    found |= nonzero & (squares[:, 0] < least**2)
    found |= (nonzero | from_zero) & (squares[:, 1] < least**2) & ~_is_wiped(records, dtype, careful)
    unclipped = np.maximum(records[:, FIELD.new_side_max_z], records[:, FIELD.old_side_max_z]) > Z_CAP
    return found if careful else found | unclipped | (records[:, FIELD.max_base] >= mask_value(dtype))


def _is_wiped(records: Records, dtype: DType, careful: bool) -> Any:
    """Whether a sum of 0 for new's squares proves that new is all 0: no square of its type underflows."""
    return (records[:, FIELD.new_squares] == 0) & (careful and dtype.bits < 64)


def totals(job: Job, records: Records, elements: int) -> Totals:
    """The totals of sound records that cover so many elements."""
    summed = records[:, : len(_SUMS)].sum(axis=0).tolist()
    largest = records[:, len(_SUMS) : FIELD.max_ulp].max(axis=0).tolist()
    found: dict[str, Any] = dict(zip(_SUMS + _MAXIMA, summed + largest, strict=True))
    if job.reference is None:
        found["base_squares"] = found["old_squares"]
    if job.reference is None and not job.forgive:
        found["new_side_squares"], found["new_side_max_abs"] = found["error_squares"], found["max_abs"]
    counts = "nonfinite both_nan bad_reference nonzero from_zero normal negative beyond sum_exponents"
    copied = "sum_rel sum_ulps weight changed max_rel max_base max_abs worst"
    worst, size = _first(records, FIELD.worst, FIELD.worst_at), job.old.size
    named: dict[str, Any] = {name: int(found[name]) for name in counts.split()}
    named |= {name: found[name] for name in copied.split()}
    for name in ("error", "old", "new", "base"):
        named[f"rms_{name}"] = math.sqrt(found[f"{name}_squares"] / size)
    return Totals(
        **named,
        measured=elements - int(found["skipped"]),
        max_ulp=int(records[:, FIELD.max_ulp].view(np.uint64).max()),
        max_abs_at=int(_first(records, FIELD.max_abs, FIELD.max_abs_at)[FIELD.max_abs_at]),
        worst_at=int(worst[FIELD.worst_at]),
        worst_allowed=float(worst[FIELD.worst_allowed]),
        cosine=_cosine(found["old_squares"], found["new_squares"], found["error_squares"], found["product"]),
        box=_box(job.old.shape, records[records[:, FIELD.beyond] > 0]) if found["beyond"] else None,
        new=_deviation(found, "new", size),
        old=None if job.reference is None else _deviation(found, "old", size),
    )


def _first(records: Records, value: int, place: int) -> NDArray[np.float64]:
    tied = records[records[:, value] == records[:, value].max()]
    return tied[tied[:, place].argmin()]


def _cosine(old: float, new: float, error: float, product: float) -> float:
    if not old or not new:
        return 0.0
    # Near 1 the law of cosines is far more precise: the rounding of the two large sums cancels.
    return ((old + new - error) / 2 if error < min(old, new) else product) / math.sqrt(old) / math.sqrt(new)


def _deviation(found: dict[str, Any], side: str, size: int) -> Deviation:
    squares, *sums, rough, zeroed, visible = (found[f"{side}_side_{name}"] for name in _SIDE_SUMS.split())
    maxima = found[f"{side}_side_max_abs"], found[f"{side}_side_max_z"]
    return Deviation._make((*maxima, math.sqrt(squares / size), *sums, int(rough), int(zeroed), int(visible)))


def _box(shape: tuple[int, ...], records: Records) -> tuple[tuple[int, int], ...] | None:
    """``inner_columns`` has a bit for each column that was hit, counted modulo ``_inner``."""
    bounds = records.max(axis=0, where=np.arange(FIELDS) != FIELD.max_ulp, initial=-math.inf).tolist()
    rows = iter(zip(bounds[FIELD.row_starts : ROW_STOPS], bounds[ROW_STOPS:], strict=True))
    bits = int(np.bitwise_or.reduce(records[:, FIELD.inner_columns].astype(np.int64)))
    columns, inner = tiling(shape).columns, _inner(shape)
    box, stride = [], 1
    for length in reversed(shape):
        if length == 1:
            box.append((0, 1))
        elif stride < inner:
            hit = [column // stride % length for column in range(inner) if bits >> column & 1]
            box.append((min(hit), max(hit) + 1))
        elif stride < columns:
            first, last = int(-bounds[FIELD.column_start]), int(bounds[FIELD.column_stop]) - 1
            box.append((first // inner, last // inner + 1))
        else:
            start, stop = next(rows)
            box.append((int(-start), int(stop)))
        stride *= length
    return tuple(reversed(box)) or None


@lru_cache(maxsize=1024)
def _axes(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """The stride and length of each axis longer than 1, from the last."""
    return [
        (math.prod(shape[axis + 1 :]), shape[axis]) for axis in range(len(shape))[::-1] if shape[axis] > 1
    ]


def _row_axes(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    columns = tiling(shape).columns
    return [(stride // columns, length) for stride, length in _axes(shape) if stride >= columns]


def _inner(shape: tuple[int, ...]) -> int:
    """The stride of the outermost axis among the columns: under 16, since only short rows are joined."""
    return max((stride for stride, _ in _axes(shape) if stride < tiling(shape).columns), default=1)
