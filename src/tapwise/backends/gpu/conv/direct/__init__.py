"""Convolution without tensor cores, for groups too small to fill them: depthwise layers and other narrow ones.

It reads and writes both memory orders in place.
"""

from collections.abc import Iterator
from typing import NamedTuple

import triton

from tapwise.backends.algorithm import DETERMINISTIC, REPRODUCIBLE, Solver, Target
from tapwise.backends.conv import oriented
from tapwise.backends.gpu import weights
from tapwise.backends.gpu.conv import epilogue
from tapwise.backends.gpu.conv.direct import kernels
from tapwise.backends.gpu.conv.direct.division import Division, Layer, Tile
from tapwise.backends.gpu.indexing import divisor
from tapwise.backends.gpu.launch import Constant, launch, needs_wide_indices
from tapwise.backends.schedule import Schedule, View
from tapwise.problems import dtypes
from tapwise.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass
from tapwise.problems.spec import channels_last

_TEAM = 32  # threads of a warp that share a channel, and add up their sums before they write them


def _is_narrow(problem: ConvPass) -> bool:
    """Whether a tensor core would have too little to do: in small groups, or with a few targets for each source."""
    layer = Layer.of(problem)
    return layer.group_targets <= 4 or layer.group_sources == 1


def _source(schedule: Schedule, view: View, tile: Tile) -> View:
    if tile.planar and view.spec.image_order[-1] == 1:
        return schedule.staged_input(view, view.spec.dtype)
    return view


class _Images[ProblemT: (Conv, ConvBackwardData)](Solver[ProblemT, Tile]):
    def configs(self, problem: ProblemT, target: Target) -> Iterator[Tile]:
        yield Layer.of(problem).tile(problem.operands[problem.inputs[0]])

    def attributes(self, problem: ProblemT, config: Tile) -> frozenset[str]:
        return REPRODUCIBLE

    def favours(self, problem: ProblemT, config: Tile, target: Target) -> bool:
        return _is_narrow(problem)

    def schedule(self, problem: ProblemT, config: Tile, schedule: Schedule) -> None:
        division = Division(Layer.of(problem), config)
        source, w = _source(schedule, schedule[problem.inputs[0]], config), _packed(schedule, problem)
        target, residual = schedule[problem.outputs[0]], schedule.get("residual")
        threads = division.tiles * division.channel_sets
        launch(
            schedule,
            kernels.images,
            [triton.cdiv(threads, 32 * config.warps)],
            **division.arguments(),
            **epilogue.arguments(schedule, problem),
            source=source,
            w=w,
            target=target,
            source_strides=division.strides(source),
            w_strides=division.strides(w),
            residual_strides=residual and division.strides(residual),
            target_strides=division.strides(target),
            threads=threads,
            turns=Constant(1) if division.turns == 1 else division.turns,
            PATTERN=division.pattern(source, [target, residual or target], w),
            WIDE=needs_wide_indices(problem.operands.values()),
        )


def _packed(schedule: Schedule, problem: ConvPass) -> View:
    """(sources of a group, targets, *kernel), widened and with the targets innermost."""
    sizes, kernel = problem.sizes, problem.sizes.window.kernel
    w = oriented(schedule["w"], problem).reshape(sizes.groups, sizes.group_outputs, sizes.group_inputs, *kernel)
    taps = range(3, w.spec.ndim)
    w = w.permute(1, 0, 2, *taps) if isinstance(problem, ConvBackwardData) else w.permute(2, 0, 1, *taps)
    w = schedule.staged_input(w, dtypes.accumulator(problem.dtype), (0, *taps, 1, 2))
    return w.reshape(w.spec.shape[0], sizes.groups * w.spec.shape[2], *kernel)


class Forward(_Images[Conv]):
    pass


class BackwardData(_Images[ConvBackwardData]):
    pass


class FilterConfig(NamedTuple):
    tile: Tile
    slots: int  # threads that share out the tiles of one channel and turn


class BackwardFilter(Solver[ConvBackwardFilter, FilterConfig]):
    def configs(self, problem: ConvBackwardFilter, target: Target) -> Iterator[FilterConfig]:
        layer = Layer.of(problem)
        division = Division(layer, tile := layer.tile(problem.x))
        filling = 256 * target.workers // (division.channel_sets * division.turns) + 1
        # Further waves of threads even out the load, as long as each sums enough tiles to pay for its writing.
        slots = max(min(filling, division.tiles), min(4 * filling, division.tiles // 8))
        team = _TEAM if tile.planar else 1
        yield from (FilterConfig(tile, count + -count % team) for count in dict.fromkeys((slots, min(slots, team))))

    def attributes(self, problem: ConvBackwardFilter, config: FilterConfig) -> frozenset[str]:
        return frozenset({DETERMINISTIC})

    def favours(self, problem: ConvBackwardFilter, config: FilterConfig, target: Target) -> bool:
        return _is_narrow(problem)

    def schedule(self, problem: ConvBackwardFilter, config: FilterConfig, schedule: Schedule) -> None:
        tile, real = config.tile, dtypes.accumulator(problem.dtype)
        division, team = Division(Layer.of(problem), tile), _TEAM if tile.planar else 1
        x, dy, dbias = _source(schedule, schedule["x"], tile), schedule["dy"], schedule.get("dbias")
        outputs, inputs, *kernel = problem.dw.shape
        parts, threads = config.slots // team, config.slots * division.channel_sets
        partials = schedule.scratch((parts * inputs, outputs, *kernel), real, channels_last(problem.dw.ndim))
        bias_partials = dbias and schedule.scratch((parts, 1, 1, outputs), real)
        launch(
            schedule,
            kernels.weights,
            [triton.cdiv(threads, 32 * tile.warps) * division.turns],
            **division.arguments(),
            source=x,
            dy=dy,
            dw=partials,
            dbias=bias_partials,
            source_strides=division.strides(x),
            dy_strides=division.strides(dy),
            dw_strides=division.strides(partials),
            threads=threads,
            turns=divisor(division.turns),
            slots=divisor(config.slots),
            tiles=division.tiles,
            TEAM=team,
            PATTERN=division.pattern(x, [dy], partials),
            WIDE=needs_wide_indices([*problem.operands.values(), partials.spec]),
        )
        dw = oriented(schedule["dw"], problem).permute(*range(1, problem.dw.ndim), 0)
        rows = partials.permute(*channels_last(problem.dw.ndim)).reshape(parts, 1, 1, problem.dw.size)
        weights.finish(schedule, rows, dw, problem.blend)
        if dbias and bias_partials:
            weights.finish(schedule, bias_partials, dbias, problem.blend)
