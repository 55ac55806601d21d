"""A patch is the part of x that a block reads: padded with zeros, and as a rule channels last."""

import itertools
import math
from typing import Any, NamedTuple, Self

import numpy as np

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.blocked.division import Block, BlockedLayer
from tapwise.backends.cpu.conv.images import Image, at
from tapwise.backends.cpu.conv.layer import Grid, Shape, corner_of
from tapwise.backends.cpu.conv.lookahead import MOST_LINES
from tapwise.backends.cpu.conv.staging import ChannelMap, Place, Region, in_array, stage
from tapwise.backends.cpu.storage import CACHE_LINE, Table, entries
from tapwise.backends.schedule import Schedule, View
from tapwise.problems import dtypes


class Patches(NamedTuple):
    """Each `Shape` has samples as its first axis."""

    x: Image
    in_place: bool  # x needs no padding, and is laid out as a patch already
    keeps_rows: bool
    strides: tuple[int, ...]  # of a patch, its channels' last
    steps: Shape  # between the first taps of neighbouring outputs
    image: Shape
    stride: Shape
    before: Shape
    span: Shape

    @classmethod
    def of(cls, layer: BlockedLayer, block: Block, x: View, in_place: bool) -> Self:
        x, window, stride = layer.x_view(x), layer.sizes.window, (1, *layer.strides)
        for axis, (size, skip) in enumerate(zip(window.image, layer.skips, strict=True), start=2):
            x = x.take(axis, range(0, size, skip))
        image = x.spec.shape[0], *x.spec.shape[2:]
        strides = x.spec.permute(0, 2, 3, 4, 1).strides if in_place else layer.patch_strides(block)
        steps = tuple(a * b for a, b in zip(strides[:4], stride, strict=True))
        sliding = image, stride, (0, *window.before), (1, *window.spans)
        return cls(Image.of(x), in_place, layer.keeps_rows, strides, steps, *sliding)


class Blocks(NamedTuple):
    """The weights are seen as an image, whose positions are a group's inputs and the taps in the order of memory."""

    grid: Grid
    whole: Block
    block: Block
    counts: Block
    kernel: Shape
    inputs_last: bool  # among the weights' positions
    offsets: Table  # into a patch, for each of a chunk's weights
    last_offsets: Table  # the same for the last chunk, which may be shorter

    @classmethod
    def of(cls, layer: BlockedLayer, block: Block, patches: Patches, w: View) -> tuple[Self, View]:
        """Also returns `w` or `dw` as that image."""
        w, window = layer.w_view(w), layer.sizes.window
        taps = np.tensordot(np.multiply(window.dilation, patches.strides[1:4]), np.indices(window.kernel), 1)
        for axis, size in enumerate(window.kernel):
            if w.spec.strides[2 + axis] < 0:
                w, taps = w.take(2 + axis, range(size)[::-1]), np.flip(taps, axis)
        inputs_last = window.kernel[2] == 1 or w.spec.strides[4] != 1

        def offsets(inputs: int) -> Table:
            table = np.add.outer(np.arange(inputs) * patches.strides[4], taps.ravel())
            return Table(table.T if inputs_last else table)

        tables = offsets(block.inputs), offsets((layer.whole.inputs - 1) % block.inputs + 1)
        blocks = cls(layer.grid(block), layer.whole, block, layer.counts(block), window.kernel, inputs_last, *tables)
        return blocks, w.permute(2, 0, 3, 4, 1) if inputs_last else w.permute(1, 0, 2, 3, 4)


class Scratch(NamedTuple):
    """Each thread has `size` elements, which start with its patch. Then come the offsets of its other buffers."""

    start: Any
    size: int
    panel: int
    positions: int  # a table of their offsets into the patch
    targets: int  # a table of the offsets of the rows of sums
    lines: int  # a table for the lookahead

    @classmethod
    def claim(
        cls, schedule: Schedule, layer: BlockedLayer, block: Block, patch: int, depth: int, rows: int, workers: int
    ) -> Self:
        """For a patch of that size, panels of `depth` rows, and `rows` rows of sums."""
        word, line = dtypes.ITEMSIZE["int64"] // layer.itemsize, CACHE_LINE // layer.itemsize
        panel = (depth + 1) * min(layer.panel_vectors, layer.vectors_of(block.outputs)) * layer.lanes
        lengths = patch, panel, math.prod(block.box) * word, rows * word, MOST_LINES * word
        *starts, size = itertools.accumulate(length + -length % line for length in lengths)
        return cls._make((schedule.scratch((workers, size), layer.dtype), size, *starts))


