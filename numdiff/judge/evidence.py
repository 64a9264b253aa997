"""From an engine's totals and a ruling on them to an ``Assessment``."""

import math
import struct
from dataclasses import dataclass
from typing import Any

from numdiff.arrays import Array
from numdiff.judge.assessment import Accuracy, Assessment, Number, Pair, Worst
from numdiff.measure.stats import ErrorStats, SideStats

# Keeps the smallest passing rtol passing after rtol * |old| is rounded, in float32 too.
_RTOL_MARGIN = 1 + 2.0**-20
# For one value of a usual type, this is several times quicker than decoding it as an array.
_FORMATS = {"float16": "<e", "float32": "<f", "float64": "<d"}


@dataclass(frozen=True, slots=True)
class Ruling:
    """What a rule made of the finite values. ``totals`` are those of the limits that it applied."""

    totals: ErrorStats
    limits: dict[str, float | bool]
    used: float
    reason: str | None = None  # None if they pass.
    improved: bool = False
    referenced: bool = False
    notes: tuple[str, ...] = ()


def assessment(pair: Pair, ruling: Ruling, first: ErrorStats) -> Assessment:
    """``first`` is of the first pass, which took in the reference even if the ruling then did not."""
    totals = ruling.totals
    problems: tuple[str, ...] = ("values",) if ruling.reason else ()
    reason = ruling.reason or None
    if totals.nonfinite:
        problems = ("nonfinite", *problems)
        reason = "; ".join(filter(None, (_nonfinite_reason(totals.nonfinite), reason)))
    verdict: Any = problems[0] if problems else "improved" if ruling.improved else "close"
    located = bool(problems and totals.beyond)
    old_accuracy, new_accuracy = accuracies(first)
    return Assessment(
        verdict,
        problems,
        reason,
        ruling.notes,
        ruling.limits,
        ruling.used if math.isfinite(ruling.used) else None,
        **(_figures(pair, totals) if totals.measured else {}),
        old_accuracy=old_accuracy,
        new_accuracy=new_accuracy,
        reference_used=ruling.referenced,
        exceeding=totals.beyond if located else 0,
        nonfinite=totals.nonfinite,
        worst=_worst(pair, totals) if located else None,
        region=totals.box if located else None,
    )


def accuracies(totals: ErrorStats) -> tuple[Accuracy | None, Accuracy | None]:
    """Old's and new's, where there is a finite reference."""
    if totals.old is None or totals.bad_reference or not totals.measured:
        return None, None
    return _accuracy(totals.old, totals.rms_base), _accuracy(totals.new, totals.rms_base)


def sqnr_db(totals: ErrorStats) -> float:
    """Infinite where there is no error, or no signal."""
    if not totals.rms_error or not totals.rms_old:
        return -math.inf if totals.max_abs and not totals.rms_old else math.inf
    return 20 * (math.log10(totals.rms_old) - math.log10(totals.rms_error))


def mean_rel_error(totals: ErrorStats) -> float | None:
    return _ratio(totals.sum_rel) / totals.nonzero if totals.nonzero else None


def _ratio(value: float) -> float:
    """The modulus of a complex128 can overflow, and a ratio of two such is then no number."""
    return math.inf if math.isnan(value) else value


def _accuracy(side: SideStats, scale: float) -> Accuracy:
    return Accuracy(side.rms / scale if scale else math.inf if side.max_abs else 0.0, side.max_abs)


def _figures(pair: Pair, totals: ErrorStats) -> dict[str, Any]:
    sqnr = sqnr_db(totals)
    hopeless = totals.nonfinite or totals.max_abs == math.inf
    rtol = _ratio(totals.max_rel) * _RTOL_MARGIN
    atol = float(totals.max_abs)
    return {
        "max_abs_error": totals.max_abs,
        "max_abs": _element(pair, totals.max_abs_at) if totals.max_abs else None,
        "max_rel_error": _ratio(totals.max_rel) if totals.nonzero else None,
        "max_ulp_error": totals.max_ulp,
        "rms_error": totals.rms_error * math.sqrt(pair.old.size / totals.measured),
        "sqnr_db": sqnr if math.isfinite(sqnr) else None,
        "cosine_similarity": max(-1.0, min(totals.cosine, 1.0))
        if totals.rms_old and totals.rms_new
        else None,
        "mean_rel_error": mean_rel_error(totals),
        "bias_ulps": totals.sum_ulps / totals.measured,
        "rtol_to_pass": None if hopeless or totals.from_zero or rtol == math.inf else rtol,
        "atol_to_pass": None
        if hopeless
        else atol
        if atol >= totals.max_abs
        else math.nextafter(atol, math.inf),
    }


def _nonfinite_reason(count: int) -> str:
    return f"{count:,} {'element has' if count == 1 else 'elements have'} a NaN or infinity that the other side lacks"


def _worst(pair: Pair, totals: ErrorStats) -> Worst:
    known = math.isfinite(totals.worst_allowed) and not totals.nonfinite
    return _element(pair, totals.worst_at, totals.worst_allowed if known else None)


def _element(pair: Pair, at: int, allowed: float | None = None) -> Worst:
    index, rest = [], at
    for length in reversed(pair.old.shape):
        rest, place = divmod(rest, length)
        index.append(place)
    reference = None if pair.reference is None else _value(pair.reference, at)
    return Worst(tuple(reversed(index)), _value(pair.old, at), _value(pair.new, at), reference, allowed)


def _value(array: Array, at: int) -> Number:
    code = _FORMATS.get(array.dtype.name)
    value: Number = (
        struct.unpack(code, array.raw(at, at + 1).tobytes())[0] if code else array.values(at, at + 1).item()
    )
    return value
