"""How threads share out an array: each holds a strip along one axis of the window, with its margins, in registers.

A strip is a tuple of (threads, vector) blocks, one for each position. Sums along it cost no further loads. The
window's other axes, and any too long for registers, are *swept*: the strip is read once for each of their taps.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from tapwise.backends.gpu import blending, indexing, lanes
from tapwise.backends.gpu.indexing import Divisor, Walk, divide, offsets, program_index
from tapwise.backends.gpu.launch import Constant, Multiple, stride
from tapwise.problems.lrn import Norm
from tapwise.problems.spec import Spec

WIDEST_HELD_WINDOW = 17  # the backward pass holds two margins of 16 values then, which still spills no register


class Config(NamedTuple):
    axis: int  # along which strips lie
    length: int
    vector: int  # strips side by side in a thread, where the fastest axis is no part of the window
    num_warps: int
    samples: int  # in one launch


class Sweep(NamedTuple):
    """A swept axis."""

    position: Walk
    size: int
    before: int
    after: int
    span: Divisor
    is_own: Constant  # it is the strips' axis


class Geometry(NamedTuple):
    strips: int
    position: Walk  # where a strip starts on its axis
    size: int  # of that axis
    sweeps: tuple[Sweep, ...]
    taps: int  # of all swept axes together
    before: Constant  # the window's reach along a strip
    after: Constant
    length: Constant
    are_whole: Constant  # no strip overhangs its axis
    vector: Constant
    block: Constant
    wide: Constant


class Access(NamedTuple):
    """How a kernel finds the strips of one array."""

    start: Walk
    stride: Multiple | Constant
    sweep_strides: tuple[int, ...]
    piece: Constant  # positions in one access


def swept_axes(norm: Norm, shape: tuple[int, ...], axis: int) -> list[int]:
    is_held = sum(norm.reach(shape[axis])) < WIDEST_HELD_WINDOW
    return [other for other in norm.axes if other != axis or not is_held]


class Division:
    """The strips of arrays shaped like `output`, numbered in the order of its memory."""

    def __init__(self, norm: Norm, output: Spec, config: Config, wide: bool) -> None:
        self.norm, self.output, self.config, self.wide = norm, output, config, wide
        self.swept = swept_axes(norm, output.shape, config.axis)

    @property
    def grid(self) -> list[int]:
        return [triton.cdiv(self._starts(self.output).size, self.config.vector * 32 * self.config.num_warps)]

    @property
    def geometry(self) -> Geometry:
        shape, config = self.output.shape, self.config
        reaches = {axis: self.norm.reach(shape[axis]) for axis in self.swept}
        sweeps = tuple(
            Sweep(
                self._position(axis),
                shape[axis],
                *reach,
                indexing.divisor(sum(reach) + 1),
                Constant(axis == config.axis),
            )
            for axis, reach in reaches.items()
        )
        before, after = (0, 0) if config.axis in self.swept else self.norm.reach(shape[config.axis])
        return Geometry(
            strips=self._starts(self.output).size,
            position=self._position(config.axis),
            size=shape[config.axis],
            sweeps=sweeps,
            taps=math.prod(sweep.span.size for sweep in sweeps),
            before=Constant(before),
            after=Constant(after),
            length=Constant(config.length),
            # An image's size must not matter to the compiler, so only channels are looked at.
            are_whole=Constant(self.norm.mode == "across" and not sweeps and shape[1] % config.length == 0),
            vector=Constant(config.vector),
            block=Constant(32 * config.num_warps),
            wide=Constant(self.wide),
        )

    def access(self, spec: Spec) -> Access:
        axis = self.config.axis
        in_pieces = self.config.vector == 1 and axis not in self.swept
        return Access(
            start=self._walk(spec),
            stride=stride(spec.strides[axis], self.config.vector),
            sweep_strides=tuple(spec.strides[other] for other in self.swept),
            piece=Constant(math.gcd(indexing.vector_width(spec, [axis]), self.config.length) if in_pieces else 1),
        )

    def _starts(self, spec: Spec) -> Spec:
        """The first elements of the strips."""
        shape, strides, axis = list(spec.shape), list(spec.strides), self.config.axis
        shape[axis], strides[axis] = triton.cdiv(shape[axis], self.config.length), strides[axis] * self.config.length
        return replace(spec, shape=tuple(shape), strides=tuple(strides)).permute(*self.output.order)

    def _walk(self, spec: Spec) -> Walk:
        starts = self._starts(spec)
        if spec.shape[0] == 1:  # a second sample, which no thread reaches, lets it share the kernel of other batches
            starts = replace(starts, shape=(2, *starts.shape), strides=(spec.strides[0], *starts.strides))
        return indexing.walk(starts, self.wide)

    def _position(self, axis: int) -> Walk:
        """Offsets in an array that has a stride along this axis alone are positions on it."""
        strides = tuple(int(other == axis) for other in range(self.output.ndim))
        return self._walk(replace(self.output, strides=strides))


@triton.jit
def locate(geometry):
    """This thread's strip: its number, where it starts on its axis, and where that axis ends for it."""
    index = (program_index(geometry.wide) * geometry.block + tl.arange(0, geometry.block)) * geometry.vector
    return index, offsets(index, geometry.position), tl.where(index < geometry.strips, geometry.size, 0)


