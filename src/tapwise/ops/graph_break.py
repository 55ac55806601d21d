"""Keeps plans and calls with `out=` out of the graphs of `torch.compile`. It is imported when that first meets one."""

from collections.abc import Callable
from typing import Any

import torch

from tapwise.arrays import torch_private
from tapwise.ops.operator import OPERATORS, Operator
from tapwise.ops.planning import Plan


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


# After the break, each function on the way to it would be compiled by itself, once for every shape and setting.
_ON_THE_WAY: list[Callable[..., Any]] = [*OPERATORS, Operator.call, Plan.__call__]
for _function in _ON_THE_WAY:
    torch_private.never_compile(_function)
