"""Activation functions."""

from collections.abc import Sequence

from tapwise.arrays.kind import Array
from tapwise.ops.operator import Operator, Recorded
from tapwise.problems.activation import Activation
from tapwise.problems.elementwise import Activate, ActivateBackward


def _gradient(call: Recorded, saved: Sequence[Array], wanted: Sequence[bool], dy: Array) -> Sequence[Array]:
    return (BACKWARD.call((dy, *saved), call.settings, options=call.options),)


def _second_gradient(call: Recorded, saved: Sequence[Array], wanted: Sequence[bool], ddx: Array) -> Sequence[Array]:
    from tapwise.ops.autograd.curvature import CURVATURES

    (dy, x), function = saved, call.problem.activation
    curvature = CURVATURES.get(function.kind) if wanted[1] else None
    ddy = BACKWARD.call((ddx, x), call.settings, options=call.options) if wanted[0] else None
    return ddy, None if curvature is None else ddx * dy * curvature(x, *function.coefficients)


FORWARD = Operator("activation", Activate, Activate.inputs, ("kind",), Activate.outputs, gradient=_gradient)
BACKWARD = Operator(
    "activation_backward",
    ActivateBackward,
    ActivateBackward.inputs,
    ("kind",),
    ActivateBackward.outputs,
    gradient=_second_gradient,
)


@FORWARD.implements
def activation(
    x: Array, kind: str | Activation, *, out: Array | None = None, blend: tuple[float, float] | None = None
) -> Array:
    """Applies an activation function to each element.

    Args:
        x: an array of floats, of any shape.
        kind: "identity", "relu", "clipped_relu", "leaky_relu", "elu", "sigmoid", "tanh", "softplus", "abs", "power",
            "gelu", "silu" or "hardswish", or an `Activation` with coefficients.
        out: the array to write to, which may be `x`.
        blend: (a, b), for `out = a * result + b * out`.

    Returns:
        An array of the kind, shape, type, device and memory order of `x`. On tensors it is differentiable.

    Example:
        >>> tw.activation(np.array([-2.0, 3.0]), tw.Activation("leaky_relu", 0.1))
        array([-0.2,  3. ])
    """
    return FORWARD.call((x,), (setting_of(kind),), out, blend)


@BACKWARD.implements
def activation_backward(
    dy: Array, x: Array, kind: str | Activation, *, out: Array | None = None, blend: tuple[float, float] | None = None
) -> Array:
    """`dx` for `activation`, given the gradient `dy` of its result. At a kink the slope is PyTorch's."""
    return BACKWARD.call((dy, x), (setting_of(kind),), out, blend)


def setting_of(kind: str | Activation) -> object:
    """Plain values, as a call's key needs."""
    return (kind.kind, *kind.coefficients) if isinstance(kind, Activation) else kind
