"""LLVM IR for the intrinsics. Each function takes scalars and vectors alike."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tapwise.backends.cpu import isa
from tapwise.backends.cpu.simd.types import HALVES, Vector, element_of, llvm_type, stored_type

I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
F32 = ir.FloatType()


def shaped(value: ir.Value, element: ir.Type) -> ir.Type:
    """The type that has the lanes of `value`, each an `element`."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def constant(of: ir.Type, value: float) -> ir.Constant:
    return ir.Constant(of, [value] * of.count if isinstance(of, ir.VectorType) else value)


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
    """Picks `lanes` from the two vectors laid end to end."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def broadcast(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    single = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, single, single, [0] * lanes)


def call(builder: ir.IRBuilder, name: str, *arguments: ir.Value, result: ir.Type = None) -> ir.Value:
    """Calls the LLVM intrinsic `name`, overloaded on its first argument, whose type is also the default result."""
    signature = ir.FunctionType(result or arguments[0].type, [argument.type for argument in arguments])
    full_name = f"llvm.{name}.{_suffix(arguments[0].type)}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, full_name), arguments)


def _suffix(of: ir.Type) -> str:
    return f"v{of.count}{of.element.intrinsic_name}" if isinstance(of, ir.VectorType) else str(of.intrinsic_name)


def convert(builder: ir.IRBuilder, value: ir.Value, source: Any, target: Any) -> ir.Value:
    """Converts between Numba types as C would, and broadcasts a scalar if `target` is a vector."""
    old, new = element_of(source), element_of(target)
    result = shaped(value, llvm_type(new))
    if isinstance(old, types.Float) and isinstance(new, types.Float):
        value = (builder.fpext if new.bitwidth > old.bitwidth else builder.fptrunc)(value, result)
    elif isinstance(old, types.Float):
        value = (builder.fptosi if new.signed else builder.fptoui)(value, result)
    elif isinstance(new, types.Float):
        value = (builder.sitofp if getattr(old, "signed", False) else builder.uitofp)(value, result)
    elif llvm_type(new).width < llvm_type(old).width:
        value = builder.trunc(value, result)
    else:
        value = (builder.sext if getattr(old, "signed", False) else builder.zext)(value, result)
    spreads = isinstance(target, Vector) and not isinstance(source, Vector)
    return broadcast(builder, value, target.lanes) if spreads else value


def first_lanes(builder: ir.IRBuilder, count: ir.Value, lanes: int) -> ir.Value:
    """The mask of the first `count` lanes. `count` is any int64."""
    count = builder.trunc(call(builder, "smax", call(builder, "smin", count, I64(lanes)), I64(0)), I32)
    indices = ir.Constant(ir.VectorType(I32, lanes), list(range(lanes)))
    return builder.icmp_signed("<", indices, broadcast(builder, count, lanes))


def read(builder: ir.IRBuilder, at: ir.Value, dtype: str, lanes: int | None = None, mask: ir.Value = None) -> ir.Value:
    """Loads an element or a vector, widening halves. Lanes that `mask` leaves out are not touched, and give zero."""
    stored = stored_type(dtype) if lanes is None else ir.VectorType(stored_type(dtype), lanes)
    at = builder.bitcast(at, stored.as_pointer())
    if mask is None:
        value = builder.load(at, align=1)
    else:
        value = _masked(builder, "load", stored, stored, at, I32(1), mask, stored(None))
    return widen(builder, value, dtype) if dtype in HALVES else value


def write(builder: ir.IRBuilder, at: ir.Value, dtype: str, value: ir.Value, of: Any, mask: ir.Value = None) -> None:
    """Stores `value`, of Numba type `of`, converted to `dtype`."""
    if dtype in HALVES:
        if element_of(of) == types.float64:
            value = _round_to_odd(builder, value)
        else:
            value = convert(builder, value, of, types.float32)
        value = narrow(builder, value, dtype)
    else:
        value = convert(builder, value, of, types.uint8 if dtype == "bool" else getattr(types, dtype))
    at = builder.bitcast(at, value.type.as_pointer())
    if mask is None:
        builder.store(value, at, align=1)
    else:
        _masked(builder, "store", value.type, ir.VoidType(), value, at, I32(1), mask)


def _masked(builder: ir.IRBuilder, access: str, vector: ir.Type, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    name = f"llvm.masked.{access}.{_suffix(vector)}.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def converts_float16() -> bool:
    """Whether the processor can. If not, LLVM would call a helper that the process may lack."""
    return isa.host().is_arm or isa.host().has("f16c")


def widen(builder: ir.IRBuilder, bits: ir.Value, dtype: str) -> ir.Value:
    """The float32 value of a half's bits."""
    words, floats = shaped(bits, I32), shaped(bits, F32)
    if dtype == "float16" and converts_float16():
        return builder.fpext(builder.bitcast(bits, shaped(bits, ir.HalfType())), floats)
    high = builder.shl(builder.zext(bits, words), constant(words, 16))
    if dtype == "bfloat16":
        return builder.bitcast(high, floats)
    fields = builder.lshr(builder.and_(high, constant(words, 0x7FFF_0000)), constant(words, 3))
    rebiased = builder.fmul(builder.bitcast(fields, floats), constant(floats, 2.0**112))
    special = builder.icmp_unsigned(">=", fields, constant(words, 0x1F << 23))
    size = builder.select(special, builder.bitcast(builder.or_(fields, constant(words, 0xFF << 23)), floats), rebiased)
    return call(builder, "copysign", size, builder.bitcast(high, floats))


