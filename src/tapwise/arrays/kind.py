"""The interface to an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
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


class Frame(NamedTuple):
    """The memory of one call. Both lists follow the problem's `operands`, and end with the workspace."""

    addresses: list[int]
    stream: int
    arrays: list[Array]
    kind: "Kind"


Step = Callable[[Frame], None]


class Kind(ABC):
    """One array library: how to describe, allocate and run on its arrays."""

    noun: str

    @abstractmethod
    def signature(self, name: str, array: Array) -> Hashable:
        """A key that fixes `spec` and is cheap to make, as every call makes one for each array."""

    @abstractmethod
    def spec(self, signature: Any) -> Spec: ...

    @abstractmethod
    def address(self, array: Array) -> int:
        """Where the element at index 0 lies."""

    @abstractmethod
    def allocator(self, spec: Spec) -> Callable[[], Array]:
        """A function that returns a new, uninitialised array of `spec`, which has no gaps."""

    @abstractmethod
    def run(self, steps: Sequence[Step], arrays: list[Array], device: str, workspace_bytes: int) -> None:
        """Runs the steps in order, on the device's current stream.

        Unless `workspace_bytes` is 0, that much scratch memory is allocated and added to `arrays`.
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

    def named_spec(self, name: str, signature: Any) -> Spec:
        """`spec`, with errors that name the argument."""
        try:
            return self.spec(signature)
        except ArgumentError as error:
            raise ArgumentError(f"{name}'s {error}") from None

    def is_traced(self, arrays: Sequence[Array]) -> bool:
        """Whether automatic differentiation is recording any of `arrays`."""
        return False

    def autocast(self, array: Array) -> str | None:
        """The type in which the library now wants products of `array`, if not its own."""
        return None

    def switches(self, family: str | None) -> Switches:
        """The library's settings for operators of `family` (see `Problem.switches`)."""
        return _NO_SWITCHES

    def foreign(self, name: str, array: object) -> ArgumentError:
        return ArgumentError(f"{name} is of type {type(array).__name__}; expected {self.noun}, like the first array")


_NO_SWITCHES = Switches()
