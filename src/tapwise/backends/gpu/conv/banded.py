"""Depthwise convolution with a wide kernel, on tensor cores.

Along the width, a row of taps acts as a banded matrix from a stretch of sources to a tile of outputs. One channel is
then a matrix product: its rows are (image, outer position, tile), and its depth is (outer tap, source in the stretch).
Arrays are staged channels first.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tapwise.backends.algorithm import DETERMINISTIC, Declined, Solver, Target
from tapwise.backends.conv import AsForward, oriented
from tapwise.backends.gpu import blending, weights
from tapwise.backends.gpu.conv import epilogue, windows
from tapwise.backends.gpu.indexing import Divisor, divide, divisor, program_index
from tapwise.backends.gpu.launch import Multiple, launch, multiple, needs_wide_indices
from tapwise.backends.gpu.matmul import LEAST_SIDE, Tiling, tile_side, within
from tapwise.backends.schedule import Schedule
from tapwise.problems import dtypes
from tapwise.problems.conv import Conv, ConvBackwardFilter, ConvPass

_VECTOR = 8  # elements in the widest load
_MOST_STRETCH = 4096
_LEAST_WIDTH = 12  # of a kernel for which a band is full enough to beat `direct`


@dataclass(frozen=True)
class Band:
    """The compile-time sizes. Output j and tap t meet at source `lead + j * stride + t * dilation` of a stretch."""

    outputs: int
    stretch: int
    lead: int
    stride: int
    dilation: int
    taps: int  # along the width
    outer_taps: int
    wide: bool

    @classmethod
    def of(cls, problem: Conv | ConvBackwardFilter) -> "Band":
        window = problem.sizes.window
        if problem.sizes.group_inputs != 1 or problem.x.itemsize != 2:
            raise Declined("it takes only depthwise layers in 16-bit types")
        taps, stride, dilation, padding = (
            v[-1] for v in (window.kernel, window.stride, window.dilation, window.before)
        )
        outputs, lead = tile_side(window.output[-1], 64), -padding % _VECTOR
        stretch = lead + (outputs - 1) * stride + (taps - 1) * dilation + 1
        if max(stretch, padding) > _MOST_STRETCH:
            raise Declined(f"a tile's padding or windows span more than {_MOST_STRETCH} pixels")
        if window.output[-1] <= outputs:  # the stretch of a row's only tile leaves out the padding
            lead, stretch = -padding, min(stretch, window.image[-1])
        stretch += -stretch % LEAST_SIDE
        outer_taps = window.taps // taps
        bands = problem.x.dense((problem.sizes.out_channels, outer_taps, stretch, outputs))
        padded = problem.x.dense((*problem.x.shape[:2], *map(max, window.padded, window.image)))
        wide = needs_wide_indices([*problem.operands.values(), bands, padded])
        return cls(outputs, stretch, lead, stride, dilation, taps, outer_taps, wide)

    @property
    def depth(self) -> int:
        return self.outer_taps * self.stretch


class Geometry(NamedTuple):
    rows: int
    tiles: Divisor  # in a row of the image
    last_tile: Multiple  # where it starts
    padding: Multiple  # from a stretch's first source to its tile's first unpadded one
    width: Multiple
    out_width: Multiple
    out_lines: Divisor  # rows of an image
    channels: int
    multiplier: Divisor
    axes: tuple[windows.Axis, ...]  # the outer ones


def _rows(problem: ConvPass, band: Band) -> int:
    sizes, width = problem.sizes, problem.sizes.window.output[-1]
    return sizes.batch * sizes.pixels // width * -(-width // band.outputs)


def _arguments(schedule: Schedule, problem: Conv | ConvBackwardFilter, band: Band, last_tile: int) -> dict[str, Any]:
    sizes, window = problem.sizes, problem.sizes.window
    geometry = Geometry(
        rows=_rows(problem, band),
        tiles=divisor(triton.cdiv(window.output[-1], band.outputs)),
        last_tile=multiple(last_tile),
        padding=multiple(window.before[-1] + band.lead),
        width=multiple(window.image[-1]),
        out_width=multiple(window.output[-1]),
        out_lines=divisor(sizes.pixels // window.output[-1]),
        channels=sizes.in_channels,
        multiplier=divisor(sizes.group_outputs),
        axes=windows.axes_of(window)[1:],
    )
    return {"x": schedule.staged_input(schedule["x"], problem.dtype), "geometry": geometry, "BAND": band}


def _is_wide(problem: ConvPass) -> bool:
    window = problem.sizes.window
    return window.kernel[-1] >= _LEAST_WIDTH * max(window.stride[-1], window.dilation[-1])


class Forward(Solver[Conv, Tiling]):
    def configs(self, problem: Conv, target: Target) -> Iterator[Tiling]:
        band = Band.of(problem)
        rows, copies = _rows(problem, band), problem.sizes.out_channels
        yield Tiling.of(rows, band.outputs, band.depth, problem.dtype, target, copies)

    def attributes(self, problem: Conv, config: Tiling) -> frozenset[str]:
        return frozenset({DETERMINISTIC})

    def favours(self, problem: Conv, config: Tiling, target: Target) -> bool:
        return _is_wide(problem)

    def schedule(self, problem: Conv, config: Tiling, schedule: Schedule) -> None:
        band, channels, dtype = Band.of(problem), problem.sizes.out_channels, problem.dtype
        w = schedule.staged_input(oriented(schedule["w"], problem), dtype)
        bands = schedule.scratch((channels, band.depth, band.outputs), dtype)
        launch(schedule, _make_bands, [channels * triton.cdiv(band.depth, 64)], w=w, bands=bands, BAND=band, BLOCK=64)
        arguments = _arguments(schedule, problem, band, problem.y.shape[-1] // band.outputs * band.outputs)
        arguments |= epilogue.arguments(schedule, problem)
        arguments["residual"] = arguments["residual"] and schedule.staged_input(arguments["residual"], dtype)
        staged = dtypes.accumulator(dtype) if arguments.pop("blend") else dtype
        with schedule.staged_output(schedule["y"], staged, None, problem.blend) as y:
            grid = [channels * triton.cdiv(_rows(problem, band), config.rows)]
            launch(schedule, _forward, grid, **arguments, w=w, bands=bands, y=y, **config.arguments, maxnreg=168)


class BackwardData(AsForward):
    forward = Forward()


class FilterConfig(NamedTuple):
    tiling: Tiling  # of the depth by the outputs, summed over rows
    splits: int


class BackwardFilter(Solver[ConvBackwardFilter, FilterConfig]):
    """The gradient of the whole band, with each diagonal then summed into its tap."""

    def configs(self, problem: ConvBackwardFilter, target: Target) -> Iterator[FilterConfig]:
        band = Band.of(problem)
        shape = band.depth, band.outputs, _rows(problem, band)
        yield FilterConfig(*Tiling.split(*shape, problem.dtype, target, problem.sizes.out_channels))

    def attributes(self, problem: ConvBackwardFilter, config: FilterConfig) -> frozenset[str]:
        return frozenset({DETERMINISTIC})

    def favours(self, problem: ConvBackwardFilter, config: FilterConfig, target: Target) -> bool:
        return _is_wide(problem)

    def schedule(self, problem: ConvBackwardFilter, config: FilterConfig, schedule: Schedule) -> None:
        band, dy = Band.of(problem), schedule.staged_input(schedule["dy"], problem.dtype)
        weights.bias_gradient(schedule, dy, schedule.get("dbias"), problem.blend)
        partials = schedule.zeros((config.splits * band.outputs, 1, 1, problem.dw.size), "float32")
        # A last tile moves back into the image. Beyond the edge, its zeros would carry an inf to taps that miss it.
        arguments = _arguments(schedule, problem, band, max(problem.dy.shape[-1] - band.outputs, 0))
        grid = [problem.sizes.out_channels * triton.cdiv(band.depth, config.tiling.rows), config.splits]
        launch(schedule, _backward_filter, grid, **arguments, dy=dy, partials=partials, **config.tiling.arguments)
        weights.finish(schedule, partials, oriented(schedule["dw"], problem), problem.blend)


@triton.jit
def _weight_index(channel, k, BAND: tl.constexpr):
    """For each (depth `k`, output of a tile), the weight that joins them, and whether there is one."""
    reach = k[:, None] % BAND.stretch - BAND.lead - tl.arange(0, BAND.outputs)[None, :] * BAND.stride
    is_tap = (reach >= 0) & (reach < BAND.taps * BAND.dilation) & (reach % BAND.dilation == 0)
    outer_tap = k[:, None] // BAND.stretch
    index = (channel * BAND.outer_taps + outer_tap) * BAND.taps + reach // BAND.dilation
    return index, is_tap & (outer_tap < BAND.outer_taps)


@triton.jit
def _make_bands(w, bands, BAND: tl.constexpr, BLOCK: tl.constexpr):
    DEPTH: tl.constexpr = BAND.outer_taps * BAND.stretch
    program = program_index(BAND.wide)
    channel, k = program // tl.cdiv(DEPTH, BLOCK), program % tl.cdiv(DEPTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    index, is_tap = _weight_index(channel, k, BAND)
    bands += (channel * DEPTH + k[:, None]) * BAND.outputs + tl.arange(0, BAND.outputs)[None, :]
    tl.store(bands, tl.load(w + index, is_tap, 0), (k < DEPTH)[:, None])


@triton.jit
def _tiles(geometry, row, BAND: tl.constexpr):
    """Each row's line of the images, the first output that is its own, and the first of its tile."""
    line = divide(row, geometry.tiles)
    own = (row - line * geometry.tiles.size) * BAND.outputs
    return line, own, tl.minimum(own, geometry.last_tile)


