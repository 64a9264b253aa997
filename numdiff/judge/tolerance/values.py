"""Measuring and checking the values of array pairs: equal bytes first, then a user's limits or the default rule.

``measure_arrays`` makes one pass over many pairs at once, so that thousands of small tensors reach an engine in one
call. ``check_values`` then judges one pair. The few pairs that need a further pass get it there, as a plain call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from numdiff.arrays import Array, MemorySource
from numdiff.dtypes import DTYPES, DType, decode
from numdiff.errors import DamagedError
from numdiff.judge.tolerance.assessment import ArrayPair, Assessment, RuleResult, accuracies, build_assessment
from numdiff.judge.tolerance.assumed_noise import BIAS, AssumedRule, local_limit, step, varies_wildly
from numdiff.judge.tolerance.explicit_rule import apply_limits, with_limits
from numdiff.judge.tolerance.fills import is_bell_shaped, judge_apart
from numdiff.judge.tolerance.measured_noise import MeasuredRule, NoiseDoesNotFit, with_noise
from numdiff.measure import dispatch
from numdiff.measure.bitwise import all_nan, flipped_zeros, none_finite, same_bytes
from numdiff.measure.stats import ErrorStats, Peaks, StatsRequest
from numdiff.rule import Rule, has_limits
from numdiff.snapshot.integrity import are_trusted_equal
from numdiff.text import counted

Progress = Callable[[int], None]  # It is told each further number of bytes that was read.

_NEAR_LIMIT = 2e-5  # This is twice the relative error that the engines' tests allow.
_DECIDED_EXACTLY = {"rtol", "atol", "ulps", "exact", "outliers"}
# In elements. A larger tensor is read again for the signs of its zeros only if no value changed.
_SEARCHED_FOR_SIGNS = 1 << 18

_NO_RULE = Rule()
_UNFIT_NOISE = "judged by assumed noise, since {} is itself far beyond the noise that was measured"
_ALL_NAN = Assessment("uncovered", reason="all NaN on both sides", gap="failed")
_IDENTICAL = Assessment(
    "identical",
    limit_used=0.0,
    max_abs_error=0.0,
    max_rel_error=0.0,
    max_ulp_error=0,
    rms_error=0.0,
    mean_rel_error=0.0,
    bias_ulps=0.0,
    rtol_to_pass=0.0,
    atol_to_pass=0.0,
)
_TRUSTED = replace(_IDENTICAL, trusted=True)
_NONE_FINITE = replace(_IDENTICAL, proves_nothing=True, notes=("proves nothing: it has no finite value",))


@dataclass(slots=True)
class Measurement:
    """The first pass over one array pair."""

    pair: ArrayPair
    peaks: Peaks  # Lets a further pass skip the parts of a large tensor that cannot matter.
    equal: bool = False  # Old and new have the same bytes.
    trusted: bool = False  # That was taken from their digests, and nothing was read.
    request: StatsRequest | None = None  # It is None if there was no need to compute statistics.
    stats: ErrorStats | DamagedError | None = None

    def measure_again(self, request: StatsRequest) -> ErrorStats:
        """Make a further pass over the values. Raises ``DamagedError`` if they cannot be read."""
        (stats,) = dispatch.measure([request], peaks=self.peaks)
        if isinstance(stats, DamagedError):
            raise stats
        return stats


def assess(pairs: Sequence[ArrayPair], *, progress: Progress | None = None) -> list[Assessment]:
    """Measure and check arrays that are not part of a snapshot, and return an assessment of each pair."""
    return list(map(check_values, measure_arrays(pairs, progress=progress)))


def measure_arrays(pairs: Sequence[ArrayPair], *, progress: Progress | None = None) -> list[Measurement]:
    """Make the first pass over each pair. The bytes that ``progress`` is told add up to those of old and new."""
    advance = _byte_meter(pairs, progress)
    peaks: Peaks = {}
    measurements = [
        Measurement(pair, peaks, equal=True, trusted=True)
        if are_trusted_equal(pair.old, pair.new)
        else _prepare(pair, peaks, advance and partial(advance, index))
        for index, pair in enumerate(pairs)
    ]
    requests = {index: each.request for index, each in enumerate(measurements) if each.request is not None}
    indices = list(requests)
    tell = advance and (lambda number, elements: advance(indices[number], elements))
    for index, stats in zip(
        indices, dispatch.measure(list(requests.values()), advance=tell, peaks=peaks), strict=True
    ):
        measurements[index].stats = stats
    if advance:
        for index, pair in enumerate(pairs):
            advance(index, pair.old.size)
    return measurements


def _prepare(pair: ArrayPair, peaks: Peaks, advance: Callable[[int], None] | None) -> Measurement:
    """Compare the bytes, and work out which statistics the pair's rule needs."""
    try:
        if pair.old.size == 0 or same_bytes(pair.old, pair.new, advance=advance):
            wanted = pair.always_measure and pair.reference is not None and pair.old.size
            return Measurement(pair, peaks, equal=True, request=_request(pair) if wanted else None)
        if pair.repeats:  # A run that changed its dtype says nothing of how much the values vary.
            pair = replace(pair, repeats=tuple(run for run in pair.repeats if run.dtype is pair.old.dtype))
        pair = sorted_if_unordered(pair)
        request, rule = _request(pair), pair.rule or _NO_RULE
        # A type that is only an exponent has no steps to count: its neighbours are a factor of 2 apart.
        if request.dtype.inexact and request.dtype.mantissa == 0 and not has_limits(rule):
            pair = replace(pair, rule=(rule := replace(rule, ulps=1)))
        if _is_explicit(pair, request):
            return Measurement(pair, peaks, request=with_limits(replace(request, local=None), rule))
        if pair.noise and not rule.unordered:
            return Measurement(pair, peaks, request=with_noise(request, pair))
        return Measurement(pair, peaks, request=request)
    except DamagedError as error:
        return Measurement(pair, peaks, stats=error)


