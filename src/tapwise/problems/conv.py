"""Convolution in 1 to 3 spatial dimensions: the forward pass and the two backward passes.

Transposed convolution is the backward-data pass, which is why that one can add a bias.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from tapwise.errors import ArgumentError
from tapwise.problems import arguments
from tapwise.problems.activation import Activation
from tapwise.problems.problem import (
    OVERWRITE,
    Blend,
    Problem,
    check_alike,
    check_image,
    check_shape,
    output,
    unless_default,
)
from tapwise.problems.spec import Spec
from tapwise.problems.window import Window


@dataclass(frozen=True)
class ConvSizes:
    """The sizes that all passes of one convolution share. Inputs and outputs are those of the forward pass."""

    batch: int
    in_channels: int
    out_channels: int
    groups: int
    window: Window

    @staticmethod
    def of(x: Spec, w_shape: tuple[int, ...], groups: Any, **sliding: Any) -> ConvSizes:
        _check_ranks(x, w_shape, "(K, C / groups, *kernel)")
        batch, in_channels = x.shape[:2]
        groups = arguments.groups(groups, in_channels, w_shape[0])
        if w_shape[1] * groups != in_channels:
            raise ArgumentError(
                f"w has shape {w_shape}, so it takes {w_shape[1] * groups} channels in {groups} group(s); "
                f"expected {in_channels}, the channels of x"
            )
        return ConvSizes(batch, in_channels, w_shape[0], groups, Window.create(x.shape[2:], w_shape[2:], **sliding))

    @property
    def group_inputs(self) -> int:
        """Input channels in a weight group."""
        return self.in_channels // self.groups

    @property
    def group_outputs(self) -> int:
        """Output channels in a weight group."""
        return self.out_channels // self.groups

    @property
    def pixels(self) -> int:
        """Output positions in one image."""
        return math.prod(self.window.output)

    @property
    def x_shape(self) -> tuple[int, ...]:
        return (self.batch, self.in_channels, *self.window.image)

    @property
    def w_shape(self) -> tuple[int, ...]:
        return (self.out_channels, self.group_inputs, *self.window.kernel)

    @property
    def y_shape(self) -> tuple[int, ...]:
        return (self.batch, self.out_channels, *self.window.output)

    @property
    def product_flops(self) -> int:
        return 2 * self.batch * self.pixels * math.prod(self.w_shape)

    def settings(self) -> dict[str, Any]:
        return self.window.settings() | unless_default(groups=(self.groups, 1))


class ConvPass(Problem):
    """All operands of a pass have one float type. With `flip`, the taps of the weights are in reverse order."""

    switches = "cudnn"

    sizes: ConvSizes
    flip: bool

    def settings(self) -> dict[str, Any]:
        return self.sizes.settings() | unless_default(flip=(self.flip, False))

    @property
    def dtype(self) -> str:
        return next(iter(self.operands.values())).dtype

    @property
    def flops(self) -> int:
        return self.sizes.product_flops


@dataclass(frozen=True)
class Conv(ConvPass):
    """`y = activation(conv(x, w) + bias + residual)`."""

    name = "conv"
    inputs = ("x", "w", "bias", "residual")
    outputs = ("y",)
    images = ("x", "residual", "y")

    x: Spec
    w: Spec
    bias: Spec | None
    residual: Spec | None
    y: Spec
    sizes: ConvSizes
    flip: bool = False
    activation: Activation | None = None
    blend: Blend = OVERWRITE

    @classmethod
    def create(
        cls,
        *,
        x: Spec,
        w: Spec,
        bias: Spec | None = None,
        residual: Spec | None = None,
        y: Spec | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        flip: Any = False,
        crop: Any = 0,
        activation: Any = None,
        blend: Any = None,
    ) -> Conv:
        check_alike({"x": x, "w": w, "bias": bias, "residual": residual})
        sizes = ConvSizes.of(x, w.shape, groups, stride=stride, padding=padding, dilation=dilation, crop=crop)
        check_shape("bias", bias, (sizes.out_channels,), "one value for each output channel")
        check_shape("residual", residual, sizes.y_shape, "the result's shape")
        y = output("y", y, x.dense(sizes.y_shape, order=x.image_order))
        activation = None if activation is None else Activation.of(activation, "activation")
        return cls(x, w, bias, residual, y, sizes, _flag("flip", flip), activation, Blend.of(blend))

    def settings(self) -> dict[str, Any]:
        return super().settings() | ({"activation": self.activation.setting} if self.activation else {})


@dataclass(frozen=True)
class ConvBackwardData(ConvPass):
    """`dx`, plus a bias for each of its channels."""

    name = "conv_backward_data"
    inputs = ("dy", "w", "bias")
    outputs = ("dx",)
    images = ("dy", "dx")

    dy: Spec
    w: Spec
    bias: Spec | None
    dx: Spec
    sizes: ConvSizes
    flip: bool = False
    blend: Blend = OVERWRITE

    @classmethod
    def create(
        cls,
        *,
        dy: Spec,
        w: Spec,
        x_shape: Any,
        bias: Spec | None = None,
        dx: Spec | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        flip: Any = False,
        crop: Any = 0,
        blend: Any = None,
    ) -> ConvBackwardData:
        check_alike({"dy": dy, "w": w, "bias": bias})
        x = dy.dense(arguments.integers("x_shape", x_shape, least=0))
        sizes = ConvSizes.of(x, w.shape, groups, stride=stride, padding=padding, dilation=dilation, crop=crop)
        check_shape("dy", dy, sizes.y_shape, "the forward result's shape")
        return cls._of(dy, w, bias, dx, sizes, _flag("flip", flip), blend)

    @classmethod
    def transposed(
        cls,
        *,
        x: Spec,
        w: Spec,
        bias: Spec | None = None,
        dx: Spec | None = None,
        stride: Any,
        padding: Any,
        output_padding: Any,
        dilation: Any,
        groups: Any,
        blend: Any,
    ) -> ConvBackwardData:
        """The transposed convolution of `x`, which takes the place of `dy`."""
        check_alike({"x": x, "w": w, "bias": bias})
        _check_ranks(x, w.shape, "(C, K / groups, *kernel)")
        batch, channels = x.shape[:2]
        check_shape("w", w, (channels, *w.shape[1:]), "with the channels of x first")
        groups = arguments.integer("groups", groups, least=1)
        arguments.groups(groups, channels, w.shape[1] * groups)
        window = Window.transposed(x.shape[2:], w.shape[2:], stride, padding, dilation, output_padding)
        return cls._of(x, w, bias, dx, ConvSizes(batch, w.shape[1] * groups, channels, groups, window), False, blend)

    @classmethod
    def _of(
        cls, dy: Spec, w: Spec, bias: Spec | None, dx: Spec | None, sizes: ConvSizes, flip: bool, blend: Any
    ) -> ConvBackwardData:
        check_shape("bias", bias, (sizes.in_channels,), "one value for each channel of the result")
        dx = output("dx", dx, dy.dense(sizes.x_shape, order=dy.image_order))
        return cls(dy, w, bias, dx, sizes, flip, Blend.of(blend))

    def settings(self) -> dict[str, Any]:
        return {"x_shape": self.sizes.x_shape} | super().settings()


@dataclass(frozen=True)
class ConvBackwardFilter(ConvPass):
    """`dw`, and if it is wanted `dbias`, the sum of `dy` over each channel."""

    name = "conv_backward_filter"
    inputs = ("dy", "x")
    outputs = ("dw", "dbias")
    images = ("dy", "x")

    dy: Spec
    x: Spec
    dw: Spec
    dbias: Spec | None
    sizes: ConvSizes
    flip: bool = False
    blend: Blend = OVERWRITE

    @classmethod
    def create(
        cls,
        *,
        dy: Spec,
        x: Spec,
        w_shape: Any,
        dw: Spec | None = None,
        dbias: Spec | None = None,
        with_bias: Any = False,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        flip: Any = False,
        crop: Any = 0,
        blend: Any = None,
    ) -> ConvBackwardFilter:
        check_alike({"x": x, "dy": dy})
        w_shape = arguments.integers("w_shape", w_shape, least=1)
        sizes = ConvSizes.of(x, w_shape, groups, stride=stride, padding=padding, dilation=dilation, crop=crop)
        check_shape("dy", dy, sizes.y_shape, "the forward result's shape")
        dw = output("dw", dw, x.dense(w_shape))
        if dbias is not None or _flag("with_bias", with_bias):
            dbias = output("dbias", dbias, x.dense((sizes.out_channels,)))
        return cls(dy, x, dw, dbias, sizes, _flag("flip", flip), Blend.of(blend))

    def settings(self) -> dict[str, Any]:
        with_bias = unless_default(with_bias=(self.dbias is not None, False))
        return {"w_shape": self.sizes.w_shape} | with_bias | super().settings()


def _check_ranks(x: Spec, w_shape: tuple[int, ...], form: str) -> None:
    check_image("x", x)
    if len(w_shape) != x.ndim or 0 in w_shape:
        raise ArgumentError(f"w has shape {w_shape}; expected {form} with {x.ndim} axes like x, none of them 0")


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ArgumentError(f"{name} is {value!r}; expected True or False")
    return value
