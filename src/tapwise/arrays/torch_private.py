"""Every use of a private part of PyTorch. Each replaces a public call that is too slow to make on every launch."""

import torch
from torch.autograd import forward_ad


def current_stream(device_index: int) -> int:
    """`torch.cuda.current_stream(device_index).cuda_stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def forward_mode_active() -> bool:
    """Whether this is within `torch.autograd.forward_ad.dual_level()`."""
    return forward_ad._current_level >= 0
