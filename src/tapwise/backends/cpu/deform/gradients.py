"""The backward kernel. For each tile and each block of channels, with `columns` the samples:

dcolumns = dy @ w        scattered into dx, and correlated with x for doffset and dmask
dw += dy.T @ columns
"""

from typing import Any, NamedTuple

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.deform import sampler as sampling
from tapwise.backends.cpu.deform.layout import clear, group_channels
from tapwise.backends.cpu.deform.sampler import Field, field_at
from tapwise.backends.cpu.deform.tiles import Activations, move_tile
from tapwise.backends.cpu.product import Matrix, multiply


class Data(NamedTuple):
    """A chunk of images. `x` and `dx` are slabs."""

    dy: Activations
    x: Any
    field: Field
    dx: Any
    dfield: Field


class Weights(NamedTuple):
    """w as (block, output, column), dw as copies of that, and dbias as copies of (group, output)."""

    w: Any
    dw: Any
    dbias: Any
    pitch: int
    panels: int
    bias_pitch: int


class Wanted(NamedTuple):
    dx: int
    dfield: int
    dw: int
    dbias: int


class Buffers(NamedTuple):
    """Each thread's tiles, with `rows` rows each, and its gradients of the table's weights."""

    columns: Any
    dy: Any
    dweights: Any
    rows: int


class _Place(NamedTuple):
    """A tile of positions, and a share of the channels."""

    image: int
    replica: int  # of dx
    first_slab: int
    first: int
    positions: int
    copy: int  # of the weight gradients
    adds: bool  # to them, as an earlier tile has written them


@simd.routine
def backward(task, worker, data, weights, tables, buffers, division, continues, wanted, counts, sampler, tile):
    shares = counts.slabs // division.share_slabs
    copy, first_slab = task // shares, task % shares * division.share_slabs
    part, replica = copy // division.replicas, copy % division.replicas
    images, parts = division.images, division.image_parts
    tiles = (sampler.positions + division.positions - 1) // division.positions
    table = sampling.own_table(tables, worker, sampler)
    own = Buffers(
        buffers.columns + worker * buffers.rows * weights.pitch,
        buffers.dy + worker * buffers.rows * weights.bias_pitch,
        buffers.dweights + worker * sampler.taps * table.pitch * sampler.CORNERS,
        buffers.rows,
    )

    adds = continues != 0
    for image in range(images * part // parts, images * (part + 1) // parts):
        if wanted.dx:
            share = ((replica * images + image) * counts.slabs + first_slab) * sampler.plane
            clear(data.dx + share, division.share_slabs * sampler.plane)
        for index in range(tiles * replica // division.replicas, tiles * (replica + 1) // division.replicas):
            first = index * division.positions
            count = simd.minimum(division.positions, sampler.positions - first)
            place = _Place(image, replica, first_slab, first, count, copy, adds)
            _tile(place, data, weights, table, own, division, wanted, counts, sampler, tile)
            adds = True


@simd.routine
def _tile(place, data, weights, table, own, division, wanted, counts, sampler, tile):
    image, first, count = place.image, place.first, place.positions
    first_slab, last_slab = place.first_slab, place.first_slab + division.share_slabs
    x = data.x + image * counts.slabs * sampler.plane
    dx = data.dx + (place.replica * division.images + image) * counts.slabs * sampler.plane
    width, slab_width = tile.VECTORS * tile.LANES, sampler.channels
    element = tile.LANES if tile.BUNDLED else 1
    blocks, outputs = counts.slabs // counts.block_slabs, counts.outputs // element
    summed_slabs = simd.minimum(counts.offset_slabs, division.share_slabs)  # for one copy of doffset and dmask

    sampling.place_tile(table, first, count, sampler)
    for block in range(first_slab // counts.block_slabs, last_slab // counts.block_slabs):
        group, starts_group = block // counts.group_blocks, block % counts.group_blocks == 0
        if starts_group or block * counts.block_slabs == first_slab:
            channels = group_channels(group, 0, counts.outputs, counts, tile.LANES)
            move_tile(own.dy, weights.bias_pitch, data.dy, image, first, count, channels, tile.LANES, simd.known(0))
        if starts_group and wanted.dbias:
            dbias = weights.dbias + (place.copy * blocks // counts.group_blocks + group) * weights.bias_pitch
            _sum_rows(dbias, own.dy, weights.bias_pitch, count, counts.outputs, place.adds, tile.LANES)
        if wanted.dx | wanted.dfield:
            w = Matrix(weights.w + block * outputs * weights.pitch, width, weights.pitch)
            rows = Matrix(own.dy, weights.bias_pitch, element)
            multiply(own.columns, weights.pitch, rows, w, count, weights.panels, outputs, False, tile)

        for member in range(counts.block_slabs):
            slab = block * counts.block_slabs + member
            offset_group, within = image * counts.offset_groups + slab // counts.offset_slabs, slab % summed_slabs
            offsets = field_at(data.field, offset_group, first, sampler)
            columns = Matrix(own.columns + member * slab_width, weights.pitch, counts.block_slabs * slab_width)
            if within == 0:
                sampling.locate(table, offsets, count, sampler)
            at = slab * sampler.plane
            sampling.backtrack(columns, x + at, dx + at, own.dweights, within > 0, table, count, wanted, sampler)
            if wanted.dfield and within == summed_slabs - 1:
                copy = slab % counts.offset_slabs // summed_slabs * division.images * counts.offset_groups
                gradients = field_at(data.dfield, copy + offset_group, first, sampler)
                sampling.differentiate(gradients, offsets, own.dweights, table.pitch, count, sampler)

        if wanted.dw:
            dw = weights.dw + (place.copy * blocks + block) * outputs * weights.pitch
            turned, samples = Matrix(own.dy, element, weights.bias_pitch), Matrix(own.columns, width, weights.pitch)
            multiply(dw, weights.pitch, turned, samples, outputs, weights.panels, count, place.adds, tile)


@simd.routine
def _sum_rows(total, rows, pitch, count, columns, adds, LANES):
    for column in range(0, columns, LANES):
        sums = simd.zeros(rows, LANES)
        for row in range(count):
            sums += simd.load(rows, row * pitch + column, LANES)
        simd.store(total, column, sums + simd.load(total, column, LANES) if adds else sums)
