"""The kernel between `x` and the columns: a matrix with a row for each position, of (group, tap, channel)."""

import triton
import triton.language as tl

from tapwise.backends.gpu.deform import sampler
from tapwise.backends.gpu.indexing import program_index


@triton.jit
def column_index(row, tap, channel, LAYER: tl.constexpr):
    if LAYER.groups > 1:
        channel += channel // LAYER.group_inputs * ((LAYER.taps - 1) * LAYER.group_inputs)
    return (row * (LAYER.groups * LAYER.taps) + tap) * LAYER.group_inputs + channel


@triton.jit
def sample(
    x, offset, mask, columns, dcolumns, dx, doffset, dmask, strides, gradient_strides,
    geometry, LAYER: tl.constexpr, TILE: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """Writes `columns` and carries `dcolumns` back to `dx`, `doffset` and `dmask`, whichever of them are given.

    Both directions need the same corners, which are read once. `columns` may replace `dcolumns` in place.
    A program takes TAPS taps of a tile of positions, for whole segments.
    """
    CHANNELS: tl.constexpr = LAYER.groups * LAYER.group_inputs
    SPAN: tl.constexpr = TILE.segments * TILE.length
    SPANS: tl.constexpr = (CHANNELS + SPAN - 1) // SPAN
    program = program_index(LAYER.wide)
    first_tap = program % (LAYER.taps // TAPS) * TAPS
    first = program // (LAYER.taps // TAPS) % SPANS * SPAN
    positions = sampler.output_positions(program // (LAYER.taps // TAPS * SPANS), geometry, TILE)
    segments = sampler.segment_starts(first, CHANNELS, LAYER, TILE)
    row = sampler.row_of(positions, geometry)[:, None, None]
    starts = first + tl.arange(0, TILE.segments)[None, :, None] * TILE.length

    for step in range(TAPS):
        tap = first_tap + step
        corners = sampler.find_corners(offset, mask, strides, positions, segments, tap, geometry, LAYER)
        moments = sampler.no_moments(corners)
        for part in range(0, TILE.length, TILE.channels):
            lane = part + tl.arange(0, TILE.channels)[None, None, :]
            index = column_index(row, tap, starts + lane, LAYER)
            live = positions[3][:, None, None] & segments[2][None, :, None] & (lane < TILE.length)
            values = sampler.read_corners(x, corners, part, geometry, LAYER, TILE)
            if dcolumns is not None:
                gradient = tl.load(dcolumns + index, live, 0, eviction_policy="evict_first").to(moments[0].dtype)
                moments = sampler.add_moments(moments, values, gradient)
                if dx is not None:
                    sampler.scatter(dx, gradient, corners, positions[3], part, geometry, LAYER, TILE)
                if columns is not None:
                    tl.debug_barrier()  # the thread that overwrites an element need not be the only one that reads it
            if columns is not None:
                upper, lower = sampler.interpolate_rows(values, corners)
                tl.store(columns + index, upper + lower, live)
        sampler.write_point_gradients(
            doffset, dmask, gradient_strides, moments, corners, positions, segments, tap, geometry, LAYER
        )
