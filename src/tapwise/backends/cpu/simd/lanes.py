"""Making vectors, and moving values between their lanes."""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tapwise.backends.cpu.simd import emit
from tapwise.backends.cpu.simd.types import Known, Vector, element_of, llvm_type, value_of


@intrinsic
def known(typingctx, literal):
    """An integer literal as a constant that stays one when it is passed to a routine."""
    value = value_of(literal)
    if value is None:
        return None
    return Known(value)(literal), lambda context, builder, signature, arguments: emit.I64(value)


@intrinsic
def splat(typingctx, scalar, lanes):
    if value_of(lanes) is None:
        return None
    result = Vector(element_of(scalar), value_of(lanes))
    return result(scalar, lanes), lambda context, builder, signature, x: emit.broadcast(builder, x[0], result.lanes)


@intrinsic
def zeros(typingctx, like, lanes):
    """A vector of zeros with the elements of `like`: a dtype's name, a pointer, a scalar or a vector."""
    if value_of(lanes) is None or like == types.unicode_type:
        return None
    result = Vector(element_of(like), value_of(lanes))
    return result(like, lanes), lambda context, builder, signature, arguments: llvm_type(result)(None)


@intrinsic
def iota(typingctx, lanes):
    """0, 1, 2, ... as int32."""
    if value_of(lanes) is None:
        return None
    result = Vector(types.int32, value_of(lanes))
    indices = ir.Constant(llvm_type(result), list(range(result.lanes)))
    return result(lanes), lambda context, builder, signature, arguments: indices


@intrinsic
def lane(typingctx, vector, index):
    return vector.element(vector, types.int64), lambda context, builder, signature, x: builder.extract_element(*x)


@intrinsic
def total(typingctx, vector):
    """The sum of a power of two of lanes, as a tree."""

    def generate(context, builder, signature, arguments):
        add = builder.fadd if isinstance(vector.element, types.Float) else builder.add
        sums = arguments[0]
        while half := sums.type.count // 2:
            sums = add(*(emit.shuffle(builder, sums, sums, range(start, start + half)) for start in (0, half)))
        return builder.extract_element(sums, emit.I32(0))

    return vector.element(vector), generate


@intrinsic
def any_lane(typingctx, mask):
    def generate(context, builder, signature, arguments):
        return emit.call(builder, "vector.reduce.or", arguments[0], result=ir.IntType(1))

    return types.boolean(mask), generate
