"""A patch is the part of x that a block reads: channels last, and padded with zeros. This finds blocks and patches."""

import itertools
import math
from typing import Any, NamedTuple, Self

import numpy as np

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.blocked.division import Block, BlockedLayer
from tapwise.backends.cpu.conv.images import Image, at
from tapwise.backends.cpu.conv.layer import Grid, Shape, corner_of
from tapwise.backends.cpu.conv.staging import ChannelMap, Place, Region, stage
from tapwise.backends.cpu.storage import CACHE_LINE, Table, entries
from tapwise.backends.schedule import Schedule, View
from tapwise.problems import dtypes
from tapwise.problems.spec import dense_strides


class Patches(NamedTuple):
    """A kernel's argument. Each `Shape` has samples as its first axis."""

    x: Image
    in_place: bool  # x needs no padding and is laid out as a patch already
    strides: Shape  # of a patch
    grid: Grid
    whole: Block
    block: Block
    counts: Block
    image: Shape
    stride: Shape
    before: Shape
    span: Shape

    @classmethod
    def of(cls, layer: BlockedLayer, block: Block, x: View, in_place: bool) -> Self:
        x, window = layer.x_view(x), layer.sizes.window
        for axis, (size, skip) in enumerate(zip(window.image, layer.skips, strict=True), start=2):
            x = x.take(axis, range(0, size, skip))
        image, strides = ((values[0], *values[2:]) for values in (x.spec.shape, x.spec.strides))
        if not in_place:
            strides = dense_strides((*layer.patch_shape(block), layer.patch_column(block)))[:4]
        blocks = layer.grid(block), layer.whole, block, layer.counts(block)
        sliding = image, (1, *layer.strides), (0, *window.before), (1, *window.spans)
        return cls._make((Image.of(x), in_place, strides, *blocks, *sliding))


class Weights(NamedTuple):
    """`w` or `dw` as an image, whose positions are a group's inputs and the taps, nearly in the order of memory."""

    kernel: Shape
    inputs_last: bool
    offsets: Table  # into a patch, for each position of a chunk
    last_offsets: Table  # the same for the last chunk, which may be shorter

    @classmethod
    def of(cls, layer: BlockedLayer, patches: Patches, w: View) -> tuple[View, Self]:
        w, window = layer.w_view(w), layer.sizes.window
        taps = np.tensordot(np.multiply(window.dilation, patches.strides[1:]), np.indices(window.kernel), 1)
        for axis, size in enumerate(window.kernel):
            if w.spec.strides[2 + axis] < 0:
                w, taps = w.take(2 + axis, range(size)[::-1]), np.flip(taps, axis)
        inputs_last = window.kernel[2] == 1 or w.spec.strides[4] != 1

        def offsets(inputs: int) -> Table:
            table = np.add.outer(np.arange(inputs), taps.ravel())
            return Table(table.T if inputs_last else table)

        chunk, last = patches.block.inputs, (patches.whole.inputs - 1) % patches.block.inputs + 1
        w = w.permute(2, 0, 3, 4, 1) if inputs_last else w.permute(1, 0, 2, 3, 4)
        return w, cls(window.kernel, inputs_last, offsets(chunk), offsets(last))


@simd.routine
def weights_of(weights, patches, output, outputs, first, inputs):
    """A block's region of the weights, and their offsets into its patch."""
    planes, rows, columns = weights.kernel
    offsets = entries(weights.offsets if inputs == patches.block.inputs else weights.last_offsets)
    if weights.inputs_last:
        return Region(output, outputs, (0, 0, 0, first), (planes, rows, columns, inputs)), offsets
    return Region(output, outputs, (first, 0, 0, 0), (inputs, planes, rows, columns)), offsets


