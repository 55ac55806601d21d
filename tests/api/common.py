"""Inputs and comparisons that the tests share."""

import os
import subprocess
import sys

import pytest
import torch

import tapwise as tw
from tests.accuracy import assert_close

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
IMAGE = (2, 16, 6, 7)


def randn(*shape, device="cpu", dtype=torch.float32, seed=0):
    """The same values on every device."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(device, dtype)


def layer(device="cpu", dtype=torch.float32):
    """x, offset, w, bias and mask of a 3×3 deformable convolution with padding 1."""
    shapes = IMAGE, (2, 18, 6, 7), (8, 16, 3, 3), (8,), (2, 9, 6, 7)
    return [randn(*shape, device=device, dtype=dtype) for shape in shapes]


def deform(x, offset, w, bias=None, mask=None, **keywords):
    return tw.deform_conv(x, offset, w, bias, mask=mask, **{"padding": 1} | keywords)


#: One call of each differentiable function on an `IMAGE`. Keywords are passed on.
FORWARD_CALLS = {
    "conv": lambda x, **more: tw.conv(x, *layer(x.device, x.dtype)[2:4], padding="same", flip=True, **more),
    "deform_conv": lambda x, **more: deform(x, *layer(x.device, x.dtype)[1:], **more),
    "lrn": lambda x, **more: tw.lrn(x, 5, alpha=0.9, **more),
    "activation": lambda x, **more: tw.activation(x, "silu", **more),
    "binary": lambda x, **more: tw.binary(x, x, "mul", **more),
    "permute": lambda x, **more: tw.permute(x, (0, 2, 3, 1), **more),
}


def step(function, *inputs):
    """The result, and then the gradient of each input."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    y = function(*leaves)
    dy = randn(*y.shape, dtype=torch.bfloat16, seed=1).to(y)  # exact in every float type
    return y.detach(), *torch.autograd.grad(y, leaves, dy)


def assert_same_step(ours, theirs, *inputs, precision=None):
    """Compares the result and every gradient with those of `theirs` in float64 on the CPU."""
    expected = step(theirs, *(tensor.cpu().double() for tensor in inputs))
    for index, (actual, wanted) in enumerate(zip(step(ours, *inputs), expected, strict=True)):
        assert_close(actual, wanted, precision or inputs[0].dtype, f"gradient {index}" if index else "result")


def run_python(code, **variables):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.strip()
