"""Moves a region between an array of any layout and type, and a buffer that has channels in the lanes of vectors."""

from typing import Any, NamedTuple

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.epilogue import finish
from tapwise.backends.cpu.conv.images import at, load_lanes

STRETCH = 8  # positions of a channels-last array that are moved together: they fit one set of a level-1 cache


class Region(NamedTuple):
    """A box of an array. `corner` and `size` count samples, planes, rows and columns."""

    channel: int
    channels: int
    corner: tuple[int, int, int, int]
    size: tuple[int, int, int, int]


class Place(NamedTuple):
    """Where a region starts, then its strides. `vector` is that of a whole vector of channels."""

    start: Any
    sample: int
    vector: int
    plane: int
    row: int
    column: int


class ChannelMap(NamedTuple):
    """For a channel multiplier: a region's channel `c` is the array's `c * times // over + plus`."""

    times: int
    over: int
    plus: int


@simd.routine
def packed(start, size, vector, column):
    """The place of a region whose positions follow one another, `column` apart."""
    row = size[3] * column
    return Place(start, size[1] * size[2] * row, vector, size[2] * row, row, column)


@simd.routine
def in_array(image, region, like, LANES):
    """The place of a region in a channels-last array, whose type must be that of the pointer `like`."""
    start = simd.pointer_to(_corner(image, region, region.channel), like)
    return Place(start, image.sample, LANES + 0, image.plane, image.row, image.column)


@simd.routine
def _corner(image, region, channel):
    sample, plane, row, column = region.corner
    return at(image, sample, channel, plane, row, column)


@simd.routine
def _offset(strides, sample, plane, row):
    return sample * strides.sample + plane * strides.plane + row * strides.row


@simd.routine
def _continuing(strides, size):
    """How many of the outer axes only continue the columns: 0 to 3."""
    samples, planes, rows, columns = size
    by_rows = (rows == 1) | (strides.row == columns * strides.column)
    by_planes = by_rows & ((planes == 1) | (strides.plane == rows * columns * strides.column))
    by_samples = by_planes & ((samples == 1) | (strides.sample == planes * rows * columns * strides.column))
    return by_rows + by_planes + by_samples


@simd.routine
def _merged(size, axes):
    """The size, with that many outer axes counted as columns."""
    samples, planes, rows, columns = size
    if axes > 0:
        rows, columns = 1, rows * columns
    if axes > 1:
        planes, columns = 1, planes * columns
    if axes > 2:
        samples, columns = 1, samples * columns
    return samples, planes, rows, columns


@simd.outlined
def stage(place, image, region, channel_map, LANES):
    """Copies a region to a place. Spare lanes get zeros, or the last channel again."""
    size = region.size
    samples, planes, rows, columns = _merged(size, simd.minimum(_continuing(image, size), _continuing(place, size)))
    corner = _corner(image, region, 0)
    for line in range(samples * planes * rows):
        sample, plane, row = line // rows // planes, line // rows % planes, line % rows
        buffer, start = place.start + _offset(place, sample, plane, row), corner + _offset(image, sample, plane, row)
        if (image.channel == 1) & (channel_map.times == channel_map.over):
            _stage_across(buffer, place, start + region.channel, image.column, columns, region.channels, LANES)
        else:
            _stage_along(buffer, place, start, image, columns, region, channel_map, LANES)


@simd.routine
def _stage_across(buffer, place, start, step, columns, channels, LANES):
    for first in range(0, columns, STRETCH):
        line, stretch = buffer + first * place.column, start + first * step
        for channel in range(0, channels, LANES):
            for column in range(simd.minimum(STRETCH, columns - first)):
                values = load_lanes(stretch + (column * step + channel), 1, channels - channel, LANES)
                simd.store(line, column * place.column, values)
            line += place.vector


