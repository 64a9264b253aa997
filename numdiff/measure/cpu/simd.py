# mypy: ignore-errors
"""A register of values as a Numba type, with the usual operators. A scalar operand stands for every lane.

LLVM will not vectorise a loop that prefetches, and prefetches hide the wait for memory only if they are spread
among the arithmetic. So the loops that take most of the time are written on whole registers.
"""

import operator

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from numdiff.measure.cpu.host import converts_float16, register_bits


class Lanes(types.Type):
    def __init__(self, item, count):
        self.item, self.count = item, count
        super().__init__(f"{item}x{count}")

    @property
    def bitwidth(self):
        return self.item.bitwidth


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager, kind):
        super().__init__(manager, kind, ir.VectorType(manager[kind.item].get_value_type(), kind.count))


def register_of(item):
    return Lanes(item, register_bits() // item.bitwidth)


def shaped_as(model, item):
    """``item``, in as many lanes as ``model`` has."""
    return Lanes(item, model.count) if isinstance(model, Lanes) else item


def converted(context, builder, value, source, target):
    """Between scalars, from a scalar to every lane, or between lanes of one width."""
    if not isinstance(target, Lanes):
        return context.cast(builder, value, source, target)
    vector, word = context.get_value_type(target), ir.IntType(32)
    if not isinstance(source, Lanes):
        first = builder.insert_element(
            vector(None), context.cast(builder, value, source, target.item), word(0)
        )
        return builder.shuffle_vector(first, first, ir.VectorType(word, target.count)(None))
    if value.type == vector:
        return value
    return (builder.sitofp if source.item.signed else builder.uitofp)(value, vector)


def _common(*kinds):
    return next((kind for kind in kinds if isinstance(kind, Lanes)), kinds[0])


def _family(kind):
    """0 for floats, 1 for signed integers and 2 for the others."""
    item = getattr(kind, "item", kind)
    return 0 if isinstance(item, types.Float) else 1 if getattr(item, "signed", False) else 2


def _compare(builder, kind, sign, a, b):
    real = builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered
    return (real, builder.icmp_signed, builder.icmp_unsigned)[_family(kind)](sign, a, b)


def _call(builder, name, kind, result, arguments, **options):
    suffix = f"v{kind.count}{'fii'[_family(kind)]}{kind.bitwidth}"
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(
        builder.module.declare_intrinsic(f"llvm.{name}.{suffix}", (), signature), arguments, **options
    )


def _define(function, generate, result=lambda kind: kind):
    @type_callable(function)
    def typing(_):
        return lambda a, b: result(kind) if isinstance(kind := _common(a, b), Lanes) else None

    def lower(context, builder, signature, args):
        kind = _common(*signature.args)
        a, b = (converted(context, builder, *given, kind) for given in zip(args, signature.args, strict=True))
        return generate(builder, kind, a, b)

    for operands in (Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes):
        lower_builtin(function, *operands)(lower)


def _instruction(*names):
    return lambda builder, kind, a, b: getattr(builder, names[_family(kind)])(a, b)


def _comparison(sign):
    return lambda builder, kind, a, b: _compare(builder, kind, sign, a, b)


for _function, _names in {
    operator.add: ("fadd", "add", "add"),
    operator.iadd: ("fadd", "add", "add"),
    operator.sub: ("fsub", "sub", "sub"),
    operator.mul: ("fmul", "mul", "mul"),
    operator.truediv: ("fdiv", None, None),
    operator.and_: (None, "and_", "and_"),
    operator.or_: (None, "or_", "or_"),
    operator.xor: (None, "xor", "xor"),
    operator.rshift: (None, "ashr", "lshr"),
}.items():
    _define(_function, _instruction(*_names))
for _function, _sign in zip(
    (operator.lt, operator.gt, operator.ge, operator.eq, operator.ne),
    ("<", ">", ">=", "==", "!="),
    strict=True,
):
    _define(_function, _comparison(_sign), lambda kind: Lanes(types.boolean, kind.count))


@type_callable(abs)
def _type_abs(_):
    return lambda value: value if isinstance(value, Lanes) else None


@lower_builtin(abs, Lanes)
def _abs(_, builder, signature, args):
    kind, (value,) = signature.return_type, args
    if _family(kind):
        return _call(builder, "abs", kind, value.type, [value, ir.IntType(1)(0)])
    return _call(builder, "fabs", kind, value.type, [value])


def _choice(sign):
    @intrinsic
    def choose(typing, first, second):
        kind = _common(first, second)

        def generate(context, builder, _, args):
            a, b = (
                converted(context, builder, args[0], first, kind),
                converted(context, builder, args[1], second, kind),
            )
            return builder.select(_compare(builder, kind, sign, b, a), b, a)

        return kind(first, second), generate

    return choose


def _reduction(*names):
    @intrinsic
    def reduce(typing, kind):
        def generate(_, builder, __, args):
            name, item = f"vector.reduce.{names[_family(kind)]}", args[0].type.element
            if _family(kind):
                return _call(builder, name, kind, item, args)
            return _call(builder, name, kind, item, [item(0), *args], fastmath=("reassoc",))

        return kind.item(kind), generate

    return reduce


# The first two also take scalars, and ignore a second value that is NaN.
# The last two take only integers, such as a float's ``bits``.
larger, smaller = _choice(">"), _choice("<")
total, highest, lowest = (
    _reduction("fadd", "add", "add"),
    _reduction(None, "smax", "umax"),
    _reduction(None, "smin", "umin"),
)


@intrinsic
def where(typing, condition, chosen, other):
    kind = _common(chosen, other)

    def generate(context, builder, _, args):
        a, b = (
            converted(context, builder, args[1], chosen, kind),
            converted(context, builder, args[2], other, kind),
        )
        return builder.select(args[0], a, b)

    return kind(condition, chosen, other), generate


def _word(builder, condition):
    return builder.zext(builder.bitcast(condition, ir.IntType(condition.type.count)), ir.IntType(64))


@intrinsic
def as_word(typing, condition):
    """A bit for each lane in which it holds."""
    return types.int64(condition), lambda _, builder, __, args: _word(builder, args[0])


@intrinsic
def how_many(typing, condition):
    """The lanes in which it holds. Counting outside the vector registers leaves them to the sums."""
    return types.int64(condition), lambda _, builder, __, args: builder.ctpop(_word(builder, args[0]))


@intrinsic
def fused(typing, kind, factor, term):
    """``kind * factor + term``, in one instruction even if the product is needed elsewhere."""
    return kind(kind, kind, kind), lambda _, builder, __, args: _call(
        builder, "fmuladd", kind, args[0].type, args
    )


@intrinsic
def root(typing, kind):
    return kind(kind), lambda _, builder, __, args: _call(builder, "sqrt", kind, args[0].type, args)


@intrinsic
def paired(typing, kind, factor):
    """The products of 16-bit lanes in 32 bits, with each two neighbours added: one instruction on x86."""
    half = ir.VectorType(ir.IntType(32), kind.count // 2)

    def generate(_, builder, __, args):
        products = builder.mul(*(builder.sext(arg, ir.VectorType(half.element, kind.count)) for arg in args))
        even, odd = (half(list(range(first, kind.count, 2))) for first in (0, 1))
        return builder.add(*(builder.shuffle_vector(products, products, places) for places in (even, odd)))

    return Lanes(types.int32, half.count)(kind, kind), generate


# Reading and writing values and registers, by pointer or by address. Nothing needs to be aligned.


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


# The scalar operations that Numba lacks, with which one loop serves both precisions and still vectorises.
#
# Numba widens mixed arithmetic to 64 bits, so ``like`` narrows it again. It also gives a constant an ordinary type:
# a function is compiled anew for each literal that it is called with. A maximum of floats does not vectorise without
# promises about NaN, so maxima are taken on ``bits``. ``like`` and the changes between floats and bits also take
# ``Lanes``.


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
