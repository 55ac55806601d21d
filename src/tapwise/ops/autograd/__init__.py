"""The one binding to PyTorch's autograd. It is imported when a tensor first needs a gradient."""

from collections.abc import Sequence
from typing import Any

import torch

from tapwise.arrays.torch_kind import TORCH
from tapwise.engine.options import Options
from tapwise.ops.operator import Operator, Recorded


def record(operator: Operator, arrays: Sequence[Any], settings: tuple[Any, ...], options: Options) -> Any:
    """Runs the operator as a node of the graph."""
    return Tapwise.apply((operator, settings, options), *arrays)


class Tapwise(torch.autograd.Function):
    """Serves every operator. Gradient rules call operators in turn, so each further derivative is right or raises."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Operator, tuple[Any, ...], Options], *arrays: Any) -> Any:
        operator, settings, options = ctx.call = call
        result = operator.run(TORCH, arrays, settings, options)
        ctx.save_for_backward(
            *[array if name in operator.saves else None for name, array in zip(operator.arrays, arrays, strict=True)]
        )
        return result

    @staticmethod
    def backward(ctx: Any, *result_gradients: Any) -> tuple[Any, ...]:
        operator, settings, options = ctx.call
        if operator.gradient is None:
            raise NotImplementedError(f"tapwise does not implement the derivative of {operator.problem_type.name}")
        recorded = Recorded(ctx.saved_tensors, settings, ctx.needs_input_grad[1:], options)
        return None, *operator.gradient(recorded, *result_gradients)
