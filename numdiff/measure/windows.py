"""The CPU kernel's view of a job: a rectangle of whole tiles, mapped only while it is measured."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import Array, Bytes
from numdiff.dtypes import value_table
from numdiff.measure.pieces import Piece, pieces
from numdiff.measure.tiles import SEGMENT, SEGMENTS, tiling
from numdiff.measure.totals import Job

WINDOW_BYTES = 16 << 20  # Of all sides together.

# A window is described by int64s: these, then for each side its storage, its table and each row's address.
ROWS, COLUMNS, HEIGHT, WIDTH, LENGTH, TOP, LEFT, STRIDE, SIDES, FIRST_SIDE = range(10)
STORAGE, TABLE, FIRST_ROW = range(3)
FLOAT32, BFLOAT16, FLOAT16, FLOAT64, FLOAT8 = range(5)
_STORAGES = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16, "float64": FLOAT64}

# The kernel's scratch space is so many buffers, a cache line apart so that they do not evict each other.
BUFFER, BUFFERS = SEGMENT * SEGMENTS + 80, 10


def windows(job: Job) -> Iterator[Piece]:
    return pieces(tiling(job.old.shape), WINDOW_BYTES * 8 // sum(array.dtype.bits for array in _sides(job)))


def described(jobs: Sequence[Job], window: Piece) -> tuple[NDArray[np.int64], list[Bytes]]:
    """For each of some like jobs its description, and the bytes that those point into."""
    tiles, sides, rows = window.tiles, list(zip(*map(_sides, jobs), strict=True)), len(window.rows)
    found = np.empty((len(jobs), FIRST_SIDE + len(sides) * (FIRST_ROW + rows)), np.int64)
    sizes = rows, len(window.columns), tiles.height, tiles.width, tiles.segment
    found[:, :FIRST_SIDE] = *sizes, window.rows.start, window.columns.start, tiles.columns, len(sides)
    held: list[Bytes] = []
    for number, arrays in enumerate(sides):
        side = found[:, FIRST_SIDE + number * (FIRST_ROW + rows) :]
        storage = _STORAGES.get(arrays[0].dtype.name, FLOAT8)
        side[:, :FIRST_ROW] = storage, value_table(arrays[0].dtype).ctypes.data if storage == FLOAT8 else 0
        side[:, FIRST_ROW : FIRST_ROW + rows] = _rows(arrays, window, held).reshape(len(jobs), rows)
    return found, held


def _sides(job: Job) -> tuple[Array, ...]:
    return (job.old, job.new) if job.reference is None else (job.old, job.new, job.reference)


def _rows(arrays: Sequence[Array], window: Piece, held: list[Bytes]) -> NDArray[np.int64]:
    """The address of each row of each array."""
    rows, columns, stride = window.rows, window.columns, window.tiles.columns
    if len(columns) == stride:
        data = [array.raw(rows.start * stride, rows.stop * stride) for array in arrays]
        held.append(np.concatenate(data) if len(data) > 1 else np.ascontiguousarray(data[0]))
        start, step = held[-1].ctypes.data, stride * arrays[0].dtype.bits // 8
        return start + step * np.arange(len(arrays) * len(rows), dtype=np.int64)
    spans = [(row * stride + columns.start, row * stride + columns.stop) for row in rows]
    data = [np.ascontiguousarray(array.raw(*span)) for array in arrays for span in spans]
    held += data
    return np.array([row.ctypes.data for row in data], np.int64)
