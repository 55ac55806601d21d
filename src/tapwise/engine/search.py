"""Times the candidates for a problem, after checking their results."""

import contextlib
import itertools
import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from tapwise.arrays import devices
from tapwise.arrays.kind import Array
from tapwise.backends.algorithm import VENDOR, Target
from tapwise.engine import chooser
from tapwise.engine.chooser import Solution
from tapwise.engine.entries import Timing
from tapwise.engine.options import Options
from tapwise.engine.timing import Runner
from tapwise.engine.trial import Trial
from tapwise.errors import describe
from tapwise.problems.problem import Problem

_FAST_CANDIDATES, _FAST_SECONDS = 4, 1.0
_SLOW = 3  # times the best: such a candidate runs no more
_HOPELESS = 10  # times the best: nor do its algorithm's other configurations
_COLD_SECONDS = 0.05  # what a first run may lose to page faults and cold caches
_CLOSE = 1.5  # times the best: such candidates are timed again, in turns
_TURNS = 5
_MARGIN = 0.97  # of the heuristic's time, which another candidate must beat; less would be noise
_MOST_REFERENCE_FLOPS, _MOST_REFERENCE_BYTES = 2e10, 256 << 20  # beyond these it would take minutes


@dataclass
class _Candidate:
    solution: Solution
    seconds: float = math.inf
    fault: str | None = None

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as cause:  # running out of memory too
            self.seconds, self.fault = math.inf, describe(cause)


def search(problem: Problem, options: Options, target: Target) -> tuple[Timing, ...]:
    """Each candidate's outcome, in order of preference. Empty if there is nothing to choose between."""
    solutions = _likeliest_first(problem, options, target)
    if len(solutions) < 2:
        return ()
    with devices.current(problem.device):
        on_tensors = problem.device != "cpu" or any(VENDOR in solution.attributes for solution in solutions)
        contest = _Contest(Trial(problem, target.tf32, on_tensors), target)
        deadline = time.perf_counter() + _FAST_SECONDS
        for count, solution in enumerate(solutions, 1):
            contest.enter(solution)
            if options.search == "fast" and count > 1 and (count == _FAST_CANDIDATES or time.perf_counter() > deadline):
                break
        contest.time_the_closest()
    usual = contest.candidates[0]
    ranked = sorted(contest.candidates, key=lambda c: c.seconds * (_MARGIN if c is usual else 1))
    return tuple(Timing(c.solution.name, c.solution.rank, None if c.fault else c.seconds, c.fault) for c in ranked)


def _likeliest_first(problem: Problem, options: Options, target: Target) -> list[Solution]:
    """Each algorithm's best guess in the heuristic's order, then each one's second, and so on."""
    seen: Counter[str] = Counter()

    def turn(solution: Solution) -> int:
        seen[solution.name] += 1
        return seen[solution.name]

    fitting = chooser.fitting(problem, options, target)
    return sorted(fitting, key=turn)


class _Contest:
    """The first results are trusted until another candidate disagrees. The reference then decides, if it can."""

    def __init__(self, trial: Trial, target: Target) -> None:
        self.candidates: list[_Candidate] = []
        self._trial, self._target = trial, target
        self._trusted: list[Array] = []
        self._witness = ""

    @property
    def _best(self) -> float:
        return min(candidate.seconds for candidate in self.candidates)

    def enter(self, solution: Solution) -> None:
        siblings = [c.seconds for c in self.candidates if c.solution.name == solution.name and not c.fault]
        self.candidates.append(candidate := _Candidate(solution))
        if siblings and min(siblings) > _HOPELESS * self._best:
            candidate.fault = f"not run, as its algorithm is over {_HOPELESS} times slower than the best"
            return
        with candidate.blamed():
            seconds, results = self._trial.run(solution)
            candidate.fault = self._fault(solution, results)
            del results
            if candidate.fault:
                return
            # The vendor's first run includes its own set-up.
            if seconds < _SLOW * self._best + _COLD_SECONDS or VENDOR in solution.attributes:
                runner = Runner([self._trial.call(solution)])
                runner.take_turn(self._trial.clock, settle=False)
                seconds = runner.samples[0]
            candidate.seconds = seconds

    def time_the_closest(self) -> None:
        close = [candidate for candidate in self.candidates if candidate.seconds < _CLOSE * self._best]
        turns = 0 if len(close) < 2 else _TURNS if self._best < _COLD_SECONDS else 1
        runners = [(candidate, Runner([self._trial.call(candidate.solution)])) for candidate in close]
        for _, (candidate, runner) in itertools.product(range(turns), runners):
            if not candidate.fault:
                with candidate.blamed():
                    runner.take_turn(self._trial.clock, settle=False)
                    candidate.seconds = min(candidate.seconds, *runner.samples)

    def _fault(self, solution: Solution, results: list[Array]) -> str | None:
        if not self._witness:
            self._trusted, self._witness = results, solution.name
        error = self._trial.disagreement(results, self._trusted)
        if error and self._witness != "reference" and _can_consult_reference(solution.problem):
            self._consult_reference(solution.problem)
            error = self._trial.disagreement(results, self._trusted)
        return self._wrong(error) if error else None

    def _consult_reference(self, problem: Problem) -> None:
        _, exact = self._trial.run(chooser.choose(problem, Options(algorithm="reference"), self._target))
        error = self._trial.disagreement(self._trusted, exact)
        self._trusted, self._witness = exact, "reference"
        if error:  # all that have passed so far agreed with a wrong result
            for candidate in self.candidates[:-1]:
                candidate.seconds, candidate.fault = math.inf, candidate.fault or self._wrong(error)

    def _wrong(self, error: float) -> str:
        return f"its result differs from that of {self._witness} by {error:.1e}"


def _can_consult_reference(problem: Problem) -> bool:
    nbytes = sum(spec.nbytes for spec in problem.operands.values())
    return problem.flops <= _MOST_REFERENCE_FLOPS and nbytes <= _MOST_REFERENCE_BYTES
