"""`torch.nn.functional.local_response_norm`. It is Python code with no operator of its own, so its code is replaced.

The function stays the same object, which reaches early imports and leaves PyTorch's tables of functions right.
"""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import has_torch_function_unary

from tapwise.arrays import torch_private
from tapwise.torch.lrn import local_response_norm
from tapwise.torch.routing.common import attempt_above_autograd, leave

_FUNCTION: Any = functional.local_response_norm
_original = types.FunctionType(_FUNCTION.__code__, _FUNCTION.__globals__, argdefs=_FUNCTION.__defaults__)
_original.__annotations__ = _FUNCTION.__annotations__


@contextlib.contextmanager
def routed() -> Iterator[None]:
    _FUNCTION.__code__ = _replacement.__code__
    _FUNCTION.__wrapped__ = _original  # where TorchScript finds the source
    yield
    _FUNCTION.__code__ = _original.__code__
    del _FUNCTION.__wrapped__


@torch_private.never_compile
def _replacement(input: Tensor, size: int, alpha: float, beta: float, k: float) -> Any:
    from tapwise.torch.routing.lrn import route  # this code runs among PyTorch's globals

    return route(input, size, alpha, beta, k)


def route(x: Tensor, *settings: Any) -> Any:
    y = None
    if isinstance(x, Tensor) and not has_torch_function_unary(x):  # else the original calls the override
        if torch_private.forward_mode_active():
            leave("lrn", x, "tapwise has no forward-mode derivative")
        else:
            y = attempt_above_autograd("lrn", x, local_response_norm, x, *settings)
    return _original(x, *settings) if y is None else y
