"""Finding the fills in a tensor, such as a mask of -1e9 or a sentinel, and judging the other values without them.

Errors are measured against the size of the values around them, so a fill would excuse any error beside it. A tensor
with fills is cut by magnitude into bands, and each band is judged as if the others were not there. The bands come
from the base alone, so nothing in new moves them.

Some correct results look like small values beside a modest fill. Such an edge is *doubtful*: the values below it
get a second look, and a failure there counts unless rounding explains it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from numdiff.arrays import Array
from numdiff.dtypes import DType
from numdiff.judge.tolerance.assessment import ArrayPair, Assessment, element_at
from numdiff.measure.magnitudes import Band, Histogram, has_nan, histogram, histogram_of
from numdiff.measure.stats import ErrorStats
from numdiff.snapshot.manifest import Summary
from numdiff.snapshot.summary import summarise

# A fill is at least so many times the median of the values below it. The largest of a million normal values is
# 7 times their median, and a gap of this factor beneath it is what marks a lone sentinel.
_FAR = 8
# Values near 0 are spread evenly, so chance leaves n of them below a gap of a factor c once in c^n tensors.
_ODDS = 2.0**12
# Without such a gap, a fill shows as a crowd: at least so many values within a quarter of each other, which is
# room for a score that was added to it, and so many times as many as there are in the octave beneath.
_CROWD, _CROWD_WIDTH = 8, 1.25
# Results have crowds of their own below this: probabilities near 1, and the gradient of a loss at its targets.
_LEAST = 2.0
# The zeros of an identity matrix, or of a tone's spectrum, are computed as noise of up to 32 float32 epsilons of
# the large values. A usual mask is 1e4 or more, and a smaller fill beside such values is doubtful.
_RESIDUE, _SURELY_A_FILL = 2.0**-18, 2.0**13
# True values below this share of the large ones are float64's own residue: some thousands of its steps.
ZERO_IN_FLOAT64 = 1e-12
# A small probability is the exponential of a rounded logarithm, which costs up to 8 epsilons down to 1e-14.
_EXPONENTIAL, _MOST_EXPONENTIAL = 8, 1 / 8
# Normal values have an RMS of 1.9 times their geometric mean, a largest value of 2 to 7 times the RMS, and half of
# the greatest weight. A fill raises the first ratio, unless it is rare and raises the second, or is nearly all.
_MOST_SPREAD, _CRESTS, _MOST_WEIGHT = 2.25, (2, 7), 0.625
# A larger tensor is counted in full only if a sample of so many runs, of so many values, leaves room for a fill.
_SMALL, _RUNS, _RUN = 1 << 14, 64, 32

_WHOLE_FIGURES = (
    "max_abs_error",
    "max_abs",
    "max_rel_error",
    "max_ulp_error",
    "rtol_to_pass",
    "atol_to_pass",
)
_UNDECIDED = (
    "the values below {:.2g} in size differ, and may be real values beside a fill or rounding residue"
)
_TO_DECIDE = "give a rule with an atol for the small values, or a float64 reference if there is none"


class _Doubt(NamedTuple):
    """An edge with either a fill or a result's own large values above it."""

    level: float
    beneath: float  # The largest magnitude below it.
    like_identity: (
        bool  # The values above it are small and uneven, and those below are the size of their rounding.
    )


class _Fills(NamedTuple):
    """What the magnitudes of a tensor say of its fills."""

    edges: Sequence[float] = ()  # The magnitudes at which bands of fills begin.
    doubts: Sequence[_Doubt] = ()
    only_zeros: bool = False  # Nothing else lies below the first edge.


def is_bell_shaped(stats: ErrorStats, size: int) -> bool:
    """Return whether a first pass shows values that are spread as normal ones are, and so have no fills."""
    count = stats.nonzero
    if not count or not 0 < stats.rms_old < math.inf:
        return False
    rms = stats.rms_old * math.sqrt(size / count)
    # An exponent is its logarithm rounded down, by a half on average.
    spread = math.log2(rms) - (stats.old_exponents / count + 0.5)
    return (
        spread <= math.log2(_MOST_SPREAD)
        and _CRESTS[0] <= stats.max_base / rms <= _CRESTS[1]
        and stats.weight <= _MOST_WEIGHT * count
    )


