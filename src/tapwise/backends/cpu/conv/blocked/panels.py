"""The product of both passes. A register tile broadcasts elements of x, and multiplies them by rows of a panel.

A panel is a few vectors of output channels: of the weights in the forward pass, and of dy in backward-filter. An
element of x lies at a position's offset plus a weight's. One of those two picks a row of sums, and the other is summed.
"""

from typing import Any, NamedTuple

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.blocked.division import BlockedLayer
from tapwise.backends.cpu.conv.images import load_lanes
from tapwise.backends.cpu.conv.lookahead import fetch, share_of
from tapwise.backends.cpu.conv.staging import ChannelMap, Region, packed, stage
from tapwise.backends.cpu.product import Tile

BURST_STEPS = 32  # between prefetches, which would take slots from the loads of the innermost loop


class Tiles(NamedTuple):
    """Constants: the widest register tile, and the rows of those that are one and two vectors wide."""

    LANES: Any
    VECTORS: Any
    ROWS: Any
    SINGLE_ROWS: Any
    PAIR_ROWS: Any

    @classmethod
    def of(cls, layer: BlockedLayer) -> "Tiles":
        wide, single, pair = (
            Tile.fitting(layer.isa, count, layer.lanes, False) for count in (layer.panel_vectors, 1, 2)
        )
        return cls(wide.LANES, wide.VECTORS, wide.ROWS, single.ROWS, pair.ROWS)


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
    LANES, start, first, bounds = tiles.LANES, sums.start, 0, (epilogue.floor, epilogue.ceiling)
    while first < region.channels:
        left = region.channels - first
        vectors = tiles.VECTORS + 0 if left > (tiles.VECTORS - 1) * LANES else 1 + (left > LANES)
        channel, width = region.channel + first, vectors * LANES
        part = Region(channel, simd.minimum(width, left), region.corner, region.size)
        stage(packed(panel + width, region.size, LANES + 0, width), image, part, ChannelMap(1, 1, 0), LANES)
        for lane in range(0, width, LANES):  # the panel's first row
            count = (left - lane) * epilogue.has_bias
            simd.store(panel, lane, load_lanes(epilogue.bias + (channel + lane), 1, count, LANES))
        lines = share_of(lookahead, first, first + part.channels, region.channels)
        _multiply_panel(start, sums, factors, panel, bounds, lines, vectors, tiles)
        start += vectors * sums.vector
        first += width


@simd.outlined
def _multiply_panel(start, sums, factors, panel, bounds, lookahead, vectors, tiles):
    """The tile's shape is passed as plain integers, so that Numba compiles one routine, and LLVM specialises it."""
    if vectors == 1:
        _run_tiles(start, sums, factors, panel, bounds, lookahead, tiles.SINGLE_ROWS + 0, vectors, tiles)
    elif vectors == 2:
        _run_tiles(start, sums, factors, panel, bounds, lookahead, tiles.PAIR_ROWS + 0, vectors, tiles)
    elif tiles.VECTORS > 2:
        _run_tiles(start, sums, factors, panel, bounds, lookahead, tiles.ROWS + 0, tiles.VECTORS + 0, tiles)


@simd.routine
def _run_tiles(start, sums, factors, panel, bounds, lookahead, ROWS, VECTORS, tiles):
    LANES, PITCH = tiles.LANES, tiles.VECTORS
    bursts = (factors.row_count + ROWS - 1) // ROWS * ((factors.step_count + BURST_STEPS - 1) // BURST_STEPS)
    fetched, burst = 0, (lookahead.stop - lookahead.first + bursts - 1) // bursts
    for top in range(0, factors.row_count, ROWS):
        sources, targets = simd.local(panel, tiles.SINGLE_ROWS), simd.local(panel, tiles.SINGLE_ROWS)
        for i in simd.unrolled(ROWS):
            row = simd.minimum(top + i, factors.row_count - 1)  # rows past the edge repeat the last
            sources[i], targets[i] = factors.start + factors.rows[row], start + sums.rows[row]
            for j in simd.unrolled(VECTORS):
                simd.prefetch(targets[i], j * sums.vector)
        held = simd.local(simd.zeros(panel, LANES), tiles.SINGLE_ROWS, PITCH)
        for first in range(0, factors.step_count, BURST_STEPS):
            fetch(lookahead, fetched, burst)
            fetched += burst
            for step in range(first, simd.minimum(first + BURST_STEPS, factors.step_count)):
                for i in simd.unrolled(ROWS):
                    factor = sources[i][factors.steps[step]]
                    for j in simd.unrolled(VECTORS):
                        values = simd.load(panel, ((step + 1) * VECTORS + j) * LANES, LANES)
                        held[i * PITCH + j] = simd.fma(factor, values, held[i * PITCH + j])
        for i in simd.unrolled(ROWS):
            added, pitch = simd.select(sums.adds, targets[i], panel), simd.select(sums.adds, sums.vector, LANES + 0)
            for j in simd.unrolled(VECTORS):
                held[i * PITCH + j] += simd.load(added, j * pitch, LANES)
        if sums.clamps:
            for i in simd.unrolled(ROWS):
                for j in simd.unrolled(VECTORS):
                    held[i * PITCH + j] = simd.minimum(bounds[1], simd.maximum(bounds[0], held[i * PITCH + j]))
        for i in simd.unrolled(ROWS):
            for j in simd.unrolled(VECTORS):
                simd.store(targets[i], j * sums.vector, held[i * PITCH + j])
