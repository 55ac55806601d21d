"""Boxes of output positions, and how a thread lays out the inputs that one box reads.

A patch holds each channel as lines of columns, padded with zeros and with strides taken out. So each tap of the
kernel is one offset into it, and neighbouring outputs read neighbouring elements.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapwise.backends.cpu.conv.layer import Grid, Shape, even_part
from tapwise.backends.cpu.storage import Table
from tapwise.problems.window import Window


class Axis(NamedTuple):
    """Along one axis, a patch has runs of inputs that lie a stride apart. Each tap reads one run, with a shift."""

    firsts: tuple[int, ...]  # each run's first input, counted from the first that the box reads
    length: int
    runs: tuple[int, ...]  # of each tap
    shifts: tuple[int, ...]

    @property
    def size(self) -> int:
        return len(self.firsts) * self.length


@functools.lru_cache(maxsize=1024)
def _axis(outputs: int, taps: int, stride: int, dilation: int) -> Axis:
    """A run for each phase of the stride, or for each tap if they are so far apart that this takes less room."""
    reaches = range(0, taps * dilation, dilation)
    phases = tuple(sorted({reach % stride for reach in reaches}))
    runs, shifts = zip(*((phases.index(reach % stride), reach // stride) for reach in reaches), strict=True)
    shared = Axis(phases, outputs + shifts[-1], runs, shifts)
    apart = Axis(tuple(reaches), outputs, tuple(range(taps)), (0,) * taps)
    return apart if apart.size < shared.size else shared


class Lines(NamedTuple):
    """How a kernel fills a buffer from an array, or empties it into one.

    The table has `LINE_WORDS` for each line: the sample, plane, row and column of its start, counted from the box's
    corner; its place in the buffer; and the room that it has there, of which all past `columns` is zero.
    """

    table: Table
    count: int  # type: ignore[assignment]
    columns: int
    pitch: int  # between the buffer's channels
    strides: tuple[int, ...]  # between the array's positions, for neighbouring outputs
    extents: Shape  # of the array


LINE_WORDS = 6


@dataclass
class Boxes:
    """A division of the output into boxes of one shape. A box's results for one channel are a list of vectors."""

    batch: int
    window: Window  # with three axes
    output: Shape  # the window's
    box: Shape
    lanes: int
    line: int  # elements in a cache line

    def __post_init__(self) -> None:
        window, (samples, planes, rows, columns) = self.window, self.box
        self.axes = tuple(map(_axis, self.box[1:], window.kernel, window.stride, window.dilation))
        self.counts = tuple(-(-size // step) for size, step in zip((self.batch, *self.output), self.box, strict=True))
        self.count = math.prod(self.counts)
        # Vectors may run on from one row into the next, if the lanes between the rows waste less than ragged ends.
        length, row_vectors = self.axes[2].length, -(-columns // self.lanes)
        running = -(-((rows - 1) * length + columns) // self.lanes)
        self.runs_on = running < rows * row_vectors
        self.sheet_vectors = min(running, rows * row_vectors)
        self.vectors = samples * planes * self.sheet_vectors
        self.patch_lines = samples * self.axes[0].size * self.axes[1].size * len(self.axes[2].firsts)
        self.patch_size = self.patch_lines * length

    @property
    def grid(self) -> Grid:
        return Grid(self.box, self.counts)

    def input_lines(self) -> Lines:
        planes, rows, columns = self.axes
        window = self.window
        down = [
            np.add.outer(axis.firsts, np.arange(axis.length) * stride).ravel()
            for axis, stride in zip((planes, rows), window.stride, strict=False)
        ]
        column, sample, plane, row = _combinations(columns.firsts, range(self.box[0]), *down)
        starts = [sample, *(at - before for at, before in zip((plane, row, column), window.before, strict=True))]
        places = np.arange(self.patch_lines) * columns.length
        end = self.patch_size + self.lanes  # a box's last vector may reach that far
        return self._lines(starts, places, end, columns.length, window.stride, window.image)

    def output_lines(self, tile_vectors: int) -> Lines:
        samples, planes, rows, columns = self.box
        sample, plane, row = _combinations(range(samples), range(planes), range(rows))
        row_pitch = self.axes[2].length if self.runs_on else columns + -columns % self.lanes
        places = (sample * planes + plane) * self.sheet_vectors * self.lanes + row * row_pitch
        end = (self.vectors + -self.vectors % tile_vectors) * self.lanes
        return self._lines([sample, plane, row, 0 * row], places, end, columns, (1, 1, 1), self.output)

    def _lines(self, starts: Any, places: Any, end: int, columns: int, strides: Shape, extents: Shape) -> Lines:
        table = Table(np.stack([*starts, places, np.diff(places, append=end)], axis=1))
        # Stores overrun a line by up to a vector. An odd number of cache lines spreads channels over the cache's sets.
        pitch = (-(-(end + self.lanes) // self.line) | 1) * self.line
        return Lines(table, len(places), columns, pitch, strides, (self.batch, *extents))

    def vector_starts(self, tile_vectors: int) -> Table:
        """Where in a patch the first tap of each vector reads. The last is repeated to fill a tile."""
        samples, planes, rows, columns = self.box
        length = self.axes[2].length
        if self.runs_on:
            within = np.arange(self.sheet_vectors) * self.lanes
        else:
            within = np.add.outer(np.arange(rows) * length, np.arange(0, columns, self.lanes))
        sheets = np.add.outer(np.arange(samples) * self.axes[0].size, np.arange(planes)) * self.axes[1].size * length
        starts = np.add.outer(sheets, within).ravel()
        return Table(np.append(starts, starts[-1:].repeat(tile_vectors)))

    def tap_offsets(self) -> NDArray[np.int64]:
        """From the first tap's place in a patch to each tap's."""
        planes, rows, columns = self.axes
        plane, row = (np.multiply(axis.runs, axis.length) + axis.shifts for axis in (planes, rows))
        column = np.multiply(columns.runs, self.patch_size // len(columns.firsts)) + columns.shifts
        return np.ravel(np.add.outer(np.add.outer(plane * rows.size, row) * columns.length, column))


def _combinations(*values: Any) -> list[NDArray[np.int64]]:
    return [grid.ravel() for grid in np.meshgrid(*values, indexing="ij")]


def candidate_boxes(batch: int, output: Shape, lanes: int, most: int) -> Iterator[Shape]:
    """Boxes of at most `most` positions that divide the output nearly evenly."""
    planes, rows, columns = output
    widths = {min(columns, size + -size % lanes) for size in _even_sizes(columns, most, 4 * lanes)}
    for width in sorted(widths)[-5:] if rows > 1 else sorted(widths):
        for height, depth in itertools.product(_even_sizes(rows, most // width), _even_sizes(planes, 4)):
            if (positions := depth * height * width) <= most:
                whole = (depth, height, width) == output
                for samples in _even_sizes(batch, most // positions) if whole else [1]:
                    yield samples, depth, height, width


def _even_sizes(size: int, most: int, least: int = 1) -> list[int]:
    """Sizes of even parts, about a quarter apart."""
    sizes, limit = set(), max(1, min(size, most))
    while limit >= min(least, size):
        sizes.add(even_part(size, limit))
        limit = limit * 4 // 5
    return sorted(sizes)
