"""Divides a pass into tasks, by a rough count of cycles."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tapwise.backends.cpu.conv.direct.boxes import Boxes, candidate_boxes
from tapwise.backends.cpu.conv.direct.staging import Widths
from tapwise.backends.cpu.conv.layer import Layer, Shape, even_part, rounds
from tapwise.backends.cpu.launch import Constant
from tapwise.backends.cpu.storage import CACHE_LINE

ROWS = 4  # output channels in a register tile: few, so that narrow groups fill it
BUFFER_BYTES = 256 << 10  # of a thread's patch and sums together: half of the smallest level-2 cache in use
TILE_BYTES = 16 << 10  # of the operand that successive register tiles share: half of a level-1 cache
MOST_POSITIONS = 4096  # in a box
TURNED_CHANNELS = 32  # taken at least from a channels-last array, so that neighbouring cache lines go together

# Cycles, as measured on Zen 3.
_MOVE = 4  # a vector into or out of a buffer
_LINE = 6  # starting a line of one channel
_TOTAL = 40  # adding up the lanes of a register tile
_WEIGHT = 0.3  # fetching a weight from beyond the level-2 cache
_TASK = 1000


class Division(NamedTuple):
    """The shape of a task. With more than one group, it has all of their channels."""

    box: Shape
    groups: int
    inputs: int  # of a group, staged at a time
    outputs: int  # of a group


class DirectLayer(Layer):
    @property
    def vectors(self) -> int:
        """Across a register tile."""
        return self.isa.registers * 3 // 4 // ROWS

    @property
    def widths(self) -> Widths:
        return Widths(Constant(self.lanes), Constant(2 * self.lanes), Constant(self.vectors))

    @property
    def block(self) -> int:
        """Input channels that one run of a register tile sums. The order of each sum depends on nothing else."""
        window = self.sizes.window
        lines = window.kernel[0] * window.kernel[1] * min(window.kernel[2], window.stride[2])
        line_bytes = (self.vectors * self.lanes + window.kernel[2]) * self.itemsize + CACHE_LINE // 2
        fitting = max(1, TILE_BYTES // (lines * line_bytes))
        return min(self.sizes.group_inputs, 1 << fitting.bit_length() - 1)

    def boxes(self, box: Shape) -> Boxes:
        sizes = self.sizes
        return Boxes(sizes.batch, sizes.window, sizes.window.output, box, self.lanes, CACHE_LINE // self.itemsize)

    def divisions(self, workers: int, for_filter: bool) -> list[Division]:
        """The fastest by estimate, and one that needs little memory."""
        sizes, output = self.sizes, self.sizes.window.output
        shares = list(self._shares())
        cycles = self._filter_cycles if for_filter else self._forward_cycles
        least = Division(
            (1, 1, 1, min(output[2], self.vectors * self.lanes)), 1, self.block, min(sizes.group_outputs, ROWS)
        )
        best, fewest = least, math.inf
        for box in candidate_boxes(sizes.batch, output, self.lanes, MOST_POSITIONS):
            boxes = Boxes(sizes.batch, sizes.window, output, box, self.lanes, 1)
            for groups, inputs, outputs in shares:
                size = groups * (inputs * boxes.patch_size + outputs * boxes.vectors * self.lanes) * self.itemsize
                if size <= BUFFER_BYTES and (estimate := cycles(boxes, groups, inputs, outputs, workers)) < fewest:
                    best, fewest = Division(box, groups, inputs, outputs), estimate
        return list(dict.fromkeys([best, least]))

    def _shares(self) -> Iterator[tuple[int, int, int]]:
        """Groups, inputs and outputs that a task might take."""
        sizes, block = self.sizes, self.block
        inputs, outputs = sizes.group_inputs, sizes.group_outputs
        wanted = TURNED_CHANNELS if self.has_adjacent_channels else self.lanes
        if sizes.groups > 1 and min(inputs, outputs) < wanted:
            groups = -(-wanted // max(inputs, outputs))
            yield min(sizes.groups, groups + -groups % (self.lanes // math.gcd(self.lanes, inputs))), inputs, outputs
            if groups * max(inputs, outputs) * sizes.window.taps <= 2048:
                return
        chunks = {min(inputs, count + -count % block) for count in (wanted, 64, 256)}
        strips = {min(outputs, _aligned_part(outputs, count, 2 * self.lanes)) for count in (32, 64, 128, 256)}
        yield from ((1, chunk, strip) for chunk in sorted(chunks) for strip in sorted(strips))

    def _moves(self, boxes: Boxes) -> tuple[float, float]:
        """Cycles for one channel of a box's inputs, and of its outputs."""
        moved_in = boxes.patch_lines * (_LINE + _MOVE * -(-boxes.axes[2].length // self.lanes))
        return moved_in, math.prod(boxes.box[:3]) * _LINE + boxes.vectors * _MOVE

    def _forward_cycles(self, boxes: Boxes, groups: int, inputs: int, outputs: int, workers: int) -> float:
        sizes, (moved_in, moved_out) = self.sizes, self._moves(boxes)
        weights = outputs * sizes.group_inputs * sizes.window.taps
        vectors = boxes.vectors + -boxes.vectors % self.vectors
        task = _TASK + groups * (
            weights * (vectors / 2 + _WEIGHT) + sizes.group_inputs * moved_in + outputs * moved_out
        )
        tasks = boxes.count * -(-sizes.groups // groups) * -(-sizes.group_outputs // outputs)
        return task * rounds(tasks, workers)

    def _filter_cycles(self, boxes: Boxes, groups: int, inputs: int, outputs: int, workers: int) -> float:
        sizes, (moved_in, moved_out) = self.sizes, self._moves(boxes)
        if ROWS * boxes.vectors * self.lanes * self.itemsize > TILE_BYTES:
            return math.inf
        products = outputs * inputs * sizes.window.taps * (boxes.vectors / 2 + _TOTAL / (ROWS * self.vectors))
        visit = _TASK + groups * (products + inputs * moved_in + outputs * moved_out)
        return visit * rounds(boxes.count * self.filter_shares(groups, inputs, outputs), workers)

    def filter_shares(self, groups: int, inputs: int, outputs: int) -> int:
        sizes = self.sizes
        return -(-sizes.groups // groups) * -(-sizes.group_inputs // inputs) * -(-sizes.group_outputs // outputs)


def _aligned_part(size: int, most: int, multiple: int) -> int:
    part = even_part(size, most)
    return part + -part % multiple
