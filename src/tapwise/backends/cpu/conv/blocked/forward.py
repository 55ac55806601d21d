"""The forward pass. A task takes one box and one strip of outputs through each chunk of inputs."""

import math

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.blocked.division import BlockedLayer
from tapwise.backends.cpu.conv.blocked.panels import Factors, Sums, Tiles, multiply
from tapwise.backends.cpu.conv.blocked.patches import (
    Blocks,
    Patches,
    Scratch,
    list_offsets,
    locate,
    own_buffers,
    patch_of,
)
from tapwise.backends.cpu.conv.images import Image
from tapwise.backends.cpu.conv.lookahead import Lookahead, list_lines
from tapwise.backends.cpu.conv.staging import deliver, in_array, packed
from tapwise.backends.cpu.launch import launch, worker_count
from tapwise.backends.schedule import Schedule
from tapwise.problems.conv import Conv


def add_forward(schedule: Schedule, problem: Conv) -> None:
    layer = BlockedLayer.of(problem, schedule.target)
    sizes, block = layer.sizes, layer.forward_block(schedule.target.workers)
    is_real, is_padded = problem.dtype == layer.dtype, max(*sizes.window.before, *sizes.window.after) > 0
    is_near = problem.x.strides[1] == 1 or layer.keeps_rows  # the inputs of a sum lie in few cache lines
    patches = Patches.of(layer, block, schedule["x"], in_place=is_real and is_near and not is_padded)
    (blocks, w), epilogue = Blocks.of(layer, block, patches, schedule["w"]), layer.epilogue(schedule, problem)
    in_place = is_real and epilogue.is_plain and problem.y.strides[1] == 1 and sizes.group_outputs % layer.lanes == 0

    positions, strips = math.prod(block.box), sizes.groups * blocks.counts.outputs
    tasks, (pitch, size) = math.prod(blocks.counts.box) * strips, layer.sums_layout(block, positions)
    workers = worker_count(schedule.target, tasks, layer.work)
    patch = 0 if patches.in_place else layer.patch_size(block)
    launch(
        *(schedule, _forward, tasks, layer.work),
        blocks=blocks,
        patches=patches,
        w=Image.of(w),
        epilogue=epilogue,
        in_place=in_place,
        strips=strips,
        sums=schedule.scratch((0 if in_place else workers, size), layer.dtype),
        layout=(size, pitch),
        scratch=Scratch.claim(schedule, layer, block, patch, block.inputs * sizes.window.taps, positions, workers),
        tiles=Tiles.of(layer),
    )


@simd.routine
def _forward(task, worker, blocks, patches, w, epilogue, in_place, strips, sums, layout, scratch, tiles):
    LANES, (buffer, panel, positions, targets, lines) = tiles.LANES, own_buffers(scratch, worker)
    site, chunks = locate(blocks, patches, task // strips, task % strips, task * 0), blocks.counts.inputs
    y = site.y
    place = packed(sums + worker * layout[0], y.size, layout[1], LANES + 0)
    if in_place:
        place = in_array(epilogue.y, y, panel, LANES)
    count = list_offsets(positions, y.size, patches.steps)
    list_offsets(targets, y.size, (place.sample, place.plane, place.row, place.column))

    for chunk in range(chunks):
        is_last = chunk + 1 == chunks
        coming = locate(blocks, patches, (task + is_last) // strips, (task + is_last) % strips, (chunk + 1) % chunks)
        listed = list_lines(lines, chunk * 0, epilogue.y, y) if is_last & (in_place == 0) else 0
        listed = list_lines(lines, list_lines(lines, listed, patches.x, coming.x), w, coming.w)
        into = Sums(place.start, targets, place.vector, chunk > 0, epilogue.is_plain & is_last)
        factors = Factors(
            patch_of(buffer, patches, site, chunk == 0, LANES), positions, count, site.offsets, site.weights
        )
        multiply(into, factors, w, site.w, panel, epilogue, Lookahead(lines, 0, listed), tiles)
        site = coming
    if not in_place:
        deliver(place.start, place.vector, epilogue, y, LANES)
