"""Stacks of 36 matrices, one for each pair of points, and their products."""

from typing import Any, NamedTuple

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.winograd.transforms import POINTS
from tapwise.backends.cpu.conv.winograd.wishes import grant
from tapwise.backends.cpu.product import accumulate
from tapwise.backends.cpu.storage import CACHE_LINE
from tapwise.backends.schedule import Schedule
from tapwise.problems import dtypes

MATRICES = POINTS * POINTS


class Stacks(NamedTuple):
    """Some stacks in scratch memory, end to end. `row` and `matrix` are strides."""

    start: Any
    row: int
    matrix: int

    @classmethod
    def create(cls, schedule: Schedule, dtype: str, count: int, rows: int, columns: int) -> "Stacks":
        line = CACHE_LINE // dtypes.ITEMSIZE[dtype]
        matrix = (-(-rows * columns // line) | 1) * line  # odd, to spread a transform's vectors over the cache's sets
        return cls(schedule.scratch((count, MATRICES, matrix), dtype), columns, matrix)


@simd.routine
def stack_at(stacks, index):
    return Stacks(stacks.start + index * MATRICES * stacks.matrix, stacks.row, stacks.matrix)


@simd.outlined
def multiply(c, a, a_row, a_step, b, rows, depth, adds, wishes, tile):
    """C = A @ B, or C += A @ B, for each matrix of three stacks. B and C are one register tile wide.

    Each operand is read once, often from beyond the level-2 cache, so a product fetches the next one's as it goes.
    """
    width, row_tiles = tile.VECTORS * tile.LANES, (rows + tile.ROWS - 1) // tile.ROWS
    a_pace, b_pace = a.matrix // (row_tiles * depth) + 1, b.matrix // (row_tiles * depth) + 1
    granted, burst = 0, wishes[0] // (MATRICES * row_tiles) + 1
    for index in range(MATRICES):
        a_matrix, b_matrix = a.start + index * a.matrix, b.start + index * b.matrix
        a_next, b_next = a_matrix + a.matrix, b_matrix + b.matrix
        for top in range(0, rows, tile.ROWS):
            granted = grant(wishes, granted, burst)
            a_rows = simd.local(a_matrix, tile.ROWS)
            for i in simd.unrolled(tile.ROWS):
                a_rows[i] = a_matrix + simd.minimum(top + i, rows - 1) * a_row
            sums = simd.local(simd.zeros(c.start, tile.LANES), tile.ROWS, tile.VECTORS)
            for k in range(depth):
                simd.prefetch(a_next, 0)
                simd.prefetch(b_next, 0)
                a_next, b_next = a_next + a_pace, b_next + b_pace
                a_column = simd.local(a_matrix, tile.ROWS)
                for i in simd.unrolled(tile.ROWS):
                    a_column[i] = a_rows[i] + k * a_step
                accumulate(sums, a_column, 0, b_matrix + k * width, 0, 1, tile)
            place = c.start + (index * c.matrix + top * width)
            if adds:
                for i in simd.unrolled(tile.ROWS * tile.VECTORS):
                    sums[i] += simd.load(place, i * tile.LANES, tile.LANES)
            for i in simd.unrolled(tile.ROWS * tile.VECTORS):
                simd.store(place, i * tile.LANES, sums[i])
    wishes[0] = 0
