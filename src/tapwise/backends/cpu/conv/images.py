"""Arrays shaped (N, C, *spatial) as a kernel sees them: three spatial axes, with any strides."""

from typing import Any, NamedTuple

from tapwise.backends.conv import lifted
from tapwise.backends.cpu import simd
from tapwise.backends.schedule import View


class Image(NamedTuple):
    """A pointer, and the stride of each axis."""

    start: Any
    sample: int
    channel: int
    plane: int
    row: int
    column: int

    @classmethod
    def of(cls, view: View) -> "Image":
        view = lifted(view, 3) if view.spec.ndim < 5 else view
        return cls(view, *view.spec.strides)


@simd.routine
def at(image, sample, channel, plane, row, column):
    """A pointer to an element."""
    within = plane * image.plane + row * image.row + column * image.column
    return image.start + (sample * image.sample + channel * image.channel + within)


@simd.routine
def load_lanes(pointer, step, count, LANES):
    """At most `count` elements that lie `step` apart, then zeros. It is slow unless `step` is 1."""
    if step != 1:
        return _gather(pointer, step, count, LANES)
    return simd.load(pointer, 0, LANES) if count >= LANES else simd.load(pointer, 0, LANES, count)


@simd.routine
def store_lanes(pointer, step, vector, count, LANES):
    """The reverse of `load_lanes`. It masks only where it must, as AMD's processors take far longer over that."""
    if step != 1:
        _scatter(pointer, step, vector, count, LANES)
    elif count >= LANES:
        simd.store(pointer, 0, vector)
    else:
        simd.store(pointer, 0, vector, count)


@simd.outlined
def _gather(pointer, step, count, LANES):
    vector = simd.zeros(pointer, LANES)
    for index in range(simd.minimum(count, LANES)):
        vector = simd.select(simd.iota(LANES) == index, pointer[index * step], vector)
    return vector


@simd.outlined
def _scatter(pointer, step, vector, count, LANES):
    for index in simd.unrolled(LANES):
        if index < count:
            pointer[index * step] = simd.lane(vector, index)
