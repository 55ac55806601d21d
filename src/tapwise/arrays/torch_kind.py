"""PyTorch tensors."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import forward_ad

from tapwise.arrays import huge_pages, torch_private
from tapwise.arrays.kind import Allocator, Array, Frame, Kind, Runner, Step, Switches
from tapwise.arrays.numpy_kind import array_at, host_runner
from tapwise.errors import ArgumentError
from tapwise.problems.spec import ALIGNMENT, Spec, device_name

_AUTOCAST_TYPES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
_CAST_TYPES = {torch.float32, *_AUTOCAST_TYPES}
#: For each family of operators, the flags that its `switches` depend on.
_FLAGS: dict[str, Callable[[], Hashable]] = {
    "matmul": torch_private.matmul_precision,
    "cudnn": lambda: (
        torch_private.cudnn_precision(),
        torch_private.onednn_precision(),
        torch_private.cudnn_is_deterministic(),
    ),
}


class TorchKind(Kind):
    noun = "a PyTorch tensor"
    array_type = Tensor
    address = staticmethod(Tensor.data_ptr)  # type: ignore[assignment]
    is_watched = staticmethod(torch_private.dispatch_modes)  # type: ignore[assignment]

    def key(self, arrays: Sequence[Array], family: str | None) -> Hashable:
        key: list[Any] = [
            torch.get_num_threads(),
            torch_private.is_deterministic() and torch.get_deterministic_debug_mode(),
            family and _FLAGS[family](),
        ]
        for array in arrays:
            if array is None:
                key.append(None)
            else:
                address, dtype = array.data_ptr(), array.dtype
                is_plain = address and not array.is_neg() and not (dtype.is_complex and array.is_conj())
                placement = address % ALIGNMENT if is_plain else None
                key += (type(array), array.shape, array.stride(), dtype, array.device, placement)
        return tuple(key)

    def _spec(self, array: Array) -> Spec:
        if array.layout is not torch.strided or array.is_nested:
            raise ArgumentError(f"layout is {'nested' if array.is_nested else array.layout}; expected a dense tensor")
        if array.is_neg() or array.is_conj():
            raise ArgumentError("values are negated or conjugated lazily; expected them resolved, as by clone()")
        device = device_name(array.device)
        if not _has_memory(array):
            raise ArgumentError(
                "elements are not in memory, as with a fake or distributed tensor or within torch.func; "
                "expected a plain tensor"
            )
        return Spec(array.shape, array.dtype, array.stride(), device, array.data_ptr() % ALIGNMENT == 0)

    def allocator(self, spec: Spec, dtype: Any = None) -> Allocator:
        """On a GPU, the allocator must be called with that device current, as it is within a `runner`."""
        on_gpu, nbytes = spec.device != "cpu", spec.nbytes
        allocate = torch_private.allocator(spec.shape, spec.strides, dtype or getattr(torch, spec.dtype), on_gpu)
        if on_gpu or not huge_pages.are_useful(nbytes):
            return allocate

        def allocate_on_huge_pages() -> Array:
            tensor = allocate()
            huge_pages.advise(tensor.data_ptr(), nbytes)
            return tensor

        return allocate_on_huge_pages

    def placeholder(self, spec: Spec) -> Array:
        return torch.empty_strided(spec.shape, spec.strides, device="meta")

    def runner(self, steps: Sequence[Step], device: str, new: Mapping[int, Allocator], workspace_bytes: int) -> Runner:
        if device == "cpu":
            return host_runner(self, steps, new, workspace_bytes)
        index, allocators, address = torch.device(device).index, tuple(new.items()), Tensor.data_ptr
        current_device, current_stream = torch_private.current_device, torch_private.current_stream
        allocate_workspace = torch_private.allocator((workspace_bytes,), (1,), torch.uint8, on_gpu=True)

        def run(arrays: list[Array]) -> None:
            if current_device() != index:
                with torch.cuda.device(index):
                    return run(arrays)
            for slot, allocate in allocators:
                arrays.insert(slot, allocate())
            if workspace_bytes:
                # The allocator hands this block to later work on the same stream only, so it may be freed on return.
                arrays.append(allocate_workspace())
            frame = Frame([*map(address, arrays)], current_stream(index), arrays, self)
            for step in steps:
                step(frame)

        return run

    def view(self, array: Array, spec: Spec, start: int = 0) -> Array:
        return array.detach().as_strided(spec.shape, spec.strides, array.storage_offset() + start)

    def read(self, array: Array, spec: Spec) -> NDArray[Any]:
        host = self.view(array, spec).cpu()
        return array_at(host.data_ptr(), Spec(spec.shape, spec.dtype, host.stride()), host).view(spec.dtype)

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
                if array is not None and array.requires_grad:
                    return True
        return torch_private.forward_mode_active() and any(
            array is not None and forward_ad.unpack_dual(array).tangent is not None for array in arrays
        )

    def autocast(self, array: Array) -> str | None:
        if not torch_private.any_autocast():
            return None
        device_type = "cuda" if array.is_cuda else "cpu"
        if not torch.is_autocast_enabled(device_type) or array.dtype is torch.float64:
            return None
        return _AUTOCAST_TYPES.get(torch.get_autocast_dtype(device_type))

    def autocasted(self, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        if not torch_private.any_autocast() or (name := self.autocast(arrays[0])) is None:
            return arrays
        dtype = getattr(torch, name)
        return tuple([a.to(dtype) if isinstance(a, Tensor) and a.dtype in _CAST_TYPES else a for a in arrays])

    def switches(self, family: str | None, device: str) -> Switches:
        deterministic = torch.are_deterministic_algorithms_enabled()
        warn_only = deterministic and torch.is_deterministic_algorithms_warn_only_enabled()
        if family != "cudnn":
            return Switches(family == "matmul" and torch_private.matmul_precision() == "tf32", deterministic, warn_only)
        if device == "cpu":
            return Switches(torch_private.onednn_precision() in ("tf32", "bf16"), deterministic, warn_only, True)
        deterministic |= torch_private.cudnn_is_deterministic()
        return Switches(torch_private.cudnn_precision() == "tf32", deterministic, warn_only, True)


def _has_memory(tensor: Tensor) -> bool:
    try:
        return tensor.numel() == 0 or (tensor.data_ptr() != 0 and tensor.untyped_storage().data_ptr() != 0)
    except RuntimeError:  # how wrappers of other tensors say so
        return False


TORCH = TorchKind()
