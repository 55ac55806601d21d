"""`install()`, and drop-in replacements for PyTorch's and torchvision's functions and modules."""

from tapwise.ops.autograd.registered import register_all
from tapwise.torch.conv import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from tapwise.torch.deform import DeformConv2d, deform_conv2d
from tapwise.torch.lrn import local_response_norm
from tapwise.torch.routing import install, uninstall
from tapwise.torch.routing.tally import Report, report

register_all()

__all__ = [
    "DeformConv2d",
    "Report",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "deform_conv2d",
    "install",
    "local_response_norm",
    "report",
    "uninstall",
]
