"""The types of values in a kernel, beside Numba's own scalars and tuples."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typeconv import Conversion
from numba.extending import models, register_model

HALVES = ("float16", "bfloat16")


def scalar_type(dtype: str) -> Any:
    """The type of an element of `dtype` once it is loaded."""
    return types.float32 if dtype in HALVES else types.uint8 if dtype == "bool" else getattr(types, dtype)


class Pointer(types.Type):  # type: ignore[misc]
    """The address of elements of `dtype`, which need not be aligned."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        super().__init__(f"{dtype}*")

    @property
    def element(self) -> Any:
        return scalar_type(self.dtype)


class Vector(types.Type):  # type: ignore[misc]
    """`lanes` numbers or booleans. LLVM spreads it over as many registers as it takes."""

    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element}x{lanes}")


class Local(types.Type):  # type: ignore[misc]
    """A small array on the stack. It lives in registers if every index is known once loops are unrolled."""

    def __init__(self, item: Any) -> None:
        self.item = item
        super().__init__(f"local({item})")


class Known(types.Integer):  # type: ignore[misc]
    """An int64 whose `value` is part of its type. Unlike Numba's literals, it stays so through calls and tuples."""

    def __init__(self, value: int) -> None:
        self.value = value
        super().__init__(f"known({value})", 64, True)

    def __str__(self) -> str:
        return "int64"  # Numba finds a number's dtype from this

    def can_convert_to(self, typingctx: Any, other: Any) -> Any:
        return Conversion.promote if other == types.int64 else typingctx.can_convert(types.int64, other)

    def unify(self, typingctx: Any, other: Any) -> Any:
        return typingctx.unify_pairs(types.int64, other)


class Tag(types.Type):  # type: ignore[misc]
    """Any other compile-time `value`, such as a string. Only intrinsics and generic routines can look at it."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"tag({value!r})")


def stored_type(dtype: str) -> ir.Type:
    """The LLVM type of an element in memory. Halves are held as their bits."""
    return ir.IntType(16) if dtype in HALVES else llvm_type(scalar_type(dtype))


def llvm_type(of: Any) -> ir.Type:
    """The LLVM type of a scalar or a vector."""
    if isinstance(of, Vector):
        return ir.VectorType(llvm_type(of.element), of.lanes)
    if isinstance(of, types.Float):
        return ir.DoubleType() if of.bitwidth == 64 else ir.FloatType()
    return ir.IntType(1 if of == types.boolean else of.bitwidth)


def element_of(of: Any) -> Any:
    """The scalar type of a pointer, a vector, a scalar, or the name of a dtype."""
    if isinstance(of, Pointer | Vector):
        return of.element
    if isinstance(of, Tag | types.StringLiteral):
        return scalar_type(value_of(of))
    return types.int64 if isinstance(of, Known) else types.unliteral(of)


def like(shape: Any, element: Any) -> Any:
    """A vector of `element` if `shape` is a vector, else a scalar."""
    return Vector(element, shape.lanes) if isinstance(shape, Vector) else element


def value_of(of: Any) -> Any:
    """The value of a constant or a literal, else None. An intrinsic that returns None is retried with literals."""
    return of.value if isinstance(of, Known | Tag) else getattr(of, "literal_value", None)


def is_absent(of: Any) -> bool:
    """Whether an optional argument is None or left out."""
    return of is None or isinstance(of, types.NoneType | types.Omitted)


def _register(kind: type, represent: Any) -> None:
    class Model(models.PrimitiveModel):  # type: ignore[misc]
        def __init__(self, manager: Any, of: Any) -> None:
            super().__init__(manager, of, represent(manager, of))

    register_model(kind)(Model)


_register(Pointer, lambda manager, of: stored_type(of.dtype).as_pointer())
_register(Vector, lambda manager, of: llvm_type(of))
_register(Local, lambda manager, of: manager.lookup(of.item).get_value_type().as_pointer())
_register(Known, lambda manager, of: ir.IntType(64))
_register(Tag, lambda manager, of: ir.IntType(64))
