"""What the harness needs to know of an operator. Each has one file in `workloads/`."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from tapwise.arrays.kind import Array
from tapwise.arrays.samples import Fill
from tapwise.engine import options
from tapwise.problems.problem import Problem

#: A step is the forward pass and then the gradient of every input.
PASSES = FORWARD, STEP = ("forward", "step")

#: Takes a problem's inputs by name and returns its result.
type Function = Callable[..., Array]


class Unsupported(Exception):
    """A peer has no such operation. The message says what it lacks."""


@dataclass(frozen=True)
class Peer:
    """Another library's way to solve a problem."""

    name: str
    bind: Callable[[Any], Function] | None  # from the problem; None for the plain copy, which solves nothing
    needs: tuple[str, ...] = ("torch",)  # modules
    on_numpy: bool = False  # it takes NumPy arrays, and so runs only forward and on the CPU
    row_major: bool = False  # it would copy any other array on each call, so it is given such copies
    compiles: bool = False
    applies: Callable[[Any], bool] = lambda problem: True  # False where it would only repeat another peer
    stand_ins: Mapping[str, str] = field(default_factory=dict)  # the type to time in place of one that it refuses


class Workload[ProblemT: Problem](ABC):
    problem_type: ClassVar[type[Problem]]
    #: The first is the one to beat. Run in float64 it is also the oracle, and its peak memory is the yardstick.
    peers: ClassVar[tuple[Peer, ...]]
    passes: ClassVar[tuple[str, ...]] = PASSES
    #: What a row may give as `data=`.
    data: ClassVar[tuple[str, ...]] = ()
    #: Whether the default choice may be `vendor`, so that our own kernels are timed apart.
    has_vendor: ClassVar[bool] = False

    @abstractmethod
    def ours(self, problem: ProblemT, on_tensors: bool) -> Function:
        """The public call, as a user would make it."""

    def oracle(self, problem: ProblemT) -> Function | None:
        """What to run in float64 for the exact results."""
        bind = self.peers[0].bind
        return None if bind is None else bind(problem)

    def passes_of(self, problem: ProblemT) -> tuple[str, ...]:
        return self.passes

    def group(self, problem: ProblemT) -> str:
        """Rows of one suite share a table and a mean only if they are of one group."""
        return ""

    def gradients(self, problem: ProblemT, dy: Array, /, **inputs: Array) -> tuple[Array, ...]:
        """Ours for each input in turn, without autograd. Only a workload that has a step needs this."""
        raise NotImplementedError(f"{problem.name} has no step")

    def fill(self, problem: ProblemT, name: str, data: str | None) -> Fill:
        """The values for an input. They should make a wrong formula show."""
        return Fill()

    def allows_tf32(self) -> bool:
        return bool(options.current().tf32)

    def forward_of(self, backward: Problem) -> Problem:
        """The problem whose step includes `backward`."""
        keywords = backward.operands | self.implied_inputs(backward) | backward.settings()
        accepted = inspect.signature(self.problem_type.create).parameters
        return self.problem_type.create(**{key: value for key, value in keywords.items() if key in accepted})

    def implied_inputs(self, backward: Any) -> dict[str, Any]:
        """The forward pass's inputs that are no operands of the backward pass."""
        return {}


def least_traffic(problem: Problem, pass_name: str) -> int:
    """Bytes moved if each pass reads its inputs once and writes its results once."""
    read = sum(spec.nbytes for name, spec in problem.operands.items() if name in problem.inputs)
    written = sum(spec.nbytes for spec in problem.operands.values()) - read
    return read + written if pass_name == FORWARD else 3 * read + 2 * written


def result_bytes(problem: Problem, pass_name: str) -> int:
    """The size of all that a pass returns. A gradient is as large as its input."""
    return sum(spec.nbytes for name, spec in problem.operands.items() if pass_name == STEP or name in problem.outputs)
