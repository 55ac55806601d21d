import numpy as np
import pytest

from tapwise.backends.cpu import elementary, simd
from tapwise.backends.cpu.launch import Constant
from tests.cpu.kernels import run

DTYPES = ("float32", "float64")


@simd.routine
def _apply(task, worker, x, y, size, function):
    for i in range(0, size, 8):
        simd.store(y, i, function(simd.load(x, i, 8, size - i)), size - i)


@simd.routine
def _raise(task, worker, x, y, size, exponent):
    for i in range(0, size, 8):
        simd.store(y, i, elementary.power(simd.load(x, i, 8, size - i), exponent), size - i)


def arguments(dtype):
    """Every magnitude, the stretch where exp is finite, the neighbourhood of 1, and the special values."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    sizes = np.exp2(rng.uniform(info.minexp - info.nmant, info.maxexp - 1, 4000))
    edges = [0, 1, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal, np.log(info.max) - 0.01]
    positive = np.concatenate([sizes, rng.uniform(0, info.maxexp * 0.85, 4000), rng.uniform(0, 2, 4000), edges])
    return np.concatenate([positive, -positive]).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p"])
@np.errstate(all="ignore")
def test_within_four_units_in_the_last_place(name, dtype):
    x, info = arguments(dtype), np.finfo(dtype)
    y = np.empty_like(x)
    run(_apply, x=x, y=y, size=x.size, function=Constant(getattr(elementary, name)))
    expected = getattr(np, name)(x.astype(np.float64)).astype(dtype)
    np.testing.assert_allclose(y, expected, rtol=4 * info.eps, atol=info.smallest_subnormal)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("exponent", [0.0, 1.0, 2.0, -3.0, -0.75, 0.625, 2.5, 101.0])
@np.errstate(all="ignore")
def test_power_follows_c(exponent, dtype):
    x, info = arguments(dtype), np.finfo(dtype)
    x = x[np.abs(x) != info.max]  # whose first power may round up to infinity
    y = np.empty_like(x)
    run(_raise, x=x, y=y, size=x.size, exponent=exponent)
    expected = np.power(x.astype(np.float64), exponent).astype(dtype)
    np.testing.assert_allclose(y, expected, rtol=2e-5 if dtype == "float32" else 1e-12, atol=info.smallest_subnormal)
    np.testing.assert_array_equal(np.signbit(y[y == 0]), np.signbit(expected[y == 0]))
