"""The CPU kernel's view of a job: a rectangle of whole tiles, mapped only while it is measured."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import Array, Bytes
from numdiff.dtypes import value_table
from numdiff.measure.pieces import Piece, pieces
from numdiff.measure.tiles import SEGMENT, SEGMENTS, tiling
from numdiff.measure.totals import Job

WINDOW_BYTES = 12 << 20  # Of all sides together.

# A window is described by int64s: these, then for each side its storage, its table and each row's address.
ROWS, COLUMNS, HEIGHT, WIDTH, LENGTH, TOP, LEFT, STRIDE, SIDES, FIRST_SIDE = range(10)
STORAGE, TABLE, FIRST_ROW = range(3)
FLOAT32, BFLOAT16, FLOAT16, FLOAT64, FLOAT8 = range(5)
_STORAGES = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16, "float64": FLOAT64}

# The kernel's scratch space is so many buffers, a cache line apart so that they do not evict each other.
BUFFER, BUFFERS = SEGMENT * SEGMENTS + 80, 9


def windows(job: Job) -> Iterator[Piece]:
    return pieces(tiling(job.old.shape), WINDOW_BYTES * 8 // sum(array.dtype.bits for array in _sides(job)))


def described(job: Job, window: Piece) -> tuple[NDArray[np.int64], list[Bytes]]:
    """The description, and the bytes that it points into."""
    tiles, sides = window.tiles, _sides(job)
    sizes = len(window.rows), len(window.columns), tiles.height, tiles.width, tiles.segment
    parts: list[Any] = [(*sizes, window.rows.start, window.columns.start, tiles.columns, len(sides))]
    held: list[Bytes] = []
    for array in sides:
        storage = _STORAGES.get(array.dtype.name, FLOAT8)
        table = value_table(array.dtype).ctypes.data if storage == FLOAT8 else 0
        parts += [(storage, table), _rows(array, window, held)]
    return np.concatenate(parts, dtype=np.int64), held


def _sides(job: Job) -> tuple[Array, ...]:
    return (job.old, job.new) if job.reference is None else (job.old, job.new, job.reference)


def _rows(array: Array, window: Piece, held: list[Bytes]) -> Any:
    rows, columns, stride = window.rows, window.columns, window.tiles.columns
    if len(columns) == stride:
        held.append(np.ascontiguousarray(array.raw(rows.start * stride, rows.stop * stride)))
        return np.arange(len(rows), dtype=np.int64) * (stride * array.dtype.bits // 8) + held[-1].ctypes.data
    held += [
        np.ascontiguousarray(array.raw(r * stride + columns.start, r * stride + columns.stop)) for r in rows
    ]
    return [data.ctypes.data for data in held[-len(rows) :]]
