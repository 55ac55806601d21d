"""What happens to sums on their way to a result: bias, residual, activation and blend. Also the bias's gradient.

Only an activation that is more than a clamp is compiled in, so most calls share one kernel.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tapwise.backends.conv import lifted
from tapwise.backends.cpu import activations, simd
from tapwise.backends.cpu.conv.images import Image, at, load_lanes, store_lanes
from tapwise.backends.cpu.isa import isa_of
from tapwise.backends.cpu.launch import Constant, launch
from tapwise.backends.schedule import Schedule, View
from tapwise.problems import dtypes
from tapwise.problems.activation import Activation
from tapwise.problems.conv import ConvBackwardFilter
from tapwise.problems.problem import OVERWRITE, Blend

BIAS_PARTS = 16  # of a channels-last dy that threads sum apart; a constant, so that the bits do not depend on them


class Epilogue(NamedTuple):
    """A kernel's argument. An absent operand is a stand-in that is never read."""

    y: Image
    residual: Image
    bias: Any
    has_bias: bool
    has_residual: bool
    blends: bool
    is_plain: bool  # `clamp` is all that is left to do after the bias
    floor: Any
    ceiling: Any
    ACTIVATION: Any
    coefficients: Any
    result: Any
    existing: Any

    @classmethod
    def create(
        cls,
        schedule: Schedule,
        y: View,
        bias: View | None = None,
        residual: View | None = None,
        activation: Activation | None = None,
        blend: Blend = OVERWRITE,
    ) -> "Epilogue":
        real = np.dtype(dtypes.accumulator(y.spec.dtype)).type
        floor, ceiling, curve = _as_clamp(activation or Activation("identity"))
        bias = bias and schedule.staged_input(bias, y.spec.dtype)
        present = bias is not None, residual is not None, blend != OVERWRITE
        is_plain = residual is None and blend == OVERWRITE and curve.kind == "identity"
        with np.errstate(over="ignore"):
            bounds, weights = (real(floor), real(ceiling)), tuple(map(real, blend))
        operands = Image.of(y), Image.of(residual or y), bias or y
        return cls._make((*operands, *present, is_plain, *bounds, *activations.value(curve), *weights))


def _as_clamp(activation: Activation) -> tuple[float, float, Activation]:
    """The bounds of a clamp, and what is left to do after it."""
    if activation.kind in ("relu", "clipped_relu"):
        return 0.0, min(activation.coefficients, default=math.inf), Activation("identity")
    return -math.inf, math.inf, activation


@simd.routine
def store_channels(epilogue, sums, sample, channel, plane, row, column, count, LANES):
    """Finishes and writes the results of up to `count` channels at one position."""
    if epilogue.has_bias:
        sums += load_lanes(epilogue.bias + channel, 1, count, LANES)
    y, residual = epilogue.y, epilogue.residual
    y_at, residual_at = at(y, sample, channel, plane, row, column), at(residual, sample, channel, plane, row, column)
    finish(epilogue, sums, y_at, y.channel, residual_at, residual.channel, count, LANES)


@simd.routine
def store_columns(epilogue, sums, sample, channel, plane, row, column, count, LANES):
    """Finishes and writes the results of up to `count` neighbours in one row of one channel."""
    if epilogue.has_bias:
        sums += epilogue.bias[channel]
    y, residual = epilogue.y, epilogue.residual
    y_at, residual_at = at(y, sample, channel, plane, row, column), at(residual, sample, channel, plane, row, column)
    finish(epilogue, sums, y_at, y.column, residual_at, residual.column, count, LANES)


@simd.routine
def finish(epilogue, sums, y, y_step, residual, residual_step, count, LANES):
    """All but the bias, for a kernel that keeps its own pointers. The steps are those between lanes."""
    if epilogue.has_residual:
        sums += load_lanes(residual, residual_step, count, LANES)
    value = activate(epilogue, sums)
    if epilogue.blends:
        value *= epilogue.result
        if epilogue.existing != 0:
            value = simd.fma(load_lanes(y, y_step, count, LANES), epilogue.existing, value)
    store_lanes(y, y_step, value, count, LANES)


@simd.routine
def activate(epilogue, sums):
    return epilogue.ACTIVATION(clamp(epilogue, sums), epilogue.coefficients)


@simd.routine
def clamp(epilogue, sums):
    return simd.minimum(epilogue.ceiling, simd.maximum(epilogue.floor, sums))


def add_bias_gradient(schedule: Schedule, problem: ConvBackwardFilter) -> None:
    """Adds the steps that write `dbias`, if it is wanted: one more pass over `dy`, summed in float64."""
    if problem.dbias is None:
        return
    dy, (batch, channels, *spatial) = schedule["dy"], problem.dy.shape
    lanes = isa_of(schedule.target).lanes("float64")
    across = dy.spec.strides[1] == 1 and channels > 1
    if not across and dy.spec.reshape(batch, channels, math.prod(spatial)):
        dy = dy.reshape(batch, channels, math.prod(spatial))
    _, _, planes, rows, columns = lifted(dy, 3).spec.shape
    lines, share = batch * planes * rows, 32 * lanes if across else 1
    parts = min(lines, BIAS_PARTS) if across else 1
    with schedule.scope():
        sums = schedule.scratch((parts, channels + -channels % lanes), "float64")
        launch(
            *(schedule, _sum_lines, parts * -(-channels // share), problem.dy.nbytes),
            dy=Image.of(dy),
            sums=sums,
            pitch=sums.spec.shape[1],
            shape=(lines, channels, planes, rows, columns),
            parts=parts,
            share=share,
            LANES=Constant(lanes),
        )
        dbias = schedule["dbias"]
        launch(
            *(schedule, _sum_parts, 1, 0),
            sums=sums,
            pitch=sums.spec.shape[1],
            parts=parts,
            dbias=dbias,
            step=dbias.spec.strides[0],
            channels=channels,
            blend=tuple(map(float, problem.blend)),
        )


@simd.routine
def _sum_lines(task, worker, dy, sums, pitch, shape, parts, share, LANES):
    lines, channels, planes, rows, columns = shape
    part, first = task % parts, task // parts * share
    count = simd.minimum(share, channels - first)
    own = sums + (part * pitch + first)
    for channel in range(share if share == 1 else count + -count % LANES):
        own[channel] = 0
    for line in range(lines * part // parts, lines * (part + 1) // parts):
        start = at(dy, line // rows // planes, first, line // rows % planes, line % rows, 0)
        if share == 1:
            total = simd.zeros(own, LANES)
            for column in range(0, columns, LANES):
                total += simd.convert(load_lanes(start + column * dy.column, dy.column, columns - column, LANES), own)
            own[0] += simd.total(total)
        else:
            for column in range(columns):
                for channel in range(0, count, LANES):
                    values = load_lanes(start + (column * dy.column + channel), 1, count - channel, LANES)
                    simd.store(own, channel, simd.load(own, channel, LANES) + simd.convert(values, own))


@simd.routine
def _sum_parts(task, worker, sums, pitch, parts, dbias, step, channels, blend):
    for channel in range(channels):
        total = 0.0
        for part in range(parts):
            total += sums[part * pitch + channel]
        dbias[channel * step] = total * blend[0] + (dbias[channel * step] * blend[1] if blend[1] != 0 else 0.0)
