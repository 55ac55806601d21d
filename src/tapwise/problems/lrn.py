"""Local response normalisation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tapwise.errors import ArgumentError
from tapwise.problems import arguments
from tapwise.problems.problem import (
    OVERWRITE,
    Blend,
    Problem,
    check_alike,
    check_image,
    check_shape,
    output,
    unless_default,
)
from tapwise.problems.spec import Spec

MODES = ("across", "within")


@dataclass(frozen=True)
class Norm:
    """`y = x * s ** -beta`, where `s = k + scale * Σ x²` over `[i - before, i + after]` along each of `axes`.

    What lies outside the array counts as 0.
    """

    axes: tuple[int, ...]  # the channel axis, or all the spatial ones
    before: int
    after: int
    alpha: float
    beta: float
    k: float

    @classmethod
    def create(cls, x: Spec, size: Any, alpha: Any, beta: Any, k: Any, mode: Any) -> Norm:
        check_image("x", x)
        axes = (1,) if arguments.one_of("mode", mode, MODES) == "across" else tuple(range(2, x.ndim))
        if not arguments.is_sequence(size):
            size = arguments.integer("size", size, least=1)
            size = size // 2, (size - 1) // 2
        if len(size) != 2:
            raise ArgumentError(f"size is {size!r}; expected an integer or a (before, after) pair")
        before, after = arguments.integers("size", size, least=0)
        arguments.check_64_bits(size=[before + 1 + after])
        alpha, beta, k = map(arguments.real, ("alpha", "beta", "k"), (alpha, beta, k))
        return cls(axes, before, after, alpha, beta, k)

    @property
    def mode(self) -> str:
        return "across" if self.axes == (1,) else "within"

    @property
    def size(self) -> int:
        """The window's length along one axis."""
        return self.before + 1 + self.after

    @property
    def scale(self) -> float:
        """`alpha` over the number of elements in the window."""
        return float(self.alpha / self.size ** len(self.axes))

    def reach(self, length: int) -> tuple[int, int]:
        """`(before, after)`, cut to what can lie within an axis of this length."""
        return min(self.before, length - 1), min(self.after, length - 1)

    def settings(self) -> dict[str, Any]:
        size = self.size if self.before == self.size // 2 else (self.before, self.after)
        return {"size": size} | unless_default(
            alpha=(self.alpha, 1e-4), beta=(self.beta, 0.75), k=(self.k, 1.0), mode=(self.mode, "across")
        )


@dataclass(frozen=True)
class Lrn(Problem):
    """The forward pass."""

    name = "lrn"
    inputs = ("x",)
    outputs = ("y",)
    images = ("x", "y")

    x: Spec
    y: Spec
    norm: Norm
    blend: Blend = OVERWRITE

    @classmethod
    def create(
        cls,
        *,
        x: Spec,
        y: Spec | None = None,
        size: Any,
        alpha: Any = 1e-4,
        beta: Any = 0.75,
        k: Any = 1.0,
        mode: Any = "across",
        blend: Any = None,
    ) -> Lrn:
        check_alike({"x": x})
        norm = Norm.create(x, size, alpha, beta, k, mode)
        return cls(x, output("y", y, x.dense(order=x.order)), norm, Blend.of(blend))

    def settings(self) -> dict[str, Any]:
        return self.norm.settings()


@dataclass(frozen=True)
class LrnBackward(Problem):
    """`dx = dy * s ** -beta - 2 * scale * beta * x * Σ (dy * y / s)`, summed over the mirrored window."""

    name = "lrn_backward"
    inputs = ("dy", "x")
    outputs = ("dx",)
    images = ("dy", "x", "dx")

    dy: Spec
    x: Spec
    dx: Spec
    norm: Norm
    blend: Blend = OVERWRITE

    @classmethod
    def create(
        cls,
        *,
        dy: Spec,
        x: Spec,
        dx: Spec | None = None,
        size: Any,
        alpha: Any = 1e-4,
        beta: Any = 0.75,
        k: Any = 1.0,
        mode: Any = "across",
        blend: Any = None,
    ) -> LrnBackward:
        check_alike({"x": x, "dy": dy})
        norm = Norm.create(x, size, alpha, beta, k, mode)
        check_shape("dy", dy, x.shape, "the shape of x")
        return cls(dy, x, output("dx", dx, x.dense(order=x.order)), norm, Blend.of(blend))

    def settings(self) -> dict[str, Any]:
        return self.norm.settings()
