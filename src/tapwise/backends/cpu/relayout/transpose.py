"""Copies whose operands are contiguous along different axes."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tapwise.backends.algorithm import REPRODUCIBLE, Declined, Solver, Target
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.isa import isa_of
from tapwise.backends.cpu.launch import Constant, launch
from tapwise.backends.cpu.relayout import tiles
from tapwise.backends.cpu.relayout.blocks import (
    LANE_BYTES,
    Block,
    packed_block,
    plain_block,
    power_of_two_within,
    transpose_block,
)
from tapwise.backends.cpu.relayout.moves import (
    WORDS,
    conversion_of,
    move_long_runs,
    move_runs,
    repetition_of,
    widest_move,
)
from tapwise.backends.cpu.relayout.outlet import (
    BUFFER_BYTES,
    buffer_places,
    bypasses_caches,
    is_streamed,
    outlet_of,
    stream_out,
    stretches_of,
)
from tapwise.backends.cpu.storage import CACHE_LINE, Table, entries, spread_pitch, stack_bytes
from tapwise.backends.schedule import Schedule
from tapwise.problems.relayout import Axis, Relayout

SHORT = 7  # a packed axis up to this length gets a block of its own, which still fits in 16 registers
STRIP_COLUMNS = 16
MOST_OFFSETS = 512  # bounds the tables that a plan holds
L1_WAYS, L1_WAY_BYTES = 8, 4096  # lines this far apart compete for the same few places

#: Bytes in a tile. Large ones give prefetchers long stretches, but one that passes through a buffer must stay cached.
DIRECT_TILE, BUFFERED_TILE, SMALL_TILE = 256 << 10, 64 << 10, 16 << 10


class Arrangement(NamedTuple):
    block: Block
    rows: list[Axis]  # contiguous in the destination
    columns: list[Axis]  # contiguous in the source
    batch: list[Axis]


class BlockShape(NamedTuple):
    """A `Block` for a kernel."""

    BLOCK: Constant
    WORD: Constant
    ROWS: Constant
    COLUMNS: Constant
    STRIP: Constant  # blocks side by side

    @classmethod
    def of(cls, block: Block) -> "BlockShape":
        # Reading a source line at once is twice as fast as in quarters, unless that writes to too many lines in turn.
        fills_lane = block.columns * block.word == LANE_BYTES and not block.packed
        strip = min(CACHE_LINE // block.word, STRIP_COLUMNS) // block.columns if fills_lane else 1
        return cls(*map(Constant, (block, block.word, block.rows, block.columns, strip)))


class Offsets(NamedTuple):
    rows: Table  # in the source
    held_rows: Table  # in their buffer
    columns: Table  # in the destination, or in its buffer
    src_batch: Table
    dst_batch: Table


@simd.routine
def _transpose_strip(src, row_offsets, dst, column_offsets, rows, left, blocks, SHAPE):
    row = 0
    while row < rows:
        top = simd.minimum(row, rows - SHAPE.ROWS)
        for i in range(blocks):
            transpose_block(src, row_offsets, dst, column_offsets, top, left + i * SHAPE.COLUMNS, SHAPE.BLOCK)
        row += SHAPE.ROWS


@simd.routine
def transpose_tile(src, row_offsets, dst, column_offsets, rows, columns, SHAPE):
    """A block that would cross the tile's edge moves back to overlap its neighbour."""
    column = 0
    while SHAPE.STRIP > 1 and column + SHAPE.STRIP * SHAPE.COLUMNS <= columns:
        _transpose_strip(src, row_offsets, dst, column_offsets, rows, column, SHAPE.STRIP, SHAPE)
        column += SHAPE.STRIP * SHAPE.COLUMNS
    while column < columns:
        left = simd.minimum(column, columns - SHAPE.COLUMNS)
        _transpose_strip(src, row_offsets, dst, column_offsets, rows, left, 1, SHAPE)
        column += SHAPE.COLUMNS


@simd.routine
def _transpose(task, worker, src, dst, tiling, offsets, buffers_rows, outlet, conversion, SHAPE, LANES):
    inbox, outbox = stack_bytes(BUFFER_BYTES), stack_bytes(BUFFER_BYTES)
    first, stop = tiles.tiles_of(task, tiling)
    for tile in range(first, stop):
        sources, targets, rows, columns, batch = tiles.locate(tile, tiling, src, dst)
        next_tile, fetched = tiles.locate(tile + 1, tiling, src, dst)[0] if outlet.streams else src, 0
        for item in range(batch):
            source, row_offsets = sources + entries(offsets.src_batch)[item], entries(offsets.rows)
            target = targets + entries(offsets.dst_batch)[item]
            if conversion is None and buffers_rows:
                held = entries(offsets.held_rows)
                move_long_runs(source, row_offsets, inbox, held, rows, columns * SHAPE.WORD, None, LANES)
                source, row_offsets = inbox, held
            place = outbox if conversion is not None or outlet.streams else target
            transpose_tile(source, row_offsets, place, entries(offsets.columns), rows, columns, SHAPE)
            if conversion is not None:
                count, length = stretches_of(outlet, columns, rows)
                held, places = entries(outlet.sources), entries(outlet.targets)
                move_runs(outbox, held, target, places, count, length, conversion, LANES)
            elif outlet.streams:
                fetched = stream_out(outbox, target, outlet, columns, rows * SHAPE.WORD, next_tile, fetched)
    if outlet.bypasses:
        simd.fence()