def _is_explicit(pair: ArrayPair, request: StatsRequest) -> bool:
    """Return whether the user's limits apply, or the values are integers. Otherwise the default rule applies."""
    return (pair.rule is not None and has_limits(pair.rule)) or not request.dtype.inexact


def check_values(measurement: Measurement) -> Assessment:
    """Hold one measured pair to its rule. If it has fills, they and the other values are held to it apart."""
    pair, request, first = measurement.pair, measurement.request, measurement.stats
    try:
        whole = _check_as_one(measurement)
    except NoiseDoesNotFit:
        found = check_values(measure_arrays([replace(pair, noise=None)])[0])
        return replace(found, notes=(_UNFIT_NOISE.format(pair.old_label), *found.notes))
    if (
        request is None
        or request.noise is not None  # Each element has a scale of its own, so a fill hides nothing.
        or not isinstance(first, ErrorStats)
        or not _fills_could_matter(pair, request, first, whole)
    ):
        return whole
    # Where the reference was put aside, the base is old, which is at most its error further out.
    largest = first.max_base + (first.old.max_abs if first.old else 0)
    try:
        return judge_apart(pair, largest, whole, lambda band: _check_as_one(measure_arrays([band])[0]))
    except DamagedError as error:
        return Assessment("corrupt", reason=str(error))


def _fills_could_matter(pair: ArrayPair, request: StatsRequest, first: ErrorStats, whole: Assessment) -> bool:
    """Return whether there may be fills, a limit depends on other elements, and some change could reach one."""
    if whole.verdict == "corrupt" or not first.measured:
        return False
    explicit, rule = _is_explicit(pair, request), pair.rule or _NO_RULE
    if explicit and rule.min_sqnr is None and rule.mean_rel_error is None:
        return False
    if pair.old.dtype.kind == "complex":  # The statistics are of moduli, and one part alone can be a fill.
        return True
    changed = explicit or pair.reference is not None or first.from_zero or first.max_rel > BIAS * request.step
    return bool(changed) and not is_bell_shaped(first, pair.old.size)


def _check_as_one(measurement: Measurement) -> Assessment:
    """Hold all of a pair's values to its rule together.

    The compiled engines sum in float32, so the NumPy engine decides whatever is within their error of a limit.
    """
    found = _check(measurement)
    if 0 < abs((found.limit_used or 0) - 1) < _NEAR_LIMIT and not found.limits.keys() <= _DECIDED_EXACTLY:
        with dispatch.numpy_only():
            return _check(measure_arrays([measurement.pair])[0])
    return found


def _check(measurement: Measurement) -> Assessment:
    pair, request, first = measurement.pair, measurement.request, measurement.stats
    if measurement.trusted:
        return _TRUSTED
    try:
        if isinstance(first, DamagedError):
            raise first
        if measurement.equal:
            return _check_equal(pair, first)
        assert request is not None and first is not None
        rule = pair.rule or _NO_RULE
        if _is_explicit(pair, request):
            result = _check_limits(measurement, rule, request, first)
        elif request.noise is not None:
            result = MeasuredRule(pair, rule.outliers, measurement.measure_again).apply(request, first)
        else:
            result = AssumedRule(pair, rule.outliers, measurement.measure_again).apply(request, first)
        if first.both_nan == pair.old.size and result.reason is None:
            return _ALL_NAN
        return _with_notes(build_assessment(pair, result, first), pair, first)
    except DamagedError as error:
        return Assessment("corrupt", reason=str(error))


def _with_notes(found: Assessment, pair: ArrayPair, first: ErrorStats) -> Assessment:
    """Note a pass on no finite value, and zeros whose sign changed, which are equal to every statistic."""
    if found.problems:
        return found
    if found.proves_nothing:
        return replace(found, notes=(*found.notes, *_NONE_FINITE.notes))
    both_have_zeros = first.measured > first.nonzero + first.from_zero or pair.old.dtype.kind == "complex"
    searched = both_have_zeros and (pair.old.size <= _SEARCHED_FOR_SIGNS or not first.max_abs)
    if searched and (count := flipped_zeros(pair.old, pair.new)):
        return replace(found, notes=(*found.notes, f"{counted(count, 'zero')} changed sign"))
    return found


