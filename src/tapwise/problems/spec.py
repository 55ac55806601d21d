"""The description of an array without its data."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from tapwise.errors import ArgumentError
from tapwise.problems import arguments, dtypes

ALIGNMENT = 16  # bytes in a GPU's widest load


@dataclass(frozen=True, init=False)
class Spec:
    """Shape, element type, strides and device of an array: all that planning needs.

    `strides` count elements and default to row-major order. `device` is "cpu", "cuda" or "cuda:N".
    `aligned` promises that the first element lies on a 16-byte boundary, which matters on GPUs only.
    """

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...]
    device: str
    aligned: bool
    size: int = field(init=False, repr=False, compare=False)
    itemsize: int = field(init=False, repr=False, compare=False)

    def __init__(
        self,
        shape: Sequence[int],
        dtype: object,
        strides: Sequence[int] | None = None,
        device: object = "cpu",
        aligned: bool = True,
    ) -> None:
        shape = arguments.integers("shape", shape, least=0)
        strides = dense_strides(shape) if strides is None else arguments.integers("strides", strides)
        if len(strides) != len(shape):
            raise ArgumentError(f"strides is {strides}; expected one for each axis of shape {shape}")
        device = device_name(device)
        self._fill(shape, dtypes.name_of(dtype), strides, device, bool(aligned) or device == "cpu")

    def _fill(self, shape: tuple[int, ...], dtype: str, strides: tuple[int, ...], device: str, aligned: bool) -> Spec:
        size, itemsize = math.prod(shape), dtypes.ITEMSIZE[dtype]
        vars(self).update(
            shape=shape, dtype=dtype, strides=strides, device=device, aligned=aligned, size=size, itemsize=itemsize
        )
        return self

    def _viewed(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> Spec:
        """Skips the checks, as planning derives dozens of Specs from each that a user gave."""
        return object.__new__(Spec)._fill(shape, self.dtype, strides, self.device, self.aligned)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def extent(self) -> tuple[int, int]:
        """The lowest element offset that the array touches, and one past the highest."""
        if self.size == 0:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low = sum([reach for reach in reaches if reach < 0])
        return low, sum(reaches) - low + 1

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from outermost to innermost in memory. A broadcast array counts as row-major."""
        if any(stride == 0 and size > 1 for size, stride in zip(self.shape, self.strides, strict=True)):
            return tuple(range(self.ndim))
        return tuple(sorted(range(self.ndim), key=lambda axis: (-abs(self.strides[axis]), self.shape[axis] == 1)))

    @property
    def image_order(self) -> tuple[int, ...]:
        """The `order` of channels first or of channels last, whichever this (N, C, *spatial) array is nearer to."""
        channel = abs(self.strides[1])
        spatial = [abs(stride) for size, stride in zip(self.shape[2:], self.strides[2:], strict=True) if size > 1]
        last = channel > 0 and all(channel <= s for s in spatial) and self.strides != dense_strides(self.shape)
        return channels_last(self.ndim) if last else tuple(range(self.ndim))

    def dense(
        self, shape: Sequence[int] | None = None, dtype: str | None = None, order: Sequence[int] | None = None
    ) -> Spec:
        """A new array on this device, without gaps. `order` lists its axes from outermost to innermost."""
        shape = self.shape if shape is None else tuple(shape)
        return Spec(shape, dtype or self.dtype, dense_strides(shape, order), self.device)

    def same_layout(self, other: Spec) -> bool:
        """Whether both put each element at the same offset. The stride of a unit axis does not matter."""
        return self.shape == other.shape and all(
            size == 1 or a == b for size, a, b in zip(self.shape, self.strides, other.strides, strict=True)
        )

    def fits(self, planned: Spec) -> bool:
        """Whether steps that were made for `planned` are right for this array."""
        if (self.shape, self.dtype, self.device) != (planned.shape, planned.dtype, planned.device):
            return False
        return self.size == 0 or (self.same_layout(planned) and self.aligned >= planned.aligned)

    def broadcast_strides(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The strides of this array once it is broadcast to `shape`."""
        own = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (0,) * (len(shape) - self.ndim) + tuple(own)

    def overlaps_itself(self) -> bool:
        """Whether two elements may share an address: each axis must step past all the finer ones."""
        span = 1
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < span:
                return self.size > 0
            span += (size - 1) * stride
        return False

    def permute(self, *axes: int) -> Spec:
        return self._viewed(tuple([self.shape[a] for a in axes]), tuple([self.strides[a] for a in axes]))

    def reshape(self, *shape: int) -> Spec | None:
        """The same elements in row-major order under another shape, or None if no strides describe that."""
        if self.size == 0:
            return self._viewed(shape, dense_strides(shape))
        runs = list(self.runs())
        remaining, stride, strides = 1, 1, []
        for size in reversed(shape):
            if size > 1 and remaining == 1:
                remaining, stride = runs.pop()
            if remaining % size:
                return None
            strides.append(stride)
            remaining, stride = remaining // size, stride * size
        return self._viewed(shape, tuple(reversed(strides)))

    def runs(self) -> tuple[tuple[int, int], ...]:
        """(size, stride) of each axis in logical order, with unit axes dropped and evenly spaced neighbours merged."""
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size != 1:
                outer = runs.pop()[0] if runs and runs[-1][1] == size * stride else 1
                runs.append((outer * size, stride))
        return tuple(runs)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides without gaps, the axes of `order` running from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


def channels_last(ndim: int) -> tuple[int, ...]:
    """The order of an (N, C, *spatial) array whose channels are innermost."""
    return (0, *range(2, ndim), 1)


def device_name(device: object) -> str:
    """The name "cpu" or "cuda:N", from a string or a PyTorch device."""
    return _checked_device(str(device))


@functools.cache
def _checked_device(name: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]{0,2}))?", name):
        raise ArgumentError(f"device is {name!r}; expected 'cpu', 'cuda' or 'cuda:N'")
    return "cuda:0" if name == "cuda" else name
