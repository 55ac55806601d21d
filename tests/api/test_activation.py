import copy
import pickle
from functools import partial
from math import inf, nan

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tapwise as tw
from tapwise.problems.activation import KINDS
from tests.api.common import IMAGE, assert_same_step, randn

A = tw.Activation
#: PyTorch's function, then the limits at -inf and +inf of the value and of the slope.
EXPECTED = {
    "identity": (torch.clone, (-inf, inf), (1, 1)),
    "relu": (F.relu, (0, inf), (0, 1)),
    "clipped_relu": (F.relu6, (0, 6), (0, 0)),
    "leaky_relu": (F.leaky_relu, (-inf, inf), (0.01, 1)),
    "elu": (F.elu, (-1, inf), (0, 1)),
    "sigmoid": (torch.sigmoid, (0, 1), (0, 0)),
    "tanh": (torch.tanh, (-1, 1), (0, 0)),
    "softplus": (F.softplus, (0, inf), (0, 1)),
    "abs": (torch.abs, (inf, inf), (-1, 1)),
    "power": (torch.clone, (-inf, inf), (1, 1)),
    "gelu": (F.gelu, (0, inf), (0, 1)),
    "silu": (F.silu, (0, inf), (0, 1)),
    "hardswish": (F.hardswish, (0, inf), (0, 1)),
    A("clipped_relu", 3): (partial(F.hardtanh, min_val=0, max_val=3), (0, 3), (0, 0)),
    A("leaky_relu", negative_slope=0.25): (partial(F.leaky_relu, negative_slope=0.25), (-inf, inf), (0.25, 1)),
    A("leaky_relu", 0): (F.relu, (0, inf), (0, 1)),
    A("elu", 0.5): (partial(F.elu, alpha=0.5), (-0.5, inf), (0, 1)),
    A("tanh", 0.6, 1.5): (lambda x: 1.5 * torch.tanh(0.6 * x), (-1.5, 1.5), (0, 0)),
    A("softplus", 2, threshold=6): (partial(F.softplus, beta=2, threshold=6), (0, inf), (0, 1)),
    A("power", 1, 0.5, 3): (lambda x: (1 + 0.5 * x) ** 3, (-inf, inf), (inf, inf)),
    A("silu", 1.702): (lambda x: x * torch.sigmoid(1.702 * x), (0, inf), (0, 1)),
}


def test_every_kind_is_covered():
    assert set(KINDS) <= EXPECTED.keys()


@pytest.mark.parametrize("kind", EXPECTED, ids=str)
def test_result_and_gradient_match_pytorch_at_the_kinks_too(device, kind):
    x = randn(*IMAGE, device=device) * 3
    x[0, 0, 0] = torch.tensor([0.0, -0.0, 3, -3, 6, 25, -25])
    assert_same_step(partial(tw.activation, kind=kind), EXPECTED[kind][0], x)


@pytest.mark.parametrize("kind", EXPECTED, ids=str)
def test_infinities_give_the_limits_and_nan_stays_nan(device, kind):
    _, values, slopes = EXPECTED[kind]
    x = torch.tensor([-inf, inf, nan], device=device).repeat(448).view(IMAGE)
    y, dx = tw.activation(x, kind), tw.activation_backward(torch.ones_like(x), x, kind)
    np.testing.assert_allclose(y.flatten()[:3].cpu(), [*values, nan], rtol=1e-6)
    np.testing.assert_allclose(dx.flatten()[:3].cpu(), [*slopes, nan], rtol=1e-6)


def test_a_flat_stretch_stops_an_infinite_gradient(device):
    x = randn(*IMAGE, device=device).requires_grad_()
    tw.activation(x, "relu").sqrt().sum().backward()
    assert x.grad.isfinite().all()


def test_the_result_keeps_the_memory_order():
    x = randn(*IMAGE).numpy()
    for variant in x, x.T, x.transpose(0, 2, 3, 1), x[:, ::-2], x[:0], x[0, 0, 0, 0, ...]:
        y = tw.activation(variant, "relu")
        np.testing.assert_array_equal(y, np.maximum(variant, 0), strict=True)
        assert y.size == 0 or y.strides == np.empty_like(variant).strides


def test_an_activation_is_a_plain_value():
    activation = A("tanh", beta=np.float32(2))
    assert activation == A("tanh", 1, 2) == copy.deepcopy(activation) == pickle.loads(pickle.dumps(activation))
    assert repr(activation) == "Activation('tanh', alpha=1.0, beta=2.0)"
