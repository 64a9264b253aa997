"""The input and the output of a rule: an ``ArrayPair`` goes in, and an ``Assessment`` comes out."""

import math
import struct
from dataclasses import dataclass, field, replace
from typing import Any

from numdiff.arrays import Array
from numdiff.judge.verdicts import Gap, Verdict
from numdiff.measure.stats import ErrorStats, SideStats
from numdiff.rule import Rule
from numdiff.snapshot.tensors import MeasuredNoise
from numdiff.text import counted

Number = int | float | complex


# Keeps the smallest passing rtol passing after rtol * |old| is rounded, in float32 too.
_RTOL_MARGIN = 1 + 2.0**-20
# For one value of a usual type, this is several times quicker than decoding it as an array.
_FORMATS = {"float16": "<e", "bfloat16": "<f", "float32": "<f", "float64": "<d"}
_TOO_NOISY = "it differs, and {} varies from run to run by more than rounding explains, which excuses nothing"
_STEADY_OLD = (
    "make {} give the same result in each run and capture it again, or give a rule whose limits cover this"
)


@dataclass(frozen=True, slots=True)
class ArrayPair:
    """Two arrays of one shape, in any dtypes, with all that is known of what their values should be."""

    old: Array
    new: Array
    reference: Array | None = None  # It has the same shape.
    rule: Rule | None = None  # None, or a rule without limits, means the default rule.
    repeats: tuple[Array, ...] = ()  # Old's other runs, where they differed. They are harmless by definition.
    floor: float = 0.0  # A lower bound on the scale, where the values are what a cancellation left.
    always_measure: bool = False  # Measure against the reference even when old's and new's bytes are equal.
    old_label: str = "old"  # What a reason calls old.
    floor_peak: float = 0.0  # The largest of the terms that cancelled, where ``floor`` is their RMS.
    noise: MeasuredNoise | None = None  # That of the reference. If there is none, old holds the true values.

    def with_arrays(self, old: Array, new: Array) -> "ArrayPair":
        """Return a copy with other old and new arrays. It takes a quarter of the time that ``replace`` takes."""
        return ArrayPair(
            old,
            new,
            self.reference,
            self.rule,
            self.repeats,
            self.floor,
            self.always_measure,
            self.old_label,
            self.floor_peak,
            self.noise,
        )


@dataclass(frozen=True, slots=True)
class Element:
    """The values of one element, and the error that its limit allows."""

    index: tuple[int, ...]
    old: Number
    new: Number
    reference: Number | None = None
    allowed: float | None = None


@dataclass(frozen=True, slots=True)
class Accuracy:
    """One side's error against the reference."""

    rel_rms_error: float
    max_abs_error: float


@dataclass(frozen=True, slots=True)
class Assessment:
    """The verdict on a pair's values, with its evidence. A figure is None where it is undefined.

    The errors are of new against old, over the elements finite in both. ``uncovered`` comes with a ``gap``.
    ``corrupt`` means that reading raised ``DamagedError``, whose message is ``reason``.
    """

    verdict: Verdict
    problems: tuple[Verdict, ...] = ()  # Which of "nonfinite" and "values" apply.
    reason: str | None = None  # For a failure: the limit that was exceeded, with both figures.
    notes: tuple[str, ...] = ()
    limits: dict[str, float | bool] = field(default_factory=dict)  # Those applied, by name.
    limit_used: float | None = None  # The largest share of any limit; above 1 fails.
    max_abs_error: int | float | None = None
    max_abs: Element | None = None  # Where that error is.
    max_rel_error: float | None = None
    max_ulp_error: int | None = None
    rms_error: float | None = None
    sqnr_db: float | None = None
    cosine_similarity: float | None = None
    mean_rel_error: float | None = None
    bias_ulps: float | None = None  # Positive: away from zero.
    rtol_to_pass: float | None = None  # The smallest that passes alone.
    atol_to_pass: float | None = None
    old_accuracy: Accuracy | None = None
    new_accuracy: Accuracy | None = None
    reference_used: bool = False
    exceeding: int = 0  # Elements beyond their limit, mismatched NaN and infinities included.
    nonfinite: int = 0  # Elements whose NaN or infinity is not matched on the other side.
    worst: Element | None = None  # For a failure: the element furthest beyond its limit.
    region: tuple[tuple[int, int], ...] | None = None  # The half-open box around the failing elements.
    outliers: int = 0  # How many of the outliers that the rule allows were used.
    fills_from: float | None = None  # The magnitude from which values were judged apart, as fills.
    gap: Gap | None = None
    advice: str | None = None  # What would settle it, if it is inconclusive.
    proves_nothing: bool = False  # It passes, but on no finite value.
    warnings: tuple[str, ...] = ()
    noise_used: bool = False  # The limits came from measured noise.
    trusted: bool = field(default=False, compare=False)  # The recorded digests agree, so nothing was read.


@dataclass(slots=True)
class RuleResult:
    """What a rule decided about the finite values. ``stats`` were computed under the limits that it applied."""

    stats: ErrorStats
    limits: dict[str, float | bool]
    used: float
    reason: str | None = None  # None if they pass.
    improved: bool = False
    referenced: bool = False
    notes: tuple[str, ...] = ()
    outliers: int = 0
    too_noisy: bool = False  # They pass only by a run of old that differs by more than rounding explains.
    warnings: tuple[str, ...] = ()
    measured: bool = False  # The limits came from measured noise.

    def became_finite(self, count: int) -> "RuleResult":
        """Return this pass as an improvement, since ``count`` values that were not finite in old now are."""
        note = f"{counted(count, 'value')} became finite, as in the reference"
        stats = self.stats._replace(nonfinite=0)
        return replace(self, stats=stats, improved=True, referenced=True, notes=(note, *self.notes))


