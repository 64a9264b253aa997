"""Two refinements of the default rule for 16-bit types: an isolated error, and an offset that a row shares.

Noise excuses the worst element only if it lies among errors like its own.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from numdiff.arrays import Array, Bytes, Floats
from numdiff.dtypes import DTYPES
from numdiff.judge.tolerance import tile_samples
from numdiff.judge.tolerance.thresholds import (
    CHANCE,
    LOCAL,
    MEAN,
    NARROW_LOCAL,
    PEAK,
    REROUNDED,
    WORSE,
    ErrorMetrics,
    RuleContext,
)
from numdiff.measure.stats import StatsRequest
from numdiff.measure.tiles import mask_value, tiling

# One rounding is at most half a step, and float32's own error adds little to that.
_ROUNDED_ONCE = 0.55
# Another order of float32 sums changes fewer of the 16-bit values than this.
_REORDERED = 0.02
# So many values of full size show a second rounding, if there was one, and so many a row's factor.
_ENOUGH, _ENOUGH_IN_A_ROW = 64, 8
# A log-sum-exp kept in 16 bits scales its row by up to so many steps.
_ROW_FACTOR = 4.0
# A row's factor stands out if it is so many times the rest of its error, and the error of any row near it.
_STANDS_OUT = 4


def isolated_error_limit(side: ErrorMetrics, peer: ErrorMetrics, context: RuleContext) -> float | None:
    """Return a tighter limit on one element if the worst one's tile has no noise, or its row is off by a factor."""
    request, stats = context.request, context.stats
    # Without a reference, noise that both sides share is unseen.
    plain = LOCAL if request.reference is None else NARROW_LOCAL
    if (
        request.dtype.bits != 16
        or side.local <= plain
        or stats.nonfinite
        or not tile_samples.can_read(request)
    ):
        return None
    (old, new, base, scale), own = tile_samples.sample_around(request, stats.worst_at)
    weights, others = base / scale, np.arange(len(base)) != own
    of_old, of_new = np.abs(old - base) / scale / request.step, (new - base) / scale / request.step
    near, worst = weights[others] ** 2, np.abs(of_new[own]).argmax()
    if near.sum() < _ENOUGH or np.unique(base[others]).size <= len(base):
        return None  # A value that is broadcast along its row counts once.
    if of_old[own, worst] > max(side.local / WORSE, of_old[others].max()):
        return None  # Old stands out there too, so the terms cancelled beyond what float32 holds.
    if request.reference is None:
        quiet = near[(new != old)[others]].sum() < _REORDERED * near.sum()
    else:
        quiet = np.abs(of_new[others]).max() <= _ROUNDED_ONCE
    if quiet:
        # A scatter rounds often only where many terms meet. Old shows whether the kernel has such places.
        in_places = of_old[others].max() <= _ROUNDED_ONCE < peer.local
        in_row = of_old[own].max() > max(side.local / WORSE, 2 * of_old[others].max())
        if in_places or in_row:
            return None
        return LOCAL if _is_rerounded(np.abs(of_new[own])) else plain
    # Among noise, cancellation can scale a whole row, though only within the rounding of the largest values.
    return _ROW_FACTOR if side.peak > PEAK and _is_scaled(of_new, weights, own) else None


def _is_rerounded(errors: Floats) -> bool:
    """Return whether a row's worst error is the tail of a few more roundings: neither alone nor the row's usual
    error.
    """
    return bool(np.count_nonzero(errors > _ROUNDED_ONCE) > 1 and errors.mean() < errors.max() / _STANDS_OUT)


def _is_scaled(errors: Floats, weights: Floats, own: int) -> bool:
    """Return whether one row is off by a factor. A nearby row with the same factor has the same fault, and is no
    noise.
    """
    size = weights[own] @ weights[own]
    if size < _ENOUGH_IN_A_ROW or abs(factor := errors[own] @ weights[own] / size) <= _ROW_FACTOR:
        return False
    whole, rest = np.linalg.norm([errors, errors - factor * weights], axis=2)
    return bool(whole[own] > _STANDS_OUT * np.minimum(whole, rest).max())


# An error that a whole row shares, as when a norm keeps its mean in half precision.
#
# Each segment's mean error is taken out of new, and the default rule then judges what is left.

