"""Replacements for the deformable convolutions of `mmcv.ops`, which need no mmcv."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from tapwise.errors import ArgumentError
from tapwise.ops.deform import PerAxis
from tapwise.problems import arguments
from tapwise.torch import deform

__all__ = [
    "DeformConv2d",
    "DeformConv2dPack",
    "ModulatedDeformConv2d",
    "ModulatedDeformConv2dPack",
    "deform_conv2d",
    "modulated_deform_conv2d",
]


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    """`mmcv.ops.deform_conv2d`. The result has the type of `offset`. `im2col_step` is ignored."""
    _refuse_bias(bias)
    _check(input, offset, weight, groups, deform_groups)
    return deform.deform_conv2d(
        input.to(offset.dtype), offset, weight.to(offset.dtype), None, stride, padding, dilation
    )


def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    """`mmcv.ops.modulated_deform_conv2d`. The result has the type of `offset`.

    `offset` and `mask` may have more pixels than the result, as in DyHead. As in mmcv, the first values of each sample
    are then read as if they had the result's size.
    """
    _check(input, offset, weight, groups, deform_groups)
    stride = arguments.per_axis("stride", stride, 2, least=1)
    padding = arguments.per_axis("padding", padding, 2, least=0)
    dilation = arguments.per_axis("dilation", dilation, 2, least=1)
    axes = zip(input.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    height, width = ((size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in axes)
    offset, mask = _read_flat(offset, height, width), _read_flat(mask, height, width)
    dtype = offset.dtype
    bias = None if bias is None else bias.to(dtype)
    return deform.deform_conv2d(input.to(dtype), offset, weight.to(dtype), bias, stride, padding, dilation, mask)


def _read_flat(field: Tensor, height: int, width: int) -> Tensor:
    if field.ndim != 4 or field.shape[2:] == (height, width) or height < 1 or width < 1:
        return field
    batch, channels, *image = field.shape
    if math.prod(image) < height * width:  # mmcv would read past its end
        return field
    return field.flatten(1)[:, : channels * height * width].reshape(batch, channels, height, width)


def _check(input: Tensor, offset: Tensor, weight: Tensor, groups: int, deform_groups: int) -> None:
    """The shapes imply both numbers of groups."""
    for name, tensor in ("input", input), ("offset", offset), ("weight", weight):
        if tensor.ndim != 4:
            raise ArgumentError(f"{name} has shape {tuple(tensor.shape)}; expected 4 axes")
    if weight.shape[1] * groups != input.shape[1]:
        raise ArgumentError(
            f"groups is {groups} and weight has shape {tuple(weight.shape)}; "
            f"expected them to cover the input's {input.shape[1]} channels"
        )
    channels = 2 * deform_groups * weight.shape[2] * weight.shape[3]
    if offset.shape[1] != channels:
        raise ArgumentError(
            f"offset has {offset.shape[1]} channels; expected {channels}, as deform_groups is {deform_groups}"
        )


def _refuse_bias(bias: object) -> None:
    if bias:
        raise ArgumentError(f"bias is {bias!r}; expected False, as only the modulated convolution has a bias")


class _Layer(nn.Module):
    transposed, output_padding = False, (0,)  # mmcv's ConvModule reads these from any convolution

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        dilation: PerAxis,
        groups: int,
        deform_groups: int,
    ) -> None:
        super().__init__()
        self.in_channels = arguments.integer("in_channels", in_channels, least=1)
        self.out_channels = arguments.integer("out_channels", out_channels, least=1)
        self.kernel_size: Any = arguments.per_axis("kernel_size", kernel_size, 2, least=1)
        self.stride: Any = arguments.per_axis("stride", stride, 2, least=1)
        self.padding: Any = arguments.per_axis("padding", padding, 2, least=0)
        self.dilation: Any = arguments.per_axis("dilation", dilation, 2, least=1)
        self.groups = arguments.groups(groups, in_channels, out_channels)
        self.deform_groups = self.deformable_groups = arguments.integer("deform_groups", deform_groups, least=1)
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels // groups, *self.kernel_size))

    def _settings(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, self.groups, self.deform_groups

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "groups", "deform_groups"
        return ", ".join([f"{self.in_channels}, {self.out_channels}", *(f"{n}={getattr(self, n)}" for n in names)])


class DeformConv2d(_Layer):
    """`mmcv.ops.DeformConv2d`. `deformable_groups` is the old name of `deform_groups`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = False,
        im2col_step: int = 32,
        *,
        deformable_groups: int | None = None,
    ) -> None:
        _refuse_bias(bias)
        deform_groups = deform_groups if deformable_groups is None else deformable_groups
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, deform_groups)
        self.im2col_step = im2col_step
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")

    def forward(self, x: Tensor, offset: Tensor) -> Tensor:
        return deform_conv2d(x, offset, self.weight, *self._settings())


class ModulatedDeformConv2d(_Layer):
    """`mmcv.ops.ModulatedDeformConv2d`. `deformable_groups` is the old name of `deform_groups`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool | str = True,
        *,
        deformable_groups: int | None = None,
    ) -> None:
        deform_groups = deform_groups if deformable_groups is None else deformable_groups
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, deform_groups)
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.init_weights()

    def init_weights(self) -> None:
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return modulated_deform_conv2d(x, offset, mask, self.weight, self.bias, *self._settings())


class _Pack(_Layer):
    """A layer with the convolution that predicts its offsets."""

    _version = 2

    def _add_conv_offset(self, values_per_tap: int) -> None:
        channels = values_per_tap * self.deform_groups * math.prod(self.kernel_size)
        self.conv_offset = nn.Conv2d(
            self.in_channels, channels, self.kernel_size, self.stride, self.padding, self.dilation
        )

    def _zero_conv_offset(self) -> None:
        for parameter in self.conv_offset.parameters():
            nn.init.zeros_(parameter)


def _rename_old_offsets(name: str, parent: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """In old checkpoints, `conv_offset` is the layer's sibling `<name>_offset`."""
    for part in "weight", "bias":
        old, new = f"{prefix}{name}_offset.{part}", f"{prefix}{name}.conv_offset.{part}"
        if old in state_dict and new not in state_dict:
            state_dict[new] = state_dict.pop(old)


@register_module_module_registration_hook
def _adopt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """`load_state_dict` shows a module only its own keys, so it is the parent that must rename them."""
    if isinstance(child, _Pack):
        parent.register_load_state_dict_pre_hook(partial(_rename_old_offsets, name))


class DeformConv2dPack(_Pack, DeformConv2d):
    """`mmcv.ops.DeformConv2dPack`, which starts as a plain convolution."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._add_conv_offset(2)
        self.init_offset()

    def init_offset(self) -> None:
        self._zero_conv_offset()

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x, self.conv_offset(x))


class ModulatedDeformConv2dPack(_Pack, ModulatedDeformConv2d):
    """`mmcv.ops.ModulatedDeformConv2dPack`, which starts as half a plain convolution."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._add_conv_offset(3)
        self.init_weights()

    def init_weights(self) -> None:
        super().init_weights()
        if hasattr(self, "conv_offset"):
            self._zero_conv_offset()

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        predicted = self.conv_offset(x)
        third = predicted.shape[1] // 3
        offset, logits = predicted.split([2 * third, third], dim=1)
        return super().forward(x, offset, logits.sigmoid())
