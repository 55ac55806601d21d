"""Deformable convolution."""

import itertools
from collections.abc import Sequence
from typing import Any

from tapwise.arrays import kind_of
from tapwise.arrays.kind import Array
from tapwise.ops.operator import Operator, Recorded
from tapwise.problems.deform import DeformConv, DeformConvBackward

PerAxis = int | Sequence[int]
Padding = PerAxis | Sequence[Sequence[int]] | str

_SETTINGS = ("stride", "padding", "dilation", "groups", "layout", "autocast")
_GRADIENTS = ("dx", "doffset", "dw", "dbias", "dmask")  # in the order of the forward pass's arrays


def _gradient(call: Recorded, dy: Array) -> Any:
    x, offset, w, bias, mask = call.arrays
    want = tuple(itertools.compress(_GRADIENTS, call.wanted))
    settings = (*call.settings[: len(_SETTINGS)], want, None if bias is None else bias.dtype)
    return _BACKWARD((dy, x, offset, w, mask), settings, options=call.options)


FORWARD = Operator(
    DeformConv,
    arrays=DeformConv.inputs,
    optional=("bias", "mask"),
    settings=(*_SETTINGS, "contiguous"),
    results=("y",),
    gradient=_gradient,
    saves=DeformConv.inputs,
)
_BACKWARD = Operator(
    DeformConvBackward,
    arrays=DeformConvBackward.inputs,
    optional=("mask",),
    settings=(*_SETTINGS, "want", "bias_dtype"),
    results=_GRADIENTS,
)
_BACKWARD_DATA = Operator(
    DeformConvBackward,
    arrays=DeformConvBackward.inputs,
    optional=("mask",),
    settings=_SETTINGS,
    results=("dx", "doffset", "dmask"),
    fixed={"want": ("dx", "doffset", "dmask")},
)
_BACKWARD_FILTER = Operator(
    DeformConvBackward,
    arrays=("dy", "x", "offset", "mask"),
    optional=("mask",),
    settings=(*_SETTINGS, "w_shape"),
    results=("dw",),
    fixed={"want": "dw"},
)


def autocast_type(x: Array) -> str | None:
    return kind_of("x", x).autocast(x)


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
    settings = (stride, padding, dilation, groups, layout, autocast_type(x), False)
    return FORWARD((x, offset, w, bias, mask), settings, out, blend)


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
    settings = (stride, padding, dilation, groups, layout, autocast_type(x))
    gradients: tuple[Array, Array, Array | None] = _BACKWARD_DATA((dy, x, offset, w, mask), settings, out, blend)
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
    settings = (stride, padding, dilation, groups, layout, autocast_type(x), w_shape)
    return _BACKWARD_FILTER((dy, x, offset, mask), settings, out, blend)
