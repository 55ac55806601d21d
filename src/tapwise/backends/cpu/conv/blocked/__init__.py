"""Direct convolution with output channels in the lanes, for layers that have enough of them to fill vectors."""

import math

from tapwise.backends.algorithm import DETERMINISTIC, REPRODUCIBLE, Declined, Solver, Target
from tapwise.backends.conv import AsForward
from tapwise.backends.cpu.conv.blocked.division import BUFFER_BYTES, BlockedLayer
from tapwise.backends.cpu.conv.blocked.filter import add_filter
from tapwise.backends.cpu.conv.blocked.forward import add_forward
from tapwise.backends.cpu.conv.epilogue import add_bias_gradient
from tapwise.backends.schedule import Schedule, View
from tapwise.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass

LEAST_FILL = 0.7  # of the lanes
MOST_SPAN = 16  # positions under a window for each of its taps


class Forward(Solver[Conv, None]):
    def configs(self, problem: Conv, target: Target) -> list[None]:
        return _configs(problem, target)

    def attributes(self, problem: Conv, config: None) -> frozenset[str]:
        return REPRODUCIBLE

    def schedule(self, problem: Conv, config: None, schedule: Schedule) -> None:
        add_forward(schedule, problem)


class BackwardData(AsForward):
    forward = Forward()

    def arranged(self, problem: ConvBackwardData, w: View, schedule: Schedule) -> View:
        """Turns the weights once, if each phase would gather its few taps from all of them."""
        window = problem.sizes.window
        if problem.sizes.groups == 1 and (max(window.stride) == 1 or window.taps == 1 or w.spec.strides[1] == 1):
            return w
        return schedule.staged_input(w, problem.dtype, (*range(2, w.spec.ndim), 0, 1))


class BackwardFilter(Solver[ConvBackwardFilter, None]):
    def configs(self, problem: ConvBackwardFilter, target: Target) -> list[None]:
        return _configs(problem, target)

    def attributes(self, problem: ConvBackwardFilter, config: None) -> frozenset[str]:
        return frozenset({DETERMINISTIC})

    def schedule(self, problem: ConvBackwardFilter, config: None, schedule: Schedule) -> None:
        with schedule.scope():
            add_filter(schedule, problem)
        add_bias_gradient(schedule, problem)


def _configs(problem: ConvPass, target: Target) -> list[None]:
    layer = BlockedLayer.of(problem, target)
    window, outputs = layer.sizes.window, layer.sizes.group_outputs
    if outputs < LEAST_FILL * layer.vectors_of(outputs) * layer.lanes:
        raise Declined(f"a group's {outputs} channels would leave too much of vectors of {layer.lanes} idle")
    if math.prod(window.spans) > min(MOST_SPAN * window.taps, BUFFER_BYTES // layer.isa.vector_bytes):
        raise Declined(f"it copies all {math.prod(window.spans)} positions under a window, which is too many")
    return [None]
