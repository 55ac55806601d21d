"""Linear interpolation in any number of dimensions, and its gradients, for a tile of output positions.

Images are staged as slabs: planes whose pixels hold a few channels that share their offsets, inside a border of zeros.
Every sample is clamped into that border, so its corners lie at fixed distances and need no bounds checks.
`locate` turns one offset group's offsets into a table, which then serves each of the group's slabs.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.deform.tiles import load_some, store_some
from tapwise.backends.cpu.launch import Constant
from tapwise.problems.spec import dense_strides
from tapwise.problems.window import Window

BORDER = 2  # pixels on each side: both corners of a sample that misses the image
RUN = 16  # positions taken through all taps together: their pixels and columns stay in the level-1 cache
ROWS_AHEAD = 4  # how far below a sample to prefetch: nearer rows have been reached by offsets of a few pixels


class Axis(NamedTuple):
    image: int
    output: int
    kernel: int
    stride: int
    dilation: int
    before: int
    step: int  # elements between neighbours in a slab


class Sampler(NamedTuple):
    """The geometry, and the shape of the vectors. Capitals are constants."""

    axes: tuple[Axis, ...]
    taps: int
    positions: int
    plane: int  # elements in a slab
    channels: int  # in a slab's pixel, without its padding
    reach: Any  # any longer offset misses the image, and this one fits the index type
    RANK: Any
    CORNERS: Any
    VECTORS: Any  # in a slab's pixel
    WIDTH: Any  # channels in each of those
    LANES: Any  # samples located at a time
    CORNER_LANES: Any  # their corners

    @classmethod
    def create(cls, window: Window, slab: int, lanes: int, dtype: str) -> "Sampler":
        extents = bordered(window)
        pixel = padded(slab)
        steps = [pixel * stride for stride in dense_strides(extents)]
        fields = (window.image, window.output, window.kernel, window.stride, window.dilation, window.before, steps)
        width, corners = min(pixel, lanes), 2**window.rank
        return cls(
            tuple(Axis(*axis) for axis in zip(*fields, strict=True)),
            *(window.taps, math.prod(window.output), pixel * math.prod(extents), slab),
            np.dtype(dtype).type(2.0 ** (np.iinfo(index_dtype(window, slab)).bits - 2)),
            *map(Constant, (window.rank, corners, pixel // width, width, lanes, corners * lanes)),
        )


class Table(NamedTuple):
    """One thread's scratch. Each row is `pitch` long, at least a tile's positions rounded up to whole vectors."""

    origins: Any  # [axis]: where each position's first tap lies, counted from the border's edge
    indices: Any  # [tap]: each sample's first corner in a slab
    weights: Any  # [tap, corner], times the mask
    pitch: int


class Field(NamedTuple):
    """The offsets and the mask, or their gradients: [tap, axis, position] and [tap, position] for each offset group."""

    offset: Any
    mask: Any
    has_offset: int
    has_mask: int


def bordered(window: Window) -> tuple[int, ...]:
    return tuple(size + 2 * BORDER for size in window.image)


def padded(slab: int) -> int:
    """The elements in a pixel: its channels, then zeros up to a power of two."""
    return 1 << (slab - 1).bit_length()


def index_dtype(window: Window, slab: int) -> str:
    largest = max(padded(slab) * math.prod(bordered(window)), *window.padded, *window.stride)
    return "int32" if largest < 2**29 else "int64"  # leaves room for an offset of `reach` on top


@simd.routine
def own_table(tables, worker, sampler):
    """A thread's part of tables that were allocated for all."""
    rows = worker * tables.pitch
    weights = tables.weights + rows * sampler.taps * sampler.CORNERS
    return Table(tables.origins + rows * sampler.RANK, tables.indices + rows * sampler.taps, weights, tables.pitch)


@simd.routine
def field_at(field, group, first, sampler):
    """The field from position `first` of an offset group, which is counted through the whole batch."""
    start = group * sampler.taps * sampler.positions
    return Field(
        field.offset + (start * sampler.RANK + first), field.mask + (start + first), field.has_offset, field.has_mask
    )


@simd.routine
def place_tile(table, first, count, sampler):
    """Fills in the origins of `count` output positions from `first` on."""
    run = 1  # positions in a row that share a coordinate
    for inward in simd.unrolled(sampler.RANK):
        number = sampler.RANK - 1 - inward
        axis, origins = sampler.axes[number], table.origins + number * table.pitch
        coordinate, left = first // run % axis.output, run - first % run
        for position in range(count):
            origins[position] = coordinate * axis.stride - axis.before + BORDER
            left -= 1
            if left == 0:
                coordinate, left = simd.select(coordinate + 1 == axis.output, 0, coordinate + 1), run
        run *= axis.output


