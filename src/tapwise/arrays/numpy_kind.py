"""NumPy arrays."""

import ctypes
from collections.abc import Hashable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise import environment
from tapwise.arrays.kind import Allocator, Array, Frame, Kind, Runner, Step
from tapwise.errors import ArgumentError
from tapwise.problems import dtypes
from tapwise.problems.spec import Spec

# NumPy's C ABI puts the data pointer right after the object header. `array.ctypes.data` takes six times as long.
_DATA_OFFSET = object.__basicsize__
_read_pointer = ctypes.c_size_t.from_address


class NumpyKind(Kind):
    noun = "a NumPy array"
    array_type = np.ndarray

    def key(self, arrays: Sequence[Array], family: str | None) -> Hashable:
        key: list[Any] = [environment.thread_count()]
        for array in arrays:
            key += (None,) if array is None else (type(array), array.shape, array.strides, array.dtype)
        return tuple(key)

    def _spec(self, array: Array) -> Spec:
        dtype, itemsize = dtypes.name_of(array.dtype), array.itemsize
        if array.size == 0:
            return Spec(array.shape, dtype)
        if any(size > 1 and stride % itemsize for size, stride in zip(array.shape, array.strides, strict=True)):
            raise ArgumentError(f"strides are {array.strides} bytes; expected whole elements of {itemsize} bytes")
        return Spec(array.shape, dtype, [stride // itemsize for stride in array.strides])

    def address(self, array: Array) -> int:
        return _read_pointer(id(array) + _DATA_OFFSET).value

    def allocator(self, spec: Spec, dtype: Any = None) -> Allocator:
        element = np.dtype(spec.dtype) if dtype is None else dtype
        shape, strides = spec.shape, byte_strides(spec)
        return lambda: np.ndarray(shape, element, None, 0, strides)

    def runner(self, steps: Sequence[Step], device: str, new: Mapping[int, Allocator], workspace_bytes: int) -> Runner:
        return host_runner(self, steps, new, workspace_bytes)

    def view(self, array: Array, spec: Spec, start: int = 0) -> NDArray[Any]:
        viewed: NDArray[Any] = array_at(self.address(array) + start * spec.itemsize, spec, array).view(array.dtype)
        return viewed

    def read(self, array: Array, spec: Spec) -> NDArray[Any]:
        return array_at(self.address(array), spec, array).view(spec.dtype)

    def write(self, array: Array, spec: Spec, values: NDArray[Any]) -> None:
        self.read(array, spec)[...] = values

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


def host_runner(kind: Kind, steps: Sequence[Step], new: Mapping[int, Allocator], workspace_bytes: int) -> Runner:
    """`Kind.runner` for the CPU. NumPy supplies the workspace of every kind, as it asks the system for huge pages."""
    allocators, address = tuple(new.items()), kind.address

    def run(arrays: list[Array]) -> None:
        for slot, allocate in allocators:
            arrays.insert(slot, allocate())
        addresses = [*map(address, arrays)]
        if workspace_bytes:
            arrays.append(np.empty(workspace_bytes, np.uint8))
            addresses.append(NUMPY.address(arrays[-1]))
        frame = Frame(addresses, 0, arrays, kind)
        for step in steps:
            step(frame)

    return run


NUMPY = NumpyKind()
