"""Loops that LLVM must unroll, and the arrays that this keeps in registers."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from tapwise.backends.cpu.simd.emit import I64
from tapwise.backends.cpu.simd.types import Local, value_of

_HEADER = ".unrolled"  # ends the name of an instruction in the first block of such a loop


class _Counter(types.SimpleIteratorType):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("unrolled", types.int64)


@register_model(_Counter)
class _CounterModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, of: Any) -> None:
        super().__init__(manager, of, [("index", types.EphemeralPointer(types.int64)), ("stop", types.int64)])


@intrinsic
def unrolled(typingctx, count):
    """`range(count)` with no loop left, however long its body. LLVM must be able to fold `count` to a constant."""

    def generate(context, builder, signature, arguments):
        index = cgutils.alloca_once_value(builder, I64(0))
        return cgutils.pack_struct(builder, [index, arguments[0]])

    return _Counter()(types.int64), generate


@lower_builtin("iternext", _Counter)
@iternext_impl(RefType.UNTRACKED)
def _advance(context, builder, signature, arguments, result):
    slot, stop = cgutils.unpack_tuple(builder, arguments[0], 2)
    index = builder.load(slot, name=builder.function.scope.deduplicate("index") + _HEADER)
    result.set_valid(builder.icmp_signed("<", index, stop))
    result.yield_(index)
    builder.store(builder.add(index, I64(1)), slot)


def mark_unrolled_loops(function: ir.Function) -> None:
    """LLVM reads a loop's hints from the branches to its header, which do not exist yet when the header is made."""
    module = function.module
    for header in function.blocks:
        if any(instruction.name.endswith(_HEADER) for instruction in header.instructions):
            hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.full")])
            loop = module.add_metadata([ir.MetaDataString(module, header.name)])
            loop.operands = (loop, hint)  # a loop's node must name itself first
            for block in function.blocks:
                if any(operand is header for operand in block.terminator.operands):
                    block.terminator.set_metadata("llvm.loop", loop)


@intrinsic
def local(typingctx, fill, rows, columns=None):
    """A stack array of `rows * columns` copies of `fill`, with one index. The sizes are constants."""
    sizes = [value_of(rows), 1 if columns is None else value_of(columns)]
    if None in sizes:
        return None

    def generate(context, builder, signature, arguments):
        count = sizes[0] * sizes[1]
        array = cgutils.alloca_once(builder, ir.ArrayType(arguments[0].type, count))
        first = builder.gep(array, [I64(0), I64(0)])
        for index in range(count):
            builder.store(arguments[0], builder.gep(first, [I64(index)]))
        return first

    return Local(types.unliteral(fill))(types.unliteral(fill), rows, columns or types.none), generate


@type_callable(operator.getitem)
def _type_get(context):
    return lambda array, index: array.item(array, types.int64) if isinstance(array, Local) else None


@type_callable(operator.setitem)
def _type_set(context):
    return lambda array, index, value: types.none(array, types.int64, array.item) if isinstance(array, Local) else None


@lower_builtin(operator.getitem, Local, types.int64)
def _get(context, builder, signature, arguments):
    return builder.load(builder.gep(arguments[0], [arguments[1]]))


@lower_builtin(operator.setitem, Local, types.int64, types.Any)
def _set(context, builder, signature, arguments):
    builder.store(arguments[2], builder.gep(arguments[0], [arguments[1]]))
    return context.get_dummy_value()
