"""The algorithms and configurations that meet the options, in the order that the heuristic prefers."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tapwise.arrays.kind import Step
from tapwise.backends import catalogue
from tapwise.backends.algorithm import BATCH_INVARIANT, NAIVE, REPRODUCIBLE, VENDOR, Algorithm, Declined, Target
from tapwise.backends.empty import EMPTY
from tapwise.backends.schedule import Schedule
from tapwise.engine.options import Options
from tapwise.errors import NoAlgorithmError
from tapwise.problems import contract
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
    rank: int = 0  # of the configuration in the algorithm's list
    is_provisional: bool = False  # a search was asked for, and will be made when it can be


class Candidate(NamedTuple):
    """An algorithm's answer to a problem under the current options. `declined` is None, or says why it cannot run."""

    name: str
    attributes: frozenset[str]
    workspace_bytes: int
    declined: str | None


class Offer(NamedTuple):
    name: str
    algorithm: Algorithm
    config: object
    rank: int


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, options: Options, target: Target) -> Solution:
    """The most preferred configuration that meets the options. Nothing is timed."""
    for solution in fitting(problem, options, target):
        return solution
    raise _no_algorithm(problem, options, target)


def fitting(problem: Problem, options: Options, target: Target) -> Iterator[Solution]:
    """All that meet the options, the most preferred first."""
    return _fitting(problem, _offers(problem, options, target), options, target)


def pick(problem: Problem, name: str, rank: int, options: Options, target: Target) -> Solution | None:
    """One configuration, if it exists and meets the options."""
    offers = (offer for offer in _offers(problem, options, target) if (offer.name, offer.rank) == (name, rank))
    return next(_fitting(problem, offers, options, target), None)


def _fitting(problem: Problem, offers: Iterator[Offer], options: Options, target: Target) -> Iterator[Solution]:
    for name, algorithm, config, rank in offers:
        try:
            solution = build(problem, name, algorithm, config, options, target)
        except Declined:
            continue
        if _fits(solution, options):
            yield replace(solution, rank=rank)


def binding_options(problem: Problem, options: Options, target: Target) -> Options:
    """Options that leave the same candidates, without those that make no difference to this problem."""
    algorithms, exclude = _algorithms(problem), options.exclude - {VENDOR}
    if VENDOR in algorithms:
        try:
            algorithms[VENDOR].configs(problem, target)
            exclude = options.exclude
        except Declined:
            exclude |= {VENDOR}
    named = options.algorithm if options.algorithm in algorithms else None
    tf32 = target.tf32 if contract.may_use_tf32(problem) else None
    return Options(named, options.workspace_limit, options.require, exclude, tf32)


def candidates(problem: Problem, options: Options, target: Target) -> list[Candidate]:
    """Every algorithm for the problem, in the order of its back end's list."""
    return [_candidate(problem, name, options, target) for name in catalogue.algorithms_for(problem)]


def solutions(problem: Problem, name: str, options: Options, target: Target) -> Iterator[Solution]:
    """Each configuration of an algorithm, best guess first, whether or not it meets the options. May decline."""
    algorithm = _algorithms(problem)[name]
    for config in algorithm.configs(problem, target):
        yield build(problem, name, algorithm, config, options, target)


def build(
    problem: Problem, name: str, algorithm: Algorithm, config: object, options: Options, target: Target
) -> Solution:
    """Schedules one configuration. Its parts must keep the same promises, and their workspace counts as its own."""
    # A part's operands are bare memory, which the vendor cannot take.
    inherited = Options(require=options.require & REPRODUCIBLE, exclude=frozenset({VENDOR}))

    def choose_part(part: Problem) -> tuple[Algorithm, object]:
        for offer in _offers(part, inherited, target):
            return offer.algorithm, offer.config
        raise Declined(f"no algorithm meets the options for its part '{part}'")

    schedule = Schedule(problem, target, choose_part)
    schedule.include(problem, algorithm, config)
    return Solution(
        problem, name, algorithm, config, schedule.attributes, schedule.workspace_bytes, tuple(schedule.steps)
    )


def _algorithms(problem: Problem) -> dict[str, Algorithm]:
    algorithms = catalogue.algorithms_for(problem)
    return dict.fromkeys(algorithms, EMPTY) if problem.is_empty else algorithms


def _eligible(problem: Problem, options: Options) -> dict[str, Algorithm]:
    """The named algorithm if the problem has one of that name. Else all, the reference only if it is required."""
    algorithms = _algorithms(problem)
    if options.algorithm is not None and options.algorithm in algorithms:
        return {options.algorithm: algorithms[options.algorithm]}
    return {
        name: algorithm for name, algorithm in algorithms.items() if name != "reference" or NAIVE in options.require
    }


def _offers(problem: Problem, options: Options, target: Target) -> Iterator[Offer]:
    """The configurations with suitable attributes: first those that the heuristic favours, then the rest."""
    passed_over = []
    for name, algorithm in _eligible(problem, options).items():
        with contextlib.suppress(Declined):
            for rank, config in enumerate(algorithm.configs(problem, target)):
                if _attribute_faults(problem, algorithm.attributes(problem, config), options):
                    continue
                # The heuristic weighs the batch size, which must not sway a batch-invariant choice.
                if BATCH_INVARIANT in options.require or algorithm.favours(problem, config, target):
                    yield Offer(name, algorithm, config, rank)
                else:
                    passed_over.append(Offer(name, algorithm, config, rank))
    yield from passed_over


def _fits(solution: Solution, options: Options) -> bool:
    within_limit = options.workspace_limit is None or solution.workspace_bytes <= options.workspace_limit
    return within_limit and not _attribute_faults(solution.problem, solution.attributes, options)


def _attribute_faults(problem: Problem, attributes: frozenset[str], options: Options) -> list[str]:
    if problem.is_empty:
        return []
    lacking = [f"it is not {name}, which is required" for name in sorted(options.require - attributes)]
    return lacking + [f"it is {name}, which is excluded" for name in sorted(options.exclude & attributes)]


def _candidate(problem: Problem, name: str, options: Options, target: Target) -> Candidate:
    """The algorithm's first configuration that meets the options, or else its nearest miss."""
    misses = []
    try:
        for solution in solutions(problem, name, options, target):
            if _fits(solution, options):
                return Candidate(name, solution.attributes, solution.workspace_bytes, None)
            misses.append((_attribute_faults(problem, solution.attributes, options), solution))
    except Declined as reason:
        return Candidate(name, frozenset(), 0, str(reason))
    faults, nearest = min(misses, key=lambda miss: (len(miss[0]), miss[1].workspace_bytes))
    too_large = f"it needs a workspace of {nearest.workspace_bytes} bytes, over the limit of {options.workspace_limit}"
    return Candidate(name, nearest.attributes, nearest.workspace_bytes, " and ".join(faults) or too_large)


def _no_algorithm(problem: Problem, options: Options, target: Target) -> NoAlgorithmError:
    lines, workspaces = [f"no algorithm for '{problem}' under {options}:"], []
    for name, attributes, workspace_bytes, declined in candidates(problem, options, target):
        lines.append(f"  {name}: {declined or f'it would run if named, with algorithm={name!r}'}")
        if (
            workspace_bytes
            and name in _eligible(problem, options)
            and not _attribute_faults(problem, attributes, options)
        ):
            workspaces.append(workspace_bytes)
    if workspaces:
        lines.append(f"The least workspace that would do is {min(workspaces)} bytes.")
    return NoAlgorithmError("\n".join(lines), min(workspaces, default=None))
