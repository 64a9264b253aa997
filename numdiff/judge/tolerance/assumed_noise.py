"""The default rule where rounding noise was not measured. docs/verdicts.md explains it.

Errors are taken against the *base*, which is the reference or else old, and counted in *steps*: the dtype's
spacing, relative to the larger of the value and the scale around it. ``measure.stats`` defines the statistics.

New passes if each of its figures is within a limit. The limits come from the dtype, the shape, the base and the
*peers*, which are results known to be harmless: old itself against a reference, and old's other runs. Nothing in
new moves a limit. The constants were fitted to the tuning operators of ``benchmarks/verdicts``.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import le, truediv
from typing import NamedTuple

from numdiff.dtypes import DType
from numdiff.judge.tolerance.assessment import ArrayPair, RuleResult
from numdiff.judge.tolerance.explicit_rule import outliers_note
from numdiff.measure.stats import LOCATION_FIELDS, ROUGH, Z_CAP, ErrorStats, SideStats, StatsRequest
from numdiff.measure.tiles import tiling
from numdiff.text import distinct_figures, figure

# float32 and float64 accumulate in their own precision, so a correct result is many roundings off: up to 10
# in measured long sums, more where terms cancel. TF32 and a stay in float16 cost 1,500 and more. 128 is the
# geometric middle. Narrower types accumulate in float32, so their own spacing is the step.
_WIDE_STEP = 128
# The limits on one element. Results that were rounded once are at most 1 step apart. In 8 bits, 2 steps would
# be half the value; in a wide type, cancellation adds to the error.
_NARROW_LOCAL, _LOCAL, _WIDE_LOCAL = 1.25, 2.0, 4.0
# The allowance for noisy kernels. One that rounds its intermediates to 16 bits can leave a step of the largest
# value in any element. It stops at a quarter of the scale in bfloat16, so that an outlier hides no more.
_MOST_LOCAL = 32.0
# A tensor has a heavy tail if its largest value is so many times what normal values seldom exceed.
_HEAVY = 1.25
# The mean error in the worst tile. A bfloat16 row that is 5% off has 4 steps.
_TILE = 2.5
# The mean error of correct rounding, and the limit on the mean: a few roundings on each side.
_ROUNDING, _MEAN = 0.18, 0.7
# An error taken from n values varies by 0.75 / sqrt(n) of itself; this allows four such deviations.
_FEW = 3.0
# Truncation shrinks values by half a spacing, which is between 0.25 and 0.5 steps, and 0.36 over a binade.
BIAS = 0.25
# Chance adds to a bias: four deviations of a mean of n rounding errors are so many steps over sqrt(n). A statistic
# kept in the dtype shifts its whole row, so n is the number of rows: but only away from zero, as no truncation is.
_BIAS_BY_CHANCE = 0.8
# A factor rounded to bfloat16 shifts every value by up to so much, and chance adds one capped change in sqrt(n).
_DRIFT, _DRIFT_BY_CHANCE = 2.0**-8, 0.125
# In 8 bits, a change of one value is already as large as the cap.
_NARROW_DRIFT, _NARROW_DRIFT_BY_CHANCE = 2.0**-7, 0.375
# Noise takes to zero the values within so many steps of it, and a few more by chance.
_NEAR_ZERO, _ZEROS_BY_CHANCE = 0.5, 3
# New may have so many times a peer's error: twice, with room for chance.
_WORSE = 2.25
# Twice the error is worth a word, even when chance flatters it a little.
_NOTABLY_WORSE = 1.7
# Rounding explains a peer's mean error of up to 16 steps, as ill-conditioned bfloat16 gradients have 6, or a few
# times TF32's error if that is more. It explains 8 times as much in one element.
_MOST_STEPS, _MOST_WIDE, _MOST_IN_ONE = 16, 2.0**-8, 8
# In any dtype, old may be this share of the values from the reference, on average and in one element.
_MOST_INACCURATE = (1 / 4, 1 / 2)
# A run of old may vary less, since a multiple of that becomes the limit.
_MOST_VARIATION = (1 / 24, 1 / 6)

_REASONS = {
    "local": "an element has a relative error of {value} against {base}",
    "tile": "part of a row has a mean relative error of {value} against {base}",
    "overall": "the overall relative error is {value} against {base}",
    "mean": "the mean relative error is {value} against {base}",
    "bias": "the values are biased towards zero, by a relative {value} against {base}",
    "outward_bias": "the values are biased away from zero, by a relative {value} against {base}",
    "drift": "the values moved {direction} zero, on average by a relative {value} against {base}",
    "zeroed": "{value} values that are above zero in {base} became zero or less",
}


class Errors(NamedTuple):
    """One side's figures against the base, or the limits on them. All but the last two are in steps."""

    local: float  # The largest error.
    tile: float  # The mean error in the worst tile.
    overall: (
        float  # The mean weighted towards large values, or the RMS at the tensor's scale if that is less.
    )
    mean: float
    bias: float  # The mean signed error, weighted likewise, if it is towards zero.
    outward_bias: float
    drift: float  # The size of the mean relative change, each capped, so that small values count equally.
    zeroed: (
        float  # Where no value is negative, nothing cancelled, and even the smallest must stay above zero.
    )


