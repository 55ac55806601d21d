"""What one task of each pass does."""

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.depthwise.boxes import locate, run_box
from tapwise.backends.cpu.conv.depthwise.strips import Clamp
from tapwise.backends.cpu.conv.epilogue import store_channels
from tapwise.backends.cpu.conv.images import load_lanes
from tapwise.backends.cpu.conv.staging import ChannelMap, Region, deliver, packed, stage


@simd.routine
def correlate(task, worker, source, w, epilogue, clamp, boxes, box_count, tasks, scratch, shape):
    """A range of boxes of the forward or the backward-data pass."""
    own = scratch.start + worker * scratch.size
    staged_block = -1
    for index in range(task * box_count // tasks, (task + 1) * box_count // tasks):
        outer = index // boxes.per_block
        block = outer % boxes.channel_blocks
        box = locate(boxes, outer // boxes.channel_blocks, block, index % boxes.per_block)
        if block != staged_block:
            _stage_taps(own + scratch.taps, scratch.taps_pitch, w, epilogue, boxes, box[1], shape.LANES)
            staged_block = block
        run_box(boxes, scratch, own, source, epilogue.y, box, clamp, shape)
        if not boxes.target_in_place:
            deliver(own + scratch.target, scratch.target_pitch, epilogue, box[1], shape.LANES)


@simd.routine
def _stage_taps(taps, pitch, w, epilogue, boxes, target, LANES):
    """The bias follows the last tap."""
    planes, rows, columns = boxes.kernel
    for first in range(target.channel, target.channel + target.channels, LANES):
        channel = simd.minimum(first, boxes.channels - LANES) if boxes.overlaps else first
        channels = simd.minimum(boxes.channels - channel, LANES)
        region = Region(channel, channels, (0, 0, 0, 0), (1, planes, rows, columns))
        for member in range(boxes.members):
            place = packed(taps + member * planes * rows * columns * LANES, region.size, pitch, LANES + 0)
            stage(place, w, region, ChannelMap(boxes.members, 1, member), LANES)
        bias = simd.zeros(taps, LANES)
        if epilogue.has_bias:
            bias = load_lanes(epilogue.bias + channel, 1, channels, LANES)
        taps += pitch
        simd.store(taps, -LANES, bias)


@simd.routine
def sum_taps(task, worker, x, dy, totals, parts, samples, boxes, scratch, shape):
    """One part of the boxes of a block of channels. Only a box's sums are in the working precision."""
    own = scratch.start + worker * scratch.size
    sums, size = own + scratch.taps, boxes.block_channels // shape.LANES * scratch.taps_pitch
    part, count, zero = task // boxes.channel_blocks, samples * boxes.per_block, simd.convert(0, sums)
    totals += task * size
    for offset in range(0, size, shape.LANES):
        simd.store(sums, offset, simd.zeros(sums, shape.LANES))
        simd.store(totals, offset, simd.zeros(totals, shape.LANES))
    for index in range(part * count // parts, (part + 1) * count // parts):
        box = locate(boxes, index // boxes.per_block, task % boxes.channel_blocks, index % boxes.per_block)
        if not boxes.target_in_place:
            place = packed(own + scratch.target, box[1].size, scratch.target_pitch, shape.LANES + 0)
            stage(place, dy, box[1], ChannelMap(1, 1, 0), shape.LANES)
        run_box(boxes, scratch, own, x, dy, box, Clamp(0, zero, zero), shape)
        for offset in range(0, size, shape.LANES):
            of_box = simd.convert(simd.load(sums, offset, shape.LANES), totals)
            simd.store(totals, offset, simd.load(totals, offset, shape.LANES) + of_box)
            simd.store(sums, offset, simd.zeros(sums, shape.LANES))


@simd.routine
def sum_parts(task, worker, totals, parts, part_pitch, vector_pitch, channels, overlaps, kernel, epilogue, LANES):
    """One vector of channels of `dw` or `dbias`, seen as an image."""
    totals += task * vector_pitch
    if overlaps:
        totals += simd.maximum((task + 1) * LANES - channels, 0)
    for plane in range(kernel[0]):
        for row in range(kernel[1]):
            for column in range(kernel[2]):
                total = simd.zeros(totals, LANES)
                for part in range(parts):
                    total += simd.load(totals, part * part_pitch, LANES)
                rounded, channel = simd.convert(total, epilogue.floor), task * LANES
                store_channels(epilogue, rounded, 0, channel, plane, row, column, channels - channel, LANES)
                totals += LANES
