"""Moves a line of an array, whatever its strides, to or from a buffer that has a vector of channels at each place."""

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.epilogue import finish
from tapwise.backends.cpu.conv.images import load_lanes


@simd.outlined
def gather(buffer, pitch, source, length, step, lanes, lane_step, LANES):
    """Vector `i * pitch` of the buffer gets `source[i * step + lane * lane_step]`. Spare lanes get zeros or repeats."""
    pitch *= LANES
    if step == -1:
        buffer, pitch, source, step = buffer + (length - 1) * pitch, -pitch, source - (length - 1), 1
    if step == 1:
        for first in range(0, length, LANES):
            _turn(buffer + first * pitch, pitch, source + first, length - first, lanes, lane_step, LANES)
    else:
        for i in range(length):
            simd.store(buffer, i * pitch, load_lanes(source + i * step, lane_step, lanes, LANES))


@simd.outlined
def _turn(buffer, pitch, source, length, lanes, lane_step, LANES):
    """One square. Within a loop, LLVM would spend longer on working out its addresses beforehand."""
    square = simd.local(simd.zeros(buffer, LANES), LANES)
    for lane in simd.unrolled(LANES):
        square[lane] = simd.load(source, simd.minimum(lane, lanes - 1) * lane_step, LANES, length)
    simd.transpose(square)
    for i in simd.unrolled(LANES):
        simd.store(buffer, i * pitch, square[i])
        if i + 1 == length:
            break


@simd.outlined
def drain(buffer, pitch, bias, epilogue, y, y_step, added, added_step, length, lanes, LANES):
    """The reverse of `gather`, through the epilogue. It reads a whole number of squares from the buffer."""
    turns, held = y_step == 1, simd.local(bias, LANES)
    y_next, y_lane = (epilogue.y.channel, y_step) if turns else (y_step, epilogue.y.channel)
    added_next, added_lane = (
        (epilogue.residual.channel, added_step) if turns else (added_step, epilogue.residual.channel)
    )
    for first in range(0, length, LANES):
        square = simd.local(bias, LANES)
        for i in simd.unrolled(LANES):
            square[i] += simd.load(buffer, (first + i) * pitch * LANES, LANES)
        if turns:
            simd.transpose(square)
        for i in simd.unrolled(LANES):
            held[i] = square[i]
        vectors, count = (lanes, length - first) if turns else (length - first, lanes)
        y_at, added_at = y + first * y_step, added + first * added_step
        for i in range(simd.minimum(vectors, LANES)):
            finish(epilogue, held[i], y_at + i * y_next, y_lane, added_at + i * added_next, added_lane, count, LANES)
