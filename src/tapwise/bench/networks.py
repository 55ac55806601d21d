"""The networks of the `models` suite: torchvision's definitions, with random weights."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn
from torchvision import models, ops


class Network(NamedTuple):
    build: Callable[[], nn.Module]
    batch: int = 128  # of a training step on a GPU
    image: tuple[int, int] = (224, 224)


class _Deformable(nn.Module):
    """A deformable layer of `conv`'s shape, with the branch that predicts its offsets and mask."""

    def __init__(self, conv: nn.Module) -> None:
        super().__init__()
        assert isinstance(conv, nn.Conv2d)
        self.branch = nn.Conv2d(conv.in_channels, 27, 3, conv.stride[0], 1)
        self.deform = ops.DeformConv2d(conv.in_channels, conv.out_channels, 3, conv.stride[0], 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        offset, logits = self.branch(x).split([18, 9], dim=1)
        y: Tensor = self.deform(x, offset, logits.sigmoid())
        return y


def _deformable_resnet() -> nn.Module:
    model: nn.Module = models.resnet50()
    for name, module in list(model.named_modules()):
        if name.endswith(".conv2") and not name.startswith("layer1"):
            model.set_submodule(name, _Deformable(module))
    return model


def _large_kernel_convnext() -> nn.Module:
    model: nn.Module = models.convnext_tiny()
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Conv2d) and (channels := module.groups) > 1:
            model.set_submodule(name, nn.Conv2d(channels, channels, 31, padding=15, groups=channels))
    return model


NETWORKS = {
    "ResNet-50, deformable": Network(_deformable_resnet, 4, (800, 1216)),
    "ConvNeXt-T": Network(models.convnext_tiny),
    "ConvNeXt-T, 31x31": Network(_large_kernel_convnext),
    "MobileNetV2": Network(models.mobilenet_v2),
    "ResNet-50": Network(models.resnet50),
}