@simd.routine
def own_buffers(scratch, worker):
    """A thread's patch, its panel, and its three tables."""
    own = scratch.start + worker * scratch.size
    positions = simd.pointer_to(own + scratch.positions, "int64")
    targets, lines = simd.pointer_to(own + scratch.targets, "int64"), simd.pointer_to(own + scratch.lines, "int64")
    return own, own + scratch.panel, positions, targets, lines


class Site(NamedTuple):
    """Where a block lies."""

    x: Region
    w: Region
    y: Region
    offsets: Any  # of its weights into its patch
    weights: int  # their count
    skipped: int  # the padding that comes before x in the patch
    is_padded: bool


@simd.outlined
def locate(blocks, patches, box, strip, chunk):
    """`strip` counts through all groups."""
    whole, block, corner = blocks.whole, blocks.block, corner_of(blocks.grid, box)
    size, starts, lengths = (
        simd.local(box, simd.known(4)),
        simd.local(box, simd.known(4)),
        simd.local(box, simd.known(4)),
    )
    skipped, is_padded = 0, False
    for axis in simd.unrolled(4):
        size[axis] = simd.minimum(block[axis], whole[axis] - corner[axis])
        first = corner[axis] * patches.stride[axis] - patches.before[axis]
        length = (size[axis] - 1) * patches.stride[axis] + patches.span[axis]
        starts[axis] = simd.maximum(first, 0)
        lengths[axis] = simd.maximum(simd.minimum(first + length, patches.image[axis]) - starts[axis], 0)
        skipped += (starts[axis] - first) * patches.strides[axis]
        is_padded |= lengths[axis] < length

    group, output = strip // blocks.counts.outputs, strip % blocks.counts.outputs * block.outputs
    channel, outputs = chunk * block.inputs, simd.minimum(block.outputs, whole.outputs - output)
    inputs, (planes, rows, columns) = simd.minimum(block.inputs, whole.inputs - channel), blocks.kernel
    output += group * whole.outputs
    x = Region(group * whole.inputs + channel, inputs, _as_tuple(starts), _as_tuple(lengths))
    w = Region(output, outputs, (channel, 0, 0, 0), (inputs, planes, rows, columns))
    if blocks.inputs_last:
        w = Region(output, outputs, (0, 0, 0, channel), (planes, rows, columns, inputs))
    offsets = entries(blocks.offsets if inputs == block.inputs else blocks.last_offsets)
    y = Region(output, outputs, corner, _as_tuple(size))
    return Site(x, w, y, offsets, inputs * planes * rows * columns, skipped, is_padded)


@simd.routine
def _as_tuple(values):
    return values[0], values[1], values[2], values[3]


@simd.outlined
def list_offsets(table, size, strides):
    """Writes the offset of each position of a box, and counts them."""
    count = 0
    for line in range(size[0] * size[1] * size[2]):
        sheet = line // size[2]
        start = sheet // size[1] * strides[0] + sheet % size[1] * strides[1] + line % size[2] * strides[2]
        for column in range(size[3]):
            table[count + column] = start + column * strides[3]
        count += size[3]
    return count


@simd.routine
def patch_of(buffer, patches, site, pads, LANES):
    """A pointer to a block's patch. Unless `pads`, the buffer has its zeros already, from the same box."""
    strides = patches.strides
    if patches.in_place:
        return in_array(patches.x, site.x, buffer, LANES).start
    if pads & site.is_padded:
        for offset in range(0, site.y.size[0] * strides[0], LANES):
            simd.store(buffer, offset, simd.zeros(buffer, LANES))
    x, region, column = patches.x, site.x, strides[3]
    if patches.keeps_rows:  # a row is staged as if it were the channels of a position
        (sample, plane, row, first), (samples, planes, rows, columns) = region.corner, region.size
        runs, run = (1, columns * region.channels) if x.channel == 1 else (region.channels, columns)
        x = Image(at(x, sample, region.channel, plane, row, first), x.sample, 1, x.plane, x.row, x.channel)
        region, column = Region(0, run, (0, 0, 0, 0), (samples, planes, rows, runs)), strides[4]
    place = Place(buffer + site.skipped, strides[0], LANES + 0, strides[1], strides[2], column)
    stage(place, x, region, ChannelMap(1, 1, 0), LANES)
    return buffer
