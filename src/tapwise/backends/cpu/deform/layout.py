"""How both passes divide the channels, and the staging that follows from it."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tapwise.backends.algorithm import Declined, Target
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.deform.sampler import BORDER, Field, Sampler, Table, bordered, index_dtype, padded
from tapwise.backends.cpu.deform.tiles import Activations, Channels
from tapwise.backends.cpu.isa import Isa, isa_of
from tapwise.backends.cpu.launch import launch
from tapwise.backends.cpu.storage import CACHE_LINE, spread_pitch
from tapwise.backends.schedule import Schedule, View
from tapwise.problems import dtypes
from tapwise.problems.deform import DeformConv, DeformConvBackward, DeformSizes
from tapwise.problems.spec import Spec, channels_last

BLOCK_COLUMNS = 288  # 32 channels of a 3×3 kernel: deep enough to hide the product's visits to its sums
TILE_BYTES = 336 << 10  # of columns for a thread; with a 512 KiB level-2 cache, a third of this measured 5% slower
TILE_STEP = 48  # positions; a multiple of every register tile's rows and of every vector's lanes
CHUNK_BYTES = 4 << 20  # of staged images for each thread
FLOPS_PER_BYTE = 8  # the arithmetic that takes as long as moving a byte


class Counts(NamedTuple):
    """What a kernel must know of a `Layout`."""

    slabs: int  # in an image
    offset_groups: int
    offset_slabs: int  # in an offset group
    group_blocks: int
    block_slabs: int
    outputs: int  # of a group, which for a bundle is all its members'
    bundle: int


@dataclass(frozen=True)
class Layout:
    """Channels make slabs, which are sampled; slabs make blocks, which are multiplied; blocks make weight groups.

    Weight groups too narrow to fill a vector are bundled, one in each lane, if they share their offsets. A bundle then
    counts as one group, whose slabs each hold the same channel of every member.
    A block's columns run over (tap, slab, channel).
    """

    sizes: DeformSizes
    dtype: str
    isa: Isa
    lanes: int
    bundle: int
    slab: int

    @classmethod
    def create(cls, problem: DeformConv | DeformConvBackward, target: Target) -> "Layout":
        sizes, dtype, isa = problem.sizes, dtypes.accumulator(problem.product), isa_of(target)
        if sizes.window.rank != 2:
            raise Declined(f"it takes 2 spatial axes, not {sizes.window.rank}")
        lanes = isa.lanes(dtype)
        sharing = sizes.offset_channels // sizes.group_inputs if sizes.offset_channels % sizes.group_inputs == 0 else 1
        bundle = math.gcd(sharing, lanes)
        if bundle >= min(lanes, 4) and min(sizes.group_inputs, sizes.group_outputs) < 2 * bundle:
            return cls(sizes, dtype, isa, bundle, bundle, bundle)
        together = math.gcd(sizes.offset_channels, sizes.group_inputs)
        slab = math.gcd(together, CACHE_LINE // dtypes.ITEMSIZE[dtype])
        if slab < 4:  # a vector that is partly padding costs less than several narrow ones
            slab = next(count for count in range(lanes, 0, -1) if together % count == 0)
        return cls(sizes, dtype, isa, lanes, 1, slab)

    @property
    def itemsize(self) -> int:
        return dtypes.ITEMSIZE[self.dtype]

    @property
    def groups(self) -> int:
        return self.sizes.groups // self.bundle

    @property
    def slabs(self) -> int:
        return self.sizes.in_channels // self.slab

    @property
    def outputs(self) -> int:
        return self.sizes.group_outputs * self.bundle

    @functools.cached_property
    def sampler(self) -> Sampler:
        return Sampler.create(self.sizes.window, self.slab, self.isa.lanes(self.dtype), self.dtype)

    @property
    def image_bytes(self) -> int:
        """Of one staged image."""
        return self.slabs * self.sampler.plane * self.itemsize

    def block_sizes(self) -> list[int]:
        """The numbers of slabs that may make a block, largest first."""
        most = max(1, BLOCK_COLUMNS // self.columns(1))
        return [count for count in range(most, 0, -1) if self.slabs // self.groups % count == 0]

    def columns(self, block_slabs: int) -> int:
        return self.sizes.window.taps * block_slabs * self.slab

    def counts(self, block_slabs: int) -> Counts:
        offset_groups, group_blocks = self.sizes.offset_groups, self.slabs // self.groups // block_slabs
        return Counts(
            self.slabs, offset_groups, self.slabs // offset_groups, group_blocks, block_slabs, self.outputs, self.bundle
        )

    def tile_positions(self, block_slabs: int) -> int:
        """The most that a tile should hold. Few columns make long tiles, whose offsets stream better."""
        table: int = self.sizes.window.taps * (2**self.sizes.window.rank + 1)
        fitting = TILE_BYTES // self.itemsize // max(self.columns(block_slabs), 2 * table, self.outputs // 2)
        return min(max(fitting // TILE_STEP, 1), 8) * TILE_STEP

    def chunk_images(self, target: Target) -> int:
        """Images to stage at a time, such that the chunks are even."""
        chunks = -(-self.sizes.batch // max(1, CHUNK_BYTES * target.workers // self.image_bytes))
        return -(-self.sizes.batch // chunks)

    def work(self, images: int) -> int:
        """One pass's cost as bytes moved: the corners of its samples, and its product."""
        sizes = self.sizes
        samples = images * sizes.pixels * sizes.window.taps * sizes.in_channels
        corners: int = 2**sizes.window.rank
        return samples * (self.itemsize * corners + 2 * sizes.group_outputs // FLOPS_PER_BYTE)

    def pitch(self, elements: int) -> int:
        return spread_pitch(max(elements * self.itemsize, CACHE_LINE)) // self.itemsize

    def tables(self, schedule: Schedule, workers: int, positions: int) -> Table:
        window, pitch = self.sizes.window, self.pitch(positions)
        index = index_dtype(window, self.slab)
        return Table(
            schedule.scratch((workers, window.rank, pitch), index),
            schedule.scratch((workers, window.taps, pitch), index),
            schedule.scratch((workers, window.taps, 2**window.rank, pitch), self.dtype),
            pitch,
        )

    def slabs_shape(self, images: int) -> tuple[int, ...]:
        return (images, self.slabs, *bordered(self.sizes.window), padded(self.slab))

    def bordered_slabs(self, schedule: Schedule, images: int) -> View:
        """Scratch for staged images, with its borders and padding set to zero."""
        if padded(self.slab) > self.slab:
            return schedule.zeros(self.slabs_shape(images), self.dtype)
        slabs = schedule.scratch(self.slabs_shape(images), self.dtype)
        rows, columns = self.sizes.window.image
        edge, line = BORDER * self.slab, (columns + 2 * BORDER) * self.slab
        planes = images * self.slabs
        work = planes * (2 * BORDER * line + 2 * edge * rows) * self.itemsize
        launch(schedule, _clear_border, planes, work, slabs=slabs, rows=rows, line=line, edge=edge)
        return slabs

    def matched(self, image: View, slabs: View) -> tuple[View, View]:
        """Images (N, C, *spatial), and their places among `slabs`, as views of one shape."""
        images, _, *spatial = image.spec.shape
        members = self.sizes.group_inputs if self.bundle > 1 else 1
        inside = slabs.narrow(0, 0, images).narrow(len(spatial) + 2, 0, self.slab)
        for axis, size in enumerate(spatial, 2):
            inside = inside.narrow(axis, BORDER, size)
        inside = inside.reshape(images, self.slabs // members, members, *spatial, self.slab)
        inside = inside.permute(0, 1, len(spatial) + 3, *range(2, len(spatial) + 3))
        return image.reshape(*inside.spec.shape), inside

    def blocked(self, w: View, block_slabs: int) -> View:
        """Weights as (group, block, output, *kernel, input, member of the bundle)."""
        inputs, kernel = block_slabs * self.slab // self.bundle, self.sizes.window.kernel
        shape = (self.groups, self.bundle, self.sizes.group_outputs, self.sizes.group_inputs // inputs, inputs)
        return w.reshape(*shape, *kernel).permute(0, 3, 2, *range(5, 5 + len(kernel)), 4, 1)

    def activation_order(self, spec: Spec) -> tuple[int, ...] | None:
        """The order in which a kernel takes y or dy: its own, unless a bundle's lanes would be strided."""
        adjacent = self.bundle == 1 or self.sizes.group_outputs == 1
        return spec.image_order if adjacent and spec.image_order == channels_last(spec.ndim) else None


def chunks(batch: int, images: int) -> Iterator[tuple[int, int]]:
    """The first image and the length of each chunk."""
    return ((first, min(images, batch - first)) for first in range(0, batch, images))


def staged_field(schedule: Schedule, first: int, images: int, dtype: str) -> Field:
    offset, mask = (
        view and schedule.staged_input(view.narrow(0, first, images), dtype)
        for view in (schedule["offset"], schedule.get("mask"))
    )
    return Field(offset, mask or offset, True, mask is not None)


def activations(view: View) -> Activations:
    """`view` has no gaps, and its channels are first or last."""
    return Activations(view, view.spec.strides[0], view.spec.strides[1], view.spec.strides[-1])


@simd.routine
def group_channels(group, column, columns, counts, LANES):
    """The output channels behind a run of a group's columns."""
    first = group * counts.outputs
    if counts.bundle > 1:
        return Channels(first + column // LANES, 1, counts.outputs // LANES, columns)
    return Channels(first + column, LANES + 0, 1, columns)


@simd.routine
def clear(pointer, count):
    for index in range(count):  # LLVM makes this a call of memset
        pointer[index] = 0


@simd.routine
def _clear_border(task, worker, slabs, rows, line, edge):
    plane = slabs + task * (rows + 2 * BORDER) * line
    clear(plane, BORDER * line + edge)
    for row in range(BORDER + 1, BORDER + rows):
        clear(plane + (row * line - edge), 2 * edge)
    clear(plane + ((BORDER + rows) * line - edge), BORDER * line + edge)
