"""Backward-filter with positions in the lanes: each weight is a dot product of a box of dy with a shifted patch of x.

A task sums some weights over one part of the boxes. The parts are added in order afterwards.
"""

import numpy as np

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.direct.boxes import LINE_WORDS
from tapwise.backends.cpu.conv.direct.buffers import Buffers, Channels, own_buffers
from tapwise.backends.cpu.conv.direct.division import ROWS, DirectLayer, Division
from tapwise.backends.cpu.conv.direct.staging import SPAN_WORDS, locate, stage
from tapwise.backends.cpu.conv.epilogue import Epilogue, store_channels
from tapwise.backends.cpu.conv.images import Image
from tapwise.backends.cpu.conv.layer import corner_of
from tapwise.backends.cpu.launch import launch, worker_count
from tapwise.backends.cpu.storage import Table, entries
from tapwise.backends.schedule import Schedule
from tapwise.problems.conv import ConvBackwardFilter


def add_filter(schedule: Schedule, problem: ConvBackwardFilter, division: Division) -> None:
    layer = DirectLayer.of(problem, schedule.target)
    boxes, channels, taps = layer.boxes(division.box), Channels.of(layer, division), layer.sizes.window.taps
    shares = channels.bundles * channels.chunks * channels.strips
    parts = layer.part_count(schedule.target, shares, boxes.count)
    workers = worker_count(schedule.target, parts * shares, layer.work)
    buffers = Buffers.create(schedule, layer, boxes, division, workers, 1)
    # Four outputs are innermost, as they come out of a register tile.
    quads, depth = -(-channels.outputs // ROWS), channels.inputs * taps
    size = channels.groups * quads * depth * ROWS
    partials = schedule.scratch((parts, size), layer.dtype)
    launch(
        *(schedule, _filter, parts * shares, layer.work),
        x=Image.of(layer.x_view(schedule["x"])),
        dy=Image.of(layer.y_view(schedule["dy"])),
        partials=partials,
        part_size=size,
        parts=parts,
        offsets=Table(np.add.outer(np.arange(division.inputs) * buffers.inputs.pitch, boxes.tap_offsets())),
        taps=taps,
        grid=boxes.grid,
        channels=channels,
        buffers=buffers,
        widths=layer.widths,
    )
    launch(
        *(schedule, _sum_parts, channels.groups * quads, partials.spec.nbytes),
        partials=partials,
        parts=parts,
        part_size=size,
        epilogue=Epilogue.create(schedule, layer.w_view(schedule["dw"]).permute(1, 0, 2, 3, 4), blend=problem.blend),
        channels=channels,
        kernel=layer.sizes.window.kernel,
    )


@simd.routine
def _sum_parts(task, worker, partials, parts, part_size, epilogue, channels, kernel):
    """Four outputs of `dw`, which is seen as an image with a sample for each input."""
    QUAD, quads, taps = simd.known(ROWS), (channels.outputs + ROWS - 1) // ROWS, kernel[0] * kernel[1] * kernel[2]
    first, weights = task % quads * ROWS, channels.inputs * taps
    for weight in range(weights):
        total = simd.zeros(partials, QUAD)
        for part in range(parts):
            total += simd.load(partials, part * part_size + (task * weights + weight) * ROWS, QUAD)
        line, output = weight % taps // kernel[2], task // quads * channels.outputs + first
        plane, row, column = line // kernel[1], line % kernel[1], weight % kernel[2]
        store_channels(epilogue, total, weight // taps, output, plane, row, column, channels.outputs - first, QUAD)


@simd.routine
def _filter(task, worker, x, dy, partials, part_size, parts, offsets, taps, grid, channels, buffers, widths):
    shares = channels.bundles * channels.chunks * channels.strips
    part, share = task // shares, task % shares
    first_group = share // channels.strips // channels.chunks * channels.bundle
    first_input = share // channels.strips % channels.chunks * channels.chunk
    first_output = share % channels.strips * channels.strip
    groups = simd.minimum(channels.bundle, channels.groups - first_group)
    inputs = simd.minimum(channels.chunk, channels.inputs - first_input)
    outputs = simd.minimum(channels.strip, channels.outputs - first_output)
    patch, box, spans, box_spans = own_buffers(buffers, worker)
    boxes = grid.counts[0] * grid.counts[1] * grid.counts[2] * grid.counts[3]
    quads, first_box = (channels.outputs + ROWS - 1) // ROWS, boxes * part // parts

    for index in range(first_box, boxes * (part + 1) // parts):
        corner = corner_of(grid, index)
        locate(spans, buffers.inputs, x, corner)
        locate(box_spans, buffers.outputs, dy, corner)
        stage(patch, buffers.inputs, spans, x, first_group * channels.inputs + first_input, groups * inputs, widths)
        stage(
            box, buffers.outputs, box_spans, dy, first_group * channels.outputs + first_output, groups * outputs, widths
        )
        for group in range(groups):
            for output in range(0, outputs, ROWS):
                quad = (first_group + group) * quads + (first_output + output) // ROWS
                _correlate(
                    partials + (part * part_size + (quad * channels.inputs + first_input) * taps * ROWS),
                    box + (group * outputs + output) * buffers.outputs.pitch,
                    outputs - output,
                    patch + group * inputs * buffers.inputs.pitch,
                    entries(offsets),
                    inputs * taps,
                    index > first_box,
                    box_spans,
                    buffers,
                    widths,
                )


@simd.outlined
def _correlate(partials, box, outputs, patch, offsets, depth, adds, spans, buffers, widths):
    """Up to four outputs' weights. `offsets` has the place in the patch of each of `depth` inputs and taps."""
    VECTORS, starts, pitch = widths.VECTORS, entries(buffers.starts), buffers.outputs.pitch
    for first in range(0, depth, VECTORS):
        sources = simd.local(patch, VECTORS)
        for j in simd.unrolled(VECTORS):
            sources[j] = patch + offsets[simd.minimum(first + j, depth - 1)]
        totals = simd.local(simd.zeros(box, ROWS), VECTORS)
        if outputs >= ROWS:
            _dots(totals, box, pitch, outputs, sources, starts, buffers.vectors, simd.known(ROWS), widths)
        elif outputs > 1:
            _dots(totals, box, pitch, outputs, sources, starts, buffers.vectors, simd.known(3), widths)
        else:
            _dots(totals, box, pitch, outputs, sources, starts, buffers.vectors, simd.known(1), widths)
        for j in simd.unrolled(VECTORS):
            if first + j < depth:
                total = totals[j]
                if simd.any_lane(total != total):
                    total = _exact_dots(box, outputs, sources[j], starts, buffers.outputs, spans, widths.LANES)
                at = (first + j) * ROWS
                simd.store(partials, at, total + simd.load(partials, at, ROWS) if adds else total)


@simd.routine
def _dots(totals, box, pitch, outputs, sources, starts, vectors, HEIGHT, widths):
    LANES, VECTORS = widths.LANES, widths.VECTORS
    zero = simd.zeros(box, LANES)
    sums, values, rows = simd.local(zero, HEIGHT, VECTORS), simd.local(zero, VECTORS), simd.local(box, HEIGHT)
    for i in simd.unrolled(HEIGHT):
        rows[i] = box + simd.minimum(i, outputs - 1) * pitch
    for vector in range(vectors):
        for j in simd.unrolled(VECTORS):
            values[j] = simd.load(sources[j], starts[vector], LANES)
        for i in simd.unrolled(HEIGHT):
            gradient = simd.load(rows[i], vector * LANES, LANES)
            for j in simd.unrolled(VECTORS):
                sums[i * VECTORS + j] = simd.fma(gradient, values[j], sums[i * VECTORS + j])
    for j in simd.unrolled(VECTORS):
        column = simd.local(zero, ROWS)
        for i in simd.unrolled(HEIGHT):
            column[i] = sums[i * VECTORS + j]
        totals[j] = simd.totals(column, simd.known(ROWS))


@simd.outlined
def _exact_dots(box, outputs, source, starts, lines, spans, LANES):
    """Leaves out the lanes between rows, where a zero of dy makes NaN of an infinite x that is not in the window."""
    totals = simd.zeros(box, ROWS)
    for output in range(simd.minimum(outputs, ROWS)):
        sums = simd.zeros(box, LANES)
        for index in range(lines.count):
            place, columns = entries(lines.table)[index * LINE_WORDS + 4], spans[index * SPAN_WORDS + 2]
            gradients, values = box + (output * lines.pitch + place), source + (starts[place // LANES] + place % LANES)
            for column in range(0, columns, LANES):
                left = columns - column
                sums = simd.fma(simd.load(gradients, column, LANES, left), simd.load(values, column, LANES, left), sums)
        totals = simd.select(simd.iota(ROWS) == output, simd.total(sums), totals)
    return totals
