"""An error that a whole row shares, as when a norm keeps its mean in half precision.

Each segment's mean error is taken out of new, and the default rule then judges what is left.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from numdiff.arrays import Array, Bytes
from numdiff.dtypes import DTYPES
from numdiff.judge import excerpts
from numdiff.judge.default_rule import CHANCE, MEAN, REROUNDED, Errors, Setting
from numdiff.measure.stats import StatsRequest
from numdiff.measure.tiles import mask_value, tiling

# A mean of 5 standard deviations is rounded by this many steps, as an RMS over rows. No more is excused: a
# norm's gradient that lacks its mean term looks the same, and is 2 steps off in bfloat16 rows of 4,096.
MOST = 1.25
_LARGEST = 4  # One row's offset may be so many times the RMS.
# The share of the error that may be left without them. Offsets that would pass alone explain a failure only if
# they are nearly all of it: truncation also shifts each row a little.
_LEFT, _LEFT_BY_SMALL = 2 / 3, 1 / 3
_FEWEST_ROWS = 8
# A typical row's deviation, as a share of its size. A row that varies less is mostly one value, such as a sum
# that was broadcast, and an offset is then that value's own error.
_CENTRED = 1 / 4


class Offsets(NamedTuple):
    steps: float  # Their RMS.
    rest: Array  # New without them, in float64.


def found(side: Errors, setting: Setting) -> Offsets | None:
    """The rows' offsets, if they are of rounding's size, in most rows, and of either sign."""
    job = setting.job
    if job.dtype.bits != 16 or setting.changed <= REROUNDED or side.mean > 2 * MOST:
        return None
    if setting.rows < _FEWEST_ROWS or setting.totals.nonfinite or not excerpts.can_read(job):
        return None
    _, new, base, scale = excerpts.spread(job)
    sizes = np.sqrt((scale * scale).mean(axis=1))
    if np.median(base.std(axis=1) / sizes) < _CENTRED:
        return None
    error = new - base
    shift = error.mean(axis=1, keepdims=True)
    steps = shift[:, 0] / sizes / job.step
    size, rows = math.sqrt((steps * steps).mean()), min(len(steps), setting.rows)
    left = _LEFT if size > MEAN else _LEFT_BY_SMALL
    if np.abs((error - shift) / scale).sum() >= left * np.abs(error / scale).sum():
        return None
    if size > MOST or np.median(np.abs(steps)) < size / _LARGEST:
        return None
    if abs(steps.mean()) > size * min(CHANCE / math.sqrt(rows), 2 / 3):
        return None
    return Offsets(size, Array(DTYPES["float64"], job.new.shape, _Centred(job, _LARGEST * size * job.step)))


@dataclass(frozen=True, eq=False, slots=True)
class _Centred:
    """New less each segment's mean error, up to ``most`` of the RMS there. A row's last segment is longer."""

    job: StatsRequest
    most: float

    def read(self, start: int, stop: int) -> Bytes:
        job, edges = self.job, self._edges(start // 8, -(-stop // 8))
        first, last, starts, lengths = int(edges[0]), int(edges[-1]), edges[:-1] - edges[0], np.diff(edges)
        new, base = (
            side.values(first, last).astype(np.float64) for side in (job.new, job.reference or job.old)
        )
        with np.errstate(all="ignore"):
            usable = np.maximum(np.abs(new), np.abs(base)) < mask_value(job.dtype)
            count = np.maximum(np.add.reduceat(usable, starts), 1)
            shift = np.add.reduceat(np.where(usable, new - base, 0), starts) / count
            most = self.most * np.sqrt(np.add.reduceat(np.where(usable, base * base, 0), starts) / count)
            centred = new - np.clip(shift, -most, most).repeat(lengths)
            # A value equal to the rounded mean became 0. Any other 0 is a mask or a flush, and was not shifted.
            centred[(new == 0) & (np.abs(centred - base) >= np.abs(base))] = 0
        return centred.view(np.uint8)[start - 8 * first : stop - 8 * first]

    def _edges(self, start: int, stop: int) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
        """Where the segments that cover these elements begin, and the last one ends."""
        tiles = tiling(self.job.old.shape)
        per_row = tiles.columns // tiles.segment

        def number(at: int) -> int:
            return at // tiles.columns * per_row + min(at % tiles.columns // tiles.segment, per_row - 1)

        numbers = np.arange(number(start), number(max(stop - 1, start)) + 2)
        return numbers // per_row * tiles.columns + numbers % per_row * tiles.segment
