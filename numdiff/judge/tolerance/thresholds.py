"""The limits of the default rule. docs/verdicts.md explains them, and ``measure.stats`` defines their terms.

Errors are counted in *steps*: the dtype's spacing, relative to the larger of the value and the scale around
it. A side is tested against the *base* (the reference, or else old), and may be a few times as wrong as its
*peers*: results known to be harmless, which are old itself against a reference, and old's other runs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numdiff.dtypes import DType
from numdiff.judge.tolerance.tile_samples import has_outliers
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


class ErrorMetrics(NamedTuple):
    """One side's statistics against the base, normalised so that limits can apply. Errors are in steps."""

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
        """The error that shows at both scales, as lost precision does. ``mean`` finds an error in small values
        alone.
        """
        return min(self.weighted, self.rms)


class Check(NamedTuple):
    """One value, and the limit that it is held to."""

    name: str
    value: float
    limit: float

    @property
    def share(self) -> float:
        return abs(self.value) / self.limit


class RuleContext(NamedTuple):
    """Holds what the limits depend on, besides the peers."""

    request: StatsRequest
    stats: ErrorStats
    rows: int
    root: float  # Of about the number of elements that carry the tensor.
    few: float  # How much an error may exceed its expectation for being taken from few values.
    changed: float  # The share of those elements in which old and new differ.
    residue: bool  # The values are what a cancellation left, so only the size of an error has meaning.


def step(dtype: DType) -> float:
    """Return the relative error that counts as one step in this dtype."""
    return dtype.eps * (WIDE_STEP if dtype.bits >= 32 else 1)


def plain_local_limit(dtype: DType) -> float:
    """Return the least error that any element is allowed, in steps."""
    return WIDE_LOCAL if dtype.bits >= 32 else LOCAL if dtype.bits > 8 else NARROW_LOCAL


def rule_context(request: StatsRequest, stats: ErrorStats) -> RuleContext:
    """Derive the context of the limits from one pass."""
    weight = max(stats.weight, 1)
    root, rows = math.sqrt(weight), tiling(request.old.shape).rows
    residue = request.floor > max(stats.rms_base, 2.0**request.dtype.min_exponent)
    return RuleContext(request, stats, rows, root, 1 + FEW / root, stats.changed / weight, residue)


def error_metrics(side: SideStats, request: StatsRequest, stats: ErrorStats) -> ErrorMetrics:
    """Normalise one side's statistics."""
    count, weight, least = stats.measured or 1, stats.weight or 1, max(request.floor, request.smallest)
    return ErrorMetrics(
        side.abs_weighted / weight,
        side.abs_z / count,
        side.max_z,
        side.rms / max(stats.rms_base, least) / request.step,
        side.max_abs / max(stats.max_base, least) / request.step,
        side.weighted / weight,
        side.drift / count,
        math.sqrt(side.drift_squared) / count,
        # With no negative value in sight nothing cancelled, so even the smallest values mean something.
        side.zeroed_visible if stats.negative else side.zeroed,
        side.rough,
    )


def worst_of(peers: Sequence[ErrorMetrics]) -> ErrorMetrics:
    """Return the largest magnitude of each metric among the peers, or zeros if there is no peer."""
    return ErrorMetrics._make(map(max, zip(ErrorMetrics(), *(map(abs, peer) for peer in peers), strict=True)))


def checks(side: ErrorMetrics, peer: ErrorMetrics, context: RuleContext) -> list[Check]:
    """Return each check of the rule, at the tensor's scale if it passes as a cancellation, and else locally."""
    found = local_checks(side, peer, context)
    # Cancellation leaves its errors in small values. It does not explain too much noise in the large ones.
    noisy_throughout = side.weighted < side.rms and found[1].share > 1
    if noisy_throughout or not may_cancel(side, context):
        return found
    return coarse if passes(coarse := _at_tensor_scale(side, peer, context)) else found


def local_checks(
    side: ErrorMetrics, peer: ErrorMetrics, context: RuleContext, *, local: float | None = None
) -> list[Check]:
    """Return the checks at each value's own scale.

    The first is the limit on one element, which ``local`` replaces if it is given. The second is ``overall``.
    """
    apart = UNREFERENCED if context.request.reference is None else 1
    chance = OVERALL * (context.few - 1)
    found = [
        Check("local", side.local, local or max(_local_limit(side, context), WORSE * peer.local)),
        Check("overall", side.overall, _allowed(apart * (OVERALL + chance), peer.overall, context)),
        Check("mean", side.mean, _allowed(apart * (MEAN + chance), peer.mean, context)),
    ]
    if context.residue:
        return found
    # A rounded intermediate that saturates, as tanh does, loses the values within its noise of zero.
    drift = max(DRIFT, context.request.step * max(2 * BIAS, _noise(side, context) / ROUGH))
    found += _bias(side, peer, context), *_small_values(side, peer, drift)
    unseen = found[0].share <= 1 and _only_small_values_changed(context)
    return [*found, _strays(side, peer)] if unseen else found


