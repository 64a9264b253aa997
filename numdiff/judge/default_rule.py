"""The rule that needs no tolerance. docs/verdicts.md explains it; ``measure.totals`` defines its terms.

Errors are counted in *steps*: the dtype's spacing, relative to the larger of the value and the scale around
it. A side is tested against the *base* (the reference, or else old), and may be a few times as wrong as its
*peers*: results known to be harmless, which are old itself against a reference, and old's other runs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numdiff.dtypes import DType
from numdiff.judge.row_sizes import is_graded
from numdiff.measure.tiles import tiling
from numdiff.measure.totals import ROUGH, Deviation, Job, Totals

# float32 and float64 accumulate in their own precision, so a correct result is many roundings off: up to 10
# in measured long sums, more where terms cancel. TF32 and a stay in float16 cost 1,500 and more. 128 is the
# geometric middle. Narrower types accumulate in float32, so their own spacing is the step.
WIDE_STEP = 128
# The error of correct rounding, whose spacing averages 0.72 steps over a binade: its mean, and its RMS.
ROUNDING, ROUNDING_RMS = 0.18, 0.21
# Shipped fused kernels are up to 3 times less accurate than a float32 composition.
WORSE = 3.0
# Without a reference: the distance from a result at that limit to one that was rounded three times.
APART = ROUNDING * math.sqrt(WORSE**2 + 3)
# A result that is a quarter wrong is of no use, so from there on a peer excuses only twice its own error.
GROSS = 0.25
# An error taken from n values varies by 0.75 / sqrt(n) of itself; this allows four such deviations.
FEW = 3.0
# The limit on one element, in steps: flash attention showed up to 2 on well-scaled inputs.
LOCAL = 3.5
# In 8 bits or fewer, that is half the value. Such results are rounded once, so neighbours are 1 apart.
NARROW_LOCAL = 1.25
# The largest of n errors with an exponential tail is ln(n) times their mean; rows differ by this much more.
TAIL = 4.0
# One more rounding of an intermediate changes a third of the values, and another order of float32 sums few.
CHANGED = 0.25
# Where intermediates cancel, the worst errors measured were 1.3 steps of the tensor's largest value.
PEAK = 1.5
# An outlier must excuse no error elsewhere. So unless the rows are graded, that allowance ends at 64 steps of
# the typical scale, and there is none if the tensor's RMS is over 3 times that scale.
CREST, EVEN = 64, 3
# An element this many times past the plain limit, yet within the peak limit, lies where terms cancelled: too
# little precision would spread evenly. Flash attention on peaked rows then had up to twice the usual RMS limit.
CONCENTRATED, CONCENTRATED_RMS = 4, 2
# Truncation shrinks values by half a spacing, which is between 0.25 and 0.5 steps.
BIAS = 0.22
# A statistic kept in the dtype shifts its whole row by up to half a step, which rows average out.
SHARED_BY_ROW = 0.3
# The most that a factor rounded to bfloat16 can shift every value.
DRIFT = 2.0**-8
# Standard deviations of chance that a signed sum is allowed.
CHANCE = 4.0
# Noise that cancels one value to 0 leaves several others roughly wrong; a flush to zero leaves none.
ZEROS_PER_ROUGH, ZEROS_BY_CHANCE = 2, 3


class Errors(NamedTuple):
    """One side's figures against the base; errors are in steps."""

    overall: float = 0.0  # The mean error, weighted by each value's share of its scale.
    mean: float = 0.0  # The same, unweighted.
    local: float = 0.0  # The largest error.
    rms: float = 0.0  # At the scale of the whole tensor's RMS.
    largest: float = 0.0  # The largest error, not in steps.
    bias: float = 0.0  # The mean signed error, weighted as ``overall`` is; positive is away from 0.
    drift: float = 0.0  # The mean signed relative change, each capped, so that small values count equally.
    drift_chance: float = 0.0  # Its standard deviation, were the signs random.
    zeroed: int = 0
    rough: int = 0


