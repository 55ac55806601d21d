"""Winograd's F(4x4, 3x3), which needs a quarter of the multiplications. A third axis is summed directly.

The transforms mix a tile's pixels, so an inf or NaN would leave its window. A kernel that finds one among its results
raises a flag, and the direct algorithm then redoes the pass. As one sample can so change the bits of the others, no
pass is batch-invariant.
"""

from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple

from tapwise.backends.algorithm import DETERMINISTIC, Algorithm, Declined, Solver, Target
from tapwise.backends.conv import AsForward
from tapwise.backends.cpu.conv import direct
from tapwise.backends.cpu.conv.winograd.division import Division, WinogradLayer
from tapwise.backends.cpu.conv.winograd.filter import add_filter
from tapwise.backends.cpu.conv.winograd.flag import lowered_flag, only_if
from tapwise.backends.cpu.conv.winograd.forward import add_forward
from tapwise.backends.cpu.conv.winograd.transforms import TAPS
from tapwise.backends.schedule import Schedule
from tapwise.problems.conv import Conv, ConvBackwardFilter, ConvPass

LEAST_CHANNELS = 8  # in a group; with fewer, the transforms alone cost more than a direct sum


class Config(NamedTuple):
    division: Division
    is_frugal: bool  # in the direct algorithm too


class _Pass[PassT: ConvPass](Solver[PassT, Config]):
    attempt: ClassVar[Callable[..., None]]
    remedy: ClassVar[Algorithm]

    def configs(self, problem: PassT, target: Target) -> Iterator[Config]:
        layer = WinogradLayer.of(problem, target)
        sizes, window = layer.sizes, layer.sizes.window
        if window.kernel[1:] != (TAPS, TAPS) or window.stride[1:] != (1, 1):
            raise Declined(f"it needs a kernel of {TAPS} and a stride of 1 along the last two axes")
        if min(sizes.group_inputs, sizes.group_outputs) < LEAST_CHANNELS:
            raise Declined(f"it needs at least {LEAST_CHANNELS} input and output channels in a group")
        if isinstance(problem, Conv) and problem.blend.existing:
            raise Declined("it may have to redo its work, so it cannot add to an existing result")
        yield Config(layer.fastest(target.workers), is_frugal=False)
        yield Config(layer.smallest(), is_frugal=True)

    def attributes(self, problem: PassT, config: Config) -> frozenset[str]:
        return frozenset({DETERMINISTIC})

    def favours(self, problem: PassT, config: Config, target: Target) -> bool:
        layer = WinogradLayer.of(problem, target)
        return layer.cycles(config.division, target.workers) * target.workers < layer.direct_cycles

    def schedule(self, problem: PassT, config: Config, schedule: Schedule) -> None:
        flag = lowered_flag(schedule)
        with schedule.scope():
            self.attempt(schedule, problem, config.division, flag)
        with only_if(schedule, flag, raised=True):
            configs = list(self.remedy.configs(problem, schedule.target))
            schedule.include(problem, self.remedy, configs[-1 if config.is_frugal else 0])


class Forward(_Pass[Conv]):
    remedy = direct.Forward()
    attempt = staticmethod(add_forward)


class BackwardData(AsForward):
    forward = Forward()


class BackwardFilter(_Pass[ConvBackwardFilter]):
    remedy = direct.BackwardFilter()
    attempt = staticmethod(add_filter)
