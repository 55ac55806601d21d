"""A kernel launch as a step of a schedule."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tapwise.arrays.kind import Frame
from tapwise.backends.gpu import triton_private
from tapwise.backends.gpu.triton_private import Path, Variant
from tapwise.backends.schedule import SCRATCH_ALIGNMENT, WORKSPACE, Schedule, View
from tapwise.problems import dtypes
from tapwise.problems.spec import ALIGNMENT, Spec

TRITON_TYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64", "bool": "u8"} | {
    name: name.replace("uint", "u").replace("int", "i") for name in dtypes.INTEGERS
}
_INT32_REACH = 2**31 - 2**24  # leaves room for the masked lanes of a last tile


class Multiple(NamedTuple):
    """A run-time integer that the compiler may take to be a multiple of `of`, so that it can widen accesses."""

    value: int
    of: int


class Constant(NamedTuple):
    """A compile-time value in a parameter that is not always one."""

    value: Any


class Float64(NamedTuple):
    """A run-time float in double precision. A plain float arrives as float32."""

    value: float


def multiple(value: int, most: int = 8) -> Multiple:
    """`value`, with the largest power of two up to `most` that divides it. Each such power is compiled apart."""
    return Multiple(value, math.gcd(value, most))


def stride(value: int, most: int = 8) -> Multiple | Constant:
    """Like `multiple`, and a unit stride is known at compile time."""
    return Constant(1) if value == 1 else multiple(value, most)


def scalar(value: float, dtype: str) -> float | Float64:
    """`value` in the type in which elements of `dtype` are summed."""
    return Float64(value) if dtype == "float64" else float(value)


def needs_wide_indices(specs: Iterable[Spec]) -> bool:
    """Whether an element count or offset within any of these arrays is too large for 32 bits."""
    return any(max(spec.size, spec.extent[1] - spec.extent[0]) > _INT32_REACH for spec in specs)


def launch(schedule: Schedule, kernel: Any, grid: Sequence[int], **arguments: Any) -> None:
    """Adds a launch of `kernel`. Keywords that are not its parameters are compiler options, such as `num_warps`.

    A `View` arrives as a pointer and None as a constant. Ints, floats and tuples of them are run-time values that
    cause no recompilation (unless an int outgrows 32 bits); the wrappers above tell the compiler more.
    """
    schedule.add(Launch(kernel, (*grid, 1, 1)[:3], arguments, schedule.target.arch))


class Launch:
    """Compiles on its first call. After that, a call only fills in the addresses."""

    def __init__(self, kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any], arch: str) -> None:
        self.kernel, self.grid, self.arch = kernel, grid, arch
        self.arguments = {name: arguments.pop(name) for name in _parameters(kernel)}
        self.options = arguments
        self._run: Callable[..., None] | None = None

    def __call__(self, frame: Frame) -> None:
        run = self._run or self._prepare()
        values, addresses = self._values.copy(), frame.addresses
        values[3] = frame.stream
        for position, slot, offset in self._pointers:
            base = addresses[slot]
            values[position] = offset + (base + -base % SCRATCH_ALIGNMENT if slot == WORKSPACE else base)
        run(*values)

    def compile(self) -> None:
        """Does ahead of time what the first call would."""
        self._prepare()

    @property
    def variant(self) -> Variant:
        constants: list[tuple[Path, Any]] = []
        divisors: list[tuple[Path, int]] = []

        def type_of(value: Any, path: Path) -> Any:
            match value:
                case None | Constant():
                    constants.append((path, plain(value)))
                    return "constexpr"
                case View(spec=spec):
                    if spec.aligned:
                        divisors.append((path, ALIGNMENT))
                    return "*" + TRITON_TYPES[spec.dtype]
                case Multiple(number, divisor):
                    divisors.append((path, divisor))
                    return type_of(number, path)
                case Float64():
                    return "fp64"
                case float():
                    return "fp32"
                case int():
                    return "i32" if abs(value) < 2**31 else "i64"
            return retuple(value, [type_of(item, (*path, index)) for index, item in enumerate(value)])

        is_constant = _parameters(self.kernel)
        types = tuple(
            type_of(Constant(value) if is_constant[name] else value, (index,))
            for index, (name, value) in enumerate(self.arguments.items())
        )
        return Variant(self.kernel, types, tuple(constants), tuple(divisors), tuple(self.options.items()), self.arch)

    def _prepare(self) -> Callable[..., None]:
        views = {index: view for index, view in enumerate(self.arguments.values()) if isinstance(view, View)}
        run, handles = triton_private.launcher(self.variant, next(iter(views.values())).spec.device)
        head = [*self.grid, None, *handles]
        self._values = head + [plain(value) for value in self.arguments.values()]
        self._pointers = [(len(head) + index, view.slot, view.offset) for index, view in views.items()]
        self._run = run  # last, as another thread may be calling
        return run


def plain(value: Any) -> Any:
    """An argument without its hints for the compiler."""
    if isinstance(value, Multiple | Constant | Float64):
        return value.value
    return retuple(value, list(map(plain, value))) if isinstance(value, tuple) else value


def retuple(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """A tuple of `items`, with the field names of `original` if it has any."""
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)


@functools.cache
def _parameters(kernel: Any) -> dict[str, bool]:
    """For each parameter, whether it is annotated as `tl.constexpr`."""
    return {name: "constexpr" in str(p.annotation) for name, p in inspect.signature(kernel.fn).parameters.items()}
