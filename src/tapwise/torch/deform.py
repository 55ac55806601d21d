"""Replacements for `torchvision.ops.deform_conv2d` and `DeformConv2d`."""

import math

import torch
from torch import Tensor, nn

from tapwise.errors import ArgumentError
from tapwise.ops.deform import FORWARD, PerAxis, autocast_type
from tapwise.problems import arguments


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
    for name, tensor in ("input", input), ("weight", weight):
        if not isinstance(tensor, Tensor) or tensor.ndim != 4:
            found = (
                f"has shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else f"is a {type(tensor).__name__}"
            )
            raise ArgumentError(f"{name} {found}; expected a tensor with 4 axes")
    groups, remainder = divmod(input.shape[1], weight.shape[1] or 1)
    if remainder:
        raise ArgumentError(
            f"weight has shape {tuple(weight.shape)}; expected its second axis to divide the input's "
            f"{input.shape[1]} channels"
        )
    settings = (stride, padding, dilation, groups, None, autocast_type(input), True)
    result: Tensor = FORWARD((input, offset, weight, bias, mask), settings)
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
