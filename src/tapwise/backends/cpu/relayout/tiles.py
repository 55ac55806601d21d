"""Cuts a copy of any rank into tiles that touch whole cache lines on both sides.

A tile's rows span the axes that are innermost in the destination, and its columns those innermost in the source.
Every tile has the same offsets within it, so these are tabulated once and a kernel's loops never see the rank.
All strides and offsets here count bytes.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tapwise.backends.algorithm import Target
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.storage import Table, entries
from tapwise.backends.schedule import Schedule, View
from tapwise.problems.relayout import Axis, Relayout

#: A thread's share is in a few long stretches: prefetchers like them long, and a late thread can still give some up.
TASKS_PER_WORKER = 4

Wanted = Callable[[Axis, int], bool]  # whether an axis may continue a side that has this many elements so far


class Side(NamedTuple):
    """One of a tile's three dimensions."""

    axes: tuple[Axis, ...]  # innermost first, as far as the longest tile covers them
    count: int  # type: ignore[assignment]
    last_count: int  # in the last tile along `pieces`
    pieces: Axis  # from tile to tile along the one axis that is cut
    beyond: tuple[Axis, ...]  # axes that did not fit

    @property
    def longest(self) -> int:
        return max(self.count, self.last_count)

    def as_destination(self) -> "Side":
        """With the destination's strides between tiles in place of the source's."""
        pieces, *beyond = (axis._replace(src=axis.dst) for axis in (self.pieces, *self.beyond))
        return self._replace(pieces=pieces, beyond=tuple(beyond))

    def offsets(self, operand: str) -> Table:
        """Of each index, in "src" or "dst"."""
        offsets = np.zeros(1, np.int64)
        for axis in self.axes:
            offsets = np.add.outer(np.arange(axis.size) * getattr(axis, operand), offsets)
        return Table(offsets)


class Tiling(NamedTuple):
    """What a kernel needs to find its tiles."""

    steps: Table  # for each axis between tiles: size, both strides, the side that it cuts, and that side's two counts
    rank: int
    tiles: int
    tasks: int


def byte_axes(problem: Relayout) -> tuple[int, list[Axis]]:
    """The length of the runs that are contiguous in both operands, and the axes around them, innermost first."""
    assert problem.canonical is not None
    *outer, inner = problem.canonical.axes
    length, axes = (inner.size, outer) if inner.src == inner.dst == 1 else (1, [*outer, inner])
    return length, [Axis(size, src * problem.src.itemsize, dst * problem.dst.itemsize) for size, src, dst in axes[::-1]]


def byte_views(problem: Relayout, schedule: Schedule) -> dict[str, View]:
    """Both operands as pointers to bytes, from which the axes of `byte_axes` start."""
    starts = problem.canonical[1:] if problem.canonical else (0, 0)
    return {
        name: schedule[name].shift(start).restride((), (), "uint8")
        for name, start in zip(("src", "dst"), starts, strict=True)
    }


def extent(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def share_out(axes: Sequence[Axis], as_row: Wanted, as_column: Wanted) -> tuple[list[Axis], list[Axis], list[Axis]]:
    """Rows, columns and the rest. Whichever side is shorter so far takes its operand's next axis."""
    rows: list[Axis] = []
    columns: list[Axis] = []
    rest = list(axes)
    while True:
        next_row = [axis for axis in sorted(rest, key=lambda axis: axis.dst) if as_row(axis, extent(rows))]
        next_column = [a for a in sorted(rest, key=lambda axis: abs(axis.src)) if as_column(a, extent(columns))]
        offers = [(side, found[0]) for side, found in ((rows, next_row), (columns, next_column)) if found]
        if not offers:
            return rows, columns, rest
        side, axis = min(offers, key=lambda offer: extent(offer[0]))
        side.append(axis)
        rest.remove(axis)


def cut(axes: Sequence[Axis], wanted: int, least: int = 1) -> Side:
    """A side of about `wanted` elements, from the first of `axes`. None is shorter than `least`, if `axes` is not."""
    inner, wanted = 1, max(wanted, least)
    for position, (size, src, dst) in enumerate(axes):
        if inner * size > wanted + wanted // 2:
            step = max(wanted // inner, -(-least // inner))
            pieces, remainder = divmod(size, step)
            if remainder * inner >= least:
                pieces, last = pieces + 1, remainder
            else:
                last = step + remainder
            covered = (*axes[:position], Axis(max(step, last), src, dst))
            between = Axis(pieces, step * src, step * dst)
            return Side(covered, step * inner, last * inner, between, tuple(axes[position + 1 :]))
        inner *= size
    return Side(tuple(axes), inner, inner, Axis(1, 0, 0), ())


def _steps(sides: Sequence[Side]) -> list[tuple[int, ...]]:
    cuts = [(*side.pieces, index, side.count, side.last_count) for index, side in enumerate(sides)]
    return [*cuts, *((*axis, len(sides), 0, 0) for side in sides for axis in side.beyond)]


def lay_tiles(sides: tuple[Side, Side, Side], target: Target, guide: Sequence[Side] | None = None) -> Tiling:
    """Visits tiles along the finest strides first, so that each finds the lines that the last one used in part.

    `guide` is the same sides with another source's strides, to visit the tiles in that source's order instead.
    """
    finest = [min(abs(step[1]), step[2]) for step in _steps(guide or sides)]
    steps = [step for _, step in sorted(zip(finest, _steps(sides), strict=True), key=lambda pair: pair[0])]
    tiles = math.prod(step[0] for step in steps)
    return Tiling(Table(steps), len(steps), tiles, min(tiles, TASKS_PER_WORKER * target.workers))


@simd.routine
def tiles_of(task, tiling):
    return task * tiling.tiles // tiling.tasks, (task + 1) * tiling.tiles // tiling.tasks


@simd.routine
def locate(tile, tiling, src, dst):
    """Where a tile starts in each operand, and the lengths of its three sides."""
    counts = simd.local(0, 4)
    step = entries(tiling.steps)
    for _ in range(tiling.rank):
        size = step[0]
        index = 0
        if size > 1:
            index = tile % size
            tile //= size
        src += index * step[1]
        dst += index * step[2]
        counts[step[3]] = step[4 + (index == size - 1)]
        step += 6
    return src, dst, counts[0], counts[1], counts[2]
