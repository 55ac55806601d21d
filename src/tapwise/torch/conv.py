"""Replacements for `torch.nn.functional.conv1d` to `conv3d`, and for their transposed forms."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tapwise.arrays.torch_private import convolution_format
from tapwise.errors import ArgumentError
from tapwise.ops.conv_operators import FORWARD, TRANSPOSED, in_order
from tapwise.ops.deform import PerAxis
from tapwise.ops.operator import Operator
from tapwise.problems import arguments
from tapwise.problems.conv import Conv, ConvBackwardData, ConvPass
from tapwise.problems.spec import Spec, channels_last


def create_like_torch(transposed: bool, *, x: Spec, w: Spec, padding: Any, **others: Any) -> ConvPass:
    """The problem of `tw.conv` or `tw.conv_transpose`, with PyTorch's paddings only and its result's memory order."""
    if isinstance(padding, str) and not transposed:
        arguments.one_of("padding", padding, ("valid", "same"))
    else:
        arguments.per_axis("padding", padding, x.ndim - 2, least=0)
    problem = (ConvBackwardData.transposed if transposed else Conv.create)(x=x, w=w, padding=padding, **others)
    window = problem.sizes.window
    if padding == "same" and max(window.stride) > 1:
        raise ArgumentError(f"stride is {window.stride}; expected 1 with padding 'same', which `tw.conv` does not need")

    def blank(spec: Spec) -> Tensor:
        return torch.empty_strided(spec.shape, spec.strides, dtype=getattr(torch, spec.dtype), device=spec.device)

    extra = arguments.per_axis("output_padding", others.get("output_padding", 0), window.rank, least=0)
    sliding = (window.stride, window.before, window.dilation, transposed, extra, problem.sizes.groups)
    # An even kernel under "same" has less padding before than after, and the check here would miss the difference.
    if padding == "same":
        sliding = (window.stride, window.after, *sliding[2:])
    is_first = convolution_format(blank(x), blank(w), *sliding) == torch.contiguous_format
    return in_order(problem, range(x.ndim) if is_first else channels_last(x.ndim))


LIKE_CONV = replace(FORWARD, name="torch_conv", create=partial(create_like_torch, False))
LIKE_CONV_TRANSPOSE = replace(TRANSPOSED, name="torch_conv_transpose", create=partial(create_like_torch, True))


def _call(operator: Operator, rank: int, input: Tensor, others: tuple[Any, ...], settings: tuple[Any, ...]) -> Tensor:
    if not isinstance(input, Tensor):
        raise ArgumentError(f"input is of type {type(input).__name__}; expected a tensor")
    if input.ndim == rank + 2:
        result: Tensor = operator.call((input, *others), settings)
        return result
    if input.ndim == rank + 1:
        return _call(operator, rank, input.unsqueeze(0), others, settings).squeeze(0)
    raise ArgumentError(f"input has shape {tuple(input.shape)}; expected {rank + 2} axes, or {rank + 1} unbatched")


def _convolution(rank: int) -> Any:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Tensor:
        settings = (stride, padding, dilation, groups, False, None, None)
        return _call(LIKE_CONV, rank, input, (weight, bias, None), settings)

    return _named(conv, rank)


def _transposed(rank: int) -> Any:
    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        dilation: PerAxis = 1,
    ) -> Tensor:
        settings = (stride, padding, output_padding, dilation, groups, None)
        return _call(LIKE_CONV_TRANSPOSE, rank, input, (weight, bias), settings)

    return _named(conv_transpose, rank)


def _named[FunctionT: Callable[..., Any]](function: FunctionT, rank: int) -> FunctionT:
    family = function.__name__
    function.__name__ = function.__qualname__ = f"{family}{rank}d"
    function.__doc__ = f"`torch.nn.functional.{family}{rank}d` on `tapwise.{family}`, with the same result strides."
    return function


conv1d, conv2d, conv3d = _convolution(1), _convolution(2), _convolution(3)
conv_transpose1d, conv_transpose2d, conv_transpose3d = _transposed(1), _transposed(2), _transposed(3)
