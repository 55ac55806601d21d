"""Deformable convolution."""

import itertools
from collections.abc import Sequence
from functools import partial

from tapwise.arrays.kind import Array
from tapwise.ops.operator import Operator, Recorded
from tapwise.problems.deform import DeformConv, DeformConvBackward

PerAxis = int | Sequence[int]
Padding = PerAxis | Sequence[Sequence[int]] | str

_SETTINGS = ("stride", "padding", "dilation", "groups", "layout", "autocast")
_GRADIENTS = ("dx", "doffset", "dw", "dbias", "dmask")  # in the order of the forward pass's arrays


def _gradient(call: Recorded, saved: Sequence[Array], wanted: Sequence[bool], dy: Array) -> Sequence[Array]:
    x, offset, w, _, mask = saved
    problem, (stride, padding, dilation, _, layout, autocast) = call.problem, call.settings
    want, bias_dtype = tuple(itertools.compress(_GRADIENTS, wanted)), problem.bias and problem.bias.dtype
    settings = (want, bias_dtype, stride, padding, dilation, problem.sizes.groups, layout, autocast)
    dx, doffset, dmask, dw, dbias = _BACKWARD.call((dy, x, offset, w, mask), settings, options=call.options)
    return dx, doffset, dw, dbias, dmask


FORWARD = Operator(
    "deform_conv",
    DeformConv,
    arrays=DeformConv.inputs,
    settings=_SETTINGS,
    results=DeformConv.outputs,
    optional=("bias", "mask"),
    autocasts=True,
    gradient=_gradient,
)
_BACKWARD = Operator(
    "deform_conv_backward",
    DeformConvBackward,
    arrays=DeformConvBackward.inputs,
    settings=("want", "bias_dtype", *_SETTINGS),
    results=DeformConvBackward.outputs,
    optional=("mask",),
)
_BACKWARD_DATA = Operator(
    "deform_conv_backward_data",
    DeformConvBackward,
    arrays=DeformConvBackward.inputs,
    settings=_SETTINGS,
    results=("dx", "doffset", "dmask"),
    optional=("mask",),
    create=partial(DeformConvBackward.create, want=("dx", "doffset", "dmask")),
    autocasts=True,
)
_BACKWARD_FILTER = Operator(
    "deform_conv_backward_filter",
    DeformConvBackward,
    arrays=("dy", "x", "offset", "mask"),
    settings=("w_shape", *_SETTINGS),
    results=("dw",),
    optional=("mask",),
    create=partial(DeformConvBackward.create, want="dw"),
    autocasts=True,
)


@FORWARD.implements
def deform_conv(
    x: Array,
    offset: Array,
    w: Array,
    bias: Array | None = None,
    *,
    mask: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: str | None = None,
    out: Array | None = None,
    blend: tuple[float, float] | None = None,
) -> Array:
    """Convolution whose taps sample `x` bilinearly at learned offsets (DCN v1, and v2 with a mask).

    Args:
        x: (N, C, H, W).
        offset: (N, offset groups × taps × 2, Ho, Wo), in pixels: for each group and tap, dy and then dx.
            It may be of another float type than `x`, as may `mask`.
        w: (K, C / groups, kh, kw).
        bias: (K,).
        mask: (N, offset groups × taps, Ho, Wo), a factor for each sample.
        padding: an int, one for each axis, a (before, after) pair for each axis, "valid", "same" or "causal".
        layout: "NHWC" puts the channel axis last in every array but `w`.
        out: the array to write to.
        blend: (a, b), for `out = a * result + b * out`.

    Returns:
        (N, K, Ho, Wo), of the kind, type, device and memory order of `x`. On tensors it is differentiable.

    Example:
        >>> x, w = np.ones((1, 4, 8, 8), np.float32), np.ones((6, 4, 3, 3), np.float32)
        >>> tw.deform_conv(x, np.zeros((1, 18, 8, 8), np.float32), w, padding=1).shape
        (1, 6, 8, 8)
    """
    return FORWARD.call((x, offset, w, bias, mask), (stride, padding, dilation, groups, layout), out, blend)


@_BACKWARD_DATA.implements
def deform_conv_backward_data(
    dy: Array,
    x: Array,
    offset: Array,
    w: Array,
    *,
    mask: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: str | None = None,
    out: tuple[Array, Array, Array | None] | None = None,
    blend: tuple[float, float] | None = None,
) -> tuple[Array, Array, Array | None]:
    """`(dx, doffset, dmask)` for `deform_conv`, given the gradient `dy` of its result. Without a mask, `dmask` is None.

    At an integer coordinate, `doffset` is the slope towards the next pixel.
    """
    settings = (stride, padding, dilation, groups, layout)
    gradients: tuple[Array, Array, Array | None] = _BACKWARD_DATA.call((dy, x, offset, w, mask), settings, out, blend)
    return gradients


@_BACKWARD_FILTER.implements
def deform_conv_backward_filter(
    dy: Array,
    x: Array,
    offset: Array,
    w_shape: Sequence[int],
    *,
    mask: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: str | None = None,
    out: Array | None = None,
    blend: tuple[float, float] | None = None,
) -> Array:
    """`dw` for `deform_conv`, given the gradient `dy` of its result."""
    settings = (w_shape, stride, padding, dilation, groups, layout)
    return _BACKWARD_FILTER.call((dy, x, offset, mask), settings, out, blend)
