"""Decides which operands of a pass go through buffers, and how large its boxes are."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tapwise.backends.conv import lifted, lifted_window
from tapwise.backends.cpu.conv.depthwise.boxes import Boxes, Scratch
from tapwise.backends.cpu.conv.depthwise.geometry import Axis, Columns, OuterAxis
from tapwise.backends.cpu.conv.depthwise.strips import CHAINS, Lookahead, Shape
from tapwise.backends.cpu.isa import Isa
from tapwise.backends.cpu.storage import CACHE_LINE
from tapwise.backends.schedule import Schedule, View
from tapwise.problems import dtypes
from tapwise.problems.conv import ConvBackwardData, ConvBackwardFilter, ConvPass

LEVEL_1, LEVEL_2 = 32 << 10, 512 << 10  # the least bytes that a core is expected to have in each cache
WAY = 4 << 10  # addresses this far apart fall in one set of a level-1 cache
FEW_TAPS = 9  # staging costs more than up to these many taps lose by missing that cache

MOST_COLUMNS = 1024  # bounds the length of a program, and the time to draw it up
MOST_TARGETS = 16 << 10  # bounds the terms that backward-filter adds in the working precision

#: Prefetching gained 25% on operands of 29 MB and 35% on 200 MB, and lost 25% on 6 MB.
PREFETCHED_BYTES = 16 << 20
#: Columns further apart are separate streams, which the processor prefetches better by itself.
PREFETCHED_COLUMN_BYTES = 1 << 10
PREFETCH_DISTANCE = 4 << 10


class Size(NamedTuple):
    """Of a box, in targets."""

    vectors: int
    planes: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Pass:
    """Any of the three passes. For backward-filter, the source is `x` and the target `dy`."""

    problem: ConvPass
    isa: Isa
    axes: tuple[Axis, ...]
    channels: int
    repeats: int
    members: int
    across: bool  # channels are adjacent in the source or the target
    source_in_place: bool
    target_in_place: bool

    @classmethod
    def of(cls, problem: ConvPass, isa: Isa, source: View, target: View, plain: bool) -> "Pass":
        """`plain` is whether sums go to the target with no more than a bias and a clamp."""
        sizes, transposed = problem.sizes, isinstance(problem, ConvBackwardData)
        axes = Axis.all_of(lifted_window(sizes.window, 3), transposed)
        channels, lanes = target.spec.shape[1], isa.lanes(dtypes.accumulator(problem.dtype))
        across = [view.spec.strides[1] == 1 for view in (source, target)]
        usable = problem.dtype == dtypes.accumulator(problem.dtype) and channels >= lanes
        usable &= _stays_cached(axes, lifted(source, 3).spec.strides[-1] * source.spec.itemsize)
        in_place = usable and across[0] and sizes.group_outputs == 1, usable and across[1] and plain
        if channels % lanes and not all(in_place):  # vectors could not overlap in a buffer
            in_place = False, False
        multipliers = (1, sizes.group_outputs) if transposed else (sizes.group_outputs, 1)
        return cls(problem, isa, axes, channels, *multipliers, any(across), *in_place)

    @property
    def real(self) -> str:
        return dtypes.accumulator(self.problem.dtype)

    @property
    def lanes(self) -> int:
        return self.isa.lanes(self.real)

    @property
    def shape(self) -> Shape:
        return Shape.of(self.isa, self.real, isinstance(self.problem, ConvBackwardFilter))

    @property
    def taps(self) -> int:
        """That one target sums."""
        return self.members * self.problem.sizes.window.taps

    @property
    def whole(self) -> Size:
        return Size(-(-self.channels // self.lanes), *(axis.targets for axis in self.axes))

    def box_size(self, least: int) -> Size:
        """The fastest, among those that make at least `least` boxes of the batch."""
        whole = self.whole
        size = whole._replace(vectors=whole.vectors if self.across else 1)
        while size.columns > MOST_COLUMNS:
            size = self._halved(size, "columns")
        cost = self._cost_in_place if self.source_in_place and self.target_in_place else self._cost_staged
        while smaller := min(self._halves(size), key=cost, default=None):
            count = self.problem.sizes.batch * math.prod(-(-a // b) for a, b in zip(whole, size, strict=True))
            if cost(smaller) >= cost(size) and count >= least and math.prod(size[1:]) <= MOST_TARGETS:
                break
            size = smaller
        return size

    def boxes(self, size: Size) -> Boxes:
        planes, rows = OuterAxis.of(self.axes[0], size.planes), OuterAxis.of(self.axes[1], size.rows)
        columns = Columns.of(self.axes[2], size.columns, self.shape.WIDEST.value)
        return Boxes(
            *(planes, rows, columns),
            per_block=planes.block_count * rows.block_count * columns.block_count,
            channel_blocks=-(-self.whole.vectors // size.vectors),
            block_channels=size.vectors * self.lanes,
            channels=self.channels,
            kernel=tuple(axis.kernel for axis in self.axes),
            repeats=self.repeats,
            members=self.members,
            source_in_place=self.source_in_place,
            target_in_place=self.target_in_place,
            overlaps=self.source_in_place and self.channels % self.lanes > 0,
            lookahead=Lookahead(self._prefetch_distance(size), self.axes[1].advance, self.axes[2].advance),
        )

    def claim_scratch(self, schedule: Schedule, size: Size, workers: int) -> Scratch:
        lanes, itemsize = self.lanes, dtypes.ITEMSIZE[self.real]
        # Odd pitches spread the vectors of a position over the sets of a cache.
        source = 0 if self.source_in_place else (math.prod(self._reach(size)) | 1) * lanes
        target = 0 if self.target_in_place else (math.prod(size[1:]) | 1) * lanes
        taps = (self.taps + 1) * lanes
        lines = self.taps // self.axes[2].kernel * 2 * dtypes.ITEMSIZE["int64"] // itemsize
        lengths = self.members * size.vectors * source, size.vectors * target + lanes**2, size.vectors * taps, lines
        line = CACHE_LINE // itemsize
        *starts, total = itertools.accumulate((length + -length % line for length in lengths), initial=0)
        return Scratch._make((schedule.scratch((workers, total), self.real), total, *starts, source, target, taps))

    def _reach(self, size: Size) -> list[int]:
        return [axis.most_sources(length) for axis, length in zip(self.axes, size[1:], strict=True)]

    def _halves(self, size: Size) -> Iterator[Size]:
        return (self._halved(size, name) for name, length in size._asdict().items() if length > 1)

    def _halved(self, size: Size, name: str) -> Size:
        length, total = getattr(size, name), getattr(self.whole, name)
        half = -(-total // -(-total // -(-length // 2)))  # pieces of nearly equal length
        return size._replace(**{name: half + -half % CHAINS if name == "columns" and length > 2 * CHAINS else half})

    def _stretch(self, size: Size) -> int:
        """Bytes of a box that are adjacent in memory."""
        if self.across:
            return size.vectors * (size.columns if size.vectors == self.whole.vectors else 1) * self.isa.vector_bytes
        return size.columns * (size.rows if size.columns == self.whole.columns else 1) * dtypes.ITEMSIZE[self.real]

    def _cost_staged(self, size: Size) -> float:
        """Of a target, in vectors moved. Starting a stretch costs about two cache lines, a row 8 and a box 100."""
        targets = math.prod(size[1:])
        moved = targets + self.members * math.prod(self._reach(size))
        starts = moved * 2 * CACHE_LINE / self._stretch(size) + 8 * size.planes * size.rows + 100 / size.vectors
        return (moved + self._taps_cost + starts) / targets * self._spill((moved + self.taps) * size.vectors)

    def _cost_in_place(self, size: Size) -> float:
        """Only the taps and the rows under the kernel need to stay cached, but a break in the stream is dear."""
        targets, reach = math.prod(size[1:]), self._reach(size)
        moved = targets + math.prod(reach)
        starts = moved * WAY / 2 / self._stretch(size) + 8 * size.planes * size.rows
        held = self.taps + reach[2] * self.axes[0].kernel * self.axes[1].kernel
        return (moved + self._taps_cost + starts) / targets * self._spill(held * size.vectors / 2)

    @property
    def _taps_cost(self) -> int:
        """For each box, they are staged, or else cleared and added to totals twice as wide."""
        return self.taps * (16 if isinstance(self.problem, ConvBackwardFilter) else 2)

    def _spill(self, vectors: float) -> float:
        """The slowdown from keeping that many vectors at hand."""
        return 1 + (vectors * self.isa.vector_bytes / LEVEL_2) ** 2 / 2

    def _prefetch_distance(self, size: Size) -> int:
        sizes, column = self.problem.sizes, size.vectors * self.isa.vector_bytes
        operands = (math.prod(sizes.x_shape) + math.prod(sizes.y_shape)) * dtypes.ITEMSIZE[self.real]
        if not self.source_in_place or operands < PREFETCHED_BYTES or column > PREFETCHED_COLUMN_BYTES:
            return 0
        return max(int(self.shape.WIDEST.value), PREFETCH_DISTANCE // column)


def _stays_cached(axes: tuple[Axis, ...], column_bytes: int) -> bool:
    """Whether the sources under a strip fit those sets of a level-1 cache that their stride reaches, or are few."""
    lines, columns = axes[0].kernel * axes[1].kernel, axes[2].kernel
    capacity = LEVEL_1 // max(math.gcd(column_bytes, WAY), CACHE_LINE)
    return lines * columns <= FEW_TAPS or 2 * lines * (CHAINS + columns) <= capacity
