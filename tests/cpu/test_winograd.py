"""Winograd's algorithm: its accuracy in any geometry and division, its remedy for inf and NaN, and its choice."""

import numpy as np
import pytest

from tapwise.backends.algorithm import Target
from tapwise.backends.cpu.conv import winograd
from tapwise.backends.cpu.conv.winograd.division import Division, WinogradLayer
from tapwise.backends.cpu.conv.winograd.flag import Conditional
from tapwise.backends.cpu.conv.winograd.tasks import Split
from tapwise.backends.cpu.launch import Launch
from tapwise.engine import chooser
from tapwise.engine.options import Options
from tapwise.errors import NoAlgorithmError
from tests.conformance.cases.conv import layer
from tests.conformance.checks import check_solution, expected_results, make_data, run
from tests.conformance.venues import Cpu

SQUARE = (3, 3)
ERROR = {"float32": 5e-6, "float64": 1e-14}


class Unaided(Cpu):
    """Fails where the direct algorithm would take over, and so hide a fault."""

    def run_step(self, step, frame):
        assert not (isinstance(step, Conditional) and step.raised and step.applies(frame)), "the flag was raised"
        step(frame)


def solution_of(case, workers=3, arch="cpu", **options):
    return chooser.choose(case.problem("cpu"), Options(algorithm="winograd", **options), Target(workers, arch))


def check(case, *solutions):
    data = make_data(case, case.problem("cpu"))
    expected = expected_results(case, data)
    for solution in solutions:
        for name, result in run(Unaided(), solution, data).items():
            bound = ERROR[solution.problem.dtype] * np.linalg.norm(expected[name])
            assert np.linalg.norm(result - expected[name]) <= bound, f"{name} of {case} with {solution.config}"


def random_layer(seed, dtype="float32"):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    groups, inputs, outputs = pick((1, 8, 70), (1, 67, 9), (1, 32, 32), (1, 130, 33), (3, 9, 17), (2, 16, 40))
    image, kernel = (pick(1, 4, 7, 13), pick(2, 7, 16, 69)), SQUARE
    stride, dilation = (1, 1), (pick(1, 1, 2), pick(1, 1, 1, 3))
    if seed % 3 == 0:
        image, kernel = (pick(1, 5), *image), (pick(1, 2, 3, 3), *kernel)
        stride, dilation = (pick(1, 1, 2), *stride), (pick(1, 1, 2), *dilation)
    return layer(
        *(dtype, pick(1, 3), groups * inputs, groups * outputs, image, kernel),
        groups=groups,
        stride=stride,
        dilation=dilation,
        padding=pick("same", "same", "causal", ((3, 4),) * len(image)),
        flip=pick(False, True),
        bias=pick(False, True),
        last=pick(False, True),
        marks=pick({}, {"w": ":last", "dw": ":last"}, {"y": "", "dx": ":last", "dy": ""}, {"y": ":last", "x": ""}),
        **pick({}, {}, {"residual": True, "activation": "relu"}, {"blend": (2, 0)}),
    )


@pytest.mark.parametrize("seed", range(40))
def test_random_layers(seed):
    for case in random_layer(seed):
        check(case, solution_of(case, workers=1 + seed % 7))


@pytest.mark.parametrize(("arch", "dtype"), [("avx512", "float64"), ("avx2", "float32"), ("neon", "float32")])
def test_other_vector_widths(arch, dtype):
    for seed in range(100, 109):
        for case in random_layer(seed, dtype):
            check(case, solution_of(case, arch=arch))


@pytest.mark.parametrize("last", [False, True])
def test_every_kind_of_division(last):
    forward, backward = layer("float32", 2, 70, 70, (4, 9, 22), (3, 3, 3), padding=1, last=last, passes="fw")
    for case, algorithm, chunks in (forward, winograd.Forward(), 1), (backward, winograd.BackwardFilter(), 2):
        small = WinogradLayer.of(case.problem("cpu"), Target(3)).padded(12)  # a block is whole register tiles
        divisions = [
            Division(block, sweeps, prepares, split)
            for block, sweeps, prepares in ((small, True, True), (24, False, False), (144, False, True))
            for split in (Split(1, 1, 1), Split(1, chunks, 2), Split(1 if block == 144 else 5, chunks, 3))
        ]
        problem, configs = case.problem("cpu"), (winograd.Config(division, False) for division in divisions)
        check(case, *(chooser.build(problem, "winograd", algorithm, each, Options(), Target(3)) for each in configs))


