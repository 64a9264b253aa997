"""What the CPU kernel's loops do to single values, written so that LLVM can vectorise them.

Arithmetic is strict IEEE, apart from the sums that go through ``add`` and ``add_product``. Maxima are taken on the
``bits`` of magnitudes, which are ordered as the magnitudes are, since a float's NaN would keep a loop scalar.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, overload, register_jitable

# Makes a function callable from the kernel. A division by zero gives infinity or NaN there.
jitable: Any = register_jitable(error_model="numpy", fastmath=False)
# Numba optimises a function anew within each caller, so the levels between the kernel and its loops are merged into it.
inlined: Any = numba.njit(inline="always")
_in_any_order: Any = register_jitable(fastmath={"reassoc", "contract", "nsz"})


@_in_any_order
def add(total: Any, term: Any) -> Any:
    return total + term


@_in_any_order
def add_product(total: Any, a: Any, b: Any) -> Any:
    return total + a * b


@jitable
def count(total: Any, condition: Any) -> Any:
    """Add 1 if the condition holds. Numba would widen the sum to 64 bits, which halves a vector's lanes."""
    return np.int32(total + condition)


def _cast(source: Any, target: Any) -> Any:
    return target(source), lambda context, builder, _, values: builder.bitcast(
        values[0], context.get_value_type(target)
    )


@intrinsic
def bits(_: Any, number: Any) -> Any:
    """Return a float's bits as a signed integer."""
    return _cast(number, {32: types.int32, 64: types.int64}[number.bitwidth])


@intrinsic
def from_bits(_: Any, pattern: Any) -> Any:
    """Return the float that has an integer's bits."""
    return _cast(pattern, {32: types.float32, 64: types.float64}[pattern.bitwidth])


@jitable
def larger(a: Any, b: Any) -> Any:
    """Return the larger of two magnitudes."""
    return from_bits(max(bits(a), bits(b)))


@jitable
def smaller(a: Any, b: Any) -> Any:
    """Return the smaller of two magnitudes."""
    return from_bits(min(bits(a), bits(b)))


@jitable
def clip(number: Any, limit: Any) -> Any:
    """Return the number, clipped to plus or minus the limit."""
    number = number if number < limit else limit
    return number if number > -limit else -limit


@jitable
def times_sign(number: Any, other: Any) -> Any:
    """Return the number, negated if the other's sign bit is set."""
    return from_bits(type(bits(number))(bits(number) ^ bits(other) ^ bits(abs(other))))


@intrinsic
def root(_: Any, number: Any) -> Any:
    """Return the square root. ``math.sqrt`` would be a call of the C library for each value."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind = values[0].type
        return builder.call(builder.module.declare_intrinsic("llvm.sqrt", [kind]), values)

    return number(number), generate


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    """Return an address in the form that ``numba.carray`` takes."""
    return types.voidptr(address), lambda context, builder, _, values: builder.inttoptr(
        values[0], ir.IntType(8).as_pointer()
    )


@inlined
def span(start: int, length: int) -> Any:
    """Return a range of unsigned indices. Signed ones may count from the end, which keeps a loop scalar."""
    return range(np.uint64(start), np.uint64(start + length))


# Numba has no floats of 16 bits, so the type of an integer says which one it holds.
BFLOAT16_BITS, FLOAT16_BITS = np.uint16, np.int16


def value(stored: Any) -> Any:
    """Return the float that is stored in an element."""
    raise NotImplementedError("only compiled code can call this")


@overload(value, strict=False)
def _value(stored: Any) -> Any:
    if stored == types.uint16:
        return lambda stored: from_bits(np.uint32(stored << 16))
    if stored == types.int16:
        convert = _half_by_instruction if _converts_halves() else _half_by_arithmetic
        return lambda stored: convert(stored)
    return lambda stored: stored


def size_bits(stored: Any) -> Any:
    """Return the bits of a stored magnitude, which count its ULPs from 0. Those of bfloat16 are 16 places up."""
    raise NotImplementedError("only compiled code can call this")


@overload(size_bits, strict=False)
def _size_bits(stored: Any) -> Any:
    if stored == types.int16:
        return lambda stored: np.int32(stored & 0x7FFF)
    return lambda stored: np.int32(bits(abs(value(stored))))


def _converts_halves() -> bool:
    """Return whether the processor widens float16 itself. LLVM would otherwise call a library that may be missing."""
    if binding.get_process_triple().startswith(("aarch64", "arm64")):
        return True
    features = numba.config.CPU_FEATURES
    return "+f16c" in (binding.get_host_cpu_features().flatten() if features is None else features).split(",")


@intrinsic
def _half_by_instruction(_: Any, stored: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.fpext(builder.bitcast(values[0], ir.HalfType()), ir.FloatType())

    return types.float32(stored), generate


@jitable
def _half_by_arithmetic(stored: Any) -> Any:
    size = stored & 0x7FFF
    found = from_bits(np.int32((size << 13) + ((224 if size >= 0x7C00 else 112) << 23)))
    found = np.float32(size) * np.float32(2.0**-24) if size < 0x400 else found
    return -found if stored < 0 else found


@jitable
def ulp_distance(old: Any, new: Any, mantissa: int, min_exponent: int) -> tuple[Any, bool]:
    """Return the distance in ULPs of a dtype, and whether new is the greater, as ``numpy_engine.ulp_distance`` does."""
    aligner, shift = from_bits(np.int64((1 - min_exponent) << 52)), 52 - mantissa
    a = (bits(abs(np.float64(old)) * aligner) + (1 << shift >> 1)) >> shift
    b = (bits(abs(np.float64(new)) * aligner) + (1 << shift >> 1)) >> shift
    a, b = -a if old < 0 else a, -b if new < 0 else b
    return np.uint64(max(a, b)) - np.uint64(min(a, b)), b > a
