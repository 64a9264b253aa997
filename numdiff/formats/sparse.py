"""Converting the sparse and jagged tensors of other formats into the form that a capture stores."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numdiff.arrays import Array, Bytes, MemorySource, Source, from_numpy
from numdiff.errors import DamagedError
from numdiff.formats.contents import FileTensor, NotUnderstoodError

_Indices = NDArray[np.int64]


def integers(array: Array, rank: int, where: str) -> _Indices:
    """Return an array of indices as int64, after checking its dtype and rank."""
    if array.dtype.kind != "int" or len(array.shape) != rank:
        raise DamagedError(
            f"{where} has a sparse or jagged tensor whose indices have the wrong dtype or shape"
        )
    return array.values().astype(np.int64).reshape(array.shape)


def expand_compressed(compressed: Array, plain: Array, *, by_column: bool, where: str) -> _Indices:
    """Return the row and the column of each value of a CSR or CSC matrix."""
    if len(compressed.shape) > 1:
        raise NotUnderstoodError("it is a batch of compressed sparse matrices")
    edges, minor = integers(compressed, 1, where), integers(plain, 1, where)
    if not edges.size or edges[0] != 0 or edges[-1] != minor.size or (edges[1:] < edges[:-1]).any():
        raise DamagedError(f"{where} has a sparse tensor whose compressed indices are out of order")
    major = np.repeat(np.arange(edges.size - 1), np.diff(edges))
    return np.stack([minor, major] if by_column else [major, minor])


def sparse_tensor(
    values: FileTensor, indices: _Indices, shape: tuple[int, ...], layout: str, where: str
) -> FileTensor:
    """Return a coalesced sparse tensor. An embedding's gradient repeats its indices, in an order that means
    nothing.
    """
    rank, count = indices.shape
    array = values.array
    if rank > len(shape) or array.shape != (count, *shape[rank:]):
        raise DamagedError(f"{where} has a sparse tensor whose values do not fit its indices")
    if not rank:
        raise NotUnderstoodError("it is a sparse tensor with no sparse dimension")
    if ((indices < 0) | (indices >= np.array(shape[:rank], np.int64)[:, None])).any():
        raise DamagedError(f"{where} has a sparse tensor with an index outside its shape")
    order = np.lexsort(indices[::-1])
    indices = indices[:, order]
    starts = np.flatnonzero(np.r_[True, (indices[:, 1:] != indices[:, :-1]).any(axis=0)][:count])
    if starts.size < count:
        array = _summed(array, order, starts)
    elif (order[1:] < order[:-1]).any():
        rows = array.raw(0, array.size).reshape(count, array.nbytes // count)
        array = replace(array, source=MemorySource(rows[order].reshape(-1)))
    details = {**values.details, "stride": None, "offset": 0, "layout": layout, "full_shape": list(shape)}
    return FileTensor(array, details, {"indices": from_numpy(indices[:, starts])})


def _summed(array: Array, order: _Indices, starts: _Indices) -> Array:
    dtype = array.dtype
    if dtype.inexact and dtype.part.bits < (32 if dtype.kind == "complex" else 16):
        raise NotUnderstoodError(f"it is a sparse {dtype.name} tensor with repeated indices")
    rows = array.values().reshape(array.shape)[order]
    wide: Any = np.result_type(rows, np.float64) if dtype.inexact else rows.dtype
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(rows, starts, dtype=wide).astype(rows.dtype)
    if dtype.name == "bfloat16":  # The upper half of a float32, rounded to even.
        bits = np.where(np.isnan(sums), np.float32("nan"), sums).view(np.uint32)
        sums = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    return replace(from_numpy(sums), dtype=dtype)


def jagged_tensor(
    values: FileTensor, offsets: Array, lengths: Array | None, ragged: Any, where: str
) -> FileTensor:
    """Return a jagged tensor. The elements between its rows mean nothing, and are read as zero."""
    array, edges = values.array, integers(offsets, 1, where)
    counts = np.diff(edges) if lengths is None else integers(lengths, 1, where)
    if type(ragged) is not int or not 1 <= ragged <= len(array.shape) or counts.size != edges.size - 1:
        raise DamagedError(f"{where} has a jagged tensor whose offsets do not fit its values")
    before, length, after = array.shape[: ragged - 1], array.shape[ragged - 1], array.shape[ragged:]
    row_bytes = math.prod(after) * array.dtype.bits // 8
    if array.size and row_bytes and (lengths is not None or edges[0] != 0 or edges[-1] != length):
        rows = _Rows(array.source, row_bytes, length, np.sort(edges[:-1]), np.sort(edges[:-1] + counts))
        array = replace(array, source=rows)
    parts = {"offsets": offsets} if lengths is None else {"offsets": offsets, "lengths": lengths}
    details = {**values.details, "layout": "jagged", "full_shape": [counts.size, *before, -1, *after]}
    return FileTensor(array, details, parts)


@dataclass(frozen=True, eq=False, slots=True)
class _Rows:
    source: Source
    step: int  # The bytes from one position on the ragged axis to the next.
    length: int
    begins: _Indices
    ends: _Indices

    def read(self, start: int, stop: int) -> Bytes:
        steps = np.arange(start // self.step, -(-stop // self.step))
        begun, ended = (
            np.searchsorted(edges, steps % self.length, "right") for edges in (self.begins, self.ends)
        )
        sizes = np.minimum((steps + 1) * self.step, stop) - np.maximum(steps * self.step, start)
        return self.source.read(start, stop) * np.repeat(begun != ended, sizes)
