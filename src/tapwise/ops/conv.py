"""Convolution, its two backward passes and transposed convolution."""

from collections.abc import Sequence

from tapwise.arrays.kind import Array
from tapwise.ops.activation import setting_of
from tapwise.ops.conv_operators import BACKWARD_DATA, BACKWARD_FILTER, FORWARD, TRANSPOSED
from tapwise.ops.deform import Padding, PerAxis
from tapwise.problems.activation import Activation


@FORWARD.implements
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
    residual: Array | None = None,
    activation: str | Activation | None = None,
    layout: str | None = None,
    out: Array | None = None,
    blend: tuple[float, float] | None = None,
) -> Array:
    """`activation(conv(x, w) + bias + residual)`, in 1 to 3 spatial dimensions.

    Args:
        x: (N, C, *spatial).
        w: (K, C / groups, *kernel).
        bias: (K,).
        padding: an int, one for each axis, a (before, after) pair for each axis, "valid", "same" or "causal".
        flip: reverse the taps, for true convolution. The default is cross-correlation, as in PyTorch.
        residual: an array of the result's shape.
        activation: a kind or an `Activation`, as `tw.activation` takes.
        layout: "NWC", "NHWC" or "NDHWC" puts the channel axis last in every array but `w`.
        out: the array to write to.
        blend: (a, b), for `out = a * result + b * out`.

    Returns:
        (N, K, *output), of the kind, type, device and memory order of `x`. On tensors it is differentiable, to any
        order.

    Example:
        >>> tw.conv(np.array([[[1.0, 2.0, 4.0]]]), np.array([[[-1.0, 1.0]]]), padding="causal")
        array([[[1., 1., 2.]]])
    """
    settings = (stride, padding, dilation, groups, flip, layout, activation and setting_of(activation))
    return FORWARD.call((x, w, bias, residual), settings, out, blend)


@TRANSPOSED.implements
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: str | None = None,
    out: Array | None = None,
    blend: tuple[float, float] | None = None,
) -> Array:
    """The adjoint of `conv`, plus a bias. It is differentiable to any order.

    Args:
        x: (N, C, *spatial).
        w: (C, K / groups, *kernel), as in PyTorch.
        bias: (K,).
        padding: what is cut from the ends of the result. "same" gives `stride` outputs for each input.
        output_padding: what is added to the end of the result; less than the stride or than the dilation.

    Returns:
        (N, K, *output), with `(size - 1) * stride + (kernel - 1) * dilation + 1 - before - after + output_padding`
        outputs on each axis.

    Example:
        >>> tw.conv_transpose(np.array([[[1.0, 2.0]]]), np.array([[[1.0, 10.0]]]), stride=2)
        array([[[ 1., 10.,  2., 20.]]])
    """
    return TRANSPOSED.call((x, w, bias), (stride, padding, output_padding, dilation, groups, layout), out, blend)


@BACKWARD_DATA.implements
def conv_backward_data(
    dy: Array,
    w: Array,
    x_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
    layout: str | None = None,
    out: Array | None = None,
    blend: tuple[float, float] | None = None,
) -> Array:
    """`dx` for `conv`, given the gradient `dy` of its sum. `x_shape` is `x.shape`, so it follows `layout`."""
    return BACKWARD_DATA.call((dy, w), (x_shape, stride, padding, dilation, groups, flip, layout), out, blend)


@BACKWARD_FILTER.implements
def conv_backward_filter(
    dy: Array,
    x: Array,
    w_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    flip: bool = False,
    layout: str | None = None,
    out: Array | None = None,
    blend: tuple[float, float] | None = None,
) -> Array:
    """`dw` for `conv`, given the gradient `dy` of its sum."""
    return BACKWARD_FILTER.call((dy, x), (w_shape, stride, padding, dilation, groups, flip, layout), out, blend)
