"""The two functions beneath mmcv's deformable layers. Its classes stay, so its registries and `isinstance` hold."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from tapwise.arrays import is_compiling
from tapwise.torch import mmcv
from tapwise.torch.routing.common import attempt_above_autograd, load

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "mmcv.ops.deform_conv": mmcv.deform_conv2d,
    "mmcv.ops.modulated_deform_conv": mmcv.modulated_deform_conv2d,
}


@contextlib.contextmanager
def routed() -> Iterator[None]:
    swaps = []
    for module, ours in _FUNCTIONS.items() if load("mmcv.ops") else ():
        original = getattr(sys.modules[module], ours.__name__)
        swaps.append((ours.__name__, original, _route(ours, original)))
    for name, original, route in swaps:
        _rebind(name, original, route)
    yield
    for name, original, route in swaps:
        _rebind(name, route, original)


def _route(ours: Callable[..., Tensor], original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def route(x: Tensor, *others: Any) -> Tensor:
        y = ours(x, *others) if is_compiling() else attempt_above_autograd("deform_conv", x, ours, x, *others)
        return original(x, *others) if y is None else y

    return route


def _rebind(name: str, old: object, new: object) -> None:
    """In every module that has imported the function, as mmdetection's heads do."""
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(name) is old:
            setattr(module, name, new)
