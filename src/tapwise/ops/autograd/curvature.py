"""Second derivatives of the activations. They are written in tensor methods, so PyTorch supplies all further ones."""

import math
from collections.abc import Callable

from torch import Tensor


def _bell(x: Tensor) -> Tensor:
    """The slope of the sigmoid."""
    return x.sigmoid() * (-x).sigmoid()


#: Each takes x and then the coefficients. The kinds that are absent are piecewise linear.
CURVATURES: dict[str, Callable[..., Tensor]] = {
    "elu": lambda x, alpha: alpha * x.clamp(max=0).exp() * (x <= 0),
    "sigmoid": lambda x: -_bell(x) * (x / 2).tanh(),
    "tanh": lambda x, alpha, beta: -8 * alpha**2 * beta * _bell(2 * alpha * x) * (alpha * x).tanh(),
    "softplus": lambda x, beta, threshold: beta * _bell(beta * x) * (beta * x <= threshold),
    "power": lambda x, a, b, g: g * (g - 1) * b**2 * (a + b * x) ** (0 if g in (0, 1) else g - 2),
    "gelu": lambda x: (2 - x * x) * (-x * x / 2).exp() / math.sqrt(2 * math.pi),
    "silu": lambda x, beta: beta * _bell(beta * x) * (2 - beta * x * (beta * x / 2).tanh()),
    "hardswish": lambda x: (x.abs() < 3).to(x.dtype) / 3,
}
