"""Direct convolution with positions in the lanes, which takes every problem and suits those with few channels."""

from collections.abc import Iterable

from tapwise.backends.algorithm import DETERMINISTIC, REPRODUCIBLE, Solver, Target
from tapwise.backends.conv import AsForward
from tapwise.backends.cpu.conv.direct.division import DirectLayer, Division
from tapwise.backends.cpu.conv.direct.filter import add_filter
from tapwise.backends.cpu.conv.direct.forward import add_forward
from tapwise.backends.cpu.conv.epilogue import add_bias_gradient
from tapwise.backends.schedule import Schedule
from tapwise.problems.conv import Conv, ConvBackwardFilter


class Forward(Solver[Conv, Division]):
    def configs(self, problem: Conv, target: Target) -> Iterable[Division]:
        return DirectLayer.of(problem, target).divisions(target.workers, for_filter=False)

    def attributes(self, problem: Conv, config: Division) -> frozenset[str]:
        return REPRODUCIBLE

    def schedule(self, problem: Conv, config: Division, schedule: Schedule) -> None:
        add_forward(schedule, problem, config)


class BackwardData(AsForward):
    forward = Forward()


class BackwardFilter(Solver[ConvBackwardFilter, Division]):
    def configs(self, problem: ConvBackwardFilter, target: Target) -> Iterable[Division]:
        return DirectLayer.of(problem, target).divisions(target.workers, for_filter=True)

    def attributes(self, problem: ConvBackwardFilter, config: Division) -> frozenset[str]:
        return frozenset({DETERMINISTIC})

    def schedule(self, problem: ConvBackwardFilter, config: Division, schedule: Schedule) -> None:
        with schedule.scope():
            add_filter(schedule, problem, config)
        add_bias_gradient(schedule, problem)
