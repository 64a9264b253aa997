"""The rule that needs no tolerance. docs/verdicts.md explains it; ``measure.totals`` defines its terms.

Errors are counted in *steps*: the dtype's spacing, relative to the larger of the value and the scale around
it. A side is tested against the *base* (the reference, or else old), and may be a few times as wrong as its
*peers*: results known to be harmless, which are old itself against a reference, and old's other runs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numdiff.dtypes import DType
from numdiff.measure.totals import Deviation, Totals

# float32 and float64 accumulate in their own precision, so a correct result is many roundings off: up to 10
# in measured long sums, more where terms cancel. TF32 and a stay in float16 cost 1,500 and more. 128 is the
# geometric middle. Narrower types accumulate in float32, so their own spacing is the step.
WIDE_STEP = 128
# The mean error of correct rounding: a quarter of a spacing, which averages 0.72 steps over a binade.
ROUNDING = 0.18
# Shipped fused kernels are up to 3 times less accurate than a float32 composition.
WORSE = 3.0
# Two results that are each rounded 5 times, independently, differ by sqrt(10) roundings.
APART = math.sqrt(10) * ROUNDING
# An error taken from n values varies by about 0.75 / sqrt(n) of itself; this allows two deviations.
FEW = 1.5
# The element limit: 4 steps, and more where all elements are noisy. The largest of 10^9 Laplace errors is
# 21 times their mean, of which the 4 steps cover a third in a kernel near the overall limit.
LOCAL, LOCAL_PER_MEAN = 4.0, 14.0
# In 8 bits or fewer, 4 steps are half the value. Such results are rounded once, so neighbours are 1 apart.
NARROW_LOCAL = 1.25
# Truncation shrinks values by half a spacing, which is between 0.25 and 0.5 steps.
BIAS = 0.22
# A statistic kept in the dtype shifts its whole row by up to half a step, which rows average out.
SHARED_BY_ROW = 0.3
# More than a factor rounded to bfloat16 (2^-8) can shift every value.
DRIFT = 0.005
# Standard deviations of chance that a signed sum is allowed.
CHANCE = 4.0
# Noise that cancels one value to 0 leaves several others roughly wrong; a flush to zero leaves none.
ZEROS_PER_ROUGH, ZEROS_BY_CHANCE = 2, 3


class Errors(NamedTuple):
    """One side's figures against the base."""

    overall: float = 0.0  # The mean error in steps, weighted by each value's share of its scale.
    mean: float = 0.0  # The same, unweighted.
    local: float = 0.0  # The largest error in steps.
    bias: float = 0.0  # The mean signed error in steps, weighted alike; positive is away from 0.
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
    weight: float  # About the number of elements that carry the tensor.
    rows: int
    referenced: bool
    cancelled: bool  # The values are what a cancellation left, so only the size of an error has meaning.


def step(dtype: DType) -> float:
    """The relative error that counts as 1."""
    return dtype.eps * (WIDE_STEP if dtype.bits >= 32 else 1)


def errors(side: Deviation, totals: Totals) -> Errors:
    count, weight = totals.measured or 1, totals.weight or 1
    return Errors(
        side.abs_weighted / weight,
        side.abs_z / count,
        side.max_z,
        side.weighted / weight,
        side.drift / count,
        math.sqrt(side.drift_squared) / count,
        # With no negative value in sight nothing cancelled, so even the smallest values mean something.
        side.zeroed_visible if totals.negative else side.zeroed,
        side.rough,
    )


def worst_of(peers: Sequence[Errors]) -> Errors:
    """Each figure's largest magnitude; all 0 with no peer."""
    return Errors._make(max(map(abs, figures)) for figures in zip(Errors(), *peers, strict=True))


def plain_local_limit(dtype: DType) -> float:
    """The least that any element is allowed, in steps."""
    return LOCAL if dtype.bits > 8 else NARROW_LOCAL


def few_values(setting: Setting) -> float:
    """How much an error may exceed its expectation for being taken from few values."""
    return 1 + FEW / math.sqrt(max(setting.weight, 1))


def tests(side: Errors, peer: Errors, setting: Setting) -> list[Test]:
    """Each test of the rule; the first is the element limit."""
    usual = WORSE * ROUNDING if setting.referenced else APART
    few = few_values(setting)
    overall = Test("overall", side.overall, few * max(usual, WORSE * peer.overall))
    spread = Test("mean", side.mean, few * max(usual, WORSE * peer.mean))
    noisy = (
        LOCAL_PER_MEAN * side.mean if max(overall.share, spread.share) <= 1 and setting.dtype.bits > 8 else 0
    )
    local = Test("local", side.local, max(plain_local_limit(setting.dtype) + noisy, WORSE * peer.local))
    if setting.cancelled:
        return [local, overall, spread]
    return [local, overall, spread, _bias(side, peer, setting), *_small_values(side, peer, setting)]


def _bias(side: Errors, peer: Errors, setting: Setting) -> Test:
    # Towards zero there is no room for a shared factor: truncation looks the same.
    shared = SHARED_BY_ROW / math.sqrt(setting.rows) if side.bias > 0 else 0
    chance = CHANCE * side.overall / math.sqrt(max(setting.weight, 1))
    return Test("bias", side.bias, WORSE * peer.bias + BIAS + shared + chance)


def _small_values(side: Errors, peer: Errors, setting: Setting) -> tuple[Test, Test]:
    usual = max(DRIFT, BIAS * step(setting.dtype), CHANCE * side.drift_chance)
    zeros = WORSE * peer.zeroed + ZEROS_PER_ROUGH * side.rough + ZEROS_BY_CHANCE
    return Test("drift", side.drift, usual + WORSE * peer.drift), Test("zeroed", side.zeroed, zeros)
