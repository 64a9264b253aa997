"""What the GPU kernel is compiled for. Each variant takes a few seconds, once."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache

from numdiff.measure import record_layout
from numdiff.measure.stats import StatsRequest
from numdiff.measure.tiles import SEGMENTS, tiling

_LONG = 2**31 - 2**13  # With room for a tile's padding.


@dataclass(frozen=True)
class Variant:
    careful: bool
    ptx: bool  # The GPU is NVIDIA's, from Ampere on.
    long: bool  # An element's place needs 64 bits.
    across: int  # Segments in each row of a tile.
    width: int  # The power of 2 that holds a segment.
    padded: bool  # A tile has fewer segments than 16, or shorter ones than ``width``.
    overlaps: bool  # Some tile is moved back.
    joined: bool  # A row of the matrix spans several axes.
    parts: int  # Neighbouring values that are loaded as one word: 1 or 2.
    halves: bool  # They are two of 16 bits.
    words: int  # In ``width``.
    threads: int  # Each takes one word of each segment at a time.
    chunk: int  # Words of a segment that neighbouring threads load together, for its size.
    shift: int  # How many more fraction bits the kernel's precision has than the job's dtype.
    narrow: bool  # That dtype has fewer exponents than float32.
    floored: bool  # The job's floor may be above a tile's scale.
    reference: bool
    explicit: bool
    bitwise: bool


def variant(request: StatsRequest, *, careful: bool, ptx: bool, aligned: bool) -> Variant:
    """``aligned``: old and new start where two of their values could be one word."""
    across, width, padded, overlaps = _layout(request.old.shape)
    explicit, bits = record_layout.is_explicit(request), request.dtype.bits
    plain = not (careful or request.reference or explicit)
    paired = plain and aligned and bits >= 16 and width > 32 and tiling(request.old.shape).columns % 2 == 0
    halves, words = paired and bits == 16, width // (1 + paired)
    # Few threads share a tile's fixed costs, but with too few the tiles under way no longer fit in the cache.
    threads = 32 if halves else 64 if plain else 128
    return Variant(
        careful,
        ptx,
        long=request.old.size >= _LONG,
        across=across,
        width=width,
        padded=padded,
        overlaps=overlaps,
        joined=record_layout.inner(request.old.shape) > 1,
        parts=1 + paired,
        halves=halves,
        words=words,
        threads=min(threads, words),
        chunk=min(512 // (bits * (1 + paired)) if plain else 32, words),
        shift=(52 if careful else 23) - request.dtype.mantissa,
        narrow=request.dtype.min_exponent > -126,
        # No sound tile's scale is below that of one value in an otherwise empty segment.
        floored=careful or max(request.floor, request.smallest) > record_layout.TINY_QUICK / 16,
        reference=request.reference is not None,
        explicit=explicit,
        bitwise=request.bitwise,
    )


def for_combining(chosen: Variant) -> Variant:
    """The variant of ``combine``, which looks at one tile with care. What does not matter there is dropped."""
    whole = replace(
        chosen, careful=True, parts=1, halves=False, words=chosen.width, chunk=chosen.width, threads=256
    )
    return replace(whole, joined=False, shift=0, narrow=False, floored=True, explicit=False, bitwise=False)


def kind_of(request: StatsRequest) -> Hashable:
    """Equal for jobs that mostly share a variant, and None if the kernel cannot take the job."""
    if not record_layout.is_supported(request):
        return None
    dtypes = request.old.dtype, request.new.dtype, request.reference and request.reference.dtype
    return (
        _layout(request.old.shape),
        dtypes,
        record_layout.is_explicit(request),
        request.bitwise,
        request.forgive,
    )


@lru_cache(maxsize=1024)
def _layout(shape: tuple[int, ...]) -> tuple[int, int, bool, bool]:
    """From ``across`` to ``overlaps``."""
    tiles = tiling(shape)
    across, width = tiles.width // tiles.segment, max(1 << (tiles.segment - 1).bit_length(), 32)
    padded = tiles.segment < width or tiles.height * across < SEGMENTS
    return across, width, padded, bool(tiles.rows % tiles.height or tiles.columns % tiles.width)
