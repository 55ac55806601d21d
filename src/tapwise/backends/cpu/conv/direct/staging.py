"""Moves a box between an array and a thread's buffer, in which each channel's columns are adjacent."""

from typing import Any, NamedTuple

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.direct.boxes import LINE_WORDS
from tapwise.backends.cpu.conv.epilogue import activate, finish
from tapwise.backends.cpu.conv.images import at, load_lanes
from tapwise.backends.cpu.storage import entries

SPAN_WORDS = 3


class Widths(NamedTuple):
    """Constants: the lanes of a vector, twice as many, and the vectors across a register tile."""

    LANES: Any
    PAIR: Any
    VECTORS: Any


@simd.outlined
def locate(spans, lines, image, corner):
    """For each line: where its column 0 is or would be in `image`, and the range of its columns that exist."""
    table, extents, stride = entries(lines.table), lines.extents, lines.strides[2]
    for index in range(lines.count):
        line = table + index * LINE_WORDS
        sample, plane = corner[0] + line[0], corner[1] * lines.strides[0] + line[1]
        row, column = corner[2] * lines.strides[1] + line[2], corner[3] * stride + line[3]
        low = simd.maximum(stride - 1 - column, 0) // stride
        high = simd.minimum(simd.maximum(extents[3] - column + stride - 1, 0) // stride, lines.columns)
        exists = (sample < extents[0]) & (plane >= 0) & (plane < extents[1]) & (row >= 0) & (row < extents[2])
        exists &= low < high
        span = spans + index * SPAN_WORDS
        span[0] = sample * image.sample + plane * image.plane + row * image.row + column * image.column
        span[1], span[2] = low * exists, high * exists


@simd.routine
def stage(buffer, lines, spans, image, first, channels, widths):
    """Fills the buffer, which has room for whole vectors of channels, with the located lines of some channels."""
    source, step = image.start + first * image.channel, image.column * lines.strides[2]
    if (image.channel == 1) & (step != 1) & (channels > 1):
        _stage_turning(buffer, lines, spans, source, step, channels, widths.LANES)
    else:
        _stage_copying(buffer, lines, spans, source, step, image.channel, channels, widths)


@simd.routine
def _clear(line, start, stop, LANES):
    while start < stop:
        simd.store(line, start, simd.zeros(line, LANES))
        start += LANES


@simd.outlined
def _stage_copying(buffer, lines, spans, source, step, channel_step, channels, widths):
    LANES, table = widths.LANES, entries(lines.table)
    for channel in range(channels):
        for index in range(lines.count):
            line = buffer + (channel * lines.pitch + table[index * LINE_WORDS + 4])
            span = spans + index * SPAN_WORDS
            start, low, high = source + (channel * channel_step + span[0]), span[1], span[2]
            _clear(line, 0, low, LANES)
            if (step == 1) & (high - low >= LANES):
                while low < high - LANES:
                    simd.store(line, low, simd.load(start, low, LANES))
                    low += LANES
                simd.store(line, high - LANES, simd.load(start, high - LANES, LANES))
            elif (step == 1) & (high > low):
                simd.store(line, low, simd.load(start, low, LANES, high - low))
            elif step == 2:
                while low < high:
                    if high - low > LANES:
                        pairs = simd.load(start, 2 * low, widths.PAIR)
                    else:
                        pairs = simd.load(start, 2 * low, widths.PAIR, 2 * (high - low) - 1)
                    simd.store(line, low, simd.every(pairs, simd.known(2), 0))
                    low += LANES
            else:
                while low < high:
                    line[low] = start[low * step]
                    low += 1
            _clear(line, high, table[index * LINE_WORDS + 5], LANES)


@simd.outlined
def _stage_turning(buffer, lines, spans, source, step, channels, LANES):
    table, pitch = entries(lines.table), lines.pitch
    for index in range(lines.count):
        line, span = buffer + table[index * LINE_WORDS + 4], spans + index * SPAN_WORDS
        low, high, room = span[1], span[2], table[index * LINE_WORDS + 5]
        ahead = spans[simd.minimum(index + 1, lines.count - 1) * SPAN_WORDS] - span[0]
        _clear_channels(line, pitch, channels, 0, low, LANES)
        for next_column in range(low, high, LANES):
            column = simd.maximum(low, simd.minimum(next_column, high - LANES))  # the last square overlaps
            for channel in range(0, channels, LANES):
                start = source + (span[0] + column * step + channel)
                square = simd.local(simd.zeros(buffer, LANES), LANES)
                if channel + LANES <= channels:
                    for i in simd.unrolled(LANES):
                        reach = simd.minimum(i, high - column - 1) * step
                        square[i] = simd.load(start, reach, LANES)
                        simd.prefetch(start, reach + ahead)
                else:
                    for i in simd.unrolled(LANES):
                        square[i] = simd.load(
                            start, simd.minimum(i, high - column - 1) * step, LANES, channels - channel
                        )
                simd.transpose(square)
                for i in simd.unrolled(LANES):
                    simd.store(line, (channel + i) * pitch + column, square[i])
        _clear_channels(line, pitch, channels, high, room, LANES)


@simd.routine
def _clear_channels(line, pitch, channels, start, stop, LANES):
    while start < stop:
        for channel in range(channels):
            simd.store(line, channel * pitch + start, simd.zeros(line, LANES))
        start += LANES


@simd.routine
def drain(sums, lines, spans, epilogue, corner, first, channels, LANES):
    """Finishes a box's sums for some channels, and writes them to y. `spans` is room for two sets of them."""
    y, residual, residual_spans = epilogue.y, epilogue.residual, spans + lines.count * SPAN_WORDS
    locate(spans, lines, y, corner)
    if epilogue.has_residual:
        locate(residual_spans, lines, residual, corner)
    else:
        residual_spans = spans
    if (y.channel == 1) & (y.column != 1) & (channels >= LANES):
        _drain_turning(sums, lines, spans, residual_spans, epilogue, first, channels, LANES)
    else:
        _drain_copying(sums, lines, spans, residual_spans, epilogue, first, channels, LANES)


@simd.outlined
def _drain_copying(sums, lines, spans, residual_spans, epilogue, first, channels, LANES):
    y, residual, table = epilogue.y, epilogue.residual, entries(lines.table)
    plain = (y.column == 1) & (epilogue.has_residual + epilogue.blends == 0)
    for channel in range(channels):
        bias = simd.zeros(sums, LANES)
        if epilogue.has_bias:
            bias += epilogue.bias[first + channel]
        for index in range(lines.count):
            line, columns = (
                sums + (channel * lines.pitch + table[index * LINE_WORDS + 4]),
                spans[index * SPAN_WORDS + 2],
            )
            y_line = at(y, 0, first + channel, 0, 0, 0) + spans[index * SPAN_WORDS]
            column = 0
            if plain & (columns >= LANES):
                while column < columns:
                    column = simd.minimum(column, columns - LANES)
                    simd.store(y_line, column, activate(epilogue, simd.load(line, column, LANES) + bias))
                    column += LANES
            while column < columns:
                added = at(residual, 0, first + channel, 0, 0, column) + residual_spans[index * SPAN_WORDS]
                value = simd.load(line, column, LANES) + bias
                finish(
                    epilogue,
                    value,
                    y_line + column * y.column,
                    y.column,
                    added,
                    residual.column,
                    columns - column,
                    LANES,
                )
                column += LANES


@simd.outlined
def _drain_turning(sums, lines, spans, residual_spans, epilogue, first, channels, LANES):
    y, residual, table = epilogue.y, epilogue.residual, entries(lines.table)
    plain = epilogue.has_residual + epilogue.blends == 0
    held = simd.local(simd.zeros(sums, LANES), LANES)
    for index in range(lines.count):
        line, columns = sums + table[index * LINE_WORDS + 4], spans[index * SPAN_WORDS + 2]
        for column in range(0, columns, LANES):
            for next_channel in range(0, channels, LANES):
                channel = simd.minimum(next_channel, channels - LANES) if plain else next_channel
                bias = simd.zeros(sums, LANES)
                if epilogue.has_bias:
                    bias = load_lanes(epilogue.bias + (first + channel), 1, channels - channel, LANES)
                square = simd.local(bias, LANES)
                for i in simd.unrolled(LANES):
                    square[i] = simd.load(line, (channel + i) * lines.pitch + column, LANES)
                simd.transpose(square)
                for i in simd.unrolled(LANES):
                    held[i] = square[i] + bias
                y_at = y.start + (spans[index * SPAN_WORDS] + column * y.column + first + channel)
                count = simd.minimum(LANES, columns - column)
                if plain:
                    for i in range(count):
                        simd.store(y_at, i * y.column, activate(epilogue, held[i]))
                    continue
                added = at(residual, 0, first + channel, 0, 0, column) + residual_spans[index * SPAN_WORDS]
                for i in range(count):
                    y_pixel, added_pixel = y_at + i * y.column, added + i * residual.column
                    finish(epilogue, held[i], y_pixel, 1, added_pixel, residual.channel, channels - channel, LANES)
