"""Divides a pass into blocks that fit a level-2 cache, by a rough count of cycles."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tapwise.backends.cpu.conv.layer import Grid, Layer, Shape, rounds
from tapwise.backends.cpu.product import DEPTH
from tapwise.backends.cpu.storage import CACHE_LINE

BUFFER_BYTES = 384 << 10  # of a thread's buffers together: most of the smallest level-2 cache in use

# Cycles, where a product of vectors takes a half.
_MOVE = 6  # staging a vector
_LINE = 20  # starting a row of them
_VISIT = 2  # adding a vector of a register tile to its sum in memory
_BLOCK = 2000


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


class BlockedLayer(Layer):
    @property
    def panel_vectors(self) -> int:
        """Across the widest register tile."""
        return self.isa.registers // 8

    @property
    def whole(self) -> Block:
        sizes = self.sizes
        return Block._make((sizes.batch, *sizes.window.output, sizes.group_inputs, sizes.group_outputs))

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

    def patch_column(self, block: Block) -> int:
        """The stride of a patch's positions. An odd number of cache lines spreads them over the sets of a cache."""
        length, line = self.vectors_of(block.inputs) * self.lanes, CACHE_LINE // self.itemsize
        return length + line * (length % (4 * line) == 0)

    @property
    def skips(self) -> Shape:
        """A patch takes only every so-manyth plane and row of x, where the kernel reads no others."""
        window = self.sizes.window
        axes = zip(window.kernel[:2], window.stride, window.before, strict=False)
        return *(stride if (taps, before) == (1, 0) else 1 for taps, stride, before in axes), 1

    @property
    def strides(self) -> Shape:
        """The window's, within a patch."""
        return tuple(stride // skip for stride, skip in zip(self.sizes.window.stride, self.skips, strict=True))

    def sums_layout(self, block: Block, rows: int) -> tuple[int, int]:
        """The stride of the vectors in a buffer for `deliver`, and its size."""
        pitch = (rows | 1) * self.lanes
        return pitch, self.vectors_of(block.outputs) * pitch + self.lanes**2

    def forward_block(self, workers: int) -> Block:
        """The order of each sum depends only on the chunk of inputs, and that only on the shape of the weights."""
        sizes, taps = self.sizes, self.sizes.window.taps
        chunk = max(1, DEPTH // taps)
        chunk = min(sizes.group_inputs, chunk - chunk % self.lanes or chunk)

        def cycles(block: Block) -> float:
            positions, vectors, counts = math.prod(block.box), self.vectors_of(block.outputs), self.counts(block)
            each = self._patch_cycles(block) + vectors * chunk * taps * ((positions + 3) / 2 + _MOVE)
            tasks = math.prod(counts.box) * counts.outputs * sizes.groups
            return each * rounds(tasks, workers) * self._spill(block, chunk * taps, positions)

        return self._shrunk(self.whole._replace(inputs=chunk), cycles, fixed="inputs")

    def filter_block(self, workers: int) -> Block:
        def cycles(block: Block) -> float:
            positions, weights = math.prod(block.box), block.inputs * self.sizes.window.taps
            products = weights * (positions / 2 + _VISIT) + positions * _MOVE
            each = self._patch_cycles(block) + self.vectors_of(block.outputs) * products
            blocks = math.prod(self.counts(block)) * self.sizes.groups
            return each * rounds(blocks, workers) * self._spill(block, positions, weights)

        return self._shrunk(self.whole, cycles)

    def _patch_cycles(self, block: Block) -> float:
        *outer, columns = self.patch_shape(block)
        return _BLOCK + math.prod(outer) * (_LINE + columns * _MOVE) * self.vectors_of(block.inputs)

    def _spill(self, block: Block, panel_rows: int, sum_rows: int) -> float:
        """The slowdown from buffers that are too large."""
        vectors = self.vectors_of(block.outputs)
        numbers = (panel_rows * min(vectors, self.panel_vectors) + sum_rows * vectors) * self.lanes
        numbers += math.prod(self.patch_shape(block)) * self.patch_column(block)
        return max(1.0, numbers * self.itemsize / BUFFER_BYTES) ** 2

    def _shrunk(self, block: Block, cycles: Callable[[Block], float], fixed: str = "") -> Block:
        """Cuts the best side again and again, while that saves time."""
        while cycles(smaller := min(self._cuts(block, fixed), key=cycles, default=block)) < cycles(block):
            block = smaller
        return block

    def _cuts(self, block: Block, fixed: str) -> Iterator[Block]:
        """For each side, the block that divides it evenly into half as many parts again."""
        units = 1, 1, 1, 1, self.lanes, self.panel_vectors * self.lanes
        for name, length, total, unit in zip(Block._fields, block, self.whole, units, strict=True):
            if name != fixed and length > unit:
                whole, wanted = -(-total // unit), -(-length // unit) * 2 // 3
                yield block._replace(**{name: -(-whole // -(-whole // wanted)) * unit})
