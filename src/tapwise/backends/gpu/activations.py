"""Each activation and its slope as a device function, for elementwise kernels and for epilogues.

    function, coefficients = activations.value(activation, dtype)  # on the host
    y = FUNCTION(x, coefficients)  # in a kernel, on float32 or float64

Coefficients are run-time values. A value is NaN where x is, and has its limit where x is infinite.
"""

from typing import Any

import triton
import triton.language as tl

from tapwise.backends.gpu import elementary
from tapwise.backends.gpu.elementary import exp, expm1, log1p, normal_cdf, normal_pdf, power, reciprocal
from tapwise.backends.gpu.launch import Constant, scalar
from tapwise.problems.activation import Activation


def value(activation: Activation, dtype: str) -> tuple[Any, tuple[Any, ...]]:
    """`function(x, coefficients)` and its second argument, for arrays of `dtype`."""
    return _CURVES[activation.kind][0], _coefficients(activation, dtype, derivative=0)


def gradient(activation: Activation, dtype: str) -> tuple[Any, tuple[Any, ...]]:
    """`function(dy, x, parameters)` and its third argument, for arrays of `dtype`."""
    return _chain_rule, (Constant(_CURVES[activation.kind][1]), _coefficients(activation, dtype, derivative=1))


def _coefficients(activation: Activation, dtype: str, derivative: int) -> tuple[Any, ...]:
    scalars = tuple(scalar(coefficient, dtype) for coefficient in activation.padded)
    if activation.kind == "power":
        return (*scalars, elementary.exponent(activation.coefficients[2] - derivative, dtype))
    return scalars


@triton.jit
def _chain_rule(dy, x, parameters):
    return tl.where(x != x, x, _gated(dy, parameters[0](x, parameters[1])))


@triton.jit
def _gated(x, gate):
    """x * gate, where a gate of 0 closes even against an infinite x."""
    return tl.where(gate == 0, 0, x * gate)


@triton.jit
def identity(x, _):
    return x


@triton.jit
def identity_slope(x, _):
    return tl.full(x.shape, 1, x.dtype)


@triton.jit
def relu(x, _):
    return tl.where(x < 0, 0, x)


@triton.jit
def relu_slope(x, _):
    return (x > 0).to(x.dtype)


@triton.jit
def clipped_relu(x, coefficients):
    ceiling = _like(coefficients[0], x)
    return tl.where(x > ceiling, ceiling, relu(x, None))


@triton.jit
def clipped_relu_slope(x, coefficients):
    return ((x > 0) & (x < _like(coefficients[0], x))).to(x.dtype)


@triton.jit
def leaky_relu(x, coefficients):
    return tl.where(x <= 0, _gated(x, _like(coefficients[0], x)), x)


@triton.jit
def leaky_relu_slope(x, coefficients):
    return tl.where(x > 0, 1, _like(coefficients[0], x))


@triton.jit
def elu(x, coefficients):
    return tl.where(x > 0, x, expm1(x) * coefficients[0])


@triton.jit
def elu_slope(x, coefficients):
    return tl.where(x > 0, 1, exp(x) * coefficients[0])


@triton.jit
def sigmoid(x, _):
    return 1 / (1 + exp(-x))


@triton.jit
def sigmoid_slope(x, _):
    decay = exp(-tl.abs(x))
    return decay / ((1 + decay) * (1 + decay))


@triton.jit
def tanh(x, coefficients):
    x *= coefficients[0]
    fall = expm1(-2 * tl.abs(x))
    return tl.where(x < 0, fall, -fall) * reciprocal(2 + fall) * coefficients[1]


@triton.jit
def tanh_slope(x, coefficients):
    """tanh(u) = 2 sigmoid(2u) - 1."""
    return sigmoid_slope(x * (2 * coefficients[0]), None) * (4 * coefficients[0] * coefficients[1])


@triton.jit
def softplus(x, coefficients):
    u = x * coefficients[0]
    smooth = (relu(u, None) + log1p(exp(-tl.abs(u)))) * (1 / coefficients[0])
    return tl.where(u > _like(coefficients[1], x), x, smooth)


@triton.jit
def softplus_slope(x, coefficients):
    u = x * coefficients[0]
    return tl.where(u > _like(coefficients[1], x), 1, sigmoid(u, None))


@triton.jit
def absolute(x, _):
    return tl.abs(x)


@triton.jit
def absolute_slope(x, _):
    return relu_slope(x, None) - relu_slope(-x, None)


@triton.jit
def affine_power(x, coefficients):
    return tl.where(x != x, x, power(x * coefficients[1] + coefficients[0], coefficients[3]))


@triton.jit
def affine_power_slope(x, coefficients):
    """Its exponent is already one less."""
    return _gated(affine_power(x, coefficients), _like(coefficients[1] * coefficients[2], x))


@triton.jit
def gelu(x, _):
    return _gated(x, normal_cdf(x))


@triton.jit
def gelu_slope(x, _):
    return normal_cdf(x) + _gated(x, normal_pdf(x))


@triton.jit
def silu(x, coefficients):
    return _gated(x, sigmoid(x * coefficients[0], None))


@triton.jit
def silu_slope(x, coefficients):
    u = x * coefficients[0]
    return sigmoid(u, None) + _gated(u, sigmoid_slope(u, None))


@triton.jit
def hardswish(x, _):
    return tl.where(x <= -3, 0, tl.where(x < 3, x * (x + 3) * (1 / 6), x))


@triton.jit
def hardswish_slope(x, _):
    return tl.where(x <= -3, 0, tl.where(x < 3, x * (1 / 3) + 0.5, 1))


@triton.jit
def _like(coefficient, x):
    return tl.full((), coefficient, x.dtype)


_CURVES = {
    "identity": (identity, identity_slope),
    "relu": (relu, relu_slope),
    "clipped_relu": (clipped_relu, clipped_relu_slope),
    "leaky_relu": (leaky_relu, leaky_relu_slope),
    "elu": (elu, elu_slope),
    "sigmoid": (sigmoid, sigmoid_slope),
    "tanh": (tanh, tanh_slope),
    "softplus": (softplus, softplus_slope),
    "abs": (absolute, absolute_slope),
    "power": (affine_power, affine_power_slope),
    "gelu": (gelu, gelu_slope),
    "silu": (silu, silu_slope),
    "hardswish": (hardswish, hardswish_slope),
}
