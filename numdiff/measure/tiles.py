"""The scale that an element's error is measured against: that of its neighbourhood.

A tensor is seen as a matrix, whose rows are cut into *segments* of at most 256 values. A *tile* is at most 16
segments: one from each of 16 rows, or several from each row if there are fewer. Every tile of a tensor has
the same size, so the last along each axis is moved back to overlap its neighbour; elements in the overlap keep
the neighbour's scale. Within a tile:

    typical = min(the RMS, twice the lower median) of the segments' RMS that are not 0
    segment = max(the segment's RMS, typical)
    scale   = segment * max(1, RMS over the segments of (value at this position / segment))

A segment's own RMS keeps an outlier row from hiding faults in the others. ``typical`` stands in where a row is
small because its terms cancelled, and the last factor where a column is large in every row.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from numdiff.dtypes import DType

SEGMENT = 256
SEGMENTS = 16
# An RMS of fewer values is too noisy to be a scale, so shorter rows are joined.
SHORTEST_ROW = 16

Floats = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Tiling:
    rows: int  # Of the matrix.
    columns: int
    height: int  # Of a tile.
    width: int  # A multiple of ``segment``.
    segment: int


@lru_cache(maxsize=1024)
def tiling(shape: tuple[int, ...]) -> Tiling:
    """How a tensor of this shape, which has elements, is cut."""
    columns = 1
    for length in reversed(shape):
        if columns < SHORTEST_ROW:
            columns *= length
    rows = math.prod(shape) // columns
    height, segment = min(rows, SEGMENTS), min(columns, SEGMENT)
    return Tiling(rows, columns, height, segment * min(SEGMENTS // height, columns // segment), segment)


def mask_value(dtype: DType) -> float:
    """Magnitudes from here up count as 0 in a tile: ``finfo.min`` is a mask, and says nothing of scale."""
    return dtype.max / 2 if dtype.bits >= 16 and dtype.inexact else math.inf


def scales(magnitudes: Floats, tiles: Tiling) -> Floats:
    """The scale at each of ``[tensors, rows, columns]``, a rectangle that starts where a tile does."""
    count, rows, columns = magnitudes.shape
    whole = _overlap(_overlap(magnitudes, 1, tiles.height), 2, tiles.width)
    across = tiles.width // tiles.segment
    values = whole.reshape(count, -1, tiles.height, whole.shape[2] // tiles.width, across, tiles.segment)
    values = values.swapaxes(2, 3)
    found = _tile_scales(values.reshape(-1, tiles.height * across, tiles.segment))
    found = found.reshape(values.shape).swapaxes(2, 3).reshape(whole.shape)
    return _drop_overlap(_drop_overlap(found, 1, rows, tiles.height), 2, columns, tiles.width)


def rms(values: Floats, count: int) -> Floats:
    """The root of the sum of squares along the last axis over ``count``, without overflow or underflow."""
    squares = np.einsum("...i,...i->...", values, values)
    found: Floats = np.sqrt(squares / count)
    extreme = ~((squares > 1e-280) & (squares < 1e280))
    if extreme.any():
        rows = values[extreme]
        exponents = np.frexp(np.abs(rows).max(axis=-1))[1]
        rows = np.ldexp(rows, -exponents[:, None])
        found[extreme] = np.ldexp(np.sqrt((rows * rows).sum(axis=-1) / count), exponents)
    return found


def _tile_scales(tiles: Floats) -> Floats:
    _, segments, length = tiles.shape
    own = rms(tiles, length)
    filled = np.count_nonzero(own, axis=1)
    median = np.sort(own, axis=1)[np.arange(len(own)), segments - 1 - filled // 2]
    typical = np.minimum(rms(own, segments) * np.sqrt(segments / np.maximum(filled, 1)), 2 * median)
    segment = np.maximum(own, typical[:, None])[:, :, None]
    shares = tiles / np.where(segment > 0, segment, 1)
    column = np.sqrt(np.einsum("tsi,tsi->ti", shares, shares) / segments)
    return np.minimum(segment * np.maximum(column, 1)[:, None, :], np.finfo(np.float64).max)


def _overlap(values: Floats, axis: int, size: int) -> Floats:
    length = values.shape[axis]
    if length % size == 0:
        return values
    before = (slice(None),) * axis
    return np.concatenate(
        [values[(*before, slice(length - length % size))], values[(*before, slice(-size, None))]], axis
    )


def _drop_overlap(values: Floats, axis: int, length: int, size: int) -> Floats:
    rest = length % size
    if rest == 0:
        return values
    before = (slice(None),) * axis
    return np.concatenate(
        [values[(*before, slice(length - rest))], values[(*before, slice(-rest, None))]], axis
    )
