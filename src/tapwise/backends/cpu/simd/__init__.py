"""The language of the CPU kernels: Numba's Python, with pointers and explicit vectors."""

from tapwise.backends.cpu.simd.arithmetic import bitcast, convert, fabs, floor, fma, maximum, minimum, select, sqrt
from tapwise.backends.cpu.simd.lanes import any_lane, every, iota, known, lane, splat, total, totals, transpose, zeros
from tapwise.backends.cpu.simd.loops import local, unrolled
from tapwise.backends.cpu.simd.memory import (
    address,
    copy_bytes,
    fence,
    load,
    pointer_to,
    prefetch,
    prefetch_far,
    store,
    stream,
)
from tapwise.backends.cpu.simd.routines import generic, outlined, routine

__all__ = [
    "address", "any_lane", "bitcast", "convert", "copy_bytes", "every", "fabs", "fence", "floor", "fma", "generic",
    "iota", "known", "lane", "load", "local", "maximum", "minimum", "outlined", "pointer_to", "prefetch",
    "prefetch_far", "routine", "select", "splat", "sqrt", "store", "stream", "total", "totals", "transpose",
    "unrolled", "zeros",
]  # fmt: skip
