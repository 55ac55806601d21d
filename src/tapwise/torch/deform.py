"""Replacements for `torchvision.ops.deform_conv2d` and `DeformConv2d`."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tapwise.errors import ArgumentError
from tapwise.ops.deform import FORWARD, PerAxis
from tapwise.problems import arguments
from tapwise.problems.deform import DeformConv
from tapwise.problems.spec import Spec


def _create(*, x: Spec, w: Spec, groups: None, **others: Any) -> DeformConv:
    for name, spec in ("input", x), ("weight", w):
        if spec.ndim != 4:
            raise ArgumentError(f"{name} has shape {spec.shape}; expected 4 axes")
    if 0 in (x.shape[1], w.shape[1]) or x.shape[1] % w.shape[1]:
        raise ArgumentError(
            f"weight has shape {w.shape}; expected its second axis to divide the input's {x.shape[1]} channels"
        )
    return DeformConv.create(x=x, w=w, groups=int(x.shape[1] // w.shape[1]), contiguous=True, **others)


_LIKE_TORCHVISION = replace(FORWARD, name="torchvision_deform_conv", create=_create)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = (1, 1),
    padding: PerAxis = (0, 0),
    dilation: PerAxis = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """`torchvision.ops.deform_conv2d`. The shapes are those of `tapwise.deform_conv`, and they imply the groups.

    As in torchvision, the result is contiguous and of the input's type, under autocast too.
    """
    settings = (stride, padding, dilation, None, None)
    result: Tensor = _LIKE_TORCHVISION.call((input, offset, weight, bias, mask), settings)
    return result


class DeformConv2d(nn.Module):
    """`torchvision.ops.DeformConv2d`, with the same attributes, initialisation and state dict."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.in_channels = arguments.integer("in_channels", in_channels, least=1)
        self.out_channels = arguments.integer("out_channels", out_channels, least=1)
        self.kernel_size = arguments.per_axis("kernel_size", kernel_size, 2, least=1)
        self.stride = arguments.per_axis("stride", stride, 2, least=1)
        self.padding = arguments.per_axis("padding", padding, 2, least=0)
        self.dilation = arguments.per_axis("dilation", dilation, 2, least=1)
        self.groups = arguments.groups(groups, in_channels, out_channels)
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels // groups, *self.kernel_size))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv2d(input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask)

    def extra_repr(self) -> str:
        usual = {"kernel_size": None, "stride": None, "padding": (0, 0), "dilation": (1, 1), "groups": 1}
        settings = [f"{name}={getattr(self, name)}" for name, value in usual.items() if getattr(self, name) != value]
        no_bias = ["bias=False"] if self.bias is None else []
        return ", ".join([str(self.in_channels), str(self.out_channels), *settings, *no_bias])
