"""Kernels that sample straight into a matrix product, so that no sample reaches memory.

Weights are (K, taps, channels of a group) and `dy` is channels last, both without gaps.
"""

import triton
import triton.language as tl

from tapwise.backends.gpu.blending import store_tile
from tapwise.backends.gpu.deform import sampler
from tapwise.backends.gpu.indexing import program_index
from tapwise.backends.gpu.matmul import dot


@triton.jit
def _output_channels(group, tile, LAYER: tl.constexpr, TILE: tl.constexpr):
    """One tile of a group's output channels, and whether each exists."""
    index = tile * TILE.outputs + tl.arange(0, TILE.outputs)
    return group * LAYER.group_outputs + index, index < LAYER.group_outputs


@triton.jit
def _weight_index(output, tap, channel, group, LAYER: tl.constexpr):
    return (output * LAYER.taps + tap - group) * LAYER.group_inputs + channel


@triton.jit
def _samples(x, corners, part, geometry, LAYER: tl.constexpr, TILE: tl.constexpr):
    """(positions, depth), as an operand for `dot`."""
    upper, lower = sampler.interpolate_rows(sampler.read_corners(x, corners, part, geometry, LAYER, TILE), corners)
    # Written as a reduction, which Triton moves no layout change across. After a plain `upper + lower`, it would send
    # each of the four corners through shared memory instead of their sum.
    samples = tl.sum(tl.join(upper, lower), 3)
    return tl.reshape(samples, (TILE.positions, TILE.depth))


@triton.jit
def _step(begin, end, step, LAYER: tl.constexpr, TILE: tl.constexpr):
    """(first channel, tap, segments). Taps vary fastest, as they read nearly the same memory."""
    first = begin + step // LAYER.taps * (TILE.segments * TILE.length)
    return first, step % LAYER.taps, sampler.segment_starts(first, end, LAYER, TILE)


@triton.jit
def _step_offsets(
    offset, mask, strides, positions, begin, end, step, geometry, LAYER: tl.constexpr, TILE: tl.constexpr
):
    _, tap, segments = _step(begin, end, step, LAYER, TILE)
    return sampler.read_offsets(offset, mask, strides, positions, segments[0], tap, geometry, LAYER)