class Test(NamedTuple):
    name: str
    value: float
    limit: float

    @property
    def share(self) -> float:
        return abs(self.value) / self.limit


class Setting(NamedTuple):
    """What the limits depend on, besides the peers."""

    dtype: DType
    size: int
    rows: int
    root: float  # Of about the number of elements that carry the tensor.
    peak: float  # The largest value, as far as it excuses errors in small ones.
    referenced: bool
    signed: bool
    rerounded: bool  # So many values changed that intermediates must be rounded in other places.
    graded: bool  # Rerounded, with errors that are large for their tiles, in rows of all sizes.
    cancelled: bool  # The values are what a cancellation left, so only the size of an error has meaning.

    @property
    def usual(self) -> float:
        """The mean error that needs no peer to excuse it."""
        return WORSE * ROUNDING if self.referenced else APART

    @property
    def few(self) -> float:
        """How much an error may exceed its expectation for being taken from few values."""
        return 1 + FEW / self.root


def step(dtype: DType) -> float:
    """The relative error that counts as 1."""
    return dtype.eps * (WIDE_STEP if dtype.bits >= 32 else 1)


def plain_local_limit(dtype: DType) -> float:
    """The least that any element is allowed, in steps."""
    return LOCAL if dtype.bits > 8 else NARROW_LOCAL


def setting(job: Job, totals: Totals) -> Setting:
    rows = tiling(job.old.shape).rows
    rerounded = (
        totals.changed > CHANGED * totals.weight and job.dtype.bits > 8 and not _old_is_clean(job, totals)
    )
    graded = rerounded and _is_contested(job, totals) and is_graded(job.reference or job.old)
    return Setting(
        job.dtype,
        totals.measured or 1,
        rows,
        math.sqrt(max(totals.weight, 1)),
        peak=0.0 if not rerounded or rows == 1 else totals.max_base if graded else _usual_peak(totals),
        referenced=job.reference is not None,
        signed=totals.negative > 0,
        rerounded=rerounded,
        graded=graded,
        cancelled=job.floor > totals.rms_base,
    )


def _old_is_clean(job: Job, totals: Totals) -> bool:
    """In a wide type old had no more precision than new, so it would show any cancellation too."""
    return job.dtype.bits >= 32 and totals.old is not None and totals.old.max_z <= ROUNDING


def _is_contested(job: Job, totals: Totals) -> bool:
    """Whether some error is large for its tile, while old and new are near at the tensor's scale."""
    local = max(totals.new.max_z, totals.old.max_z if totals.old else 0)
    return local > LOCAL and totals.max_abs <= WORSE * PEAK * job.step * totals.max_base


def _usual_peak(totals: Totals) -> float:
    typical: float = 2 ** (totals.sum_exponents / (totals.normal or 1) + 0.5)  # The scales' geometric mean.
    return min(totals.max_base, CREST / PEAK * typical) if totals.rms_base <= EVEN * typical else 0.0


def errors(side: Deviation, job: Job, totals: Totals) -> Errors:
    count, weight = totals.measured or 1, totals.weight or 1
    return Errors(
        side.abs_weighted / weight,
        side.abs_z / count,
        side.max_z,
        side.rms / max(totals.rms_base, job.smallest) / job.step,
        side.max_abs,
        side.weighted / weight,
        side.drift / count,
        math.sqrt(side.drift_squared) / count,
        # With no negative value in sight nothing cancelled, so even the smallest values mean something.
        side.zeroed_visible if totals.negative else side.zeroed,
        side.rough,
    )


def worst_of(peers: Sequence[Errors]) -> Errors:
    """Each figure's largest magnitude; all 0 with no peer."""
    return Errors._make(map(max, zip(Errors(), *(map(abs, peer) for peer in peers), strict=True)))


