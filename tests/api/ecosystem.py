"""What the tests of PyTorch's ecosystem share. Most run on the reference, as all algorithms are routed alike."""

import contextlib
from collections import Counter

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional

import tapwise as tw
import tapwise.torch
from tests.accuracy import assert_close


@pytest.fixture(autouse=True)
def on_the_reference():
    """For all threads, which compiles nothing. GPUs leave TF32 off, so that PyTorch can be the oracle."""
    tw.configure(algorithm="reference")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    tw.configure(algorithm=None)


@contextlib.contextmanager
def own_kernels():
    tw.configure(algorithm=None)
    with tw.options(exclude={"vendor"}):
        yield


@contextlib.contextmanager
def installed():
    """Gives a counter, which in the end has the calls of each route and of each (route, operator)."""
    before, counts = _counts(), Counter()
    tapwise.torch.install()
    try:
        yield counts
    finally:
        tapwise.torch.uninstall()
        counts += _counts() - before


def _counts():
    counts = Counter()
    for route, problem, _, calls in tapwise.torch.report().entries:
        counts.update({route: calls, (route, problem.split()[0]): calls})
    return counts


class Network(nn.Module):
    """Each routed operator once, from PyTorch and torchvision or else from `tapwise.torch`. It takes 4 channels."""

    def __init__(self, explicit=False):
        super().__init__()
        self.explicit = explicit
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.offsets, self.deform = nn.Conv2d(4, 18, 3, 2, 1), nn.Conv2d(4, 6, 3)
            self.up = nn.ConvTranspose2d(6, 2, 2)

    def forward(self, x):
        plain, vision = (tapwise.torch, tapwise.torch) if self.explicit else (functional, torchvision.ops)
        offset = plain.conv2d(x, self.offsets.weight, self.offsets.bias, 2, 1)
        x = vision.deform_conv2d(x, offset, self.deform.weight, self.deform.bias, 2, 1)
        x = plain.local_response_norm(x, 3, alpha=0.9)
        return plain.conv_transpose2d(x, self.up.weight, self.up.bias, 2)


def training_step(model, x, parameters=None):
    """The result, and the gradients of `x` and of the parameters."""
    x = x.detach().requires_grad_()
    y = model(x)
    return y.detach(), *torch.autograd.grad(y.square().sum(), [x, *(parameters or model.parameters())])


def assert_all_close(actual, expected, precision="float32"):
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_close(*pair, precision, f"value {index}")
