"""Activations, their gradients and binary operations."""

from abc import abstractmethod
from collections.abc import Iterable

from tapwise.backends.algorithm import REPRODUCIBLE, Solver, Target
from tapwise.backends.cpu import activations, simd
from tapwise.backends.cpu.launch import Constant
from tapwise.backends.cpu.mapping.kernel import Formula, add_mapping
from tapwise.backends.schedule import Schedule
from tapwise.problems.elementwise import Activate, ActivateBackward, Binary


class _Elementwise[ProblemT: (Activate, ActivateBackward, Binary)](Solver[ProblemT, None]):
    """One pass along the output's memory, for any strides and with no workspace."""

    @abstractmethod
    def formula(self, problem: ProblemT) -> Formula: ...

    def configs(self, problem: ProblemT, target: Target) -> Iterable[None]:
        return [None]

    def attributes(self, problem: ProblemT, config: None) -> frozenset[str]:
        return REPRODUCIBLE

    def schedule(self, problem: ProblemT, config: None, schedule: Schedule) -> None:
        add_mapping(schedule, problem, self.formula(problem))


class ActivationForward(_Elementwise[Activate]):
    def formula(self, problem: Activate) -> Formula:
        return Formula(*activations.value(problem.activation), activations.is_costly(problem.activation))


class ActivationBackward(_Elementwise[ActivateBackward]):
    def formula(self, problem: ActivateBackward) -> Formula:
        return Formula(*activations.gradient(problem.activation), activations.is_costly(problem.activation))


class BinaryForward(_Elementwise[Binary]):
    def formula(self, problem: Binary) -> Formula:
        functions = {"add": _add, "mul": _multiply, "min": _minimum, "max": _maximum}
        return Formula(Constant(functions[problem.op]), problem.scales)


@simd.routine
def _add(a, b, scales):
    return a * scales[0] + b * scales[1]


@simd.routine
def _multiply(a, b, scales):
    return (a * scales[0]) * (b * scales[1])


@simd.routine
def _minimum(a, b, scales):
    a *= scales[0]
    return simd.select(a != a, a, simd.minimum(a, b * scales[1]))


@simd.routine
def _maximum(a, b, scales):
    a *= scales[0]
    return simd.select(a != a, a, simd.maximum(a, b * scales[1]))
