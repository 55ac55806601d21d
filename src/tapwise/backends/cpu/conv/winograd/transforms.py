"""The transforms of F(4x4, 3x3), on vectors of channels.

With `*` elementwise, a tile of y is `result(data(x) * weights(w))`, and dw is `filter_result(data(x) * gradient(dy))`.
Each applies one rule down the columns of a square and then along its rows.

The points are 0, ±5/8, ±3/2 and infinity. They magnify the rounding error of the sums 4.8 times, against 10.8 for the
usual 0, ±1, ±2, and no other symmetric pairs do 1% better. Their powers are exact in float32.
"""

from collections.abc import Callable
from typing import Any

from tapwise.backends.cpu import simd

TAPS, TILE, POINTS = 3, 4, 6  # along one axis
A, B = 5 / 8, 3 / 2
A2, B2 = A * A, B * B
# The denominators of Lagrange's polynomials at ±A and ±B. That at 0 is folded into `_spread`.
OVER_A, OVER_B = 1 / (2 * A2 * (A2 - B2)), 1 / (2 * B2 * (B2 - A2))


@simd.routine
def _spread(line, size):
    """Bᵀ: each point's row holds the polynomial whose roots are the other points."""
    d0, d1, d2, d3, d4, d5 = line[0], line[1], line[2], line[3], line[4], line[5]
    even_a, odd_a = simd.fma(d2, -B2, d4), simd.fma(d1, -B2, d3)
    even_b, odd_b = simd.fma(d2, -A2, d4), simd.fma(d1, -A2, d3)
    line[0] = simd.fma(even_a, 1 / (A2 * B2), simd.fma(d2, -1 / B2, d0))
    line[1], line[2] = simd.fma(odd_a, A, even_a), simd.fma(odd_a, -A, even_a)
    line[3], line[4] = simd.fma(odd_b, B, even_b), simd.fma(odd_b, -B, even_b)
    line[5] = simd.fma(odd_a, -A2, simd.fma(d3, -B2, d5))


@simd.routine
def _evaluate(line, size):
    """The values at the points of a polynomial with `size` coefficients."""
    even_a, even_b = simd.fma(line[2], A2, line[0]), simd.fma(line[2], B2, line[0])
    odd_a = odd_b = line[1]
    if size == TILE:
        odd_a, odd_b = simd.fma(line[3], A2, odd_a), simd.fma(line[3], B2, odd_b)
    line[5] = line[size - 1]
    line[1], line[2] = simd.fma(odd_a, A, even_a), simd.fma(odd_a, -A, even_a)
    line[3], line[4] = simd.fma(odd_b, B, even_b), simd.fma(odd_b, -B, even_b)


@simd.routine
def _collect(line, size):
    """The transpose of `_evaluate`, over the denominators: `size` results."""
    even_a, odd_a, even_b, odd_b = line[1] + line[2], line[1] - line[2], line[3] + line[4], line[3] - line[4]
    line[0] = simd.fma(even_a, OVER_A, simd.fma(even_b, OVER_B, line[0]))
    line[1] = simd.fma(odd_a, OVER_A * A, odd_b * (OVER_B * B))
    line[2] = simd.fma(
        even_a, OVER_A * A2, even_b * (OVER_B * B2) if size == TILE else simd.fma(even_b, OVER_B * B2, line[5])
    )
    line[3] = simd.fma(odd_a, OVER_A * A2 * A, simd.fma(odd_b, OVER_B * B2 * B, line[5]))


def _on_squares(rule: Callable[..., None], inputs: int, outputs: int) -> Any:
    size = min(inputs, outputs)

    @simd.routine
    def transform(source, source_row, source_column, target, target_row, target_column, adds, LANES):
        """Returns a vector that is zero if all results are finite, and else holds a NaN."""
        zero = probe = simd.zeros(target, LANES)
        square, line = simd.local(zero, POINTS, POINTS), simd.local(zero, POINTS)
        for j in simd.unrolled(inputs):
            for i in simd.unrolled(inputs):
                line[i] = simd.load(source + j * source_column, i * source_row, LANES)
            rule(line, size)
            for i in simd.unrolled(outputs):
                square[i * POINTS + j] = line[i]
        for i in simd.unrolled(outputs):
            for j in simd.unrolled(inputs):
                line[j] = square[i * POINTS + j]
            rule(line, size)
            for j in simd.unrolled(outputs):
                place = target + i * target_row + j * target_column
                simd.store(place, 0, line[j] + simd.load(place, 0, LANES) if adds else line[j])
                probe = simd.fma(line[j], zero, probe)
        return probe

    return transform


data = _on_squares(_spread, POINTS, POINTS)
weights = _on_squares(_evaluate, TAPS, POINTS)
gradient = _on_squares(_evaluate, TILE, POINTS)
result = _on_squares(_collect, POINTS, TILE)
filter_result = _on_squares(_collect, POINTS, TAPS)
