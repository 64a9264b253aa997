# mypy: ignore-errors
"""Operations for which Triton's own form costs more instructions, or more time to compile.

Each has that form too, for the interpreter and for GPUs without ``K.ptx``.
"""

import triton
import triton.language as tl

BIAS = tl.constexpr(1 << 30)

_LOAD_8 = tl.constexpr("mov.b32 $0, 0; @$2 ld.global.nc.u8 $0, [$1];")
_LOAD_16 = tl.constexpr("mov.b32 $0, 0; @$2 ld.global.nc.u16 $0, [$1];")
_LOAD_32 = tl.constexpr("mov.b32 $0, 0; @$2 ld.global.nc.b32 $0, [$1];")
_LOAD_64 = tl.constexpr("mov.b64 $0, 0; @$2 ld.global.nc.b64 $0, [$1];")
_LAST_32 = tl.constexpr("mov.b32 $0, 0; @$2 ld.global.cs.nc.b32 $0, [$1];")
_LAST_64 = tl.constexpr("mov.b64 $0, 0; @$2 ld.global.cs.nc.b64 $0, [$1];")
_LEAST = tl.constexpr("{ .reg .b32 a, b; abs.f16x2 a, $1; abs.f16x2 b, $2; min.f16x2 $0, a, b; }")
_LARGEST = tl.constexpr("{ .reg .b32 t; max.s32 t, $2, $3; max.s32 $0, $1, t; }")
_INWARD = tl.constexpr("""{
    .reg .pred crossed; .reg .b32 t;
    lop3.b32 t, $1, $2, 0x80000000, 0x28; setp.ne.b32 crossed, t, 0;
    sub.s32 t, $1, $2; add.s32 $0, t, 0x40000000;
    @crossed add.s32 $0, $1, $2; @crossed sub.s32 $0, $0, 0x40000000;
}""")


@triton.jit
def _ptx(CODE: tl.constexpr, REGISTERS: tl.constexpr, operands, like):
    return tl.inline_asm_elementwise(CODE, REGISTERS, operands, like.dtype, True, 1)


@triton.jit
def load(pointers, inside, LAST: tl.constexpr, K: tl.constexpr):
    """0 where not ``inside``. What is read for the ``LAST`` time is the first to leave the cache.

    To lay out each load of its own, Triton searches the whole kernel, which here takes it half a second.
    """
    like, operands = tl.zeros(pointers.shape, pointers.dtype.element_ty), (pointers, inside)
    if not K.ptx:
        words = tl.load(pointers, inside, 0)
    elif like.dtype.primitive_bitwidth == 64:
        words = _ptx(_LAST_64 if LAST else _LOAD_64, "=&l,l,b", operands, like)
    elif like.dtype.primitive_bitwidth == 32:
        words = _ptx(_LAST_32 if LAST else _LOAD_32, "=&r,l,b", operands, like)
    elif like.dtype.primitive_bitwidth == 16:
        words = _ptx(_LOAD_16, "=&r,l,b", operands, like.to(tl.int32))
        words = words.to(tl.int16).to(like.dtype, bitcast=True)
    else:
        words = _ptx(_LOAD_8, "=&r,l,b", operands, like.to(tl.int32)).to(like.dtype)
    return words


@triton.jit
def prefetch(pointers, K: tl.constexpr):
    if K.ptx:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
        )


@triton.jit
def opaque(value, K: tl.constexpr):
    """The same value. LLVM would reorder a chain of integer operations until nothing fits in the registers."""
    if K.ptx and value.dtype.primitive_bitwidth == 32:
        value = _ptx("mov.b32 $0, $1;", "=r,r", (value,), value)
    elif K.ptx and value.dtype.primitive_bitwidth == 64:
        value = _ptx("mov.b64 $0, $1;", "=l,l", (value,), value)
    return value


@triton.jit
def over(value, by, K: tl.constexpr):
    """``value / by``, where ``by`` is normal. In float32 it may be two roundings off."""
    if K.careful:  # A 0 would take the slow path of the division.
        idle = (value == 0) | (by == 0)
        share = opaque(tl.where(idle, 1.0, value), K) / opaque(tl.where(idle, 1.0, by), K)
        share = tl.where(idle, 0.0, share)
    elif K.ptx:
        share = value * _ptx("rcp.approx.ftz.f32 $0, $1;", "=r,r", (by,), by)
    else:
        share = value / by
    return share


@triton.jit
def minus(first, second, K: tl.constexpr):
    """The difference, which may be rounded upwards: ``error_bound`` then has half its work done."""
    return (
        _ptx("sub.rp.f32 $0, $1, $2;", "=r,r,r", (first, second), first)
        if K.ptx and not K.careful
        else first - second
    )


@triton.jit
def error_bound(bound, old, new, K: tl.constexpr):
    """The larger of ``bound`` and ``|new - old|``: exact in float64, or rounded upwards in float32."""
    if K.ptx:  # As signed integers, the difference that is not negative wins.
        bound = _ptx(_LARGEST, "=r,r,r,r", (bound, minus(old, new, K), minus(new, old, K)), bound)
    else:
        bound = tl.maximum(bound, tl.abs(new.to(tl.float64) - old.to(tl.float64)))
    return bound


@triton.jit
def largest(values, K: tl.constexpr):
    """In a tuple of unsigned integers. Hopper compares three at once, if LLVM has not reordered them."""
    found = values[0]
    for index in tl.static_range(1, len(values)):
        pair = found, values[index]
        found = _ptx("max.u32 $0, $1, $2;", "=r,r,r", pair, found) if K.ptx else tl.maximum(pair[0], pair[1])
    return found


@triton.jit
def least(values, K: tl.constexpr):
    found = values[0]
    for index in tl.static_range(1, len(values)):
        pair = found, values[index]
        found = _ptx("min.u32 $0, $1, $2;", "=r,r,r", pair, found) if K.ptx else tl.minimum(pair[0], pair[1])
    return found


@triton.jit
def least_halves(first, second, K: tl.constexpr):
    """The smaller magnitude in each half of two words. bfloat16 has the order that its bits have as float16."""
    if K.ptx:
        both = _ptx(_LEAST, "=r,r,r", (first, second), first)
    else:
        both = tl.minimum(first & 0x7FFF, second & 0x7FFF) | tl.minimum(
            first & 0x7FFF0000, second & 0x7FFF0000
        )
    return both


@triton.jit
def raised_half(word, part, K: tl.constexpr):
    """One half of a word as the upper half of another."""
    if K.ptx and isinstance(part, tl.tensor):
        raised = _ptx("prmt.b32 $0, $1, 0, $2;", "=r,r,r", (word, 0x1044 + 0x2200 * part), word)
    else:
        raised = word << 16 - 16 * part & -(1 << 16)
    return raised


@triton.jit
def stamped(value, kept, stamp, K: tl.constexpr):
    operands = value, kept, tl.full(value.shape, stamp, tl.int32)
    return (
        _ptx("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, value) if K.ptx else value & kept | stamp
    )


@triton.jit
def inward(old, new, K: tl.constexpr):
    """From the bits of two float32: ``BIAS`` and the steps that new has taken towards 0 and beyond it."""
    if K.ptx:
        steps = _ptx(_INWARD, "=&r,r,r", (old, new), old)
    else:
        steps = tl.where((old ^ new) < 0, old + new - BIAS, old - new + BIAS)
    return steps.to(tl.uint32, bitcast=True)
