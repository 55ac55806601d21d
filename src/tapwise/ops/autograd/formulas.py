"""Operators in PyTorch's own functions, for an export or a derivative that tapwise has no kernel for."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tapwise.problems.lrn import Norm

#: Each takes x and then the coefficients.
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "identity": torch.clone,
    "relu": torch.relu,
    "clipped_relu": lambda x, ceiling: x.clamp(0, ceiling),
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
    "sigmoid": torch.sigmoid,
    "tanh": lambda x, alpha, beta: beta * (alpha * x).tanh(),
    "softplus": functional.softplus,
    "abs": torch.abs,
    "power": lambda x, alpha, beta, gamma: (alpha + beta * x) ** gamma,
    "gelu": functional.gelu,
    "silu": lambda x, beta: x * (beta * x).sigmoid(),
    "hardswish": functional.hardswish,
}
BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "mul": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}


def lrn(x: Tensor, norm: Norm) -> Tensor:
    """`x` has its channel axis second."""
    wide = x.float() if x.itemsize == 2 else x
    sums = wide * wide
    for axis in norm.axes:
        padded = functional.pad(sums, (0, 0) * (x.ndim - 1 - axis) + (norm.before, norm.after))
        first, *others = (padded.narrow(axis, start, x.shape[axis]) for start in range(norm.size))
        sums = sum(others, first)
    return (wide * (norm.k + norm.scale * sums) ** -norm.beta).to(x.dtype)


def lrn_second_gradient(dy: Tensor, x: Tensor, ddx: Tensor, norm: Norm) -> tuple[Tensor, ...]:
    """The gradients of the backward pass's `dy` and `x`, given that of its `dx`."""
    goes_on = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, as `dy` may itself depend on `x`, and autograd follows that path afterwards.
        dy, x = (part.view_as(part) if part.requires_grad else part.detach().requires_grad_() for part in (dy, x))
        dx = torch.autograd.grad(lrn(x, norm), x, dy, create_graph=True)
        return torch.autograd.grad(dx, (dy, x), ddx, create_graph=goes_on)
