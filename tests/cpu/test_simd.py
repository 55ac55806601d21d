import numpy as np
import pytest

from tapwise.backends.cpu import simd
from tapwise.backends.cpu.launch import Constant
from tapwise.backends.cpu.simd import emit
from tests.cpu.kernels import run


def _copy_kernel(variant):
    """`variant` is captured, so each has its own machine code."""

    @simd.routine
    def copy(task, worker, source, vectors, scalars, size):
        for at in range(0, size, 8):
            simd.store(vectors, at, simd.load(source, at, 8, size - at), size - at)
        for at in range(size + 0 * variant):
            scalars[at] = source[at]

    return copy


@pytest.fixture(params=["float16", "float16 in software", "bfloat16"])
def half(request, monkeypatch):
    """A half type, and a function that converts an array with both the vector and the scalar instructions."""
    in_software = "software" in request.param
    if in_software:
        monkeypatch.setattr(emit, "converts_float16", lambda: False)

    def convert(source, dtype):
        vectors, scalars = np.ones(source.size + 8, dtype), np.ones(source.size, dtype)
        run(_copy_kernel(int(in_software)), source=source, vectors=vectors, scalars=scalars, size=source.size)
        assert np.all(vectors[source.size :] == 1), "a masked store went past its count"
        assert_same(vectors[: source.size], scalars)
        return scalars

    with np.errstate(all="ignore"):
        yield np.dtype(request.param.split()[0]), convert


def assert_same(actual, expected):
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    assert np.array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))


def test_every_half_widens_exactly(half):
    dtype, convert = half
    values = np.arange(2**16 - 3, dtype=np.uint16).view(dtype)
    assert_same(convert(values, np.float32), values)


def test_float32_narrows_to_the_nearest_even_half(half):
    dtype, convert = half
    high = np.arange(2**20, dtype=np.uint32) << 12  # every half, and every tie between two
    values = np.concatenate([high, high + 1, high - 1]).view(np.float32)
    assert_same(convert(values, dtype), values.astype(dtype))


def test_float64_is_rounded_once(half):
    dtype, convert = half
    halves = np.arange(0x7BFF, dtype=np.uint16).view(dtype).astype(np.float64)
    ties = (halves[:-1] + halves[1:]) / 2
    values = np.concatenate([np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e300, -1e-300, np.nan]])
    assert_same(convert(values, dtype), np.concatenate([halves[:-1], halves[1:], [np.inf, -0.0, np.nan]]))


@simd.routine
def _shuffles(task, worker, square, turned, sums, odd, LANES):
    rows = simd.local(simd.zeros(square, LANES), LANES)
    for i in simd.unrolled(LANES):
        rows[i] = simd.load(square, i * LANES, LANES)
    simd.store(sums, 0, simd.totals(rows, 4))
    sums[4] = simd.total(rows[0])
    simd.store(odd, 0, simd.every(rows[0], 2, 1))
    simd.transpose(rows)
    for i in simd.unrolled(LANES):
        simd.store(turned, i * LANES, rows[i])


@pytest.mark.parametrize(("dtype", "lanes"), [("float32", 4), ("float32", 16), ("float64", 8)])
def test_shuffles(dtype, lanes):
    square = np.random.default_rng(0).integers(-999, 999, (lanes, lanes)).astype(dtype)
    turned, sums, odd = np.empty_like(square), np.empty(5, dtype), np.empty(lanes // 2, dtype)
    run(_shuffles, square=square, turned=turned, sums=sums, odd=odd, LANES=Constant(lanes))
    np.testing.assert_array_equal(turned, square.T)
    np.testing.assert_array_equal(sums, square.sum(1)[[0, 1, 2, 3, 0]])
    np.testing.assert_array_equal(odd, square[0, 1::2])


@simd.routine
def _arithmetic(task, worker, x, y, scale):
    v = simd.load(x, 0, 8)
    simd.store(y, 0, simd.select(v > 0, simd.sqrt(v), -v / scale))
    simd.store(y, 8, simd.minimum(1, simd.floor(v)))
    simd.store(y, 16, simd.select(v != v, simd.convert(simd.iota(8) - 4 >> 1, v), 9))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_arithmetic_keeps_the_vector_type_and_nan(dtype):
    x, y = np.array([np.nan, -np.inf, -2.5, -0.1, 0, 0.3, 7, np.nan], dtype), np.empty((3, 8), dtype)
    run(_arithmetic, x=x, y=y, scale=0.7)
    np.testing.assert_array_equal(y[0], np.where(x > 0, np.sqrt(abs(x)), -x / 0.7))
    np.testing.assert_array_equal(y[1], np.minimum(1, np.floor(x)))
    np.testing.assert_array_equal(y[2], [-2, 9, 9, 9, 9, 9, 9, 1])
