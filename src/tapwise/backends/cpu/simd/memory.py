"""Pointers, loads and stores. Indices count elements and are 64 bits wide."""

import operator

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from tapwise.backends.cpu.simd import emit
from tapwise.backends.cpu.simd.emit import I32, I64
from tapwise.backends.cpu.simd.types import Pointer, Vector, is_absent, stored_type, value_of


def _register_shift(operation, backwards):
    @type_callable(operation)
    def _type(context):
        def typer(pointer, elements):
            applies = isinstance(pointer, Pointer) and isinstance(elements, types.Integer)
            return pointer(pointer, types.int64) if applies else None

        return typer

    @lower_builtin(operation, Pointer, types.int64)
    def _shift(context, builder, signature, arguments):
        return builder.gep(arguments[0], [builder.neg(arguments[1]) if backwards else arguments[1]])


for _operation in (operator.add, operator.iadd, operator.sub, operator.isub):
    _register_shift(_operation, backwards=_operation in (operator.sub, operator.isub))


@type_callable(operator.getitem)
def _type_get(context):
    return lambda pointer, index: pointer.element(pointer, types.int64) if isinstance(pointer, Pointer) else None


@type_callable(operator.setitem)
def _type_set(context):
    def typer(pointer, index, value):
        applies = isinstance(pointer, Pointer) and isinstance(value, types.Number | types.Boolean)
        return types.none(pointer, types.int64, value) if applies else None

    return typer


@lower_builtin(operator.getitem, Pointer, types.int64)
def _get(context, builder, signature, arguments):
    return emit.read(builder, builder.gep(arguments[0], [arguments[1]]), signature.args[0].dtype)


@lower_builtin(operator.setitem, Pointer, types.int64, types.Any)
def _set(context, builder, signature, arguments):
    pointer, index, value = arguments
    emit.write(builder, builder.gep(pointer, [index]), signature.args[0].dtype, value, signature.args[2])
    return context.get_dummy_value()


def _count_type(count):
    return types.none if is_absent(count) else types.int64


@intrinsic
def load(typingctx, pointer, index, lanes, count=None):
    """The vector at `pointer + index`. Given `count`, only that many lanes are read, and the rest are zero."""
    width = value_of(lanes)
    if width is None:
        return None

    def generate(context, builder, signature, arguments):
        mask = None if is_absent(count) else emit.first_lanes(builder, arguments[3], width)
        return emit.read(builder, builder.gep(arguments[0], [arguments[1]]), pointer.dtype, width, mask)

    return Vector(pointer.element, width)(pointer, types.int64, lanes, _count_type(count)), generate


@intrinsic
def store(typingctx, pointer, index, vector, count=None):
    """Writes `vector`, or its first `count` lanes, at `pointer + index`, converted to the pointer's type."""

    def generate(context, builder, signature, arguments):
        mask = None if is_absent(count) else emit.first_lanes(builder, arguments[3], vector.lanes)
        emit.write(builder, builder.gep(arguments[0], [arguments[1]]), pointer.dtype, arguments[2], vector, mask)

    return types.none(pointer, types.int64, vector, _count_type(count)), generate


@intrinsic
def stream(typingctx, pointer, index, vector):
    """Writes whole, aligned cache lines past the caches, without reading them first. A `fence` must follow."""

    def generate(context, builder, signature, arguments):
        at = builder.bitcast(builder.gep(arguments[0], [arguments[1]]), arguments[2].type.as_pointer())
        builder.store(arguments[2], at, align=64).set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return types.none(pointer, types.int64, vector), generate


@intrinsic
def fence(typingctx):
    """Makes what this thread has streamed visible to the others."""

    def generate(context, builder, signature, arguments):
        builder.fence("seq_cst")

    return types.none(), generate


@intrinsic
def copy_bytes(typingctx, dst, src, count):
    """C's `memcpy`."""

    def generate(context, builder, signature, arguments):
        cgutils.raw_memcpy(builder, *arguments, itemsize=1)

    return types.none(dst, src, types.int64), generate


def _prefetcher(locality):
    @intrinsic
    def ask(typingctx, pointer, index):
        def generate(context, builder, signature, arguments):
            at = builder.bitcast(builder.gep(arguments[0], [arguments[1]]), cgutils.voidptr_t)
            declared = ir.FunctionType(ir.VoidType(), [at.type, I32, I32, I32])
            function = cgutils.get_or_insert_function(builder.module, declared, "llvm.prefetch.p0")
            builder.call(function, [at, I32(0), I32(locality), I32(1)])  # to read, as data

        return types.none(pointer, types.int64), generate

    return ask


#: Each asks for the cache line of `pointer + index`, which may be any address: for level 1, and for level 2.
prefetch, prefetch_far = _prefetcher(3), _prefetcher(2)


@intrinsic
def address(typingctx, pointer):
    """Of a pointer or a local array."""
    return types.int64(pointer), lambda context, builder, signature, arguments: builder.ptrtoint(arguments[0], I64)


@intrinsic
def pointer_to(typingctx, place, dtype):
    """An address or a pointer, as a pointer to `dtype`: a name, or another pointer whose type to take."""
    name = dtype.dtype if isinstance(dtype, Pointer) else value_of(dtype)
    if name is None:
        return None

    def generate(context, builder, signature, arguments):
        cast = builder.bitcast if isinstance(place, Pointer) else builder.inttoptr
        return cast(arguments[0], stored_type(name).as_pointer())

    return Pointer(name)(place if isinstance(place, Pointer) else types.int64, dtype), generate
