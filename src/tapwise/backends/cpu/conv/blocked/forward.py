"""The forward pass. A task takes one box and one strip of outputs through each chunk of inputs."""

import math

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.blocked.division import BlockedLayer
from tapwise.backends.cpu.conv.blocked.panels import Factors, Sums, Tiles, multiply
from tapwise.backends.cpu.conv.blocked.patches import (
    Patches,
    Scratch,
    Weights,
    box_of,
    list_offsets,
    list_positions,
    patch_of,
    strip_of,
    weights_of,
)
from tapwise.backends.cpu.conv.images import Image
from tapwise.backends.cpu.conv.staging import Region, deliver, in_array, packed
from tapwise.backends.cpu.launch import launch, worker_count
from tapwise.backends.schedule import Schedule
from tapwise.problems.conv import Conv


def add_forward(schedule: Schedule, problem: Conv) -> None:
    layer = BlockedLayer.of(problem, schedule.target)
    sizes, block, epilogue = (
        layer.sizes,
        layer.forward_block(schedule.target.workers),
        layer.epilogue(schedule, problem),
    )
    is_real, is_padded = problem.dtype == layer.dtype, max(*sizes.window.before, *sizes.window.after) > 0
    patches = Patches.of(layer, block, schedule["x"], in_place=is_real and problem.x.strides[1] == 1 and not is_padded)
    w, weights = Weights.of(layer, patches, schedule["w"])
    in_place = is_real and epilogue.is_plain and problem.y.strides[1] == 1 and sizes.group_outputs % layer.lanes == 0

    positions, strips = math.prod(block.box), sizes.groups * patches.counts.outputs
    tasks, (pitch, size) = math.prod(patches.counts.box) * strips, layer.sums_layout(block, positions)
    workers = worker_count(schedule.target, tasks, layer.work)
    depth = block.inputs * sizes.window.taps
    launch(
        *(schedule, _forward, tasks, layer.work),
        patches=patches,
        w=Image.of(w),
        weights=weights,
        epilogue=epilogue,
        in_place=in_place,
        strips=strips,
        sums=schedule.scratch((0 if in_place else workers, size), layer.dtype),
        layout=(size, pitch),
        scratch=Scratch.claim(schedule, layer, patches, workers, depth, positions),
        tiles=Tiles.of(layer),
    )


@simd.routine
def _forward(task, worker, patches, w, weights, epilogue, in_place, strips, sums, layout, scratch, tiles):
    LANES, own = tiles.wide.LANES, scratch.start + worker * scratch.size
    (corner, size), (group, output, outputs) = box_of(patches, task // strips), strip_of(patches, task % strips)
    region = Region(output, outputs, corner, size)
    buffer = packed(sums + worker * layout[0], size, layout[1], LANES + 0)
    place = in_array(epilogue.y, region, own, LANES) if in_place else buffer
    positions = simd.pointer_to(own + scratch.positions, "int64")
    targets = simd.pointer_to(own + scratch.targets, "int64")
    count = list_positions(positions, patches, size)
    list_offsets(targets, size, (place.sample, place.plane, place.row, place.column))

    total, taps = patches.whole.inputs, weights.kernel[0] * weights.kernel[1] * weights.kernel[2]
    for first in range(0, total, patches.block.inputs):
        inputs = simd.minimum(patches.block.inputs, total - first)
        patch = patch_of(own + scratch.patch, patches, corner, size, group * total + first, inputs, first == 0, LANES)
        chunk, offsets = weights_of(weights, patches, output, outputs, first, inputs)
        into = Sums(place.start, targets, place.vector, first > 0, epilogue.is_plain & (first + inputs == total))
        factors = Factors(patch, positions, count, offsets, inputs * taps)
        multiply(into, factors, w, chunk, own + scratch.panel, epilogue, tiles)
    if not in_place:
        deliver(place.start, place.vector, epilogue, region, LANES)
