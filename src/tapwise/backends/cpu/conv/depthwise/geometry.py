"""Which taps and which source positions each result needs, as tables that the kernels follow.

A pass reads a source (`x`, or `dy` for backward-data) for each position of its target. The tables hold all that a
kernel knows of stride, dilation and padding. Taps that fall on padding or between strides are simply not in them.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapwise.backends.cpu.conv.depthwise.strips import CHAINS, MOST_TAPS, NARROWER, Run, Strip
from tapwise.backends.cpu.storage import Table
from tapwise.problems.window import Window


@dataclass(frozen=True)
class Axis:
    """One spatial axis of a pass."""

    image: int
    output: int
    kernel: int
    stride: int
    dilation: int
    before: int
    transposed: bool

    @classmethod
    def all_of(cls, window: Window, transposed: bool) -> tuple["Axis", ...]:
        fields = window.image, window.output, window.kernel, window.stride, window.dilation, window.before
        return tuple(cls(*values, transposed) for values in zip(*fields, strict=True))  # type: ignore[call-arg]

    @property
    def targets(self) -> int:
        return self.image if self.transposed else self.output

    @property
    def sources(self) -> int:
        return self.output if self.transposed else self.image

    @property
    def period(self) -> int:
        """Targets this far apart use the same taps, on sources that are `advance` apart."""
        return self.stride if self.transposed else 1

    @property
    def advance(self) -> int:
        return 1 if self.transposed else self.stride

    @property
    def steps(self) -> tuple[int, int]:
        """From one of a target's `products` to the next."""
        common = math.gcd(self.stride, self.dilation)
        return (self.dilation // common, -self.stride // common) if self.transposed else (self.dilation, 1)

    def products(self, target: int) -> list[tuple[int, int]]:
        """Each source and tap that meet at `target`, by rising source. Those in the padding are included."""
        if not self.transposed:
            return [(target * self.stride - self.before + tap * self.dilation, tap) for tap in range(self.kernel)]
        places = ((target + self.before - tap * self.dilation, tap) for tap in reversed(range(self.kernel)))
        return [(place // self.stride, tap) for place, tap in places if place % self.stride == 0]

    def reach(self, first: Any, stop: Any) -> tuple[Any, Any]:
        """The first source of a range of targets and the one after its last, padding included."""
        span = (self.kernel - 1) * self.dilation
        if self.transposed:
            return -((span - first - self.before) // self.stride), (stop - 1 + self.before) // self.stride + 1
        return first * self.stride - self.before, (stop - 1) * self.stride - self.before + span + 1

    def most_sources(self, targets: int) -> int:
        """An upper bound on the sources of any range of `targets`."""
        span = (self.kernel - 1) * self.dilation
        return min(((targets - 1) * self.advance + span) // self.period + 1, self.sources)

    def blocks(self, length: int) -> NDArray[np.int64]:
        """For each block of `length` targets: the first, their count, its first source, and their count."""
        first = np.arange(0, self.targets, length)
        stop = np.minimum(first + length, self.targets)
        low, high = np.clip(self.reach(first, stop), 0, self.sources)
        return np.stack([first, stop - first, low, np.maximum(high - low, 0)], axis=1)


class OuterAxis(NamedTuple):
    """Planes or rows, for a kernel. `alike` counts the targets from this one on that differ only by `advance`."""

    blocks: Table
    block_count: int
    products: Table  # for each target: its first source and tap inside the image, how many, and `alike`
    advance: int
    source_step: int
    tap_step: int

    @classmethod
    def of(cls, axis: Axis, length: int) -> "OuterAxis":
        table = np.zeros((axis.targets, 4), np.int64)
        source_step, tap_step = axis.steps
        for phase in range(min(axis.period, axis.targets)):
            if products := axis.products(phase):
                (source, tap), entries = products[0], table[phase :: axis.period]
                first = source + axis.advance * np.arange(len(entries))
                skipped = np.maximum(-(first // source_step), 0)
                stop = np.minimum(-((first - axis.sources) // source_step), len(products))
                entries.T[:3] = first + skipped * source_step, tap + skipped * tap_step, np.maximum(stop - skipped, 0)
        changes = np.any(np.diff(table[:, :3], axis=0) != (axis.advance, 0, 0), axis=1)
        ends, targets = np.flatnonzero(np.append(changes, True)), np.arange(axis.targets)
        table[:, 3] = ends[np.searchsorted(ends, targets)] - targets + 1
        blocks = axis.blocks(length)
        return cls(Table(blocks), len(blocks), Table(table), axis.advance, source_step, tap_step)


class Columns(NamedTuple):
    """The innermost axis, for a kernel. Each of its blocks has a program, made of `Strip`s."""

    blocks: Table
    block_count: int
    programs: Table
    program_of_block: Table
    target_step: int  # within a strip
    source_step: int
    tap_step: int  # within a run

    @classmethod
    def of(cls, axis: Axis, length: int, widest: int) -> "Columns":
        slide, blocks = _Slide.of(axis), axis.blocks(length)
        words: list[int] = []

        @functools.cache
        def program(phase: int, count: int, origin: int, sources: int) -> int:
            return slide.write_program(words, range(phase, phase + count), origin, sources, widest)

        # Moved back by whole periods, all blocks that touch no edge are the same.
        starts = [
            program(first % axis.period, count, low - first // axis.period * axis.advance, sources)
            for first, count, low, sources in blocks.tolist()
        ]
        steps = axis.period * slide.spread, axis.advance * slide.spread, axis.steps[1] * slide.skip
        return cls(Table(blocks), len(blocks), Table(words), Table(starts), *steps)


class _Slide(NamedTuple):
    """Targets `spread` periods apart, with every `skip`-th of their taps, have neither stride nor dilation."""

    axis: Axis
    spread: int
    skip: int

    @classmethod
    def of(cls, axis: Axis) -> "_Slide":
        common = math.gcd(axis.advance, axis.steps[0])
        spread = axis.steps[0] // common
        if spread > 1 and spread * axis.period * CHAINS > min(axis.targets, 256):
            return cls(axis, 1, axis.kernel)  # too few targets that far apart to fill a strip: each tap runs alone
        return cls(axis, spread, axis.advance // common)

    def write_program(self, words: list[int], block: range, origin: int, sources: int, widest: int) -> int:
        """Appends the program for a block whose sources start at `origin`, and tells where it is."""
        pitch, step = self.axis.period * self.spread, self.axis.advance * self.spread
        strips = []
        for phase in range(min(pitch, len(block))):
            first_run, done = len(words), 0
            for source, tap, count in self._runs(block[phase]):
                column = source - origin
                words += Run(column, tap, count, -(column // step), -((column - sources) // step))
            for width in _widths(len(block[phase::pitch]), widest):
                strips.append(Strip(phase, done, width, first_run, (len(words) - first_run) // len(Run._fields)))
                done += width
        start = len(words)
        words += [len(strips), *(word for strip in strips for word in strip._replace(runs=strip.runs - start))]
        return start

    def _runs(self, target: int) -> Iterator[tuple[int, int, int]]:
        products = self.axis.products(target)
        for phase in range(min(self.skip, len(products))):
            sliding = products[phase :: self.skip]
            count = -(-len(sliding) // MOST_TAPS)
            for index in range(count):
                first, stop = len(sliding) * index // count, len(sliding) * (index + 1) // count
                yield *sliding[first], stop - first


@functools.lru_cache(maxsize=1024)
def _widths(count: int, widest: int) -> tuple[int, ...]:
    """The quickest strips that add up to `count`. One narrower than `CHAINS` takes as long as one of that width."""
    if count == 0:
        return ()
    if (whole := count // widest - 3) > 0:
        return (widest,) * whole + _widths(count - whole * widest, widest)
    choices = ((width, *_widths(count - width, widest)) for width in (widest, *NARROWER) if width <= count)
    return min(choices, key=lambda widths: sum(max(width, CHAINS) + 1 for width in widths))
