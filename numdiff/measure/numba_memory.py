# mypy: ignore-errors
"""Reading and writing values and registers, by pointer or by address. Nothing needs to be aligned."""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numdiff.measure.compiled import converts_float16
from numdiff.measure.numba_lanes import register_of


@intrinsic
def lane_count(typing, values):
    return types.int64(values), lambda *_: ir.IntType(64)(register_of(values.dtype).count)


@intrinsic
def lanes(typing, values, index):
    """A register of ``values``, from ``index`` on."""
    kind = register_of(values.dtype)

    def generate(context, builder, _, args):
        pointer = builder.bitcast(builder.gep(args[0], [args[1]]), context.get_value_type(kind).as_pointer())
        return builder.load(pointer, align=1)

    return kind(values, types.int64), generate


def _load(builder, address, item, count):
    return builder.load(builder.inttoptr(address, ir.VectorType(item, count).as_pointer()), align=1)


@intrinsic
def stored(typing, address):
    """A register of the 16-bit patterns at an address."""
    kind = register_of(types.int16)
    return kind(types.int64), lambda _, builder, __, args: _load(builder, args[0], ir.IntType(16), kind.count)


@intrinsic(prefer_literal=True)
def decoded(typing, model, name, address):
    """A register like ``model``, of the values of a type at an address."""

    def generate(_, builder, __, args):
        if model.bitwidth == 64 or (name.literal_value == "float16" and not converts_float16()):
            return args[0]  # Never run, but it must compile.
        if name.literal_value == "float32":
            return _load(builder, args[2], ir.FloatType(), model.count)
        if name.literal_value == "float16":
            return builder.fpext(_load(builder, args[2], ir.HalfType(), model.count), args[0].type)
        words = ir.VectorType(ir.IntType(32), model.count)
        widened = builder.zext(_load(builder, args[2], ir.IntType(16), model.count), words)
        return builder.bitcast(builder.shl(widened, words([16] * model.count)), args[0].type)

    return model(model, name, types.int64), generate


@intrinsic
def put(typing, values, index, register):
    def generate(_, builder, __, args):
        builder.store(
            args[2], builder.bitcast(builder.gep(args[0], [args[1]]), args[2].type.as_pointer()), align=1
        )

    return types.void(values, types.int64, register), generate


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
def viewed(typing, item, pointer):
    kind = types.CPointer(item.instance_type)
    return kind(item, pointer), lambda context, builder, _, args: builder.bitcast(
        args[1], context.get_value_type(kind)
    )


@intrinsic
def touch(typing, address):
    def generate(_, builder, __, args):
        builder.load_atomic(builder.inttoptr(args[0], ir.IntType(8).as_pointer()), "monotonic", 1)

    return types.void(types.int64), generate


@intrinsic
def prefetch(typing, address):
    """The cache line in which the 64 bytes from an address end. An earlier fetch had the one before."""

    def generate(_, builder, __, args):
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], signature)
        last = builder.add(args[0], args[0].type(63))
        builder.call(function, [builder.inttoptr(last, pointer), word(0), word(2), word(1)])

    return types.void(types.int64), generate
