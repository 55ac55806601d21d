"""Each element's relative error, which the norm in the conformance tests would hide in the tails."""

import math

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tapwise.backends.gpu import elementary

COUNT = 2048
SMALL = np.geomspace(1e-30, 1, COUNT // 2)
FUNCTIONS = {
    "expm1": (np.expm1, np.r_[-SMALL, np.linspace(-20, 0, COUNT // 2)]),
    "log1p": (np.log1p, np.r_[SMALL, np.linspace(0, 1, COUNT // 2)]),
    "normal_cdf": (np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2), np.linspace(-12, 12, COUNT)),
}


@triton.jit
def apply(values, FUNCTION: tl.constexpr, COUNT: tl.constexpr):
    pointers = values + tl.arange(0, COUNT)
    tl.store(pointers, FUNCTION(tl.load(pointers)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_relative_error(name, dtype):
    exact, points = FUNCTIONS[name]
    points = points.astype(dtype)
    values = torch.tensor(points, device="cuda" if torch.cuda.is_available() else "cpu")
    apply[(1,)](values, getattr(elementary, name), COUNT)
    # exp(-x² / 2) magnifies the rounding of its argument 72 times at x = -12.
    tolerance = {"float32": 1.5e-5, "float64": 2e-13} if name == "normal_cdf" else {"float32": 1e-6, "float64": 2e-15}
    np.testing.assert_allclose(values.cpu(), exact(points.astype(np.float64)), rtol=tolerance[dtype])
