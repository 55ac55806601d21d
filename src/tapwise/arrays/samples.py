"""Makes arrays to time a problem on, as PyTorch tensors or as NumPy arrays, and compares results."""

import importlib.util
import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapwise.arrays.kind import Array
from tapwise.problems import dtypes
from tapwise.problems.problem import Problem
from tapwise.problems.spec import Spec

NO_MATCH = 1e30  # the error of a NaN or a wrong shape; finite, as JSON has no infinity
_SLICE = 1 << 22  # elements that are compared at a time, in float64


class Fill(NamedTuple):
    """The values of an array: `scale * noise + pattern`."""

    scale: float = 1.0
    uniform: bool = False  # the noise is uniform on [0, 1), not standard normal
    pattern: NDArray[np.float32] | None = None  # broadcasts to the array


class Library(ABC):
    is_torch: bool

    def random(self, spec: Spec, fill: Fill, seed: int) -> Array:
        """An array with the strides and alignment of `spec`."""
        low, high = spec.extent
        start = -low + (not spec.aligned)
        if spec.dtype in dtypes.OPAQUE:
            raw = np.random.default_rng(seed).integers(256, size=(start + high) * spec.itemsize, dtype=np.uint8)
            return self._view(raw.view(spec.dtype), spec, start)
        is_whole = spec.dtype in (*dtypes.INTEGERS, "bool")
        values = self._noise(start + high, spec, fill.uniform or is_whole, seed)
        values *= 127 if is_whole else fill.scale
        if fill.pattern is not None:
            self._view(values, spec, start)[...] += self._upload(fill.pattern, spec.device)
        return self._view(values > 64 if spec.dtype == "bool" else self.cast(values, spec.dtype), spec, start)

    def filled(self, spec: Spec, value: float) -> Array:
        """Like `random`, with `value` everywhere. A type that is no float gets random values."""
        if spec.dtype not in dtypes.FLOATS:
            return self.random(spec, Fill(), seed=1000)
        low, high = spec.extent
        start = -low + (not spec.aligned)
        return self._view(self._full(start + high, spec, value), spec, start)

    def error(self, actual: Array, exact: Array, is_rounded: bool) -> float:
        """‖actual − exact‖ / ‖exact‖ over where `exact` is finite, or without rounding the share that differs."""
        if tuple(actual.shape) != tuple(exact.shape):
            return NO_MATCH
        if not is_rounded:
            return int((actual != exact).sum()) / math.prod(exact.shape)
        actual, exact = actual.reshape(-1), exact.reshape(-1)
        distance = norm = 0.0
        for start in range(0, len(exact), _SLICE):
            ours, theirs = (self.cast(values[start : start + _SLICE], "float64") for values in (actual, exact))
            if not math.isfinite(theirs.sum()):
                finite = abs(theirs) < math.inf
                ours, theirs = ours[finite], theirs[finite]
            distance, norm = distance + float(((ours - theirs) ** 2).sum()), norm + float((theirs**2).sum())
        return math.sqrt(distance / (norm or 1)) if distance < NO_MATCH**2 else NO_MATCH

    @abstractmethod
    def cast(self, array: Array, dtype: str) -> Array:
        """The array in another type, in the same memory order."""

    @abstractmethod
    def as_numpy(self, array: Array) -> NDArray[Any]:
        """A view of an array on the CPU."""

    @abstractmethod
    def _noise(self, count: int, spec: Spec, uniform: bool, seed: int) -> Array: ...

    @abstractmethod
    def _full(self, count: int, spec: Spec, value: float) -> Array: ...

    @abstractmethod
    def _view(self, storage: Array, spec: Spec, start: int) -> Array: ...

    @abstractmethod
    def _upload(self, values: NDArray[Any], device: str) -> Array: ...


class Numpy(Library):
    is_torch = False

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype, copy=False)

    def as_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def _noise(self, count: int, spec: Spec, uniform: bool, seed: int) -> Array:
        generator = np.random.default_rng(seed)
        dtype: Any = dtypes.accumulator(spec.dtype)
        return (generator.random if uniform else generator.standard_normal)(count, dtype=dtype)

    def _full(self, count: int, spec: Spec, value: float) -> Array:
        return np.full(count, value, spec.dtype)

    def _view(self, storage: Array, spec: Spec, start: int) -> Array:
        strides = [stride * storage.itemsize for stride in spec.strides]
        return np.ndarray(spec.shape, storage.dtype, storage.view(np.uint8), start * storage.itemsize, strides)

    def _upload(self, values: NDArray[Any], device: str) -> Array:
        return values


class Torch(Library):
    is_torch = True

    def __init__(self) -> None:
        import torch

        self._torch = torch

    def cast(self, array: Array, dtype: str) -> Array:
        return array.to(getattr(self._torch, dtype))

    def as_numpy(self, array: Array) -> NDArray[Any]:
        # NumPy learns of bfloat16 and float8 from ml_dtypes, which PyTorch does not know, so they cross as integers.
        bits = array.view(getattr(self._torch, f"int{8 * array.itemsize}")) if array.is_floating_point() else array
        viewed: NDArray[Any] = bits.numpy().view(dtypes.name_of(array.dtype))
        return viewed

    def _noise(self, count: int, spec: Spec, uniform: bool, seed: int) -> Array:
        torch = self._torch
        generator = torch.Generator(spec.device).manual_seed(seed)
        dtype = getattr(torch, dtypes.accumulator(spec.dtype))
        return (torch.rand if uniform else torch.randn)(count, generator=generator, dtype=dtype, device=spec.device)

    def _full(self, count: int, spec: Spec, value: float) -> Array:
        return self._torch.full((count,), value, dtype=getattr(self._torch, spec.dtype), device=spec.device)

    def _view(self, storage: Array, spec: Spec, start: int) -> Array:
        return storage.as_strided(spec.shape, spec.strides, start).detach()

    def _upload(self, values: NDArray[Any], device: str) -> Array:
        return self._torch.from_numpy(values).to(device)


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def fits_tensors(problem: Problem) -> bool:
    """Whether PyTorch can describe the operands: it has no negative strides and no opaque types."""
    return all(spec.extent[0] == 0 and spec.dtype not in dtypes.OPAQUE for spec in problem.operands.values())


def library_for(problem: Problem) -> Library:
    return Torch() if is_installed("torch") and fits_tensors(problem) else Numpy()
