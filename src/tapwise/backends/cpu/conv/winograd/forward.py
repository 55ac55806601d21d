"""The forward pass. A thread transforms a block of x, and takes it through one panel of outputs after another.

Where many blocks use the weights, they are transformed once beforehand. Else each block transforms them as it goes,
which is faster than writing four times their size to memory and reading that back.
"""

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.epilogue import Epilogue
from tapwise.backends.cpu.conv.images import Image
from tapwise.backends.cpu.conv.winograd.division import Division, WinogradLayer
from tapwise.backends.cpu.conv.winograd.stacks import Stacks, multiply, stack_at
from tapwise.backends.cpu.conv.winograd.tasks import load_inputs, piece_at, task_at, tiles_of, will_load
from tapwise.backends.cpu.conv.winograd.tiles import Tiled, store_tiles, wish_tiles
from tapwise.backends.cpu.conv.winograd.weights import as_image, load_weights, wish_weights
from tapwise.backends.cpu.conv.winograd.wishes import WISH_BYTES
from tapwise.backends.cpu.launch import launch, worker_count
from tapwise.backends.cpu.storage import stack_bytes
from tapwise.backends.schedule import Schedule, View
from tapwise.problems.conv import Conv


def add_forward(schedule: Schedule, problem: Conv, division: Division, flag: View) -> None:
    layer = WinogradLayer.of(problem, schedule.target)
    channels, window, tasks = layer.channels, layer.sizes.window, layer.tasks(division)
    workers, pieces = worker_count(schedule.target, tasks, layer.work), channels.taps * channels.chunks
    stacks = channels.groups * channels.panels * pieces if division.prepares else workers
    weights = Stacks.create(schedule, layer.dtype, stacks, channels.chunk, channels.panel)
    y, bias, residual = schedule["y"], schedule.get("bias"), schedule.get("residual")
    arguments = {
        "x": Tiled.inputs(schedule["x"], window),
        "w": Image.of(as_image(schedule["w"], problem)),
        "y": Tiled.outputs(y, window),
        "residual": Tiled.outputs(residual or y, window),
        "epilogue": Epilogue.create(schedule, y, bias, residual, problem.activation, problem.blend),
        "flag": flag,
        "stacks": (
            Stacks.create(schedule, layer.dtype, workers * pieces, division.block, channels.chunk),
            weights,
            Stacks.create(schedule, layer.dtype, workers, division.block, channels.panel),
        ),
        "prepared": division.prepares,
        "split": division.split,
        "blocks": layer.blocks(division),
        "channels": channels,
        "tile": layer.tile,
    }
    if division.prepares:  # by the same kernel, so that a layer that needs this compiles nothing more
        launch(schedule, _forward, stacks, weights.start.spec.nbytes, prepares=True, **arguments)
    launch(schedule, _forward, tasks, layer.work, prepares=False, **arguments)


@simd.routine
def _forward(
    index, worker, prepares, x, w, y, residual, epilogue, flag, stacks, prepared, split, blocks, channels, tile
):
    if prepares:
        load_weights(stack_at(stacks[1], index), w, channels, index, tile.LANES)
        return
    task, pieces = task_at(index, split, blocks, channels), channels.taps * channels.chunks
    inputs, sums = stack_at(stacks[0], worker * pieces), stack_at(stacks[2], worker)
    wishes = simd.pointer_to(stack_bytes(WISH_BYTES), "int64")
    wishes[0] = 0
    for block in range(task.block, task.block + task.blocks):
        tiles, coming = tiles_of(blocks, block), tiles_of(blocks, block + 1)
        load_inputs(inputs, x, task, channels, blocks, block, tile.LANES)
        for turn in range(task.panels):
            panel = task.panel + turn
            output = task.group * channels.outputs + panel * channels.panel
            outputs = simd.minimum(channels.panel, channels.outputs - panel * channels.panel)
            for piece in range(pieces):
                stack, tap, channel, count, number = piece_at(
                    inputs, task, channels, block % blocks.planes, panel, piece
                )
                weights = stack_at(stacks[1], number if prepared else worker)
                if not prepared:
                    load_weights(weights, w, channels, number, tile.LANES)
                    wish_weights(wishes, w, channels, number + 1)
                wish_tiles(wishes, y, tiles, piece, pieces, 0, output, outputs)
                if epilogue.has_residual:
                    wish_tiles(wishes, residual, tiles, piece, pieces, 0, output, outputs)
                if will_load(channels, blocks, block + 1, tap):
                    wish_tiles(wishes, x, coming, turn, task.panels, tap, channel, count)
                multiply(sums, stack, stack.row, 1, weights, tiles[1] - tiles[0], count, piece > 0, wishes, tile)
            if not store_tiles(sums, epilogue, y, residual, tiles, output, outputs, tile.LANES):
                flag[0] = 1
