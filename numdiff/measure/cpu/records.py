"""The NumPy records that go into the CPU kernel and come out of it. Importing them does not import Numba."""

import numpy as np

from numdiff.measure.stats import SideStats
from numdiff.measure.totals import KINDS

# The arrays of a request, in the order in which the kernel is given their addresses.
OLD, NEW, REFERENCE, NOISE = range(4)
# How an array's values are stored. Other types, and two sides of different types, are widened before the kernel runs.
ABSENT, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = range(5)

# Each loop takes a *run* of about so many elements, which stay in the first cache and sum well in float32.
RUN = 2048
# The values that are held until their scales are known, in the second cache, are a *block* of whole tiles.
BLOCK_COLUMNS = 4096
BUFFERS = 11  # The rows of the kernel's scratch space, each with room for a block.

_WINDOW = "top left rows columns"  # The rectangle to measure, in the matrix of ``tiles``.
_TILING = "pitch height width segment"  # ``pitch`` is the length of the matrix's rows.
_BLOCKS = "block_rows block_columns capacity"  # ``capacity`` is the most elements that a block can have.
# A limit that the request lacks is infinite. ``floor`` is at least ``smallest``.
_LIMITS = "step smallest floor cap local rtol atol ulps"

# What to measure, and how.
JOB = np.dtype(
    [
        *((name, np.int64) for name in f"{_WINDOW} {_TILING} {_BLOCKS} mantissa min_exponent".split()),
        *((name, np.float64) for name in _LIMITS.split()),
        ("storage", np.int64, 4),
        ("itemsize", np.int64, 4),
        ("widened", np.int64),  # The sides are not stored in the type whose ULPs are counted.
        ("bitwise", np.int64),
        ("explicit", np.int64),  # There is a tolerance, a limit on ULPs or ``bitwise``.
    ],
    align=True,
)

# The totals, by name. ``TOTALS`` is the same bytes as ``FLAT_TOTALS``, with the sides as records of their own.
FLAT_TOTALS = np.dtype([(name, np.uint64 if name == "max_ulp" else np.float64) for name in KINDS], align=True)
_SIDE = np.dtype([(name, np.float64) for name in SideStats._fields], align=True)
TOTALS = np.dtype(
    [*FLAT_TOTALS.descr[: -2 * len(SideStats._fields)], ("new", _SIDE), ("old", _SIDE)], align=True
)
