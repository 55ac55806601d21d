"""From images to stacks with a row for each tile, and back.

Tiles are numbered along the rows of the output. A strip is a few neighbours in one row, whose pixels pass through a
buffer in the level-1 cache. With dilation, a tile's pixels lie that far apart, and each phase has its own rows.
"""

from typing import NamedTuple

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.epilogue import finish
from tapwise.backends.cpu.conv.images import Image, at, load_lanes
from tapwise.backends.cpu.conv.winograd import transforms
from tapwise.backends.cpu.conv.winograd.lines import gather
from tapwise.backends.cpu.conv.winograd.transforms import POINTS, TAPS, TILE
from tapwise.backends.cpu.storage import CACHE_LINE, stack_bytes
from tapwise.backends.schedule import View
from tapwise.problems.window import Window

STRIP = 16  # tiles
_COLUMNS = STRIP * TILE + TAPS - 1
_BUFFER_BYTES = POINTS * _COLUMNS * CACHE_LINE  # no vector is longer than a line


class Tiling(NamedTuple):
    output: tuple[int, ...]
    dilation: tuple[int, ...]
    down: int  # tiles in one phase
    across: int

    @classmethod
    def of(cls, window: Window) -> "Tiling":
        down, across = (-(-window.output[axis] // (TILE * window.dilation[axis])) for axis in (1, 2))
        return cls(window.output, window.dilation, down, across)

    @property
    def sample_tiles(self) -> int:
        return self.output[0] * self.dilation[1] * self.down * self.dilation[2] * self.across


class Source(NamedTuple):
    """An image that tiles are cut from. Outside `extents` it is zero."""

    image: Image
    extents: tuple[int, ...]
    before: tuple[int, ...]
    plane_stride: int
    side: int  # of a tile

    @classmethod
    def inputs(cls, x: View, window: Window) -> "Source":
        extents = tuple(size - crop for size, crop in zip(window.image, window.crop, strict=True))
        return cls(Image.of(x), extents, window.before, window.stride[0], POINTS)

    @classmethod
    def gradients(cls, dy: View, window: Window) -> "Source":
        return cls(Image.of(dy), window.output, (0, 0, 0), 1, TILE)


@simd.outlined
def _strip_at(tiling, tile, last):
    """The tiles in the strip that starts at `tile`, and the sample, plane, row and column of its first output."""
    line, across = tile // tiling.across, tile % tiling.across
    line, column = line // tiling.dilation[2], line % tiling.dilation[2] + across * TILE * tiling.dilation[2]
    line, row = line // tiling.down, line % tiling.down * TILE * tiling.dilation[1]
    line, row = line // tiling.dilation[1], row + line % tiling.dilation[1]
    tiles = simd.minimum(simd.minimum(tiling.across - across, last - tile), STRIP)
    return tiles, line // tiling.output[0], line % tiling.output[0], row, column


@simd.routine
def _before(bound, start, step, most):
    """How many of `start`, `start + step`, ... are below `bound`."""
    return simd.minimum(simd.maximum(bound - start + step - 1, 0) // step, most)


@simd.outlined
def load_tiles(stack, source, tiling, first, last, tap, channel, channels, TRANSFORM, LANES):
    """Transforms some channels of the tiles from `first` to `last`, in the planes that the depth's `tap` reads."""
    image, (_, row_step, column_step) = source.image, tiling.dilation
    buffer, tile = simd.pointer_to(stack_bytes(_BUFFER_BYTES), stack.start), first
    while tile < last:
        tiles, sample, plane, row, column = _strip_at(tiling, tile, last)
        plane = plane * source.plane_stride + tap * tiling.dilation[0] - source.before[0]
        row, column, columns = row - source.before[1], column - source.before[2], (tiles - 1) * TILE + source.side
        left, right = _before(0, column, column_step, columns), _before(source.extents[2], column, column_step, columns)
        top, bottom = _before(0, row, row_step, source.side), _before(source.extents[1], row, row_step, source.side)
        if (plane < 0) | (plane >= source.extents[0]):
            bottom = top
        for i in range(source.side):  # the padding is the same for all channels
            j = 0
            while j < columns:
                if (j == left) & (left < right) & (i >= top) & (i < bottom):
                    j = right
                else:
                    simd.store(buffer, (i * _COLUMNS + j) * LANES, simd.zeros(buffer, LANES))
                    j += 1

        for lane in range(0, channels, LANES):
            for i in range(top, bottom):
                line = at(image, sample, channel + lane, plane, row + i * row_step, column + left * column_step)
                place, step = buffer + (i * _COLUMNS + left) * LANES, image.column * column_step
                gather(
                    place, LANES, line, step, right - left, image.channel, channels - lane, image.channel * LANES, LANES
                )
            for j in range(tiles):
                square, target = buffer + j * TILE * LANES, stack.start + ((tile - first + j) * stack.row + lane)
                TRANSFORM(square, _COLUMNS * LANES, LANES, target, POINTS * stack.matrix, stack.matrix, False, LANES)
        tile += tiles


@simd.outlined
def store_tiles(stack, epilogue, tiling, first, last, channel, channels, LANES):
    """Transforms some channels of the tiles from `first` to `last`, and writes them. Returns whether all are finite."""
    y, residual, (_, row_step, column_step) = epilogue.y, epilogue.residual, tiling.dilation
    buffer, tile = simd.pointer_to(stack_bytes(_BUFFER_BYTES), stack.start), first
    probe, turns = simd.zeros(buffer, LANES), y.column * column_step == 1
    while tile < last:
        tiles, sample, plane, row, column = _strip_at(tiling, tile, last)
        rows = _before(tiling.output[1], row, row_step, TILE)
        columns = _before(tiling.output[2], column, column_step, tiles * TILE)
        for lane in range(0, channels, LANES):
            for j in range(tiles):
                square, target = stack.start + ((tile - first + j) * stack.row + lane), buffer + j * TILE * LANES
                probe += transforms.result(
                    square, POINTS * stack.matrix, stack.matrix, target, _COLUMNS * LANES, LANES, False, LANES
                )
            bias, lanes = simd.zeros(buffer, LANES), simd.minimum(channels - lane, LANES)
            if epilogue.has_bias:
                bias = load_lanes(epilogue.bias + (channel + lane), 1, lanes, LANES)
            for i in range(rows):
                line = buffer + i * _COLUMNS * LANES
                y_line = at(y, sample, channel + lane, plane, row + i * row_step, column)
                added = at(residual, sample, channel + lane, plane, row + i * row_step, column)
                y_step, added_step = y.column * column_step, residual.column * column_step
                if not turns:
                    for j in range(columns):
                        sums = simd.load(line, j * LANES, LANES) + bias
                        finish(
                            epilogue,
                            sums,
                            y_line + j * y_step,
                            y.channel,
                            added + j * added_step,
                            residual.channel,
                            lanes,
                            LANES,
                        )
                    continue
                for j in range(0, columns, LANES):
                    turned = simd.local(bias, LANES)
                    for k in simd.unrolled(LANES):
                        turned[k] += simd.load(line, (j + k) * LANES, LANES)
                    simd.transpose(turned)
                    for k in range(lanes):
                        finish(
                            epilogue,
                            turned[k],
                            y_line + (j + k * y.channel),
                            1,
                            added + (j * added_step + k * residual.channel),
                            added_step,
                            columns - j,
                            LANES,
                        )
        tile += tiles
    return not simd.any_lane(probe != 0)