def step(dtype: DType) -> float:
    """Return the relative error that counts as one step in this dtype."""
    return dtype.eps * (_WIDE_STEP if dtype.bits >= 32 else 1)


def local_limit(dtype: DType, size: int, crest: float = 0.0) -> float:
    """Return the limit on one of ``size`` elements, the largest of which is ``crest`` times their RMS.

    Without a heavy tail, the crest is taken to be that of normal values, so the limit is known beforehand.
    """
    if dtype.bits != 16:
        return _WIDE_LOCAL if dtype.bits > 16 else _NARROW_LOCAL
    normal = max(math.sqrt(2 * math.log(4 * size)), _LOCAL)
    return min(crest, _MOST_LOCAL) if crest > _HEAVY * normal else normal


def _errors(side: SideStats, request: StatsRequest, stats: ErrorStats) -> Errors:
    count, weight = stats.measured or 1, max(stats.weight, 1)
    bias = side.weighted / weight
    return Errors(
        local=side.max_z,
        tile=side.max_tile,
        overall=min(side.abs_weighted / weight, _at_tensor_scale(side.rms, stats.rms_base, request)),
        mean=side.abs_z / count,
        bias=max(-bias, 0),
        outward_bias=max(bias, 0),
        drift=abs(side.drift) / count,
        zeroed=0 if stats.negative else side.zeroed,
    )


def _at_tensor_scale(error: float, size: float, request: StatsRequest) -> float:
    return error / max(size, request.floor, request.smallest) / request.step


def _limits(request: StatsRequest, stats: ErrorStats, peers: Sequence[Errors]) -> Errors:
    """Return the limit on each figure. Of ``stats``, only what describes the base is read."""
    dtype, size, count = request.dtype, request.old.size, stats.measured or 1
    weight, mean = max(stats.weight, 1), _MEAN * _few(stats)
    # The RMS of the values that are not zero.
    crest = stats.max_base / stats.rms_base * math.sqrt(stats.nonzero / size) if stats.rms_base else 0.0
    chance = math.hypot(_BIAS_BY_CHANCE / math.sqrt(weight), _LOCAL / weight)
    drift, by_chance = (
        (_DRIFT, _DRIFT_BY_CHANCE) if dtype.bits > 8 else (_NARROW_DRIFT, _NARROW_DRIFT_BY_CHANCE)
    )
    limits = Errors(
        local=local_limit(dtype, size, crest),
        tile=_TILE,
        overall=mean,
        mean=mean,
        bias=math.hypot(BIAS, chance),
        outward_bias=math.hypot(BIAS + _BIAS_BY_CHANCE / math.sqrt(tiling(request.old.shape).rows), chance),
        drift=max(drift, by_chance / math.sqrt(count)),
        zeroed=_ZEROS_BY_CHANCE + count * _NEAR_ZERO * request.step,
    )
    if request.floor > max(stats.rms_base, 2.0**dtype.min_exponent):
        # The values are what a cancellation left, so only the size of an error has meaning.
        limits = limits._replace(bias=math.inf, outward_bias=math.inf, drift=math.inf, zeroed=math.inf)
    for peer in peers:
        # Noise of the peer's size has a bias by chance, whatever the peer's own happens to be.
        bias = max(peer.bias, peer.outward_bias, 2 * peer.overall / math.sqrt(weight))
        either_way = peer._replace(bias=bias, outward_bias=bias)
        limits = Errors._make(max(limit, _WORSE * own) for limit, own in zip(limits, either_way, strict=True))
    return limits


def _few(stats: ErrorStats) -> float:
    """Return how far a mean error may exceed its expectation for being taken from few values."""
    return 1 + _FEW / math.sqrt(max(stats.weight, 1))


