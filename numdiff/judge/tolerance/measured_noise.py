"""The default rule where capture measured the rounding noise. docs/verdicts.md explains it.

Errors are taken against the reference. An error's *share* is its size over that element's *spread*: its range in
runs of the plain PyTorch code under coarse random rounding. In a mean, a share counts as at most 1.5, so that a few
large errors do not drown a small one that is everywhere.

New passes if each of its figures is within a limit. The limits come from what further such runs scored, and from the
*peers*, which are old and its other runs. Nothing in new moves a limit. The constants were chosen on the tuning
operators of ``benchmarks/verdicts`` and the generated chains of ``benchmarks/chains``.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from numdiff.judge.tolerance.assessment import ArrayPair, RuleResult
from numdiff.judge.tolerance.explicit_rule import outliers_note
from numdiff.measure.stats import LOCATION_FIELDS, Z_CAP, ErrorStats, SideStats, StatsRequest
from numdiff.snapshot.manifest import SHARE_CAP, Noise
from numdiff.text import times

# Past ``SHARE_CAP``, an element may have jumped at a kink: so many times as far and as often as in the runs, and a
# few more.
_JUMPS, _MORE_JUMPS = 1.25, 3
# The limits on the mean share, of the tensor and of its worst tile, as multiples of what the runs scored.
_MEAN, _TILE = 1.3, 1.8
# What they count as having scored at least. The plain code may be exact where other correct code rounds.
_LEAST_MEAN, _LEAST_TILE = 0.06, 0.12
_MOST_TILE = 0.9  # A row that is wholly beyond its spread fails, whatever the runs scored.
_FEW = 5.0  # A mean of n shares may be higher by this over sqrt(n) of itself.
# The limit on the bias: so many of the runs' standard deviations, or that of chance over sqrt(n), or the least.
# The bias of ordinary rounding, or a peer's, comes on top.
_BIAS_DEVIATIONS, _BIAS_BY_CHANCE, _LEAST_BIAS = 2.5, 0.4, 0.01
_WORSE = 2.0  # New may have so many times a peer's error.
_MOST_IN_A_PEER = (
    3.0  # A peer that is so many times past the limits is not the code whose noise was measured.
)
# So many times as accurate or as inaccurate as old is worth a word. In float32 and float64, the order of a sum alone
# changes the error severalfold.
_NOTABLY, _NOTABLY_IF_WIDE = 2.0, 16.0
_ONE_SIDED = 0.75  # If this share of the error has one sign, it is a bias and no rounding to nearest.

_WHAT = {
    "local": "an element's error is",
    "jumps": "{count:,} elements are off by more than their noise, which is",
    "tile": "the mean error in part of a row is",
    "mean": "the mean error is",
    "bias": "the bias {direction} zero is",
}


class NoiseDoesNotFit(Exception):
    """Old or one of its runs is far beyond the noise, which therefore says nothing of this kernel."""


class Shares(NamedTuple):
    """One side's figures against the reference, or the limits on them."""

    local: float  # The largest share.
    jumps: float  # The number of elements whose share is above ``SHARE_CAP``.
    largest_jump: float  # The largest absolute error among those.
    tile: float  # The mean share in the worst tile.
    mean: float
    bias: float  # The size of the mean share, signed away from zero.


def with_noise(request: StatsRequest, pair: ArrayPair) -> StatsRequest:
    """Return the request for this rule's statistics."""
    assert pair.noise is not None
    (spread, figures), reference = pair.noise, request.reference or request.old
    return replace(
        request, reference=reference, noise=spread, step=figures.unit, cap=SHARE_CAP, local=SHARE_CAP
    )


def _shares(side: SideStats, stats: ErrorStats) -> Shares:
    count = stats.measured or 1
    return Shares(
        side.max_z,
        side.capped,
        side.max_capped,
        side.max_tile,
        side.abs_z / count,
        abs(side.weighted) / count,
    )


def _limits(noise: Noise, count: int, peers: Sequence[Shares]) -> Shares:
    """Return the limits for a tensor of ``count`` finite values."""
    root = math.sqrt(count or 1)
    peer = Shares._make(map(max, zip(Shares(0, 0, 0, 0, 0, 0), *peers, strict=True)))
    mean = _MEAN * max(noise.mean, _LEAST_MEAN) * (1 + _FEW / root)
    return Shares(
        local=max(SHARE_CAP, _WORSE * peer.local),
        jumps=_JUMPS * max(noise.jumps, peer.jumps) + _MORE_JUMPS,
        largest_jump=_JUMPS * max(noise.largest_jump, peer.largest_jump),
        tile=max(min(_TILE * max(noise.tile, _LEAST_TILE), _MOST_TILE), mean, _WORSE * peer.tile),
        mean=max(mean, _WORSE * peer.mean),
        bias=max(_BIAS_DEVIATIONS * noise.bias, _BIAS_BY_CHANCE / root, _LEAST_BIAS)
        + max(noise.real_bias, peer.bias),
    )


