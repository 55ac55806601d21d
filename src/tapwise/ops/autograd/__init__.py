"""The one binding to PyTorch's autograd. It is imported when a tensor first needs a gradient."""

from typing import Any

import torch

from tapwise.arrays import torch_private
from tapwise.ops.operator import Recorded


class Tapwise(torch.autograd.Function):
    """Serves every operator. Gradient rules call operators in turn, so each further derivative is right or raises."""

    @staticmethod
    def forward(ctx: Any, call: Recorded, *arrays: Any) -> Any:
        result = call.run(arrays)
        ctx.call = call
        ctx.save_for_backward(*call.operator.saves(call.problem, arrays, result))
        return result

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor, *_: Any) -> tuple[Any, ...]:
        call = ctx.call
        if call.operator.gradient is None:
            raise NotImplementedError(f"tapwise does not implement the derivative of {call.problem.name}")
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if not torch_private.dispatch_modes() and not _is_plain(dy):
            with torch_private.through_dispatcher():
                return None, *call.operator.gradient(call, saved, wanted, dy.to_dense() if dy.is_sparse else dy)
        return None, *call.operator.gradient(call, saved, wanted, dy)


def _is_plain(dy: torch.Tensor) -> bool:
    """Autograd may hand over signs and zeros lazily, or a batch of gradients. The dispatcher resolves them all."""
    try:
        return bool(dy.data_ptr()) and not (dy.is_neg() or dy.is_conj())
    except RuntimeError:  # it has no memory of its own
        return False


#: Runs an operator as a node of the graph. It takes the arguments of `forward`, but for the first.
record = torch_private.applier(Tapwise)
