"""The forward pass. A task takes one tile of an image's positions through a range of output channels."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from tapwise.backends.algorithm import REPRODUCIBLE, Solver, Target
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.deform import layout as layouts
from tapwise.backends.cpu.deform.layout import TILE_STEP, Layout, group_channels
from tapwise.backends.cpu.deform.sampler import field_at, gather, locate, own_table, place_tile
from tapwise.backends.cpu.deform.tiles import move_tile
from tapwise.backends.cpu.launch import launch, worker_count
from tapwise.backends.cpu.product import Matrix, Tile, multiply
from tapwise.backends.schedule import Schedule, View
from tapwise.problems.deform import DeformConv

STRIP_OUTPUTS = 512  # channels whose sums a tile holds at once; sampling again for the next strip costs under 2%
TASKS_PER_THREAD = 8  # so that a thread that falls behind delays the call by little


class Config(NamedTuple):
    images: int  # staged at a time
    positions: int  # in a tile, at most


class _Tasks(NamedTuple):
    """Tasks run over (image, part, tile). A part is a range of strips, and a strip some panels of one group."""

    tiles: int
    positions: int
    parts: int
    strips: int
    group_strips: int
    group_panels: int


class _Buffers(NamedTuple):
    """Each thread's columns and sums, with `rows` rows each."""

    columns: Any
    sums: Any
    column_pitch: int
    sum_pitch: int
    rows: int


class Forward(Solver[DeformConv, Config]):
    def configs(self, problem: DeformConv, target: Target) -> Iterable[Config]:
        layout = Layout.create(problem, target)
        return [
            Config(layout.chunk_images(target), layout.tile_positions(layout.block_sizes()[0])),
            Config(1, TILE_STEP),
        ]

    def attributes(self, problem: DeformConv, config: Config) -> frozenset[str]:
        return REPRODUCIBLE

    def schedule(self, problem: DeformConv, config: Config, schedule: Schedule) -> None:
        layout = Layout.create(problem, schedule.target)
        block_slabs, tile = layout.block_sizes()[0], _register_tile(layout)
        weights = _packed_weights(schedule, layout, block_slabs, tile)
        bias = schedule.get("bias")
        bias = bias and schedule.staged_input(bias, layout.dtype)
        slabs = layout.bordered_slabs(schedule, config.images)

        for first, images in layouts.chunks(problem.sizes.batch, config.images):
            tasks = _divide(layout, images, config.positions, tile, schedule.target)
            count, work = images * tasks.parts * tasks.tiles, layout.work(images)
            workers = worker_count(schedule.target, count, work)
            y, order = schedule["y"].narrow(0, first, images), layout.activation_order(problem.y)
            schedule.copy(*layout.matched(schedule["x"].narrow(0, first, images), slabs))
            with schedule.scope(), schedule.staged_output(y, layout.dtype, order, problem.blend) as staged_y:
                launch(
                    *(schedule, _forward, count, work),
                    slabs=slabs,
                    field=layouts.staged_field(schedule, first, images, layout.dtype),
                    weights=weights,
                    bias=bias or weights,
                    has_bias=bias is not None,
                    y=layouts.activations(staged_y),
                    tables=layout.tables(schedule, workers, tasks.positions),
                    buffers=_buffers(schedule, layout, workers, block_slabs, tasks, tile),
                    tasks=tasks,
                    counts=layout.counts(block_slabs),
                    sampler=layout.sampler,
                    tile=tile,
                )


