"""The backward pass, for any subset of the gradients.

For each tile and each block of channels, with `columns` the samples:

    dcolumns = dy @ w        scattered into dx, and correlated with x for doffset and dmask
    dw += dy.T @ columns
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tapwise.backends.algorithm import DETERMINISTIC, Solver, Target
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.deform import layout as layouts
from tapwise.backends.cpu.deform import sampler as sampling
from tapwise.backends.cpu.deform.division import Division, divisions
from tapwise.backends.cpu.deform.layout import Layout, clear, group_channels
from tapwise.backends.cpu.deform.sampler import Field, field_at
from tapwise.backends.cpu.deform.tiles import load_some, move_tile, store_some
from tapwise.backends.cpu.launch import launch, worker_count
from tapwise.backends.cpu.product import Matrix, Tile, multiply
from tapwise.backends.schedule import Schedule, View
from tapwise.problems.deform import DeformConvBackward

TILE_VECTORS = 3  # divides the columns of a 3×3 kernel
TILE_DEPTH = 144  # rows of these panels straddle two cache lines; twice the depth measured 7% slower
SUM_CHUNK = 1 << 14  # elements that one task sums
SUM_LANES = 16


class _Weights(NamedTuple):
    """w as (block, output, column), dw as copies of that, and dbias as copies of (group, output)."""

    w: Any
    dw: Any
    dbias: Any
    pitch: int
    panels: int
    bias_pitch: int


class _Wanted(NamedTuple):
    dx: int
    dfield: int
    dw: int
    dbias: int


class _Buffers(NamedTuple):
    """Each thread's tiles, with `rows` rows each, and its gradients of the table's weights."""

    columns: Any
    dy: Any
    dweights: Any
    rows: int


class _Place(NamedTuple):
    """A tile of positions."""

    image: int
    first: int
    positions: int
    copy: int  # of the weight gradients
    adds: bool  # to them, as an earlier tile has written them


class Backward(Solver[DeformConvBackward, Division]):
    def configs(self, problem: DeformConvBackward, target: Target) -> Iterable[Division]:
        return divisions(problem, Layout.create(problem, target), target)

    def attributes(self, problem: DeformConvBackward, config: Division) -> frozenset[str]:
        return frozenset({DETERMINISTIC})

    def schedule(self, problem: DeformConvBackward, config: Division, schedule: Schedule) -> None:
        layout = Layout.create(problem, schedule.target)
        tile = Tile.fitting(layout.isa, TILE_VECTORS, layout.lanes, layout.bundle > 1)._replace(depth=TILE_DEPTH)
        wanted = _Wanted(*map(bool, (problem.dx, problem.doffset or problem.dmask, problem.dw, problem.dbias)))
        slabs = layout.bordered_slabs(schedule, config.images) if wanted.dfield or wanted.dw else None

        with _staged_weights(schedule, problem, layout, config, tile) as weights:
            for first, images in layouts.chunks(problem.sizes.batch, config.images):
                tasks, work = config.tasks(layout), layout.work(images) * 2
                workers = worker_count(schedule.target, tasks, work)
                if slabs:
                    schedule.copy(*layout.matched(schedule["x"].narrow(0, first, images), slabs))
                with schedule.scope(), _staged_data(schedule, problem, layout, config, first, images) as (dx, dfield):
                    dy = schedule["dy"].narrow(0, first, images)
                    dy = schedule.staged_input(dy, layout.dtype, layout.activation_order(problem.dy))
                    launch(
                        *(schedule, _backward, tasks, work),
                        dy=layouts.activations(dy),
                        slabs=slabs or dy,
                        field=layouts.staged_field(schedule, first, images, layout.dtype),
                        dslabs=dx,
                        dfield=dfield,
                        weights=weights,
                        tables=layout.tables(schedule, workers, config.positions),
                        buffers=_buffers(schedule, layout, workers, config, weights),
                        division=config._replace(images=images),
                        continues=first > 0,
                        wanted=wanted,
                        counts=layout.counts(config.block_slabs),
                        sampler=layout.sampler,
                        tile=tile,
                    )


def _scratch_if(wanted: object, schedule: Schedule, shape: tuple[int, ...], dtype: str) -> View:
    """What is not wanted takes no memory, but keeps its type, so that one kernel serves every subset."""
    return schedule.scratch(shape if wanted else (0,), dtype)


@contextlib.contextmanager
def _staged_weights(
    schedule: Schedule, problem: DeformConvBackward, layout: Layout, division: Division, tile: Tile
) -> Iterator[_Weights]:
    sizes, columns = layout.sizes, layout.columns(division.block_slabs)
    panels = -(-columns // tile.width)
    pitch, bias_pitch = layout.pitch(panels * tile.width), layout.pitch(layout.outputs)
    shape = (layout.groups, layout.slabs // layout.groups // division.block_slabs, sizes.group_outputs, pitch)

    def matched(name: str, staged: View) -> tuple[View, View]:
        operand = layout.blocked(schedule[name], division.block_slabs)
        return operand, staged.narrow(3, 0, columns).reshape(*operand.spec.shape)

    padded = problem.wants_data and columns % tile.width
    w = (
        schedule.zeros(shape, layout.dtype)
        if padded
        else _scratch_if(problem.wants_data, schedule, shape, layout.dtype)
    )
    if problem.wants_data:
        schedule.copy(*matched("w", w))
    dw = _scratch_if(problem.dw, schedule, (division.weight_copies, *shape), layout.dtype)
    dbias = _scratch_if(problem.dbias, schedule, (division.weight_copies, layout.groups, bias_pitch), layout.dtype)

    yield _Weights(w, dw, dbias, pitch, panels, bias_pitch)

    if problem.dw:
        schedule.copy(*matched("dw", _summed(schedule, dw))[::-1], problem.blend)
    if problem.dbias:
        sums = _summed(schedule, dbias).narrow(1, 0, layout.outputs)
        sums = sums.reshape(layout.groups, sizes.group_outputs, layout.bundle).permute(0, 2, 1)
        schedule.copy(sums, schedule["dbias"].reshape(*sums.spec.shape), problem.blend)


@contextlib.contextmanager
def _staged_data(
    schedule: Schedule, problem: DeformConvBackward, layout: Layout, division: Division, first: int, images: int
) -> Iterator[tuple[View, Field]]:
    """Places for one chunk's dx, doffset and dmask."""
    dslabs = _scratch_if(problem.dx, schedule, (division.replicas, *layout.slabs_shape(images)), layout.dtype)
    copies, places = division.field_copies(layout), []
    with contextlib.ExitStack() as afterwards:
        for name in ("doffset", "dmask"):
            place = dslabs
            if view := schedule.get(name):
                view = view.narrow(0, first, images)
                place = afterwards.enter_context(schedule.staged_output(view, layout.dtype, None, problem.blend))
                if copies > 1:
                    total, place = place, schedule.scratch((copies, *view.spec.shape), layout.dtype)
                    afterwards.callback(_summed, schedule, place, total)
            places.append(place)
        yield dslabs, Field(places[0], places[1], bool(problem.doffset), bool(problem.dmask))
    if problem.dx:
        dx, inside = layout.matched(schedule["dx"].narrow(0, first, images), _summed(schedule, dslabs))
        schedule.copy(inside, dx, problem.blend)


