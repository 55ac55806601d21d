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

LEAST_FILL, GOOD_FILL = 0.6, 0.8  # of the lanes
LEAST_DEPTH = 16  # terms of a sum that pay for turning it into a channels-first result
MOST_SPAN = 16  # positions under a window for each of its taps


class _Blocked[PassT: ConvPass](Solver[PassT, None]):
    def configs(self, problem: PassT, target: Target) -> list[None]:
        layer = BlockedLayer.of(problem, target)
        window, outputs = layer.sizes.window, layer.sizes.group_outputs
        if layer.fill < LEAST_FILL:
            raise Declined(f"a group's {outputs} channels would leave too much of vectors of {layer.lanes} idle")
        if math.prod(window.spans) > min(MOST_SPAN * window.taps, BUFFER_BYTES // layer.isa.vector_bytes):
            raise Declined(f"it copies all {math.prod(window.spans)} positions under a window, which is too many")
        return [None]

    def favours(self, problem: PassT, config: None, target: Target) -> bool:
        """`direct` is faster if rows fill its vectors, and channels either fill only one here or leave many idle."""
        layer = BlockedLayer.of(problem, target)
        sizes = layer.sizes
        if sizes.window.output[2] < layer.lanes:
            return True
        if not layer.has_adjacent_channels and sizes.group_inputs * sizes.window.taps < LEAST_DEPTH:
            return False
        is_narrow = sizes.group_outputs <= layer.lanes or layer.fill < GOOD_FILL
        # In a channels-last array `direct` must turn both operands, which only a large kernel pays for.
        is_cheap = not layer.has_adjacent_channels or sizes.window.taps > layer.lanes
        return not (is_narrow and is_cheap)


class Forward(_Blocked[Conv]):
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


class BackwardFilter(_Blocked[ConvBackwardFilter]):
    def attributes(self, problem: ConvBackwardFilter, config: None) -> frozenset[str]:
        return frozenset({DETERMINISTIC})

    def schedule(self, problem: ConvBackwardFilter, config: None, schedule: Schedule) -> None:
        with schedule.scope():
            add_filter(schedule, problem)
        add_bias_gradient(schedule, problem)
