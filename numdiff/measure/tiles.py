"""Cutting a tensor into tiles, which give each element the scale that its error is measured against.

A tensor is seen as a matrix, whose rows are cut into *segments* of at most 256 values. A *tile* is at most 16
segments: one from each of 16 rows, or several from each row if there are fewer. All segments of a tensor have
one length, and all tiles one size. So the last segment of a row is moved back to overlap its neighbour, and so is the
last tile along each axis, by whole segments. Elements in an overlap keep the neighbour's scale. Within a tile:

    typical = min(the RMS, twice the lower median) of the segments' RMS that are not 0
    scale   = max(the segment's RMS, typical)

A segment's own RMS keeps an outlier row from hiding faults in the others. ``typical`` stands in where a row is
small because its terms cancelled.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import Array, Floats
from numdiff.dtypes import DType, decode

SEGMENT = 256
SEGMENTS = 16
# An RMS of fewer values is too noisy to be a scale, so shorter rows are joined.
SHORTEST_ROW = 16


PIECE = 1 << 17  # Elements; the last piece along each axis can be a tile larger.


@dataclass(frozen=True, slots=True)
class Tiling:
    """How one tensor is cut into tiles."""

    rows: int  # Of the matrix.
    columns: int
    height: int  # Of a tile.
    width: int  # A multiple of ``segment``.
    segment: int


@lru_cache(maxsize=1024)
def tiling(shape: tuple[int, ...]) -> Tiling:
    """Return the tiling for a shape that has elements."""
    columns = 1
    for length in reversed(shape):
        if columns < SHORTEST_ROW:
            columns *= length
    rows = math.prod(shape) // columns
    height, segment = min(rows, SEGMENTS), min(columns, SEGMENT)
    return Tiling(rows, columns, height, segment * min(SEGMENTS // height, columns // segment), segment)


def mask_value(dtype: DType) -> float:
    """Return the magnitude from which a value is a mask, such as ``finfo.min``."""
    return dtype.max / 2 if dtype.bits >= 16 and dtype.inexact else math.inf


def scales(magnitudes: Floats, tiles: Tiling) -> Floats:
    """Return the scale of each element of ``[tensors, rows, columns]``, a rectangle that starts where a tile does."""
    count, rows, columns = magnitudes.shape
    segments = _overlap(magnitudes, 2, tiles.segment)
    whole = _overlap(_overlap(segments, 1, tiles.height), 2, tiles.width)
    across = tiles.width // tiles.segment
    values = whole.reshape(count, -1, tiles.height, whole.shape[2] // tiles.width, across, tiles.segment)
    values = values.swapaxes(2, 3)
    found = _tile_scales(values.reshape(-1, tiles.height * across, tiles.segment))
    found = found.reshape(values.shape).swapaxes(2, 3).reshape(whole.shape)
    found = _drop_overlap(_drop_overlap(found, 1, rows, tiles.height), 2, segments.shape[2], tiles.width)
    return _drop_overlap(found, 2, columns, tiles.segment)


def segment_means(values: Floats, shortest: int) -> Floats:
    """Return the mean of each segment along the last axis, or 0 for one of fewer than ``shortest`` values.

    These segments do not overlap: the last of a row is what is left of it.
    """
    starts = np.arange(0, values.shape[-1], SEGMENT)
    lengths = np.minimum(values.shape[-1] - starts, SEGMENT)
    return np.where(lengths >= shortest, np.add.reduceat(values, starts, axis=-1) / lengths, 0)


def rms(values: Floats, count: int) -> Floats:
    """Return the root of the sum of squares along the last axis over ``count``, without overflow or underflow."""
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
    return np.minimum(np.maximum(own, typical[:, None]), np.finfo(np.float64).max).repeat(length, axis=1)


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


@dataclass(frozen=True, slots=True)
class Piece:
    """A rectangle of whole tiles that is small enough to stay in the cache."""

    tiles: Tiling
    rows: range
    columns: range

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    def flat(self, places: NDArray[Any]) -> NDArray[Any]:
        """Turn flat indices in the piece into flat indices in the tensor."""
        row, column = np.divmod(places, len(self.columns))
        return (row + self.rows.start) * self.tiles.columns + column + self.columns.start


def pieces(tiles: Tiling, size: int | None = None) -> Iterator[Piece]:
    """Cover a tensor with pieces of about ``size`` elements."""
    return split_piece(Piece(tiles, range(tiles.rows), range(tiles.columns)), size)


def split_piece(piece: Piece, size: int | None = None) -> Iterator[Piece]:
    """Yield smaller pieces. A last tile that was moved back stays in one piece with the tile that it overlaps."""
    tiles, size = piece.tiles, size or PIECE
    spans = _spans(piece.columns, tiles.width, size // tiles.height)
    for rows in _spans(piece.rows, tiles.height, size // len(piece.columns)):
        for columns in spans:
            yield Piece(tiles, rows, columns)


def _spans(whole: range, tile: int, wanted: int) -> list[range]:
    starts = range(whole.start, whole.stop - tile + 1, max(wanted // tile, 1) * tile)
    return list(map(range, starts, [*starts[1:], whole.stop]))


def read_piece(arrays: Sequence[Array], piece: Piece, *, bits: bool = False) -> NDArray[Any]:
    """Read one piece of like arrays as ``[arrays, elements]``: their values, or with ``bits`` their bit patterns."""
    width, dtype = piece.tiles.columns, arrays[0].dtype
    if len(piece.columns) == width:
        ranges = [(piece.rows.start * width, piece.rows.stop * width)]
    else:
        ranges = [(row * width + piece.columns.start, row * width + piece.columns.stop) for row in piece.rows]
    if dtype.bits == 4:
        values = np.concatenate([array.values(*span) for array in arrays for span in ranges])
        return (values.view(np.uint32) if bits else values).reshape(len(arrays), -1)
    if len(arrays) == 1:
        raw = arrays[0].gathered(ranges)
    else:
        raw = np.concatenate([array.raw(*span) for array in arrays for span in ranges])
    return (raw.view(f"V{dtype.bits // 8}") if bits else decode(raw, dtype)).reshape(len(arrays), -1)


def bounding_boxes(
    marked: NDArray[np.bool_], piece: Piece, shape: tuple[int, ...]
) -> list[tuple[tuple[int, int], ...] | None]:
    """Return, for each row of ``[tensors, elements]``, the half-open box in ``shape`` around its marked elements."""
    if not shape or not marked.any():
        return [None] * len(marked)
    grid = marked.reshape(len(marked), len(piece.rows), -1)
    rows, columns = np.asarray(grid.any(axis=2)), np.asarray(grid.any(axis=1))
    bounds, stride = [], 1
    for length in reversed(shape):  # Each axis lies wholly in the matrix's rows or in its columns.
        if stride < piece.tiles.columns:
            hit, places = columns, np.arange(piece.columns.start, piece.columns.stop) // stride
        else:
            hit, places = (
                rows,
                np.arange(piece.rows.start, piece.rows.stop) // (stride // piece.tiles.columns),
            )
        low, high = np.where(hit, places % length, length).min(axis=1), (hit * (places % length)).max(axis=1)
        bounds.append(zip(low.tolist(), (high + 1).tolist(), strict=True))
        stride *= length
    found = zip(*reversed(bounds), strict=True)
    return [box if some else None for box, some in zip(found, rows.max(axis=1).tolist(), strict=True)]
