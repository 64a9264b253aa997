# mypy: ignore-errors
# Triton compiles what follows a return unless that is in an else.
# ruff: noqa: RET505
"""The arithmetic that the parts of the GPU kernel share. ``K`` is the ``Variant`` that is being compiled.

The kernel is bound by instructions, so two operations are in PTX where the GPU is NVIDIA's. On an H200 in bfloat16,
``reciprocal`` saves 8% of the time, and ``minus`` a third where the largest error ties throughout the tensor. Each has
a plain form too, for other GPUs and for the interpreter.
"""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))


@triton.jit
def real(values, K):
    """Convert values to the precision that the kernel works in."""
    return values.to(tl.float64 if K.careful else tl.float32)


@triton.jit
def bits(values):
    """Return the bits of real values as signed integers. Those of magnitudes have the magnitudes' order."""
    return values.to(tl.int64 if values.dtype == tl.float64 else tl.int32, bitcast=True)


@triton.jit
def one_if(marked, K):
    return real(tl.where(marked, 1.0, 0.0), K)


@triton.jit
def clipped(values, limit, K):
    """Clip values to a magnitude. Triton's own ``clamp`` takes one instruction, but not in float64."""
    if K.careful:
        return tl.minimum(tl.maximum(values, -limit), limit)
    else:
        return tl.clamp(values, -limit, limit)


@triton.jit
def reciprocal(values, K):
    """Return ``1 / values``, to one rounding. It may be infinite for a subnormal value."""
    if K.ptx and values.dtype == tl.float32:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [values], tl.float32, True, 1)
    else:
        return 1.0 / values


@triton.jit
def minus(first, second, K):
    """Return the difference, to one rounding."""
    if K.ptx and not K.careful:
        # It is rounded upwards, which does half the work of ``error_bound``.
        return tl.inline_asm_elementwise(
            "sub.rp.f32 $0, $1, $2;", "=r,r,r", [first, second], tl.float32, True, 1
        )
    else:
        return first - second


@triton.jit
def error_bound(old, new, K):
    """Return the bits of a value that is at least ``|new - old|``, and if possible no more."""
    if K.ptx and not K.careful:
        return tl.maximum(bits(minus(new, old, K)), bits(minus(old, new, K)))
    elif K.careful:
        return bits(tl.abs(new - old))
    else:
        return bits(tl.abs(new - old) * (1 + 2.0**-22))
