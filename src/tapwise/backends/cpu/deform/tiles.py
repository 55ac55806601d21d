"""Moves a tile of y or dy, which has a row of channels for each position, from and to the whole array."""

from typing import Any, NamedTuple

from tapwise.backends.cpu import simd


class Activations(NamedTuple):
    """An array (N, K, positions) in which either positions or channels are adjacent."""

    start: Any
    image: int
    channel: int
    position: int


class Channels(NamedTuple):
    """The channels of a tile's row: lane `l` of its vector `v` is channel `first + v * per_vector + l * per_lane`."""

    first: int
    per_vector: int
    per_lane: int
    columns: int


@simd.routine
def load_some(pointer, index, count, LANES):
    """A masked load only where it is needed, as NEON has none and goes lane by lane."""
    return simd.load(pointer, index, LANES) if count >= LANES else simd.load(pointer, index, LANES, count)


@simd.routine
def store_some(pointer, index, vector, count, LANES):
    """A masked store only where it is needed, as AMD's processors take many times longer over one."""
    if count >= LANES:
        simd.store(pointer, index, vector)
    else:
        simd.store(pointer, index, vector, count)


@simd.outlined
def move_tile(tile, pitch, array, image, first, count, channels, LANES, TO_ARRAY):
    """Copies `count` positions from `first` on. The tile must have room for whole vectors in both directions."""
    corner = array.start + (image * array.image + first * array.position + channels.first * array.channel)
    lane_step = channels.per_lane * array.channel
    for column in range(0, channels.columns, LANES):
        lines, used = corner + column // LANES * channels.per_vector * array.channel, channels.columns - column
        if lane_step == 1:
            for position in range(count):
                in_tile, in_array = position * pitch + column, position * array.position
                if TO_ARRAY:
                    store_some(lines, in_array, simd.load(tile, in_tile, LANES), used, LANES)
                else:
                    simd.store(tile, in_tile, load_some(lines, in_array, used, LANES))
        else:
            for position in range(0, count, LANES):
                square = tile + (position * pitch + column)
                _turn(square, pitch, lines + position, lane_step, used, count - position, LANES, TO_ARRAY)


@simd.routine
def _turn(tile, pitch, lines, line_step, channels, positions, LANES, TO_ARRAY):
    square = simd.local(simd.zeros(tile, LANES), LANES)
    for i in simd.unrolled(LANES):
        if TO_ARRAY:
            square[i] = simd.load(tile, i * pitch, LANES)
        elif i < channels:
            square[i] = load_some(lines, i * line_step, positions, LANES)
    simd.transpose(square)
    for i in simd.unrolled(LANES):
        if not TO_ARRAY:
            simd.store(tile, i * pitch, square[i])
        elif i < channels:
            store_some(lines, i * line_step, square[i], positions, LANES)
