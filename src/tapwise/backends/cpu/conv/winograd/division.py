"""Divides a pass into tasks, by a rough count of cycles."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tapwise.backends.cpu.conv.layer import PARTS_BYTES, Layer
from tapwise.backends.cpu.conv.winograd.stacks import MATRICES
from tapwise.backends.cpu.conv.winograd.tasks import Blocks, Channels, Split
from tapwise.backends.cpu.conv.winograd.tiles import tile_counts
from tapwise.backends.cpu.product import Tile
from tapwise.problems.conv import Conv

CHUNK = 64  # input channels: one matrix of each operand and the next one's then fit a level-1 cache
VECTORS = 2  # across a panel: wider ones lose more to their larger stacks than their products gain
PREPARED_BYTES = 16 << 20  # of transformed weights, at most: beyond a level-3 cache they are not worth keeping
FAR_BYTES = 2 << 20  # of transformed weights, none of which a level-2 cache would keep
BLOCKS = (16, 24, 32, 48, 64, 96)  # tiles

# Cycles for a vector of channels, where a product of vectors takes a half.
_TILE = 400  # a tile's transform, with its way from or to the image
_WEIGHTS = 150  # the same for a square of weights
_PREPARE = 800  # and with 36 vectors written to memory
_STREAM = 36  # reading those from beyond the level-2 cache
_GRADIENTS = 70  # adding a square of weights' gradients to a part
_PART = 100  # keeping that square in memory, and adding it to the other parts
_STORE = 120  # writing it to dw
_DIRECT_PRODUCT, _DIRECT_MOVE = 0.6, 7
_LAG = 0.15  # of a task, by which threads finish apart
_CROWDING = 1 / 700  # the share by which each tile in a block slows all work, through the caches


class Division(NamedTuple):
    block: int  # tiles, at most; in the forward pass a multiple of the register tile's rows
    sweeps: bool  # see `Blocks`
    prepares: bool  # the forward pass transforms all weights beforehand
    split: Split


class WinogradLayer(Layer):
    @functools.cached_property
    def tile(self) -> Tile:
        return Tile.fitting(self.isa, VECTORS, self.lanes, bundled=False)

    @functools.cached_property
    def channels(self) -> Channels:
        sizes, panel = self.sizes, self.tile.width
        inputs, outputs = sizes.group_inputs, sizes.group_outputs
        chunk = _even_part(inputs, CHUNK, self.lanes)
        counts = chunk, -(-inputs // chunk), panel, -(-outputs // panel)
        return Channels(sizes.groups, inputs, outputs, sizes.window.kernel[0], *counts)

    @functools.cached_property
    def plane_tiles(self) -> int:
        window = self.sizes.window
        return math.prod((*tile_counts(window), *window.dilation[1:]))

    @functools.cached_property
    def tiles(self) -> int:
        return self.sizes.batch * self.sizes.window.output[0] * self.plane_tiles

    def padded(self, rows: int) -> int:
        """The rows of the register tiles that cover `rows`."""
        return int(rows + -rows % self.tile.ROWS.value)

    def blocks(self, division: Division) -> Blocks:
        span, planes = (self.plane_tiles, self.sizes.window.output[0]) if division.sweeps else (self.tiles, 1)
        per_span = -(-span // division.block)
        return Blocks(division.block, span, per_span, planes, self.tiles // span * per_span)

    def tasks(self, division: Division) -> int:
        return self.channels.groups * math.prod(division.split)

    def fastest(self, workers: int) -> Division:
        splits = (split for whole in self._wholes() for split in self._splits(whole, workers))
        return min(splits, key=lambda division: self.cycles(division, workers))

    def smallest(self) -> Division:
        """A division that needs little memory."""
        chunks = 1 if self._is_forward else self.channels.chunks
        return Division(self.padded(1), False, False, Split(1, chunks, 1))

    def cycles(self, division: Division, workers: int) -> float:
        channels, blocks, split = self.channels, self.blocks(division), division.split
        tiles, tasks = self.tiles / blocks.total, self.tasks(division)
        inputs, vectors = channels.inputs / split.chunks, channels.panels * VECTORS / split.panels
        outputs = channels.outputs / split.panels
        planes = 1 + (channels.taps - 1) / min(blocks.planes, blocks.total / split.blocks)
        if self._is_forward:
            rows: float = self.padded(math.ceil(tiles))
            square = _STREAM * min(1, self._prepared_bytes / FAR_BYTES) if division.prepares else _WEIGHTS
            once = _PREPARE * division.prepares
        else:
            rows, square, once = tiles, _GRADIENTS, _STORE + _PART * split.blocks * (blocks.total > 1)
        moves = _TILE * tiles * (planes * math.ceil(inputs / self.lanes) + math.ceil(outputs / self.lanes))
        products = inputs * channels.taps * vectors * (MATRICES * rows / 2 + square)
        task = (moves + products) * (1 + _CROWDING * tiles) * blocks.total / split.blocks
        totals = blocks.total, channels.chunks, channels.panels
        longest = task * math.prod(
            -(-total // count) * count / total for total, count in zip(totals, split, strict=True)
        )
        return (
            max(task * -(-tasks // workers), longest) + longest * _LAG * (workers > 1) + once * self._squares / workers
        )

    @property
    def direct_cycles(self) -> float:
        """Of a direct sum, on one thread."""
        sizes = self.sizes
        positions, weights = sizes.batch * sizes.pixels, math.prod(sizes.w_shape) / self.lanes
        moved = weights + positions * (sizes.in_channels + sizes.out_channels) / self.lanes
        return _DIRECT_PRODUCT * positions * weights + _DIRECT_MOVE * moved

    @property
    def _prepared_bytes(self) -> int:
        return self._squares * MATRICES * self.isa.vector_bytes

    @property
    def _is_forward(self) -> bool:
        return isinstance(self.problem, Conv)

    @functools.cached_property
    def _squares(self) -> int:
        """Of vectors of weights."""
        channels = self.channels
        return channels.groups * channels.taps * channels.inputs * channels.panels * VECTORS

    def _wholes(self) -> Iterator[Division]:
        """The choices other than the split."""
        window = self.sizes.window
        can_sweep = window.kernel[0] > 1 and window.stride[0] == window.dilation[0] == 1
        can_prepare = self._is_forward and self._prepared_bytes <= PREPARED_BYTES
        for sweeps in range(1 + can_sweep):
            span, unit = self.plane_tiles if sweeps else self.tiles, self.padded(1) if self._is_forward else 1
            for block in sorted({_even_part(span, most, unit) for most in BLOCKS}):
                for prepares in range(1 + can_prepare):
                    yield Division(block, bool(sweeps), bool(prepares), Split(1, 1, 1))

    def _splits(self, division: Division, workers: int) -> Iterator[Division]:
        """Cuts the best axis again and again: first to give each thread a task, then to let them help each other."""
        channels = self.channels
        limits = Split(self.blocks(division).total, 1, channels.panels)
        if not self._is_forward:
            affordable = max(1, PARTS_BYTES // (math.prod(self.sizes.w_shape) * self.itemsize)) * workers
            limits = Split(min(limits.blocks, affordable), channels.chunks, channels.panels)
        yield division
        for factor in (*_prime_factors(workers), *[2] * 4 * (workers > 1)):
            cuts = [
                division._replace(split=division.split._replace(**{axis: min(count * factor, limit)}))
                for axis, count, limit in zip(Split._fields, division.split, limits, strict=True)
                if count < limit
            ]
            division = min(cuts, key=lambda cut: self.cycles(cut, 1), default=division)
            yield division


def _even_part(size: int, most: int, multiple: int) -> int:
    part = -(-size // -(-size // most))
    return part + -part % multiple


def _prime_factors(number: int) -> Iterator[int]:
    for factor in range(2, number + 1):
        while number % factor == 0:
            yield factor
            number //= factor
