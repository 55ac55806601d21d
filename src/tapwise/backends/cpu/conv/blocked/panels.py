"""The product of both passes. A register tile broadcasts elements of x, and multiplies them by rows of a panel.

A panel is a few vectors of output channels: of the weights in the forward pass, and of dy in backward-filter. An
element of x lies at a position's offset plus a weight's. One of those two picks a row of sums, and the other is summed.
"""

from typing import Any, NamedTuple

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.blocked.division import BlockedLayer
from tapwise.backends.cpu.conv.epilogue import clamp
from tapwise.backends.cpu.conv.images import load_lanes
from tapwise.backends.cpu.conv.lookahead import fetch, pace, share_of
from tapwise.backends.cpu.conv.staging import ChannelMap, Region, packed, stage
from tapwise.backends.cpu.product import Tile, accumulate


class Tiles(NamedTuple):
    """A register tile for each width of panel."""

    wide: Tile
    pair: Tile
    single: Tile

    @classmethod
    def of(cls, layer: BlockedLayer) -> "Tiles":
        return cls(*(Tile.fitting(layer.isa, count, layer.lanes, False) for count in (layer.panel_vectors, 2, 1)))


class Factors(NamedTuple):
    """Row `i` of the sums takes `start[rows[i] + steps[k]]` times row `k` of a panel."""

    start: Any
    rows: Any
    row_count: int
    steps: Any
    step_count: int


class Sums(NamedTuple):
    """Vector `j` of row `i` is at `start + rows[i] + j * vector`."""

    start: Any
    rows: Any
    vector: int
    adds: bool  # to what is there; otherwise they start from the bias
    clamps: bool


@simd.routine
def multiply(sums, factors, image, region, panel, epilogue, lookahead, tiles):
    """Stages each panel of a region of `image`, and runs every row of the sums past it."""
    LANES, start, first = tiles.wide.LANES, sums.start, 0
    while first < region.channels:
        left = region.channels - first
        vectors = tiles.wide.VECTORS + 0 if left > (tiles.wide.VECTORS - 1) * LANES else 1 + (left > LANES)
        channel, width = region.channel + first, vectors * LANES
        part = Region(channel, simd.minimum(width, left), region.corner, region.size)
        stage(packed(panel + width, region.size, LANES + 0, width), image, part, ChannelMap(1, 1, 0), LANES)
        for lane in range(0, width, LANES):  # the panel's first row
            count = (left - lane) * epilogue.has_bias
            simd.store(panel, lane, load_lanes(epilogue.bias + (channel + lane), 1, count, LANES))
        lines = share_of(lookahead, first, first + part.channels, region.channels)
        if vectors == 1:
            _multiply(start, sums, factors, panel, epilogue, lines, tiles.single)
        elif vectors == 2:
            _multiply(start, sums, factors, panel, epilogue, lines, tiles.pair)
        else:
            _multiply(start, sums, factors, panel, epilogue, lines, tiles.wide)
        start += vectors * sums.vector
        first += width


@simd.outlined
def _multiply(start, sums, factors, panel, epilogue, lookahead, tile):
    ROWS, VECTORS, LANES = tile.ROWS, tile.VECTORS, tile.LANES
    cursor, advance = pace(lookahead, (factors.row_count + ROWS - 1) // ROWS * factors.step_count)
    for top in range(0, factors.row_count, ROWS):
        sources, targets = simd.local(panel, ROWS), simd.local(panel, ROWS)
        for i in simd.unrolled(ROWS):
            row = simd.minimum(top + i, factors.row_count - 1)  # rows past the edge repeat the last
            sources[i], targets[i] = factors.start + factors.rows[row], start + sums.rows[row]
            for j in simd.unrolled(VECTORS):
                simd.prefetch(targets[i], j * sums.vector)
        held, shifted = simd.local(simd.zeros(panel, LANES), ROWS, VECTORS), simd.local(panel, ROWS)
        for step in range(factors.step_count):
            fetch(lookahead, cursor)
            cursor += advance
            for i in simd.unrolled(ROWS):
                shifted[i] = sources[i] + factors.steps[step]
            accumulate(held, shifted, 0, panel + (step + 1) * VECTORS * LANES, 0, 1, tile)
        for i in simd.unrolled(ROWS):
            added, pitch = simd.select(sums.adds, targets[i], panel), simd.select(sums.adds, sums.vector, LANES + 0)
            for j in simd.unrolled(VECTORS):
                held[i * VECTORS + j] += simd.load(added, j * pitch, LANES)
        if sums.clamps:
            for i in simd.unrolled(ROWS):
                for j in simd.unrolled(VECTORS):
                    held[i * VECTORS + j] = clamp(epilogue, held[i * VECTORS + j])
        for i in simd.unrolled(ROWS):
            for j in simd.unrolled(VECTORS):
                simd.store(targets[i], j * sums.vector, held[i * VECTORS + j])
