"""What an algorithm is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tapwise.arrays.kind import Array, Switches
from tapwise.problems.problem import Problem

if TYPE_CHECKING:
    from tapwise.backends.schedule import Schedule

DETERMINISTIC = "deterministic"  # the same bits on every run
BATCH_INVARIANT = "batch_invariant"  # a sample's bits do not depend on the rest of its batch
NAIVE = "naive"  # the reference
VENDOR = "vendor"  # the operator itself is handed to another library
ATTRIBUTES = (DETERMINISTIC, BATCH_INVARIANT, NAIVE, VENDOR)

#: The attributes that are promises: they hold for a whole only if they hold for each part.
REPRODUCIBLE = frozenset({DETERMINISTIC, BATCH_INVARIANT})

#: A back end's list: problem name, then algorithm name in order of preference, then "module.Class".
type Listing = dict[str, dict[str, str]]

#: From the inputs, with None for those that are absent, to a new result. The library may differentiate it.
type Shortcut = Callable[[Sequence[Array]], Array]


class Target(NamedTuple):
    """What an algorithm may use of its device."""

    workers: int  # threads on a CPU, multiprocessors on a GPU
    arch: str = "cpu"  # or a GPU's, such as "sm_90" or "gfx942"
    shared_bytes: int = 0  # shared memory that one GPU program may have
    tf32: bool = False  # float32 products may be rounded to TF32
    # For `vendor`, which can neither change its library's flags nor state its workspace.
    switches: Switches = Switches()
    workspace_limit: int | None = None


class Declined(Exception):
    """An algorithm does not solve a problem. The message tells the user why."""


class Solver[ProblemT: Problem, ConfigT](ABC):
    """Base class of algorithms: a stateless way to solve one type of problem.

    None of the methods touches data, compiles anything or sees an empty problem.
    """

    @abstractmethod
    def configs(self, problem: ProblemT, target: Target) -> Iterable[ConfigT]:
        """The ways to run, best guess first, or raises `Declined`. The first that meets the options is used."""

    @abstractmethod
    def attributes(self, problem: ProblemT, config: ConfigT) -> frozenset[str]:
        """The attributes of the algorithm's own steps. The engine folds in those of its sub-problems."""

    @abstractmethod
    def schedule(self, problem: ProblemT, config: ConfigT, schedule: Schedule) -> None:
        """Adds the steps that write every output, and claims the scratch memory that they need."""

    def favours(self, problem: ProblemT, config: ConfigT, target: Target) -> bool:
        """The heuristic: False if an algorithm further down the list is expected to be faster."""
        return True

    def shortcut(self, problem: ProblemT, config: ConfigT) -> Shortcut | None:
        """For `vendor`: the whole problem as one call of the array library, which spares the host a schedule's cost."""
        return None


type Algorithm = Solver[Any, Any]