@simd.routine
def _stage_along(buffer, place, start, image, columns, region, channel_map, LANES):
    lanes = simd.local(start, LANES)
    block = simd.local(simd.zeros(buffer, LANES), LANES)
    for first in range(0, region.channels, LANES):
        for lane in range(LANES):
            channel = (region.channel + simd.minimum(first + lane, region.channels - 1)) * channel_map.times
            if channel_map.over > 1:
                channel //= channel_map.over
            lanes[lane] = start + (channel + channel_map.plus) * image.channel
        if image.column == 1:
            for wanted in range(0, columns, LANES):
                column = simd.maximum(0, simd.minimum(wanted, columns - LANES))  # the last square overlaps
                if columns >= LANES:
                    for lane in simd.unrolled(LANES):
                        block[lane] = simd.load(lanes[lane], column, LANES)
                else:
                    for lane in simd.unrolled(LANES):
                        block[lane] = simd.load(lanes[lane], 0, LANES, columns)
                simd.transpose(block)
                for index in simd.unrolled(LANES):
                    if index < columns:
                        simd.store(buffer, (column + index) * place.column, block[index])
        else:
            for column in range(columns):
                for lane in simd.unrolled(LANES):
                    buffer[column * place.column + lane] = lanes[lane][column * image.column]
        buffer += place.vector


@simd.outlined
def deliver(buffer, pitch, epilogue, region, LANES):
    """The reverse of `stage`, through the epilogue. The caller adds the bias, and clamps too if that is all.

    The buffer is shaped (vectors, positions, lanes), with vectors `pitch` apart. It is read, to no effect, for up to
    `LANES - 1` positions past its end.
    """
    y, residual, size = epilogue.y, epilogue.residual, region.size
    samples, planes, rows, columns = _merged(size, simd.minimum(_continuing(y, size), _continuing(residual, size)))
    y_corner, added_corner = _corner(y, region, region.channel), _corner(residual, region, region.channel)
    for line in range(samples * planes * rows):
        sample, plane, row = line // rows // planes, line // rows % planes, line % rows
        y_at, added = y_corner + _offset(y, sample, plane, row), added_corner + _offset(residual, sample, plane, row)
        if y.channel == 1:
            _deliver_across(buffer, pitch, epilogue, y_at, added, columns, region.channels, LANES)
        else:
            _deliver_along(buffer, pitch, epilogue, y_at, added, columns, region.channels, LANES)
        buffer += columns * LANES


@simd.routine
def _deliver_across(buffer, pitch, epilogue, y_start, added, columns, channels, LANES):
    y, residual = epilogue.y, epilogue.residual
    for first in range(0, columns, STRETCH):
        line = buffer + first * LANES
        for channel in range(0, channels, LANES):
            y_at = y_start + (first * y.column + channel)
            added_at = added + (first * residual.column + channel * residual.channel)
            if epilogue.is_plain & (channels - channel >= LANES) & (columns - first >= STRETCH):
                for column in simd.unrolled(STRETCH):
                    simd.store(y_at, column * y.column, simd.load(line, column * LANES, LANES))
            else:
                for column in range(simd.minimum(STRETCH, columns - first)):
                    sums = simd.load(line, column * LANES, LANES)
                    finish(epilogue, sums, y_at, 1, added_at, residual.channel, channels - channel, LANES)
                    y_at += y.column
                    added_at += residual.column
            line += pitch


@simd.routine
def _deliver_along(buffer, pitch, epilogue, y_start, added, columns, channels, LANES):
    y, residual = epilogue.y, epilogue.residual
    block = simd.local(simd.zeros(buffer, LANES), LANES)
    spilled = simd.local(block[0], LANES)
    for first in range(0, channels, LANES):
        whole = epilogue.is_plain & (y.column == 1) & (channels - first >= LANES) & (columns >= LANES)
        for wanted in range(0, columns, LANES):
            column = simd.minimum(wanted, columns - LANES) if whole else wanted
            for index in simd.unrolled(LANES):
                block[index] = simd.load(buffer, (column + index) * LANES, LANES)
            simd.transpose(block)
            y_at = y_start + (first * y.channel + column * y.column)
            if whole:
                for lane in simd.unrolled(LANES):
                    simd.store(y_at, lane * y.channel, block[lane])
            else:
                for lane in simd.unrolled(LANES):
                    spilled[lane] = block[lane]
                added_at = added + (first * residual.channel + column * residual.column)
                for lane in range(simd.minimum(LANES, channels - first)):
                    finish(epilogue, spilled[lane], y_at, y.column, added_at, residual.column, columns - column, LANES)
                    y_at += y.channel
                    added_at += residual.channel
        buffer += pitch