@simd.routine
def _split(field, tap, number, position, count, sampler):
    """The whole and fractional parts of offsets along axis `number`. NaN has a NaN fraction, and misses the image."""
    at = (tap * sampler.RANK + number) * sampler.positions + position
    offset = load_some(field.offset, at, count - position, sampler.LANES)
    simd.prefetch(field.offset, at + sampler.taps * sampler.RANK * sampler.positions)  # the next group's
    offset = simd.maximum(-sampler.reach, simd.minimum(sampler.reach, offset))
    whole = simd.floor(offset)
    return simd.maximum(whole, -sampler.reach), offset - whole


@simd.routine
def _modulation(field, tap, position, count, sampler):
    if field.has_mask:
        simd.prefetch(field.mask, (tap + sampler.taps) * sampler.positions + position)
        return load_some(field.mask, tap * sampler.positions + position, count - position, sampler.LANES)
    return simd.zeros(field.mask, sampler.LANES) + 1


@simd.outlined
def locate(table, field, count, sampler):
    """Fills in the indices and weights. Bit `a` of a corner's number says whether it is the far one along axis `a`."""
    shifts = simd.local(0, sampler.RANK)
    for tap in range(sampler.taps):
        rest = tap
        for inward in simd.unrolled(sampler.RANK):
            axis = sampler.axes[sampler.RANK - 1 - inward]
            shifts[sampler.RANK - 1 - inward] = rest % axis.kernel * axis.dilation
            rest //= axis.kernel
        for position in range(0, count, sampler.LANES):
            index = simd.zeros(table.indices, sampler.LANES)
            weights = simd.local(_modulation(field, tap, position, count, sampler), sampler.CORNERS)
            for number in simd.unrolled(sampler.RANK):
                axis = sampler.axes[number]
                whole, fraction = _split(field, tap, number, position, count, sampler)
                base = simd.load(table.origins, number * table.pitch + position, sampler.LANES) + shifts[number]
                near = simd.maximum(base + simd.convert(whole, base), 0)
                index += simd.minimum(near, axis.image + BORDER) * axis.step
                for corner in simd.unrolled(sampler.CORNERS):
                    weights[corner] *= fraction if corner >> number & 1 else 1 - fraction
            simd.store(table.indices, tap * table.pitch + position, index)
            for corner in simd.unrolled(sampler.CORNERS):
                simd.store(table.weights, (tap * sampler.CORNERS + corner) * table.pitch + position, weights[corner])


@simd.routine
def _corner(corner, sampler):
    """How far a corner lies from the first."""
    distance = (corner >> sampler.RANK - 1) * sampler.VECTORS * sampler.WIDTH
    for number in simd.unrolled(sampler.RANK - 1):
        distance += (corner >> number & 1) * sampler.axes[number].step
    return distance


@simd.routine
def _look_up(table, tap, position, sampler, weights):
    """Returns a sample's index, and fills the local array `weights`."""
    for corner in simd.unrolled(sampler.CORNERS):
        weight = table.weights[(tap * sampler.CORNERS + corner) * table.pitch + position]
        weights[corner] = simd.splat(weight, sampler.WIDTH)
    return table.indices[tap * table.pitch + position]


@simd.routine
def _prefetch(slab, index, sampler):
    simd.prefetch(slab + (ROWS_AHEAD * sampler.axes[0].step + RUN * sampler.VECTORS * sampler.WIDTH), index)


@simd.routine
def _used_lanes(sampler):
    """Of each vector. Only a pixel of one vector has padding, and then at least three channels."""
    return sampler.channels if sampler.VECTORS == 1 and sampler.WIDTH > 2 else sampler.WIDTH + 0


@simd.routine
def _write_sample(column, vector, slab, index, weights, sampler):
    at = index + vector * sampler.WIDTH
    sample = weights[0] * simd.load(slab, at, sampler.WIDTH)
    for earlier in simd.unrolled(sampler.CORNERS - 1):
        value = simd.load(slab + _corner(earlier + 1, sampler), at, sampler.WIDTH)
        sample = simd.fma(weights[earlier + 1], value, sample)
    store_some(column, vector * sampler.WIDTH, sample, _used_lanes(sampler), sampler.WIDTH)


