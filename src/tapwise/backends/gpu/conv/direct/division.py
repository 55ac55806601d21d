"""How a pass is shared out among threads, and what the kernels are told of that."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from tapwise.backends.algorithm import Declined
from tapwise.backends.conv import lifted, lifted_window
from tapwise.backends.gpu import indexing
from tapwise.backends.gpu.conv.direct.kernels import Axis, Channels, Strides
from tapwise.backends.gpu.conv.direct.patterns import Pattern, Product, Row, Slide, Widths
from tapwise.backends.gpu.indexing import divisor, power_of_two
from tapwise.backends.gpu.launch import Constant, stride
from tapwise.backends.schedule import View
from tapwise.problems.conv import ConvBackwardData, ConvBackwardFilter, ConvPass
from tapwise.problems.spec import Spec

MOST_HELD_TAPS = 64
MOST_STRIDE = 4  # a tile spans whole strides
MOST_REACH = 1 << 16  # of dilation and padding, which become constants
MOST_PRODUCTS = 800  # in a tile; compile time grows faster than this does
FEW_CHANNELS = 4  # fewer than this fill no memory sector, so threads had better lie along the width


class Tile(NamedTuple):
    """One thread's targets."""

    rows: int
    columns: int
    channels: int
    holds_rows: bool  # all rows of the kernel are in registers
    planar: bool  # neighbouring threads lie along the width, not the channels
    warps: int = 4


