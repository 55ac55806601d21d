"""PyTorch tensors."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad

from tapwise.arrays import torch_private
from tapwise.arrays.kind import Array, Frame, Kind, Step, Switches
from tapwise.arrays.numpy_kind import run_on_host
from tapwise.errors import ArgumentError
from tapwise.problems import dtypes
from tapwise.problems.spec import ALIGNMENT, Spec

_device = functools.cache(torch.device)


class TorchKind(Kind):
    noun = "a PyTorch tensor"

    def signature(self, name: str, array: Array) -> Hashable:
        if not isinstance(array, torch.Tensor):
            raise self.foreign(name, array)
        if array.layout is not torch.strided or array.is_nested:
            raise ArgumentError(f"{name} is a sparse, nested or opaque tensor; expected a dense one")
        if array.is_neg() or array.is_conj():
            raise ArgumentError(f"{name} is a lazily negated or conjugated view; expected {name}.clone()")
        return array.shape, array.stride(), array.dtype, array.device, array.data_ptr() % ALIGNMENT == 0

    def spec(self, signature: Any) -> Spec:
        shape, strides, dtype, device, aligned = signature
        return Spec(shape, dtype, strides, device, aligned)

    def address(self, array: Array) -> int:
        return int(array.data_ptr())

    def allocator(self, spec: Spec) -> Callable[[], Array]:
        dtype = getattr(torch, spec.dtype)
        return functools.partial(
            torch.empty_strided, spec.shape, spec.strides, dtype=dtype, device=_device(spec.device)
        )

    def run(self, steps: Sequence[Step], arrays: list[Array], device: str, workspace_bytes: int) -> None:
        if device == "cpu":
            return run_on_host(self, steps, arrays, workspace_bytes)
        gpu = _device(device)
        if gpu.index != torch.cuda.current_device():
            with torch.cuda.device(gpu):
                return self.run(steps, arrays, device, workspace_bytes)
        if workspace_bytes:
            # The allocator hands this block to later work on the same stream only, so it may be freed on return.
            arrays.append(torch.empty(workspace_bytes, dtype=torch.uint8, device=gpu))
        frame = Frame([array.data_ptr() for array in arrays], torch_private.current_stream(gpu.index), arrays, self)
        for step in steps:
            step(frame)

    def view(self, array: Array, spec: Spec, start: int = 0) -> Array:
        return array.detach().as_strided(spec.shape, spec.strides, array.storage_offset() + start)

    def read(self, array: Array, spec: Spec) -> NDArray[Any]:
        dense = torch.empty(spec.size, dtype=array.dtype, device="cpu")
        dense.view(spec.shape).copy_(self.view(array, spec))
        return dense.view(torch.uint8).numpy().view(spec.dtype).reshape(spec.shape)

    def write(self, array: Array, spec: Spec, values: NDArray[Any]) -> None:
        raw = torch.from_numpy(np.array(values, spec.dtype, order="C").reshape(-1).view(np.uint8))
        self.view(array, spec).copy_(raw.view(array.dtype).view(spec.shape))

    def claim(self, name: str, array: Array) -> None:
        if array.is_inference() and not torch.is_inference_mode_enabled():
            raise ArgumentError(f"{name} was made in inference mode; expected a tensor that can be written outside it")
        torch.autograd.graph.increment_version(array)

    def is_traced(self, arrays: Sequence[Array]) -> bool:
        if torch.is_grad_enabled():
            for array in arrays:
                if getattr(array, "requires_grad", False):
                    return True
        return torch_private.forward_mode_active() and any(
            isinstance(array, torch.Tensor) and forward_ad.unpack_dual(array).tangent is not None for array in arrays
        )

    def autocast(self, array: Array) -> str | None:
        device_type = "cuda" if array.is_cuda else "cpu"
        if not torch.is_autocast_enabled(device_type) or array.dtype is torch.float64:
            return None
        wanted = torch.get_autocast_dtype(device_type)
        return dtypes.name_of(wanted) if wanted.itemsize == 2 else None

    def switches(self, family: str | None) -> Switches:
        deterministic = torch.are_deterministic_algorithms_enabled()
        return Switches(
            family == "matmul" and torch.backends.cuda.matmul.fp32_precision == "tf32",
            deterministic,
            deterministic and torch.is_deterministic_algorithms_warn_only_enabled(),
        )


TORCH = TorchKind()