@simd.outlined
def gather(columns, slab, table, count, sampler):
    """Writes a slab's samples to `columns`, a `Matrix` with a row for each position and a step for each tap."""
    weights = simd.local(simd.zeros(slab, sampler.WIDTH), sampler.CORNERS)
    for start in range(0, count, RUN):
        for tap in range(sampler.taps):
            for position in range(start, simd.minimum(start + RUN, count)):
                index = _look_up(table, tap, position, sampler, weights)
                column = columns.start + (position * columns.row + tap * columns.step)
                _prefetch(slab, index, sampler)
                for vector in simd.unrolled(sampler.VECTORS):
                    _write_sample(column, vector, slab, index, weights, sampler)


@simd.outlined
def backtrack(columns, slab, dslab, dweights, adds, table, count, wanted, sampler):
    """Takes the samples' gradients from `columns`, and does with them what is `wanted`, in one visit to each corner.

    dx: they are added to their corners in `dslab`. dw: the samples replace them. dfield: `dweights`, which is
    [tap, position, corner], gets the gradients of the table's weights, or is added to.
    """
    weights = simd.local(simd.zeros(slab, sampler.WIDTH), sampler.CORNERS)
    for start in range(0, count, RUN):
        for tap in range(sampler.taps):
            for position in range(start, simd.minimum(start + RUN, count)):
                index = _look_up(table, tap, position, sampler, weights)
                column = columns.start + (position * columns.row + tap * columns.step)
                _prefetch(slab, index, sampler)
                _prefetch(dslab, index, sampler)
                sums = simd.local(simd.zeros(slab, sampler.WIDTH), sampler.CORNERS)
                for vector in simd.unrolled(sampler.VECTORS):
                    at = index + vector * sampler.WIDTH
                    dsample = load_some(column, vector * sampler.WIDTH, _used_lanes(sampler), sampler.WIDTH)
                    if wanted.dfield | wanted.dw:
                        for corner in simd.unrolled(sampler.CORNERS):
                            value = simd.load(slab + _corner(corner, sampler), at, sampler.WIDTH)
                            sums[corner] = simd.fma(dsample, value, sums[corner]) if vector else dsample * value
                        _write_sample(column, vector, slab, index, weights, sampler)
                    if wanted.dx:
                        for corner in simd.unrolled(sampler.CORNERS):
                            place = dslab + (at + _corner(corner, sampler))
                            simd.store(place, 0, simd.fma(weights[corner], dsample, simd.load(place, 0, sampler.WIDTH)))
                if wanted.dfield:
                    at, totals = (tap * table.pitch + position) * sampler.CORNERS, simd.totals(sums, sampler.CORNERS)
                    simd.store(dweights, at, totals + simd.load(dweights, at, sampler.CORNERS) if adds else totals)


@simd.outlined
def differentiate(dfield, field, dweights, pitch, count, sampler):
    """Writes the gradients of the offsets and the mask, given those of the weights.

    dmask interpolates `dweights`. An offset's gradient does the same, but takes the difference along its own axis.
    """
    for tap in range(sampler.taps):
        for position in range(0, count, sampler.LANES):
            interleaved = simd.load(dweights, (tap * pitch + position) * sampler.CORNERS, sampler.CORNER_LANES)
            mask = _modulation(field, tap, position, count, sampler)
            fractions = simd.local(mask, sampler.RANK)
            for number in simd.unrolled(sampler.RANK):
                fractions[number] = _split(field, tap, number, position, count, sampler)[1]
            for sloped in simd.unrolled(sampler.RANK + 1):
                values = simd.local(mask, sampler.CORNERS)
                for corner in simd.unrolled(sampler.CORNERS):
                    values[corner] = simd.every(interleaved, sampler.CORNERS, corner)
                for number in simd.unrolled(sampler.RANK):
                    for pair in simd.unrolled(sampler.CORNERS // 2):  # each round halves the live values
                        near, rise = values[2 * pair], values[2 * pair + 1] - values[2 * pair]
                        values[pair] = rise if number == sloped else simd.fma(fractions[number], rise, near)
                if sloped < sampler.RANK and dfield.has_offset:
                    at = (tap * sampler.RANK + sloped) * sampler.positions + position
                    store_some(dfield.offset, at, values[0] * mask, count - position, sampler.LANES)
                if sloped == sampler.RANK and dfield.has_mask:
                    at = tap * sampler.positions + position
                    store_some(dfield.mask, at, values[0], count - position, sampler.LANES)