@triton.jit
def _sources(x, geometry, row, channel, outer_tap, column, BAND: tl.constexpr, RUN: tl.constexpr):
    """The sources at `column` of each row's stretch."""
    line, _, first_output = _tiles(geometry, row, BAND)
    column = (first_output * BAND.stride - geometry.padding)[:, None] + column[None, :]
    live = (row < geometry.rows)[:, None] & (outer_tap < BAND.outer_taps) & within(column, geometry.width)
    image, first, distance, lines, live = windows.slide(geometry.axes, line, outer_tap, live, RUN)
    first += (image * geometry.channels + divide(channel, geometry.multiplier)) * lines
    return tl.load(x + (first[:, None] + distance) * geometry.width + column, live, 0)


@triton.jit
def _outputs(geometry, row, channel, BAND: tl.constexpr):
    """Where each row's outputs lie in an array like `y`, and which are its own."""
    line, own, first = _tiles(geometry, row, BAND)
    image, channels = divide(line, geometry.out_lines), geometry.channels * geometry.multiplier.size
    line += (image * (channels - 1) + channel) * geometry.out_lines.size
    column = first[:, None] + tl.arange(0, BAND.outputs)[None, :]
    live = (row < geometry.rows)[:, None] & (column >= own[:, None]) & (column < geometry.out_width)
    return line[:, None] * geometry.out_width + column, live