@dataclass(frozen=True)
class Layer:
    """A pass in terms of sources and targets, with at least two axes, innermost first."""

    slides: tuple[Slide, ...]
    batch: int
    groups: int
    group_sources: int
    group_targets: int
    sums_taps: bool

    @classmethod
    def of(cls, problem: ConvPass) -> "Layer":
        sizes, transposed = problem.sizes, isinstance(problem, ConvBackwardData)
        window = lifted_window(sizes.window, max(sizes.window.rank, 2))
        if window.kernel[-1] > MOST_HELD_TAPS or max(window.stride) > MOST_STRIDE:
            raise Declined(f"it takes kernels up to {MOST_HELD_TAPS} wide, and strides up to {MOST_STRIDE}")
        if max(window.dilation + window.before) > MOST_REACH:
            raise Declined(f"it takes dilation and padding up to {MOST_REACH}")
        if transposed and any(min(steps) > 1 for steps in zip(window.stride, window.dilation, strict=True)):
            raise Declined("an axis is both strided and dilated")
        ends = [(window.output, sizes.group_outputs), (window.image, sizes.group_inputs)]
        (targets, group_targets), (sources, group_sources) = ends[::-1] if transposed else ends
        axes = zip(targets, sources, window.kernel, window.stride, window.dilation, window.before, strict=True)
        slides = tuple(Slide._make((*axis, transposed)) for axis in axes)[::-1]
        sums_taps = isinstance(problem, ConvBackwardFilter)
        return cls(slides, sizes.batch, sizes.groups, group_sources, group_targets, sums_taps)

    @property
    def channels(self) -> int:
        return self.groups * self.group_targets

    @property
    def is_depthwise(self) -> bool:
        return self.group_sources == self.group_targets == 1

    def tile(self, source: Spec) -> Tile:
        """The largest tile within `MOST_PRODUCTS`: it shares each source among the most products."""
        width, height = self.slides[:2]
        planar = source.image_order[-1] != 1 or self.channels < FEW_CHANNELS
        holds_rows = width.kernel * height.kernel <= MOST_HELD_TAPS
        if self.is_depthwise:
            channels = 1 if planar else math.gcd(self.channels, max(4 // source.itemsize, 1))
        else:
            channels = math.gcd(self.group_targets, 2)
        taps = width.kernel * (height.kernel if holds_rows else 1)
        if width.transposed:
            taps = -(-taps // (width.stride * height.stride))
        targets = min(32 if source.itemsize < 8 else 16, 1 << (MOST_PRODUCTS // taps).bit_length() - 1) // channels
        rows = self._side(height, 4 if targets > 16 or not planar else 2) if holds_rows else 1
        return Tile(rows, self._side(width, min(max(targets // rows, 2), 16)), channels, holds_rows, planar)

    def _side(self, slide: Slide, most: int) -> int:
        if self.sums_taps:  # the tile must fit into the image
            return min(most, 1 << slide.targets.bit_length() - 1)
        side = min(most, power_of_two(slide.targets))
        return side + -side % slide.stride if slide.transposed else side


@dataclass(frozen=True)
class Division:
    layer: Layer
    tile: Tile

    @functools.cached_property
    def axes(self) -> tuple[Axis, ...]:
        tile = self.tile
        sides, held = (tile.columns, tile.rows, 1), (True, tile.holds_rows, False)
        return tuple(map(_axis, self.layer.slides, sides, held))

    @property
    def tiles(self) -> int:
        return self.layer.batch * math.prod(axis.tiles.size for axis in self.axes)

    @property
    def turns(self) -> int:
        return self.layer.group_sources * math.prod(axis.turns.size for axis in self.axes)

    @property
    def channel_sets(self) -> int:
        return self.layer.channels // self.tile.channels

    def arguments(self) -> dict[str, Any]:
        """What both kernels take."""
        layer, tile = self.layer, self.tile
        inner = self.channel_sets
        if tile.planar:  # a small group's targets go together, to share their sources in L1
            inner = layer.group_targets // tile.channels or 1
            inner = inner if inner <= FEW_CHANNELS and not layer.sums_taps else 1
        counts = map(divisor, (inner, self.channel_sets // inner, layer.group_targets))
        channels = Channels._make((Constant(tile.channels), *counts, layer.group_sources))
        return {"axes": self.axes, "channels": channels, "BLOCK": 32 * tile.warps, "num_warps": tile.warps}

    def pattern(self, source: View, targets: list[View], taps: View) -> Pattern:
        """For these arrays. Several `targets` are accessed alike."""
        layer, tile = self.layer, self.tile
        width, height = layer.slides[:2]
        columns = width.products(tile.columns)
        rows = height.products(tile.rows) if tile.holds_rows else [Product(0, 0, 0)]
        # What divides the first column of each tile. In the weights' pass, a last tile is moved back.
        start = math.gcd(tile.columns, width.targets) if layer.sums_taps else tile.columns
        source_start = start // width.stride if width.transposed else start * width.stride
        source_channels = tile.channels if layer.is_depthwise else 1
        registers = (
            Row.of(range(tile.columns), tile.channels, _widths(targets, start)),
            Row.of(range(width.kernel), tile.channels, _widths([taps], 1)),
            Row.of((product.source for product in columns), source_channels, _widths([source], source_start)),
        )
        shape = tile.rows, height.kernel if tile.holds_rows else 1
        return Pattern.of(rows, columns, shape, registers, layer.sums_taps)

    def strides(self, view: View) -> Strides:
        image, channel, depth, height, width = lifted(view, 3).spec.strides
        return Strides(image, stride(channel, 1), stride(width, 1), stride(height, 1), depth)


def _axis(slide: Slide, tile: int, is_held: bool) -> Axis:
    advance, period, sign = (1, slide.stride, -1) if slide.transposed else (slide.stride, 1, 1)
    return Axis(
        tiles=divisor(-(-slide.targets // tile)),
        tile=Constant(tile),
        targets=slide.targets,
        sources=slide.sources,
        advance=advance,
        shift=0 if is_held else -sign * slide.padding,
        period=Constant(period),
        step=sign * slide.dilation,
        turns=divisor(1 if is_held else -(-slide.kernel // period)),
        kernel=slide.kernel,
        is_swept=Constant(not is_held),
    )


def _widths(views: list[View], start: int) -> Widths:
    columns = (indexing.vector_width(view.spec, [view.spec.ndim - 1]) for view in views)
    return Widths(math.gcd(start, *columns), min(indexing.vector_width(view.spec, [1]) for view in views))