@triton.jit
def insides(geometry, place, FIRST: tl.constexpr, STOP: tl.constexpr, STEP: tl.constexpr = 1):
    """For each of a range of positions from the strip's start, whether the array has an element there."""
    _, position, end = place
    # Without a sign, one comparison checks both ends.
    unsigned: tl.constexpr = tl.uint64 if position.dtype == tl.int64 else tl.uint32
    position, end = (position + FIRST).to(unsigned)[:, None], end.to(unsigned)[:, None]
    masks: tl.tuple = ()
    for step in tl.static_range(0, STOP - FIRST, STEP):
        if geometry.are_whole and (FIRST + step >= 0 and FIRST + step < geometry.length):
            masks += (end > 0,)
        else:
            masks += (position + step < end,)
    return masks


@triton.jit
def read(array, access, geometry, place, BEFORE: tl.constexpr, AFTER: tl.constexpr, shift=0):
    """The strip with margins, widened, and 0 outside the array."""
    SKIPPED: tl.constexpr = (
        (access.piece - 1) * BEFORE % access.piece
    )  # positions in the first piece that come too early
    masks = insides(geometry, place, -BEFORE - SKIPPED, geometry.length + AFTER, access.piece)
    start = offsets(place[0], access.start) + shift
    start -= tl.full((), BEFORE + SKIPPED, start.dtype) * access.stride
    pointers = indexing.vectors(array, start, geometry.vector * access.piece)
    strip: tl.tuple = ()
    for k in tl.static_range(len(masks)):
        values = blending.widened(tl.load(pointers, masks[k], 0))
        strip += (values,) if access.piece == 1 else lanes.unpack(values)
        pointers += access.piece * access.stride
    return strip[SKIPPED : SKIPPED + BEFORE + geometry.length + AFTER]


@triton.jit
def write(array, access, geometry, place, strip, blend):
    masks = insides(geometry, place, 0, geometry.length, access.piece)
    pointers = indexing.vectors(array, offsets(place[0], access.start), geometry.vector * access.piece)
    for k in tl.static_range(len(masks)):
        values = strip[k] if access.piece == 1 else lanes.pack(strip[k * access.piece : (k + 1) * access.piece])
        blending.store(pointers, values, masks[k], blend)
        pointers += access.piece * access.stride


@triton.jit
def window_sums(array, access, geometry, place, SQUARED: tl.constexpr, MIRRORED: tl.constexpr):
    """For each position of the strip, the sum over its whole window."""
    BEFORE: tl.constexpr = geometry.after if MIRRORED else geometry.before
    AFTER: tl.constexpr = geometry.before if MIRRORED else geometry.after
    zero = blending.widened(tl.zeros((geometry.block, geometry.vector), array.dtype.element_ty))
    totals = (zero,) * (BEFORE + geometry.length + AFTER)
    for tap in range(geometry.taps):
        shift, moved = _tap(access, geometry, place, tap, MIRRORED)
        strip = read(array, access, geometry, moved, BEFORE, AFTER, shift)
        totals = lanes.added(totals, squares(strip) if SQUARED else strip)
    return sliding_sums(totals, BEFORE + 1 + AFTER)


@triton.jit
def _tap(access, geometry, place, tap, MIRRORED: tl.constexpr):
    """A tap's offset in memory, and the place as seen from it, which is empty if the tap is outside the array."""
    index, position, end = place
    tap, shift = tl.cast(tap, index.dtype), tl.full((), 0, index.dtype)
    for k in tl.static_range(len(geometry.sweeps)):
        rest = divide(tap, geometry.sweeps[k].span)
        first = geometry.sweeps[k].after if MIRRORED else geometry.sweeps[k].before
        step = tap - rest * geometry.sweeps[k].span.size - first
        if geometry.sweeps[k].is_own:
            position += step
        else:
            across = offsets(index, geometry.sweeps[k].position) + step
            end = tl.where((across >= 0) & (across < geometry.sweeps[k].size), end, 0)
        tap, shift = rest, shift + step * access.sweep_strides[k]
    return shift, (index, position, end)


@triton.jit
def squares(strip):
    return [value * value for value in strip]


@triton.jit
def sliding_sums(strip, WIDTH: tl.constexpr):
    """The sum of each `WIDTH` neighbours, by doubling. Nothing is subtracted, so no value outlives its windows."""
    if WIDTH == 1:
        return strip
    elif WIDTH % 2 == 1:
        return lanes.added(sliding_sums(strip[: len(strip) - 1], WIDTH - 1), strip[WIDTH - 1 :])
    else:
        halves = sliding_sums(strip, WIDTH // 2)
        return lanes.added(halves[: len(halves) - WIDTH // 2], halves[WIDTH // 2 :])
