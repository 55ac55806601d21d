from functools import partial

import numpy as np
import pytest
import torch

import tapwise as tw
from tests.api.common import IMAGE, assert_same_step, randn

OPERATIONS = {"add": torch.add, "mul": torch.mul, "min": torch.minimum, "max": torch.maximum}


def compare(op, a, b, scales=(1, 1)):
    ours = partial(tw.binary, op=op, scales=scales)
    assert_same_step(ours, lambda a, b: OPERATIONS[op](scales[0] * a, scales[1] * b), a, b)


@pytest.mark.parametrize("op", OPERATIONS)
@pytest.mark.parametrize("scales", [(1, 1), (0.5, -2)])
def test_results_gradients_and_ties_match_pytorch(device, op, scales):
    a, b = (randn(*IMAGE, device=device, seed=seed).mul(2).round() for seed in (2, 3))
    compare(op, a, b, scales)


@pytest.mark.parametrize("op", ["add", "mul", "max"])
@pytest.mark.parametrize(("a", "b"), [(IMAGE, (16, 1, 1)), ((), IMAGE), ((6, 1), (2, 1, 7)), ((0, 3), (1, 3))])
def test_broadcasting(op, a, b):
    compare(op, randn(*a), randn(*b), (3, 1))


@pytest.mark.parametrize("op", OPERATIONS)
def test_nan_on_either_side_is_passed_on(op):
    a, b = np.array([np.nan, 1], np.float32), np.array([1, np.nan], np.float32)
    assert np.isnan(tw.binary(a, b, op)).all()


def test_the_result_has_the_memory_order_of_the_input_with_its_shape():
    image, bias = randn(*IMAGE).contiguous(memory_format=torch.channels_last), randn(16, 1, 1)
    assert tw.binary(bias, image, "add").stride() == tw.binary(image, bias, "add").stride() == image.stride()


def test_a_sum_keeps_no_input_for_its_gradient():
    leaf = randn(*IMAGE).requires_grad_()
    a = leaf.clone()
    y = tw.binary(a, leaf, "add")
    a.zero_()
    y.sum().backward()
    assert (leaf.grad == 2).all()


@pytest.mark.parametrize("op", ["add", "mul", "min"])
def test_a_scaled_gradient_fits_where_its_unscaled_sum_would_not(op):
    a, b = torch.ones(100_000, dtype=torch.float16), torch.ones(1, dtype=torch.float16, requires_grad=True)
    tw.binary(a, b, op, scales=(1, 0.01)).backward(a)
    assert b.grad.item() == 1000
