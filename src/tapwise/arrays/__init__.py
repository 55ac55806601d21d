"""NumPy arrays and PyTorch tensors behind one small interface."""

import functools
import sys

import numpy as np

from tapwise.arrays.kind import Array, Kind
from tapwise.arrays.numpy_kind import NUMPY
from tapwise.errors import ArgumentError


def kind_of(name: str, array: Array) -> Kind:
    """The library that `array`, the argument called `name`, belongs to."""
    kind = _kind_of_type(array.__class__)
    if kind is None:
        raise ArgumentError(f"{name} is of type {type(array).__name__}; expected a NumPy array or a PyTorch tensor")
    return kind


@functools.lru_cache(maxsize=64)
def _kind_of_type(array_type: type) -> Kind | None:
    if issubclass(array_type, np.ndarray):
        return NUMPY
    # Whoever holds a tensor has imported PyTorch, and nobody else should have to.
    if (torch := sys.modules.get("torch")) and issubclass(array_type, torch.Tensor):
        from tapwise.arrays.torch_kind import TORCH

        return TORCH
    return None
