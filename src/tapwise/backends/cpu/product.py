"""A matrix product whose sums stay in registers.

A tile of C has `ROWS` rows of `VECTORS` vectors. Each step broadcasts one element from each of `ROWS` rows of A,
and multiplies them by one row of a panel of B. A is reached through a pointer for each row, so it needs no packing.

A bundled product runs as many independent products as there are lanes: each element of A, B and C is a vector.
"""

from typing import Any, NamedTuple

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.isa import Isa
from tapwise.backends.cpu.launch import Constant

#: Steps between two visits to C. A panel of B that deep fits a 32 KiB level-1 cache on AVX2, beside rows of A.
DEPTH = 320


class Tile(NamedTuple):
    """The shape of a register tile. Each capital is a `Constant`."""

    ROWS: Any
    VECTORS: Any
    LANES: Any
    BUNDLED: Any
    depth: int = DEPTH

    @classmethod
    def fitting(cls, isa: Isa, vectors: int, lanes: int, bundled: bool) -> "Tile":
        """The tallest tile `vectors` wide: three quarters of the registers hold sums, and the rest operands."""
        rows = min(isa.registers * 3 // 4 // vectors, 8)  # each row takes a general register for its pointer
        return cls(Constant(rows), Constant(vectors), Constant(lanes), Constant(bundled))

    @property
    def width(self) -> int:
        """Numbers in a row of a panel."""
        return int(self.VECTORS.value * self.LANES.value)


class Matrix(NamedTuple):
    """For A, `row` and `step` are the strides of its rows and its depth. For B, those of its panels and its depth."""

    start: Any
    row: int
    step: int


@simd.routine
def accumulate(sums, a_rows, a_step, b, b_step, depth, tile):
    """`sums[i, :] += a_rows[i][k * a_step] * b[k * b_step + :]` for each k. Both of the first two are local arrays."""
    b_row = simd.local(sums[0], tile.VECTORS)
    for k in range(depth):
        for j in simd.unrolled(tile.VECTORS):
            b_row[j] = simd.load(b, k * b_step + j * tile.LANES, tile.LANES)
        for i in simd.unrolled(tile.ROWS):
            at = a_rows[i] + k * a_step
            a = simd.load(at, 0, tile.LANES) if tile.BUNDLED else simd.splat(at[0], tile.LANES)
            for j in simd.unrolled(tile.VECTORS):
                sums[i * tile.VECTORS + j] = simd.fma(a, b_row[j], sums[i * tile.VECTORS + j])


@simd.routine
def _multiply_panel(c, c_pitch, a, a_pitch, a_step, b, b_step, rows, depth, adds, tile):
    for top in range(0, rows, tile.ROWS):
        a_rows = simd.local(a, tile.ROWS)
        for i in simd.unrolled(tile.ROWS):
            a_rows[i] = a + simd.minimum(top + i, rows - 1) * a_pitch  # rows past the edge repeat the last
        sums = simd.local(simd.zeros(c, tile.LANES), tile.ROWS, tile.VECTORS)
        accumulate(sums, a_rows, a_step, b, b_step, depth, tile)
        for i in simd.unrolled(tile.ROWS):
            if top + i < rows:
                for j in simd.unrolled(tile.VECTORS):
                    at, value = (top + i) * c_pitch + j * tile.LANES, sums[i * tile.VECTORS + j]
                    simd.store(c, at, value + simd.load(c, at, tile.LANES) if adds else value)


@simd.outlined
def multiply(c, c_pitch, a, b, rows, panels, depth, adds, tile):
    """C = A @ B, or C += A @ B if `adds`. C has `rows` rows, `c_pitch` apart, of `panels` whole panels.

    The order of each sum depends on the depths alone, so its bits do not depend on the rows around it.
    """
    passes = (depth + tile.depth - 1) // tile.depth
    for index in range(passes):
        first, last = depth * index // passes, depth * (index + 1) // passes
        for panel in range(panels):
            c_panel, b_panel = c + panel * tile.VECTORS * tile.LANES, b.start + panel * b.row + first * b.step
            a_rows = a.start + first * a.step
            _multiply_panel(
                c_panel, c_pitch, a_rows, a.row, a.step, b_panel, b.step, rows, last - first, adds | (index > 0), tile
            )