def _worst(found: Shares, limits: Shares) -> tuple[float, str]:
    """Return the largest multiple of a limit that a side uses, with the name of that check.

    Elements pass if all are within the limit on one, or if those beyond ``SHARE_CAP`` can be jumps at a kink.
    """
    local = (found.local / limits.local, "local")
    far = (found.largest_jump / limits.largest_jump if limits.largest_jump else math.inf, "local")
    as_jumps = max(far, (found.jumps / limits.jumps, "jumps"))
    means = ((getattr(found, name) / getattr(limits, name), name) for name in ("tile", "mean", "bias"))
    return max(min(local, as_jumps) if found.jumps else local, *means)


@dataclass(slots=True)
class MeasuredRule:
    """The rule, applied to one pair."""

    pair: ArrayPair
    outliers: int  # So many elements may be beyond the limit on one.
    measure: Callable[[StatsRequest], ErrorStats]  # Makes a further pass over the values.

    def apply(self, request: StatsRequest, first: ErrorStats) -> RuleResult:
        """Judge from ``first``, the statistics of ``request``. Raises ``NoiseDoesNotFit``."""
        assert first.old is not None
        if first.bad_reference:
            raise NoiseDoesNotFit
        runs = (self.measure(replace(request, new=run)) for run in self.pair.repeats)
        peers = [_shares(first.old, first), *(_shares(stats.new, stats) for stats in runs)]
        alone = self._limits(first, [])
        if any(_worst(peer, alone)[0] > _MOST_IN_A_PEER for peer in peers):
            fixed = self._against(request, first, [])
            if fixed.reason or first.nonfinite:
                raise NoiseDoesNotFit
            return replace(fixed, improved=True)
        result = self._against(request, first, peers)
        if result.reason:
            return result
        if first.nonfinite and self._became_finite(request, first, peers):
            return result.became_finite(first.nonfinite)
        return _with_accuracy(result, first, request, self.pair.old_label) if self.pair.reference else result

    def _limits(self, stats: ErrorStats, peers: Sequence[Shares]) -> Shares:
        assert self.pair.noise is not None
        return _limits(self.pair.noise.figures, stats.measured, peers)

    def _against(self, request: StatsRequest, stats: ErrorStats, peers: Sequence[Shares]) -> RuleResult:
        """Hold new to the limits, with the outliers that the user allows."""
        found, limits = _shares(stats.new, stats), self._limits(stats, peers)
        if limits.local != request.local and stats.beyond > stats.nonfinite:
            local = limits.local if found.local > limits.local else Z_CAP
            located = self.measure(replace(request, local=local, places_only=True))
            stats = stats._replace(**{name: getattr(located, name) for name in LOCATION_FIELDS})
        outside = stats.beyond - stats.nonfinite
        excused = outside if outside <= self.outliers else 0
        if self.outliers:
            room = self.outliers / (stats.measured or 1)
            limits = limits._replace(tile=math.inf, mean=limits.mean + room, bias=limits.bias + room)
        used, name = _worst(found._replace(local=limits.local) if excused else found, limits)
        what = _WHAT[name].format(
            count=found.jumps, direction="away from" if stats.new.weighted > 0 else "towards"
        )
        return RuleResult(
            stats,
            {f"noise_{name}": limit for name, limit in zip(Shares._fields, limits, strict=True)},
            used,
            f"{what} {times(used)} times what rounding explains" if used > 1 else None,
            referenced=True,
            notes=(outliers_note(excused, self.outliers),) if excused else (),
            outliers=excused,
            measured=True,
        )

    def _became_finite(self, request: StatsRequest, first: ErrorStats, peers: Sequence[Shares]) -> bool:
        """Return whether new has the reference's finite value wherever old and new disagree on NaN or infinity."""
        assert request.reference is not None
        stats = self.measure(replace(request, old=request.reference))
        if stats.nonfinite or stats.measured != first.measured + first.nonfinite:
            return False
        return _worst(_shares(stats.new, stats), self._limits(stats, peers))[0] <= 1


def _with_accuracy(result: RuleResult, stats: ErrorStats, request: StatsRequest, label: str) -> RuleResult:
    """Mark a pass as an improvement, or warn that it lost accuracy or gained a bias.

    The noise is that of the plain code. A fused kernel is far more accurate, and can lose much within the noise.
    """
    assert stats.old is not None
    old, new = _shares(stats.old, stats), _shares(stats.new, stats)
    few, wide = _FEW / math.sqrt(stats.measured or 1), request.dtype.bits >= 32
    notably = (_NOTABLY_IF_WIDE if wide else _NOTABLY) * (1 + few)
    if request.dtype.bits >= 64:  # The reference is then no more accurate than the results.
        return result
    if wide and max(stats.old.rms, stats.new.rms) < _NOTABLY_IF_WIDE * request.dtype.eps * stats.rms_base:
        return result
    if old.mean > notably * new.mean and stats.old.rms > stats.new.rms:
        return replace(result, improved=True)
    if (
        not wide
        and stats.new.weighted < 0
        and new.bias > max((_ONE_SIDED + few) * new.mean, notably * old.bias)
    ):
        said = f"its errors are nearly all towards zero, as those of truncation are, and {label}'s are not"
    elif new.mean > notably * old.mean:
        much = f"with {new.mean / old.mean:.2g} times its error" if old.mean else "which is exact"
        said = f"it is less accurate than {label}, {much}"
    else:
        return result
    return replace(result, warnings=(f"within the rounding noise of the plain code, but {said}",))
