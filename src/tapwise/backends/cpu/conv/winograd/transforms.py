"""The transforms of F(4x4, 3x3), on vectors of channels.

With `*` elementwise, a tile of y is `result(data(x) * weights(w))`, and dw is `filter_result(data(x) * gradient(dy))`.
Each applies one rule down the columns of a square and then along its rows.

The points are 0, ±5/8, ±3/2 and infinity. They magnify the rounding error of the sums 4.8 times, against 10.8 for the
usual 0, ±1, ±2, and their powers are exact in float32.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tapwise.backends.cpu.simd import emit
from tapwise.backends.cpu.simd.types import Vector, is_absent, llvm_type, value_of

TAPS, TILE, POINTS = 3, 4, 6  # along one axis
A, B = 5 / 8, 3 / 2
# The denominators of Lagrange's polynomials at ±A and ±B. That at 0 is folded into `_spread`.
OVER_A, OVER_B = 1 / (2 * A**2 * (A**2 - B**2)), 1 / (2 * B**2 * (B**2 - A**2))

Line = list[ir.Value]
#: `combine(base, factor, value, factor, value, ...)` is `base`, unless it is None, plus each value times its factor.
Combine = Callable[..., ir.Value]


def _spread(combine: Combine, d: Line, size: int) -> Line:
    """Each point takes the coefficients of the polynomial whose roots are the other points."""
    even_a, odd_a = combine(d[4], -(B**2), d[2]), combine(d[3], -(B**2), d[1])
    even_b, odd_b = combine(d[4], -(A**2), d[2]), combine(d[3], -(A**2), d[1])
    return [
        combine(d[0], -(B**-2), d[2], (A * B) ** -2, even_a),
        *(combine(even_a, point, odd_a) for point in (A, -A)),
        *(combine(even_b, point, odd_b) for point in (B, -B)),
        combine(d[5], -(B**2), d[3], -(A**2), odd_a),
    ]


def _evaluate(combine: Combine, c: Line, size: int) -> Line:
    """A polynomial's values at the points."""
    values = []
    for point in A, B:
        even, odd = combine(c[0], point**2, c[2]), combine(c[1], point**2, c[3]) if len(c) == TILE else c[1]
        values += [combine(even, point, odd), combine(even, -point, odd)]
    return [c[0], *values, c[-1]]


def _collect(combine: Combine, m: Line, size: int) -> Line:
    """The transpose of `_evaluate`, over the denominators."""
    pairs = [(combine(m[1], sign, m[2]), combine(m[3], sign, m[4])) for sign in (1, -1)]
    ends = {0: m[0], size - 1: m[5]}
    return [
        combine(ends.get(power), OVER_A * A**power, pairs[power % 2][0], OVER_B * B**power, pairs[power % 2][1])
        for power in range(size)
    ]


def _combine(builder: ir.IRBuilder, base: ir.Value, *terms: Any) -> ir.Value:
    for factor, value in zip(terms[::2], terms[1::2], strict=True):
        scale = emit.constant(value.type, float(factor))
        base = builder.fmul(value, scale) if base is None else emit.call(builder, "fmuladd", value, scale, base)
    return base


def _places(builder: ir.IRBuilder, square: Sequence[ir.Value], side: int) -> list[Line]:
    """The rows of a square that is given as its start and its two strides."""

    def steps(start: ir.Value, step: ir.Value) -> Line:
        return list(itertools.accumulate([[step]] * (side - 1), builder.gep, initial=start))

    start, row, column = square
    return [steps(first, column) for first in steps(start, row)]


def _on_squares(rule: Callable[[Combine, Line, int], Line], inputs: int, outputs: int) -> Any:
    """Emits the instructions itself, as Numba and LLVM would take half a second to unroll the same from loops."""

    @intrinsic
    def transform(typingctx, source, source_row, source_column, target, target_row, target_column, lanes, adds=None):
        """Writes or `adds` to the target. Returns a vector that is zero if all results are finite, else has a NaN."""
        vector, dtype = Vector(target.element, value_of(lanes)), target.dtype

        def generate(context, builder, signature, arguments):
            combine, probe = functools.partial(_combine, builder), llvm_type(vector)(None)
            columns = [
                rule(combine, [emit.read(builder, place, dtype, vector.lanes) for place in column], outputs)
                for column in zip(*_places(builder, arguments[:3], inputs), strict=True)
            ]
            for places, *row in zip(_places(builder, arguments[3:6], outputs), *columns, strict=True):
                for place, value in zip(places, rule(combine, row, outputs), strict=True):
                    probe = combine(probe, 0, value)
                    if not is_absent(adds):
                        total = builder.fadd(value, emit.read(builder, place, dtype, vector.lanes))
                        value = builder.select(arguments[7], total, value)
                    emit.write(builder, place, dtype, value, vector)
            return probe

        strides = types.int64, types.int64
        return vector(source, *strides, target, *strides, lanes, types.none if is_absent(adds) else adds), generate

    return transform


data = _on_squares(_spread, POINTS, POINTS)
weights = _on_squares(_evaluate, TAPS, POINTS)
gradient = _on_squares(_evaluate, TILE, POINTS)
result = _on_squares(_collect, POINTS, TILE)
filter_result = _on_squares(_collect, POINTS, TAPS)
