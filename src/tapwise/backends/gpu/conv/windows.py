"""An image as a matrix that is never stored: a row for each output position, a column for each (tap, channel)."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tapwise.backends.gpu import indexing
from tapwise.backends.gpu.indexing import Divisor, Walk, divide
from tapwise.backends.gpu.launch import Constant, Multiple, needs_wide_indices, stride
from tapwise.backends.gpu.matmul import precision, within
from tapwise.backends.schedule import Schedule, View
from tapwise.problems.conv import Conv, ConvBackwardFilter, ConvPass
from tapwise.problems.spec import ALIGNMENT, Spec, channels_last
from tapwise.problems.window import Window


class Axis(NamedTuple):
    """The run-time sizes of one spatial axis."""

    output: Divisor
    kernel: Divisor
    size: int
    stride: int
    dilation: int
    padding: int

    def band(self, top: int, rows: int) -> "Axis":
        """For `rows` of the outputs, from `top` on."""
        return self._replace(output=indexing.divisor(rows), padding=self.padding - top * self.stride)


def axes_of(window: Window) -> tuple[Axis, ...]:
    """Innermost first."""
    divisors = (map(indexing.divisor, values) for values in (window.output, window.kernel))
    return tuple(map(Axis, *divisors, window.image, window.stride, window.dilation, window.before))[::-1]


class Place(NamedTuple):
    """How a kernel finds (position, channel) in an image of any strides."""

    positions: Walk
    channel: Multiple | Constant
    position_vector: Constant
    channel_vector: Constant


def place_of(view: View, wide: bool) -> Place:
    axes = (0, *range(2, view.spec.ndim))
    vectors = (Constant(indexing.vector_width(view.spec, along)) for along in (axes, (1,)))
    return Place(indexing.walk(view.spec, wide, axes), stride(view.spec.strides[1], 1), *vectors)


@dataclass(frozen=True)
class Layer:
    """The compile-time sizes."""

    groups: int
    inputs: int  # of a group
    slots: int  # those, and the zeros that follow them in the staged input
    outputs: int  # of a group
    depth: int  # columns of a group
    precision: str
    wide: bool


def slots_of(problem: ConvPass) -> int:
    """A group's channels are padded until a pixel is one or more wide loads, which can be asynchronous."""
    inputs, vector = problem.sizes.group_inputs, ALIGNMENT // next(iter(problem.operands.values())).itemsize
    if is_pointwise(problem) or inputs % (vector // 2) == 0 or inputs == 1:
        return inputs
    return inputs + -inputs % (vector // 2 if inputs < vector // 2 else vector)


def is_pointwise(problem: ConvPass) -> bool:
    window = problem.sizes.window
    return math.prod(window.kernel + window.stride) == 1 and not any(window.before + window.after)


def arguments(schedule: Schedule, problem: Conv | ConvBackwardFilter, x: View, *scratch: Spec) -> dict[str, Any]:
    """What `gather` takes. A pointwise layer is read in place, and any other channels last."""
    sizes, window, slots = problem.sizes, problem.sizes.window, slots_of(problem)
    padded = x.spec.dense((sizes.batch, sizes.groups * slots, *map(max, window.padded, window.image)))
    wide = needs_wide_indices([*problem.operands.values(), padded, *scratch])
    products = precision(problem.dtype, schedule.target)
    layer = Layer(sizes.groups, sizes.group_inputs, slots, sizes.group_outputs, window.taps * slots, products, wide)
    positions = sizes.batch * sizes.pixels
    return {
        "x": x if is_pointwise(problem) else with_slots(schedule, x, sizes.groups, slots),
        "geometry": place_of(x, wide) if is_pointwise(problem) else axes_of(window),
        "rows": Multiple(positions, math.gcd(sizes.pixels, ALIGNMENT // x.spec.itemsize)),
        "LAYER": layer,
        "POINTWISE": is_pointwise(problem),
    }


def with_slots(schedule: Schedule, view: View, groups: int, slots: int) -> View:
    """An image or weights, channels last and without gaps, with each group's channels padded by zeros to `slots`."""
    count, channels, *spatial = view.spec.shape
    order = channels_last(view.spec.ndim)
    if channels == groups * slots:
        return schedule.staged_input(view, view.spec.dtype, order)
    padded = schedule.zeros((count, groups * slots, *spatial), view.spec.dtype, order)
    by_group = padded.reshape(count, groups, slots, *spatial).narrow(2, 0, channels // groups)
    schedule.copy(view.reshape(*by_group.spec.shape), by_group)
    return padded


@triton.jit
def pointers(array, place, position, channel):
    """(position, channel). What is known of alignment lets either order move in whole vectors."""
    at = indexing.offsets(position, place.positions)[:, None] + (channel.to(position.dtype) * place.channel)[None, :]
    if place.position_vector > 1:
        at = tl.max_contiguous(tl.multiple_of(at, [place.position_vector, 1]), [place.position_vector, 1])
    elif place.channel_vector > 1:
        at = indexing.offsets(position, place.positions) // place.channel_vector * place.channel_vector
        at = at[:, None] + channel[None, :]
    return array + at


@triton.jit
def slide(axes, position, tap, live, RUN: tl.constexpr):
    """Each position's image, its window's first pixel, and each tap's distance from that; and an image's pixels.

    `live` comes back without the padding. `tap` is constant over runs of `RUN`, or one number if that is 0.
    """
    first, distance, pixels = tl.zeros_like(position), tl.zeros_like(tap), tl.full((), 1, position.dtype)
    for k in tl.static_range(len(axes)):
        outer_position, outer_tap = divide(position, axes[k].output), divide(tap, axes[k].kernel)
        origin = (position - outer_position * axes[k].output.size) * axes[k].stride - axes[k].padding
        reach = (tap - outer_tap * axes[k].kernel.size) * axes[k].dilation
        if RUN:
            reach = tl.max_constancy(reach, RUN)
        live &= within(origin[:, None] + reach, axes[k].size)
        position, tap = outer_position, outer_tap
        first, distance, pixels = first + origin * pixels, distance + reach * pixels, pixels * axes[k].size
    return position, first, distance, pixels, live


@triton.jit
def gather(x, geometry, row, rows, group, start, LAYER: tl.constexpr, POINTWISE: tl.constexpr, COLUMNS: tl.constexpr):
    """The rows `row` of a group's matrix, in `COLUMNS` columns from `start`. Padding reads as zero."""
    column = start + tl.arange(0, COLUMNS).to(row.dtype)
    live = (row < rows)[:, None]
    if LAYER.depth % COLUMNS:
        live &= (column < LAYER.depth)[None, :]
    if POINTWISE:
        return tl.load(pointers(x, geometry, row, group * LAYER.inputs + column), live, 0)
    else:
        if LAYER.slots % COLUMNS == 0:  # one tap, whose arithmetic is done once for the whole program
            image, first, distance, pixels, live = slide(geometry, row, start // LAYER.slots, live, 0)
        else:
            RUN: tl.constexpr = min(LAYER.slots & (0 - LAYER.slots), COLUMNS)
            image, first, distance, pixels, live = slide(geometry, row, column // LAYER.slots, live, RUN)
        CHANNELS: tl.constexpr = LAYER.groups * LAYER.slots
        along_row = distance * CHANNELS + group * LAYER.slots + column % LAYER.slots
        return tl.load(x + ((image * pixels + first) * CHANNELS)[:, None] + along_row[None, :], live, 0)


@triton.jit
def store_unpadded(matrix, values, row, live, start, LAYER: tl.constexpr):
    """Stores the columns from `start` on into rows that have no slots for zeros."""
    column = start + tl.arange(0, values.shape[1])[None, :]
    live = live[:, None] & (column < LAYER.depth)
    if LAYER.slots > LAYER.inputs:
        live &= column % LAYER.slots < LAYER.inputs
        column = column // LAYER.slots * LAYER.inputs + column % LAYER.slots
    tl.store(matrix + row[:, None] * (LAYER.depth // LAYER.slots * LAYER.inputs) + column, values, live)