def tests(side: Errors, peer: Errors, setting: Setting) -> list[Test]:
    """Each test of the rule; the first is the limit on one element."""
    found = _at_tile_scale(side, peer, setting)
    coarse = _at_tensor_scale(side, peer, setting, found)
    if setting.cancelled:
        return coarse or found
    bias = _bias(side, peer, setting, coarse=bool(coarse))
    drift, zeroed = _small_values(side, peer, setting)
    if coarse and setting.graded and setting.signed:  # Old's smallest rows may be nothing but noise.
        return [*coarse, bias, zeroed] if setting.referenced else [*coarse, bias]
    return [*(coarse or found), bias, drift, zeroed]


def _allowed(usual: float, peer: float, setting: Setting) -> float:
    # A peer's error that is large is seldom so by luck, so few values add less to it.
    excused = min(WORSE * math.sqrt(setting.few) * peer, max(GROSS / step(setting.dtype), 2 * peer))
    return max(setting.few * usual, excused)


def _at_tile_scale(side: Errors, peer: Errors, setting: Setting) -> list[Test]:
    overall = Test("overall", side.overall, _allowed(setting.usual, peer.overall, setting))
    mean = Test("mean", side.mean, _allowed(setting.usual, peer.mean, setting))
    sound = overall.share <= 1 and mean.share <= 1
    noise = side.mean * (1 - abs(side.bias) / side.overall) if sound and side.overall else 0.0
    tail = TAIL * math.log(setting.size) * noise if setting.dtype.bits > 8 else 0.0
    return [
        Test("local", side.local, max(plain_local_limit(setting.dtype), tail, WORSE * peer.local)),
        overall,
        mean,
    ]


def _at_tensor_scale(side: Errors, peer: Errors, setting: Setting, fine: list[Test]) -> list[Test] | None:
    """Where rounded intermediates cancel, a result is small but its error is that of the largest values.

    These tests replace the ``fine`` ones, if those object and these do not.
    """
    if not setting.peak or (not setting.graded and all(test.share <= 1 for test in fine)):
        return None
    unit = step(setting.dtype)
    excused = WORSE * peer.largest / setting.peak / unit if setting.graded else 0.0
    peak = Test("peak", side.largest / setting.peak / unit, max(PEAK, excused))
    slack = CONCENTRATED_RMS if side.local > CONCENTRATED * LOCAL else 1
    rms = Test("rms", side.rms, _allowed(slack * setting.usual * ROUNDING_RMS / ROUNDING, peer.rms, setting))
    rest = fine[1:] if not setting.graded and all(test.share <= 1 for test in fine[1:]) else [rms]
    return [peak, *rest] if all(test.share <= 1 for test in (peak, *rest)) else None


def _bias(side: Errors, peer: Errors, setting: Setting, *, coarse: bool) -> Test:
    # Towards zero there is no room for a shared factor: truncation looks the same.
    shared = SHARED_BY_ROW / math.sqrt(setting.rows) if side.bias > 0 else 0
    unsigned = math.sqrt(max(side.overall**2 - side.bias**2, 0))
    chance = CHANCE * max(unsigned, ROUNDING, side.overall / setting.root) / setting.root
    # The errors of a row that cancelled can all have one sign, and a few such rows outweigh the others.
    cancelling = CHANCE * side.local / setting.rows if coarse and side.local > CONCENTRATED * LOCAL else 0
    # Among few values a peer's bias is only noise, and counts as its other errors do.
    excused = peer.bias * (1 + (WORSE - 1) / setting.root)
    return Test("bias", side.bias, excused + math.hypot(BIAS + shared, chance, cancelling))


def _small_values(side: Errors, peer: Errors, setting: Setting) -> tuple[Test, Test]:
    # A rounded intermediate that saturates, as tanh does, loses values within the element limit of zero.
    lost = LOCAL * step(setting.dtype) if setting.rerounded else 0.0
    drift = max(DRIFT, lost, BIAS * step(setting.dtype), CHANCE * side.drift_chance) + WORSE * peer.drift
    zeros = WORSE * peer.zeroed + ZEROS_PER_ROUGH * side.rough + ZEROS_BY_CHANCE
    saturated = setting.size * lost / ROUGH if setting.signed else 0
    return Test("drift", side.drift, drift), Test("zeroed", side.zeroed, int(zeros + saturated))