class Scratch(NamedTuple):
    """Each thread has `size` elements. Then come the offsets of its buffers."""

    start: Any
    size: int
    patch: int
    panel: int
    positions: int  # a table of their offsets into the patch
    targets: int  # a table of the offsets of the rows of sums

    @classmethod
    def claim(
        cls, schedule: Schedule, layer: BlockedLayer, patches: Patches, workers: int, depth: int, rows: int
    ) -> Self:
        """For panels of `depth` rows, and `rows` rows of sums."""
        word, line = dtypes.ITEMSIZE["int64"] // layer.itemsize, CACHE_LINE // layer.itemsize
        patch = 0 if patches.in_place else patches.block.samples * patches.strides[0]
        panel = (depth + 1) * min(layer.panel_vectors, layer.vectors_of(patches.block.outputs)) * layer.lanes
        lengths = patch, panel, math.prod(patches.block.box) * word, rows * word
        *starts, size = itertools.accumulate((length + -length % line for length in lengths), initial=0)
        return cls._make((schedule.scratch((workers, size), layer.dtype), size, *starts))


@simd.routine
def strip_of(patches, index):
    """The group of one of all groups' strips, its first output, and their count."""
    group, first = index // patches.counts.outputs, index % patches.counts.outputs * patches.block.outputs
    outputs = patches.whole.outputs
    return group, group * outputs + first, simd.minimum(patches.block.outputs, outputs - first)


@simd.routine
def box_of(patches, index):
    """Its corner and its size."""
    corner = corner_of(patches.grid, index)
    return corner, (
        _side(patches, corner, 0),
        _side(patches, corner, 1),
        _side(patches, corner, 2),
        _side(patches, corner, 3),
    )


@simd.routine
def _side(patches, corner, axis):
    return simd.minimum(patches.block[axis], patches.whole[axis] - corner[axis])


@simd.outlined
def list_offsets(table, size, strides):
    """Writes the offset of each position of a box, and counts them."""
    count = 0
    for sample in range(size[0]):
        for plane in range(size[1]):
            for row in range(size[2]):
                start = sample * strides[0] + plane * strides[1] + row * strides[2]
                for column in range(size[3]):
                    table[count + column] = start + column * strides[3]
                count += size[3]
    return count


@simd.routine
def list_positions(table, patches, size):
    """Writes where in its patch each position of a box has its first tap, and counts them."""
    strides, stride = patches.strides, patches.stride
    steps = strides[0], strides[1] * stride[1], strides[2] * stride[2], strides[3] * stride[3]
    return list_offsets(table, size, steps)


@simd.routine
def patch_of(buffer, patches, corner, size, channel, channels, pads, LANES):
    """A pointer to a block's patch. Unless `pads`, the buffer has the zeros already, from the same box."""
    x, strides = patches.x, patches.strides
    starts, lengths = simd.local(channel, simd.known(4)), simd.local(channel, simd.known(4))
    skipped, is_clipped = 0, False
    for axis in simd.unrolled(4):
        first = corner[axis] * patches.stride[axis] - patches.before[axis]
        length = (size[axis] - 1) * patches.stride[axis] + patches.span[axis]
        starts[axis] = simd.maximum(first, 0)
        lengths[axis] = simd.maximum(simd.minimum(first + length, patches.image[axis]) - starts[axis], 0)
        skipped += (starts[axis] - first) * strides[axis]
        is_clipped |= lengths[axis] < length
    if patches.in_place:
        return simd.pointer_to(at(x, starts[0], channel, starts[1], starts[2], starts[3]), buffer)
    if pads & is_clipped:
        for offset in range(0, size[0] * strides[0], LANES):
            simd.store(buffer, offset, simd.zeros(buffer, LANES))
    inside = (starts[0], starts[1], starts[2], starts[3]), (lengths[0], lengths[1], lengths[2], lengths[3])
    place = Place(buffer + skipped, strides[0], LANES + 0, strides[1], strides[2], strides[3])
    stage(place, x, Region(channel, channels, inside[0], inside[1]), ChannelMap(1, 1, 0), LANES)
    return buffer
