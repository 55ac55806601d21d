"""What a task is: a range of blocks of tiles, taken through some of one group's input and output channels."""

from typing import NamedTuple

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.winograd.stacks import stack_at
from tapwise.backends.cpu.conv.winograd.tiles import load_tiles


class Channels(NamedTuple):
    """A group's inputs are taken in chunks and its outputs in panels. A piece is one chunk at one tap of the depth."""

    groups: int
    inputs: int
    outputs: int
    taps: int
    chunk: int
    chunks: int
    panel: int
    panels: int


class Blocks(NamedTuple):
    """The tiles as spans, and each span as blocks.

    Either all tiles make one span, or each plane does. In that case successive blocks sweep through `planes` of them,
    and each finds all but one of its planes of x already transformed.
    """

    size: int
    span: int
    per_span: int
    planes: int
    total: int


class Split(NamedTuple):
    """Into how many ranges the tasks divide the blocks, the chunks and the panels."""

    blocks: int
    chunks: int
    panels: int


class Task(NamedTuple):
    """Each range is a first and a count."""

    part: int
    group: int
    block: int
    blocks: int
    chunk: int
    chunks: int
    panel: int
    panels: int


@simd.routine
def task_at(index, split, blocks, channels):
    line = index // split.panels
    panel, panels = _share(channels.panels, index % split.panels, split.panels)
    chunk, chunks = _share(channels.chunks, line % split.chunks, split.chunks)
    line //= split.chunks
    block, count = _share(blocks.total, line // channels.groups, split.blocks)
    return Task(line // channels.groups, line % channels.groups, block, count, chunk, chunks, panel, panels)


@simd.routine
def _share(total, index, shares):
    return total * index // shares, total * (index + 1) // shares - total * index // shares


@simd.routine
def tiles_of(blocks, index):
    """A block's range of tiles."""
    line = index // blocks.planes
    start = (line // blocks.per_span * blocks.planes + index % blocks.planes) * blocks.span
    first = line % blocks.per_span * blocks.size
    return start + first, start + simd.minimum(first + blocks.size, blocks.span)


@simd.routine
def piece_at(inputs, task, channels, plane, panel, piece):
    """A piece's stack in the thread's `inputs`, its tap, first channel and channels, and the number of its weights."""
    tap, chunk = piece // task.chunks, task.chunk + piece % task.chunks
    stack = stack_at(inputs, (tap + plane) % channels.taps * task.chunks + chunk - task.chunk)
    count = simd.minimum(channels.chunk, channels.inputs - chunk * channels.chunk)
    number = ((task.group * channels.panels + panel) * channels.taps + tap) * channels.chunks + chunk
    return stack, tap, task.group * channels.inputs + chunk * channels.chunk, count, number


@simd.routine
def load_inputs(inputs, x, task, channels, blocks, block, LANES):
    """Transforms those pieces of a block that the previous one did not leave behind."""
    plane, pieces = block % blocks.planes, channels.taps * task.chunks
    for piece in range(0 if (block == task.block) | (plane == 0) else pieces - task.chunks, pieces):
        stack, tap, channel, count, _ = piece_at(inputs, task, channels, plane, 0, piece)
        load_tiles(stack, x, tiles_of(blocks, block), tap, channel, count, LANES)


@simd.routine
def will_load(channels, blocks, block, tap):
    """Whether a block that follows another transforms the pieces of `tap`."""
    return (block % blocks.planes == 0) | (tap == channels.taps - 1)
