"""Copies whose operands are contiguous along different axes."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tapwise.backends.algorithm import REPRODUCIBLE, Declined, Solver, Target
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.isa import isa_of
from tapwise.backends.cpu.launch import Constant, launch
from tapwise.backends.cpu.relayout import tiles
from tapwise.backends.cpu.relayout.blocks import Block, packed_block, plain_block, transpose_block
from tapwise.backends.cpu.relayout.moves import conversion_of, move_runs, widest_move
from tapwise.backends.cpu.storage import CACHE_LINE, Table, entries, stack_bytes
from tapwise.backends.schedule import Schedule
from tapwise.problems.relayout import Axis, Relayout

WORDS = (1, 2, 4, 8)  # bytes
SHORT = 7  # a packed axis up to this length gets a block of its own, which still fits in 16 registers
TILE_BYTES = 16 << 10
SIDE_BYTES = 256
MOST_OFFSETS = 512  # bounds the tables that a plan holds
BUFFER_BYTES = 128 << 10


class Arrangement(NamedTuple):
    block: Block
    rows: list[Axis]  # contiguous in the destination
    columns: list[Axis]  # contiguous in the source
    batch: list[Axis]


class Offsets(NamedTuple):
    rows: Table  # in the source
    columns: Table  # in the destination
    buffer: Table  # of the columns
    src_batch: Table
    dst_batch: Table


@simd.routine
def _transpose_tile(src, row_offsets, dst, column_offsets, rows, columns, BLOCK, ROWS, COLUMNS):
    """A block that would cross the tile's edge moves back to overlap its neighbour."""
    for column in range(0, columns, COLUMNS):
        left = simd.minimum(column, columns - COLUMNS)
        for row in range(0, rows, ROWS):
            transpose_block(src, row_offsets, dst, column_offsets, simd.minimum(row, rows - ROWS), left, BLOCK)


@simd.routine
def _transpose(task, worker, src, dst, tiling, offsets, conversion, BLOCK, ROWS, COLUMNS, PACKS, LANES):
    buffer = stack_bytes(BUFFER_BYTES)
    row_offsets, column_offsets = entries(offsets.rows), entries(offsets.columns)
    first, stop = tiles.tiles_of(task, tiling)
    for tile in range(first, stop):
        sources, targets, rows, columns, batch = tiles.locate(tile, tiling, src, dst)
        for item in range(batch):
            source, target = sources + entries(offsets.src_batch)[item], targets + entries(offsets.dst_batch)[item]
            if conversion is None:
                _transpose_tile(source, row_offsets, target, column_offsets, rows, columns, BLOCK, ROWS, COLUMNS)
            else:
                held = entries(offsets.buffer)
                _transpose_tile(source, row_offsets, buffer, held, rows, columns, BLOCK, ROWS, COLUMNS)
                count, length = (1, rows * columns) if PACKS else (columns, rows)
                move_runs(buffer, held, target, column_offsets, count, length, conversion, LANES)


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
    return block.rows * block.columns >= 8


def _cut_sides(arrangement: Arrangement) -> tuple[tiles.Side, tiles.Side, tiles.Side]:
    """A side that is short leaves its share of the tile to the other, and both leave theirs to the batch."""
    block, row_axes, column_axes, batch_axes = arrangement
    area, side = TILE_BYTES // block.word, SIDE_BYTES // block.word

    def wanted(other: int, operand: str) -> int:
        most = area if block.packed == operand else MOST_OFFSETS
        return min(most, 1 << max(area // other, 1).bit_length() - 1)

    rows = tiles.cut(row_axes, wanted(min(side, tiles.extent(column_axes)), "src"), block.rows)
    columns = tiles.cut(column_axes, wanted(rows.count, "dst"), block.columns)
    batch_axes = sorted(batch_axes, key=lambda axis: min(abs(axis.src), axis.dst))
    return rows, columns, tiles.cut(batch_axes, max(1, min(MOST_OFFSETS, area // (rows.count * columns.count))))


class Transpose(Solver[Relayout, None]):
    """Tiles of blocks that are transposed in registers. A tile to be converted passes through a buffer in L1."""

    def configs(self, problem: Relayout, target: Target) -> Iterable[None]:
        _arrange(problem, target)
        return [None]

    def attributes(self, problem: Relayout, config: None) -> frozenset[str]:
        return REPRODUCIBLE

    def favours(self, problem: Relayout, config: None, target: Target) -> bool:
        return is_worthwhile(problem, target)

    def schedule(self, problem: Relayout, config: None, schedule: Schedule) -> None:
        arrangement = _arrange(problem, schedule.target)
        block = arrangement.block
        rows, columns, batch = sides = _cut_sides(arrangement)
        tiling = tiles.lay_tiles(sides, schedule.target)

        pitch = rows.longest * block.word
        if pitch >= CACHE_LINE:
            pitch = (-(-pitch // CACHE_LINE) | 1) * CACHE_LINE  # an odd number of lines spreads over the cache's sets
        assert pitch * columns.longest <= BUFFER_BYTES
        start_only = Table([0])
        offsets = Offsets(
            start_only if block.packed == "src" else rows.offsets("src"),
            start_only if block.packed == "dst" else columns.offsets("dst"),
            start_only if block.packed == "dst" else Table(np.arange(columns.longest) * pitch),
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
            conversion=conversion_of(problem),
            BLOCK=Constant(block),
            ROWS=Constant(block.rows),
            COLUMNS=Constant(block.columns),
            PACKS=Constant(block.packed == "dst"),
            LANES=widest_move(problem, schedule.target),
        )
