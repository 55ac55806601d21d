"""Each activation and its slope as a routine on vectors, for elementwise kernels and for epilogues.

    FUNCTION, coefficients = activations.value(activation)  # on the host
    y = FUNCTION(x, coefficients)  # in a kernel, on a vector of float32 or float64

Coefficients are run-time values. A value is NaN where x is, and has its limit where x is infinite.
"""

import math
from typing import Any

from tapwise.backends import normal_tail
from tapwise.backends.cpu import simd
from tapwise.backends.cpu.elementary import copysign, exp, expm1, log1p, polynomial, power
from tapwise.backends.cpu.launch import Constant
from tapwise.problems.activation import Activation

_PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)


def value(activation: Activation) -> tuple[Constant, tuple[Any, ...]]:
    """`FUNCTION(x, coefficients)` and its second argument."""
    return Constant(_CURVES[activation.kind][0]), _coefficients(activation, derivative=0)


def gradient(activation: Activation) -> tuple[Constant, tuple[Any, ...]]:
    """`FUNCTION(dy, x, parameters)` and its third argument."""
    return Constant(_chain_rule), (Constant(_CURVES[activation.kind][1]), _coefficients(activation, derivative=1))


def is_costly(activation: Activation) -> bool:
    """Whether it takes an exponential or a loop, and so much longer than a load and a store."""
    return activation.kind in ("elu", "sigmoid", "tanh", "softplus", "power", "gelu", "silu")


def _coefficients(activation: Activation, derivative: int) -> tuple[Any, ...]:
    if activation.kind != "power":
        return activation.padded
    exponent = activation.coefficients[2] - derivative
    if exponent.is_integer() and abs(exponent) < 2**62:
        return *activation.padded, Constant(_whole_power), int(exponent)
    return *activation.padded, Constant(power), exponent


@simd.routine
def _chain_rule(dy, x, parameters):
    return simd.select(x != x, x, _gated(dy, parameters[0](x, parameters[1])))


@simd.generic
def _gated(x, gate):
    """x * gate, where a gate of 0 closes even against an infinite x. A gate that is only 0 or 1 may be a mask."""
    if gate != x:
        return lambda x, gate: simd.select(gate, x, 0)
    return lambda x, gate: simd.select(gate == 0, 0, x * gate)


@simd.routine
def identity(x, _):
    return x


@simd.routine
def identity_slope(x, _):
    return simd.convert(1, x)


@simd.routine
def relu(x, _):
    return simd.maximum(0, x)


@simd.routine
def relu_slope(x, _):
    return x > 0


@simd.routine
def clipped_relu(x, coefficients):
    return simd.minimum(coefficients[0], simd.maximum(0, x))


@simd.routine
def clipped_relu_slope(x, coefficients):
    return (x > 0) & (x < coefficients[0])


@simd.routine
def leaky_relu(x, coefficients):
    return simd.select(x <= 0, _gated(x, simd.convert(coefficients[0], x)), x)


@simd.routine
def leaky_relu_slope(x, coefficients):
    return simd.select(x > 0, 1, simd.convert(coefficients[0], x))


@simd.routine
def elu(x, coefficients):
    return simd.select(x > 0, x, expm1(x) * coefficients[0])


@simd.routine
def elu_slope(x, coefficients):
    return simd.select(x > 0, 1, exp(x) * coefficients[0])


@simd.routine
def sigmoid(x, _):
    return 1 / (1 + exp(-x))


@simd.routine
def sigmoid_slope(x, _):
    decay = exp(-simd.fabs(x))
    return decay / ((1 + decay) * (1 + decay))


@simd.routine
def tanh(x, coefficients):
    u = x * coefficients[0]
    fall = expm1(-2 * simd.fabs(u))
    return copysign(fall / (2 + fall), u) * coefficients[1]


@simd.routine
def tanh_slope(x, coefficients):
    """tanh(u) = 2 sigmoid(2u) - 1."""
    return sigmoid_slope(x * (2 * coefficients[0]), None) * (4 * coefficients[0] * coefficients[1])


@simd.routine
def softplus(x, coefficients):
    u = x * coefficients[0]
    smooth = (simd.maximum(0, u) + log1p(exp(-simd.fabs(u)))) * (1 / coefficients[0])
    return simd.select(u > coefficients[1], x, smooth)


@simd.routine
def softplus_slope(x, coefficients):
    u = x * coefficients[0]
    return simd.select(u > coefficients[1], 1, sigmoid(u, None))


@simd.routine
def absolute(x, _):
    return simd.fabs(x)


@simd.routine
def absolute_slope(x, _):
    return simd.select(x < 0, -1, simd.convert(x > 0, x))


@simd.routine
def affine_power(x, coefficients):
    return simd.select(x != x, x, coefficients[3](simd.fma(x, coefficients[1], coefficients[0]), coefficients[4]))


@simd.routine
def affine_power_slope(x, coefficients):
    """Its exponent is already one less."""
    return _gated(affine_power(x, coefficients), simd.convert(coefficients[1] * coefficients[2], x))


@simd.routine
def _whole_power(base, exponent):
    """By squaring, which is faster than `power`, and exact where the result can be."""
    remaining = simd.maximum(exponent, -exponent)
    product = simd.select(remaining & 1 == 1, base, 1)
    while remaining > 1:
        remaining >>= 1
        base *= base
        if remaining & 1:
            product *= base
    return 1 / product if exponent < 0 else product


@simd.generic
def _normal_tail(x):
    """`(z, e, r)`: |x| made finite, exp(-z² / 2), and Φ(-z) / e. Unlike 1 + erf, this is accurate far to the left."""
    pivot = normal_tail.PIVOT
    series = tuple(_PEAK_DENSITY * term for term in normal_tail.SERIES[x.element.bitwidth][::-1])

    def parts(x):
        z = simd.minimum(simd.fabs(x), 40)  # where e is 0 in float64 too
        inverse = 1 / (z + pivot)
        return z, exp(-0.5 * z * z), inverse * polynomial(simd.fma(inverse, -2 * pivot, 1), series)

    return parts


@simd.routine
def gelu(x, _):
    """x Φ(x), which is relu(x) - |x| Φ(-|x|)."""
    z, e, r = _normal_tail(x)
    return simd.fma(-z * r, e, relu(x, None))


@simd.routine
def gelu_slope(x, _):
    """Φ(x) + x φ(x), whose values at x and -x add up to 1."""
    z, e, r = _normal_tail(x)
    left = simd.fma(z, -_PEAK_DENSITY, r) * e
    return simd.select(x < 0, left, 1 - left)


@simd.routine
def silu(x, coefficients):
    return _gated(x, sigmoid(x * coefficients[0], None))


@simd.routine
def silu_slope(x, coefficients):
    """sigmoid(u) + u sigmoid(u) sigmoid(-u), with one exponential for both."""
    u = x * coefficients[0]
    decay = exp(-simd.fabs(u))
    larger = 1 / (1 + decay)
    smaller = decay * larger
    return simd.select(u < 0, smaller, larger) + _gated(u, smaller * larger)


@simd.routine
def hardswish(x, _):
    return simd.select(x >= 3, x, simd.select(x <= -3, 0, x * (x + 3) * (1 / 6)))


@simd.routine
def hardswish_slope(x, _):
    return simd.select(x >= 3, 1, simd.select(x <= -3, 0, simd.fma(x, 1 / 3, 0.5)))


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
