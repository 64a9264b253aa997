"""The rule that needs no tolerance. docs/verdicts.md explains it; ``measure.totals`` defines its terms.

Errors are counted in *steps*: the dtype's spacing, relative to the larger of the value and the scale around
it. A side is tested against the *base* (the reference, or else old), and may be a few times as wrong as its
*peers*: results known to be harmless, which are old itself against a reference, and old's other runs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numdiff.dtypes import DType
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
# Without a reference: one result at that limit against another, of two roundings more than the fewest.
APART = ROUNDING * math.sqrt(WORSE**2 + 3)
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
# Where intermediates cancel, the worst errors measured were one step of the tensor's largest value. That value
# counts only up to 64 times the typical scale, so that an outlier excuses no error elsewhere.
PEAK, CREST = 1.5, 64
# Nor does it count where outlier rows make the tensor's RMS more than this many times the typical scale.
EVEN = 3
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
    peak: float = 0.0  # The largest error, at the scale of the tensor's largest value but for outliers.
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
    referenced: bool
    signed: bool
    rerounded: bool  # So many values changed that intermediates must be rounded in other places.
    cancelled: bool  # The values are what a cancellation left, so only the size of an error has meaning.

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
    return Setting(
        job.dtype,
        totals.measured or 1,
        tiling(job.old.shape).rows,
        math.sqrt(max(totals.weight, 1)),
        referenced=job.reference is not None,
        signed=totals.negative > 0,
        rerounded=totals.changed > CHANGED * totals.weight and job.dtype.bits > 8,
        cancelled=job.floor > totals.rms_base,
    )


def errors(side: Deviation, job: Job, totals: Totals) -> Errors:
    count, weight = totals.measured or 1, totals.weight or 1
    typical = 2 ** (totals.sum_exponents / (totals.normal or 1) + 0.5)  # The scales' geometric mean.
    peak = min(totals.max_base, CREST / PEAK * typical) if totals.rms_base <= EVEN * typical else 0.0
    return Errors(
        side.abs_weighted / weight,
        side.abs_z / count,
        side.max_z,
        side.rms / max(totals.rms_base, job.smallest) / job.step,
        side.max_abs / max(peak, job.smallest) / job.step,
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
    sizes = _sizes(side, peer, setting)
    return (
        sizes
        if setting.cancelled
        else [*sizes, _bias(side, peer, setting), *_small_values(side, peer, setting)]
    )


def _sizes(side: Errors, peer: Errors, setting: Setting) -> list[Test]:
    usual = WORSE * ROUNDING if setting.referenced else APART
    overall = Test("overall", side.overall, setting.few * max(usual, WORSE * peer.overall))
    mean = Test("mean", side.mean, setting.few * max(usual, WORSE * peer.mean))
    sound = overall.share <= 1 and mean.share <= 1
    noise = side.mean * (1 - abs(side.bias) / side.overall) if sound and side.overall else 0.0
    tail = TAIL * math.log(setting.size) * noise if setting.dtype.bits > 8 else 0.0
    local = Test("local", side.local, max(plain_local_limit(setting.dtype), tail, WORSE * peer.local))
    if setting.rerounded and setting.rows > 1 and side.peak <= PEAK and (local.share > 1 or not sound):
        # Where rounded intermediates cancel, a result is small and its error is not: it is as large as that of
        # the tensor's largest values. Such a kernel is judged at the whole tensor's scale.
        rms = Test("rms", side.rms, setting.few * max(usual * ROUNDING_RMS / ROUNDING, WORSE * peer.rms))
        if sound or rms.share <= 1:
            return [Test("peak", side.peak, PEAK), *([overall, mean] if sound else [rms])]
    return [local, overall, mean]


def _bias(side: Errors, peer: Errors, setting: Setting) -> Test:
    # Towards zero there is no room for a shared factor: truncation looks the same.
    shared = SHARED_BY_ROW / math.sqrt(setting.rows) if side.bias > 0 else 0
    unsigned = math.sqrt(max(side.overall**2 - side.bias**2, 0))
    chance = CHANCE * max(unsigned, ROUNDING, side.overall / setting.root) / setting.root
    return Test("bias", side.bias, _excused(peer.bias, setting) + math.hypot(BIAS + shared, chance))


def _excused(bias: float, setting: Setting) -> float:
    """A peer's bias; among few values it is only noise, and counts as a peer's error does."""
    return bias * (1 + (WORSE - 1) / setting.root)


def _small_values(side: Errors, peer: Errors, setting: Setting) -> tuple[Test, Test]:
    # A rounded intermediate that saturates, as tanh does, loses values within the element limit of zero.
    lost = LOCAL * step(setting.dtype) if setting.rerounded else 0.0
    drift = max(DRIFT, lost, BIAS * step(setting.dtype), CHANCE * side.drift_chance) + WORSE * peer.drift
    zeros = WORSE * peer.zeroed + ZEROS_PER_ROUGH * side.rough + ZEROS_BY_CHANCE
    saturated = setting.size * lost / ROUGH if setting.signed else 0
    return Test("drift", side.drift, drift), Test("zeroed", side.zeroed, int(zeros + saturated))
