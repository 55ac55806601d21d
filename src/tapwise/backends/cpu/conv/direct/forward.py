"""The forward pass with positions in the lanes. A task takes one box through some groups, or some outputs of one."""

from typing import Any, NamedTuple

import numpy as np

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.direct.boxes import Boxes
from tapwise.backends.cpu.conv.direct.buffers import Buffers, Channels, own_buffers
from tapwise.backends.cpu.conv.direct.division import ROWS, DirectLayer, Division
from tapwise.backends.cpu.conv.direct.staging import drain, locate, stage
from tapwise.backends.cpu.conv.images import Image
from tapwise.backends.cpu.conv.layer import corner_of
from tapwise.backends.cpu.launch import launch, worker_count
from tapwise.backends.cpu.storage import Table, entries
from tapwise.backends.schedule import Schedule, View
from tapwise.problems.conv import Conv


class _Weights(NamedTuple):
    """`steps` pairs each weight of a block of inputs with its offset in a patch. A shorter last block has its own."""

    start: Any
    output: int
    input: int
    taps: int
    block: int
    steps: Table
    last_steps: Table


def add_forward(schedule: Schedule, problem: Conv, division: Division) -> None:
    layer = DirectLayer.of(problem, schedule.target)
    boxes, channels = layer.boxes(division.box), Channels.of(layer, division)
    tasks = boxes.count * channels.bundles * channels.strips
    w = layer.w_view(schedule["w"])
    if w.spec.dtype != layer.dtype:
        w = schedule.staged_input(w, layer.dtype, w.spec.image_order)
    workers = worker_count(schedule.target, tasks, layer.work)
    buffers = Buffers.create(schedule, layer, boxes, division, workers, layer.vectors)
    launch(
        *(schedule, _forward, tasks, layer.work),
        x=Image.of(layer.x_view(schedule["x"])),
        weights=_weights(w, layer, boxes, buffers.inputs.pitch),
        epilogue=layer.epilogue(schedule, problem),
        grid=boxes.grid,
        channels=channels,
        buffers=buffers,
        widths=layer.widths,
    )


def _weights(w: View, layer: DirectLayer, boxes: Boxes, pitch: int) -> _Weights:
    (output, channel, *strides), window, block = w.spec.strides, layer.sizes.window, layer.block
    taps = np.tensordot(strides, np.indices(window.kernel), 1).ravel()

    def steps(inputs: int) -> Table:
        in_weights = np.add.outer(np.arange(inputs) * channel, taps).ravel()
        in_patch = np.add.outer(np.arange(inputs) * pitch, boxes.tap_offsets()).ravel()
        return Table(np.stack([in_weights, in_patch], axis=1)[np.argsort(in_weights, kind="stable")])

    return _Weights(w, output, channel, window.taps, block, steps(block), steps(layer.sizes.group_inputs % block))


@simd.routine
def _forward(task, worker, x, weights, epilogue, grid, channels, buffers, widths):
    shares = channels.bundles * channels.strips
    corner, share = corner_of(grid, task // shares), task % shares
    first_group, first_output = share // channels.strips * channels.bundle, share % channels.strips * channels.strip
    groups = simd.minimum(channels.bundle, channels.groups - first_group)
    outputs = simd.minimum(channels.strip, channels.outputs - first_output)
    first_output += first_group * channels.outputs
    patch, sums, spans, output_spans = own_buffers(buffers, worker)

    locate(spans, buffers.inputs, x, corner)
    for chunk in range(0, channels.inputs, channels.chunk):
        inputs = simd.minimum(channels.chunk, channels.inputs - chunk)
        stage(patch, buffers.inputs, spans, x, first_group * channels.inputs + chunk, groups * inputs, widths)
        for group in range(groups):
            for first in range(0, inputs, weights.block):
                block = simd.minimum(weights.block, inputs - first)
                _multiply(
                    sums + group * outputs * buffers.outputs.pitch,
                    buffers.outputs.pitch,
                    weights.start
                    + ((first_output + group * outputs) * weights.output + (chunk + first) * weights.input),
                    weights.output,
                    outputs,
                    patch + (group * inputs + first) * buffers.inputs.pitch,
                    entries(buffers.starts),
                    buffers.vectors,
                    entries(weights.steps if block == weights.block else weights.last_steps),
                    block * weights.taps,
                    chunk + first > 0,
                    widths,
                )
    drain(sums, buffers.outputs, output_spans, epilogue, corner, first_output, groups * outputs, widths.LANES)


@simd.outlined
def _multiply(sums, pitch, w, w_pitch, outputs, patch, starts, vectors, steps, depth, adds, widths):
    for vector in range(0, vectors, widths.VECTORS):
        sources = simd.local(patch, widths.VECTORS)
        for j in simd.unrolled(widths.VECTORS):
            sources[j] = patch + starts[vector + j]
        output = 0
        while output < outputs:
            tile, rows, left = sums + (output * pitch + vector * widths.LANES), w + output * w_pitch, outputs - output
            if (left == 3) | (left == 6):
                output += _tile(tile, pitch, rows, w_pitch, sources, steps, depth, adds, simd.known(3), widths)
            elif left >= ROWS:
                output += _tile(tile, pitch, rows, w_pitch, sources, steps, depth, adds, simd.known(ROWS), widths)
            else:
                output += _tile(tile, pitch, rows, w_pitch, sources, steps, depth, adds, simd.known(1), widths)


@simd.routine
def _tile(tile, pitch, w, w_pitch, sources, steps, depth, adds, HEIGHT, widths):
    """Sums `HEIGHT` outputs at some vectors of positions, and returns `HEIGHT`."""
    LANES, VECTORS = widths.LANES, widths.VECTORS
    sums, values = simd.local(simd.zeros(tile, LANES), HEIGHT, VECTORS), simd.local(simd.zeros(tile, LANES), VECTORS)
    for step in range(depth):
        in_weights, in_patch = steps[2 * step], steps[2 * step + 1]
        for j in simd.unrolled(VECTORS):
            values[j] = simd.load(sources[j], in_patch, LANES)
        for i in simd.unrolled(HEIGHT):
            weight = simd.splat((w + i * w_pitch)[in_weights], LANES)
            for j in simd.unrolled(VECTORS):
                sums[i * VECTORS + j] = simd.fma(weight, values[j], sums[i * VECTORS + j])
    if adds:
        for i in simd.unrolled(HEIGHT):
            for j in simd.unrolled(VECTORS):
                sums[i * VECTORS + j] += simd.load(tile, i * pitch + j * LANES, LANES)
    for i in simd.unrolled(HEIGHT):
        for j in simd.unrolled(VECTORS):
            simd.store(tile, i * pitch + j * LANES, sums[i * VECTORS + j])
    return HEIGHT
