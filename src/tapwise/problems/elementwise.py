"""Activations and binary operations: each result depends on the inputs at its own index alone."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import Any

from tapwise.errors import ArgumentError
from tapwise.problems import arguments
from tapwise.problems.activation import Activation
from tapwise.problems.joint import Joint, join
from tapwise.problems.problem import OVERWRITE, Blend, Problem, check_alike, check_shape, output, unless_default
from tapwise.problems.spec import Spec

OPERATIONS = ("add", "mul", "min", "max")


class Elementwise(Problem):
    """All operands have one float type. The output may be the very memory of an input."""

    elementwise = True

    @functools.cached_property
    def joint(self) -> Joint:
        """The layouts of all operands, in canonical form."""
        shape = getattr(self, self.outputs[0]).shape
        return join(shape, {name: spec.broadcast_strides(shape) for name, spec in self.operands.items()})


@dataclass(frozen=True)
class Activate(Elementwise):
    """`y = activation(x)`."""

    name = "activation"
    inputs = ("x",)
    outputs = ("y",)

    x: Spec
    y: Spec
    activation: Activation
    blend: Blend = OVERWRITE

    @classmethod
    def create(cls, *, x: Spec, y: Spec | None = None, kind: Any, blend: Any = None) -> Activate:
        check_alike({"x": x})
        return cls(x, output("y", y, x.dense(order=x.order)), Activation.of(kind), Blend.of(blend))

    def settings(self) -> dict[str, Any]:
        return {"kind": self.activation.setting}


@dataclass(frozen=True)
class ActivateBackward(Elementwise):
    """`dx = dy * activation'(x)`."""

    name = "activation_backward"
    inputs = ("dy", "x")
    outputs = ("dx",)

    dy: Spec
    x: Spec
    dx: Spec
    activation: Activation
    blend: Blend = OVERWRITE

    @classmethod
    def create(cls, *, dy: Spec, x: Spec, dx: Spec | None = None, kind: Any, blend: Any = None) -> ActivateBackward:
        check_alike({"x": x, "dy": dy})
        check_shape("dy", dy, x.shape, "the shape of x")
        return cls(dy, x, output("dx", dx, x.dense(order=x.order)), Activation.of(kind), Blend.of(blend))

    def settings(self) -> dict[str, Any]:
        return {"kind": self.activation.setting}


@dataclass(frozen=True)
class Binary(Elementwise):
    """`y = op(scales[0] * a, scales[1] * b)`, with broadcasting. "min" and "max" pass NaN on."""

    name = "binary"
    inputs = ("a", "b")
    outputs = ("y",)

    a: Spec
    b: Spec
    y: Spec
    op: str
    scales: tuple[float, float] = (1.0, 1.0)
    blend: Blend = OVERWRITE

    @classmethod
    def create(
        cls, *, a: Spec, b: Spec, y: Spec | None = None, op: Any, scales: Any = (1.0, 1.0), blend: Any = None
    ) -> Binary:
        """The result takes the memory order of the first input that has its shape."""
        check_alike({"a": a, "b": b})
        shape = _broadcast_shape(a, b)
        order = next((spec.order for spec in (a, b) if spec.shape == shape), None)
        y = output("y", y, a.dense(shape, order=order))
        op = arguments.one_of("op", op, OPERATIONS)
        return cls(a, b, y, op, arguments.real_pair("scales", scales), Blend.of(blend))

    def settings(self) -> dict[str, Any]:
        return {"op": self.op} | unless_default(scales=(self.scales, (1.0, 1.0)))


def _broadcast_shape(a: Spec, b: Spec) -> tuple[int, ...]:
    pairs = list(itertools.zip_longest(reversed(a.shape), reversed(b.shape), fillvalue=1))
    if any(m != n and 1 not in (m, n) for m, n in pairs):
        raise ArgumentError(f"b has shape {b.shape}; expected one that broadcasts with {a.shape}, the shape of a")
    return tuple(n if m == 1 else m for m, n in reversed(pairs))