def judge_apart(
    pair: ArrayPair, largest: float, whole: Assessment, judge: Callable[[ArrayPair], Assessment]
) -> Assessment:
    """Return ``whole`` if the base has no fills, and otherwise what ``judge`` makes of its bands.

    The base is the reference if ``whole`` used it, and else old. ``largest`` bounds its finite magnitudes.
    """
    base = pair.reference if pair.reference and whole.reference_used else pair.old
    if not all(has_nan(each.dtype) for each in (pair.old, pair.new, pair.reference or base)):
        return whole
    dtype = min(pair.old.dtype.part, pair.new.dtype.part, key=lambda each: each.max)
    edges, doubts, only_zeros = _find_fills(base, largest, dtype)
    if not edges and not doubts:
        return whole

    def judge_bands(cuts: Sequence[float]) -> list[Assessment]:
        parts, rule = [], pair.rule and replace(pair.rule, unordered=False)  # The rows are sorted already.
        for low, high in zip([0.0, *cuts], [*cuts, math.inf], strict=True):
            view = Band(base, low, high, dtype.max).of
            band = replace(
                pair.with_arrays(view(pair.old), view(pair.new)),
                reference=pair.reference and view(pair.reference),
                repeats=tuple(map(view, pair.repeats)),
                rule=rule,
                # The zeros of an additive mask have no scale of their own, and are added to values of about 1.
                floor=max(pair.floor, 1.0) if only_zeros and not low else pair.floor,
            )
            parts.append(judge(band))
            if rule and parts[-1].outliers:  # The bands share one allowance.
                rule = replace(rule, outliers=rule.outliers - parts[-1].outliers)
        return parts

    found = _join(pair, whole, judge_bands(edges), edges[0]) if edges else whole
    for doubt in doubts:
        if found.verdict not in ("close", "improved"):
            break
        if doubt.like_identity and base is not pair.reference:
            continue
        cuts = sorted([*edges, doubt.level])
        parts = judge_bands(cuts)
        small = parts[cuts.index(doubt.level)]
        if small.verdict in ("corrupt", "uncovered") and small.gap != "failed":
            return _join(pair, whole, parts, cuts[0])
        if not small.problems or _is_rounded_exponential(small, doubt, dtype):
            continue
        if base is not pair.reference:
            reason = _UNDECIDED.format(doubt.level)
            found = replace(found, verdict="uncovered", reason=reason, gap="inconclusive", advice=_TO_DECIDE)
        elif small.reference_used:  # Old matches the reference there, which residue would not.
            return _join(pair, whole, parts, cuts[0])
    return found


def _is_rounded_exponential(small: Assessment, doubt: _Doubt, dtype: DType) -> bool:
    """Return whether the small values may be probabilities, and changed no more than their logarithms' rounding."""
    most = min(_EXPONENTIAL * dtype.eps, _MOST_EXPONENTIAL) * doubt.beneath
    return doubt.level < _LEAST and (small.max_abs_error or 0) <= most


def summary_without_fills(array: Array, largest: float) -> Summary | None:
    """Return a summary of the values that are no fills, or None if the array has no fills."""
    edges = _find_fills(array, largest, array.dtype.part).edges if has_nan(array.dtype) else []
    return summarise(Band(array, 0.0, edges[0], math.inf).of(array)) if edges else None


def _find_fills(base: Array, largest: float, dtype: DType) -> _Fills:
    """Count the base's magnitudes, unless a sample rules fills out, and find the edges among them."""
    if base.size <= _SMALL:
        found = histogram_of(base, [(0, base.size)])
    elif _may_have_fills(base, largest):
        found = histogram(base)
    else:
        return _Fills()
    places = _standing_apart(found)
    return _sort_edges(found, places, dtype, base.dtype.part.bits == 64) if places else _Fills()


