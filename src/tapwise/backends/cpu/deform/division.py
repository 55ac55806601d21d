"""How the backward pass is divided among threads so that no two of them add to the same memory.

A task owns a share of the input channels, and with it their part of dx and of dw. Where channels alone make too few
tasks, it takes only some of the images, or some of each image's tiles. Whatever several tasks contribute to is kept in
one copy for each and summed in a fixed order, which makes the result deterministic.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tapwise.backends.algorithm import Target
from tapwise.backends.cpu.deform.layout import FLOPS_PER_BYTE, TILE_STEP, Layout
from tapwise.problems.deform import DeformConvBackward

#: Copies may take this much for each thread, or as much as the matrix of samples that the textbook method stores.
COPIES_BYTES = 8 << 20
#: The part of a task's time by which the last thread is expected to finish late, as cores differ in speed and load.
LATENESS = 0.1
#: A byte of a copy is cleared, written and summed, at an estimated 2 bytes a cycle; `Layout.work` counts 4 a cycle.
COPY_COST = 6


class Division(NamedTuple):
    images: int  # staged at a time
    positions: int  # in a tile
    block_slabs: int
    share_slabs: int
    image_parts: int
    replicas: int  # tasks that divide one image's tiles, each with its own copy of dx

    def tasks(self, layout: Layout) -> int:
        return layout.slabs // self.share_slabs * self.weight_copies

    @property
    def weight_copies(self) -> int:
        return self.image_parts * self.replicas

    def field_copies(self, layout: Layout) -> int:
        """Shares that divide an offset group, each with its own copy of doffset and dmask."""
        return max(1, layout.sizes.offset_channels // layout.slab // self.share_slabs)


def divisions(problem: DeformConvBackward, layout: Layout, target: Target) -> list[Division]:
    """The fastest by a model of time, then the fastest that needs no copies."""
    images = layout.chunk_images(target)
    limit = max(COPIES_BYTES * target.workers, layout.sizes.window.taps * images * layout.image_bytes)
    best = (d for d in _candidates(layout, images, target) if _copied_bytes(problem, layout, d) <= limit)
    frugal = (d._replace(positions=TILE_STEP) for d in _candidates(layout, 1, target))
    frugal = (d for d in frugal if _copied_bytes(problem, layout, d) == 0)
    return [min(kind, key=lambda division: _time(problem, layout, division, target)) for kind in (best, frugal)]


def _candidates(layout: Layout, images: int, target: Target) -> Iterator[Division]:
    offset_slabs = layout.slabs // layout.sizes.offset_groups
    for share in range(1, layout.slabs + 1):
        if layout.slabs % share or (share % offset_slabs and offset_slabs % share):
            continue
        block = next(size for size in layout.block_sizes() if share % size == 0)
        positions, shares = min(layout.tile_positions(block), layout.sizes.pixels), layout.slabs // share
        even = target.workers // math.gcd(target.workers, shares)
        for splits in {1, even, max(1, target.workers // shares), *(1 << bit for bit in range(even.bit_length()))}:
            image_parts = min(splits, images)
            replicas = min(splits // image_parts, -(-layout.sizes.pixels // positions))
            yield Division(images, positions, block, share, image_parts, replicas)


def _copied_bytes(problem: DeformConvBackward, layout: Layout, division: Division) -> int:
    """The memory of the copies that must be summed."""
    field = sum(spec.size for spec in (problem.doffset, problem.dmask) if spec) // layout.sizes.batch * division.images
    copied = (
        (division.replicas, division.images * layout.image_bytes if problem.dx else 0),
        (division.field_copies(layout), field * layout.itemsize),
        (division.weight_copies, math.prod(layout.sizes.w_shape) * layout.itemsize),
    )
    return sum(copies * size for copies, size in copied if copies > 1)


def _time(problem: DeformConvBackward, layout: Layout, division: Division, target: Target) -> float:
    """In the units of `Layout.work`, summed over all threads, idle ones included."""
    sizes, tasks = layout.sizes, division.tasks(layout)
    tiles = -(-sizes.pixels // division.positions)
    # Each share lays out its tiles of dy, and locates its samples, for itself.
    repeated = (2 * layout.outputs + 8 * sizes.window.taps) * layout.itemsize * 16 // FLOPS_PER_BYTE
    work = (
        2 * layout.work(division.images)
        + division.images * sizes.pixels * repeated * layout.slabs // division.share_slabs
    )
    shares = ((tasks, target.workers), (division.images, division.image_parts), (tiles, division.replicas))
    unevenness = math.prod(-(-items // parts) * parts / items for items, parts in shares)
    lateness = LATENESS * (target.workers - 1) / tasks
    return work * (unevenness + lateness) + COPY_COST * _copied_bytes(problem, layout, division)
