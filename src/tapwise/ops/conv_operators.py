"""The operators behind the convolution functions, and their gradients.

Each pass is linear in two arrays, and its derivatives are the other two passes:

    y = forward(x, w)      dx = data(dy, w)        dw = filter(dy, x)
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tapwise.arrays import kind_of
from tapwise.arrays.kind import Array
from tapwise.backends.algorithm import VENDOR
from tapwise.errors import NoAlgorithmError
from tapwise.ops import activation
from tapwise.ops.operator import Operator, Recorded, Run
from tapwise.ops.request import solve
from tapwise.problems.conv import Conv, ConvBackwardData, ConvBackwardFilter, ConvPass
from tapwise.problems.spec import Spec

_SLIDING = ("stride", "padding", "dilation", "groups", "flip", "layout")


class _Passes:
    """The three passes with the geometry, layout and options of one recorded call."""

    def __init__(self, call: Recorded) -> None:
        problem: ConvPass = call.problem
        self._sizes, self._options = problem.sizes, call.options
        window, self._layout = problem.sizes.window, call.settings[call.operator.settings.index("layout")]
        self._sliding = (
            *(window.stride, window.pairs, window.dilation),
            *(problem.sizes.groups, problem.flip, self._layout, window.crop),
        )
        self._is_moved = self._layout is not None and self._layout.endswith("C")

    def forward(self, x: Array, w: Array) -> Array:
        return FORWARD_PASS.call((x, w, None, None), self._sliding, options=self._options)

    def data(self, dy: Array, w: Array, like: Spec) -> Array:
        batch, channels, *image = like.shape
        shape = (batch, *image, channels) if self._is_moved else like.shape
        return DATA_PASS.call((dy, w), (shape, like.image_order, *self._sliding), options=self._options)

    def filter(self, dy: Array, x: Array, like: Spec) -> Array:
        return FILTER_PASS.call((dy, x), (like.shape, like.image_order, *self._sliding), options=self._options)

    def filter_and_bias(self, dy: Array, x: Array, like: Spec) -> tuple[Array, Array]:
        if kind_of("dy", dy).is_traced((dy, x)):  # a node of the graph has one result
            return self.filter(dy, x, like), self.bias(dy)
        settings = (like.shape, like.image_order, *self._sliding)
        gradients: tuple[Array, Array] = FILTER_AND_BIAS_PASS.call((dy, x), settings, options=self._options)
        return gradients

    def bias(self, dy: Array) -> Array:
        channel = dy.ndim - 1 if self._is_moved else 1
        return dy.sum([axis for axis in range(dy.ndim) if axis != channel], dtype=dy.dtype)


def _forward_gradient(call: Recorded, saved: Sequence[Array], wanted: Sequence[bool], dy: Array) -> Sequence[Array]:
    problem, passes, (x, w, *result) = call.problem, _Passes(call), saved
    if problem.activation:
        dy = activation.BACKWARD.call((dy, *result), (problem.activation.setting,), options=call.options)
    dx = passes.data(dy, w, problem.x) if wanted[0] else None
    if wanted[1] and wanted[2]:
        dw, dbias = passes.filter_and_bias(dy, x, problem.w)
    else:
        dw, dbias = passes.filter(dy, x, problem.w) if wanted[1] else None, passes.bias(dy) if wanted[2] else None
    return dx, dw, dbias, dy if wanted[3] else None


def _data_gradient(call: Recorded, saved: Sequence[Array], wanted: Sequence[bool], ddx: Array) -> Sequence[Array]:
    passes, (dy, w) = _Passes(call), saved
    ddy = passes.forward(ddx, w) if wanted[0] else None
    dw = passes.filter(dy, ddx, call.problem.w) if wanted[1] else None
    return ddy, dw, *(passes.bias(ddx) if wants_bias else None for wants_bias in wanted[2:])


def _filter_gradient(call: Recorded, saved: Sequence[Array], wanted: Sequence[bool], ddw: Array) -> Sequence[Array]:
    passes, (dy, x) = _Passes(call), saved
    return passes.forward(x, ddw) if wanted[0] else None, passes.data(dy, ddw, call.problem.x) if wanted[1] else None


def _factors(problem: ConvPass, arrays: Sequence[Array], result: Array) -> Sequence[Array]:
    return arrays[:2]


def _factors_and_activated(problem: Conv, arrays: Sequence[Array], result: Array) -> Sequence[Array]:
    return (*arrays[:2], result) if problem.activation else arrays[:2]


def _forward_detour(call: Recorded) -> Run | None:
    if call.is_shortcut and _vendor_runs_backward(call):
        return call.run  # PyTorch's own node makes the same calls, without a trip through Python
    if _result_gives_slope(call.problem):
        return None

    def unfused(arrays: tuple[Array, ...]) -> Array:
        summed = call.operator.call(arrays, (*call.settings[:-1], None), options=call.options)
        return activation.FORWARD.call((summed,), call.settings[-1:], options=call.options)

    return unfused


def _vendor_runs_backward(call: Recorded) -> bool:
    problem: Conv = call.problem
    dx, dw = (spec.dense(order=spec.image_order) for spec in (problem.x, problem.w))
    data = ConvBackwardData(problem.y, problem.w, None, dx, problem.sizes)
    weights = ConvBackwardFilter(problem.y, problem.x, dw, problem.bias and problem.bias.dense(), problem.sizes)
    try:
        return all(VENDOR in solve(part, call.options, call.switches).attributes for part in (data, weights))
    except NoAlgorithmError:  # for the backward pass to raise, if it needs that gradient
        return False


def _result_gives_slope(problem: Conv) -> bool:
    """Whether the activation has the same slope at its result as at its input, which then need not be kept."""
    if problem.activation is None:
        return True
    match problem.activation.kind, problem.activation.coefficients:
        case "leaky_relu", (slope,):
            return slope >= 0
        case "clipped_relu", (ceiling,):
            return _is_exact(ceiling, problem.dtype)
    return problem.activation.kind in ("identity", "relu")


@np.errstate(over="ignore")
def _is_exact(value: float, dtype: str) -> bool:
    return float(np.array(value, dtype)) == value


def in_order(problem: ConvPass, order: Sequence[int]) -> ConvPass:
    """The problem with its first result in another memory order."""
    name = problem.outputs[0]
    changes: dict[str, Any] = {name: problem.operands[name].dense(order=order)}
    return replace(problem, **changes)  # type: ignore[type-var]


def _for_gradients(public: Operator, create: Callable[..., ConvPass], **changes: Any) -> Operator:
    """Gives its result the order of the array that it is the gradient of, which spares PyTorch a copy."""
    shape, *sliding = public.settings
    return replace(
        public,
        settings=(shape, "order", *sliding, "crop"),
        create=lambda order, **keywords: in_order(create(**keywords), order),
        casts=False,
        **changes,
    )


FORWARD = Operator(
    "conv",
    Conv,
    arrays=Conv.inputs,
    settings=(*_SLIDING, "activation"),
    results=Conv.outputs,
    optional=("bias", "residual"),
    casts=True,
    gradient=_forward_gradient,
    saves=_factors_and_activated,
    detour=_forward_detour,
)
TRANSPOSED = Operator(
    "conv_transpose",
    ConvBackwardData,
    arrays=("x", "w", "bias"),
    settings=("stride", "padding", "output_padding", "dilation", "groups", "layout"),
    results=ConvBackwardData.outputs,
    optional=("bias",),
    create=ConvBackwardData.transposed,
    images=("x", "dx"),
    casts=True,
    gradient=_data_gradient,
    saves=_factors,
)
BACKWARD_DATA = Operator(
    "conv_backward_data",
    ConvBackwardData,
    ("dy", "w"),
    ("x_shape", *_SLIDING),
    ("dx",),
    casts=True,
    gradient=_data_gradient,
)
BACKWARD_FILTER = Operator(
    "conv_backward_filter",
    ConvBackwardFilter,
    ("dy", "x"),
    ("w_shape", *_SLIDING),
    ("dw",),
    casts=True,
    gradient=_filter_gradient,
)

FORWARD_PASS = replace(FORWARD, name="conv_pass", settings=(*_SLIDING, "crop"), casts=False)
DATA_PASS = _for_gradients(BACKWARD_DATA, ConvBackwardData.create, name="conv_data_pass")
FILTER_PASS = _for_gradients(BACKWARD_FILTER, ConvBackwardFilter.create, name="conv_filter_pass")
FILTER_AND_BIAS_PASS = _for_gradients(
    BACKWARD_FILTER,
    partial(ConvBackwardFilter.create, with_bias=True),
    name="conv_filter_and_bias_pass",
    results=ConvBackwardFilter.outputs,
)
