"""Random layouts at every vector width, and each activation's accuracy element by element."""

import numpy as np
import pytest

import tapwise as tw
from tapwise.arrays.kind import Frame
from tapwise.backends.algorithm import Target
from tapwise.backends.cpu.mapping import layout
from tapwise.backends.reference.elementwise import CURVES
from tapwise.engine import chooser
from tapwise.engine.options import Options
from tapwise.problems.elementwise import Activate, ActivateBackward, Binary
from tapwise.problems.spec import Spec
from tests.conformance.venues import Guarded

SIZES = (1, 2, 3, 4, 5, 8, 15, 16, 17, 33, 64, 70, 129, 300, 1025, 7000)


def step_for(problem, arch="cpu"):
    (step,) = next(chooser.solutions(problem, "elementwise", Options(), Target(3, arch))).steps
    return step


def run(step, *buffers):
    step(Frame([buffer.memory.ctypes.data + buffer.start for buffer in buffers], 0, [], None))


def random_shape(rng):
    shape = rng.choice(SIZES, rng.integers(1, 5))
    return tuple(map(int, shape)) if shape.prod() <= 100_000 else random_shape(rng)


def random_array(rng, shape, dtype, broadcasts):
    """Small whole numbers, with axes that may be permuted, stepped, padded, reversed or broadcast."""
    strides, reach = [0] * len(shape), int(rng.choice([1, 1, 1, 1, 1, 2, 3, 4, 5]))
    for axis in rng.permutation(len(shape)) if rng.random() < 0.5 else reversed(range(len(shape))):
        if not (broadcasts and rng.random() < 0.2):
            strides[axis] = -reach if rng.random() < 0.1 else reach
            reach *= shape[axis] + 3 * (rng.random() < 0.15)
    array = Guarded(Spec(shape, dtype, strides))
    array.values[...] = rng.integers(-9, 10, shape)
    return array


@pytest.mark.parametrize(
    ("arch", "dtype", "blend"),
    [
        ("avx512", "float32", (2, -1)),
        ("avx512", "float16", None),
        ("avx2", "float32", None),
        ("avx2", "bfloat16", (1, 1)),
        ("avx2", "float64", None),
        ("neon", "float16", (2, 0)),
        ("neon", "float64", (2, -1)),
    ],
)
def test_any_layouts_give_exact_results_from_one_kernel(arch, dtype, blend):
    rng = np.random.default_rng(1)
    accesses, kernels = set(), set()
    for _ in range(250):
        shape = random_shape(rng)
        a, b, y = (random_array(rng, shape, dtype, broadcasts) for broadcasts in (True, True, False))
        if rng.random() < 0.25:
            a, b = (y, b) if rng.random() < 0.5 else (a, y)
        problem = Binary.create(a=a.spec, b=b.spec, y=y.spec, op="add", scales=(1, 3), blend=blend)
        left, right, old = (array.values.astype(float) for array in (a, b, y))
        step = step_for(problem, arch)

        run(step, a, b, y)

        expected = problem.blend.result * (left + 3 * right) + problem.blend.existing * old
        assert np.array_equal(y.values.astype(float), expected), problem
        assert y.surroundings_are_intact(), problem
        accesses |= {operand.access for operand in step.arguments[:3]}
        kernels.add(step.identity)
    assert accesses == {layout.DIRECT, layout.REPEATED, layout.INTERLEAVED, layout.TRANSPOSED, layout.GATHERED}
    assert len(kernels) == 1


@pytest.mark.parametrize(("arch", "dtype"), [("avx512", "float16"), ("avx2", "float32")])
def test_streamed_results(arch, dtype, all_results_are_large):
    test_any_layouts_give_exact_results_from_one_kernel(arch, dtype, None)


@pytest.mark.parametrize("channels", [3, 16, 40, 200])
def test_a_channels_last_bias_for_each_image(channels):
    rng = np.random.default_rng(channels)
    images = rng.standard_normal((3, 700_001 // channels, channels), np.float32)  # large enough to be prefetched
    bias = rng.standard_normal((3, 1, channels), np.float32)
    assert np.array_equal(tw.binary(images, bias, "add"), images + bias)


@pytest.mark.parametrize("arch", ["avx512", "neon"])
def test_an_activation_in_place_has_the_same_bits_at_any_width_and_layout(arch):
    rng = np.random.default_rng(2)
    for _ in range(60):
        shape = random_shape(rng)
        x, dy = random_array(rng, shape, "float32", False), random_array(rng, shape, "float32", True)
        dx = tw.activation_backward(dy.values.copy(), x.values.copy(), "gelu")
        run(step_for(ActivateBackward.create(dy=dy.spec, x=x.spec, dx=x.spec, kind="gelu"), arch), dy, x, x)
        assert x.values.tobytes() == dx.tobytes()
        y = tw.activation(dx, "gelu")
        run(step_for(Activate.create(x=x.spec, y=x.spec, kind="gelu"), arch), x, x)
        assert x.values.tobytes() == y.tobytes()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
@pytest.mark.parametrize("kind", ["elu", "sigmoid", "tanh", "softplus", "gelu", "silu"])
def test_each_element_is_accurate_from_tiny_to_huge(kind, dtype, tolerance):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 2001), np.linspace(0.01, 45, 2001)])
    x = np.concatenate([-sizes, sizes]).astype(dtype)
    with np.errstate(all="ignore"):
        value, slope = (f(x.astype(float), *tw.Activation(kind).coefficients) for f in CURVES[kind])
    negligible = 1000 * np.finfo(dtype).tiny
    np.testing.assert_allclose(tw.activation(x, kind), value, tolerance, negligible)
    crosses_zero = (kind in ("gelu", "silu")) & (x > -2) & (x < 0)
    error = np.abs(tw.activation_backward(np.ones_like(x), x, kind) - slope)
    assert np.all(error <= tolerance * np.where(crosses_zero, 0.1, np.abs(slope)) + negligible)


@pytest.mark.parametrize("exponent", [0, 1, 2, 5, -1, -4, 2.0**70, 0.5, -2.5])
def test_power_follows_c(exponent):
    x = np.array([-np.inf, -7, -1, -0.5, 0, 0.5, 1, 7, np.inf], np.float32)
    with np.errstate(all="ignore"):
        expected = np.float_power(x, np.full(x.size, exponent))
    np.testing.assert_allclose(tw.activation(x, tw.Activation("power", 0, 1, exponent)), expected, 1e-6)
