"""Divides a pass into blocks that fit a level-2 cache, by a rough count of cycles."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tapwise.backends.cpu.conv.layer import Grid, Layer, Shape, even_part, rounds
from tapwise.backends.cpu.product import DEPTH
from tapwise.backends.cpu.storage import CACHE_LINE
from tapwise.backends.schedule import View
from tapwise.problems.spec import Spec, dense_strides

BUFFER_BYTES = 384 << 10  # of a thread's buffers together: most of the smallest level-2 cache in use
_MOST_POSITIONS = 2048  # in a box of several samples

# Cycles, where a product of vectors takes a half.
_MOVE = 8  # staging a vector
_LINE = 20  # starting a row of them
_VISIT = 2  # adding a vector of a register tile to its sum in memory
_BLOCK = 2000
_RAGGED = 3  # rows that the last register tile repeats, on average


class Block(NamedTuple):
    """A box of output positions, a chunk of one group's inputs, and a strip of its outputs."""

    samples: int
    planes: int
    rows: int
    columns: int
    inputs: int
    outputs: int

    @property
    def box(self) -> Shape:
        return self[:4]


class _Cost(NamedTuple):
    blocks: int
    cycles: int  # of each block
    nbytes: int  # of a thread's buffers


class BlockedLayer(Layer):
    @property
    def panel_vectors(self) -> int:
        """Across the widest register tile."""
        return self.isa.registers // 8

    @functools.cached_property
    def whole(self) -> Block:
        sizes = self.sizes
        return Block._make((sizes.batch, *sizes.window.output, sizes.group_inputs, sizes.group_outputs))

    @property
    def fill(self) -> float:
        """The share of the lanes that hold an output channel."""
        return self.sizes.group_outputs / (self.vectors_of(self.sizes.group_outputs) * self.lanes)

    def vectors_of(self, channels: int) -> int:
        return -(-channels // self.lanes)

    def counts(self, block: Block) -> Block:
        return Block._make(-(-total // part) for total, part in zip(self.whole, block, strict=True))

    def grid(self, block: Block) -> Grid:
        return Grid(block.box, self.counts(block).box)

    def patch_shape(self, block: Block) -> Shape:
        """The inputs that a box reads, padding included."""
        axes = zip(block.box[1:], self.strides, self.sizes.window.spans, strict=True)
        return block.samples, *((size - 1) * stride + span for size, stride, span in axes)

    def patch_strides(self, block: Block) -> tuple[int, ...]:
        """Those of its samples, planes, rows, columns and channels."""
        (_, planes, rows, columns), line = self.patch_shape(block), CACHE_LINE // self.itemsize
        if self.keeps_rows and self._x.strides[1] != 1:
            run = (self.vectors_of(columns) + 1) * self.lanes  # a row's last vector may reach beyond it
            return *dense_strides((1, planes, rows, block.inputs * run))[:3], 1, run
        if self.keeps_rows:
            run = (self.vectors_of(columns * block.inputs) + 1) * self.lanes
            return *dense_strides((1, planes, rows, run))[:3], block.inputs, 1
        column = self.vectors_of(block.inputs) * self.lanes
        column += line * (column % (4 * line) == 0)  # an odd number of lines spreads over the sets of a cache
        return dense_strides((1, planes, rows, columns, column))

    def patch_size(self, block: Block) -> int:
        return block.samples * self.patch_strides(block)[0]

    @functools.cached_property
    def keeps_rows(self) -> bool:
        """Whether a patch has x's rows as they are in memory, since the channels would fill little of a vector."""
        inputs, (_, channel, _, _, column) = self.sizes.group_inputs, self._x.strides
        is_run = (column * self.skips[2], channel) == (inputs, 1) or (column == 1 and channel != 1)
        return is_run and 2 * inputs <= self.lanes and inputs <= self._most_inputs

    @functools.cached_property
    def _x(self) -> Spec:
        return self.x_view(View(0, 0, self.problem.operands["x"])).spec

    @functools.cached_property
    def _most_inputs(self) -> int:
        """In a panel of weights."""
        return max(1, BUFFER_BYTES * 2 // 3 // (self.sizes.window.taps * self.panel_vectors * self.isa.vector_bytes))

    @functools.cached_property
    def skips(self) -> Shape:
        """A patch leaves out the positions that a kernel of one tap skips, unless they are adjacent in memory."""
        window = self.sizes.window
        axes = zip(window.kernel, window.before, window.stride, self._x.strides[2:], strict=True)
        return tuple(stride if (taps, before) == (1, 0) and step != 1 else 1 for taps, before, stride, step in axes)

    @functools.cached_property
    def strides(self) -> Shape:
        """The window's, within a patch."""
        return tuple(stride // skip for stride, skip in zip(self.sizes.window.stride, self.skips, strict=True))

    def sums_layout(self, block: Block, rows: int) -> tuple[int, int]:
        """The stride of the vectors in a buffer for `deliver`, and its size."""
        pitch = (rows | 1) * self.lanes
        return pitch, self.vectors_of(block.outputs) * pitch + self.lanes**2

    def forward_block(self, workers: int) -> Block:
        """The order of each sum depends only on the chunk of inputs, and that only on the shape of the weights."""
        taps = self.sizes.window.taps
        chunk = min(self.sizes.group_inputs, self._most_inputs, max(1, DEPTH // taps // self.lanes) * self.lanes)

        @functools.cache
        def cost(block: Block) -> _Cost:
            positions, counts = math.prod(block.box), self.counts(block)
            return self._cost(block, math.prod(counts.box) * counts.outputs, depth=chunk * taps, rows=positions)

        return self._shrunk(self._largest._replace(inputs=chunk), cost, workers, fixed="inputs")

    def filter_block(self, workers: int) -> Block:
        @functools.cache
        def cost(block: Block) -> _Cost:
            weights = block.inputs * self.sizes.window.taps
            return self._cost(block, math.prod(self.counts(block)), depth=math.prod(block.box), rows=weights)

        return self._shrunk(self._largest, cost, workers)

    @property
    def _largest(self) -> Block:
        most, batch = max(1, _MOST_POSITIONS // self.sizes.pixels), self.sizes.batch
        return self.whole._replace(samples=even_part(batch, most))

    def _cost(self, block: Block, count: int, depth: int, rows: int) -> _Cost:
        """Of `count` blocks in each group, whose panels have `depth` rows and whose sums have `rows`."""
        patch, vectors = self.patch_size(block), self.vectors_of(block.outputs)
        lines = math.prod(self.patch_shape(block)[:3]) * self.vectors_of(block.inputs)
        cycles = _BLOCK + lines * _LINE + patch // self.lanes * _MOVE
        cycles += vectors * (depth * ((rows + _RAGGED) // 2 + _MOVE) + rows * _VISIT)
        numbers = patch + (depth * min(vectors, self.panel_vectors) + rows * vectors) * self.lanes
        return _Cost(count * self.sizes.groups, cycles, numbers * self.itemsize)

    def _shrunk(self, block: Block, cost: Callable[[Block], _Cost], workers: int, fixed: str = "") -> Block:
        """Makes the cuts that add the least work for each byte until the block fits, then those that save time."""

        def added_work(cut: Block) -> float:
            old, new = cost(block), cost(cut)
            return (new.blocks * new.cycles - old.blocks * old.cycles) / max(old.nbytes - new.nbytes, 1)

        def time(cut: Block) -> float:
            return cost(cut).cycles * rounds(cost(cut).blocks, workers)

        while cost(block).nbytes > BUFFER_BYTES and (cuts := list(self._cuts(block, fixed))):
            block = min(cuts, key=added_work)
        while time(cut := min(self._cuts(block, fixed), key=time, default=block)) < time(block):
            block = cut
        return block

    def _cuts(self, block: Block, fixed: str) -> Iterator[Block]:
        """For each side, the block that divides it evenly into half as many parts again."""
        units = 1, 1, 1, 1, self.lanes, self.panel_vectors * self.lanes
        for name, length, total, unit in zip(Block._fields, block, self.whole, units, strict=True):
            if name != fixed and length > unit:
                yield block._replace(**{name: even_part(-(-total // unit), -(-length // unit) * 2 // 3) * unit})
