"""Activations, their gradients and binary operations."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

import triton
import triton.language as tl

from tapwise.backends.algorithm import REPRODUCIBLE, Solver, Target
from tapwise.backends.gpu import activations
from tapwise.backends.gpu.launch import scalar
from tapwise.backends.gpu.mapping import flat, tiles
from tapwise.backends.gpu.mapping.task import Task
from tapwise.backends.schedule import Schedule, View
from tapwise.problems.elementwise import Activate, ActivateBackward, Binary

type Config = flat.Config | tiles.Config


class _Elementwise[ProblemT: (Activate, ActivateBackward, Binary)](Solver[ProblemT, Config]):
    """Follows the output's memory, in tiles if an input lies across it."""

    @abstractmethod
    def function(self, problem: ProblemT) -> tuple[Any, tuple[Any, ...]]:
        """The device function, and the argument that follows the inputs' values."""

    def configs(self, problem: ProblemT, target: Target) -> Iterable[Config]:
        task = self._task(problem, {name: View(0, 0, spec) for name, spec in problem.operands.items()})
        for view in task.views.values():
            if view.spec.strides[-1] and tiles.fastest_axis(view.spec) not in (None, view.spec.ndim - 1):
                return tiles.configs(task, target, *tiles.transposing_groups(view.spec, task.dst.spec))
        return flat.configs(task, target)

    def attributes(self, problem: ProblemT, config: Config) -> frozenset[str]:
        return REPRODUCIBLE

    def schedule(self, problem: ProblemT, config: Config, schedule: Schedule) -> None:
        task = self._task(problem, {name: schedule[name] for name in problem.operands})
        if isinstance(config, flat.Config):
            flat.add(schedule, task, config)
        else:
            tiles.add(schedule, task, config)

    def _task(self, problem: ProblemT, views: dict[str, View]) -> Task:
        joint = problem.joint
        *inputs, dst = (
            view.shift(joint.starts[name]).restride(joint.shape, joint.strides[name]) for name, view in views.items()
        )
        return Task(dst, inputs[0], inputs[1] if len(inputs) > 1 else None, *self.function(problem), problem.blend)


class ActivationForward(_Elementwise[Activate]):
    def function(self, problem: Activate) -> tuple[Any, tuple[Any, ...]]:
        return activations.value(problem.activation, problem.x.dtype)


class ActivationBackward(_Elementwise[ActivateBackward]):
    def function(self, problem: ActivateBackward) -> tuple[Any, tuple[Any, ...]]:
        return activations.gradient(problem.activation, problem.x.dtype)


class BinaryForward(_Elementwise[Binary]):
    def function(self, problem: Binary) -> tuple[Any, tuple[Any, ...]]:
        functions = {"add": _add, "mul": _multiply, "min": _minimum, "max": _maximum}
        return functions[problem.op], tuple(scalar(scale, problem.a.dtype) for scale in problem.scales)


@triton.jit
def _add(a, b, scales):
    return a * scales[0] + b * scales[1]


@triton.jit
def _multiply(a, b, scales):
    return (a * scales[0]) * (b * scales[1])


@triton.jit
def _minimum(a, b, scales):
    return tl.minimum(a * scales[0], b * scales[1], propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _maximum(a, b, scales):
    return tl.maximum(a * scales[0], b * scales[1], propagate_nan=tl.PropagateNan.ALL)