def _with_room_for(outliers: int, limits: Errors, request: StatsRequest, stats: ErrorStats) -> Errors:
    """Return limits with room for so many more elements, each of which counts as one at the limit ``local``."""
    count, total = stats.measured or 1, outliers * limits.local
    weighted = total / max(stats.weight, 1)
    return Errors(
        local=limits.local,
        tile=limits.tile + total / tiling(request.old.shape).segment,
        overall=limits.overall + weighted,
        mean=limits.mean + total / count,
        bias=limits.bias + weighted,
        outward_bias=limits.outward_bias + weighted,
        drift=limits.drift + outliers * ROUGH / count,
        zeroed=limits.zeroed + outliers,
    )


def _passes(side: Errors, peers: Sequence[Errors], request: StatsRequest, stats: ErrorStats) -> bool:
    return all(map(le, side, _limits(request, stats, peers)))


@dataclass(slots=True)
class AssumedRule:
    """The rule, applied to one pair."""

    pair: ArrayPair
    outliers: int  # So many elements may be beyond the limit on one.
    measure: Callable[[StatsRequest], ErrorStats]  # Makes a further pass over the values.

    def apply(self, request: StatsRequest, first: ErrorStats) -> RuleResult:
        """Judge from ``first``, the statistics of ``request``. Further passes are made only where needed."""
        result = self._judge_finite(request, first)
        fixed = first.nonfinite and self._became_finite(request, first, result)
        return result.became_finite(first.nonfinite) if fixed else result

    def _became_finite(self, request: StatsRequest, first: ErrorStats, result: RuleResult) -> bool:
        """Return whether new has the reference's finite value wherever old and new disagree on NaN or infinity."""
        if request.reference is None or result.reason or result.too_noisy:
            return False
        request = replace(request, old=request.reference, reference=None)
        stats = self.measure(request)
        if stats.nonfinite or stats.measured != first.measured + first.nonfinite:
            return False
        peers = [_errors(first.old, request, first)] if first.old and result.referenced else []
        return _passes(_errors(stats.new, request, stats), peers, request, stats)

    def _judge_finite(self, request: StatsRequest, first: ErrorStats) -> RuleResult:
        """Choose the base. A reference that old does not match is put aside, unless new is rid of old's fault."""
        if first.old is None:
            return self._against_base(request, first, [])
        old, new = _errors(first.old, request, first), _errors(first.new, request, first)
        doubt = _reference_doubt(first.old, request, first, self.pair.old_label)
        if doubt is None:
            result = self._against_base(request, first, [old])
            passed = not (result.reason or result.too_noisy)
            return _with_accuracy(result, old, new, request, first, self.pair.old_label) if passed else result
        if not first.bad_reference and _passes(new, [], request, first):
            return replace(self._against_peers(request, first, []), improved=True)
        request = replace(request, reference=None)
        result = self._against_base(request, self.measure(request), [])
        note = f"judged without the reference, which may compute something else: {doubt}"
        return replace(result, notes=(note, *result.notes))

    def _against_base(self, request: StatsRequest, stats: ErrorStats, peers: list[Errors]) -> RuleResult:
        """Add old's other runs to the peers. One that varies wildly turns a failure into no more than a doubt."""
        harmless = list(peers)
        wild: list[Errors] = []
        for run in self.pair.repeats:
            noise = self.measure(replace(request, new=run))
            (wild if varies_wildly(request, noise) else harmless).append(_errors(noise.new, request, noise))
        result = self._against_peers(request, stats, harmless)
        if not (wild and result.reason):
            return result
        widened = self._against_peers(request, stats, harmless + wild)
        if not widened.reason:
            return replace(result, reason=None, too_noisy=True)
        note = (
            f"it fails even these limits, which {self.pair.old_label}'s variation widened far beyond rounding"
        )
        return replace(widened, notes=(*widened.notes, note))

    def _against_peers(self, request: StatsRequest, stats: ErrorStats, peers: list[Errors]) -> RuleResult:
        """Hold new to the limits, with the outliers that the user allows."""
        limits, side = _limits(request, stats, peers), stats.new
        stats = self._locate(request, stats, limits.local)
        outside = stats.beyond - stats.nonfinite
        excused = outside if outside <= self.outliers else 0
        if self.outliers:
            limits = _with_room_for(self.outliers, limits, request, stats)
        if excused:
            side = self.measure(replace(request, cap=limits.local)).new._replace(max_z=0.0)
        errors = _errors(side, request, stats)
        shares = list(map(truediv, errors, limits))
        used, referenced, reason = max(shares), request.reference is not None, None
        if used > 1:
            worst = shares.index(used)
            name = Errors._fields[worst]
            unit = 1 if name in ("drift", "zeroed") else request.step
            figures = errors[worst] * unit, limits[worst] * unit
            value, limit = map(figure, map(int, figures)) if name == "zeroed" else distinct_figures(*figures)
            base = "the reference" if referenced else self.pair.old_label
            direction = "away from" if side.drift > 0 else "towards"
            said = _REASONS[name].format(value=value, base=base, direction=direction)
            reason = f"{said}, and the limit is {limit}"
        applied = dict(zip(("step", *Errors._fields), (request.step, *limits), strict=True))
        if math.inf in limits:
            applied = {name: limit for name, limit in applied.items() if limit < math.inf}
        if not excused:
            return RuleResult(stats, applied, used, reason, referenced=referenced)
        return RuleResult(
            stats,
            applied | {"outliers": self.outliers},
            max(used, excused / self.outliers),
            reason,
            referenced=referenced,
            notes=(outliers_note(excused, self.outliers),),
            outliers=excused,
        )

    def _locate(self, request: StatsRequest, stats: ErrorStats, limit: float) -> ErrorStats:
        """Count the elements beyond the limit again, if the first pass had another limit."""
        exceeded = stats.new.max_z > limit
        if limit == request.local if exceeded else stats.beyond == stats.nonfinite:
            return stats
        if not exceeded and not stats.nonfinite:
            return stats._replace(beyond=0, box=None)
        located = self.measure(replace(request, local=limit if exceeded else Z_CAP, places_only=True))
        return stats._replace(**{name: getattr(located, name) for name in LOCATION_FIELDS})


