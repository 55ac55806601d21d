"""Moves lines of an array, whatever its strides, to and from buffers that hold a vector of channels at each place."""

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.conv.images import load_lanes


@simd.outlined
def gather(buffer, pitch, source, step, length, lane_step, lanes, ahead, LANES):
    """`buffer[i * pitch + lane] = source[i * step + lane * lane_step]`. Lanes past `lanes` get zeros or repeats.

    It also prefetches what lies `ahead` elements further on.
    """
    if step == -1:
        buffer, pitch, source, step = buffer + (length - 1) * pitch, -pitch, source - (length - 1), 1
    if step != 1:
        for i in range(length):
            simd.store(buffer, i * pitch, load_lanes(source + i * step, lane_step, lanes, LANES))
            simd.prefetch(source, i * step + ahead)
        return
    for first in range(0, length, LANES):
        square, line = simd.local(simd.zeros(buffer, LANES), LANES), source + first
        for lane in simd.unrolled(LANES):
            square[lane] = simd.load(line, 0, LANES, length - first)
            simd.prefetch(line, ahead)
            line += lane_step if lane + 1 < lanes else 0
        simd.transpose(square)
        for i in simd.unrolled(LANES):
            simd.store(buffer, (first + i) * pitch, square[i])
            if first + i + 1 == length:
                break
