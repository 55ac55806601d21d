"""Runs the algorithms for a case and compares them with the reference."""

import zlib

import numpy as np

from tapwise.backends import catalogue
from tapwise.backends.algorithm import DETERMINISTIC, Declined
from tapwise.engine import chooser
from tapwise.engine.options import Options
from tests.accuracy import TOLERANCE, assert_close
from tests.conformance.venues import Cpu, Guarded, guarded_workspace


def sampled_solutions(problem, target, thorough=True):
    """Of each algorithm that accepts the problem: its first two configurations, its last and its most frugal.

    Unless `thorough`, only the first two.
    """
    for name in catalogue.algorithms_for(problem):
        if name == "reference":
            continue
        try:
            solutions = list(chooser.solutions(problem, name, Options(), target))
        except Declined as reason:
            assert str(reason), f"{name} declines without a reason"
            continue
        frugal = min(solutions, key=lambda solution: solution.workspace_bytes)
        yield from {
            id(solution): solution for solution in (*solutions[:2], *[solutions[-1], frugal] * thorough)
        }.values()


def make_data(case, problem):
    """Values for the inputs, and for the outputs if they are blended into."""
    rng = np.random.default_rng(zlib.crc32(str(case).encode()))
    return {
        name: np.asarray(case.data(name, spec, rng))
        for name, spec in problem.operands.items()
        if name in problem.inputs or problem.blend.existing
    }


def run(venue, solution, data):
    """The outputs by name. Fails if anything else was written."""
    problem = solution.problem
    buffers = {name: Guarded(spec) for name, spec in problem.operands.items()}
    with np.errstate(all="ignore"):
        for name, values in data.items():
            view = buffers[name].values
            # Elements of a broadcast input share an address, so only the first along such an axis is stored.
            first = tuple(slice(None if stride else 1) for stride in buffers[name].spec.strides)
            view[(*first, ...)] = values[(*first, ...)]
    before = {name: buffers[name].memory.copy() for name in problem.inputs if name in buffers}
    buffers["workspace"] = guarded_workspace(solution.workspace_bytes)

    venue.run(solution, list(buffers.values()))

    for name, buffer in buffers.items():
        if name in before:
            assert np.array_equal(buffer.memory, before[name]), f"{solution.name} wrote to its input {name}"
        else:
            assert buffer.surroundings_are_intact(), f"{solution.name} wrote outside {name}"
    return {name: buffers[name].values for name in problem.outputs if name in buffers}


def expected_results(case, data):
    problem = case.problem("cpu")
    # Built directly, as the chooser hands an empty problem to no algorithm.
    reference = catalogue.algorithms_for(case.problem("cuda"))["reference"]
    return run(Cpu(), chooser.build(problem, "reference", reference, None, Options(), Cpu().target(case)), data)


def check_solution(venue, case, solution, data, expected):
    problem = solution.problem
    results = run(venue, solution, data)
    for name, result in results.items():
        label = f"{name} of {solution.name} {solution.config}"
        if getattr(problem, "moves_bits", False):
            assert result.tobytes() == expected[name].tobytes(), label
        elif case.exact:
            np.testing.assert_array_equal(_comparable(result), _comparable(expected[name]), label)
        else:
            precisions = [str(result.dtype), getattr(problem, "product", "float64"), *["tf32"] * case.tf32]
            assert_close(result, expected[name], max(precisions, key=TOLERANCE.get), label)
    if DETERMINISTIC in solution.attributes and venue.is_fast:
        for name, again in run(venue, solution, data).items():
            assert again.tobytes() == results[name].tobytes(), f"{name} of {solution.name} differs between runs"


def _comparable(values):
    return values.astype(np.float64) if "float" in str(values.dtype) else values
