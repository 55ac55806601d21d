"""Every mode and memory order as one shape: volumes of planes of rows, with a window along any of the last three."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tapwise.backends.cpu import simd
from tapwise.problems.lrn import Norm

WINDOWS_PER_TILE = 8  # at least, so that little is computed twice where tiles meet
TILE_ELEMENTS = 16 << 10
TILE_COLUMNS = 512  # so that a tile, its buffers and the next tile fit in L2


class Dimension(NamedTuple):
    size: int
    before: int = 0  # how far the window reaches
    after: int = 0
    tile: int = 1

    @property
    def tiles(self) -> int:
        return -(-self.size // self.tile)

    def covered(self, windows: int) -> int:
        """The most that a tile spans once it has grown by this many windows, and been cut to the array."""
        return min(self.size, self.tile + windows * (self.before + self.after))


class Grid(NamedTuple):
    volumes: int
    planes: Dimension
    rows: Dimension
    columns: Dimension  # contiguous
    step: int  # columns between the terms of a window
    terms: int  # along a row


def spans_rows_only(norm: Norm, order: Sequence[int]) -> bool:
    return norm.mode == "across" and order[-1] != 1


def grid_of(shape: Sequence[int], order: Sequence[int], norm: Norm) -> Grid:
    """For a dense array in `order`, which keeps the window's axes together. Its tiles are yet to be cut."""
    positions = [order.index(axis) for axis in norm.axes]
    outer = math.prod(shape[axis] for axis in order[: min(positions)])
    inner = math.prod(shape[axis] for axis in order[max(positions) + 1 :])
    dimensions = [Dimension(outer), *(Dimension(shape[axis], *norm.reach(shape[axis])) for axis in norm.axes)]
    if spans_rows_only(norm, order):
        dimensions.append(Dimension(inner))
    else:
        dimensions[-1] = Dimension(*(inner * length for length in dimensions[-1][:3]))
    volumes, planes, rows, columns = [Dimension(1)] * (4 - len(dimensions)) + dimensions
    return Grid(volumes.size, planes, rows, columns, inner, (columns.before + columns.after) // inner + 1)


def cut_tiles(grid: Grid, lanes: int) -> Grid:
    def cut(dimension: Dimension, wanted: int, multiple: int = 1) -> Dimension:
        wanted = max(1, wanted, WINDOWS_PER_TILE * (dimension.before + dimension.after))
        tile = -(-dimension.size // max(1, dimension.size // wanted))
        return dimension._replace(tile=min(dimension.size, tile + -tile % multiple))

    columns = cut(grid.columns, TILE_COLUMNS, lanes)
    rows = cut(grid.rows, TILE_ELEMENTS // columns.tile)
    planes = cut(grid.planes, TILE_ELEMENTS // (columns.tile * rows.tile))
    return grid._replace(planes=planes, rows=rows, columns=columns)


def count_tiles(grid: Grid) -> int:
    return grid.volumes * grid.planes.tiles * grid.rows.tiles * grid.columns.tiles


@simd.routine
def _split(tile, dimension):
    tiles = (dimension.size + dimension.tile - 1) // dimension.tile
    start = tile % tiles * dimension.tile
    return tile // tiles, (start, simd.minimum(start + dimension.tile, dimension.size))


@simd.routine
def locate(tile, grid):
    """The offset of a tile's volume, and its box there: (start, stop) in planes, rows and columns."""
    tile, columns = _split(tile, grid.columns)
    tile, rows = _split(tile, grid.rows)
    volume, planes = _split(tile, grid.planes)
    return volume * grid.planes.size * grid.rows.size * grid.columns.size, (planes, rows, columns)


@simd.routine
def _corner(tile, grid):
    volume, (planes, rows, columns) = locate(tile, grid)
    return volume + (planes[0] * grid.rows.size + rows[0]) * grid.columns.size + columns[0]


@simd.routine
def distance_to_next(tile, grid):
    return _corner(tile + 1, grid) - _corner(tile, grid)


@simd.routine
def grow(start, stop, dimension):
    """What the windows of these positions cover within the array."""
    return simd.maximum(start - dimension.before, 0), simd.minimum(stop + dimension.after, dimension.size)


@simd.routine
def grow_box(box, grid):
    planes, rows, columns = box
    return (
        grow(planes[0], planes[1], grid.planes),
        grow(rows[0], rows[1], grid.rows),
        grow(columns[0], columns[1], grid.columns),
    )


def mirror(grid: Grid) -> Grid:
    planes, rows, columns = (d._replace(before=d.after, after=d.before) for d in (grid.planes, grid.rows, grid.columns))
    return grid._replace(planes=planes, rows=rows, columns=columns)
