"""Moves tiles whose runs are not contiguous into buffers on the stack, and back."""

from typing import NamedTuple

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.launch import Constant
from tapwise.backends.cpu.mapping.layout import BUFFER_BYTES, DIRECT, INTERLEAVED, REPEATED, SHORT_VECTOR, TRANSPOSED
from tapwise.backends.cpu.relayout.blocks import Block
from tapwise.backends.cpu.relayout.transpose import BlockShape, transpose_tile
from tapwise.backends.cpu.storage import entries, stack_bytes


class Format(NamedTuple):
    WORD: Constant  # the integer type that holds an element's bits
    LANES: Constant
    SHAPE: BlockShape


def format_of(block: Block, lanes: int) -> Format:
    return Format(Constant(f"uint{8 * block.word}"), Constant(lanes), BlockShape.of(block))


@simd.routine
def empty_buffer():
    """Its memory, and the address and extents of the tile that it holds."""
    return stack_bytes(BUFFER_BYTES), simd.local(0, 3)


@simd.routine
def rows_of(operand, tile, length, rows, buffer, FORMAT):
    """Where a tile's rows can be read: a base, offsets from it, and a mask for the index along a row."""
    memory, held = buffer
    if operand.access == DIRECT:
        memory = tile
    elif (held[0] != simd.address(tile)) | (held[1] != length) | (held[2] != rows):  # a broadcast one comes again
        held[0], held[1], held[2] = simd.address(tile), length, rows
        _fill(operand, tile, length, rows, memory, FORMAT)
    return memory, entries(operand.places), 0 if operand.access == REPEATED else -1


@simd.outlined
def _fill(operand, tile, length, rows, memory, FORMAT):
    places = entries(operand.places)
    if operand.access == TRANSPOSED:
        transpose_tile(tile, entries(operand.pieces), memory, places, length, rows, FORMAT.SHAPE)
        return
    for row in range(rows):
        run, packed = tile + entries(operand.rows)[row], simd.pointer_to(memory + places[row], FORMAT.WORD)
        if operand.access == REPEATED:
            simd.store(packed, 0, simd.splat(simd.pointer_to(run, packed)[0], FORMAT.LANES))
        elif operand.access != INTERLEAVED:
            _move_pieces(operand, run, packed, length, False)
        elif operand.step == 2:
            _pick(run, packed, length, simd.known(2), FORMAT.LANES)
        elif operand.step == 3:
            _pick(run, packed, length, simd.known(3), FORMAT.LANES)
        else:
            _pick(run, packed, length, simd.known(4), FORMAT.LANES)


@simd.outlined
def write_back(operand, tile, length, rows, buffer, FORMAT):
    for row in range(rows):
        packed = simd.pointer_to(buffer[0] + entries(operand.places)[row], FORMAT.WORD)
        _move_pieces(operand, tile + entries(operand.rows)[row], packed, length, True)


@simd.routine
def _move_pieces(operand, run, packed, length, outwards):
    offsets, piece = entries(operand.pieces), operand.piece
    if piece == 1:
        for index in range(length):
            element = simd.pointer_to(run + offsets[index], packed)
            source, target = (packed + index, element) if outwards else (element, packed + index)
            target[0] = source[0]
        return
    for index in range(length // piece):
        apart, together = simd.pointer_to(run + offsets[index], packed), packed + index * piece
        source, target = (together, apart) if outwards else (apart, together)
        at, end = 0, piece - SHORT_VECTOR
        while at < end:
            simd.store(target, at, simd.load(source, at, SHORT_VECTOR))
            at += SHORT_VECTOR
        simd.store(target, end, simd.load(source, end, SHORT_VECTOR))


@simd.generic
def _pick(run, packed, length, STEP, LANES):
    """Packs every `STEP`-th element. The last load ends on the last of them, and so reads nothing past the array."""
    width = LANES.value // 2  # less than any run
    span = width * STEP.value

    def pick(run, packed, length, STEP, LANES):
        source, index, end = simd.pointer_to(run, packed), 0, length - width
        while index < end:
            simd.store(packed, index, simd.every(simd.load(source, index * STEP, span), STEP, 0))
            index += width
        simd.store(packed, end, simd.every(simd.load(source, (end - 1) * STEP + 1, span), STEP, STEP - 1))

    return pick
