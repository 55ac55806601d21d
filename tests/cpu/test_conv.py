"""The direct, blocked and depthwise convolutions: geometry at random, each vector width, and their other promises."""

import contextlib

import numpy as np
import pytest

import tapwise as tw
from tapwise.backends.algorithm import Target
from tapwise.backends.cpu.isa import ISAS, host
from tapwise.engine import chooser
from tapwise.engine.options import Options
from tests.conformance.cases.conv import integers, layer
from tests.conformance.checks import check_solution, expected_results, make_data, run
from tests.conformance.venues import Cpu

#: For each algorithm, some (groups, inputs of a group, outputs of a group).
CHANNELS = {
    "depthwise": [(2, 1, 1), (8, 1, 1), (16, 1, 1), (21, 1, 1), (40, 1, 1), (8, 1, 3)],
    "blocked": [(1, 1, 16), (1, 3, 64), (1, 12, 28), (1, 45, 111), (3, 16, 16), (2, 4, 32)],
    "direct": [(1, 1, 1), (1, 19, 3), (1, 3, 7), (9, 4, 4), (2, 17, 6)],
}
LAYERS = [("depthwise", (40, 1, 1)), ("blocked", (1, 48, 80)), ("direct", (3, 20, 4))]
#: One of each width that this processor does not have.
OTHER_WIDTHS = [arch for arch in ("avx512", "avx2", "neon") if ISAS[arch].vector_bytes != host().isa.vector_bytes]


def solution_of(algorithm, case, workers=3, arch="cpu"):
    return chooser.choose(case.problem("cpu"), Options(algorithm=algorithm), Target(workers, arch))


def solutions_of(algorithm, cases, arch="cpu"):
    """With each case that the algorithm accepts."""
    found = []
    for case in cases:
        with contextlib.suppress(tw.NoAlgorithmError):
            found.append((case, solution_of(algorithm, case, arch=arch)))
    assert found
    return found


def check(algorithm, cases, arch="cpu"):
    for case, solution in solutions_of(algorithm, cases, arch):
        data = make_data(case, case.problem("cpu"))
        check_solution(Cpu(), case, solution, data, expected_results(case, data))


def grouped(batch, channels, image, kernel, **options):
    groups, inputs, outputs = channels
    return layer("float32", batch, groups * inputs, groups * outputs, image, kernel, groups=groups, **options)


def random_layers(algorithm, seeds):
    return [case for seed in seeds for case in random_layer(algorithm, seed)]


def random_layer(algorithm, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def per_axis(*choices):
        return tuple(pick(*choices) for _ in range(rank))

    rank = 1 + seed % 3
    image = per_axis(*((1, 19, 150, 1100), (1, 7, 14, 23, 45), (2, 5, 11))[rank - 1])
    kernel = per_axis(*((1, 2, 4, 9, 31), (1, 1, 2, 3, 3, 5, 7), (1, 2, 3))[rank - 1])
    epilogue = pick({}, {}, {"activation": "relu"}, {"residual": True, "activation": "relu"}, {"blend": (2, -1)})
    orders = pick({}, {}, {}, {"y": "", "dx": ":last", "dy": ""}, {"y": ":last", "dx": "", "x": ""})
    return grouped(
        *(pick(1, 2), pick(*CHANNELS[algorithm]), image, kernel),
        stride=per_axis(1, 1, 2, 3),
        dilation=per_axis(1, 1, 1, 2, 6),
        padding=pick("same", "same", "causal"),
        flip=pick(False, True),
        bias=pick(False, True),
        last=pick(False, True),
        marks=orders | dict.fromkeys(("w", "dw"), pick("", ":last")),
        data=integers,
        **epilogue,
    )


@pytest.mark.parametrize("algorithm", CHANNELS)
def test_random_layers_are_exact(algorithm):
    check(algorithm, random_layers(algorithm, range(45)))


@pytest.mark.parametrize("algorithm", CHANNELS)
@pytest.mark.parametrize("arch", OTHER_WIDTHS)
def test_other_vector_widths_are_exact(algorithm, arch):
    check(algorithm, random_layers(algorithm, range(100, 112)), arch)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "channels", "image", "kernel", "stride", "padding"),
    [
        ("depthwise", (20, 1, 1), (230, 240), (3, 3), 2, "same"),
        ("depthwise", (172, 1, 1), (40, 44), (3, 3), 1, "same"),
        ("depthwise", (16, 1, 1), (20, 30, 34), (3, 3, 3), 1, "same"),
        ("depthwise", (9, 1, 1), (900,), (700,), 1, "same"),
        ("blocked", (1, 3, 32), (130, 150), (5, 5), 2, "same"),
        ("blocked", (1, 3, 48), (64, 200), (8, 8), 8, "valid"),
        ("blocked", (1, 350, 272), (29, 31), (1, 1), 1, "valid"),
        ("blocked", (1, 80, 80), (50, 45), (3, 3), 2, "valid"),
        ("direct", (1, 70, 3), (90, 70), (3, 3), 1, "same"),
    ],
)
def test_layers_of_many_boxes_are_exact(algorithm, channels, image, kernel, stride, padding, last):
    check(algorithm, grouped(1, channels, image, kernel, stride=stride, padding=padding, last=last, data=integers))


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_backward_data_multiplies_an_infinite_weight_by_no_padding(stride, last):
    def data(name, spec, rng):
        values = rng.uniform(1, 2, spec.shape)
        if name == "w":
            values[3, 0, 0, 0] = values[9, 0, 4, 3] = np.inf
        return values

    (case,) = grouped(1, (16, 1, 1), (9, 13), (5, 5), stride=stride, padding=2, last=last, data=data, passes="d")
    values = make_data(case, case.problem("cpu"))
    dx, expected = run(Cpu(), solution_of("depthwise", case), values)["dx"], expected_results(case, values)["dx"]
    assert np.isinf(expected).any()
    np.testing.assert_allclose(dx, expected, rtol=1e-5)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("algorithm", "channels"), LAYERS)
