"""NumPy arrays."""

from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise.arrays.kind import Array, Frame, Kind, Step
from tapwise.errors import ArgumentError
from tapwise.problems.spec import Spec


class NumpyKind(Kind):
    noun = "a NumPy array"

    def signature(self, name: str, array: Array) -> Hashable:
        if not isinstance(array, np.ndarray):
            raise self.foreign(name, array)
        return array.shape, array.strides, array.dtype

    def spec(self, signature: Any) -> Spec:
        shape, byte_strides, dtype = signature
        dense = Spec(shape, dtype)
        if dense.size == 0:
            return dense
        if any(size > 1 and stride % dense.itemsize for size, stride in zip(shape, byte_strides, strict=True)):
            raise ArgumentError(f"strides are {byte_strides} bytes; expected whole elements of {dense.itemsize} bytes")
        return Spec(shape, dtype, [stride // dense.itemsize for stride in byte_strides])

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def allocator(self, spec: Spec) -> Callable[[], Array]:
        shape, dtype, strides = spec.shape, np.dtype(spec.dtype), byte_strides(spec)
        return lambda: np.ndarray(shape, dtype, strides=strides)

    def run(self, steps: Sequence[Step], arrays: list[Array], device: str, workspace_bytes: int) -> None:
        run_on_host(self, steps, arrays, workspace_bytes)

    def view(self, array: Array, spec: Spec, start: int = 0) -> NDArray[Any]:
        viewed: NDArray[Any] = array_at(self.address(array) + start * spec.itemsize, spec, array).view(array.dtype)
        return viewed

    def read(self, array: Array, spec: Spec) -> NDArray[Any]:
        return self.view(array, spec)

    def write(self, array: Array, spec: Spec, values: NDArray[Any]) -> None:
        self.view(array, spec)[...] = values

    def claim(self, name: str, array: Array) -> None:
        if not array.flags.writeable:
            raise ArgumentError(f"{name} is read-only; expected an array that can be written")


def byte_strides(spec: Spec) -> tuple[int, ...]:
    return tuple(stride * spec.itemsize for stride in spec.strides)


def array_at(address: int, spec: Spec, owner: object = None) -> NDArray[Any]:
    """An array of opaque elements over existing memory, which keeps `owner` alive."""
    layout = {"shape": spec.shape, "strides": byte_strides(spec), "typestr": f"|V{spec.itemsize}"}
    return np.asarray(
        SimpleNamespace(__array_interface__=layout | {"data": (address, False), "version": 3}, owner=owner)
    )


def run_on_host(kind: Kind, steps: Sequence[Step], arrays: list[Array], workspace_bytes: int) -> None:
    """`Kind.run` for the CPU. NumPy supplies the workspace of every kind, as it asks the system for huge pages."""
    addresses = list(map(kind.address, arrays))
    if workspace_bytes:
        arrays.append(np.empty(workspace_bytes, np.uint8))
        addresses.append(NUMPY.address(arrays[-1]))
    frame = Frame(addresses, 0, arrays, kind)
    for step in steps:
        step(frame)


NUMPY = NumpyKind()
