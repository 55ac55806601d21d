"""The forward pass. A task transforms a block of tiles, and takes it through some panels of a group's outputs."""

from tapwise.backends.conv import oriented
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.epilogue import Epilogue
from tapwise.backends.cpu.conv.images import Image, at
from tapwise.backends.cpu.conv.winograd import transforms
from tapwise.backends.cpu.conv.winograd.division import Division, Layer
from tapwise.backends.cpu.conv.winograd.lines import gather
from tapwise.backends.cpu.conv.winograd.stacks import Stacks, multiply, stack_at
from tapwise.backends.cpu.conv.winograd.tiles import Source, load_tiles, store_tiles
from tapwise.backends.cpu.conv.winograd.transforms import POINTS, TAPS
from tapwise.backends.cpu.launch import launch, worker_count
from tapwise.backends.cpu.storage import CACHE_LINE, stack_bytes
from tapwise.backends.schedule import Schedule, View
from tapwise.problems.conv import Conv

_SQUARE = TAPS * TAPS
_BATCH = 16  # input channels whose weights are gathered together
_BUFFER_BYTES = _BATCH * _SQUARE * CACHE_LINE


def add_forward(schedule: Schedule, problem: Conv, division: Division, flag: View) -> None:
    layer = Layer.of(problem, schedule.target)
    channels, width = layer.channels, layer.tile.width
    blocks = -(-layer.tiles // division.block)
    tasks, stacks = channels.groups * blocks * division.shares, channels.groups * channels.panels * channels.pieces
    workers = worker_count(schedule.target, tasks, layer.work)
    y, bias, residual = schedule["y"], schedule.get("bias"), schedule.get("residual")
    arguments = {
        "x": Source.inputs(schedule["x"], layer.sizes.window),
        "w": Image.of(oriented(schedule["w"], problem)),
        "epilogue": Epilogue.create(schedule, y, bias, residual, problem.activation, problem.blend),
        "flag": flag,
        "inputs": Stacks.create(schedule, workers * channels.pieces, division.block, channels.chunk, layer.dtype),
        "weights": Stacks.create(schedule, stacks if division.parts else workers, channels.chunk, width, layer.dtype),
        "sums": Stacks.create(schedule, workers, division.block + -division.block % layer.rows, width, layer.dtype),
        "tiling": layer.tiling,
        "tiles": layer.tiles,
        "channels": channels,
        "division": division,
        "tile": layer.tile,
    }
    if division.parts:
        launch(schedule, _forward, stacks, 36 * problem.w.nbytes // 9, prepares=True, **arguments)
    launch(schedule, _forward, tasks, layer.work, prepares=False, **arguments)


@simd.routine
def _forward(
    task, worker, prepares, x, w, epilogue, flag, inputs, weights, sums, tiling, tiles, channels, division, tile
):
    if prepares:
        _load_weights(stack_at(weights, task), w, channels, task, tile)
        return
    blocks, width = (tiles + division.block - 1) // division.block, tile.VECTORS * tile.LANES
    share, first, group = (
        task % division.shares,
        task // division.shares % blocks * division.block,
        task // division.shares // blocks,
    )
    last, own_sums = simd.minimum(first + division.block, tiles), stack_at(sums, worker)
    for piece in range(channels.pieces):
        tap, channel = piece // channels.chunks, piece % channels.chunks * channels.chunk
        count, stack = (
            simd.minimum(channels.chunk, channels.inputs - channel),
            stack_at(inputs, worker * channels.pieces + piece),
        )
        load_tiles(
            stack, x, tiling, first, last, tap, group * channels.inputs + channel, count, transforms.data, tile.LANES
        )
    for panel in range(channels.panels * share // division.shares, channels.panels * (share + 1) // division.shares):
        for piece in range(channels.pieces):
            index = (group * channels.panels + panel) * channels.pieces + piece
            factors = stack_at(weights, index if division.parts else worker)
            if not division.parts:
                _load_weights(factors, w, channels, index, tile)
            count = simd.minimum(channels.chunk, channels.inputs - piece % channels.chunks * channels.chunk)
            stack = stack_at(inputs, worker * channels.pieces + piece)
            multiply(own_sums, stack, stack.row, 1, factors, last - first, count, piece > 0, tile)
        count = simd.minimum(width, channels.outputs - panel * width)
        if not store_tiles(
            own_sums, epilogue, tiling, first, last, group * channels.outputs + panel * width, count, tile.LANES
        ):
            flag[0] = 1


@simd.outlined
def _load_weights(stack, w, channels, index, tile):
    """Transforms the weights of one piece and one panel. `index` runs over (group, panel, piece)."""
    LANES, buffer = tile.LANES, simd.pointer_to(stack_bytes(_BUFFER_BYTES), stack.start)
    panel, piece = index // channels.pieces, index % channels.pieces
    group, output = panel // channels.panels, panel % channels.panels * stack.row
    tap, channel = piece // channels.chunks, piece % channels.chunks * channels.chunk
    inputs = simd.minimum(channels.chunk, channels.inputs - channel)
    for first in range(0, inputs, _BATCH):
        count = simd.minimum(_BATCH, inputs - first)
        for lane in range(0, stack.row, LANES):
            lanes, ahead = channels.outputs - output - lane, _BATCH * w.channel
            start = at(
                w,
                group * channels.outputs + simd.minimum(output + lane, channels.outputs - 1),
                channel + first,
                tap,
                0,
                0,
            )
            if (w.column == 1) & (w.row == TAPS) & (w.channel == _SQUARE):
                gather(buffer, LANES, start, 1, count * _SQUARE, w.sample, lanes, ahead, LANES)
            elif (w.column * w.column == 1) & (w.row == TAPS * w.column):
                for i in range(count):
                    gather(
                        buffer + i * _SQUARE * LANES,
                        LANES,
                        start + i * w.channel,
                        w.column,
                        _SQUARE,
                        w.sample,
                        lanes,
                        ahead,
                        LANES,
                    )
            else:
                for i in range(_SQUARE):
                    line = start + (i // TAPS * w.row + i % TAPS * w.column)
                    gather(buffer + i * LANES, _SQUARE * LANES, line, w.channel, count, w.sample, lanes, ahead, LANES)
            for i in range(count):
                square, target = buffer + i * _SQUARE * LANES, stack.start + ((first + i) * stack.row + lane)
                transforms.weights(
                    square, TAPS * LANES, LANES, target, POINTS * stack.matrix, stack.matrix, False, LANES
                )
