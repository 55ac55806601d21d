"""What the conformance suite cannot reach: other processors' shapes, many threads, chunks and 64-bit indices."""

import numpy as np
import pytest

import tapwise as tw
from tapwise.backends.algorithm import Target
from tapwise.backends.cpu.deform import Backward
from tapwise.backends.cpu.deform.layout import Layout
from tests.conformance.cases.deform import _cases, _passes
from tests.conformance.checks import check_solution, expected_results, make_data, sampled_solutions
from tests.conformance.venues import Cpu


def check(target, *layer, **settings):
    for case in _cases(_passes("float32", *layer, **settings)):
        problem = case.problem("cpu")
        data = make_data(case, problem)
        expected = expected_results(case, data)
        solutions = list(sampled_solutions(problem, target))
        assert solutions
        for solution in solutions:
            check_solution(Cpu(), case, solution, data, expected)


@pytest.mark.parametrize("arch", ["avx512", "neon"])
def test_other_vector_widths(arch):
    check(Target(3, arch), 2, 48, 61, (9, 13))


@pytest.mark.parametrize("marks", [{}, {"x": ":last", "dy": ":last"}])
@pytest.mark.parametrize(("inputs", "outputs", "og"), [(1, 1, 1), (4, 1, 2), (3, 5, 1)])
def test_bundled_groups(inputs, outputs, og, marks):
    check(Target(3), 2, 16 * inputs, 16 * outputs, (7, 9), groups=16, og=og, marks=marks)


@pytest.mark.parametrize(("inputs", "og"), [(3, 1), (20, 2), (26, 1)])
def test_padded_slabs(inputs, og):
    check(Target(3), 2, inputs, 16, (7, 9), og=og)


@pytest.mark.parametrize("layer", [(1, 32, 32, (40, 30)), (5, 16, 16, (24, 20)), (1, 16, 1072, (5, 5))])
def test_many_threads(layer):
    check(Target(12), *layer)


def test_a_last_chunk_with_fewer_images_than_tasks(monkeypatch):
    monkeypatch.setattr(Layout, "chunk_images", lambda self, target: 4)
    check(Target(8), 5, 16, 16, (20, 20))


def test_coordinates_past_32_bits():
    check(Target(1), 1, 16, 16, (5, 6), padding=(2**32, 1), stride=(2**32, 1))


def test_a_single_image_occupies_many_cores():
    problem = _cases(_passes("float32", 1, 64, 64, (150, 150)))[1].problem("cpu")
    for cores in (6, 16, 48):
        division = Backward().configs(problem, Target(cores))[0]
        assert division.tasks(Layout.create(problem, Target(cores))) >= 0.8 * cores


def test_forward_bits_do_not_depend_on_the_batch():
    rng = np.random.default_rng(0)
    shapes = (7, 80, 15, 17), (7, 18, 13, 15), (32, 80, 3, 3)
    x, offset, w = (rng.standard_normal(shape, np.float32) for shape in shapes)
    assert np.array_equal(tw.deform_conv(x, offset, w)[4:5], tw.deform_conv(x[4:5], offset[4:5], w))
