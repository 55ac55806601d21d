"""Activations and binary operations."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tapwise.backends.reference.formula import Formula, Values
from tapwise.problems.activation import Activation
from tapwise.problems.elementwise import Activate, ActivateBackward, Binary

_erfc = np.vectorize(math.erfc, otypes=[float])


def _sigmoid(x: Values) -> Any:
    return 1 / (1 + np.exp(-x))


def _normal_cdf(x: Values) -> Any:
    return _erfc(-x / math.sqrt(2)) / 2


def _normal_pdf(x: Values) -> Any:
    return np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def _gated(x: Values | float, gate: Values | float) -> Any:
    """`x * gate`, where a gate of 0 closes even against an infinite x."""
    return np.where(gate == 0, 0, x * gate)


class Curve(NamedTuple):
    """Both take x and then the coefficients."""

    value: Callable[..., Any]
    slope: Callable[..., Any]


CURVES = {
    "identity": Curve(lambda x: x, np.ones_like),
    "relu": Curve(lambda x: np.maximum(x, 0), lambda x: x > 0),
    "clipped_relu": Curve(lambda x, top: np.clip(x, 0, top), lambda x, top: (x > 0) & (x < top)),
    "leaky_relu": Curve(lambda x, a: np.where(x > 0, x, _gated(x, a)), lambda x, a: np.where(x > 0, 1, a)),
    "elu": Curve(lambda x, a: np.where(x > 0, x, a * np.expm1(x)), lambda x, a: np.where(x > 0, 1, a * np.exp(x))),
    "sigmoid": Curve(_sigmoid, lambda x: _sigmoid(x) * _sigmoid(-x)),
    "tanh": Curve(lambda x, a, b: b * np.tanh(a * x), lambda x, a, b: a * b / np.cosh(a * x) ** 2),
    "softplus": Curve(
        lambda x, b, threshold: np.where(b * x > threshold, x, np.logaddexp(0, b * x) / b),
        lambda x, b, threshold: np.where(b * x > threshold, 1, _sigmoid(b * x)),
    ),
    "abs": Curve(np.abs, np.sign),
    "power": Curve(lambda x, a, b, g: (a + b * x) ** g, lambda x, a, b, g: _gated((a + b * x) ** (g - 1), g * b)),
    "gelu": Curve(lambda x: _gated(x, _normal_cdf(x)), lambda x: _normal_cdf(x) + _gated(x, _normal_pdf(x))),
    "silu": Curve(
        lambda x, b: _gated(x, _sigmoid(b * x)),
        lambda x, b: _sigmoid(b * x) + _gated(b * x, _sigmoid(b * x) * _sigmoid(-b * x)),
    ),
    "hardswish": Curve(
        lambda x: _gated(x, np.clip(x + 3, 0, 6) / 6), lambda x: np.select([x <= -3, x < 3], [0, x / 3 + 0.5], 1)
    ),
}

_OPERATIONS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def activate(activation: Activation, x: Values) -> Values:
    return np.where(np.isnan(x), x, CURVES[activation.kind].value(x, *activation.coefficients))


class Forward(Formula[Activate]):
    def compute(self, problem: Activate, inputs: dict[str, Values]) -> dict[str, Values]:
        return {"y": activate(problem.activation, inputs["x"])}


class Backward(Formula[ActivateBackward]):
    def compute(self, problem: ActivateBackward, inputs: dict[str, Values]) -> dict[str, Values]:
        x, activation = inputs["x"], problem.activation
        slope = CURVES[activation.kind].slope(x, *activation.coefficients)
        return {"dx": np.where(np.isnan(x), x, _gated(inputs["dy"], slope))}


class BinaryForward(Formula[Binary]):
    def compute(self, problem: Binary, inputs: dict[str, Values]) -> dict[str, Values]:
        return {"y": _OPERATIONS[problem.op](problem.scales[0] * inputs["a"], problem.scales[1] * inputs["b"])}