def test_bits_depend_on_neither_threads_nor_batch(algorithm, channels, last):
    def cases(batch):
        return grouped(batch, channels, (20, 35), (5, 3), dilation=2, padding="same", last=last, passes="fd")

    for case, lone in zip(cases(5), cases(1), strict=True):
        data = make_data(case, case.problem("cpu"))
        ((name, serial),) = run(Cpu(), solution_of(algorithm, case, workers=1), data).items()
        np.testing.assert_array_equal(run(Cpu(), solution_of(algorithm, case, workers=7), data)[name], serial)
        first = {key: values if key == "w" else values[:1] for key, values in data.items()}
        np.testing.assert_array_equal(run(Cpu(), solution_of(algorithm, lone, workers=7), first)[name], serial[:1])


def test_the_bits_of_a_depthwise_filter_s_gradient_do_not_depend_on_threads():
    (case,) = grouped(5, (24, 1, 1), (40, 70), (5, 5), passes="w")
    data = make_data(case, case.problem("cpu"))
    np.testing.assert_array_equal(*(run(Cpu(), solution_of("depthwise", case, count), data)["dw"] for count in (1, 7)))


@pytest.mark.parametrize(("algorithm", "channels"), LAYERS)
@pytest.mark.parametrize("stride", [1, 2])
def test_a_new_shape_needs_no_new_kernel(algorithm, channels, stride):
    def kernels(batch, image):
        cases = grouped(batch, channels, image, (3, 3), stride=stride, padding=1, bias=True)
        return {step.identity for case in cases for step in solution_of(algorithm, case).steps}

    assert kernels(1, (5, 6)) == kernels(3, (50, 77)) == kernels(64, (200, 304))


@pytest.mark.parametrize(("algorithm", "channels"), LAYERS)
def test_scratch_does_not_grow_with_the_batch(algorithm, channels):
    layers = (grouped(batch, channels, (56, 56), (3, 3), padding=1) for batch in (64, 4096))
    for small, large in zip(*layers, strict=True):
        assert solution_of(algorithm, large).workspace_bytes <= solution_of(algorithm, small).workspace_bytes < 6 << 20


@pytest.mark.parametrize("algorithm", ["winograd", "blocked", "direct"])
def test_16_bit_weights_are_not_widened_whole(algorithm):
    x, w = tw.Spec((1, 2048, 14, 14), "bfloat16"), tw.Spec((1024, 2048, 3, 3), "bfloat16")
    with tw.options(algorithm=algorithm, workspace_limit=w.nbytes // 4):
        assert tw.plan(tw.conv, x, w).workspace_bytes <= w.nbytes // 4


@pytest.mark.parametrize("algorithm", CHANNELS)
def test_a_sample_past_2_to_the_31_elements_is_right_to_its_last_row(algorithm):
    """The rows are far apart instead of many, so that little of the memory is ever touched."""
    shape, strides = (1, 2, 9, 40), (0, 64, 2**28 + 128, 1)
    memory = np.zeros(2**31 + 2**12, np.float16)
    x = np.lib.stride_tricks.as_strided(memory, shape, [2 * stride for stride in strides])
    rng = np.random.default_rng(0)
    x[...], w = rng.integers(-2, 3, shape), rng.integers(-2, 3, (32, 1, 3, 3)).astype(np.float16)
    with tw.options(algorithm=algorithm):
        np.testing.assert_array_equal(*(tw.conv(image, w, padding=1, groups=2) for image in (x, x.copy())))
