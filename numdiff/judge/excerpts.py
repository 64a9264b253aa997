"""A few tiles of a job's tensors, for the second looks that the totals cannot give."""

from typing import NamedTuple

import numpy as np

from numdiff.arrays import Array
from numdiff.measure.stats import StatsRequest
from numdiff.measure.tiles import Floats, Piece, Tiling, mask_value, read_piece, scales, tiling

_SPREAD_TILES = 8
_GOLDEN = 0.6180339887


class Excerpt(NamedTuple):
    """Each is ``[segments, values]``, with 0 for an element that is not finite on every side, or is a mask."""

    old: Floats
    new: Floats
    base: Floats
    scale: Floats


def can_read(job: StatsRequest) -> bool:
    """Whether every side is of a real floating type."""
    return all(array.dtype.kind == "float" for array in (job.old, job.new, job.reference or job.old))


def around(job: StatsRequest, at: int) -> tuple[Excerpt, int]:
    """The tile that holds an element, and which of its segments that is in."""
    tiles = tiling(job.old.shape)
    row, column = divmod(at, tiles.columns)
    tile = _tile(tiles, row, column)
    across = tiles.width // tiles.segment
    return _read(job, tile), (row - tile.rows.start) * across + (column - tile.columns.start) // tiles.segment


def spread(job: StatsRequest) -> Excerpt:
    """Whole tiles from all over the tensor."""
    tiles = tiling(job.old.shape)
    down, across = tiles.rows // tiles.height, tiles.columns // tiles.width
    chosen = set(evenly(down * across, _SPREAD_TILES))
    corners = [(number // across * tiles.height, number % across * tiles.width) for number in sorted(chosen)]
    parts = [_read(job, _tile(tiles, *corner)) for corner in corners]
    return Excerpt._make(map(np.concatenate, zip(*parts, strict=True)))


def evenly(count: int, most: int) -> list[int]:
    """Some of ``range(count)``. A stride of the golden ratio does not fall in step with heads or sequences."""
    return list(range(count)) if count <= most else [int(n * _GOLDEN % 1 * count) for n in range(most)]


def _tile(tiles: Tiling, row: int, column: int) -> Piece:
    top = min(row - row % tiles.height, tiles.rows - tiles.height)
    left = min(column - column % tiles.width, tiles.columns - tiles.width)
    return Piece(tiles, range(top, top + tiles.height), range(left, left + tiles.width))


def _read(job: StatsRequest, tile: Piece) -> Excerpt:
    def values(array: Array) -> Floats:
        return read_piece([array], tile).astype(np.float64).reshape(-1, tile.tiles.segment)

    with np.errstate(all="ignore"):
        old, new = values(job.old), values(job.new)
        sides = np.stack([old, new, values(job.reference) if job.reference else old])
        old, new, base = np.where((np.abs(sides) < mask_value(job.dtype)).all(axis=0), sides, 0)
        size = np.abs(base)
        nearby = scales(size.reshape(1, len(tile.rows), -1), tile.tiles).reshape(size.shape)
    return Excerpt(old, new, base, np.maximum(np.maximum(size, nearby), max(job.floor, job.smallest)))