def _may_have_fills(base: Array, largest: float) -> bool:
    """Look at a sample. Fills are in it beside other values, or are far above all of it, or are all of it."""
    stride = (base.size // _RUNS - _RUN) | 1  # An odd stride does not fall in step with the rows.
    sample = histogram_of(base, [(at * stride, at * stride + _RUN) for at in range(_RUNS)])
    if not sample.levels.size:
        return True
    least, most = sample.levels[[0, -1]].tolist()
    return least >= _LEAST or least == most or largest > _FAR / 2 * most or bool(_standing_apart(sample))


def _standing_apart(found: Histogram) -> list[int]:
    """Return the places of the levels that begin a crowd or follow a gap, and are far above the values below."""
    levels, counts, zeros = found
    if not levels.size:
        return []
    upto = counts.cumsum()
    below = upto - counts
    with np.errstate(over="ignore"):
        crowd = upto[levels.searchsorted(levels * _CROWD_WIDTH) - 1] - below
        apart = crowd >= _CROWD * np.maximum(below - below[levels.searchsorted(levels / 2)], 1)
        gap = levels[1:] / levels[:-1]
        apart[1:] |= (gap >= _FAR) & (gap ** below[1:] >= _ODDS)
    # Below the first level there can only be zeros, which stand for values of about 1.
    apart[0] = zeros and levels[0] >= _FAR and (apart[0] or levels.size == 1)
    places: list[int] = apart.nonzero()[0].tolist()
    return [at for at in places if not at or levels[at] / _FAR >= levels[upto.searchsorted(below[at] / 2)]]


def _sort_edges(found: Histogram, places: list[int], dtype: DType, in_float64: bool) -> _Fills:
    """Tell the sure edges from the doubtful ones, in a tensor of results of this dtype."""
    levels: list[float] = found.levels.tolist()
    edges: list[float] = []
    doubts: list[_Doubt] = []
    for place in places:
        level, beneath = levels[place], levels[place - 1]
        if edges and level < 2 * edges[-1]:
            continue
        residue = level < _SURELY_A_FILL and beneath < _RESIDUE * level
        # In 32 bits or more, results do not crowd into a single level as they do in 16.
        even = dtype.bits >= 32 and level == levels[-1]
        if not residue and (level >= _LEAST or even):
            edges.append(level)
        elif level >= 2 * beneath and not (in_float64 and beneath <= ZERO_IN_FLOAT64 * level):
            doubts.append(_Doubt(level, beneath, residue and level < _LEAST and place < len(levels) - 1))
    # A small fill is about the largest value. A gap lower down is a distribution's thin tail, or comes from equal rows.
    top = max((level for level in levels if not edges or level < edges[0]), default=levels[0])
    doubts = [doubt for doubt in doubts if doubt.level >= _LEAST or 2 * doubt.level > top]
    return _Fills(edges, doubts, places[0] == 0)


def _join(pair: ArrayPair, whole: Assessment, parts: Sequence[Assessment], fills_from: float) -> Assessment:
    """Return one assessment for all the bands. Its relative figures are the worst band's, or else the lowest's."""
    if damaged := [part for part in parts if part.verdict == "corrupt"]:
        return damaged[0]
    if not (parts := [part for part in parts if part.gap != "failed"]):  # Old and new are NaN all over those.
        return whole
    if whole.verdict == "identical":
        return replace(whole, old_accuracy=parts[0].old_accuracy, new_accuracy=parts[0].new_accuracy)
    shown = worst = max(parts, key=_severity)
    if not worst.problems and not worst.gap:
        improved = any(part.verdict == "improved" for part in parts)
        shown = replace(
            parts[0],
            verdict="improved" if improved else "close",
            limits=parts[0].limits or whole.limits,
            limit_used=worst.limit_used,
            proves_nothing=whole.proves_nothing,
        )
    regions = [part.region for part in parts if part.region]
    note = f"values of about {fills_from:.2g} or more were judged apart from the far smaller ones, as a mask's would be"
    return replace(
        shown,
        problems=tuple(sorted({problem for part in parts for problem in part.problems})),
        notes=tuple(dict.fromkeys([*(text for part in parts for text in part.notes), note])),
        # A complex element can fail in two bands.
        exceeding=min(sum(part.exceeding for part in parts), pair.old.size),
        nonfinite=min(sum(part.nonfinite for part in parts), whole.nonfinite or pair.old.size),
        region=tuple((min(axis)[0], max(stop for _, stop in axis)) for axis in zip(*regions, strict=True))
        or None,
        worst=shown.worst and element_at(pair, shown.worst.index, shown.worst.allowed),
        fills_from=fills_from,
        **{name: getattr(whole, name) for name in _WHOLE_FIGURES},
    )


def _severity(part: Assessment) -> tuple[bool, bool, bool, float]:
    used = math.inf if part.limit_used is None else part.limit_used
    return "nonfinite" in part.problems, bool(part.problems), part.gap is not None, used
