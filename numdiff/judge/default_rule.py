"""The rule that needs no tolerance. docs/verdicts.md explains it; ``measure.totals`` defines its terms.

Errors are counted in *steps*: the dtype's spacing, relative to the larger of the value and the scale around
it. A side is tested against the *base* (the reference, or else old), and may be a few times as wrong as its
*peers*: results known to be harmless, which are old itself against a reference, and old's other runs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numdiff.dtypes import DType
from numdiff.judge.row_sizes import has_outliers
from numdiff.measure.stats import ROUGH, ErrorStats, SideStats, StatsRequest
from numdiff.measure.tiles import tiling

# float32 and float64 accumulate in their own precision, so a correct result is many roundings off: up to 10
# in measured long sums, more where terms cancel. TF32 and a stay in float16 cost 1,500 and more. 128 is the
# geometric middle. Narrower types accumulate in float32, so their own spacing is the step.
WIDE_STEP = 128
# The mean error of correct rounding, whose spacing averages 0.72 steps over a binade.
ROUNDING = 0.18
# Shipped fused kernels are up to 3 times less accurate than a float32 composition.
WORSE = 3.0
# The limits on the mean error that need no peer to excuse them. Unweighted, correct rounding gives 0.11
# steps and flash attention's gradients reach 0.37.
OVERALL, MEAN = WORSE * ROUNDING, 0.42
# Without a reference, old's own error is part of the distance.
UNREFERENCED = 1.3
# A result that is a quarter wrong is of no use, so from there on a peer excuses only twice its own error.
GROSS = 0.25
# An error taken from n values varies by 0.75 / sqrt(n) of itself; this allows four such deviations.
FEW = 3.0
# The least that one element is allowed, in steps. Results that were rounded once are at most 1 step apart.
# In 8 bits, 2 steps would be half the value; in a wide type, cancellation adds to the error.
NARROW_LOCAL, LOCAL, WIDE_LOCAL = 1.25, 2.0, 4.0
# Noise is everywhere and a fault is somewhere. The share of values that changed tells how noisy a kernel is,
# whatever a fault does to a few, and the largest of n errors with an exponential tail grows as ln(n).
TAIL = 2.0
# Against a reference, each further share of 0.1 that a side itself changed adds 0.04 steps to its mean error,
# which is at least 0.12 for correct rounding.
STEPS_PER_SHARE, LEAST_ROUNDING = 0.4, 0.12
# Truncation shrinks values by half a spacing, which is between 0.25 and 0.5 steps.
BIAS = 0.14
# A statistic kept in the dtype shifts its whole row by up to half a step, which rows average out.
SHARED_BY_ROW = 0.3
# Standard deviations of chance that a signed sum is allowed.
CHANCE = 4.0
# The most that a factor rounded to bfloat16 can shift every value.
DRIFT = 2.0**-8
# Noise that cancels one value to 0 leaves several others roughly wrong; a flush to zero leaves none.
ZEROS_PER_ROUGH, ZEROS_BY_CHANCE = 8, 3
# One more rounding of an intermediate changes a quarter of the values or more, and another order of float32 sums few.
REROUNDED = 0.2
# Where intermediates cancel, flash attention on peaked rows reached 1.5 steps of the tensor's largest value,
# 1 step of its RMS, and a drift of 2%.
PEAK, RMS, CANCELLED_DRIFT = 1.75, 1.25, 2.0**-5
# Less change than this, in values of full size, is no noise. A small value that then moves by over ``ROUGH`` is
# a stray, unless it is float8's next value, or within a few hundredths of a step of the tensor's RMS, as
# the tail of another formula for the same function is.
NOT_ONE_VALUE, STRAY_ULPS, STRAY = 0.25, 3, 2.0**-4


class Errors(NamedTuple):
    """One side's figures against the base; errors are in steps."""

    weighted: float = 0.0  # The mean error, weighted by each value's share of its scale.
    mean: float = 0.0  # The same, unweighted.
    local: float = 0.0  # The largest error.
    rms: float = 0.0  # At the scale of the whole tensor's RMS.
    peak: float = 0.0  # The largest error, at the scale of the tensor's largest value.
    bias: float = 0.0  # The mean signed error, weighted as above; positive is away from 0.
    drift: float = 0.0  # The mean signed relative change, each capped, so that small values count equally.
    drift_chance: float = 0.0  # Its standard deviation, were the signs random.
    zeroed: int = 0
    rough: int = 0

    @property
    def overall(self) -> float:
        """Too little precision shows at both scales. An error in small values alone is ``mean``'s to find."""
        return min(self.weighted, self.rms)


class Test(NamedTuple):
    name: str
    value: float
    limit: float

    @property
    def share(self) -> float:
        return abs(self.value) / self.limit


class Setting(NamedTuple):
    """What the limits depend on, besides the peers."""

    job: StatsRequest
    totals: ErrorStats
    rows: int
    root: float  # Of about the number of elements that carry the tensor.
    few: float  # How much an error may exceed its expectation for being taken from few values.
    changed: float  # The share of those elements in which old and new differ.
    residue: bool  # The values are what a cancellation left, so only the size of an error has meaning.


def step(dtype: DType) -> float:
    """The relative error that counts as 1."""
    return dtype.eps * (WIDE_STEP if dtype.bits >= 32 else 1)


def plain_local_limit(dtype: DType) -> float:
    """The least that any element is allowed, in steps."""
    return WIDE_LOCAL if dtype.bits >= 32 else LOCAL if dtype.bits > 8 else NARROW_LOCAL


