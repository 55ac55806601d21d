"""The activation functions and their coefficients. docs/functions.md has the formulas."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tapwise.errors import ArgumentError
from tapwise.problems import arguments

#: Each kind's coefficients in order, with their defaults, which are PyTorch's where it has the function.
COEFFICIENTS: dict[str, dict[str, float]] = {
    "identity": {},
    "relu": {},
    "clipped_relu": {"ceiling": 6.0},
    "leaky_relu": {"negative_slope": 0.01},
    "elu": {"alpha": 1.0},
    "sigmoid": {},
    "tanh": {"alpha": 1.0, "beta": 1.0},
    "softplus": {"beta": 1.0, "threshold": 20.0},
    "abs": {},
    "power": {"alpha": 0.0, "beta": 1.0, "gamma": 1.0},
    "gelu": {},
    "silu": {"beta": 1.0},
    "hardswish": {},
}
KINDS = tuple(COEFFICIENTS)
_POSITIVE = {("clipped_relu", "ceiling"), ("softplus", "beta"), ("silu", "beta")}


@dataclass(frozen=True, init=False, repr=False, slots=True)
class Activation:
    """An activation function with its coefficients, which are given in order or by name.

    Example:
        >>> tw.Activation("leaky_relu", 0.1)
        Activation('leaky_relu', negative_slope=0.1)
        >>> tw.Activation("tanh", alpha=2 / 3, beta=1.7159)  # beta * tanh(alpha * x)
        Activation('tanh', alpha=0.6666666666666666, beta=1.7159)
    """

    kind: str
    coefficients: tuple[float, ...]

    def __init__(self, kind: str, *coefficients: float, **named: float) -> None:
        defaults = COEFFICIENTS[arguments.one_of("kind", kind, KINDS)]
        given = dict(zip(defaults, coefficients, strict=False))
        if len(coefficients) > len(defaults) or not named.keys() <= defaults.keys() - given.keys():
            shown = ", ".join([*map(repr, coefficients), *(f"{name}={value!r}" for name, value in named.items())])
            raise ArgumentError(f"the coefficients of {kind} are ({shown}); expected ({', '.join(defaults)})")
        values = {
            name: arguments.real(f"{kind}'s {name}", arguments.plain(value))
            for name, value in (defaults | given | named).items()
        }
        for name, value in values.items():
            if value <= 0 and (kind, name) in _POSITIVE:
                raise ArgumentError(f"{kind}'s {name} is {value}; expected a positive number")
        object.__setattr__(self, "kind", kind)
        object.__setattr__(self, "coefficients", tuple(values.values()))

    @classmethod
    def of(cls, value: Any, name: str = "kind") -> Activation:
        """From an `Activation`, a kind, or the text form's `(kind, *coefficients)`, given as the argument `name`."""
        if isinstance(value, Activation):
            return value
        kind, *coefficients = value if arguments.is_sequence(value) and value else (value,)
        return cls(arguments.one_of(name, kind, KINDS), *coefficients)

    @property
    def padded(self) -> tuple[float, ...]:
        """The coefficients filled up to three with zeros, so that one kernel signature serves all kinds."""
        return (*self.coefficients, 0.0, 0.0, 0.0)[:3]

    @property
    def setting(self) -> Any:
        """The shortest value that `of` rebuilds this from."""
        is_default = self.coefficients == tuple(COEFFICIENTS[self.kind].values())
        return self.kind if is_default else (self.kind, *self.coefficients)

    def __repr__(self) -> str:
        named = (f"{name}={value}" for name, value in zip(COEFFICIENTS[self.kind], self.coefficients, strict=True))
        return f"Activation({', '.join([repr(self.kind), *named])})"