def narrow(builder: ir.IRBuilder, value: ir.Value, dtype: str) -> ir.Value:
    """The bits of the half nearest to a float32 value, ties to even. NaN stays NaN."""
    words, halves = shaped(value, I32), shaped(value, I16)
    if dtype == "float16" and converts_float16():
        return builder.bitcast(builder.fptrunc(value, shaped(value, ir.HalfType())), halves)

    def word(number: int) -> ir.Constant:
        return constant(words, number)

    def rounded(bits: ir.Value, dropped: int) -> ir.Value:
        odd = builder.and_(builder.lshr(bits, word(dropped)), word(1))
        return builder.lshr(builder.add(builder.add(bits, word(2 ** (dropped - 1) - 1)), odd), word(dropped))

    bits, is_nan = builder.bitcast(value, words), builder.fcmp_unordered("uno", value, value)
    high = builder.lshr(bits, word(16))
    if dtype == "bfloat16":
        return builder.trunc(builder.select(is_nan, builder.or_(high, word(0x40)), rounded(bits, 16)), halves)
    size = call(builder, "fabs", value)
    normal = call(
        builder, "umin", rounded(builder.sub(builder.bitcast(size, words), word(112 << 23)), 13), word(0x7C00)
    )
    # Adding 0.5 leaves a subnormal half's bits, rounded, at the end of the sum.
    tiny = builder.sub(builder.bitcast(builder.fadd(size, constant(size.type, 0.5)), words), word(126 << 23))
    finite = builder.select(builder.fcmp_ordered("<", size, constant(size.type, 2.0**-14)), tiny, normal)
    signed = builder.or_(builder.select(is_nan, word(0x7E00), finite), builder.and_(high, word(0x8000)))
    return builder.trunc(signed, halves)


def _round_to_odd(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """float64 to float32, such that a second rounding, to a half, gives what a single one would."""
    words = shaped(value, I32)
    near = builder.fptrunc(value, shaped(value, F32))
    exact, back = call(builder, "fabs", value), call(builder, "fabs", builder.fpext(near, value.type))
    truncated = builder.sub(builder.bitcast(near, words), builder.zext(builder.fcmp_ordered(">", back, exact), words))
    inexact = builder.zext(builder.fcmp_ordered("!=", back, exact), words)
    return builder.bitcast(builder.or_(truncated, inexact), near.type)
