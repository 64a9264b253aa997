"""Which requests the GPU kernel takes, and what it is compiled for. Each variant takes a few seconds, once."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch

from numdiff.arrays import device_bytes
from numdiff.dtypes import DType
from numdiff.measure.stats import StatsRequest
from numdiff.measure.tiles import SEGMENTS, tiling

AXES = 8  # The most axes longer than 1 that a tensor may have.
WARP = 32
REGISTERS = 168  # For each thread. With fewer, its totals spill to memory.
_ELEMENTS = 8  # What a thread holds of each strip. More would not fit in its registers.
_LOAD_BYTES = 16  # The widest load of one thread.


class Variant(NamedTuple):
    """All that tells one compiled kernel from another."""

    storage: str  # Each tensor's dtype, and whether it is aligned.
    careful: bool  # It works in float64, and allows for NaN, infinities and two dtypes.
    reference: bool
    noise: bool
    explicit: bool  # The limits are a user's, and not ``StatsRequest.local``.
    ptx: bool  # The GPU is NVIDIA's.
    least: float  # From this magnitude up, a square is so large that those which underflow beside it do not matter.
    aligner: float  # It moves the dtype's smallest normal value to that of the kernel's precision.
    ulp: int  # The dtype's spacing, in that of the kernel's precision.
    width: int  # The power of 2 that holds a segment.
    threads: int
    strip: int  # The positions of each segment that are measured at a time.
    vector: int  # The neighbouring elements that one thread loads together.
    inner_axes: tuple[tuple[int, int], ...]  # The stride and length of each axis that repeats within a row.
    inner_count: int
    unroll: int  # The strips that one turn of the main loop measures.
    scale_unroll: int  # The same for the loop that finds the scale.


def variant_for(request: StatsRequest, *, careful: bool = False) -> Variant | None:
    """Return the quick variant, or the careful one if it is asked for or needed, or None if neither will do."""
    explicit = request.tolerance is not None or request.ulps is not None or request.bitwise
    if explicit and request.local is not None:
        return None
    storage = tuple(
        (array.dtype, device_bytes(array).data_ptr() % _LOAD_BYTES == 0) for array in request.arrays
    )
    careful |= request.old.dtype is not request.new.dtype or request.dtype.bits > 32
    ptx = device_bytes(request.old).is_cuda and torch.version.hip is None
    return _variant(request.old.shape, storage, request.dtype, careful, explicit, ptx)


@lru_cache(maxsize=1024)
def _variant(
    shape: tuple[int, ...],
    storage: tuple[tuple[DType, bool], ...],
    dtype: DType,
    careful: bool,
    explicit: bool,
    ptx: bool,
) -> Variant | None:
    if len(axes(shape)) > AXES or not all(_is_plain_float(each) for each, _ in storage):
        return None
    tiles, sizes = tiling(shape), [each.bits // 8 for each, _ in storage]
    width = max(1 << (tiles.segment - 1).bit_length(), WARP)
    elements = _ELEMENTS // 2 if careful else _ELEMENTS
    vector = min(_LOAD_BYTES // min(sizes), elements)
    if tiles.columns % vector or not all(aligned for _, aligned in storage):
        vector, threads, strip = (
            1,
            WARP,
            8,
        )  # Each thread then has 4 segments, whose addresses take registers.
    else:
        # Few threads share a tile's fixed costs, but with too few the tiles under way do not fit in the cache.
        wanted = 4 * WARP if careful or len(storage) > 3 else max(max(sizes) // 2, 1) * WARP
        threads = min(wanted, width * SEGMENTS // elements)
        strip = threads * elements // SEGMENTS
    inner = tuple((stride, length) for stride, length in axes(shape) if stride * length < tiles.columns)
    return Variant(
        storage=" ".join(each.name + "_unaligned" * (not aligned) for each, aligned in storage),
        careful=careful,
        reference=len(storage) > 2,
        noise=len(storage) > 3,
        explicit=explicit,
        ptx=ptx,
        least=2.0**-470 if careful else 2.0**-50,
        aligner=2.0 ** ((-1022 if careful else -126) - dtype.min_exponent),
        ulp=2 ** ((52 if careful else 23) - dtype.mantissa),
        width=width,
        threads=threads,
        strip=strip,
        vector=vector,
        inner_axes=inner,
        inner_count=len(inner),
        unroll=min(width // strip, 2) if len(storage) == 2 and not (careful or explicit) else 1,
        scale_unroll=1 if careful else min(width // strip, 8),
    )


def _is_plain_float(dtype: DType) -> bool:
    """Return whether the dtype is real, floating and of whole bytes, and has a sign and a zero."""
    return dtype.kind == "float" and dtype.bits >= 8 and dtype.mantissa > 0


@lru_cache(maxsize=1024)
def axes(shape: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    """Return the stride and the length of each axis that is longer than 1, from the last."""
    longer = [axis for axis, length in enumerate(shape) if length > 1]
    return tuple((math.prod(shape[axis + 1 :]), shape[axis]) for axis in reversed(longer))
