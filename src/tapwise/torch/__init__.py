"""Drop-in replacements for PyTorch's and torchvision's functions and modules."""

from tapwise.torch.conv import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from tapwise.torch.deform import DeformConv2d, deform_conv2d
from tapwise.torch.lrn import local_response_norm

__all__ = [
    "DeformConv2d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "deform_conv2d",
    "local_response_norm",
]
