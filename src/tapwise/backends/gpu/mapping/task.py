"""What is to be computed at each element, whatever the order of the visits."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tapwise.backends.gpu import blending
from tapwise.backends.gpu.launch import needs_wide_indices
from tapwise.backends.schedule import View
from tapwise.problems.problem import OVERWRITE, Blend


class Task(NamedTuple):
    """`dst = function(a, parameters)` or `function(a, b, parameters)`, blended. With no function, a copy of `a`."""

    dst: View
    a: View
    b: View | None = None
    function: Any = None  # a device function of float32 or float64 values
    parameters: tuple[Any, ...] = ()
    blend: Blend = OVERWRITE

    @property
    def views(self) -> dict[str, View]:
        return {name: view for name in ("dst", "a", "b") if (view := getattr(self, name)) is not None}

    @property
    def itemsize(self) -> int:
        return max(view.spec.itemsize for view in self.views.values())

    @property
    def wide(self) -> bool:
        return needs_wide_indices(view.spec for view in self.views.values())

    def arguments(self) -> dict[str, Any]:
        """The launch arguments that every order's kernel has."""
        precision = "float64" if "float64" in (self.a.spec.dtype, self.dst.spec.dtype) else "float32"
        return {
            "dst": self.dst,
            "a": self.a,
            "b": self.b,
            "parameters": self.parameters,
            "blend": blending.weights(self.blend, precision),
            "FUNCTION": self.function,
            "WIDE": self.wide,
        }


@triton.jit
def evaluate(a, b, parameters, FUNCTION: tl.constexpr):
    if FUNCTION is None:
        return a
    elif b is None:
        return FUNCTION(blending.widened(a), parameters)
    else:
        return FUNCTION(blending.widened(a), blending.widened(b), parameters)
