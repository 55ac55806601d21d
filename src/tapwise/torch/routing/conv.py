"""Convolution, at the dispatcher's last stop: autograd, autocast and the transforms above it are PyTorch's own.

Where the vendor is chosen, the original kernel runs on the original arguments.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tapwise.arrays import torch_private
from tapwise.arrays.torch_kind import TORCH
from tapwise.engine.options import current
from tapwise.ops.conv_operators import DATA_PASS, FILTER_AND_BIAS_PASS, FILTER_PASS, FORWARD_PASS, in_order
from tapwise.ops.operator import MEMO_SIZE, Operator
from tapwise.problems.conv import Conv, ConvPass
from tapwise.problems.spec import Spec
from tapwise.torch.conv import LIKE_CONV, LIKE_CONV_TRANSPOSE, create_like_torch
from tapwise.torch.platform import obstacle
from tapwise.torch.routing.common import attempt, leave, overriding

_FORWARD_IN_ORDER = replace(
    FORWARD_PASS,
    name="conv_pass_in_order",
    settings=("order", *FORWARD_PASS.settings),
    create=lambda order, **keywords: in_order(Conv.create(**keywords), order),
)


@contextlib.contextmanager
def routed() -> Iterator[None]:
    with (
        overriding("aten::convolution", ("CPU", "CUDA"), _convolution),
        overriding("aten::convolution", ("Meta",), _meta_convolution),
        overriding("aten::convolution_backward", ("CPU", "CUDA"), _convolution_backward),
    ):
        yield


@torch_private.never_compile
def _convolution(
    original: Callable[..., Any], keyset: Any, x: Tensor, w: Tensor, bias: Tensor | None, *settings: Any
) -> Any:
    y = None
    if not torch_private.is_plain_dispatch():  # else the caller is the algorithm `vendor`
        stride, padding, dilation, transposed, output_padding, groups = settings
        if transposed:
            sliding = (stride, padding, output_padding, dilation, groups, None)
            y = attempt("conv_transpose", x, _own, LIKE_CONV_TRANSPOSE, (x, w, bias), sliding)
        else:
            sliding = (stride, padding, dilation, groups, False, None, None)  # type: ignore[assignment]
            y = attempt("conv", x, _own, LIKE_CONV, (x, w, bias, None), sliding)
    return original(keyset, x, w, bias, *settings) if y is None else y


@torch_private.never_compile
def _meta_convolution(original: Callable[..., Any], keyset: Any, x: Tensor, *others: Any) -> Any:
    if type(x) is Tensor:  # a tracer's fake tensors come this way too
        leave("conv", x, str(obstacle(x.device)))
    return original(keyset, x, *others)


@torch_private.never_compile
def _convolution_backward(
    original: Callable[..., Any], keyset: Any, dy: Tensor, x: Tensor, w: Tensor, bias_shape: Any, *others: Any
) -> Any:
    *settings, wanted = others
    ours = None if torch_private.is_plain_dispatch() else attempt("conv_backward", x, _passes, dy, x, w, *others)
    if ours is None:
        return original(keyset, dy, x, w, bias_shape, *others)
    left = [is_wanted and gradient is None for is_wanted, gradient in zip(wanted, ours, strict=True)]
    if not any(left):
        return ours
    theirs = original(keyset, dy, x, w, bias_shape, *settings, left)
    return tuple([their if our is None else our for our, their in zip(ours, theirs, strict=True)])


def _own(operator: Operator, arrays: tuple[Any, ...], settings: tuple[Any, ...]) -> Any:
    """The result, or None if the vendor is to compute it."""
    call = operator.find(TORCH, arrays, settings, None, current())
    return None if call.algorithm == "vendor" else call.run(arrays)


def _passes(dy: Tensor, x: Tensor, w: Tensor, *others: Any) -> tuple[Tensor | None, ...]:
    """dx, dw and dbias, with None for each that is not wanted or is the vendor's to compute."""
    stride, padding, dilation, transposed, output_padding, groups, (wants_dx, wants_dw, wants_dbias) = others
    layouts = (x.shape, x.stride()), (w.shape, w.stride())
    amounts = map(tuple, (stride, padding, dilation, output_padding))
    order, sliding = _geometry(*layouts, x.dtype, x.device, transposed, groups, *amounts, torch.backends.cudnn.enabled)
    dx = dw = dbias = None
    if wants_dx and transposed:
        dx = _own(_FORWARD_IN_ORDER, (dy, w, None, None), (order, *sliding))
    elif wants_dx:
        dx = _own(DATA_PASS, (dy, w), (tuple(x.shape), order, *sliding))
    settings = (tuple(w.shape), order, *sliding)
    if wants_dw and wants_dbias and not transposed:
        dw, dbias = _own(FILTER_AND_BIAS_PASS, (dy, x), settings) or (None, None)
    elif wants_dw:
        dw = _own(FILTER_PASS, (x, dy) if transposed else (dy, x), settings)
    if wants_dbias and dbias is None and (dw is not None or not wants_dw):
        dbias = dy.sum([0, *range(2, dy.ndim)])  # the original would compute dw on the way
    return dx, dw, dbias


@functools.lru_cache(maxsize=MEMO_SIZE)
def _geometry(
    x: Any, w: Any, dtype: torch.dtype, device: torch.device, transposed: bool, groups: int, *others: Any
) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    """The memory order that PyTorch gives all results of this layer, and the settings that its passes share."""
    stride, padding, dilation, output_padding, _ = others  # the last, a flag, sways the order
    x, w = (Spec(tuple(shape), dtype, strides, device) for shape, strides in (x, w))
    extra = {"output_padding": output_padding} if transposed else {}
    problem: ConvPass = create_like_torch(
        transposed, x=x, w=w, stride=stride, padding=padding, dilation=dilation, groups=groups, blend=None, **extra
    )
    window = problem.sizes.window
    order = problem.operands[problem.outputs[0]].image_order
    return order, (window.stride, window.pairs, window.dilation, groups, False, None, window.crop)
