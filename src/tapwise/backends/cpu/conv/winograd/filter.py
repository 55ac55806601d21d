"""Backward-filter. A thread multiplies a block of x by one panel of dy after another, summing over the tiles.

Each product is transformed at once and added to totals, which are a quarter of its size. So rounding errors are
magnified over one block only. Where several tasks have parts of a total, a second run adds those in order.
"""

from typing import Any, NamedTuple

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.epilogue import Epilogue, add_bias_gradient
from tapwise.backends.cpu.conv.winograd.division import Division, WinogradLayer
from tapwise.backends.cpu.conv.winograd.flag import only_if
from tapwise.backends.cpu.conv.winograd.stacks import Stacks, multiply, stack_at
from tapwise.backends.cpu.conv.winograd.tasks import load_inputs, piece_at, task_at, tiles_of, will_load
from tapwise.backends.cpu.conv.winograd.tiles import Tiled, load_tiles, wish_tiles
from tapwise.backends.cpu.conv.winograd.weights import SQUARE, add_gradients, as_image, store_gradients, wish_weights
from tapwise.backends.cpu.conv.winograd.wishes import WISH_BYTES, wish
from tapwise.backends.cpu.launch import launch, worker_count
from tapwise.backends.cpu.storage import stack_bytes
from tapwise.backends.schedule import Schedule, View
from tapwise.problems.conv import ConvBackwardFilter


class _Totals(NamedTuple):
    """One for each part and each stack of weights, if they must outlive a block. Else one for each thread."""

    start: Any
    size: int
    stacks: int
    last: bool
    stored_early: bool  # by the task that sums them


def add_filter(schedule: Schedule, problem: ConvBackwardFilter, division: Division, flag: View) -> None:
    layer = WinogradLayer.of(problem, schedule.target)
    channels, window, split, blocks = layer.channels, layer.sizes.window, division.split, layer.blocks(division)
    workers = worker_count(schedule.target, layer.tasks(division), layer.work)
    pieces = channels.taps * -(-channels.chunks // split.chunks)
    stacks, size = (
        channels.groups * channels.panels * channels.taps * channels.chunks,
        channels.chunk * SQUARE * channels.panel,
    )
    early = split.blocks == 1 and not problem.blend.existing  # what is blended into must survive a failed attempt
    last = blocks.total > 1 or not early
    totals = schedule.scratch(((split.blocks * stacks if last else workers) + 1, size), layer.dtype)  # `drain` reads on
    arguments = {
        "x": Tiled.inputs(schedule["x"], window),
        "dy": Tiled.outputs(schedule["dy"], window),
        "epilogue": Epilogue.create(schedule, as_image(schedule["dw"], problem), blend=problem.blend),
        "flag": flag,
        "totals": _Totals(totals, size, stacks, last, early),
        "stacks": (
            Stacks.create(schedule, layer.dtype, workers * pieces, division.block, channels.chunk),
            Stacks.create(schedule, layer.dtype, workers, division.block, channels.panel),
            Stacks.create(schedule, layer.dtype, workers, layer.padded(channels.chunk), channels.panel),
        ),
        "pieces": pieces,
        "split": split,
        "blocks": blocks,
        "channels": channels,
        "tile": layer.tile,
    }
    launch(schedule, _filter, layer.tasks(division), layer.work, folds=False, **arguments)
    with only_if(schedule, flag, raised=False):
        if not early:
            launch(schedule, _filter, stacks, totals.spec.nbytes, folds=True, **arguments)
        add_bias_gradient(schedule, problem)


@simd.routine
def _filter(index, worker, folds, x, dy, epilogue, flag, totals, stacks, pieces, split, blocks, channels, tile):
    if folds:
        _fold(totals.start + index * totals.size, totals, split.blocks, tile.LANES)
        store_gradients(totals.start + index * totals.size, epilogue, channels, index, tile.LANES)
        return
    task, inputs = task_at(index, split, blocks, channels), stack_at(stacks[0], worker * pieces)
    gradients, sums = stack_at(stacks[1], worker), stack_at(stacks[2], worker)
    wishes = simd.pointer_to(stack_bytes(WISH_BYTES), "int64")
    wishes[0], pieces = 0, channels.taps * task.chunks
    for block in range(task.block, task.block + task.blocks):
        tiles, coming = tiles_of(blocks, block), tiles_of(blocks, block + 1)
        stores = totals.stored_early & (block + 1 == blocks.total)
        load_inputs(inputs, x, task, channels, blocks, block, tile.LANES)
        for turn in range(task.panels):
            panel, is_last = task.panel + turn, turn + 1 == task.panels
            output = task.group * channels.outputs + panel * channels.panel
            outputs = simd.minimum(channels.panel, channels.outputs - panel * channels.panel)
            load_tiles(gradients, dy, tiles, 0, output, outputs, tile.LANES)
            next_output = output + (-turn if is_last else 1) * channels.panel
            for piece in range(pieces):
                stack, tap, channel, count, number = piece_at(
                    inputs, task, channels, block % blocks.planes, panel, piece
                )
                own = totals.start + (task.part * totals.stacks + number if totals.last else worker) * totals.size
                wish(wishes, own, 1, 0, 1, totals.size, totals.size, 1)
                if stores:
                    wish_weights(wishes, epilogue.y, channels, number)
                wish_tiles(wishes, dy, coming if is_last else tiles, piece, pieces, 0, next_output, channels.panel)
                if will_load(channels, blocks, block + 1, tap):
                    wish_tiles(wishes, x, coming, turn, task.panels, tap, channel, count)
                multiply(sums, stack, 1, stack.row, gradients, count, tiles[1] - tiles[0], False, wishes, tile)
                if not add_gradients(own, sums, count, outputs, block > task.block, tile.LANES):
                    flag[0] = 1
                if stores:
                    store_gradients(own, epilogue, channels, number, tile.LANES)


@simd.routine
def _fold(first, totals, parts, LANES):
    for part in range(1, parts):
        other = first + part * totals.stacks * totals.size
        for i in range(0, totals.size, LANES):
            simd.store(first, i, simd.load(first, i, LANES) + simd.load(other, i, LANES))
