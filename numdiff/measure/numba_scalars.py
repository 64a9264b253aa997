# mypy: ignore-errors
"""The scalar operations that Numba lacks, with which one loop serves both precisions and still vectorises.

Numba widens mixed arithmetic to 64 bits, so ``like`` narrows it again. A maximum of floats does not vectorise
without promises about NaN, so maxima are taken on ``bits``. Only ``plus`` lets the compiler reorder.
``like`` and the changes between floats and bits also take ``Lanes``.
"""

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numdiff.measure.numba_lanes import converted, shaped_as

# Without the runtime and without exceptions, the machine code needs nothing of Numba's: see ``compiled``.
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "_nrt": False}
kernel = numba.njit(**_OPTIONS, no_cpython_wrapper=True, no_cfunc_wrapper=True)
in_registers = numba.njit(**_OPTIONS, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)
inlined = numba.njit(**_OPTIONS, inline="always")  # Each level of calls optimises all that is below it again.


@intrinsic
def like(typing, model, value):
    """``value`` in the type of ``model``."""
    return model(model, value), lambda context, builder, _, args: converted(
        context, builder, args[1], value, model
    )


def _reinterpreted(value, item):
    kind = shaped_as(value, item)
    return kind(value), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(kind)
    )


@intrinsic
def bits(typing, value):
    """A float's bits, as a signed integer."""
    return _reinterpreted(value, types.Integer.from_bitwidth(value.bitwidth))


@intrinsic
def unsigned(typing, value):
    return _reinterpreted(value, types.Integer.from_bitwidth(value.bitwidth, signed=False))


@intrinsic
def from_bits(typing, value):
    return _reinterpreted(value, types.float32 if value.bitwidth == 32 else types.float64)


@intrinsic
def is_wide(typing, value):
    """A constant, so that the branch not taken is not compiled."""
    return types.boolean(value), lambda *_: ir.IntType(1)(value.bitwidth == 64)


@intrinsic
def plus(typing, total, term):
    def generate(context, builder, _, args):
        return builder.fadd(
            args[0], context.cast(builder, args[1], term, total), flags=("reassoc", "contract")
        )

    return total(total, term), generate


@intrinsic
def root(typing, value):
    """``math.sqrt`` may become a call into the C library."""

    def generate(_, builder, __, args):
        return builder.call(
            builder.module.declare_intrinsic(
                "llvm.sqrt", [args[0].type], ir.FunctionType(args[0].type, [args[0].type])
            ),
            args,
        )

    return value(value), generate


@intrinsic
def load(typing, kind, address, index):
    """Element ``index`` of the ``kind`` of values at an address, which need not be aligned."""

    def generate(context, builder, _, args):
        pointer = builder.inttoptr(args[1], context.get_value_type(kind.instance_type).as_pointer())
        return builder.load(builder.gep(pointer, [args[2]]), align=1)

    return kind.instance_type(kind, types.int64, types.int64), generate


@intrinsic
def after(typing, pointer, count):
    """The pointer to ``pointer[count]``."""
    return pointer(pointer, types.int64), lambda _, builder, __, args: builder.gep(args[0], [args[1]])


@intrinsic
def as_addresses(typing, pointer):
    kind = types.CPointer(types.int64)
    return kind(pointer), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(kind)
    )


@intrinsic
def touch(typing, address):
    """A processor ignores a prefetch from a page that has not yet been read."""

    def generate(_, builder, __, args):
        builder.load_atomic(builder.inttoptr(args[0], ir.IntType(8).as_pointer()), "monotonic", 1)

    return types.void(types.int64), generate


@intrinsic
def prefetch(typing, address):
    def generate(_, builder, __, args):
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], signature)
        builder.call(function, [builder.inttoptr(args[0], pointer), word(0), word(2), word(1)])

    return types.void(types.int64), generate
