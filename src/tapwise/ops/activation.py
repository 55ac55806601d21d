"""Activation functions."""

from collections.abc import Sequence

from tapwise.arrays.kind import Array
from tapwise.ops.operator import Operator, Recorded
from tapwise.problems.activation import Activation
from tapwise.problems.elementwise import Activate, ActivateBackward


def _gradient(call: Recorded, saved: Sequence[Array], wanted: Sequence[bool], dy: Array) -> Sequence[Array]:
    return (_BACKWARD.call((dy, *saved), call.settings, options=call.options),)


_FORWARD = Operator(Activate, Activate.inputs, ("kind",), Activate.outputs, gradient=_gradient)
_BACKWARD = Operator(ActivateBackward, ActivateBackward.inputs, ("kind",), ActivateBackward.outputs)


@_FORWARD.implements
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
    return _FORWARD.call((x,), (_setting(kind),), out, blend)


@_BACKWARD.implements
def activation_backward(
    dy: Array, x: Array, kind: str | Activation, *, out: Array | None = None, blend: tuple[float, float] | None = None
) -> Array:
    """`dx` for `activation`, given the gradient `dy` of its result. At a kink the slope is PyTorch's."""
    return _BACKWARD.call((dy, x), (_setting(kind),), out, blend)


def _setting(kind: str | Activation) -> object:
    """Plain values, as a call's key needs."""
    return (kind.kind, *kind.coefficients) if isinstance(kind, Activation) else kind