def _with_accuracy(
    result: RuleResult, old: Errors, new: Errors, request: StatsRequest, stats: ErrorStats, label: str
) -> RuleResult:
    """Mark a pass as an improvement, or note lost accuracy. It is improved if the change back would not pass clean."""
    assert stats.old is not None
    notably = _NOTABLY_WORSE * _few(stats)
    if stats.new.rms < stats.old.rms and (
        old.overall > notably * max(new.overall, _ROUNDING) or not _passes(old, [new], request, stats)
    ):
        return replace(result, improved=True)
    was, now = (figure(side.overall * request.step) for side in (old, new))
    if new.overall > notably * max(old.overall, _ROUNDING):
        note = f"less accurate, within the limit: a relative error of {now}, where {label} has {was}"
    elif _is_inaccurate(old, stats):
        note = f"{label} has itself a relative error of {was} against the reference, which loosens the limits"
    else:
        return result
    return replace(result, notes=(*result.notes, note))


def _is_inaccurate(old: Errors, stats: ErrorStats) -> bool:
    """Return whether old is so far from the reference that it loosens the limits severalfold."""
    return old.overall > _WORSE * _MEAN * _few(stats)


def _reference_doubt(side: SideStats, request: StatsRequest, stats: ErrorStats, label: str) -> str | None:
    """Return why old's distance from the reference is not rounding, or None if it may be.

    A reference that computes something other than old would excuse any error in new.
    """
    if stats.bad_reference:
        return "it is not finite where both results are"
    mean, local = _distance(side, request, stats)
    most_mean, most_local = _most_rounding(request, stats, _MOST_INACCURATE)
    if mean > most_mean:
        return f"{label} is further from it than rounding explains"
    if local > most_local:
        return f"some of {label}'s elements are further from it than rounding explains"
    # Of random signs, three quarters agree only among few values.
    steady = abs(side.weighted) > side.abs_weighted * max(0.75, 4 / math.sqrt(max(stats.weight, 1)))
    if steady and _is_inaccurate(_errors(side, request, stats), stats):
        return f"{label} differs from it by a steady factor"
    return None


def varies_wildly(request: StatsRequest, noise: ErrorStats) -> bool:
    """Return whether another run of old varies by more than rounding explains.

    ``noise`` has that run in new's place. Against a reference, as much error as old's first run has is no variation.
    """
    run = _distance(noise.new, request, noise)
    first = _distance(noise.old, request, noise) if noise.old else (0.0, 0.0)
    most = _most_rounding(request, noise, _MOST_VARIATION)
    return run[0] > most[0] + first[0] or run[1] > most[1] + first[1]


def _distance(side: SideStats, request: StatsRequest, stats: ErrorStats) -> tuple[float, float]:
    """Return a peer's mean and largest errors, in steps."""
    errors = _errors(side, request, stats)
    return max(errors.overall, errors.mean), errors.local


def _most_rounding(
    request: StatsRequest, stats: ErrorStats, shares: tuple[float, float]
) -> tuple[float, float]:
    """Return the largest mean and single errors that rounding explains, in steps, and within shares of the values."""
    mean = min(max(_MOST_STEPS * request.step, _MOST_WIDE), shares[0])
    local = min(_MOST_IN_ONE * mean, shares[1])
    return max(mean / request.step, _MEAN * _few(stats)), max(local / request.step, _WIDE_LOCAL)
