"""Rectangles of whole tiles, small enough to stay in the cache, and where their elements lie."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import Array
from numdiff.dtypes import decode
from numdiff.measure.tiles import Tiling

PIECE = 1 << 15  # Elements; the last piece along each axis can be a tile larger.


@dataclass(frozen=True, slots=True)
class Piece:
    tiles: Tiling
    rows: range
    columns: range

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    def flat(self, places: NDArray[Any]) -> NDArray[Any]:
        """The indices in the tensor of these places in the piece."""
        row, column = np.divmod(places, len(self.columns))
        return (row + self.rows.start) * self.tiles.columns + column + self.columns.start


def pieces(tiles: Tiling, size: int | None = None) -> Iterator[Piece]:
    """Cover a tensor with pieces of about ``size`` elements."""
    return divided(Piece(tiles, range(tiles.rows), range(tiles.columns)), size)


def divided(piece: Piece, size: int | None = None) -> Iterator[Piece]:
    """A tile that was moved back lies in one piece with the tile that it overlaps."""
    tiles, size = piece.tiles, size or PIECE
    spans = _spans(piece.columns, tiles.width, size // tiles.height)
    for rows in _spans(piece.rows, tiles.height, size // len(piece.columns)):
        for columns in spans:
            yield Piece(tiles, rows, columns)


def _spans(whole: range, tile: int, wanted: int) -> list[range]:
    starts = range(whole.start, whole.stop - tile + 1, max(wanted // tile, 1) * tile)
    return list(map(range, starts, [*starts[1:], whole.stop]))


def read(arrays: Sequence[Array], piece: Piece, *, bits: bool = False) -> NDArray[Any]:
    """``[arrays, elements]`` of one piece of like arrays: values, or with ``bits`` opaque bit patterns."""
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


def boxes(
    marked: NDArray[np.bool_], piece: Piece, shape: tuple[int, ...]
) -> list[tuple[tuple[int, int], ...] | None]:
    """For each of ``[tensors, elements]``, the half-open box in ``shape`` around its marked elements."""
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
