"""Cuts the operands of an elementwise problem into tiles, and decides how the kernel reaches each one's rows.

A tile is some rows of one run each, and a run follows the output's innermost axes. Strides and offsets count bytes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tapwise.backends.cpu.relayout import tiles
from tapwise.backends.cpu.relayout.blocks import Block
from tapwise.backends.cpu.relayout.outlet import Outlet, buffer_places, bypasses_caches, outlet_of
from tapwise.backends.cpu.storage import Table, spread_pitch
from tapwise.backends.schedule import Schedule, View
from tapwise.problems.elementwise import Elementwise
from tapwise.problems.problem import OVERWRITE
from tapwise.problems.relayout import Axis

TILE_BYTES = 16 << 10
BUFFER_BYTES = 3 * TILE_BYTES  # each side of a tile may exceed its share by half, and rows are padded
MOST_ROWS = 128  # bounds that padding, and the tables that a plan holds
GATHERED_RUN = 2048  # elements; their offsets share L1 with them
TRANSPOSED_ROWS_BYTES = 128  # along the input's contiguous axes
LEAST_TRANSPOSED = 512  # elements; a smaller tile takes longer to find than to gather
SHORT_VECTOR = 4  # lanes; pieces of at least this many elements move in such vectors

DIRECT = 0  # a run is contiguous, and is used where it lies
REPEATED = 1  # a run is one value, which fills a vector in a buffer
INTERLEAVED = 2  # a run is every second, third or fourth element, which shuffles pick into a buffer
TRANSPOSED = 3  # the rows are contiguous instead, and blocks of them are transposed into a buffer
GATHERED = 4  # a run's contiguous pieces, often single elements, move between memory and a buffer one by one


class Operand(NamedTuple):
    start: View
    tiling: tiles.Tiling
    access: int
    step: int  # elements between a run's first two
    piece: int  # elements in each piece of a run
    pieces: Table  # their offsets in a row, if they are gathered or transposed
    rows: Table  # their offsets in a tile
    places: Table  # of the rows that the routine works on: `rows`, or their offsets in the buffer


class _Shape(NamedTuple):
    """How to cut one operand. The axes are innermost first."""

    run_axes: Sequence[Axis]
    row_axes: Sequence[Axis]
    other_axes: Sequence[Axis]
    length: int
    least_length: int
    least_rows: int = 1


def lay_out(problem: Elementwise, schedule: Schedule, block: Block, lanes: int) -> tuple[list[Operand], Outlet]:
    """The inputs, then the output; and the output's way past the caches."""
    (sizes, strides, starts), (output,) = problem.joint, problem.outputs
    word, dst = block.word, strides[output]
    axes = {
        name: [Axis(size, step * word, out * word) for size, step, out in zip(sizes, steps, dst, strict=True)][::-1]
        for name, steps in strides.items()
    }
    shape = _choose_shape(list(axes.values()), block, lanes)
    sides = {name: _cut(shape, own, word) for name, own in axes.items()}
    accesses = {name: _access(*sides[name][:2], block, lanes, name == output) for name in sides}
    # The order of the tiles suits an operand that is hard to reach, else the output.
    guide = next((name for name, access in accesses.items() if access >= TRANSPOSED), output)

    # The reader of an elementwise result usually follows at once, so it must be twice as large as a copy's.
    large = problem.blend == OVERWRITE and bypasses_caches(problem.operands[output].nbytes // 2, schedule.target)
    run_bytes, fetched = sides[output][0].longest * word, next(iter(sides.values()))
    outlet = outlet_of(sides[output][1], (run_bytes, run_bytes), fetched, large and accesses[output] == DIRECT, True)

    def operand(name: str) -> Operand:
        (run, rows, _), access = sides[name], accesses[name]
        row_offsets, inner = rows.offsets("src"), run.axes[0]
        has_pieces = access == GATHERED and inner.src == word and inner.size >= SHORT_VECTOR and len(run.axes) > 1
        places = row_offsets if access == DIRECT else _buffer_rows(rows, run, access, word, lanes)
        if name == output and outlet.streams:
            places = outlet.places(rows.longest, run_bytes, BUFFER_BYTES)
        return Operand(
            schedule[name].shift(starts[name]).restride((), (), "uint8"),
            tiles.lay_tiles(sides[name], schedule.target, sides[guide]),
            access,
            inner.src // word,
            inner.size if has_pieces else 1,
            run._replace(axes=run.axes[has_pieces:]).offsets("src") if access >= TRANSPOSED else Table([]),
            row_offsets,
            places,
        )

    return [operand(name) for name in axes], outlet


def _choose_shape(operands: list[list[Axis]], block: Block, lanes: int) -> _Shape:
    word, output = block.word, operands[-1]
    for axes in operands[:-1]:
        if axes[0].src not in (0, word):
            run, rows, others = tiles.share_out(
                axes, lambda axis, extent: axis.dst == extent * word, lambda axis, extent: axis.src == extent * word
            )
            length, count = tiles.extent(run), tiles.extent(rows)
            if length >= lanes and count >= block.columns and length * count >= LEAST_TRANSPOSED:
                row_bytes = min(TRANSPOSED_ROWS_BYTES, count * word)
                return _Shape(run, rows, others, TILE_BYTES // row_bytes, lanes, block.columns)
    if output[0].size < lanes or (output[0].size < 8 * lanes and all(_repeats_or_continues(a, word) for a in operands)):
        return _Shape(output, (), (), GATHERED_RUN, lanes)
    gathers = any(axes[0].src not in (0, word) for axes in operands)
    return _Shape(output[:1], output[1:], (), GATHERED_RUN if gathers else TILE_BYTES // word, lanes)


def _repeats_or_continues(axes: list[Axis], word: int) -> bool:
    """Whether runs can span the second axis cheaply, as with a channels-last bias: one gather serves many of them."""
    inner, *outer = axes
    if not outer or inner.size * outer[0].size < 8 * GATHERED_RUN:
        return False
    return outer[0].src == 0 or (inner.src, outer[0].src) == (word, inner.size * word)


def _cut(shape: _Shape, axes: list[Axis], word: int) -> tuple[tiles.Side, tiles.Side, tiles.Side]:
    """The sides of a tile in the operand that has `axes`."""
    own = {axis.dst: axis for axis in axes}  # no two axes have one stride in the output
    run_axes, row_axes, other_axes = ([own[axis.dst] for axis in group] for group in shape[:3])
    run = tiles.cut(run_axes, shape.length, shape.least_length)
    rows = tiles.cut(row_axes, min(MOST_ROWS, max(1, TILE_BYTES // (run.longest * word))), shape.least_rows)
    return run, rows, tiles.cut(other_axes, 1)


def _access(run: tiles.Side, rows: tiles.Side, block: Block, lanes: int, is_output: bool) -> int:
    if min(run.count, run.last_count) < lanes:  # only in a buffer is there a whole vector to work on
        return GATHERED
    if _is_contiguous(run, block.word):
        return DIRECT
    if is_output:
        return GATHERED
    if not any(axis.src for axis in run.axes):
        return REPEATED
    if len(run.axes) == 1 and run.axes[0].src // block.word in (2, 3, 4):
        return INTERLEAVED
    if _is_contiguous(rows, block.word) and min(rows.count, rows.last_count) >= block.columns:
        return TRANSPOSED
    return GATHERED


def _is_contiguous(side: tiles.Side, word: int) -> bool:
    return all(axis.src == word * tiles.extent(side.axes[:inner]) for inner, axis in enumerate(side.axes))


def _buffer_rows(rows: tiles.Side, run: tiles.Side, access: int, word: int, lanes: int) -> Table:
    pitch = word * (lanes if access == REPEATED else max(lanes, run.longest))
    if access == TRANSPOSED:
        pitch = spread_pitch(pitch)
    return buffer_places(np.arange(rows.longest) * pitch, pitch, BUFFER_BYTES)
