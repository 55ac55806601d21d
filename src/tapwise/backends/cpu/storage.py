"""Memory that a kernel has without a workspace: constant tables, and buffers on its stack."""

from typing import Any, Self

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import ArrayLike, NDArray

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.simd.emit import I64
from tapwise.backends.cpu.simd.types import Pointer, value_of

CACHE_LINE = 64


def spread_pitch(nbytes: int) -> int:
    """For rows of `nbytes`: an odd number of lines, which spreads them over the cache's sets, unless they share one."""
    return nbytes if nbytes < CACHE_LINE else (-(-nbytes // CACHE_LINE) | 1) * CACHE_LINE


class Table(int):
    """The address of some int64 values, which it keeps alive. Unlike a tuple's, its length is not compiled in."""

    values: NDArray[Any]

    def __new__(cls, values: ArrayLike) -> Self:
        held = np.array(values, np.int64).ravel()
        table = super().__new__(cls, held.ctypes.data)
        table.values = held
        return table


@simd.routine
def entries(table):
    """A pointer to the values of a `Table`."""
    return simd.pointer_to(table, "int64")


@intrinsic
def stack_bytes(typingctx, count):
    """A pointer to a constant `count` of uninitialised bytes, which start on a cache line."""
    if value_of(count) is None:
        return None

    def generate(context, builder, signature, arguments):
        with builder.goto_entry_block():  # Numba's own helper would zero it, which LLVM takes minutes to optimise
            buffer = builder.alloca(ir.ArrayType(ir.IntType(8), value_of(count)))
        buffer.align = CACHE_LINE
        return builder.gep(buffer, [I64(0), I64(0)])

    return Pointer("uint8")(count), generate
