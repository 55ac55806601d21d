"""Depthwise convolution: the geometry at random, each vector width, and what it promises beyond the right numbers."""

import numpy as np
import pytest

from tapwise.backends.algorithm import Target
from tapwise.engine import chooser
from tapwise.engine.options import Options
from tests.conformance.cases.conv import integers, layer
from tests.conformance.checks import check_solution, expected_results, make_data, run
from tests.conformance.venues import Cpu


def solution_of(case, workers=3, arch="cpu"):
    return chooser.choose(case.problem("cpu"), Options(algorithm="depthwise"), Target(workers, arch))


def check(case, arch="cpu"):
    data = make_data(case, case.problem("cpu"))
    check_solution(Cpu(), case, solution_of(case, arch=arch), data, expected_results(case, data))


def depthwise(batch, channels, image, kernel, multiplier=1, **options):
    return layer("float32", batch, channels, channels * multiplier, image, kernel, groups=channels, **options)


def random_layer(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def per_axis(*choices):
        return tuple(pick(*choices) for _ in range(rank))

    rank = 1 + seed % 3
    image = per_axis(*((1, 19, 150, 1100), (1, 7, 14, 23, 45), (2, 5, 11))[rank - 1])
    kernel = per_axis(*((1, 2, 4, 9, 31), (1, 2, 3, 3, 5, 7), (1, 2, 3))[rank - 1])
    epilogue = pick({}, {}, {"activation": "relu"}, {"residual": True, "activation": "relu"}, {"blend": (2, -1)})
    return depthwise(
        *(pick(1, 2), pick(2, 8, 16, 21, 40), image, kernel),
        multiplier=pick(1, 1, 1, 3),
        stride=per_axis(1, 1, 2, 3),
        dilation=per_axis(1, 1, 2, 6),
        padding=pick("same", "same", "causal"),
        flip=pick(False, True),
        bias=pick(False, True),
        last=pick(False, True),
        marks=pick({}, {}, {}, {"y": "", "dx": ":last", "dy": ""}, {"y": ":last", "dx": "", "x": ""}),
        data=integers,
        **epilogue,
    )


@pytest.mark.parametrize("seed", range(90))
def test_random_layers_are_exact(seed):
    for case in random_layer(seed):
        check(case)


@pytest.mark.parametrize("arch", ["avx512", "neon"])
def test_other_vector_widths_are_exact(arch):
    for seed in range(100, 130):
        for case in random_layer(seed):
            check(case, arch)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("channels", "image", "kernel", "stride"),
    [(20, (230, 240), (3, 3), 2), (172, (40, 44), (3, 3), 1), (16, (20, 30, 34), (3, 3, 3), 1), (9, (900,), (700,), 1)],
)
def test_layers_of_many_boxes_are_exact(channels, image, kernel, stride, last):
    for case in depthwise(1, channels, image, kernel, stride=stride, padding="same", last=last, data=integers):
        check(case)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
def test_backward_data_multiplies_an_infinite_weight_by_no_padding(stride, last):
    def data(name, spec, rng):
        values = rng.uniform(1, 2, spec.shape)
        if name == "w":
            values[3, 0, 0, 0] = values[9, 0, 4, 3] = np.inf
        return values

    (case,) = depthwise(1, 16, (9, 13), (5, 5), stride=stride, padding=2, last=last, data=data, passes="d")
    values = make_data(case, case.problem("cpu"))
    dx, expected = run(Cpu(), solution_of(case), values)["dx"], expected_results(case, values)["dx"]
    assert np.isinf(expected).any()
    np.testing.assert_allclose(dx, expected, rtol=1e-5)


@pytest.mark.parametrize("last", [False, True])
def test_bits_depend_on_neither_threads_nor_batch(last):
    def cases(batch):
        return depthwise(batch, 24, (40, 70), (5, 5), dilation=2, padding="same", last=last)

    for case, lone in zip(cases(5), cases(1), strict=True):
        data = make_data(case, case.problem("cpu"))
        ((name, serial),) = run(Cpu(), solution_of(case, workers=1), data).items()
        np.testing.assert_array_equal(run(Cpu(), solution_of(case, workers=7), data)[name], serial)
        if name != "dw":
            first = {key: values if key == "w" else values[:1] for key, values in data.items()}
            np.testing.assert_array_equal(run(Cpu(), solution_of(lone, workers=7), first)[name], serial[:1])


def test_all_layers_share_three_kernels():
    solutions = [solution_of(case) for seed in range(30) for case in random_layer(seed)]
    assert len({step.identity for solution in solutions for step in solution.steps}) == 3


def test_scratch_does_not_grow_with_the_batch():
    layers = (depthwise(batch, 96, (56, 56), (7, 7), padding=3) for batch in (64, 4096))
    for small, large in zip(*layers, strict=True):
        assert solution_of(large).workspace_bytes == solution_of(small).workspace_bytes < 4 << 20
