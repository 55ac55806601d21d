"""Seeded properties of layouts and their canonical forms, against plain enumeration of offsets."""

import math

import numpy as np
import pytest

from tapwise import Spec
from tapwise.arrays.overlap import overlap
from tapwise.problems.elementwise import Binary
from tapwise.problems.relayout import Relayout


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def offsets(shape, strides, start=0):
    """Of each element, in row-major order."""
    return [start + int(np.dot(index, strides)) for index in np.ndindex(*shape)]


def some_shape(rng, size):
    shape = []
    while size > 1 or rng.random() < 0.2:
        shape.append(int(rng.choice([d for d in range(1, size + 1) if size % d == 0])))
        size //= shape[-1]
    return shape


def some_spec(rng, shape, broadcast=False):
    """Often without gaps or in row-major order, so that axes merge."""
    order = rng.permutation(len(shape)) if rng.random() < 0.5 else None
    padded = Spec([size + (rng.random() < 0.15) for size in shape], "float32").dense(order=order)
    signs = rng.choice([1, 1, 1, 1, -1, 0 if broadcast else 1], len(shape))
    return Spec(shape, "float32", [int(sign) * stride for sign, stride in zip(signs, padded.strides, strict=True)])


def assert_canonical(shape, strides):
    """The output's strides are last. No axis could be dropped or merged."""
    assert shape == (1,) or min(shape) > 1
    assert list(strides[-1]) == sorted(set(strides[-1]), reverse=True) and strides[-1][-1] > 0
    for axis in range(1, len(shape)):
        assert any(steps[axis - 1] != shape[axis] * steps[axis] for steps in strides)


def test_runs_extent_and_self_overlap(rng):
    for _ in range(300):
        shape = some_shape(rng, 24)
        spec = (
            some_spec(rng, shape, True)
            if rng.random() < 0.7
            else Spec(shape, "int8", rng.integers(-9, 9, len(shape)).tolist())
        )
        expected = offsets(spec.shape, spec.strides)
        assert offsets(*zip(*spec.runs(), strict=True)) == expected
        assert spec.extent == (min(expected), max(expected) + 1)
        assert spec.overlaps_itself() or len(set(expected)) == len(expected)


def test_reshape_gives_a_view_exactly_when_one_exists(rng):
    for _ in range(500):
        spec, shape = some_spec(rng, some_shape(rng, 48), True), some_shape(rng, 48)
        expected = offsets(spec.shape, spec.strides)
        only_strides = [expected[math.prod(shape[axis + 1 :]) % 48] for axis in range(len(shape))]
        reshaped = spec.reshape(*shape)
        assert (reshaped is not None) == (offsets(shape, only_strides) == expected)
        assert reshaped is None or offsets(reshaped.shape, reshaped.strides) == expected


def test_a_canonical_copy_pairs_the_same_elements(rng):
    for _ in range(500):
        size = int(rng.choice([1, 16, 36, 60]))
        shape = some_shape(rng, size)
        src, dst = some_spec(rng, shape, True), some_spec(rng, shape if rng.random() < 0.5 else some_shape(rng, size))
        canonical = Relayout.create(src=src, dst=dst).canonical
        if canonical is None:
            assert src.shape != dst.shape
            continue
        sizes, src_strides, dst_strides = zip(*canonical.axes, strict=True)
        assert_canonical(sizes, (src_strides, dst_strides))
        walked = offsets(sizes, src_strides, canonical.src_start), offsets(sizes, dst_strides, canonical.dst_start)
        expected = offsets(src.shape, src.strides), offsets(dst.shape, dst.strides)
        assert sorted(zip(*walked, strict=True)) == sorted(zip(*expected, strict=True))


def test_a_joint_form_walks_the_same_elements_as_broadcasting(rng):
    for _ in range(300):
        shape = some_shape(rng, 36)
        narrow = [size if rng.random() < 0.6 else 1 for size in shape][rng.integers(len(shape)) :]
        problem = Binary.create(
            a=some_spec(rng, narrow), b=some_spec(rng, shape, True), y=some_spec(rng, shape), op="add"
        )
        joint = problem.joint
        assert_canonical(joint.shape, list(joint.strides.values()))
        walked = [offsets(joint.shape, joint.strides[name], joint.starts[name]) for name in problem.operands]
        expected = [
            np.broadcast_to(np.reshape(offsets(spec.shape, spec.strides), spec.shape), shape).ravel().tolist()
            for spec in problem.operands.values()
        ]
        assert sorted(zip(*walked, strict=True)) == sorted(zip(*expected, strict=True))


def test_overlap_is_exact_on_small_arrays(rng):
    for _ in range(300):
        places = [(some_spec(rng, some_shape(rng, 6), True), 4096 + 4 * int(rng.integers(12))) for _ in range(2)]
        first, second = (set(offsets(spec.shape, spec.strides, address // 4)) for spec, address in places)
        assert overlap(*places) == bool(first & second)
