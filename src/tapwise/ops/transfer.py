"""Relayout between devices or libraries. It is imported when first needed, as one side is always a tensor.

PyTorch moves one block of bytes. Whatever rearranging either side needs is an ordinary relayout there.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tapwise.arrays import kind_of
from tapwise.arrays.kind import Array
from tapwise.arrays.numpy_kind import NUMPY, array_at
from tapwise.ops.relayout import RELAYOUT
from tapwise.ops.request import opaque_type
from tapwise.problems import arguments
from tapwise.problems.problem import OVERWRITE
from tapwise.problems.relayout import Relayout
from tapwise.problems.spec import Spec


class Side(NamedTuple):
    """An array on the host is held as a NumPy array, which can have any strides, and one on a GPU as a tensor."""

    array: Array
    spec: Spec

    @classmethod
    def of(cls, array: Array, spec: Spec) -> "Side":
        if spec.device == "cpu" and isinstance(array, torch.Tensor):
            array = array_at(array.data_ptr(), spec, array).view(spec.dtype)
        return cls(array, spec)

    def staging(self, layout: Spec) -> "Side":
        """A new array beside this one."""
        spec = replace(layout, device=self.spec.device)
        dtype = self.array.dtype if spec.dtype == self.spec.dtype else None
        if spec.device == "cpu":
            return Side(NUMPY.allocator(spec, dtype)(), spec)
        return Side(
            self.array.new_empty_strided(spec.shape, spec.strides, dtype=dtype or getattr(torch, spec.dtype)), spec
        )

    def has_layout(self, layout: Spec) -> bool:
        return self.spec.dtype == layout.dtype and self.spec.runs() == layout.runs()

    def block(self) -> torch.Tensor:
        """The bytes of an array without gaps."""
        flat = self.spec.dense((self.spec.size,))
        if self.spec.device == "cpu":
            return torch.from_numpy(array_at(NUMPY.address(self.array), flat, self.array).view("uint8"))
        block: torch.Tensor = self.array.detach().as_strided(flat.shape, flat.strides).view(torch.uint8)
        return block


def transfer(src: Array, dst: Array, blend: Any) -> None:
    arrays = {"src": src, "dst": dst}
    kinds = {name: kind_of(name, array) for name, array in arrays.items()}
    specs = {name: kinds[name].describe(name, array) for name, array in arrays.items()}
    on_host = {name: replace(spec, device="cpu") for name, spec in specs.items()}
    problem = Relayout.create(**on_host, blend=arguments.plain(blend))
    opaque_type(specs, arrays)
    if any(kinds[name].is_traced([array]) for name, array in arrays.items()):
        raise RELAYOUT.untraceable()
    kinds["dst"].claim("dst", dst)
    if problem.is_empty:
        return

    source, destination = Side.of(src, specs["src"]), Side.of(dst, specs["dst"])
    if source.spec.device == destination.spec.device:
        RELAYOUT.call((source.array,), (), destination.array, blend)
    else:
        send(source, destination, None if problem.blend == OVERWRITE else blend)


def send(source: Side, destination: Side, blend: Any) -> None:
    """The bytes travel in the host's layout, so that the GPU rearranges them, unless the receiver has to blend."""
    model = source.spec if source.spec.device == "cpu" or blend else destination.spec
    layout = model.dense(order=model.order)
    sent = source if source.has_layout(layout) else source.staging(layout)
    received = destination if destination.has_layout(layout) and not blend else destination.staging(layout)
    if sent is not source:
        RELAYOUT.call((source.array,), (), sent.array)
    received.block().copy_(sent.block())
    if received is not destination:
        RELAYOUT.call((received.array,), (), destination.array, blend)