def build_assessment(pair: ArrayPair, result: RuleResult, first: ErrorStats) -> Assessment:
    """Return the assessment for a rule's result. ``first`` is the first pass, which always included the reference."""
    stats = result.stats
    problems: tuple[Verdict, ...] = ("values",) if result.reason else ()
    reason = result.reason or None
    if stats.nonfinite:
        problems = ("nonfinite", *problems)
        reason = "; ".join(filter(None, (_nonfinite_reason(stats.nonfinite, pair.old_label), reason)))
    verdict: Verdict = problems[0] if problems else "improved" if result.improved else "close"
    inconclusive = result.too_noisy and not problems
    if inconclusive:
        verdict, reason = "uncovered", _TOO_NOISY.format(pair.old_label)
    located = bool(problems and stats.beyond)
    old_accuracy, new_accuracy = accuracies(first)
    return Assessment(
        verdict,
        problems,
        reason,
        result.notes,
        result.limits,
        result.used if math.isfinite(result.used) else None,
        **(_figures(pair, stats) if stats.measured else {}),
        old_accuracy=old_accuracy if pair.reference else None,
        new_accuracy=new_accuracy,
        reference_used=result.referenced,
        exceeding=stats.beyond if located else 0,
        nonfinite=stats.nonfinite,
        worst=_worst(pair, stats) if located else None,
        region=stats.box if located else None,
        outliers=result.outliers,
        gap="inconclusive" if inconclusive else None,
        advice=_STEADY_OLD.format(pair.old_label) if inconclusive else None,
        proves_nothing=not stats.measured and not result.improved,
        warnings=result.warnings,
        noise_used=result.measured,
    )


def accuracies(stats: ErrorStats) -> tuple[Accuracy | None, Accuracy | None]:
    """Return old's and new's errors against the reference, if there is a finite one."""
    if stats.old is None or stats.bad_reference or not stats.measured:
        return None, None
    return _accuracy(stats.old, stats.rms_base), _accuracy(stats.new, stats.rms_base)


def sqnr_db(stats: ErrorStats) -> float:
    """Return the signal-to-noise ratio in decibels. It is infinite where there is no error, or no signal."""
    if not stats.rms_error or not stats.rms_old:
        return -math.inf if stats.max_abs and not stats.rms_old else math.inf
    return 20 * (math.log10(stats.rms_old) - math.log10(stats.rms_error))


def mean_rel_error(stats: ErrorStats) -> float | None:
    """Return the mean relative error over the elements where old is not 0."""
    return _ratio(stats.sum_rel) / stats.nonzero if stats.nonzero else None


def _ratio(value: float) -> float:
    """Return a ratio with NaN replaced by infinity. NaN arises where two complex128 moduli overflow."""
    return math.inf if math.isnan(value) else value


def _accuracy(side: SideStats, scale: float) -> Accuracy:
    return Accuracy(side.rms / scale if scale else math.inf if side.max_abs else 0.0, side.max_abs)


def _figures(pair: ArrayPair, stats: ErrorStats) -> dict[str, Any]:
    sqnr = sqnr_db(stats)
    hopeless = stats.nonfinite or stats.max_abs == math.inf
    rtol = _ratio(stats.max_rel) * _RTOL_MARGIN
    atol = float(stats.max_abs)
    return {
        "max_abs_error": stats.max_abs,
        "max_abs": _element(pair, stats.max_abs_at) if stats.max_abs else None,
        "max_rel_error": _ratio(stats.max_rel) if stats.nonzero else None,
        "max_ulp_error": stats.max_ulp,
        "rms_error": stats.rms_error * math.sqrt(pair.old.size / stats.measured),
        "sqnr_db": sqnr if math.isfinite(sqnr) else None,
        "cosine_similarity": max(-1.0, min(stats.cosine, 1.0)) if stats.rms_old and stats.rms_new else None,
        "mean_rel_error": mean_rel_error(stats),
        "bias_ulps": stats.sum_ulps / stats.measured,
        "rtol_to_pass": None if hopeless or stats.from_zero or rtol == math.inf else rtol,
        "atol_to_pass": None
        if hopeless
        else atol
        if atol >= stats.max_abs
        else math.nextafter(atol, math.inf),
    }


def _nonfinite_reason(count: int, old_label: str) -> str:
    return f"{count:,} {'element differs' if count == 1 else 'elements differ'} from {old_label} by a NaN or infinity"


def _worst(pair: ArrayPair, stats: ErrorStats) -> Element:
    known = math.isfinite(stats.worst_allowed) and not stats.nonfinite
    return _element(pair, stats.worst_at, stats.worst_allowed if known else None)


def element_at(pair: ArrayPair, index: tuple[int, ...], allowed: float | None) -> Element:
    """Return the values that a pair has at an index."""
    at = 0
    for place, length in zip(index, pair.old.shape, strict=True):
        at = at * length + place
    return _element(pair, at, allowed)


def _element(pair: ArrayPair, at: int, allowed: float | None = None) -> Element:
    index, rest = [], at
    for length in reversed(pair.old.shape):
        rest, place = divmod(rest, length)
        index.append(place)
    reference = None if pair.reference is None else _value(pair.reference, at)
    return Element(tuple(reversed(index)), _value(pair.old, at), _value(pair.new, at), reference, allowed)


def _value(array: Array, at: int) -> Number:
    value: Number
    if code := _FORMATS.get(array.dtype.name):
        # A bfloat16 is the upper half of a float32.
        (value,) = struct.unpack(code, array.raw(at, at + 1).tobytes().rjust(struct.calcsize(code), b"\0"))
    else:
        value = array.values(at, at + 1).item()
    return value
