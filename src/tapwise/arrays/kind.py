"""The interface to an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tapwise.errors import ArgumentError
from tapwise.problems.spec import Spec

Array = Any


class Switches(NamedTuple):
    """The array library's global settings that bear on the choice of algorithm."""

    tf32: bool = False
    deterministic: bool = False
    warn_only: bool = False
    has_vendor: bool = False  # the arrays can be handed to the library's own operators


@dataclass(slots=True)
class Frame:
    """The memory of one call. Both lists follow the problem's `operands`, and end with the workspace."""

    addresses: list[int]
    stream: int
    arrays: list[Array]
    kind: Kind


Step = Callable[[Frame], None]
Allocator = Callable[[], Array]
Runner = Callable[[list[Array]], None]


class Kind(ABC):
    """One array library: how to describe, allocate and run on its arrays."""

    noun: str
    array_type: type

    @abstractmethod
    def key(self, arrays: Sequence[Array], family: str | None) -> Hashable:
        """A cheap value that fixes the thread count, the family's `switches` and what `describe` makes of each array.

        Every call makes one, so it checks nothing: on an array that `describe` refuses, it may raise anything.
        """

    def describe(self, name: str, array: Array) -> Spec:
        """The Spec of the argument called `name`, or an error that says why it has none."""
        if not isinstance(array, self.array_type):
            raise ArgumentError(f"{name} is of type {type(array).__name__}; expected {self.noun}, like the first array")
        try:
            return self._spec(array)
        except ArgumentError as error:
            raise ArgumentError(f"{name}'s {error}") from None

    @abstractmethod
    def _spec(self, array: Array) -> Spec: ...

    @abstractmethod
    def address(self, array: Array) -> int:
        """Where the element at index 0 lies."""

    @abstractmethod
    def allocator(self, spec: Spec, dtype: Any = None) -> Allocator:
        """A function that returns a new, uninitialised array of `spec`, which has no gaps.

        `dtype` is the library's own type, which an opaque `spec.dtype` does not tell.
        """

    def placeholder(self, spec: Spec) -> Array:
        """An array without memory, at address 0, which a step of `vendor` replaces with its own result."""
        raise NotImplementedError(f"{self.noun} cannot be handed to a vendor")

    def result_allocator(self, spec: Spec, for_vendor: bool, dtype: Any = None) -> Allocator:
        """`allocator`, but the vendor allocates its own results."""
        if not for_vendor:
            return self.allocator(spec, dtype)
        placeholder = self.placeholder(spec)
        return lambda: placeholder

    @abstractmethod
    def runner(self, steps: Sequence[Step], device: str, new: Mapping[int, Allocator], workspace_bytes: int) -> Runner:
        """A function that runs the steps on a list of operands, on the device's current stream.

        It first inserts the arrays of `new` at their slots, in order, and appends a workspace unless its size is 0.
        """

    @abstractmethod
    def view(self, array: Array, spec: Spec, start: int = 0) -> Array:
        """The memory `start` elements on from the first element of `array`, under the shape and strides of `spec`."""

    @abstractmethod
    def read(self, array: Array, spec: Spec) -> NDArray[Any]:
        """The values on the host. `spec` describes the memory of `array`, perhaps with the axes in another order."""

    @abstractmethod
    def write(self, array: Array, spec: Spec, values: NDArray[Any]) -> None:
        """The inverse of `read`."""

    @abstractmethod
    def claim(self, name: str, array: Array) -> None:
        """Checks that the caller's `array` may be written, and tells its library that it will be."""

    def is_traced(self, arrays: Sequence[Array]) -> bool:
        """Whether automatic differentiation is recording any of `arrays`."""
        return False

    def is_watched(self) -> bool:
        """Whether the library is recording the operators that are called, perhaps on arrays without memory."""
        return False

    def autocast(self, array: Array) -> str | None:
        """The type in which the library now wants products of `array`, if not its own."""
        return None

    def autocasted(self, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        """The arrays as the library's own convolution would now cast them."""
        return arrays

    def switches(self, family: str | None, device: str) -> Switches:
        """The library's settings for operators of `family` (see `Problem.switches`)."""
        return Switches()
