"""Copies between layouts, types, libraries and devices."""

from collections.abc import Sequence
from typing import Any

from tapwise.arrays import is_compiling, kind_of
from tapwise.arrays.kind import Array
from tapwise.errors import ArgumentError
from tapwise.ops.operator import Operator, Recorded
from tapwise.problems import arguments
from tapwise.problems.problem import check_floats, check_shape
from tapwise.problems.relayout import Relayout
from tapwise.problems.spec import Spec

RELAYOUT = Operator("relayout", Relayout, Relayout.inputs, (), Relayout.outputs, destination="dst")


@RELAYOUT.implements
def relayout(src: Array, dst: Array, *, blend: tuple[float, float] | None = None) -> Array:
    """Copies `src` into `dst`, pairing their elements in row-major order, and returns `dst`. It is not differentiable.

    The two may differ in shape, strides, library and device, and may share memory.

    Args:
        src: an array of any type with elements of 1 to 16 bytes.
        dst: an array with as many elements, of the same type, or of a float type if `src` holds real numbers.
        blend: (a, b), for `dst = a * src + b * dst`.

    Example:
        >>> image = np.full((1080, 1920, 3), 255, np.uint8)
        >>> tw.relayout(image.transpose(2, 0, 1), np.empty((3, 1080, 1920), np.float16), blend=(1 / 255, 0)).max()
        np.float16(1.0)
    """
    if is_compiling():
        from tapwise.ops import graph_break

        return graph_break.run(relayout, src, dst, blend=blend)
    if kind_of("src", src) is kind_of("dst", dst) and src.device == dst.device:
        return RELAYOUT.call((src,), (), dst, blend)
    from tapwise.ops.transfer import transfer  # one of the two is a tensor

    transfer(src, dst, blend)
    return dst


def _create_permute(*, x: Spec, dst: Spec | None = None, axes: Any, blend: Any) -> Relayout:
    order = [axis + x.ndim if axis < 0 else axis for axis in arguments.integers("axes", axes)]
    if sorted(order) != list(range(x.ndim)):
        raise ArgumentError(f"axes is {axes!r}; expected each axis of x, whose shape is {x.shape}, once")
    src = x.permute(*order)
    check_shape("out", dst, src.shape, "the result's shape")
    if dst and dst.dtype != x.dtype:
        check_floats({"out, which is converted,": dst})
    return Relayout.create(src=src, dst=dst, blend=blend)


def _permute_gradient(call: Recorded, saved: Sequence[Array], wanted: Sequence[bool], dy: Array) -> Sequence[Array]:
    (axes,) = call.settings
    inverse = sorted(range(len(axes)), key=lambda position: axes[position] % len(axes))
    return (_PERMUTE.call((dy,), (inverse,), options=call.options),)


_PERMUTE = Operator(
    "permute",
    Relayout,
    ("x",),
    ("axes",),
    Relayout.outputs,
    create=_create_permute,
    gradient=_permute_gradient,
    saves=lambda problem, arrays, result: (),
)


@_PERMUTE.implements
def permute(
    x: Array, axes: Sequence[int], *, out: Array | None = None, blend: tuple[float, float] | None = None
) -> Array:
    """A new contiguous array whose axis i is axis `axes[i]` of `x`. On tensors it is differentiable.

    Args:
        x: an array of any type with elements of 1 to 16 bytes.
        axes: each axis once. Negative ones count from the end.
        out: the array to write to. As with `relayout`, it may have any strides and another float type.
        blend: (a, b), for `out = a * result + b * out`.

    Example:
        >>> tw.permute(np.zeros((8, 224, 224, 3), np.uint8), (0, 3, 1, 2)).shape
        (8, 3, 224, 224)
    """
    return _PERMUTE.call((x,), (axes,), out, blend)
