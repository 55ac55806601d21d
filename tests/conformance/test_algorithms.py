import numpy as np
import pytest

from tapwise.backends import catalogue
from tapwise.backends.algorithm import NAIVE, VENDOR
from tapwise.problems.parsing import PROBLEM_TYPES, parse
from tests.conformance.cases import CASES
from tests.conformance.checks import check_solution, expected_results, make_data, sampled_solutions
from tests.conformance.venues import VENUES


@pytest.fixture(params=VENUES)
def venue(request):
    return VENUES[request.param]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_algorithm_agrees_with_the_reference(venue, case, capfd):
    problem = case.problem(venue.device)
    solutions = list(sampled_solutions(problem, venue.target(case), thorough=venue.is_fast or case.portable))
    assert any(not solution.attributes & {NAIVE, VENDOR} for solution in solutions), "no kernel of ours accepts this"
    if reason := venue.skips(case):
        pytest.skip(reason)

    data = make_data(case, problem)
    expected = expected_results(case, data)
    if case.exact and problem.flops:
        assert all(np.count_nonzero(values) > values.size / 5 for values in expected.values()), "too sparse to tell"
    for solution in solutions:
        check_solution(venue, case, solution, data, expected)
    assert not capfd.readouterr().err, "a compiler complains"


@pytest.mark.parametrize("problem_name", PROBLEM_TYPES)
def test_no_algorithm_declines_every_case(venue, problem_name):
    cases = [case for case in CASES if case.line.split()[0] == problem_name and not venue.skips(case)]
    problems = {case: problem for case in cases if not (problem := case.problem(venue.device)).is_empty}
    assert problems
    untried = catalogue.algorithms_for(next(iter(problems.values()))).keys() - {"reference"}
    for case, problem in problems.items():
        untried -= {solution.name for solution in sampled_solutions(problem, venue.target(case))}
    assert not untried


def test_every_problem_is_rebuilt_from_its_text():
    for case in CASES:
        problem = case.problem("cuda:1")
        assert parse(str(problem)) == problem
