"""What threads need to coordinate: sequentially consistent operations on int64 words, and calls into C."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tapwise.backends.cpu import isa
from tapwise.backends.cpu.simd.emit import I32, I64

_ORDER = "seq_cst"


def _read_modify_write(operation):
    @intrinsic
    def modify(typingctx, word, value):
        return types.int64(word, types.int64), lambda context, builder, _, x: builder.atomic_rmw(operation, *x, _ORDER)

    return modify


#: Each takes a pointer and a value, and returns what the word held before.
fetch_add, exchange = _read_modify_write("add"), _read_modify_write("xchg")


@intrinsic
def peek(typingctx, word):
    return types.int64(word), lambda context, builder, signature, x: builder.load_atomic(x[0], _ORDER, 8)


@intrinsic
def replace(typingctx, word, expected, value):
    """Writes `value` if the word holds `expected`, and says whether it did."""

    def generate(context, builder, signature, arguments):
        return builder.extract_value(builder.cmpxchg(*arguments, _ORDER), 1)

    return types.boolean(word, types.int64, types.int64), generate


@intrinsic
def pause(typingctx):
    """Tells the processor that this thread is spinning."""

    def generate(context, builder, signature, arguments):
        if isa.host().is_arm:
            name, operands = "llvm.aarch64.hint", [I32(1)]  # yield
        elif isa.host().has("sse2"):
            name, operands = "llvm.x86.sse2.pause", []
        else:
            return
        declared = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(cgutils.get_or_insert_function(builder.module, declared, name), operands)

    return types.none(), generate


@intrinsic
def call_c(typingctx, function, arguments):
    """Calls the function at an address with a tuple of integers, and drops its result."""

    def generate(context, builder, signature, values):
        callee = builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [I64] * len(arguments)).as_pointer())
        builder.call(callee, cgutils.unpack_tuple(builder, values[1]))

    return types.none(types.int64, types.UniTuple(types.int64, len(arguments))), generate
