"""Backward-filter. A share is one chunk of inputs by one strip of outputs, and a task sums it over a part of the boxes.

With several parts, the kernel runs a second time, over no boxes, to add them up in order.
"""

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
from tapwise.backends.cpu.conv.epilogue import Epilogue
from tapwise.backends.cpu.conv.images import Image
from tapwise.backends.cpu.conv.staging import Region, deliver
from tapwise.backends.cpu.launch import launch, worker_count
from tapwise.backends.schedule import Schedule
from tapwise.problems.conv import ConvBackwardFilter


def add_filter(schedule: Schedule, problem: ConvBackwardFilter) -> None:
    layer = BlockedLayer.of(problem, schedule.target)
    block = layer.filter_block(schedule.target.workers)
    patches = Patches.of(layer, block, schedule["x"], in_place=False)
    dw, weights = Weights.of(layer, patches, schedule["dw"])
    boxes, shares = math.prod(patches.counts.box), layer.sizes.groups * math.prod(patches.counts[4:])
    parts, rows = layer.part_count(schedule.target, shares, boxes), block.inputs * layer.sizes.window.taps
    workers = worker_count(schedule.target, shares * parts, layer.work)
    pitch, size = layer.sums_layout(block, rows)
    # One part's sums need not outlive their task, so a thread reuses its memory.
    partials = schedule.scratch((shares * parts if parts > 1 else workers, size), layer.dtype)
    arguments = {
        "patches": patches,
        "dy": Image.of(layer.y_view(schedule["dy"])),
        "weights": weights,
        "epilogue": Epilogue.create(schedule, dw, blend=problem.blend),
        "partials": partials,
        "layout": (shares, parts, size, pitch),
        "scratch": Scratch.claim(schedule, layer, patches, workers, math.prod(block.box), rows),
        "tiles": Tiles.of(layer),
    }
    launch(schedule, _filter, shares * parts, layer.work, boxes=boxes, **arguments)
    if parts > 1:
        launch(schedule, _filter, shares, min(layer.work, partials.spec.nbytes), boxes=0, **arguments)


@simd.routine
def _filter(task, worker, patches, dy, weights, epilogue, partials, layout, scratch, tiles, boxes):
    LANES, own, (shares, parts, size, pitch) = tiles.wide.LANES, scratch.start + worker * scratch.size, layout
    part, share = task // shares, task % shares
    group, output, outputs = strip_of(patches, share // patches.counts.inputs)
    first = share % patches.counts.inputs * patches.block.inputs
    inputs = simd.minimum(patches.block.inputs, patches.whole.inputs - first)
    chunk, offsets = weights_of(weights, patches, output, outputs, first, inputs)
    positions = simd.pointer_to(own + scratch.positions, "int64")
    targets = simd.pointer_to(own + scratch.targets, "int64")
    rows = inputs * weights.kernel[0] * weights.kernel[1] * weights.kernel[2]
    list_offsets(targets, (1, 1, 1, rows), (0, 0, 0, LANES + 0))
    sums, first_box = partials + (task if parts > 1 else worker) * size, boxes * part // parts

    for box in range(first_box, boxes * (part + 1) // parts):
        corner, extent = box_of(patches, box)
        channel = group * patches.whole.inputs + first
        patch = patch_of(own + scratch.patch, patches, corner, extent, channel, inputs, True, LANES)
        factors = Factors(patch, offsets, rows, positions, list_positions(positions, patches, extent))
        region = Region(output, outputs, corner, extent)
        multiply(
            Sums(sums, targets, pitch, box > first_box, False),
            factors,
            dy,
            region,
            own + scratch.panel,
            epilogue,
            tiles,
        )
    if boxes == 0:
        for other in range(1, parts):
            for at in range(0, size, LANES):
                simd.store(sums, at, simd.load(sums, at, LANES) + simd.load(sums, other * shares * size + at, LANES))
    if (boxes == 0) | (parts == 1):
        deliver(sums, pitch, epilogue, chunk, LANES)
