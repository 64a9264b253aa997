"""Describing a request to the CPU kernel, one window at a time. A window is mapped only while it is measured."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import Array, Bytes
from numdiff.dtypes import value_table
from numdiff.measure import tiles
from numdiff.measure.stats import StatsRequest
from numdiff.measure.tiles import Piece, pieces

WINDOW_BYTES = 16 << 20  # Of all sides together.

# A window is described by int64s. In a buffer, a tile's rows are ``PITCH`` apart and its segments ``RUN``, and the
# base starts at ``BASE``. From ``FIRST_SIDE`` on, each side has ``PER_SIDE`` of them: its storage, the bytes of an
# element, its table, and the bytes from one row to the next with the first's address, or 0 with every row's.
ROWS, COLUMNS, TOP, LEFT, STRIDE, HEIGHT, WIDTH, LENGTH, SEGMENTS, PITCH, RUN = range(11)
SIDES, BASE, PER_SIDE, FIRST_SIDE = range(11, 15)
STORAGE, ITEM, TABLE, STEP, FIRST_ROW = range(5)
FLOAT32, BFLOAT16, FLOAT16, FLOAT64, FLOAT8 = range(5)
_STORAGES = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16, "float64": FLOAT64}

# The kernel's scratch space is so many buffers, a cache line apart so that they do not evict each other.
BUFFER, BUFFERS = tiles.SEGMENT * tiles.SEGMENTS + 80, 10
_LANES = 16  # The most that a register has.


def windows(request: StatsRequest) -> Iterator[Piece]:
    return pieces(
        tiles.tiling(request.old.shape), WINDOW_BYTES * 8 // sum(side.dtype.bits for side in _sides(request))
    )


def described(request: StatsRequest, window: Piece) -> tuple["array[int]", list[list[Bytes]]]:
    """The description, and the bytes that it points into."""
    rows, columns, stride = window.rows, window.columns, window.tiles.columns
    if len(columns) == stride:
        spans = [(rows.start * stride, rows.stop * stride)]
    else:
        spans = [(row * stride + columns.start, row * stride + columns.stop) for row in rows]
    held = [[np.ascontiguousarray(side.raw(*span)) for span in spans] for side in _sides(request)]
    return _description(request, window, held), held


def described_alike(
    requests: Sequence[StatsRequest], window: Piece
) -> tuple[NDArray[np.int64], list[list[Bytes]]]:
    """The same for each of some like jobs, of which the window covers every element."""
    sides = zip(*map(_sides, requests), strict=True)
    held = [[np.concatenate([each.source.read(0, each.nbytes) for each in side])] for side in sides]
    found = np.tile(_description(requests[0], window, held), (len(requests), 1))
    for number, (data,) in enumerate(held):
        found[:, FIRST_SIDE + number * (FIRST_ROW + 1) + FIRST_ROW] += np.arange(
            0, data.size, data.size // len(requests)
        )
    return found, held


def _description(request: StatsRequest, window: Piece, held: list[list[Bytes]]) -> "array[int]":
    rows, columns, stride = window.rows, window.columns, window.tiles.columns
    found = array(
        "q", (len(rows), len(columns), rows.start, columns.start, stride, *_tile_sizes(window.tiles))
    )
    found.extend((len(held), 2 * BUFFER if request.reference else 0, FIRST_ROW + len(held[0])))
    for side, parts in zip(_sides(request), held, strict=True):
        storage, size = _STORAGES.get(side.dtype.name, FLOAT8), side.dtype.bits // 8
        table = address(value_table(side.dtype)) if storage == FLOAT8 else 0
        found.extend((storage, size, table, stride * size if len(parts) == 1 else 0, *map(address, parts)))
    return found


def address(values: NDArray[Any]) -> int:
    found: int = values.__array_interface__["data"][0]
    return found


def _tile_sizes(tiling: tiles.Tiling) -> tuple[int, ...]:
    """Only a row of one segment can need padding."""
    across, run = tiling.width // tiling.segment, tiling.segment + -tiling.segment % _LANES
    return tiling.height, tiling.width, tiling.segment, tiling.height * across, across * run, run


def _sides(request: StatsRequest) -> tuple[Array, ...]:
    return (
        (request.old, request.new)
        if request.reference is None
        else (request.old, request.new, request.reference)
    )
