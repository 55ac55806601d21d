"""Any convolution as a matrix product whose left operand is gathered from the input as it is needed.

A row is an output position, and the depth runs over (tap, channel of the group). Because the depth is one flat axis,
a layer with few channels still fills its tiles. The input is read channels last.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tapwise.backends.algorithm import DETERMINISTIC, Solver, Target
from tapwise.backends.conv import AsForward, oriented
from tapwise.backends.gpu import activations, blending, indexing, weights
from tapwise.backends.gpu.indexing import Divisor, divide, program_index
from tapwise.backends.gpu.launch import launch, needs_wide_indices, stride
from tapwise.backends.gpu.matmul import Tiling, accumulator, dot, precision, within
from tapwise.backends.schedule import Schedule, View
from tapwise.problems.conv import Conv, ConvBackwardFilter
from tapwise.problems.spec import channels_last


class Axis(NamedTuple):
    """The run-time sizes of one spatial axis."""

    output: Divisor
    kernel: Divisor
    size: int
    stride: int
    dilation: int
    padding: int


@dataclass(frozen=True)
class Layer:
    groups: int
    inputs: int  # of a group
    outputs: int  # of a group
    depth: int
    precision: str
    wide: bool


class Forward(Solver[Conv, Tiling]):
    def configs(self, problem: Conv, target: Target) -> Iterator[Tiling]:
        sizes = problem.sizes
        rows, depth = sizes.batch * sizes.pixels, sizes.window.taps * sizes.group_inputs
        yield Tiling.of(rows, sizes.group_outputs, depth, problem.dtype, target, sizes.groups)

    def attributes(self, problem: Conv, config: Tiling) -> frozenset[str]:
        return frozenset({DETERMINISTIC})

    def schedule(self, problem: Conv, config: Tiling, schedule: Schedule) -> None:
        sizes, bias, residual = problem.sizes, schedule.get("bias"), schedule.get("residual")
        arguments = _gather_arguments(problem, config, schedule)
        activation, coefficients = (
            activations.value(problem.activation, problem.dtype) if problem.activation else (None, None)
        )

        def place(view: View) -> tuple[Any, ...]:
            rows = indexing.walk(view.spec, arguments["LAYER"].wide, (0, *range(2, view.spec.ndim)))
            return rows, stride(view.spec.strides[1])

        launch(
            schedule,
            _forward,
            (-(-arguments["rows"] // config.rows) * -(-sizes.group_outputs // config.columns) * sizes.groups,),
            **arguments,
            w=weights.packed(schedule, oriented(schedule["w"], problem), sizes.groups, problem.dtype),
            bias=bias,
            bias_stride=bias and bias.spec.strides[0],
            residual=residual,
            residual_place=residual and place(residual),
            y=schedule["y"],
            y_place=place(schedule["y"]),
            coefficients=coefficients,
            blend=blending.weights(problem.blend, problem.dtype),
            ACTIVATION=activation,
            Y_MULTIPLE=indexing.vector_width(problem.y, (1,)),
        )


class BackwardData(AsForward):
    forward = Forward()


class FilterConfig(NamedTuple):
    tiling: Tiling  # of output channels by (tap, channel), summed over positions
    splits: int


class BackwardFilter(Solver[ConvBackwardFilter, FilterConfig]):
    def configs(self, problem: ConvBackwardFilter, target: Target) -> Iterator[FilterConfig]:
        sizes = problem.sizes
        shape = (sizes.group_outputs, sizes.window.taps * sizes.group_inputs, sizes.batch * sizes.pixels)
        tiling, splits = Tiling.split(*shape, problem.dtype, target, sizes.groups)
        yield from (FilterConfig(tiling, count) for count in dict.fromkeys((splits, 1)))

    def attributes(self, problem: ConvBackwardFilter, config: FilterConfig) -> frozenset[str]:
        return frozenset({DETERMINISTIC})

    def schedule(self, problem: ConvBackwardFilter, config: FilterConfig, schedule: Schedule) -> None:
        sizes, tiling, order = problem.sizes, config.tiling, channels_last(problem.dy.ndim)
        arguments = _gather_arguments(problem, tiling, schedule)
        dy = schedule.staged_input(schedule["dy"], problem.dtype, order).permute(*order)
        with weights.partial_bias_gradients(schedule, schedule.get("dbias"), problem.blend) as partials:
            weights.add_bias_gradient(schedule, dy.reshape(arguments["rows"], sizes.out_channels), partials)
        tiles = -(-sizes.group_outputs // tiling.rows) * -(-arguments["LAYER"].depth // tiling.columns)
        dw = oriented(schedule["dw"], problem)
        with weights.partial_gradients(schedule, dw, config.splits, problem.blend) as partials:
            launch(
                schedule, _backward_filter, (tiles * sizes.groups, config.splits), **arguments, dy=dy, partials=partials
            )


def _gather_arguments(problem: Conv | ConvBackwardFilter, tiling: Tiling, schedule: Schedule) -> dict[str, Any]:
    sizes, window = problem.sizes, problem.sizes.window
    wide = needs_wide_indices([*problem.operands.values(), problem.x.dense(window.padded)])
    depth, products = window.taps * sizes.group_inputs, precision(problem.dtype, schedule.target)
    divisors = (map(indexing.divisor, values) for values in (window.output, window.kernel))
    return {
        "x": schedule.staged_input(schedule["x"], problem.dtype, channels_last(problem.x.ndim)),
        "axes": tuple(map(Axis, *divisors, window.image, window.stride, window.dilation, window.before)),
        "rows": sizes.batch * sizes.pixels,
        "LAYER": Layer(sizes.groups, sizes.group_inputs, sizes.group_outputs, depth, products, wide),
        "TILE": tiling,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }


@triton.jit
def _gather(x, axes, row, rows, group, k, LAYER: tl.constexpr):
    """The input under each of the output positions `row`, at each (tap, channel) `k`. Padding reads as zero."""
    live = (row < rows)[:, None] & (k < LAYER.depth)[None, :]
    tap, row_index, tap_index = k // LAYER.inputs, tl.zeros_like(row), tl.zeros_like(k)
    RUN: tl.constexpr = min(
        LAYER.inputs & (0 - LAYER.inputs), k.shape[0]
    )  # of `k` with one tap, which makes one wide load
    step = tl.full((), 1, row.dtype)
    for inward in tl.static_range(len(axes)):
        axis = axes[len(axes) - 1 - inward]
        outer_row, outer_tap = divide(row, axis.output), divide(tap, axis.kernel)
        origin = (row - outer_row * axis.output.size) * axis.stride - axis.padding
        reach = tl.max_constancy((tap - outer_tap * axis.kernel.size) * axis.dilation, RUN)
        live &= within(origin[:, None] + reach[None, :], axis.size)
        row, tap = outer_row, outer_tap
        row_index, tap_index, step = row_index + origin * step, tap_index + reach * step, step * axis.size
    CHANNELS: tl.constexpr = LAYER.groups * LAYER.inputs
    channel = group * LAYER.inputs + k % LAYER.inputs
    return tl.load(
        x + ((row * step + row_index) * CHANNELS)[:, None] + (tap_index * CHANNELS + channel)[None, :], live, 0
    )


@triton.jit
def _pointers(array, place, row, output, MULTIPLE: tl.constexpr):
    starts = indexing.offsets(row, place[0])
    if MULTIPLE > 1:
        starts = starts // MULTIPLE * MULTIPLE
    return array + starts[:, None] + output[None, :] * place[1]


@triton.jit
def _forward(
    x, w, bias, residual, y, axes, rows, bias_stride, residual_place, y_place, coefficients, blend,
    ACTIVATION: tl.constexpr, Y_MULTIPLE: tl.constexpr, LAYER: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    COLUMN_TILES: tl.constexpr = (LAYER.outputs + TILE.columns - 1) // TILE.columns
    program = program_index(LAYER.wide)
    column, group = (
        program % COLUMN_TILES * TILE.columns + tl.arange(0, TILE.columns),
        program // COLUMN_TILES % LAYER.groups,
    )
    row = program // (COLUMN_TILES * LAYER.groups) * TILE.rows + tl.arange(0, TILE.rows)
    output, live_outputs = group * LAYER.outputs + column, (column < LAYER.outputs)[None, :]

    total = tl.zeros((TILE.rows, TILE.columns), accumulator(x.dtype.element_ty))
    for start in range(0, LAYER.depth, TILE.depth):
        k = start + tl.arange(0, TILE.depth).to(program.dtype)
        taps = tl.load(w + output[None, :] * LAYER.depth + k[:, None], (k < LAYER.depth)[:, None] & live_outputs, 0)
        total = dot(_gather(x, axes, row, rows, group, k, LAYER), taps, total, LAYER.precision)

    live = (row < rows)[:, None] & live_outputs
    if bias is not None:
        total += tl.load(bias + output[None, :] * bias_stride, live_outputs).to(total.dtype)
    if residual is not None:
        total += tl.load(_pointers(residual, residual_place, row, output, 1), live).to(total.dtype)
    if ACTIVATION is not None:
        total = ACTIVATION(total, coefficients)
    blending.store(_pointers(y, y_place, row, output, Y_MULTIPLE), total, live, blend)


@triton.jit
def _backward_filter(x, dy, partials, axes, rows, LAYER: tl.constexpr, TILE: tl.constexpr):
    COLUMN_TILES: tl.constexpr = (LAYER.depth + TILE.columns - 1) // TILE.columns
    OUTPUT_TILES: tl.constexpr = (LAYER.outputs + TILE.rows - 1) // TILE.rows
    program, split = program_index(LAYER.wide), tl.program_id(1)
    k = program % COLUMN_TILES * TILE.columns + tl.arange(0, TILE.columns)
    index = program // COLUMN_TILES % OUTPUT_TILES * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    group = program // (COLUMN_TILES * OUTPUT_TILES)
    output, live_outputs = group * LAYER.outputs + index, index < LAYER.outputs

    total = tl.zeros((TILE.rows, TILE.columns), partials.dtype.element_ty)
    for start in range(split.to(program.dtype) * TILE.depth, rows, tl.num_programs(1) * TILE.depth):
        row = start + tl.arange(0, TILE.depth).to(program.dtype)
        gradient = tl.load(
            dy + row[None, :] * (LAYER.groups * LAYER.outputs) + output, live_outputs & (row < rows)[None, :], 0
        )
        total = dot(gradient, _gather(x, axes, row, rows, group, k, LAYER), total, LAYER.precision)
    partials += split.to(tl.int64) * (LAYER.groups * LAYER.outputs * LAYER.depth)
    tl.store(partials + output * LAYER.depth + k[None, :], total, live_outputs & (k < LAYER.depth)[None, :])
