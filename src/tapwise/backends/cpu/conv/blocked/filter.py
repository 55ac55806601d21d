"""Backward-filter. A share is one chunk of inputs by one strip of outputs, and a task sums it over a part of the boxes.

With several parts, the kernel runs a second time, over no boxes, to add them up in order.
"""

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
from tapwise.backends.cpu.conv.epilogue import Epilogue
from tapwise.backends.cpu.conv.images import Image
from tapwise.backends.cpu.conv.lookahead import Lookahead, list_lines
from tapwise.backends.cpu.conv.staging import deliver
from tapwise.backends.cpu.launch import launch, worker_count
from tapwise.backends.schedule import Schedule
from tapwise.problems.conv import ConvBackwardFilter


def add_filter(schedule: Schedule, problem: ConvBackwardFilter) -> None:
    layer = BlockedLayer.of(problem, schedule.target)
    block = layer.filter_block(schedule.target.workers)
    patches = Patches.of(layer, block, schedule["x"], in_place=False)
    blocks, dw = Blocks.of(layer, block, patches, schedule["dw"])
    boxes, shares = math.prod(blocks.counts.box), layer.sizes.groups * math.prod(blocks.counts[4:])
    parts, rows = layer.part_count(schedule.target, shares, boxes), block.inputs * layer.sizes.window.taps
    workers = worker_count(schedule.target, shares * parts, layer.work)
    pitch, size = layer.sums_layout(block, rows)
    # One part's sums need not outlive their task, so a thread reuses its memory.
    partials = schedule.scratch((shares * parts if parts > 1 else workers, size), layer.dtype)
    arguments = {
        "patches": patches,
        "dy": Image.of(layer.y_view(schedule["dy"])),
        "blocks": blocks,
        "epilogue": Epilogue.create(schedule, dw, blend=problem.blend),
        "partials": partials,
        "layout": (shares, parts, size, pitch),
        "scratch": Scratch.claim(schedule, layer, block, layer.patch_size(block), math.prod(block.box), rows, workers),
        "tiles": Tiles.of(layer),
    }
    launch(schedule, _filter, shares * parts, layer.work, boxes=boxes, **arguments)
    if parts > 1:
        launch(schedule, _filter, shares, min(layer.work, partials.spec.nbytes), boxes=0, **arguments)


@simd.routine
def _filter(task, worker, patches, dy, blocks, epilogue, partials, layout, scratch, tiles, boxes):
    LANES, (buffer, panel, positions, targets, lines) = tiles.LANES, own_buffers(scratch, worker)
    shares, parts, size, pitch = layout
    first, stop = boxes * (task // shares) // parts, boxes * (task // shares + 1) // parts
    sums, chunks = partials + (task if parts > 1 else worker) * size, blocks.counts.inputs
    site = locate(blocks, patches, first, task % shares // chunks, task % chunks)
    w = site.w
    list_offsets(targets, (1, 1, 1, site.weights), (0, 0, 0, LANES + 0))

    for box in range(first, stop):
        share = (task + (box + 1 == stop)) % shares  # this thread is likely to run the next task too
        coming = locate(blocks, patches, box + 1 if box + 1 < stop else first, share // chunks, share % chunks)
        listed = list_lines(lines, list_lines(lines, box * 0, patches.x, coming.x), dy, coming.y)
        count = list_offsets(positions, site.y.size, patches.steps)
        factors = Factors(patch_of(buffer, patches, site, True, LANES), site.offsets, site.weights, positions, count)
        into = Sums(sums, targets, pitch, box > first, False)
        multiply(into, factors, dy, site.y, panel, epilogue, Lookahead(lines, 0, listed), tiles)
        site = coming
    if boxes == 0:
        for other in range(1, parts):
            for at in range(0, size, LANES):
                simd.store(sums, at, simd.load(sums, at, LANES) + simd.load(sums, other * shares * size + at, LANES))
    if (boxes == 0) | (parts == 1):
        deliver(sums, pitch, epilogue, w, LANES)