def passes(found: list[Check]) -> bool:
    """Return whether every check is within its limit."""
    return all(check.share <= 1 for check in found)


def may_cancel(side: ErrorMetrics, context: RuleContext) -> bool:
    """Return whether an element is past its limit, and rounded intermediates that cancelled may be the cause."""
    request, stats = context.request, context.stats
    if context.changed <= REROUNDED or side.local <= _local_limit(side, context):
        return False
    if not stats.negative or context.rows == 1 or request.dtype.bits <= 8:
        return False
    if request.dtype.bits >= 32 and stats.old and stats.old.max_z <= ROUNDING:
        return False  # Old had no more precision than new, so it would show the cancellation too.
    return not has_outliers(request.reference or request.old, stats)


def _noise(side: ErrorMetrics, context: RuleContext) -> float:
    """Return the share of values that this side's rounded intermediates changed. Only 16-bit types have any."""
    if context.request.dtype.bits != 16:
        return 0.0
    if context.request.reference is None:
        return context.changed
    return min(context.changed, max(side.weighted - LEAST_ROUNDING, 0) / STEPS_PER_SHARE)


def _local_limit(side: ErrorMetrics, context: RuleContext) -> float:
    tail = TAIL * _noise(side, context) * math.log(context.stats.measured or 1)
    return max(plain_local_limit(context.request.dtype), tail)


def _allowed(usual: float, peer: float, context: RuleContext) -> float:
    # A peer's error that is large is seldom so by luck, so few values add less to it.
    return max(usual, min(WORSE * math.sqrt(context.few) * peer, max(GROSS / context.request.step, 2 * peer)))


def _at_tensor_scale(side: ErrorMetrics, peer: ErrorMetrics, context: RuleContext) -> list[Check]:
    """Return the checks for a result whose terms cancelled, so that it is small but has the error of the largest
    values. That is an excuse already, so no peer widens ``peak`` or ``rms``.
    """
    return [
        Check("peak", side.peak, PEAK),
        Check("rms", side.rms, RMS * context.few),
        *(() if context.residue else _small_values(side, peer, CANCELLED_DRIFT)),
    ]


def _bias(side: ErrorMetrics, peer: ErrorMetrics, context: RuleContext) -> Check:
    size = abs(side.bias)
    # A kernel that rounds intermediates may round a common factor too. Truncation has no other error.
    rounded = max(side.weighted - size, 0) / 2
    # Towards zero there is no room for a row's factor: truncation looks the same.
    shared = SHARED_BY_ROW / math.sqrt(context.rows) if side.bias > 0 else 0
    unsigned = math.sqrt(max(side.weighted**2 - size**2, 0))
    chance = CHANCE * max(unsigned, ROUNDING, side.weighted / context.root) / context.root
    usual = math.hypot(BIAS + rounded + shared, chance)
    # A long sum in its own precision absorbs small terms, so there a bias is an error like any other.
    absorbed = WORSE * peer.bias if context.request.dtype.bits >= 32 else 0
    return Check("bias", side.bias, max(usual + peer.bias, absorbed))


def _small_values(side: ErrorMetrics, peer: ErrorMetrics, drift: float) -> tuple[Check, Check]:
    """Return the checks on small values. What a peer has may be shared, or multiplied, but not both."""
    drift = max(drift, CHANCE * side.drift_chance)
    zeros = ZEROS_BY_CHANCE + ZEROS_PER_ROUGH * side.rough
    return (
        Check("drift", side.drift, max(drift + peer.drift, WORSE * peer.drift)),
        Check("zeroed", side.zeroed, float(max(zeros + peer.zeroed, WORSE * peer.zeroed))),
    )


def _only_small_values_changed(context: RuleContext) -> bool:
    """Return whether only small values changed. Noise would have changed some value of full size too."""
    request, stats = context.request, context.stats
    if stats.changed >= NOT_ONE_VALUE or stats.max_ulp < STRAY_ULPS:
        return False
    return stats.max_abs > STRAY * request.step * stats.rms_base


def _strays(side: ErrorMetrics, peer: ErrorMetrics) -> Check:
    return Check("strays", max(side.rough + side.zeroed - peer.rough - peer.zeroed, 0), 0.5)
