"""Tells rows that shrink by degrees, as cancellation leaves them, from ordinary rows beside outliers."""

import numpy as np

from numdiff.arrays import Array
from numdiff.judge.excerpts import evenly
from numdiff.measure.stats import ErrorStats
from numdiff.measure.tiles import rms, tiling

_SAMPLES = 256
# Without outliers, a tensor's RMS is within this factor of the typical scale.
_EVEN = 3
# Rows of one distribution differ in RMS by far less than this, with 16 values or more in each.
_GRADED = 4


def has_outliers(array: Array, totals: ErrorStats) -> bool:
    """Whether a few large values set the tensor's scale, which must then excuse no error in the others."""
    typical = 2 ** (totals.sum_exponents / (totals.normal or 1) + 0.5)  # The scales' geometric mean.
    return totals.rms_base > _EVEN * typical and not _is_graded(array)


def _is_graded(array: Array) -> bool:
    """Whether the smaller half of the rows are themselves of very different sizes, by an even sample."""
    tiles = tiling(array.shape)
    starts = [row * tiles.columns for row in evenly(tiles.rows, _SAMPLES)]
    with np.errstate(all="ignore"):
        values = array.values_in([(start, start + tiles.segment) for start in starts]).reshape(
            len(starts), -1
        )
        values = np.abs(values).astype(np.float64)
        sizes = rms(np.where(np.isfinite(values), values, 0), tiles.segment)
    ordered = np.sort(sizes[sizes > 0]).tolist()
    return bool(ordered) and ordered[(len(ordered) - 1) // 2] > _GRADED * ordered[len(ordered) // 10]
