"""Fetches the next block's operands while a product runs.

Staging alone leaves the arithmetic units idle, and the product alone the memory. So a kernel lists the cache lines that
it will stage next, and its product prefetches a few of them at a time.
"""

from typing import Any, NamedTuple

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.images import at
from tapwise.backends.cpu.storage import CACHE_LINE

MOST_LINES = 4096  # a quarter of a MiB: more would push the current block out of a level-2 cache
_GAP = 16  # elements


class Lookahead(NamedTuple):
    """Lines `first` to `stop` of a table of addresses."""

    lines: Any
    first: int
    stop: int


@simd.outlined
def list_lines(lines, count, image, region):
    """Adds a region's cache lines to a table that holds `count`, and returns the new count."""
    (sample, plane, row, column), (samples, planes, rows, columns) = region.corner, region.size
    corner, reach = at(image, sample, region.channel, plane, row, column), 0
    sizes, strides = simd.local(count, simd.known(5)), simd.local(count, simd.known(5))
    sizes[0], sizes[1], sizes[2], sizes[3], sizes[4] = columns, rows, planes, samples, region.channels
    strides[0], strides[1], strides[2] = image.column, image.row, image.plane
    strides[3], strides[4] = image.sample, image.channel
    for turn in range(10):  # axes that leave only small gaps join one run, in whatever order they are nested
        axis = turn % 5
        if (sizes[axis] > 0) & (strides[axis] >= 0) & (strides[axis] <= reach + _GAP):
            reach, sizes[axis] = reach + (sizes[axis] - 1) * strides[axis], 1
    for sheet in range(sizes[3] * sizes[4] * sizes[2]):
        outer = sheet // sizes[2]
        start = corner + (
            outer // sizes[4] * strides[3] + outer % sizes[4] * strides[4] + sheet % sizes[2] * strides[2]
        )
        for row in range(sizes[1]):
            for column in range(sizes[0]):
                run = start + (row * strides[1] + column * strides[0])
                line = simd.address(run) & -CACHE_LINE
                while (line <= simd.address(run + reach)) & (count < MOST_LINES):
                    lines[count], count, line = line, count + 1, line + CACHE_LINE
    return count


@simd.routine
def share_of(lookahead, first, stop, total):
    """The lines that go with part `first` to `stop` of some work."""
    count = lookahead.stop - lookahead.first
    return Lookahead(lookahead.lines, lookahead.first + count * first // total, lookahead.first + count * stop // total)


@simd.routine
def fetch(lookahead, done, count):
    """Prefetches up to `count` lines, after the first `done`."""
    for index in range(lookahead.first + done, simd.minimum(lookahead.first + done + count, lookahead.stop)):
        simd.prefetch(simd.pointer_to(lookahead.lines[index], lookahead.lines), 0)
