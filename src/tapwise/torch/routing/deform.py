"""torchvision's deformable convolution, from its autocast and autograd kernels down.

So products keep the autocast type, and only the gradients that are wanted are computed.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tapwise.arrays.torch_private import never_compile
from tapwise.torch.deform import deform_conv2d
from tapwise.torch.routing.common import attempt_above_autograd, load, overriding

_KEYS = ("AutocastCUDA", "AutogradCPU", "AutogradCUDA", "CPU", "CUDA")  # inference mode skips the autograd keys


def routed() -> contextlib.AbstractContextManager[None]:
    return overriding("torchvision::deform_conv2d", _KEYS, _kernel) if load("torchvision") else contextlib.nullcontext()


@never_compile
def _kernel(original: Callable[..., Tensor], keyset: Any, *given: Any) -> Tensor:
    x, w, offset, mask, bias, *_, has_mask = given
    arguments = x, offset, w, bias, given[5:7], given[7:9], given[9:11], mask if has_mask else None
    y: Tensor | None = attempt_above_autograd("deform_conv", x, deform_conv2d, *arguments)
    return original(keyset, *given) if y is None else y