@triton.jit
def _forward(
    x, w, bands, bias, residual, y, geometry, bias_stride, coefficients,
    ACTIVATION: tl.constexpr, BAND: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    DEPTH: tl.constexpr = BAND.outer_taps * BAND.stretch
    program, blocks = program_index(BAND.wide), tl.cdiv(geometry.rows, TILE.rows)
    channel, row = program // blocks, program % blocks * TILE.rows + tl.arange(0, TILE.rows)
    output = tl.arange(0, BAND.outputs)

    total = tl.zeros((TILE.rows, BAND.outputs), tl.float32)
    for start in range(0, DEPTH, TILE.depth):
        k = start + tl.arange(0, TILE.depth).to(program.dtype)
        band = tl.load(bands + (channel * DEPTH + k[:, None]) * BAND.outputs + output[None, :], (k < DEPTH)[:, None], 0)
        total = tl.dot(_sources(x, geometry, row, channel, k // BAND.stretch, k % BAND.stretch, BAND, 16), band, total)

    # A band's zeros carry an inf or NaN to every output of the tile, so such a tile is redone tap by tap.
    if tl.sum(total * 0) != 0:
        total = tl.zeros(total.shape, tl.float32)
        for step in range(BAND.outer_taps * BAND.taps):
            tap = tl.cast(step, program.dtype)
            column = BAND.lead + output * BAND.stride + tap % BAND.taps * BAND.dilation
            sources = _sources(x, geometry, row, channel, tap // BAND.taps, column, BAND, 0)
            total += sources.to(tl.float32) * tl.load(w + channel * (BAND.outer_taps * BAND.taps) + tap).to(tl.float32)

    index, live = _outputs(geometry, row, channel, BAND)
    if bias is not None:
        total += blending.widened(tl.load(bias + channel * bias_stride))
    if residual is not None:
        total += blending.widened(tl.load(residual + index, live))
    if ACTIVATION is not None:
        total = ACTIVATION(total, coefficients)
    tl.store(y + index, total, live)


@triton.jit
def _backward_filter(x, dy, partials, geometry, BAND: tl.constexpr, TILE: tl.constexpr):
    BLOCKS: tl.constexpr = (BAND.outer_taps * BAND.stretch + TILE.rows - 1) // TILE.rows
    program, split = program_index(BAND.wide), tl.program_id(1)
    channel, k = program // BLOCKS, program % BLOCKS * TILE.rows + tl.arange(0, TILE.rows)

    total = tl.zeros((TILE.rows, BAND.outputs), tl.float32)
    for first in range(split.to(program.dtype) * TILE.depth, geometry.rows, tl.num_programs(1) * TILE.depth):
        row = first + tl.arange(0, TILE.depth).to(program.dtype)
        index, live = _outputs(geometry, row, channel, BAND)
        sources = _sources(x, geometry, row, channel, k // BAND.stretch, k % BAND.stretch, BAND, 16)
        total = tl.dot(sources.T, tl.load(dy + index, live, 0), total)

    # Each output writes its own copy of the weights, which turns the diagonals into columns.
    index, is_tap = _weight_index(channel, k, BAND)
    output = tl.arange(0, BAND.outputs)[None, :]
    size = geometry.channels.to(tl.int64) * geometry.multiplier.size * (BAND.outer_taps * BAND.taps)
    tl.store(partials + (split * BAND.outputs + output) * size + index, total, is_tap & (output < geometry.out_width))
