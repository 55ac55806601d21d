"""A box is some vectors of channels at some positions of one sample. This finds one, and walks through its rows."""

from typing import Any, NamedTuple

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.depthwise.geometry import Columns, OuterAxis
from tapwise.backends.cpu.conv.depthwise.strips import Lookahead, Operand, Row, run_row
from tapwise.backends.cpu.conv.staging import ChannelMap, Region, in_array, packed, stage
from tapwise.backends.cpu.storage import entries

UNLIMITED = 2**62


class Boxes(NamedTuple):
    """A kernel's argument. Boxes are counted by sample, then by block of channels, then by position."""

    planes: OuterAxis
    rows: OuterAxis
    columns: Columns
    per_block: int  # boxes in one block of channels of one sample
    channel_blocks: int
    block_channels: int
    channels: int  # of the target
    kernel: tuple[int, ...]
    repeats: int  # channels of the target that read one channel of the source
    members: int  # channels of the source that one channel of the target sums
    source_in_place: bool  # not staged in a buffer
    target_in_place: bool
    overlaps: bool  # a last vector of channels that would not be full starts early instead
    lookahead: Lookahead


class Scratch(NamedTuple):
    """Each thread has `size` elements. Then come the offsets of its buffers, and the strides of their vectors."""

    start: Any
    size: int
    source: int
    target: int
    taps: int
    lines: int
    source_pitch: int
    target_pitch: int
    taps_pitch: int


@simd.routine
def locate(boxes, sample, channel_block, position):
    """A box's regions of the source and of the target, and the program for its rows."""
    column_block, outer = position % boxes.columns.block_count, position // boxes.columns.block_count
    planes = entries(boxes.planes.blocks) + 4 * (outer // boxes.rows.block_count)
    rows = entries(boxes.rows.blocks) + 4 * (outer % boxes.rows.block_count)
    columns = entries(boxes.columns.blocks) + 4 * column_block
    channel = channel_block * boxes.block_channels
    channels = simd.minimum(boxes.block_channels, boxes.channels - channel)
    source = Region(channel, channels, (sample, planes[2], rows[2], columns[2]), (1, planes[3], rows[3], columns[3]))
    target = Region(channel, channels, (sample, planes[0], rows[0], columns[0]), (1, planes[1], rows[1], columns[1]))
    return source, target, entries(boxes.columns.programs) + entries(boxes.columns.program_of_block)[column_block]


@simd.routine
def _place(image, region, in_place, buffer, pitch, lanes):
    return in_array(image, region, buffer, lanes) if in_place else packed(buffer, region.size, pitch, lanes)


@simd.routine
def run_box(boxes, scratch, own, source_image, target_image, box, clamp, shape):
    """Stages the source if need be, and runs each row. The buffers of the taps and the target are the caller's."""
    read, region, program = box
    lanes, columns = shape.LANES + 0, boxes.columns
    vectors = (region.channels + lanes - 1) // lanes
    source = _place(source_image, read, boxes.source_in_place, own + scratch.source, scratch.source_pitch, lanes)
    target = _place(target_image, region, boxes.target_in_place, own + scratch.target, scratch.target_pitch, lanes)
    member_pitch = vectors * source.vector
    for member in range(0 if boxes.source_in_place else boxes.members):
        place = packed(source.start + member * member_pitch, read.size, source.vector, lanes)
        stage(place, source_image, read, ChannelMap(boxes.members, boxes.repeats, member), shape.LANES)

    # In place, vectors of channels are neighbours, so they take the turns at a strip. In buffers, rows do.
    by_vector = boxes.source_in_place | boxes.target_in_place
    source_turn, target_turn, taps_turn = source.vector, target.vector, scratch.taps_pitch
    if not by_vector:
        source_turn, target_turn, taps_turn = boxes.rows.advance * source.row, target.row, 0
    last_turn = region.channels - lanes if boxes.overlaps else UNLIMITED
    lines, bias = simd.pointer_to(own + scratch.lines, "int64"), scratch.taps_pitch - lanes
    origin = source.start - (read.corner[1] * source.plane + read.corner[2] * source.row)
    for vector in range(1 if by_vector else vectors):
        source_at, taps_at = origin + vector * source.vector, own + (scratch.taps + vector * scratch.taps_pitch)
        sources = Operand(source_at, source_turn, last_turn, source.column, source.column * columns.source_step)
        taps = Operand(taps_at, taps_turn, UNLIMITED, lanes, lanes * columns.tap_step)
        for plane in range(region.size[1]):
            of_plane, row = entries(boxes.planes.products) + 4 * (region.corner[1] + plane), 0
            while row < region.size[2]:
                of_row = entries(boxes.rows.products) + 4 * (region.corner[2] + row)
                count = _list_lines(lines, boxes, of_plane, of_row, source, member_pitch, lanes)
                target_at = target.start + (vector * target.vector + plane * target.plane + row * target.row)
                targets = Operand(target_at, target_turn, last_turn, target.column, target.column * columns.target_step)
                turns = vectors if by_vector else simd.minimum(of_row[3], region.size[2] - row)
                run_row(program, Row(sources, targets, taps, clamp, boxes.lookahead, bias, lines, count, turns), shape)
                row += 1 if by_vector else turns


@simd.routine
def _list_lines(lines, boxes, of_plane, of_row, source, member_pitch, lanes):
    """Writes a row's `Row.lines`, and counts them."""
    planes, rows, count = boxes.planes, boxes.rows, 0
    for member in range(boxes.members):
        for i in range(of_plane[2]):
            offset = member * member_pitch + (of_plane[0] + i * planes.source_step) * source.plane
            tap_row = (member * boxes.kernel[0] + of_plane[1] + i * planes.tap_step) * boxes.kernel[1] + of_row[1]
            for j in range(of_row[2]):
                lines[2 * count] = offset + (of_row[0] + j * rows.source_step) * source.row
                lines[2 * count + 1] = (tap_row + j * rows.tap_step) * boxes.kernel[2] * lanes
                count += 1
    return count
