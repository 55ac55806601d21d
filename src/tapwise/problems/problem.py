"""What all problem types share, and the checks on their operands."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from tapwise.errors import ArgumentError
from tapwise.problems import arguments, dtypes, notation
from tapwise.problems.spec import Spec


class Blend(NamedTuple):
    """`out = result * (the result) + existing * out`. With `existing == 0`, `out` is not read."""

    result: float = 1.0
    existing: float = 0.0

    @classmethod
    def of(cls, blend: object) -> Blend:
        return OVERWRITE if blend is None else cls(*arguments.real_pair("blend", blend))


OVERWRITE = Blend()


class Problem(ABC):
    """One computation: all that can change the choice of algorithm, and no data.

    A subclass is a frozen dataclass with a `Spec | None` field for each name in `inputs` and `outputs`.
    `create` validates a user's arguments; the constructor trusts its own. `str()` gives the one-line text form.
    """

    name: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]]
    outputs: ClassVar[tuple[str, ...]]
    #: The operands shaped (N, C, *spatial), whose channel axis `layout=` moves.
    images: ClassVar[tuple[str, ...]] = ()
    #: Each output element depends only on the inputs' elements at its own index, so it may replace one of them.
    elementwise: ClassVar[bool] = False
    #: Which of PyTorch's TF32 and determinism switches apply: those of "matmul", of "cudnn", or neither.
    switches: ClassVar[str | None] = None
    #: Takes operands and settings by keyword. An output that is left out gets its default layout.
    create: ClassVar[Callable[..., Self]]

    blend: Blend

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The keywords of `create`, operands and `blend` aside, that rebuild this problem. Defaults are left out."""

    @property
    def flops(self) -> int:
        """Floating-point operations in the matrix products that the textbook formula needs."""
        return 0

    @functools.cached_property
    def operands(self) -> dict[str, Spec]:
        """The inputs and then the outputs that are present."""
        return {name: spec for name in self.inputs + self.outputs if (spec := getattr(self, name)) is not None}

    @property
    def device(self) -> str:
        return next(iter(self.operands.values())).device

    @property
    def is_empty(self) -> bool:
        """Whether an operand has no elements, which makes each result empty or all zeros."""
        return any(spec.size == 0 for spec in self.operands.values())

    def __str__(self) -> str:
        inputs = {name: spec for name, spec in self.operands.items() if name in self.inputs}
        settings = self.settings()
        implied = self._implied_outputs(inputs, settings)
        operands = {name: spec for name, spec in self.operands.items() if spec != implied.get(name)}
        blend = {} if self.blend == OVERWRITE else {"blend": tuple(self.blend)}
        return notation.write_line(self.name, operands, settings | blend)

    def _implied_outputs(self, inputs: dict[str, Spec], settings: dict[str, Any]) -> dict[str, Spec]:
        """The outputs that `create` would choose itself, which the text form leaves out."""
        default = type(self).create(**inputs, **settings)
        return {name: spec for name, spec in default.operands.items() if name in self.outputs}


def unless_default(**settings: tuple[Any, Any]) -> dict[str, Any]:
    """From `name=(value, default)` pairs, the values that differ from their defaults."""
    return {name: value for name, (value, default) in settings.items() if value != default}


def check_one_device(operands: Mapping[str, Spec | None]) -> None:
    (first, anchor), *others = ((name, spec) for name, spec in operands.items() if spec is not None)
    for name, spec in others:
        if spec.device != anchor.device:
            raise ArgumentError(f"{name} is on {spec.device} but {first} is on {anchor.device}; expected one device")


def check_floats(operands: Mapping[str, Spec | None]) -> None:
    for name, spec in operands.items():
        if spec is not None and spec.dtype not in dtypes.FLOATS:
            raise ArgumentError(f"{name} has dtype {explained(spec.dtype)}; expected one of {', '.join(dtypes.FLOATS)}")


def explained(dtype: str) -> str:
    """For a message: the user may know an opaque type by another name."""
    return dtype + " (opaque bytes, such as a record or a byte-swapped number)" * (dtype in dtypes.OPAQUE)


def check_same_dtype(operands: Mapping[str, Spec | None]) -> None:
    (first, anchor), *others = ((name, spec) for name, spec in operands.items() if spec is not None)
    for name, spec in others:
        if spec.dtype != anchor.dtype:
            raise ArgumentError(f"{name} has dtype {spec.dtype}; expected {anchor.dtype}, the dtype of {first}")


def check_alike(operands: Mapping[str, Spec | None]) -> None:
    """All are on one device and of one float type."""
    check_one_device(operands)
    check_floats(operands)
    check_same_dtype(operands)


def check_shape(name: str, spec: Spec | None, shape: Sequence[int], meaning: str) -> None:
    if spec is not None and spec.shape != tuple(shape):
        raise ArgumentError(f"{name} has shape {spec.shape}; expected {tuple(shape)}, {meaning}")


def check_image(name: str, spec: Spec) -> None:
    if not 3 <= spec.ndim <= 5 or 0 in spec.shape[1:]:
        raise ArgumentError(
            f"{name} has shape {spec.shape}; expected (N, C, *spatial) with 1 to 3 spatial axes, and only N may be 0"
        )


def check_writable(name: str, spec: Spec) -> None:
    if spec.overlaps_itself():
        raise ArgumentError(
            f"{name} has shape {spec.shape} and strides {spec.strides}, so it overlaps itself; "
            "expected an address for each element"
        )


def output(name: str, given: Spec | None, default: Spec) -> Spec:
    """The caller's array for the result `name`, which may differ from `default` in its strides only."""
    if given is None:
        return default
    label = f"out ({name})"
    check_shape(label, given, default.shape, "the result's shape")
    check_same_dtype({"the result": default, label: given})
    check_one_device({"the result": default, label: given})
    check_writable(label, given)
    return given
