"""Transposing a block of words in registers.

Zipping the two halves of a list of n words moves the word at index i to 2i mod (n - 1). So log2(r) zips transpose
r rows of any length, and log2(c) unzips transpose any number of rows of length c. Each 16-byte lane of the vectors
works on a block of its own, as that is what one instruction can zip on every processor.
"""

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tapwise.backends.cpu.simd import emit
from tapwise.backends.cpu.simd.emit import I32, I64

LANE_BYTES = 16

Cell = tuple[int, int]  # row and column
Place = tuple[int, int]  # the index of an offset in a table, and the words from there


class Block(NamedTuple):
    """The source has `rows` stretches of `columns` words, and the destination `columns` stretches of `rows`."""

    word: int  # bytes
    rows: int
    columns: int
    lanes: int
    packed: str | None = None  # "src" or "dst" if its stretches are short and follow each other without gaps


def power_of_two_within(limit: int) -> int:
    return 1 << (max(limit, 1).bit_length() - 1)


def plain_block(word: int, rows: int, columns: int, vector_bytes: int) -> Block:
    """The best block within these extents."""
    height = min(power_of_two_within(rows), vector_bytes // word)
    width = min(power_of_two_within(columns), LANE_BYTES // word)
    return Block(word, height, width, max(1, height * word // LANE_BYTES))


def packed_block(word: int, short: int, packed: str, vector_bytes: int) -> Block:
    """Two vectors long, which makes their number even, whatever `short` is."""
    long = 2 * vector_bytes // word
    return Block(word, *((long, short) if packed == "src" else (short, long)), vector_bytes // LANE_BYTES, packed)


class _Register(NamedTuple):
    value: ir.Value
    cells: list[Cell]  # what each of its words holds


def _source_cells(block: Block) -> list[list[Cell]]:
    """What to load into each register. Lanes take turns along the long side, so that side moves in whole vectors."""
    per_lane = LANE_BYTES // block.word

    def spread(index: int, lane: int) -> int:
        return (index // per_lane * block.lanes + lane) * per_lane + index % per_lane

    def cells(lane: int) -> list[Cell]:
        if block.packed == "dst":
            return [(r, spread(c, lane)) for r in range(block.rows) for c in range(block.columns // block.lanes)]
        return [(spread(r, lane), c) for r in range(block.rows // block.lanes) for c in range(block.columns)]

    lanes = [cells(lane) for lane in range(block.lanes)]
    share = min(per_lane, len(lanes[0]) // 2)
    return [[cell for lane in lanes for cell in lane[i : i + share]] for i in range(0, len(lanes[0]), share)]


def _transposed(builder: ir.IRBuilder, block: Block, registers: list[_Register]) -> list[_Register]:
    width, half = len(registers[0].cells), len(registers) // 2
    share = width // block.lanes

    def mix(first: _Register, second: _Register, picks: list[int]) -> _Register:
        """`picks` index one lane of `first` followed by the same lane of `second`."""
        indices = [pick // share * width + start + pick % share for start in range(0, width, share) for pick in picks]
        cells = first.cells + second.cells
        return _Register(emit.shuffle(builder, first.value, second.value, indices), [cells[i] for i in indices])

    if block.packed == "dst":
        unzips = [list(range(parity, 2 * share, 2)) for parity in (0, 1)]
        for _ in range((block.columns // block.lanes).bit_length() - 1):
            registers = [mix(registers[2 * i], registers[2 * i + 1], picks) for picks in unzips for i in range(half)]
    else:
        zipped = [i + offset for i in range(share) for offset in (0, share)]
        zips = zipped[:share], zipped[share:]
        for _ in range((block.rows // block.lanes).bit_length() - 1):
            registers = [mix(registers[i], registers[half + i], picks) for i in range(half) for picks in zips]
    return registers


def _stretches(cells: list[Cell], place: Callable[[Cell], Place]) -> tuple[int, list[Place]]:
    """Cuts a register into equal stretches that are contiguous in memory: their length, and where each starts."""
    places = [place(cell) for cell in cells]
    runs = groupby(enumerate(places), lambda item: (item[1][0], item[1][1] - item[0]))
    length = min(len(list(run)) for _, run in runs)
    return length, places[::length]


def _load(builder: ir.IRBuilder, addresses: list[ir.Value], stretch: ir.VectorType) -> ir.Value:
    """The stretches at `addresses`, end to end. Short ones go in as integers, which LLVM inserts from memory."""
    bits = stretch.count * stretch.element.width
    if bits < 8 * LANE_BYTES:
        integer = ir.IntType(bits)
        joined = ir.VectorType(integer, len(addresses))(ir.Undefined)
        for index, at in enumerate(addresses):
            part = builder.load(builder.bitcast(at, integer.as_pointer()), align=1)
            joined = builder.insert_element(joined, part, I32(index))
        return builder.bitcast(joined, ir.VectorType(stretch.element, stretch.count * len(addresses)))
    parts = [builder.load(builder.bitcast(at, stretch.as_pointer()), align=1) for at in addresses]
    while len(parts) > 1:
        both = range(2 * parts[0].type.count)
        parts = [emit.shuffle(builder, a, b, both) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


@intrinsic
def transpose_block(typingctx, src, row_offsets, dst, column_offsets, row, column, BLOCK):
    """Transposes the block at (`row`, `column`) of a tile. Tables give the starts of unpacked stretches."""
    block = BLOCK.value
    word = ir.IntType(8 * block.word)

    def generate(context, builder, signature, arguments):
        src, row_offsets, dst, column_offsets, row, column, _ = arguments

        def locator(operand, base, table, outer, inner, count, length):
            """For an operand with `count` stretches of `length` words: a cell's place, and a place's address."""
            if block.packed == operand:
                starts = [builder.mul(outer, I64(length * block.word))]
            else:
                base = builder.gep(base, [builder.mul(inner, I64(block.word))])
                starts = [builder.load(builder.gep(table, [builder.add(outer, I64(i))])) for i in range(count)]
                for start in starts:  # so that they may stay in registers across stores
                    start.set_metadata("invariant.load", builder.module.add_metadata([]))

            def place(cell):
                stretch, index = cell if operand == "src" else cell[::-1]
                return (0, stretch * length + index) if block.packed == operand else (stretch, index)

            return place, lambda at: builder.gep(builder.gep(base, [starts[at[0]]]), [I64(at[1] * block.word)])

        src_place, src_address = locator("src", src, row_offsets, row, column, block.rows, block.columns)
        dst_place, dst_address = locator("dst", dst, column_offsets, column, row, block.columns, block.rows)
        registers = []
        for cells in _source_cells(block):
            length, places = _stretches(cells, src_place)
            value = _load(builder, [src_address(place) for place in places], ir.VectorType(word, length))
            registers.append(_Register(value, cells))
        for value, cells in _transposed(builder, block, registers):
            length, places = _stretches(cells, dst_place)
            for index, place in enumerate(places):
                part = emit.shuffle(builder, value, value, range(index * length, (index + 1) * length))
                builder.store(part, builder.bitcast(dst_address(place), part.type.as_pointer()), align=1)

    return types.none(src, row_offsets, dst, column_offsets, types.int64, types.int64, BLOCK), generate
