"""The backward pass, for any subset of the gradients: staging for its kernel, and the sums of its copies."""

import contextlib
import math
from collections.abc import Iterable, Iterator

from tapwise.backends.algorithm import DETERMINISTIC, Solver, Target
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.deform import layout as layouts
from tapwise.backends.cpu.deform.division import Division, divisions
from tapwise.backends.cpu.deform.gradients import Buffers, Data, Wanted, Weights, backward
from tapwise.backends.cpu.deform.layout import Layout
from tapwise.backends.cpu.deform.sampler import Field
from tapwise.backends.cpu.deform.tiles import load_some, store_some
from tapwise.backends.cpu.launch import launch, worker_count
from tapwise.backends.cpu.product import Tile
from tapwise.backends.schedule import Schedule, View
from tapwise.problems.deform import DeformConvBackward

TILE_VECTORS = 3  # divides the columns of a 3×3 kernel
TILE_DEPTH = 144  # rows of these panels straddle two cache lines; twice the depth measured 7% slower
SUM_CHUNK = 1 << 14  # elements that one task sums
SUM_LANES = 16


class Backward(Solver[DeformConvBackward, Division]):
    def configs(self, problem: DeformConvBackward, target: Target) -> Iterable[Division]:
        return divisions(problem, Layout.create(problem, target), target)

    def attributes(self, problem: DeformConvBackward, config: Division) -> frozenset[str]:
        return frozenset({DETERMINISTIC})

    def schedule(self, problem: DeformConvBackward, config: Division, schedule: Schedule) -> None:
        layout = Layout.create(problem, schedule.target)
        tile = Tile.fitting(layout.isa, TILE_VECTORS, layout.lanes, layout.bundle > 1)._replace(depth=TILE_DEPTH)
        wanted = Wanted(*map(bool, (problem.dx, problem.doffset or problem.dmask, problem.dw, problem.dbias)))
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
                    field = layouts.staged_field(schedule, first, images, layout.dtype)
                    launch(
                        *(schedule, backward, tasks, work),
                        data=Data(layouts.activations(dy), slabs or dy, field, dx, dfield),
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
) -> Iterator[Weights]:
    sizes, columns = layout.sizes, layout.columns(division.block_slabs)
    panels = -(-columns // tile.width)
    pitch, bias_pitch = layout.pitch(panels * tile.width), layout.pitch(layout.outputs)
    shape = (layout.groups, layout.slabs // layout.groups // division.block_slabs, sizes.group_outputs, pitch)

    def matched(name: str, staged: View) -> tuple[View, View]:
        operand = layout.blocked(schedule[name], division.block_slabs)
        return operand, staged.narrow(3, 0, columns).reshape(*operand.spec.shape)

    if problem.wants_data:
        w = (schedule.zeros if columns % tile.width else schedule.scratch)(shape, layout.dtype)
        schedule.copy(*matched("w", w))
    else:
        w = _scratch_if(False, schedule, shape, layout.dtype)
    dw = _scratch_if(problem.dw, schedule, (division.weight_copies, *shape), layout.dtype)
    dbias = _scratch_if(problem.dbias, schedule, (division.weight_copies, layout.groups, bias_pitch), layout.dtype)

    yield Weights(w, dw, dbias, pitch, panels, bias_pitch)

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
        tasks = -(-size // SUM_CHUNK)
        launch(schedule, _sum, tasks, copies.spec.nbytes, total=total, copies=copies, count=count, size=size)
    return total


def _buffers(schedule: Schedule, layout: Layout, workers: int, division: Division, weights: Weights) -> Buffers:
    window, rows = layout.sizes.window, division.positions + -division.positions % layout.lanes
    return Buffers(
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