def _summed(schedule: Schedule, copies: View, total: View | None = None) -> View:
    """Sums over the first axis, into `total` or else into the first copy."""
    count, *shape = copies.spec.shape
    total, size = total or copies.restride(shape, copies.spec.strides[1:]), math.prod(shape)
    if count > 1:
        launch(
            schedule,
            _sum,
            -(-size // SUM_CHUNK),
            copies.spec.nbytes,
            total=total,
            copies=copies,
            count=count,
            size=size,
        )
    return total


def _buffers(schedule: Schedule, layout: Layout, workers: int, division: Division, weights: _Weights) -> _Buffers:
    window, rows = layout.sizes.window, division.positions + -division.positions % layout.lanes
    return _Buffers(
        schedule.scratch((workers, rows, weights.pitch), layout.dtype),
        schedule.scratch((workers, rows, weights.bias_pitch), layout.dtype),
        schedule.scratch((workers, window.taps, layout.pitch(division.positions), 2**window.rank), layout.dtype),
        rows,
    )


@simd.routine
def _sum(task, worker, total, copies, count, size):
    stop = simd.minimum((task + 1) * SUM_CHUNK, size)
    for at in range(task * SUM_CHUNK, stop, SUM_LANES):
        sums = load_some(copies, at, stop - at, simd.known(SUM_LANES))
        for copy in range(1, count):
            sums += load_some(copies, copy * size + at, stop - at, simd.known(SUM_LANES))
        store_some(total, at, sums, stop - at, simd.known(SUM_LANES))


@simd.routine
def _backward(
    task,
    worker,
    dy,
    slabs,
    field,
    dslabs,
    dfield,
    weights,
    tables,
    buffers,
    division,
    continues,
    wanted,
    counts,
    sampler,
    tile,
):
    shares = counts.slabs // division.share_slabs
    copy, first_slab = task // shares, task % shares * division.share_slabs
    part, replica = copy // division.replicas, copy % division.replicas
    tiles = (sampler.positions + division.positions - 1) // division.positions
    table = sampling.own_table(tables, worker, sampler)
    own = _Buffers(
        buffers.columns + worker * buffers.rows * weights.pitch,
        buffers.dy + worker * buffers.rows * weights.bias_pitch,
        buffers.dweights + worker * sampler.taps * table.pitch * sampler.CORNERS,
        buffers.rows,
    )

    adds = continues != 0
    for image in range(
        division.images * part // division.image_parts, division.images * (part + 1) // division.image_parts
    ):
        x = slabs + image * counts.slabs * sampler.plane
        dx = dslabs + (replica * division.images + image) * counts.slabs * sampler.plane
        if wanted.dx:
            clear(dx + first_slab * sampler.plane, division.share_slabs * sampler.plane)
        for index in range(tiles * replica // division.replicas, tiles * (replica + 1) // division.replicas):
            first = index * division.positions
            place = _Place(image, first, simd.minimum(division.positions, sampler.positions - first), copy, adds)
            _tile(
                place,
                first_slab,
                dy,
                x,
                field,
                dx,
                dfield,
                weights,
                table,
                own,
                division,
                wanted,
                counts,
                sampler,
                tile,
            )
            adds = True


@simd.routine
def _tile(place, first_slab, dy, x, field, dx, dfield, weights, table, own, division, wanted, counts, sampler, tile):
    count, last_slab = place.positions, first_slab + division.share_slabs
    width, slab_width = tile.VECTORS * tile.LANES, sampler.VECTORS * sampler.WIDTH
    element = tile.LANES if tile.BUNDLED else 1
    blocks, outputs = counts.slabs // counts.block_slabs, counts.outputs // element
    summed_slabs = simd.minimum(counts.offset_slabs, division.share_slabs)  # for one copy of doffset and dmask

    sampling.place_tile(table, place.first, count, sampler)
    for block in range(first_slab // counts.block_slabs, last_slab // counts.block_slabs):
        group, starts_group = block // counts.group_blocks, block % counts.group_blocks == 0
        if starts_group or block * counts.block_slabs == first_slab:
            channels = group_channels(group, 0, counts.outputs, counts, tile.LANES)
            move_tile(
                own.dy, weights.bias_pitch, dy, place.image, place.first, count, channels, tile.LANES, simd.known(0)
            )
        if starts_group and wanted.dbias:
            dbias = weights.dbias + (place.copy * blocks // counts.group_blocks + group) * weights.bias_pitch
            _sum_rows(dbias, own.dy, weights.bias_pitch, count, counts.outputs, place.adds, tile.LANES)
        if wanted.dx | wanted.dfield:
            w = Matrix(weights.w + block * outputs * weights.pitch, width, weights.pitch)
            rows = Matrix(own.dy, weights.bias_pitch, element)
            multiply(own.columns, weights.pitch, rows, w, count, weights.panels, outputs, False, tile)

        for member in range(counts.block_slabs):
            slab = block * counts.block_slabs + member
            offset_group, within = place.image * counts.offset_groups + slab // counts.offset_slabs, slab % summed_slabs
            offsets = field_at(field, offset_group, place.first, sampler)
            columns = Matrix(own.columns + member * slab_width, weights.pitch, counts.block_slabs * slab_width)
            if within == 0:
                sampling.locate(table, offsets, count, sampler)
            at = slab * sampler.plane
            sampling.backtrack(columns, x + at, dx + at, own.dweights, within > 0, table, count, wanted, sampler)
            if wanted.dfield and within == summed_slabs - 1:
                copy = slab % counts.offset_slabs // summed_slabs * division.images * counts.offset_groups
                gradients = field_at(dfield, copy + offset_group, place.first, sampler)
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
