"""Reading a few tiles or rows of a pair, for the questions that its statistics cannot answer."""

from typing import NamedTuple

import numpy as np

from numdiff.arrays import Array, Floats
from numdiff.measure.stats import ErrorStats, StatsRequest
from numdiff.measure.tiles import Piece, Tiling, mask_value, read_piece, rms, scales, tiling

_SPREAD_TILES = 8
_GOLDEN = 0.6180339887


class TileSample(NamedTuple):
    """Values from some tiles. Each field is ``[segments, values]``, with 0 for a mask or a value that is not
    finite.
    """

    old: Floats
    new: Floats
    base: Floats
    scale: Floats


def can_read(request: StatsRequest) -> bool:
    """Return whether every side has a real floating-point type."""
    return all(
        array.dtype.kind == "float" for array in (request.old, request.new, request.reference or request.old)
    )


def sample_around(request: StatsRequest, at: int) -> tuple[TileSample, int]:
    """Return the tile that holds an element, and the number of its segment that the element is in."""
    tiles = tiling(request.old.shape)
    row, column = divmod(at, tiles.columns)
    tile = _tile(tiles, row, column)
    across = tiles.width // tiles.segment
    return _read(request, tile), (row - tile.rows.start) * across + (
        column - tile.columns.start
    ) // tiles.segment


def sample_spread(request: StatsRequest) -> TileSample:
    """Return whole tiles from all over the tensor."""
    tiles = tiling(request.old.shape)
    down, across = tiles.rows // tiles.height, tiles.columns // tiles.width
    chosen = set(_evenly(down * across, _SPREAD_TILES))
    corners = [(number // across * tiles.height, number % across * tiles.width) for number in sorted(chosen)]
    parts = [_read(request, _tile(tiles, *corner)) for corner in corners]
    return TileSample._make(map(np.concatenate, zip(*parts, strict=True)))


def _evenly(count: int, most: int) -> list[int]:
    """Return up to ``most`` of ``range(count)``. A golden-ratio stride does not fall in step with heads or
    sequences.
    """
    return list(range(count)) if count <= most else [int(n * _GOLDEN % 1 * count) for n in range(most)]


def _tile(tiles: Tiling, row: int, column: int) -> Piece:
    top = min(row - row % tiles.height, tiles.rows - tiles.height)
    left = min(column - column % tiles.width, tiles.columns - tiles.width)
    return Piece(tiles, range(top, top + tiles.height), range(left, left + tiles.width))


def _read(request: StatsRequest, tile: Piece) -> TileSample:
    def values(array: Array) -> Floats:
        return read_piece([array], tile).astype(np.float64).reshape(-1, tile.tiles.segment)

    with np.errstate(all="ignore"):
        old, new = values(request.old), values(request.new)
        sides = np.stack([old, new, values(request.reference) if request.reference else old])
        old, new, base = np.where((np.abs(sides) < mask_value(request.dtype)).all(axis=0), sides, 0)
        size = np.abs(base)
        nearby = scales(size.reshape(1, len(tile.rows), -1), tile.tiles).reshape(size.shape)
    return TileSample(
        old, new, base, np.maximum(np.maximum(size, nearby), max(request.floor, request.smallest))
    )


# Telling rows that shrink by degrees, as cancellation leaves them, from ordinary rows beside outliers.

_SAMPLES = 256
# Without outliers, a tensor's RMS is within this factor of the typical scale.
_EVEN = 3
# Rows of one distribution differ in RMS by far less than this, with 16 values or more in each.
_GRADED = 4


def has_outliers(array: Array, stats: ErrorStats) -> bool:
    """Return whether a few large values set the tensor's scale, which must then excuse no error in the others."""
    typical = 2 ** (stats.sum_exponents / (stats.normal or 1) + 0.5)  # The scales' geometric mean.
    return stats.rms_base > _EVEN * typical and not _is_graded(array)


def _is_graded(array: Array) -> bool:
    """Return whether the smaller half of the rows differ widely in size, as they do after cancellation."""
    tiles = tiling(array.shape)
    starts = [row * tiles.columns for row in _evenly(tiles.rows, _SAMPLES)]
    with np.errstate(all="ignore"):
        values = array.values_in([(start, start + tiles.segment) for start in starts]).reshape(
            len(starts), -1
        )
        values = np.abs(values).astype(np.float64)
        sizes = rms(np.where(np.isfinite(values), values, 0), tiles.segment)
    ordered = np.sort(sizes[sizes > 0]).tolist()
    return bool(ordered) and ordered[(len(ordered) - 1) // 2] > _GRADED * ordered[len(ordered) // 10]
