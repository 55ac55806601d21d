"""Operators on vectors, and functions of scalars and vectors alike.

The operands take one type: that of the first vector among them, else float32 if any is one, else Numba's choice.
So a literal never widens float32 arithmetic here, as it does in Numba's own scalar operators.
Nothing is reassociated, and only `fma` fuses, so a result does not depend on how LLVM arranges the code.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, type_callable

from tapwise.backends.cpu.simd import emit
from tapwise.backends.cpu.simd.types import Known, Vector, element_of, like, llvm_type

#: The builder's method for floats, for signed integers, and for the rest.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "truediv": ("fdiv", None, None),
    "and": (None, "and_", "and_"),
    "or": (None, "or_", "or_"),
    "xor": (None, "xor", "xor"),
    "lshift": (None, "shl", "shl"),
    "rshift": (None, "ashr", "lshr"),
}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


def common_type(typingctx: Any, *operands: Any) -> Any:
    vectors = [operand for operand in operands if isinstance(operand, Vector)]
    if vectors:
        first = vectors[0]
        mixes_kinds = not _is_float(first) and any(map(_is_float, operands))
        if mixes_kinds or any(vector != first for vector in vectors):
            raise TypeError(f"operands of types {operands} need an explicit convert()")
        return first
    return types.float32 if types.float32 in operands else typingctx.unify_types(*operands)


def _is_float(of: Any) -> bool:
    return isinstance(element_of(of), types.Float)


def _kind(of: Any) -> int:
    return 0 if _is_float(of) else 1 if getattr(element_of(of), "signed", False) else 2


def _converted(builder: ir.IRBuilder, values: Any, sources: Any, target: Any) -> list[ir.Value]:
    return [emit.convert(builder, value, source, target) for value, source in zip(values, sources, strict=True)]


def _compare(builder: ir.IRBuilder, of: Any, symbol: str, left: ir.Value, right: ir.Value) -> ir.Value:
    floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
    return (floats, builder.icmp_signed, builder.icmp_unsigned)[_kind(of)](symbol, left, right)


def _register_binary(operation: Any, build: Callable[..., ir.Value], compares: bool = False) -> None:
    @type_callable(operation)
    def _type(context):
        def typer(left, right):
            if not isinstance(left, Vector) and not isinstance(right, Vector):
                return None
            common = common_type(context, left, right)
            return like(common, types.boolean) if compares else common

        return typer

    def generate(context, builder, signature, arguments):
        common = common_type(context.typing_context, *signature.args)
        return build(builder, common, *_converted(builder, arguments, signature.args, common))

    for operands in ((Vector, Vector), (Vector, types.Any), (types.Any, Vector)):
        lower_builtin(operation, *operands)(generate)


def _register_unary(operation: Any, operand_type: type, build: Callable[..., ir.Value], result: Any = None) -> None:
    type_callable(operation)(lambda context: lambda x: (result or x) if isinstance(x, operand_type) else None)
    lower_builtin(operation, operand_type)(lambda context, builder, signature, x: build(builder, signature.args[0], *x))


for _name, _methods in _INSTRUCTIONS.items():
    for _form in (f"__{_name}__", f"__i{_name}__"):
        _register_binary(
            getattr(operator, _form),
            lambda builder, of, left, right, methods=_methods: getattr(builder, methods[_kind(of)])(left, right),
        )
for _name, _symbol in _COMPARISONS.items():
    _register_binary(
        getattr(operator, _name),
        lambda builder, of, left, right, symbol=_symbol: _compare(builder, of, symbol, left, right),
        compares=True,
    )
_register_unary(operator.neg, Vector, lambda builder, of, x: builder.fneg(x) if _is_float(of) else builder.neg(x))
_register_unary(operator.invert, Vector, lambda builder, of, x: builder.not_(x))
_register_unary(bool, Known, lambda builder, of, x: ir.IntType(1)(int(of.value != 0)), types.boolean)


def _elementwise(typingctx: Any, operands: tuple[Any, ...], build: Callable[..., ir.Value]) -> Any:
    common = common_type(typingctx, *operands)

    def generate(context, builder, signature, arguments):
        return build(builder, common, *_converted(builder, arguments, operands, common))

    return common(*operands), generate


def _llvm(name: str) -> Callable[..., ir.Value]:
    return lambda builder, of, *values: emit.call(builder, name, *values)


def _pick(symbol: str) -> Callable[..., ir.Value]:
    return lambda builder, of, a, b: builder.select(_compare(builder, of, symbol, a, b), a, b)


@intrinsic
def fma(typingctx, a, b, c):
    """`a * b + c`, rounded once where the processor can."""
    return _elementwise(typingctx, (a, b, c), _llvm("fmuladd"))


@intrinsic
def minimum(typingctx, a, b):
    """`a if a < b else b`, so `b` if either is NaN. It compiles much faster than `min`."""
    return _elementwise(typingctx, (a, b), _pick("<"))


@intrinsic
def maximum(typingctx, a, b):
    """`a if a > b else b`, so `b` if either is NaN."""
    return _elementwise(typingctx, (a, b), _pick(">"))


@intrinsic
def sqrt(typingctx, x):
    return _elementwise(typingctx, (x,), _llvm("sqrt"))


@intrinsic
def floor(typingctx, x):
    return _elementwise(typingctx, (x,), _llvm("floor"))


@intrinsic
def fabs(typingctx, x):
    return _elementwise(typingctx, (x,), _llvm("fabs"))


@intrinsic
def select(typingctx, condition, if_true, if_false):
    """Lane by lane if `condition` is a vector. With a scalar condition it also takes pointers."""
    common = if_true if if_true == if_false else common_type(typingctx, if_true, if_false)
    if isinstance(condition, Vector):
        common = like(condition, element_of(common))

    def generate(context, builder, signature, arguments):
        choices = [
            value if source == common else emit.convert(builder, value, source, common)
            for value, source in zip(arguments[1:], (if_true, if_false), strict=True)
        ]
        return builder.select(arguments[0], *choices)

    return common(like(condition, types.boolean), if_true, if_false), generate


@intrinsic
def convert(typingctx, value, to):
    """`value` with the elements of `to`: a dtype's name, a pointer, a scalar, or a vector, which a scalar fills.

    A float that is out of an integer type's range, or NaN, must not be converted to it.
    """
    if to == types.unicode_type:
        return None
    result = like(value if isinstance(value, Vector) else to, element_of(to))
    return result(value, to), lambda context, builder, signature, x: emit.convert(builder, x[0], value, result)


@intrinsic
def bitcast(typingctx, value, to):
    """The bits of `value` as elements of the same size, of the type that `convert` would give."""
    if to == types.unicode_type:
        return None
    result = like(value, element_of(to))
    return result(value, to), lambda context, builder, signature, x: builder.bitcast(x[0], llvm_type(result))
