"""The way out for a tile that is put together in a buffer, to be converted or streamed from there.

Long stretches leave one after another, and one line of the next tile's source is fetched with each line, so reads and
writes go on together. The largest results bypass the caches, which spares reading each line before it is written.
A transpose from main memory takes under half the time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapwise.backends.algorithm import Target
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.relayout import tiles
from tapwise.backends.cpu.storage import CACHE_LINE, Table, entries, spread_pitch

BUFFER_BYTES = 192 << 10  # a tile may be half as long again as wanted on each side, and has padding
#: For each thread, and for at least four: a smaller result may fit in level 2 beside its source.
LEAST_STREAMED = 512 << 10
#: Likewise in level 3, where its reader would rather find it.
LEAST_BYPASSING = 2 << 20
SHORTEST_STRETCH = 4 * CACHE_LINE  # the lines at its ends may be partial, and then cannot be streamed
PAGE_BYTES = 4096


class Outlet(NamedTuple):
    """The buffer holds pieces along one side of the tile. Those that touch in the destination make a stretch."""

    group: int  # pieces in a stretch
    sources: Table  # each stretch's offset in the buffer
    targets: Table  # and in the destination
    streams: bool
    bypasses: bool
    lines: Table  # the offsets in the source of a tile's cache lines, if it streams
    line_count: int

    def places(self, count: int, piece_bytes: int, buffer_bytes: int = BUFFER_BYTES) -> Table:
        """Each piece's offset in the buffer."""
        stretch, within = np.divmod(np.arange(count), self.group)
        return buffer_places(self.sources.values[stretch] + within * piece_bytes, piece_bytes, buffer_bytes)


def buffer_places(offsets: NDArray[Any], piece_bytes: int, buffer_bytes: int = BUFFER_BYTES) -> Table:
    assert np.all(offsets + piece_bytes <= buffer_bytes)
    return Table(offsets)


def is_streamed(nbytes: int, target: Target) -> bool:
    return nbytes >= LEAST_STREAMED * max(4, target.workers)


def bypasses_caches(nbytes: int, target: Target) -> bool:
    return nbytes >= LEAST_BYPASSING * max(4, target.workers)


def outlet_of(
    side: tiles.Side, piece_bytes: tuple[int, int], sides: Sequence[tiles.Side], streams: bool, bypasses: bool
) -> Outlet:
    """For pieces along `side`, one of `sides`, with these lengths in the buffer and in the destination."""
    group = 1
    for axis in side.axes:
        if axis.dst != group * piece_bytes[1]:
            break
        group *= axis.size
    targets = side.offsets("dst").values[::group]
    sources = np.arange(len(targets)) * spread_pitch(group * piece_bytes[0])
    streams = streams and group * piece_bytes[1] >= SHORTEST_STRETCH
    lines = _source_lines(sides) if streams else []
    return Outlet(group, Table(sources), Table(targets), streams, streams and bypasses, Table(lines), len(lines))


def _source_lines(sides: Sequence[tiles.Side]) -> Sequence[int]:
    """Each one's last byte: where stretches are not aligned, the tile before has fetched their first lines."""
    offsets = np.zeros(1, np.int64)
    for size, stride, _ in (axis for side in sides for axis in side.axes):
        offsets = np.add.outer(np.arange(size) * stride, offsets)
    return list(np.unique(offsets | (CACHE_LINE - 1)))


@simd.routine
def stretches_of(outlet, pieces, piece_length):
    """Their number and their length."""
    return (pieces + outlet.group - 1) // outlet.group, simd.minimum(pieces, outlet.group) * piece_length


@simd.routine
def _whole_lines(target, length):
    first = simd.minimum(-simd.address(target) & (CACHE_LINE - 1), length)
    return first, length - ((length - first) & (CACHE_LINE - 1))


@simd.outlined
def stream_out(buffer, dst, outlet, pieces, piece_bytes, next_tile, fetched):
    """Empties the buffer, and goes on through the lines of `next_tile` from number `fetched`. Returns how far."""
    count, length = stretches_of(outlet, pieces, piece_bytes)
    sources, targets, lines = entries(outlet.sources), entries(outlet.targets), entries(outlet.lines)
    for stretch in range(count):
        source, target = buffer + sources[stretch], dst + targets[stretch]
        first, stop = _whole_lines(target, length)
        later = dst + targets[simd.minimum(stretch + 2, count - 1)] if length < PAGE_BYTES else target + PAGE_BYTES // 2
        if first > 0:
            simd.prefetch(target, 0)
        if stop < length:
            simd.prefetch(target, stop)
        for at in range(first, stop, CACHE_LINE):
            fetched = _fetch(next_tile, lines, fetched, outlet.line_count)
            line = simd.load(source, at, CACHE_LINE)
            if outlet.bypasses:
                simd.stream(target, at, line)
            else:
                simd.prefetch(later, at)
                simd.store(target, at, line)
    for stretch in range(count):  # by now the partial lines have arrived
        source, target = buffer + sources[stretch], dst + targets[stretch]
        first, stop = _whole_lines(target, length)
        if stop - first < length:
            fetched = _fetch(next_tile, lines, fetched, outlet.line_count)
            simd.copy_bytes(target, source, first)
            simd.copy_bytes(target + stop, source + stop, length - stop)
    return fetched


@simd.routine
def _fetch(tile, lines, fetched, count):
    if fetched < count:
        simd.prefetch_far(tile, lines[fetched])
    return fetched + 1
