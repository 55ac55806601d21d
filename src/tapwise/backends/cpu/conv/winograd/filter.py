"""Backward-filter. A task sums some pieces of the weights over one part of the tiles, a block at a time."""

from tapwise.backends.conv import lifted, oriented
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.winograd import transforms
from tapwise.backends.cpu.conv.winograd.division import Division, Layer
from tapwise.backends.cpu.conv.winograd.stacks import Stacks, multiply, stack_at
from tapwise.backends.cpu.conv.winograd.tiles import Source, load_tiles
from tapwise.backends.cpu.conv.winograd.transforms import POINTS, TAPS
from tapwise.backends.cpu.launch import launch, worker_count
from tapwise.backends.schedule import Schedule, View
from tapwise.problems.conv import ConvBackwardFilter


def add_partials(schedule: Schedule, problem: ConvBackwardFilter, division: Division, flag: View) -> View:
    """Returns the sums, as (part, group, panel, tap of the depth, input, row, column, output)."""
    layer = Layer.of(problem, schedule.target)
    channels, window, width = layer.channels, layer.sizes.window, layer.tile.width
    tasks, held = division.parts * channels.groups * division.shares, -(-channels.pieces // division.shares)
    workers = worker_count(schedule.target, tasks, layer.work)
    shape = division.parts, channels.groups, channels.panels, window.kernel[0], channels.inputs, TAPS, TAPS, width
    partials = schedule.scratch(shape, layer.dtype)
    launch(
        *(schedule, _filter, tasks, layer.work),
        x=Source.inputs(schedule["x"], window),
        dy=Source.gradients(schedule["dy"], window),
        partials=partials,
        flag=flag,
        inputs=Stacks.create(schedule, workers * held, division.block, channels.chunk, layer.dtype),
        gradients=Stacks.create(schedule, workers, division.block, width, layer.dtype),
        sums=Stacks.create(schedule, workers, channels.chunk + -channels.chunk % layer.rows, width, layer.dtype),
        tiling=layer.tiling,
        tiles=layer.tiles,
        channels=channels,
        division=division,
        tile=layer.tile,
    )
    return partials


def add_total(schedule: Schedule, problem: ConvBackwardFilter, partials: View) -> None:
    sizes, (parts, *_, width) = problem.sizes, partials.spec.shape
    size = partials.spec.size // parts
    if parts > 1:
        launch(
            schedule,
            _fold,
            -(-size // 4096),
            partials.spec.nbytes,
            partials=partials,
            parts=parts,
            size=size,
            LANES=Layer.of(problem, schedule.target).tile.LANES,
        )
    dw = lifted(oriented(schedule["dw"], problem), 3)
    dw = dw.reshape(sizes.groups, sizes.group_outputs, *dw.spec.shape[1:])
    sums = partials.narrow(0, 0, 1).reshape(*partials.spec.shape[1:]).permute(0, 1, 6, 3, 2, 4, 5)
    whole, rest = divmod(sizes.group_outputs, width)
    for first, count, used in ((0, whole, width), (whole, 1, rest)):
        if count and used:
            source = sums.narrow(1, first, count).narrow(2, 0, used)
            schedule.copy(source, dw.narrow(1, first * width, count * used).reshape(*source.spec.shape), problem.blend)


@simd.routine
def _fold(task, worker, partials, parts, size, LANES):
    for index in range(task * 4096, simd.minimum(size, (task + 1) * 4096), LANES):
        total = simd.load(partials, index, LANES)
        for part in range(1, parts):
            total += simd.load(partials, part * size + index, LANES)
        simd.store(partials, index, total)


@simd.routine
def _filter(task, worker, x, dy, partials, flag, inputs, gradients, sums, tiling, tiles, channels, division, tile):
    LANES, width = tile.LANES, tile.VECTORS * tile.LANES
    share, owner = task % division.shares, task // division.shares
    part, group = owner // channels.groups, owner % channels.groups
    low, high = channels.pieces * share // division.shares, channels.pieces * (share + 1) // division.shares
    own = worker * ((channels.pieces + division.shares - 1) // division.shares) - low
    start, size = tiles * part // division.parts, tiles * (part + 1) // division.parts - tiles * part // division.parts
    blocks, taps = (size + division.block - 1) // division.block, channels.pieces // channels.chunks
    factors, own_sums, probe = stack_at(gradients, worker), stack_at(sums, worker), simd.zeros(partials, LANES)
    for block in range(blocks):
        first, last = start + size * block // blocks, start + size * (block + 1) // blocks
        for piece in range(low, high):
            tap, channel = piece // channels.chunks, piece % channels.chunks * channels.chunk
            count, stack = simd.minimum(channels.chunk, channels.inputs - channel), stack_at(inputs, own + piece)
            load_tiles(
                stack, x, tiling, first, last, tap, group * channels.inputs + channel, count, transforms.data, LANES
            )
        for panel in range(channels.panels):
            outputs = simd.minimum(width, channels.outputs - panel * width)
            load_tiles(
                factors,
                dy,
                tiling,
                first,
                last,
                0,
                group * channels.outputs + panel * width,
                outputs,
                transforms.gradient,
                LANES,
            )
            for piece in range(low, high):
                tap, channel = piece // channels.chunks, piece % channels.chunks * channels.chunk
                count, stack = simd.minimum(channels.chunk, channels.inputs - channel), stack_at(inputs, own + piece)
                multiply(own_sums, stack, 1, stack.row, factors, count, last - first, False, tile)
                target = (
                    partials
                    + (((owner * channels.panels + panel) * taps + tap) * channels.inputs + channel)
                    * TAPS
                    * TAPS
                    * width
                )
                for i in range(count):
                    for lane in range(0, outputs, LANES):
                        probe += transforms.filter_result(
                            own_sums.start + (i * width + lane),
                            POINTS * sums.matrix,
                            sums.matrix,
                            target + (i * TAPS * TAPS * width + lane),
                            TAPS * width,
                            width,
                            block > 0,
                            LANES,
                        )
    if simd.any_lane(probe != 0):
        flag[0] = 1
