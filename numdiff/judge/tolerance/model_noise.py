"""The rule for a recorded tensor whose rounding noise was measured through the whole model. See docs/models.md.

A model has too many values to keep a spread for each, so its noise is four figures for each tensor. The recorder
computes them for runs under random rounding, and the judge computes the same figures for new. Both are against old.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import Array
from numdiff.measure.tiles import SEGMENT
from numdiff.snapshot.manifest import Deviation
from numdiff.text import times

Values = NDArray[Any]

_BLOCK = 1 << 16  # So many values stay in a processor's cache.
_SAMPLE = 4096  # So many values give a median.
# The limits, as multiples of the most that a run scored. The fewer values decide a figure, the more it varies.
_MEAN, _TILE, _LOCAL, _BIAS = 2.0, 3.0, 4.0, 3.0
_FEW = 5.0  # A figure of n values may be higher by this over sqrt(n) of itself, as for a kernel.
# Errors that came through the same weights are related, so this share of their mean may be a bias.
_SHARED = 0.25

_WHAT = {
    "mean": "the mean error",
    "tile": "the mean error in part of it",
    "local": "an element's error",
    "bias": "the change in its magnitude",
}


class Scored(NamedTuple):
    """A tensor's figures against a recorded one."""

    deviation: Deviation
    size: float  # The recorded values' mean magnitude, in the same unit. Zeros would have this mean error.
    elements: int


class Held(NamedTuple):
    """The outcome of holding a tensor to its noise."""

    limits: dict[str, float | bool]
    used: float  # The largest multiple of a limit.
    reason: str | None  # None if it is within every limit.
    too_noisy: bool  # The limits would let half of every value be wrong.


def typical_of(array: Array) -> float:
    """Return the median magnitude of the positive or of the negative values, whichever is less. That is no mask's."""
    stride = array.size // _SAMPLE | 1
    sample = np.concatenate([each[::stride] for (each,) in blocks(array)])
    if not sample.any():  # Few values are not zero, as in the gradient of an embedding.
        sample = np.concatenate([each[each != 0] for (each,) in blocks(array)])
    sample = sample[np.isfinite(sample)]
    sample = np.abs(sample) if np.iscomplexobj(sample) else sample
    halves = (each for each in (sample[sample > 0], -sample[sample < 0]) if len(each))
    return min((float(np.quantile(each, 0.5, method="lower")) for each in halves), default=0.0)


def blocks(*arrays: Array) -> Iterator[tuple[Values, ...]]:
    """Yield the values of equally long arrays, a part at a time, in at least single precision."""
    for start in range(0, arrays[0].size, _BLOCK):
        parts = (each.values(start, start + _BLOCK) for each in arrays)
        yield tuple(each.astype(np.promote_types(each.dtype, np.float32), copy=False) for each in parts)


def score(pairs: Iterable[tuple[Values, ...]], typical: float) -> Scored:
    """Return the figures of blocks of old's and new's values. Those that are not finite count as equal."""
    total = bias = size = tile = local = 0.0
    count = 0
    for old, new in pairs:
        with np.errstate(all="ignore"):
            magnitude = np.abs(old)
            scale = np.maximum(magnitude, typical)
            error, change, share = (
                each / scale for each in (np.abs(new - old), np.abs(new) - magnitude, magnitude)
            )
            if not math.isfinite(error.sum()):
                lost = ~np.isfinite(error)
                error[lost] = change[lost] = share[lost] = 0
            tiles = np.add.reduceat(error, np.arange(0, len(error), SEGMENT))
        total, bias, size = total + float(tiles.sum()), bias + float(change.sum()), size + float(share.sum())
        tile, local = max(tile, float(tiles.max())), max(local, float(error.max()))
        count += len(error)
    return Scored(
        Deviation(total / count, tile / min(count, SEGMENT), local, abs(bias) / count), size / count, count
    )


def limits_of(noise: Deviation, count: int) -> Deviation:
    """Return the limits for a tensor of ``count`` values."""
    few = _FEW / math.sqrt(count)
    return Deviation(
        mean=_MEAN * (1 + few) * noise.mean,
        tile=_TILE * (1 + few) * noise.tile,
        local=_LOCAL * (1 + few) * noise.local,
        bias=_BIAS * noise.bias + (_SHARED + _MEAN * few) * noise.mean,
    )


def hold(scored: Scored, noise: Deviation, slack: float = 0.0) -> Held:
    """Hold new's figures to the limits that old's noise gives. Each value may be off by ``slack`` of itself too."""
    limits = {name: each + slack for name, each in asdict(limits_of(noise, scored.elements)).items()}
    used, name = max(
        (figure / limits[name] if limits[name] else math.inf if figure else 0.0, name)
        for name, figure in asdict(scored.deviation).items()
    )
    beyond = f"is {times(used)} times what rounding explains" if used < math.inf else "cannot be rounding"
    return Held(
        {f"noise_{name}": limit for name, limit in limits.items()},
        used,
        f"{_WHAT[name]} {beyond}" if used > 1 else None,
        limits["mean"] >= scored.size / 2,
    )
