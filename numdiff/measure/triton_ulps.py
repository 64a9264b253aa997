# mypy: ignore-errors
"""Distances in ULPs on a GPU.

An element's *steps* are its distance in the careful kernel. In the quick one they are ``ptx.inward``: both sides
have one type there, so the bits of their float32 values can be subtracted, and shifted at the end. With ``BIAS``
that fits in 32 bits wherever the ratio and the squares of the two values are finite.
"""

import triton
import triton.language as tl

from numdiff.measure import triton_ptx as ptx
from numdiff.measure.triton_ptx import BIAS
from numdiff.measure.triton_tiles import bits


@triton.jit
def with_steps(total, old, new, aligner, SMALL: tl.constexpr, K: tl.constexpr):
    """The signed ``total`` with one more element, and its steps."""
    if K.careful:
        first, second = bits(tl.abs(old) * aligner), bits(tl.abs(new) * aligner)
        first, second = (first + (1 << K.shift >> 1)) >> K.shift, (second + (1 << K.shift >> 1)) >> K.shift
        crossed = (bits(old) ^ bits(new)) < 0
        steps = tl.where(crossed, first + second, tl.abs(first - second)).to(tl.uint64, bitcast=True)
        total += steps.to(tl.float64) * tl.where(
            old == 0, 0.0, tl.where(crossed | (second < first), -1.0, 1.0)
        )
    else:
        first, second = bits(old * aligner if K.narrow else old), bits(new * aligner if K.narrow else new)
        if SMALL:  # A zero is given the sign that new does not have, so that the bias cannot run out.
            first = tl.where(old == 0, ~second & -(1 << 31), first)
        steps = ptx.inward(first, second, K)
        total = ptx.opaque(total + (tl.where(old == 0, BIAS, steps) if SMALL else steps).to(tl.int64), K)
    return total, steps


@triton.jit
def distance(steps, K: tl.constexpr):
    return steps if K.careful else (tl.maximum(steps, BIAS) - tl.minimum(steps, BIAS)) >> K.shift


@triton.jit
def no_extremes(K: tl.constexpr):
    """The most steps and the fewest."""
    none = tl.zeros((K.threads,), tl.uint64) if K.careful else tl.full((K.threads,), BIAS, tl.uint32)
    return none, none


@triton.jit
def largest_distance(extremes, K: tl.constexpr):
    return tl.max(tl.maximum(distance(extremes[0], K), distance(extremes[1], K))).to(tl.uint64)


@triton.jit
def outward(total, elements, K: tl.constexpr):
    """``sum_ulps`` from each thread's total."""
    return tl.sum(total) if K.careful else (elements.to(tl.int64) * BIAS - tl.sum(total)) >> K.shift