def _arrange(problem: Relayout, target: Target) -> Arrangement:
    if problem.canonical is None:
        raise Declined("the two shapes have no axes in common")
    length, axes = tiles.byte_axes(problem)
    word, dst_word = length * problem.src.itemsize, length * problem.dst.itemsize
    if length > 1 and not (problem.moves_bits and word in WORDS):
        raise Declined("the same axis is contiguous in both arrays")
    if word not in WORDS:
        raise Declined(f"an element has {word} bytes; it takes 1, 2, 4 or 8")
    rows, columns, batch = tiles.share_out(
        axes, lambda axis, extent: axis.dst == extent * dst_word, lambda axis, extent: axis.src == extent * word
    )
    if not rows or not columns:
        raise Declined("it needs one axis that is contiguous in the source and another that is in the destination")

    vector_bytes = isa_of(target).vector_bytes
    height, width = tiles.extent(rows), tiles.extent(columns)
    block = packed_block(word, width, "src", vector_bytes)
    if width <= SHORT and rows[0].src == width * word and rows[0].size >= block.rows:
        return Arrangement(block, rows[:1], columns, rows[1:] + batch)
    block = packed_block(word, height, "dst", vector_bytes)
    if height <= SHORT and columns[0].dst == height * dst_word and columns[0].size >= block.columns:
        return Arrangement(block, rows, columns[:1], columns[1:] + batch)
    return Arrangement(plain_block(word, height, width, vector_bytes), rows, columns, batch)


def is_worthwhile(problem: Relayout, target: Target) -> bool:
    """Whether there is a transpose here whose blocks beat moving each word alone."""
    try:
        block = _arrange(problem, target).block
    except Declined:
        return False
    return block.rows * block.columns >= 8 and repetition_of(problem) is None


def _rows_collide(arrangement: Arrangement) -> bool:
    """Whether a block's rows evict each other from L1, as at strides that are powers of two. It halves the speed."""
    block = arrangement.block
    if block.packed or tiles.extent(arrangement.columns) * block.word < CACHE_LINE:
        return False
    lines = tiles.cut(arrangement.rows, block.rows).offsets("src").values[: block.rows] // CACHE_LINE
    return bool(np.bincount(np.unique(lines) % (L1_WAY_BYTES // CACHE_LINE)).max() >= L1_WAYS)


def _cut_sides(arrangement: Arrangement, tile_bytes: int, large: bool) -> tuple[tiles.Side, tiles.Side, tiles.Side]:
    """A side that is short leaves its share of the tile to the other, and both leave theirs to the batch."""
    block, row_axes, column_axes, batch_axes = arrangement
    area = tile_bytes // block.word

    def cut(axes: list[Axis], across: int, least: int, operand: str) -> tiles.Side:
        wanted = min(area if block.packed == operand else MOST_OFFSETS, power_of_two_within(area // across))
        return tiles.cut(axes, wanted, max(least, CACHE_LINE // block.word))

    width = math.isqrt(area) // (2 if large else 1)  # longer stretches have fewer partial lines to stream around
    rows = cut(row_axes, min(width, tiles.extent(column_axes)), block.rows, "src")
    columns = cut(column_axes, rows.count, block.columns, "dst")
    batch_axes = sorted(batch_axes, key=lambda axis: min(abs(axis.src), axis.dst))
    return rows, columns, tiles.cut(batch_axes, max(1, min(MOST_OFFSETS, area // (rows.count * columns.count))))


class Transpose(Solver[Relayout, None]):
    """Tiles of blocks that are transposed in registers. A tile to be converted is transposed into a buffer."""

    def configs(self, problem: Relayout, target: Target) -> Iterable[None]:
        _arrange(problem, target)
        return [None]

    def attributes(self, problem: Relayout, config: None) -> frozenset[str]:
        return REPRODUCIBLE

    def favours(self, problem: Relayout, config: None, target: Target) -> bool:
        return is_worthwhile(problem, target)

    def schedule(self, problem: Relayout, config: None, schedule: Schedule) -> None:
        arrangement = _arrange(problem, schedule.target)
        large = problem.moves_bits and is_streamed(problem.dst.nbytes, schedule.target)
        block = arrangement.block
        buffers_rows = problem.moves_bits and _rows_collide(arrangement)
        largest = BUFFERED_TILE if buffers_rows or large else DIRECT_TILE if problem.moves_bits else SMALL_TILE
        share = problem.src.nbytes // (tiles.TASKS_PER_WORKER * schedule.target.workers)
        rows, columns, batch = sides = _cut_sides(arrangement, min(largest, max(SMALL_TILE, share)), large)
        tiling = tiles.lay_tiles(sides, schedule.target)

        column_bytes, dst_word = rows.longest * block.word, block.word * problem.dst.itemsize // problem.src.itemsize
        bypasses = bypasses_caches(problem.dst.nbytes, schedule.target)
        outlet = outlet_of(columns, (column_bytes, rows.longest * dst_word), sides, large, bypasses)
        is_direct = problem.moves_bits and not outlet.streams
        column_offsets = columns.offsets("dst") if is_direct else outlet.places(columns.longest, column_bytes)
        row_bytes = columns.longest * block.word
        offsets = Offsets(
            Table([0]) if block.packed == "src" else rows.offsets("src"),
            buffer_places(np.arange(rows.longest if buffers_rows else 0) * spread_pitch(row_bytes), row_bytes),
            Table([0]) if block.packed == "dst" else column_offsets,
            batch.offsets("src"),
            batch.offsets("dst"),
        )
        launch(
            schedule,
            _transpose,
            tiling.tasks,
            problem.src.nbytes + problem.dst.nbytes,
            **tiles.byte_views(problem, schedule),
            tiling=tiling,
            offsets=offsets,
            buffers_rows=buffers_rows,
            outlet=outlet,
            conversion=conversion_of(problem),
            SHAPE=BlockShape.of(block),
            LANES=widest_move(problem, schedule.target),
        )
