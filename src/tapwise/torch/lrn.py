"""A replacement for `torch.nn.functional.local_response_norm`."""

import torch
from torch import Tensor

from tapwise.errors import ArgumentError
from tapwise.ops.lrn import lrn


def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """`torch.nn.functional.local_response_norm`: `tapwise.lrn` across channels, with any number of spatial axes."""
    if not isinstance(input, Tensor):
        raise ArgumentError(f"input is of type {type(input).__name__}; expected a tensor")
    if input.ndim < 3:
        raise ArgumentError(f"input has shape {tuple(input.shape)}; expected (N, C) and then spatial axes")
    if input.numel() == 0:
        return input
    result: Tensor = lrn(input.flatten(4) if input.ndim > 5 else input, size, alpha=alpha, beta=beta, k=k)
    if input.ndim > 5:
        result = result.reshape(input.shape).clone()  # a result is never a view
    return result.float() if input.itemsize == 2 and _autocast_widens(input) else result


def _autocast_widens(input: Tensor) -> bool:
    """The original gives float32 where autocast widens one of its steps: `pow` on GPUs, `avg_pool3d` on CPUs."""
    return torch.is_autocast_enabled("cuda") if input.is_cuda else input.ndim > 3 and torch.is_autocast_enabled("cpu")
