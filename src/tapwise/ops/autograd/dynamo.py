"""What `torch.compile` reads in place of `Operator.call`. It is imported when that first meets one."""

from typing import Any

import torch

from tapwise.ops.operator import BY_NAME, Operator


def call(operator: Operator, arrays: tuple[Any, ...], settings: tuple[Any, ...], out: Any, blend: Any) -> Any:
    if out is None and blend is None and all(array is None or isinstance(array, torch.Tensor) for array in arrays):
        return tapwise_call(operator.name, arrays, settings)
    from tapwise.ops import graph_break

    return graph_break.run(operator.call, arrays, settings, out, blend)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def tapwise_call(name: str, arrays: tuple[Any, ...], settings: tuple[Any, ...]) -> Any:
    """Its bytecode is not read. The compiler's next stage runs it, and records the registered operator."""
    return BY_NAME[name].call(tuple(arrays), tuple(settings))
