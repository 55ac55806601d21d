"""Any convolution as a matrix product whose left operand is gathered from the input as it is needed.

Because (tap, channel) is one flat axis, a layer with few channels still fills its tiles.
"""

from collections.abc import Iterator
from typing import NamedTuple

import triton
import triton.language as tl

from tapwise.backends.algorithm import DETERMINISTIC, Solver, Target
from tapwise.backends.conv import AsForward, oriented
from tapwise.backends.gpu import blending, weights
from tapwise.backends.gpu.conv import epilogue, windows
from tapwise.backends.gpu.indexing import program_index
from tapwise.backends.gpu.launch import launch
from tapwise.backends.gpu.matmul import Tiling, accumulator, dot
from tapwise.backends.schedule import Schedule
from tapwise.problems.conv import Conv, ConvBackwardFilter


class Forward(Solver[Conv, Tiling]):
    def configs(self, problem: Conv, target: Target) -> Iterator[Tiling]:
        sizes = problem.sizes
        rows, depth = sizes.batch * sizes.pixels, sizes.window.taps * windows.slots_of(problem)
        yield Tiling.of(rows, sizes.group_outputs, depth, problem.dtype, target, sizes.groups)

    def attributes(self, problem: Conv, config: Tiling) -> frozenset[str]:
        return frozenset({DETERMINISTIC})

    def schedule(self, problem: Conv, config: Tiling, schedule: Schedule) -> None:
        sizes, residual = problem.sizes, schedule.get("residual")
        arguments = windows.arguments(schedule, problem, schedule["x"])
        layer = arguments["LAYER"]
        tiles = triton.cdiv(sizes.batch * sizes.pixels, config.rows) * triton.cdiv(layer.outputs, config.columns)
        launch(
            schedule,
            _forward,
            [tiles * sizes.groups],
            **arguments,
            **epilogue.arguments(schedule, problem),
            w=windows.with_slots(schedule, oriented(schedule["w"], problem), 1, layer.slots),
            residual_place=residual and windows.place_of(residual, layer.wide),
            y=schedule["y"],
            y_place=windows.place_of(schedule["y"], layer.wide),
            **config.arguments,
        )


class BackwardData(AsForward):
    forward = Forward()


class FilterConfig(NamedTuple):
    tiling: Tiling  # of (tap, channel) by output channels, summed over positions
    splits: int


class BackwardFilter(Solver[ConvBackwardFilter, FilterConfig]):
    def configs(self, problem: ConvBackwardFilter, target: Target) -> Iterator[FilterConfig]:
        sizes = problem.sizes
        shape = (sizes.window.taps * windows.slots_of(problem), sizes.group_outputs, sizes.batch * sizes.pixels)
        tiling, splits = Tiling.split(*shape, problem.dtype, target, sizes.groups)
        yield from (FilterConfig(tiling, count) for count in dict.fromkeys((splits, 1)))

    def attributes(self, problem: ConvBackwardFilter, config: FilterConfig) -> frozenset[str]:
        return frozenset({DETERMINISTIC})

    def schedule(self, problem: ConvBackwardFilter, config: FilterConfig, schedule: Schedule) -> None:
        tiling, dy = config.tiling, schedule["dy"]
        weights.bias_gradient(schedule, dy, schedule.get("dbias"), problem.blend)
        arguments = windows.arguments(schedule, problem, schedule["x"])
        layer = arguments["LAYER"]
        tiles = triton.cdiv(layer.depth, tiling.rows) * triton.cdiv(layer.outputs, tiling.columns)
        with weights.partial_gradients(schedule, oriented(schedule["dw"], problem), config.splits, problem.blend) as dw:
            launch(
                schedule,
                _backward_filter,
                [tiles * layer.groups, config.splits],
                **arguments,
                dy=dy,
                dy_place=windows.place_of(dy, layer.wide),
                partials=dw,
                **tiling.arguments,
            )


@triton.jit
def _forward(
    x, w, bias, residual, y, geometry, rows, bias_stride, residual_place, y_place, coefficients, blend,
    ACTIVATION: tl.constexpr, LAYER: tl.constexpr, POINTWISE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    COLUMN_TILES: tl.constexpr = (LAYER.outputs + TILE.columns - 1) // TILE.columns
    program = program_index(LAYER.wide)
    column = program % COLUMN_TILES * TILE.columns + tl.arange(0, TILE.columns)
    group = program // COLUMN_TILES % LAYER.groups
    row = program // (COLUMN_TILES * LAYER.groups) * TILE.rows + tl.arange(0, TILE.rows)
    output, live_outputs = group * LAYER.outputs + column, (column < LAYER.outputs)[None, :]

    total = tl.zeros((TILE.rows, TILE.columns), accumulator(x.dtype.element_ty))
    for step in range(0, LAYER.depth, TILE.depth):
        start = tl.cast(step, program.dtype)
        k = (start + tl.arange(0, TILE.depth))[:, None]
        taps = tl.load(w + output[None, :] * LAYER.depth + k, (k < LAYER.depth) & live_outputs, 0)
        inputs = windows.gather(x, geometry, row, rows, group, start, LAYER, POINTWISE, TILE.depth)
        total = dot(inputs, taps, total, LAYER.precision)

    live = (row < rows)[:, None] & live_outputs
    if bias is not None:
        total += tl.load(bias + output[None, :] * bias_stride, live_outputs).to(total.dtype)
    if residual is not None:
        total += tl.load(windows.pointers(residual, residual_place, row, output), live).to(total.dtype)
    if ACTIVATION is not None:
        total = ACTIVATION(total, coefficients)
    blending.store(windows.pointers(y, y_place, row, output), total, live, blend)


@triton.jit
def _backward_filter(
    x, dy, partials, geometry, rows, dy_place, LAYER: tl.constexpr, POINTWISE: tl.constexpr, TILE: tl.constexpr
):
    ROW_TILES: tl.constexpr = (LAYER.depth + TILE.rows - 1) // TILE.rows
    COLUMN_TILES: tl.constexpr = (LAYER.outputs + TILE.columns - 1) // TILE.columns
    program, split = program_index(LAYER.wide), tl.program_id(1)
    start = program % ROW_TILES * TILE.rows
    column = program // ROW_TILES % COLUMN_TILES * TILE.columns + tl.arange(0, TILE.columns)
    group = program // (ROW_TILES * COLUMN_TILES)
    output, live_outputs = group * LAYER.outputs + column, (column < LAYER.outputs)[None, :]

    total = tl.zeros((TILE.rows, TILE.columns), partials.dtype.element_ty)
    for first in range(split.to(program.dtype) * TILE.depth, rows, tl.num_programs(1) * TILE.depth):
        row = first + tl.arange(0, TILE.depth).to(program.dtype)
        gradient = tl.load(windows.pointers(dy, dy_place, row, output), (row < rows)[:, None] & live_outputs, 0)
        inputs = windows.gather(x, geometry, row, rows, group, start, LAYER, POINTWISE, TILE.rows)
        total = dot(inputs.T, gradient, total, LAYER.precision)

    copy = split.to(tl.int64) * (LAYER.groups * LAYER.outputs)
    windows.store_unpadded(partials, total.T, copy + output, column < LAYER.outputs, start, LAYER)