def test_any_strides():
    images = "@9000,500,40,3:unaligned"
    marks = {"x": images, "dx": images, "y": "@-6000,1,-400,30", "dy": "@0,200,1,12", "residual": "@0,1,0,16"}
    marks |= {"w": "@1,200,16,-50", "dw": "@300,2,30,90", "bias": "@3"}
    for case in layer("float32", 2, 12, 16, (10, 11), SQUARE, padding=1, bias=True, residual=True, marks=marks):
        check(case, solution_of(case))


def positive(name, spec, rng):
    return rng.uniform(0, 1, spec.shape) - 0.5 * (name == "w")


@pytest.mark.parametrize("shape", [(1, 2048, 16, (8, 8)), (8, 8, 8, (160, 160))])
def test_long_sums_of_inputs_with_a_mean_stay_accurate(shape):
    for case in layer("float32", *shape, SQUARE, padding=1, data=positive, passes="fw"):
        check(case, solution_of(case, workers=1))


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("options", [{"activation": "relu", "passes": "f"}, {}, {"blend": (2, 3), "passes": "w"}])
def test_what_is_not_finite_stays_in_its_window(value, options):
    def data(name, spec, rng):
        values = rng.standard_normal(spec.shape)
        if name == next(iter(case.problem("cpu").inputs)):
            values[-1, -1, 5, -2] = value
        return values

    for case in layer("float32", 2, 17, 33, (9, 10), SQUARE, padding=0, data=data, **options):
        values = make_data(case, case.problem("cpu"))
        check_solution(Cpu(), case, solution_of(case), values, expected_results(case, values))


def test_an_overflow_in_the_transforms_alone_does_not_show():
    def data(name, spec, rng):
        return rng.uniform(-1, 1, spec.shape) * (3e38 if name == "x" else 1e-30)

    for case in layer("float32", 1, 16, 16, (8, 8), SQUARE, data=data, passes="fw"):
        values = make_data(case, case.problem("cpu"))
        check_solution(Cpu(), case, solution_of(case), values, expected_results(case, values))


def test_only_backward_filter_adds_to_an_existing_result():
    *declined, backward = layer("float32", 1, 40, 16, (8, 8), SQUARE, blend=(1, 1))
    check(backward, solution_of(backward))
    for case in declined:
        with pytest.raises(NoAlgorithmError, match="cannot add to an existing result"):
            solution_of(case)


def test_all_layers_share_two_kernels():
    steps = [step for seed in range(40) for case in random_layer(seed)[::2] for step in solution_of(case).steps]
    assert len({step.identity for step in steps if isinstance(step, Launch)}) == 2


@pytest.mark.parametrize("batch", [64, 4096])
def test_scratch_does_not_grow_with_the_batch(batch):
    for case in layer("float32", batch, 64, 64, (56, 56), SQUARE, padding=1):
        assert solution_of(case).workspace_bytes < 8 << 20
        assert solution_of(case, workspace_limit=1 << 20).workspace_bytes <= 1 << 20


@pytest.mark.parametrize("arch", ["avx512", "avx2"])
@pytest.mark.parametrize(
    ("shape", "is_chosen"),
    [
        ((64, 64, 64, (56, 56)), True),
        ((1, 32, 32, (56, 56)), True),
        ((64, 512, 512, (7, 7)), True),
        ((1, 512, 512, (4, 4)), False),  # one tile cannot pay for transforming the weights
        ((64, 64, 64, (1, 50)), False),  # tiles are mostly padding
        ((64, 8, 8, (56, 56)), False),
    ],
)
def test_it_is_chosen_where_it_saves_work(shape, is_chosen, arch):
    for case in layer("float32", *shape, SQUARE, padding=1):
        chosen = chooser.choose(case.problem("cpu"), Options(), Target(2, arch))
        assert (chosen.name == "winograd") == is_chosen
