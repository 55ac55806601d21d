"""Turns a NumPy formula into an algorithm."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise.arrays.kind import Frame
from tapwise.backends.algorithm import DETERMINISTIC, NAIVE, Solver, Target
from tapwise.backends.schedule import Schedule
from tapwise.problems.problem import OVERWRITE, Problem

Values = NDArray[Any]


class Formula[ProblemT: Problem](Solver[ProblemT, None]):
    """Reads the operands to the host, evaluates `compute` and writes back. Its temporaries are NumPy's own."""

    #: Whether `compute` receives its inputs in float64, or as they are stored.
    widens = True

    @abstractmethod
    def compute(self, problem: ProblemT, inputs: dict[str, Values]) -> dict[str, Values]:
        """The results by name, before blending and rounding. Those that the problem does not want are ignored."""

    def configs(self, problem: ProblemT, target: Target) -> Iterable[None]:
        return [None]

    def attributes(self, problem: ProblemT, config: None) -> frozenset[str]:
        return frozenset({DETERMINISTIC, NAIVE})

    def schedule(self, problem: ProblemT, config: None, schedule: Schedule) -> None:
        views = {name: schedule[name] for name in problem.operands}

        @np.errstate(all="ignore")
        def step(frame: Frame) -> None:
            def read(name: str, widen: bool) -> Values:
                values = frame.kind.read(frame.arrays[views[name].slot], views[name].spec)
                return values.astype(np.float64 if widen else values.dtype)

            results = self.compute(problem, {name: read(name, self.widens) for name in problem.inputs if name in views})
            for name in views.keys() & problem.outputs:
                result = results[name]
                if problem.blend != OVERWRITE:
                    result = problem.blend.result * result.astype(np.float64)
                if problem.blend.existing:
                    result = result + problem.blend.existing * read(name, widen=True)
                frame.kind.write(frame.arrays[views[name].slot], views[name].spec, result)

        schedule.add(step)
