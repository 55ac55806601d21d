"""Elementwise operations on two arrays."""

from collections.abc import Sequence

from tapwise.arrays.kind import Array
from tapwise.ops.operator import Operator, Recorded
from tapwise.problems.elementwise import Binary


def _gradient(call: Recorded, saved: Sequence[Array], wanted: Sequence[bool], dy: Array) -> Sequence[Array]:
    problem: Binary = call.problem

    def product(first: Array, second: Array, scales: tuple[float, float]) -> Array:
        return _BINARY.call((first, second), ("mul", scales), options=call.options)

    def gradient(side: int) -> Array:
        shape, scale = (problem.a, problem.b)[side].shape, problem.scales[side]
        if problem.op == "mul":
            return product(dy, saved[1 - side], problem.scales).sum_to_size(shape)
        share = dy if problem.op == "add" else _share(problem, saved, side, dy)
        # Scaled first, as the sum alone may overflow a 16-bit type.
        return (share if scale == 1 else product(share, dy.new_ones(()), (1.0, scale))).sum_to_size(shape)

    return [gradient(side) if wanted[side] else None for side in (0, 1)]


def _share(problem: Binary, saved: Sequence[Array], side: int, dy: Array) -> Array:
    """The part of `dy` that min or max passes to one side. As in PyTorch, a tie halves it."""
    scaled = [
        tensor if scale == 1 else (tensor.float() if tensor.itemsize == 2 else tensor) * scale
        for tensor, scale in zip(saved, problem.scales, strict=True)
    ]
    own, other = scaled[side], scaled[1 - side]
    return (dy / 2).where(own == other, dy).masked_fill(own > other if problem.op == "min" else own < other, 0)


_BINARY = Operator(
    "binary",
    Binary,
    Binary.inputs,
    ("op", "scales"),
    Binary.outputs,
    gradient=_gradient,
    saves=lambda problem, arrays, result: () if problem.op == "add" else arrays,
)


@_BINARY.implements
def binary(
    a: Array,
    b: Array,
    op: str,
    *,
    scales: tuple[float, float] = (1.0, 1.0),
    out: Array | None = None,
    blend: tuple[float, float] | None = None,
) -> Array:
    """`op(scales[0] * a, scales[1] * b)` for each element, with NumPy's broadcasting.

    Args:
        a, b: arrays of one float type.
        op: "add", "mul", "min" or "max". A NaN on either side gives NaN.
        out: the array to write to, which may be `a` or `b`.
        blend: (p, q), for `out = p * result + q * out`.

    Returns:
        An array in the memory order of the first input that has its shape. On tensors it is differentiable.

    Example:
        >>> tw.binary(np.array([[1.0], [2.0]]), np.array([10.0, 20.0]), "add", scales=(1, -1))
        array([[ -9., -19.],
               [ -8., -18.]])
    """
    return _BINARY.call((a, b), (op, scales), out, blend)