def _register_tile(layout: Layout) -> Tile:
    """Six rows if the outputs fill its panels, else a narrower tile that pads them less."""
    needed, widest = -(-layout.outputs // layout.lanes), layout.isa.registers // 8
    vectors = next(count for count in (widest, 2, 1) if -needed % count <= needed // 4)
    return Tile.fitting(layout.isa, vectors, layout.lanes, layout.bundle > 1)


def _packed_weights(schedule: Schedule, layout: Layout, block_slabs: int, tile: Tile) -> View:
    """(group, block, panel, *kernel, input, output, member of the bundle), the last panel padded with zeros."""
    w = layout.blocked(schedule["w"], block_slabs)
    groups, blocks, outputs, *depth, bundle = w.spec.shape
    width = tile.width // bundle
    whole, rest = divmod(outputs, width)
    allocate = schedule.zeros if rest else schedule.scratch
    packed = allocate((groups, blocks, whole + bool(rest), *depth, width, bundle), layout.dtype)
    places = packed.permute(0, 1, 2, len(depth) + 3, *range(3, len(depth) + 3), len(depth) + 4)
    for first, panels, used in ((0, whole, width), (whole, 1, rest)):
        if panels and used:
            place = places.narrow(2, first, panels).narrow(3, 0, used)
            schedule.copy(w.narrow(2, first * width, panels * used).reshape(*place.spec.shape), place)
    return packed


def _divide(layout: Layout, images: int, most_positions: int, tile: Tile, target: Target) -> _Tasks:
    """Finds tasks for all threads: first among the groups, then in shorter tiles, and last by sampling repeatedly."""
    pixels, workers = layout.sizes.pixels, target.workers
    wanted = -(-TASKS_PER_THREAD * workers // images)  # in an image
    panels = -(-layout.outputs // tile.width)

    tiles = -(-pixels // most_positions)
    tiles = max(tiles, min(-(-workers // (images * layout.groups)), -(-pixels // TILE_STEP)))
    if layout.groups == 1 and images * tiles > workers:
        tiles += -tiles % -(-workers // images)  # an even last round
    step = tile.ROWS.value
    positions = -(-pixels // (tiles * step)) * step
    tiles = -(-pixels // positions)

    idle = workers // (images * tiles * layout.groups)
    group_strips = max(-(-layout.outputs // STRIP_OUTPUTS), min(idle, panels))
    strips = layout.groups * group_strips
    return _Tasks(tiles, positions, min(strips, -(-wanted // tiles)), strips, group_strips, panels)


def _buffers(schedule: Schedule, layout: Layout, workers: int, block_slabs: int, tasks: _Tasks, tile: Tile) -> _Buffers:
    rows = tasks.positions + -tasks.positions % layout.lanes
    strip = -(-tasks.group_panels // tasks.group_strips) * tile.width
    pitches = layout.pitch(layout.columns(block_slabs)), layout.pitch(strip)
    columns, sums = (schedule.scratch((workers, rows, pitch), layout.dtype) for pitch in pitches)
    return _Buffers(columns, sums, *pitches, rows)


@simd.routine
def _forward(task, worker, slabs, field, weights, bias, has_bias, y, tables, buffers, tasks, counts, sampler, tile):
    image, part = task // tasks.tiles // tasks.parts, task // tasks.tiles % tasks.parts
    first = task % tasks.tiles * tasks.positions
    count = simd.minimum(tasks.positions, sampler.positions - first)
    table = own_table(tables, worker, sampler)
    columns = buffers.columns + worker * buffers.rows * buffers.column_pitch
    sums = buffers.sums + worker * buffers.rows * buffers.sum_pitch
    width, slab_width = tile.VECTORS * tile.LANES, sampler.channels
    depth = sampler.taps * counts.block_slabs * slab_width // counts.bundle

    place_tile(table, first, count, sampler)
    located = -1
    for strip in range(tasks.strips * part // tasks.parts, tasks.strips * (part + 1) // tasks.parts):
        group, index = strip // tasks.group_strips, strip % tasks.group_strips
        panel = tasks.group_panels * index // tasks.group_strips
        panels = tasks.group_panels * (index + 1) // tasks.group_strips - panel
        used = simd.minimum(panels * width, counts.outputs - panel * width)
        channels = group_channels(group, panel * width, used, counts, tile.LANES)
        if has_bias:
            _fill_with_bias(sums, buffers.sum_pitch, count, panels * width, bias, channels, tile.LANES)

        for number in range(counts.group_blocks):
            block = group * counts.group_blocks + number
            for member in range(counts.block_slabs):
                slab = block * counts.block_slabs + member
                if slab // counts.offset_slabs != located:
                    located = slab // counts.offset_slabs
                    offsets = field_at(field, image * counts.offset_groups + located, first, sampler)
                    locate(table, offsets, count, sampler)
                samples = Matrix(columns + member * slab_width, buffers.column_pitch, counts.block_slabs * slab_width)
                gather(samples, slabs + (image * counts.slabs + slab) * sampler.plane, table, count, sampler)
            a = Matrix(columns, buffers.column_pitch, tile.LANES if tile.BUNDLED else 1)
            b = Matrix(weights + (block * tasks.group_panels + panel) * depth * width, depth * width, width)
            multiply(sums, buffers.sum_pitch, a, b, count, panels, depth, has_bias + number > 0, tile)
        move_tile(sums, buffers.sum_pitch, y, image, first, count, channels, tile.LANES, simd.known(1))


@simd.routine
def _fill_with_bias(sums, pitch, rows, width, bias, channels, LANES):
    for column in range(width):
        channel = channels.first + column // LANES * channels.per_vector + column % LANES * channels.per_lane
        sums[column] = bias[channel] if column < channels.columns else 0
    for row in range(1, rows):
        for column in range(0, width, LANES):
            simd.store(sums, row * pitch + column, simd.load(sums, column, LANES))
