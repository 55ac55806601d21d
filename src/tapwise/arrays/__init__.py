"""NumPy arrays and PyTorch tensors behind one small interface."""

import sys

import numpy as np

from tapwise.arrays.kind import Array, Kind
from tapwise.arrays.numpy_kind import NUMPY
from tapwise.errors import ArgumentError

_KINDS: dict[type, Kind] = {}


def kind_of(name: str, array: Array) -> Kind:
    """The library that `array`, the argument called `name`, belongs to."""
    return _KINDS.get(type(array)) or _KINDS.setdefault(type(array), _find_kind(name, array))


def is_compiling() -> bool:
    """Whether this code is being traced by `torch.compile`, not run."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def _find_kind(name: str, array: Array) -> Kind:
    if isinstance(array, np.ndarray):
        return NUMPY
    # Whoever holds a tensor has imported PyTorch, and nobody else should have to.
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        from tapwise.arrays.torch_kind import TORCH

        return TORCH
    raise ArgumentError(f"{name} is of type {type(array).__name__}; expected a NumPy array or a PyTorch tensor")
