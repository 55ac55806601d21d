"""Divides a pass into tasks."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tapwise.backends.algorithm import Declined, Target
from tapwise.backends.conv import lifted_window
from tapwise.backends.cpu.conv.winograd.tiles import Tiling
from tapwise.backends.cpu.conv.winograd.transforms import TAPS
from tapwise.backends.cpu.isa import isa_of
from tapwise.backends.cpu.product import Tile
from tapwise.problems import dtypes
from tapwise.problems.conv import ConvPass, ConvSizes

LEAST_CHANNELS = 8
CHUNK = 64
FLOPS_PER_BYTE = 8


class Channels(NamedTuple):
    """A group's inputs are taken in chunks and its outputs in panels. A piece is one chunk at one tap of the depth."""

    groups: int
    inputs: int
    outputs: int
    chunk: int
    chunks: int
    pieces: int
    panels: int


class Division(NamedTuple):
    block: int  # tiles, at most
    shares: int  # of a group's panels (forward) or pieces (filter)
    parts: int  # forward: whether weights are shared


@dataclass(frozen=True)
class Layer:
    """A pass with three spatial axes, on some processor."""

    sizes: ConvSizes
    dtype: str  # of the sums
    tile: Tile
    tiling: Tiling
    channels: Channels

    @classmethod
    def of(cls, problem: ConvPass, target: Target) -> "Layer":
        sizes = replace(problem.sizes, window=lifted_window(problem.sizes.window, 3))
        window, inputs, outputs = sizes.window, sizes.group_inputs, sizes.group_outputs
        if window.kernel[1:] != (TAPS, TAPS) or window.stride[1:] != (1, 1):
            raise Declined("it needs a kernel of 3 and a stride of 1 along the last two axes")
        if min(inputs, outputs) < LEAST_CHANNELS:
            raise Declined(f"it needs at least {LEAST_CHANNELS} inputs and outputs in a group")
        isa, dtype = isa_of(target), dtypes.accumulator(problem.dtype)
        lanes = isa.lanes(dtype)
        tile = Tile.fitting(isa, 2, lanes, bundled=False)
        chunk = -(-inputs // -(-inputs // CHUNK))
        chunk += -chunk % lanes
        chunks = -(-inputs // chunk)
        channels = Channels(
            sizes.groups, inputs, outputs, chunk, chunks, chunks * window.kernel[0], -(-outputs // tile.width)
        )
        return cls(sizes, dtype, tile, Tiling.of(window), channels)

    @property
    def tiles(self) -> int:
        return self.sizes.batch * self.tiling.sample_tiles

    @property
    def rows(self) -> int:
        return int(self.tile.ROWS.value)

    @property
    def work(self) -> int:
        return self.sizes.product_flops // 4 // FLOPS_PER_BYTE

    def forward_divisions(self, workers: int) -> list[Division]:
        if self.tiles > 256:
            return [Division(32, 1, 1)]
        return [Division(64, 1 if self.tiles > 64 else min(workers, self.channels.panels), 0)]

    def filter_divisions(self, workers: int) -> list[Division]:
        if self.channels.pieces >= 4:
            return [Division(64, 2, max(1, workers // 2))]
        return [Division(48, 1, min(workers, self.tiles))]
