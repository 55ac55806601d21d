"""What the convolution algorithms of all back ends share."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from tapwise.backends.algorithm import REPRODUCIBLE, Solver, Target
from tapwise.backends.schedule import Schedule, View
from tapwise.problems.conv import Conv, ConvBackwardData, ConvPass, ConvSizes
from tapwise.problems.window import Window


def oriented(weights: View, problem: ConvPass) -> View:
    """`w` or `dw` with its taps in the order of a cross-correlation, so that no kernel needs to know of `flip`."""
    if problem.flip:
        for axis in range(2, weights.spec.ndim):
            weights = weights.take(axis, range(weights.spec.shape[axis])[::-1])
    return weights


def lifted(view: View, rank: int) -> View:
    """An image or weights with leading spatial axes of size 1, to make `rank` of them."""
    batch, channels, *spatial = view.spec.shape
    return view.reshape(batch, channels, *[1] * (rank - len(spatial)), *spatial)


def lifted_window(window: Window, rank: int) -> Window:
    """The window that goes with `lifted` arrays."""
    ones, zeros = (1,) * (rank - window.rank), (0,) * (rank - window.rank)
    image, kernel = ones + window.image, ones + window.kernel
    return Window(
        image, kernel, ones + window.stride, ones + window.dilation, zeros + window.before, zeros + window.after
    )


class _Phase(NamedTuple):
    """Along one axis, the positions of `dx` with one remainder by the stride, as a stride-1 convolution of `dy`."""

    positions: range
    taps: range  # those that reach these positions, last first
    source: range  # the part of `dy` that they read
    dilation: int
    before: int
    after: int


def _phases(window: Window, axis: int) -> Iterator[_Phase]:
    stride, dilation, padding = window.stride[axis], window.dilation[axis], window.before[axis]
    size, source_size = window.image[axis], window.output[axis]
    common = math.gcd(stride, dilation)
    for first in range(min(stride, size)):
        positions = range(first, size, stride)
        reaching = [tap for tap in range(window.kernel[axis]) if (first + padding - tap * dilation) % stride == 0]
        if not reaching:
            yield _Phase(positions, range(0), range(0), 1, 0, 0)
            continue
        taps = range(reaching[-1], -1, -stride // common)
        start = (first + padding - taps[0] * dilation) // stride
        stop = start + len(positions) + (len(taps) - 1) * dilation // common
        source = range(max(start, 0), min(stop, source_size))
        yield _Phase(positions, taps, source, dilation // common, source.start - start, stop - source.stop)


class AsForward(Solver[ConvBackwardData, tuple[Any, ...]]):
    """Backward-data by a forward algorithm: a stride-1 pass with flipped taps for each phase of the stride.

    No product involves the zeros that a stride would insert. A subclass only sets `forward`.
    """

    forward: ClassVar[Solver[Conv, Any]]

    def configs(self, problem: ConvBackwardData, target: Target) -> Iterator[tuple[Any, ...]]:
        """One configuration for each phase, all equally far down their lists."""
        lists = [list(self.forward.configs(part, target)) for part in self._problems(problem)]
        for index in range(max(map(len, lists), default=1)):
            yield tuple(configs[min(index, len(configs) - 1)] for configs in lists)

    def attributes(self, problem: ConvBackwardData, config: tuple[Any, ...]) -> frozenset[str]:
        return REPRODUCIBLE  # the phases bring their own

    def favours(self, problem: ConvBackwardData, config: tuple[Any, ...], target: Target) -> bool:
        parts = zip(self._problems(problem), config, strict=True)
        return all(self.forward.favours(part, part_config, target) for part, part_config in parts)

    def schedule(self, problem: ConvBackwardData, config: tuple[Any, ...], schedule: Schedule) -> None:
        sizes, bias, configs = problem.sizes, schedule.get("bias"), iter(config)
        w = _exchanged_channels(oriented(schedule["w"], problem), sizes)
        w = self.arranged(problem, w, schedule)
        for part, x, part_w, y in _parts(problem, schedule["dy"], w.reshape(*_exchanged_shape(sizes)), schedule["dx"]):
            if part is not None:
                schedule.delegate(part, self.forward, next(configs), x=x, w=part_w, bias=bias, y=y)
            else:
                constant = bias or schedule.zeros((sizes.in_channels,), problem.dtype)
                strides = (0, constant.spec.strides[0], *[0] * sizes.window.rank)
                schedule.copy(constant.restride(y.spec.shape, strides), y, problem.blend)

    def arranged(self, problem: ConvBackwardData, w: View, schedule: Schedule) -> View:
        """Weights shaped (groups, inputs of a group, outputs of a group, *kernel), whose first two axes can merge."""
        return w if w.spec.reshape(*_exchanged_shape(problem.sizes)) else schedule.staged_input(w, problem.dtype)

    def _problems(self, problem: ConvBackwardData) -> list[Conv]:
        """The phases' problems, up to the layout of the weights, on which no configuration may depend."""
        specs = problem.dy, problem.w.dense(_exchanged_shape(problem.sizes)), problem.dx
        return [part for part, *_ in _parts(problem, *(View(0, 0, spec) for spec in specs)) if part is not None]


def _exchanged_shape(sizes: ConvSizes) -> tuple[int, ...]:
    return (sizes.in_channels, sizes.group_outputs, *sizes.window.kernel)


def _exchanged_channels(w: View, sizes: ConvSizes) -> View:
    """(groups, inputs of a group, outputs of a group, *kernel)."""
    grouped = w.reshape(sizes.groups, sizes.group_outputs, *w.spec.shape[1:])
    return grouped.permute(0, 2, 1, *range(3, grouped.spec.ndim))


def _parts(problem: ConvBackwardData, dy: View, w: View, dx: View) -> Iterator[tuple[Conv | None, View, View, View]]:
    """For each phase, its forward problem and that one's x, w and y. The problem is None if no tap reaches it."""
    sizes, rank = problem.sizes, problem.sizes.window.rank
    for phases in itertools.product(*(_phases(sizes.window, axis) for axis in range(rank))):
        x, part_w, y = dy, w, dx
        for axis, phase in enumerate(phases, start=2):
            x, part_w, y = x.take(axis, phase.source), part_w.take(axis, phase.taps), y.take(axis, phase.positions)
        if x.spec.size == 0:
            yield None, x, part_w, y
            continue
        _, _, _, dilation, before, after = zip(*phases, strict=True)
        window = Window(x.spec.shape[2:], part_w.spec.shape[2:], (1,) * rank, dilation, before, after)
        part_sizes = replace(sizes, in_channels=sizes.out_channels, out_channels=sizes.in_channels, window=window)
        yield Conv(x.spec, part_w.spec, problem.bias, None, y.spec, part_sizes, blend=problem.blend), x, part_w, y
