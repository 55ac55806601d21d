"""Local response normalisation."""

from collections.abc import Sequence

from tapwise.arrays.kind import Array
from tapwise.ops.operator import Operator, Recorded
from tapwise.problems.lrn import Lrn, LrnBackward

_SETTINGS = ("size", "alpha", "beta", "k", "mode", "layout")


def _gradient(call: Recorded, saved: Sequence[Array], wanted: Sequence[bool], dy: Array) -> Sequence[Array]:
    return (_BACKWARD.call((dy, *saved), call.settings, options=call.options),)


def _second_gradient(call: Recorded, saved: Sequence[Array], wanted: Sequence[bool], ddx: Array) -> Sequence[Array]:
    from tapwise.ops.autograd.formulas import lrn_second_gradient

    axis = -1 if (call.settings[-1] or "").endswith("C") else 1
    dy, x, ddx = (tensor.movedim(axis, 1) for tensor in (*saved, ddx))
    return [gradient.movedim(1, axis) for gradient in lrn_second_gradient(dy, x, ddx, call.problem.norm)]


_FORWARD = Operator("lrn", Lrn, Lrn.inputs, _SETTINGS, Lrn.outputs, gradient=_gradient)
_BACKWARD = Operator(
    "lrn_backward", LrnBackward, LrnBackward.inputs, _SETTINGS, LrnBackward.outputs, gradient=_second_gradient
)


@_FORWARD.implements
def lrn(
    x: Array,
    size: int | Sequence[int],
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    mode: str = "across",
    layout: str | None = None,
    out: Array | None = None,
    blend: tuple[float, float] | None = None,
) -> Array:
    """`x * (k + alpha / n * Σ x²) ** -beta`, summed over a window of n elements. Those outside the array count as 0.

    Args:
        x: (N, C, *spatial), with 1 to 3 spatial axes.
        size: the window's length, or how far it reaches (before, after). An even length reaches further before.
        mode: "across" channels, or "within" a channel along every spatial axis.
        layout: "NWC", "NHWC" or "NDHWC" puts the channel axis last.
        out: the array to write to.
        blend: (a, b), for `out = a * result + b * out`.

    Returns:
        An array of the kind, shape, type, device and memory order of `x`. On tensors it is differentiable.

    Example:
        >>> tw.lrn(np.ones((1, 3, 1)), 3, alpha=3.0, beta=1.0, k=0.0).ravel()
        array([0.5       , 0.33333333, 0.5       ])
    """
    return _FORWARD.call((x,), (size, alpha, beta, k, mode, layout), out, blend)


@_BACKWARD.implements
def lrn_backward(
    dy: Array,
    x: Array,
    size: int | Sequence[int],
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    mode: str = "across",
    layout: str | None = None,
    out: Array | None = None,
    blend: tuple[float, float] | None = None,
) -> Array:
    """`dx` for `lrn`, given the gradient `dy` of its result."""
    return _BACKWARD.call((dy, x), (size, alpha, beta, k, mode, layout), out, blend)
