"""From images to stacks with a row for each tile, and back.

Tiles are numbered along the rows of the output. A strip is a few neighbours in one row, whose pixels pass through a
buffer in the level-1 cache. With dilation, a tile's pixels lie that far apart, and each phase has its own rows.
"""

from typing import NamedTuple

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.images import Image, at, load_lanes
from tapwise.backends.cpu.conv.winograd import transforms
from tapwise.backends.cpu.conv.winograd.lines import drain, gather
from tapwise.backends.cpu.conv.winograd.transforms import POINTS, TAPS, TILE
from tapwise.backends.cpu.conv.winograd.wishes import wish
from tapwise.backends.cpu.storage import CACHE_LINE, stack_bytes
from tapwise.backends.schedule import View
from tapwise.problems.window import Window

_STRIP = 16  # tiles
_COLUMNS = _STRIP * TILE + TAPS - 1
_BUFFER_BYTES = POINTS * _COLUMNS * CACHE_LINE  # no vector is longer than a line


def tile_counts(window: Window) -> tuple[int, int]:
    """The tiles down and across one phase of a plane."""
    down, across = (-(-window.output[axis] // (TILE * window.dilation[axis])) for axis in (1, 2))
    return down, across


class Tiled(NamedTuple):
    """An image as tiles. Outside `extents` it is zero."""

    image: Image
    extents: tuple[int, ...]
    before: tuple[int, ...]
    plane_stride: int
    side: int  # of a tile
    dilation: tuple[int, ...]
    planes: int  # of tiles
    down: int
    across: int
    row_step: int  # between a tile's pixels
    step: int

    @classmethod
    def inputs(cls, x: View, window: Window) -> "Tiled":
        extents = tuple(size - crop for size, crop in zip(window.image, window.crop, strict=True))
        tiled = cls.outputs(x, window)
        return tiled._replace(extents=extents, before=window.before, plane_stride=window.stride[0], side=POINTS)

    @classmethod
    def outputs(cls, y: View, window: Window) -> "Tiled":
        image, output, dilation = Image.of(y), window.output, window.dilation
        steps = image.row * dilation[1], image.column * dilation[2]
        return cls(image, output, (0, 0, 0), 1, TILE, dilation, output[0], *tile_counts(window), *steps)


@simd.outlined
def _strip_at(tiled, tile, last, tap, channel):
    """The strip that starts at `tile`, in the plane that `tap` of the depth reads.

    Returns its tiles, the ranges of its rows and its columns that lie in the image, and a pointer to the first such.
    """
    (plane_step, row_step, column_step), (planes, rows, columns) = tiled.dilation, tiled.extents
    line, across = tile // tiled.across, tile % tiled.across
    line, column = line // column_step, line % column_step + across * TILE * column_step - tiled.before[2]
    line, row = line // tiled.down, line % tiled.down * TILE * row_step - tiled.before[1]
    line, row = line // row_step, row + line % row_step
    plane = line % tiled.planes * tiled.plane_stride + tap * plane_step - tiled.before[0]
    tiles = simd.minimum(simd.minimum(tiled.across - across, last - tile), _STRIP)
    top, bottom = _within(rows * ((plane >= 0) & (plane < planes)), row, row_step, tiled.side)
    left, right = _within(columns, column, column_step, (tiles - 1) * TILE + tiled.side)
    start = at(tiled.image, line // tiled.planes, channel, plane, row + top * row_step, column + left * column_step)
    return tiles, top, bottom, left, right, start


@simd.routine
def _within(extent, start, step, count):
    """The range of the `count` positions `start`, `start + step`, ... that lies between 0 and `extent`."""
    high = simd.minimum(simd.maximum(extent - start + step - 1, 0) // step, count)
    return simd.minimum(simd.maximum(step - 1 - start, 0) // step, high), high


@simd.outlined
def wish_tiles(wishes, tiled, tiles, share, shares, tap, channel, channels):
    """Wishes for some channels of one of several even shares of a range of tiles."""
    count = tiles[1] - tiles[0]
    tile, last = tiles[0] + count * share // shares, tiles[0] + count * (share + 1) // shares
    while tile < last:
        count, top, bottom, left, right, start = _strip_at(tiled, tile, last, tap, channel)
        wish(wishes, start, bottom - top, tiled.row_step, channels, tiled.image.channel, right - left, tiled.step)
        tile += count


@simd.outlined
def load_tiles(stack, tiled, tiles, tap, channel, channels, LANES):
    """Transforms some channels of a range of tiles: as data if they overlap, else as a gradient."""
    image, tile, row = tiled.image, tiles[0], _COLUMNS * LANES
    buffer = simd.pointer_to(stack_bytes(_BUFFER_BYTES), stack.start)
    while tile < tiles[1]:
        count, top, bottom, left, right, start = _strip_at(tiled, tile, tiles[1], tap, channel)
        for i in range(tiled.side):  # the padding is the same for all channels
            j, inside = 0, (i >= top) & (i < bottom)
            while j < (count - 1) * TILE + tiled.side:
                simd.store(buffer, i * row + j * LANES, simd.zeros(buffer, LANES))
                j = simd.maximum(j + 1, right * (inside & (j + 1 >= left)))
        for lane in range(0, channels, LANES):
            for i in range(top, bottom):
                line, place = (
                    start + (lane * image.channel + (i - top) * tiled.row_step),
                    buffer + (i * row + left * LANES),
                )
                gather(place, 1, line, right - left, tiled.step, channels - lane, image.channel, LANES)
            for j in range(count):
                square, target = buffer + j * TILE * LANES, stack.start + ((tile - tiles[0] + j) * stack.row + lane)
                if tiled.side == POINTS:
                    transforms.data(square, row, LANES, target, POINTS * stack.matrix, stack.matrix, LANES)
                else:
                    transforms.gradient(square, row, LANES, target, POINTS * stack.matrix, stack.matrix, LANES)
        tile += count


@simd.outlined
def store_tiles(stack, epilogue, y, residual, tiles, channel, channels, LANES):
    """Transforms and writes some channels of a range of tiles. Returns whether all their sums are finite."""
    buffer, tile, row = simd.pointer_to(stack_bytes(_BUFFER_BYTES), stack.start), tiles[0], _COLUMNS * LANES
    probe = bias = simd.zeros(buffer, LANES)
    while tile < tiles[1]:
        for lane in range(0, channels, LANES):
            count, _, rows, _, columns, y_start = _strip_at(y, tile, tiles[1], 0, channel + lane)
            added = _strip_at(residual, tile, tiles[1], 0, channel + lane)[5] if epilogue.has_residual else y_start
            for j in range(count):
                square, target = stack.start + ((tile - tiles[0] + j) * stack.row + lane), buffer + j * TILE * LANES
                probe += transforms.result(square, POINTS * stack.matrix, stack.matrix, target, row, LANES, LANES)
            lanes = simd.minimum(channels - lane, LANES)
            if epilogue.has_bias:
                bias = load_lanes(epilogue.bias + (channel + lane), 1, lanes, LANES)
            for i in range(rows):
                y_line, added_line = y_start + i * y.row_step, added + i * residual.row_step
                drain(
                    buffer + i * row,
                    1,
                    bias,
                    epilogue,
                    y_line,
                    y.step,
                    added_line,
                    residual.step,
                    columns,
                    lanes,
                    LANES,
                )
        tile += count
    return not simd.any_lane(probe != 0)
