"""Winograd's F(4x4, 3x3), which needs a quarter of the multiplications. A third axis is summed directly.

The transforms mix a tile's pixels, so an inf or NaN would leave its window. A kernel that finds one among its results
raises a flag, and the direct algorithm then redoes the pass.
"""

from collections.abc import Iterable
from typing import Any

from tapwise.backends.algorithm import DETERMINISTIC, Declined, Solver, Target
from tapwise.backends.conv import AsForward
from tapwise.backends.cpu.conv import direct
from tapwise.backends.cpu.conv.epilogue import add_bias_gradient
from tapwise.backends.cpu.conv.winograd.division import Division, Layer
from tapwise.backends.cpu.conv.winograd.filter import add_partials, add_total
from tapwise.backends.cpu.conv.winograd.flag import lowered_flag, only_if
from tapwise.backends.cpu.conv.winograd.forward import add_forward
from tapwise.backends.schedule import Schedule
from tapwise.problems.conv import Conv, ConvBackwardFilter


class Forward(Solver[Conv, Division]):
    def configs(self, problem: Conv, target: Target) -> Iterable[Division]:
        layer = Layer.of(problem, target)
        if problem.blend.existing:
            raise Declined("it may have to redo its work, so it cannot add to an existing result")
        return layer.forward_divisions(target.workers)

    def attributes(self, problem: Conv, config: Division) -> frozenset[str]:
        return frozenset({DETERMINISTIC})

    def favours(self, problem: Conv, config: Division, target: Target) -> bool:
        return _is_wide(Layer.of(problem, target))

    def schedule(self, problem: Conv, config: Division, schedule: Schedule) -> None:
        flag = lowered_flag(schedule)
        with schedule.scope():
            add_forward(schedule, problem, config, flag)
        with only_if(schedule, flag, raised=True):
            _add_direct(schedule, problem, direct.Forward())


class BackwardData(AsForward):
    forward = Forward()


class BackwardFilter(Solver[ConvBackwardFilter, Division]):
    def configs(self, problem: ConvBackwardFilter, target: Target) -> Iterable[Division]:
        return Layer.of(problem, target).filter_divisions(target.workers)

    def attributes(self, problem: ConvBackwardFilter, config: Division) -> frozenset[str]:
        return frozenset({DETERMINISTIC})

    def favours(self, problem: ConvBackwardFilter, config: Division, target: Target) -> bool:
        return _is_wide(Layer.of(problem, target))

    def schedule(self, problem: ConvBackwardFilter, config: Division, schedule: Schedule) -> None:
        flag = lowered_flag(schedule)
        with schedule.scope():
            partials = add_partials(schedule, problem, config, flag)
            with only_if(schedule, flag, raised=False):
                add_total(schedule, problem, partials)
                add_bias_gradient(schedule, problem)
        with only_if(schedule, flag, raised=True):
            _add_direct(schedule, problem, direct.BackwardFilter())


def _is_wide(layer: Layer) -> bool:
    return min(layer.channels.inputs, layer.channels.outputs) >= 24 and layer.tiles >= 8


def _add_direct(schedule: Schedule, problem: Any, algorithm: Solver[Any, Any]) -> None:
    schedule.include(problem, algorithm, next(iter(algorithm.configs(problem, schedule.target))))
