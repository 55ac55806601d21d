"""Picks an algorithm and a configuration for a problem, and explains the alternatives."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tapwise.arrays.kind import Step
from tapwise.backends import catalogue
from tapwise.backends.algorithm import BATCH_INVARIANT, NAIVE, REPRODUCIBLE, VENDOR, Algorithm, Declined, Target
from tapwise.backends.empty import EMPTY
from tapwise.backends.schedule import Schedule
from tapwise.engine.options import Options
from tapwise.errors import NoAlgorithmError
from tapwise.problems.problem import Problem


@dataclass(frozen=True)
class Solution:
    """A problem bound to an algorithm and a configuration. It owns no memory."""

    problem: Problem
    name: str
    algorithm: Algorithm
    config: object
    attributes: frozenset[str]
    workspace_bytes: int
    steps: tuple[Step, ...]


class Candidate(NamedTuple):
    """An algorithm's answer to a problem under the current options. `declined` is None, or says why it cannot run."""

    name: str
    attributes: frozenset[str]
    workspace_bytes: int
    declined: str | None


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, options: Options, target: Target) -> Solution:
    """The named algorithm if the problem has one of that name, else the first that the heuristic favours.

    Nothing is timed. The reference is considered only if it is named or required.
    """
    algorithms = catalogue.algorithms_for(problem)
    if options.algorithm in algorithms:
        names = [options.algorithm]
    else:
        names = [name for name in algorithms if name != "reference" or NAIVE in options.require]

    second_best = None
    for name in names:
        try:
            solution = _best_fit(problem, name, options, target)
        except Declined:
            continue
        # The heuristic weighs the batch size, which must not sway a batch-invariant choice.
        if BATCH_INVARIANT in options.require or solution.algorithm.favours(problem, solution.config, target):
            return solution
        second_best = second_best or solution
    if second_best is None:
        raise _no_algorithm(problem, names, options, target)
    return second_best


def candidates(problem: Problem, options: Options, target: Target) -> list[Candidate]:
    """Every algorithm for the problem, in order of preference."""
    return [_candidate(problem, name, options, target) for name in catalogue.algorithms_for(problem)]


def solutions(problem: Problem, name: str, options: Options, target: Target) -> Iterator[Solution]:
    """Each configuration of an algorithm, best guess first, whether or not it meets the options. May decline."""
    algorithm = EMPTY if problem.is_empty else catalogue.algorithms_for(problem)[name]
    for config in algorithm.configs(problem, target):
        yield build(problem, name, algorithm, config, options, target)


def build(
    problem: Problem, name: str, algorithm: Algorithm, config: object, options: Options, target: Target
) -> Solution:
    """Schedules one configuration. Sub-problems inherit the options, but for the name, and count as its own."""
    # A part's operands are bare memory, which the vendor cannot take.
    inherited = options._replace(
        algorithm=None, require=options.require & REPRODUCIBLE, exclude=options.exclude | {VENDOR}
    )

    def choose_part(part: Problem) -> tuple[Algorithm, object]:
        try:
            solution = choose(part, inherited, target)
        except NoAlgorithmError as error:
            raise Declined(f"no algorithm meets the options for its part '{part}'") from error
        return solution.algorithm, solution.config

    schedule = Schedule(problem, target, choose_part)
    schedule.include(problem, algorithm, config)
    return Solution(
        problem, name, algorithm, config, schedule.attributes, schedule.workspace_bytes, tuple(schedule.steps)
    )


class _Unfit(Declined):
    """An algorithm solves the problem, but not within the options. `nearest` is its closest configuration."""

    def __init__(self, reason: str, nearest: Solution, needs_only_workspace: bool) -> None:
        super().__init__(reason)
        self.nearest, self.needs_only_workspace = nearest, needs_only_workspace


def _best_fit(problem: Problem, name: str, options: Options, target: Target) -> Solution:
    unsuitable, too_large = [], []
    for solution in solutions(problem, name, options, target):
        if _attribute_faults(solution, options) and not problem.is_empty:
            unsuitable.append(solution)
        elif options.workspace_limit is not None and solution.workspace_bytes > options.workspace_limit:
            too_large.append(solution)
        else:
            return solution
    if too_large:
        least = min(too_large, key=lambda solution: solution.workspace_bytes)
        reason = f"it needs a workspace of {least.workspace_bytes} bytes, over the limit of {options.workspace_limit}"
        raise _Unfit(reason, least, needs_only_workspace=True)
    raise _Unfit(" and ".join(_attribute_faults(unsuitable[0], options)), unsuitable[0], needs_only_workspace=False)


def _attribute_faults(solution: Solution, options: Options) -> list[str]:
    lacking = [f"it is not {name}, which is required" for name in sorted(options.require - solution.attributes)]
    return lacking + [f"it is {name}, which is excluded" for name in sorted(options.exclude & solution.attributes)]


def _candidate(problem: Problem, name: str, options: Options, target: Target) -> Candidate:
    try:
        solution, declined = _best_fit(problem, name, options, target), None
    except _Unfit as unfit:
        solution, declined = unfit.nearest, str(unfit)
    except Declined as reason:
        return Candidate(name, frozenset(), 0, str(reason))
    return Candidate(name, solution.attributes, solution.workspace_bytes, declined)


def _no_algorithm(problem: Problem, considered: list[str], options: Options, target: Target) -> NoAlgorithmError:
    lines, workspaces = [f"no algorithm for '{problem}' under {options}:"], []
    for name in catalogue.algorithms_for(problem):
        try:
            _best_fit(problem, name, options, target)
        except Declined as reason:
            lines.append(f"  {name}: {reason}")
            if isinstance(reason, _Unfit) and reason.needs_only_workspace and name in considered:
                workspaces.append(reason.nearest.workspace_bytes)
        else:
            lines.append(f"  {name}: it would run if named, with algorithm={name!r}")
    if workspaces:
        lines.append(f"The least workspace that would do is {min(workspaces)} bytes.")
    return NoAlgorithmError("\n".join(lines), min(workspaces, default=None))
