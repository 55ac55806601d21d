"""What every algorithm does with an empty batch, so that none has to."""

from collections.abc import Iterable

from tapwise.backends.algorithm import REPRODUCIBLE, Solver, Target
from tapwise.backends.schedule import Schedule
from tapwise.problems.problem import Problem


class Empty(Solver[Problem, None]):
    """A result that has elements all the same, such as a weight gradient, is a sum of no terms."""

    def configs(self, problem: Problem, target: Target) -> Iterable[None]:
        return [None]

    def attributes(self, problem: Problem, config: None) -> frozenset[str]:
        return REPRODUCIBLE

    def schedule(self, problem: Problem, config: None, schedule: Schedule) -> None:
        for name, spec in problem.operands.items():
            if name in problem.outputs and spec.size:
                zero = schedule.zeros((1,), spec.dtype)
                schedule.copy(zero.restride(spec.shape, (0,) * spec.ndim), schedule[name], problem.blend)


EMPTY = Empty()