@triton.jit
def forward(
    x, offset, mask, w, bias, y, strides, bias_stride, y_strides, geometry,
    LAYER: tl.constexpr, TILE: tl.constexpr, PLANAR: tl.constexpr,
):  # fmt: skip
    """A program computes one tile of positions and output channels."""
    OUTPUT_TILES: tl.constexpr = (LAYER.group_outputs + TILE.outputs - 1) // TILE.outputs
    SPAN: tl.constexpr = TILE.segments * TILE.length
    STEPS: tl.constexpr = (LAYER.group_inputs + SPAN - 1) // SPAN * LAYER.taps
    program = program_index(LAYER.wide)
    group = program // OUTPUT_TILES % LAYER.groups
    positions = sampler.output_positions(program // (OUTPUT_TILES * LAYER.groups), geometry, TILE)
    output, live_outputs = _output_channels(group, program % OUTPUT_TILES, LAYER, TILE)
    begin, end = group * LAYER.group_inputs, (group + 1) * LAYER.group_inputs

    total = tl.zeros((TILE.positions, TILE.outputs), LAYER.real)
    offsets = _step_offsets(offset, mask, strides, positions, begin, end, 0, geometry, LAYER, TILE)
    for step in range(STEPS):
        first, tap, segments = _step(begin, end, step, LAYER, TILE)
        corners = sampler.corners_at(offsets, positions, segments, tap, geometry, LAYER)
        # Read a step early, or each step would wait for memory twice in a row.
        following = tl.minimum(step + 1, STEPS - 1)
        offsets = _step_offsets(offset, mask, strides, positions, begin, end, following, geometry, LAYER, TILE)
        for part in range(0, TILE.length, TILE.channels):
            channel, live = sampler.flat_channels(first, end, part, TILE)
            index = _weight_index(output[None, :], tap, channel[:, None], group, LAYER)
            weights = tl.load(w + index, live[:, None] & live_outputs[None, :], 0)
            total = dot(_samples(x, corners, part, geometry, LAYER, TILE), weights, total, LAYER.precision)

    if bias is not None:
        total += tl.load(bias + output * bias_stride, live_outputs).to(total.dtype)[None, :]
    y += sampler.planar_index(positions, output, y_strides, geometry)
    store_tile(y, total, positions[3][:, None] & live_outputs[None, :], PLANAR)


@triton.jit
def backward_data(
    x, offset, mask, w, dy, dx, doffset, dmask, strides, gradient_strides, geometry,
    LAYER: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A program takes one tap of a tile of positions, for whole offset groups. It adds to `dx` atomically."""
    SPAN: tl.constexpr = TILE.segments * TILE.length
    SPANS: tl.constexpr = (LAYER.group_inputs + SPAN - 1) // SPAN
    program = program_index(LAYER.wide)
    tap, span = program % LAYER.taps, program // LAYER.taps % SPANS
    group = program // (LAYER.taps * SPANS) % LAYER.groups
    positions = sampler.output_positions(program // (LAYER.taps * SPANS * LAYER.groups), geometry, TILE)
    first, end = group * LAYER.group_inputs + span * SPAN, (group + 1) * LAYER.group_inputs
    segments = sampler.segment_starts(first, end, LAYER, TILE)
    corners = sampler.find_corners(offset, mask, strides, positions, segments, tap, geometry, LAYER)
    dy += sampler.row_of(positions, geometry)[:, None] * (LAYER.groups * LAYER.group_outputs)

    moments = sampler.no_moments(corners)
    for part in range(0, TILE.length, TILE.channels):
        channel, live = sampler.flat_channels(first, end, part, TILE)
        gradient = tl.zeros((TILE.positions, TILE.depth), LAYER.real)
        for tile in range((LAYER.group_outputs + TILE.outputs - 1) // TILE.outputs):
            output, live_outputs = _output_channels(group, tile, LAYER, TILE)
            index = _weight_index(output[:, None], tap, channel[None, :], group, LAYER)
            weights = tl.load(w + index, live_outputs[:, None] & live[None, :], 0)
            gradient = dot(tl.load(dy + output[None, :], live_outputs[None, :], 0), weights, gradient, LAYER.precision)
        gradient = tl.reshape(gradient, (TILE.positions, TILE.segments, TILE.channels))
        if doffset is not None or dmask is not None:
            moments = sampler.add_moments(
                moments, sampler.read_corners(x, corners, part, geometry, LAYER, TILE), gradient
            )
        if dx is not None:
            sampler.scatter(dx, gradient, corners, positions[3], part, geometry, LAYER, TILE)
    sampler.write_point_gradients(
        doffset, dmask, gradient_strides, moments, corners, positions, segments, tap, geometry, LAYER
    )


@triton.jit
def backward_filter(
    x, offset, mask, dy, partials, strides, geometry, tiles, accumulate,
    LAYER: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A program sums one tap's tile of weights over its split's share of the `tiles` of positions."""
    OUTPUT_TILES: tl.constexpr = (LAYER.group_outputs + TILE.outputs - 1) // TILE.outputs
    SPAN: tl.constexpr = TILE.segments * TILE.length
    PARTS: tl.constexpr = (TILE.length + TILE.channels - 1) // TILE.channels
    BLOCKS: tl.constexpr = (LAYER.group_inputs + SPAN - 1) // SPAN * PARTS
    program, split = program_index(LAYER.wide), tl.program_id(1)
    tap, block = program % LAYER.taps, program // LAYER.taps % BLOCKS
    group = program // (LAYER.taps * BLOCKS * OUTPUT_TILES)
    output, live_outputs = _output_channels(group, program // (LAYER.taps * BLOCKS) % OUTPUT_TILES, LAYER, TILE)
    first, end = group * LAYER.group_inputs + block // PARTS * SPAN, (group + 1) * LAYER.group_inputs
    part = block % PARTS * TILE.channels
    segments = sampler.segment_starts(first, end, LAYER, TILE)

    total = tl.zeros((TILE.outputs, TILE.depth), partials.dtype.element_ty)
    for tile in range(split.to(program.dtype), tiles, tl.num_programs(1)):
        positions = sampler.output_positions(tl.cast(tile, program.dtype), geometry, TILE)
        corners = sampler.find_corners(offset, mask, strides, positions, segments, tap, geometry, LAYER)
        rows = sampler.row_of(positions, geometry)[None, :] * (LAYER.groups * LAYER.group_outputs)
        gradient = tl.load(dy + rows + output[:, None], live_outputs[:, None] & positions[3][None, :], 0)
        total = dot(gradient, _samples(x, corners, part, geometry, LAYER, TILE), total, LAYER.precision)

    channel, live = sampler.flat_channels(first, end, part, TILE)
    partials += split.to(tl.int64) * (LAYER.groups * LAYER.group_outputs * LAYER.taps * LAYER.group_inputs)
    partials += _weight_index(output[:, None], tap, channel[None, :], group, LAYER)
    if accumulate:
        total += tl.load(partials, live_outputs[:, None] & live[None, :])
    tl.store(partials, total, live_outputs[:, None] & live[None, :])
