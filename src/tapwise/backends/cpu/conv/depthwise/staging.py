"""Moves a box between an array of any layout and type, and a buffer shaped (vectors, positions, lanes)."""

from typing import NamedTuple

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.epilogue import finish
from tapwise.backends.cpu.conv.images import at, load_lanes

STRETCH = 8  # positions of a channels-last array that are moved together: they fit one set of a level-1 cache


class Region(NamedTuple):
    """A box of an array: where it starts, then its size."""

    sample: int
    channel: int
    plane: int
    row: int
    column: int
    channels: int
    planes: int
    rows: int
    columns: int


class ChannelMap(NamedTuple):
    """For a channel multiplier: a region's channel `c` is the array's `c * times // over + plus`."""

    times: int
    over: int
    plus: int


@simd.routine
def _merged(image, region):
    """The region's size, with rows and planes that continue one another counted as columns."""
    planes, rows, columns = region.planes, region.rows, region.columns
    if rows == 1 or image.row == columns * image.column:
        rows, columns = 1, rows * columns
        if image.plane == columns * image.column:
            planes, columns = 1, planes * columns
    return planes, rows, columns


@simd.outlined
def stage(buffer, pitch, image, region, channel_map, LANES):
    """Fills the buffer, whose vectors are `pitch` apart. Spare lanes get zeros, or the last channel again."""
    planes, rows, columns = _merged(image, region)
    for plane in range(planes):
        for row in range(rows):
            start = at(image, region.sample, 0, region.plane + plane, region.row + row, region.column)
            line = buffer + (plane * rows + row) * columns * LANES
            if image.channel == 1 and channel_map.times == channel_map.over:
                _stage_across(line, pitch, start + region.channel, image.column, columns, region.channels, LANES)
            else:
                _stage_along(line, pitch, start, image, columns, region, channel_map, LANES)


@simd.routine
def _stage_across(buffer, pitch, start, step, columns, channels, LANES):
    for first in range(0, columns, STRETCH):
        line, stretch = buffer + first * LANES, start + first * step
        for channel in range(0, channels, LANES):
            if channels - channel >= LANES and columns - first >= STRETCH:
                for column in simd.unrolled(STRETCH):
                    simd.store(line, column * LANES, simd.load(stretch, column * step + channel, LANES))
            else:
                for column in range(simd.minimum(STRETCH, columns - first)):
                    values = load_lanes(stretch + (column * step + channel), 1, channels - channel, LANES)
                    simd.store(line, column * LANES, values)
            line += pitch


@simd.routine
def _stage_along(buffer, pitch, start, image, columns, region, channel_map, LANES):
    lanes = simd.local(start, LANES)
    block = simd.local(simd.zeros(buffer, LANES), LANES)
    for first in range(0, region.channels, LANES):
        for lane in range(LANES):
            channel = (region.channel + simd.minimum(first + lane, region.channels - 1)) * channel_map.times
            if channel_map.over > 1:
                channel //= channel_map.over
            lanes[lane] = start + (channel + channel_map.plus) * image.channel
        if image.column == 1 and columns >= LANES:
            for wanted in range(0, columns, LANES):
                column = simd.minimum(wanted, columns - LANES)
                for lane in simd.unrolled(LANES):
                    block[lane] = simd.load(lanes[lane], column, LANES)
                simd.transpose(block)
                for index in simd.unrolled(LANES):
                    simd.store(buffer, (column + index) * LANES, block[index])
        else:
            for column in range(columns):
                for lane in simd.unrolled(LANES):
                    buffer[column * LANES + lane] = lanes[lane][column * image.column]
        buffer += pitch


@simd.outlined
def deliver(buffer, pitch, epilogue, region, plain, LANES):
    """The reverse of `stage`, through the epilogue. If `plain`, that has nothing left to do."""
    y, residual = epilogue.y, epilogue.residual
    planes, rows, columns = _merged(y, region)
    if columns != _merged(residual, region)[2]:
        planes, rows, columns = region.planes, region.rows, region.columns
    for plane in range(planes):
        for row in range(rows):
            line = buffer + (plane * rows + row) * columns * LANES
            y_at = at(y, region.sample, region.channel, region.plane + plane, region.row + row, region.column)
            added = at(residual, region.sample, region.channel, region.plane + plane, region.row + row, region.column)
            if y.column == 1 and y.channel != 1:
                _deliver_along(line, pitch, epilogue, y_at, added, columns, region.channels, plain, LANES)
            else:
                _deliver_across(line, pitch, epilogue, y_at, added, columns, region.channels, plain, LANES)


@simd.routine
def _deliver_across(buffer, pitch, epilogue, y_start, added, columns, channels, plain, LANES):
    y, residual = epilogue.y, epilogue.residual
    for first in range(0, columns, STRETCH):
        line = buffer + first * LANES
        for channel in range(0, channels, LANES):
            y_at = y_start + (first * y.column + channel * y.channel)
            added_at = added + (first * residual.column + channel * residual.channel)
            if plain and y.channel == 1 and channels - channel >= LANES and columns - first >= STRETCH:
                for column in simd.unrolled(STRETCH):
                    simd.store(y_at, column * y.column, simd.load(line, column * LANES, LANES))
            else:
                for column in range(simd.minimum(STRETCH, columns - first)):
                    sums = simd.load(line, column * LANES, LANES)
                    finish(epilogue, sums, y_at, y.channel, added_at, residual.channel, channels - channel, LANES)
                    y_at += y.column
                    added_at += residual.column
            line += pitch


@simd.routine
def _deliver_along(buffer, pitch, epilogue, y_start, added, columns, channels, plain, LANES):
    """It reads up to `LANES - 1` positions past the end of the buffer, and discards them."""
    y, residual = epilogue.y, epilogue.residual
    block = simd.local(simd.zeros(buffer, LANES), LANES)
    spilled = simd.local(block[0], LANES)
    for first in range(0, channels, LANES):
        whole = plain and channels - first >= LANES and columns >= LANES
        for wanted in range(0, columns, LANES):
            column = simd.minimum(wanted, columns - LANES) if whole else wanted
            for index in simd.unrolled(LANES):
                block[index] = simd.load(buffer, (column + index) * LANES, LANES)
            simd.transpose(block)
            y_at = y_start + (first * y.channel + column)
            if whole:
                for lane in simd.unrolled(LANES):
                    simd.store(y_at, lane * y.channel, block[lane])
            else:
                for lane in simd.unrolled(LANES):
                    spilled[lane] = block[lane]
                added_at = added + (first * residual.channel + column * residual.column)
                for lane in range(simd.minimum(LANES, channels - first)):
                    finish(epilogue, spilled[lane], y_at, 1, added_at, residual.column, columns - column, LANES)
                    y_at += y.channel
                    added_at += residual.channel
        buffer += pitch