def _check_equal(pair: ArrayPair, stats: ErrorStats | None) -> Assessment:
    if none_finite(pair.old):
        return _ALL_NAN if all_nan(pair.old) else _NONE_FINITE
    if stats is None:
        return _IDENTICAL
    old, new = accuracies(stats)
    return replace(_IDENTICAL, old_accuracy=old, new_accuracy=new, reference_used=old is not None)


def _check_limits(
    measurement: Measurement, rule: Rule, request: StatsRequest, first: ErrorStats
) -> RuleResult:
    """Apply a user's limits. Old's noise cannot widen them, but new may match any one of old's runs."""
    result, pair, again = apply_limits(first, rule), measurement.pair, measurement.measure_again
    if result.reason is None:
        return result
    if pair.reference and not (request.dtype.inexact or pair.reference.dtype.inexact or has_limits(rule)):
        true = again(replace(request, old=pair.reference, reference=None))
        if not true.beyond:
            note = f"{counted(first.beyond, 'value')} changed, and it now equals the reference"
            return RuleResult(first, result.limits, 0.0, improved=True, referenced=True, notes=(note,))
    too_noisy = False
    for run in pair.repeats:
        other = apply_limits(again(replace(request, old=run, reference=None)), rule)
        if other.reason is not None or other.stats.nonfinite:
            continue
        between = replace(_request(pair), new=run, reference=None)
        if not (request.dtype.inexact and varies_wildly(between, again(between))):
            return replace(
                other, stats=first, notes=(f"within the limits of another of {pair.old_label}'s runs",)
            )
        too_noisy = True
    return replace(result, reason=None, too_noisy=True) if too_noisy else result


def _request(pair: ArrayPair) -> StatsRequest:
    dtype, unit, normal, local = _precision(pair.old.dtype, pair.new.dtype, pair.old.size)
    # Hardware may flush the subnormals of wider types. Those of float16 are everyday probabilities, and count.
    smallest = normal / 64 if dtype is DTYPES["float16"] else normal
    return StatsRequest(
        pair.old, pair.new, pair.reference, dtype, unit, smallest, max(pair.floor, normal), local
    )


@lru_cache(maxsize=1024)
def _precision(old: DType, new: DType, size: int) -> tuple[DType, float, float, float]:
    """Return the coarser dtype, its step, the larger smallest normal value, and the least limit on an element."""
    floats = [dtype.part for dtype in (old, new) if dtype.inexact]
    coarser = min(floats or [DTYPES["float64"]], key=lambda dtype: dtype.mantissa)
    smallest = 2.0 ** max(dtype.min_exponent for dtype in floats or [coarser])
    return (
        coarser if floats else old,
        step(coarser),
        smallest,
        local_limit(coarser, size),
    )


def sorted_if_unordered(pair: ArrayPair) -> ArrayPair:
    """Return the pair with every array's last axis sorted, if its rule says that their order means nothing."""
    if pair.rule is None or not pair.rule.unordered:
        return pair
    return replace(
        pair,
        old=_sort_rows(pair.old),
        new=_sort_rows(pair.new),
        reference=pair.reference and _sort_rows(pair.reference),
        repeats=tuple(map(_sort_rows, pair.repeats)),
    )


def _sort_rows(array: Array) -> Array:
    """Return a copy in memory with the last axis in ascending order, and every bit pattern kept."""
    if not array.shape or array.size == 0:
        return array
    raw = array.raw(0, array.size)
    order = decode(raw, array.dtype).reshape(-1, array.shape[-1]).argsort(axis=1, kind="stable")
    packed = array.dtype.bits == 4
    items = np.stack([raw & 15, raw >> 4], axis=-1) if packed else raw.view(f"V{array.dtype.bits // 8}")
    data = np.take_along_axis(items.reshape(order.shape), order, axis=1).reshape(-1).view(np.uint8)
    data = (data[::2] | data[1::2] << 4).astype(np.uint8) if packed else data
    return Array(array.dtype, array.shape, MemorySource(data))


def _byte_meter(pairs: Sequence[ArrayPair], progress: Progress | None) -> Callable[[int, int], None] | None:
    """Return a function that reports a pair's finished elements as bytes, and counts no byte twice."""
    if progress is None:
        return None
    left = [pair.old.nbytes + pair.new.nbytes for pair in pairs]

    def advance(index: int, elements: int) -> None:
        pair = pairs[index]
        if done := min(left[index], (elements * (pair.old.dtype.bits + pair.new.dtype.bits) + 15) // 8):
            left[index] -= done
            progress(done)

    return advance