# A mean of 5 standard deviations is rounded by this many steps, as an RMS over rows. No more is excused: a
# norm's gradient that lacks its mean term looks the same, and is 2 steps off in bfloat16 rows of 4,096.
MAX_ROW_OFFSET = 1.25
_LARGEST = 4  # One row's offset may be so many times the RMS.
# The share of the error that may be left without them. Offsets that would pass alone explain a failure only if
# they are nearly all of it: truncation also shifts each row a little.
_LEFT, _LEFT_BY_SMALL = 2 / 3, 1 / 3
_FEWEST_ROWS = 8
# A typical row's deviation, as a share of its size. A row that varies less is mostly one value, such as a sum
# that was broadcast, and an offset is then that value's own error.
_LEAST_DEVIATION = 1 / 4


class RowOffsets(NamedTuple):
    """The offsets of a tensor's rows, and what is left of new without them."""

    steps: float  # Their RMS.
    rest: Array  # New without them, in float64.


def find_row_offsets(side: ErrorMetrics, context: RuleContext) -> RowOffsets | None:
    """Return the rows' offsets, if they have the size of rounding, occur in most rows, and have either sign."""
    request = context.request
    if request.dtype.bits != 16 or context.changed <= REROUNDED or side.mean > 2 * MAX_ROW_OFFSET:
        return None
    if context.rows < _FEWEST_ROWS or context.stats.nonfinite or not tile_samples.can_read(request):
        return None
    _, new, base, scale = tile_samples.sample_spread(request)
    sizes = np.sqrt((scale * scale).mean(axis=1))
    if np.median(base.std(axis=1) / sizes) < _LEAST_DEVIATION:
        return None
    error = new - base
    shift = error.mean(axis=1, keepdims=True)
    steps = shift[:, 0] / sizes / request.step
    size, rows = math.sqrt((steps * steps).mean()), min(len(steps), context.rows)
    left = _LEFT if size > MEAN else _LEFT_BY_SMALL
    if np.abs((error - shift) / scale).sum() >= left * np.abs(error / scale).sum():
        return None
    if size > MAX_ROW_OFFSET or np.median(np.abs(steps)) < size / _LARGEST:
        return None
    if abs(steps.mean()) > size * min(CHANCE / math.sqrt(rows), 2 / 3):
        return None
    return RowOffsets(
        size, Array(DTYPES["float64"], request.new.shape, _Centred(request, _LARGEST * size * request.step))
    )


@dataclass(frozen=True, eq=False, slots=True)
class _Centred:
    """The bytes of new less each segment's mean error, up to ``most`` of the RMS there. A row's last segment is
    longer.
    """

    request: StatsRequest
    most: float

    def read(self, start: int, stop: int) -> Bytes:
        request, edges = self.request, self._edges(start // 8, -(-stop // 8))
        first, last, starts, lengths = int(edges[0]), int(edges[-1]), edges[:-1] - edges[0], np.diff(edges)
        new, base = (
            side.values(first, last).astype(np.float64)
            for side in (request.new, request.reference or request.old)
        )
        with np.errstate(all="ignore"):
            usable = np.maximum(np.abs(new), np.abs(base)) < mask_value(request.dtype)
            count = np.maximum(np.add.reduceat(usable, starts), 1)
            shift = np.add.reduceat(np.where(usable, new - base, 0), starts) / count
            most = self.most * np.sqrt(np.add.reduceat(np.where(usable, base * base, 0), starts) / count)
            centred = new - np.clip(shift, -most, most).repeat(lengths)
            # A value equal to the rounded mean became 0. Any other 0 is a mask or a flush, and was not shifted.
            centred[(new == 0) & (np.abs(centred - base) >= np.abs(base))] = 0
        return centred.view(np.uint8)[start - 8 * first : stop - 8 * first]

    def _edges(self, start: int, stop: int) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
        """Return where the segments that cover these elements begin, and where the last one ends."""
        tiles = tiling(self.request.old.shape)
        per_row = tiles.columns // tiles.segment

        def number(at: int) -> int:
            return at // tiles.columns * per_row + min(at % tiles.columns // tiles.segment, per_row - 1)

        numbers = np.arange(number(start), number(max(stop - 1, start)) + 2)
        return numbers // per_row * tiles.columns + numbers % per_row * tiles.segment
