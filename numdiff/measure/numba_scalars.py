# mypy: ignore-errors
"""The scalar operations that Numba lacks, with which one loop serves both precisions and still vectorises.

Numba widens mixed arithmetic to 64 bits, so ``like`` narrows it again. It also gives a constant an ordinary type:
a function is compiled anew for each literal that it is called with. A maximum of floats does not vectorise without
promises about NaN, so maxima are taken on ``bits``. ``like`` and the changes between floats and bits also take
``Lanes``.
"""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numdiff.measure.numba_lanes import converted, shaped_as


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
def bit_count(typing, word):
    return word(word), lambda _, builder, __, args: builder.ctpop(args[0])
