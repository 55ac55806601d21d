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
from tapwise.backends.cpu.launch import Constant, launch, worker_count
from tapwise.backends.cpu.simd.types import is_absent
from tapwise.backends.cpu.storage import CACHE_LINE, Table, entries
from tapwise.backends.schedule import Schedule, View
from tapwise.problems.conv import Conv


class _Weights(NamedTuple):
    """`steps` pairs each weight of a block of inputs with its offset in a patch. A shorter last block has its own.

    For weights that are widened, the pairs refer to their tile, and the offsets in `w` follow the last pair.
    """

    start: Any
    output: int
    input: int
    taps: int
    block: int
    steps: Table
    last_steps: Table


class _Widened(NamedTuple):
    """For each thread, a tile of 16-bit weights in the type of the sums."""

    start: View
    size: int
    LANES: Any
    is_run: bool  # a block's weights for one output are adjacent


def add_forward(schedule: Schedule, problem: Conv, division: Division) -> None:
    layer = DirectLayer.of(problem, schedule.target)
    boxes, channels = layer.boxes(division.box), Channels.of(layer, division)
    tasks = boxes.count * channels.bundles * channels.strips
    w, workers = layer.w_view(schedule["w"]), worker_count(schedule.target, tasks, layer.work)
    buffers = Buffers.create(schedule, layer, boxes, division, workers, layer.vectors)
    launch(
        *(schedule, _forward, tasks, layer.work),
        x=Image.of(layer.x_view(schedule["x"])),
        weights=_weights(w, layer, boxes, buffers.inputs.pitch),
        widened=_widened(schedule, w, layer, division.outputs, workers),
        epilogue=layer.epilogue(schedule, problem),
        grid=boxes.grid,
        channels=channels,
        buffers=buffers,
        widths=layer.widths,
    )


def _widened(schedule: Schedule, w: View, layer: DirectLayer, outputs: int, workers: int) -> _Widened | None:
    if w.spec.dtype == layer.dtype:
        return None
    size = outputs * layer.block * layer.sizes.window.taps + CACHE_LINE  # threads share no line
    is_run = w.narrow(0, 0, 1).spec.runs() == ((w.spec.size // w.spec.shape[0], 1),)
    return _Widened(schedule.scratch((workers, size), layer.dtype), size, Constant(layer.lanes), is_run)


def _weights(w: View, layer: DirectLayer, boxes: Boxes, pitch: int) -> _Weights:
    (output, channel, *strides), window, block = w.spec.strides, layer.sizes.window, layer.block
    taps = np.tensordot(strides, np.indices(window.kernel), 1).ravel()

    def steps(inputs: int) -> Table:
        in_weights = np.add.outer(np.arange(inputs) * channel, taps).ravel()
        in_patch = np.add.outer(np.arange(inputs) * pitch, boxes.tap_offsets()).ravel()
        pairs = np.stack([in_weights, in_patch], axis=1)[np.argsort(in_weights, kind="stable")]
        if w.spec.dtype == layer.dtype:
            return Table(pairs)
        return Table(np.append(np.stack([np.arange(len(pairs)), pairs[:, 1]], axis=1), pairs[:, 0]))

    return _Weights(w, output, channel, window.taps, block, steps(block), steps(layer.sizes.group_inputs % block))


@simd.generic
def _rows(w, pitch, outputs, steps, depth, widened, worker):
    """A block's weights in the type of the sums, and the stride of their outputs."""
    if is_absent(widened):
        return lambda w, pitch, outputs, steps, depth, widened, worker: (w, pitch)

    def widen(w, pitch, outputs, steps, depth, widened, worker):
        tile, LANES = widened.start + worker * widened.size, widened.LANES
        whole = depth // LANES * LANES * widened.is_run
        for output in range(outputs):
            for step in range(0, whole, LANES):
                simd.store(tile, output * depth + step, simd.load(w, output * pitch + step, LANES))
            for step in range(whole, depth):
                tile[output * depth + step] = w[output * pitch + steps[2 * depth + step]]
        return tile, depth

    return widen


@simd.routine
def _forward(task, worker, x, weights, widened, epilogue, grid, channels, buffers, widths):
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
                steps = entries(weights.steps if block == weights.block else weights.last_steps)
                depth = block * weights.taps
                w = weights.start + (
                    (first_output + group * outputs) * weights.output + (chunk + first) * weights.input
                )
                rows, pitch = _rows(w, weights.output, outputs, steps, depth, widened, worker)
                _multiply(
                    sums + group * outputs * buffers.outputs.pitch,
                    buffers.outputs.pitch,
                    rows,
                    pitch,
                    outputs,
                    patch + (group * inputs + first) * buffers.inputs.pitch,
                    entries(buffers.starts),
                    buffers.vectors,
                    steps,
                    depth,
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