def setting(job: StatsRequest, totals: ErrorStats) -> Setting:
    weight = max(totals.weight, 1)
    root, rows = math.sqrt(weight), tiling(job.old.shape).rows
    residue = job.floor > max(totals.rms_base, 2.0**job.dtype.min_exponent)
    return Setting(job, totals, rows, root, 1 + FEW / root, totals.changed / weight, residue)


def errors(side: SideStats, job: StatsRequest, totals: ErrorStats) -> Errors:
    count, weight, least = totals.measured or 1, totals.weight or 1, max(job.floor, job.smallest)
    return Errors(
        side.abs_weighted / weight,
        side.abs_z / count,
        side.max_z,
        side.rms / max(totals.rms_base, least) / job.step,
        side.max_abs / max(totals.max_base, least) / job.step,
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


def tests(side: Errors, peer: Errors, setting: Setting, *, local: float | None = None) -> list[Test]:
    """Each test of the rule; the first is the limit on one element, which ``local`` sets if noise is no excuse."""
    if (
        local is None
        and may_cancel(side, setting)
        and passes(coarse := _at_tensor_scale(side, peer, setting))
    ):
        return coarse
    apart = UNREFERENCED if setting.job.reference is None else 1
    chance = OVERALL * (setting.few - 1)
    found = [
        Test("local", side.local, local or max(_local_limit(side, setting), WORSE * peer.local)),
        Test("overall", side.overall, _allowed(apart * (OVERALL + chance), peer.overall, setting)),
        Test("mean", side.mean, _allowed(apart * (MEAN + chance), peer.mean, setting)),
    ]
    if setting.residue:
        return found
    # A rounded intermediate that saturates, as tanh does, loses the values within its noise of zero.
    drift = max(DRIFT, setting.job.step * max(2 * BIAS, _noise(side, setting) / ROUGH))
    found += _bias(side, peer, setting), *_small_values(side, peer, drift)
    unseen = found[0].share <= 1 and _only_small_values_changed(setting)
    return [*found, _strays(side, peer)] if unseen else found


def passes(found: list[Test]) -> bool:
    return all(test.share <= 1 for test in found)


def may_cancel(side: Errors, setting: Setting) -> bool:
    """Whether an element is past its limit, and rounded intermediates that cancelled may be why."""
    job, totals = setting.job, setting.totals
    if setting.changed <= REROUNDED or side.local <= _local_limit(side, setting):
        return False
    if not totals.negative or setting.rows == 1 or job.dtype.bits <= 8:
        return False
    if job.dtype.bits >= 32 and totals.old and totals.old.max_z <= ROUNDING:
        return False  # Old had no more precision than new, so it would show the cancellation too.
    return not has_outliers(job.reference or job.old, totals)


def _noise(side: Errors, setting: Setting) -> float:
    """The share of values that this side's rounded intermediates changed. Only 16-bit types have such."""
    if setting.job.dtype.bits != 16:
        return 0.0
    if setting.job.reference is None:
        return setting.changed
    return min(setting.changed, max(side.weighted - LEAST_ROUNDING, 0) / STEPS_PER_SHARE)


def _local_limit(side: Errors, setting: Setting) -> float:
    tail = TAIL * _noise(side, setting) * math.log(setting.totals.measured or 1)
    return max(plain_local_limit(setting.job.dtype), tail)


def _allowed(usual: float, peer: float, setting: Setting) -> float:
    # A peer's error that is large is seldom so by luck, so few values add less to it.
    return max(usual, min(WORSE * math.sqrt(setting.few) * peer, max(GROSS / setting.job.step, 2 * peer)))


def _at_tensor_scale(side: Errors, peer: Errors, setting: Setting) -> list[Test]:
    """Where rounded intermediates cancel, a result is small but its error is that of the largest values."""
    return [
        Test("peak", side.peak, max(PEAK, WORSE * peer.peak)),
        Test("rms", side.rms, _allowed(RMS * setting.few, peer.rms, setting)),
        *(() if setting.residue else _small_values(side, peer, CANCELLED_DRIFT)),
    ]


def _bias(side: Errors, peer: Errors, setting: Setting) -> Test:
    size = abs(side.bias)
    # A kernel that rounds intermediates may round a common factor too. Truncation has no other error.
    rounded = max(side.weighted - size, 0) / 2
    # Towards zero there is no room for a row's factor: truncation looks the same.
    shared = SHARED_BY_ROW / math.sqrt(setting.rows) if side.bias > 0 else 0
    unsigned = math.sqrt(max(side.weighted**2 - size**2, 0))
    chance = CHANCE * max(unsigned, ROUNDING, side.weighted / setting.root) / setting.root
    usual = math.hypot(BIAS + rounded + shared, chance)
    # A long sum in its own precision absorbs small terms, so there a bias is an error like any other.
    absorbed = WORSE * peer.bias if setting.job.dtype.bits >= 32 else 0
    return Test("bias", side.bias, max(usual + peer.bias, absorbed))


def _small_values(side: Errors, peer: Errors, drift: float) -> tuple[Test, Test]:
    zeros = ZEROS_BY_CHANCE + ZEROS_PER_ROUGH * side.rough + WORSE * peer.zeroed
    return (
        Test("drift", side.drift, max(drift, CHANCE * side.drift_chance) + WORSE * peer.drift),
        Test("zeroed", side.zeroed, zeros),
    )


def _only_small_values_changed(setting: Setting) -> bool:
    """Noise would have changed some value of full size too."""
    job, totals = setting.job, setting.totals
    if totals.changed >= NOT_ONE_VALUE or totals.max_ulp < STRAY_ULPS:
        return False
    return totals.max_abs > STRAY * job.step * totals.rms_base


def _strays(side: Errors, peer: Errors) -> Test:
    return Test("strays", max(side.rough + side.zeroed - peer.rough - peer.zeroed, 0), 0.5)
